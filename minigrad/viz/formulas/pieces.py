"""Some elements of a node, such as those of one step, and how to find them through its moves."""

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
from ..terms.indices import Index, Subscript, indices_for, indices_in

At = tuple[Subscript, ...]  # one for each axis of a node


class Piece(NamedTuple):
    """Its subscripts have the indices that `indices_for` gives for its shape."""

    node: Node
    at: At

    @staticmethod
    def whole(node: Node) -> Piece:
        return Piece(node, everywhere(node.value.shape))

    @staticmethod
    def read_at(node: Node, at: At) -> tuple[Piece, At]:
        """The piece that some subscripts pick, and those of its own axes."""
        indices = indices_in(at)
        own = dict(zip(indices, map(Subscript.of, indices_for(x.size for x in indices))))
        return Piece(node, tuple(x.substituted(own) for x in at)), (*map(Subscript.of, indices),)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(index.size for index in indices_in(self.at))

    def of(self, array: np.ndarray) -> np.ndarray:
        """Its part of an array of the node's shape, such as the value or the gradient."""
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
    return tuple(subscript for subscript, size in zip(at, shape) if size != 1)


def broadcast(at: At, shape: Shape) -> At:
    """The subscripts of an operand of this shape, given those of an elementwise result."""
    own = at[len(at) - len(shape) :]
    return tuple(Subscript() if size == 1 else each for each, size in zip(own, shape))


@functools.lru_cache(1024)
def reshaped(before: Shape, after: Shape, at: At) -> tuple[At, Subscript | None, list[Index]]:
    """The subscripts of a reshape's operand, given those of its result.

    One index cannot run over heads that were merged into one axis. Then the operand gets new
    indices, which are returned too, with the position in their flattened array that is meant.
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
    first = 1 + max((index.number for index in indices_in(at)), default=0)
    indices = [] if all(own) else list(indices_for(sizes, first))
    for axis, subscript in zip(old, map(Subscript.of, indices) if indices else own):
        found[axis] = subscript or Subscript()
    return tuple(found), flat if indices else None, indices


class TimeAxis(NamedTuple):
    """The axis along which a node holds several steps, each with as many evenly spaced rows."""

    axis: int
    steps: np.ndarray  # for each row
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
    """A piece's shape as the graph has it: with the axes of size 1, but for that of its step."""
    sizes = [math.prod(index.size for index in each.indices) for each in piece.at]
    whole = piece.node.value.shape
    return tuple(size for size, full in zip(sizes, whole) if size > 1 or full == 1)
