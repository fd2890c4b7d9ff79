"""`timestep`: labels for a loop that is written by hand."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager

from ..autograd.core import Scope, mode
from ..autograd.provenance import Run
from ..autograd.setting import Setting


def timestep(t: int) -> AbstractContextManager[object]:
    """Mark the body of a hand-written loop as step `t`, as in `with mg.timestep(t):`.

    It serves pictures and `history`. `t` may count up or down. Where it repeats or changes
    direction, a new run starts.
    """
    t, outer = operator.index(t), mode.scope
    if t < 0:
        raise ValueError(f"Steps count from 0; got timestep({t}).")
    return Setting(mode, "scope", Scope(outer.modules, Run("loop", outer), t))
