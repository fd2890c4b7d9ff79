"""Finding a model's side inputs: the data that no run reads, but a layer after the runs does."""

from __future__ import annotations

from collections.abc import Iterable

from ..autograd import ops
from ..autograd.core import Node
from .elements import behind, is_parameter, operands, operation, underlying


def side_inputs(nodes: list[Node], after_runs: set[Node], in_steps: Iterable[Node]) -> set[Node]:
    """The side inputs, and what is made of them until they meet a run's outputs.

    A weight matrix multiplies them sooner or later, which tells them from targets.
    """
    before_steps = behind(nodes, in_steps)
    if not before_steps:
        return set()
    before_layers = behind(nodes, {x for node in nodes for x in _layer_inputs(node)})
    found = {x for x in before_layers - before_steps if not x.inputs and _may_be_data(x)}
    for node in nodes:
        if node not in after_runs and not found.isdisjoint(operands(node)):
            found.add(node)
    return found


def _may_be_data(leaf: Node) -> bool:
    return leaf.value.ndim > 0 and not is_parameter(leaf)


def _layer_inputs(node: Node) -> list[Node]:
    """What this node multiplies by a weight matrix, if it is such a product."""
    if operation(node) is ops.AFFINE:
        return [node.inputs[0]]
    if operation(node) is ops.MATMUL:
        left, right = node.inputs
        return [x for x, other in [(left, right), (right, left)] if is_parameter(underlying(other))]
    return []
