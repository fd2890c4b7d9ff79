"""The boxes and arrows of the steps and folded views, in rows and columns.

A column is a step, or a span of steps: a gap in the steps view, and all of them in the folded one.
A row is one run's cells, or one stage across the columns.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.graph import Node
from ...runs.elements import Labels, compact, distinct, is_move, moved, operands
from ...runs.loops import Loop
from ...runs.timeline import MIXED, TIMELESS, Timeline
from .choices import check_size, spans
from .stages import Stage, Stages


@dataclass(eq=False)
class Row:
    loop: Loop | None = None  # for a row of cells
    boxes: dict[int, Box] = field(default_factory=dict)  # by the column asked for
    level: int = 0  # from the bottom of the page


@dataclass(eq=False)
class Box:
    row: Row
    column: int  # -1 until a place is found for a box that belongs to no step
    is_start: bool = False  # holds a run's initial states
    stages: list[Stage] = field(default_factory=list)  # none for a cell


class End(NamedTuple):
    """Where an arrow starts or ends. A cell has one lane for each state."""

    box: Box
    lane: int = 0


class Outline:
    """`links` maps each arrow's two ends to the weights that are applied along it."""

    def __init__(self, timeline: Timeline, shown: dict[Loop, set[int]] | None) -> None:
        self.timeline, self.stages, self.shown = timeline, Stages(timeline), shown
        self.folded = shown is None
        self.columns: list[list[int]] = []  # the moments in each; none beside a sequence
        self.gaps: set[int] = set()
        self.column_of = np.full(len(timeline.moments) + 1, -1)  # the last is for TIMELESS
        self.rows: dict[object, Row] = {}
        self.boxes: list[Box] = []
        self.links: dict[tuple[End, End], list[Node]] = {}
        self.initial_links: set[tuple[End, End]] = set()  # those that bring an initial state
        self.step_links: set[tuple[End, End]] = set()  # those that a step reads
        self._ends: list[End] = []
        self._numbers: dict[End, int] = {}
        self._makers: dict[Node, Labels] = {}  # for each element, the number of an end
        self._repeats: Counter[object] = Counter()
        self._make_columns()
        self._connect()

    def _make_columns(self) -> None:
        timeline = self.timeline
        for loop in timeline.loops:
            if timeline.leader[loop] is loop:
                self.columns += [[], []]  # for a cut, and for the initial states
                everything = [sorted(loop.steps)]
                for span in everything if self.shown is None else spans(loop, self.shown[loop]):
                    if self.shown is not None and span[0] not in self.shown[loop]:
                        self.gaps.add(len(self.columns))
                    moments = [timeline.number[loop, step] for step in span]
                    self.column_of[moments] = len(self.columns)
                    self.columns.append(moments)
                self.columns += [[], []]  # the same, for reverse runs

    def _box(self, key: object, column: int, loop: Loop | None = None) -> Box:
        row = self.rows.setdefault(key, Row(loop))
        if column not in row.boxes:
            row.boxes[column] = Box(row, column)
            self.boxes.append(row.boxes[column])
            check_size(len(self.boxes), has_time=True)
        return row.boxes[column]

    def _cell_box(self, loop: Loop, step: int) -> Box:
        timeline = self.timeline
        column = int(self.column_of[timeline.number[timeline.leader[loop], step]])
        return self._box(loop, column + (self.folded and loop.run.reverse), loop)

    def _start_box(self, loop: Loop) -> Box:
        first = self._cell_box(loop, next(iter(loop.steps)))
        if self.folded:
            return first
        box = self._box(loop, first.column + (1 if loop.run.reverse else -1), loop)
        box.is_start = True
        return box

    def _number(self, end: End) -> int:
        if end not in self._numbers:
            self._numbers[end] = len(self._ends)
            self._ends.append(end)
        return self._numbers[end]

    def _maker(self, node: Node) -> Labels:
        return self._makers.get(node, -1)

    def _sources(self, node: Node) -> list[End]:
        return [self._ends[number] for number in distinct(self._maker(node))]

    def _link(self, source: End, target: Box, weights: list[Node], lane: int = 0) -> None:
        if source.box is target and not (self.folded and target.row.loop):
            return
        if source.box.row is target.row:
            lane = source.lane
        known = self.links.setdefault((source, End(target, lane)), [])
        known += [weight for weight in dict.fromkeys(weights) if weight not in known]

    def _connect(self) -> None:
        """Walk forward, noting which box made each element; then join each box to its makers."""
        timeline, stages = self.timeline, self.stages
        lanes = {
            node: lane
            for loop in timeline.loops
            for lane, (name, series) in enumerate(loop.states.items())
            for step in series
            for node in (series[step], loop.carries.get((name, step)))
        }
        carries = {  # of a scan's initial states
            loop.initial[name]: (loop, lane)
            for loop in timeline.loops
            for lane, name in enumerate(loop.states)
            if loop.run.state_names and name in loop.initial
        }
        boxes: dict[Stage, dict[int, Box]] = {}
        cells: dict[tuple[Loop, int], Box] = {}
        for node in timeline.nodes:
            if node in stages.in_cell:
                place = timeline.place[node]
                if place not in cells:
                    cells[place] = self._cell_box(*place)
                self._makers[node] = self._number(End(cells[place], lanes.get(node, 0)))
            elif node in carries:
                self._makers[node] = self._number(
                    End(self._start_box(carries[node][0]), carries[node][1])
                )
            elif stage := stages.stage_of.get(node):
                if stage not in boxes:
                    boxes[stage] = self._stage_boxes(stage)
                self._makers[node] = self._stage_makers(stage, boxes[stage], node)
            elif is_move(node):
                self._makers[node] = moved(node, self._maker)

        for loop in timeline.loops:
            self._connect_cells(loop)
        for stage, by_column in boxes.items():
            for entry, weights in stages.entries(stage.nodes).items():
                is_stepwise = not isinstance(stage.when, int) and np.ndim(timeline.when(entry))
                for source in self._sources(entry):
                    above = by_column.get(source.box.column) if is_stepwise else None
                    for box in [above] if above else by_column.values():
                        self._link(source, box, weights)

    def _connect_cells(self, loop: Loop) -> None:
        starts = {}
        for lane, name in enumerate(loop.states):
            if start := loop.initial.get(name):
                starts[start] = End(self._start_box(loop), lane)
                for source in self._sources(
                    start.inputs[0] if loop.run.state_names and start.inputs else start
                ):
                    self._link(source, starts[start].box, [], lane)
                    self.initial_links.add((source, starts[start]))
        for step in loop.steps:
            for entry, weights in self.stages.entries(self.stages.cells[loop, step]).items():
                start = _behind_moves(entry, starts)
                for source in [starts[start]] if start else self._sources(entry):
                    box = self._cell_box(loop, step)
                    self._link(source, box, weights)
                    self.step_links.add((source, End(box)))
            starts = {}  # a later step that reads the same tensor reads it as an input

    def _stage_boxes(self, stage: Stage) -> dict[int, Box]:
        """A box in each column that the stage has a part in."""
        key: object = stage
        if np.any(stage.when == MIXED) or np.all(stage.when == TIMELESS):
            stage.when, columns = MIXED, [-1]
        else:
            columns = distinct(compact(self.column_of[stage.when]))
        if isinstance(stage.when, int) and stage.when >= 0:  # a row with its like at other steps
            call, loop = stage.call, self.timeline.moments[stage.when][0]
            kind = call and (call.name, call.attribute), stage.result.name, stage.result.primitive
            self._repeats[kind, stage.when] += stage.result.primitive is not ops.detach  # one cut
            key = kind, loop, self._repeats[kind, stage.when]
        boxes = {column: self._box(key, column) for column in columns}
        for box in boxes.values():
            box.stages.append(stage)
        return boxes

    def _stage_makers(self, stage: Stage, boxes: dict[int, Box], node: Node) -> Labels:
        if len(boxes) == 1 or node is not stage.result:
            return self._number(End(next(iter(boxes.values()))))
        numbers = np.full(len(self.columns), -1)
        numbers[list(boxes)] = [self._number(End(box)) for box in boxes.values()]
        return numbers[self.column_of[stage.when]]


def is_cut(box: Box) -> bool:
    return bool(box.stages) and box.stages[0].result.primitive is ops.detach


def _behind_moves(node: Node, wanted: dict[Node, End]) -> Node | None:
    """The wanted node that this one is, or is a rearrangement of."""
    while node not in wanted and is_move(node):
        node = operands(node)[0]
    return node if node in wanted else None
