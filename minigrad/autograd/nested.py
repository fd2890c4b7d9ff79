"""Functions for nested values: a state, input or output may be tuples and dicts of tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, overload

import numpy as np

from . import ops
from .tensor import Tensor, as_tensor

State = TypeVar("State", bound=tuple[Any, ...] | list[Any] | dict[Any, Any] | None)


def leaves(value: Any) -> list[Any]:
    """A flat list of what is inside nested tuples and dicts. None is left out."""
    if isinstance(value, (tuple, dict)):
        found: list[Any] = []
        for member in value.values() if isinstance(value, dict) else value:
            found += [member] if isinstance(member, Tensor) else leaves(member)
        return found
    return [] if value is None else [value]


def rebuild(like: Any, members: Iterable[Any]) -> Any:
    """The reverse of `leaves`: arrange `members` as the leaves of `like` are arranged."""
    members = iter(members)
    if isinstance(like, dict):
        return {key: rebuild(member, members) for key, member in like.items()}
    if isinstance(like, tuple):
        parts = []
        for member in like:
            is_leaf = member is not None and not isinstance(member, (tuple, dict))
            parts.append(next(members) if is_leaf else rebuild(member, members))
        return same_kind(like, parts)
    return None if like is None else next(members)


def shapes(value: Any) -> Any:
    """The arrangement and shapes of `value`, to compare with another's or to show in a message."""
    if isinstance(value, tuple):
        return list(map(shapes, value))
    if isinstance(value, dict):
        return {key: shapes(member) for key, member in value.items()}
    try:
        return value.shape
    except AttributeError:
        return () if isinstance(value, int | float) else type(value).__name__


@overload
def detach(state: Tensor | np.ndarray) -> Tensor: ...
@overload
def detach(state: State) -> State: ...
def detach(state: Any) -> Any:
    """The same values, cut off from their graph.

    It takes a tensor, None, or tuples, lists and dicts of them, such as a layer's state.
    """
    if isinstance(state, dict):
        return {key: detach(member) for key, member in state.items()}
    if isinstance(state, list):
        return [detach(member) for member in state]
    if isinstance(state, tuple):
        return same_kind(state, [detach(member) for member in state])
    return None if state is None else ops.detach(as_tensor(state))


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def same_kind(like: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    """A tuple of these members, or a named one if `like` is."""
    return like._make(members) if hasattr(like, "_make") else tuple(members)
