"""Operations that rearrange values. Each rule puts the gradient back the way it was."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..primitive import Effect, Layout, Primitive, Shape, Value
from ..tensor import NoTensor, Tensor, TensorLike, apply
from .declaring import Array, broadcast, builtin, unchanged
from .indexing import ALL, INDEX, Key, along

# fmt: off
__all__ = [
    "broadcast_to", "concatenate", "expand_dims", "flip", "reshape", "split", "squeeze", "stack",
    "swapaxes", "transpose",
]
# fmt: on

Axes = int | Sequence[int] | None
Integers = int | Sequence[int] | np.ndarray


def shape_of(x: Value) -> tuple[int, ...]:
    try:
        return x.shape
    except AttributeError:
        return np.shape(x)


def as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))


def axis_of(x: Value, axis: int) -> int:
    """`axis` as an axis of `x` that counts from the start."""
    if isinstance(axis, (bool, Tensor)):
        raise TypeError(
            f"An axis is a plain integer; got a {type(axis).__name__}. For the larger or smaller "
            "of two tensors use mg.maximum or mg.minimum, and for an unbiased variance, ddof=1."
        )
    return normalize_axis_index(axis, len(shape_of(x)))


def axes_of(x: Value, axis: Axes) -> tuple[int, ...]:
    """The same for one axis or several. None means all of them."""
    if axis is None:
        return tuple(range(len(shape_of(x))))
    if isinstance(axis, Sequence) or (isinstance(axis, np.ndarray) and axis.ndim):
        return normalize_axis_tuple(axis, len(shape_of(x)))
    return (axis_of(x, axis),)


def _reshape_layout(x: Shape, shape: Shape) -> Layout:
    same = 0  # how many of the first axes stay as they are
    while same < min(len(x), len(shape)) and x[same] == shape[same] != 0:
        same += 1
    rest = np.broadcast_to(False, x[same:]).reshape(shape[same:]).shape  # NumPy works out a -1
    return Layout((*x[:same], *rest), ({axis: axis for axis in range(same)},))


def _transpose_layout(x: Shape, axes: tuple[int, ...]) -> Layout:
    if len(axes) != len(x):
        raise ValueError("axes don't match array")
    return Layout(tuple(x[axis] for axis in axes), ({axis: axes.index(axis) for axis in axes},))


def _broadcast_layout(x: Shape, shape: Shape) -> Layout:
    result, (kept, _) = broadcast(x, shape)
    if result != shape:
        raise ValueError(f"it cannot be stretched to {shape}")
    return Layout(shape, (kept,))


def _concatenate_layout(*parts: Shape, axis: int) -> Layout:
    first = parts[0]
    if len({(len(part), part[:axis], part[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"all parts need one shape but for axis {axis}")
    shape = (*first[:axis], sum(part[axis] for part in parts), *first[axis + 1 :])
    kept = {each: each for each in range(len(shape)) if each != axis}
    return Layout(shape, (kept,) * len(parts))


def _concatenate_rule(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [along(g, axis, start, stop) for start, stop in itertools.pairwise(ends)]


def _one_shape(shapes: Iterable[Shape]) -> Shape:
    first, *others = distinct = set(shapes)
    if others:
        raise ValueError(f"all parts need one shape; got {sorted(distinct)[:4]}")
    return first


def _stack_layout(*parts: Shape, axis: int) -> Layout:
    first = _one_shape(parts)
    kept = {each: each if each < axis else each + 1 for each in range(len(first))}
    return Layout((*first[:axis], len(parts), *first[axis:]), (kept,) * len(parts))


def _stack(*parts: Value, axis: int) -> np.ndarray:
    _one_shape(map(shape_of, parts))
    stacked = np.array(parts)
    return np.moveaxis(stacked, 0, axis) if axis else stacked


def _stack_rule(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    before = (slice(None),) * axis
    return [g[(*before, position)] for position in range(len(parts))]


RESHAPE: Primitive = builtin(
    "reshape",
    lambda x, shape: np.asarray(x).reshape(shape),
    lambda g, y, x, shape: apply(RESHAPE, g, shape=x.shape),
    layout=_reshape_layout,
    effect=Effect.VIEWS,
)
TRANSPOSE: Primitive = builtin(
    "transpose",
    lambda x, axes: np.asarray(x).transpose(axes),
    lambda g, y, x, axes: apply(TRANSPOSE, g, axes=tuple(map(axes.index, range(len(axes))))),
    layout=_transpose_layout,
    effect=Effect.VIEWS,
)
BROADCAST_TO = builtin(
    "broadcast_to",
    np.broadcast_to,
    unchanged,
    layout=_broadcast_layout,
    effect=Effect.VIEWS,
)
CONCATENATE = builtin(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    joint_rule=_concatenate_rule,
    layout=_concatenate_layout,
    effect=Effect.JOINS,
    symbol="concat",
)
STACK = builtin("stack", _stack, joint_rule=_stack_rule, layout=_stack_layout, effect=Effect.JOINS)


def reshape(x: Array, shape: int | Sequence[int]) -> Array:
    """The same values in another shape. One size may be -1."""
    return apply(RESHAPE, x, shape=as_shape(shape))


def broadcast_to(x: Array, shape: int | Sequence[int]) -> Array:
    """Repeat `x` along new or size-1 axes until it has this shape."""
    return apply(BROADCAST_TO, x, shape=as_shape(shape))


def transpose(x: Array, axes: Sequence[int] | None = None, *more: int) -> Array:
    """Put the axes in the order of the tuple `axes`; by default, reverse them."""
    if more or isinstance(axes, int):
        raise TypeError(
            "transpose takes one tuple with the new order of all axes, as in "
            "t.transpose((1, 0, 2)). To exchange two axes, use t.swapaxes(0, 1)."
        )
    order = axes_of(x, axes)
    return apply(TRANSPOSE, x, axes=order[::-1] if axes is None else order)


def swapaxes(x: Array, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    axes, first, second = list(axes_of(x, None)), axis_of(x, axis1), axis_of(x, axis2)
    axes[first], axes[second] = second, first
    return apply(TRANSPOSE, x, axes=tuple(axes))


def squeeze(x: Array, axis: Axes = None) -> Array:
    """Remove the given axes of size 1; by default, all of them."""
    shape, axes = shape_of(x), axes_of(x, axis)
    if axis is not None and any(shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze removes axes of size 1; got axis {axis} of shape {shape}.")
    return reshape(x, [size for each, size in enumerate(shape) if size != 1 or each not in axes])


def expand_dims(x: Array, axis: int | Sequence[int]) -> Array:
    """Insert axes of size 1."""
    shape, new = list(shape_of(x)), as_shape(axis)
    for each in sorted(normalize_axis_tuple(new, len(shape) + len(new))):
        shape.insert(each, 1)
    return apply(RESHAPE, x, shape=tuple(shape))


def flip(x: Array, axis: Axes = None) -> Array:
    """Reverse the order along the given axes; by default, along all of them."""
    axes = axes_of(x, axis)
    key = [slice(None, None, -1) if each in axes else ALL for each in axes_of(x, None)]
    return apply(INDEX, x, key=tuple(key))


@overload
def concatenate(tensors: Iterable[NoTensor], axis: int = 0) -> np.ndarray: ...  # type: ignore[overload-overlap]
@overload
def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor: ...
def concatenate(tensors: Iterable[Value], axis: int = 0) -> Value:
    """Join tensors along an axis that they have."""
    parts = _parts(tensors, "concatenate")
    return apply(CONCATENATE, *parts, axis=axis_of(parts[0], axis))


@overload
def stack(tensors: Iterable[NoTensor], axis: int = 0) -> np.ndarray: ...  # type: ignore[overload-overlap]
@overload
def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor: ...
def stack(tensors: Iterable[Value], axis: int = 0) -> Value:
    """Join tensors of one shape along a new axis."""
    parts = _parts(tensors, "stack")
    return apply(STACK, *parts, axis=normalize_axis_index(axis, len(shape_of(parts[0])) + 1))


def _parts(tensors: Iterable[Value], caller: str) -> list[Value]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{caller} takes a list of tensors, as in mg.{caller}([a, b]).")
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{caller} needs at least one tensor; got an empty list.")
    return parts


def split(x: Array, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut `x` into so many equal parts, or at the listed positions, as NumPy does."""
    cuts = int(sections) if isinstance(sections, (int, np.integer)) else as_shape(sections)
    return [apply(INDEX, x, key=key) for key in _split_keys(shape_of(x), cuts, axis_of(x, axis))]


@functools.lru_cache(256)
def _split_keys(shape: Shape, sections: int | tuple[int, ...], axis: int) -> list[Key]:
    if isinstance(sections, tuple):
        cuts = [0, *sections, shape[axis]]
    elif sections >= 1 and shape[axis] % sections == 0:
        cuts = [shape[axis] // sections * part for part in range(sections + 1)]
    else:
        raise ValueError(
            f"Cannot split axis {axis} of shape {shape} into {sections} equal parts. "
            "split takes the number of parts, not their size."
        )
    return [(*[slice(None)] * axis, slice(*ends)) for ends in itertools.pairwise(cuts)]
