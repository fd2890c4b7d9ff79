"""Dropout masks that last for as long as a sequence does.

A sequence is a `scan`, or a chain of calls of a cell or a layer, in which each call is given the
state that the one before returned. The state's tensors carry the masks from call to call.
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
    """The masks of one sequence. A dropout's nth call within a step gets the same one each step."""

    def __init__(self) -> None:
        self._by_use: dict[Hashable, Any] = {}
        self._use_counts: dict[Hashable, int] = {}  # how often each user has asked in this step
        self._is_traced = mode.tracer is not None

    def locked(self, user: Hashable, make: Callable[[], Result]) -> Result:
        """The mask for this use by `user`. Only the first step calls `make`."""
        use = self._use_counts[user] = self._use_counts.get(user, 0) + 1
        if (user, use) not in self._by_use:
            tracer = mode.tracer
            # Trace the draw only if the whole sequence lies within the traced step. Otherwise the
            # compiled loop would draw a new mask at every step.
            try:
                mode.tracer = tracer if self._is_traced else None
                self._by_use[user, use] = make()
            finally:
                mode.tracer = tracer
        return self._by_use[user, use]

    def step(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` as the next step of this sequence."""
        outer, self._use_counts = current.masks, {}
        try:
            current.masks = self
            return function(*args)
        finally:
            current.masks = outer


class _Current(threading.local):
    masks: Masks | None = None


current = _Current()


def inner_masks(user: Hashable) -> Masks:
    """Masks for a sequence that starts here. Inside another one, they last as long as that."""
    return Masks() if current.masks is None else current.masks.locked(user, Masks)


def continued(maker: object, state: Any) -> Masks | None:
    """The masks under which this cell or layer made this state, if it did."""
    for member in leaves(tuple(state) if isinstance(state, list) else state):
        if isinstance(member, Tensor) and member._masks and id(maker) in member._masks:
            return member._masks[id(maker)]
    return None


def hand_on(maker: object, state: Any, masks: Masks, since: int) -> None:
    """Attach the masks to the state's tensors made after the serial `since`, for `continued`."""
    for member in leaves(state):
        if isinstance(member, Tensor) and member.node.serial > since:
            member._masks = (member._masks or {}) | {id(maker): masks}
