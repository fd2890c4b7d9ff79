"""Sorting a graph's nodes into what the steps view shows: cells, stages and weights.

A *cell* is the part of one step that the new state is computed from. A *stage* is any other box:
an input, a call of a module or a function, a named tensor, or some operations in a row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ...autograd import ops
from ...autograd.graph import Node
from ...autograd.provenance import Call
from ...runs.elements import Labels, is_lookup, is_mask, is_move, operands, operation, underlying
from ...runs.loops import Loop
from ...runs.timeline import MIXED, Timeline


@dataclass(eq=False)
class Stage:
    result: Node
    when: Labels
    call: Call | None = None
    nodes: list[Node] = field(default_factory=list)  # in order, so the result is last


class Stages:
    """The part that each node plays. Moves have none: the arrows pass through them."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.root = timeline, timeline.nodes[-1]
        self.readers: dict[Node, list[Node]] = {node: [] for node in timeline.nodes}
        for node in timeline.nodes:
            for operand in operands(node):
                self.readers[operand].append(node)
        self.starts = {node for loop in timeline.loops for node in loop.initial.values()}
        self.states = {
            node
            for loop in timeline.loops
            for each in loop.states.values()
            for node in each.values()
        }
        self.weights = self._find_weights()
        self.cells = {moment: self._cell(*moment) for moment in timeline.moments}
        self.in_cell = {node for nodes in self.cells.values() for node in nodes}
        self.stage_of: dict[Node, Stage] = {}
        self._group()

    def entries(self, nodes: Iterable[Node]) -> dict[Node, list[Node]]:
        """What some nodes read from elsewhere, each with the first weights that multiply it."""
        found: dict[Node, list[Node]] = {}
        unweighed: dict[Node, list[Node]] = {}  # the entries in a node that no matrix has met yet
        for node in nodes:
            entries: list[Node] = []
            weights: list[Node] = []
            primitive = operation(node)
            for position, operand in enumerate(operands(node)):
                if operand in unweighed:
                    entries += unweighed[operand]
                elif operand not in self.weights or operand in self.starts:
                    found.setdefault(operand, [])
                    entries.append(operand)
                elif primitive not in (ops.add, ops.subtract) and (primitive, position) != (
                    ops.AFFINE,
                    2,
                ):
                    weights += self.weights[operand]
            for entry in entries if weights else ():
                found[entry] += weights
            is_product = weights and primitive in (ops.AFFINE, ops.MATMUL)
            # A long sum would otherwise drag all its terms along, at a cost of T².
            is_long = len(entries) > 32
            # What multiplies a new state is not on the way to that state.
            is_over = is_product or is_long or node in self.states
            unweighed[node] = [] if is_over else list(dict.fromkeys(entries))
        return found

    def _find_weights(self) -> dict[Node, list[Node]]:
        """The weights, and the values made of nothing else, each with the weights in it."""
        timeline = self.timeline
        products = [node for node in timeline.nodes if operation(node) is ops.AFFINE]
        data = {underlying(node.inputs[0]) for node in products}
        matrices = {each for node in products for each in node.inputs[1:]}
        weights: dict[Node, list[Node]] = {}
        for node in timeline.nodes:
            if not node.inputs:
                if node in matrices or (node not in data and self._looks_like_weight(node)):
                    weights[node] = [node]
            elif node.inputs[0] in timeline.place and node.inputs[0] not in weights:
                continue  # the usual case, by far
            elif node is not self.root and node.primitive is not ops.CARRY:
                inside = [weight for each in operands(node) for weight in weights.get(each, ())]
                others = [each for each in operands(node) if each not in weights]
                only_constants = all(not each.inputs and not each.value.ndim for each in others)
                if inside and only_constants and (is_move(node) or node not in timeline.place):
                    weights[node] = list(dict.fromkeys(inside))
        return weights

    def _looks_like_weight(self, leaf: Node) -> bool:
        """A weight is learnt, or named and used by the model; and no step has it to itself."""
        timeline, readers = self.timeline, self.readers[leaf]
        if leaf.value.dtype.kind != "f" or leaf.primitive is ops.detach:
            return False
        if any(is_lookup(each) and each.inputs[0] is leaf for each in readers):
            return True
        when = timeline.when(leaf)
        if not isinstance(when, int) or (when >= 0 and len(timeline.moments[when][0].steps) > 1):
            return False
        in_model = any(each.scope.modules or each.scope.run for each in readers)
        return leaf.requires_grad or bool(leaf.name and in_model)

    def _cell(self, loop: Loop, step: int) -> list[Node]:
        needed = {series[step] for series in loop.states.values() if step in series}
        needed |= {loop.carries[name, step] for name in loop.states if (name, step) in loop.carries}
        for node in reversed(loop.steps[step]):
            if node in needed:
                needed.update(operands(node))
        cell: dict[Node, None] = {}
        for node in loop.steps[step]:
            if node in needed and node.inputs and node in self.readers and node not in self.weights:
                is_own = node in self.states or node.primitive is ops.CARRY or not is_move(node)
                if is_own or any(each in cell for each in operands(node)):
                    cell[node] = None
        return list(cell)

    def _group(self) -> None:
        timeline = self.timeline
        # A module that holds a loop or a cell is not a box; the things in it are.
        opened = {call for loop in timeline.loops for call in loop.run.outer.modules}
        opened |= {call for node in self.in_cell for call in node.scope.modules}
        relevant = self._connected()
        origins = {origin(node) for node in self.starts}
        calls: dict[object, Stage] = {}
        for node in reversed(timeline.nodes):
            if node in self.in_cell or node in self.weights or node not in relevant:
                continue
            call = next((c for c in node.scope.modules if c not in opened), node.scope.function)
            if call and call.is_padding:
                call = None
            stage: Stage | None
            if not node.inputs:
                stage = Stage(node, timeline.when(node)) if self._is_input(node, origins) else None
            elif call:
                key = call, timeline.place.get(node)
                stage = calls.setdefault(key, Stage(node, timeline.when(node), call))
                leaks = any(self.stage_of.get(each) is not stage for each in self.readers[node])
                if node is not stage.result and leaks and not isinstance(stage.when, int):
                    stage.when = MIXED
            elif node.name or node is self.root:
                stage = Stage(node, timeline.when(node))
            elif is_move(node):
                stage = None
            else:
                stage = self._joined(node) or Stage(node, timeline.when(node))
            if stage:
                self.stage_of[node] = stage
        if self.root in self.stage_of and self.root.value.size == 1:
            self.stage_of[self.root].when = MIXED  # a loss belongs to no step
        for node in filter(self.stage_of.__contains__, timeline.nodes):
            self.stage_of[node].nodes.append(node)

    def _joined(self, node: Node) -> Stage | None:
        """The stage that a loose operation is part of: its readers', unless that hides a head."""
        stages = {self.stage_of.get(reader) for reader in self.readers[node]}
        stage = stages.pop()
        if stages or not stage or operation(node) is ops.CONCATENATE:
            return None
        is_loss = stage.result is self.root and self.root.value.size == 1
        if stage.call and not (is_loss and not stage.result.scope.modules):
            return None
        is_alike = not is_loss and np.array_equal(stage.when, self.timeline.when(node))
        has_weights = any(each in self.weights for each in node.inputs)
        return stage if is_alike or not has_weights else None

    def _connected(self) -> set[Node]:
        """All that leads to a cell, and all that is made of that. This leaves out targets."""
        stateless = (loop.step_of for loop in self.timeline.loops if not loop.states)
        before = self.in_cell.union(self.starts, *stateless)
        for node in reversed(self.timeline.nodes):
            if node in before:
                before.update(operands(node))
        after = before - self.weights.keys()
        for node in self.timeline.nodes:
            if not after.isdisjoint(node.inputs):
                after.add(node)
        return before | after

    def _is_input(self, leaf: Node, origins: set[Node]) -> bool:
        """Whether a leaf is data, as opposed to a number, a mask or an initial state."""
        readers = self.readers[leaf]
        if leaf in self.timeline.constants:
            return False
        if leaf.primitive is ops.detach:  # a cut, unless it only fills in for masked elements
            return not all(reader.primitive is ops.WHERE for reader in readers)
        if leaf in origins or all(reader.primitive is ops.CARRY for reader in readers):
            return False
        if leaf.name or leaf.requires_grad:
            return True
        return leaf.value.ndim > 0 and not all(is_mask(leaf, reader) for reader in readers)


def origin(start: Node) -> Node:
    """The tensor that an initial state was taken from."""
    return underlying(start.inputs[0] if start.primitive is ops.CARRY and start.inputs else start)
