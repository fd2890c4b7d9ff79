"""Operations that rearrange values. Each rule puts the gradient back the way it was."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..primitive import Primitive, Value, builtin
from ..tensor import Tensor
from .elementwise import unchanged
from .indexing import index

Axes = int | Sequence[int] | None


def shape_of(x: Value) -> tuple[int, ...]:
    try:
        return x.shape
    except AttributeError:
        return np.shape(x)


def as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))


def axes_of(x: Value, axis: Axes) -> tuple[int, ...]:
    """`axis` as a tuple of non-negative axes of `x`. None means all of them."""
    ndim = len(shape_of(x))
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def _concatenate_rule(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))
    return split(g, ends[:-1], axis)


def _stack_forward(*parts: Value, axis: int) -> np.ndarray:
    if len(shapes := set(map(shape_of, parts))) > 1:
        raise ValueError(f"all parts need one shape; got {sorted(shapes)[:4]}")
    stacked = np.array(parts)
    return np.moveaxis(stacked, 0, axis) if axis else stacked


def _stack_rule(g: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    before = (slice(None),) * axis
    return [index(g, key=(*before, position)) for position in range(len(parts))]


_reshape: Primitive = builtin(
    "reshape",
    lambda x, shape: np.asarray(x).reshape(shape),
    lambda g, y, x, shape: _reshape(g, shape=x.shape),
)
_transpose: Primitive = builtin(
    "transpose",
    lambda x, axes: np.asarray(x).transpose(axes),
    lambda g, y, x, axes: _transpose(g, axes=tuple(map(axes.index, range(len(axes))))),
)
_broadcast_to = builtin("broadcast_to", np.broadcast_to, unchanged)
_concatenate = builtin(
    "concatenate", lambda *parts, axis: np.concatenate(parts, axis), joint_rule=_concatenate_rule
)
_stack = builtin("stack", _stack_forward, joint_rule=_stack_rule)


def reshape(x: Value, shape: int | Sequence[int]) -> Value:
    """The same values in another shape. One size may be -1."""
    return _reshape(x, shape=as_shape(shape))


def broadcast_to(x: Value, shape: int | Sequence[int]) -> Value:
    """Repeat `x` along new or size-1 axes until it has this shape."""
    return _broadcast_to(x, shape=as_shape(shape))


def transpose(x: Value, axes: Axes = None, *more: int) -> Value:
    """Put the axes in the order of the tuple `axes`; by default, reverse them."""
    if more or isinstance(axes, int):
        raise TypeError(
            "transpose takes one tuple with the new order of all axes, as in "
            "t.transpose((1, 0, 2)). To exchange two axes, use t.swapaxes(0, 1)."
        )
    order = tuple(reversed(range(len(shape_of(x))))) if axes is None else axes_of(x, axes)
    return _transpose(x, axes=order)


def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
    """Exchange two axes."""
    axes = list(axes_of(x, None))
    first, second = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return _transpose(x, axes=tuple(axes))


def squeeze(x: Value, axis: Axes = None) -> Value:
    """Remove the given axes of size 1; by default, all of them."""
    shape, axes = shape_of(x), axes_of(x, axis)
    if axis is not None and any(shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze removes axes of size 1; got axis {axis} of shape {shape}.")
    return reshape(x, [size for each, size in enumerate(shape) if size != 1 or each not in axes])


def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Insert axes of size 1."""
    shape, new = list(shape_of(x)), as_shape(axis)
    for each in sorted(normalize_axis_tuple(new, len(shape) + len(new))):
        shape.insert(each, 1)
    return _reshape(x, shape=tuple(shape))


def flip(x: Value, axis: Axes = None) -> Value:
    """Reverse the order along the given axes; by default, along all of them."""
    axes = axes_of(x, axis)
    steps = [-1 if each in axes else None for each in axes_of(x, None)]
    return index(x, key=tuple(slice(None, None, step) for step in steps))


def concatenate(tensors: Iterable[Value], axis: int = 0) -> Value:
    """Join tensors along an axis that they have."""
    parts = _parts(tensors, "concatenate")
    return _concatenate(*parts, axis=normalize_axis_index(axis, len(shape_of(parts[0]))))


def stack(tensors: Iterable[Value], axis: int = 0) -> Value:
    """Join tensors of one shape along a new axis."""
    parts = _parts(tensors, "stack")
    return _stack(*parts, axis=normalize_axis_index(axis, len(shape_of(parts[0])) + 1))


def _parts(tensors: Iterable[Value], caller: str) -> list[Value]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{caller} takes a list of tensors, as in mg.{caller}([a, b]).")
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{caller} needs at least one tensor; got an empty list.")
    return parts


def split(x: Value, sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """Cut `x` into so many equal parts, or at the listed positions, as NumPy does."""
    shape = shape_of(x)
    axis = normalize_axis_index(axis, len(shape))
    if isinstance(sections, (int, np.integer)):
        if sections < 1 or shape[axis] % sections:
            raise ValueError(
                f"Cannot split axis {axis} of shape {shape} into {sections} equal parts. "
                "split takes the number of parts, not their size."
            )
        cuts = [shape[axis] // int(sections) * part for part in range(sections + 1)]
    else:
        cuts = [0, *as_shape(sections), shape[axis]]
    before = (slice(None),) * axis
    return [
        index.apply((x,), {"key": (*before, slice(*ends))}) for ends in itertools.pairwise(cuts)
    ]
