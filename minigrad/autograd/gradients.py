"""`mg.grad`: the reverse sweep, with its results as tensors and no change to any `.grad`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from .core import Node, Value, mode, sweep, topological
from .listening import listener
from .passive import PassiveNode
from .setting import Setting
from .tensor import Tensor, seed_for
from .versions import Lineage, Version, owner, refuse_stale, was_frozen_in


def grad(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    grad: ArrayLike | None = None,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradient of `output` by each of `inputs`, which may be leaves or computed tensors.

    No `.grad` changes. With `create_graph=True` the results can be differentiated in turn.
    """
    listener().on_untraceable("takes a gradient with mg.grad")
    seed = seed_for(output, grad, "grad")
    root = output.node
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
    if isinstance(root, PassiveNode) and root.is_unrecorded:
        raise RuntimeError(
            "grad() found no graph. Compute the output outside no_grad; if it is itself a "
            "gradient, take that one with create_graph=True."
        )

    order = topological(root)
    sums: dict[Lineage | Node, Value] = dict.fromkeys(owner(tensor.origin) for tensor in tensors)
    targets = {node for node in order if node.requires_grad and owner(node) in sums}
    with Setting(mode, "recording", create_graph):
        found = sweep(
            order, {root: seed if create_graph else seed.node.value}, targets, create_graph
        )
        refuse_stale(found)
        for node, contribution in found.items():
            total = sums[owner(node)]
            sums[owner(node)] = contribution if total is None else total + contribution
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
        return +total  # a node of its own, since two inputs may have got the very same tensor
    return Tensor.of(PassiveNode(np.array(total), is_unrecorded=True))
