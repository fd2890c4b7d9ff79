"""A picture as plain data: boxes, arrows and frames. Units are points, and y grows upwards.

Every id is unique in its diagram, is the same whenever the same graph is drawn with the same
options, and becomes the id of an element of the SVG.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...autograd.core import Node
from ...runs.loops import Loop
from .circuit import Circuit
from .labels import ArrowLabel, Label, Markup
from .parts import Part

Point = tuple[float, float]
Size = tuple[float, float]
Place = tuple[Loop, int] | None  # a step of a run, or outside all of them


class Value(NamedTuple):
    """A node of the graph at one step. Of a node that holds many steps, it is that step's part."""

    node: Node | None  # None stands for the operations that are left out there
    place: Place


@dataclass(eq=False)
class Box:
    id: str
    label: Label
    centre: Point | None = None  # if the boxes have none, Graphviz places them
    size: Size = (0, 0)
    values: Sequence[Value] = ()  # those that it shows or stands for
    wires: Sequence[str] = ()  # of a dot or a name in a circuit; see `Arrow`


@dataclass(eq=False)
class Arrow:
    id: str
    source: str  # the id of a box
    target: str
    kind: Literal["forward", "gradient", "hand-over", "wire", "state line"] = "forward"
    curve: Sequence[Point] = ()  # the control points of Bézier curves
    tip: Point | None = None  # of the head, which starts where the curve ends
    label: ArrowLabel | None = None
    label_centre: Point = (0, 0)
    wires: Sequence[str] = ()  # in a circuit, the ids of the boxes whose results it carries


@dataclass(eq=False)
class Frame:
    id: str
    boxes: list[str]
    centre: Point
    size: Size
    title: Markup = ""
    title_centre: Point = (0, 0)
    kind: Literal["states", "step", "circuit"] = "states"


@dataclass(eq=False)
class Diagram:
    view: str
    titles: list[str]
    notes: list[Markup] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    scale: tuple[float, float] | None = None  # the gradient norms at the ends of the colour bar
    # In the cell view: each run's circuit, with the ids of the boxes that stand for its parts.
    circuits: list[tuple[Circuit, dict[Part, str]]] = field(default_factory=list)

    def connect(self, source: str, target: str) -> Arrow:
        """Add an arrow between two boxes."""
        arrow = Arrow(f"arrow{len(self.arrows)}", source, target)
        self.arrows.append(arrow)
        return arrow
