"""What the boxes of the steps and folded views say."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...autograd.graph import Node
from ...runs.elements import is_move, operation
from ...runs.loops import Loop
from ...runs.recording import Recording
from .choices import count
from .labels import Label, shape_text, summary, symbol, text
from .outline import Box, Outline, is_cut
from .stages import Stage, origin


class Captions:
    def __init__(self, recording: Recording, outline: Outline) -> None:
        self.recording, self.outline = recording, outline

    def labels(self, box: Box) -> list[Label]:
        """One label for each state of a cell, and one for any other box."""
        outline, loop = self.outline, box.row.loop
        if loop and box.is_start:
            return [self._start(loop, name) for name in loop.states]
        is_repeated = len(box.row.boxes) > 1 or len(box.stages) != 1
        if box.column in outline.gaps and (is_repeated or np.ndim(box.stages[0].when)):
            skipped = count(len(outline.columns[box.column]), "step")
            return [Label("⋯", [skipped] if loop else [], kind="gap")]
        if loop:
            return [self._state(loop, name, box) for name in loop.states]
        if is_cut(box):
            return [Label("✂ cut", ["detached: no", "gradient passes"], kind="cut")]
        return [self._stage(box)]

    def header(self, box: Box) -> str | None:
        """A run's name, over the box that it starts with."""
        loop = box.row.loop
        boxes = list(box.row.boxes.values())
        if not loop or box is not next((each for each in boxes if each.is_start), boxes[0]):
            return None
        weights = self.weights(loop)
        is_frozen = weights and not any(weight.requires_grad for weight in weights)
        return f"{loop.run.name}, frozen" if is_frozen else loop.run.name

    def weights(self, loop: Loop) -> list[Node]:
        """The weights that a run's steps share."""
        weights = self.outline.stages.weights
        last = self.outline.stages.cells[loop, next(reversed(loop.steps))]
        found = (w for node in last for each in node.inputs for w in weights.get(each, ()))
        return list(dict.fromkeys(found))

    def _steps(self, box: Box) -> list[int]:
        outline = self.outline
        if outline.folded and box.row.loop:
            return list(box.row.loop.steps)
        return [outline.timeline.moments[moment][1] for moment in outline.columns[box.column]]

    def _subscript(self, box: Box) -> int | str:
        return "t" if self.outline.folded else self._steps(box)[0]

    def _start(self, loop: Loop, name: str) -> Label:
        node = loop.initial.get(name)
        if node is None:
            return Label(symbol(name, "init"), ["not read"])
        source = origin(node)
        is_learnt = source.name and source.requires_grad and not source.inputs
        given = f"{source.name}: " if is_learnt else ""
        gradient = partial(self.recording.gradient, node)
        shown = gradient if self.recording.shows_gradient(node) else None
        return Label(symbol(name, "init"), [given + summary(node.value)], shown)

    def _state(self, loop: Loop, name: str, box: Box) -> Label:
        recording, folded = self.recording, self.outline.folded
        title = symbol(name, self._subscript(box))
        steps = [step for step in self._steps(box) if step in loop.states[name]]
        if not steps:
            return Label(title, ["not used"])
        node = loop.states[name][steps[0]]

        def gradient() -> np.ndarray:
            return _joined([recording.state_gradient(loop, name, step) for step in steps])

        detail = shape_text(node.value.shape) if folded else summary(node.value)
        return Label(title, [detail], gradient if recording.shows_gradient(node) else None)

    def _stage(self, box: Box) -> Label:
        recording, stage = self.recording, box.stages[0]
        node, call = stage.result, stage.call
        is_root, is_input = node is recording.root, not node.inputs
        is_repeated = len(box.row.boxes) > 1 or len(box.stages) > 1 or np.ndim(stage.when) > 0
        what = call.name if call else _operations(stage)
        name = node.name
        if is_input:
            name = name or ("x" if np.any(stage.when >= 0) else "input")
        elif is_root:
            name = name or ("loss" if node.value.size == 1 else "output")
        if name:
            title = symbol(name, self._subscript(box) if is_repeated else None)
            details = [what] if what else []
        elif call and call.attribute:
            title, details = text(call.attribute), [what]
        else:
            title, details = text(what), []

        moments = self.outline.columns[box.column]
        value = self._part(stage, node.value, moments[:1])
        is_all_steps = self.outline.folded and is_repeated
        details.append(shape_text(value.shape) if is_all_steps else summary(value))

        def gradient() -> np.ndarray:
            parts = [self._part(s, recording.gradient(s.result), moments) for s in box.stages]
            return _joined(parts)

        shown = recording.shows_gradient(node) and not is_root and not is_input
        return Label(title, details, gradient if shown else None, "input" if is_input else "value")

    def _part(self, stage: Stage, array: np.ndarray, moments: list[int]) -> np.ndarray:
        """The elements that belong to some moments, without the time axis if that leaves one."""
        if isinstance(stage.when, int):
            return array
        chosen = np.isin(stage.when, moments)
        axes = [axis for axis, size in enumerate(chosen.shape) if size > 1]
        if len(axes) > 1:
            return array[np.broadcast_to(chosen, array.shape)]
        part = np.compress(chosen.ravel(), array, axes[0])
        return part.squeeze(axes[0]) if part.shape[axes[0]] == 1 else part


def _operations(stage: Stage) -> str:
    names = [made.name for node in stage.nodes if (made := operation(node)) and not is_move(node)]
    names = [name.replace("concatenate", "concat") for name in dict.fromkeys(names)]
    return ", ".join(names if len(names) <= 2 else ["…", names[-1]])


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([each.ravel() for each in arrays])
