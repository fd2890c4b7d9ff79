"""Turning the record off with `no_grad`, and telling a tracer what Python does beside it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .core import Node, Primitive, mode
from .setting import Setting

Function = TypeVar("Function", bound=Callable[..., Any])


class no_grad(Setting):
    """Record no graph in this thread. Use it as `with no_grad():` or as `@no_grad()`."""

    def __init__(self, *unexpected: object) -> None:
        if unexpected:
            raise TypeError("no_grad takes no arguments. As a decorator it is @mg.no_grad().")
        super().__init__(mode, "recording", False)

    def __call__(self, function: Function) -> Function:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with no_grad():
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            resume, sent = no_grad()(function(*args, **kwargs).send), None
            try:
                while True:
                    sent = yield resume(sent)
            except StopIteration as end:
                return end.value

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        return cast(Function, functools.wraps(function)(wrapper))


class Listener:
    """A tracer that also hears of what is no operation on tensors. This one ignores it all."""

    def on_read(self, node: Node) -> None:
        """Python is about to see the values of a node, or to write over them."""

    def on_call(self, function: Callable[..., Any]) -> None:
        """The library is about to call a method that users may have written, such as `forward`."""

    def on_opaque(self, primitive: Primitive) -> None:
        """A primitive without a shape rule is applied, which may run any code."""

    def on_untraceable(self, what: str) -> None:
        """Something happens that a trace cannot hold. `what` goes on from "the step"."""


_NO_ONE = Listener()


def listener() -> Listener:
    """The tracer of this thread, if there is one that listens."""
    return mode.tracer if isinstance(mode.tracer, Listener) else _NO_ONE
