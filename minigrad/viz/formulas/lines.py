"""Merging the terms of all the steps into one line, such as h_t = tanh(u_t).

Steps that do the same have terms that differ only in their leaves. So the leaves are compared in
columns, one leaf from each step, and each column becomes a symbol with a t in it. Steps that are
unlike the others get a line of their own.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from ...autograd import ops
from ...autograd.core import Node
from ..terms.algebra import ONE, add, multiply, negative, tidy, total
from ..terms.indices import TIME, Index, Subscript
from ..terms.terms import Line, Number, OneHot, Symbol, Term, Variable
from .pieces import Piece
from .reading import Groups, Reader, Unnamed
from .variables import Variables, repeated

Column = dict[int, Term]  # a leaf for each step
BLANK = Variable(None, (), False)


class Lines:
    """Makes a line for each operation, and a nameless variable for each intermediate result."""

    def __init__(self, variables: Variables, expands: bool, joins_starts: bool = True) -> None:
        """With `joins_starts`, an initial state and its source tensor count as the same."""
        self.variables, self.joins_starts = variables, joins_starts
        self.reader = Reader(variables, lambda terms: self._generalised(terms, True), expands)
        self._known: dict[Piece, tuple[Variable, int]] = {}  # the pieces of nameless variables
        self._starts: dict[tuple[Variable, int], Piece] = {}  # a state before its first step
        self._new_starts: list[tuple[Variable, int]] = []  # those that have no line yet
        self._pending: list[tuple[int, int, Variable, list[int]]] = []  # a heap, the latest first
        self._waiting: dict[Variable, list[int]] = {}
        self._complement = cache(self._earlier_complement)
        self._turns = itertools.count()
        self._reading: Node = variables.timeline.recording.root  # whose operands are being read

    def of(self, wanted: dict[Variable, Iterable[int]], limit: int) -> list[Line]:
        """The lines of some variables at some steps, and at most `limit` more that they need.

        Those of nameless variables come first, each after the ones that it uses.
        """
        own = [line for each, steps in wanted.items() for line in self._lines(each, sorted(steps))]
        nameless: list[Line] = []
        while (self._pending or self._new_starts) and len(nameless) < limit:
            if self._pending:
                *_, variable, steps = heapq.heappop(self._pending)
                del self._waiting[variable]
                nameless += self._lines(variable, sorted(steps))
            else:
                own.append(self._start_line(*self._new_starts.pop(0)))
        return [self._with_complements(line) for line in nameless[::-1] + own]

    def whole(self, node: Node, is_called: bool) -> list[Line]:
        """A line for a whole node, whichever steps it holds, after the lines that it needs."""
        piece, self._reading = Piece.whole(node), node
        term = self.reader.call(piece) if is_called else self.reader.argument(*piece)
        ((steps, term),) = self._generalised({0: term}, False)
        return [*self.of({}, 8), Line(Variable(None, piece.shape, False), steps, term)]

    def _with_complements(self, line: Line) -> Line:
        """Write 1 − d for data that equals it. NumPy computed that, so the graph has a leaf."""

        def change(symbol: Symbol) -> Term:
            variable = symbol.variable
            if variable.kind == "data" and (other := self._complement(variable)):
                return add(ONE, negative(replace(symbol, variable=other)))
            return symbol

        term = line.term.with_symbols(change)
        return line if term == line.term else replace(line, term=tidy(term))

    def _earlier_complement(self, data: Variable) -> Variable | None:
        step, pieces = min(data.pieces), data.pieces
        values = np.array([piece.value for piece in pieces.values()])
        other = values.dtype.kind == "f" and self._variable_with(1 - values, pieces, data.is_timed)
        if not other or other.pieces[step].node.serial >= pieces[step].node.serial:
            return None
        if self.variables.all.index(data) < self.variables.all.index(other):
            data.name, other.name = other.name, data.name  # The one that stays is d, not d′.
        return other

    def _start_line(self, state: Variable, step: int) -> Line:
        piece = self._starts[state, step]
        self._reading = piece.node
        ((_, term),) = self._generalised({step: self.reader.value(*piece)}, False)
        return Line(state, (step,), term)

    def _lines(self, variable: Variable, steps: list[int]) -> list[Line]:
        terms = {}
        for step in steps:
            piece = variable.pieces[step]
            self._reading = piece.node
            place = self.variables.places.get(piece.node)
            if place and place.variable is not variable:  # One tensor is two states.
                terms[step] = self.reader.value(*piece)
            else:
                terms[step] = self.reader.definition(piece, variable.is_timed)
        return [Line(variable, *each) for each in self._generalised(terms, variable.is_timed)]

    def _generalised(self, terms: dict[int, Term], is_timed: bool) -> Groups:
        """Merge the terms of single steps into terms in t, each with the steps where it holds."""
        alike: dict[Term, dict[int, list[Term]]] = defaultdict(dict)
        for step in sorted(terms):
            leaves: list[Term] = [x for x in terms[step].walk() if isinstance(x, Symbol | Unnamed)]
            alike[_with_leaves(terms[step], map(_blanked, leaves))][step] = leaves
        groups: dict[Term, list[int]] = defaultdict(list)
        for form, by_step in alike.items():
            columns = [dict(zip(by_step, each)) for each in zip(*by_step.values())]
            columns = [self._general(column, is_timed) for column in columns]
            same: dict[tuple[Term, ...], list[int]] = defaultdict(list)
            for step in by_step:
                same[tuple(column[step] for column in columns)].append(step)
            for general, steps in same.items():
                groups[tidy(_with_leaves(form, iter(general)))] += steps
        return sorted(
            ((tuple(sorted(steps)), term) for term, steps in groups.items()), key=lambda x: x[0]
        )

    def _general(self, column: Column, is_timed: bool) -> Column:
        """Rewrite a column's leaves so that as many steps as possible have the same term."""
        column = {t: self._if_known(leaf) for t, leaf in column.items()}
        column |= self._initial_states(column)
        unnamed = {t: leaf for t, leaf in column.items() if isinstance(leaf, Unnamed)}
        data = {t: x for t, x in unnamed.items() if self.variables.is_data(x.piece.node)}
        computed = {t: leaf for t, leaf in unnamed.items() if t not in data}
        column |= self._new_variable(computed, column, is_timed) if computed else {}
        by_variable: dict[Variable, dict[int, Symbol]] = defaultdict(dict)
        for t, leaf in column.items():
            if isinstance(leaf, Symbol):
                by_variable[leaf.variable][t] = leaf
        for symbols in by_variable.values():
            column |= self._picks(_with_time(symbols) if is_timed else symbols, is_timed)
        return column | (dict.fromkeys(data, self._data(data, is_timed)) if data else {})

    def _if_known(self, leaf: Term) -> Term:
        if isinstance(leaf, Unnamed) and leaf.piece in self._known:
            variable, step = self._known[leaf.piece]
            return Symbol(variable, subscripts=(Subscript(step), *leaf.subscripts))
        return leaf

    def _initial_states(self, column: Column) -> Column:
        """Where the other steps read h_{t−1}, what the first step reads is h_{−1}."""
        lags = Counter(
            (leaf.variable, leaf.step.start - t)
            for t, leaf in column.items()
            if isinstance(leaf, Symbol) and leaf.variable.kind == "state" and not leaf.step.strides
        )
        found: Column = {}
        if not lags:
            return found
        state, lag = max(reversed(lags), key=lags.__getitem__)
        starts = [Piece.whole(node) for node in self.variables.starts(state)]
        for t, leaf in column.items():
            piece, axes = _piece_of(leaf, state)
            if not piece or t + lag in state.pieces or piece.shape != state.shape:
                continue
            if starts and not any(self._are_one(each, piece) for each in starts):
                continue  # It stands in the state's place, but is not the state's start.
            if (state, t + lag) not in self._starts:
                self._new_starts.append((state, t + lag))
            if self._are_one(self._starts.setdefault((state, t + lag), piece), piece):
                found[t] = Symbol(state, subscripts=(Subscript(t + lag), *axes))
        return found

    def _are_one(self, first: Piece, second: Piece) -> bool:
        """Whether two pieces are the same elements of one tensor, or equal data."""
        sources = []
        for node, at in (first, second):
            is_handed_over = self.joins_starts and node.primitive is ops.CARRY and node.inputs
            sources.append(self.reader.value(node.inputs[0] if is_handed_over else node, at))
        are_data = all(
            isinstance(x, Unnamed) and self.variables.is_data(x.piece.node) for x in sources
        )
        return sources[0] == sources[1] or (are_data and np.array_equal(first.value, second.value))

    def _new_variable(self, leaves: dict[int, Unnamed], column: Column, is_timed: bool) -> Column:
        """A variable for these pieces: that of the column's other steps, or else a new one."""
        pieces = {leaf.piece for leaf in leaves.values()}
        is_timed = is_timed and (len(pieces) > 1 or len(leaves) == 1)
        variable, lag = Variable(None, next(iter(pieces)).shape, is_timed), 0
        for t, leaf in column.items():
            if is_timed and isinstance(leaf, Symbol) and not leaf.variable.name:
                its_lag, other = leaf.step.start - t, leaf.variable
                is_free = not any(step + its_lag in other.pieces for step in leaves)
                if other.is_timed and is_free and other.shape == variable.shape:
                    variable, lag = other, its_lag
                    break
        for t, leaf in leaves.items():
            if leaf.piece not in self._known:
                step = t + lag if is_timed else 0
                self._known[leaf.piece], variable.pieces[step] = (variable, step), leaf.piece
                if variable not in self._waiting:
                    self._waiting[variable] = []
                    latest = max(piece.node.serial for piece in pieces)
                    entry = -latest, next(self._turns), variable, self._waiting[variable]
                    heapq.heappush(self._pending, entry)
                self._waiting[variable].append(step)
        return {t: self._if_known(leaf) for t, leaf in leaves.items()}

    def _picks(self, symbols: dict[int, Symbol], is_timed: bool) -> Column:
        """Write an integer index that changes with the step, as in `p[target]`, as t or data."""
        first = next(iter(symbols.values()))
        picks, general = [], dict(symbols)
        for axis, (subscript, size) in enumerate(zip(first.axes, first.variable.shape), 1):
            starts = {t: each.subscripts[axis].start for t, each in symbols.items()}
            is_class = self._reading.primitive is ops.log and size == max(first.variable.shape)
            if subscript.strides or (len(set(starts.values())) == 1 and not is_class):
                continue
            lags = {start - t for t, start in starts.items()}
            if len(lags) == 1 < len(starts) and not first.variable.is_timed:
                at = Subscript.of(TIME, lags.pop())
            else:
                at = Subscript.of(Index(0, range(size)).fresh())
                ids = {t: Piece.whole(Node(np.array(start))) for t, start in starts.items()}
                symbol = self._data_variable(ids, is_timed).symbol
                picks.append(OneHot(size, parts=(symbol,), subscripts=(at,)))
            for t, each in general.items():
                subscripts = (*each.subscripts[:axis], at, *each.subscripts[axis + 1 :])
                general[t] = replace(each, subscripts=subscripts)
        indices = [pick.subscripts[0].indices[0] for pick in picks]
        terms = {x: total(indices, multiply(*picks, x)) for x in set(general.values())}
        return {t: terms[each] for t, each in general.items()}

    def _data(self, leaves: dict[int, Unnamed], is_timed: bool) -> Term:
        """One term for given numbers: a constant, or the symbol of a new or existing variable."""
        pieces = {t: leaf.piece for t, leaf in leaves.items()}
        first, axes = next((leaf.piece, leaf.subscripts) for leaf in leaves.values())
        values = np.array([piece.value for piece in pieces.values()])
        node, stages = first.node, self.variables.stages
        is_constant = (
            node.value.dtype == bool or not first.shape or node in stages.recording.constants
        )
        is_constant |= self.reader.expands and self._reading in stages.in_cell
        is_constant &= not any(map(self.variables.is_decided, repeated(node)))
        are_ids = values.dtype.kind in "iu" and self._reading.value.dtype.kind == "f"
        if is_constant and not are_ids and not node.name and (number := uniform_number(values)):
            return number
        is_steady = (values == values[0]).all() and (len(pieces) > 1 or not is_timed)
        if is_steady:
            pieces, values = {0: first}, values[:1]
        variable = self._data_variable(pieces, not is_steady)
        return Symbol(variable, subscripts=(variable.symbol.step, *axes))

    def _data_variable(self, pieces: dict[int, Piece], is_timed: bool) -> Variable:
        pieces = pieces if is_timed else {0: next(iter(pieces.values()))}
        values = np.array([piece.value for piece in pieces.values()])
        if not (variable := self._variable_with(values, pieces, is_timed)):
            variable = self.variables.data(pieces, is_timed, self._reading)
            variable.sums_to_one = _axis_that_sums_to_one(values)
        for step, piece in pieces.items():
            for node in repeated(piece.node):
                self.variables.as_data[node].add((variable, step))
        return variable

    def _variable_with(
        self, values: np.ndarray, steps: Iterable[int], is_timed: bool
    ) -> Variable | None:
        """Find data with these numbers. Each use of a NumPy array is a new node in the graph."""
        for variable in self.variables.all:
            is_alike = (variable.kind, variable.shape) == ("data", values.shape[1:])
            if is_alike and variable.is_timed == is_timed and variable.pieces.keys() >= {*steps}:
                known = np.array([variable.pieces[step].value for step in steps])
                if known.dtype.kind == values.dtype.kind and _agree(known, values, known.dtype):
                    return variable
        return None


def uniform_number(array: np.ndarray) -> Number | None:
    """The one number that fills an array, if one does. A float32 0.1 is read as exactly 0.1."""
    first = array.flat[0]
    if (array != first).any():
        return None
    return Number(float(str(first)) if array.dtype.kind == "f" else int(first))


def _axis_that_sums_to_one(values: np.ndarray) -> int | None:
    """The last axis along which each step's array sums to 1, as a classifier's targets do."""
    axes = range(1, values.ndim) if values.dtype.kind == "f" else ()
    found = [axis for axis in axes if _agree(values.sum(axis, np.float64), 1, values.dtype)]
    return found[-1] - 1 if found else None


def _agree(a: np.ndarray, b: np.ndarray | float, dtype: np.dtype) -> bool:
    """Whether two arrays differ by no more than rounding does."""
    if dtype.kind != "f":
        return bool(np.all(a == b))
    return np.allclose(a, b, rtol=4 * float(np.finfo(dtype).eps), atol=0, equal_nan=True)


def _with_leaves(term: Term, leaves: Iterator[Term]) -> Term:
    if isinstance(term, Symbol | Unnamed):
        return next(leaves)
    return replace(term, parts=tuple(_with_leaves(part, leaves) for part in term.parts))


def _blanked(leaf: Term) -> Term:
    """A leaf without what may differ between steps that do the same."""
    axes = leaf.axes if isinstance(leaf, Symbol) else leaf.subscripts
    return Symbol(BLANK, subscripts=tuple(x if x.strides else Subscript() for x in axes))


def _piece_of(leaf: Term, state: Variable) -> tuple[Piece | None, tuple[Subscript, ...]]:
    """For a leaf that a state could start from: its piece, and the subscripts of its axes."""
    if isinstance(leaf, Symbol):
        variable = leaf.variable
        may_start = not variable.is_timed or (variable.kind == "state" and variable is not state)
        is_one_step = may_start and not leaf.step.strides
        return variable.pieces.get(leaf.step.start) if is_one_step else None, leaf.axes
    assert isinstance(leaf, Unnamed)
    return leaf.piece, leaf.subscripts


def _with_time(symbols: dict[int, Symbol]) -> dict[int, Symbol]:
    """Write the symbols' steps in terms of t: as t − 1, as T − 1 − t, or as a fixed step.

    The last two symbols decide which of these forms is used.
    """
    first = next(iter(symbols.values()))
    if TIME in first.free or not first.variable.is_timed:
        return symbols
    stride = 0 if first.step.strides else 1
    if len(symbols) > 1:
        (before, earlier), (last, latest) = sorted(symbols.items())[-2:]
        change = latest.step.start - earlier.step.start
        stride = 0 if change == 0 else -1 if change == before - last else 1
    found = {}
    for t, symbol in symbols.items():
        start = symbol.step.start - stride * t
        step = Subscript.total(start, [*symbol.step.strides, (TIME, stride)])
        found[t] = replace(symbol, subscripts=(step, *symbol.axes))
    return found
