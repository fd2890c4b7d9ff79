"""Picking, padding and repeating values. Each gets its gradient from indexing and joining."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import plain_array
from ..core import Value
from ..provenance import composite
from .declaring import Array, NoTensor, Tensor, TensorLike
from .elementwise import identity, where
from .indexing import along, getitem
from .shapes import Integers, axis_of, broadcast_to, concatenate, expand_dims, reshape, shape_of

__all__ = ["pad", "repeat", "roll", "take_along_axis", "tile", "tril", "triu"]

# `tile` makes up to this many copies by concatenation, which the C backend and the equations
# support. For more copies it broadcasts, because that is faster.
FEW_COPIES = 8


def tensor_or_array(x: Value) -> Value:
    """`x` itself if it is a tensor, and otherwise as an array."""
    return x if isinstance(x, Tensor) else plain_array(x)


def _counts(name: str, counts: Any) -> np.ndarray:
    array = plain_array(counts)
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0):
        raise ValueError(f"{name} must hold integers of at least 0; got {counts!r}.")
    return array.astype(int)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


@overload
def take_along_axis(x: NoTensor, indices: NoTensor, axis: int | None = -1) -> np.ndarray: ...
@overload
def take_along_axis(x: Tensor, indices: TensorLike, axis: int | None = -1) -> Tensor: ...
@overload
def take_along_axis(x: NoTensor, indices: Tensor, axis: int | None = -1) -> Tensor: ...
@composite
def take_along_axis(x: Value, indices: Value, axis: int | None = -1) -> Value:
    """From each line of `x` along `axis`, the values at the positions in that line of `indices`."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    x, indices, axis = tensor_or_array(x), tensor_or_array(indices), axis_of(x, axis)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers; got {indices.dtype}. Use .astype(int).")
    if indices.ndim != x.ndim:
        raise ValueError(
            f"take_along_axis needs indices with as many axes as shape {x.shape}; got "
            f"{indices.shape}. Add one with mg.expand_dims, or with keepdims=True in argmax."
        )
    key = list(np.indices(x.shape, sparse=True))
    key[axis] = indices
    return getitem(x, tuple(key))


@composite
def pad(
    x: Array,
    pad_width: Integers | Sequence[Sequence[int]],
    mode: Literal["constant"] = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Array:
    """Put constants around `x`.

    `pad_width` and `constant_values` are each a number, `(before, after)`, or such a pair per axis.
    """
    if mode != "constant":
        raise ValueError(
            f"pad has only mode='constant', with constant_values=; got {mode!r}. Join slices with "
            "mg.concatenate for another."
        )
    padded = tensor_or_array(x)
    widths = _pairs("pad_width", _counts("pad_width", pad_width), padded.ndim)
    values = _pairs("constant_values", plain_array(constant_values), padded.ndim)
    for axis in range(padded.ndim):
        parts = [padded]
        for place, width, value in zip((0, 2), widths[axis], values[axis]):  # before, and after
            if width:
                shape = _resized(padded.shape, axis, width)
                parts.insert(place, np.full(shape, value, padded.dtype))
        if len(parts) > 1:
            padded = concatenate(parts, axis)
    return identity(padded) if padded is x else padded


def _pairs(name: str, given: np.ndarray, count: int) -> list[list[Any]]:
    try:
        return np.broadcast_to(given, (count, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"{name} is one number, one (before, after), or such a pair for each of the {count} "
            f"axes; got {given.tolist()}."
        ) from None


def _below(x: Value, k: int) -> np.ndarray:
    """True on and below diagonal `k` of the last two axes."""
    if not x.ndim:
        raise ValueError("tril and triu take a matrix or a stack of them; got a scalar.")
    return np.tri(x.shape[-2] if x.ndim > 1 else len(x), x.shape[-1], k, bool)


@composite
def tril(x: Array, k: int = 0) -> Array:
    """Zero the values above diagonal `k` of the last two axes, counted up from the main one."""
    kept = tensor_or_array(x)
    return where(_below(kept, k), kept, np.zeros((), kept.dtype))


@composite
def triu(x: Array, k: int = 0) -> Array:
    """Zero the values below diagonal `k` of the last two axes, counted up from the main one."""
    kept = tensor_or_array(x)
    return where(_below(kept, k - 1), np.zeros((), kept.dtype), kept)


@composite
def roll(x: Array, shift: Integers, axis: Integers | None = None) -> Array:
    """Shift the values by `shift` places, wrapping around at the end.

    Without an `axis`, it shifts the flattened values and then restores the shape.
    """
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), shape_of(x))
    if plain_array(shift).dtype.kind not in "iu":
        raise TypeError(f"roll shifts by integers; got {shift!r}.")
    rolled: Value = x
    for places, each in np.broadcast(shift, plain_array(axis)):
        each = axis_of(x, each)
        size = shape_of(x)[each]
        if size and (cut := -int(places) % size):
            rolled = concatenate([along(rolled, each, cut), along(rolled, each, 0, cut)], each)
    return identity(rolled) if rolled is x else rolled


def _copies(x: Value, count: int, axis: int, new_axis: int) -> Value:
    """Copies of `x` along a new axis just before or after `axis`, merged into that one."""
    shape, single = shape_of(x), expand_dims(x, new_axis)
    copies = broadcast_to(single, _resized(single.shape, new_axis, count))
    return reshape(copies, _resized(shape, axis, shape[axis] * count))


@composite
def repeat(x: Array, repeats: Integers, axis: int | None = None) -> Array:
    """Repeat each value in its place: a a b b. `repeats` is one count, or one for each."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    place: int = axis_of(x, axis)
    counts = _counts("repeats", repeats)
    if counts.size == 1:
        return _copies(x, counts.item(), place, place + 1)
    size = shape_of(x)[place]
    if counts.shape != (size,):
        raise ValueError(f"repeats is one count, or {size} for axis {axis}; got {counts.shape}.")
    return getitem(x, (*[slice(None)] * place, np.repeat(np.arange(size), counts)))


@composite
def tile(x: Array, reps: Integers) -> Array:
    """Repeat the whole: a b a b. `reps` has the counts for the last axes."""
    counts, tiled = _counts("reps", reps).reshape(-1).tolist(), tensor_or_array(x)
    if len(counts) > tiled.ndim:
        tiled = expand_dims(tiled, range(len(counts) - tiled.ndim))
    for axis, count in enumerate(counts, tiled.ndim - len(counts)):
        if 1 < count <= FEW_COPIES:
            tiled = concatenate([tiled] * count, axis)
        elif count != 1:
            tiled = _copies(tiled, count, axis, axis)
    return identity(tiled) if tiled is x else tiled
