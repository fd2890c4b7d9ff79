"""The only route from the library to the compiler, which can therefore be removed.

The library calls the methods of `door`. Importing `minigrad.compiler` replaces that object with one
that compiles.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, overload

Backend = Literal["auto", "numpy", "native"]
BACKENDS = get_args(Backend)
Function = TypeVar("Function", bound=Callable[..., Any])


class CompileError(RuntimeError):
    """A step or a function cannot be compiled, or not for the backend that was asked for."""


class CompiledBase:
    """The base class of what `compile` gives."""

    function: Callable[..., Any]


@overload
def compile(function: Function, backend: Backend | None = "auto") -> Function: ...
@overload
def compile(*, backend: Backend | None) -> Callable[[Function], Function]: ...
def compile(function: Any = None, backend: Backend | None = "auto") -> Any:
    """Return a function that does just what this one does, faster. It also works as a decorator.

    The function may call modules, scan, draw random numbers, and train. Its arguments and results
    are tensors, arrays, settings, and tuples, lists or dicts of them.

    The backend "native" generates C, "numpy" needs no C compiler, and "auto" is native where it can
    be. Under "auto", what cannot be compiled runs as written, with one warning; the other two raise
    `CompileError` for it. None returns the function as it is.

    Pass what changes at every call as an array or a tensor. `help(mg.compiler.compiled.Compiled)`
    has all the rules, and `help(mg.compiler.Program)` the differences in rounding.
    """
    if function is None:
        return functools.partial(compile, backend=backend)
    if not callable(function):
        raise TypeError(
            f"compile takes a function; got {type(function).__name__}. To choose a backend, write "
            "mg.compile(function, backend='numpy'), or @mg.compile(backend='numpy')."
        )
    check_backend(backend)
    return function if backend is None else door.function(function, backend)


class Door:
    """The calls that the library makes to the compiler. This base class stands for no compiler."""

    is_open = False

    def function(self, function: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
        """The compiled form of a function, for `mg.compile`."""
        raise NotImplementedError

    def scan(self, *args: Any) -> Any:
        """A scan's stacked outputs and last state; compiler/scanning.py has the arguments."""
        raise NotImplementedError

    def layer(self, function: Callable[..., Any], backend: Backend, *args: Any) -> Any:
        """`function(*args)` for a layer that has a backend."""
        raise NotImplementedError

    def shortcut(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` for a loss, `Linear` or an optimiser, compiled if that is faster."""
        return function(*args)


door = Door()  # Importing `minigrad.compiler` puts its own in the place of this one.


class _Inherited(threading.local):
    backend: Backend | None = None  # that of the compiled function, for scans that name none


inherited = _Inherited()


def check_backend(backend: Backend | None) -> None:
    """Raise an error unless `backend` is None or the name of a backend that can be used."""
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, or None; got {backend!r}.")
    if backend is not None and not door.is_open:
        raise CompileError(
            f"The backend {backend!r} needs the folder minigrad/compiler, which is missing. Put "
            "it back, or run the explicit graph, with backend=None."
        )
