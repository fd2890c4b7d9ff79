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
    """The masks of one sequence. A dropout's nth call within a step gets the same one each step."""

    def __init__(self) -> None:
        self._by_use: dict[Hashable, Any] = {}
        self._use_counts: dict[Hashable, int] = {}  # how often each user has asked in this step
        self._tracer = weakref.ref(listener())  # that of the code in which the sequence began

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
    """Masks for a sequence that starts here. Inside another one, they last as long as that."""
    return Masks() if current.masks is None else current.masks.locked(user, Masks)


def continued(maker: object, state: Any) -> Masks | None:
    """The masks under which this cell or layer made this state, if it did."""
    for member in leaves(tuple(state) if isinstance(state, list) else state):
        if isinstance(member, Tensor) and member._masks and id(maker) in member._masks:
            return member._masks[id(maker)]
    return None


def carries_masks(tensor: Tensor) -> bool:
    return tensor._masks is not None and any(each.are_drawn() for each in tensor._masks.values())


def hand_on(maker: object, state: Any, masks: Masks, since: int) -> None:
    """Attach the masks to the state's tensors made after the serial `since`, for `continued`."""
    for member in leaves(state):
        if isinstance(member, Tensor) and member.node.serial > since:
            member._masks = (member._masks or {}) | {id(maker): masks}
