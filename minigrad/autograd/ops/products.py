"""The matrix product."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import overload

import numpy as np

from ..deferred import Deferred
from ..mode import mode
from ..primitive import Layout, Shape, Value
from ..tensor import NoTensor, Tensor, TensorLike, apply, promoted_nodes
from .declaring import broadcast, builtin, unchanged
from .shapes import concatenate, expand_dims, reshape, squeeze, swapaxes

__all__ = ["matmul"]


class Product(Deferred):
    """The gradient `a.T @ b` of a weight. A sum of these is one product of stacked rows."""

    __slots__ = ("a", "b", "size")

    def __init__(self, a: Value, b: Value) -> None:
        self.a, self.b, self.size = a, b, a.size + b.size

    @staticmethod
    def total(shares: Sequence[Product]) -> Value:
        if mode.tracer:  # a compiler stacks the rows of all the steps, and need not know how many
            return functools.reduce(operator.add, map(Product.alone, shares))
        a, b = [_rows(each.a) for each in shares], [_rows(each.b) for each in shares]
        if len(shares) == 1:
            return apply(MATMUL, a[0].T, b[0])
        return apply(MATMUL, concatenate(a).T, concatenate(b))

    def alone(self) -> Value:
        a, b = (x[None] if x.ndim == 1 else x for x in (self.a, self.b))
        product = apply(MATMUL, swapaxes(a, -1, -2), b)
        return product.sum(range(a.ndim - 2)) if a.ndim > 2 else product


def _rows(x: Value) -> Value:
    """A stack of matrices as one tall matrix: one large product beats many small ones."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if b.ndim > 2:
        return a @ b
    if a.ndim > 2:
        return (_rows(a) @ b).reshape(*a.shape[:-1], b.shape[1])
    if b.size >= 1 << 15 and len(a) <= 128:  # the same, but faster for one step of a large layer
        return b.T.dot(a.T).T
    return a.dot(b)


def _by_left(g: Value, y: Value, a: Value, b: Value) -> Value:
    return apply(MATMUL, g, b.T if b.ndim == 2 else swapaxes(b, -1, -2))


def _by_right(g: Value, y: Value, a: Value, b: Value) -> Value:
    return Product(a, g) if b.ndim == 2 else apply(MATMUL, swapaxes(a, -1, -2), g)


def _product_layout(a: Shape, b: Shape) -> Layout:
    """`b` has at least two axes. `a` has one only where `b` has two."""
    if a[-1] != b[-2]:
        raise ValueError("the last axis on the left must match the rows on the right")
    stacks, (left, right) = broadcast(a[:-2], b[:-2])
    shape = (*stacks, *a[-2:-1], b[-1])
    rows = {len(a) - 2: len(shape) - 2} if len(a) > 1 else {}
    return Layout(shape, (left | rows, right | {len(b) - 1: len(shape) - 1}))


def _affine(x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
    product = _product(x, w.T)
    if b is None:
        return product
    return np.add(product, b, product if product.dtype == b.dtype else None)


def _affine_layout(x: Shape, w: Shape, *bias: Shape) -> Layout:
    shape, (rows, _) = _product_layout(x, w[::-1])
    return Layout(shape, (rows, *({0: len(shape) - 1} for _ in (w, *bias))))


MATMUL = builtin(
    "matmul", _product, _by_left, _by_right, layout=_product_layout, symbol="@", binding=2
)

# `x @ w.T + b` as one node in place of three. It borrows the rules of the product and the sum.
AFFINE = builtin(
    "affine",
    _affine,
    lambda g, y, x, w, b=None: _by_left(g, y, x, w.T),
    lambda g, y, x, w, b=None: _by_right(x, y, g, w),  # (x.T @ g).T, which is g.T @ x
    unchanged,
    layout=_affine_layout,
)


@overload
def matmul(a: NoTensor, b: NoTensor) -> np.ndarray: ...
@overload
def matmul(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def matmul(a: NoTensor, b: Tensor) -> Tensor: ...
def matmul(a: Value, b: Value) -> Value:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices."""
    a, b = (x if hasattr(x, "shape") else np.asarray(x) for x in (a, b))
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(
            f"Cannot multiply shapes {left} @ {right}: the last axis on the left must match "
            "the rows on the right."
        )
    if 1 in (len(left), len(right)) and isinstance(a, Tensor) != isinstance(b, Tensor):
        a, b = map(Tensor.of, promoted_nodes(MATMUL, (a, b)))  # so the graph has the vector itself
    if len(right) == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if len(left) == 1:
        return squeeze(apply(MATMUL, expand_dims(a, 0), b), -2)
    return apply(MATMUL, a, b)
