"""Geometry: boxes on a grid, and arrows routed through the space between them.

Arrows run upwards out of the top of one box and into the bottom of another. They go sideways only
in the *channel* above a level, and pass a level only through an empty spot or by a *detour* beside
a column, so none can cross a box. Units are points, and y grows upwards.

Graphviz's own routing will not do: it cannot merge arrows into a tree or keep labels clear of them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..render.picture import Point

LEFT, RIGHT = -1, 1
ABOVE_BOX, BELOW_BOX, BESIDE_BOX = 14, 34, 15  # from a box to the nearest arrow that passes it
TRACK_GAP, DETOUR_GAP = 9, 8  # between arrows in a channel, and between those beside a column
BEND, HEAD = 9, 8  # of an arrow: the radius of its corners, and the length of its head
CORNER = 12  # of a box: no arrow should end on it


@dataclass(eq=False)
class Spot:
    """A box's place on the grid, and how far it reaches from its centre line."""

    column: int
    level: int
    width: float
    above: float
    below: float


@dataclass
class Tip:
    """Where arrows enter the bottom of a box, and the room that their label takes beside them."""

    label_width: float = 0
    label_side: int = RIGHT
    offset: float = 0  # from the middle of the box


class Detour(NamedTuple):
    column: int
    side: int
    track: int


@dataclass(eq=False)
class Bundle:
    """Arrows from each of some boxes on one level to each of some on another, drawn as a tree."""

    sources: list[Spot]
    tips: dict[Spot, Tip]  # for each target
    exit_offset: float | None = None  # if given, the grid chooses neither this nor the tips'
    detour: Detour | None = None  # if they cannot rise straight to the channel under the targets
    exit_track: int = 0  # counted from the bottom of the channel above the sources
    entry_track: int = 0  # counted from the top of the channel under the targets

    @property
    def first_target(self) -> Spot:
        return next(iter(self.tips))


class Tracks(list[list[tuple[float, float]]]):
    """Parallel tracks, each of which holds intervals that do not overlap."""

    def first_free(self, low: float, high: float) -> int:
        for number, track in enumerate(self):
            if all(end < low or high < start for start, end in track):
                return number
        return len(self)

    def take(self, low: float, high: float) -> int:
        number = self.first_free(low, high)
        if number == len(self):
            self.append([])
        self[number].append((low, high))
        return number


class Grid:
    """Routes the bundles, then spaces the columns and levels to make room for them."""

    def __init__(
        self,
        spots: list[Spot],
        bundles: list[Bundle],
        room: list[tuple[Spot, Spot | None, float]],
        least_widths: dict[int, float],
        below_box: float = BELOW_BOX,
    ) -> None:
        """`room` has the widths that labels need to the right of a spot, and what stands there."""
        self.below_box = below_box
        self.spots = {(spot.column, spot.level): spot for spot in spots}
        # By column and side: how far the tips' labels reach, and the detours beyond them.
        self.label_reach: dict[tuple[int, int], float] = defaultdict(float)
        self.detours: dict[tuple[int, int], Tracks] = defaultdict(Tracks)
        self.exits: dict[int, Tracks] = defaultdict(Tracks)  # by the level under the channel
        self.entries: dict[int, Tracks] = defaultdict(Tracks)
        self.widths: dict[int, float] = defaultdict(float, least_widths)  # by column
        for bundle in bundles:
            bundle.detour = self._choose_detour(bundle)
        self._place_tips([bundle for bundle in bundles if bundle.exit_offset is None])
        *_, second, top = [-1, *sorted(spot.level for spot in spots)]
        for spot in spots:  # a box alone on top, such as a loss, may overhang its column
            width = min(spot.width, 90) if spot.level == top > second else spot.width
            self.widths[spot.column] = max(self.widths[spot.column], width)
        self.x = self._space_columns(room)
        for bundle in bundles:
            self._choose_tracks(bundle)
        self.y, self.floors, self.ceilings = self._space_levels()

    def centre(self, spot: Spot) -> Point:
        return self.x[spot.column], self.y[spot.level]

    def border(self, spot: Spot, side: int) -> float:
        """The x at which the room for labels beside a spot begins."""
        return self.x[spot.column] + side * self._clearance(spot, side)

    def _clearance(self, spot: Spot, side: int) -> float:
        has_detours = self.detours[spot.column, side]
        return self._half_width(spot.column, side) if has_detours else spot.width / 2 + 10

    def route(self, bundle: Bundle, source: Spot, target: Spot) -> list[Point]:
        """The corners of one arrow of a bundle."""
        start_x, end_x = self._exit_x(bundle, source), self._entry_x(bundle, target)
        low = self.floors[source.level] + ABOVE_BOX + TRACK_GAP * bundle.exit_track
        high = self.ceilings[target.level - 1] - self.below_box - TRACK_GAP * bundle.entry_track
        corners = [(start_x, self.y[source.level] + source.above)]
        if bundle.detour:
            x = self._detour_x(bundle.detour)
            corners += [(start_x, low), (x, low), (x, high), (end_x, high)]
        elif start_x != end_x:
            corners += [(start_x, high), (end_x, high)]
        return [*corners, (end_x, self.y[target.level] - target.below)]

    def _choose_detour(self, bundle: Bundle) -> Detour | None:
        low, high = bundle.sources[0].level, bundle.first_target.level
        columns = [source.column for source in bundle.sources]
        passed = itertools.product(columns, range(low + 1, high))
        if low < high and not any(spot in self.spots for spot in passed):
            return None
        column = bundle.first_target.column
        span = sorted([low + 0.5, high - 0.5])  # from one channel to the other
        nearest = min(columns, key=lambda each: abs(each - column))
        if nearest == column:
            side = min(LEFT, RIGHT, key=lambda side: self.detours[column, side].first_free(*span))
        else:
            side = RIGHT if nearest > column else LEFT
        return Detour(column, side, self.detours[column, side].take(*span))

    def _place_tips(self, bundles: list[Bundle]) -> None:
        """The middle of a box is for an arrow that rises straight to it, or for its only arrow."""
        arriving: dict[Spot, list[Bundle]] = defaultdict(list)
        rising: dict[tuple[int, int], list[Bundle]] = defaultdict(list)  # to a column and level
        for bundle in bundles:
            for target in bundle.tips:
                arriving[target].append(bundle)
            if not bundle.detour:
                for source in bundle.sources:
                    rising[source.column, bundle.first_target.level].append(bundle)
        for box, group in arriving.items():
            straight = rising[box.column, box.level]
            if not straight and len(group) == 1 and not group[0].detour:
                straight = group
            self._spread_tips(box, group, next((each for each in group if each in straight), None))

    def _spread_tips(self, box: Spot, arriving: list[Bundle], middle: Bundle | None) -> None:
        """The others enter on the side that they come from, each followed by its label."""
        for side in (LEFT, RIGHT):
            tips = [b.tips[box] for b in arriving if b is not middle and _side(b, box) == side]
            reach = middle.tips[box].label_width if middle and side == RIGHT else 0
            for tip in tips:
                distance = max(reach + CORNER, 0.3 * box.width / len(tips))
                tip.offset, tip.label_side = side * distance, side
                reach = distance + tip.label_width
                box.width = max(box.width, 2 * (distance + CORNER))
            self.label_reach[box.column, side] = max(self.label_reach[box.column, side], reach + 4)

    def _choose_tracks(self, bundle: Bundle) -> None:
        starts = [self._exit_x(bundle, source) for source in bundle.sources]
        ends = [self._entry_x(bundle, target) for target in bundle.tips]
        if bundle.detour:
            x = self._detour_x(bundle.detour)
            tracks = self.exits[bundle.sources[0].level]
            bundle.exit_track = tracks.take(min(x, *starts), max(x, *starts))
            starts = [x]
        if bundle.detour or len({*starts, *ends}) > 1:
            tracks = self.entries[bundle.first_target.level - 1]
            bundle.entry_track = tracks.take(min(starts + ends), max(starts + ends))

    def _exit_x(self, bundle: Bundle, source: Spot) -> float:
        x = self.x[source.column]
        if bundle.exit_offset is not None:
            return x + bundle.exit_offset
        if not bundle.detour:
            return x
        side = RIGHT if self._detour_x(bundle.detour) > x else LEFT
        return x + side * 0.22 * source.width

    def _entry_x(self, bundle: Bundle, target: Spot) -> float:
        return self.x[target.column] + bundle.tips[target].offset

    def _detour_x(self, detour: Detour) -> float:
        column, side, track = detour
        return self.x[column] + side * (self._first_detour(column, side) + DETOUR_GAP * track)

    def _first_detour(self, column: int, side: int) -> float:
        """How far from the middle of a column an arrow is clear of its boxes and their labels."""
        return max(self.widths[column] / 2 + BESIDE_BOX, self.label_reach[column, side])

    def _half_width(self, column: int, side: int) -> float:
        """How far a column reaches to one side, with its detours."""
        if tracks := len(self.detours[column, side]):
            return self._first_detour(column, side) + DETOUR_GAP * (tracks - 0.5)
        return self.widths[column] / 2 + 10

    def _space_columns(self, room: list[tuple[Spot, Spot | None, float]]) -> dict[int, float]:
        """Leave room for the labels between boxes, and for those under them."""
        columns = sorted(self.widths)
        x = {columns[0]: 0.0}
        for left, right in itertools.pairwise(columns):
            sides = [(left, RIGHT), (right, LEFT)]
            between = [
                self._clearance(spot, RIGHT) + needed + self._clearance(other, LEFT)
                if other and other.column == right
                else self._clearance(spot, RIGHT) + needed + self._half_width(right, LEFT)
                for spot, other, needed in room
                if spot.column == left
            ]
            under = sum(max(self._half_width(*side), self._first_detour(*side)) for side in sides)
            x[right] = x[left] + max([under, *between])
        return x

    def _space_levels(self) -> tuple[dict[int, float], dict[int, float], dict[int, float]]:
        """Each level's centre line, and the floor and ceiling of the channel above it."""
        y, floors, ceilings = {}, {}, {-1: 0.0}
        for level in range(max(level for _, level in self.spots) + 1):
            spots = [spot for spot in self.spots.values() if spot.level == level]
            y[level] = ceilings[level - 1] + max((spot.below for spot in spots), default=0)
            floors[level] = y[level] + max((spot.above for spot in spots), default=0)
            tracks = len(self.exits[level]) + len(self.entries[level])
            height = ABOVE_BOX + TRACK_GAP * (tracks - 1) if tracks else 6
            ceilings[level] = floors[level] + height + self.below_box
        return y, floors, ceilings


def _side(bundle: Bundle, target: Spot) -> int:
    """The side from which a bundle comes to one of its targets."""
    if bundle.detour and bundle.detour.column == target.column:
        return bundle.detour.side
    return RIGHT if bundle.sources[0].column > target.column else LEFT


def spline(corners: list[Point]) -> str:
    """A Graphviz `pos` for an arrow that follows the corners."""
    *_, before, tip = corners
    return arrow(rounded([*corners[:-1], _towards(tip, before, HEAD)]), tip)


def arrow(curve: list[Point], tip: Point) -> str:
    """A Graphviz `pos` for Bézier curves, and for a head from their end to `tip`."""
    return "e," + " ".join(map(position, [tip, *curve]))


def rounded(corners: list[Point]) -> list[Point]:
    """The control points of Bézier curves: straight lines, with a bend at each corner."""
    points = [corners[0]]
    for before, corner, after in zip(corners, corners[1:], corners[2:]):
        enter, leave = _towards(corner, before, BEND), _towards(corner, after, BEND)
        points += [points[-1], enter, enter, corner, corner, leave]
    return [*points, points[-1], corners[-1], corners[-1]]


def _towards(a: Point, b: Point, distance: float) -> Point:
    """The point at a distance from `a` on the way to `b`, or else halfway there."""
    share = distance / max(math.dist(a, b), 2 * distance)
    return a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share


def position(point: Point) -> str:
    return f"{point[0]:.1f},{point[1]:.1f}"


def dimensions(width: float, height: float) -> dict[str, str]:
    """A node's size as Graphviz wants it, in inches."""
    return {"width": f"{width / 72:.3f}", "height": f"{height / 72:.3f}"}
