"""The boxes and arrows of the ops view."""

from __future__ import annotations

import itertools
from collections import Counter

from ...autograd import ops
from ...autograd.core import Node
from ...runs.elements import (
    Labels,
    distinct,
    is_move,
    is_number,
    moved,
    operands,
    operation,
    underlying,
)
from ...runs.loops import INITIAL, Loop
from ...runs.timeline import Timeline
from .abridging import abridge
from .choices import Steps, check_size, is_all, shown_steps, spans
from .diagram import Place, Value

# If a graph without steps has more operations than the first number, only the second are shown.
MOST_OPERATIONS, KEPT_OPERATIONS = 50, 14

Edge = tuple[Value, Value]


class Operations:
    """Boxes for the operations that compute. Those that only move values show in the formulas."""

    def __init__(self, timeline: Timeline, steps: Steps) -> None:
        self.recording = recording = timeline.recording
        self.timeline, self.loops, self.nodes = timeline, timeline.loops, timeline.nodes
        self.home = _homes(timeline).get  # gives the step in whose frame a node stands, if any
        shown = shown_steps(timeline, steps, 3 if len(timeline.sequences) == 1 else 1)
        self.gaps: dict[Place, list[int]] = {}  # each step that is left out, with its neighbours
        for loop in self.loops:
            columns = {step: timeline.column(loop, step) for step in loop.steps}
            kept = {step for step, (leader, at) in columns.items() if at in shown[leader]}
            for span in spans(sorted(loop.steps), kept):
                self.gaps |= {(loop, step): span for step in span if step not in kept}
        first_read = [loop.readings[name, INITIAL] for loop in self.loops for name in loop.initial]
        self.starts = timeline.starts.union(*(reading.copies for reading in first_read))
        self.states = {
            node: (loop, name, step)
            for loop in self.loops
            for name, series in loop.states.items()
            for step, node in series.items()
            if self.home(node) == (loop, step)
        }
        self.calls: dict[object, list[Node]] = {}  # the nodes of each composite function
        self.memories: set[Node] = set()  # the stacks that a step reads whole, as attention does
        for node in self.nodes:
            if key := self._call_key(node):
                self.calls.setdefault(key, []).append(node)
            for each in node.inputs:
                if each.inputs and not self.home(each) and self.home(node):
                    is_whole = operation(node) not in (ops.INDEX, ops.CARRY)
                    if is_whole and operation(source := underlying(each)) is ops.STACK:
                        self.memories.add(source)

        self.left_out = set() if self.loops or is_all(steps) else self._middle()
        self.ids: dict[Value, str] = {}  # of the box of each value that has one
        self.edges: dict[Edge, None] = {}
        self.makers: dict[Node, Labels] = {}  # for each element, the position of a boxed node
        for number, node in enumerate(self.nodes):
            if self._is_hidden(node):
                self.makers[node] = moved(node, self._maker)
                continue
            self.makers[node] = number
            is_drawn_where_read = not node.inputs or self._is_initial_carry(node)
            if node is recording.root or not is_drawn_where_read:
                self._add(node)
        recording.focus_on(box.node for box in self.ids if box.node)

    def _middle(self) -> set[Node]:
        """The operations to leave out of a large graph that has no steps."""
        boxed = dict.fromkeys(
            self._call_result(x) for x in self.nodes if x.inputs and not self._is_hidden(x)
        )
        return boxed.keys() - abridge(boxed, MOST_OPERATIONS, KEPT_OPERATIONS)

    # What each node is

    def _call_key(self, node: Node) -> object:
        """A key for the call of a composite function, such as `softmax`, that a node is part of."""
        function = node.scope.function
        if function and not function.is_padding and node.inputs:
            return function, self.home(node)
        return None

    def _call_result(self, node: Node) -> Node:
        """The node whose box stands for this one: a composite function has one, for its result."""
        return self.calls[key][-1] if (key := self._call_key(node)) else node

    def _is_hidden(self, node: Node) -> bool:
        if node.name or node in self.states or node in self.starts or node is self.recording.root:
            return False
        is_plain_move = is_move(node) and node not in self.memories and not self._call_key(node)
        return is_plain_move and not self._is_step_input(node)

    def _is_step_input(self, node: Node) -> bool:
        """Whether this is `x[t]` in step t."""
        place = self.home(node)
        if not place or operation(node) is not ops.INDEX or self.home(node.inputs[0]):
            return False
        is_step = any(type(part) is int and part == place[1] for part in node.params["key"])
        return is_step and node.inputs[0] not in self.starts

    def _is_initial_carry(self, node: Node) -> bool:
        return node in self.starts and operation(node) is ops.CARRY

    def has_formula(self, node: Node) -> bool:
        is_given = self._is_step_input(node) or self._is_initial_carry(node)
        return bool(node.inputs) and not is_given and node not in self.memories

    def _maker(self, node: Node) -> Labels:
        return self.makers[node]

    def _sources(self, makers: Labels) -> list[Node]:
        return [self.nodes[number] for number in distinct(makers)]

    def _needs_box(self, source: Node, reader: Node) -> bool:
        """Numbers are written into formulas, and a step shows only its own part of the input."""
        if source.inputs:
            return True
        is_left_out = self.home(reader) in self.gaps or self._call_result(reader) in self.left_out
        if is_left_out or self._is_step_input(reader):
            return False
        is_constant = source in self.recording.constants or is_number(source)
        return source in self.starts or not is_constant

    # Boxes and edges

    def _box(self, node: Node, place: Place) -> Value:
        """The box of a node as seen from a place. Each step has its own copy of what it reads."""
        shown: Node | None = self._call_result(node)
        if place and place in self.gaps:
            shown, place = None, (place[0], self.gaps[place][0])
        elif shown in self.left_out:
            shown = None
        box = Value(shown, place)
        self.ids.setdefault(box, f"n{len(self.ids)}")
        check_size(len(self.ids), has_time=bool(self.loops))
        return box

    def _add(self, node: Node) -> None:
        if self._is_deep_in_gap(node):
            return
        box = self._box(node, self.home(node))
        read = [moved(node, self._maker)] if is_move(node) else map(self._maker, operands(node))
        for source in itertools.chain.from_iterable(map(self._sources, read)):
            if self._needs_box(source, node):
                self._join(source, box)

    def _is_deep_in_gap(self, node: Node) -> bool:
        """Whether a node is left out, and reads only leaves and its own step: it adds no arrow."""
        place = self.home(node)
        makers = (self.makers.get(each) for each in node.inputs if each.inputs)
        return place in self.gaps and all(
            isinstance(maker, int) and self.home(self.nodes[maker]) == place for maker in makers
        )

    def _join(self, source: Node, box: Value) -> None:
        """Add the edges from a source to a box, by way of the step's own copy if it has one."""
        home, place = self.home(source), box.place
        is_from_this_run = source in self.starts or bool(home and place and home[0] is place[0])
        first = self._box(source, place if is_from_this_run or not source.inputs else home)
        edges = [(first, box)]
        if self._is_initial_carry(source):
            for each in self._sources(self.makers[source.inputs[0]]):
                if each.inputs or each.name or each.primitive is ops.detach:
                    its_place = self.home(each) if each.inputs else place
                    edges.append((self._box(each, its_place), first))
        elif source.inputs:
            edges.append((self._box(source, home), first))
        elif (earlier := self.recording.came_from(source)) and earlier in self.makers:
            makers = self._sources(self.makers[earlier])
            if len(makers) == 1:  # If there are several, the graph does not say which were used.
                edges.append((self._box(makers[0], self.home(makers[0])), first))
        self.edges |= {(a, b): None for a, b in edges if a != b}

    # For laying out

    def in_order(self) -> list[Value]:
        """The boxes, each after its sources in the same block."""
        position = {node: number for number, node in enumerate(self.nodes)}
        return sorted(self.ids, key=lambda box: position[box.node] if box.node else 0)

    def is_handed_in(self, box: Value) -> bool:
        """Whether this is a state that its step starts from."""
        if box.node in self.states:
            return self.home(box.node) != box.place
        return box.node in self.starts

    def is_hand_over(self, edge: Edge) -> bool:
        """Whether an edge goes from one step of a run to another."""
        start, end = edge[0].place, edge[1].place
        return bool(start and end and start != end and start[0] is end[0])

    def runs_before(self) -> dict[Value, frozenset[Loop]]:
        """The runs that lead straight to each box outside them. A leaf goes with its reader."""
        before: dict[Node, frozenset[Loop]] = {}
        for node in self.nodes:
            if not self.home(node):
                homes = (self.home(each) for each in operands(node))
                runs = (before[each] for each in operands(node) if each in before)
                before[node] = frozenset(home[0] for home in homes if home).union(*runs)
        found = {box: before[box.node] for box in self.ids if box.node and not box.place}
        for source, target in reversed(self.edges):
            if source.node and not source.node.inputs and not source.place:
                found[source] = found[target]
        return found


def _homes(timeline: Timeline) -> dict[Node, tuple[Loop, int]]:
    """The step of each node. What is done between a run's steps, or after each, goes with them."""
    loose = {x: timeline.step_around(x) for x in timeline.nodes if x.inputs}
    found = {x: at for x, at in loose.items() if at and x not in timeline.place}
    computing = {at for node, at in found.items() if not is_move(node)}
    repeats = Counter(loop for loop, _ in computing)
    found.pop(timeline.recording.root, None)
    repeated = {x: at for x, at in found.items() if repeats[at[0]] > 1 and x not in timeline.starts}
    for node in reversed(loose) if repeated else ():  # such as a loss's work on its targets
        places = {repeated.get(reader) for reader in timeline.readers[node]}
        if len(places) == 1 and (at := places.pop()) and not loose[node]:
            repeated[node] = at
    return repeated | timeline.place
