"""Which time step each element of each value belongs to.

Inside a step the scope says. Outside, a value such as a head's output may hold all the steps, so
each element is labelled with a *moment*: the number of a (run, step) pair. An input takes the
moments of the steps that read it, and every other value takes those of its operands.
"""

from __future__ import annotations

import numpy as np

from ..autograd.graph import Node
from ..autograd.provenance import Call
from .elements import Labels, carried, compact, is_copy, is_move, kept_axes, moved, operands
from .loops import Loop
from .recording import Recording

TIMELESS, MIXED = -1, -2  # the labels of what depends on no step, and on several


class Timeline:
    """The outermost runs of a graph, with the moments of all its values."""

    def __init__(self, recording: Recording) -> None:
        self.loops = [loop for loop in recording.loops if loop.run.outer.run is None]
        self.nodes = _shown(recording)
        self.constants = _constants(recording.order)
        self.moments = [(loop, step) for loop in self.loops for step in sorted(loop.steps)]
        self.number = {moment: number for number, moment in enumerate(self.moments)}
        self.place = {node: place for place in self.moments for node in place[0].steps[place[1]]}
        # Stacked layers and both directions run along one sequence, and the first speaks for all.
        self.leader = {loop: loop for loop in self.loops}
        # Both arrays end with the entries that the negative labels index.
        self._led = np.array([*range(len(self.moments)), MIXED, TIMELESS])
        self._step = np.array([*(step for _, step in self.moments), MIXED, TIMELESS])
        self._labels: dict[Node, Labels] = {}

    def trace(self) -> Timeline:
        """Work out every node's moments, and which runs share a sequence."""
        readers = self._trace_back()
        first_steps = {(loop, next(iter(loop.steps))) for loop in self.loops}
        first_step_ends = {}
        for node in self.nodes:
            if (place := self.place.get(node)) and place in first_steps:
                first_step_ends[place[0]] = node
        for node in self.nodes:
            if place := self.place.get(node):
                self._labels[node] = self.number[place]
                if first_step_ends.get(place[0]) is node:
                    self._align(*place)
            elif not node.inputs:
                labels = compact(readers.get(node, TIMELESS))
                self._labels[node] = TIMELESS if np.any(labels == MIXED) else labels
            elif is_move(node):
                self._labels[node] = moved(node, self.when)
            else:
                self._labels[node] = self._computed(node)
        return self

    @property
    def has_one_sequence(self) -> bool:
        return len(set(self.leader.values())) == 1

    def when(self, node: Node) -> Labels:
        """The moments of a node's elements, as moments of leading runs."""
        labels = self._labels.get(node, TIMELESS)
        return int(self._led[labels]) if isinstance(labels, int) else compact(self._led[labels])

    def _computed(self, node: Node) -> Labels:
        """An operand that spans steps gives its moments to the result, unless they get mixed."""
        single: dict[int, Node] = {}
        spanning = []
        for position, operand in enumerate(node.inputs):
            labels = self.when(operand)
            if not isinstance(labels, int):
                spanning.append(carried(labels, kept_axes(node, position), node.value.shape))
            elif labels != TIMELESS:
                single[labels] = operand
        if MIXED in single or any(each is None for each in spanning):
            return MIXED
        if spanning:  # a later run's moments count for less: it may yet prove to be parallel
            steps = [self._step[each] for each in spanning]
            agree = all(np.array_equal(each, steps[0]) for each in steps)
            return min(spanning, key=np.min) if agree else MIXED
        moments = [moment for moment in single if single[moment].inputs] or list(single)
        return MIXED if len(moments) > 1 else next(iter(moments), TIMELESS)

    def _align(self, loop: Loop, step: int) -> None:
        """A run shares an earlier one's sequence if its step t reads that one's step t."""
        starts = set(loop.initial.values())
        read = [
            moved(node, self.when) if is_move(node) else self.when(operand)
            for node in loop.steps[step]
            for operand in operands(node)
            if operand not in loop.step_of and operand not in starts
        ]
        follows = [self.when(node) for node in starts if node.inputs]  # as a decoder does
        before = {self.moments[m][0] for m in follows if isinstance(m, int) and m >= 0}
        for moment in read:
            if isinstance(moment, int) and moment >= 0:
                other, its_step = self.moments[moment]
                is_parallel = its_step == step and loop.steps.keys() <= other.steps.keys()
                if is_parallel and other is not loop and other not in before:
                    self.leader[loop] = other
                    for each in loop.steps:
                        self._led[self.number[loop, each]] = self.number[other, each]
                    return

    def _trace_back(self) -> dict[Node, Labels]:
        """For the values outside the steps, the moment at which each element is read."""
        readers: dict[Node, Labels] = {}
        # What belongs to no one step: initial states, and what several steps read whole.
        shared = {node for loop in self.loops for node in loop.initial.values()}
        positions: dict[Node, np.ndarray] = {}

        def note(node: Node, labels: Labels, where: np.ndarray | None = None) -> None:
            old = readers.get(node, TIMELESS)
            if where is None and isinstance(old, int) and isinstance(labels, int):
                is_weight = node.requires_grad and not node.inputs  # even if runs have one step
                clash = old not in (TIMELESS, labels) and (
                    is_weight or self._step[old] != self._step[labels]
                )
                readers[node] = MIXED if clash else labels
                shared.update([node] * bool(clash))
                return
            if isinstance(old, int):
                old = readers[node] = np.full(node.value.shape, old, np.int32)
            flat, key = (old, ...) if where is None else (old.reshape(-1), where)
            clash = (flat[key] != TIMELESS) & (self._step[flat[key]] != self._step[labels])
            flat[key] = np.where(labels == TIMELESS, flat[key], np.where(clash, MIXED, labels))

        for node in reversed(self.nodes):
            outside = [e for e in operands(node) if e not in self.place and e not in shared]
            place = self.place.get(node)
            if not outside or not (place or node in readers):
                continue
            labels: Labels = self.number[place] if place else compact(readers[node])
            if isinstance(labels, int) and labels == TIMELESS:
                continue
            if is_move(node) and not is_copy(node) and len(operands(node)) == 1:
                (source,) = outside
                if source not in positions:
                    positions[source] = np.arange(source.value.size).reshape(source.value.shape)
                if node.value.size:
                    where = np.broadcast_to(moved(node, positions.__getitem__), node.value.shape)
                    note(source, labels, where)
                continue
            for position, operand in enumerate(node.inputs):
                if operand in outside and isinstance(labels, int):
                    note(operand, labels)
                elif operand in outside:
                    axes = {new: axis for axis, new in kept_axes(node, position).items()}
                    found = carried(labels, axes, operand.value.shape)
                    note(operand, MIXED if found is None else found)
        return readers


def _constants(order: list[Node]) -> set[Node]:
    """The leaves that composite functions made for themselves, after their first operation."""
    began: dict[Call, int] = {}
    younger: list[Node] = []
    for node in order:
        if call := node.scope.function:
            start = began.setdefault(call, node.serial)
            younger += [each for each in node.inputs if each.serial >= start]
    return {node for node in younger if not (node.inputs or node.name or node.requires_grad)}


def _shown(recording: Recording) -> list[Node]:
    """The graph's nodes in order, without those that serve only padding or indexing.

    Each leaf comes just before its first reader: when it was made is no part of the computation.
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
