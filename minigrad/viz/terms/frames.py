"""Which indices a formula leaves unwritten.

Matrix notation hides two indices: those of the rows and the columns. A formula is also for one
sequence, so it hides the batch's index. Any other index is written, with a letter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .indices import LOSS_STEP, Index, indices_in
from .terms import (
    Call,
    Join,
    Line,
    OneHot,
    Position,
    Reduce,
    Symbol,
    Term,
    batch_index,
    find_batch,
)


class Frame(NamedTuple):
    """The three indices that a formula leaves unwritten, and the letters of all the others."""

    row: Index | None
    column: Index | None
    batch: Index | None
    letters: dict[Index, str]

    @property
    def axes(self) -> list[Index]:
        return [index for index in (self.row, self.column) if index]

    def along(self, row: Index | None, column: Index | None) -> Frame:
        return self._replace(row=row, column=column)

    def around(self, term: Term) -> Frame:
        """Drop the row, column and batch indices that a term does not depend on."""
        row, column, batch = (index if index in term.free else None for index in self[:3])
        return Frame(row, column, batch, self.letters)

    def naming(self, indices: Iterable[Index], choices: str = "kjilm") -> Frame:
        """Give each of these indices a letter that is not in use."""
        letters = dict(self.letters)
        for index in (each for each in indices if each != LOSS_STEP):
            letters.pop(index, None)
            options = ("tsr" if index.is_time else choices) + "abcdefghpquvw"
            letters[index] = next(each for each in options if each not in letters.values())
        return self._replace(letters=letters)


def frame_for(indices: Sequence[Index], terms: Sequence[Term], outer: Frame, rows: bool) -> Frame:
    """Choose an array's frame: hide the last two axes that fit, and give the others letters."""
    batch = next((x for x in indices if is_batch(x, terms)), outer.batch)
    shown = [index for index in indices if index != batch]
    backwards = shown[::-1]
    choices = [*itertools.combinations(backwards, 2), *itertools.combinations(backwards, 1), ()]
    axes = next(each for each in choices if all(fits(term, each) for term in terms))[::-1]
    row, column = (*axes, None, None)[:2]
    is_row = terms[0].variable.is_row if isinstance(terms[0], Symbol) else None
    if (rows if is_row is None else is_row) and not column:
        row, column = None, row
    return Frame(row, column, batch, outer.letters).naming(x for x in shown if x not in axes)


def in_order_of_axes(term: Term) -> list[Index]:
    """The indices that a part of a line depends on: the line's own, and then those of its sums."""
    return sorted((x for x in term.free if not x.is_time), key=lambda x: (x.number < 0, x.number))


def is_batch(index: Index, terms: Iterable[Term]) -> bool:
    """Whether these terms use the index only as the batch axis of their symbols."""
    parts = [part for term in terms for part in term.walk() if not isinstance(part, Call)]
    users = [part for part in parts if index in indices_in(part.subscripts)]
    blocks = (block for part in parts if isinstance(part, Join) for block in part.parts)
    if any(index in block.binds for block in blocks):
        return False  # A reshape has folded the batch into another axis.
    return bool(users) and all(
        isinstance(part, Symbol) and batch_index(part) == index and _uses(part, index) == 1
        for part in users
    )


def mixes_batch(line: Line) -> bool:
    """Whether a line cannot be written for one sequence."""
    weights = (each for each in line.term.variables if each.kind == "weight")
    if line.variable.is_timed and any(each.batch_axis is not None for each in weights):
        return True  # All the sequences of a real batch share their weights.
    terms = [line.variable.symbol, line.term]
    symbols = (x for term in terms for x in term.symbols() if x.variable.batch_axis is not None)
    return not all(index and is_batch(index, terms) for index in map(batch_index, symbols))


def settle_batch(lines: list[Line]) -> None:
    """Find the batch axes. If any line mixes them, there are none, and arrays are written whole."""
    find_batch(lines)
    if any(map(mixes_batch, lines)):
        for line in lines:
            for variable in (line.variable, *line.term.variables):
                variable.batch_axis = None


def fits(term: Term, axes: Iterable[Index | None]) -> bool:
    """Whether a term can be written as a vector or a matrix along these indices."""
    hidden = term.free.intersection(axes)
    if not hidden:
        return True
    if isinstance(term, Position):
        return False
    if isinstance(term, OneHot) and isinstance(term.parts[0], Position):
        return False
    if isinstance(term, Reduce) and not term.binds[0].is_time and len(hidden) == 1:
        return fits(term.parts[0], hidden) or fits(term.parts[0], [*hidden, *term.binds])
    inside = {index for part in term.parts for index in part.free & hidden}
    if isinstance(term, Join | OneHot) and inside:
        own = term.subscripts[0].plain(term.size)
        if own not in hidden or own in inside:
            return False
    # A slice is one run of elements, so only a subscript's shortest stride can be hidden.
    are_slices = all(hidden.isdisjoint(each.indices[:-1]) for each in term.subscripts)
    is_diagonal = any(_uses(term, index) > 1 for index in hidden)
    return are_slices and not is_diagonal and all(fits(part, hidden) for part in term.parts)


def _uses(term: Term, index: Index) -> int:
    return sum(index in each.indices for each in term.subscripts)
