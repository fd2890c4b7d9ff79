"""The contribution that each slot of the steps view makes to each weight's gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ...autograd.core import Gradients, Node, pull_back, sweep
from ...runs.elements import NONE
from ..equations.derivation import Derivation
from ..equations.wording import as_written
from ..formulas.boxes import NOTATION
from ..terms.indices import Subscript
from ..terms.terms import Name, Reduce, Unwritable, Variable
from .labels import Markup
from .outline import Outline, Slot

MOST_STEPS = 60  # Formulas need every step to be derived, so a longer model's table has none.

Contributions = dict[Markup, dict[Slot, np.ndarray]]  # by the weight's symbol, then by the slot


@np.errstate(all="ignore")
def contributions_in(outline: Outline, symbols: dict[Node, Markup]) -> Contributions:
    """Send the gradient of each use of a weight back to the weight, one slot at a time."""
    recording = outline.timeline.recording
    weights = outline.stages.weights  # with what is made of them alone, such as their transposes
    users = [x for x in recording.order if x not in weights and weights.keys() & x.inputs]
    recording.focus_on(users)
    seeds: dict[Slot, Gradients] = defaultdict(dict)
    for user in filter(recording.shows_gradient, users):
        for slot, mask in _slots_of(outline, user):
            pull_back(user, np.where(mask, recording.gradient(user), 0), weights, seeds[slot])
    leaves = [node for node in weights if not node.inputs and node in symbols]
    found: Contributions = {symbols[leaf]: {} for leaf in leaves}
    for slot, seed in seeds.items():
        for leaf, contribution in sweep(list(weights), seed, set(leaves), wanted=weights).items():
            by_slot = found[symbols[leaf]]
            by_slot[slot] = by_slot.get(slot, 0) + contribution
    return {symbol: by_slot for symbol, by_slot in found.items() if by_slot}


def _slots_of(outline: Outline, user: Node) -> Iterator[tuple[Slot, np.ndarray]]:
    """The slots that stand for an operation, each with a mask of its elements that go there."""
    timeline = outline.timeline
    node, when = user, timeline.when(user)
    while node in timeline.readers and node not in outline.slots_of:  # Go on to the next box.
        readers = timeline.readers[node]
        node = next((x for x in readers if x in outline.stages.in_cell), readers[0])
    remaining = np.ones(np.shape(when), bool)
    *others, last = outline.slots_of.get(node) or outline.slots[-1:]
    for slot in others:
        mask = np.isin(when, slot.moments)
        remaining &= ~mask
        yield slot, mask
    yield last, remaining


class ContributionFormulas:
    """The formula, such as δu₁ h₀, of a step's contribution to a scalar weight's gradient."""

    def __init__(self, outline: Outline) -> None:
        self.timeline, self._derivation = outline.timeline, None
        self._used: dict[Variable, None] = {}  # by the formulas so far
        if len(self.timeline.sequences) == 1 and len(self.timeline.moments) <= MOST_STEPS:
            with suppress(Unwritable):
                self._derivation = Derivation(self.timeline)

    def of(self, weight: Markup, slot: Slot) -> Markup:
        derivation = self._derivation
        if not derivation or derivation.has_padding or slot.is_gap or slot.column == NONE:
            return ""
        step = slot.steps[0] if slot.steps else self.timeline.columns[slot.moments[0]][1]
        for line in derivation.weights.lines:
            total = line.term.opened()
            is_over_steps = isinstance(total, Reduce) and total.binds[0].is_time
            is_this = line.variable.of and NOTATION.name(line.variable.of) == weight
            if is_this and is_over_steps and not line.variable.shape:
                term = total.parts[0].substituted({total.binds[0]: Subscript(step)})
                if step in total.binds[0].positions and len(term.symbols()) <= 2:
                    self._used |= dict.fromkeys(term.variables)
                    return NOTATION.alone(term)
        return ""

    def notes(self) -> list[Markup]:
        """A short cell's equations, and the gradients that the formulas use and no box shows."""
        if not (derivation := self._derivation):
            return []
        stages, arguments = derivation.variables.stages, derivation.arguments

        def is_in_cell(variable: Variable) -> bool:
            return not variable.piece or variable.piece.node in stages.in_cell

        loops = [x for x in derivation.forward if x.is_recurrent]
        forward = [x for loop in loops for x in loop.lines if is_in_cell(x.variable)]
        forward = [x for x in forward if x.variable.piece or x.variable.name != Name("L")]
        backward = [
            line
            for line in derivation.lines
            if line.variable in self._used and line.variable.of and line.variable.of.kind == "value"
            if is_in_cell(line.variable)
        ]
        lines = [*(forward if len(forward) < 5 else []), *backward]
        notes = [" = ".join(NOTATION.sides(as_written(line))) for line in lines]
        for argument in (x.variable.of for x in backward if x.variable.of in arguments):
            assert argument
            name, gate = (NOTATION.name(each, None) for each in (argument, arguments[argument]))
            notes.append(f"{name} is what goes into {gate}'s activation")
        return notes if len(notes) < 8 else []
