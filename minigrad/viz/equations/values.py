"""The numbers of a derivation, from running its program on the loss's own weights and data."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ...autograd.versions import owner
from ..formulas.pieces import array_shape
from ..terms.indices import TIME, Subscript
from ..terms.terms import Line, Term, Variable
from .program import Program


class Values:
    """The numbers of each line. It raises a `ValueError` if they would not match the run's."""

    def __init__(self, program: Program) -> None:
        self.program, self.derivation = program, program.derivation
        if program.sample:
            raise ValueError("A cell alone has no numbers. Run it, and pass the loss to equations.")
        if self.derivation.has_padding:
            raise ValueError(
                "The equations are those of one whole sequence, so they give no numbers for a run "
                "with lengths=, mask= or reset=. Run each sequence by itself, without its padding."
            )
        given = {program.name(each): self._given(each) for each in program.given}
        self._given_arrays = given
        self._scope = self._run(given)  # all of the program's names, with their numbers
        self._agree_with_the_engine()

        self.arrays = {key: self.array(x, self._scope[key]) for key, x in program.results.items()}
        # A packed weight's gradient is given whole too.
        for block, whole in program.blocks.items():
            if gradient := self.derivation.gradients.get(block):
                zeros = np.zeros(block.piece.node.value.shape)
                array = self.arrays.setdefault(f"d{program.name(whole)}", zeros)
                array[tuple(x.positions(block.indices) for x in block.piece.at)] = self.at(gradient)
        self.arrays |= given | {program.name(x): self._given(x) for x in program.blocks}

    def _run(self, given: dict[str, np.ndarray]) -> dict[str, Any]:
        """Run the program, and return its functions and all the local variables of `bptt`."""
        scope: dict[str, Any] = {}
        exec(self.program.source(returns_locals=True), scope)
        with np.errstate(all="ignore"):
            return scope | scope["bptt"](given)

    @cached_property
    def drift(self) -> dict[str, np.ndarray]:
        """How far each line moves if the weights and data move by the rounding of float32."""
        random, eps = np.random.default_rng(0), np.finfo(np.float32).eps
        moved = {
            name: each * (1 + eps * random.normal(size=each.shape))
            for name, each in self._given_arrays.items()
            if each.dtype.kind == "f"
        }
        scope, results = self._run(self._given_arrays | moved), self.program.results
        return {x: abs(self.array(results[x], scope[x]) - self.arrays[x]) for x in results}

    def at(self, variable: Variable, step: int = 0) -> np.ndarray:
        """A variable's numbers at one step, in its own shape."""
        value = self._scope[self.program.key(variable)]
        return np.asarray(value[step] if variable.is_timed else value)

    def of(self, term: Term, line: Line, step: int) -> np.ndarray:
        """What a line would give at one step if it had this term.

        It raises a `KeyError` if the term reads a step that does not exist.
        """
        code = self.program.code
        source = code.whole(term.substituted({TIME: Subscript(step)}), line.variable.indices)
        exec("\n".join(code.functions.values()), self._scope)
        with np.errstate(all="ignore"):
            return np.asarray(eval(source, self._scope))

    def _given(self, variable: Variable) -> np.ndarray:
        values = {step: piece.value for step, piece in variable.pieces.items()}
        array = self.array(variable, values if variable.is_timed else values[0])
        are_ids = variable.piece.value.dtype.kind in "iu"
        return np.nan_to_num(array).astype(int) if are_ids else array

    def array(self, variable: Variable, value: Any) -> np.ndarray:
        """Shape a value as `history` does. A missing step is NaN, or 0 in a gradient."""
        shape = self._shape(variable)
        if not variable.is_timed:
            return np.array(value, float).reshape(shape)
        missing = 0.0 if variable.kind == "gradient" else np.nan
        array = np.full((variable.steps[-1] + 1, *shape), missing)
        for step in variable.pieces.keys() & value.keys():
            array[step] = np.reshape(value[step], shape)
        return array

    def _shape(self, variable: Variable) -> tuple[int, ...]:
        """A variable without a node, such as a_f, takes the shape of a neighbour that has one."""
        if variable.piece:
            return array_shape(variable.piece)
        own = variable.of or variable
        neighbours = [self.derivation.arguments.get(own, own)]
        for line in self.derivation.lines:
            if own is line.variable or own in line.term.variables:
                neighbours += [line.variable, *line.term.variables]
        alike = (x for x in neighbours if x.shape == own.shape and x.kind in ("value", "state"))
        return next((array_shape(x.piece) for x in alike if x.piece), own.shape)

    def _agree_with_the_engine(self) -> None:
        """Compare with the engine, since textbook formulas can overflow where its own do not."""
        derivation, recording = self.derivation, self.derivation.timeline.recording
        pairs = [(self.at(derivation.loss), recording.root.value)]
        for line in derivation.weights.lines if derivation.truncate is None else ():
            node = line.variable.piece.node
            places = derivation.variables.places
            versions = [x for x in places if owner(x) is owner(node) and places[x] == places[node]]
            gradient = line.variable.piece.of(sum(map(recording.gradient, versions)))
            pairs.append((self.at(line.variable), gradient))
        largest = max(np.abs(expected).max() for _, expected in pairs)
        tolerance = max(np.finfo(expected.dtype).eps for _, expected in pairs) ** 0.4 * largest
        if not all(np.abs(own - expected).max() <= tolerance for own, expected in pairs):
            raise ValueError(
                "Worked out as printed, the equations do not give this run's numbers: some are not "
                "finite, or rounding has grown too large. Use smaller weights, fewer steps or "
                ".double(). mg.history and mg.explain_nan show the run's own numbers."
            )
