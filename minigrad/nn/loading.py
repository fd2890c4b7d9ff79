"""Checking a saved state against a module's parameters and buffers, before any of it is loaded."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..autograd.tensor import Tensor


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` passed over."""

    missing_keys: list[str]  # the module's parameters and buffers that the state lacks
    unexpected_keys: list[str]  # the state's names that the module lacks


def lacking(tensors: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that the state lacks. A tied one loads from any of its names."""
    found = {id(tensors[name]) for name in state if name in tensors}
    return [name for name, x in tensors.items() if isinstance(x, Tensor) and id(x) not in found]


def misfits(arrays: Mapping[str, np.ndarray], parameters: Mapping[str, Tensor]) -> list[str]:
    """A clause for each array that cannot be loaded under its name."""
    problems, first = [], dict[Tensor, np.ndarray]()
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            problems.append(f"{name} holds {array.dtype}, not real numbers")
        elif (parameter := parameters.get(name)) is not None:
            if array.shape != parameter.shape:
                problems.append(f"{name} has shape {array.shape}, not {parameter.shape}")
            elif not np.array_equal(first.setdefault(parameter, array), array, equal_nan=True):
                problems.append(f"{name} differs from the entry that it is tied to")
    return problems


def warn_of_missing(buffers: list[str]) -> None:
    """Warn the caller of `load_state_dict` that these buffers were not loaded."""
    warnings.warn(
        f"This state lacks the buffers {', '.join(buffers)}, which keep the values that they "
        "have now. If those are random, build the model from the seed that it was trained "
        "with. If they need no saving, use register_buffer with persistent=False.",
        stacklevel=3,
    )
