"""Products along axes. Their derivatives never divide by a factor, so they hold at zeros."""

from __future__ import annotations

import itertools
import operator

import numpy as np

from ..core import Value, apply
from ..provenance import composite
from ..shape_rules import Shape, ShapeInfo
from .declaring import Array, builtin
from .indexing import along
from .reductions import sum
from .shapes import (
    Axes,
    axes_of,
    axis_of,
    concatenate,
    reshape,
    shape_of,
    size_of,
    split,
    transpose,
)

__all__ = ["cumprod", "prod"]

FEW_FACTORS = 32  # up to this many become separate multiplications, which equations can show


def _cumprod_rule(g: Value, y: Value, x: Value, axis: int) -> Value:
    """The gradient of x[i] is y[i - 1] * s[i], where s[i] = g[i] + x[i + 1] * s[i + 1].

    Each pass doubles the number of terms that s holds, so log n passes do the work of n.
    """
    s, reach = g, 1
    factors = along(x, axis, 1)  # those between s[i] and s[i + reach]
    while reach < x.shape[axis]:
        if reach > 1:
            factors = along(factors, axis, 0, -reach // 2) * along(factors, axis, reach // 2)
        extended = along(s, axis, 0, -reach) + factors * along(s, axis, reach)
        s = concatenate([extended, along(s, axis, -reach)], axis)
        reach *= 2
    return concatenate([along(s, axis, 0, 1), along(y, axis, 0, -1) * along(s, axis, 1)], axis)


def _cumprod_shape(x: Shape, axis: int) -> ShapeInfo:
    """The rule above loops over the length of `axis`, so a compiled program has that built in."""
    return ShapeInfo(x, [{each: each for each in range(len(x)) if each != axis}])


# A primitive, because multiplying in any other order could overflow where NumPy's order does not.
CUMPROD = builtin("cumprod", np.cumprod, _cumprod_rule, shape_rule=_cumprod_shape)


@composite
def cumprod(x: Array, axis: int | None = None) -> Array:
    """Running products along `axis`; by default, along the flattened values."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = axis_of(x, axis)
    size = shape_of(x)[axis]
    if 0 < size <= FEW_FACTORS and hasattr(x, "dtype") and x.dtype.kind == "f":
        factors: Value = split(x, size, axis)
        products: Value = concatenate(itertools.accumulate(factors, operator.mul), axis)
        return products
    return apply(CUMPROD, x, axis=axis)


@composite
def prod(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The product along `axis`; by default, of everything."""
    shape = shape_of(x)
    axes: tuple[int, ...] = axes_of(x, axis)
    others: list[int] = [each for each in range(len(shape)) if each not in axes]
    sizes: list[int] = [shape[each] for each in others]
    count = size_of(x, axes)
    # Merge the reduced axes into one last axis, and take the last of its running products.
    if others != list(range(len(others))):
        x = transpose(x, [*others, *sorted(axes)])
    lines = reshape(x, [*sizes, count])
    last = len(others)
    product = along(cumprod(lines, last), last, -1) if count else sum(lines, last) + 1
    if keepdims:
        sizes = [1 if each in axes else size for each, size in enumerate(shape)]
    return reshape(product, sizes)
