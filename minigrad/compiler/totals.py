"""Sums over time, taken as early as possible.

A weight's gradient is the sum of one product for each step, which is one tall product. Each
`total` primitive takes operands for many steps, time first, and gives their sum.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from ..autograd import ops
from ..autograd.graph import Node
from ..autograd.ops.indexing import ARRAY, patches, scatter
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor
from .loop import Level, Loop, again, building, op


def _merged(x: np.ndarray) -> np.ndarray:
    """(time, rows, ...) as (time × rows, ...)."""
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])


def _rows_total(x: np.ndarray) -> np.ndarray:
    rows = _merged(x)
    if rows.ndim == 2 and rows.flags.c_contiguous:  # BLAS is the faster adder
        return np.ones((1, len(rows)), x.dtype).dot(rows)
    return rows.sum(0, keepdims=True)


def _lookups(values: np.ndarray, ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return scatter(values, ids, keys=[(ARRAY,)], shape=shape)


total = Primitive("total", lambda x: x.sum(0))
total_of_rows = Primitive("total_of_rows", _rows_total)
total_of_products = Primitive("total_of_products", lambda a, b: _merged(a).T @ _merged(b))
total_of_lookups = Primitive("total_of_lookups", _lookups)
TOTALS = (total, total_of_rows, total_of_products, total_of_lookups)

NARROW = 64  # a product is slow if its result has fewer columns; it is then taken transposed


def with_totals(loop: Loop) -> Loop:
    """The loop, with each summed output replaced by its sum over time."""
    levels = loop.levels()
    made: dict[tuple[object, ...], Tensor] = {}

    def apply(primitive: Primitive, *operands: Tensor, **params: object) -> Tensor:
        inputs = tuple(x.node for x in operands)
        key = (primitive, inputs, *params.values())
        if key not in made:
            sample = primitive.forward(*(x.value[None] for x in inputs), **params)
            made[key] = Tensor.of(Node(np.asarray(sample), primitive, inputs, params))
        return made[key]

    def pairs(a: Node, b: Node) -> list[tuple[Node, Node]]:
        """The sweep stacks the rows of a weight's several uses. Take them apart again."""
        if op(a) == op(b) == "concatenate" and a.params == b.params == {"axis": 0}:
            heights = [[len(part.value) for part in x.inputs] for x in (a, b)]
            if heights[0] == heights[1] and all(levels[part] for part in a.inputs + b.inputs):
                return list(zip(a.inputs, b.inputs))
        return [(a, b)]

    def product(a: Node, b: Node) -> Tensor:
        if b.value.shape[1] < min(NARROW, a.value.shape[1]):
            return product(b, a).T
        return apply(total_of_products, Tensor.of(a), Tensor.of(b))

    def summed(node: Node) -> Tensor:
        name, operands = op(node), [Tensor.of(each) for each in node.inputs]
        if any(levels[each] == Level.FIXED for each in node.inputs):
            return apply(total, Tensor.of(node))
        if name == "sum" and 0 in node.params["axis"]:
            return again(node, [apply(total_of_rows, *operands)])
        if name == "matmul" and node.value.ndim == 2:
            left = node.inputs[0]
            undo = op(left) == "transpose" and left.params["axes"] == (1, 0)
            a, b = Tensor.of(left.inputs[0]) if undo else operands[0].T, operands[1]
            return functools.reduce(ops.add, itertools.starmap(product, pairs(a.node, b.node)))
        if name == "scatter" and set(map(repr, node.params["keys"])) == {repr((ARRAY,))}:
            parts = [
                apply(total_of_lookups, patch.values, *patch.arrays, shape=patch.shape)
                for patch in patches(operands, **node.params)
            ]
            return functools.reduce(ops.add, parts)
        if name in ("add", "subtract", "negative", "sum", "transpose", "reshape"):  # linear
            return again(node, [summed(each) for each in node.inputs])
        return apply(total, Tensor.of(node))

    with building():
        return replace(loop, summed=[summed(node).node for node in loop.summed])
