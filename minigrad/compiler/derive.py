"""From a trace to loops. The backward step is the engine's own reverse sweep, recorded."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ..autograd import ops
from ..autograd.custom import CustomPrimitive
from ..autograd.graph import Node, topological
from ..autograd.primitive import Primitive
from ..autograd.sweep import sweep
from ..autograd.tensor import Tensor
from .loop import Loop, building
from .symbol import Symbol
from .tracing import Operation, Trace


@dataclass
class Wiring:
    """Where a backward loop's values come from and go. Numbers are positions in the trace."""

    fixed: list[int]  # it reads these fixed values,
    saved: list[int]  # and these of each step;
    ys: list[int]  # it takes the gradients of these outputs, counted among the outputs,
    states: list[int]  # carries those of these states, counted among the states,
    xs: list[int]  # and gives those of these inputs
    captured: list[int]  # and of these fixed values.


class Step:
    """The part of a trace that varies with time, as a graph of its own on sample values."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes: list[Node] = []
        self.varies = [type(node.value) is Symbol for node in trace.nodes]
        for traced, entry, sample in zip(trace.nodes, trace.entries, trace.samples()):
            node = Node(sample, name=traced.name)
            if type(traced.value) is Symbol and isinstance(entry, Operation):
                inputs = tuple(self.nodes[position] for position in entry.operands)
                if not entry.recording:
                    inputs = tuple(Node(each.value, ops.detach, (each,)) for each in inputs)
                node = Node(sample, _opaque(entry.primitive), inputs, entry.params, name=node.name)
            self.nodes.append(node)

        count = len(trace.xs)
        self.xs, self.state = self.nodes[:count], self.nodes[count : count + len(trace.state)]
        for number, node in enumerate(self.xs):
            node.name = node.name or f"x{number or ''}"
        for node, name in zip(self.state, trace.run.state_names):
            node.name = f"{name}_before"
        used = set(topological(*self._at(trace.ys + trace.next)))
        self.fixed = [i for i, node in enumerate(self.nodes) if node in used and not self.varies[i]]

    def _at(self, positions: list[int]) -> list[Node]:
        return [self.nodes[position] for position in positions]

    def forward(self, saved: list[int]) -> Loop:
        """The forward loop, which stacks the outputs and then the `saved` values."""
        next_state, stacked = self._at(self.trace.next), self._at(self.trace.ys + saved)
        return Loop(self._at(self.fixed), self.xs, self.state, next_state, stacked)

    def backward(self, seeded: Collection[int]) -> tuple[Loop, Wiring]:
        """The backward loop, given which of the outputs and final states have a gradient.

        The others get none, rather than zeros: 0 × inf would be NaN where the explicit graph has
        nothing at all.
        """
        trace, count = self.trace, len(self.trace.ys)
        inputs = [i for i, x in enumerate(trace.xs) if x.requires_grad]
        captured = [i for i in self.fixed if trace.nodes[i].requires_grad]
        targets = {*self._at(inputs + captured), *(x for x in self.state if _is_float(x))}
        ys = sorted(i for i in seeded if i < count)
        states = sorted(i - count for i in seeded if i >= count)
        while True:  # a state that a gradient reaches hands it on to the step before
            ends = self._at([trace.ys[i] for i in ys] + [trace.next[i] for i in states])
            incoming, grads = _differentiate(ends, targets)
            reached = [i for i, node in enumerate(self.state) if i in states or node in grads]
            if reached == states:
                break
            states = reached

        inputs, captured = (
            [i for i in group if self.nodes[i] in grads] for group in (inputs, captured)
        )
        outgoing = [
            grads.get(x) or Node(np.zeros_like(x.value)) for x in (self.state[i] for i in states)
        ]
        stacked, summed = ([grads[x] for x in self._at(group)] for group in (inputs, captured))
        loop = Loop([], incoming[: len(ys)], incoming[len(ys) :], outgoing, stacked, summed)
        loop, read = self._cut_off(loop)
        fixed, saved = ([i for i in read if self.varies[i] == flag] for flag in (False, True))
        loop.fixed = [read[i] for i in fixed]
        loop.sequences = [read[i] for i in saved] + loop.sequences
        return loop, Wiring(fixed, saved, ys, states, inputs, captured)

    def _cut_off(self, loop: Loop) -> tuple[Loop, dict[int, Node]]:
        """Give the backward graph a leaf of its own for each forward value that it reads."""
        positions = {node: position for position, node in enumerate(self.nodes)}
        leaves: dict[int, Node] = {}
        forward = set(topological(*self.nodes))
        for node in topological(*loop.outputs):
            if node not in forward:
                inputs = []
                for each in node.inputs:
                    if each in positions:  # made earlier than the node, to keep the order
                        each = leaves.setdefault(positions[each], replace(each, inputs=()))
                    inputs.append(each)
                node.inputs = tuple(inputs)
        read = set(topological(*loop.outputs))
        return loop, {
            position: leaves[position] for position in sorted(leaves) if leaves[position] in read
        }


def _is_float(node: Node) -> bool:
    return node.value.dtype.kind == "f"


def _differentiate(ends: list[Node], targets: set[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """Leaves for the gradients of `ends`, and the targets' gradients as graphs on those leaves."""
    incoming = [Node(np.ones_like(end.value), name=f"d_{end.name or 'y'}") for end in ends]
    with building():
        seeds: dict[Node, Tensor] = {}
        for end, grad in zip(ends, map(Tensor.of, incoming)):
            seeds[end] = seeds[end] + grad if end in seeds else grad
        found = sweep(seeds, targets.__contains__, create_graph=True)
        return incoming, {node: grad.node for node, grad in found}


def _opaque(primitive: Primitive) -> Primitive:
    """A user's rules are not traced but called at each step, so any NumPy code will do in them."""
    if not isinstance(primitive, CustomPrimitive):
        return primitive

    def called(rule: CustomPrimitive, *args: Tensor, **params: object) -> Tensor:
        return rule.apply(args, params)

    rules = [
        rule
        and functools.partial(
            called, CustomPrimitive(f"{primitive.name}_rule", rule, promotes=False)
        )
        for rule in primitive.rules
    ]
    return replace(primitive, rules=tuple(rules))
