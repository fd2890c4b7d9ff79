"""Geometry: boxes on a grid, and arrows routed through the space between them.

Arrows run upwards out of the top of one box and into the bottom of another. They go sideways only
in the *channel* above a level, and pass a level only through an empty spot or the *gutter* beside
a column, so none can cross a box. Units are points, and y grows upwards.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

Point = tuple[float, float]

STUB, HEAD_ROOM, TRACK = 14, 34, 9  # in a channel: above a box, below one, and between arrows
LANE_MARGIN, LANE = 15, 8  # in a gutter: beside a box, and between arrows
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


@dataclass(eq=False)
class Bundle:
    """Arrows from each of some boxes on one level to each of some on another, drawn as a tree."""

    sources: list[Spot]
    targets: list[Spot]
    label_widths: dict[Spot, float]  # of the text beside the arrow's tip at each target
    fixed: tuple[float, float] | None = None  # where it must leave and enter, from the middles
    lane: Lane | None = None  # if they cannot rise straight to the channel under the targets
    ports: dict[Spot, float] = field(default_factory=dict)  # sideways from each target's middle
    label_offsets: dict[Spot, float] = field(default_factory=dict)  # sideways from each port
    exit_track: int = 0  # counted from the bottom of the channel above the sources
    entry_track: int = 0  # counted from the top of the channel under the targets


class Lane(NamedTuple):
    column: int
    side: int  # -1 for the left of that column, 1 for the right
    number: int


class Tracks:
    """Parallel tracks, each of which holds intervals that do not overlap."""

    def __init__(self) -> None:
        self.tracks: list[list[tuple[float, float]]] = []

    def first_free(self, low: float, high: float) -> int:
        free = (all(b < low or high < a for a, b in track) for track in self.tracks)
        return next((number for number, ok in enumerate(free) if ok), len(self.tracks))

    def take(self, low: float, high: float) -> int:
        number = self.first_free(low, high)
        if number == len(self.tracks):
            self.tracks.append([])
        self.tracks[number].append((low, high))
        return number

    def __len__(self) -> int:
        return len(self.tracks)


class Grid:
    """Routes the bundles, then spaces the columns and levels to make room for them."""

    def __init__(
        self,
        spots: list[Spot],
        bundles: list[Bundle],
        room: dict[int, float],
        head_room: float = HEAD_ROOM,
    ) -> None:
        """`room` is the width that labels need to the right of each column."""
        self.head_room = head_room
        self.spots = {(spot.column, spot.level): spot for spot in spots}
        # From a column's middle to its gutter on one side, past the labels under its boxes.
        self.reach: dict[tuple[int, int], float] = defaultdict(float)
        self.lanes: dict[tuple[int, int], Tracks] = defaultdict(Tracks)
        self.exits: dict[int, Tracks] = defaultdict(Tracks)  # by the level under the channel
        self.entries: dict[int, Tracks] = defaultdict(Tracks)
        for bundle in bundles:
            self._choose_lane(bundle)
        self._choose_ports([bundle for bundle in bundles if not bundle.fixed])
        self.widths: dict[int, float] = defaultdict(float)
        for spot in spots:
            self.widths[spot.column] = max(self.widths[spot.column], spot.width)
        self.x = self._space_columns(room)
        for bundle in bundles:
            self._choose_tracks(bundle)
        self.y, self.floors, self.ceilings = self._space_levels()

    def centre(self, spot: Spot) -> Point:
        return self.x[spot.column], self.y[spot.level]

    def clear(self, column: int, side: int) -> float:
        """The x at which the room for labels between two columns begins."""
        return self.x[column] + side * self._margin(column, side)

    def route(self, bundle: Bundle, source: Spot, target: Spot) -> list[Point]:
        """The corners of one arrow of a bundle."""
        start = self._exit_x(bundle, source), self.y[source.level] + source.above
        end = self._entry_x(bundle, target), self.y[target.level] - target.below
        high = self.ceilings[target.level - 1] - self.head_room - TRACK * bundle.entry_track
        if not bundle.lane:
            return (
                [start, end]
                if start[0] == end[0]
                else [start, (start[0], high), (end[0], high), end]
            )
        low, x = (
            self.floors[source.level] + STUB + TRACK * bundle.exit_track,
            self._lane_x(bundle.lane),
        )
        return [start, (start[0], low), (x, low), (x, high), (end[0], high), end]

    def _choose_lane(self, bundle: Bundle) -> None:
        low, high = bundle.sources[0].level, bundle.targets[0].level
        passed = itertools.product((s.column for s in bundle.sources), range(low + 1, high))
        if low < high and not any(spot in self.spots for spot in passed):
            return
        column = bundle.targets[0].column
        span = sorted([low + 0.5, high - 0.5])
        nearest = min((s.column for s in bundle.sources), key=lambda each: abs(each - column))
        if nearest == column:
            side = min((-1, 1), key=lambda side: self.lanes[column, side].first_free(*span))
        else:
            side = 1 if nearest > column else -1
        bundle.lane = Lane(column, side, self.lanes[column, side].take(*span))

    def _choose_ports(self, bundles: list[Bundle]) -> None:
        """The middle of a box's bottom is for the arrow that rises to it; others enter aside."""
        rising: dict[tuple[int, int], list[Bundle]] = defaultdict(list)
        arriving: dict[Spot, list[Bundle]] = defaultdict(list)
        for bundle in bundles:
            for source in () if bundle.lane else bundle.sources:
                rising[source.column, bundle.targets[0].level].append(bundle)
            for target in bundle.targets:
                arriving[target].append(bundle)
        for target, group in arriving.items():
            below = rising[target.column, target.level]
            middle = next((each for each in group if each in below), None)
            if not below and len(group) == 1 and not group[0].lane:
                middle = group[0]
            sides: dict[int, list[Bundle]] = {-1: [], 1: []}
            for bundle in group:
                if bundle is middle:
                    bundle.ports[target] = 0
                elif bundle.lane and bundle.lane.column == target.column:
                    sides[bundle.lane.side].append(bundle)
                else:
                    sides[1 if bundle.sources[0].column > target.column else -1].append(bundle)
            emptier = -1 if len(sides[1]) > len(sides[-1]) else 1
            for side, members in sides.items():  # outwards, each arrow followed by its label
                reach = 0.0
                if middle and side == emptier:
                    reach = middle.label_widths[target]
                    middle.label_offsets[target] = side * reach / 2
                for bundle in members:
                    port = max(reach + LANE + 4, target.width * 0.3 / len(members))
                    reach = port + bundle.label_widths[target]
                    bundle.ports[target] = side * port
                    bundle.label_offsets[target] = side * (reach - port) / 2
                    target.width = max(target.width, 2 * (port + CORNER))
                self.reach[target.column, side] = max(self.reach[target.column, side], reach + 4)

    def _choose_tracks(self, bundle: Bundle) -> None:
        starts = [self._exit_x(bundle, source) for source in bundle.sources]
        ends = [self._entry_x(bundle, target) for target in bundle.targets]
        if bundle.lane:
            x = self._lane_x(bundle.lane)
            tracks = self.exits[bundle.sources[0].level]
            bundle.exit_track, starts = tracks.take(min(x, *starts), max(x, *starts)), [x]
        if bundle.lane or len({*starts, *ends}) > 1:
            tracks = self.entries[bundle.targets[0].level - 1]
            bundle.entry_track = tracks.take(min(starts + ends), max(starts + ends))

    def _exit_x(self, bundle: Bundle, source: Spot) -> float:
        x = self.x[source.column]
        if bundle.fixed:
            return x + bundle.fixed[0]
        if not bundle.lane:
            return x
        return x + source.width * (0.22 if self._lane_x(bundle.lane) > x else -0.22)

    def _entry_x(self, bundle: Bundle, target: Spot) -> float:
        return self.x[target.column] + (bundle.fixed[1] if bundle.fixed else bundle.ports[target])

    def _lane_x(self, lane: Lane) -> float:
        return self.x[lane.column] + lane.side * self._away(*lane)

    def _away(self, column: int, side: int, number: int = 0) -> float:
        """How far a lane is from the middle of its column."""
        return max(self.widths[column] / 2 + LANE_MARGIN, self.reach[column, side]) + LANE * number

    def _margin(self, column: int, side: int) -> float:
        lanes = len(self.lanes[column, side])
        return self._away(column, side, lanes) - LANE / 2 if lanes else self.widths[column] / 2 + 10

    def _space_columns(self, room: dict[int, float]) -> dict[int, float]:
        columns = sorted(self.widths)
        x = {columns[0]: 0.0}
        for left, right in itertools.pairwise(columns):
            sides = [(left, 1), (right, -1)]
            labelled = sum(self._margin(*side) for side in sides) + room.get(left, 0)
            bare = sum(max(self._margin(*side), self._away(*side)) for side in sides)
            x[right] = x[left] + max(labelled, bare)
        return x

    def _space_levels(self) -> tuple[dict[int, float], dict[int, float], dict[int, float]]:
        """Each level's centre line, and the floor and ceiling of the channel above it."""
        y, floors, ceilings = {}, {}, {-1: 0.0}
        for level in range(max(level for _, level in self.spots) + 1):
            spots = [spot for spot in self.spots.values() if spot.level == level]
            y[level] = ceilings[level - 1] + max((spot.below for spot in spots), default=0)
            floors[level] = y[level] + max((spot.above for spot in spots), default=0)
            tracks = len(self.exits[level]) + len(self.entries[level])
            ceilings[level] = (
                floors[level] + self.head_room + (STUB + TRACK * (tracks - 1) if tracks else 6)
            )
        return y, floors, ceilings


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
