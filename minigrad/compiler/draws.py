"""A step's random numbers, drawn before the loop for many steps at a time.

They are inputs of the compiled loop. From the same seed, they are the explicit graph's numbers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..autograd.core import mode
from ..autograd.creation import generator
from ..autograd.setting import Setting
from ..tracing.ir import Var


class Draws:
    """Draws the numbers in the order in which the steps would have drawn them.

    The first step drew its own while it was traced. A checkpointed run keeps only the generator's
    state before each segment, and draws from that again in the backward pass.
    """

    def __init__(self, first: dict[Var, np.ndarray], steps: int, reverse: bool) -> None:
        """`first` has each of the step's draws, with its numbers at the first step."""
        self._first, self._steps, self._reverse = first, steps, reverse
        self._states: dict[int, Any] = {}  # the generator's state before each of these steps
        self._whole: list[np.ndarray] | None = None  # all the numbers, if they are kept

    @staticmethod
    def of(arrays: list[np.ndarray]) -> Draws:
        """Wrap numbers that have all been drawn already."""
        draws = Draws({}, len(arrays[0]), reverse=False)
        draws._whole = arrays
        return draws

    def take_back(self) -> None:
        """Undo the draws, and leave the generator as it was after the first step."""
        if 0 in self._states:
            with Setting(mode, "tracer", None):
                generator().bit_generator.state = self._states[0]

    def between(self, start: int, stop: int) -> list[np.ndarray]:
        """The numbers of these steps, counted in the order in which they run."""
        if self._whole and stop - start == self._steps:
            return self._whole
        arrays = [np.empty((stop - start, *each.shape), each.dtype) for each in self._first]
        places = [each[::-1] if self._reverse else each for each in arrays]
        # To repeat a segment, use a generator of its own, so that the user's does not move.
        is_repeat = start in self._states
        random = np.random.default_rng(0) if is_repeat else generator()
        self._states.setdefault(start, random.bit_generator.state)
        one_by_one = range(start, stop)
        if len(self._first) == 1 and not is_repeat:
            # With one draw in each step, a single call gives the same numbers as a call for each
            # step. Only the traced step, whose numbers are known, is left for the loop below.
            one_by_one = range(1 if start == 0 else 0)
            (var,) = self._first
            rest = places[0][len(one_by_one) :]
            shape, *settings = var.params["settings"]
            rest[...] = var.params["function"](random, (len(rest), *shape), *settings)
        for done, step in enumerate(one_by_one):
            if is_repeat and step in self._states:
                random.bit_generator.state = self._states[step]
            for place, (var, first) in zip(places, self._first.items()):
                function, settings = var.params["function"], var.params["settings"]
                place[done] = function(random, *settings) if step else first
        if len(self._states) == 1 and stop - start == self._steps:
            self._whole = arrays
        return arrays
