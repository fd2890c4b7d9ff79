"""The ops view as DOT: every operation, in one frame for each step.

Graphviz cannot keep frames in order of time. So it lays out each block of operations alone, and
the blocks stand on the steps view's grid, which routes the arrows between them.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

from ...runs.timeline import Timeline
from ..model.choices import MARK_IT, Options, Tokens, padding_notes, titles, tokens
from ..model.labels import Label, Markup, text, width as text_width
from ..model.operations import Edge, Operation, Operations
from ..model.outline import Box, Link, Row
from ..model.scenes import operation_scenes
from ..render import style
from ..render.picture import Picture, lay_out
from .grid import Bundle, Grid, Point, Spot, Tip, arrow, dimensions, position, rounded
from .placing import arrange

if TYPE_CHECKING:
    from graphviz import Digraph

TITLE_SIZE = 13
MARGIN = 10  # between a frame's side and its boxes
LONGEST_ROW = 12  # more boxes than this, from left to right, would be too wide for a page
SPACING = {"nodesep": "0.15", "ranksep": "0.3"}
HAND_OVER = {"style": "dashed", "color": "#0072b2"}


def ops_view(timeline: Timeline, options: Options) -> Picture:
    words, operations = tokens(timeline, options.labels), Operations(timeline, options.steps)
    labels = {each: operations.label(each) for each in operations.boxes.values()}
    scale = style.Scale([x for x in labels.values() if x.kind == "value"], options.scale)
    legend = scale.legend(f"{style.meaning(labels.values())}, log scale")
    notes = _notes(operations, labels, bool(legend))
    graph = style.page("ops", titles(operations.loops, "unrolled", options.title), legend, notes)
    picture = Picture(graph, partial(operation_scenes, operations, labels))
    if operations.loops:
        try:
            _Blocks(operations, labels, words).paint(graph, scale)
            return picture
        except ImportError:
            pass  # without Graphviz there is still a .dot file to save, though it has no frames

    graph.attr(rankdir="LR" if len(labels) <= LONGEST_ROW else "BT", **SPACING)
    graph.attr("node", margin="0.08,0.04", width="0.6")
    for each, label in labels.items():
        graph.node(each.name, style.box_text(label, TITLE_SIZE), **scale.attributes(label))
    graph.edges((source.name, target.name) for source, target in operations.edges)
    return picture


def _notes(operations: Operations, labels: dict[Operation, Label], has_norms: bool) -> list[Markup]:
    if operations.left_out:
        return ["Only the last operations are shown.", MARK_IT]
    parts = []
    if any(map(operations.is_hand_over, operations.edges)):
        parts.append("dashed arrows go from one step to another")
    if any(label.kind == "weight" and box.place for box, label in labels.items()):
        parts.append("each step shows the weights that it uses")
        parts[-1] += ", with their gradient over all steps" if has_norms else ""
    return [*filter(None, [" · ".join(parts)]), *padding_notes(operations.loops)]


class _Blocks:
    """The operations of each step, of each gap, and of what lies between the runs.

    An arrow between blocks has two *doors*: an exit on top of one, and an entrance under the other.
    To Graphviz, these are nodes without a size.
    """

    def __init__(
        self, operations: Operations, labels: dict[Operation, Label], words: Tokens
    ) -> None:
        self.operations, self.labels, self.words = operations, labels, words
        self.block_of = _sort_into_blocks(operations)
        self.members: dict[Box, list[Operation]] = defaultdict(list)
        for each, block in self.block_of.items():
            self.members[block].append(each)
        self.between = [(a, b) for a, b in operations.edges if self.block_of[a] != self.block_of[b]]
        links: dict[tuple[Box, Box], Link] = defaultdict(Link)
        for source, target in self.between:
            start, end = self.block_of[source], self.block_of[target]
            links[start, end].is_input |= not operations.is_handed_in(target)
            links[start, end].delays = set() if start.column == end.column else {None}
        arrange(list(self.members), links)

        self.layouts = dict(zip(self.members, lay_out(map(self._sketch, self.members))))
        self.spots = {}
        for block, layout in self.layouts.items():
            width, reach = layout.width + 2 * MARGIN, layout.height / 2 + MARGIN / 2
            self.spots[block] = Spot(block.column, block.row.level, width, reach, reach)
        self.bundles = {self._doors(edge): self._bundle(edge) for edge in self.between}
        self.grid = Grid(
            list(self.spots.values()), list(self.bundles.values()), [], {}, below_box=12
        )

    def _heading(self, block: Box) -> Markup:
        first = self.members[block][0]
        if not first.place or not first.node:
            return ""
        loop, step = first.place
        word = f" · {self.words[loop, step]}" if (loop, step) in self.words else ""
        return f"<B>{text(loop.name)} · step {step}{word}</B>"

    def _doors(self, edge: Edge) -> tuple[str, str]:
        """The names of an arrow's exit and entrance. Arrows that carry one value share them."""
        source, target = edge
        exit_ = (
            f"{source.name} onward" if self.operations.is_hand_over(edge) else f"{source.name} out"
        )
        if self.operations.is_handed_in(target):
            return exit_, f"{target.name} in"
        if source.node:
            return exit_, f"{source.name} into {self.members[self.block_of[target]][0].name}"
        return exit_, f"{source.name} to {target.name}"  # a gap stands for many values

    def _sketch(self, block: Box) -> Digraph:
        """A block's boxes, without their text, and the parts of arrows that lie within it."""
        from graphviz import Digraph

        sketch = Digraph(strict=True)  # so that an edge may be added twice
        sketch.attr(rankdir="BT", TBbalance="min", **SPACING)
        sketch.attr("node", label="", shape="box", fixedsize="true", **dimensions(0, 0))
        sketch.attr("edge", arrowsize=style.ARROW_SIZE)
        bottom, top = Digraph(graph_attr={"rank": "source"}), Digraph(graph_attr={"rank": "sink"})
        if heading := self._heading(block):
            top.node("heading", **dimensions(_heading_width(heading), 8))

        def add_entrance(name: str, target: Operation) -> None:
            bottom.node(name)
            sketch.edge(name, target.name, tailport="n")

        def add_exit(name: str, source: Operation) -> None:
            top.node(name)
            sketch.edge(source.name, name, headport="s", dir="none")
            if heading:
                top.edge("heading", name)  # which keeps the heading on the left

        for each in self.members[block]:
            size = style.box_size(self.labels[each], TITLE_SIZE)
            sketch.node(each.name, style="rounded", **dimensions(*size))
            # The first and last steps get doors that they do not use, so that all steps look alike.
            if self.operations.is_handed_in(each):
                add_entrance(f"{each.name} in", each)
            elif each.node in self.operations.states:
                add_exit(f"{each.name} onward", each)
        for source, target in self.operations.edges:
            start, end = self.block_of[source], self.block_of[target]
            exit_, entrance = self._doors((source, target))
            if start is block and end is block:
                sketch.edge(source.name, target.name)
            elif start is block:
                add_exit(exit_, source)
            elif end is block:
                add_entrance(entrance, target)
        sketch.subgraph(bottom)
        sketch.subgraph(top)
        return sketch

    def _bundle(self, edge: Edge) -> Bundle:
        start, end = self.block_of[edge[0]], self.block_of[edge[1]]
        exit_, entrance = self._doors(edge)
        exit_x, _ = self.layouts[start].centres[exit_]
        entrance_x, _ = self.layouts[end].centres[entrance]
        return Bundle([self.spots[start]], {self.spots[end]: Tip(offset=entrance_x)}, exit_x)

    def _on_page(self, block: Box, points: list[Point]) -> list[Point]:
        x, y = self.grid.centre(self.spots[block])
        return [(x + dx, y + dy) for dx, dy in points]

    def _arrow(self, edge: Edge) -> str:
        source, target = edge
        start, end = self.block_of[source], self.block_of[target]
        if start is end:
            tip, *curve = self._on_page(end, self.layouts[end].curves[source.name, target.name])
            return arrow(curve, tip)
        exit_, entrance = self._doors(edge)
        leaving = self._on_page(start, self.layouts[start].curves[source.name, exit_])
        tip, *entering = self._on_page(end, self.layouts[end].curves[entrance, target.name])
        corners = self.grid.route(self.bundles[exit_, entrance], self.spots[start], self.spots[end])
        between = rounded([leaving[-1], *corners[1:-1], entering[0]])
        return arrow(leaving + between[1:-1] + entering, tip)

    def paint(self, graph: Digraph, scale: style.Scale) -> None:
        style.fix_positions(graph)
        for number, (block, members) in enumerate(self.members.items()):
            heading = self._heading(block)
            with graph.subgraph(name=f"cluster_{number}" if heading else f"block_{number}") as part:
                if heading:
                    self._paint_frame(part, self.spots[block], heading)
                for each in members:
                    label = self.labels[each]
                    (centre,) = self._on_page(block, [self.layouts[block].centres[each.name]])
                    look = dimensions(*style.box_size(label, TITLE_SIZE)) | scale.attributes(label)
                    part.node(
                        each.name, style.box_text(label, TITLE_SIZE), pos=position(centre), **look
                    )
        for edge in self.operations.edges:
            look = HAND_OVER if self.operations.is_hand_over(edge) else {}
            graph.edge(edge[0].name, edge[1].name, pos=self._arrow(edge), **look)

    def _paint_frame(self, cluster: Digraph, spot: Spot, heading: Markup) -> None:
        x, y = self.grid.centre(spot)
        left, top = x - spot.width / 2, y + spot.above
        cluster.attr(style="rounded,filled", fillcolor=style.FRAME, color=style.BORDER)
        cluster.attr(bb=f"{position((left, y - spot.below))},{position((left + spot.width, top))}")
        middle = left + MARGIN + _heading_width(heading) / 2, top - 13
        cluster.attr(label=f"<{style.sized(heading, TITLE_SIZE)}>", lp=position(middle))


def _heading_width(heading: Markup) -> float:
    return 1.1 * text_width(heading, TITLE_SIZE)  # bold letters are wider


def _sort_into_blocks(operations: Operations) -> dict[Operation, Box]:
    """A block for each step and gap, and one for what comes straight after each set of runs."""
    timeline, blocks = operations.timeline, dict[object, Box]()
    columns = [(leader, at) for leader, each in timeline.sequences.items() for at in each]
    numbers = {column: number for number, column in enumerate(columns)}
    places = {each.place for each in operations.boxes.values()}
    for loop in operations.loops:
        row = Row(is_run=True)
        for step in (step for step in loop.steps if (loop, step) in places):
            column = min(
                numbers[timeline.column(loop, t)] for t in operations.gaps.get((loop, step), [step])
            )
            blocks[loop, step] = row.boxes[column] = Box(row, column)
    runs_before = operations.runs_before()
    for each in operations.boxes.values():
        if not each.place and runs_before[each] not in blocks:
            row = Row()
            blocks[runs_before[each]] = row.boxes[-1] = Box(row, -1)
    return {each: blocks[each.place or runs_before[each]] for each in operations.boxes.values()}
