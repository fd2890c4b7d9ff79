"""Buffers: the tensors that a module saves and casts, but does not train.

A module remembers where each buffer is, not which tensor it is, since `forward` may replace it.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..autograd.tensor import Tensor
from ..autograd.versions import Version

Path = tuple[Any, ...]  # An attribute's name, then any keys: ("masks", 0) is `self.masks[0]`.
GONE = object()  # This is the value of a buffer whose attribute or container has been removed.


class Buffer(NamedTuple):
    module: Any
    path: Path
    persistent: bool
    value: Any  # This is a tensor, unless the module has put something else there, such as None.

    @property
    def float_dtype(self) -> np.dtype | None:
        """The dtype that new values are cast to. There is none unless the buffer holds floats."""
        is_float = isinstance(self.value, Tensor) and self.value.dtype.kind == "f"
        return self.value.dtype if is_float else None


def replace_buffers(replacements: list[tuple[Buffer, Tensor]]) -> None:
    """Put tensors in the places of buffers.

    Someone else may hold an old tensor, or the list that it is in, so neither is changed.
    """
    copies: dict[int, Any] = {}  # Each container is copied once, so a shared one stays shared.
    for buffer, tensor in replacements:
        attributes, name = vars(buffer.module), buffer.path[0]
        attributes[name] = _replaced(attributes[name], buffer.path[1:], tensor, copies)


def _replaced(old: Any, keys: Path, tensor: Tensor, copies: dict[int, Any]) -> Any:
    if not keys:
        return tensor
    new = list(old) if isinstance(old, tuple) else _copy(old, copies)
    new[keys[0]] = _replaced(new[keys[0]], keys[1:], tensor, copies)
    if isinstance(old, tuple):
        return getattr(old, "_make", type(old))(new)  # Only a named tuple has `_make`.
    return new


def _copy(container: Any, copies: dict[int, Any]) -> Any:
    if id(container) not in copies:
        new = copy.copy(container)
        # An id is unique only while its object lives, so the entry keeps both alive.
        copies[id(container)] = copies[id(new)] = container, new
    return copies[id(container)][1]


def places(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """A value and all that is inside its lists, tuples and dicts, each with its path."""
    yield path, value
    if isinstance(value, list | tuple | dict | deque):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for key, member in members:
            yield from places((*path, key), member)


def tensor_paths(name: str, value: Any) -> list[Path]:
    """Where the attribute of this name has tensors that are not parameters."""
    return [path for path, each in places((name,), value) if type(each) is Tensor]


def own_buffers(module: Any) -> Iterator[tuple[str, Buffer]]:
    """The buffers in a module's own attributes, by name."""
    held: dict[Path, Any] = {}
    for name in {path[0] for path in module._mg_buffers} & vars(module).keys():
        held.update(places((name,), vars(module)[name]))
    for path, persistent in module._mg_buffers.items():
        yield ".".join(map(str, path)), Buffer(module, path, persistent, held.get(path, GONE))


def noting_buffers(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a module's constructor, so that the plain tensors that it sets become buffers."""

    @functools.wraps(constructor)
    def construct(module: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(module, *args, **kwargs)
        for name, value in list(vars(module).items()):
            if paths := tensor_paths(name, value):
                persistent = module._mg_buffers.get((name,), True)
                module._mg_buffers = module._mg_buffers | dict.fromkeys(paths, persistent)

    return construct


def is_trainable(tensor: Tensor) -> bool:
    """Whether an optimiser may hold this tensor, which must then change in place."""
    return isinstance(tensor.node, Version)


def loaded_buffers(
    buffers: dict[str, Buffer], arrays: dict[str, np.ndarray], in_place: dict[Tensor, np.ndarray]
) -> list[tuple[Buffer, Tensor]]:
    """A new tensor for each buffer. The values for trainable ones are added to `in_place`."""
    # A tensor that has several names loads from any one of them, and stays shared if they agree.
    by_id = {id(buffers[name].value): arrays[name] for name in reversed(buffers) if name in arrays}
    shared: dict[Tensor, Tensor] = {}
    replacements, missing, gone = [], [], []
    for name, buffer in buffers.items():
        old = buffer.value
        if old is GONE:
            if name in arrays:
                gone.append(name)
        elif not isinstance(old, Tensor):
            if name in arrays:
                replacements.append((buffer, Tensor(arrays[name])))
        elif id(old) not in by_id:
            missing.append(name)
        else:
            array = arrays.get(name, by_id[id(old)])
            requires_grad = is_trainable(old) and old.requires_grad
            new = Tensor(array, buffer.float_dtype, requires_grad, old.name)
            if np.array_equal(array, by_id[id(old)], equal_nan=True):
                if is_trainable(old) and old.shape == new.shape:
                    in_place.setdefault(old, array)
                    continue
                new = shared.setdefault(old, new)
            replacements.append((buffer, new))
    if missing:
        warnings.warn(
            f"This state lacks the buffers {', '.join(missing)}, which keep the values that they "
            "have now. If those are random, build the model from the seed that it was trained "
            "with. If they need no saving, use register_buffer with persistent=False.",
            stacklevel=3,
        )
    if gone:
        warnings.warn(
            f"The buffers {', '.join(gone)} were not loaded, since the model has removed what held "
            "them. To restore them, load into a newly built model.",
            stacklevel=3,
        )
    return replacements
