"""The boxes and arrows of the ops view."""

from __future__ import annotations

import itertools
from collections import Counter
from functools import partial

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
from . import labels
from .abridging import abridge
from .choices import Steps, check_size, count, is_all, shown_steps, spans
from .diagram import Place, Value
from .formulas import Formulas
from .labels import Label, Markup
from .names import leaf_symbols, nameless_kind, run_words

MOST_OPERATIONS, KEPT_OPERATIONS = 50, 14  # without steps: to show all, and to show of more

Edge = tuple[Value, Value]


class Operations:
    """Boxes for the operations that compute. Those that only move values show in the formulas."""

    def __init__(self, timeline: Timeline, steps: Steps) -> None:
        self.recording = recording = timeline.recording
        self.timeline, self.loops, self.nodes = timeline, timeline.loops, timeline.nodes
        self.home = _homes(timeline).get
        shown = shown_steps(timeline, steps, 3 if len(timeline.sequences) == 1 else 1)
        self.gaps: dict[Place, list[int]] = {}  # each step that is left out, with its neighbours
        for loop in self.loops:
            columns = {step: timeline.column(loop, step) for step in loop.steps}
            kept = {step for step, (leader, at) in columns.items() if at in shown[leader]}
            for span in spans(sorted(loop.steps), kept):
                self.gaps |= {(loop, step): span for step in span if step not in kept}
        self.starts = {
            node: name
            for loop in self.loops
            for name in loop.initial
            for node in (loop.initial[name], *loop.readings[name, INITIAL].copies)
        }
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
            if key := self._call(node):
                self.calls.setdefault(key, []).append(node)
            for each in node.inputs:
                if each.inputs and not self.home(each) and self.home(node):
                    is_whole = operation(node) not in (ops.INDEX, ops.CARRY)
                    if is_whole and operation(source := underlying(each)) is ops.STACK:
                        self.memories.add(source)

        self.left_out = set() if self.loops or is_all(steps) else self._middle()
        self.ids: dict[Value, str] = {}  # of the box of each value that has one
        self.edges: dict[Edge, None] = {}
        self.boxed_leaves: set[Node] = set()
        self.makers: dict[Node, Labels] = {}  # for each element, the position of a boxed node
        for number, node in enumerate(self.nodes):
            if self._is_hidden(node):
                self.makers[node] = moved(node, self._maker)
                continue
            self.makers[node] = number
            is_drawn_where_read = not node.inputs or _is_initial_carry(node, self.starts)
            if node is recording.root or not is_drawn_where_read:
                self._add(node)
        recording.focus_on(box.node for box in self.ids if box.node)

        self.inputs = {  # the nameless leaves that are a step's own input, with that step
            leaf: step
            for loop in self.loops
            for step, reading in (loop.inputs[0].items() if loop.inputs.keys() == {0} else ())
            if not (leaf := underlying(reading.node)).inputs and not leaf.name
            if leaf.value.size == reading.node.value.size and leaf.primitive is not ops.detach
        }
        others = self.boxed_leaves - self.starts.keys() - self.inputs.keys()
        leaves = sorted(others, key=lambda leaf: leaf.serial)
        self.leaves = leaf_symbols(timeline, leaves, nameless_kind)
        self.formulas = Formulas(recording.constants, self._symbol, self._whole_source)
        for box in self.in_order():
            if (own := box.node) and self._has_formula(own) and self.home(own) == box.place:
                self.formulas.write(own, box.place)

    def _middle(self) -> set[Node]:
        """The operations to leave out of a large graph that has no steps."""
        boxed = dict.fromkeys(
            self._result(x) for x in self.nodes if x.inputs and not self._is_hidden(x)
        )
        return boxed.keys() - abridge(boxed, MOST_OPERATIONS, KEPT_OPERATIONS)

    # What each node is

    def _call(self, node: Node) -> object:
        function = node.scope.function
        if function and not function.is_padding and node.inputs:
            return function, self.home(node)
        return None

    def _result(self, node: Node) -> Node:
        return self.calls[key][-1] if (key := self._call(node)) else node

    def _is_hidden(self, node: Node) -> bool:
        if node.name or node in self.states or node in self.starts or node is self.recording.root:
            return False
        is_plain_move = is_move(node) and node not in self.memories and not self._call(node)
        return is_plain_move and not self._is_step_input(node)

    def _is_step_input(self, node: Node) -> bool:
        """Whether this is `x[t]` in step t."""
        place = self.home(node)
        if not place or operation(node) is not ops.INDEX or self.home(node.inputs[0]):
            return False
        is_step = any(type(part) is int and part == place[1] for part in node.params["key"])
        return is_step and node.inputs[0] not in self.starts

    def _is_total(self, node: Node) -> bool:
        """Whether this is a sum that goes on from step to step, such as a loss."""
        neighbours = [*self.timeline.readers[node], *node.inputs[:1]]
        return operation(node) in (ops.add, ops.subtract) and any(
            operation(each) is node.primitive and self.home(each) not in (None, self.home(node))
            for each in neighbours
            if each not in self.states and each.value.shape == node.value.shape == ()
        )

    def _has_formula(self, node: Node) -> bool:
        is_given = self._is_step_input(node) or _is_initial_carry(node, self.starts)
        return bool(node.inputs) and not is_given

    def _maker(self, node: Node) -> Labels:
        return self.makers[node]

    def _sources(self, makers: Labels) -> list[Node]:
        return [self.nodes[number] for number in distinct(makers)]

    def _whole_source(self, node: Node) -> Node:
        """For `outputs[-1]`, say, the last step's output; for most nodes, the node itself."""
        source, *others = self._sources(self.makers[node]) or [node]
        is_whole = not others and source.value.shape == node.value.shape
        return source if is_whole and self.home(source) != self.home(node) else node

    def _needs_box(self, source: Node, reader: Node) -> bool:
        """Numbers are written into formulas, and a step shows only its own part of the input."""
        if source.inputs:
            return True
        is_left_out = self.home(reader) in self.gaps or self._result(reader) in self.left_out
        if is_left_out or self._is_step_input(reader):
            return False
        return source in self.starts or not (
            source in self.recording.constants or is_number(source)
        )

    # Boxes and edges

    def _box(self, node: Node, place: Place) -> Value:
        """The box of a node as seen from a place. Each step has its own copy of what it reads."""
        shown: Node | None = self._result(node)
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
                if not source.inputs and source.primitive is not ops.detach:
                    self.boxed_leaves.add(source)

    def _is_deep_in_gap(self, node: Node) -> bool:
        """Whether a node is left out, and reads only leaves and its own step: it adds no arrow."""
        place = self.home(node)
        makers = (self.makers.get(each) for each in node.inputs if each.inputs)
        return place in self.gaps and all(
            isinstance(maker, int) and self.home(self.nodes[maker]) == place for maker in makers
        )

    def _join(self, source: Node, box: Value) -> None:
        home, place = self.home(source), box.place
        is_from_this_run = source in self.starts or bool(home and place and home[0] is place[0])
        first = self._box(source, place if is_from_this_run or not source.inputs else home)
        edges = [(first, box)]
        if _is_initial_carry(source, self.starts):
            for each in self._sources(self.makers[source.inputs[0]]):
                if each.inputs or each.name or each.primitive is ops.detach:
                    edges.append(
                        (self._box(each, self.home(each) if each.inputs else place), first)
                    )
        elif source.inputs:
            edges.append((self._box(source, home), first))
        elif (earlier := self.recording.came_from(source)) and earlier in self.makers:
            makers = self._sources(self.makers[earlier])  # of several, it used some unknown ones
            edges += [(self._box(x, self.home(x)), first) for x in makers if len(makers) == 1]
        self.edges |= {(a, b): None for a, b in edges if a != b}

    # Text

    def _symbol(self, node: Node) -> Markup | None:
        """What formulas call a value, if it has a name."""
        place = self.home(node)
        if node in self.states:
            return labels.symbol(*self.states[node][1:])
        if node in self.starts:
            return labels.symbol(self.starts[node], "init")
        if node in self.inputs and node in self.boxed_leaves:
            return labels.symbol("x", self.inputs[node])
        if node in self.leaves:
            return self.leaves[node]
        if node.name:
            return labels.symbol(node.name, place[1] if place and node.inputs else None)
        if place and self._is_step_input(node):
            return labels.symbol(underlying(node.inputs[0]).name or "x", place[1])
        if place and self._is_total(node):
            return labels.symbol("total", place[1])
        if operation(node) is ops.STACK:
            return self._sequence_symbol(node)
        return labels.constant_text(node.value) if is_number(node) else None

    def _sequence_symbol(self, stack: Node) -> Markup | None:
        """For a stack of one named tensor through the steps, its name and their range."""
        ends = [self._sources(self.makers[stack.inputs[end]])[:1] for end in (0, -1)]
        names = {self.states[n][1] if n in self.states else n.name for end in ends for n in end}
        first, last = (self.home(stack.inputs[end]) for end in (0, -1))
        if first and last and first[0] is last[0] and first != last and len(names) == 1:
            words = run_words(self.loops)
            subscript = ",".join([f"{first[1]}…{last[1]}", *words[self.loops.index(first[0])]])
            return (name := names.pop()) and labels.symbol(name, subscript)
        return None

    def label(self, box: Value) -> Label:
        recording, node = self.recording, box.node
        if node is None:
            if box.place:
                return Label("⋯", [count(len(self.gaps[box.place]), "step")], kind="gap")
            return Label("⋯", [count(len(self.left_out), "operation")], kind="gap")
        title, kind = self._symbol(node), "value"
        if node in self.formulas.terms and (not title or self.home(node) == box.place):
            title = self.formulas.title(node)
        elif node.primitive is ops.detach:
            title, kind = f"✂ {title or 'cut'}", "cut"
        elif not self.is_handed_in(box) and not node.requires_grad:
            kind = "input"
        elif node not in self.starts and not node.inputs and self.loops:
            kind = "weight"
        gradient = partial(recording.gradient, node)
        if node in self.states:
            gradient = partial(recording.state_gradient, *self.states[node])
        is_shown = recording.shows_gradient(node) and kind in ("value", "weight")
        return Label(
            title or ("…" if node.inputs else "data"),
            [],
            gradient if is_shown else None,
            kind,
            node.value,
        )

    def parts(self, node: Node) -> list[tuple[Value, bool]]:
        """The box that stands for all of an operation."""
        while self._is_hidden(node) and node in self.timeline.readers:
            node = self.timeline.readers[node][0]
        return [(self._box(node, self.home(node)), True)]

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


def _is_initial_carry(node: Node, starts: dict[Node, str]) -> bool:
    return node in starts and node.primitive is ops.CARRY and bool(node.inputs)
