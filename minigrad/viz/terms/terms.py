"""The kinds of term, and the variables and lines that use them. Terms are immutable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ...autograd.core import Primitive
from .indices import TIME, Index, Subscript, indices_for, indices_in

Real = Fraction | float  # a quotient of integers, such as 1 / 40, is kept exact
How = Literal["sum", "mean", "max", "min", "logsumexp"]
AnyTerm = TypeVar("AnyTerm", bound="Term")


class Unwritable(ValueError):
    """Some part of a model cannot be written as equations."""


class Name(NamedTuple):
    base: str
    tag: str = ""  # a subscript that goes before the step: the f of W_f
    layer: str = ""  # a superscript that tells the runs apart: the rev of h^(rev)


@dataclass(eq=False)
class Variable:
    """An array with a symbol and a value at each step. If it is not timed, its only step is 0."""

    name: Name | None  # None while formulas write it out wherever it is used
    shape: tuple[int, ...]  # without the axes of size 1
    is_timed: bool
    kind: Literal["value", "state", "initial", "input", "weight", "data", "gradient"] = "value"
    pieces: dict[int, Any] = field(default_factory=dict)  # by step: its elements in the graph
    of: Variable | None = None  # the x of a gradient δx, or the whole weight of a block
    batch_axis: int | None = None  # formulas are written for one sequence, so they hide this axis
    sums_to_one: int | None = None  # the axis along which it sums to 1, as one-hot targets do
    has_one_start: bool = False  # whether this state starts from a single known tensor
    is_decided: bool = False  # data that comes from the model, by an `argmax` or a comparison
    is_row: bool | None = None  # True for a 1 × n matrix, False for n × 1, and otherwise None
    is_per_loss: bool = False  # a truncated gradient, which is of one step's loss alone

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(sorted(self.pieces))

    @property
    def piece(self) -> Any:
        """The piece of its first step, or None if the variable has no node in the graph."""
        return self.pieces[min(self.pieces)]

    @property
    def features(self) -> tuple[int, ...]:
        """Its shape for one sequence."""
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)

    @property
    def indices(self) -> tuple[Index, ...]:
        return indices_for(self.shape)

    @property
    def symbol(self) -> Symbol:
        """The symbol on the left side of its own line, such as h[t, i]."""
        step = Subscript.of(TIME) if self.is_timed else Subscript()
        return Symbol(self, subscripts=(step, *map(Subscript.of, self.indices)))


@dataclass(frozen=True)
class Term:
    """A node in the tree of a formula. Each subclass is one kind of node."""

    _: KW_ONLY
    parts: tuple[Term, ...] = ()
    subscripts: tuple[Subscript, ...] = ()
    binds: tuple[Index, ...] = ()  # indices that are local to its parts, as j is in Σ_j

    @cached_property
    def free(self) -> frozenset[Index]:
        """The indices that it depends on."""
        inside = {index for part in self.parts for index in part.free}.difference(self.binds)
        return frozenset(inside.union(indices_in(self.subscripts)))

    @cached_property
    def length(self) -> int:
        """Roughly how long the term is when it is written out."""
        own = 3 if isinstance(self, Apply | Softmax | Call) else 2 if self.binds else 1
        return own + sum(part.length for part in self.parts)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """The variables that it reads, in the order in which they are written."""
        return tuple(dict.fromkeys(symbol.variable for symbol in self.symbols()))

    def walk(self) -> Iterator[Term]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def symbols(self) -> list[Symbol]:
        return [each for each in self.walk() if isinstance(each, Symbol)]

    def with_symbols(self, change: Callable[[Symbol], Term]) -> Term:
        """Replace each symbol with `change(symbol)`, without simplifying the result."""
        if isinstance(self, Symbol):
            return change(self)
        return replace(self, parts=tuple(part.with_symbols(change) for part in self.parts))

    def substituted(self: AnyTerm, values: Mapping[Index, Subscript]) -> AnyTerm:
        """Replace some of its free indices, all at once."""
        values = {index: value for index, value in values.items() if index in self.free}
        if not values:
            return self
        inner = {index: value for index, value in values.items() if index not in self.binds}
        parts = tuple(part.substituted(inner) for part in self.parts)
        subscripts = tuple(each.substituted(values) for each in self.subscripts)
        return replace(self, parts=parts, subscripts=subscripts)

    def opened(self: AnyTerm) -> AnyTerm:
        """Rename its bound indices to fresh ones, so that they cannot clash with any others."""
        return self._rebound([index.fresh() for index in self.binds])

    def closed(self: AnyTerm) -> AnyTerm:
        """Undo `opened`. Bound indices are numbered from the inside, so equal sums are equal."""
        inside = (term for part in self.parts for term in part.walk())
        inner = [index.number for term in inside for index in term.binds]
        first = min([0, *inner]) - 1
        return self._rebound([x._replace(number=first - n) for n, x in enumerate(self.binds)])

    def _rebound(self: AnyTerm, indices: list[Index]) -> AnyTerm:
        if not indices:
            return self
        values = dict(zip(self.binds, map(Subscript.of, indices)))
        parts = tuple(part.substituted(values) for part in self.parts)
        return replace(self, parts=parts, binds=tuple(indices))


@dataclass(frozen=True)
class Number(Term):
    value: Real


@dataclass(frozen=True)
class Symbol(Term):
    """An element of a variable. The first subscript is the step, and the others are its axes."""

    variable: Variable

    @property
    def step(self) -> Subscript:
        return self.subscripts[0]

    @property
    def axes(self) -> tuple[Subscript, ...]:
        return self.subscripts[1:]

    def steps_at(self, t: int) -> list[int]:
        """The steps of the variable that a line reads through this symbol at its own step t."""
        step = self.step.substituted({TIME: Subscript(t)})
        return step.positions(step.indices).ravel().tolist() if step.strides else [step.start]


@dataclass(frozen=True)
class Add(Term):
    """The sum of its parts."""


@dataclass(frozen=True)
class Product(Term):
    coefficient: Real
    powers: tuple[Real, ...]  # one for each part; a divisor's is negative


@dataclass(frozen=True)
class Apply(Term):
    """An elementwise primitive, such as tanh, of its parts."""

    primitive: Primitive


@dataclass(frozen=True)
class Reduce(Term):
    """A sum, maximum or other reduction of its one part over the index that it binds."""

    how: How


@dataclass(frozen=True)
class Softmax(Term):
    """The softmax of its one part along the index that it binds, at its subscript."""


@dataclass(frozen=True)
class Block(Term):
    """An array: its one part at every position of the indices that it binds."""

    @property
    def size(self) -> int:
        return int(np.prod([index.size for index in self.binds]))


@dataclass(frozen=True)
class Join(Term):
    """A concatenation of flattened blocks. Its subscript picks one element of the result."""

    @property
    def size(self) -> int:
        return sum(block.size for block in self.parts if isinstance(block, Block))


@dataclass(frozen=True)
class OneHot(Term):
    """1 where its subscript equals its one part, an integer from 0 to `size` − 1, and else 0."""

    size: int


@dataclass(frozen=True)
class Position(Term):
    """Its subscript, as a number."""

    is_step: bool = False


@dataclass(frozen=True)
class During(Term):
    """A factor that is 1 at these steps of its line, and 0 at the others."""

    steps: tuple[int, ...]


@dataclass(frozen=True)
class Call(Term):
    """A function that is only named, such as cumsum. Each part is a block: a whole array."""

    name: str
    shape: tuple[int, ...]  # of its result, of which the subscripts pick an element


@dataclass(frozen=True, eq=False)
class Line:
    """One equation: `variable.symbol` equals `term` at these steps."""

    variable: Variable
    steps: tuple[int, ...]
    term: Term

    @property
    def is_start(self) -> bool:
        """Whether this line gives a state's initial value, as h_{−1} = 0 does."""
        return self.steps[0] not in self.variable.pieces

    def read_as(self, symbol: Symbol) -> Term:
        """The term that may stand in place of one of the variable's symbols."""
        indices = (TIME, *self.variable.indices)
        return self.term.substituted(dict(zip(indices, symbol.subscripts)))


def find_batch(lines: list[Line]) -> None:
    """Set each variable's `batch_axis`, by following shared indices from the known batch axes."""
    symbols = {line: [line.variable.symbol, *_opened_symbols(line.term)] for line in lines}
    is_changed = True
    while is_changed:
        is_changed = False
        for line in [*lines, *reversed(lines)]:
            batch = {batch_index(symbol) for symbol in symbols[line]} - {None}
            for symbol in symbols[line]:
                variable = symbol.variable
                for axis, (subscript, size) in enumerate(zip(symbol.axes, variable.shape)):
                    if variable.batch_axis is None and subscript.plain(size) in batch:
                        variable.batch_axis, is_changed = axis, True


def batch_index(symbol: Symbol) -> Index | None:
    """The index that runs over the batch in this symbol, if one does."""
    axis = symbol.variable.batch_axis
    return None if axis is None else symbol.axes[axis].plain(symbol.variable.shape[axis])


def _opened_symbols(term: Term) -> list[Symbol]:
    """A term's symbols, with different indices for different sums."""
    if isinstance(term, Symbol):
        return [term]
    return [symbol for part in term.opened().parts for symbol in _opened_symbols(part)]
