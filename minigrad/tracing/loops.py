"""The `LOOP` primitive, by which a whole compiled scan is one node of the graph.

A call of a compiled function is such a node too: a loop of one step, which may hold other loops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..autograd import bundles
from ..autograd.core import Node, Primitive, Value, sweep, topological
from ..autograd.passive import PassiveNode, is_worth_keeping
from ..autograd.tensor import Tensor
from .ir import Type


class Expansion(NamedTuple):
    """The explicit graph that a loop stands for."""

    nodes: list[Node]  # in topological order
    outputs: list[Node]  # the node for each of the loop's results


class LoopCall:
    """The one setting of a `LOOP` node, which knows how to run it. The compiler subclasses this."""

    is_function = False  # True for a compiled function, and False for a scan

    def forward(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The results, and after them whatever `backward` will need."""
        raise NotImplementedError

    def backward(self, grads: Any, results: Any, operands: Sequence[np.ndarray]) -> list[Value]:
        """The gradient of each operand, given that of each result. None means no gradient."""
        raise NotImplementedError

    def traced_backward(self, grads: Any, results: Tensor, operands: Any) -> list[Value]:
        """`backward` for symbolic tracing, in which tensors have types but no numbers."""
        raise NotImplementedError

    def expand(self, node: Node) -> Expansion:
        """The explicit graph that does the same work as `node`, the node of the whole loop."""
        raise NotImplementedError

    def through_time(self, node: Node) -> Any:
        """For `history`: an object that gives each step's numbers without expanding, or None."""
        return None


def _forward(*operands: np.ndarray, call: LoopCall) -> np.ndarray:
    return bundles.bundle(call.forward(operands))


def _rule(grads: np.ndarray, results: Value, *operands: Value, call: LoopCall) -> list[Value]:
    if not isinstance(results, Tensor):
        return call.backward(grads, results, operands)
    if isinstance(results.node.value, Type):
        return call.traced_backward(grads, results, operands)
    # Under `create_graph=True` the gradient needs a graph of its own, so sweep the explicit graph.
    nodes, outputs = call.expand(results.node)
    seeds = {node: grad for node, grad in zip(outputs, grads) if grad is not None}
    inputs = [operand.node for operand in operands]
    found = sweep(nodes, seeds, {node for node in inputs if node.requires_grad}, create_graph=True)
    return [found.pop(node, None) for node in inputs]


LOOP = Primitive("loop", _forward, joint_rule=_rule, promotes=False)


def expanded(loop: Node) -> Expansion:
    return loop.params["call"].expand(loop)


def explicit_copy(
    root: Node, expand: Callable[[Node], Expansion | None] = expanded
) -> dict[Node, Node]:
    """Map each node behind `root` to its copy in a graph whose `LOOP` nodes are expanded.

    A loop is left as it is if `expand` gives None for it. The result is empty if the graph has no
    loop. The original graph is not changed.
    """
    order, copies = topological(root), dict[Node, Node]()
    if not any(node.primitive is LOOP for node in order):
        return copies

    def copy(node: Node) -> None:
        inputs = tuple([copies.get(x, x) for x in node.inputs])
        # A loop's output may turn out to be a constant, and a passive node keeps no such inputs.
        if isinstance(node, PassiveNode) and node.primitive:
            is_kept = is_worth_keeping(node.primitive, inputs, node.value, node.scope)
            inputs = inputs if is_kept else ()
        copies[node] = replace(node, inputs=inputs)

    outputs: dict[Node, list[Node]] = {}  # the output nodes of each expanded loop

    def copy_all(nodes: list[Node]) -> None:
        for node in nodes:
            if node in copies or node in outputs:
                continue
            if node.primitive is LOOP and (expansion := expand(node)):
                outputs[node] = expansion.outputs
                copy_all(expansion.nodes)
            elif node.inputs and node.inputs[0] in outputs:  # It takes one of a loop's results.
                copies[node] = copies[outputs[node.inputs[0]][node.params["number"]]]
                copies[node].name = node.name
            else:
                copy(node)

    copy_all(order)
    return copies
