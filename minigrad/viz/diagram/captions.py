"""What the boxes and arrows of the steps and folded views say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...autograd.core import Node
from ...runs.elements import NONE, is_copy, same_elements
from ...runs.loops import INITIAL, Loop, Series
from ..formulas.boxes import NOTATION, BoxFormulas
from ..formulas.stages import Stage, origin
from ..terms.terms import Variable
from .abridging import GAP, abridge
from .choices import Tokens, count
from .labels import ArrowLabel, Label, Markup, is_small, numbers_text, shape_text, text, width
from .outline import End, Outline, Pair, Slot, is_cut

MOST_WEIGHTS = 24  # At most this many weights have their numbers written out.
LONGEST_FORMULA, LONGEST_LOSS = 19, 30  # in ems


class Captions:
    """The labels of an outline's slots and links."""

    def __init__(self, outline: Outline, tokens: Tokens, numbers: bool) -> None:
        self.numbers = numbers  # without them, a box has only its symbol
        self.outline, self.stages, self.timeline = outline, outline.stages, outline.timeline
        self.recording, loops = self.stages.recording, self.timeline.loops
        self.shared = list(dict.fromkeys(x for loop in loops for x in self._weights(loop)))
        self.variables = outline.variables
        weights = (x for x in self.stages.weights if not x.inputs and x in self.variables.of)
        self.symbols = {node: NOTATION.name(self.variables.of[node], None) for node in weights}
        shown: dict[Variable, set[int]] = defaultdict(set)
        for variable, step in map(self._computed, outline.slots):
            if variable and numbers:
                shown[variable].update(variable.steps if step is None else [step])
        self.formulas = BoxFormulas(self.variables, dict(shown), is_folded=outline.is_folded)
        self.tokens = {
            self._input_under(box): tokens[box.row.cell.loop, box.steps[0]]
            for box in outline.slots
            if box.row.cell and not box.is_gap and not box.is_start
            if (box.row.cell.loop, box.steps[0]) in tokens
        }

    def _input_under(self, box: Slot) -> Slot:
        """The slot of the input that a step reads, or else the step's own slot."""
        found = [box]
        for each in found:  # The list grows, until it has all that leads to the box in its step.
            sources = (a.slot for a, b in self.outline.links if b.slot is each)
            found += [x for x in sources if x.moments == box.moments and x not in found]
        fed = {target.slot for _, target in self.outline.links}
        ends = (x for x in found if x.stages and (x not in fed or not x.stages[0].result.inputs))
        inputs = (each for each in ends if not is_cut(each))
        return next(inputs, box)

    def labels(self, box: Slot) -> list[Label]:
        """One label for each of a cell's states and shown gates, and one for any other slot."""
        first, *others = self._labels(box)
        if box in self.tokens:
            first = replace(first, title=f"{first.title} {self.tokens[box]}", is_name=False)
        return [label if self.numbers else label.bare() for label in (first, *others)]

    def _labels(self, box: Slot) -> list[Label]:
        cell = box.row.cell
        if cell and box.is_start:
            return [self._start_label(cell.loop, name) for name in cell.states]
        if box.stages and box.stages[0] in self.outline.left_out:
            return [Label(GAP, [f"{len(box.stages):,} more"], kind="gap")]
        if box.is_gap and (cell or self._is_repeated(box)):
            return [Label(GAP, [count(len(box.steps), "step")] if cell else [], kind="gap")]
        if cell:
            states = [self._state_label(cell.loop, name, box) for name in cell.states]
            return states + [self._gate_label(series, box) for series in cell.gates.values()]
        if is_cut(box):
            return [Label("✂ cut", ["detached: no", "gradient passes"], kind="cut")]
        return [self._stage_label(box)]

    def _weight_labels(self, weights: Iterable[Node], most: int) -> list[Label]:
        """Each weight's symbol; in a small model, with its value if that is one number."""
        has_values = self.numbers and self.stages.are_small and not self.outline.is_folded
        values = {self.symbols[x]: x.value if x.value.size == 1 else None for x in weights}
        labels = [
            Label(name, value=value if has_values else None, is_name=True)
            for name, value in values.items()
        ]
        return abridge(labels, most, gap=Label(GAP))

    def listed(self, weights: Iterable[Node], most: int) -> Markup:
        return ", ".join(label.heading for label in self._weight_labels(weights, most))

    def arrow(self, pairs: list[Pair]) -> ArrowLabel:
        """The one label of some links that enter a slot together."""
        links, is_folded = [self.outline.links[pair] for pair in pairs], self.outline.is_folded
        weights = self._weight_labels((x for link in links for x in link.weights), 4)
        if is_folded and any(link.is_initial for link in links):
            if not weights and any(link.is_input for link in links):
                weights = [Label("input")]
            weights = [Label("init"), *weights]
        label = ArrowLabel(weights)
        cell, lanes = pairs[0][0].slot.row.cell, sorted({source.lane for source, _ in pairs})
        if cell and lanes != [0]:  # an arrow out of a frame carries its top state by default
            label.states = ", ".join(
                self._state_symbol(cell.loop, cell.states[x], None) for x in lanes
            )
        if is_folded:
            label.delay = _delay_text({x for link in links for x in link.delays if x is not None})
        return label

    def along_row(self, pair: Pair) -> ArrowLabel:
        """The label of a link along a state's own lane. Only the top lane has room to wrap it."""
        source, target = pair
        may_wrap = source.lane == target.lane == 0 or source.slot is target.slot
        return replace(self.arrow([pair]), states="", may_wrap=may_wrap)

    def small_weights(self) -> list[Markup]:
        """Lines with the values of a small model's weights that stand on no arrow."""
        links = self.outline.links.values()
        written = {x for link in links for x in link.weights if x.value.size == 1}
        entries = [
            f"{self.symbols[x]} = {numbers_text(x.value)}"
            for x in self.stages.weights
            if self.stages.are_small and not x.inputs and is_small(x.value) and x not in written
        ]
        entries = abridge(entries, MOST_WEIGHTS, gap=GAP)
        return [",  ".join(entries[start : start + 3]) for start in range(0, len(entries), 3)]

    def header(self, box: Slot) -> str | None:
        """A run's name, over the box that it starts with."""
        cell, boxes = box.row.cell, list(box.row.slots.values())
        if not cell or box is not boxes[0] or not (cell.remembers or len(cell.loop.states) == 1):
            return None
        weights = self._weights(cell.loop)
        is_frozen = weights and not any(weight.requires_grad for weight in weights)
        if is_frozen:
            return f"{cell.loop.name}, frozen"
        if self.timeline.loops == [cell.loop] and cell.loop.is_marked:
            return None  # A lone hand-written loop is only called "loop", which says nothing.
        return cell.loop.name

    def gradient_along(self, source: End, target: End) -> np.ndarray | None:
        """The gradient that a state gets back along an arrow, or None if it gets nothing."""
        cell, other = source.slot.row.cell, target.slot.row.cell
        if not (cell and other and self.recording.has_gradients) or self.outline.is_folded:
            return None
        loop, name = cell.loop, cell.states[source.lane]
        steps = [INITIAL] if source.slot.is_start else source.slot.steps
        state = loop.handed_on(name, steps[-1])
        if not state or state.value.dtype.kind != "f":
            return None
        if other is not cell:  # as a decoder starts from its encoder's state
            loop, name, steps = other.loop, other.states[target.lane], [INITIAL]
            if not (target.slot.is_start and same_elements(loop.initial[name], [state])):
                return None
        if loop.is_marked and other is cell:  # each step that reads a state has its own arrow
            readers, gradients = set(target.slot.steps), []
            for reading in filter(None, (loop.readings.get((name, step)) for step in steps)):
                if uses := tuple(x for x in reading.uses if loop.step_of[x.reader] in readers):
                    gradients.append(self.recording.through(reading._replace(uses=uses)))
        else:
            gradients = [self.recording.future_gradient(loop, name, steps[-1])]
        return _joined(gradients) if any(each.any() for each in gradients) else None

    def _weights(self, loop: Loop) -> list[Node]:
        """The weights that every step of a run uses."""
        weights = self.stages.weights
        uses = [
            [w for node in nodes for x in node.inputs if x in weights for w in weights[x]]
            for nodes in loop.steps.values()
        ]
        everywhere = set(uses[0]).intersection(*uses)
        return [weight for weight in dict.fromkeys(uses[-1]) if weight in everywhere]

    def _is_repeated(self, box: Slot) -> bool:
        """Whether a slot's stage occurs at several steps."""
        has_many = len(box.row.slots) > 1 or len(box.stages) > 1
        return has_many or (np.ndim(box.stages[0].when) > 0 and box.moments != [NONE])

    def _state_symbol(self, loop: Loop, name: str, step: int | str | None) -> Markup:
        """A state's symbol. The step is passed as text, so it shows even if it lacks the state."""
        variable = self.variables.in_runs[loop, name]
        return NOTATION.name(variable, None if step is None else str(step))

    def _start_label(self, loop: Loop, name: str) -> Label:
        title, node = self._state_symbol(loop, name, "init"), loop.initial.get(name)
        if node is None:
            starts = self.stages.lag_starts.get(loop)
            return Label(title, [count(len(starts), "tensor") if starts else "not read"])
        source = origin(node)
        is_learnt = source.name and source.requires_grad and not source.inputs
        given = [text(f"{source.name}")] if is_learnt else []
        gradient = partial(self.recording.future_gradient, loop, name, INITIAL)
        shown = gradient if self.recording.shows_gradient(node) else None
        return Label(title, given, shown, value=node.value, is_name=True)

    def _state_label(self, loop: Loop, name: str, box: Slot) -> Label:
        title = self._state_symbol(loop, name, "t" if self.outline.is_folded else box.steps[0])
        gradient_at = partial(self.recording.state_gradient, loop, name)
        label = self._series_label(title, loop.states[name], box, gradient_at)
        if label.gradient and not self.outline.is_folded:
            label.parts = self._gradient_parts(loop, name, box.steps[0])
        return label

    def _gate_label(self, series: Series, box: Slot) -> Label:
        variable = self.variables.of[next(iter(series.values()))]
        title = NOTATION.name(variable, "t" if self.outline.is_folded else box.steps[0])
        return self._series_label(title, series, box, lambda t: self.recording.gradient(series[t]))

    def _series_label(
        self, title: Markup, series: Series, box: Slot, gradient_at: Callable[[int], np.ndarray]
    ) -> Label:
        """The label of a state or a gate: at one step, or in the folded view over all of them."""
        steps = [step for step in box.steps if step in series]
        if not steps:
            return Label(title, ["not used"])
        node = series[steps[0]]

        def gradient() -> np.ndarray:
            return _joined([gradient_at(step) for step in steps])

        shown = gradient if self.recording.shows_gradient(node) else None
        if self.outline.is_folded:
            return Label(title, [shape_text(node.value.shape)], shown)
        return Label(title, [], shown, value=node.value, is_name=True)

    def _gradient_parts(self, loop: Loop, name: str, step: int) -> tuple[np.ndarray, np.ndarray]:
        """A state's gradient in two parts: from its own step, and from later steps."""
        total = self.recording.state_gradient(loop, name, step)
        future = self.recording.future_gradient(loop, name, step)
        with np.errstate(all="ignore"):
            is_rounding = np.abs(total - future) <= 8 * np.finfo(total.dtype).eps * np.abs(future)
            return np.where(is_rounding, 0, total - future), future

    def gradient_from_above(self, source: End) -> np.ndarray | None:
        """The gradient that a small state gets from its own step, if one arrow brings all of it."""
        box, cell = source.slot, source.slot.row.cell
        onward = [b for a, b in self.outline.links if a == source and b.slot.row is not box.row]
        if not cell or box.is_gap or len(box.steps) != 1 or len(onward) != 1:
            return None
        state, step = cell.loop.states[cell.states[source.lane]].get(box.steps[0]), box.steps[0]
        if not state or not is_small(state.value) or not self.recording.shows_gradient(state):
            return None
        rest = [x for x in cell.loop.cell(step) if state in x.inputs and not is_copy(x)]
        is_alone = not rest and onward[0].slot.moments in (box.moments, [NONE])
        gradient, _ = self._gradient_parts(cell.loop, cell.states[source.lane], step)
        return gradient if is_alone and gradient.any() else None

    def _step(self, slot: Slot) -> int | None:
        """Which step of its variable a stage's slot shows. None stands for all, or for any."""
        stage = slot.stages[-1]
        if self.outline.is_folded and self._is_repeated(slot):
            return None
        if isinstance(stage.when, int):
            place = self.variables.places.get(stage.result)
            return place.step if place and not place.time else None
        return self.timeline.columns[slot.moments[0]][1] if slot.moments != [NONE] else None

    def _computed(self, slot: Slot) -> tuple[Variable | None, int | None]:
        """The variable and the step of the formula in a slot, if it has one."""
        is_left_out = not slot.stages or slot.stages[0] in self.outline.left_out
        if is_left_out or (slot.is_gap and self._is_repeated(slot)):
            return None, None
        stage, step = slot.stages[-1], self._step(slot)
        variable = self.variables.of.get(stage.result)
        if not variable or self.variables.is_given(variable):
            return None, None
        is_part = not variable.is_timed and np.ndim(stage.when)  # Its formula is for all of it.
        return (None, None) if is_part or step not in (None, *variable.steps) else (variable, step)

    def _stage_label(self, box: Slot) -> Label:
        recording, stage, step = self.recording, box.stages[-1], self._step(box)
        node, variable = stage.result, self.variables.of[stage.result]
        is_root, is_input = node is recording.root, not node.inputs
        is_repeated, folded = self._is_repeated(box), self.outline.is_folded
        variable = replace(variable, is_timed=variable.is_timed or is_repeated)
        title = NOTATION.name(variable, "t" if folded and is_repeated else step)
        is_loss = is_root and not node.name and node.value.size == 1
        details = ["no gradient"] if recording.came_from(node) else []
        details += [text(stage.module.attribute or stage.module.name)] if stage.module else []
        if (computed := self._computed(box)[0]) and self.numbers:
            room = LONGEST_LOSS if is_root else LONGEST_FORMULA
            may_abridge = not (stage.module or is_loss)  # Their names say more than half a formula.
            formula = self.formulas.text(computed, step, lambda x: width(x, 1) <= room, may_abridge)
            details += [f"{title} = {formula}" if is_loss else formula] if formula else []
        title = "loss" if is_loss else title

        first_moment = np.intersect1d(stage.when, box.moments)[:1].tolist()
        value: Any = self._at_moments(stage, node.value, first_moment)
        if folded and is_repeated:
            details, value = [*details, shape_text(value.shape)], None

        def gradient() -> np.ndarray:
            parts = [
                self._at_moments(s, recording.gradient(s.result), box.moments) for s in box.stages
            ]
            return _joined(parts)

        shown = recording.shows_gradient(node) and not is_root and not is_input
        kind = "input" if is_input else "value"
        return Label(title, details, gradient if shown else None, kind, value, is_name=True)

    def _at_moments(self, stage: Stage, array: np.ndarray, moments: list[int]) -> np.ndarray:
        """The elements that belong to some moments. For a single step, the time axis is dropped."""
        if isinstance(stage.when, int):
            return array
        chosen = np.isin(stage.when, moments)
        axes = [axis for axis, size in enumerate(chosen.shape) if size > 1]
        if len(axes) > 1:
            return array[np.broadcast_to(chosen, array.shape)]
        part = np.compress(chosen.ravel(), array, axes[0])
        return part.squeeze(axes[0]) if part.shape[axes[0]] == 1 else part


def _delay_text(delays: set[int]) -> Markup:
    """The steps, such as t − 1, that a folded arrow comes from; nothing if that is just t."""
    if delays <= {0}:
        return ""
    steps = [f"t {'−' if x > 0 else '+'} {abs(x)}" if x else "t" for x in sorted(delays, key=abs)]
    return ", ".join(abridge(steps, 3, gap=GAP))


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([each.ravel() for each in arrays])
