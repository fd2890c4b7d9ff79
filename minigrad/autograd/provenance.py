"""The calls and runs that a node's `Scope` holds. They serve pictures, and change no result."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .core import Primitive, Scope, Value, apply, mode
from .setting import Setting

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module, or of a function that is made of several operations."""

    name: str  # of the class or function
    settings: str = ""  # a module's arguments, as in its repr
    attribute: str | None = None  # what the module that holds this one calls it
    reference: weakref.ref[Any] | None = None  # to the module; Python makes one for all its calls
    is_padding: bool = False  # the function with which `scan` skips or restarts rows
    is_piecewise: bool = False  # a function whose comparisons are part of its formula

    @property
    def module(self) -> int | None:
        """A number that identifies the module, or None for a function.

        It is the `id` of the weak reference. The module's own `id` could be reused after it is
        freed.
        """
        return None if self.reference is None else id(self.reference)


@dataclass(frozen=True, eq=False)
class Run:
    """Some steps along a sequence: a `scan`, one call of a cell, or one block under `timestep`.

    A run may continue an earlier one. Those are joined only for pictures and `history`, in
    runs/joining.py.
    """

    name: str
    outer: Scope  # the scope of the code around the loop
    state_names: tuple[str, ...] = ()  # empty under `timestep`
    reverse: bool = False
    mask: np.ndarray | None = None  # (time, batch): False where a row skips the step
    restarts: np.ndarray | None = None  # the same shape: True where a row starts afresh
    cell: weakref.ref[Any] | None = None  # set if a later call of this cell may continue the run
    is_call: bool = False  # whether this is a single call of a cell, outside any scan
    input_layout: Any = 0  # arranged like `xs`, with each tensor's number in its place
    # For each step, the serials of the states that it made, and then of its inputs.
    serials: dict[int, list[int]] = field(default_factory=dict)


def places(scope: Scope) -> list[tuple[Run, int | None]]:
    """The (run, step) of each loop around a scope, from the outermost to its own."""
    return [*places(scope.run.outer), (scope.run, scope.step)] if scope.run else []


def is_in_step() -> bool:
    """Whether this thread is inside a cell or the step of a scan."""
    return any(run.state_names for run, _ in places(mode.scope))


def composite(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function made of several operations, so that pictures can show it as one."""
    return _marked(function, is_piecewise=False)


def piecewise(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `composite`, for a function such as `clip`, whose comparisons the graph must keep."""
    return _marked(function, is_piecewise=True)


def _marked(
    function: Callable[Arguments, Result], is_piecewise: bool
) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def marked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        modules, run, step, outer_function, _ = scope = mode.scope
        call = outer_function or Call(function.__name__, is_piecewise=is_piecewise)
        try:
            mode.scope = Scope(modules, run, step, call)
            return function(*args, **kwargs)
        finally:
            mode.scope = scope

    return marked


def guard(primitive: Primitive, *operands: Value, plain: int) -> Value:
    """Apply an operation that only keeps overflow or NaN away.

    Formulas leave it out, as textbooks do, and write its operand number `plain` in its place.
    """
    with Setting(mode, "scope", mode.scope._replace(plain_operand=plain)):
        return apply(primitive, *operands)
