"""A graph in which every value has two axes: a number, a column, a row or a matrix.

Its nodes are ordinary ones, so the engine's rules apply to them. As it is built, a slice of a
packed product becomes the product of a slice of its weight, so each gate has weights of its own.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Node, Primitive
from ...autograd.shape_rules import Shape
from ...tracing.ir import Type, result_type

FLOAT = np.dtype(np.float64)


class Piece(NamedTuple):
    """All of a weight, or a block of it."""

    weight: Node
    ranges: tuple[range, ...]  # one for each of the weight's own axes


def is_number(node: Node) -> bool:
    return isinstance(node.value, np.ndarray) and node.value.size == 1


def essential(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def flat(shape: Shape) -> tuple[int, int]:
    """The two axes of a value of this shape. A vector is a column."""
    first, *others = essential(shape) or [1]
    return first, math.prod(others)


class Matrices:
    def __init__(self, splits_weights: bool) -> None:
        self.splits_weights = splits_weights
        self.names: dict[Node, str] = {}  # that the cell gave
        self.pieces: dict[Node, Piece] = {}
        self.calls: dict[Node, tuple[str, list[Node]]] = {}  # the results of composite functions
        self.obstacles: dict[Node, str] = {}  # what has no such form, and why
        self._made: dict[object, Node] = {}

    def make(self, primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        """The node for an operation; the same one, if it is asked for again. It is a tracer too."""
        inputs = tuple(self.number(x.value) if is_number(x) else x for x in inputs)
        first = inputs[0]
        if primitive is ops.TRANSPOSE and first.value.size == 1:
            return first
        if primitive is first.primitive is ops.TRANSPOSE and not self._stays_whole(first):
            return first.inputs[0]
        key = primitive, inputs, repr(params)
        if key not in self._made:
            types = [Type(each.value.shape, each.value.dtype) for each in inputs]
            value = result_type(primitive, types, params)
            self._made[key] = Node(value, primitive, inputs, params)
        return self._made[key]

    def do(self, primitive: Primitive, *inputs: Node, **params: Any) -> Node:
        return self.make(primitive, inputs, params)

    def number(self, array: np.ndarray) -> Node:
        """An array's first element. As text, a float32 is the 0.1 that was typed."""
        first = array.flat[0]
        number = float(str(first)) if array.dtype.kind == "f" else first.item()
        return self._made.setdefault((number, type(number)), Node(np.full((1, 1), number)))

    def leaf(self, shape: Shape, dtype: np.dtype = FLOAT) -> Node:
        node = Node(Type(flat(shape), FLOAT if dtype.kind == "f" else dtype))
        if len(essential(shape)) > 2:
            self.obstacles[node] = f"has a value of shape {essential(shape)}"
        return node

    def piece(self, weight: Node, ranges: tuple[range, ...]) -> Node:
        piece = Piece(weight, ranges)
        if piece not in self._made:
            self._made[piece] = self.leaf(tuple(map(len, ranges)))
            self.pieces[self._made[piece]] = piece
        return self._made[piece]

    def turned(self, node: Node) -> Node:
        return self.do(ops.TRANSPOSE, node, axes=(1, 0))

    def upright(self, node: Node) -> Node:
        return self.turned(node) if node.value.shape[0] == 1 else node

    def times(self, left: Node, right: Node) -> Node:
        """A matrix product. W [x; h] is written W_x x + W_h h."""
        if 1 in (left.value.size, right.value.size):
            return self.do(ops.multiply, left, right)
        is_joined = right.primitive is ops.CONCATENATE and right.params.get("axis") == 0
        if not is_joined or self._stays_whole(right) or not self._can_split(left, 1):
            return self.do(ops.MATMUL, left, right)
        terms, start = [], 0
        for part in right.inputs:
            columns = range(start, start + part.value.shape[0])
            terms.append(self.times(self.sliced(left, 1, columns), part))
            start = columns.stop
        return functools.reduce(functools.partial(self.do, ops.add), terms)

    def sliced(self, node: Node, axis: int, picked: range) -> Node:
        if node.value.shape[axis] in (1, len(picked)):
            return node
        if not self._can_split(node, axis):
            key = (slice(None),) * axis + (slice(picked.start, picked.stop),)
            return self.do(ops.INDEX, node, key=key)
        if node.primitive is ops.TRANSPOSE:
            return self.turned(self.sliced(node.inputs[0], 1 - axis, picked))
        if node.primitive is ops.MATMUL:
            factors = list(node.inputs)
            factors[axis] = self.sliced(factors[axis], axis, picked)
            return self.times(*factors)
        if node.primitive:
            operands = tuple(self.sliced(each, axis, picked) for each in node.inputs)
            return self.make(node.primitive, operands, node.params)
        weight, ranges = self.pieces[node]
        own = [number for number, each in enumerate(ranges) if len(each) > 1][axis]
        part = ranges[own][picked.start : picked.stop]
        piece = self.piece(weight, (*ranges[:own], part, *ranges[own + 1 :]))
        return self.turned(piece) if axis == 0 and len(picked) == 1 else piece

    def _stays_whole(self, node: Node) -> bool:
        return node in self.names or node in self.calls or node in self.obstacles

    def _can_split(self, node: Node, axis: int) -> bool:
        """Whether slices along this axis can be taken of weights instead."""
        if not self.splits_weights or self._stays_whole(node):
            return False
        if node.primitive is ops.TRANSPOSE:
            return self._can_split(node.inputs[0], 1 - axis)
        if node.primitive is ops.MATMUL:
            return self._can_split(node.inputs[axis], axis)
        if node.primitive and node.primitive.elementwise:
            return all(x.value.shape[axis] == 1 or self._can_split(x, axis) for x in node.inputs)
        return node in self.pieces
