"""The formulas in a picture's boxes: short, and in terms of what has a name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from ..terms.algebra import tidy
from ..terms.indices import TIME, Subscript
from ..terms.notation import Notation
from ..terms.symbols import Markup
from ..terms.terms import Line, Symbol, Term, Variable, find_batch
from .inlining import inlined
from .lines import Lines, uniform_number
from .pieces import Piece
from .variables import Variables, note_batch

MOST_OPERATIONS = 40  # behind one box; what lies beyond them is written "…"
NOTATION = Notation(Markup(), says_init=True)


class BoxFormulas:
    def __init__(self, variables: Variables, shown: dict[Variable, Iterable[int]]) -> None:
        """`shown` has the steps at which each variable has a box."""
        self.lines: dict[Variable, list[Line]] = {}
        for variable, steps in shown.items():
            lines = Lines(variables, expands=False).of({variable: steps}, MOST_OPERATIONS)
            lines = inlined(lines, keeps=lambda line: False)
            self.lines[variable] = [x for x in lines if x.variable is variable and not x.is_start]
        find_batch([*_inputs(variables), *(x for lines in self.lines.values() for x in lines)])

    def line(self, variable: Variable, step: int | None) -> Line | None:
        """At one step, with single given numbers put in; or for None, one that holds at all."""
        lines = self.lines.get(variable, [])
        if step is None:
            return lines[0] if len(lines) == 1 else None
        for line in (each for each in lines if step in each.steps):
            term = line.term.substituted({TIME: Subscript(step)})
            return Line(variable, (step,), tidy(term, _number_for_data))
        return None

    def text(self, variable: Variable, step: int | None, fits: Callable[[str], bool]) -> str:
        """A box's formula, with "…" for as little of it as has to go. It is empty if all does."""
        if not (line := self.line(variable, step)):
            return ""
        for depth in (NOTATION.depth, *range(8, 0, -1)):
            written = replace(NOTATION, depth=depth).sides(line, step)[1]
            if fits(written):
                return written if written != "…" else ""
        return ""


def _number_for_data(term: Term) -> Term:
    if isinstance(term, Symbol) and term.variable.kind == "data" and not term.free:
        value = term.variable.pieces[term.step.start].value
        if value.shape == () and value.dtype.kind == "f":
            return uniform_number(value) or term
    return term


def _inputs(variables: Variables) -> list[Line]:
    """A line for what each run reads, from which the batch axis spreads to what is before it."""
    lines = []
    for loop in variables.timeline.loops:
        for series in loop.inputs.values() if loop.batch_axis is not None else ():
            piece = Piece.whole(next(iter(series.values())).node)
            variable = Variable(None, piece.shape, False, pieces={0: piece})
            note_batch(variable, piece.node.value.shape, loop.batch_axis or 0)
            reader = Lines(variables, expands=False).reader
            lines.append(Line(variable, (0,), reader.argument(*piece)))
    return lines
