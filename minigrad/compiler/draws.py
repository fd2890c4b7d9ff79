"""A step's random numbers, for many steps at a time. They are inputs of the compiled loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..autograd.core import mode
from ..autograd.creation import generator
from ..autograd.setting import Setting
from ..tracing.ir import Var


class Draws:
    """It draws in the order in which the steps would. The first step has drawn as it was traced.

    A long run keeps only the generator's state before each segment, and draws again from that.
    """

    def __init__(self, first: dict[Var, np.ndarray], steps: int, reverse: bool) -> None:
        """`first` has each of the step's draws, with its numbers at the first step."""
        self._first, self._steps, self._reverse = first, steps, reverse
        self._states: dict[int, Any] = {}  # by the step that drew next
        self._whole: list[np.ndarray] | None = None

    @staticmethod
    def of(arrays: list[np.ndarray]) -> Draws:
        """Positions that have all been drawn."""
        draws = Draws({}, len(arrays[0]), reverse=False)
        draws._whole = arrays
        return draws

    def take_back(self) -> None:
        """Leave the generator as it was after the first step."""
        if 0 in self._states:
            with Setting(mode, "tracer", None):
                generator().bit_generator.state = self._states[0]

    def between(self, start: int, stop: int) -> list[np.ndarray]:
        """The numbers of these steps, counted in the order in which they run."""
        if self._whole and stop - start == self._steps:
            return self._whole
        arrays = [np.empty((stop - start, *each.shape), each.dtype) for each in self._first]
        places = [each[::-1] if self._reverse else each for each in arrays]
        is_repeat = start in self._states
        random = np.random.default_rng(0) if is_repeat else generator()
        self._states.setdefault(start, random.bit_generator.state)
        one_by_one = range(start, stop)
        if len(self._first) == 1 and not is_repeat:  # One call gives the same numbers as many.
            one_by_one = one_by_one[: start == 0]
            (var,), rest = self._first, places[0][len(one_by_one) :]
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
