"""Checks on arguments that several layers share."""

from __future__ import annotations

from collections.abc import Collection
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.arrays import GRADIENT_DTYPES
from ..autograd.core import Effect, Primitive, apply
from ..autograd.shape_rules import ELEMENTWISE
from ..autograd.tensor import Tensor, as_tensor

# The dtype of a layer that is given none. `Recurrent` sets it while it builds its cells.
default_dtype: ContextVar[DTypeLike] = ContextVar("default_dtype", default=np.float32)


def size(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1; got {value!r}.")
    return int(value)


def probability(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is a probability, from 0 to 1; got {value!r}.")
    return float(value)


def choice(name: str, value: str, options: Collection[str]) -> str:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value


def float_dtype(dtype: DTypeLike | None) -> np.dtype:
    dtype = np.dtype(default_dtype.get() if dtype is None else dtype)
    if dtype not in GRADIENT_DTYPES:
        raise TypeError(f"A layer holds float32 or float64; got {dtype}.")
    return dtype


def layer_input(layer: object, x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`x` as a tensor of the layer's dtype."""
    if isinstance(x, tuple) and any(isinstance(each, Tensor) for each in x):
        raise TypeError(
            f"{type(layer).__name__} takes one tensor and got a tuple. A recurrent layer returns "
            "(outputs, state): unpack that, and pass on the outputs."
        )
    return as_tensor(x, dtype)


def features(layer: object, x: Tensor, expected: int) -> None:
    if x.shape[-1:] != (expected,):
        raise ValueError(
            f"{type(layer).__name__} expects {expected} feature(s) on the last axis of its input; "
            f"got shape {x.shape}."
        )


def _in_range(ids: np.ndarray, count: int, what: str) -> np.ndarray:
    wrong = (ids < 0) | (ids >= count)
    if np.count_nonzero(wrong):
        raise IndexError(
            f"{what} {ids[wrong][0]} is out of range: there are {count}, from 0 to {count - 1}."
        )
    return ids


# An operation, so that the check also runs at every step of a compiled cell.
CHECKED_IDS = Primitive("checked_ids", _in_range, **ELEMENTWISE, effect=Effect.CHECKS)


def ids(values: Any, count: int, what: str) -> Tensor:
    """`values` as a tensor of integers from 0 to `count - 1`. NumPy would wrap -1 around."""
    tensor = as_tensor(values)
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"{what}s must be integers; got {tensor.dtype}. Use .astype(int).")
    return apply(CHECKED_IDS, tensor, count=count, what=what)
