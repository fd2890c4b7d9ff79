"""Activations that are made of the elementwise primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from ..arrays import to_floats
from ..core import Value
from ..provenance import composite, guard, piecewise
from .declaring import Array
from .elementwise import WHERE, abs, detach, erfc, expm1, relu, sigmoid, softplus, where

__all__ = ["elu", "gelu", "leaky_relu", "logsigmoid", "silu"]

LIMIT = 1000  # beyond it each gate is exactly 0 or 1, and powers of x may overflow


def _gated(x: Value, gate: Callable[[Value], Value]) -> Value:
    """`x * gate(x)`, for a gate that rises from 0 to 1.

    Far from 0 this equals relu, which is used there so that -∞ gives 0 and not -∞ · 0 = NaN.
    """
    x = to_floats(x)
    is_far = abs(detach(x)) >= LIMIT
    near = guard(WHERE, is_far, 0, x, plain=2)
    return guard(WHERE, is_far, relu(x), near * gate(near), plain=2)


def _normal_cdf(x: Value) -> Value:
    return erfc(x * -math.sqrt(0.5)) / 2  # 1 + erf would lose the small values


def _approximate_cdf(x: Value) -> Value:
    return sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))  # σ(2u) = (1 + tanh u) / 2


@composite
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return _gated(x, sigmoid)


@composite
def gelu(x: Array, approximate: Literal["none", "tanh"] = "none") -> Array:
    """`x * Φ(x)`, where Φ is the distribution function of the standard normal.

    `approximate="tanh"` uses the usual approximation of Φ, which is faster on large arrays.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh'; got {approximate!r}.")
    return _gated(x, _normal_cdf if approximate == "none" else _approximate_cdf)


@composite
def logsigmoid(x: Array) -> Array:
    """The logarithm of `sigmoid`, accurate where that would round to 0 or 1."""
    return -softplus(-to_floats(x))


@piecewise
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    given = to_floats(x)
    return where(given > 0, given, negative_slope * given)


@piecewise
def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    given = to_floats(x)
    is_positive = given > 0
    return where(is_positive, given, alpha * expm1(guard(WHERE, is_positive, 0, given, plain=2)))
