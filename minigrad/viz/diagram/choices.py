"""How much a picture shows: which steps, under what title, and how many boxes at most."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, SupportsIndex

from ...runs.loops import Loop
from ...runs.nonfinite import first_failures
from ...runs.recording import Recording
from ...runs.timeline import Timeline
from .abridging import GAP, abridge
from .labels import Markup, text

MAX_BOXES = 1000
MOST_RUNS = 4  # A layer that makes more runs than this is not unrolled.
MARK_IT = "If this is a loop, put its body under <B>with mg.timestep(t):</B> to see its steps."

Steps = Iterable[int] | slice | None
StepLabels = Sequence[str] | Mapping[str, Sequence[str]] | None
Tokens = dict[tuple[Loop, int], Markup]  # what to write at each step's input


class Options(NamedTuple):
    """The arguments of `draw` that every view takes."""

    steps: Steps = None
    labels: StepLabels = None
    title: str | None = None
    scale: tuple[float, float] | None = None
    show: tuple[str, ...] = ()
    numbers: bool = True


def check_size(boxes: int, has_time: bool) -> None:
    """Refuse a picture that nobody could read, before time is spent on it."""
    if boxes > MAX_BOXES:
        cure = (
            'Show fewer steps, as in steps=[0, 1, -1], or use view="folded". Mark loops that are '
            "written by hand with mg.timestep."
            if has_time
            else "Leave out steps=, or put a loop's body under `with mg.timestep(t):`."
        )
        raise ValueError(f"This picture would have more than {MAX_BOXES:,} boxes. {cure}")


def shown_runs(recording: Recording, steps: Steps) -> list[Loop]:
    """The runs to unroll. A layer that makes many, as one for each sentence, is a box each time."""
    outermost = [loop for loop in recording.loops if not loop.is_nested]
    if is_all(steps):
        return outermost
    families: dict[object, list[Loop]] = defaultdict(list)
    for loop in outermost:
        families[loop.pieces[0].name, loop.call and loop.call.module].append(loop)
    has_few = any(len(family) <= MOST_RUNS for family in families.values())
    ends = 0 if has_few else 2  # a picture needs some run to unroll
    kept = {loop for family in families.values() for loop in abridge(family, MOST_RUNS, ends)}
    return [loop for loop in recording.loops if loop in kept]


def shown_steps(timeline: Timeline, steps: Steps, room: int) -> dict[Loop, set[int]]:
    """The positions to draw along each sequence.

    By default, all are drawn if there are at most `room`. Otherwise both ends are, and so are the
    steps at which a value or a gradient first stops being finite.
    """
    sequences = timeline.sequences
    if steps is None:
        shown = {leader: set(abridge(positions, room)) for leader, positions in sequences.items()}
        if any(len(positions) > room for positions in sequences.values()):
            for leader, position in first_failures(timeline):
                shown[leader].add(position)
        return shown
    known = {position for positions in sequences.values() for position in positions}
    if not sequences and not is_all(steps):
        raise ValueError("steps= picks time steps, and this graph has none. Leave it out.")
    if isinstance(steps, slice):
        shown = {leader: set(range(each[-1] + 1)[steps]) for leader, each in sequences.items()}
    elif isinstance(steps, Iterable) and not isinstance(steps, str):
        wanted = [_checked(step, known) for step in steps]
        shown = {
            x: {_from_start(step, each[-1]) for step in wanted} for x, each in sequences.items()
        }
    else:
        raise TypeError(
            "steps= lists the steps to show, as in range(4) or [0, 1, -1], or slice(None) for "
            f"all; got {steps!r}."
        )
    if sequences and all(shown[x].isdisjoint(positions) for x, positions in sequences.items()):
        raise ValueError(f"steps={steps!r} picks none of the steps, {min(known)} to {max(known)}.")
    return shown


def is_all(steps: Steps) -> bool:
    """Whether nothing is to be left out."""
    return isinstance(steps, slice) and steps == slice(None)


def _from_start(step: int, last: int) -> int:
    return step + last + 1 if step < 0 else step


def _checked(step: object, known: set[int]) -> int:
    if not isinstance(step, SupportsIndex):
        raise TypeError(f"steps= holds integers; got {step!r}.")
    number, last = operator.index(step), max(known)
    if _from_start(number, last) not in known:
        raise ValueError(f"There is no step {number}: the steps are {min(known)} to {last}.")
    return number


def check_names(show: Iterable[str], known: Iterable[str | None]) -> None:
    """Refuse a name in `show` that no tensor has."""
    names = sorted(set(filter(None, known)))
    for name in show:
        if name not in names:
            listed = f"the names here are {names}" if names else "nothing here has a name"
            raise ValueError(f'show= names {name!r}, but {listed}. Name a tensor with .named("f").')


def tokens(timeline: Timeline, labels: StepLabels) -> Tokens:
    """The text that `labels` gives to each step of each run."""
    if labels is None:
        return {}
    runs = {loop.name: loop for loop in reversed(timeline.loops)}
    names = [loop.name for loop in timeline.loops]
    if not isinstance(labels, Mapping):
        if len(timeline.sequences) != 1:
            cure = f"Give a dict of lists by run name, from {names}." if names else "Leave it out."
            raise ValueError(
                f"labels= needs one sequence; this has {len(timeline.sequences)}. {cure}"
            )
        labels = {next(iter(timeline.sequences)).name: labels}
    found: Tokens = {}
    for name, each in labels.items():
        if name not in runs:
            raise ValueError(f"labels= names the run {name!r}, and the runs are {names}.")
        steps, words = sorted(runs[name].steps), list(each)
        if len(words) != len(steps):
            raise ValueError(
                f"labels= needs one string for each of the {len(steps)} steps of {name!r}; "
                f"got {len(words)}."
            )
        found |= {(runs[name], t): text(f"“{word}”") for t, word in zip(steps, words)}
    return found


def spans(positions: list[int], shown: set[int]) -> list[list[int]]:
    """A sequence from left to right: each shown step alone, and each gap as one."""
    groups = itertools.groupby(positions, lambda step: step if step in shown else None)
    return [list(steps) for _, steps in groups]


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def padding_notes(loops: Sequence[Loop]) -> list[Markup]:
    """A line on each run's padding and resets. It names the run, unless it holds for all runs."""
    notes: dict[Loop, list[str]] = {loop: [] for loop in loops}
    for loop in loops:
        if loop.real and (lengths := loop.lengths).size and lengths.min() < len(loop.steps):
            line = f"sequences of {lengths.min()} to {lengths.max()} steps"
            notes[loop].append(f"{line}; padded rows hold their state")
        if steps := [*map(str, sorted(loop.restarts))]:
            listed = ", ".join(abridge(steps, 6, gap=GAP))
            notes[loop].append(f"some rows start afresh at step {listed}")
    lines = [
        line if all(line in each for each in notes.values()) else f"{loop.name}: {line}"
        for loop, own in notes.items()
        for line in own
    ]
    return [text(line) for line in dict.fromkeys(lines)]


def titles(loops: Sequence[Loop], verb: str, title: str | None) -> list[str]:
    """A line for each of the first few layers, such as "RNN(1, 16) unrolled over 50 steps"."""
    if title is not None:
        return title.splitlines()
    counts: dict[str, dict[object, int]] = defaultdict(dict)
    for loop in loops:
        call, what = loop.call, loop.name
        if call and call.settings and not loop.is_marked:
            prefix = " ".join(filter(None, [call.attribute, loop.letter]))
            what = f"{prefix + ': ' if prefix else ''}{call.name}({call.settings})"
        counts[what][call or loop] = len(loop.steps)  # a layer's runs are all in one call
    lines = []
    for what, by_call in counts.items():
        *others, last = by_call.values()
        steps = " + ".join([*map(str, others), count(last, "step")])
        lines.append(f"{what} {verb} over {steps}")
    return abridge(lines, 4, 2, GAP)
