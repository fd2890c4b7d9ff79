"""The scenes of a graph that has no derivation: each box's term, with the graph's own numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...runs.timeline import Timeline
from ..diagram.choices import padding_notes
from ..diagram.diagram import Box, Diagram
from ..diagram.labels import text
from ..formulas.boxes import NOTATION, BoxFormulas
from ..formulas.stages import Stages
from ..formulas.variables import Variables
from ..terms.terms import Line, Variable
from .boxes import Boxes
from .scenes import Scene, outcome, put_numbers, steps_text, titled


class RecordedScenes:
    def __init__(self, diagram: Diagram, timeline: Timeline) -> None:
        self.diagram, self.timeline, self.notes = diagram, timeline, padding_notes(timeline.loops)
        self.variables = Variables(Stages(timeline))
        self.boxes = Boxes(diagram, self.variables)
        self.arrows = [arrow for arrow in diagram.arrows if arrow.kind != "gradient"]
        position = {node: number for number, node in enumerate(timeline.recording.order)}

        def when_computed(box: Box) -> int:
            return max(position.get(value.node, 0) for value in box.values if value.node)

        boxes = [box for box in diagram.boxes if box.label.kind not in ("contribution", "weight")]
        self.order = sorted((box for box in boxes if box.values), key=when_computed)
        self.shown = {box: self._shown_in(box) for box in self.order}
        # Gates have no boxes, so their lines are needed at the steps of the states that read them.
        steps: dict[Variable, set[int]] = defaultdict(set)
        for variable, step in filter(None, self.shown.values()):
            runs = [loop for (loop, _), x in self.variables.in_runs.items() if x is variable]
            gates = [x for (loop, _), x in self.variables.in_runs.items() if loop in runs]
            for each in (variable, *gates):
                steps[each] |= {step} & each.pieces.keys()
        self.formulas = BoxFormulas(self.variables, dict(steps))

    def __iter__(self) -> Iterator[Scene]:
        yield Scene("Given", "", notes=self.notes)
        fed = {arrow.target for arrow in self.arrows}
        scenes = {box: self._forward(box) for box in self.order}
        yield from (scene for box, scene in scenes.items() if box.id in fed or self.shown[box])
        if not self.timeline.recording.has_gradients:
            return
        for box, scene in reversed(scenes.items()):
            readers = [arrow.target for arrow in self.arrows if arrow.source == box.id]
            back = Scene("Backward", scene.title, scene.equations[-1:], notes=self.notes)
            back.writes, back.reads, back.senders = [box.id], readers, readers
            if box.label.gradient:
                back.equations.append(f"δ{self._name(box)}")
                back.result = outcome(box.label.gradient())
            if box.label.gradient or box.id in self.boxes.gaps:
                yield back
        for weight in (each for each in self.variables.all if each.kind == "weight"):
            if weight.piece.node.requires_grad:
                name = NOTATION.name(replace(weight, kind="gradient", of=weight))
                result = outcome(self.timeline.recording.gradient(weight.piece.node))
                boxes = self.boxes.of(weight, None)
                yield Scene("Backward", name, [name], result=result, writes=boxes)

    def _shown_in(self, box: Box) -> tuple[Variable, int] | None:
        """What a box shows, if it needs a formula. Of several steps, the last one is taken."""
        node, place = box.values[-1]
        if not node or box.id in self.boxes.gaps or self.diagram.view == "ops":
            return None
        keys = [(x, step) for x, step in self.boxes.keys(node, place) if step in x.pieces]
        computed = [(x, step or 0) for x, step in keys if not self.variables.is_given(x)]
        return computed[-1] if computed else None

    def _name(self, box: Box) -> str:
        """A box's symbol, which in the ops view stands before its formula if it has one."""
        name, *formula = box.label.title.split(" = ")
        return name.removeprefix("loss ") if formula or " " not in name else f"({name})"

    def _forward(self, box: Box) -> Scene:
        places = [place for _, place in box.values if place and place[1] >= 0]
        steps = list(dict.fromkeys(step for _, step in places))
        where = [text(places[0][0].name), steps_text(steps)] if places else []
        scene = Scene("Forward", titled(*where, box.label.title.split(" = ")[0]), notes=self.notes)
        scene.equations, scene.writes = [box.label.title], [box.id]
        scene.reads = [arrow.source for arrow in self.arrows if arrow.target == box.id]
        value = box.label.value
        scene.result = "" if value is None else outcome(value)
        if (shown := self.shown[box]) and (line := self.formulas.line(*shown)):
            step = shown[1]
            lines = [*self._gates_of(line, step).values(), line]
            scene.equations = [" = ".join(NOTATION.sides(each, step)) for each in lines]
            symbols = [x for each in lines for x in each.term.symbols()]
            read = [(x.variable, t) for x in symbols for t in x.steps_at(step)]
            scene.reads = [box for pair in read for box in self.boxes.of(*pair)] or scene.reads
            if value is not None:
                put_numbers(scene, line, step, value, _recorded, NOTATION)
        return scene

    def _gates_of(self, line: Line, step: int) -> dict[Variable, Line]:
        """The lines of the gates that a line reads and no box shows, each after those it reads."""
        found: dict[Variable, Line] = {}
        for read in (x.variable for x in line.term.symbols() if x.steps_at(step) == [step]):
            if not self.boxes.of(read, step) and (own := self.formulas.line(read, step)):
                found |= self._gates_of(own, step) | {read: own}
        return found


def _recorded(variable: Variable, step: int) -> np.ndarray | None:
    piece = variable.pieces.get(step)
    return piece.value if piece and variable.name else None
