"""Sums over time that NumPy takes in one call. A weight's gradient is one tall product."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...autograd import ops
from ...autograd.ops.indexing import ROWS
from ...tracing.ir import Type, Var
from ...tracing.sizes import typical_size
from ..simplify import transposed
from ..totals import Total

NARROW = 64  # A product whose result has fewer columns is slow, so it is computed transposed.
LONG = 512  # more rows than this are added in partial sums, since a running sum would lose digits
TERMS = 64  # the number of rows in each partial sum


def _total_of_rows(x: np.ndarray) -> np.ndarray:
    """The sum over the first two axes, time and rows, as a single row."""
    rows = x.reshape(math.prod(x.shape[:2]), *x.shape[2:])
    while len(rows) > LONG:
        count, left_over = divmod(len(rows), TERMS)
        partial_sums = _sum(rows[left_over:].reshape(TERMS, count, *x.shape[2:]))
        rows = np.concatenate([rows[:left_over], partial_sums])
    return _sum(rows)[None]


def _sum(x: np.ndarray) -> np.ndarray:
    """The sum along the first axis."""
    if x.ndim > 1 and x.flags.c_contiguous:  # BLAS is the faster adder
        matrix = x.reshape(len(x), math.prod(x.shape[1:]))
        return np.ones(len(x), x.dtype).dot(matrix).reshape(x.shape[1:])
    return x.sum(0)


def _total_of_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    rows = math.prod(a.shape[:-1])
    return a.reshape(rows, a.shape[-1]).T @ b.reshape(rows, b.shape[-1])


TOTAL_OF_ROWS = Total("total_of_rows", _total_of_rows)
TOTAL_OF_PRODUCTS = Total("total_of_products", _total_of_products)
TOTAL_OF_LOOKUPS = Total("total_of_lookups", ops.SCATTER.forward)


def own_total(var: Var) -> Var | None:
    """The sum of `var` over time, if one call can take it from the operands; else None."""
    first = var.inputs[0]
    if var.primitive is ops.MATMUL and len(first.shape) == len(var.shape) == 2:
        return _product(transposed(first), var.inputs[1])
    if var.primitive is ops.SUM and first.primitive is ops.MATMUL and len(var.shape) == 2:
        a, b = first.inputs
        if var.params["axis"] == tuple(range(len(a.shape) - 2)) and a.shape[:-2] == b.shape[:-2]:
            return _product(transposed(a), b)
    if var.primitive is ops.SUM and 0 in var.params["axis"]:
        one_row = Type((1, *first.shape[1:]), first.dtype)
        return replace(var, inputs=(Var(one_row, TOTAL_OF_ROWS, (first,)),))
    if var.primitive is ops.SCATTER and all(key == ROWS for key in var.params["keys"]):
        return Var(var.type, TOTAL_OF_LOOKUPS, var.inputs, var.params)
    return None


def _product(a: Var, b: Var) -> Var:
    """The total of `a.T @ b`, over time and over all their rows."""
    if typical_size(b.shape[-1:]) < min(NARROW, typical_size(a.shape[-1:])):
        return transposed(_product(b, a))
    type = Type((a.shape[-1], b.shape[-1]), np.result_type(a.dtype, b.dtype))
    return Var(type, TOTAL_OF_PRODUCTS, (a, b))
