"""How much a picture shows: which steps, under what title, and how many boxes at most."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from .loops import Loop
from .style import Markup, text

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
        ends = {loop: sorted(loop.steps) for loop in loops}
        first, last = room // 2, max(room // 2, 1)
        return {
            loop: set(all_ if len(all_) <= room else all_[:first] + all_[-last:])
            for loop, all_ in ends.items()
        }
    if not loops:
        raise ValueError("steps= picks time steps, and this graph has none. Leave it out.")
    last = max(max(loop.steps) for loop in loops)
    known = {step for loop in loops for step in loop.steps}
    if isinstance(steps, slice):
        shown = {loop: set(range(max(loop.steps) + 1)[steps]) for loop in loops}
    else:
        wanted = [_checked(step, known, last) for step in _iterable(steps)]
        shown = {
            loop: {step + (max(loop.steps) + 1) * (step < 0) for step in wanted} for loop in loops
        }
    if not any(loop.steps.keys() & shown[loop] for loop in loops):
        raise ValueError(f"steps={steps!r} picks none of the steps, {min(known)} to {last}.")
    return shown


def _iterable(steps: Any) -> Iterable[Any]:
    if isinstance(steps, str) or not isinstance(steps, Iterable):
        raise TypeError(
            "steps= lists the steps to show, as in range(4) or [0, 1, -1], or slice(None) for "
            f"all; got {steps!r}."
        )
    return steps


def _checked(step: Any, known: set[int], last: int) -> int:
    if not hasattr(step, "__index__"):
        raise TypeError(f"steps= holds whole numbers; got {step!r}.")
    number = operator.index(step)
    if number + (last + 1) * (number < 0) not in known:
        raise ValueError(f"There is no step {number}: the steps are {min(known)} to {last}.")
    return number


def spans(loop: Loop, shown: set[int]) -> list[list[int]]:
    """A run's steps from left to right: each shown step alone, and each gap as one."""
    groups = itertools.groupby(sorted(loop.steps), lambda step: step if step in shown else None)
    return [list(steps) for _, steps in groups]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def padding_notes(loops: Sequence[Loop]) -> list[Markup]:
    """A line for each set of `lengths`, which names its run unless all runs have some."""
    padded = [(run, run.lengths) for loop in loops if (run := loop.run).lengths is not None]
    lines = (
        f"{run.name}: " * (len(padded) < len(loops))
        + f"sequences of {lengths.min()} to {lengths.max()} steps; padded rows hold their state"
        for run, lengths in padded
        if lengths is not None and lengths.size
    )
    return [text(line) for line in dict.fromkeys(lines)]


def titles(loops: Sequence[Loop], verb: str) -> list[str]:
    """A line for each of the first few layers, such as "RNN(1, 16) unrolled over 50 steps"."""
    lines = []
    for loop in loops:
        call = loop.run.outer.modules[-1] if loop.run.outer.modules else None
        what = loop.run.name
        if call and call.settings:
            what = f"{call.attribute}: " * bool(call.attribute) + f"{call.name}({call.settings})"
        lines.append(f"{what} {verb} over {count(len(loop.steps), 'step')}")
    lines = list(dict.fromkeys(lines))
    return lines if len(lines) <= 4 else [*lines[:3], f"and {len(lines) - 3} more"]
