"""Parts of a node, such as one step's elements, and their subscripts across changes of shape."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from ...autograd.core import Node
from ...autograd.ops.shapes import regrouping
from ...autograd.shape_rules import Shape
from ...runs.elements import NONE
from ...runs.timeline import Timeline
from ..terms.indices import Index, Subscript, indices_for, indices_in, new_indices

At = tuple[Subscript, ...]  # a subscript for each axis of a node


class Piece(NamedTuple):
    """The elements of `node` at the subscripts `at`, whose indices are `indices_for(shape)`."""

    node: Node
    at: At

    @staticmethod
    def whole(node: Node) -> Piece:
        return Piece(node, everywhere(node.value.shape))

    @staticmethod
    def read_at(node: Node, at: At) -> tuple[Piece, At]:
        """Return the piece that `at` picks, and the subscripts that `at` gives that piece."""
        indices = indices_in(at)
        own = dict(zip(indices, map(Subscript.of, indices_for(x.size for x in indices))))
        return Piece(node, tuple(x.substituted(own) for x in at)), (*map(Subscript.of, indices),)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(index.size for index in indices_in(self.at))

    def of(self, array: np.ndarray) -> np.ndarray:
        """Take this piece from an array of the node's shape, such as its value or gradient."""
        if self.at == everywhere(array.shape):
            return array.reshape(self.shape)
        indices = indices_in(self.at)
        return np.asarray(array[tuple(each.positions(indices) for each in self.at)])

    @property
    def value(self) -> np.ndarray:
        return self.of(self.node.value)


@functools.lru_cache(1024)
def everywhere(shape: Shape, first: int = 1) -> At:
    """Subscripts that run over a whole array. An axis of size 1 needs no index."""
    indices = iter(indices_for((size for size in shape if size != 1), first))
    return tuple(Subscript() if size == 1 else Subscript.of(next(indices)) for size in shape)


def long_axes(at: At, shape: Shape) -> At:
    """Drop the subscripts of the axes of size 1, which variables do not have."""
    return tuple(subscript for subscript, size in zip(at, shape) if size != 1)


def broadcast(at: At, shape: Shape) -> At:
    """The subscripts of an operand of this shape, given those of an elementwise result."""
    own = at[len(at) - len(shape) :]
    return tuple(Subscript() if size == 1 else each for each, size in zip(own, shape))


@functools.lru_cache(1024)
def reshaped(before: Shape, after: Shape, at: At) -> tuple[At, Subscript | None, list[Index]]:
    """The subscripts of a reshape's operand, given those of its result.

    If the reshape merged axes, as it does attention heads, there may be no such subscripts. Then
    the operand gets new indices, and the other two results are the position in their flattened
    array and the indices themselves. Otherwise those two are None and an empty list.
    """
    kept, old, new = regrouping(before, after)
    found = [at[kept[axis]] if axis in kept else Subscript() for axis in range(len(before))]
    if not old:
        return tuple(found), None, []
    merged = indices_for(after[axis] for axis in new)
    flat = Subscript.flat(merged).substituted({x: at[axis] for x, axis in zip(merged, new)})
    sizes = [before[axis] for axis in old]
    positions = np.unravel_index(flat.positions(flat.indices), sizes)
    own = [Subscript.fitting(each, flat.indices) for each in positions]
    indices = [] if all(own) else list(new_indices(at, sizes))
    for axis, subscript in zip(old, map(Subscript.of, indices) if indices else own):
        found[axis] = subscript or Subscript()
    return tuple(found), flat if indices else None, indices


class TimeAxis(NamedTuple):
    """The axis along which a node holds several steps, each with as many evenly spaced rows."""

    axis: int
    steps: np.ndarray  # for each row, its step
    places: np.ndarray  # for each row, its position among those of its step
    rows: dict[int, tuple[int, int]]  # for each step: its first row, and the distance to its next

    @property
    def size(self) -> int:
        return len(self.steps) // len(self.rows)

    def at(self, step: int, index: Index) -> Subscript:
        """A step's rows. The index runs over them, if there are several."""
        start, stride = self.rows[step]
        return Subscript.total(start, [(index, stride)])


def time_axis(timeline: Timeline, node: Node) -> TimeAxis | None:
    """Find the axis along which a node holds the steps of one sequence, if there is one."""
    when = timeline.when(node)
    if isinstance(when, int) or max(when.shape) < when.size or NONE in when:
        return None
    axis = int(np.argmax(when.shape)) + node.value.ndim - when.ndim
    leaders, steps = zip(*(timeline.columns[moment] for moment in when.ravel().tolist()))
    by_step: dict[int, list[int]] = {}
    for row, step in enumerate(steps):
        by_step.setdefault(step, []).append(row)
    places, rows = np.zeros(len(steps), int), {}
    for step, own in sorted(by_step.items()):
        strides = set(np.diff(own).tolist()) or {0}
        if len(strides) > 1 or len(own) * len(by_step) != len(steps):
            return None
        places[own], rows[step] = range(len(own)), (own[0], strides.pop())
    return TimeAxis(axis, np.array(steps), places, rows) if len(set(leaders)) == 1 else None


def pieces_along(node: Node, time: TimeAxis) -> dict[int, Piece]:
    """Each step's piece of a node."""
    shape = list(node.value.shape)
    shape[time.axis] = time.size
    at = list(everywhere(tuple(shape)))
    index = (at[time.axis].indices or [Index(0, range(1))])[0]
    before, after = at[: time.axis], at[time.axis + 1 :]
    return {step: Piece(node, (*before, time.at(step, index), *after)) for step in time.rows}


def array_shape(piece: Piece) -> tuple[int, ...]:
    """A piece's shape with the node's axes of size 1 kept, and its time axis left out."""
    sizes = [math.prod(index.size for index in each.indices) for each in piece.at]
    whole = piece.node.value.shape
    return tuple(size for size, full in zip(sizes, whole) if size > 1 or full == 1)
