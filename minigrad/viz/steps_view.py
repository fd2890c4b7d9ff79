"""The steps and folded views as DOT. Every position is fixed here; Graphviz only paints."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING

from ..autograd.graph import Node
from . import style
from .captions import Captions
from .choices import Steps, padding_notes, shown_steps, titles
from .grid import Bundle, Grid, Point, Spot, dimensions, position, spline
from .names import leaf_symbols
from .outline import Box, End, Outline, is_cut
from .placing import place
from .recording import Recording
from .style import Label, Markup
from .timeline import Timeline

if TYPE_CHECKING:
    from graphviz import Digraph

Link = tuple[End, End]

MARGIN, HEADER, WEIGHT_SIZE, LOOP = 5, 17, 12, 30  # in a frame; of its name; of text; of a loop


def steps_view(recording: Recording, steps: Steps, folded: bool) -> Digraph:
    timeline = Timeline(recording).trace()
    room = 7 if timeline.has_one_sequence else 5
    shown = None if folded else shown_steps(timeline.loops, steps, room)
    outline = Outline(timeline, shown)
    place(outline)
    recording.focus_on(stage.result for box in outline.boxes for stage in box.stages)
    return _Painter(outline, Captions(recording, outline)).graph


def _widest(lines: list[Markup]) -> float:
    return max((style.width(line, WEIGHT_SIZE) for line in lines), default=0)


class _Painter:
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
        self.lane_height = 43 + 13 * captions.recording.has_gradients
        self.spots = {box: self._measure(box) for box in outline.boxes}
        self._even_out()

        loops = [link for link in outline.links if link[0].box is link[1].box]
        sideways = [link for link in outline.links if self._is_sideways(link)]
        level = {*loops, *sideways}
        bundles = self._bundle([link for link in outline.links if link not in level])
        room: dict[int, float] = defaultdict(float)
        for link in loops + sideways:
            column = min(end.box.column for end in link)
            needed = _widest(self._lines(link)) + 2 * LOOP * (link in loops)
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
        width, height = map(max, zip(*(label.size() for label in labels)))
        width = max(width, style.width(style.text(header or ""), 11) + 8)
        if box.row.loop or is_cut(box):
            height = max(height, (self.lane_height + MARGIN) * self._lanes(box) - MARGIN)
        margin = MARGIN * self._is_framed(box)
        reach = height / 2 + margin
        above = reach + HEADER * (header is not None)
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
        incoming: dict[tuple[object, Box], list[Link]] = defaultdict(list)
        for source, target in links:
            incoming[source.box.row, target.box].append((source, target))
        shared: dict[object, list[Link]] = defaultdict(list)
        for (_, box), group in incoming.items():
            shared[frozenset(source.box for source, _ in group), box.row] += group
        bundles = {}
        for group in shared.values():
            sources = {self.spots[source.box]: None for source, _ in group}
            targets = dict.fromkeys(target.box for _, target in group)
            widths = {
                self.spots[box]: style.width(self._tip(group, box), WEIGHT_SIZE) for box in targets
            }
            padded = {spot: width and width + 10 for spot, width in widths.items()}
            bundles[Bundle(list(sources), list(widths), padded)] = group
        return bundles

    def _tip(self, links: list[Link], box: Box) -> Markup:
        """The label where a bundle's arrows enter a box."""
        entering = [link for link in links if link[1].box is box]
        symbols = self._weights(*entering)
        if self.outline.folded and not self.outline.initial_links.isdisjoint(entering):
            is_input = not self.outline.step_links.isdisjoint(entering)
            symbols = ["init", *(symbols or ["input"] * is_input)]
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
        shared = ", ".join(self._listed(self.shared, 8))
        notes = [f"shared by every step: {shared}"] * bool(shared) + padding_notes(loops)
        meaning = "‖∇‖: gradient norm over all steps" if outline.folded else "‖∇‖: gradient norm"
        legend = self.scale.legend(f"{meaning}, log scale")
        if legend and not outline.folded:
            notes.insert(
                0, "solid arrows: the forward pass · dashed: the gradient, back through time"
            )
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
            name = f"<{style.table([style.sized(style.text(header or ''), 11)], padding=4)}>"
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
                f"<{label.markup()}>",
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
        direction = 1 if target.box.column > source.box.column else -1
        start, end = self._side(source, direction), self._side(target, -direction)
        columns = [self.spots[each.box].column for each in link]
        middle = (
            self.grid.clear(columns[0], direction) + self.grid.clear(columns[1], -direction)
        ) / 2
        corners = [start, end]
        if start[1] != end[1]:
            corners[1:1] = [(middle, start[1]), (middle, end[1])]
        lines = self._lines(link)
        label = style.table(lines, padding=0) if lines else ""
        self._arrow(link, corners, label, (middle, max(start[1], end[1]) + 3 + 9 * len(lines)))

        norms = [self._label(each).norm for each in link if self._label(each).kind != "gap"]
        known = [norm for norm in norms if norm]  # a gradient of zero goes nowhere
        if known and len(known) == len(norms) and source.box.row.loop and start[1] == end[1]:
            thickness = f"{0.7 + 1.8 * self.scale.fraction(known[0]):.2f}"
            back = [(x, y - 13) for x, y in (end, start)]
            look = {"color": style.BACKWARD, "style": "dashed", "penwidth": thickness}
            back[1] = back[1][0] + 3 * direction, back[1][1]
            self._arrow((target, source), back, "", (0, 0), arrowsize="0.7", **look)

    def _paint_loop(self, link: Link) -> None:
        x, y = self._side(link[0], 1)
        far = self.grid.clear(link[0].box.column, 1) + LOOP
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
            label = "" if spot in labelled else self._tip(links, target.box)
            labelled.add(spot)
            at = (
                corners[-1][0] + bundle.label_offsets[spot],
                self.grid.ceilings[spot.level - 1] - 16,
            )
            self._arrow((source, target), corners, label, at)
