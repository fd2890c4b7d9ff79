"""Keeping Ctrl-C out of a change that must be made whole or not at all."""

from __future__ import annotations

# `signal` wraps these functions to return enums, which makes them ten times as slow.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold a Ctrl-C until the block ends, and then pass it to the usual handler."""
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # Python runs handlers in the main thread only, so none can break in here
        return
    held: list[FrameType | None] = []
    try:
        _signal.signal(_signal.SIGINT, lambda number, frame: held.append(frame))
        yield
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if held:
            handler(_signal.SIGINT, held[0])
