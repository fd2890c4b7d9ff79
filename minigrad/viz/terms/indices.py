"""Indices, and the subscripts that are made of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Index(NamedTuple):
    """An index, such as the j of Σ_j. Its number identifies it, and is negative if it is bound."""

    number: int
    positions: range | tuple[int, ...]  # the values that it takes
    is_time: bool = False  # it counts steps, and so is no axis of any array

    @property
    def size(self) -> int:
        return len(self.positions)

    def fresh(self) -> Index:
        """Return an index with the same positions that no term uses yet."""
        return self._replace(number=next(_unused_numbers))


_unused_numbers = itertools.count(1_000_000)

TIME = Index(0, (), is_time=True)  # the t of a line; the line says which steps it takes
LOSS_STEP = Index(-1, (), is_time=True)  # the s of a truncated gradient: the step whose loss it is


def indices_for(shape: Iterable[int], first: int = 1) -> tuple[Index, ...]:
    """An index for each axis of an array."""
    return tuple(Index(number, range(size)) for number, size in enumerate(shape, first))


class Subscript(NamedTuple):
    """A position along an axis or in time: `start` plus a multiple of each of some indices."""

    start: int = 0
    strides: tuple[tuple[Index, int], ...] = ()  # the longest stride first

    @staticmethod
    def of(index: Index, start: int = 0) -> Subscript:
        return Subscript(start, ((index, 1),))

    @staticmethod
    def total(start: int, strides: Iterable[tuple[Index, int]]) -> Subscript:
        """Build a subscript, adding up the strides of an index that occurs more than once."""
        found: dict[Index, int] = {}
        for index, stride in strides:
            found[index] = found.get(index, 0) + stride
        kept = [(index, stride) for index, stride in found.items() if stride]
        return Subscript(start, tuple(sorted(kept, key=lambda pair: -abs(pair[1]))))

    @staticmethod
    def flat(indices: Sequence[Index], start: int = 0) -> Subscript:
        """The position of an element in a flattened array that has an axis for each index."""
        strides, stride = [], 1
        for index in reversed(indices):
            strides.append((index, stride))
            stride *= index.size
        return Subscript.total(start, strides)

    @staticmethod
    def fitting(positions: np.ndarray, indices: Sequence[Index]) -> Subscript | None:
        """Find the subscript that takes these positions, or None if they are not evenly spaced."""
        positions = np.broadcast_to(positions, [index.size for index in indices])
        start = int(positions.flat[0])
        strides = [int(positions.take(1, axis).flat[0]) - start for axis in range(len(indices))]
        found = Subscript.total(start, zip(indices, strides))
        return found if (found.positions(indices) == positions).all() else None

    @property
    def indices(self) -> list[Index]:
        return [index for index, _ in self.strides]

    def plain(self, size: int) -> Index | None:
        """Return its index if it is a single index that covers a whole axis of this size."""
        if len(self.strides) == 1 and not self.start:
            index, stride = self.strides[0]
            if stride == 1 and index.positions == range(size) and not index.is_time:
                return index
        return None

    def as_slice(self, index: Index) -> tuple[Subscript, Subscript | None, int]:
        """The start, stop and stride of the slice that it takes as `index` runs.

        As in Python, a slice that runs backwards through position 0 has no stop.
        """
        first, stride = self.substituted({index: Subscript()}), dict(self.strides)[index]
        stop = first.scaled(1, stride * (index.size - 1) + (1 if stride > 0 else -1))
        return first, None if stop == Subscript(-1) else stop, stride

    def scaled(self, factor: int, offset: int) -> Subscript:
        strides = ((index, stride * factor) for index, stride in self.strides)
        return Subscript.total(self.start * factor + offset, strides)

    def substituted(self, values: Mapping[Index, Subscript]) -> Subscript:
        start, strides = self.start, []
        for index, stride in self.strides:
            value = values.get(index) or Subscript.of(index)
            start += stride * value.start
            strides += [(inner, stride * factor) for inner, factor in value.strides]
        return Subscript.total(start, strides)

    def positions(self, indices: Sequence[Index]) -> np.ndarray:
        """The positions that it takes, as an array with an axis for each of these indices."""
        found = np.full([1] * len(indices), self.start)
        for index, stride in self.strides:
            shape = [index.size if each == index else 1 for each in indices]
            found = found + stride * np.reshape(index.positions, shape)
        return found


def indices_in(subscripts: Iterable[Subscript]) -> list[Index]:
    return list(dict.fromkeys(index for each in subscripts for index, _ in each.strides))


def new_indices(beside: Iterable[Subscript], sizes: Iterable[int]) -> tuple[Index, ...]:
    """Return indices that `beside` does not use. Unlike `fresh`, equal calls give equal ones."""
    return indices_for(sizes, 1 + max((index.number for index in indices_in(beside)), default=0))
