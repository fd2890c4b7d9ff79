"""Turning the recording of the graph off with `no_grad`, and on again with `enable_grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .core import mode
from .setting import Setting

Function = TypeVar("Function", bound=Callable[..., Any])


class _Recording(Setting):
    """Sets `mode.recording` for a `with` block, or for each call of a function."""

    records: bool

    def __init__(self, *unexpected: object) -> None:
        if unexpected:
            name = type(self).__name__
            raise TypeError(f"{name} takes no arguments. As a decorator it is @mg.{name}().")
        super().__init__(mode, "recording", self.records)

    def __call__(self, function: Function) -> Function:
        setting = type(self)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with setting():
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            # The setting holds only while the generator runs, and not between its yields.
            resume = setting()(function(*args, **kwargs).send)
            sent = None
            try:
                while True:
                    sent = yield resume(sent)
            except StopIteration as end:
                return end.value

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        return cast(Function, functools.wraps(function)(wrapper))


class no_grad(_Recording):
    """Record no graph in this thread. Use it as `with no_grad():` or as `@no_grad()`."""

    records = False


class enable_grad(_Recording):
    """Record the graph even under `no_grad`, as `with enable_grad():` or `@enable_grad()`.

    A step that takes a gradient of its own needs this to work during evaluation.
    """

    records = True
