"""Slots on a grid, and arrows routed through the space between them.

Most arrows rise out of the top of one slot and into the bottom of another. They go sideways only
in the *channel* above a level, and pass a level only where it is empty or by a *detour* beside a
column, so none can cross a box. An arrow that does not rise is a *bypass*.

Graphviz's own routing will not do: it cannot merge arrows into a tree or keep labels clear of them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..diagram.diagram import Point
from ..diagram.outline import Slot

LEFT, RIGHT = -1, 1
ABOVE_BOX, BELOW_BOX, BESIDE_BOX = 14, 34, 15  # from a box to the nearest arrow that passes it
TRACK_GAP, DETOUR_GAP = 9, 8  # between arrows in a channel, and between those beside a column
CORNER = 12  # of a box: no arrow should end on it
LEAVING, ARRIVING = 0.2, 0.32  # where arrows meet the top of a box off its middle, in its widths
LABEL, GRADIENT = 20, 19  # the heights of what stands over an arch, and of what hangs under it


@dataclass
class Tip:
    """Where arrows enter the bottom of a box, and the room that their label takes beside them."""

    label_width: float = 0
    label_side: int = RIGHT
    offset: float = 0  # from the middle of the box


class Detour(NamedTuple):
    """A vertical track beside a column, by which an arrow passes the boxes in its way."""

    column: float
    side: int
    track: int


@dataclass(eq=False)
class Bundle:
    """Arrows from each of some boxes on one level to each of some on another, drawn as a tree."""

    sources: list[Slot]
    tips: dict[Slot, Tip]  # for each target
    exit_offset: float | None = None  # If given, the tips' offsets are taken as given too.
    detour: Detour | None = None  # if they cannot rise straight to the channel under the targets
    exit_track: int = 0  # counted from the bottom of the channel above the sources
    entry_track: int = 0  # counted from the top of the channel under the targets

    @property
    def first_target(self) -> Slot:
        return next(iter(self.tips))


@dataclass(eq=False)
class Bypass:
    """An arrow that skips slots of its own level in an arch, or that descends to a lower level.

    One that descends leaves by the side, and enters by the side if that is free, or else the top.
    """

    source: Slot
    target: Slot
    label_width: float
    has_gradient: bool  # a dashed arrow runs inside its arch
    detour: Detour | None = None  # if it descends
    track: int | None = None  # in the channel above the target, if it enters by the top

    @property
    def side(self) -> int:
        """The side by which it leaves. Within a column that is the left: loops are on the right."""
        return RIGHT if self.target.position > self.source.position else LEFT

    @property
    def entry_side(self) -> int:
        """The side of the target at which it arrives."""
        return self.side if self.source.position == self.target.position else -self.side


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
        slots: list[Slot],
        bundles: list[Bundle],
        bypasses: list[Bypass],
        room: list[tuple[Slot, Slot | None, float]],
        least_widths: dict[float, float],
        below_box: float = BELOW_BOX,
    ) -> None:
        """`room` has an entry for each arrow along a level.

        That is the slot on its left, the slot on its right or None for a loop, and the width that
        its label needs. `least_widths` has the least width of some columns.
        """
        self.below_box = below_box
        self.slots = {(slot.position, slot.level): slot for slot in slots}
        # By column and side: how far the tips' labels reach, and the detours beyond them.
        self.label_reach: dict[tuple[float, int], float] = defaultdict(float)
        self.detours: dict[tuple[float, int], Tracks] = defaultdict(Tracks)
        self.exits: dict[int, Tracks] = defaultdict(Tracks)  # by the level under the channel
        self.entries: dict[int, Tracks] = defaultdict(Tracks)
        self.arches: dict[int, Tracks] = defaultdict(Tracks)
        self.under_arch = GRADIENT if any(each.has_gradient for each in bypasses) else 0
        self.gutters: dict[tuple[float, int], float] = defaultdict(float)  # for labels
        # The sides of slots at which an arrow runs along the level.
        self.busy = {x for left, right, _ in room for x in [(left, RIGHT), (right, LEFT)]}
        for bypass in bypasses:
            self._make_room(bypass)
        # An arrow that passes other columns has its label before the first of them.
        self.first_gutter: dict[tuple[Slot, Slot | None], float] = {}
        for left, right, needed in room:
            if right and any(left.column < slot.column < right.column for slot in slots):
                self.first_gutter[left, right] = needed
                self._widen_gutter(left.position, RIGHT, needed)
        self.widths: dict[float, float] = defaultdict(float, least_widths)  # by column
        for bundle in bundles:
            bundle.detour = self._choose_detour(bundle)
        self._place_tips([bundle for bundle in bundles if bundle.exit_offset is None])
        for row in {slot.row for slot in slots}:  # the steps of a row have one width
            steps = [slot for slot in row.slots.values() if not (slot.is_gap or slot.is_start)]
            for slot in steps:
                slot.width = max(each.width for each in steps)
        top = max(slot.level for slot in slots)
        is_top_alone = sum(slot.level == top for slot in slots) == 1
        for slot in slots:  # a box alone on top, such as a loss, may overhang its column
            width = min(slot.width, 90) if slot.level == top and is_top_alone else slot.width
            self.widths[slot.position] = max(self.widths[slot.position], width)
        self.x = self._space_columns(room)
        for bundle in bundles:
            self._choose_tracks(bundle)
        leaving = {(bypass.source, bypass.side) for bypass in bypasses if bypass.detour}
        for bypass in sorted(bypasses, key=lambda x: abs(x.target.position - x.source.position)):
            self._choose_track(bypass, self.busy | leaving)
        self.y, self.floors, self.ceilings = self._space_levels()

    def centre(self, slot: Slot) -> Point:
        return self.x[slot.position], self.y[slot.level]

    def label_y(self, slot: Slot) -> float:
        """The height of the labels under a slot, at which no arrow runs sideways."""
        return self.ceilings[slot.level - 1] - 16

    def label_x(self, left: Slot, right: Slot) -> float:
        """Where the label of an arrow between two neighbours on a level stands."""
        if width := self.first_gutter.get((left, right)):
            return self.x[left.position] + self._reach(left.position, RIGHT) + width / 2
        return (self.border(left, RIGHT) + self.border(right, LEFT)) / 2

    def border(self, slot: Slot, side: int) -> float:
        """The x at which the room for labels beside a slot begins."""
        return self.x[slot.position] + side * self._clearance(slot, side)

    def _clearance(self, slot: Slot, side: int) -> float:
        spans = itertools.chain(*self.detours[slot.position, side])
        has_detours = any(low < slot.level <= high for low, high in spans)
        return self._half_width(slot.position, side) if has_detours else slot.width / 2 + 10

    def route(self, bundle: Bundle, source: Slot, target: Slot) -> list[Point]:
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

    def route_bypass(self, bypass: Bypass, inset: float = 0) -> tuple[list[Point], Point]:
        """Its corners, and the centre of its label. An `inset` gives a smaller arch within it."""
        source, target, side = bypass.source, bypass.target, bypass.side
        (start_x, start_y), (end_x, end_y) = self.centre(source), self.centre(target)
        label_x = start_x + side * (self._reach(source.position, side) + bypass.label_width / 2)
        entry_side = bypass.entry_side
        top_entry = end_x + entry_side * (ARRIVING * target.width + inset), end_y + target.above
        y = self.floors[target.level] + ABOVE_BOX
        if not bypass.detour:
            y += TRACK_GAP * len(self.exits[target.level]) + self.under_arch - inset
            y += (LABEL + self.under_arch) * (bypass.track or 0)
            x = start_x + side * (LEAVING * source.width + inset)
            corners = [(x, start_y + source.above), (x, y), (top_entry[0], y), top_entry]
            return corners, (label_x, y + LABEL / 2)

        if (source, side) in self.busy:
            start_y -= source.below - 6
        x = self._detour_x(bypass.detour)
        corners = [(start_x + side * source.width / 2, start_y), (x, start_y)]
        if bypass.track is None:
            corners += [(x, end_y), (end_x + entry_side * target.width / 2, end_y)]
        else:
            y += TRACK_GAP * bypass.track
            corners += [(x, y), (top_entry[0], y), top_entry]
        return corners, (label_x, self.label_y(source))

    def _widen_gutter(self, column: float, side: int, width: float) -> None:
        self.gutters[column, side] = max(self.gutters[column, side], width)

    def _make_room(self, bypass: Bypass) -> None:
        source, target = bypass.source, bypass.target
        beside = source.position, bypass.side
        self._widen_gutter(*beside, bypass.label_width)
        if target.level < source.level:
            bypass.detour = Detour(*beside, self.detours[beside].take(target.level, source.level))

    def _choose_track(self, bypass: Bypass, busy: set[tuple[Slot | None, int]]) -> None:
        source, target, side = bypass.source, bypass.target, bypass.side
        end = self.x[target.position] + bypass.entry_side * ARRIVING * target.width
        if not bypass.detour:
            start = self.x[source.position] + side * LEAVING * source.width
            bypass.track = self.arches[target.level].take(*sorted([start, end]))
            return
        low, high = sorted([source.position, target.position])
        is_blocked = any(low < x < high and level == target.level for x, level in self.slots)
        if is_blocked or (target, bypass.entry_side) in busy:
            start = self._detour_x(bypass.detour)
            bypass.track = self.exits[target.level].take(*sorted([start, end]))

    def _choose_detour(self, bundle: Bundle) -> Detour | None:
        low, high = bundle.sources[0].level, bundle.first_target.level
        columns = [source.position for source in bundle.sources]
        passed = itertools.product(columns, range(low + 1, high))
        if low < high and not any(slot in self.slots for slot in passed):
            return None
        column = bundle.first_target.position
        span = sorted([low + 0.5, high - 0.5])  # from one channel to the other
        nearest = min(columns, key=lambda each: abs(each - column))
        if nearest == column:
            side = min(LEFT, RIGHT, key=lambda side: self.detours[column, side].first_free(*span))
        else:
            side = RIGHT if nearest > column else LEFT
        return Detour(column, side, self.detours[column, side].take(*span))

    def _place_tips(self, bundles: list[Bundle]) -> None:
        """Choose where each arrow enters its box.

        The middle of a box is for an arrow that rises straight to it, or for its only arrow.
        """
        arriving: dict[Slot, list[Bundle]] = defaultdict(list)
        rising: dict[tuple[float, int], list[Bundle]] = defaultdict(list)  # to a column and level
        for bundle in bundles:
            for target in bundle.tips:
                arriving[target].append(bundle)
            if not bundle.detour:
                for source in bundle.sources:
                    rising[source.position, bundle.first_target.level].append(bundle)
        for box, group in arriving.items():
            straight = rising[box.position, box.level]
            if not straight and len(group) == 1 and not group[0].detour:
                straight = group
            self._spread_tips(box, group, next((each for each in group if each in straight), None))

    def _spread_tips(self, box: Slot, arriving: list[Bundle], middle: Bundle | None) -> None:
        """Move each arrow but the `middle` one, and its label, to the side that it comes from."""
        for side in (LEFT, RIGHT):
            tips = [b.tips[box] for b in arriving if b is not middle and _side(b, box) == side]
            reach = middle.tips[box].label_width if middle and side == RIGHT else 0
            for tip in tips:
                distance = max(reach + CORNER, 0.3 * box.width / len(tips))
                tip.offset, tip.label_side = side * distance, side
                reach = distance + tip.label_width
                box.width = max(box.width, 2 * (distance + CORNER))
            beside = box.position, side
            self.label_reach[beside] = max(self.label_reach[beside], reach + 4)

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

    def _exit_x(self, bundle: Bundle, source: Slot) -> float:
        x = self.x[source.position]
        if bundle.exit_offset is not None:
            return x + bundle.exit_offset
        if not bundle.detour:
            return x
        side = RIGHT if self._detour_x(bundle.detour) > x else LEFT
        return x + side * LEAVING * source.width

    def _entry_x(self, bundle: Bundle, target: Slot) -> float:
        return self.x[target.position] + bundle.tips[target].offset

    def _detour_x(self, detour: Detour) -> float:
        column, side, track = detour
        return self.x[column] + side * (self._first_detour(column, side) + DETOUR_GAP * track)

    def _first_detour(self, column: float, side: int) -> float:
        """How far from the middle of a column an arrow is clear of its boxes and their labels."""
        return max(self.widths[column] / 2 + BESIDE_BOX, self.label_reach[column, side])

    def _half_width(self, column: float, side: int) -> float:
        """How far a column reaches to one side, with its detours."""
        if tracks := len(self.detours[column, side]):
            return self._first_detour(column, side) + DETOUR_GAP * (tracks - 0.5)
        return self.widths[column] / 2 + 10

    def _reach(self, column: float, side: int) -> float:
        """How far a column reaches to one side, with its detours and the labels under its boxes."""
        return max(self._half_width(column, side), self._first_detour(column, side))

    def _space_columns(self, room: list[tuple[Slot, Slot | None, float]]) -> dict[float, float]:
        """Leave room for the labels between boxes, and for those under them."""
        columns = sorted(self.widths)
        x = {columns[0]: 0.0}
        for left, right in itertools.pairwise(columns):
            sides = [(left, RIGHT), (right, LEFT)]
            x[right] = x[left] + sum(self._reach(*side) + self.gutters[side] for side in sides)
            for slot, other, needed in room:
                if other and other.position == right:
                    needed += self._clearance(other, LEFT)
                elif not other and slot.position == left:
                    needed += self._half_width(right, LEFT)
                else:
                    continue
                x[right] = max(x[right], x[slot.position] + self._clearance(slot, RIGHT) + needed)
        return x

    def _space_levels(self) -> tuple[dict[int, float], dict[int, float], dict[int, float]]:
        """Each level's centre line, and the floor and ceiling of the channel above it."""
        y, floors, ceilings = {}, {}, {-1: 0.0}
        for level in range(max(level for _, level in self.slots) + 1):
            slots = [slot for slot in self.slots.values() if slot.level == level]
            y[level] = ceilings[level - 1] + max((slot.below for slot in slots), default=0)
            floors[level] = y[level] + max((slot.above for slot in slots), default=0)
            tracks = len(self.exits[level]) + len(self.entries[level])
            height = ABOVE_BOX + TRACK_GAP * (tracks - 1) if tracks else 6
            if arches := len(self.arches[level]):
                height = ABOVE_BOX + TRACK_GAP * tracks + (LABEL + self.under_arch) * arches
            ceilings[level] = floors[level] + height + self.below_box
        return y, floors, ceilings


def _side(bundle: Bundle, target: Slot) -> int:
    """The side from which a bundle comes to one of its targets."""
    if bundle.detour and bundle.detour.column == target.position:
        return bundle.detour.side
    return RIGHT if bundle.sources[0].column > target.position else LEFT
