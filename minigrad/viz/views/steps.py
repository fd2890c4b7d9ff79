"""The steps and folded views as DOT. Every position is fixed here; Graphviz only paints."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from ...autograd.core import Node
from ...runs.nonfinite import flawed_weights
from ...runs.recording import norm
from ...runs.timeline import Timeline
from ..model.captions import Captions
from ..model.choices import MARK_IT, Options, is_all, padding_notes, shown_steps, titles, tokens
from ..model.labels import Markup, amount, is_small, text, width as text_width
from ..model.outline import Box, End, Outline, Row, is_cut
from ..model.scenes import outline_scenes
from ..model.stages import Stages
from ..model.story import Scene
from ..render import style
from ..render.picture import Picture
from .grid import LEFT, RIGHT, Bundle, Grid, Point, Spot, Tip, dimensions, position, spline
from .placing import place
from .table import ShareTable

if TYPE_CHECKING:
    from graphviz import Digraph

Arrow = tuple[End, End]

MARGIN, HEADER = 5, 17  # in a cell's frame: around each state, and the height of the run's name
WEIGHT_SIZE = 12  # of the text on arrows
LOOP = 30  # how far a loop of the folded view sticks out


def steps_view(timeline: Timeline, options: Options, folded: bool) -> Picture:
    room, words = 7 if len(timeline.sequences) == 1 else 5, tokens(timeline, options.labels)
    stages = Stages(timeline)
    if not is_all(options.steps):
        stages.leave_out_heaps()
    timeline.recording.focus_on(stages.of)
    outline = Outline(stages, shown_steps(timeline, options.steps, room))
    if folded:
        outline.fold()
    place(outline)
    painter = _Painter(Captions(outline, words), options)
    return Picture(painter.graph, painter.scenes)


def _crossing(gradient: np.ndarray) -> Markup:
    return amount(gradient).removeprefix("norm ")


def _widest(lines: list[Markup]) -> float:
    return max((text_width(line, WEIGHT_SIZE) for line in lines), default=0)


class _Painter:
    """Measures the boxes, has the grid place them, and adds boxes and arrows to `graph`."""

    def __init__(self, captions: Captions, options: Options) -> None:
        self.outline = outline = captions.outline
        self.captions, self.options, self.table = captions, options, ShareTable(captions)
        self.labels = {box: captions.labels(box) for box in outline.boxes}
        self.headers = {box: captions.header(box) for box in outline.boxes}
        self.names = {box: f"n{number}" for number, box in enumerate(outline.boxes)}
        self.scale = style.Scale(itertools.chain(*self.labels.values()), options.scale)
        lanes = (self.labels[box] for box in outline.boxes if box.row.cell)
        self.lane_height = max([43, *(style.box_size(x)[1] for each in lanes for x in each)])
        self.spots = {box: self._measure(box) for box in outline.boxes}
        self._even_out()

        loops = [link for link in outline.links if link[0].box is link[1].box]
        sideways = [link for link in outline.links if self._is_sideways(link)]
        within_level = {*loops, *sideways}
        bundles = self._bundle([link for link in outline.links if link not in within_level])
        returning = {link: captions.returning(*link) for link in sideways if not outline.is_folded}
        self.returning = {
            x: grad for x, grad in returning.items() if grad is not None and grad.any()
        }
        room: list[tuple[Spot, Spot | None, float]] = []
        for link in loops + sideways:
            left, right = sorted((self.spots[end.box] for end in link), key=lambda x: x.column)
            number = _crossing(self.returning[link]) if link in self.returning else ""
            needed = max(_widest(self._lines(link)), text_width(number, 10) - 6, 26)
            room.append((left, None, needed + 2 * LOOP) if link in loops else (left, right, needed))
        self.grid = Grid(list(self.spots.values()), list(bundles), room, self.table.widths)

        self.graph = self._page()
        for box in outline.boxes:
            self._paint_box(box)
        for link in loops:
            self._paint_loop(link)
        for link in sideways:
            self._paint_sideways(link)
        for bundle, links in bundles.items():
            self._paint_bundle(bundle, links)
        self.table.paint(self.graph, self.grid)

    def scenes(self) -> list[Scene]:
        lanes = {box: range(len(labels)) for box, labels in self.labels.items()}
        names = {box: [self._name(End(box, lane)) for lane in lanes[box]] for box in lanes}
        return outline_scenes(self.captions, names, self.table.names)

    # Measuring

    def _lanes(self, box: Box) -> int:
        if box.row.cell:
            return len(box.row.cell.states)
        lanes = (source.lane for source, _ in self.outline.links if source.box is box)
        return 1 + max(lanes, default=0) if is_cut(box) else 1

    def _is_framed(self, box: Box) -> bool:
        return len(self.labels[box]) > 1 or self.headers[box] is not None

    def _measure(self, box: Box) -> Spot:
        labels, header = self.labels[box], self.headers[box]
        width, height = map(max, zip(*(style.box_size(label) for label in labels)))
        width = max(width, text_width(text(header or ""), 11) + 8)
        if box.row.cell or is_cut(box):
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

    def _is_sideways(self, link: Arrow) -> bool:
        """Whether an arrow joins two neighbours on one level."""
        first, second = (self.spots[end.box] for end in link)
        low, high = sorted([first.column, second.column])
        between = (
            s for s in self.spots.values() if s.level == first.level and low < s.column < high
        )
        return first is not second and first.level == second.level and not any(between)

    def _bundle(self, links: list[Arrow]) -> dict[Bundle, list[Arrow]]:
        """Boxes of one row that read the same boxes of another share one tree of arrows."""
        incoming: dict[tuple[Row, Box], list[Arrow]] = defaultdict(list)
        for source, target in links:
            incoming[source.box.row, target.box].append((source, target))
        trees: dict[tuple[frozenset[Box], Row], list[Arrow]] = defaultdict(list)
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

    def _tip_label(self, links: list[Arrow], box: Box) -> Markup:
        """The label where a bundle's arrows enter a box."""
        entering = [link for link in links if link[1].box is box]
        facts, symbols = [self.outline.links[link] for link in entering], self._weights(*entering)
        if self.outline.is_folded and any(each.is_initial for each in facts):
            is_both = any(each.is_input for each in facts)
            symbols = ["init", *(symbols or (["input"] if is_both else []))]
        label, cell = ", ".join(symbols), entering[0][0].box.row.cell
        lanes = sorted({source.lane for source, _ in entering})
        if cell and lanes != [0]:  # arrows leave by the frame's top, where its first state is
            label = ", ".join(text(cell.states[lane]) for lane in lanes) + (label and f" · {label}")
        delay = self._delay(entering)
        return f"{label} {delay}" if label and delay else label or delay

    def _delay(self, links: list[Arrow]) -> Markup:
        """In the folded view, which steps an arrow brings to step t, unless that is t alone."""
        delays = {delay for link in links for delay in self.outline.links[link].delays} - {None}
        if not self.outline.is_folded or delays <= {0}:
            return ""
        steps = [
            f"t {'−' if d > 0 else '+'} {abs(d)}" if d else "t"
            for d in sorted(filter(None, delays))
        ]
        steps = ["t"] * (0 in delays) + steps
        return style.sized(", ".join(steps) if len(steps) < 3 else "many steps", 10, style.FAINT)

    def _weights(self, *links: Arrow) -> list[Markup]:
        return self._listed(
            [weight for link in links for weight in self.outline.links[link].weights], 3
        )

    def _listed(self, weights: list[Node], most: int) -> list[Markup]:
        symbols = list(dict.fromkeys(map(self.captions.weight, weights)))
        rest = len(symbols) - most
        return symbols if rest <= 1 else [*symbols[:most], f"{rest} more"]

    def _lines(self, link: Arrow) -> list[Markup]:
        """The weights of an arrow within a row, on two lines if one would part the columns far."""
        symbols = self._weights(link)
        has_room = link[0].lane == link[1].lane == 0 or link[0].box is link[1].box
        is_parted = has_room and _widest([", ".join(symbols)]) > 60
        half = (len(symbols) + 1) // 2 if is_parted else len(symbols)
        return [", ".join(part) for part in (symbols[:half], symbols[half:]) if part]

    # Painting

    def _page(self) -> Digraph:
        outline, loops = self.outline, self.outline.timeline.loops
        meaning = style.meaning(itertools.chain(*self.labels.values()))
        meaning += " over all steps" if outline.is_folded else ""
        legend = self.scale.legend(f"{meaning}, log scale")
        notes = []
        if self.returning:
            notes.append("solid: the forward pass · dashed: the gradient that comes back that way")
        notes += self.captions.small_weights() + self.table.notes
        if self.captions.shared and not self.table.rows:
            notes.append(
                "shared by every step: " + ", ".join(self._listed(self.captions.shared, 8))
            )
        notes += padding_notes(loops)
        flawed = [x for x in flawed_weights(self.captions.recording) if x in self.captions.symbols]
        if flawed:
            names = ", ".join(self._listed(flawed, 4))
            notes.append(f"The gradient of {names} is not finite: mg.explain_nan says why.")
        if any(stage.heap for stage in outline.stages.of.values()):
            notes.append(f"Some boxes are left out. {MARK_IT}")
        view, verb = ("folded", "folded") if outline.is_folded else ("steps", "unrolled")
        graph = style.page(view, titles(loops, verb, self.options.title), legend, notes)
        style.fix_positions(graph)
        return graph

    def _lane_y(self, end: End) -> float:
        from_middle = (self._lanes(end.box) - 1) / 2 - end.lane
        return self.grid.centre(self.spots[end.box])[1] + from_middle * (self.lane_height + MARGIN)

    def _name(self, end: End) -> str:
        return f"{self.names[end.box]}_{min(end.lane, len(self.labels[end.box]) - 1)}"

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
        self, link: Arrow, corners: list[Point], label: Markup = "", at: Point = (0, 0), **look: str
    ) -> None:
        if label:
            look |= {"label": f"<{style.sized(label, WEIGHT_SIZE)}>", "lp": position(at)}
        self.graph.edge(*map(self._name, link), pos=spline(corners), **look)

    def _side(self, end: End, direction: int) -> Point:
        spot = self.spots[end.box]
        return self.grid.centre(spot)[0] + direction * spot.width / 2, self._lane_y(end)

    def _paint_sideways(self, link: Arrow) -> None:
        source, target = link
        direction = RIGHT if target.box.column > source.box.column else LEFT
        start, end = self._side(source, direction), self._side(target, -direction)
        near = self.grid.border(self.spots[source.box], direction)
        middle = (near + self.grid.border(self.spots[target.box], -direction)) / 2
        is_straight = start[1] == end[1]
        corners = (
            [start, end] if is_straight else [start, (middle, start[1]), (middle, end[1]), end]
        )
        lines = self._lines(link)
        label = style.table(lines, padding=0) if lines else ""
        self._arrow(link, corners, label, (middle, max(start[1], end[1]) + 3 + 9 * len(lines)))

        if link in self.returning and is_straight:
            back = [(end[0], end[1] - 11), (start[0] + 3 * direction, start[1] - 11)]
            at = middle, end[1] - 22
            self._paint_returning((target, source), back, self.returning[link], at)

    def _paint_loop(self, link: Arrow) -> None:
        x, y = self._side(link[0], RIGHT)
        far = self.grid.border(self.spots[link[0].box], RIGHT) + LOOP
        lines = self._lines(link)
        label = style.table([*lines, self._delay([link]) or "&#160;"])
        at = far + 6 + max(_widest(lines), 26) / 2, y
        self._arrow(link, [(x, y + 12), (far, y + 12), (far, y - 12), (x, y - 12)], label, at)

    def _paint_bundle(self, bundle: Bundle, links: list[Arrow]) -> None:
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
            height = self.grid.ceilings[spot.level - 1] - 16
            self._arrow((source, target), corners, label, (x, height))
            gradient = (
                self.captions.descending(source)
                if len(corners) == 2 and len(bundle.sources) == 1
                else None
            )
            if gradient is not None and gradient.any():
                down = [(corner[0] - 12, corner[1]) for corner in reversed(corners)]
                at = down[0][0] - 5 - text_width(_crossing(gradient), 10) / 2, height
                self._paint_returning((target, source), down, gradient, at)

    def _paint_returning(
        self, link: Arrow, corners: list[Point], gradient: np.ndarray, at: Point
    ) -> None:
        thickness = f"{0.7 + 1.8 * self.scale.fraction(norm(gradient)):.2f}"
        look = {"color": style.BACKWARD, "style": "dashed", "penwidth": thickness}
        number = style.sized(_crossing(gradient), 10 if is_small(gradient) else 9, style.BACKWARD)
        self._arrow(link, corners, number, at, arrowsize="0.7", **look)
