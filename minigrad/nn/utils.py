"""Gradient clipping, padding sequences into a batch, and calling a module with other weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..autograd import ops
from ..autograd.listening import listener
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, TensorLike, as_tensor
from ..signals import uninterrupted
from .buffers import GONE, Buffer, replace_buffers
from .module import Module, Parameter, every_buffer, every_name

__all__ = ["clip_grad_norm_", "functional_call", "pad_sequence"]

ORDINARY = 1e20  # Between this and its inverse, float32 is far from overflow and underflow.
PART = 1 << 13  # Squares are summed in parts of this size, as a longer float32 sum loses digits.


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients so that their joint norm is at most `max_norm`; return the norm before.

    Call it between `backward()` and `step()`. A gradient that holds NaN or infinity raises
    FloatingPointError, and nothing is changed then.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be positive; got {max_norm}.")
    tensors = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    if not tensors:
        raise ValueError(
            "clip_grad_norm_ got no parameters. An iterator runs out after one use: call "
            "model.parameters() again."
        )
    return listener().on_training("clip", _clip, list(tensors), max_norm)


def _clip(tensors: list[Tensor], max_norm: float) -> float:
    grads = [(tensor.name, tensor.grad) for tensor in tensors if tensor.grad is not None]
    total = math.hypot(*(_norm(grad, name) for name, grad in grads))
    if total > max_norm:
        scale = max_norm / total
        with uninterrupted(), np.errstate(under="ignore"):  # all of them, or none
            for _, grad in grads:
                grad *= scale if scale > 1 / ORDINARY else np.float64(scale)
    return total


def _norm(grad: np.ndarray, name: str | None) -> float:
    if grad.size <= PART:
        squares = float(np.vdot(grad, grad))
    else:
        parts = np.split(grad.reshape(-1), range(PART, grad.size, PART))
        squares = sum([float(np.vdot(part, part)) for part in parts])
    if 1 / ORDINARY < squares < ORDINARY:
        return math.sqrt(squares)
    peak = float(np.abs(grad).max(initial=0))
    if not math.isfinite(peak):
        raise FloatingPointError(
            f"The gradient of {name or 'a parameter'} holds NaN or infinity, which clipping cannot "
            "cure. Check the inputs and the loss, or lower the learning rate."
        )
    if peak == 0:
        return 0.0
    return peak * math.sqrt(np.square(grad / peak).sum())  # squares alone could overflow


def pad_sequence(
    sequences: Iterable[ArrayLike], batch_first: bool = False, padding_value: float = 0
) -> tuple[Tensor, np.ndarray]:
    """Pad sequences of shape (length, ...) at the end; return the batch and the lengths.

    The batch is (time, batch, ...), or (batch, time, ...) if `batch_first`. A dtype too small for
    `padding_value` is widened, to int64 or to float32.
    """
    tensors = [as_tensor(sequence) for sequence in sequences]
    filled = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors  # [] fits any batch
    if len({tensor.shape[1:] for tensor in filled}) != 1 or not all(each.ndim for each in filled):
        raise ValueError(
            "pad_sequence needs one or more sequences that differ only in the length of axis 0; "
            f"got shapes {sorted({tensor.shape for tensor in tensors})[:8]}."
        )
    lengths = np.array([len(tensor) for tensor in tensors])
    joined = ops.concatenate(filled)
    joined = as_tensor(joined, _dtype_that_holds(padding_value, joined.dtype))
    padding = np.full((1, *joined.shape[1:]), padding_value, joined.dtype)
    # Gather the batch from the joined sequences. Padded places all read one extra row at the end.
    steps = np.arange(lengths.max())[:, None]
    rows = np.where(steps < lengths, lengths.cumsum() - lengths + steps, len(joined))
    return ops.concatenate([joined, padding])[rows.T if batch_first else rows], lengths


def _dtype_that_holds(padding: float, own: np.dtype) -> np.dtype:
    padding = np.array(padding).item()  # Python's numbers compare exactly
    is_float = own.kind == "f"
    for dtype in own, np.dtype(np.float32 if is_float else np.int64):
        with np.errstate(all="ignore"):
            stored = np.array(padding).astype(dtype).item()
        is_near = is_float and (math.isclose(stored, padding, rel_tol=1e-3) or math.isnan(padding))
        if np.can_cast(own, dtype) and (stored == padding or is_near):
            return dtype
    raise ValueError(
        f"Sequences of {own} cannot be padded with {padding}. Choose another padding_value, or "
        "convert them with .astype('float64')."
    )


def functional_call(
    module: Module,
    parameters: Mapping[str, TensorLike],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call a module with these tensors in place of the parameters and buffers of their names.

    The tensors may be computed, and the gradient goes on through them, as weight dropping and
    meta-learning need. Tied parameters stay tied. `args` is a tuple, or else the one argument. The
    module is changed for the length of the call, so no other thread may use it meanwhile.
    """
    own = dict(every_name(module))
    given: dict[Parameter, str] = {}  # the first name under which each parameter was given
    buffers = {name: each for name, each in every_buffer(module) if each.value is not GONE}
    nodes, replacements = {}, _given_buffers(buffers, parameters)
    for name, value in parameters.items():
        if name not in own and name in buffers:
            continue
        if name not in own:
            raise ValueError(f"{type(module).__name__} has no {name!r}; it has {[*own, *buffers]}.")
        parameter = own[name]
        first_name = given.setdefault(parameter, name)
        if parameters[first_name] is not value:
            raise ValueError(f"{name} is tied to {first_name}. Give only one of them.")
        nodes[parameter] = node = as_tensor(value, parameter.dtype).node
        if node.value.shape != parameter.node.value.shape:
            raise ValueError(f"{name} has shape {parameter.shape}; got {node.value.shape}.")

    # For the length of the call, each parameter is a handle on the given tensor's node.
    with ExitStack() as settings:
        for parameter, node in nodes.items():
            settings.enter_context(Setting(parameter, "_buffer", None))
            settings.enter_context(Setting(parameter, "_node", node))
        for buffer, _ in replacements:  # Each attribute gets its present value back afterwards.
            holder, attribute = buffer.module, buffer.path[0]
            settings.enter_context(Setting(holder, attribute, getattr(holder, attribute)))
        replace_buffers(replacements)
        return module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))


def _given_buffers(
    buffers: dict[str, Buffer], given: Mapping[str, TensorLike]
) -> list[tuple[Buffer, Tensor]]:
    """The tensor to stand for each buffer that is named, or is tied to one that is."""
    by_tensor = {id(buffers[name].value): given[name] for name in given if name in buffers}
    return [
        (buffer, as_tensor(given.get(name, by_tensor[id(buffer.value)]), buffer.float_dtype))
        for name, buffer in buffers.items()
        if name in given or (isinstance(buffer.value, Tensor) and id(buffer.value) in by_tensor)
    ]
