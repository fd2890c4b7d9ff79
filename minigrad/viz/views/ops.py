"""The ops view: every operation, in one frame for each step.

Graphviz cannot keep frames in order of time. So it lays out each block of operations alone, and
the blocks stand on the steps view's grid, which routes the arrows between them.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ...runs.timeline import Timeline
from ..diagram.choices import MARK_IT, Options, Tokens, padding_notes, titles, tokens
from ..diagram.diagram import Box, Diagram, Frame, Point, Value
from ..diagram.labels import Label, Markup, text, width as text_width
from ..diagram.operations import Edge, Operations
from ..diagram.outline import Link, Row, Slot
from ..diagram.titles import Titles
from ..layout.curves import rounded
from ..layout.grid import Bundle, Grid, Tip
from ..layout.placing import arrange
from ..render.painter import SPACING, dimensions
from ..render.picture import lay_out
from ..render.style import ARROW_SIZE

if TYPE_CHECKING:
    from graphviz import Digraph

TITLE_SIZE = 13
MARGIN = 10  # between a frame's side and its boxes


def ops_view(timeline: Timeline, options: Options) -> Diagram:
    words, operations = tokens(timeline, options.labels), Operations(timeline, options.steps)
    heading = titles(operations.loops, "unrolled", options.title)
    diagram = Diagram("ops", heading, scale=options.scale)
    labels, titled = {}, Titles(operations, options.numbers)
    for value, name in operations.ids.items():
        label = replace(titled.label(value), font_size=TITLE_SIZE)
        labels[value] = label = label if options.numbers else label.bare()
        diagram.boxes.append(Box(name, label, size=label.size, values=_values(operations, value)))
    for edge in operations.edges:
        arrow = diagram.connect(*(operations.ids[end] for end in edge))
        arrow.kind = "hand-over" if operations.is_hand_over(edge) else "forward"
    diagram.notes = _notes(operations, labels)
    if operations.loops:
        with suppress(ImportError):  # without Graphviz there is still a .dot file, with no frames
            _Blocks(operations, labels, words).place(diagram)
    return diagram


def _values(operations: Operations, box: Value) -> list[Value]:
    """What a box shows. A gap stands for the states of its steps, or for what is left out."""
    if box.node:
        return [box]
    if not box.place:
        return [Value(node, None) for node in operations.left_out]
    loop, steps = box.place[0], operations.gaps[box.place]
    return [Value(x[t], (loop, t)) for x in loop.states.values() for t in steps if t in x]


def _notes(operations: Operations, labels: dict[Value, Label]) -> list[Markup]:
    if operations.left_out:
        return ["Only the first and the last operations are shown.", MARK_IT]
    parts = []
    if any(map(operations.is_hand_over, operations.edges)):
        parts.append("dashed arrows go from one step to another")
    if any(label.kind == "weight" and box.place for box, label in labels.items()):
        parts.append("each step shows the weights that it uses")
        if operations.recording.has_gradients:
            parts[-1] += ", with their gradient over all steps"
    return [*filter(None, [" · ".join(parts)]), *padding_notes(operations.loops)]


class _Blocks:
    """The operations of each step, of each gap, and of what lies between the runs.

    An arrow between blocks has two *doors*: an exit on top of one, and an entrance under the other.
    To Graphviz, these are nodes without a size.
    """

    def __init__(self, operations: Operations, labels: dict[Value, Label], words: Tokens) -> None:
        self.operations, self.labels, self.words = operations, labels, words
        self.ids = operations.ids
        self.block_of = _sort_into_blocks(operations)
        self.members: dict[Slot, list[Value]] = defaultdict(list)
        for each, block in self.block_of.items():
            self.members[block].append(each)
        self.between = [(a, b) for a, b in operations.edges if self.block_of[a] != self.block_of[b]]
        links: dict[tuple[Slot, Slot], Link] = defaultdict(Link)
        for source, target in self.between:
            start, end = self.block_of[source], self.block_of[target]
            links[start, end].is_input |= not operations.is_handed_in(target)
            links[start, end].delays = set() if start.column == end.column else {None}
        arrange(list(self.members), links)

        self.layouts = dict(zip(self.members, lay_out(map(self._sketch, self.members))))
        for block, layout in self.layouts.items():
            block.width = layout.width + 2 * MARGIN
            block.above = block.below = layout.height / 2 + MARGIN / 2
        self.bundles = {self._doors(edge): self._bundle(edge) for edge in self.between}
        self.grid = Grid(list(self.members), list(self.bundles.values()), [], [], {}, below_box=12)

    def _heading(self, block: Slot) -> Markup:
        first = self.members[block][0]
        if not first.place or not first.node:
            return ""
        loop, step = first.place
        word = f" · {self.words[loop, step]}" if (loop, step) in self.words else ""
        return f"<B>{text(loop.name)} · step {step}{word}</B>"

    def _doors(self, edge: Edge) -> tuple[str, str]:
        """The names of an arrow's exit and entrance. Arrows that carry one value share them."""
        source, target = edge
        start, end = self.ids[source], self.ids[target]
        exit_ = f"{start} onward" if self.operations.is_hand_over(edge) else f"{start} out"
        if self.operations.is_handed_in(target):
            return exit_, f"{end} in"
        if source.node:
            return exit_, f"{start} into {self.ids[self.members[self.block_of[target]][0]]}"
        return exit_, f"{start} to {end}"  # a gap stands for many values

    def _sketch(self, block: Slot) -> Digraph:
        """A block's boxes, without their text, and the parts of arrows that lie within it."""
        from graphviz import Digraph

        sketch = Digraph(strict=True)  # so that an edge may be added twice
        sketch.attr(rankdir="BT", TBbalance="min", **SPACING)
        sketch.attr("node", label="", shape="box", fixedsize="true", **dimensions((0, 0)))
        sketch.attr("edge", arrowsize=ARROW_SIZE)
        bottom, top = Digraph(graph_attr={"rank": "source"}), Digraph(graph_attr={"rank": "sink"})
        if heading := self._heading(block):
            top.node("heading", **dimensions((_heading_width(heading), 8)))

        def add_entrance(name: str, target: Value) -> None:
            bottom.node(name)
            sketch.edge(name, self.ids[target], tailport="n")

        def add_exit(name: str, source: Value) -> None:
            top.node(name)
            sketch.edge(self.ids[source], name, headport="s", dir="none")
            if heading:
                top.edge("heading", name)  # which keeps the heading on the left

        for each in self.members[block]:
            sketch.node(self.ids[each], style="rounded", **dimensions(self.labels[each].size))
            # The first and last steps get doors that they do not use, so that all steps look alike.
            if self.operations.is_handed_in(each):
                add_entrance(f"{self.ids[each]} in", each)
            elif each.node in self.operations.states:
                add_exit(f"{self.ids[each]} onward", each)
        for source, target in self.operations.edges:
            start, end = self.block_of[source], self.block_of[target]
            exit_, entrance = self._doors((source, target))
            if start is block and end is block:
                sketch.edge(self.ids[source], self.ids[target])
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
        return Bundle([start], {end: Tip(offset=entrance_x)}, exit_x)

    def _on_page(self, block: Slot, points: list[Point]) -> list[Point]:
        x, y = self.grid.centre(block)
        return [(x + dx, y + dy) for dx, dy in points]

    def _curve(self, edge: Edge) -> tuple[list[Point], Point]:
        """An arrow's curve and tip. Between blocks, the grid's route joins Graphviz's two ends."""

        def within(block: Slot, tail: str, head: str) -> list[Point]:
            return self._on_page(block, self.layouts[block].curves[tail, head])

        source, target = edge
        start, end = self.block_of[source], self.block_of[target]
        if start is end:
            tip, *curve = within(end, self.ids[source], self.ids[target])
            return curve, tip
        exit_, entrance = self._doors(edge)
        leaving = within(start, self.ids[source], exit_)
        tip, *entering = within(end, entrance, self.ids[target])
        corners = self.grid.route(self.bundles[exit_, entrance], start, end)
        between = rounded([leaving[-1], *corners[1:-1], entering[0]])
        return leaving + between[1:-1] + entering, tip

    def place(self, diagram: Diagram) -> None:
        """Give the boxes and arrows their positions, and add the frames."""
        for value, box in zip(self.ids, diagram.boxes):
            block = self.block_of[value]
            (box.centre,) = self._on_page(block, [self.layouts[block].centres[box.id]])
        for edge, arrow in zip(self.operations.edges, diagram.arrows):
            arrow.curve, arrow.tip = self._curve(edge)
        for number, (block, members) in enumerate(self.members.items()):
            if heading := self._heading(block):
                (x, y), size = self.grid.centre(block), (block.width, 2 * block.above)
                left = x - block.width / 2 + MARGIN
                at = left + _heading_width(heading) / 2, y + block.above - 13
                boxes = [self.ids[each] for each in members]
                frame = Frame(f"step{number}", boxes, (x, y), size, heading, at, "step")
                diagram.frames.append(frame)


def _heading_width(heading: Markup) -> float:
    return 1.1 * text_width(heading, TITLE_SIZE)  # bold letters are wider


def _sort_into_blocks(operations: Operations) -> dict[Value, Slot]:
    """A block for each step and gap, and one for what comes straight after each set of runs."""
    timeline, blocks = operations.timeline, dict[object, Slot]()
    columns = [(leader, at) for leader, each in timeline.sequences.items() for at in each]
    numbers = {column: number for number, column in enumerate(columns)}
    places = {each.place for each in operations.ids}
    for loop in operations.loops:
        row = Row(is_run=True)
        for step in (step for step in loop.steps if (loop, step) in places):
            gap = operations.gaps.get((loop, step))
            column = min(numbers[timeline.column(loop, t)] for t in gap or [step])
            blocks[loop, step] = row.slots[column] = Slot(row, column, is_gap=bool(gap))
    runs_before = operations.runs_before()
    for each in operations.ids:
        if not each.place and runs_before[each] not in blocks:
            row = Row()
            blocks[runs_before[each]] = row.slots[-1] = Slot(row, -1)
    return {each: blocks[each.place or runs_before[each]] for each in operations.ids}
