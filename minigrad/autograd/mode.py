"""What this thread does with an operation: record it, not record it, or hand it to a tracer."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .graph import Node
from .primitive import Primitive
from .setting import Setting

Function = TypeVar("Function", bound=Callable[..., Any])
Tracer = Callable[[Primitive, tuple[Node, ...], dict[str, Any]], Node]


class _Mode(threading.local):
    recording = True
    tracer: Tracer | None = None  # if set, it makes each operation's node, and nothing is computed
    has_read = False  # whether Python has taken values out of a tensor, since a tracer cleared it
    refusal: str | None = None  # of the latest `Untraceable`, in case the traced code caught it


mode = _Mode()


class Untraceable(RuntimeError):
    """A tracer was set, and something happened that is no operation on tensors."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        mode.refusal = what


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
