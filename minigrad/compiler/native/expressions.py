"""C expressions for single values.

Floats and booleans are held in vectors of `real`, the step's widest float type. Integers are
scalars.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Primitive
from .toolchain import Unavailable


class Value(NamedTuple):
    text: str
    dtype: np.dtype
    level: int = 0  # how many of a nest's loops, from the outermost, it must be inside


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def stored_as(dtype: np.dtype) -> str:
    return "count" if is_integer(dtype) else "real"


def literal(number: Any, dtype: np.dtype) -> str:
    if is_integer(dtype):
        return f"({'-' if number < 0 else ''}(integer){abs(int(number))}u)"
    text = repr(float(number)).replace("inf", "__builtin_inf()")
    return f"splat({text})".replace("nan", '__builtin_nan("")')


def neutral(combine: Primitive, dtype: np.dtype) -> str:
    """The value from which a reduction starts."""
    least, most = -math.inf, math.inf
    if is_integer(dtype):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    starts = {ops.add: 0, ops.multiply: 1, ops.maximum: least, ops.minimum: most}
    return literal(starts[combine], dtype)  # type: ignore[index]


def held_as(text: str, dtype: np.dtype, real: np.dtype) -> str:
    """Wrap or round an expression to `dtype`, since the loop may compute in a wider type."""
    if is_integer(dtype):
        return f"(__{dtype.name.upper()}_TYPE__)({text})"
    return text if dtype.kind == "b" or dtype == real else f"as_{dtype.name}({text})"


def converted(value: Value, to_integer: bool) -> str:
    if is_integer(value.dtype) == to_integer:
        return value.text
    return f"to_integer({value.text})" if to_integer else f"splat((real){value.text})"


def works_on_integers(operands: Iterable[np.dtype], result: np.dtype) -> bool:
    """Whether an elementwise operation is done on scalar integers. That includes comparing them."""
    kinds = {dtype.kind for dtype in operands}
    return is_integer(result) or (result.kind == "b" and "f" not in kinds and kinds != {"b"})


def applied(primitive: Primitive, operands: Sequence[Value], dtype: np.dtype) -> str:
    """The C for an elementwise primitive, before its result is rounded to its dtype."""
    on_integers = works_on_integers([each.dtype for each in operands], dtype)
    template = primitive.c_integer if on_integers else primitive.c
    if not template:
        raise Unavailable(f"the C generator lacks {primitive.name} of integers")
    text = template.format(*(converted(each, on_integers) for each in operands))
    if on_integers:
        return text if is_integer(dtype) else f"splat(({text}) != 0)"
    is_arithmetic_on_booleans = dtype.kind == "b" and primitive.differentiable
    return f"TRUTH(({text}) != 0)" if is_arithmetic_on_booleans else text
