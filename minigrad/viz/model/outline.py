"""The boxes and arrows of the steps and folded views, in rows and columns.

A column is a step, or a gap that stands for several. A row is one cell, or one stage, across the
columns. The folded view has each row as one box.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Node
from ...runs.elements import NONE, Labels, compact, distinct
from ...runs.loops import INITIAL, Loop
from ...runs.timeline import Column
from .cells import Cell, cells_of
from .choices import check_size, spans
from .stages import Stage, Stages
from .wiring import Wiring


@dataclass(eq=False)
class Row:
    cell: Cell | None = None
    is_run: bool = False  # of steps, rather than of stages
    boxes: dict[int, Box] = field(default_factory=dict)  # by the column asked for
    level: int = 0  # from the bottom of the page


@dataclass(eq=False)
class Box:
    row: Row
    column: int  # NONE until a place is found for a box that belongs to no step
    is_start: bool = False  # holds a cell's initial states
    is_gap: bool = False
    steps: list[int] = field(default_factory=list)  # of a cell, in the order in which they ran
    stages: list[Stage] = field(default_factory=list)
    moments: list[int] = field(default_factory=list)  # which part of its stages it shows


class End(NamedTuple):
    """Where an arrow starts or ends. A cell has one lane for each state."""

    box: Box
    lane: int = 0


@dataclass(eq=False)
class Link:
    weights: dict[Node, None] = field(default_factory=dict)  # that are applied along it
    is_initial: bool = False  # it brings a state to start from
    is_input: bool = False  # it brings anything else
    delays: set[int | None] = field(default_factory=set)  # in steps; None if a gap hides it

    @property
    def may_be_delayed(self) -> bool:
        return bool(self.delays) and 0 not in self.delays


class Outline:
    def __init__(self, stages: Stages, shown: dict[Loop, set[int]]) -> None:
        self.stages, self.timeline = stages, stages.timeline
        self.columns: list[list[Column]] = []  # the positions in each; none beside a sequence
        self.gaps: set[int] = set()
        self.boxes: list[Box] = []
        self.links: dict[tuple[End, End], Link] = {}
        self.boxes_of: dict[Node, list[Box]] = {}  # for the states and the stages' results
        self.is_folded = False
        self._rows: dict[object, Row] = {}
        self._ends: dict[End, int] = {}  # their numbers, for the wiring
        self._repeats: Counter[object] = Counter()
        for leader, positions in self.timeline.sequences.items():
            self.columns += [[], []]  # for a cut, and for the initial states
            for span in spans(positions, shown[leader]):
                self.gaps |= set() if span[0] in shown[leader] else {len(self.columns)}
                self.columns.append([(leader, position) for position in span])
            self.columns += [[], []]  # the same, for runs from right to left
        numbers = {each: number for number, column in enumerate(self.columns) for each in column}
        self._column_of = np.array([*(numbers[each] for each in self.timeline.columns), NONE])
        self._connect()

    def runs_leftwards(self, loop: Loop) -> bool:
        first, *_, last = [self.timeline.column(loop, step)[1] for step in [*loop.steps] * 2]
        return last < first if len(loop.steps) > 1 else loop.reverse

    def _box(self, key: object, column: int, cell: Cell | None = None) -> Box:
        row = self._rows.setdefault(key, Row(cell, cell is not None))
        if column not in row.boxes:
            row.boxes[column] = box = Box(row, column, is_gap=column in self.gaps)
            box.moments = np.flatnonzero(self._column_of[:-1] == column).tolist() or [NONE]
            self.boxes.append(box)
            check_size(len(self.boxes), has_time=True)
        return row.boxes[column]

    def _number(self, box: Box, lane: int = 0) -> int:
        return self._ends.setdefault(End(box, lane), len(self._ends))

    def _state(self, cell: Cell, name: str, step: int | None) -> int:
        """The number of a state's lane after a step, or before the first."""
        loop = cell.loop
        moment = self.timeline.number[loop, next(iter(loop.steps)) if step is None else step]
        column = int(self._column_of[moment])
        if step is None:
            box = self._box(cell, column + (1 if self.runs_leftwards(loop) else -1), cell)
            box.is_start, box.is_gap = True, False
        else:
            box = self._box(cell, column, cell)
            box.steps += [] if box.steps[-1:] == [step] else [step]
        return self._number(box, cell.states.index(name))

    def _stage(self, stage: Stage) -> Labels:
        """A box in each column that the stage has a part in."""
        key: object = stage.heap or stage
        node, module, columns = stage.result, stage.module, compact(self._column_of[stage.when])
        if isinstance(stage.when, int) and stage.when != NONE and not stage.heap:
            # It shares a row with its like at other steps.
            maker = module.module if module else node.primitive if node.inputs else node.value.shape
            kind = maker, node.name, node.value.dtype.kind, node.primitive is ops.detach
            self._repeats[kind, stage.when] += 0 if node.primitive is ops.detach else 1  # one cut
            key = kind, self.timeline.columns[stage.when][0], self._repeats[kind, stage.when]
        numbers = np.full(len(self.columns) + 1, NONE)
        wanted = distinct(columns)
        if not wanted or (node in self.timeline.after_runs and np.any(columns == NONE)):
            wanted.append(NONE)  # for the elements that belong to no step
        for column in wanted:
            box = self._box(key if column != NONE else (key, NONE), column)
            box.stages.append(stage)
            numbers[column] = self._number(box)
        return compact(numbers[columns])

    def _connect(self) -> None:
        timeline, wiring = self.timeline, Wiring(self.stages.weights)
        lanes: dict[Node, list[tuple[Cell, str, int | None]]] = {}
        starts: dict[Node, list[tuple[Node, Cell, str]]] = {}  # of marked loops, by their readers
        for cell in (cell for loop in timeline.loops for cell in cells_of(loop)):
            for name in cell.states:
                for step, node in cell.loop.states[name].items():
                    for each in {node, cell.loop.handed_on(name, step) or node}:
                        lanes.setdefault(each, []).append((cell, name, step))
                if first := cell.loop.readings.get((name, INITIAL)):
                    for use in first.uses:
                        starts.setdefault(use.reader, []).append((use.operand, cell, name))
                    if not first.uses:
                        lanes[first.node] = [(cell, name, None)]

        for node in timeline.nodes:
            given = {}
            for start, cell, name in starts.get(node, ()):
                given[start] = self._state(cell, name, None)
                wiring.join(wiring.strands.get(start, []), given[start])
            original = self.stages.originals.get(node)
            if original and original in wiring.strands and not node.inputs:
                wiring.strands[node] = wiring.strands[original]
                continue
            makers = [self._state(*lane) for lane in lanes.get(node, ())]
            if stage := self.stages.of.get(node):
                makers = [self._stage(stage)]
                if earlier := timeline.recording.came_from(node):
                    wiring.join_if_whole(earlier, makers[0])
            wiring.visit(node, makers, given)
        ends = list(self._ends)
        for node in lanes.keys() | self.stages.of.keys():
            for strand in wiring.strands.get(node, ()):
                self.boxes_of[node] = [ends[number].box for number in distinct(strand.makers)]
        for (source, target), weights in wiring.arrows.items():
            self._link(ends[source], ends[target], weights)
        for cell in filter(None, [row.cell for row in self._rows.values()]):
            self._link_held_states(cell)

    def _link_held_states(self, cell: Cell) -> None:
        """A padded row keeps its state, whether or not the cell reads that."""
        for before, box in itertools.pairwise(self._rows[cell].boxes.values()):
            if not all(cell.loop.real.get(step, np.True_).all() for step in box.steps):
                for lane in range(len(cell.states)):
                    self._link(End(before, lane), End(box), {})

    def _link(self, source: End, target: End, weights: dict[Node, None]) -> None:
        if source.box is target.box:
            return
        if source.box.row is target.box.row:
            target = End(target.box, source.lane)
        elif not target.box.is_start:
            target = End(target.box)
        link = self.links.setdefault((source, target), Link())
        link.weights |= weights
        link.is_initial, link.is_input = target.box.is_start, not target.box.is_start
        if NONE not in (source.box.column, target.box.column) and not target.box.is_start:
            link.delays = self._delays(source.box, target.box)

    def _delays(self, source: Box, target: Box) -> set[int | None]:
        if source.is_start and source.row.cell:
            return {-1 if self.runs_leftwards(source.row.cell.loop) else 1}
        (leader, start), (its_leader, end) = (self.columns[x.column][0] for x in (source, target))
        if leader is not its_leader:
            return set()
        return {None} if source.is_gap or target.is_gap else {end - start}

    def fold(self) -> None:
        """Make each row one box. A run from right to left stands beside the other."""
        whole: dict[Box, Box] = {}
        for row in self._rows.values():
            boxes = list(row.boxes.values())
            box = Box(row, NONE)
            for each in boxes:
                whole[each] = box
                box.steps += each.steps
                box.stages += [stage for stage in each.stages if stage not in box.stages[-1:]]
                box.moments += [] if each.is_start else each.moments
            if box.moments[0] != NONE:
                leader = self.timeline.columns[box.moments[0]][0]
                column = int(self._column_of[self.timeline.number[leader, min(leader.steps)]])
                box.column = column + bool(row.cell and self.runs_leftwards(row.cell.loop))
            row.boxes = {box.column: box}
        links, self.links = self.links, {}
        for (source, target), old in links.items():
            is_repeated = all(len(whole[end.box].moments) > 1 for end in (source, target))
            ends = source._replace(box=whole[source.box]), target._replace(box=whole[target.box])
            link = self.links.setdefault(ends, Link())
            link.weights |= old.weights
            link.is_initial |= old.is_initial
            link.is_input |= old.is_input
            link.delays |= old.delays if is_repeated or ends[0].box is ends[1].box else set()
        self.boxes_of = {node: [whole[each[0]]] for node, each in self.boxes_of.items() if each}
        self.boxes, self.is_folded = list(dict.fromkeys(whole[box] for box in self.boxes)), True


def is_cut(box: Box) -> bool:
    return bool(box.stages) and box.stages[0].result.primitive is ops.detach
