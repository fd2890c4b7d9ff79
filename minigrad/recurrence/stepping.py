"""`timestep`: labels for a loop that is written by hand."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..autograd.context import Run, Scope, context, setting


class _Loops(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.latest: dict[int, tuple[Run, int]] = {}  # the last step marked at each nesting depth


_loops = _Loops()


@contextmanager
def timestep(t: int) -> Iterator[None]:
    """Mark the body of a hand-written loop as step `t`, for pictures and `history`.

    A `t` that is no larger than the one before starts a new run.
    """
    t, outer = operator.index(t), context.scope
    if t < 0:
        raise ValueError(f"Steps count from 0; got timestep({t}).")
    run, before = _loops.latest.get(_loops.depth, (None, t))
    if run is None or t <= before or (run.outer.run, run.outer.step) != (outer.run, outer.step):
        run = Run("loop", outer)
    _loops.latest[_loops.depth] = run, t
    _loops.depth += 1
    try:
        with setting("scope", Scope(outer.modules, run, t)):
            yield
    finally:
        _loops.depth -= 1
