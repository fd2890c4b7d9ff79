"""Operations along axes. A few are primitives; the rest get their gradients from those."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..context import composite
from ..primitive import Value, builtin
from .elementwise import abs, astype, detach, exp, log, subtract, where
from .shapes import Axes, axes_of, broadcast_to, expand_dims, flip, reshape, shape_of


def _restore(reduced: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """Put back the axes that a reduction removed, with size 1."""
    return reduced if keepdims or not reduced.ndim else expand_dims(reduced, axis)


def _sum_rule(g: Value, y: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return broadcast_to(_restore(g, axis, keepdims), x.shape)


def _extreme_rule(g: Value, y: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    loses = x != _restore(y, axis, keepdims)
    ties = sum(astype(~loses, x.dtype), axis, keepdims=True)
    return where(loses, 0, _restore(g, axis, keepdims) / where(ties == 0, 1, ties))


sum_over = builtin("sum", np.add.reduce, _sum_rule)
_max = builtin("max", np.maximum.reduce, _extreme_rule)
_min = builtin("min", np.minimum.reduce, _extreme_rule)
_cumsum = builtin(
    "cumsum", np.cumsum, lambda g, y, x, axis: flip(cumsum(flip(g, axis), axis), axis)
)
_argmax = builtin("argmax", np.argmax)


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The sum along `axis`; by default, of everything."""
    return sum_over(x, axis=axes_of(x, axis), keepdims=keepdims)


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The largest value along `axis`. Ties share the gradient evenly."""
    return _max(x, axis=axes_of(x, axis), keepdims=keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The smallest value along `axis`. Ties share the gradient evenly."""
    return _min(x, axis=axes_of(x, axis), keepdims=keepdims)


def argmax(x: Value, axis: int | None = None, keepdims: bool = False) -> Value:
    """The position of the first largest value."""
    return _argmax(x, axis=axis, keepdims=keepdims)


def cumsum(x: Value, axis: int | None = None) -> Value:
    """Running sums along `axis`; by default, along the flattened values."""
    if axis is None:
        return _cumsum(reshape(x, -1), axis=0)
    return _cumsum(x, axis=normalize_axis_index(axis, len(shape_of(x))))


def _count(x: Value, axis: Axes) -> int:
    return math.prod(shape_of(x)[each] for each in axes_of(x, axis))


@composite
def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean along `axis`; by default, of everything."""
    return sum(x, axis, keepdims) / _count(x, axis)


@composite
def var(x: Value, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Value:
    """The variance. As in NumPy, it divides by `n - ddof`, and `ddof` is 0 unless given."""
    deviation = subtract(x, mean(x, axis, keepdims=True))
    return sum(deviation * deviation, axis, keepdims) / (_count(x, axis) - ddof)


def _peak(x: Value, axis: Axes) -> Value:
    """What to subtract so that `exp` cannot overflow. It cancels, so it needs no gradient."""
    peak = max(detach(x), axis, keepdims=True)
    return where(abs(peak) < math.inf, peak, 0)


@composite
def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))`, without overflow."""
    peak = _peak(x, axis)
    total = log(sum(exp(x - peak), axis, keepdims))
    return total + (peak if keepdims else reshape(peak, total.shape))


@composite
def softmax(x: Value, axis: Axes) -> Value:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    weights = exp(x - _peak(x, axis))
    return weights / sum(weights, axis, keepdims=True)


@composite
def log_softmax(x: Value, axis: Axes) -> Value:
    """The logarithm of `softmax`, accurate where that would round to 0."""
    shifted = x - _peak(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))
