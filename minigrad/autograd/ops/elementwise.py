"""Operations on each element. In the rules, `g` is the gradient of the result `y`.

`c` and `c_integer` are the operation in C, for the native backend; compiler/native/vector.h has
the functions that they call. If they are left out, a compiled step that needs them runs on NumPy.
"""

from __future__ import annotations

import functools
import math
from typing import overload

import numpy as np
from numpy.typing import DTypeLike

from ..arrays import GRADIENT_DTYPES
from ..core import Effect, Value, apply
from ..provenance import composite, piecewise
from ..shape_rules import ELEMENTWISE
from .declaring import (
    Array,
    Binary,
    NoTensor,
    Tensor,
    TensorLike,
    Unary,
    binary,
    builtin,
    unary,
    unchanged,
)

# fmt: off
__all__ = [
    "abs", "add", "clip", "cos", "divide", "equal", "exp", "expm1", "floor", "greater",
    "greater_equal", "isnan", "less", "less_equal", "log", "log1p", "logaddexp", "maximum",
    "minimum", "multiply", "negative", "not_equal", "power", "relu", "sigmoid", "sign", "sin",
    "softplus", "sqrt", "subtract", "tanh", "where",
]
# fmt: on


@np.errstate(over="ignore")  # 1 / (1 + inf) is the right answer
def _sigmoid(x: Value) -> Value:
    y = np.exp(-x)
    y += 1
    return np.reciprocal(y)


def _softplus(x: Value) -> Value:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _erfc(x: Value) -> Value:
    """1 - erf(x). NumPy has none, so Python's takes the values one by one."""
    values = np.fromiter(map(math.erfc, x.ravel().tolist()), np.result_type(x, 1.0), x.size)
    return values.reshape(x.shape)


def _logaddexp_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * sigmoid(a - where(y == -math.inf, 0, b))  # 0 if both are -inf, as in logsumexp


@functools.wraps(np.power, ["__name__"], [])  # Equations print this name.
def _power(a: Value, b: Value) -> Value:
    """`np.power`, with a fast path for a square and its derivative, which losses often take."""
    has_scalar_exponent = (
        isinstance(a, np.ndarray) and np.ndim(b) == 0 and a.dtype is getattr(b, "dtype", None)
    )
    if has_scalar_exponent and a.dtype.kind == "f" and b in (1, 2):
        return a * a if b == 2 else a.copy()
    return np.power(a, b)


def _base_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    if isinstance(b, Tensor) or not np.all(b):  # a**0 has derivative 0, even at a = 0
        a = where((a == 0) & (b == 0), 1, a)
    return g * (b * power(a, b - 1))


def _exponent_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * (y * log(where(a == 0, 1, a)))  # 0**b has derivative 0


def _first_wins_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    return where(a == b, g / 2, where(a == y, g, 0))  # a tie is split evenly


def _second_wins_rule(g: Value, y: Value, a: Value, b: Value) -> Value:
    return _first_wins_rule(g, y, b, a)


# Each declaration has a name, the forward function, a rule for each operand, and other fields.
# fmt: off
add = binary("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g,
             symbol="+", binding=1, c="{0} + {1}", c_integer="{0} + {1}",
             doc="`a + b`, with broadcasting.")
subtract = binary("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g,
                  symbol="−", binding=1, c="{0} - {1}", c_integer="{0} - {1}",
                  doc="`a - b`, with broadcasting.")
multiply = binary("multiply", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a,
                  symbol="⊙", binding=2, c="{0} * {1}", c_integer="{0} * {1}",
                  doc="`a * b`, element by element, with broadcasting.")
divide = binary("divide", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: g * (-y / b),
                symbol="/", binding=2, c="{0} / {1}", doc="`a / b`, with broadcasting.")
power: Binary = binary("power", _power, _base_rule, _exponent_rule,
               symbol="^", binding=3, c="v_power({0}, {1}, m)",
               c_integer="integer_power({0}, {1}, fault)", doc="`a ** b`, with broadcasting.")
maximum = binary("maximum", np.maximum, _first_wins_rule, _second_wins_rule,
                 symbol="max", c="v_maximum({0}, {1})", c_integer="MAX({0}, {1})",
                 doc="The larger of each pair. In a tie, each gets half of the gradient.")
minimum = binary("minimum", np.minimum, _first_wins_rule, _second_wins_rule,
                 symbol="min", c="v_minimum({0}, {1})", c_integer="MIN({0}, {1})",
                 doc="The smaller of each pair. In a tie, each gets half of the gradient.")
remainder = binary("remainder", np.remainder,
                   lambda g, y, a, b: g, lambda g, y, a, b: g * ((y - a) / b),
                   symbol="mod", c="v_remainder({0}, {1}, m)",
                   c_integer="integer_remainder({0}, {1})")
logaddexp = binary("logaddexp", np.logaddexp,
                   _logaddexp_rule, lambda g, y, a, b: _logaddexp_rule(g, y, b, a),
                   needs_floats=True,
                   c="v_maximum({0}, {1}) + "
                     "v_softplus(PICK({0} == {1}, splat(0), -v_abs({0} - {1})))",
                doc="`log(exp(a) + exp(b))` without overflow. If both are -inf, the gradient is 0.")

negative = unary("negative", np.negative, lambda g, y, x: -g, c="-({0})", c_integer="-{0}",
                 doc="`-x`.")
abs = unary("abs", np.abs, lambda g, y, x: g * sign(x), c="v_abs({0})", c_integer="MAX({0}, -{0})",
            doc="The absolute value. Its slope at 0 is 0.")
relu = unary("relu", lambda x: np.maximum(x, 0), lambda g, y, x: where(y > 0, g, 0),
             python="np.maximum({0}, 0)", c="v_maximum({0}, splat(0))", c_integer="MAX({0}, 0)",
             doc="`max(x, 0)`. Its slope at 0 is 0.")
exp = unary("exp", np.exp, lambda g, y, x: g * y, needs_floats=True, c="v_exp({0})",
            doc="e to the power `x`.")
expm1 = unary("expm1", np.expm1, lambda g, y, x: g * exp(x),
              needs_floats=True, c="LIBM(expm1, {0})", doc="`exp(x) - 1`, accurate near 0.")
log = unary("log", np.log, lambda g, y, x: g / x, needs_floats=True, c="v_log({0})",
            doc="The natural logarithm.")
log1p = unary("log1p", np.log1p, lambda g, y, x: g / (1 + x),
              needs_floats=True, c="v_log1p({0})", doc="`log(1 + x)`, accurate near 0.")
sqrt = unary("sqrt", np.sqrt, lambda g, y, x: g / (2 * y), needs_floats=True, c="v_sqrt({0})",
             doc="The square root.")
sin = unary("sin", np.sin, lambda g, y, x: g * cos(x), needs_floats=True, c="WAVE(sin, {0}, 0)",
            doc="The sine of an angle in radians.")
cos: Unary = unary("cos", np.cos, lambda g, y, x: g * -sin(x),
                   needs_floats=True, c="WAVE(cos, {0}, 0.5)",
                   doc="The cosine of an angle in radians.")
tanh = unary("tanh", np.tanh, lambda g, y, x: g * (1 - y * y), needs_floats=True, c="v_tanh({0})",
             doc="The hyperbolic tangent, which lies between -1 and 1.")
sigmoid = unary("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)),
                needs_floats=True, symbol="σ", python="1 / (1 + np.exp(-{0}))", c="v_sigmoid({0})",
                doc="`1 / (1 + exp(-x))`, which lies between 0 and 1.")
softplus = unary("softplus", _softplus, lambda g, y, x: g * sigmoid(x),
                 needs_floats=True, python="np.logaddexp(0, {0})", c="v_softplus({0})",
                 doc="`log(1 + exp(x))`, without overflow.")
erfc = unary("erfc", _erfc, lambda g, y, x: g * (-2 / math.sqrt(math.pi) * exp(-x * x)),
             needs_floats=True, python='np.vectorize(__import__("math").erfc)({0})',
             c="LIBM(erfc, {0})")

WHERE = builtin("where", np.where, None,
                lambda g, y, condition, a, b: where(condition, g, 0),
                lambda g, y, condition, a, b: where(condition, 0, g),
                **ELEMENTWISE, c="PICK({0} != 0, {1}, {2})", c_integer="{0} ? {1} : {2}")
# fmt: on


def _comparison(name: str, forward: np.ufunc, symbol: str, operator: str) -> Binary:
    test = f"{{0}} {operator} {{1}}"
    doc = f"`a {operator} b` for each pair of elements, as booleans."
    return binary(
        name, forward, symbol=symbol, binding=0, c=f"TRUTH({test})", c_integer=test, doc=doc
    )


# These have no rule: their results are piecewise constant.
sign: Unary = unary(
    "sign",
    np.sign,
    c="v_sign({0})",
    c_integer="({0} > 0) - ({0} < 0)",
    doc="-1, 0 or 1, by the sign of `x`. It has no gradient.",
)
floor = unary(
    "floor",
    np.floor,
    c="LIBM(floor, {0})",
    c_integer="{0}",
    doc="The value rounded down. It has no gradient.",
)
floor_divide = binary(
    "floor_divide",
    np.floor_divide,
    c="v_floor_divide({0}, {1}, m)",
    c_integer="integer_floor_divide({0}, {1})",
)
equal = _comparison("equal", np.equal, "=", "==")
not_equal = _comparison("not_equal", np.not_equal, "≠", "!=")
less = _comparison("less", np.less, "<", "<")
less_equal = _comparison("less_equal", np.less_equal, "≤", "<=")
greater = _comparison("greater", np.greater, ">", ">")
greater_equal = _comparison("greater_equal", np.greater_equal, "≥", ">=")
bitwise_and = binary(
    "bitwise_and", np.bitwise_and, symbol="∧", binding=0, c="{0} * {1}", c_integer="{0} & {1}"
)
bitwise_or = binary(
    "bitwise_or",
    np.bitwise_or,
    symbol="∨",
    binding=0,
    c="v_maximum({0}, {1})",
    c_integer="{0} | {1}",
)
invert = unary("invert", np.invert, c="1 - {0}", c_integer="~{0}")

# These change no value. CARRY marks where `scan` hands a state to the next step.
identity = unary("identity", unchanged, unchanged, effect=Effect.COPIES)
detach = unary(
    "detach",
    unchanged,
    effect=Effect.COPIES,
    detaches=True,
    doc="The same values, cut off from their graph.",
)
CARRY = builtin("carry", unchanged, unchanged, **ELEMENTWISE, effect=Effect.COPIES)

# The sweep casts every gradient to its operand's dtype, which leaves nothing for this rule to do.
ASTYPE = builtin(
    "astype", np.asarray, unchanged, **ELEMENTWISE, effect=Effect.COPIES, c="{0}", c_integer="{0}"
)


def astype(x: Array, dtype: DTypeLike) -> Array:
    """The same values in another dtype."""
    dtype = np.dtype(dtype)
    drops_gradient = dtype.kind == "f" and dtype not in GRADIENT_DTYPES
    if dtype.kind not in "biuf" or (drops_gradient and isinstance(x, Tensor) and x.requires_grad):
        raise TypeError(
            f"Cannot cast to {dtype}: tensors hold real numbers, and gradients exist for float32 "
            "and float64 only. Use t.numpy().astype(...) for the values alone."
        )
    return apply(ASTYPE, x, dtype=dtype)


@overload
def where(condition: NoTensor, a: NoTensor, b: NoTensor) -> np.ndarray: ...  # type: ignore[overload-overlap]
@overload
def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor: ...
def where(condition: Value, a: Value, b: Value) -> Value:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply(WHERE, condition, a, b)


@composite
def isnan(x: Array) -> Array:
    """Where `x` is NaN, the one value that differs from itself."""
    return not_equal(x, x)


@piecewise
def clip(x: Array, min: TensorLike | None = None, max: TensorLike | None = None) -> Array:
    """Limit values to [min, max]. A value on a bound keeps its gradient."""
    for bound, is_beyond in [(min, less), (max, greater)]:
        if bound is not None:
            is_replaced = apply(is_beyond, x, bound)
            if not isinstance(bound, int | float) or math.isnan(bound):  # NaN spreads, as in NumPy.
                is_replaced = is_replaced | apply(not_equal, bound, bound)
            x = apply(WHERE, is_replaced, bound, x)
    return x
