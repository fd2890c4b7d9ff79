"""Operations that rearrange values. Each rule puts the gradient back the way it was."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..arrays import integer
from ..core import Effect, Primitive, Value, apply
from ..shape_rules import RESULT, Shape, ShapeInfo, broadcast
from .declaring import Array, NoTensor, Tensor, TensorLike, builtin, unchanged
from .indexing import ALL, INDEX, REVERSED, Key, along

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


def size_of(x: Value, axis: Axes = None) -> int:
    """The number of elements along these axes; by default, along all of them."""
    return math.prod(shape_of(x)[each] for each in axes_of(x, axis))


def as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(integer, shape if hasattr(shape, "__iter__") else [shape]))


def axis_of(x: Value, axis: int) -> int:
    """`axis`, checked against `x` and made non-negative."""
    if isinstance(axis, (bool, Tensor)):
        raise TypeError(
            f"An axis is a plain integer; got a {type(axis).__name__}. For the larger or smaller "
            "of two tensors use mg.maximum or mg.minimum, and for an unbiased variance, ddof=1."
        )
    return normalize_axis_index(integer(axis), len(shape_of(x)))


def axes_of(x: Value, axis: Axes) -> tuple[int, ...]:
    """`axis_of` for one axis or several. None means all of them."""
    if axis is None:
        return tuple(range(len(shape_of(x))))
    if isinstance(axis, Sequence) or (isinstance(axis, np.ndarray) and axis.ndim):
        return normalize_axis_tuple(as_shape(axis), len(shape_of(x)))
    return (axis_of(x, axis),)


class Regrouping(NamedTuple):
    """What a reshape does to the axes that are longer than 1."""

    kept: dict[int, int]  # {old axis: new axis}, for those at either end that keep their length
    old: list[int]  # the other axes of the operand
    new: list[int]  # the axes of the result into which those are split or merged


def regrouping(before: Shape, after: Shape) -> Regrouping:
    old, new = ([axis for axis, size in enumerate(x) if size != 1] for x in (before, after))
    kept = {}
    for end in (0, -1):
        while old and new and before[old[end]] == after[new[end]] != 0:
            kept[old.pop(end)] = new.pop(end)
    return Regrouping(kept, old, new)


def _reshape_shape(x: Shape, shape: Shape) -> ShapeInfo:
    if any(isinstance(size, int) and size < 0 for size in shape):
        rest = math.prod(x) // math.prod(size for size in shape if size >= 0)
        shape = tuple(rest if size < 0 else size for size in shape)
    kept, old, new = regrouping(x, shape)
    for axis, (before, after) in enumerate(zip(x, shape)):  # a batch of 1 stays the batch
        if before != after or before == 0:
            break
        kept[axis] = axis
    regrouped = ([(0, axis) for axis in old], [(RESULT, axis) for axis in new])
    return ShapeInfo(shape, [kept], regrouped=[regrouped])


def _transpose_shape(x: Shape, axes: tuple[int, ...]) -> ShapeInfo:
    return ShapeInfo(tuple(x[axis] for axis in axes), [{axis: axes.index(axis) for axis in axes}])


def _broadcast_shape(x: Shape, shape: Shape) -> ShapeInfo:
    kept = broadcast(x, shape).kept_axes[0]
    return ShapeInfo(shape, [kept], any_length=[[(RESULT, axis)] for axis in range(len(shape))])


def _concatenate_shape(*parts: Shape, axis: int) -> ShapeInfo:
    first = parts[0]
    shape = (*first[:axis], sum(part[axis] for part in parts), *first[axis + 1 :])
    kept = {each: each for each in range(len(shape)) if each != axis}
    joined = [(number, axis) for number in range(len(parts))]
    return ShapeInfo(shape, [kept] * len(parts), regrouped=[(joined, [(RESULT, axis)])])


def _concatenate_rule(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [along(g, axis, start, stop) for start, stop in itertools.pairwise(ends)]


def _stack_shape(*parts: Shape, axis: int) -> ShapeInfo:
    first = parts[0]
    kept = {each: each if each < axis else each + 1 for each in range(len(first))}
    return ShapeInfo((*first[:axis], len(parts), *first[axis:]), [kept] * len(parts))


def _stack(*parts: Value, axis: int) -> np.ndarray:
    if len(shapes := set(map(shape_of, parts))) > 1:
        raise ValueError(f"all parts need one shape; got {sorted(shapes)[:4]}")
    stacked = np.array(parts)
    return np.moveaxis(stacked, 0, axis) if axis else stacked


def _stack_rule(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    before = (ALL,) * axis
    return [g[(*before, position)] for position in range(len(parts))]


RESHAPE: Primitive = builtin(
    "reshape",
    lambda x, shape: np.asarray(x).reshape(shape),
    lambda g, y, x, shape: apply(RESHAPE, g, shape=x.shape),
    shape_rule=_reshape_shape,
    effect=Effect.VIEWS,
)
TRANSPOSE: Primitive = builtin(
    "transpose",
    lambda x, axes: np.asarray(x).transpose(axes),
    lambda g, y, x, axes: apply(TRANSPOSE, g, axes=tuple(map(axes.index, range(len(axes))))),
    shape_rule=_transpose_shape,
    effect=Effect.VIEWS,
)
BROADCAST_TO = builtin(
    "broadcast_to",
    np.broadcast_to,
    unchanged,
    shape_rule=_broadcast_shape,
    effect=Effect.VIEWS,
)
CONCATENATE = builtin(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    joint_rule=_concatenate_rule,
    shape_rule=_concatenate_shape,
    effect=Effect.JOINS,
    symbol="concat",
)
STACK = builtin(
    "stack", _stack, joint_rule=_stack_rule, shape_rule=_stack_shape, effect=Effect.JOINS
)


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
    key = [REVERSED if each in axes else ALL for each in axes_of(x, None)]
    return apply(INDEX, x, key=tuple(key))


@overload
def concatenate(tensors: Iterable[NoTensor], axis: int = 0) -> np.ndarray: ...  # type: ignore[overload-overlap]
@overload
def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor: ...
def concatenate(tensors: Iterable[Value], axis: int = 0) -> Value:
    """Join tensors along an existing axis. Their other axes must match."""
    parts = _parts(tensors, "concatenate")
    return apply(CONCATENATE, *parts, axis=axis_of(parts[0], axis))


@overload
def stack(tensors: Iterable[NoTensor], axis: int = 0) -> np.ndarray: ...  # type: ignore[overload-overlap]
@overload
def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor: ...
def stack(tensors: Iterable[Value], axis: int = 0) -> Value:
    """Join tensors of one shape along a new axis."""
    parts = _parts(tensors, "stack")
    ndim = len(shape_of(parts[0])) + 1
    return apply(STACK, *parts, axis=normalize_axis_index(integer(axis), ndim))


def _parts(tensors: Iterable[Value], caller: str) -> list[Value]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{caller} takes a list of tensors, as in mg.{caller}([a, b]).")
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{caller} needs at least one tensor; got an empty list.")
    return parts


def split(x: Array, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut `x` into `sections` equal parts, or at the positions that it lists, as NumPy does."""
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
