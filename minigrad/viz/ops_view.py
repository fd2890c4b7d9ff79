"""The ops view as DOT: every operation, in one block for each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

from . import style
from .choices import Steps, padding_notes, spans, titles
from .grid import Bundle, Grid, Point, Spot, geometry, position, spline
from .layers import Layers
from .operations import Edge, Operation, Operations
from .outline import Box, Row
from .placing import arrange
from .recording import Recording

if TYPE_CHECKING:
    from graphviz import Digraph

TITLE_SIZE, HEADING, HAND_OVER = 13, 16, {"style": "dashed", "color": "#0072b2"}
LONGEST_ROW = 12  # more boxes than this, from left to right, would be too wide for a page


def ops_view(recording: Recording, steps: Steps) -> Digraph:
    operations = Operations(recording, steps)
    labels = {each: operations.label(each) for each in operations.boxes.values()}
    scale = style.Scale(label for label in labels.values() if label.kind == "value")
    legend = scale.legend("‖∇‖: gradient norm, log scale")
    if operations.loops:
        note = "dashed arrows hand a state on · weights are repeated in each step"
        note += ", with their gradient over all steps" * bool(legend)
        notes = [note, *padding_notes(operations.loops)]
        graph = style.page("ops", titles(operations.loops, "unrolled"), legend, notes)
        _Blocks(operations, labels).paint(graph, scale)
        return graph

    graph = style.page("ops", [], legend, [])  # with no time axis to keep, Graphviz lays it out
    graph.attr(rankdir="LR" if len(labels) <= LONGEST_ROW else "BT", nodesep="0.15", ranksep="0.3")
    graph.attr("node", margin="0.08,0.04", width="0.6")
    for each, label in labels.items():
        graph.node(each.name, f"<{label.markup(TITLE_SIZE)}>", **scale.attributes(label))
    for source, target in operations.edges:
        graph.edge(source.name, target.name)
    return graph


class _Blocks:
    """Each step is a block laid out on its own, and the blocks stand on the steps view's grid."""

    def __init__(self, operations: Operations, labels: dict[Operation, style.Label]) -> None:
        self.operations, self.labels = operations, labels
        self.block_of = self._make_blocks()
        self.members: dict[Box, list[Operation]] = defaultdict(list)
        for each in operations.in_order():
            self.members[self.block_of[each]].append(each)
        self.crossing = [
            (a, b) for a, b in operations.edges if self.block_of[a] != self.block_of[b]
        ]
        self._arrange()
        self.layers = {block: self._lay_out(block) for block in self.members}
        self.margins = {block: self._heading_margin(block) for block in self.members}
        self.spots = {}
        for block, layers in self.layers.items():
            width, reach = layers.width + self.margins[block], layers.height / 2
            above = reach + HEADING * bool(self._heading(block))
            self.spots[block] = Spot(block.column, block.row.level, width, above, reach)
        self.bundles = {self._way(edge): self._bundle(*edge) for edge in self.crossing}
        self.grid = Grid(list(self.spots.values()), list(self.bundles.values()), {}, head_room=12)

    def _make_blocks(self) -> dict[Operation, Box]:
        """A block for each step and gap, and one for what comes straight after each set of runs."""
        operations, timeline = self.operations, self.operations.timeline
        columns: dict[object, int] = {}
        blocks: dict[object, Box] = {}
        for loop in operations.loops:
            row = Row(loop)
            for step, *_ in spans(loop, operations.shown[loop]):
                column = columns.setdefault((timeline.leader[loop], step), len(columns))
                blocks[loop, step] = row.boxes[column] = Box(row, column)
        runs_before = operations.runs_before()
        for each in operations.boxes.values():
            if not each.place and runs_before[each] not in blocks:
                row = Row()
                blocks[runs_before[each]] = row.boxes[-1] = Box(row, -1)
        return {each: blocks[each.place or runs_before[each]] for each in self.labels}

    def _arrange(self) -> None:
        """A run that takes only states from another, as a decoder does, may go beside it."""
        links = {(self.block_of[a], self.block_of[b]): True for a, b in self.crossing}
        for a, b in self.crossing:
            links[self.block_of[a], self.block_of[b]] &= self.operations.is_handed_in(b)
        arrange(list(self.members), links)

    def _lay_out(self, block: Box) -> Layers:
        members = self.members[block]
        sizes: dict[Hashable, Point] = {
            each: self.labels[each].size(TITLE_SIZE) for each in members
        }
        edges = [self._inner(e) for e in self.operations.edges if self.block_of[e[1]] is block]
        exits = {source: None for source, _ in self.crossing if source in sizes}
        return Layers(
            sizes, edges, exits, {each for each in members if self.operations.is_handed_in(each)}
        )

    def _inner(self, edge: Edge) -> tuple[Hashable, Operation]:
        """An edge as its target's block sees it. Each from a gap has its own way in."""
        source, target = edge
        return source if source.node else edge, target

    def _heading(self, block: Box) -> style.Markup:
        first = self.members[block][0]
        if not first.place or not first.node:
            return ""
        return f"<B>{style.text(f'{first.place[0].run.name} · step {first.place[1]}')}</B>"

    def _heading_margin(self, block: Box) -> float:
        """How much wider a block must be, on the left, for no edge to cross its heading."""
        layers, heading = self.layers[block], self._heading(block)
        free = min((slot.x for slot in layers.layers[-1]), default=layers.width)
        return max(0, 1.1 * style.width(heading, TITLE_SIZE) + 16 - free) if heading else 0

    def _inside(self, block: Box, point: Point) -> Point:
        """A point of a block's own layout, measured from the block's centre."""
        layers = self.layers[block]
        return point[0] + (self.margins[block] - layers.width) / 2, point[1] - layers.height / 2

    def _on_page(self, block: Box, points: list[Point]) -> list[Point]:
        x, y = self.grid.centre(self.spots[block])
        return [(x + dx, y + dy) for dx, dy in (self._inside(block, each) for each in points)]

    def _way(self, edge: Edge) -> tuple[Hashable, Box]:
        return self._inner(edge)[0], self.block_of[edge[1]]

    def _exit(self, source: Operation, end: Box) -> list[Point]:
        """The way out of a block. A gap's states leave beside its outputs, not hidden by them."""
        start = self.block_of[source]
        is_beside = not source.node and start.row is end.row
        shift = is_beside * (12 if end.column > start.column else -12)
        return [(x + shift, y) for x, y in self.layers[start].path(source, None)]

    def _bundle(self, source: Operation, target: Operation) -> Bundle:
        start, end = self.block_of[source], self.block_of[target]
        exit_, _ = self._inside(start, self._exit(source, end)[-1])
        entry, _ = self._inside(end, self.layers[end].path(*self._inner((source, target)))[0])
        return Bundle([self.spots[start]], [self.spots[end]], {}, fixed=(exit_, entry))

    def _corners(self, edge: Edge) -> list[Point]:
        start, end = (self.block_of[each] for each in edge)
        inside = self._on_page(end, self.layers[end].path(*self._inner(edge)))
        if start is end:
            return inside
        leaving = self._on_page(start, self._exit(edge[0], end))
        between = self.grid.route(self.bundles[self._way(edge)], self.spots[start], self.spots[end])
        return leaving + between + inside

    def paint(self, graph: Digraph, scale: style.Scale) -> None:
        style.fix_positions(graph)
        for number, (block, members) in enumerate(self.members.items()):
            heading = self._heading(block)
            with graph.subgraph(name=f"{'cluster' if heading else 'block'}_{number}") as part:
                if heading:
                    self._paint_frame(part, self.spots[block], heading)
                for each in members:
                    label = self.labels[each]
                    (centre,) = self._on_page(block, [self.layers[block].centre(each)])
                    look = geometry(centre, *label.size(TITLE_SIZE)) | scale.attributes(label)
                    part.node(each.name, f"<{label.markup(TITLE_SIZE)}>", **look)
        for edge in self.operations.edges:
            start, end = (self.block_of[each] for each in edge)
            look = HAND_OVER if start is not end and start.row is end.row else {}
            graph.edge(edge[0].name, edge[1].name, pos=spline(self._corners(edge)), **look)

    def _paint_frame(self, cluster: Digraph, spot: Spot, heading: style.Markup) -> None:
        x, y = self.grid.centre(spot)
        left, top = x - spot.width / 2, y + spot.above
        cluster.attr(style="rounded,filled", fillcolor=style.FRAME, color=style.BORDER)
        cluster.attr(bb=f"{position((left, y - spot.below))},{position((left + spot.width, top))}")
        middle = left + 8 + 0.55 * style.width(heading, TITLE_SIZE), top - 13
        cluster.attr(label=f"<{style.sized(heading, TITLE_SIZE)}>", lp=position(middle))
