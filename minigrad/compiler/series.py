"""A compiled scan's values and gradients at every step, without building its explicit graph.

The program gives the state before each step. With those states as one more input, any value of the
step can be computed without a recurrence. Any gradient comes from a backward loop that computes the
step's values again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..autograd import ops
from ..autograd.core import Node, Value, next_serial, topological
from ..autograd.provenance import Run
from ..tracing.ir import Loop, Var, Vars, cached_property
from ..tracing.loops import Expansion
from ..tracing.replay import explicit_steps
from ..tracing.tracer import Trace
from . import derive, native, running
from .derive import Positions
from .executable import Arguments, Arrays, Executable
from .program import CACHE_SIZE, Program, executable

Place = Var | str  # a variable of the trace, or a state's name for its value after the step

CHUNK = 256  # steps in one call of a loop, so that only the results grow with the sequence


class Series:
    """One compiled scan, as `history` reads it. It gives new arrays, with time first."""

    def __init__(
        self,
        trace: Trace,
        program: Program,
        run: Run,
        steps: range,
        operands: Mapping[Var, Node],
        arguments: Callable[[], Arguments],
        results: np.ndarray,
    ) -> None:
        self.trace, self.program, self.steps = trace, program, steps
        self.operands, self._arguments, self.results = operands, arguments, results
        self.run = replace(run, serials={})  # The original belongs to the full explicit graph.
        self.places: dict[int, Place] = {}  # the place of each node of `abridged`, by its serial
        # The last few steps may differ in which states get a gradient, so each of them is kept. All
        # the earlier steps are alike, and the first stands for them.
        self.early = steps[: max(1, len(steps) - len(run.state_names) - 1)]
        self.kept = [steps[0], *steps[len(self.early) :]]
        self._in_program: dict[Place, Var] = dict(zip(trace.variables, program.pattern.variables))
        self._in_program.update(zip(run.state_names, program.step.state))

    @cached_property
    def _call(self) -> Arguments:
        return self._arguments()

    @cached_property
    def abridged(self) -> Expansion:
        """The explicit graph of the `kept` steps alone, with blanks for their values."""
        trace, run, start = self.trace, self.run, next_serial()
        varying = set(trace.variables) - set(trace.invariant)
        blanks = {var: np.broadcast_to(np.zeros((), var.dtype), var.shape) for var in varying}
        ends = explicit_steps(trace, self.operands, lambda t: blanks, run, self.kept)
        count = len(trace.step.stacked)
        ys, state = ends[:count], ends[count:]
        outputs = []
        for y, whole in zip(ys, self.results):
            # Stack the first step's output once for each of the early steps that it stands for.
            extra = len(self.early) - 1
            if run.reverse:
                rows = y.inputs + y.inputs[-1:] * extra
            else:
                rows = y.inputs[:1] * extra + y.inputs
            outputs.append(replace(y, value=whole, inputs=rows))
        outputs += state

        nodes = topological(*outputs, after=start)
        by_blank = {id(blank): var for var, blank in blanks.items()}
        for node in nodes:
            if node.primitive is ops.CARRY and node.scope.run is run:
                self.places[node.serial] = node.params["state"]
            elif id(node.value) in by_blank:
                self.places[node.serial] = by_blank[id(node.value)]
        for serials in run.serials.values():
            self.places.update(zip(serials[len(state) :], trace.xs))
        return Expansion(nodes, outputs)

    def values(self, places: Sequence[Place]) -> Arrays:
        """The values at these places. States and outputs are exactly those that the loop gave."""
        trace, step, sequences = self.trace, self.program.step, self._sequences()
        given = [*zip(trace.step.stacked, self.results), *zip(trace.xs, sequences)]
        known: dict[Place, Arrays] = {var: [array] for var, array in given}  # each in pieces
        states = zip(sequences[len(step.sequences) :], self.results[len(step.stacked) :])
        for name, var, (before, last) in zip(self.run.state_names, trace.step.next, states):
            parts = [last[None], before[:-1]] if self.run.reverse else [before[1:], last[None]]
            known[name] = known[var] = parts

        arrays = [np.concatenate(known[x]) if x in known else self._zeros(x) for x in places]
        others = [(x, array) for x, array in zip(places, arrays) if x not in known]
        if others:
            loop = _value_loop(step, tuple(self._in_program[x] for x, _ in others))
            self._fill([array for _, array in others], loop, sequences, [], self.steps)
        return arrays

    def gradients(
        self, places: Sequence[Place], grads: Sequence[Value], wanted: Container[Node]
    ) -> tuple[Arrays, dict[str, np.ndarray], list[tuple[Node, np.ndarray]]]:
        """The gradients at these places, given those of the results, of which some are None.

        It also returns the gradients of the initial states by name, and of the `wanted` operands.
        """
        program, step = self.program, self.program.step
        count, floats = len(step.stacked), program.floats
        ys = frozenset(n for n in range(count) if grads[n] is not None)
        live = frozenset(n for n in floats if grads[count + n] is not None)
        phases, reached = program.flow.follow(ys, live, len(self.steps))
        operands = {self._in_program[at]: x for at, x in self.operands.items() if x in wanted}
        xs, fixed = (
            tuple(var for var in part if var in operands and var in reached)
            for part in (step.sequences, step.fixed)
        )
        every = [*places, *(self.trace.variables[program.positions[var]] for var in xs)]
        arrays = [self._zeros(place) for place in every]
        variables = [self._in_program[place] for place in every]
        stacked = [(var, array) for var, array in zip(variables, arrays) if var.dtype.kind == "f"]

        sequences = self._sequences() + [grads[n] for n in sorted(ys)]
        state = [
            grads[count + n] if n in live else np.zeros_like(self.results[count + n])
            for n in floats
        ]
        sums, left = [np.zeros_like(operands[var].value) for var in fixed], self.steps[::-1]
        # Zeros in place of a state's gradient could make NaN, so each phase has its own loop.
        for live, steps in phases:
            backend = program.backend if steps > CHUNK else "numpy"  # A few are not worth C.
            loop = _gradient_loop(step, tuple(x for x, _ in stacked), fixed, ys, live, backend)
            state = self._fill([x for _, x in stacked], loop, sequences, state, left[:steps], sums)
            left = left[steps:]

        initial = (step.state[n] for n in floats)
        found = zip([*xs, *fixed, *initial], arrays[len(places) :] + sums + state)
        return (
            arrays[: len(places)],
            {self.run.state_names[n]: grad for n, grad in zip(floats, state)},
            [(operands[x], grad) for x, grad in found if x in operands and x in reached],
        )

    def _sequences(self) -> Arrays:
        """The inputs of each step, and then the state before it."""
        return self._call.sequences + running.states(self.program, self._call)

    def _zeros(self, place: Place) -> np.ndarray:
        like = self.trace.variables[self.program.positions[self._in_program[place]]]
        return np.zeros((len(self.steps), *like.shape), like.dtype)

    def _fill(
        self,
        arrays: Arrays,
        loop: Executable,
        sequences: Arrays,
        state: Arrays,
        steps: range,
        sums: Sequence[np.ndarray] = (),
    ) -> Arrays:
        """Run a loop at these steps. Write to `arrays`, add to `sums`, and give the last state."""
        for start in range(0, len(steps), CHUNK):
            chunk = steps[start : start + CHUNK]
            span = slice(min(chunk[0], chunk[-1]), max(chunk[0], chunk[-1]) + 1)
            xs = [x[span] for x in sequences]
            call = Arguments(
                self._call.fixed, xs, state, len(chunk), chunk.step < 0, self._call.sizes
            )
            stacked, state, summed = loop.run(call)
            for array, part in zip(arrays, stacked):
                array[span] = part
            for total, part in zip(sums, summed):
                total += part
        return state


@functools.lru_cache(CACHE_SIZE)
def _value_loop(step: Loop, wanted: Vars) -> Executable:
    """A loop that computes the `wanted` values. It has no state, so NumPy batches all its steps."""
    return executable(Loop(step.fixed, step.sequences + step.state, (), (), wanted), "numpy")


@functools.lru_cache(CACHE_SIZE)
def _gradient_loop(
    step: Loop, stacked: Vars, summed: Vars, ys: Positions, live: Positions, backend: str
) -> Executable:
    """A backward loop that computes the step's values again, instead of reading saved ones.

    It gives the gradients of `stacked` at each step, and those of `summed` in total. For a state,
    that is the gradient which arrives from the next step.
    """
    wanted = [var for var in step.sequences + step.operations if var in stacked]
    back = derive.backward(step, [*wanted, *summed], step.sequences + step.state, ys, live)
    gradient = dict(zip(wanted, back.stacked))
    gradient.update(zip([step.state[n] for n in derive.float_states(step)], back.state))
    loop = replace(back, stacked=tuple(gradient[var] for var in stacked))
    with contextlib.suppress(native.Unavailable):
        built = executable(loop, backend)
        built.prepare()
        return built
    return executable(loop, "numpy")
