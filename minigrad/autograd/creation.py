"""Making tensors, and the one random generator behind initialisation and dropout."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .context import context
from .ops.shapes import as_shape
from .tensor import Tensor, as_tensor

_generator = np.random.default_rng()


class DrawnWhileTracing(RuntimeError):
    """A trace records operations to run again, and a random draw is not one."""


def generator() -> np.random.Generator:
    """minigrad's own generator. NumPy's global one is left alone."""
    if context.tracer:
        raise DrawnWhileTracing
    return _generator


def manual_seed(seed: int) -> None:
    """Make initialisation, dropout, `randn` and `rand` repeatable."""
    _generator.bit_generator.state = np.random.PCG64(operator.index(seed)).state


def get_rng_state() -> dict[str, Any]:
    """The generator's state, in a form that `mg.save` can store."""
    return dict(_generator.bit_generator.state)


def set_rng_state(state: dict[str, Any]) -> None:
    """Continue from a state that `get_rng_state` gave."""
    trial = np.random.PCG64()
    try:
        trial.state = state  # type: ignore[assignment]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"set_rng_state takes a result of mg.get_rng_state(): {error}") from error
    _generator.bit_generator.state = trial.state


def tensor(
    data: Any, dtype: DTypeLike | None = None, requires_grad: bool = False, name: str | None = None
) -> Tensor:
    """A tensor with a copy of `data`. Arrays keep their dtype; Python floats become float32."""
    return Tensor(data, dtype, requires_grad, name)


def _filled(fill: Any, shape: tuple[Any, ...], dtype: DTypeLike | None, **options: Any) -> Tensor:
    values = fill(as_shape(shape[0] if len(shape) == 1 else shape))
    return Tensor(values, np.float32 if dtype is None else dtype, **options)


def zeros(*shape: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """Zeros, as `zeros(2, 3)` or `zeros((2, 3))`. The options are those of `tensor`."""
    return _filled(np.zeros, shape, dtype, **options)


def ones(*shape: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """Ones, called like `zeros`."""
    return _filled(np.ones, shape, dtype, **options)


def randn(*shape: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """Draws from the standard normal distribution, called like `zeros`."""
    return _filled(generator().standard_normal, shape, dtype, **options)


def rand(*shape: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """Uniform draws from [0, 1), called like `zeros`."""
    drawn: Any = np.float32 if dtype is None else dtype  # rounding a float64 could give 1
    return _filled(lambda size: generator().random(size, drawn), shape, dtype, **options)


def zeros_like(like: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """Zeros with the shape and dtype of `like`."""
    like = as_tensor(like)
    return zeros(like.shape, dtype=like.dtype if dtype is None else dtype, **options)


def ones_like(like: Any, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """Ones with the shape and dtype of `like`."""
    like = as_tensor(like)
    return ones(like.shape, dtype=like.dtype if dtype is None else dtype, **options)
