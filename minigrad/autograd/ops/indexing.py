"""Indexing, and its adjoint: adding values into the places that an index picks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np

from ..primitive import Deferred, Value, builtin
from ..tensor import Tensor

# An index is a static `key` of integers and slices. Index arrays are operands of the node, and
# the key holds this mark in the place of each.
ARRAY = "array"
Key = tuple[Any, ...]
Shape = tuple[int, ...]


class Flag(Enum):
    """True or False in a key. Keys are compared, and a plain True would equal the index 1."""

    FALSE, TRUE = False, True

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value)


class Patch(Deferred):
    """A gradient that is zero outside one index. Many of them are added into one buffer;
    spelling out the zeros for each `x[t]` of a loop would cost T²."""

    __slots__ = ("arrays", "key", "shape", "size", "values")

    def __init__(self, values: Value, key: Key, arrays: Sequence[Value], shape: Shape) -> None:
        self.values, self.key, self.arrays = values, key, arrays
        self.shape, self.size = shape, values.size

    @staticmethod
    def total(shares: Sequence[Patch]) -> Value:
        if isinstance(shares[0].values, Tensor):
            operands = [operand for each in shares for operand in (each.values, *each.arrays)]
            return scatter(*operands, keys=[each.key for each in shares], shape=shares[0].shape)
        shape, values = shares[0].shape, shares[0].values
        by_columns = len(shape) == values.ndim == 2 and values.flags.fnc and not shares[0].arrays
        total = np.zeros(shape, values.dtype, "F" if by_columns else "C")  # as the slices lie
        for patch in shares:
            patch.add_to(total)
        return total

    def add_to(self, total: np.ndarray) -> None:
        if not self.arrays:
            total[self.key] += self.values
        elif self.key == (ARRAY,) and total.flags.c_contiguous:  # rows: add.at is faster when flat
            width = math.prod(total.shape[1:])
            places = np.asarray(self.arrays[0], np.intp).reshape(-1, 1) * width + np.arange(width)
            np.add.at(total.reshape(-1), places.ravel(), self.values.ravel())
        else:  # unlike +=, add.at counts an index that occurs twice
            np.add.at(total, _filled(self.key, self.arrays), self.values)


def _filled(key: Key, arrays: Sequence[Value]) -> Key:
    remaining = iter(arrays)
    return tuple(next(remaining) if part is ARRAY else part for part in key)


def _index(x: Value, *arrays: Value, key: Key) -> Value:
    return np.asarray(x)[_filled(key, arrays) if arrays else key]


def _index_rule(g: Value, y: Value, x: Value, *arrays: Value, key: Key) -> list[Patch]:
    return [Patch(g, key, arrays, x.shape)]


def patches(operands: Sequence[Value], keys: Sequence[Key], shape: Shape) -> Iterator[Patch]:
    """Regroup the operands of `scatter`: each key's values are followed by its index arrays."""
    remaining = iter(operands)
    for key in keys:
        values, *arrays = itertools.islice(remaining, 1 + key.count(ARRAY))
        yield Patch(values, key, arrays, shape)


def _scatter(*operands: Value, keys: Sequence[Key], shape: Shape) -> np.ndarray:
    return Patch.total(list(patches(operands, keys, shape)))


def _scatter_rule(g: Value, y: Value, *operands: Value, **params: Any) -> Iterator[Value]:
    for patch in patches(operands, **params):
        yield index(g, *patch.arrays, key=patch.key)
        yield from [None] * len(patch.arrays)


index = builtin("index", _index, joint_rule=_index_rule, promotes=False)
scatter = builtin("scatter", _scatter, joint_rule=_scatter_rule, promotes=False)


def getitem(x: Value, key: Any) -> Value:
    """`x[key]`, with NumPy's basic and advanced indexing."""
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
    return index(x, *arrays, key=tuple(static))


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
