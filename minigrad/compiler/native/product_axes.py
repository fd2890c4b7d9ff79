"""Recognising a matrix product in a sum of products, from the strides alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...autograd.shape_rules import Shape
from ...tracing.sizes import Size, typical_size
from .views import View

NARROW = 64  # A product whose result has fewer columns is slow.
TALL = 12  # the length assumed for the batch, in choosing the axis for a product's rows


class ProductAxes(NamedTuple):
    operands: list[View]  # the left one, and the right one
    loops: list[int | None]  # outer axes, then rows, terms and columns; None is an axis of size 1
    order: list[int]  # the order of the result's axes in memory


def is_weight(view: View, rows: Size | None) -> bool:
    """Whether it is the same for every step and row, so that it can be packed once."""
    return view.buffer.role == "fixed" and not view.moves_along(rows)


def product_axes(
    shape: Shape, factors: Sequence[View], summed: Sequence[int], rows: Size | None, is_total: bool
) -> ProductAxes | None:
    """The axes of `(m, k) @ (k, n)` in the product of two `factors`, summed along some axes.

    The result is None where a plain nest of loops is as fast, as it is for a vector times a matrix
    that is not a weight.
    """
    if not all(each.strides[axis] for each in factors for axis in summed):
        return None
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    kept = [axis for axis in axes if axis not in summed]
    adds_over_time = is_total and all(shape[axis] != rows for axis in kept)

    def length(axis: int) -> int:
        return typical_size(shape[axis : axis + 1])

    # Try each factor on the right. Prefer a weight there, and then a wide result.
    found = []
    for a, b in (factors, factors[::-1]):
        row_axes = [axis for axis in kept if a.strides[axis] and not b.strides[axis]]
        column_axes = [x for x in kept if b.strides[x] and not a.strides[x] and shape[x] != rows]
        has_weight = bool(summed) and is_weight(b, rows)
        if column_axes and (has_weight or (row_axes and (summed or adds_over_time))):
            m = max(row_axes, key=lambda x: TALL if shape[x] == rows else length(x), default=None)
            k = max(summed, key=lambda x: shape[x] != rows, default=None)
            n = column_axes[-1]
            others = [axis for axis in axes if axis not in (m, k, n)]
            order = sorted(range(len(shape)), key=lambda x: (shape[x] != rows, x == n, x == m))
            score = has_weight, min(NARROW, length(n)), n
            found.append((score, ProductAxes([a, b], [*others, m, k, n], order)))
    return max(found, key=lambda pair: pair[0])[1] if found else None
