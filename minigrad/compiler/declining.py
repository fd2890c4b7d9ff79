"""The compiler's one rule: a step or a function that it cannot vouch for runs as written.

That gives one warning under "auto", and `CompileError` under the other backends. The layers and
scans inside such a function are still compiled.
"""

from __future__ import annotations

import inspect
import threading
import warnings

from ..backends import Backend, CompileError
from ..tracing.functions import Deviation

# The errors that bad values, such as an index out of range, can cause in a program. The code then
# runs as written, so that it raises the usual error, or catches it.
FAILURES = (Deviation, ArithmeticError, LookupError, TypeError, ValueError)


class Obstacle(Exception):
    """Why a trace cannot serve later calls. The message completes "The function ...".

    Without a message there is no warning: the user did nothing wrong, and the next call may
    compile.
    """


class _CurrentFunction(threading.local):
    # The warnings given so far by the compiled function that is being called; None outside one.
    warnings: list[str] | None = None


current = _CurrentFunction()


def decline(what: str, cause: str, backend: Backend, has_opaque_primitive: bool) -> None:
    """Warn that a step or a function runs as written, or raise if its backend does not allow that.

    A user's own primitive is NumPy code already, so it only causes a warning under "numpy".
    """
    if backend == "native" or (backend == "numpy" and not has_opaque_primitive):
        raise CompileError(
            f"This {what} cannot be compiled, since it {cause}. Or let it run as written, with "
            "backend='auto' or None, as in layer.compile(None)."
        )
    where = ", on the explicit graph" if what == "step" else ""
    message = f"This {what} runs as written{where}, since it {cause}."
    if not current.warnings:  # A function warns only once, even of the steps within it.
        warnings.warn(message, stacklevel=_frames_to_the_user())
    if current.warnings == []:
        current.warnings.append(message)


def _frames_to_the_user() -> int:
    """The `stacklevel` of the user's code. Python shows a warning only once for each line."""
    frame, count = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "minigrad":
        frame, count = frame.f_back, count + 1
    return count
