"""What each scene lights, and in which one each number of the picture appears."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ..diagram.diagram import Diagram
from ..diagram.labels import Label, shape_text, summary
from .scenes import Scene


class Lighting:
    def __init__(self, diagram: Diagram, scenes: list[Scene]) -> None:
        self.diagram, self.last = diagram, len(scenes) - 1
        self.solid = [x for x in diagram.arrows if x.kind in ("forward", "hand-over")]
        self.dashed = {(x.source, x.target): x.id for x in diagram.arrows if x.kind == "gradient"}
        frames = (frame for frame in diagram.frames if frame.kind == "states")
        self._frames = {box: frame.id for frame in frames for box in frame.boxes}
        self.computed_at = self._times(scenes, "Forward")
        self.reached_at = self._times(scenes, "Backward")

    def _times(self, scenes: list[Scene], part: str) -> dict[str, int]:
        """The scene that completes each box's value, or its gradient.

        A box that no line writes, such as one operation of a long line, is written by the first
        scene that needs it.
        """
        own = [(number, scene) for number, scene in enumerate(scenes) if scene.part == part]
        times = {box: number for number, scene in own for box in scene.writes}
        needs, fed = defaultdict(list), {arrow.target for arrow in self.solid}
        for arrow in self.solid:
            if part == "Backward":
                needs[arrow.source].append(arrow.target)
            elif arrow.source in fed:
                needs[arrow.target].append(arrow.source)
        for number, scene in own:
            for box in (pending := [x for x in scene.writes if times[x] == number]):
                missing = [x for x in needs[box] if x not in times]
                times |= dict.fromkeys(missing, number)
                pending += missing
                scene.reads += missing if self.diagram.view == "ops" else []
                scene.senders += missing if self.diagram.view == "ops" else []
        return times

    def lit(self, scene: Scene) -> dict[str, list[str]]:
        """The boxes and arrows that a scene lights, by the class that they then have."""
        written = {*scene.writes, *scene.towards}
        writes, backwards = set(scene.writes), set()
        if scene.part == "Forward":  # An arrow enters a frame as a whole.
            targets = {self._frame(box) for box in {*written, *self._on_the_way(scene)}}
            arrows = (x for x in self.solid if x.source in scene.reads)
            writes |= {x.id for x in arrows if self._frame(x.target) in targets}
        else:
            senders = {self._frame(box) for box in scene.senders}
            sources = {*scene.writes, *self._on_the_way(scene)}
            for arrow in self.solid:
                if arrow.source in sources and self._frame(arrow.target) in senders:
                    dashed = self.dashed.get((arrow.target, arrow.source))
                    writes.add(dashed or arrow.id)
                    backwards |= set() if dashed else {arrow.id}
        classes = {"writes": writes, "reversed": backwards, "towards": set(scene.towards)}
        classes["reads"] = set(scene.reads) - written
        return {name: sorted(ids) for name, ids in classes.items()}

    def _frame(self, box: str) -> str:
        return self._frames.get(box, box)

    def _on_the_way(self, scene: Scene) -> list[str]:
        """In the ops view, a line passes through several boxes."""
        return scene.senders if self.diagram.view == "ops" else []

    def hidden(self) -> dict[str, dict[str, Any]]:
        """For each box and arrow that has numbers: where they are, and when they appear."""
        found: dict[str, dict[str, Any]] = {}
        for box in (each for each in self.diagram.boxes if each.values):
            label, reached = box.label, self.reached_at.get(box.id, self.last)
            if label.kind == "contribution":
                found[box.id] = {"shownAt": reached}
                continue
            found[box.id] = {"valueAt": self.computed_at.get(box.id, 0), **_number_lines(label)}
            found[box.id] |= {"gradientAt": reached} if label.gradient else {}
        for (_, target), arrow in self.dashed.items():
            found[arrow] = {"shownAt": self.reached_at.get(target, self.last)}
        return found


def _number_lines(label: Label) -> dict[str, int]:
    """The line of a box that has its value, and its gradient's first. The heading is line 0."""
    after_details = 1 + len(label.details)
    if label.value is None:
        return {"gradientLine": after_details}
    if label.heading != label.title:
        return {"valueLine": 0, "gradientLine": after_details}
    is_shape = summary(label.value) == shape_text(label.value.shape)
    return {"gradientLine": after_details + 1} | ({} if is_shape else {"valueLine": after_details})
