"""What a scene says, and a line with its numbers put in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ...runs.recording import norm
from ..diagram.abridging import GAP, abridge
from ..diagram.labels import Markup, is_small, number_text, numbers_text, shape_text
from ..formulas.boxes import NOTATION
from ..terms import symbols
from ..terms.frames import Frame
from ..terms.indices import Subscript
from ..terms.notation import ATOM, SUM, Notation, Written
from ..terms.terms import Add, Line, OneHot, Reduce, Symbol, Variable

MOST_NUMBERS = 12  # in each array of a line that can be checked by hand
MOST_STEPS, MOST_OPERANDS = 8, 14  # that a scene lists

Numbers = Callable[[Variable, int], np.ndarray | None]  # gives a value at a step, if it is known


@dataclass
class Scene:
    part: Literal["Given", "Forward", "Backward"]
    title: Markup
    equations: list[Markup] = field(default_factory=list)
    worked: Markup = ""  # the right side of the last equation, with its numbers put in
    result: Markup = ""  # what that comes to
    operands: list[Markup] = field(default_factory=list)
    bars: list[float] = field(default_factory=list)  # each operand's norm, where the largest is 1
    notes: list[Markup] = field(default_factory=list)
    # The ids of boxes, and in a circuit the classes of wires:
    writes: list[str] = field(default_factory=list)
    towards: list[str] = field(default_factory=list)  # where a result without a box is going
    reads: list[str] = field(default_factory=list)
    senders: list[str] = field(default_factory=list)  # those of `reads` that send it a gradient


def titled(*words: Markup) -> Markup:
    return " · ".join(filter(None, words))


def steps_text(steps: list[int]) -> Markup:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def outcome(array: np.ndarray, most: int = 4) -> Markup:
    """What follows a symbol or a formula: its numbers, or if they are many, its shape and norm."""
    is_few = array.size <= (most if array.dtype.kind == "f" else MOST_NUMBERS)
    if is_few and array.size and array.squeeze().ndim <= 2:
        return f"= {numbers_text(array)}"
    shape = f"{array.size} numbers" if array.ndim == 1 else shape_text(array.shape)
    return f"({shape}, norm {number_text(norm(array))})"


def listed(
    pairs: Iterable[tuple[Variable, int]],
    numbers: Numbers,
    notation: Notation,
    most: int,
    room: int = MOST_OPERANDS,
) -> list[Markup]:
    """Each variable at its step, with its numbers."""
    arrays = {notation.name(*pair): numbers(*pair) for pair in pairs}
    entries = [f"{name} {outcome(x, most)}" for name, x in arrays.items() if x is not None]
    return abridge(entries, room, gap=GAP)


def put_numbers(
    scene: Scene, line: Line, step: int, result: np.ndarray, numbers: Numbers, notation: Notation
) -> None:
    """Give a scene the operands and the result of its line. If all are small, they are put in."""
    read = [
        (symbol.variable, t)
        for symbol in line.term.symbols()
        for t in abridge(symbol.steps_at(step), MOST_STEPS, 2)
    ]
    arrays = [numbers(*pair) for pair in read]
    # Numbers cannot be put in for a batch, since a formula is for one sequence. Nor can they for a
    # token's id, which a formula writes as a one-hot vector.
    has_batch = any(variable.batch_axis is not None for variable, _ in read)
    has_ids = any(isinstance(term, OneHot) for term in line.term.walk())
    is_checkable = all(x is not None and x.size <= MOST_NUMBERS for x in [result, *arrays])
    most = MOST_NUMBERS if is_checkable and not has_batch else 4
    scene.operands, scene.result = listed(read, numbers, notation, most), outcome(result, most)
    are_small = all(x is not None and is_small(x) for x in arrays)
    if read and are_small and not has_batch and not has_ids:
        worked = f"= {_WithNumbers(numbers).sides(line, step)[1]}"
        scene.result = _oriented(scene.result, line.variable)
        scene.worked = worked if worked != scene.result else ""


def _oriented(numbers: Markup, variable: Variable) -> Markup:
    """Within a formula, semicolons part the numbers of a column, so that ᵀ keeps its meaning."""
    is_column = len(variable.shape) == 1 and not variable.is_row
    return numbers.replace(",", ";") if is_column and "[" in numbers else numbers


class _WithTimes(symbols.Markup):
    """Writes × between factors, since numbers cannot stand side by side as symbols do."""

    def beside(self, parts: list[str]) -> str:
        return " × ".join(parts)


class _WithNumbers(Notation):
    """Writes a formula with each symbol's numbers in its place."""

    def __init__(self, numbers: Numbers) -> None:
        super().__init__(_WithTimes())
        self.numbers = numbers

    def _symbol(self, term: Symbol, frame: Frame) -> Written:
        array = None if term.step.strides else self.numbers(term.variable, term.step.start)
        if array is None:
            return NOTATION._symbol(term, frame)
        written = _oriented(numbers_text(array), term.variable)
        written = self._element(written, term.axes, term.variable.shape, frame)
        return written, SUM if written.startswith("−") else ATOM

    def _reduce(self, term: Reduce, frame: Frame) -> Written:
        """A short sum over steps is written out."""
        (index,), (body,) = term.binds, term.parts
        if term.how != "sum" or not index.is_time or index.size > MOST_STEPS:
            return super()._reduce(term, frame)
        terms = tuple(body.substituted({index: Subscript(t)}) for t in index.positions)
        return self._add(Add(parts=terms), frame)
