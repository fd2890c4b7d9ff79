"""What a page of equations says: its sections and their rows."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..formulas.names import spelt
from ..terms.algebra import add, multiply, summands
from ..terms.counting import Counting, spaced
from ..terms.notation import Notation
from ..terms.symbols import Text
from ..terms.terms import Add, During, Line, Term, Variable
from .derivation import Derivation
from .schedule import Section, by_steps

ROW_LENGTH = 85  # a sum of this many characters of plain text fits across a typeset page


class Row(NamedTuple):
    left: list[str]  # several left sides, if they share one right side
    sign: str
    right: list[str]  # a long sum in parts, each of which fits across a page
    steps: str = ""  # the steps at which it holds, unless those are all of its section's

    @property
    def is_short(self) -> bool:
        """Whether two such rows of plain text fit side by side."""
        return len("".join([*self.left, *self.right, self.steps])) <= ROW_LENGTH // 2


class Paragraph(NamedTuple):
    words: str
    steps: str  # the rest of its heading, such as "t = 0, …, T − 1"
    rows: list[Row]


class Wording:
    def __init__(self, derivation: Derivation, style: Text, rows: bool, start: int) -> None:
        self.derivation, self.sample = derivation, derivation.sample
        window = ""
        if loop := derivation.truncated_loop:
            sign = "−" if loop.direction < 0 else "+"
            window = f"s,…,s{sign}{derivation.truncate}" if derivation.truncate else "s"
        taken = {each.name.base for each in derivation.variables.all if each.name}
        letter = next((x for x in "nml" if x not in taken), "n")  # A GRU has a gate called n.
        counting = Counting(start, derivation.length)
        if derivation.counts_from_one:
            counting = Counting(0, derivation.length and derivation.length - 1, first=1)
        self.notation = Notation(style, counting, window=window, batch_letter=letter, rows=rows)
        # A cell's equations begin at a given state, and leave the loss to the reader.
        self.lines = [
            line
            for line in derivation.lines
            if not (self.sample and (line.is_start or line.variable is derivation.loss))
        ]

    @property
    def title(self) -> str:
        if self.sample:
            return self.sample.title
        runs = []
        for loop in self.derivation.timeline.loops:
            call = None if loop.is_marked else loop.call
            runs.append(f"{call.name}({call.settings})" if call and call.settings else loop.name)
        length = self.notation.counting.length
        steps = f" over T = {length} steps" if length else ""
        return " and ".join(dict.fromkeys(runs)) + steps if runs else "A model without time steps"

    def paragraphs(self) -> Iterator[Paragraph]:
        yield from self._pass("Forward", self.derivation.forward)
        yield from self._pass("Backward", self.derivation.backward)
        if rows := self._rows(self.derivation.weights):
            yield Paragraph("Gradients of the weights", "", rows)
        if rows := list(self._parameters()):
            yield Paragraph("Parameters", "", rows)

    def _pass(self, name: str, sections: list[Section]) -> list[Paragraph]:
        """A heading for each loop. Lines that are in no loop go under the nearest heading."""
        found: list[Paragraph] = []
        waiting: list[Row] = []
        for section in sections:
            waiting += self._rows(section)
            if section is self.derivation.truncated_loop:
                steps = self.notation.signs(f"t = {spaced(self.notation.window)}")
                heading = f"{name}, for the error of each step s, for "
                found.append(Paragraph(heading, steps, waiting))
            elif section.direction:
                found.append(Paragraph(f"{name}, for ", self._steps(section.steps), waiting))
            elif found:
                found[-1].rows.extend(waiting)
            waiting = [] if found else waiting
        return found or ([Paragraph(name, "", waiting)] if waiting else [])

    def _steps(self, steps: Sequence[int]) -> str:
        return self.notation.signs(f"t = {spaced(self.notation.counting.steps(steps))}")

    def _rows(self, section: Section) -> list[Row]:
        """Outside loops, lines with one right side share a row, as two biases' gradients do."""
        rows: dict[object, Row] = {}
        for line in filter(self.lines.__contains__, section.lines):
            left, right = self._sides(line, None if section.direction else line.steps[0])
            is_cut = any(each.is_per_loss for each in line.term.variables)
            sign = self.notation.signs("≈" if is_cut and not line.variable.is_per_loss else "=")
            is_whole = not section.direction or len(line.steps) == len(section.steps)
            row = Row([], sign, right, "" if is_whole else self._steps(line.steps))
            rows.setdefault(line if section.direction else tuple(right), row).left.append(left)
        return list(rows.values())

    def _sides(self, line: Line, step: int | None) -> tuple[str, list[str]]:
        """A line's left side, and its right side in parts that fit across a page."""
        line = as_written(line, step)
        left, whole = self.notation.sides(line, step)
        plain, terms = replace(self.notation, style=Text()), summands(line.term)

        def first(count: int, notation: Notation) -> str:
            return notation.sides(replace(line, term=Add(parts=terms[:count])), step)[1]

        parts, start, done = [], 0, ""
        for count in range(1, len(terms)) if len(whole) > ROW_LENGTH else ():
            if len(first(count + 1, plain)) - start > ROW_LENGTH:
                text = first(count, self.notation)
                if whole.startswith(text):
                    parts.append(text.removeprefix(done).strip())
                    start, done = len(first(count, plain)), text
        return left, [*parts, whole.removeprefix(done).strip()]

    def _parameters(self) -> Iterator[Row]:
        """Rows that say where each block lies in its weight, and which symbol each key has."""
        blocks: dict[Variable, list[Variable]] = defaultdict(list)
        for weight in (each for each in self.derivation.given if each.kind == "weight"):
            blocks[weight.of or weight].append(weight)
        style, name = self.notation.style, self.notation.name
        for weight in sorted(blocks, key=lambda each: each.piece.node.serial):
            array = weight.piece.node.value
            own = sorted(blocks[weight], key=lambda each: [at.start for at in each.piece.at])
            keys = self.sample.parameters.get(weight.piece.node, []) if self.sample else []
            whole = style.function(keys[0]) if keys else name(weight)
            if own == [weight]:
                if keys and spelt(keys[0]) != weight.name:
                    yield Row([whole], "=", [name(weight)])
            elif sum(math.prod(each.shape) for each in own) == array.size and array.ndim <= 2:
                rows = itertools.groupby(own, lambda each: each.piece.at[0].start)
                listed = "; ".join(", ".join(map(name, row)) for _, row in rows)
                yield Row([whole], "=", [style.brackets(listed, "[]")])
            else:
                yield from (Row([whole + _slices(each)], "=", [name(each)]) for each in own)


def as_written(line: Line, step: int | None = None) -> Line:
    """A line as it is printed, at the given step or else at a general step t.

    A condition that only says that a step exists is left out: δu_{t+1} is understood to be 0 at the
    last step.
    """
    terms = []
    for steps, term in by_steps(line):
        if step is not None:
            terms += [term] if step in steps else []
        else:
            is_plain = steps in (line.steps, _steps_that_exist(term, line))
            terms.append(term if is_plain else multiply(During(steps), term))
    return replace(line, term=add(*terms))


def _steps_that_exist(term: Term, line: Line) -> tuple[int, ...]:
    """The steps of a line at which every gradient that a term reads from another step exists."""
    others = [x for x in term.symbols() if x.variable.kind == "gradient" and x.step.start]
    return tuple(
        t for t in line.steps if all(x.variable.pieces.keys() >= {*x.steps_at(t)} for x in others)
    )


def _slices(block: Variable) -> str:
    keys = []
    for at, size in zip(block.piece.at, block.piece.node.value.shape):
        ends = f"{at.start}:{at.start + at.indices[0].size}" if at.strides else str(at.start)
        keys.append(":" if at.plain(size) else ends)
    while keys[-1] == ":":
        keys.pop()
    return f"[{', '.join(keys)}]"
