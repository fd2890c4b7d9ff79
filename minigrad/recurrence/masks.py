"""Dropout masks that last for as long as a sequence does.

A sequence is a `scan`, or a chain of calls of a cell or a layer, in which each call is given the
state that the one before returned. The state's tensors carry the masks from call to call.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..autograd.core import Node, mode
from ..autograd.listening import listener
from ..autograd.nested import leaves
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor

Result = TypeVar("Result")


class Mask(Node):
    """The node of a dropout mask, which unlike a step's constants may be shared by many steps."""

    __slots__ = ()


class Masks:
    """The dropout masks of one sequence.

    If a dropout is called several times within a step, its nth call gets the same mask at every
    step.
    """

    def __init__(self) -> None:
        self._by_use: dict[Hashable, Any] = {}
        self._use_counts: dict[Hashable, int] = {}  # how often each user has asked in this step
        self._tracer = weakref.ref(listener())  # the tracer under which the sequence began

    def locked(self, user: Hashable, make: Callable[[], Result]) -> Result:
        """The mask for this use by `user`. Only the first step calls `make`."""
        use = self._use_counts[user] = self._use_counts.get(user, 0) + 1
        if (user, use) not in self._by_use:
            # A mask belongs to the trace that holds the whole sequence. A traced step that drew it
            # would draw a new one at every step.
            tracer: Any = mode.tracer
            while tracer and tracer is not self._tracer():
                tracer = tracer.outer
            with Setting(mode, "tracer", tracer):
                self._by_use[user, use] = make()
        return self._by_use[user, use]

    def are_drawn(self) -> bool:
        """Whether there is any mask so far."""
        return any(not isinstance(x, Masks) or x.are_drawn() for x in self._by_use.values())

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
    """The masks for a sequence that starts here.

    A sequence within a step of another gets the same masks at each step of the outer one.
    """
    return Masks() if current.masks is None else current.masks.locked(user, Masks)


def continued(maker: object, state: Any) -> Masks | None:
    """The masks that `state` carries if this cell or layer returned it, and otherwise None."""
    for member in leaves(tuple(state) if isinstance(state, list) else state):
        if isinstance(member, Tensor) and member._masks and id(maker) in member._masks:
            return member._masks[id(maker)]
    return None


def carries_masks(tensor: Tensor) -> bool:
    """Whether this tensor is a state that hands drawn masks on to the next call."""
    return tensor._masks is not None and any(each.are_drawn() for each in tensor._masks.values())


def hand_on(maker: object, state: Any, masks: Masks, since: int) -> None:
    """Attach the masks to a state, so that `continued` finds them at the next call.

    Only tensors made after the serial `since` get them, as older ones are not this call's own.
    """
    for member in leaves(state):
        if isinstance(member, Tensor) and member.node.serial > since:
            member._masks = (member._masks or {}) | {id(maker): masks}
