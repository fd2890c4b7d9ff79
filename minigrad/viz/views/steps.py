"""The steps and folded views as DOT. Every position is fixed here; Graphviz only paints."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING

from ...autograd.graph import Node
from ...runs.recording import Recording
from ...runs.timeline import Timeline
from ..model.captions import Captions
from ..model.choices import Steps, padding_notes, shown_steps, titles
from ..model.labels import Label, Markup, text, width as text_width
from ..model.names import leaf_symbols
from ..model.outline import Box, End, Outline, Row, is_cut
from ..render import style
from .grid import LEFT, RIGHT, Bundle, Grid, Point, Spot, Tip, dimensions, position, spline
from .placing import place

if TYPE_CHECKING:
    from graphviz import Digraph

Link = tuple[End, End]

MARGIN, HEADER = 5, 17  # in a cell's frame: around each state, and the height of the run's name
WEIGHT_SIZE = 12  # of the text on arrows
LOOP = 30  # how far a loop of the folded view sticks out


def steps_view(recording: Recording, steps: Steps, folded: bool) -> Digraph:
    timeline = Timeline(recording).trace()
    room = 7 if timeline.has_one_sequence else 5
    shown = None if folded else shown_steps(timeline.loops, steps, room)
    outline = Outline(timeline, shown)
    place(outline)
    recording.focus_on(stage.result for box in outline.boxes for stage in box.stages)
    return _Painter(outline, Captions(recording, outline)).graph


def _widest(lines: list[Markup]) -> float:
    return max((text_width(line, WEIGHT_SIZE) for line in lines), default=0)


class _Painter:
    """Measures the boxes, has the grid place them, and adds boxes and arrows to `graph`."""

    def __init__(self, outline: Outline, captions: Captions) -> None:
        self.outline, self.captions = outline, captions
        self.labels = {box: captions.labels(box) for box in outline.boxes}
        self.headers = {box: captions.header(box) for box in outline.boxes}
        self.names = {box: f"n{number}" for number, box in enumerate(outline.boxes)}
        self.scale = style.Scale(label for labels in self.labels.values() for label in labels)
        self.shared = [each for loop in outline.timeline.loops for each in captions.weights(loop)]
        weights = itertools.chain(self.shared, *outline.links.values())
        readers = {weight: outline.stages.readers[weight][0] for weight in weights}
        self.symbols = leaf_symbols(readers, lambda *_: "W")
        self.lane_height = 56 if captions.recording.has_gradients else 43
        self.spots = {box: self._measure(box) for box in outline.boxes}
        self._even_out()

        loops = [link for link in outline.links if link[0].box is link[1].box]
        sideways = [link for link in outline.links if self._is_sideways(link)]
        within_level = {*loops, *sideways}
        bundles = self._bundle([link for link in outline.links if link not in within_level])
        room: dict[int, float] = defaultdict(float)
        for link in loops + sideways:
            column = min(end.box.column for end in link)
            needed = _widest(self._lines(link)) + (2 * LOOP if link in loops else 0)
            room[column] = max(room[column], needed, 26)
        self.grid = Grid(list(self.spots.values()), list(bundles), room)

        self.graph = self._page()
        for box in outline.boxes:
            self._paint_box(box)
        for link in loops:
            self._paint_loop(link)
        for link in sideways:
            self._paint_sideways(link)
        for bundle, links in bundles.items():
            self._paint_bundle(bundle, links)

    # Measuring

    def _lanes(self, box: Box) -> int:
        if box.row.loop:
            return len(box.row.loop.states)
        lanes = (source.lane for source, _ in self.outline.links if source.box is box)
        return 1 + max(lanes, default=0) if is_cut(box) else 1

    def _is_framed(self, box: Box) -> bool:
        return len(self.labels[box]) > 1 or self.headers[box] is not None

    def _measure(self, box: Box) -> Spot:
        labels, header = self.labels[box], self.headers[box]
        width, height = map(max, zip(*(style.box_size(label) for label in labels)))
        width = max(width, text_width(text(header or ""), 11) + 8)
        if box.row.loop or is_cut(box):
            height = max(height, (self.lane_height + MARGIN) * self._lanes(box) - MARGIN)
        margin = MARGIN if self._is_framed(box) else 0
        reach = height / 2 + margin
        above = reach if header is None else reach + HEADER
        return Spot(box.column, box.row.level, width + 2 * margin, above, reach)

    def _even_out(self) -> None:
        """Give a row's boxes one width."""
        for row in {box.row for box in self.outline.boxes}:
            boxes = [b for b in row.boxes.values() if self.labels[b][0].kind != "gap"]
            spots = [self.spots[box] for box in boxes if not box.is_start]
            for spot in spots:
                spot.width = max(each.width for each in spots)

    def _is_sideways(self, link: Link) -> bool:
        """Whether an arrow joins two neighbours on one level."""
        first, second = (self.spots[end.box] for end in link)
        low, high = sorted([first.column, second.column])
        between = (
            s for s in self.spots.values() if s.level == first.level and low < s.column < high
        )
        return first is not second and first.level == second.level and not any(between)

    def _bundle(self, links: list[Link]) -> dict[Bundle, list[Link]]:
        """Boxes of one row that read the same boxes of another share one tree of arrows."""
        incoming: dict[tuple[Row, Box], list[Link]] = defaultdict(list)
        for source, target in links:
            incoming[source.box.row, target.box].append((source, target))
        trees: dict[tuple[frozenset[Box], Row], list[Link]] = defaultdict(list)
        for (_, box), group in incoming.items():
            trees[frozenset(source.box for source, _ in group), box.row] += group
        bundles = {}
        for tree in trees.values():
            sources = dict.fromkeys(self.spots[source.box] for source, _ in tree)
            tips = {}
            for box in dict.fromkeys(target.box for _, target in tree):
                label = self._tip_label(tree, box)
                tips[self.spots[box]] = Tip(_widest([label]) + 10 if label else 0)
            bundles[Bundle(list(sources), tips)] = tree
        return bundles

    def _tip_label(self, links: list[Link], box: Box) -> Markup:
        """The label where a bundle's arrows enter a box."""
        entering = [link for link in links if link[1].box is box]
        symbols = self._weights(*entering)
        if self.outline.folded and not self.outline.initial_links.isdisjoint(entering):
            if not symbols and not self.outline.step_links.isdisjoint(entering):
                symbols = ["input"]
            symbols = ["init", *symbols]
        return ", ".join(symbols)

    def _weights(self, *links: Link) -> list[Markup]:
        return self._listed([weight for link in links for weight in self.outline.links[link]], 3)

    def _listed(self, weights: list[Node], most: int) -> list[Markup]:
        symbols = list(dict.fromkeys(self.symbols[weight] for weight in weights))
        rest = len(symbols) - most
        return symbols if rest <= 1 else [*symbols[:most], f"{rest} more"]

    def _lines(self, link: Link) -> list[Markup]:
        """The weights of an arrow within a row, on two lines if one would part the columns far."""
        symbols = self._weights(link)
        half = (len(symbols) + 1) // 2 if _widest([", ".join(symbols)]) > 60 else len(symbols)
        return [", ".join(part) for part in (symbols[:half], symbols[half:]) if part]

    # Painting

    def _page(self) -> Digraph:
        outline, loops = self.outline, self.outline.timeline.loops
        meaning = "‖∇‖: gradient norm over all steps" if outline.folded else "‖∇‖: gradient norm"
        legend = self.scale.legend(f"{meaning}, log scale")
        notes = []
        if legend and not outline.folded:
            notes.append("solid arrows: the forward pass · dashed: the gradient, back through time")
        if self.shared:
            notes.append("shared by every step: " + ", ".join(self._listed(self.shared, 8)))
        notes += padding_notes(loops)
        view, verb = ("folded", "folded") if outline.folded else ("steps", "unrolled")
        graph = style.page(view, titles(loops, verb), legend, notes)
        style.fix_positions(graph)
        return graph

    def _lane_y(self, end: End) -> float:
        from_middle = (self._lanes(end.box) - 1) / 2 - end.lane
        return self.grid.centre(self.spots[end.box])[1] + from_middle * (self.lane_height + MARGIN)

    def _name(self, end: End) -> str:
        return f"{self.names[end.box]}_{min(end.lane, len(self.labels[end.box]) - 1)}"

    def _label(self, end: End) -> Label:
        return self.labels[end.box][min(end.lane, len(self.labels[end.box]) - 1)]

    def _paint_box(self, box: Box) -> None:
        spot, labels, header = self.spots[box], self.labels[box], self.headers[box]
        (x, y), width, height = self.grid.centre(spot), spot.width, 2 * spot.below
        if self._is_framed(box):
            name = f"<{style.table([style.sized(text(header or ''), 11)], padding=4)}>"
            centre = x, y + (spot.above - spot.below) / 2
            size = dimensions(width, spot.above + spot.below)
            look = {"fillcolor": style.FRAME, "color": style.BORDER, "labelloc": "t"}
            self.graph.node(self.names[box], name, pos=position(centre), **size, **look)
            width, height = width - 2 * MARGIN, self.lane_height
        for lane, label in enumerate(labels):
            centre = x, self._lane_y(End(box, lane)) if len(labels) > 1 else y
            attributes = dimensions(width, height) | self.scale.attributes(label)
            self.graph.node(
                self._name(End(box, lane)),
                style.box_text(label),
                pos=position(centre),
                **attributes,
            )

    def _arrow(
        self, link: Link, corners: list[Point], label: Markup = "", at: Point = (0, 0), **look: str
    ) -> None:
        if label:
            look |= {"label": f"<{style.sized(label, WEIGHT_SIZE)}>", "lp": position(at)}
        self.graph.edge(*map(self._name, link), pos=spline(corners), **look)

    def _side(self, end: End, direction: int) -> Point:
        spot = self.spots[end.box]
        return self.grid.centre(spot)[0] + direction * spot.width / 2, self._lane_y(end)

    def _paint_sideways(self, link: Link) -> None:
        source, target = link
        direction = RIGHT if target.box.column > source.box.column else LEFT
        start, end = self._side(source, direction), self._side(target, -direction)
        near = self.grid.border(source.box.column, direction)
        middle = (near + self.grid.border(target.box.column, -direction)) / 2
        is_straight = start[1] == end[1]
        corners = (
            [start, end] if is_straight else [start, (middle, start[1]), (middle, end[1]), end]
        )
        lines = self._lines(link)
        label = style.table(lines, padding=0) if lines else ""
        self._arrow(link, corners, label, (middle, max(start[1], end[1]) + 3 + 9 * len(lines)))

        norms = [self._label(each).norm for each in link if self._label(each).kind != "gap"]
        known = [norm for norm in norms if norm]  # a gradient of zero goes nowhere
        if known and len(known) == len(norms) and source.box.row.loop and is_straight:
            thickness = f"{0.7 + 1.8 * self.scale.fraction(known[0]):.2f}"
            look = {"color": style.BACKWARD, "style": "dashed", "penwidth": thickness}
            back = [(end[0], end[1] - 13), (start[0] + 3 * direction, start[1] - 13)]
            self._arrow((target, source), back, "", (0, 0), arrowsize="0.7", **look)

    def _paint_loop(self, link: Link) -> None:
        x, y = self._side(link[0], RIGHT)
        far = self.grid.border(link[0].box.column, RIGHT) + LOOP
        loop = link[0].box.row.loop
        delay = style.sized("t + 1" if loop and loop.run.reverse else "t − 1", 10, style.FAINT)
        lines = self._lines(link)
        label = style.table([*lines, delay])
        at = far + 6 + max(_widest(lines), 26) / 2, y
        self._arrow(link, [(x, y + 12), (far, y + 12), (far, y - 12), (x, y - 12)], label, at)

    def _paint_bundle(self, bundle: Bundle, links: list[Link]) -> None:
        labelled, drawn = set(), set()
        for source, target in links:
            if (source.box, target.box) in drawn:  # two states of one cell leave by one arrow
                continue
            drawn.add((source.box, target.box))
            spot = self.spots[target.box]
            corners = self.grid.route(bundle, self.spots[source.box], spot)
            label = "" if spot in labelled else self._tip_label(links, target.box)
            labelled.add(spot)
            tip = bundle.tips[spot]
            x = corners[-1][0] + tip.label_side * tip.label_width / 2
            self._arrow(
                (source, target), corners, label, (x, self.grid.ceilings[spot.level - 1] - 16)
            )
