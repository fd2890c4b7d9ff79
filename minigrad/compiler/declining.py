"""The compiler's one rule: what the guard cannot vouch for runs as written."""

from __future__ import annotations

import inspect
import threading
import warnings

from ..backends import Backend, CompileError
from ..tracing.functions import Deviation

# What bad values make a program raise. The code then runs as written, to fail as it would there,
# or to catch the error.
FAILURES = (Deviation, ArithmeticError, LookupError, TypeError, ValueError)


class Obstacle(Exception):
    """Why a trace cannot serve later calls. The message completes "The function ...".

    There is none if the cause is nothing that the user did, and the next call may not have it.
    """


class _Running(threading.local):
    # The warnings that the user's compiled function has given, while one is being called.
    warnings: list[str] | None = None


running = _Running()


def decline(what: str, cause: str, backend: Backend, has_opaque_primitive: bool) -> None:
    """Say why a step or a function runs as written, or raise if its backend does not let it.

    Users' primitives are NumPy code, so for them the explicit graph is what "numpy" asks for.
    """
    if backend == "native" or (backend == "numpy" and not has_opaque_primitive):
        raise CompileError(
            f"This {what} cannot be compiled, since it {cause}. Or let it run as written, with "
            "backend='auto' or None, as in layer.compile(None)."
        )
    where = ", on the explicit graph" if what == "step" else ""
    message = f"This {what} runs as written{where}, since it {cause}."
    if not running.warnings:  # A function warns only once, even of the steps within it.
        warnings.warn(message, stacklevel=_frames_to_the_user())
    if running.warnings == []:
        running.warnings.append(message)


def _frames_to_the_user() -> int:
    """Python shows a warning once for each line, so it should be a line of the user's."""
    frame, count = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "minigrad":
        frame, count = frame.f_back, count + 1
    return count
