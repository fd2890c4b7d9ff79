"""Checking the reverse sweep against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from . import ops
from .core import mode
from .creation import get_rng_state, set_rng_state
from .gradients import grad
from .nested import leaves
from .setting import Setting
from .tensor import Tensor, as_tensor


def gradcheck(
    fn: Callable[..., Any],
    inputs: Tensor | Iterable[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-5,
) -> bool:
    """Compare every derivative of `fn(*inputs)` with a central difference.

    `fn` returns a tensor or a tuple of them. The inputs that require a gradient are checked; they
    may be a module's parameters, which `fn` need not look at. Every call of `fn` draws the same
    random numbers, so dropout can be checked too. Returns True, or raises AssertionError.
    """
    args = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    checked = _inputs_to_check(args)
    rng_state = get_rng_state()

    def outputs() -> Tensor:
        set_rng_state(rng_state)
        with Setting(mode, "recording", True):  # `fn` may itself take gradients
            result = fn(*args)
            parts = leaves(tuple(result) if isinstance(result, list) else result)
            parts = [part for part in map(as_tensor, parts) if part.dtype.kind == "f"]
            if not parts or any(part.dtype != np.float64 for part in parts):
                raise TypeError("gradcheck needs float64 results: use float64 throughout `fn`.")
            return ops.concatenate([part.reshape(-1) for part in parts])

    flat = outputs()
    # Each sweep starts from a one-hot gradient, and gives one row of every input's Jacobian.
    rows = [grad(flat, checked.values(), np.eye(1, len(flat), row)[0]) for row in range(len(flat))]
    for column, (position, tensor) in enumerate(checked.items()):
        jacobian = np.array([row[column].numpy() for row in rows]).reshape(len(rows), *tensor.shape)
        for index in np.ndindex(tensor.shape):
            analytic = jacobian[(slice(None), *index)]
            numeric = _central_difference(outputs, tensor, index, eps)
            wrong = np.flatnonzero(~np.isclose(analytic, numeric, rtol, atol))
            if wrong.size:
                name = f" ({tensor.name})" if tensor.name else ""
                raise AssertionError(
                    f"gradcheck failed for input {position}{name} at index {index}, output element "
                    f"{wrong[0]}: autograd gives {analytic[wrong[0]]:.10g}, finite differences "
                    f"give {numeric[wrong[0]]:.10g}."
                )
    return True


def _inputs_to_check(args: list[Any]) -> dict[int, Tensor]:
    checked = {
        i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad
    }
    if not checked:
        raise ValueError("gradcheck has nothing to check: no input has requires_grad=True.")
    for position, tensor in checked.items():
        if tensor.dtype != np.float64:
            raise TypeError(
                f"Input {position} is {tensor.dtype}, too coarse for finite differences. Use "
                "float64: mg.tensor(..., dtype='float64'), or module.double()."
            )
    return checked


def _central_difference(
    outputs: Callable[[], Tensor], tensor: Tensor, index: tuple[int, ...], eps: float
) -> np.ndarray:
    centre = tensor.data[index]
    try:
        tensor.data[index] = centre + eps
        above = outputs().numpy()
        tensor.data[index] = centre - eps
        below = outputs().numpy()
    finally:
        tensor.data[index] = centre
    return (above - below) / (2 * eps)
