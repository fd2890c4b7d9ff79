"""Which time step each element of each value belongs to, and which runs share a sequence.

A node that was made inside a step knows its step from its scope. A value outside the steps, such as
a head's output, may hold all of them, so each element is labelled with a *moment*: the number of a
(run, step) pair, in the order in which they ran. What comes after a run takes the moments of its
operands. What comes before it takes those of its readers, and so does a side input of a head.

Runs that go along one sequence, as stacked layers do, share *columns*. The first of them is the
sequence's *leader*. Moments and columns only place a picture's boxes; arrows come from the graph.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import numpy as np

from ..autograd.core import Node
from .elements import (
    NONE,
    Labels,
    carried,
    compact,
    distinct,
    is_copy,
    is_move,
    kept_axes,
    moved,
    operands,
)
from .first_reads import first_reads
from .loops import Loop
from .recording import Recording
from .side_inputs import side_inputs

Column = tuple[Loop, int]  # the run that a sequence began with, and a position along it


class Timeline:
    """Some of a graph's runs, by default the outermost, with the moments of all its values."""

    def __init__(self, recording: Recording, loops: list[Loop] | None = None) -> None:
        self.recording = recording
        self.loops = loops or [loop for loop in recording.loops if not loop.is_nested]
        self.nodes = _shown(recording)
        self.readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in operands(node):
                self.readers[operand].append(node)
        self.place = {x: (loop, t) for loop in self.loops for x, t in loop.step_of.items()}
        self.moments = [*dict.fromkeys(self.place[x] for x in recording.order if x in self.place)]
        self.number = {moment: number for number, moment in enumerate(self.moments)}
        self.columns: list[Column] = list(self.moments)  # of each moment
        self.after_runs: set[Node] = set()  # the steps' nodes, and all that is made of them
        # For each moment, the first one in its column. The extra entry maps NONE, or -1, to itself.
        self._representative = np.array([*range(len(self.moments)), NONE])
        self.starts = {node for loop in self.loops for node in loop.initial.values()}
        self._beside = {  # the rest of a marked step, around its cells
            node: self.number[loop, step]
            for loop in reversed(self.loops)
            for step in loop.steps
            for node in loop.beside.get(step, ())
        }
        moment_of = self._beside | {node: self.number[at] for node, at in self.place.items()}
        self._read = first_reads(self.nodes, moment_of, [x for x, _ in self.moments], self.starts)
        self._labels: dict[Node, Labels] = {}
        first_marked: dict[object, Loop] = {}
        for loop in self.loops:
            if loop.marks:  # the runs of one marked loop share its columns
                self._lay_along(loop, first_marked.setdefault(loop.marks, loop), 0, 1)
        self._label_nodes()
        if self._align_partners():
            self._label_nodes()
        self.side_inputs = side_inputs(self.nodes, self.after_runs, moment_of)
        if self.side_inputs:
            self._label_side_inputs()

    @property
    def sequences(self) -> dict[Loop, list[int]]:
        """The positions along each sequence."""
        found = defaultdict(set)
        for leader, position in self.columns:
            found[leader].add(position)
        return {loop: sorted(found[loop]) for loop in self.loops if loop in found}

    def column(self, loop: Loop, step: int) -> Column:
        return self.columns[self.number[loop, step]]

    def when(self, node: Node) -> Labels:
        """The moments of a node's elements. Each column is represented by its first moment."""
        return self._by_column(self._labels.get(node, NONE))

    def step_around(self, node: Node) -> tuple[Loop, int] | None:
        """The one step that all of a node belongs to, if any."""
        labels = self._labels.get(node, NONE)
        return self.moments[labels] if isinstance(labels, int) and labels != NONE else None

    def _by_column(self, labels: Labels) -> Labels:
        labels = self._representative[labels]
        return compact(labels) if labels.ndim else int(labels)

    def _label_nodes(self) -> None:
        """Give every node its moments, and align the runs on the way."""
        # A run can be aligned once its first two steps have labels. This has their last nodes.
        deciding = {}
        for loop in self.sequences:
            *_, second = list(loop.steps.values())[:2]
            deciding[next(x for x in [*second[::-1], self.nodes[-1]] if x in self.readers)] = loop

        for node in self.nodes:
            if node in self.place or not self.after_runs.isdisjoint(operands(node)):
                self.after_runs.add(node)
            if node in self.place:
                self._labels[node] = self.number[self.place[node]]
            elif node in self._beside:
                self._labels[node] = self._beside[node]
            else:
                self._labels[node] = self._label_outside(node)
            if node in deciding:
                self._align(deciding[node])

        # Work between two steps that only the later one reads, such as attention, belongs to it.
        for node in reversed(self.nodes):
            read = self._read.get(node)
            if node in self.after_runs and node not in self._beside and isinstance(read, int):
                theirs = {tuple(distinct(self.when(each))) for each in self.readers[node]}
                if theirs == {(self._by_column(read),)} and read > np.max(self._labels[node]):
                    self._labels[node] = read

    def _label_side_inputs(self) -> None:
        """Find the step of each element of a side input, from the output that it is used with."""
        timed = {x: self._labels[x] for x in self.after_runs if distinct(self._labels[x])}
        read = first_reads(self.nodes, timed, [x for x, _ in self.moments], self.starts)
        self._labels |= {x: read[x] for x in self.side_inputs if np.ndim(read.get(x, NONE))}

    def _label_outside(self, node: Node) -> Labels:
        """The moments of a node that is in no step. A node that mixes the steps has none."""
        made, read = self._from_operands(node), self._read.get(node, NONE)
        if made is None:
            return NONE
        prefers_made = node in self.after_runs or is_move(node)
        first, second = (made, read) if prefers_made else (read, made)
        if (
            np.ndim(read)
            and isinstance(made, int)
            and not is_move(node)
            and self._keeps_steps(node)
        ):
            return read  # as when an encoder's summary is joined to each of a decoder's inputs
        if isinstance(first, int):
            return second if first == NONE and node not in self.after_runs else first
        return compact(np.where(first == NONE, second, first))

    def _keeps_steps(self, node: Node) -> bool:
        """Whether an operation keeps the elements of different steps apart."""
        return all(
            len(carried(self.when(operand), kept_axes(node, position), node.value.ndim)) == 1
            for position, operand in enumerate(node.inputs)
        )

    def _from_operands(self, node: Node) -> Labels | None:
        """The moments of the operand that is furthest on, or None if the operation mixes them."""
        if is_move(node):
            return moved(node, self._labels.__getitem__)

        def rank(position: int) -> tuple[bool, int, bool, int]:
            operand = node.inputs[position]
            latest = int(np.max(self._labels[operand]))
            sequence = self._began(self.columns[latest][0])
            return operand in self.after_runs, sequence, np.ndim(self.when(operand)) > 0, latest

        timed = [i for i, each in enumerate(operands(node)) if distinct(self._labels[each])]
        if not timed:
            return NONE
        position = max(timed, key=rank)
        operand = node.inputs[position]
        if isinstance(self._labels[operand], int):
            return self._labels[operand]
        first, *others = carried(self.when(operand), kept_axes(node, position), node.value.ndim)
        return None if others else first

    def _align(self, loop: Loop) -> None:
        """Lay a run along an earlier sequence, if its steps read that one's positions in turn."""
        steps = list(loop.steps)[:2]
        reads = [self._reads(loop, step) for step in steps]
        for leader in sorted(reads[0], key=self._began, reverse=True):
            positions = [each[leader] for each in reads if leader in each]
            if len(set(positions)) == len(steps) and leader is not loop:
                stride = (positions[-1] - positions[0]) // (steps[-1] - steps[0] or 1) or 1
                self._lay_along(loop, leader, positions[0] - stride * steps[0], stride)
                return

    def _follows(self, loop: Loop) -> set[Loop]:
        """The sequences that a run starts from, as a decoder does from its encoder."""
        starts = (distinct(self.when(node)) for node in loop.initial.values())
        return {self.columns[moment][0] for moments in starts for moment in moments}

    def _reads(self, loop: Loop, step: int) -> dict[Loop, int]:
        """For each sequence, the last position whose output or whose input this step reads."""

        def as_read(node: Node) -> Labels:
            return as_read(operands(node)[0]) if is_copy(node) else self._read.get(node, NONE)

        found: dict[Loop, int] = {}
        follows, own = self._follows(loop), loop.step_of.keys() | loop.initial.values()
        for node in filter(self.readers.__contains__, loop.steps[step]):
            for x, labels_of in itertools.product(set(operands(node)) - own, (self.when, as_read)):
                labels = moved(node, labels_of) if is_move(node) else labels_of(x)
                is_output = labels_of is not as_read and x in self.after_runs
                for leader, position in (self.columns[each] for each in distinct(labels)):
                    if is_output or leader not in follows:
                        found[leader] = max(found.get(leader, position), position)
        return found

    def _align_partners(self) -> bool:
        """Align the runs whose outputs are joined step by step, and return whether any moved."""
        pairs: dict[tuple[Loop, Loop], set[tuple[int, int]]] = defaultdict(set)
        if len(self.sequences) < 2:
            return False
        for node in self.nodes:
            for moments in self._pairs_in(node):
                columns = [self.columns[moment] for moment in moments]
                (first, here), (second, there) = sorted(columns, key=lambda x: self._began(x[0]))
                pairs[first, second].add((there, here))
        is_changed = False
        for (first, second), joined in pairs.items():
            found, sequences = sorted(joined), self.sequences
            is_whole = [there for there, _ in found] == sequences.get(second) and len(found) > 1
            if is_whole and first is not second and first in sequences:
                strides = {(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(found)}
                if strides in ({1}, {-1}) and first not in self._follows(second):
                    stride, is_changed = int(strides.pop()), True
                    self._lay_along(second, first, found[0][1] - stride * found[0][0], stride)
        return is_changed

    def _pairs_in(self, node: Node) -> list[tuple[int, int]]:
        """The moments that an operation on the outputs of runs brings together, two by two."""
        if node in self.place or len(node.inputs) != 2 or not self.after_runs >= {*node.inputs}:
            return []
        parts = [
            part
            for position, each in enumerate(node.inputs)
            for part in carried(self.when(each), kept_axes(node, position), node.value.ndim)
        ]
        return [x for x in np.broadcast(*parts) if NONE not in x] if len(parts) == 2 else []

    def _began(self, loop: Loop) -> int:
        return self.number[loop, next(iter(loop.steps))]

    def _lay_along(self, loop: Loop, leader: Loop, start: int, stride: int) -> None:
        """Move position p of the sequence that `loop` leads to `start + stride * p` of another."""
        representatives: dict[Column, int] = {}
        for moment, (owner, position) in enumerate(self.columns):
            if owner is loop:
                self.columns[moment] = leader, start + stride * position
            self._representative[moment] = representatives.setdefault(self.columns[moment], moment)


def _shown(recording: Recording) -> list[Node]:
    """The graph's nodes in order, without those that serve only padding or indexing.

    Each leaf comes just before its first reader, since it does not matter when a leaf was made.
    """
    needed, wanted = {}, {recording.root}
    for node in reversed(recording.order):
        if node in wanted:
            needed[node] = operands(node)
            wanted.update(needed[node])
    ordered: dict[Node, None] = {}
    for node in recording.order:
        if node.inputs and node in needed:
            for operand in needed[node]:
                ordered.setdefault(operand)
            ordered[node] = None
    return list(ordered) or [recording.root]
