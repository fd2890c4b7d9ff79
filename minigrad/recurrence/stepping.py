"""`timestep`: labels for a loop that is written by hand."""

from __future__ import annotations

import operator
import threading
from contextlib import AbstractContextManager

from ..autograd.provenance import Run, Scope, here
from ..autograd.setting import Setting


class _Loops(threading.local):
    def __init__(self) -> None:
        self.latest: dict[int, tuple[Run, int]] = {}  # the last step marked at each nesting depth


_loops = _Loops()


def timestep(t: int) -> AbstractContextManager[object]:
    """Mark the body of a hand-written loop as step `t`, for pictures and `history`.

    A `t` that is no larger than the one before starts a new run.
    """
    t, outer = operator.index(t), here.scope
    if t < 0:
        raise ValueError(f"Steps count from 0; got timestep({t}).")
    depth = len(outer.places())
    run, before = _loops.latest.get(depth, (None, t))
    if run is None or t <= before or (run.outer.run, run.outer.step) != (outer.run, outer.step):
        run = Run("loop", outer)
    _loops.latest[depth] = run, t
    return Setting(here, "scope", Scope(outer.modules, run, t))
