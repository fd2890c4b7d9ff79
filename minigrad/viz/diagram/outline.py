"""What the steps and folded views show, as slots in rows and columns, and the links between them.

A *column* is a step, or a gap that stands for several. A *row* is one cell or one stage, across the
columns; a *stage* is a value outside the cells that gets a box, such as an input or a head's
output. A *slot* is where a row meets a column. It holds one box, or a frame with a *lane* for each
state. The folded view has each row as one slot.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Node
from ...runs.elements import NONE, Labels, compact, distinct
from ...runs.loops import INITIAL, Loop
from ...runs.timeline import Column
from ..formulas.stages import Stage, origin
from ..formulas.variables import Variables
from .abridging import abridge
from .cells import Cell, cells_of
from .choices import check_size, spans
from .diagram import Value
from .wiring import Strand, Wiring

# If one step has more stages than the first number, only the second are shown.
MOST_STAGES, KEPT_STAGES = 20, 6


@dataclass(eq=False)
class Row:
    cell: Cell | None = None
    is_run: bool = False  # whether it holds the steps of a run, rather than stages
    slots: dict[int, Slot] = field(default_factory=dict)  # by the column asked for
    level: int = 0  # from the bottom of the page


@dataclass(eq=False)
class Slot:
    row: Row
    column: int  # NONE until a place is found for a slot that belongs to no step
    is_start: bool = False  # holds a cell's initial states
    is_gap: bool = False
    steps: list[int] = field(default_factory=list)  # of a cell, in the order in which they ran
    stages: list[Stage] = field(default_factory=list)
    moments: list[int] = field(default_factory=list)  # which part of its stages it shows
    shift: float = 0  # in columns: an input may stand half a column beside its reader
    width: float = 0
    above: float = 0  # how far it reaches from its level's centre line
    below: float = 0

    @property
    def level(self) -> int:
        return self.row.level

    @property
    def position(self) -> float:
        """Its place from left to right, in columns."""
        return self.column + self.shift


class End(NamedTuple):
    """Where an arrow starts or ends. A cell has one lane for each state."""

    slot: Slot
    lane: int = 0


Pair = tuple[End, End]


@dataclass(eq=False)
class Link:
    weights: dict[Node, None] = field(default_factory=dict)  # that are applied along it
    is_initial: bool = False  # it brings a state to start from
    is_input: bool = False  # it brings anything else
    delays: set[int | None] = field(default_factory=set)  # in steps; None where it is not known

    @property
    def may_be_delayed(self) -> bool:
        return bool(self.delays) and 0 not in self.delays


class Outline:
    def __init__(
        self,
        variables: Variables,
        shown: dict[Loop, set[int]],
        gates: Container[Node],
        keeps_all: bool,
    ) -> None:
        self.variables, self.stages, self.timeline = variables, variables.stages, variables.timeline
        self.columns: list[list[Column]] = []  # the positions that each stands for
        self.gaps: set[int] = set()
        self.slots: list[Slot] = []
        self.links: dict[Pair, Link] = {}
        self.slots_of: dict[Node, list[Slot]] = {}  # for the states and the stages' results
        self.left_out = {} if keeps_all else self._stages_left_out()
        self.is_folded = False
        self._rows: dict[object, Row] = {}
        self._ends: dict[End, int] = {}  # their numbers, for the wiring
        for leader, positions in self.timeline.sequences.items():
            self.columns += [[], []]  # for a cut, and for the initial states
            for span in spans(positions, shown[leader]):
                if span[0] not in shown[leader]:
                    self.gaps.add(len(self.columns))
                self.columns.append([(leader, position) for position in span])
            self.columns += [[], []]  # the same, for runs from right to left
        numbers = {each: number for number, column in enumerate(self.columns) for each in column}
        self._column_of = np.array([*(numbers[each] for each in self.timeline.columns), NONE])
        # By node: the states that it is, the initial states that it reads in a marked loop, and
        # the states that start from a copy of it.
        self._lanes: dict[Node, list[tuple[Cell, str, int | None]]] = defaultdict(list)
        self._starts_read: dict[Node, list[tuple[Node, Cell, str]]] = defaultdict(list)
        self._started: dict[Node, list[tuple[Cell, str]]] = defaultdict(list)
        for loop in self.timeline.loops:
            for cell in cells_of(loop, gates):
                self._find_lanes(cell)
        self._connect()

    def _stages_left_out(self) -> dict[Stage, Stage]:
        """The stages that are left out because very many belong to one step, or to none.

        Each is mapped to the first of its group, whose slot they all share.
        """
        by_moment: dict[int, list[Stage]] = defaultdict(list)
        for node in self.timeline.nodes:
            if (stage := self.stages.of.get(node)) and isinstance(stage.when, int):
                by_moment[stage.when].append(stage)
        left_out: dict[Stage, Stage] = {}
        for stages in by_moment.values():
            kept = set(abridge(stages, MOST_STAGES, KEPT_STAGES))
            if group := [stage for stage in stages if stage not in kept]:
                left_out |= dict.fromkeys(group, group[0])
        return left_out

    def values(self, end: End) -> list[Value]:
        """What one box of a slot shows. A gap's one box stands for all of a cell's states."""
        slot, cell = end.slot, end.slot.row.cell
        if not cell:
            values, moments = [], set(slot.moments)
            for stage in slot.stages:
                places = [self.timeline.moments[x] for x in distinct(stage.when) if x in moments]
                values += [Value(stage.result, place) for place in places]
                if not places:
                    values.append(Value(stage.result, None))
            return values
        loop = cell.loop
        if slot.is_start:
            node = loop.initial.get(cell.states[end.lane])
            nodes = [node] if node else self.stages.lag_starts.get(loop, [])
            return [Value(each, (loop, INITIAL)) for each in nodes]
        lanes = [*(loop.states[name] for name in cell.states), *cell.gates.values()]
        shown = lanes if slot.is_gap else [lanes[end.lane]]
        return [Value(x[step], (loop, step)) for x in shown for step in slot.steps if step in x]

    def runs_leftwards(self, loop: Loop) -> bool:
        positions = [self.timeline.column(loop, step)[1] for step in loop.steps]
        return positions[-1] < positions[0] if len(positions) > 1 else loop.reverse

    def _slot(self, key: object, column: int, cell: Cell | None = None) -> Slot:
        row = self._rows.setdefault(key, Row(cell, cell is not None))
        if column not in row.slots:
            row.slots[column] = slot = Slot(row, column, is_gap=column in self.gaps)
            slot.moments = np.flatnonzero(self._column_of[:-1] == column).tolist() or [NONE]
            self.slots.append(slot)
            check_size(len(self.slots), has_time=True)
        return row.slots[column]

    def _number(self, slot: Slot, lane: int = 0) -> int:
        return self._ends.setdefault(End(slot, lane), len(self._ends))

    def _state_end(self, cell: Cell, name: str, step: int | None) -> int:
        """The number of a state's lane after a step, or before the first."""
        loop = cell.loop
        moment = self.timeline.number[loop, next(iter(loop.steps)) if step is None else step]
        column = int(self._column_of[moment])
        if step is None:
            slot = self._slot(cell, column + (1 if self.runs_leftwards(loop) else -1), cell)
            slot.is_start, slot.is_gap = True, False
        else:
            slot = self._slot(cell, column, cell)
            if slot.steps[-1:] != [step]:
                slot.steps.append(step)
        return self._number(slot, cell.states.index(name))

    def _stage_ends(self, stage: Stage) -> Labels:
        """Give a stage a slot in each of its columns, and return each element's slot by number."""
        key: object = self.left_out.get(stage, stage)
        node, columns = stage.result, compact(self._column_of[stage.when])
        if isinstance(stage.when, int) and stage.when != NONE and stage not in self.left_out:
            # It shares a row with the other steps of its variable. Cuts have no variable.
            variable = self.variables.of.get(node)
            leader, _ = self.timeline.columns[stage.when]
            key = variable.name if variable else node.value.shape, leader
        numbers = np.full(len(self.columns) + 1, NONE)
        wanted = distinct(columns)
        if not wanted or (node in self.timeline.after_runs and np.any(columns == NONE)):
            wanted.append(NONE)  # for the elements that belong to no step
        for column in wanted:
            slot = self._slot(key if column != NONE else (key, NONE), column)
            slot.stages.append(stage)
            numbers[column] = self._number(slot)
        return compact(numbers[columns])

    def _find_lanes(self, cell: Cell) -> None:
        """Note the nodes that are a cell's states, and those that read its initial ones."""
        loop = cell.loop
        for name in cell.states:
            for step, node in loop.states[name].items():
                for each in {node, loop.handed_on(name, step) or node}:
                    self._lanes[each].append((cell, name, step))
            first = loop.readings.get((name, INITIAL))
            for use in first.uses if first else ():
                self._starts_read[use.reader].append((use.operand, cell, name))
            if first and not first.uses:
                self._lanes[first.node] = [(cell, name, None)]
                if not (source := origin(first.node)).inputs and source is not first.node:
                    self._started[source].append((cell, name))
            for start in self.stages.lag_starts.get(loop, ()):
                self._lanes[start] = [(cell, name, None)]

    def _connect(self) -> None:
        """Go through the graph once, making the slots and finding the links between them."""
        timeline, wiring = self.timeline, Wiring(self.stages.weights)
        joined_input = cache(self._stage_ends)
        for node in timeline.nodes:
            given: dict[Node, list[Labels]] = {}
            for start, cell, name in self._starts_read.get(node, ()):
                number = self._state_end(cell, name, None)
                given.setdefault(start, []).append(number)
                wiring.join(wiring.strands.get(start, []), number)
            for leaf in filter(self.stages.joined.__contains__, given):
                given[leaf] += map(joined_input, self.stages.joined[leaf])
            original = self.stages.originals.get(node)
            if original and original in wiring.strands and not node.inputs:
                wiring.strands[node] = wiring.strands[original]
                continue
            makers = [self._state_end(*lane) for lane in self._lanes.get(node, ())]
            if stage := self.stages.of.get(node):
                makers = [self._stage_ends(stage)]
                if earlier := timeline.recording.came_from(node):
                    wiring.join_if_whole(earlier, makers[0])
            wiring.visit(node, makers, given)
            if not makers and len(self._started.get(node, ())) == 1:  # it is that initial state
                ((cell, name),) = self._started[node]
                wiring.strands[node] = [Strand(self._state_end(cell, name, None))]
        ends = list(self._ends)
        for node in self._lanes.keys() | self.stages.of.keys():
            for strand in wiring.strands.get(node, ()):
                self.slots_of[node] = [ends[number].slot for number in distinct(strand.makers)]
        for (tail, head), weights in wiring.arrows.items():
            self._link(ends[tail], ends[head], weights)
        for cell in filter(None, [row.cell for row in self._rows.values()]):
            self._link_held_states(cell)

    def _link_held_states(self, cell: Cell) -> None:
        """A padded row keeps its state, whether or not the cell reads that."""
        for before, slot in itertools.pairwise(self._rows[cell].slots.values()):
            if not all(cell.loop.real.get(step, np.True_).all() for step in slot.steps):
                for lane in range(len(cell.states)):
                    self._link(End(before, lane), End(slot), {})

    def _link(self, source: End, target: End, weights: dict[Node, None]) -> None:
        if source.slot is target.slot:
            return
        if source.slot.row is target.slot.row:
            target = End(target.slot, source.lane)
        elif not target.slot.is_start:
            target = End(target.slot)
        link = self.links.setdefault((source, target), Link())
        link.weights |= weights
        link.is_initial, link.is_input = target.slot.is_start, not target.slot.is_start
        if NONE not in (source.slot.column, target.slot.column) and not target.slot.is_start:
            link.delays = self._delays(source.slot, target.slot)

    def _delays(self, source: Slot, target: Slot) -> set[int | None]:
        if source.is_start and source.row.cell:
            return {None}  # an initial state stands in for the steps at every lag
        (leader, start), (its_leader, end) = (self.columns[x.column][0] for x in (source, target))
        if leader is not its_leader:
            return set()
        return {None} if source.is_gap or target.is_gap else {end - start}

    def fold(self) -> None:
        """Make each row one slot. A run from right to left stands beside the other."""
        whole: dict[Slot, Slot] = {}
        for row in self._rows.values():
            slots = list(row.slots.values())
            slot = Slot(row, NONE)
            for each in slots:
                whole[each] = slot
                slot.steps += each.steps
                slot.stages += [stage for stage in each.stages if stage not in slot.stages[-1:]]
                slot.moments += [] if each.is_start else each.moments
            if slot.moments[0] != NONE:
                leader = self.timeline.columns[slot.moments[0]][0]
                column = int(self._column_of[self.timeline.number[leader, min(leader.steps)]])
                slot.column = column + bool(row.cell and self.runs_leftwards(row.cell.loop))
            row.slots = {slot.column: slot}
        links, self.links = self.links, {}
        for (source, target), old in links.items():
            is_repeated = all(len(whole[end.slot].moments) > 1 for end in (source, target))
            ends = (
                source._replace(slot=whole[source.slot]),
                target._replace(slot=whole[target.slot]),
            )
            link = self.links.setdefault(ends, Link())
            link.weights |= old.weights
            link.is_initial |= old.is_initial
            link.is_input |= old.is_input
            if is_repeated or ends[0].slot is ends[1].slot:
                link.delays |= old.delays
        self.slots_of = {node: [whole[each[0]]] for node, each in self.slots_of.items() if each}
        self.slots = list(dict.fromkeys(whole[slot] for slot in self.slots))
        self.is_folded = True


def is_cut(slot: Slot) -> bool:
    """Whether a slot shows a detached tensor."""
    return bool(slot.stages) and slot.stages[0].result.primitive is ops.detach
