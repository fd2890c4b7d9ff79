"""Indexing, and its adjoint: adding values into the places that an index picks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np

from ..deferred import Deferred
from ..primitive import Effect, Layout, Shape, Value
from ..tensor import Tensor, apply
from .declaring import builtin

# An index is a static `key` of integers and slices. Index arrays are operands of the node, and
# the key holds this mark in the place of each.
ARRAY = "array"
Key = tuple[Any, ...]
ROWS = (ARRAY,)  # the key of `table[ids]`
ALL = slice(None)


class Flag(Enum):
    """True or False in a key. Keys are compared, and a plain True would equal the index 1."""

    FALSE, TRUE = False, True

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value)


class Patch(Deferred):
    """A gradient that is zero outside one index. Many of them are added into one buffer;
    spelling out the zeros for each `x[t]` of a loop would cost T²."""

    __slots__ = ("arrays", "key", "size", "values", "whole")

    def __init__(self, values: Value, key: Key, arrays: Sequence[Value], shape: Shape) -> None:
        self.values, self.key, self.arrays = values, key, arrays
        self.whole, self.size = shape, values.size

    @staticmethod
    def total(shares: Sequence[Patch]) -> Value:
        if isinstance(shares[0].values, Tensor):
            operands = [operand for each in shares for operand in (each.values, *each.arrays)]
            keys = tuple(each.key for each in shares)
            return apply(SCATTER, *operands, keys=keys, shape=shares[0].whole)
        shape, values = shares[0].whole, shares[0].values
        if _cover_the_last_axis(shares):
            return np.concatenate([each.values for each in reversed(shares)], -1)
        by_columns = len(shape) == values.ndim == 2 and values.flags.fnc and not shares[0].arrays
        total = np.zeros(shape, values.dtype, "F" if by_columns else "C")  # as the slices lie
        for patch in shares:
            patch.add_to(total)
        return total

    def add_to(self, total: np.ndarray) -> None:
        if not self.arrays:
            total[self.key] += self.values
        elif self.key == ROWS and total.flags.c_contiguous:  # rows: add.at is faster when flat
            width = math.prod(total.shape[1:])
            places = np.asarray(self.arrays[0], np.intp).reshape(-1, 1) * width + np.arange(width)
            np.add.at(total.reshape(-1), places.ravel(), self.values.ravel())
        else:  # unlike +=, add.at counts an index that occurs twice
            np.add.at(total, _filled(self.key, self.arrays), self.values)


def _cover_the_last_axis(shares: Sequence[Patch]) -> bool:
    """Whether these are the gradients of all the parts of a `split`, as a cell's gates are."""
    *before, stop = shares[0].whole or (0,)
    whole_axes = (ALL,) * len(before)
    for patch in shares:  # the last part's comes first
        start = stop - patch.values.shape[-1] if patch.values.ndim else 0
        if patch.key != (*whole_axes, slice(start, stop)):
            return False
        stop = start
    return stop == 0


def is_basic(key: Key) -> bool:
    """Whether an index is free of arrays and booleans, for which NumPy makes a copy."""
    return not any(isinstance(part, str | Flag) for part in key)


def _filled(key: Key, arrays: Sequence[Value]) -> Key:
    remaining = iter(arrays)
    return tuple(next(remaining) if part is ARRAY else part for part in key)


def _index(x: Value, *arrays: Value, key: Key) -> Value:
    return np.asarray(x)[_filled(key, arrays) if arrays else key]


def _index_rule(g: Value, y: Value, x: Value, *arrays: Value, key: Key) -> Patch:
    return Patch(g, key, arrays, x.shape)


def _index_layout(x: Shape, *arrays: Shape, key: Key) -> Layout:
    if key == ROWS and x:
        (ids,) = arrays
        columns = {axis: axis - 1 + len(ids) for axis in range(1, len(x))}
        return Layout((*ids, *x[1:]), (columns, {axis: axis for axis in range(len(ids))}))
    whole = _whole_axes(key, x)  # NumPy says what becomes of the others, on values of no size
    indices = [np.broadcast_to(0, shape) for shape in arrays]
    rest = np.broadcast_to(False, x[whole:])[_filled(key[whole:], indices)].shape
    return Layout(
        (*x[:whole], *rest), ({axis: axis for axis in range(whole)}, *({} for _ in arrays))
    )


def _whole_axes(key: Key, shape: Shape) -> int:
    """How many of the first axes an index leaves as they are, for certain."""
    leading = itertools.takewhile(lambda part: part == ALL, key[: len(shape)])
    return len(list(leading)) if is_basic(key) else 0


def patches(operands: Sequence[Value], keys: Sequence[Key], shape: Shape) -> Iterator[Patch]:
    """Regroup the operands of `scatter`: each key's values are followed by its index arrays."""
    remaining = iter(operands)
    for key in keys:
        values, *arrays = itertools.islice(remaining, 1 + key.count(ARRAY))
        yield Patch(values, key, arrays, shape)


def _scatter(*operands: Value, keys: Sequence[Key], shape: Shape) -> np.ndarray:
    return Patch.total(list(patches(operands, keys, shape)))


def _scatter_rule(g: Value, y: Value, *operands: Value, **params: Any) -> list[Value]:
    shares = []
    for patch in patches(operands, **params):
        shares += [apply(INDEX, g, *patch.arrays, key=patch.key), *(None for _ in patch.arrays)]
    return shares


def _scatter_layout(*operands: Shape, keys: Sequence[Key], shape: Shape) -> Layout:
    whole = min(_whole_axes(key, shape) for key in keys)
    return Layout(shape, tuple({axis: axis for axis in range(whole)} for _ in operands))


INDEX = builtin(
    "index",
    _index,
    _index_rule,  # the arrays hold integers, and need none
    promotes=False,
    layout=_index_layout,
    effect=Effect.VIEWS,
)
SCATTER = builtin(
    "scatter", _scatter, joint_rule=_scatter_rule, promotes=False, layout=_scatter_layout
)


def along(x: Value, axis: int, start: int, stop: int | None = None) -> Value:
    """The slice `start:stop` of one axis, which counts from the start."""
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
            static.append(
                slice(*(each if each is None else operator.index(each) for each in bounds))
            )
        elif type(part) is bool or (getattr(part, "shape", None) == () and part.dtype == bool):
            static.append(Flag(bool(part)))
        elif part is None or part is ... or isinstance(part, int | np.integer):
            static.append(part)
        else:
            found = _index_arrays(part, x, key)
            static += [ARRAY] * len(found)
            arrays += found
    return apply(INDEX, x, *arrays, key=tuple(static))


def _index_arrays(part: Any, x: Value, key: Any) -> Sequence[Value]:
    """Integer arrays that pick the same places as `part`."""
    if not isinstance(part, Tensor | np.ndarray):
        part = np.array(part)
        part = part if part.size else part.astype(np.intp)
    if part.dtype == bool:
        np.broadcast_to(False, x.shape)[key]  # raises if the mask has the wrong shape
        return np.nonzero(np.asarray(part))
    if part.dtype.kind not in "iu":
        raise IndexError(f"An index holds integers or booleans; got {part.dtype}.")
    return [part]
