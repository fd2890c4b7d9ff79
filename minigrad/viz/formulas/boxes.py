"""The formulas in a picture's boxes: short, and in terms of what has a name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...autograd.core import Node
from ..terms.frames import is_batch, mixes_batch
from ..terms.indices import TIME, Subscript
from ..terms.notation import Notation
from ..terms.symbols import Markup
from ..terms.terms import Line, Reduce, Symbol, Term, Variable, find_batch
from .inlining import inlined, written_out
from .lines import Lines, uniform_number
from .pieces import Piece
from .variables import Variables, note_batch

MOST_OPERATIONS = 40  # behind one box; what lies beyond them is written "…"
LONGEST = 50  # A longer term is "…" too, or z = z + f(z) would double its length each time.
NOTATION = Notation(Markup(), says_init=True)


class BoxFormulas:
    def __init__(
        self,
        variables: Variables,
        shown: dict[Variable, Iterable[int]],
        numbers: bool = True,
        is_folded: bool = False,
    ) -> None:
        """`shown` has the steps at which each variable has a box."""
        self.variables, self.numbers = variables, numbers
        self.lines: dict[Variable, list[Line]] = {}
        self._nameless: dict[Variable, list[Line]] = defaultdict(list)
        for variable, steps in shown.items():
            # A decoder's first step may read the encoder's last state. Unrolled, its formula names
            # that box, as its arrow does. Folded, it says h_{t−1}, so that one line fits all steps.
            writer = Lines(variables, expands=False, joins_starts=is_folded)
            lines = writer.of({variable: steps}, MOST_OPERATIONS)
            lines = inlined(lines, keeps=_is_too_long)
            for line in lines:
                if line.variable is not variable and not line.variable.name:
                    self._nameless[line.variable].append(line)
            self.lines[variable] = [x for x in lines if x.variable is variable and not x.is_start]
        every = [*self.lines.values(), *self._nameless.values()]
        find_batch([*batch_of_inputs(variables), *(line for lines in every for line in lines)])

    def line(self, variable: Variable, step: int | None) -> Line | None:
        """A variable's line at one step, or for None, the line that holds at all its steps."""
        lines = self.lines.get(variable, [])
        if step is None:
            return lines[0] if len(lines) == 1 else None
        for line in (each for each in lines if step in each.steps):
            # A nameless operand with different formulas at different steps could not be written out
            # for all the steps at once. For a single step, it can.
            line = replace(line, steps=(step,))
            while not _is_too_long(line):
                line, shorter = written_out(line, self._nameless), line
                if line.term == shorter.term:
                    break
            term = line.term.substituted({TIME: Subscript(step)})
            term = term.with_symbols(_number_for_data) if self.numbers else term
            return Line(variable, (step,), term)
        return None

    def text(
        self,
        variable: Variable,
        step: int | None,
        fits: Callable[[str], bool],
        may_abridge: bool = True,
    ) -> str:
        """A box's formula, shortened with "…" until it fits. It is empty if nothing fits."""
        line = self.line(variable, step)
        if not line or mixes_batch(line) or len(variable.features) > 2:
            return ""  # Such a formula needs more indices than a box can explain.
        if not may_abridge and not all(each.name for each in line.term.variables):
            return ""
        for depth in (NOTATION.depth, *(range(8, 0, -1) if may_abridge else ())):
            written = replace(NOTATION, depth=depth).sides(line, step)[1]
            if fits(written):
                return written if written != "…" else ""
        return ""

    def notes(self) -> list[str]:
        """A line of notes that explain the formulas, or no line if they need none."""
        lines = [line for each in self.lines.values() for line in each]
        sums = (x for line in lines for x in line.term.walk() if isinstance(x, Reduce))
        parts = []
        if any(is_batch(each.binds[0], each.parts) for each in sums):
            parts.append("formulas are for one sequence, and n counts those of the batch")
        data = (x for line in lines for x in line.term.variables if x.kind == "data")
        arrays_and_ids = (x for x in data if x.shape or x.piece.value.dtype.kind != "f")
        if given := [NOTATION.name(x) for x in dict.fromkeys(arrays_and_ids)]:
            parts.append(f"given: {', '.join(given[:4])}")
        return [" · ".join(parts)] if parts else []

    def whole(self, node: Node) -> str:
        """Write a whole node by its symbol, or by the symbols of what it is assembled from."""
        if (place := self.variables.places.get(node)) and not place.time:
            return NOTATION.name(place.variable, place.step)
        return self._written(Lines(self.variables, expands=False).whole(node, is_called=False))

    def call(self, node: Node) -> str:
        """A whole node as the name of its operation, with the operands."""
        return self._written(Lines(self.variables, expands=False).whole(node, is_called=True))

    def _written(self, lines: list[Line]) -> str:
        line = inlined(lines, keeps=_is_too_long)[-1]
        find_batch([line])
        return replace(NOTATION, depth=4).sides(line)[1]


def _is_too_long(line: Line) -> bool:
    return line.term.length > LONGEST


def _number_for_data(term: Symbol) -> Term:
    if term.variable.kind == "data" and not term.free:
        value = term.variable.pieces[term.step.start].value
        if value.shape == () and value.dtype.kind == "f":
            return uniform_number(value) or term
    return term


def batch_of_inputs(variables: Variables) -> list[Line]:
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
