"""What a backend makes of a loop."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from ..tracing.sizes import Sizes
from .draws import Draws
from .tape import NO_TAPE, Tape

Arrays = list[np.ndarray]


class Arguments(NamedTuple):
    """The values of a loop's inputs."""

    fixed: Arrays
    sequences: Arrays
    state: Arrays
    steps: int
    reverse: bool
    sizes: Sizes
    skips: bool = False  # whether the loop may pass over the rows that are padding
    draws: Draws | None = None  # the last sequences, which `between` has yet to add
    tape: Tape = NO_TAPE

    def between(self, start: int, stop: int, state: Arrays) -> Arguments:
        """Those for some of the steps, counted in the order in which they run, from this state."""
        fixed, sequences, _, steps, reverse, sizes, skips, draws, tape = self
        if stop - start < steps:
            span = slice(steps - stop, steps - start) if reverse else slice(start, stop)
            sequences = [x[span] for x in sequences]
        sequences = sequences + draws.between(start, stop) if draws else sequences
        return Arguments(fixed, sequences, state, stop - start, reverse, sizes, skips, None, tape)

    def whole(self) -> Arguments:
        return self.between(0, self.steps, self.state) if self.draws else self


class Results(NamedTuple):
    stacked: Arrays
    state: Arrays  # after the last step
    summed: Arrays


class Executable(Protocol):
    """It holds no array between runs, so threads may share it."""

    source: str
    can_skip: bool  # padded rows, whose results are then 0, and whose saved values are undefined

    def listing(self, title: str) -> str:
        """What runs when, for people to read."""

    def prepare(self) -> None:
        """Get ready to run, or fail now."""

    def run(self, arguments: Arguments) -> Results: ...
