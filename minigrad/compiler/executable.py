"""The interface between a program and a backend: a loop that is ready to run."""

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
    skips: bool = False  # whether the loop may skip the rows that are padding
    draws: Draws | None = None  # random numbers, which `between` appends to the sequences
    tape: Tape = NO_TAPE

    def between(self, start: int, stop: int, state: Arrays) -> Arguments:
        """The arguments for steps `start` to `stop`, in running order, starting from `state`."""
        fixed, sequences, _, steps, reverse, sizes, skips, draws, tape = self
        if stop - start < steps:
            span = slice(steps - stop, steps - start) if reverse else slice(start, stop)
            sequences = [x[span] for x in sequences]
        sequences = sequences + draws.between(start, stop) if draws else sequences
        return Arguments(fixed, sequences, state, stop - start, reverse, sizes, skips, None, tape)

    def whole(self) -> Arguments:
        """The arguments for all the steps, with the random numbers drawn."""
        return self.between(0, self.steps, self.state) if self.draws else self


class Results(NamedTuple):
    stacked: Arrays
    state: Arrays  # after the last step
    summed: Arrays


class Executable(Protocol):
    """A loop that a backend has built. It holds no array between runs, so threads may share it."""

    source: str
    # Whether it can skip padded rows. Their results are then 0, and their saved values undefined.
    can_skip: bool

    def listing(self, title: str) -> str:
        """What runs when, for people to read."""

    def prepare(self) -> None:
        """Finish building, so that any failure to build is raised now."""

    def run(self, arguments: Arguments) -> Results: ...
