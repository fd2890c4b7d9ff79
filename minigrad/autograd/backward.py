"""The reverse sweep: the chain rule, applied to each node from the last to the first."""

from __future__ import annotations

import threading
from collections.abc import Collection, Container, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import ops
from .deferred import Deferred, pile_up
from .graph import Node, topological
from .idle import Idle
from .mode import mode
from .primitive import Value
from .promotion import DISCRETE
from .setting import Setting
from .tensor import Tensor, as_tensor, retained
from .versions import Lineage, Version, owner, refuse_stale, was_frozen_in

Gradients = dict[Node, Value]

_accumulating = threading.Lock()  # two threads may add to one `.grad`


def sweep(
    order: list[Node],
    seeds: Gradients,
    targets: Collection[Node],
    create_graph: bool = False,
    wanted: Container[Node] | None = None,
) -> Gradients:
    """Send gradients back from `seeds` through the nodes in `order`, to the targets they reach.

    Gradients are arrays, which may share memory. With `create_graph` they are tensors, so the
    sweep is itself recorded and can be differentiated.
    """
    wanted = wanted or reaching(targets, order)  # the nodes that are worth a gradient
    totals, found = dict(seeds), {}
    for node in reversed(order):  # so each node comes after everything that used it
        grad = totals.pop(node, None)
        if grad is not None:
            if grad.shape != node.value.shape or grad.dtype is not node.value.dtype:
                grad = fit(grad, node)
            if node in targets:
                found[node] = grad
            if node.inputs:
                pull_back(node, grad, wanted, totals, create_graph)
    for node in totals.keys() & targets:  # if `order` is only the later part of a graph
        found[node] = fit(totals[node], node)
    return found


def reaching(targets: Iterable[Node], order: list[Node]) -> set[Node]:
    """The targets, and every node through which a gradient can reach one."""
    wanted = set(targets)
    for node in order:
        if not wanted.isdisjoint(node.inputs) and node.value.dtype.kind not in DISCRETE:
            wanted.add(node)
    return wanted


def pull_back(
    node: Node, grad: Value, wanted: Container[Node], totals: Gradients, create_graph: bool = False
) -> None:
    """Apply one node's rules, and add each wanted operand's share of `grad` to its total."""
    primitive = node.primitive
    assert primitive
    if create_graph:
        args = [grad, Tensor.of(node), *map(Tensor.of, node.inputs)]
    else:
        args = [grad, node.value]
        for operand in node.inputs:
            args.append(operand.value)

    if primitive.joint_rule:
        for operand, share in zip(node.inputs, primitive.joint_rule(*args, **node.params)):
            if operand in wanted and share is not None:
                add_share(totals, operand, share)
    for operand, rule in zip(node.inputs, primitive.rules):
        if operand in wanted and rule:
            add_share(totals, operand, rule(*args, **node.params))


def add_share(totals: Gradients, node: Node, share: Value) -> None:
    """A node that was used several times gets the sum of its shares."""
    total = totals.get(node)
    if total is None:
        totals[node] = share
    elif isinstance(share, Deferred):
        totals[node] = pile_up(
            total if isinstance(total, Deferred) else fit(total, node), share, node
        )
    elif isinstance(total, Deferred):
        totals[node] = pile_up(total, fit(share, node), node)
    elif total.shape == share.shape:
        totals[node] = total + share
    else:
        totals[node] = fit(total, node) + fit(share, node)


def fit(grad: Value, node: Node) -> Value:
    """Give a gradient its node's shape and dtype. Broadcasting is undone here alone."""
    if isinstance(grad, Deferred):
        grad = grad.worked_out()
    value = node.value
    if grad.shape != value.shape:
        if added := tuple(range(grad.ndim - value.ndim)):
            grad = ops.sum(grad, added)
        if stretched := tuple(i for i, size in enumerate(value.shape) if size != grad.shape[i]):
            grad = ops.sum(grad, stretched, keepdims=True)
    return grad if grad.dtype == value.dtype else grad.astype(value.dtype)


def backward(output: Tensor, grad: ArrayLike | None = None) -> None:
    """Add the gradient of `output` to `.grad` of the leaves that require one."""
    root, seed = _seed(output, grad, "backward")
    if not root.requires_grad:
        raise RuntimeError(
            "backward() found no graph: this tensor was computed under no_grad, from a gradient "
            "taken without create_graph=True, or from nothing that has requires_grad=True."
        )
    order = [node for node in topological(root) if node.requires_grad]
    tensors: dict[Node, Tensor | None] = {}  # None for a tensor that no one has any more
    if retained:
        tensors = {node: retained.get(node) for node in order if node in retained}
    for node in order:
        if isinstance(node, Version):  # a leaf, which knows its tensor
            tensors[node] = node.lineage.tensor()
    found = sweep(order, {root: seed}, tensors.keys(), wanted=set(order))
    refuse_stale(found)
    with _accumulating:
        for node, share in found.items():
            tensor = tensors[node]
            if tensor is not None and tensor._node.requires_grad:
                total = share if tensor._grad is None else tensor._grad + share
                tensor._grad = np.array(total, tensor._node.value.dtype, order="C")


def grad(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    grad: ArrayLike | None = None,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradient of `output` by each of `inputs`, which may be leaves or computed tensors.

    No `.grad` changes. With `create_graph=True` the results can be differentiated in turn.
    """
    root, seed = _seed(output, grad, "grad", create_graph)
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor | np.ndarray):
            raise TypeError(
                f"Input {position} is a {type(tensor).__name__}. grad takes a tensor or a list of "
                "them; of a dict, pass the values()."
            )
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            raise ValueError(
                f"Input {position} requires no gradient. Make it with "
                "mg.tensor(..., requires_grad=True) before computing the output."
            )
    if isinstance(root, Idle) and root.is_unrecorded:
        raise RuntimeError(
            "grad() found no graph. Compute the output outside no_grad; if it is itself a "
            "gradient, take that one with create_graph=True."
        )

    order = topological(root)
    sums: dict[Lineage | Node, Value] = dict.fromkeys(owner(tensor.origin) for tensor in tensors)
    targets = {node for node in order if node.requires_grad and owner(node) in sums}
    with Setting(mode, "recording", create_graph):
        found = sweep(order, {root: seed}, targets, create_graph)
        refuse_stale(found)
        for node, share in found.items():
            total = sums[owner(node)]
            sums[owner(node)] = share if total is None else total + share
        return tuple(
            _result(position, tensor, sums[owner(tensor.origin)], order)
            for position, tensor in enumerate(tensors)
        )


def _result(position: int, tensor: Tensor, total: Value, order: list[Node]) -> Tensor:
    """What `grad` gives for one input. Zeros by mistake would pass for a vanished gradient."""
    origin = tensor.origin
    if isinstance(origin, Version) and was_frozen_in(order, origin.lineage, total is not None):
        raise ValueError(
            f"Input {position} came to require a gradient after the forward pass began. Set "
            "requires_grad first, or detach what was computed from it before."
        )
    if total is None:
        zeros = np.zeros_like(origin.value)
        if origin.inputs:
            raise ValueError(
                f"No gradient of the output reaches input {position}, a computed tensor. Each "
                "`outputs[t]` or `h.T` is a new tensor: keep the very one that the output was "
                "computed from. For the gradient at each step of a run, use mg.history."
            )
        return Tensor(zeros)
    if isinstance(total, Tensor):
        return +total  # a node of its own, since two inputs may have got the very same share
    return Tensor.of(Idle(np.array(total), is_unrecorded=True))


def _seed(output: Tensor, grad: Any, caller: str, create_graph: bool = False) -> tuple[Node, Value]:
    """Where the sweep starts, and with which gradient: the caller's, or 1 for a scalar."""
    if not isinstance(output, Tensor):
        raise TypeError(f"{caller}() differentiates a Tensor; got {type(output).__name__}.")
    root = output.node
    value = np.asarray(root.value)
    if value.dtype.kind != "f":
        raise TypeError(f"{caller}() needs a float32 or float64 tensor; got {value.dtype}.")
    if grad is None:
        if value.size != 1:
            raise ValueError(
                f"{caller}() needs a scalar; got shape {value.shape}. Reduce it with .sum() or "
                ".mean(), or pass grad= of that shape."
            )
        one = np.array(1, value.dtype, ndmin=value.ndim)
        return root, Tensor(one) if create_graph else one
    seed = as_tensor(grad, value.dtype)
    if seed.shape != value.shape:
        raise ValueError(f"grad= must have the output's shape {value.shape}; got {seed.shape}.")
    return root, seed if create_graph else seed.numpy()
