"""Loading a saved state into a module. All of it is checked before anything is changed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import to_array
from ..autograd.tensor import Tensor
from ..signals import uninterrupted
from .buffers import Buffer, loaded_buffers, replace_buffers


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` passed over."""

    missing_keys: list[str]  # the module's parameters and buffers that the state lacks
    unexpected_keys: list[str]  # the state's names that the module lacks


def load_state(
    module_name: str,
    parameters: Mapping[str, Tensor],
    buffers: dict[str, Buffer],
    state: Mapping[str, Any],
    strict: bool,
) -> IncompatibleKeys:
    """Load `state` into a module's parameters and buffers. See `Module.load_state_dict`."""
    missing = _lacking(parameters, state)
    missing_buffers = _lacking({name: each.value for name, each in buffers.items()}, state)
    unexpected = [name for name in state if name not in parameters and name not in buffers]
    arrays = {
        name: given.numpy() if isinstance(given, Tensor) else np.asanyarray(given)
        for name, given in state.items()
        if name not in unexpected
    }

    problems = _misfits(arrays, parameters)
    if strict:
        problems += [f"{name} is missing" for name in missing]
        problems += [f"{x} is not one of its parameters or persistent buffers" for x in unexpected]
    if problems:
        raise ValueError(
            f"This state does not fit {module_name}, so nothing was loaded: "
            f"{'; '.join(sorted(problems))}. Build the model as it was when it was saved, "
            "with the same containers in its buffers, and from a checkpoint pass the model's "
            "part alone."
        )
    if strict and missing_buffers:
        warnings.warn(
            f"This state lacks the buffers {', '.join(missing_buffers)}, which keep the values "
            "that they have now. If those are random, build the model from the seed that it was "
            "trained with. If they need no saving, use register_buffer with persistent=False.",
            stacklevel=3,
        )

    # Convert everything before the first write, so that an error leaves the module as it was.
    in_place = {tensor: arrays[name] for name, tensor in parameters.items() if name in arrays}
    replacements = loaded_buffers(buffers, arrays, in_place)
    converted = {
        tensor: np.asarray(to_array(array, tensor.dtype), order="C")
        for tensor, array in in_place.items()
    }
    with uninterrupted():
        for tensor, array in converted.items():
            tensor.assign(array)
        replace_buffers(replacements)
    return IncompatibleKeys(missing + missing_buffers, unexpected)


def _lacking(tensors: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that the state lacks. A tied one loads from any of its names."""
    found = {id(tensors[name]) for name in state if name in tensors}
    return [name for name, x in tensors.items() if isinstance(x, Tensor) and id(x) not in found]


def _misfits(arrays: Mapping[str, np.ndarray], parameters: Mapping[str, Tensor]) -> list[str]:
    """For each array that cannot be loaded under its name, a phrase that says why."""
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
