"""Turning the record off with `no_grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .core import mode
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
