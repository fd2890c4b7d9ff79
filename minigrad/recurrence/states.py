"""Flattening and checking states. A step's inputs and outputs are treated in the same way.

Users arrange tensors in tuples and dicts. The time loop, the tracer and the compiler see only flat
lists of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..autograd.nested import leaves, rebuild, same_kind, shapes
from ..autograd.tensor import Tensor, as_tensor


class Structure:
    """How the tensors of a state are nested, and their shapes, without the tensors themselves."""

    def __init__(self, like: Any) -> None:
        self.shapes = shapes(like)
        self.numbered = rebuild(like, itertools.count())  # with each member's number in its place

    def flatten(self, value: Any, rule: str) -> list[Tensor]:
        """The tensors of `value` as a list. If its structure differs, the error quotes `rule`."""
        members = leaves(checked(value, self.shapes, rule))
        return [x if isinstance(x, Tensor) else as_tensor(x) for x in members]

    def unflatten(self, members: Iterable[Any]) -> Any:
        return rebuild(self.numbered, members)


def checked(value: Any, expected: Any, rule: str) -> Any:
    """Return `value` if its `shapes` are the `expected` ones; otherwise the error quotes `rule`."""
    if shapes(value) != expected:
        raise ValueError(f"{rule}: expected shapes {expected}; got {shapes(value)}.")
    return value if isinstance(value, Tensor) else _in_order(value, expected)


def _in_order(value: Any, expected: Any) -> Any:
    """`value`, with the keys of its dicts in the expected order."""
    if isinstance(value, dict):
        return {key: _in_order(value[key], member) for key, member in expected.items()}
    if isinstance(value, tuple) and set(map(type, value)) != {Tensor}:
        return same_kind(value, [*map(_in_order, value, expected)])
    return value


def with_tensors(value: Any, what: str, dtype: np.dtype | None = None) -> Any:
    """`value` with a tensor for each array or number. Those that hold floats take `dtype`."""
    members = leaves(value)
    for position, member in enumerate(members):
        if not isinstance(member, Tensor):
            if isinstance(member, list) and any(isinstance(each, Tensor) for each in member):
                raise TypeError(
                    f"{what} is a list of tensors. Use a tuple for separate tensors, or mg.stack "
                    "to join them into one."
                )
            array = member if isinstance(member, np.ndarray) else np.asarray(member)
            members[position] = as_tensor(member, dtype if array.dtype.kind == "f" else None)
    return rebuild(value, members)


def members_by_name(state: Any, names: Sequence[str], rule: str) -> list[Any]:
    """A cell's state as a list in the order of `names`, from a dict, a tuple or one tensor."""
    if isinstance(state, dict):
        members = [state[name] for name in names] if state.keys() == set(names) else []
    elif len(names) == 1:
        members = [state]
    else:
        members = list(state) if isinstance(state, tuple | list) else []
    if len(members) != len(names):
        raise ValueError(f"{rule} {arrangement(names)}; got {shapes(state)}.")
    return members


def checked_member(member: Any, name: str, shape: Any, dtype: np.dtype, owner: str) -> Tensor:
    """One member of a state that a caller gave, as a tensor of this shape and dtype."""
    if isinstance(member, tuple | dict):
        raise ValueError(
            f"{owner} expects as its state {arrangement([name])}; got {shapes(member)}."
        )
    tensor = as_tensor(member, dtype)
    if tensor.shape != shape:
        raise ValueError(
            f"{owner} expects the state {name} of shape {shape} for this input; got {tensor.shape}."
        )
    return tensor


def arrangement(names: Sequence[str]) -> str:
    """How a cell with these names arranges its state, in words."""
    plain = f"a tuple ({', '.join(names)})" if len(names) > 1 else f"one tensor, {names[0]}"
    return f"{plain} (or a dict, if initial_state gives one)"


def names_for(state: Any, names: Sequence[str] | None) -> tuple[str, ...]:
    """A name for each member of a scan's state: those given, or a dict's keys, or made up."""
    count = len(leaves(state))
    if names is None and isinstance(state, dict):
        names = list(_paths(state))
    if names is None:
        return ("h",) if count == 1 else tuple(f"state{i}" for i in range(count))
    names = (names,) if isinstance(names, str) else tuple(names)
    if not len(set(names)) == len(names) == count:
        raise ValueError(
            f"state_names needs one distinct name for each of the state's {count} tensor(s); "
            f"got {names}."
        )
    return names


def _paths(state: Any, above: str = "") -> Iterator[str]:
    """The keys that lead to each tensor of a dict, as in "lower.h"."""
    if isinstance(state, dict | tuple):
        for key, member in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _paths(member, f"{above}.{key}" if above else str(key))
    elif state is not None:
        yield above
