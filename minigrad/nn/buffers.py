"""Buffers: the tensors that a module saves and casts, but does not train.

A module remembers only the names of these attributes, since `forward` may change what they hold.
"""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd.tensor import Tensor
from ..autograd.versions import Version

Path = tuple[Any, ...]  # An attribute's name, then any keys: ("masks", 0) is `self.masks[0]`.
Change = tuple[Path, Tensor]
GONE = object()  # This is the value of a buffer whose attribute has been deleted.


class Buffer(NamedTuple):
    """One place in a buffer attribute: the attribute itself, or a member of its containers."""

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
    by_module: dict[int, tuple[Any, list[Change]]] = {}
    for (module, path, _, _), tensor in replacements:
        by_module.setdefault(id(module), (module, []))[1].append((path, tensor))
    copies: dict[object, Any] = {}
    for module, changes in by_module.values():
        vars(module).update(_replaced(vars(module), changes, copies))


def _replaced(old: Any, changes: list[Change], copies: dict[object, Any]) -> Any:
    """A copy of the nested container `old`, with a new tensor at each of the changed paths.

    `copies` remembers the results, so that a container that was shared stays shared if its changes
    are the same.
    """
    below: dict[Any, list[Change]] = {}
    for keys, tensor in changes:
        if not keys:
            return tensor
        below.setdefault(keys[0], []).append((keys[1:], tensor))
    old = () if old is None else old
    new = list(old) if isinstance(old, tuple) else copy.copy(old)
    for key, own in below.items():
        if isinstance(new, dict):
            new.setdefault(key, None)
        elif key == len(new):
            new.append(None)
        new[key] = _replaced(new[key], own, copies)
    if isinstance(old, tuple):
        new = getattr(old, "_make", type(old))(new)  # Only a named tuple has `_make`.
    # An id is unique only while its object lives, so the entry keeps `old` alive.
    return copies.setdefault((id(old), *changes), (old, new))[1]


def places(path: Path, value: Any, extra: Sequence[list[str]] = ()) -> Iterator[tuple[Path, Any]]:
    """Each value inside nested lists, tuples and dicts, with its path; or else `value` itself.

    When a state is loaded, `extra` has the keys that lead from here to saved tensors for which
    there is no place yet. If the container can grow to hold one, its path is given with the value
    None.
    """
    below: dict[str, list[list[str]]] = {}
    for key, *rest in filter(None, extra):
        below.setdefault(key, []).append(rest)
    members: dict[Any, Any]
    if isinstance(value, dict):  # A saved key such as "1" may have been a string or a number.
        members = value | {x: None for x in below if x.isidentifier() and x not in value}
    elif isinstance(value, list | tuple | deque) or (value is None and "0" in below):
        members = dict(enumerate(value or ()))
        limit = len(members) if hasattr(value, "_make") else getattr(value, "maxlen", None)
        while str(len(members)) in below and len(members) != limit:
            members[len(members)] = None
    else:
        yield path, value
        return
    for key, member in members.items():
        yield from places((*path, key), member, below.get(str(key), ()))


def own_buffers(module: Any, extra: list[str]) -> Iterator[tuple[str, Buffer]]:
    """The buffers in a module's own attributes, by name. For `extra`, see `places`."""
    derived = {*map(id, module._mg_derived)}
    for name, persistent in module._mg_buffers.items():
        keys = [each.split(".")[1:] for each in extra if each.startswith(f"{name}.")]
        for path, value in places((name,), vars(module).get(name, GONE), keys):
            if id(value) not in derived:
                yield ".".join(map(str, path)), Buffer(module, path, persistent, value)


def noting_buffers(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a module's constructor, so that the attributes that get plain tensors become buffers."""

    @functools.wraps(constructor)
    def construct(module: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(module, *args, **kwargs)
        for name, value in list(vars(module).items()):
            tensors = [each for _, each in places((), value) if type(each) is Tensor]
            if name not in module._mg_buffers and not all(map(is_derived, tensors)):
                module._mg_buffers = module._mg_buffers | {name: True}
            if name in module._mg_buffers and any(map(is_derived, tensors)):
                module._mg_derived = (*module._mg_derived, *filter(is_derived, tensors))

    return construct


def is_derived(tensor: Tensor) -> bool:
    """Whether its gradient goes on to other tensors. Loading it would cut that path."""
    return tensor.requires_grad and not is_trainable(tensor)


def is_trainable(tensor: Tensor) -> bool:
    """Whether an optimiser may hold this tensor, which must then change in place."""
    return isinstance(tensor.node, Version)


def loaded_buffers(
    buffers: dict[str, Buffer], arrays: dict[str, np.ndarray], in_place: dict[Tensor, np.ndarray]
) -> list[tuple[Buffer, Tensor]]:
    """A new tensor for each buffer. The values for trainable ones are added to `in_place`."""
    # A tensor that has several names loads from any one of them, and stays shared if they agree.
    by_id = {id(buffers[name].value): arrays[name] for name in reversed(buffers) if name in arrays}
    shared: dict[object, Tensor] = {}
    replacements = []
    for name, buffer in buffers.items():
        old = buffer.value
        if not isinstance(old, Tensor):
            if name in arrays:
                new = Tensor(arrays[name], _dtype(buffer, arrays[name]))
                holder = vars(buffer.module).get(buffer.path[0])
                if isinstance(holder, list | dict | deque):  # It may be shared, and should stay so.
                    place = id(holder), buffer.path[1:], new.shape, new.dtype, new.numpy().tobytes()
                    new = shared.setdefault(place, new)
                replacements.append((buffer, new))
        elif id(old) in by_id:
            array = arrays.get(name, by_id[id(old)])
            requires_grad = is_trainable(old) and old.requires_grad
            new = Tensor(array, _dtype(buffer, array), requires_grad, old.name)
            if np.array_equal(array, by_id[id(old)], equal_nan=True):
                if is_trainable(old) and old.shape == new.shape:
                    in_place.setdefault(old, array)
                    continue
                new = shared.setdefault(old, new)
            replacements.append((buffer, new))
    return replacements


def _dtype(buffer: Buffer, saved: np.ndarray) -> np.dtype | None:
    """The dtype in which to load `saved`, or None to keep its own.

    A buffer that holds floats keeps its dtype. In any other, saved floats take the dtype to which
    the module was last cast, if it ever was.
    """
    if buffer.float_dtype is None and saved.dtype.kind == "f":
        return vars(buffer.module).get("_mg_dtype")
    return buffer.float_dtype
