"""Which values of a model matter beside its states, and which are weights.

A *stage* has a box in the steps view and a line in the equations. It is an input, the result of a
module or a function, a named tensor, or the end of some loose operations. All other values are
passed over, and the arrows run through them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...autograd import ops
from ...autograd.core import Node
from ...autograd.provenance import Call
from ...recurrence.masks import Mask
from ...runs.elements import (
    NONE,
    Labels,
    behind,
    distinct,
    is_lookup,
    is_mask,
    is_move,
    is_number,
    is_parameter,
    operands,
    operation,
    underlying,
)
from ...runs.loops import Loop
from ...runs.timeline import Timeline


def is_small(array: np.ndarray) -> bool:
    """Whether a picture shows its numbers, rather than its shape or its norm."""
    return 0 < array.size <= 4


@dataclass(eq=False)
class Stage:
    result: Node
    when: Labels
    module: Call | None = None
    is_term: bool = False  # whether it is one step's term of the loss


class Stages:
    """Sorts the nodes of a graph into weights (`weights`), stages (`of`) and the rest."""

    def __init__(self, timeline: Timeline, show: Container[str] = ()) -> None:
        """`show` names tensors that would otherwise be passed over, such as targets."""
        self.show = show
        self.recording, self.timeline, self.readers = timeline.recording, timeline, timeline.readers
        loops = timeline.loops
        readings = [each for loop in loops for x in loop.inputs.values() for each in x.values()]
        self.inputs = {reading.node for reading in readings}
        readings += [each for loop in loops for each in loop.readings.values()]
        self.originals = {copy: each.node for each in readings for copy in each.copies}
        self.in_cell = {x for loop in loops for step in loop.steps for x in loop.cell(step)}
        self.in_cell |= {x for loop in loops if not loop.is_marked for x in loop.initial.values()}
        # A module that holds a run or a cell is not a box; the things in it are.
        self.opened = {call for node in self.in_cell for call in node.scope.modules}
        self.opened |= {call for loop in loops for call in loop.pieces[0].outer.modules}
        states = (node for loop in loops for x in loop.states.values() for node in x.values())
        self.are_small = all(is_small(node.value) for node in states)  # if so, numbers are shown
        # A loop whose lags each start from a tensor of their own has several initial states.
        self.lag_starts = {loop: self._lag_starts(loop) for loop in loops if loop.unknown_initial}
        self.starts = timeline.starts.union(*self.lag_starts.values())
        # Each weight, and each node that is computed only from weights, maps to the weights in it.
        self.weights: dict[Node, list[Node]] = {}
        self.of: dict[Node, Stage] = {}  # each stage, by its result
        self.joined: dict[Node, list[Stage]] = defaultdict(list)  # see `_find_joined_inputs`
        self._find_weights()
        self._find_stages()
        self._find_joined_inputs()

    def _lag_starts(self, loop: Loop) -> list[Node]:
        """Find the initial states of a loop that reads several steps back, one for each lag.

        They are the leaves that have the shape of its only state and that only its first steps
        read.
        """
        if len(loop.states) != 1:
            return []
        (series,), lag = loop.states.values(), longest_lag(loop)
        shape, later = next(iter(series.values())).value.shape, set(list(loop.steps)[lag:])
        read = dict.fromkeys(x for node in loop.step_of for x in node.inputs if x in self.readers)
        leaves = [
            x
            for x in read
            if not (x.inputs or is_number(x) or x in self.inputs) and x.value.shape == shape
            if later.isdisjoint(map(loop.step_of.get, self.readers[x]))
        ]
        return leaves if len(leaves) == lag > 1 else []

    def _find_weights(self) -> None:
        timeline, weights = self.timeline, self.weights
        products = [node for node in timeline.nodes if operation(node) is ops.AFFINE]
        data = {underlying(node.inputs[0]) for node in products}
        matrices = {each for node in products for each in node.inputs[1:]}
        for node in timeline.nodes:
            if not node.inputs:
                if node in matrices or (node not in data and self._looks_like_weight(node)):
                    weights[node] = [node]
            elif weights.keys().isdisjoint(node.inputs) or node is self.recording.root:
                continue  # the usual case, by far
            elif is_move(node) and self._is_read_as_input(node):
                self.of[node] = Stage(node, timeline.when(node))  # a row of a table, as `E[3]`
            elif self._only_prepares_weights(node):
                inside = (weight for x in operands(node) for weight in weights.get(x, ()))
                weights[node] = list(dict.fromkeys(inside))

    def _only_prepares_weights(self, node: Node) -> bool:
        is_state = node.primitive is ops.CARRY or (node in self.in_cell and not is_move(node))
        return not is_state and all(
            x in self.weights or self._is_constant(x) for x in operands(node)
        )

    def _is_read_as_input(self, node: Node) -> bool:
        is_slice = operation(node) is ops.INDEX
        return node in self.inputs or (is_slice and not self.inputs.isdisjoint(self.readers[node]))

    def _is_constant(self, node: Node) -> bool:
        if isinstance(node, Mask):  # as with weights that are dropped out
            return True
        return not (node.inputs or node.value.ndim or node in self.inputs or node in self.starts)

    def _looks_like_weight(self, leaf: Node) -> bool:
        """Whether a leaf is a parameter, or named and used by a run, and belongs to no one step."""
        timeline, readers = self.timeline, self.readers[leaf]
        is_given = leaf in self.inputs or leaf in self.starts
        if leaf.value.dtype.kind != "f" or leaf.primitive is ops.detach or is_given:
            return False
        if any(is_lookup(each) and each.inputs[0] is leaf for each in readers):
            return True
        when = timeline.when(leaf)
        if not isinstance(when, int):  # a table's rows are read out of order, unlike a sequence's
            changes = np.diff(when[when != NONE])
            is_table = max(when.shape) == when.size and changes.min(initial=0) < 0 < changes.max()
            return leaf.requires_grad and is_table
        if when != NONE and len(timeline.moments[when][0].steps) > 1:
            return False
        if is_parameter(leaf):
            return True
        return bool(leaf.name) and any(each.scope.run for each in self._computing_readers(leaf))

    def _find_stages(self) -> None:
        timeline, root, relevant = self.timeline, self.recording.root, self._connected()
        origins = set(map(origin, self.starts))
        part_of: dict[Node, Stage | None] = {}  # the stage into which all of a value goes, if any
        terms = self._terms()
        layers = self._hidden_layers()
        for node in reversed(timeline.nodes):
            if node in self.weights or node not in relevant or node in self.of:
                continue
            if not node.inputs:
                if self._is_input(node, origins):
                    self.of[node] = Stage(node, timeline.when(node))
                continue
            if node in self.in_cell:
                if node in layers:
                    self.of[node] = Stage(node, timeline.when(node))
                continue
            later = {part_of.get(reader) for reader in self.readers[node]}
            part_of[node] = later.pop() if len(later) == 1 else None
            run = node.scope.run  # a cell that is one box keeps its gates to itself
            is_named = node.name and (node in timeline.place or not (run and run.state_names))
            if (
                node is root
                or (node in terms and self.are_small)
                or is_named
                or node.name in self.show
                or not self._is_passed_over(node, part_of[node])
            ):
                when = NONE if node is root and root.value.size == 1 else timeline.when(node)
                part_of[node] = self.of[node] = Stage(node, when, self._module(node), node in terms)

    def _find_joined_inputs(self) -> None:
        """Fill `joined`, which maps a leaf to the inputs that lie within it.

        NumPy may join the first input to the initial state, and then the graph has one leaf for
        both.
        """
        for loop in self.timeline.loops:
            for step, reading in (each for x in loop.inputs.values() for each in x.items()):
                if leaves := dict.fromkeys(use.operand for use in reading.uses if use.part):
                    moment = self.timeline.number[loop, step]
                    self.of[reading.node] = Stage(reading.node, moment)
                    for leaf in leaves:
                        self.joined[leaf].append(self.of[reading.node])

    def _hidden_layers(self) -> set[Node]:
        """Find the named values and activations that lie between two layers within a step.

        They need boxes, since an arrow through one would hide a layer, as in a Jordan network.
        """
        loops, weights = self.timeline.loops, self.weights
        states = {x for loop in loops for series in loop.states.values() for x in series.values()}
        weighted, layers = set(weights), set()  # the weights, and what the step has made of them
        for node in filter(self.in_cell.__contains__, self.timeline.nodes):
            if node in states or node in weights or weighted.isdisjoint(node.inputs):
                continue
            weighted.add(node)
            is_activation = len(node.inputs) == 1 and not is_move(node)
            if (node.name or is_activation) and self._feeds_layer(node):
                layers.add(node)
        return layers

    def _feeds_layer(self, node: Node) -> bool:
        """Whether a weight matrix multiplies this node. A single unit's matrix is a scalar."""
        for reader in self._computing_readers(node):
            is_product = operation(reader) in (ops.MATMUL, ops.AFFINE)
            is_scalar_product = operation(reader) is ops.multiply and reader.value.size == 1
            if (is_product or is_scalar_product) and any(x in self.weights for x in reader.inputs):
                return True
        return False

    def _computing_readers(self, node: Node) -> list[Node]:
        """A value's readers, and those of its reshaped copies, as `W @ h` makes of a vector."""
        readers: list[Node] = []
        copies = [node]
        for copy in copies:
            for reader in self.readers[copy]:
                is_reshaped = operation(reader) in (ops.RESHAPE, ops.TRANSPOSE) and not reader.name
                (copies if is_reshaped and reader not in self.inputs else readers).append(reader)
        return readers

    def _terms(self) -> set[Node]:
        """The steps' own losses, if the root is their sum."""
        found = {self.recording.root: None}
        for node in reversed(self.timeline.nodes):
            if node in found and operation(node) is ops.add and node.value.size == 1:
                found |= dict.fromkeys(node.inputs)
        terms = {x for x in found if x.inputs and x.primitive is not ops.add}
        steps = {self.timeline.step_around(x) for x in terms} - {None}
        return terms - self.in_cell if len(steps) == len(terms) > 1 else set()

    def _module(self, node: Node) -> Call | None:
        return next((call for call in node.scope.modules if call not in self.opened), None)

    def _is_passed_over(self, node: Node, stage: Stage | None) -> bool:
        """Whether a value needs no box. `stage` is the one into which all of it goes, if any."""
        readers, function = self.readers[node], node.scope.function
        if module := self._module(node):
            return all(self._module(each) is module for each in readers)
        function = None if function and function.is_padding else function
        if all(x.scope.function is function for x in readers) if function else is_move(node):
            return True
        if not stage or stage.module or operation(node) is ops.CONCATENATE:
            return False
        when, is_head = self.timeline.when(node), self._is_head(node)
        if not distinct(when):  # It mixes the steps, so it needs a box if only a part is used.
            is_sliced = any(operation(each) is ops.INDEX for each in readers)
            return not (distinct(stage.when) or is_head or is_sliced)
        if function:  # The formula in a named box can show the function.
            return bool(stage.result.name) and np.array_equal(stage.when, when)
        return not is_head or np.array_equal(stage.when, when)

    def _is_head(self, node: Node) -> bool:
        """Whether a node is a product with a weight, or such a product plus a bias."""
        others = [each for each in node.inputs if each not in self.weights]
        if len(others) == len(node.inputs):
            return False
        is_sum = node.primitive in (ops.add, ops.subtract)
        products = (operation(underlying(x)) in (ops.MATMUL, ops.multiply) for x in others)
        return not is_sum or any(products)

    def _connected(self) -> set[Node]:
        """What leads to a cell, the side inputs, and all that is made of them, but no targets."""
        unrolled = {loop for loop in self.timeline.loops if loop.states}
        others = (x.step_of for x in self.recording.loops if x not in unrolled and not x.is_nested)
        before = self.in_cell.union(self.starts, *others) & self.readers.keys()
        before |= {node for node in self.timeline.nodes if node.name in self.show}
        before = behind(self.timeline.nodes, before | self.timeline.side_inputs)
        after = before - self.weights.keys()
        after -= {node for node in after if self._is_constant(node)}
        for node in self.timeline.nodes:
            if not after.isdisjoint(node.inputs):
                after.add(node)
        return before | after

    @cached_property
    def _steady(self) -> set[Node]:
        """The NumPy arrays that loose operations use alike at every step, such as a mask."""
        alike: dict[object, list[Node]] = defaultdict(list)
        for leaf, readers in self.readers.items():
            if not readers or leaf.inputs or leaf.name or leaf.requires_grad or leaf in self.inputs:
                continue
            reader = readers[0]
            if reader.primitive and reader.primitive.elementwise and not is_move(reader):
                alike[reader.primitive, leaf.value.shape, leaf.value.tobytes()].append(leaf)
        return {leaf for leaves in alike.values() if len(leaves) > 1 for leaf in leaves}

    def _is_input(self, leaf: Node, origins: set[Node]) -> bool:
        """Whether a leaf is data, as opposed to a number, a mask or an initial state."""
        readers = self.readers[leaf]
        if leaf in self.recording.constants or leaf in self.originals or leaf in self._steady:
            return False
        if leaf.primitive is ops.detach:  # It is an input unless it only fills masked elements.
            return not all(reader.primitive is ops.WHERE for reader in readers)
        if leaf in self.inputs or any(map(is_lookup, readers)):
            return True
        if leaf in origins or all(reader.primitive is ops.CARRY for reader in readers):
            return any(x in self.inputs for x in readers)
        if leaf.name or leaf.requires_grad:
            return True
        is_joined = all(x.scope.function and operation(x) is ops.CONCATENATE for x in readers)
        if is_joined and len(np.unique(leaf.value)) == 1:
            return False  # what a function pads with
        users = self._computing_readers(leaf)
        places = {self.timeline.place.get(user) for user in users}
        if len(places) == 1 and None not in places and not any(map(is_move, users)):
            return False  # a constant that each step makes anew
        is_given = leaf.value.ndim > 0 or any(map(is_move, readers))
        return is_given and not all(is_mask(leaf, reader) for reader in readers)


def longest_lag(loop: Loop) -> int:
    """How many steps back a run's steps reach."""
    lags = (
        abs(loop.step_of[use.reader] - loop.step_of[reading.node])
        for reading in loop.readings.values()
        for use in reading.uses
        if reading.node in loop.step_of
    )
    return max(lags, default=1)


def origin(start: Node) -> Node:
    """The tensor that an initial state was taken from."""
    return underlying(start.inputs[0] if start.primitive is ops.CARRY and start.inputs else start)
