"""From a line for each operation to the lines that a person would write."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...autograd import ops
from ..terms.algebra import is_applied, tidy
from ..terms.frames import settle_batch
from ..terms.indices import TIME, Subscript, indices_for, indices_in
from ..terms.terms import Apply, Line, Name, Reduce, Softmax, Symbol, Term, Variable
from ..terms.textbook import as_in_textbooks
from .blocks import with_blocks
from .names import Names

# A nameless result is written out in place if its length is at most SHORT, or at most LONG if it is
# used only once.
SHORT, LONG = 5, 30
ACTIVATIONS = (ops.sigmoid, ops.tanh, ops.relu, ops.softplus, ops.exp)


def inlined(lines: list[Line], keeps: Callable[[Line], bool]) -> list[Line]:
    """Write nameless variables out where they are used, unless `keeps` is true of their line."""
    definitions: dict[Variable, list[Line]] = defaultdict(list)
    found = []
    for line in lines:
        line = written_out(line, definitions)
        found.append(line)
        if not line.variable.name and not keeps(line):
            definitions[line.variable].append(line)
    return found


def written_out(line: Line, definitions: dict[Variable, list[Line]]) -> Line:
    """A line with the terms of other lines in place of their symbols."""

    def change(term: Term) -> Term:
        if isinstance(term, Symbol) and term.variable in definitions:
            steps = {step for t in line.steps for step in term.steps_at(t)}
            for other in definitions[term.variable]:
                if steps.issubset(other.steps):
                    return tidy(other.read_as(term))
        return as_in_textbooks(term)

    return replace(line, term=tidy(line.term, change))


def needed(lines: list[Line], roots: Iterable[Variable]) -> list[Line]:
    """The lines of some variables, and of all that those are computed from."""
    by_variable = defaultdict(list)
    for line in lines:
        by_variable[line.variable].append(line)
    found = dict.fromkeys(roots)
    for variable in (pending := list(found)):
        used = (each for line in by_variable[variable] for each in line.term.variables)
        new = dict.fromkeys(each for each in used if each not in found)
        pending += new
        found |= new
    return [line for line in lines if line.variable in found]


def in_order(lines: list[Line]) -> list[Line]:
    """Sort lines as the model computed them, each after the lines of its step that it uses."""
    found: dict[Line, None] = {}
    lines = sorted(lines, key=lambda x: max(y.node.serial for y in x.variable.pieces.values()))
    pending = lines[::-1]
    while pending:
        line = pending[-1]
        used = {x.variable for x in line.term.symbols() if x.step == x.variable.symbol.step}
        first = next((x for x in lines if x.variable in used and x not in found), None)
        if first and first is not line and pending.count(first) < 2:
            pending.append(first)
        else:
            found[pending.pop()] = None
    return list(found)


def worth_writing(lines: list[Line], roots: list[Variable]) -> list[Line]:
    """A line for each named value, and for each nameless one that is long and used again."""
    uses: dict[Variable, list[Symbol]] = defaultdict(list)
    for symbol in (each for line in lines for each in line.term.symbols()):
        uses[symbol.variable].append(symbol)

    def keeps(line: Line) -> bool:
        own, term = uses[line.variable], line.term
        if _packs_gates(line, own) or (is_applied(term, ops.exp) and len(own) == 2):
            return False  # An exp that is used twice may be a softmax, which inlining reveals.
        is_condition = isinstance(term, Apply) and term.primitive.binding == 0
        return term.length > LONG or (len(own) > 1 and term.length > SHORT and not is_condition)

    return needed(inlined(lines, keeps), roots)


def _packs_gates(line: Line, uses: list[Symbol]) -> bool:
    """Whether each use takes its own slice, and that slice can be taken of the weights instead."""
    for axis, index in enumerate(line.variable.indices):
        are_slices = not any(use.axes[axis].plain(index.size) for use in uses)
        users = [each for each in line.term.walk() if index in indices_in(each.subscripts)]
        if are_slices and all(isinstance(x, Symbol) and x.variable.kind == "weight" for x in users):
            return len({use.axes[axis].start for use in uses}) == len(uses)
    return False


def is_activation(term: Term) -> bool:
    return isinstance(term, Softmax) or any(is_applied(term, each) for each in ACTIVATIONS)


def is_long(term: Term) -> bool:
    return term.length > SHORT or any(isinstance(each, Reduce) for each in term.walk())


class Extraction:
    """Gives parts of lines their own variables. Equal parts get the same one."""

    def __init__(self) -> None:
        self.lines: dict[tuple[Term, tuple[int, ...]], Line] = {}

    def symbol_for(self, part: Term, steps: tuple[int, ...]) -> Term:
        """Give a part its own line, and return its symbol. `steps` are those of its old line."""
        indices = sorted(index for index in part.free if not index.is_time)
        if any(index.is_time and index != TIME for index in part.free):
            return part
        shape, is_timed = tuple(index.size for index in indices), TIME in part.free
        term = part.substituted(dict(zip(indices, map(Subscript.of, indices_for(shape)))))
        steps = steps if is_timed else (0,)
        variable = Variable(None, shape, is_timed, pieces=dict.fromkeys(steps))
        variable = self.lines.setdefault((term, steps), Line(variable, steps, term)).variable
        return Symbol(variable, subscripts=(variable.symbol.step, *map(Subscript.of, indices)))

    def from_line(self, line: Line, deserves: Callable[[Term], bool]) -> list[Line]:
        """Return new lines for the parts that deserve one, and then the line that uses them."""
        before = len(self.lines)

        def change(part: Term) -> Term:
            return self.symbol_for(part, line.steps) if deserves(part) else part

        opened = line.term.opened()
        parts = tuple(tidy(part, change) for part in opened.parts)
        term = replace(opened, parts=parts).closed()
        return [*itertools.islice(self.lines.values(), before, None), replace(line, term=term)]


def with_gates(lines: list[Line]) -> list[Line]:
    """An activation of something long is a gate, and gets a line even if it has no name."""
    extraction = Extraction()

    def is_gate(term: Term) -> bool:
        return is_activation(term) and is_long(term.parts[0])

    return [each for line in lines for each in extraction.from_line(line, is_gate)]


def name_all(lines: list[Line], names: Names) -> list[Line]:
    """Number the nameless lines, v₁ for an array and s₁ for a number, and split the weights."""
    settle_batch(lines)
    nameless = dict.fromkeys(line.variable for line in lines if not line.variable.name)
    has_arrays = any(line.variable.features for line in lines)
    array_letter, number_letter = names.letter("vuwqp"), names.letter("smkλ")
    counts = Counter[bool]()
    for variable in nameless:
        is_number = has_arrays and not variable.features
        counts[is_number] += 1
        letter = number_letter if is_number else array_letter
        variable.name = names.unique(Name(letter, str(counts[is_number])))
    return with_blocks(lines, names)
