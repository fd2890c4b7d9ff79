"""A model's forward and backward lines, in the order in which they are computed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ...runs.elements import is_padding
from ...runs.timeline import Timeline
from ..formulas.stages import Stages
from ..formulas.variables import Variables
from ..terms.terms import Line, Variable
from .backward import backward_lines
from .forward import Forward
from .sample import Sample
from .schedule import Section, scheduled


class Derivation:
    """Derives a model's lines, or raises `Unwritable`. For a cell, pass its `sample` too.

    With `of_starts`, every initial state has a line for its gradient, to match its box in a
    picture. It is then kept apart from the tensor that it is taken from, which other operations may
    read too.
    """

    def __init__(
        self,
        timeline: Timeline,
        truncate: int | None = None,
        sample: Sample | None = None,
        of_starts: bool = False,
    ) -> None:
        self.timeline, self.truncate, self.sample = timeline, truncate, sample
        self.variables = Variables(Stages(timeline))
        forward = Forward(self.variables, is_cell=sample is not None, joins_starts=not of_starts)
        self.loss, self.arguments = forward.loss, forward.arguments
        lines = backward_lines(forward, self._is_target, truncate is not None, of_starts)
        self.forward = scheduled(forward.shown(lines), 1)
        self.gradients = {line.variable.of: line.variable for line in lines}
        weights = [x for x in lines if x.variable.of and x.variable.of.kind == "weight"]
        self.weights = Section(0, weights)
        self.backward = scheduled([line for line in lines if line not in weights], -1)
        loops = [x for x in self.backward if x.direction and x.lines[-1].variable.is_per_loss]
        self.truncated_loop = loops[0] if loops else None
        if truncate is not None and len(loops) != 1:
            raise ValueError(
                "truncate= needs a model whose runs all go along one sequence in one direction. "
                "Leave it out for the whole gradient."
            )

        self.sections = [*self.forward, *self.backward, self.weights]
        self.lines = [line for section in self.sections for line in section.lines]
        used = dict.fromkeys(each for line in self.lines for each in line.term.variables)
        defined = {line.variable for line in self.lines}
        self.given = [variable for variable in used if variable not in defined]
        lengths = {max(section.steps) + 1 for section in self.forward if section.is_recurrent}
        self.length = lengths.pop() if len(lengths) == 1 else None  # T, if there is just one
        marks = [min(loop.steps) if loop.is_marked else 0 for loop in timeline.loops]
        self.counts_from_one = set(marks) == {1}  # as in `for t in range(1, T + 1)`

    def _is_target(self, variable: Variable) -> bool:
        """Whether its gradient is wanted: weights, states, and inputs that require one."""
        if variable.kind == "weight":
            return not self.sample or variable.piece.node in self.sample.parameters
        is_input = variable.kind == "input" and variable.piece.node.requires_grad
        return is_input or variable.kind == "state"

    def work(self) -> Iterator[tuple[Line, int]]:
        """Each line at each of its steps, in the order in which they are worked out."""
        for section in self.sections:
            if section.direction:
                steps = {line: set(line.steps) for line in section.lines}
                yield from ((x, t) for t in section.steps for x in section.lines if t in steps[x])
            else:
                yield from ((line, line.steps[0]) for line in section.lines)

    @cached_property
    def has_padding(self) -> bool:
        """Whether some sequence skips a step or is reset, which the lines do not show."""
        return any(is_padding(x) and not x.inputs[0].value.all() for x in self.timeline.nodes)

    @property
    def steps_are_alike(self) -> bool:
        """For a cell: whether one line holds at all steps, with no changing data but e_t."""
        lines = [line for section in self.forward if section.direction for line in section.lines]
        has_one_line = len({line.variable for line in lines}) == len(lines)
        return has_one_line and sum(x.is_timed and x.kind == "data" for x in self.given) <= 1
