"""The reverse sweep: the chain rule, applied to each node from the last to the first."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from . import ops
from .context import setting
from .graph import Node, expansions, topological
from .primitive import Value
from .tensor import Tensor, as_tensor
from .totals import Totals

_accumulating = threading.Lock()  # two threads may add to one `.grad`


def sweep(
    seeds: dict[Node, Value], is_target: Callable[[Node], object], create_graph: bool = False
) -> Iterator[tuple[Node, Value]]:
    """Send gradients back from `seeds`, and yield each target they reach with its gradient.

    Gradients are arrays, which may share memory. With `create_graph` they are tensors, so the
    sweep is itself recorded and can be differentiated.
    """
    order = topological(*seeds)
    targets = set(filter(is_target, order))
    wanted = set(targets)  # the targets, and every node through which a gradient can reach one
    for node in order:
        if not wanted.isdisjoint(node.inputs) and node.value.dtype.kind == "f":
            wanted.add(node)

    totals = Totals(seeds)
    for node in reversed(order):  # so each node comes after everything that used it
        grad = totals.pop(node)
        if grad is not None:
            if node in targets:
                yield node, grad
            if node.inputs:
                pull_back(node, grad, wanted, totals, create_graph)


def pull_back(
    node: Node, grad: Value, wanted: Container[Node], totals: Totals, create_graph: bool = False
) -> None:
    """Apply one node's rules, and add each wanted operand's share of `grad` to its total."""
    primitive: Any = node.primitive
    args = [grad]
    for each in (node, *node.inputs):
        args.append(Tensor.of(each) if create_graph else each.value)

    if primitive.joint_rule:
        for operand, share in zip(node.inputs, primitive.joint_rule(*args, **node.params)):
            if operand in wanted and share is not None:
                totals.add(operand, share)
    else:
        for operand, rule in zip(node.inputs, primitive.rules):
            if operand in wanted and rule:
                totals.add(operand, rule(*args, **node.params))


def backward(output: Tensor, grad: Any = None) -> None:
    """Add the gradient of `output` to `.grad` of the leaves that require one."""
    seed = _seed(output, grad, "backward")
    if not output.requires_grad:
        raise RuntimeError(
            "backward() found no graph: this tensor was computed under no_grad, or from nothing "
            "that has requires_grad=True."
        )
    found = list(sweep({output.node: seed}, attrgetter("owner")))
    _refuse_stale(node for node, _ in found)
    with _accumulating:
        for node, share in found:
            tensor = _owner(node)
            if tensor is not None and tensor.requires_grad:
                total = share if tensor.grad is None else tensor.grad + share
                tensor._grad = np.array(total, tensor.dtype, order="C")


def grad(
    output: Tensor, inputs: Tensor | Iterable[Tensor], grad: Any = None, create_graph: bool = False
) -> tuple[Tensor, ...]:
    """The gradient of `output` by each of `inputs`, which may be leaves or computed tensors.

    No `.grad` changes. With `create_graph=True` the results can be differentiated in turn.
    """
    seed = _seed(output, grad, "grad", create_graph)
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for position, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            raise ValueError(
                f"Input {position} requires no gradient. Make it with "
                "mg.tensor(..., requires_grad=True) before computing the output."
            )
    if output.node.unrecorded:
        raise RuntimeError(
            "grad() found no graph. Compute the output outside no_grad; if it is itself a "
            "gradient, take that one with create_graph=True."
        )
    if create_graph:  # a node that stands for a whole loop gives way to the loop's own nodes
        for node, explicit in expansions(output.node).items():
            node.primitive, node.inputs, node.params = ops.identity, (explicit,), {}

    def identify(node: Node) -> Node:  # a leaf that was written to has had several nodes
        owner = _owner(node)
        return node if owner is None else owner.origin

    sums: dict[Node, Value] = dict.fromkeys(tensor.origin for tensor in tensors)
    seeds = {output.node: seed}
    with setting("recording", create_graph):
        for node, share in sweep(seeds, lambda node: identify(node) in sums, create_graph):
            _refuse_stale([node])
            total = sums[identify(node)]
            sums[identify(node)] = share if total is None else total + share
    results = []
    for tensor in tensors:
        total = sums[tensor.origin]
        node = as_tensor(np.zeros_like(tensor.node.value) if total is None else total).node
        node.unrecorded = total is not None and not create_graph
        results.append(Tensor.of(node))
    return tuple(results)


def _owner(node: Node) -> Tensor | None:
    return node.owner() if node.owner else None


def _seed(output: Tensor, grad: Any, caller: str, create_graph: bool = False) -> Value:
    """The gradient that the sweep starts from: the caller's, or 1 for a scalar."""
    if not isinstance(output, Tensor):
        raise TypeError(f"{caller}() differentiates a Tensor; got {type(output).__name__}.")
    value = np.asarray(output.node.value)
    shape, dtype = value.shape, value.dtype
    if dtype.kind != "f":
        raise TypeError(f"{caller}() needs a float32 or float64 tensor; got {dtype}.")
    if grad is None:
        if value.size != 1:
            raise ValueError(
                f"{caller}() needs a scalar; got shape {shape}. Reduce it with .sum() or "
                ".mean(), or pass grad= of that shape."
            )
        one = np.array(1, dtype, ndmin=len(shape))
        return Tensor(one) if create_graph else one
    seed = as_tensor(grad, dtype)
    if seed.shape != shape:
        raise ValueError(f"grad= must have the output's shape {shape}; got {seed.shape}.")
    return seed if create_graph else seed.numpy()


def _refuse_stale(nodes: Iterable[Node]) -> None:
    for node in nodes:
        owner = _owner(node)
        if owner is not None and owner.origin.updates != node.updates:
            raise RuntimeError(
                f"{node.name or 'A parameter'} has been stepped since this graph was recorded. "
                "The usual cause is a recurrent state carried over from the last update: detach "
                "it with `state = mg.detach(state)`. Otherwise, run the forward pass again."
            )
