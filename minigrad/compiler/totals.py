"""The pass that takes sums over time as early as possible.

A weight's gradient is the sum of one product for each step, which is one tall product. Each total
is a primitive that takes its operands for many steps, time first, and gives their sum.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..autograd import ops
from ..autograd.ops.elementwise import ASTYPE
from ..autograd.ops.indexing import ROWS
from ..autograd.primitive import Primitive
from .ir import Level, Loop, Type, Var
from .simplify import add_up, merge_repeats, transposed


def _merged(x: np.ndarray) -> np.ndarray:
    """(time, rows, ...) as (time × rows, ...)."""
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])


def _total_of_rows(x: np.ndarray) -> np.ndarray:
    rows = _merged(x)
    if rows.ndim == 2 and rows.flags.c_contiguous:  # BLAS is the faster adder
        return np.ones((1, len(rows)), x.dtype).dot(rows)
    return rows.sum(0, keepdims=True)


TOTAL = Primitive("total", lambda x: x.sum(0))
TOTAL_OF_ROWS = Primitive("total_of_rows", _total_of_rows)
TOTAL_OF_PRODUCTS = Primitive("total_of_products", lambda a, b: _merged(a).T @ _merged(b))
TOTAL_OF_LOOKUPS = Primitive("total_of_lookups", ops.SCATTER.forward)
TOTALS = (TOTAL, TOTAL_OF_ROWS, TOTAL_OF_PRODUCTS, TOTAL_OF_LOOKUPS)

LINEAR = (ops.add, ops.subtract, ops.negative, ops.SUM, ops.TRANSPOSE, ops.RESHAPE)
NARROW = 64  # a product is slow if its result has fewer columns; it is then taken transposed


def with_totals(loop: Loop) -> Loop:
    """The loop, with each summed output replaced by its sum over time."""
    varying = {var for var, level in loop.levels.items() if level != Level.FIXED}

    def pairs(a: Var, b: Var) -> list[tuple[Var, Var]]:
        """The sweep stacks the rows of a weight's several uses. Take them apart again."""
        if a.primitive is b.primitive is ops.CONCATENATE and a.params == b.params == {"axis": 0}:
            heights = [[part.shape[0] for part in each.inputs] for each in (a, b)]
            if heights[0] == heights[1] and varying.issuperset(a.inputs + b.inputs):
                return list(zip(a.inputs, b.inputs))
        return [(a, b)]

    def total(var: Var) -> Var:
        if not var.inputs or not varying.issuperset(var.inputs):
            return Var(var.type, TOTAL, (var,))
        first = var.inputs[0]
        if var.primitive is ops.SUM and 0 in var.params["axis"]:
            one_row = Type((1, *first.shape[1:]), first.dtype)
            return replace(var, inputs=(Var(one_row, TOTAL_OF_ROWS, (first,)),))
        if var.primitive is ops.MATMUL and len(first.shape) == len(var.shape) == 2:
            return add_up([_product(a, b) for a, b in pairs(transposed(first), var.inputs[1])])
        if var.primitive is ops.SCATTER and all(key == ROWS for key in var.params["keys"]):
            return Var(var.type, TOTAL_OF_LOOKUPS, var.inputs, var.params)
        if var.primitive in LINEAR or (var.primitive is ASTYPE and var.dtype < first.dtype):
            return replace(var, inputs=tuple(map(total, var.inputs)))
        return Var(var.type, TOTAL, (var,))

    summed = tuple(total(var) if var in varying else var for var in loop.summed)  # or else zeros
    return merge_repeats(replace(loop, summed=summed))


def _product(a: Var, b: Var) -> Var:
    """The total of `a.T @ b`."""
    if b.shape[1] < min(NARROW, a.shape[1]):
        return transposed(_product(b, a))
    type = Type((a.shape[1], b.shape[1]), np.result_type(a.dtype, b.dtype))
    return Var(type, TOTAL_OF_PRODUCTS, (a, b))
