"""`grad`, `jacobian` and `jvp`: the reverse sweep, with tensors as results and no `.grad` set."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .batching import for_each_seed, has_opaque_rules, placeholder, unit_arrays
from .core import Node, Value, mode, sweep, topological
from .listening import listener
from .passive import PassiveNode
from .setting import Setting
from .tensor import Tensor, TensorLike, as_tensor, need_floats, seed_for
from .versions import Lineage, Version, first_serial, owner, refuse_stale, was_frozen_in


def grad(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    grad: ArrayLike | None = None,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """A tuple with the gradient of `output` with respect to each of `inputs`.

    The inputs may be leaves or computed tensors. No `.grad` changes, and an unused leaf gets zeros.
    `grad` is the gradient to start from, which is needed unless `output` has one element. With
    `create_graph=True` the results can be differentiated in turn.

    Inside a step or a module's `forward`, an input may be any float tensor. If it requires no
    gradient, work that was done on it outside any step or module may count as a constant.
    """
    seed = seed_for(output, grad, "grad")
    root, tensors = output.node, _checked_inputs(inputs)
    origins = [tensor.origin for tensor in tensors]
    is_traced = listener().on_gradient(origins)
    order = _graph_since(root, origins)
    _need_graph(order, origins)

    # A tensor that has been written to has several nodes, whose gradients are added together.
    sums: dict[Lineage | Node, Value] = dict.fromkeys(map(owner, origins))
    targets = {x for x in order if owner(x) in sums and (x.requires_grad or x in origins)}
    as_tensors = create_graph or is_traced
    with Setting(mode, "recording", create_graph):
        found = sweep(order, {root: seed if as_tensors else seed.node.value}, targets, as_tensors)
        refuse_stale(found)
        for node, contribution in found.items():
            total = sums[owner(node)]
            sums[owner(node)] = contribution if total is None else total + contribution
        return tuple(
            _result(position, origin, sums[owner(origin)], order)
            for position, origin in enumerate(origins)
        )


def jacobian(
    output: Tensor, inputs: Tensor | Iterable[Tensor], create_graph: bool = False
) -> tuple[Tensor, ...]:
    """A tuple with the derivative of `output` with respect to each of `inputs`.

    Each has the shape `output.shape + input.shape`. It costs a reverse sweep for each element of
    `output`, and otherwise works as `grad` does.
    """
    need_floats(output, "jacobian")
    tensors = _checked_inputs(inputs)
    one_by_one = has_opaque_rules(_graph_since(output.node, [each.origin for each in tensors]))
    as_tensors = create_graph or mode.tracer is not None

    def pull(seed: Value) -> list[Value]:
        found = grad(output, tensors, seed, create_graph=mode.recording)
        return [each if isinstance(seed, Tensor) else each.node.value for each in found]

    with Setting(mode, "recording", create_graph):
        rows = for_each_seed(pull, unit_arrays(output), one_by_one, as_tensors)
        shaped = [each.reshape(output.shape + x.shape) for each, x in zip(rows, tensors)]
        return tuple(map(_as_result, shaped))


def jvp(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    tangents: TensorLike | Iterable[TensorLike],
    create_graph: bool = False,
) -> Tensor:
    """How `output` changes as the inputs move along their tangents: J v, without forming J.

    Each tangent has the shape of its input, and the result has the shape of `output`.

    A sweep from a seed u gives Jᵀu. So v · Jᵀu is linear in u, and its gradient by u is J v.
    """
    need_floats(output, "jvp")
    tensors = _checked_inputs(inputs)
    given: Any = tangents
    if isinstance(tangents, Tensor | np.ndarray) or not isinstance(tangents, Iterable):
        given = [tangents]
    with Setting(mode, "recording", True):
        directions = [as_tensor(each, output.dtype) for each in given]
        shapes = [each.shape for each in tensors], [each.shape for each in directions]
        if shapes[0] != shapes[1] or not tensors:
            raise ValueError(
                "jvp needs a tangent for each input, in its shape: one array or tensor, or a list "
                f"of them. The inputs have shapes {shapes[0]}, and the tangents {shapes[1]}."
            )
        seed = placeholder(output.shape, output.dtype)
        pulled = grad(output, tensors, seed, create_graph=True)
        product = sum((each * direction).sum() for each, direction in zip(pulled, directions))
    return grad(as_tensor(product), seed, create_graph=create_graph)[0]


def _checked_inputs(inputs: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """The inputs as a list of float tensors, each of which must require a gradient.

    Inside a step or a module they need not, because all operations are recorded there anyway. So a
    step can differentiate by its state whether it is being trained or not.
    """
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    records_all = mode.scope.step is not None or bool(mode.scope.modules)
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor | np.ndarray):
            raise TypeError(
                f"Input {position} is a {type(tensor).__name__}. Pass a tensor or a list of "
                "them; of a dict, pass the values()."
            )
        is_float = isinstance(tensor, Tensor) and tensor.dtype.kind == "f"
        if not (is_float and (tensor.node.requires_grad or records_all)):
            raise ValueError(
                f"Input {position} requires no gradient. Make it with "
                "mg.tensor(..., requires_grad=True) before computing the output."
            )
    return tensors


def _graph_since(root: Node, origins: list[Node]) -> list[Node]:
    """The nodes behind `root` that were made since the earliest input, in order.

    Earlier nodes cannot depend on the inputs, and in a loop they are most of the graph.
    """
    return topological(root, after=min(map(first_serial, origins), default=root.serial) - 1)


def _need_graph(order: list[Node], origins: list[Node]) -> None:
    """Raise an error if some of the graph between the inputs and the output was not kept."""
    root = order[-1]
    are_trained = all(node.requires_grad for node in origins)
    cuts = (isinstance(x, PassiveNode) and x.is_cut and x not in origins for x in order)
    if not are_trained and any(cuts):
        raise RuntimeError(
            "grad() needs the whole graph, and this one was cut, since nothing in it requires a "
            "gradient. Run the model under no_grad, and take the gradient under enable_grad."
        )
    if isinstance(root, PassiveNode) and (root.is_unrecorded if are_trained else not root.inputs):
        raise RuntimeError(
            "grad() found no graph. Compute the output outside no_grad, or under enable_grad; if "
            "it is itself a gradient, take that one with create_graph=True."
        )


def _result(position: int, origin: Node, total: Value, order: list[Node]) -> Tensor:
    """What `grad` returns for one input, whose `total` is None if no gradient reached it.

    Only an unused leaf gets zeros. Other cases raise an error, since zeros that come from a mistake
    would look like a vanished gradient.
    """
    lineage = origin.lineage if isinstance(origin, Version) and origin.requires_grad else None
    if lineage and was_frozen_in(order, lineage, total is not None):
        raise ValueError(
            f"Input {position} came to require a gradient after the forward pass began. Set "
            "requires_grad first, or detach what was computed from it before."
        )
    if total is None:
        zeros = np.zeros_like(origin.value)
        if origin.inputs or not origin.requires_grad:
            raise ValueError(
                f"No gradient of the output reaches input {position}, a computed tensor. Each "
                "`outputs[t]` or `h.T` is a new tensor: keep the very one that the output was "
                "computed from. For the gradient at each step of a run, use mg.history."
            )
        return Tensor(zeros)
    return _as_result(total)


def _as_result(total: Value) -> Tensor:
    if isinstance(total, Tensor):
        return +total  # a node of its own, since two inputs may have got the very same tensor
    return Tensor.of(PassiveNode(np.array(total), is_unrecorded=True))
