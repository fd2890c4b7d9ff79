"""Operations along axes. A few are primitives; the rest get their gradients from those."""

from __future__ import annotations

import math

import numpy as np

from ..arrays import to_floats
from ..core import Value, apply
from ..provenance import composite, guard
from ..shape_rules import RESULT, Shape, ShapeInfo
from .arranging import tensor_or_array
from .declaring import Array, builtin
from .elementwise import WHERE, abs, clip, detach, exp, log, sqrt, subtract, where
from .shapes import (
    BROADCAST_TO,
    Axes,
    axes_of,
    axis_of,
    expand_dims,
    flip,
    reshape,
    shape_of,
    size_of,
    squeeze,
)

# fmt: off
__all__ = [
    "argmax", "argmin", "argsort", "cumsum", "log_softmax", "logsumexp", "max", "mean", "min",
    "norm", "softmax", "std", "sum", "var",
]
# fmt: on


def _reduction_shape(x: Shape, axis: tuple[int, ...], keepdims: bool) -> ShapeInfo:
    others = [each for each in range(len(x)) if each not in axis]
    if keepdims:
        shape = tuple(1 if each in axis else size for each, size in enumerate(x))
        kept = {each: each for each in others}
    else:
        shape = tuple(x[each] for each in others)
        kept = {each: place for place, each in enumerate(others)}
    return ShapeInfo(shape, [kept], any_length=[[(0, each)] for each in axis])


def _cumsum_shape(x: Shape, axis: int) -> ShapeInfo:
    kept = {each: each for each in range(len(x)) if each != axis}
    return ShapeInfo(x, [kept], any_length=[[(0, axis), (RESULT, axis)]])


def _with_reduced_axes(reduced: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """Put back the axes that a reduction removed, with size 1."""
    return reduced if keepdims or not reduced.ndim else expand_dims(reduced, axis)


def _sum_rule(g: Value, y: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return apply(BROADCAST_TO, _with_reduced_axes(g, axis, keepdims), shape=x.shape)


def _extreme_rule(g: Value, y: Value, x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    """The rule of `max` and `min`. The elements that equal the result share its gradient."""
    loses = x != _with_reduced_axes(y, axis, keepdims)
    ties = sum((~loses).astype(x.dtype), axis, keepdims=True)
    return where(loses, 0, _with_reduced_axes(g, axis, keepdims) / where(ties == 0, 1, ties))


SUM = builtin("sum", np.add.reduce, _sum_rule, shape_rule=_reduction_shape)
MAX = builtin("max", np.maximum.reduce, _extreme_rule, shape_rule=_reduction_shape)
MIN = builtin("min", np.minimum.reduce, _extreme_rule, shape_rule=_reduction_shape)
ARGMAX = builtin(
    "argmax", np.argmax, shape_rule=lambda x, axis, keepdims: _reduction_shape(x, (axis,), keepdims)
)
ARGSORT = builtin(
    "argsort", lambda x, axis: np.argsort(x, axis, kind="stable"), shape_rule=_cumsum_shape
)
CUMSUM = builtin(
    "cumsum",
    np.cumsum,
    lambda g, y, x, axis: flip(cumsum(flip(g, axis), axis), axis),
    shape_rule=_cumsum_shape,
)


def sum(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The sum along `axis`; by default, of everything."""
    return apply(SUM, x, axis=axes_of(x, axis), keepdims=keepdims)


def max(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest value along `axis`. Ties share the gradient evenly."""
    return apply(MAX, x, axis=axes_of(x, axis), keepdims=keepdims)


def min(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest value along `axis`. Ties share the gradient evenly."""
    return apply(MIN, x, axis=axes_of(x, axis), keepdims=keepdims)


def argmax(x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first largest value; by default, among the flattened values."""
    if axis is not None:
        return apply(ARGMAX, x, axis=axis_of(x, axis), keepdims=keepdims)
    position = argmax(reshape(x, -1), 0)
    return reshape(position, [1] * len(shape_of(x))) if keepdims else position


@composite
def argmin(x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first smallest value; by default, among the flattened values."""
    given = tensor_or_array(x)
    # For integers and booleans `~` reverses the order, where `-` could wrap around.
    return argmax(-given if given.dtype.kind == "f" else ~given, axis, keepdims)


def argsort(x: Array, axis: int | None = -1) -> Array:
    """The positions that would sort `x` along `axis`. Equal values keep their order.

    To sort with a gradient, pass them to `take_along_axis`. A compiled step that uses `argsort`
    runs on NumPy.
    """
    if axis is None:
        x, axis = reshape(x, -1), 0
    return apply(ARGSORT, x, axis=axis_of(x, axis))


def cumsum(x: Array, axis: int | None = None) -> Array:
    """Running sums along `axis`; by default, along the flattened values."""
    if axis is None:
        return apply(CUMSUM, reshape(x, -1), axis=0)
    return apply(CUMSUM, x, axis=axis_of(x, axis))


@composite
def any(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some value along `axis` is not 0."""
    return sum(x != 0, axis, keepdims) > 0


@composite
def all(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether no value along `axis` is 0."""
    return sum(x == 0, axis, keepdims) == 0


@composite
def mean(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The mean along `axis`; by default, of everything."""
    return sum(x, axis, keepdims) / size_of(x, axis)


@composite
def var(x: Array, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Array:
    """The variance. As in NumPy, it divides by `n - ddof`, and `ddof` is 0 unless given."""
    deviation = subtract(x, mean(x, axis, keepdims=True))
    return sum(deviation * deviation, axis, keepdims) / (size_of(x, axis) - ddof)


def _root(x: Value) -> Value:
    """The square root of a sum of squares. Its derivative at 0 is 0, like that of `abs`."""
    is_zero = x == 0
    root = sqrt(guard(WHERE, is_zero, 1, x, plain=2))
    return guard(WHERE, is_zero, 0, root, plain=2)


@composite
def std(x: Array, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Array:
    """The square root of `var`. Where that is 0, so is the gradient."""
    return _root(var(to_floats(x), axis, keepdims=keepdims, ddof=ddof))


@composite
def norm(x: Array, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The Euclidean length along `axis`. Where it is 0, so is the gradient.

    `axis` goes by keyword, because NumPy and PyTorch read a second argument as the kind of norm.
    """
    x = to_floats(x)
    scale = _safe_scale(x, axis)
    scaled = x / scale
    length = _root(sum(scaled * scaled, axis, keepdims=True)) * scale
    return length if keepdims else squeeze(length, axes_of(x, axis))


def _safe_scale(x: Value, axis: Axes) -> Value:
    """The largest magnitude along `axis` if its square might overflow or underflow, else 1."""
    if not x.size:
        return 1
    limits, peak = np.finfo(x.dtype), max(abs(detach(x)), axis, keepdims=True)
    bound = float(limits.max) ** 0.4
    is_extreme = (peak >= bound) | (peak <= 1 / bound)
    return guard(WHERE, is_extreme, clip(peak, limits.tiny, limits.max), 1, plain=2)


def below_peak(x: Value, axis: Axes) -> Value:
    """`x` minus its maximum, so `exp` cannot overflow. The shift cancels, so it is detached."""
    x = to_floats(x)
    return guard(subtract, x, max(detach(x), axis, keepdims=True), plain=0)


@composite
def logsumexp(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow. Where all of `x` is -inf, its gradient is 0."""
    x = to_floats(x)
    peak: Value = max(detach(x), axis, keepdims=True)
    peak = guard(WHERE, abs(peak) < math.inf, peak, 0, plain=2)
    total = sum(exp(x - peak), axis, keepdims)
    is_zero = total == 0  # log's rule would divide by it
    logarithm = log(guard(WHERE, is_zero, 1, total, plain=2))
    logarithm = guard(WHERE, is_zero, -math.inf, logarithm, plain=2)
    return logarithm + (peak if keepdims else reshape(peak, total.shape))


@composite
def softmax(x: Array, axis: Axes) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    weights = exp(below_peak(x, axis))
    return weights / sum(weights, axis, keepdims=True)


@composite
def log_softmax(x: Array, axis: Axes) -> Array:
    """The logarithm of `softmax`, accurate where that would round to 0."""
    shifted = below_peak(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))
