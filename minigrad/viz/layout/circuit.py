"""A circuit's parts as boxes, wires and a frame, with its equations underneath."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from contextlib import suppress

from ..diagram.diagram import Box, Diagram, Frame, Point, Size
from ..diagram.labels import Label, Markup, width
from ..diagram.parts import Part
from .curves import rounded, with_head
from .floorplan import Floorplan
from .wires import Blocked, Board, Site

FONT_SIZE, EQUATION_SIZE, EQUATION_HEIGHT = 15, 13, 24
HEIGHT, DOT, NAME_HEIGHT = 30, 7, 20  # of a part, a junction, and a wire's name
CLEARANCE, TRACK = 13, 12  # the room around a part, and that of a wire between parts
OUTSIDE = 22  # from the frame to the states and inputs
PITCHES = (4, 8, 16)  # lines of the grid for each row and column; a crowded circuit needs more
X, Y = 0, 1

Paths = dict[tuple[Part, Part], list[Site]]


def add_circuit(diagram: Diagram, parts: list[Part], equations: list[Markup]) -> dict[Part, str]:
    """Add a circuit under all that a diagram has, and return the id of each part's box.

    `parts` are in the order of computation. The `wires` of the arrows, dots and names say whose
    results they carry.
    """
    plan = Floorplan(parts)
    bottoms = [box.centre[Y] - box.size[Y] / 2 for box in diagram.boxes if box.centre]
    circuit = _Circuit(diagram, plan, top=min(bottoms, default=0) - 30)
    _add_equations(diagram, equations, circuit.width, circuit.bottom - 16)
    return {part: circuit.ids[part] for part in parts}


def _route(plan: Floorplan) -> tuple[Board, Paths]:
    """The states' lines are laid first, then the wires of junctions, then the shortest."""

    def urgency(pair: tuple[Part, Part]) -> tuple[bool, bool, int]:
        a, b = pair
        distance = abs(plan.column[a] - plan.column[b]) + abs(plan.row[a] - plan.row[b])
        return pair not in plan.straight, "junction" not in (a.kind, b.kind), distance

    pairs = sorted(((x, part) for part in plan.parts for x in plan.sources[part]), key=urgency)
    rows = [plan.row[part] for part in plan.parts if part.kind != "input"]
    for pitch in PITCHES:
        sites = {part: (pitch * plan.column[part], pitch * plan.row[part]) for part in plan.parts}
        low = 1, pitch * (min(0, *rows) - 1) + 1
        high = pitch * max(plan.column.values()) - 1, pitch * (max(rows) + 1)
        board = Board(sites, plan.on_line, low, high)
        with suppress(Blocked):
            return board, {pair: board.connect(*pair) for pair in pairs}
    raise ValueError('This step has too many wires for a circuit. Use view="ops".')


def _label(part: Part) -> Label:
    kind = "sign" if part.kind == "operation" and len(part.text) == 1 else part.kind
    return Label(part.text, kind=kind, font_size=FONT_SIZE)


def _size(part: Part) -> Size:
    if part.kind == "junction":
        return DOT, DOT
    is_round = _label(part).kind == "sign"
    wide = HEIGHT if is_round else max(width(part.text, FONT_SIZE) + 14, 50)
    return wide, HEIGHT


def _name_size(part: Part) -> Size:
    return width(part.name, FONT_SIZE) + 4, NAME_HEIGHT


class _Circuit:
    """Gives each line of the grid just the room that its parts and wires need."""

    def __init__(self, diagram: Diagram, plan: Floorplan, top: float) -> None:
        self.diagram, self.plan = diagram, plan
        self.board, self.paths = _route(plan)
        self.sites, first = self.board.sites, len(diagram.boxes)
        self.ids = {part: f"n{first + number}" for number, part in enumerate(plan.parts)}
        self.wires: dict[Part, list[str]] = {}  # a junction carries on those of its sources
        for part in plan.parts:
            joined = [wire for x in plan.sources[part] for wire in self.wires[x]]
            self.wires[part] = joined if part.kind == "junction" else [self.ids[part]]
        self.names = {
            x: self._name_offset(x, path) for (x, _), path in self.paths.items() if x.name
        }

        reach = self._reaches()
        (self.x, self.width), (y, height) = _spaced(reach[X]), _spaced(reach[Y])
        self.bottom = top - height - CLEARANCE
        self.x = {line: x - self.width / 2 for line, x in self.x.items()}
        self.y = {line: self.bottom + each for line, each in y.items()}
        for part in plan.parts:
            self._add_part(part)
        self._add_frame(diagram.boxes[first:], top)
        self._add_wires()

    def _name_offset(self, part: Part, path: list[Site]) -> Point:
        """The offset of a part's name: above its wire, or left of one that leaves up or down."""
        (wide, high), name = _size(part), _name_size(part)[X]
        dx, dy = path[1][X] - path[0][X], path[1][Y] - path[0][Y]
        if dy:
            return -name / 2 - 2, dy * (high / 2 + NAME_HEIGHT / 2 + 2)
        return dx * (wide / 2 + name / 2 + 2), NAME_HEIGHT / 2 + 3

    def _reaches(self) -> list[dict[int, list[float]]]:
        """For each axis and each line of the grid, the room that it needs on either side."""
        reach: list[dict[int, list[float]]] = [defaultdict(lambda: [0, 0]) for _ in (X, Y)]

        def cover(site: Site, axis: int, offset: float, half: float) -> None:
            back, forth = reach[axis][site[axis]]
            reach[axis][site[axis]] = [max(back, half - offset), max(forth, half + offset)]

        for axis in (X, Y):
            for path in self.paths.values():
                for site in _corners(path):
                    cover(site, axis, 0, TRACK / 2)
            for part, site in self.sites.items():
                half = _size(part)[axis] / 2
                cover(site, axis, 0, half + CLEARANCE)
                inwards = {("before", X): 1, ("after", X): -1, ("input", Y): 1}
                cover(site, axis, inwards.get((part.kind, axis), 0) * OUTSIDE, half + CLEARANCE)
                if part in self.names:
                    cover(site, axis, self.names[part][axis], _name_size(part)[axis] / 2 + 4)
        return reach

    def _point(self, site: Site) -> Point:
        return self.x[site[X]], self.y[site[Y]]

    def _add_part(self, part: Part) -> None:
        wires = self.wires[part] if part.kind == "junction" else []
        centre = self._point(self.sites[part])
        self.diagram.boxes.append(Box(self.ids[part], _label(part), centre, _size(part), (), wires))

    def _add_frame(self, boxes: list[Box], top: float) -> None:
        def edge(kind: str, axis: int, inwards: int, otherwise: float) -> float:
            parts = [part for part in self.plan.parts if part.kind == kind]
            if not parts:
                return otherwise
            half = max(_size(part)[axis] for part in parts) / 2
            return self._point(self.sites[parts[0]])[axis] + inwards * (half + OUTSIDE)

        left, right = edge("before", X, 1, -self.width / 2), edge("after", X, -1, self.width / 2)
        bottom = edge("input", Y, 1, self.bottom)
        inside = [box.id for box in boxes if box.label.kind not in ("before", "after", "input")]
        centre, size = ((left + right) / 2, (bottom + top) / 2), (right - left, top - bottom)
        name = f"cell{len(self.diagram.frames)}"
        self.diagram.frames.append(Frame(name, inside, centre, size, kind="circuit"))

    def _add_wires(self) -> None:
        onward: dict[tuple[Part, Site], set[Site]] = defaultdict(set)
        for (source, target), path in self.paths.items():
            corners = [self._point(site) for site in _corners(path)]
            corners[0] = _on_border(source, corners[0], corners[1])
            corners[-1] = _on_border(target, corners[-1], corners[-2])
            arrow = self.diagram.connect(self.ids[source], self.ids[target])
            arrow.kind = "state line" if (source, target) in self.plan.straight else "wire"
            arrow.wires = self.wires[source]
            # Two wires that meet head on would look like one without their arrowheads.
            ends = {self.paths[each, target][-2][X] for each in self.plan.sources[target]}
            if target.kind == "junction" and len(ends) > 1:
                arrow.curve = rounded(corners, bend=0.1)
            else:
                arrow.curve, arrow.tip = with_head(corners, bend=0.1)
            for site, following in itertools.pairwise(path):
                onward[source, site].add(following)

        boxes = self.diagram.boxes
        for part, site in (key for key, branches in onward.items() if len(branches) > 1):
            dot, at = Label("", kind="junction"), self._point(site)
            boxes.append(Box(f"dot{len(boxes)}", dot, at, (DOT, DOT), (), self.wires[part]))
        for part, (dx, dy) in self.names.items():
            x, y = self._point(self.sites[part])
            label = Label(part.name, kind="name", font_size=FONT_SIZE - 1)
            name, size = f"name{len(boxes)}", _name_size(part)
            boxes.append(Box(name, label, (x + dx, y + dy), size, (), self.wires[part]))


def _spaced(reach: dict[int, list[float]]) -> tuple[dict[int, float], float]:
    """The position of each line of the grid, and the room that they take in all."""
    positions, end = {}, 0.0
    for line, (back, forth) in sorted(reach.items()):
        positions[line] = end + back
        end += back + forth
    return positions, end


def _corners(path: list[Site]) -> list[Site]:
    turns = [b for a, b, c in zip(path, path[1:], path[2:]) if a[X] != c[X] and a[Y] != c[Y]]
    return [path[0], *turns, path[-1]]


def _on_border(part: Part, centre: Point, towards: Point) -> Point:
    (x, y), (wide, high) = centre, _size(part)
    if towards[X] == x:
        return x, y + math.copysign(high / 2, towards[Y] - y)
    return x + math.copysign(wide / 2, towards[X] - x), y


def _add_equations(diagram: Diagram, equations: list[Markup], room: float, top: float) -> None:
    """Add the equations in as many columns as fit. They may be a little wider than the circuit."""
    if not equations:
        return
    for rows in range(min(2, len(equations)), len(equations) + 1):
        columns = [equations[start : start + rows] for start in range(0, len(equations), rows)]
        widths = [max(width(line, EQUATION_SIZE) for line in each) + 12 for each in columns]
        if sum(widths) <= 1.25 * room:
            break
    left = -sum(widths) / 2
    for column, wide in zip(columns, widths):
        for row, line in enumerate(column):
            label = Label(line, kind="equation", font_size=EQUATION_SIZE)
            centre = left + wide / 2, top - EQUATION_HEIGHT * (row + 0.5)
            name = f"equation{len(diagram.boxes)}"
            diagram.boxes.append(Box(name, label, centre, (wide, EQUATION_HEIGHT)))
        left += wide
