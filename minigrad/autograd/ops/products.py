"""The matrix product."""

from __future__ import annotations

import math

import numpy as np

from ..primitive import Value, builtin
from .shapes import expand_dims, reshape, shape_of, squeeze, swapaxes


def _rows(x: Value) -> Value:
    """A stack of matrices as one tall matrix: one large product beats many small ones."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _forward(a: Value, b: Value) -> Value:
    a, b = np.asarray(a), np.asarray(b)
    if b.ndim > 2:
        return a @ b
    if a.ndim == 2:
        return np.dot(a, b)
    return np.dot(_rows(a), b).reshape(*a.shape[:-1], b.shape[1])


def _transposed(x: Value) -> Value:
    return x.T if x.ndim == 2 else swapaxes(x, -1, -2)


def _by_left(g: Value, y: Value, a: Value, b: Value) -> Value:
    return _matmul(g, _transposed(b))


def _by_right(g: Value, y: Value, a: Value, b: Value) -> Value:
    return _matmul(_rows(a).T, _rows(g)) if b.ndim == 2 else _matmul(_transposed(a), g)


_matmul = builtin("matmul", _forward, _by_left, _by_right)


def matmul(a: Value, b: Value) -> Value:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices."""
    left, right = shape_of(a), shape_of(b)
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(
            f"Cannot multiply shapes {left} @ {right}: the last axis on the left must match "
            "the rows on the right."
        )
    if len(right) == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if len(left) == 1:
        return squeeze(_matmul(expand_dims(a, 0), b), -2)
    return _matmul(a, b)
