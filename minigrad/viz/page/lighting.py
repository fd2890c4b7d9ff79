"""What each scene lights, and in which one each number of the picture appears."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ..diagram.diagram import Arrow, Diagram
from ..diagram.labels import Label, shape_text, summary
from .scenes import Scene


class Lighting:
    def __init__(self, diagram: Diagram, scenes: list[Scene]) -> None:
        self.diagram, self.scenes, self.last = diagram, scenes, len(scenes) - 1
        self.solid = [x for x in diagram.arrows if x.kind in ("forward", "hand-over")]
        self.fed = {arrow.target for arrow in self.solid}  # The other boxes are given.
        self.table = {box.id for box in diagram.boxes if box.label.kind == "contribution"}
        self.dashed = {(x.source, x.target): x.id for x in diagram.arrows if x.kind == "gradient"}
        self.cells, self.steps = self._frames("states"), self._frames("step")
        self.passed: dict[int, set[str]] = defaultdict(set)  # the boxes within a scene's line
        self.computed_at, self.reached_at = self._times("Forward"), self._times("Backward")

    def _frames(self, kind: str) -> dict[str, str]:
        """For each box in a frame of this kind, the id of that frame."""
        frames = [frame for frame in self.diagram.frames if frame.kind == kind]
        return {box: frame.id for frame in frames for box in frame.boxes}

    def _times(self, part: str) -> dict[str, int]:
        """The scene that completes each box's value, or its gradient.

        A box that no line writes, such as one operation of a long line, is completed by the first
        scene that needs it.
        """
        own = [(number, scene) for number, scene in enumerate(self.scenes) if scene.part == part]
        times = {box: number for number, scene in own for box in scene.writes}
        needs = defaultdict(list)
        for arrow in self.solid:
            if part == "Backward":
                needs[arrow.source].append(arrow.target)
            elif arrow.source in self.fed:
                needs[arrow.target].append(arrow.source)
        for number, scene in own:
            pending = [x for x in scene.writes if times[x] == number]
            for box in pending:  # The list grows as it is read.
                missing = [x for x in needs[box] if x not in times]
                times |= dict.fromkeys(missing, number)
                pending += missing
                self.passed[number].update(missing if self.diagram.view == "ops" else ())
        return times

    def lit(self, number: int) -> dict[str, list[str]]:
        """The boxes and arrows that a scene lights, by the class that they then have."""
        scene, passed = self.scenes[number], self.passed[number]
        written, senders = {*scene.writes, *scene.towards}, {*scene.senders, *passed}
        # In the ops view, each step has its own copy of a weight, and of the state that it reads.
        steps = {self.steps[box] for box in written if box in self.steps}
        far = {box for box, step in self.steps.items() if steps and step not in steps}
        reads = (set(scene.reads) - far - self.table) | senders
        if scene.part == "Forward":
            arrows, backwards = [x.id for x in self._between(reads, written | passed)], []
        else:  # Where no dashed arrow brings the gradient, it comes back along the solid one.
            solid = self._between({*scene.writes, *passed}, senders)
            arrows = [self.dashed.get((x.target, x.source), x.id) for x in solid]
            backwards = [x.id for x in solid if x.id in arrows]
        return {
            "writes": sorted({*scene.writes, *arrows}),
            "towards": scene.towards,
            "reads": sorted(reads - written),
            "reversed": backwards,
        }

    def _between(self, sources: set[str], targets: set[str]) -> list[Arrow]:
        """The solid arrows between some boxes. An arrow into a frame reaches all its states."""
        ends = {self.cells.get(box, box) for box in targets}
        leaving = (arrow for arrow in self.solid if arrow.source in sources)
        return [arrow for arrow in leaving if self.cells.get(arrow.target, arrow.target) in ends]

    def hidden(self) -> dict[str, dict[str, Any]]:
        """For each box and arrow that has numbers: where they are, and when they appear."""
        found: dict[str, dict[str, Any]] = {}
        last_forward = max(self.computed_at.values(), default=0)
        for box in (each for each in self.diagram.boxes if each.values):
            label, reached = box.label, self.reached_at.get(box.id, self.last)
            if box.id in self.table:
                found[box.id] = {"shownAt": reached}
                continue
            computed = self.computed_at.get(box.id, last_forward if box.id in self.fed else 0)
            found[box.id] = {"valueAt": computed, **_number_lines(label)}
            found[box.id] |= {"gradientAt": reached} if label.gradient else {}
        for (_, target), arrow in self.dashed.items():
            found[arrow] = {"shownAt": self.reached_at.get(target, self.last)}
        return found


def _number_lines(label: Label) -> dict[str, int]:
    """The lines of a box at which its value and its gradient start. The heading is line 0."""
    after_details = 1 + len(label.details)
    if label.value is None:
        return {"gradientLine": after_details}
    if label.heading != label.title:
        return {"valueLine": 0, "gradientLine": after_details}
    is_shape = summary(label.value) == shape_text(label.value.shape)
    return {"gradientLine": after_details + 1} | ({} if is_shape else {"valueLine": after_details})
