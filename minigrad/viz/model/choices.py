"""How much a picture shows: which steps, under what title, and how many boxes at most."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from ...runs.loops import Loop
from .labels import Markup, text

MAX_BOXES = 1000

Steps = Iterable[int] | slice | None


def check_size(boxes: int, has_time: bool) -> None:
    """Refuse a picture that nobody could read, before time is spent on it."""
    if boxes > MAX_BOXES:
        cure = (
            'Show fewer steps, as in steps=[0, 1, -1], or use view="folded". Mark loops that are '
            "written by hand with mg.timestep."
            if has_time
            else "Draw a tensor from earlier in the computation, or put a loop's body under "
            "`with mg.timestep(t):` so that its middle can be left out."
        )
        raise ValueError(f"This picture would have more than {MAX_BOXES:,} boxes. {cure}")


def shown_steps(loops: Sequence[Loop], steps: Steps, room: int) -> dict[Loop, set[int]]:
    """Each run's steps to draw. By default, all if they fit in `room`, and else both ends."""
    if steps is None:
        return {loop: _both_ends(sorted(loop.steps), room) for loop in loops}
    if not loops:
        raise ValueError("steps= picks time steps, and this graph has none. Leave it out.")
    last = max(max(loop.steps) for loop in loops)
    known = {step for loop in loops for step in loop.steps}
    if isinstance(steps, slice):
        shown = {loop: set(range(max(loop.steps) + 1)[steps]) for loop in loops}
    elif isinstance(steps, Iterable) and not isinstance(steps, str):
        wanted = [_checked(step, known, last) for step in steps]
        shown = {loop: {_from_start(step, max(loop.steps)) for step in wanted} for loop in loops}
    else:
        raise TypeError(
            "steps= lists the steps to show, as in range(4) or [0, 1, -1], or slice(None) for "
            f"all; got {steps!r}."
        )
    if not any(loop.steps.keys() & shown[loop] for loop in loops):
        raise ValueError(f"steps={steps!r} picks none of the steps, {min(known)} to {last}.")
    return shown


def _both_ends(steps: list[int], room: int) -> set[int]:
    if len(steps) <= room:
        return set(steps)
    return {*steps[: room // 2], *steps[-max(room // 2, 1) :]}


def _from_start(step: int, last: int) -> int:
    return step + last + 1 if step < 0 else step


def _checked(step: object, known: set[int], last: int) -> int:
    if not isinstance(step, SupportsIndex):
        raise TypeError(f"steps= holds whole numbers; got {step!r}.")
    number = operator.index(step)
    if _from_start(number, last) not in known:
        raise ValueError(f"There is no step {number}: the steps are {min(known)} to {last}.")
    return number


def spans(loop: Loop, shown: set[int]) -> list[list[int]]:
    """A run's steps from left to right: each shown step alone, and each gap as one."""
    groups = itertools.groupby(sorted(loop.steps), lambda step: step if step in shown else None)
    return [list(steps) for _, steps in groups]


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def padding_notes(loops: Sequence[Loop]) -> list[Markup]:
    """A line for each set of `lengths`, which names its run unless all runs have some."""
    all_padded = all(loop.run.lengths is not None for loop in loops)
    lines = []
    for loop in loops:
        lengths = loop.run.lengths
        if lengths is not None and lengths.size:
            line = f"sequences of {lengths.min()} to {lengths.max()} steps"
            line += "; padded rows hold their state"
            lines.append(line if all_padded else f"{loop.run.name}: {line}")
    return [text(line) for line in dict.fromkeys(lines)]


def titles(loops: Sequence[Loop], verb: str) -> list[str]:
    """A line for each of the first few layers, such as "RNN(1, 16) unrolled over 50 steps"."""
    lines = []
    for loop in loops:
        call = loop.run.outer.modules[-1] if loop.run.outer.modules else None
        what = loop.run.name
        if call and call.settings:
            prefix = f"{call.attribute}: " if call.attribute else ""
            what = f"{prefix}{call.name}({call.settings})"
        lines.append(f"{what} {verb} over {count(len(loop.steps), 'step')}")
    lines = list(dict.fromkeys(lines))
    return lines if len(lines) <= 4 else [*lines[:3], f"and {len(lines) - 3} more"]
