"""What the current thread is doing: whether it records, and where in the model it is."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module, or of a function that is made of several operations."""

    name: str  # of the class or function
    settings: str = ""  # a module's arguments, as in its repr
    attribute: str | None = None  # what the module that holds this one calls it


@dataclass(eq=False, slots=True)
class Run:
    """One pass along a sequence: a `scan`, or a hand-written loop under `timestep`."""

    name: str
    outer: Scope  # where the loop itself stands
    state_names: tuple[str, ...] = ()  # empty for a hand-written loop
    reverse: bool = False
    lengths: np.ndarray | None = None
    memory: dict[Any, Any] = field(default_factory=dict)  # shared by the steps: dropout masks


class Scope(NamedTuple):
    """Where an operation happened. Pictures are laid out by it; gradients never depend on it."""

    modules: tuple[Call, ...] = ()  # outermost first
    run: Run | None = None
    step: int | None = None  # position in the input sequence; None before the first step
    function: Call | None = None  # the outermost `composite`, such as softmax


class Context(threading.local):
    recording: bool = True
    scope: Scope = Scope()
    tracer: Callable[..., Any] | None = None  # if set, receives operations instead of the graph


context = Context()


@contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """Set one field of the context for the length of a `with` block."""
    before = getattr(context, name)
    setattr(context, name, value)
    try:
        yield
    finally:
        setattr(context, name, before)


class no_grad:
    """Record no graph in this thread. Use it as `with no_grad():` or as `@no_grad()`."""

    def __init__(self, *unexpected: object) -> None:
        if unexpected:
            raise TypeError("no_grad takes no arguments. As a decorator it is @mg.no_grad().")
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(context.recording)
        context.recording = False

    def __exit__(self, *error: object) -> None:
        context.recording = self._before.pop()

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


def composite(function: Function) -> Function:
    """Mark a function made of several operations, so that pictures can show it as one."""

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        scope = context.scope
        context.scope = Scope(*scope[:3], scope.function or Call(function.__name__))
        try:
            return function(*args, **kwargs)
        finally:
            context.scope = scope

    return cast(Function, marked)
