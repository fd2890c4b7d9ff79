"""Operations on each element. In the rules, `g` is the gradient of the result `y`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..context import composite
from ..primitive import Primitive, Value, builtin
from ..tensor import GRADIENT_DTYPES, Tensor

pointwise = partial(builtin, elementwise=True)


def unchanged(first: Value, *others: Value, **labels: Any) -> Value:
    return first


@np.errstate(over="ignore")  # 1 / (1 + inf) is the right answer
def _sigmoid(x: Value) -> Value:
    return np.reciprocal(np.exp(np.multiply(x, -1.0)) + 1.0)


def _power_by_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * (b * where((a == 0) & (b == 0), 1, a) ** (b - 1))  # a**0 is flat, at 0 too


def _power_by_exponent(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * (y * log(where(a == 0, 1, a)))  # 0**b is flat


def _winner_takes(g: Value, y: Value, mine: Value, other: Value) -> Value:
    return where(mine == other, g / 2, where(mine == y, g, 0))  # a tie is split evenly


def _second_takes(g: Value, y: Value, a: Value, b: Value) -> Value:
    return _winner_takes(g, y, b, a)


add = pointwise("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
subtract = pointwise("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g)
multiply = pointwise("multiply", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
divide = pointwise("divide", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: g * (-y / b))
power = pointwise("power", np.power, _power_by_base, _power_by_exponent)
maximum = pointwise("maximum", np.maximum, _winner_takes, _second_takes)
minimum = pointwise("minimum", np.minimum, _winner_takes, _second_takes)

negative = pointwise("negative", np.negative, lambda g, y, x: -g)
exp = pointwise("exp", np.exp, lambda g, y, x: g * y)
log = pointwise("log", np.log, lambda g, y, x: g / x)
log1p = pointwise("log1p", np.log1p, lambda g, y, x: g / (1 + x))
sqrt = pointwise("sqrt", np.sqrt, lambda g, y, x: g / (2 * y))
abs = pointwise("abs", np.abs, lambda g, y, x: g * sign(x))
sin = pointwise("sin", np.sin, lambda g, y, x: g * cos(x))
cos: Primitive = pointwise("cos", np.cos, lambda g, y, x: g * -sin(x))
tanh = pointwise("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
sigmoid = pointwise("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)))
relu = pointwise("relu", lambda x: np.maximum(x, 0), lambda g, y, x: where(y > 0, g, 0))
softplus = pointwise(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-1.0 * np.abs(x))),
    lambda g, y, x: g * sigmoid(x),
)

where: Primitive = pointwise(
    "where",
    np.where,
    None,
    lambda g, y, condition, a, b: where(condition, g, 0),
    lambda g, y, condition, a, b: where(condition, 0, g),
)

# These have no rule: their results are flat wherever they are continuous.
sign: Primitive = pointwise("sign", np.sign)
equal = pointwise("equal", np.equal)
not_equal = pointwise("not_equal", np.not_equal)
less = pointwise("less", np.less)
less_equal = pointwise("less_equal", np.less_equal)
greater = pointwise("greater", np.greater)
greater_equal = pointwise("greater_equal", np.greater_equal)
bitwise_and = pointwise("bitwise_and", np.bitwise_and)
bitwise_or = pointwise("bitwise_or", np.bitwise_or)
invert = pointwise("invert", np.invert)


# These change no value. They mark a place in the graph.
identity = pointwise("identity", unchanged, unchanged)
overwritten = pointwise("overwritten", unchanged, unchanged)  # a result's `.data` was written to
carry = pointwise("carry", unchanged, unchanged)  # `scan` hands a state to the next step
detach = pointwise("detach", unchanged, keeps_inputs=False)

# The sweep casts every gradient to its operand's dtype, which leaves nothing for the rule to do.
_astype = pointwise("astype", lambda x, dtype: np.asarray(x, dtype), unchanged)


def astype(x: Value, dtype: DTypeLike) -> Value:
    """The same values in another dtype."""
    dtype = np.dtype(dtype)
    drops_gradient = dtype.kind == "f" and dtype not in GRADIENT_DTYPES
    if dtype.kind not in "biuf" or (drops_gradient and isinstance(x, Tensor) and x.requires_grad):
        raise TypeError(
            f"Cannot cast to {dtype}: tensors hold real numbers, and gradients exist for float32 "
            "and float64 only. Use t.numpy().astype(...) for the values alone."
        )
    return _astype(x, dtype=dtype)


@composite
def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """Limit values to [min, max]. A value on a bound keeps its gradient."""
    if min is not None:
        x = where(less(x, min), min, x)
    return x if max is None else where(greater(x, max), max, x)
