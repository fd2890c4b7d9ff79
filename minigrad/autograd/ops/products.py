"""The matrix product."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import overload

import numpy as np

from ..arrays import plain_array
from ..core import Value, apply, mode
from ..deferred import Term
from ..promotion import promoted_tensors
from ..shape_rules import Shape, ShapeInfo, broadcast
from .declaring import NoTensor, Tensor, TensorLike, builtin, unchanged
from .shapes import concatenate, expand_dims, reshape, squeeze, swapaxes

__all__ = ["matmul"]


class Product(Term):
    """The gradient `a.T @ b` of a weight, not yet computed.

    The sum of these over all the steps equals one product, of all the `a` and all the `b` stacked.
    """

    __slots__ = ("a", "b", "size")

    def __init__(self, a: Value, b: Value) -> None:
        self.a, self.b, self.size = a, b, a.size + b.size

    @staticmethod
    def total(terms: Sequence[Product]) -> Value:
        if mode.tracer:  # The number of rows may be unknown, and the compiler stacks them itself.
            return functools.reduce(operator.add, map(Product.unstacked, terms))
        a, b = [_rows(each.a) for each in terms], [_rows(each.b) for each in terms]
        if len(terms) == 1:
            return apply(MATMUL, a[0].T, b[0])
        return apply(MATMUL, concatenate(a).T, concatenate(b))

    def unstacked(self) -> Value:
        """This term alone, computed without merging its leading axes into rows."""
        a, b = (x[None] if x.ndim == 1 else x for x in (self.a, self.b))
        product = apply(MATMUL, swapaxes(a, -1, -2), b)
        return product.sum(tuple(range(a.ndim - 2))) if a.ndim > 2 else product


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


def _left_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    """For y = a @ b, the gradient of `a` is g @ b.T."""
    return apply(MATMUL, g, b.T if b.ndim == 2 else swapaxes(b, -1, -2))


def _right_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    """For y = a @ b, the gradient of `b` is a.T @ g. For a single matrix it is deferred."""
    return Product(a, g) if b.ndim == 2 else apply(MATMUL, swapaxes(a, -1, -2), g)


def _product_shape(a: Shape, b: Shape) -> ShapeInfo:
    """`b` is never a vector, and `a` is one only if `b` is a single matrix."""
    stacks = broadcast(a[:-2], b[:-2])
    shape = (*stacks.shape, *a[-2:-1], b[-1])
    left, right = stacks.kept_axes
    rows = {len(a) - 2: len(shape) - 2} if len(a) > 1 else {}
    columns = {len(b) - 1: len(shape) - 1}
    inner = [(0, len(a) - 1), (1, len(b) - 2)]
    return ShapeInfo(shape, [left | rows, right | columns], any_length=[inner])


def _affine(x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
    product = _product(x, w.T)
    if b is None:
        return product
    return np.add(product, b, out=product if product.dtype == b.dtype else None)


def _affine_shape(x: Shape, w: Shape, *bias: Shape) -> ShapeInfo:
    last = len(x) - 1
    kept = [{axis: axis for axis in range(last)}, *({0: last} for _ in (w, *bias))]
    return ShapeInfo((*x[:last], w[0]), kept, any_length=[[(0, last), (1, 1)]])


MATMUL = builtin(
    "matmul", _product, _left_rule, _right_rule, shape_rule=_product_shape, symbol="@", binding=2
)

# `x @ w.T + b` as one node in place of three. It borrows the rules of the product and the sum.
AFFINE = builtin(
    "affine",
    _affine,
    lambda g, y, x, w, b=None: _left_rule(g, y, x, w.T),
    lambda g, y, x, w, b=None: _right_rule(x, y, g, w),  # (x.T @ g).T, which is g.T @ x
    unchanged,
    shape_rule=_affine_shape,
)


@overload
def matmul(a: NoTensor, b: NoTensor) -> np.ndarray: ...
@overload
def matmul(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def matmul(a: NoTensor, b: Tensor) -> Tensor: ...
def matmul(a: Value, b: Value) -> Value:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices."""
    a, b = (x if hasattr(x, "shape") else plain_array(x) for x in (a, b))
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(
            f"Cannot multiply shapes {left} @ {right}: the last axis on the left must match "
            "the rows on the right."
        )
    if 1 in (len(left), len(right)) and isinstance(a, Tensor) != isinstance(b, Tensor):
        a, b = promoted_tensors(MATMUL, (a, b))  # Record an array before it is reshaped.
    if len(right) == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if len(left) == 1:
        return squeeze(apply(MATMUL, expand_dims(a, 0), b), -2)
    return apply(MATMUL, a, b)
