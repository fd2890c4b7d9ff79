"""Steps and positions in words: t − 1, T − 1, and 0, …, T − 1."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .indices import Index, Subscript


class Counting(NamedTuple):
    """Writes steps and positions without spaces, as a subscript needs them: t−1."""

    start: int = 0  # the number of the first step
    length: int | None = None  # if given, it is T, and the last steps are written T−1 and T−2
    first: int = 0  # the first step's own number, which is 1 if the user's loop counts from 1

    def step(self, step: int, shift: int = 0) -> str:
        """Write the number of one step, plus `shift`."""
        number = step + self.start + shift
        if self.length and step > self.first + 1 and step >= self.first + self.length - 2:
            return "T" + _signed(number - self.length)
        return str(number).replace("-", "−")

    def subscript(self, at: Subscript, letters: Mapping[Index, str], is_step: bool) -> str:
        """A step, or a position along an axis. Positions always count from 0."""
        shift = -self.start * sum(stride for index, stride in at.strides if index.is_time)
        terms = []
        for index, stride in at.strides:
            sign = "+" if stride > 0 else "−"
            factor = str(abs(stride)) if abs(stride) > 1 else ""
            terms.append(sign + factor + letters[index])
        if terms and terms[0][0] == "+":
            constant = at.start + shift + (self.start if is_step else 0)
            return "".join(terms)[1:] + _signed(constant)
        first = self.step(at.start, shift) if is_step else str(at.start + shift).replace("-", "−")
        return first + "".join(terms)

    def steps(self, steps: Sequence[int]) -> str:
        """Write a list of steps. A long, evenly spaced list is shortened with an ellipsis."""
        distances = {b - a for a, b in itertools.pairwise(steps)}
        counting = self if distances <= {1, -1} else self._replace(length=None)
        words = [counting.step(each) for each in steps]
        if distances in ({1}, {-1}) and len(steps) > 2:
            words = [words[0], "…", words[-1]]
        elif len(distances) == 1 and len(steps) > 4:
            words = [*words[:2], "…", words[-1]]
        return ",".join(words)


def _signed(number: int) -> str:
    return f"{number:+}".replace("-", "−") if number else ""


def spaced(steps: str) -> str:
    """Add the spaces that running text needs, so that 0,…,T−1 becomes 0, …, T − 1."""
    for sign in "−+":
        steps = steps.replace(f"T{sign}", f"T {sign} ").replace(f"s{sign}", f"s {sign} ")
    return steps.replace(",", ", ")
