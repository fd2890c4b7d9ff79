"""The steps view, which unrolls a network through time, and the folded view, which does not."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...runs.nonfinite import flawed_weights
from ...runs.timeline import Timeline
from ..diagram.captions import Captions
from ..diagram.cells import shown_gates
from ..diagram.choices import MARK_IT, Options, is_all, padding_notes, shown_steps, titles, tokens
from ..diagram.diagram import Box, Diagram, Frame, Point
from ..diagram.labels import ArrowLabel, Markup, text, width as text_width
from ..diagram.outline import End, Outline, Pair, Row, Slot, is_cut
from ..formulas.stages import Stages, longest_lag
from ..formulas.variables import Variables
from ..layout.curves import with_head
from ..layout.grid import LEFT, RIGHT, Bundle, Bypass, Grid, Tip
from ..layout.placing import place
from .table import ContributionTable

MARGIN, HEADER = 5, 17  # in a cell's frame: around each box, and the height of the run's name
LOOP = 30  # how far a loop of the folded view sticks out
LONGEST_LAG = 24  # The folded view is sure to find arrows that reach back up to this many steps.


def steps_view(timeline: Timeline, options: Options, folded: bool) -> Diagram:
    most_steps = 7 if len(timeline.sequences) == 1 else 5
    if folded:  # An arrow's lag is read off the unrolled steps, so both its ends must be shown.
        lag = min(max(map(longest_lag, timeline.loops)), LONGEST_LAG)
        most_steps = max(most_steps, 2 * lag + 2)
    words, stages = tokens(timeline, options.labels), Stages(timeline, options.show)
    gates = shown_gates(stages, options.show, of_single_units=options.numbers and not folded)
    timeline.recording.focus_on([*stages.of, *gates])
    steps = shown_steps(timeline, options.steps, most_steps)
    outline = Outline(Variables(stages), steps, gates, keeps_all=is_all(options.steps))
    if folded:
        outline.fold()
    place(outline)

    captions = Captions(outline, words, options.numbers)
    view, verb = ("folded", "folded") if folded else ("steps", "unrolled")
    diagram = Diagram(view, titles(timeline.loops, verb, options.title), scale=options.scale)
    table = ContributionTable(captions)
    figure = _Figure(diagram, captions, table.widths)
    diagram.boxes += table.boxes(figure.grid.x)
    diagram.notes = _notes(diagram, captions, table) if options.numbers else []
    if outline.left_out:
        diagram.notes.append(f"Some boxes are left out. {MARK_IT}")
    return diagram


def _notes(diagram: Diagram, captions: Captions, table: ContributionTable) -> list[Markup]:
    notes = []
    if any(arrow.kind == "gradient" for arrow in diagram.arrows):
        notes.append("solid: the forward pass · dashed: the gradient that comes back that way")
    notes += captions.small_weights() + table.notes + captions.formulas.notes()
    if captions.shared and not table.entries:
        notes.append(f"shared by every step: {captions.listed(captions.shared, 9)}")
    notes += padding_notes(captions.timeline.loops)
    if flawed := [x for x in flawed_weights(captions.recording) if x in captions.symbols]:
        names = captions.listed(flawed, 5)
        notes.append(f"The gradient of {names} is not finite: mg.explain_nan says why.")
    return notes


def _left_to_right(pair: Pair) -> list[Slot]:
    return sorted((end.slot for end in pair), key=lambda slot: slot.position)


class _Figure:
    """Measures an outline's slots, has the grid place them, and adds them to a diagram."""

    def __init__(self, diagram: Diagram, captions: Captions, widths: dict[float, float]) -> None:
        self.diagram, self.captions, self.outline = diagram, captions, captions.outline
        slots = self.outline.slots
        self.labels = {slot: captions.labels(slot) for slot in slots}
        self.headers = {slot: captions.header(slot) for slot in slots}
        self.ids = {
            slot: [f"n{number}_{lane}" for lane in range(len(self.labels[slot]))]
            for number, slot in enumerate(slots)
        }
        heights = [x.size[1] for slot in slots if slot.row.cell for x in self.labels[slot]]
        self.lane_height = max([43 if captions.numbers else 30, *heights])
        self._measure()

        # A level link joins two neighbours, or a box of the folded view to itself.
        level_pairs: list[Pair] = []
        rising: list[Pair] = []
        others: dict[tuple[Slot, Slot], list[Pair]] = defaultdict(list)
        for source, target in self.outline.links:
            if source.slot.level < target.slot.level:
                rising.append((source, target))
            elif self._are_neighbours(source.slot, target.slot):
                level_pairs.append((source, target))
            else:
                others[source.slot, target.slot].append((source, target))
        self.returning = {pair: captions.gradient_along(*pair) for pair in level_pairs}
        bundles = self._bundles(rising)
        bypasses = {self._bypass(pairs): pairs for pairs in others.values()}
        room = [self._room(pair) for pair in level_pairs]
        self.grid = Grid(slots, list(bundles), list(bypasses), room, widths)

        for number, slot in enumerate(slots):
            self._add_slot(slot, f"n{number}")
        for pair in level_pairs:
            if pair[0].slot is pair[1].slot:
                self._add_loop(pair)
            else:
                self._add_sideways(pair)
        for bundle, pairs in bundles.items():
            self._add_bundle(bundle, pairs)
        for bypass, pairs in bypasses.items():
            self._add_bypass(bypass, pairs)

    # Measuring

    def _lanes(self, slot: Slot) -> int:
        """How many states leave a slot side by side. Gates hang under them."""
        if slot.row.cell:
            return len(slot.row.cell.states)
        lanes = (source.lane for source, _ in self.outline.links if source.slot is slot)
        return 1 + max(lanes, default=0) if is_cut(slot) else 1

    def _is_framed(self, slot: Slot) -> bool:
        return len(self.labels[slot]) > 1 or self.headers[slot] is not None

    def _measure(self) -> None:
        pitch = self.lane_height + MARGIN
        for slot, labels in self.labels.items():
            header, margin = self.headers[slot], MARGIN if self._is_framed(slot) else 0
            width, height = map(max, zip(*(label.size for label in labels)))
            if slot.row.cell or is_cut(slot):
                height = max(height, pitch * self._lanes(slot) - MARGIN)
            gates = max(len(labels) - self._lanes(slot), 0)
            slot.width = max(width, text_width(text(header or ""), 11) + 8) + 2 * margin
            slot.above = height / 2 + margin + (0 if header is None else HEADER)
            slot.below = height / 2 + margin + pitch * gates

    def _are_neighbours(self, first: Slot, second: Slot) -> bool:
        low, high = sorted([first.position, second.position])
        between = (x for x in self.labels if x.level == first.level and low < x.position < high)
        return first.level == second.level and not any(between)

    def _room(self, pair: Pair) -> tuple[Slot, Slot | None, float]:
        """The slots on either side of a level link, and the width that it needs between them."""
        left, right = _left_to_right(pair)
        number = ArrowLabel(gradient=self.returning[pair])
        needed = max(self.captions.along_row(pair).width, number.width - 6, 26)
        return (left, None, needed + 2 * LOOP) if left is right else (left, right, needed)

    def _bundles(self, pairs: list[Pair]) -> dict[Bundle, list[Pair]]:
        """Slots of one row that read the same slots of another share one tree of arrows."""
        incoming: dict[tuple[Row, Slot], list[Pair]] = defaultdict(list)
        for source, target in pairs:
            incoming[source.slot.row, target.slot].append((source, target))
        trees: dict[tuple[frozenset[Slot], Row], list[list[Pair]]] = defaultdict(list)
        for (_, slot), group in incoming.items():
            trees[frozenset(source.slot for source, _ in group), slot.row].append(group)
        bundles = {}
        for groups in trees.values():
            sources = dict.fromkeys(source.slot for source, _ in groups[0])
            widths = {group[0][1].slot: self.captions.arrow(group).width for group in groups}
            tips = {slot: Tip(width + 10 if width else 0) for slot, width in widths.items()}
            bundles[Bundle(list(sources), tips)] = [pair for group in groups for pair in group]
        return bundles

    def _bypass(self, pairs: list[Pair]) -> Bypass:
        source, target = pairs[0]
        is_skip = source.slot.row is target.slot.row and len(pairs) == 1
        gradient = self.captions.gradient_along(source, target) if is_skip else None
        self.returning[source, target] = gradient
        width = max(self.captions.arrow(pairs).width, ArrowLabel(gradient=gradient).width)
        return Bypass(source.slot, target.slot, width, has_gradient=gradient is not None)

    # Boxes and frames

    def _lane_y(self, end: End) -> float:
        from_middle = (self._lanes(end.slot) - 1) / 2 - end.lane
        return self.grid.y[end.slot.level] + from_middle * (self.lane_height + MARGIN)

    def _add_slot(self, slot: Slot, frame_id: str) -> None:
        (x, y), labels = self.grid.centre(slot), self.labels[slot]
        size = slot.width, 2 * slot.below
        if self._is_framed(slot):
            centre = x, y + (slot.above - slot.below) / 2
            frame = Frame(frame_id, self.ids[slot], centre, (slot.width, slot.above + slot.below))
            if header := self.headers[slot]:
                frame.title, frame.title_centre = text(header), (x, y + slot.above - 11)
            self.diagram.frames.append(frame)
            size = slot.width - 2 * MARGIN, self.lane_height
        for lane, (name, label) in enumerate(zip(self.ids[slot], labels)):
            centre = x, self._lane_y(End(slot, lane)) if len(labels) > 1 else y
            values = self.outline.values(End(slot, lane))
            self.diagram.boxes.append(Box(name, label, centre, size, values))

    # Arrows

    def _add_arrow(self, pair: Pair, corners: list[Point], label: ArrowLabel, at: Point) -> None:
        source, target = (self.ids[slot][min(lane, len(self.ids[slot]) - 1)] for slot, lane in pair)
        arrow = self.diagram.connect(source, target)
        arrow.kind = "forward" if label.gradient is None else "gradient"
        arrow.curve, arrow.tip = with_head(corners)
        arrow.label, arrow.label_centre = label, at

    def _add_gradient(
        self, pair: Pair, corners: list[Point], gradient: np.ndarray | None, at: Point
    ) -> None:
        """The dashed arrow beside a solid one. Its corners are given in the solid one's order."""
        if gradient is not None:
            self._add_arrow((pair[1], pair[0]), corners[::-1], ArrowLabel(gradient=gradient), at)

    def _side(self, end: End, side: int) -> Point:
        return self.grid.x[end.slot.position] + side * end.slot.width / 2, self._lane_y(end)

    def _add_sideways(self, pair: Pair) -> None:
        source, target = pair
        side = RIGHT if target.slot.position > source.slot.position else LEFT
        start, end = self._side(source, side), self._side(target, -side)
        middle = self.grid.label_x(*_left_to_right(pair))
        bends = [] if start[1] == end[1] else [(middle, start[1]), (middle, end[1])]
        label = self.captions.along_row(pair)
        above = middle, max(start[1], end[1]) + 3 + 9 * len(label.lines)
        self._add_arrow(pair, [start, *bends, end], label, above)
        if not bends:
            under = [(start[0] + 3 * side, start[1] - 11), (end[0], end[1] - 11)]
            self._add_gradient(pair, under, self.returning[pair], (middle, end[1] - 22))

    def _add_loop(self, pair: Pair) -> None:
        x, y = self._side(pair[0], RIGHT)
        far, reach = self.grid.border(pair[0].slot, RIGHT) + LOOP, min(12, self.lane_height / 4)
        corners = [(x, y + reach), (far, y + reach), (far, y - reach), (x, y - reach)]
        label = self.captions.along_row(pair)
        self._add_arrow(pair, corners, label, (far + 6 + label.width / 2, y))

    def _add_bundle(self, bundle: Bundle, pairs: list[Pair]) -> None:
        for slot, tip in bundle.tips.items():
            entering = [pair for pair in pairs if pair[1].slot is slot]
            label, y = self.captions.arrow(entering), self.grid.label_y(slot)
            for source in bundle.sources:  # two states of one cell leave by one arrow
                pair = next(pair for pair in entering if pair[0].slot is source)
                corners = self.grid.route(bundle, source, slot)
                x = corners[-1][0]
                self._add_arrow(pair, corners, label, (x + tip.label_side * tip.label_width / 2, y))
                label = ArrowLabel()  # the arrows into one tip share the first one's label
                if len(corners) == 2 and len(bundle.sources) == 1:
                    gradient = self.captions.gradient_from_above(pair[0])
                    beside = [(x - 12, corner[1]) for corner in corners]
                    at = x - 17 - ArrowLabel(gradient=gradient).width / 2, y
                    self._add_gradient(pair, beside, gradient, at)

    def _add_bypass(self, bypass: Bypass, pairs: list[Pair]) -> None:
        corners, (x, y) = self.grid.route_bypass(bypass)
        self._add_arrow(pairs[0], corners, self.captions.arrow(pairs), (x, y))
        if bypass.has_gradient:
            inside = self.grid.route_bypass(bypass, inset=6)[0]
            self._add_gradient(pairs[0], inside, self.returning[pairs[0]], (x, inside[1][1] - 8))
