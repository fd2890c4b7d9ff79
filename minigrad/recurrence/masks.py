"""Dropout masks that last for as long as a sequence does.

A sequence is a `scan`, or the calls of a cell or a layer that each go on from the state that the
call before gave.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..autograd.core import Node, mode
from ..autograd.nested import leaves
from ..autograd.tensor import Tensor

Result = TypeVar("Result")


class Mask(Node):
    """The node of a dropout mask, which unlike a step's constants may be shared by many steps."""

    __slots__ = ()


class Masks:
    """Those of one sequence. Each use within a step has its own, and finds it again at the next."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._uses: dict[Hashable, int] = {}  # so far in this step
        self._is_traced = mode.tracer is not None

    def locked(self, user: Hashable, make: Callable[[], Result]) -> Result:
        use = self._uses[user] = self._uses.get(user, 0) + 1
        if (user, use) not in self._kept:
            tracer = mode.tracer
            try:  # a compiled step may draw a mask, if the sequence lasts as long as its loop does
                mode.tracer = tracer if self._is_traced else None
                self._kept[user, use] = make()
            finally:
                mode.tracer = tracer
        return self._kept[user, use]

    def step(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` as the next step of this sequence."""
        outer, self._uses = current.masks, {}
        try:
            current.masks = self
            return function(*args)
        finally:
            current.masks = outer


class _Current(threading.local):
    masks: Masks | None = None


current = _Current()


def inner_masks(user: Hashable) -> Masks:
    """Masks for a sequence that starts here. Within a step, they are locked like any other."""
    return Masks() if current.masks is None else current.masks.locked(user, Masks)


def continued(maker: object, state: Any) -> Masks | None:
    """The masks under which this cell or layer made this state, if it did."""
    for member in leaves(tuple(state) if isinstance(state, list) else state):
        if isinstance(member, Tensor) and member._masks and id(maker) in member._masks:
            return member._masks[id(maker)]
    return None


def hand_on(maker: object, state: Any, masks: Masks, since: int) -> None:
    """Have `continued` find the masks from the members of a state that are newer than `since`."""
    for member in leaves(state):
        if isinstance(member, Tensor) and member.node.serial > since:
            member._masks = (member._masks or {}) | {id(maker): masks}
