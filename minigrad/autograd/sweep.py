"""The reverse sweep: the chain rule, applied to each node from the last to the first."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from . import ops
from .context import context, setting
from .graph import Node, expansions, topological
from .ops.indexing import Patch
from .primitive import Value
from .tensor import Tensor, as_tensor


def sweep(
    seeds: dict[Node, Value], is_target: Callable[[Node], bool], create_graph: bool = False
) -> Iterator[tuple[Node, Value]]:
    """Send gradients back from `seeds`, and yield each target they reach with its gradient.

    Gradients are arrays, which may share memory. With `create_graph` they are tensors, so the
    sweep is itself recorded and can be differentiated.
    """
    order = topological(*seeds)
    targets = set(filter(is_target, order))
    wanted = set(targets)  # the targets, and every node through which a gradient can reach one
    for node in order:
        if not wanted.isdisjoint(node.inputs):
            wanted.add(node)

    totals = Totals(seeds, create_graph)
    for node in reversed(order):  # so each node comes after everything that used it
        grad = totals.pop(node) if node in wanted else None
        if grad is not None:
            if node in targets:
                yield node, grad
            for operand, share in pull_back(node, grad, wanted, create_graph):
                totals.add(operand, share)


def pull_back(
    node: Node, grad: Value, wanted: Container[Node], create_graph: bool = False
) -> Iterator[tuple[Node, Value]]:
    """Apply one node's rules: yield each wanted operand with its share of `grad`."""
    primitive = node.primitive
    if primitive is None or not node.inputs:
        return
    if create_graph:
        values = [Tensor.of(each) for each in (node, *node.inputs)]
    else:
        values = [each.value for each in (node, *node.inputs)]

    if primitive.joint_rule:
        for operand, share in zip(node.inputs, primitive.joint_rule(grad, *values, **node.params)):
            if share is not None and operand in wanted:
                yield operand, _fit(share, operand, node)
    for operand, rule in zip(node.inputs, primitive.rules):
        if rule and operand in wanted and operand.value.dtype.kind == "f":
            yield operand, _fit(rule(grad, *values, **node.params), operand, node)


def _fit(share: Value, operand: Node, node: Node) -> Value:
    """Give a gradient its operand's shape and dtype. Broadcasting is undone here alone."""
    shape, dtype = operand.value.shape, operand.value.dtype
    if share.shape != shape:
        added = len(share.shape) - len(shape)
        sizes = enumerate(zip(shape, share.shape[added:]))
        stretched = tuple(axis for axis, (size, got) in sizes if size != got)
        if added < 0 or any(shape[axis] != 1 for axis in stretched):
            raise ValueError(
                f"A rule of {node.primitive} gave a gradient of shape {share.shape} "
                f"for an input of shape {shape}."
            )
        if added:
            share = ops.sum(share, tuple(range(added)))
        if stretched:
            share = ops.sum(share, stretched, keepdims=True)
    return share if share.dtype == dtype else ops.astype(share, dtype)


class Totals:
    """The gradients in flight. A node that was used several times gets the sum of its shares."""

    def __init__(self, seeds: dict[Node, Value], create_graph: bool) -> None:
        self.sums = dict(seeds)
        self.create_graph = create_graph
        self.private: set[Node] = set()  # sums that nothing else refers to: add to them in place
        self.patches: dict[Node, list[Patch]] = {}  # tensors cannot be patched in place; they wait

    def add(self, node: Node, share: Value) -> None:
        total = self.sums.get(node)
        if type(share) is not Patch:
            if total is None:
                self.sums[node] = share
            elif node in self.private:
                self.sums[node] += share
            else:
                self.sums[node] = total + share
                self.private.add(node)
        elif self.create_graph:
            self.patches.setdefault(node, []).append(share)
        else:
            if node not in self.private or not share.shape:
                total = np.zeros(share.shape, share.dtype) if total is None else np.array(total)
                self.sums[node] = total
                self.private.add(node)
            share.add_to(self.sums[node])

    def pop(self, node: Node) -> Value:
        if node in self.patches:
            self.add(node, ops.indexing.assemble(self.patches.pop(node)))
        return self.sums.pop(node, None)


def backward(output: Tensor, grad: Any = None) -> None:
    """Add the gradient of `output` to `.grad` of the leaves that require one."""
    seed = _seed(output, grad, "backward").numpy()
    if not output.requires_grad:
        raise RuntimeError(
            "backward() found no graph: this tensor was computed under no_grad, or from nothing "
            "that has requires_grad=True."
        )
    found = list(sweep({output.node: seed}, lambda node: node.requires_grad and bool(node.owner)))
    _refuse_stale(node for node, _ in found)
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
    seed = _seed(output, grad, "grad")
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for position, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            raise ValueError(
                f"Input {position} requires no gradient. Make it with "
                "mg.tensor(..., requires_grad=True) before computing the output."
            )
    if not (context.recording or output.requires_grad):
        raise RuntimeError("grad() found no graph: compute the output outside no_grad.")
    if create_graph:
        for node, explicit in expansions(output.node).items():
            node.primitive, node.inputs, node.params = ops.identity, (explicit,), {}

    def identify(node: Node) -> Node:  # a leaf that was written to has had several nodes
        owner = _owner(node)
        return node if owner is None else owner.origin

    sums: dict[Node, Value] = dict.fromkeys(tensor.origin for tensor in tensors)
    seeds = {output.node: seed if create_graph else seed.numpy()}
    with setting("recording", create_graph):
        for node, share in sweep(seeds, lambda node: identify(node) in sums, create_graph):
            _refuse_stale([node])
            total = sums[identify(node)]
            sums[identify(node)] = share if total is None else total + share
    results = ((sums[tensor.origin], tensor) for tensor in tensors)
    return tuple(as_tensor(np.zeros(t.shape, t.dtype) if g is None else g) for g, t in results)


def _owner(node: Node) -> Tensor | None:
    return node.owner() if node.owner else None


def _seed(output: Tensor, grad: Any, caller: str) -> Tensor:
    """The gradient that the sweep starts from: the caller's, or 1 for a scalar."""
    if not isinstance(output, Tensor):
        raise TypeError(f"{caller}() differentiates a Tensor; got {type(output).__name__}.")
    ones = np.ones_like(output.node.value)
    if ones.dtype.kind != "f":
        raise TypeError(f"{caller}() needs a float32 or float64 tensor; got {ones.dtype}.")
    if grad is None and ones.size != 1:
        raise ValueError(
            f"{caller}() needs a scalar; got shape {ones.shape}. Reduce it with .sum() or "
            ".mean(), or pass grad= of that shape."
        )
    seed = as_tensor(ones if grad is None else grad, ones.dtype)
    if seed.shape != ones.shape:
        raise ValueError(f"grad= must have the output's shape {ones.shape}; got {seed.shape}.")
    return seed


def _refuse_stale(nodes: Iterable[Node]) -> None:
    for node in nodes:
        owner = _owner(node)
        if owner is not None and owner.origin.updates != node.updates:
            raise RuntimeError(
                f"{node.name or 'A parameter'} has been stepped since this graph was recorded. "
                "The usual cause is a recurrent state carried over from the last update: detach "
                "it with `state = mg.detach(state)`. Otherwise, run the forward pass again."
            )
