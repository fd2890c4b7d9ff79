"""Indexing, and its derivative `scatter`, which adds values into the places that an index picks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..arrays import StandIn, integer, plain_array, unmasked
from ..core import Effect, Value, apply
from ..deferred import Term
from ..shape_rules import RESULT, Axis, Shape, ShapeInfo, broadcast
from .declaring import Tensor, builtin

# An index is a static `key` of integers and slices. Index arrays are operands of the node, and
# the key holds this placeholder for each.
ARRAY = "array"
Key = tuple[Any, ...]
ROWS = (ARRAY,)  # the key of `table[ids]`
ALL = slice(None)
REVERSED = slice(None, None, -1)
WHOLE = (ALL, REVERSED)  # the slices that mean the same on an axis of any length


class Flag(Enum):
    """True or False in a key. Keys are compared, and a plain True would equal the index 1."""

    FALSE, TRUE = False, True

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value)


class Patch(Term):
    """A gradient that is zero outside one index.

    Many patches are added into one buffer. Writing out the zeros for each `x[t]` of a loop of T
    steps would take time in proportion to T².
    """

    __slots__ = ("arrays", "key", "size", "values", "whole_shape")

    def __init__(self, values: Value, key: Key, arrays: Sequence[Value], shape: Shape) -> None:
        self.values, self.key, self.arrays = values, key, arrays
        self.whole_shape, self.size = shape, values.size

    @staticmethod
    def total(terms: Sequence[Patch]) -> Value:
        if isinstance(terms[0].values, Tensor):
            operands = [operand for each in terms for operand in (each.values, *each.arrays)]
            keys = tuple(each.key for each in terms)
            return apply(SCATTER, *operands, keys=keys, shape=terms[0].whole_shape)
        shape, values = terms[0].whole_shape, terms[0].values
        if _cover_the_last_axis(terms):
            return np.concatenate([each.values for each in reversed(terms)], -1)
        is_fortran = len(shape) == values.ndim == 2 and values.flags.fnc and not terms[0].arrays
        total = np.zeros(shape, values.dtype, "F" if is_fortran else "C")  # like the patches
        for patch in terms:
            patch.add_to(total)
        return total

    def add_to(self, total: np.ndarray) -> None:
        if not self.arrays:
            total[self.key] += self.values
        elif self.key == ROWS and total.flags.c_contiguous:  # add.at is faster on a flat array
            width = math.prod(total.shape[1:])
            places = np.asarray(self.arrays[0], np.intp).reshape(-1, 1) * width + np.arange(width)
            np.add.at(total.reshape(-1), places.ravel(), self.values.ravel())
        else:  # unlike +=, add.at counts an index that occurs twice
            np.add.at(total, _with_arrays(self.key, self.arrays), self.values)


def _cover_the_last_axis(terms: Sequence[Patch]) -> bool:
    """Whether these are the gradients of all the parts of a `split`, as a cell's gates are."""
    *before, stop = terms[0].whole_shape or (0,)
    whole_axes = (ALL,) * len(before)
    for patch in terms:  # The sweep reaches the last part first.
        start = stop - patch.values.shape[-1] if patch.values.ndim else 0
        if patch.key != (*whole_axes, slice(start, stop)):
            return False
        stop = start
    return stop == 0


def is_basic(key: Key) -> bool:
    """Whether an index is free of arrays and booleans, for which NumPy makes a copy."""
    return not any(isinstance(part, str | Flag) for part in key)


def _with_arrays(key: Key, arrays: Sequence[Value]) -> Key:
    remaining = iter(arrays)
    return tuple(next(remaining) if part is ARRAY else part for part in key)


def _index(x: Value, *arrays: Value, key: Key) -> Value:
    return np.asarray(x)[_with_arrays(key, arrays) if arrays else key]


def _index_rule(g: Value, y: Value, x: Value, *arrays: Value, key: Key) -> Patch:
    return Patch(g, key, arrays, x.shape)


class Picking(NamedTuple):
    """What an index does, by NumPy's rules."""

    shape: Shape  # of the result
    parts: list[Any]  # for each of the operand's axes: an integer, a slice or ARRAY
    places: dict[int, int]  # {an operand's axis: the result's axis}, for those that are sliced
    arrays_end: int  # the index arrays are broadcast to the result's axes just before this one


def picking(shape: Shape, key: Key, arrays: Sequence[Shape]) -> Picking:
    """Work out what an index does to an operand of this shape, given its arrays' shapes."""
    parts: list[Any] = []
    result: list[tuple[int | None, Any]] = []  # (the operand's axis or None, size) for each axis
    picks: list[tuple[int, int]] = []  # (place in the key, in `result`) for integers, arrays, flags
    for place, part in enumerate(key if ... in key else (*key, ...)):
        if part is None:
            result.append((None, 1))
        elif part is ... or isinstance(part, slice):
            slices = [ALL] * skipped_axes(shape, key) if part is ... else [part]
            for each in slices:
                result.append((len(parts), _length(each, shape[len(parts)])))
                parts.append(each)
        else:
            picks.append((place, len(result)))
            if not isinstance(part, Flag):
                parts.append(part)

    start = end = 0
    if not is_basic(key):
        flags = [(int(part.value),) for part in key if isinstance(part, Flag)]
        common = broadcast(*arrays, *flags).shape
        # The arrays' axes replace those that they index, or go first if a slice separates those.
        are_neighbours = picks[-1][0] - picks[0][0] == len(picks) - 1
        start = picks[0][1] if are_neighbours else 0
        end = start + len(common)
        result[start:start] = [(None, size) for size in common]
    places = {axis: place for place, (axis, _) in enumerate(result) if axis is not None}
    return Picking(tuple(size for _, size in result), parts, places, end)


def skipped_axes(shape: Shape, key: Key) -> int:
    """How many axes the `...` of an index stands for."""
    return len(shape) - sum(not (x is None or x is ... or isinstance(x, Flag)) for x in key)


def _length(part: slice, size: Any) -> Any:
    if part in WHOLE:
        return size
    # Along an axis whose size is not known yet, the compiler keeps a slice within its bounds.
    return len(range(size)[part]) if isinstance(size, int) else part.stop - part.start


def _index_shape(x: Shape, *arrays: Shape, key: Key) -> ShapeInfo:
    shape, parts, places, arrays_end = picking(x, key, arrays)
    kept: dict[int, int] = {}
    any_length: list[list[Axis]] = []
    regrouped = []
    for axis, part in enumerate(parts):
        if not isinstance(part, slice):
            any_length.append([(0, axis)])
        elif part == ALL:
            kept[axis] = places[axis]
        elif part == REVERSED:
            any_length.append([(0, axis), (RESULT, places[axis])])
        elif part.step in (None, 1):
            any_length.append([(0, axis)])
            if shape[places[axis]] not in (0, 1):
                regrouped.append(([(0, axis)], [(RESULT, places[axis])]))
    of_arrays = [{i: i + arrays_end - len(each) for i in range(len(each))} for each in arrays]
    return ShapeInfo(shape, [kept, *of_arrays], any_length, regrouped)


def patches(operands: Sequence[Value], keys: Sequence[Key], shape: Shape) -> Iterator[Patch]:
    """Regroup the operands of `scatter`: each key's values are followed by its index arrays."""
    remaining = iter(operands)
    for key in keys:
        values, *arrays = itertools.islice(remaining, 1 + key.count(ARRAY))
        yield Patch(values, key, arrays, shape)


def _scatter(*operands: Value, keys: Sequence[Key], shape: Shape) -> np.ndarray:
    return Patch.total(list(patches(operands, keys, shape)))


def _scatter_rule(g: Value, y: Value, *operands: Value, **params: Any) -> list[Value]:
    grads = []
    for patch in patches(operands, **params):
        grads += [apply(INDEX, g, *patch.arrays, key=patch.key), *(None for _ in patch.arrays)]
    return grads


def _scatter_shape(*operands: Shape, keys: Sequence[Key], shape: Shape) -> ShapeInfo:
    """A patch keeps the axes that its index keeps. The lengths of all others are built in."""
    kept: list[dict[int, int]] = []
    for key in keys:
        arrays = operands[len(kept) + 1 :][: key.count(ARRAY)]
        of_index = _index_shape(shape, *arrays, key=key).kept_axes[0]
        kept += [{new: old for old, new in of_index.items()}, *({} for _ in arrays)]
    return ShapeInfo(shape, kept)


INDEX = builtin(
    "index",
    _index,
    _index_rule,  # The index arrays hold integers, and need no rule.
    promotes=False,
    shape_rule=_index_shape,
    effect=Effect.VIEWS,
)
SCATTER = builtin(
    "scatter", _scatter, joint_rule=_scatter_rule, promotes=False, shape_rule=_scatter_shape
)


def along(x: Value, axis: int, start: int, stop: int | None = None) -> Value:
    """The slice `start:stop` along `axis`, which must not be negative."""
    return apply(INDEX, x, key=(*[ALL] * axis, slice(start, stop)))


def getitem(x: Value, key: Any) -> Value:
    """`x[key]`, with NumPy's basic and advanced indexing."""
    if type(key) is int:  # the usual case in a loop
        return apply(INDEX, x, key=(key,))
    static: list[Any] = []
    arrays: list[Value] = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            static.append(slice(*(each if each is None else integer(each) for each in bounds)))
        elif type(part) is bool or (getattr(part, "shape", None) == () and part.dtype == bool):
            static.append(Flag(bool(unmasked(part))))
        elif part is None or part is ... or isinstance(part, int | np.integer):
            static.append(part)
        else:
            found = _index_arrays(part, x, key)
            static += [ARRAY] * len(found)
            arrays += found
    return apply(INDEX, x, *arrays, key=tuple(static))


def _index_arrays(part: Any, x: Value, key: Any) -> Sequence[Value]:
    """Integer arrays that pick the same places as `part`."""
    if not isinstance(part, Tensor | StandIn):
        is_empty_list = not isinstance(part, np.ndarray) and not np.size(part)
        part = plain_array(part).astype(np.intp) if is_empty_list else plain_array(part)
    if part.dtype == bool:
        np.broadcast_to(False, x.shape)[key]  # raises if the mask has the wrong shape
        return np.nonzero(np.asarray(part))
    if part.dtype.kind not in "iu":
        raise IndexError(f"An index holds integers or booleans; got {part.dtype}.")
    return [part]
