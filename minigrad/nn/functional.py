"""Losses, and the functions behind the layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from .. import backends
from ..autograd import hints, ops
from ..autograd.core import apply
from ..autograd.creation import draw
from ..autograd.listening import listener
from ..autograd.provenance import composite, guard, piecewise
from ..autograd.tensor import Tensor, TensorLike, as_tensor
from ..recurrence.masks import Mask
from . import checks

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "l1_loss",
    "linear",
    "mse_loss",
    "one_hot",
]

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)


def linear(x: TensorLike, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` as one operation, for a weight of (out, in) and a bias of (out,)."""
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        got = weight.shape, getattr(bias, "shape", None)
        raise ValueError(f"linear needs a weight (out, in) and a bias (out,); got {got}.")
    weights = (weight,) if bias is None else (weight, bias)
    return backends.door.shortcut(_affine, x, *weights)


def _affine(x: TensorLike, *weights: Tensor) -> Tensor:
    return apply(ops.AFFINE, x, *weights)


def dropout_mask(like: Tensor, p: float) -> Tensor:
    """0 with probability `p`, and elsewhere the factor that keeps the mean at 1."""
    dtype = like.dtype if like.dtype.kind == "f" else np.dtype(np.float32)
    return draw(_dropout, like.shape, dtype, p, kind=Mask)


def _dropout(random: np.random.Generator, shape: Any, dtype: np.dtype, p: float) -> np.ndarray:
    kept = random.random(shape, np.float32) >= p
    return np.asarray(kept * dtype.type(1 / (1 - p) if p < 1 else 1))


@composite
def one_hot(ids: TensorLike, num_classes: int) -> Tensor:
    """Class ids as float32 rows of zeros with a single 1, along a new last axis."""
    ids = checks.ids(ids, checks.size("num_classes", num_classes), "Class id")
    return (ids[..., None] == np.arange(num_classes)).astype(np.float32)


@composite
def mse_loss(
    input: TensorLike,
    target: TensorLike,
    *,
    mask: TensorLike | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The mean squared difference, over the places where `mask` is true.

    `input` and `target` have one shape, and `mask` covers their leading axes: (time, batch) for an
    input of (time, batch, features). What the mask leaves out affects neither the loss nor its
    gradient, even if it is NaN. If it leaves out everything, the mean is 0.

    `reduction` is "mean", "sum", or "none" for the loss of each element.
    """
    input, target, keep = _kept("mse_loss", input, target, mask)
    error = input - target
    return _reduce(error * error, keep, reduction)


@composite
def l1_loss(
    input: TensorLike,
    target: TensorLike,
    *,
    mask: TensorLike | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The mean absolute difference, over the places where `mask` is true.

    The shapes, `mask` and `reduction` are as for `mse_loss`.
    """
    input, target, keep = _kept("l1_loss", input, target, mask)
    return _reduce(ops.abs(input - target), keep, reduction)


@piecewise
def huber_loss(
    input: TensorLike,
    target: TensorLike,
    *,
    mask: TensorLike | None = None,
    reduction: Reduction = "mean",
    delta: float = 1.0,
) -> Tensor:
    """Half the squared difference up to `delta`, and linear beyond it, where `mask` is true.

    The shapes, `mask` and `reduction` are as for `mse_loss`.
    """
    if not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0; got {delta!r}.")
    input, target, keep = _kept("huber_loss", input, target, mask)
    error = input - target
    slope = ops.clip(error, -delta, delta)
    return _reduce(slope * (error - slope / 2), keep, reduction)


@composite
def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    *,
    mask: TensorLike | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cross-entropy of `sigmoid(input)` and targets from 0 to 1, where `mask` is true.

    The shapes, `mask` and `reduction` are as for `mse_loss`.
    """
    input, target, keep = _kept("binary_cross_entropy_with_logits", input, target, mask)
    losses = target * ops.softplus(-input) + (1 - target) * ops.softplus(input)
    return _reduce(losses, keep, reduction)


@composite
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    *,
    mask: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cross-entropy of logits, whose **last** axis is the classes, where `mask` is true.

    `target` holds class ids, in the shape of the other axes, or probabilities, in the shape of the
    logits. Ids equal to `ignore_index` count for nothing.

    `mask` and `reduction` are as for `mse_loss`. The mean is over the places that are kept.
    """
    return backends.door.shortcut(_cross_entropy, input, target, mask, ignore_index, reduction)


def _cross_entropy(input: Any, target: Any, mask: Any, ignore_index: int, reduction: Any) -> Tensor:
    logits, ids = _floats(input), as_tensor(target)
    keep = None if mask is None else _mask(mask, logits.shape[:-1])
    if logits.ndim and ids.shape == logits.shape and ids.dtype.kind == "f":
        weights = as_tensor(target, logits.dtype)
        if keep is not None:
            logits, weights = (_zeroed(keep[..., None], each) for each in (logits, weights))
        logs = ops.log_softmax(logits, -1)
        # A class with probability 0 adds nothing, even if its logit is -inf.
        logs = guard(ops.WHERE, (weights == 0) & (logs == -np.inf), 0, logs, plain=2)
        return _reduce(-(weights * logs).sum(-1), keep, reduction)
    if not logits.ndim or ids.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy takes classes on the last axis, so logits of shape {logits.shape} "
            f"need targets of shape {logits.shape[:-1]}; got {ids.shape}."
        )
    keep = ids != ignore_index if keep is None else keep & (ids != ignore_index)
    # Ids that are left out become 0, so that they pass the check and can be used as an index.
    ids = checks.ids(ids * keep, logits.shape[-1], "Class id")
    return _reduce(_negative_log_likelihood(logits, ids, keep), keep, reduction)


def _negative_log_likelihood(logits: Tensor, ids: Tensor, keep: Tensor) -> Tensor:
    """-log p of each class id."""
    shifted = ops.reductions.below_peak(_zeroed(keep[..., None], logits), -1)
    log_total = ops.log(ops.exp(shifted).sum(-1))
    return log_total - shifted[(*np.indices(ids.shape, sparse=True), ids)]


def _zeroed(keep: Tensor, values: Tensor) -> Tensor:
    """0 where `keep` is false, so that a NaN there goes nowhere."""
    return guard(ops.WHERE, keep, values, 0, plain=1)


def _floats(value: Any) -> Tensor:
    tensor = as_tensor(value)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(np.float32)


def _kept(loss: str, input: Any, target: Any, mask: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """A loss's input and target, with zeros where they are masked, and the mask as booleans."""
    like = target.dtype if isinstance(target, Tensor) and target.dtype.kind == "f" else None
    input = _floats(input if isinstance(input, Tensor) else as_tensor(input, like))
    target = target if isinstance(target, Tensor) else as_tensor(target, input.dtype)
    if input.shape != target.shape:
        raise ValueError(
            f"{loss} needs an input and a target of one shape; got {input.shape} and "
            f"{target.shape}. Reshape one of them: broadcasting would compare the wrong pairs."
        )
    if mask is None:
        return input, target, None
    keep = _mask(mask, input.shape)
    return _zeroed(keep, input), _zeroed(keep, target), keep


def _mask(mask: Any, shape: tuple[int, ...]) -> Tensor:
    """A mask for the leading axes of `shape`, as booleans of that whole shape."""
    keep = as_tensor(mask)
    if keep.shape != shape[: keep.ndim]:
        raise ValueError(f"mask must match the leading axes of {shape}; got {keep.shape}.")
    if keep.dtype != bool:
        if not listener().on_arrays(_is_binary, keep):
            raise ValueError("mask must hold booleans, or only 0 and 1; it is not a weight.")
        keep = keep != 0
    return keep.reshape(keep.shape + (1,) * (len(shape) - keep.ndim)).broadcast_to(shape)


def _is_binary(array: np.ndarray) -> bool:
    return bool(np.isin(array, (0, 1)).all())


def _reduce(losses: Tensor, keep: Tensor | None, reduction: Reduction) -> Tensor:
    checks.choice("reduction", reduction, REDUCTIONS)
    if keep is not None:
        losses = ops.where(keep, losses, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if keep is None else losses.sum() / keep.sum().maximum(1)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        hints.refuse("F", name, f"module {__name__!r}")
