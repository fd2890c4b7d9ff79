"""Laying out a small graph in layers, from the bottom up, by Sugiyama's method.

Graphviz does this better for one graph, but cannot keep several in order of time.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from .grid import Point

GAP, RISE = 10, 27  # between neighbours in a layer, and between layers


@dataclass(eq=False)
class Slot:
    """Room in a layer: for a box, or, without a size, for an edge that passes through."""

    layer: int
    width: float = 0
    height: float = 0
    x: float = 0
    below: list[Slot] = field(default_factory=list)
    above: list[Slot] = field(default_factory=list)


class Layers:
    """Positions for boxes and edges. The lower left corner is (0, 0).

    `sizes` holds the boxes, each after its sources. An edge's source may be foreign: it then enters
    through the bottom side. `exits` are the boxes from which an edge leaves through the top side.
    """

    def __init__(
        self,
        sizes: dict[Hashable, Point],
        edges: Sequence[tuple[Hashable, Hashable]],
        exits: Collection[Hashable],
        grounded: Collection[Hashable],
    ) -> None:
        """Boxes without sources stand just under their readers, unless they are `grounded`."""
        numbers = _number_layers(list(sizes), edges, grounded)
        self.top = max(numbers.values()) + 1
        self.layers: list[list[Slot]] = [[] for _ in range(self.top + 1)]
        self.trunks: dict[Hashable, list[Slot]] = {}  # a box's slot, then those of its edges
        for box, size in sizes.items():
            self.trunks[box] = [self._slot(numbers[box], *size)]
        for source, target in edges:
            if source not in self.trunks:
                self.trunks[source] = [self._slot(0)]
            _join(self._trunk(source, numbers[target] - 1)[-1], self.trunks[target][0])
        for box in exits:
            self._trunk(box, self.top)
        self._order()
        self.width = self._spread()
        for trunk in self.trunks.values():
            self._straighten([slot for slot in trunk if not slot.width])
        self.heights = [max((slot.height for slot in each), default=0) for each in self.layers]
        rises = [16, *[RISE] * (self.top - 2), 12]
        self.floors = [0.0, *itertools.accumulate(map(sum, zip(self.heights, rises)))]
        self.height = self.floors[-1]

    def centre(self, box: Hashable) -> Point:
        slot = self.trunks[box][0]
        return slot.x, self.floors[slot.layer] + self.heights[slot.layer] / 2

    def path(self, source: Hashable, target: Hashable | None) -> list[Point]:
        """The corners of an edge, or of an exit. They move sideways only between layers."""
        last = self.trunks[target][0] if target else self.trunks[source][-1]
        slots = [*self._trunk(source, last.layer - 1), last]
        corners: list[Point] = []
        for lower, upper in itertools.pairwise(slots):
            end = _port(upper, lower, upper.below, lower.x)
            start = _port(lower, upper, lower.above, end)
            floor, height = self.floors[lower.layer], self.heights[lower.layer]
            corners.append((start, floor + (height + lower.height) / 2 * bool(lower.height)))
            if lower.height < height:  # clear the taller boxes beside it first
                corners.append((start, floor + height + 3))
        floor, spare = self.floors[last.layer], self.heights[last.layer] - last.height
        if spare or abs(end - start) > RISE:  # let the arrowhead meet the box squarely
            corners.append((end, floor - 12))
        return [*corners, (end, floor + spare / 2)]

    def _slot(self, layer: int, width: float = 0, height: float = 0) -> Slot:
        self.layers[layer].append(Slot(layer, width, height))
        return self.layers[layer][-1]

    def _trunk(self, box: Hashable, layer: int) -> list[Slot]:
        """The slots from a box up to a layer. All the edges from one box share them."""
        trunk = self.trunks[box]
        while trunk[-1].layer < layer:
            trunk.append(self._slot(trunk[-1].layer + 1))
            _join(trunk[-2], trunk[-1])
        return trunk[: layer - trunk[0].layer + 1]

    def _sweeps(self, count: int) -> list[tuple[list[Slot], str]]:
        """Each layer with the side to take its bearings from: downwards, then upwards."""
        down = [(layer, "above") for layer in reversed(self.layers)]
        return (down + [(layer, "below") for layer in self.layers]) * count

    def _order(self) -> None:
        """Sort each layer by where its neighbours are, and keep the order that crosses least."""
        orders = []
        for layer in self.layers:
            _number(layer)
        for _ in range(4):
            for layer, side in self._sweeps(1):
                layer.sort(key=lambda slot: _bearing(slot, getattr(slot, side)))
                _number(layer)
                if layer is self.layers[0 if side == "above" else -1]:
                    orders.append((self._crossings(), [list(each) for each in self.layers]))
        self.layers = min(orders, key=lambda order: order[0])[1]

    def _crossings(self) -> int:
        edges = ([(a.x, b.x) for a in layer for b in a.above] for layer in self.layers)
        pairs = (pair for each in edges for pair in itertools.combinations(each, 2))
        return sum((a[0] - b[0]) * (a[1] - b[1]) < 0 for a, b in pairs)

    def _spread(self) -> float:
        """Move each slot towards its neighbours, within the widest layer's width. Return that."""
        width = max(sum(slot.width + GAP for slot in layer) for layer in self.layers) + GAP
        for layer in self.layers:
            _settle(layer, [width / 2] * len(layer), width)
        for layer, _ in self._sweeps(12):
            _settle(layer, [_bearing(slot, _guides(slot)) for slot in layer], width)
        return width

    def _straighten(self, slots: list[Slot]) -> None:
        """Give a long edge one x for as far as there is room, so that it does not wobble."""
        stretches: list[tuple[list[Slot], float, float]] = []
        for slot in slots:
            others = [each for each in self.layers[slot.layer] if each is not slot]
            low = max((e.x + e.width / 2 for e in others if e.x < slot.x), default=0) + GAP
            high = (
                min((e.x - e.width / 2 for e in others if e.x > slot.x), default=self.width) - GAP
            )
            members = [slot]
            if stretches and max(low, stretches[-1][1]) <= min(high, stretches[-1][2]):
                earlier, earlier_low, earlier_high = stretches.pop()
                members, low, high = (
                    [*earlier, slot],
                    max(low, earlier_low),
                    min(high, earlier_high),
                )
            stretches.append((members, low, high))
        for members, low, high in stretches:
            x = min(max(members[-1].x, low), high)
            for slot in members:
                slot.x = x


def _number_layers(
    boxes: list[Hashable],
    edges: Sequence[tuple[Hashable, Hashable]],
    grounded: Collection[Hashable],
) -> dict[Hashable, int]:
    sources: dict[Hashable, list[Hashable]] = {box: [] for box in boxes}
    for source, target in edges:
        sources[target].append(source)
    numbers: dict[Hashable, int] = {}
    for box in boxes:
        numbers[box] = 1 + max((numbers.get(each, 0) for each in sources[box]), default=0)
    for box in boxes:
        if not sources[box] and box not in grounded:
            numbers[box] = min((numbers[b] for a, b in edges if a is box), default=2) - 1
    return numbers


def _join(lower: Slot, upper: Slot) -> None:
    lower.above.append(upper)
    upper.below.append(lower)


def _number(layer: list[Slot]) -> None:
    for position, slot in enumerate(layer):
        slot.x = (position + 0.5) / len(layer)


def _bearing(slot: Slot, neighbours: list[Slot]) -> float:
    return fmean(each.x for each in neighbours) if neighbours else slot.x


def _guides(slot: Slot) -> list[Slot]:
    """The neighbours to line up with. A long edge follows itself, and so runs straight."""
    neighbours = slot.below + slot.above
    return [each for each in neighbours if bool(each.width) == bool(slot.width)] or neighbours


def _settle(layer: list[Slot], wishes: list[float], width: float) -> None:
    """Put slots as near their wishes as their order allows: those that collide move as one."""
    ends = list(itertools.accumulate(slot.width + GAP for slot in layer))
    packed = [end - slot.width / 2 for slot, end in zip(layer, ends)]
    groups: list[list[float]] = []
    for wish, x in zip(wishes, packed):
        groups.append([wish - x])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [mean for group in groups for mean in [fmean(group)] * len(group)]
    for slot, x, shift in zip(layer, packed, shifts):
        slot.x = x + min(max(shift, 0), width - GAP - ends[-1])


def _port(slot: Slot, other: Slot, neighbours: list[Slot], wish: float) -> float:
    """Where on a box's side the edge to a neighbour is: they share the side out in order."""
    position = sorted(neighbours, key=lambda each: each.x).index(other)
    share = max(slot.width - 20, 0) / len(neighbours)
    middle, freedom = slot.x + share * (position - (len(neighbours) - 1) / 2), max(share / 2 - 5, 0)
    return min(max(wish, middle - freedom), middle + freedom)
