"""Terms in matrix notation. Each method gives its text, and how strongly that binds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from ...autograd import ops
from ...autograd.ops.elementwise import ASTYPE
from .algebra import (
    ZERO,
    Factors,
    factors_of,
    is_applied,
    is_negative,
    negative,
    picked,
    product,
    ratio,
)
from .frames import Frame, fits, frame_for, in_order_of_axes, is_batch
from .indices import LOSS_STEP, TIME, Index, Subscript
from .naming import ATOM, CONDITION, DOT, PRODUCT, SUM, Naming, Written
from .terms import (
    Add,
    Apply,
    Block,
    Call,
    During,
    Join,
    Line,
    Number,
    OneHot,
    Position,
    Product,
    Reduce,
    Softmax,
    Symbol,
    Term,
)


@dataclass
class Notation(Naming):
    """Writes terms. `_written` calls the method named after a term's class, such as `_add`."""

    rows: bool = False  # whether vectors are rows
    depth: int = 1000  # what lies deeper within a term is written "…"

    def sides(self, line: Line, step: int | None = None) -> tuple[str, str]:
        """Write both sides of a line, at the given step or else at a general step t."""
        at = {} if step is None else {TIME: Subscript(step)}
        left, right = line.variable.symbol.substituted(at), line.term.substituted(at)
        letters = {TIME: "t"} if TIME in left.free else {}
        letters |= {LOSS_STEP: "s"} if self.window else {}
        outer = Frame(None, None, None, letters)
        frame = frame_for(line.variable.indices, [left, right], outer, self.rows)
        written = self.write(right, frame, SUM)
        if isinstance(right, OneHot) and isinstance(right.parts[0], Symbol):
            written = self._function("one_hot", [written])[0]
        return self.write(left, frame), written

    def alone(self, term: Term) -> str:
        """A term by itself, as an array along all the indices that it depends on."""
        indices = in_order_of_axes(term)
        outer = Frame(None, None, None, {TIME: "t"}).naming(
            x for x in term.free if x.is_time and x != TIME
        )
        return self.write(term, frame_for(indices, [term], outer, self.rows))

    def write(self, term: Term, frame: Frame, strength: int = CONDITION) -> str:
        """Write a term, in brackets if it binds less tightly than `strength`."""
        written, own = self._written(term, frame.around(term))
        return written if own >= strength else self.style.brackets(written)

    def _written(self, term: Term, frame: Frame) -> Written:
        if len(frame.axes) == 1 and bool(frame.column) != self._is_row(term, frame):
            upright = frame.along(frame.column, frame.row)
            return self.style.raised(self.write(term, upright, ATOM), "T"), ATOM
        if term.parts and self.depth <= 0:
            return self.style.sign("…"), ATOM
        self.depth -= 1
        written = getattr(self, f"_{type(term).__name__.lower()}")(term, frame)
        self.depth += 1
        return written

    def _is_row(self, term: Term, frame: Frame) -> bool:
        """Whether a vector is a row. If the frame needs the opposite, it is written with a ᵀ."""
        if isinstance(term, Symbol) and term.variable.is_row is not None:
            return term.variable.is_row
        is_scaled = (
            isinstance(term, Product) and sum(frame.axes[0] in x.free for x in term.parts) == 1
        )
        is_total = isinstance(term, Reduce) and (
            term.binds[0].is_time or is_batch(term.binds[0], term.parts)
        )
        # A multiple or a sum of vectors leaves the ᵀ to the vector inside it: 2 xᵀ, not (2 x)ᵀ.
        return bool(frame.column) if is_scaled or is_total else self.rows

    def _number(self, term: Number, frame: Frame) -> Written:
        if isinstance(term.value, Fraction) and term.value.denominator > 1:
            return self._product(Product(term.value, ()), frame)
        numeral = self.style.numeral(abs(float(term.value)))
        return (self.style.minus + numeral, SUM) if term.value < 0 else (numeral, ATOM)

    def _onehot(self, term: OneHot, frame: Frame) -> Written:
        """Ids stand for their one-hot vectors, which lie along their last axis."""
        (at,), (ids,) = term.subscripts, term.parts
        if not set(at.indices) & set(frame.axes):
            position = Position(subscripts=(at,))
            equal = Apply(ops.equal, parts=(position, ids))
            return self.style.brackets(self.write(equal, frame), "⟦⟧"), ATOM
        others = [index for index in frame.axes if index in ids.free]
        inner = frame_for(others, [ids], frame, self.rows)
        subscripts, shape = [*map(Subscript.of, others), at], [x.size for x in others]
        written = self.write(ids, inner, ATOM)
        return self._element(written, subscripts, [*shape, term.size], frame), ATOM

    # Arithmetic

    def _add(self, term: Add, frame: Frame) -> Written:
        first, *others = term.parts
        written = self.write(first, frame, SUM)
        for each in others:
            written += f" {self.style.minus if is_negative(each) else '+'} "
            written += self.write(negative(each) if is_negative(each) else each, frame, PRODUCT)
        return written, SUM

    def _product(self, term: Product, frame: Frame) -> Written:
        coefficient, factors = _with_means(term, frame)
        size, divisor = ratio(coefficient)
        written, strength = self._factors(size, {x: n for x, n in factors.items() if n > 0}, frame)
        divisors = {x: -n for x, n in factors.items() if n < 0}
        if divisors or divisor > 1:
            below, below_strength = self._factors(divisor, divisors, frame)
            above = written if strength >= PRODUCT else self.style.brackets(written)
            written, strength = self.style.fraction(above, below, below_strength == ATOM), PRODUCT
        if coefficient < 0:
            written = written if strength >= PRODUCT else self.style.brackets(written)
            return self.style.minus + written, SUM
        return written, strength

    def _factors(self, number: float, factors: Factors, frame: Frame) -> Written:
        """Numbers first, side by side; then the arrays, with ⊙ between them."""
        if number == 1 and list(factors.values()) == [1]:
            (factor,) = factors
            return self._written(factor, frame.around(factor))
        by_axes: dict[tuple[Index, ...], Factors] = {}
        for factor, n in factors.items():
            by_axes.setdefault(tuple(frame.around(factor).axes), {})[factor] = n
        scalars = sorted(by_axes.pop((), {}).items(), key=lambda x: _place_in_product(x[0], False))
        arrays = []
        if len(frame.axes) == 2 and all((index,) in by_axes for index in frame.axes):
            column, row = (product(1, by_axes.pop((index,))) for index in frame.axes)
            outer = self.style.beside([self.write(x, frame, ATOM) for x in (column, row)])
            arrays.append(self.style.brackets(outer) if by_axes else outer)
        others = [pair for each in by_axes.values() for pair in each.items()]
        is_alone = len(others) == 1 and not arrays
        arrays += [self._power(x, n, frame, DOT if is_alone else ATOM) for x, n in others]
        is_scaled = len(factors) == 1  # so that 2 Σ_t x needs no brackets
        parts = [self.style.numeral(number)] if number != 1 or not factors else []
        parts += [self._power(x, n, frame, DOT if is_scaled else ATOM) for x, n in scalars]
        parts += [self.style.times.join(arrays)] if arrays else []
        if len(factors) + (number != 1) <= 1:
            return parts[0], DOT if factors else ATOM
        return self.style.beside(parts), PRODUCT

    def _power(self, base: Term, exponent: Fraction | float, frame: Frame, strength: int) -> str:
        if exponent == 1:
            is_sum = isinstance(base, Reduce) and strength == DOT
            return self.write(base, frame, PRODUCT if is_sum else strength)
        return self.style.raised(self.write(base, frame, ATOM), self.style.numeral(float(exponent)))

    def _apply(self, term: Apply, frame: Frame) -> Written:
        primitive, parts = term.primitive, term.parts
        if primitive is ASTYPE:
            return self.style.brackets(self.write(parts[0], frame), "⟦⟧"), ATOM
        if primitive is ops.power:
            return self.style.raised(*(self.write(each, frame, ATOM) for each in parts)), DOT
        if primitive is ops.WHERE and parts[0].parts == (parts[2], parts[1]):  # as `clip` has it
            for comparison, name in [(ops.less, "max"), (ops.greater, "min")]:
                if is_applied(parts[0], comparison):
                    return self._function(name, [self.write(x, frame) for x in parts[0].parts])
        name = primitive.symbol or primitive.name
        if primitive.binding is None:
            return self._function(name, [self.write(each, frame) for each in parts])
        sign = f" {self.style.sign(name)} "
        return sign.join(self.write(each, frame, SUM) for each in parts), CONDITION

    def _function(self, name: str, arguments: list[str], letters: Sequence[str] = ()) -> Written:
        written = self.style.function(name)
        written = self.style.lowered(written, ",".join(letters)) if letters else written
        return written + self.style.brackets(", ".join(arguments)), ATOM

    def _call(self, term: Call, frame: Frame) -> Written:
        arguments = [
            self.write(block.parts[0], frame_for(block.binds, block.parts, frame, self.rows))
            for block in term.parts
        ]
        call = self._function(term.name, arguments)[0]
        return self._element(call, term.subscripts, term.shape, frame), ATOM

    # Sums along an index

    def _reduce(self, term: Reduce, frame: Frame) -> Written:
        """Write a reduction as a lookup, a matrix product, a function or, failing those, a Σ."""
        (index,), (body,) = term.binds, term.parts
        if (pick := picked(term)) and isinstance(pick[1], Symbol):  # a row of a table: E[x_t]
            ids = pick[0].parts[0]
            if not frame.around(ids).axes and index not in pick[1].step.indices:
                letters = frame.letters | {index: self.write(ids, frame)}
                return self.write(pick[1], frame._replace(letters=letters)), ATOM
        is_batch_sum = not frame.batch and is_batch(index, [body])
        if not index.is_time and not is_batch_sum:
            if term.how == "sum" and (written := self._matrix_product(index, body, frame)):
                return written, DOT
            is_double = isinstance(body, Reduce) and body.how == term.how and not frame.axes
            if is_double and not is_batch(body.binds[0], body.parts) and not body.binds[0].is_time:
                inner = frame.along(index, body.binds[0])
                if fits(body.parts[0], inner.axes):  # over all of a matrix
                    return self._function(term.how, [self.write(body.parts[0], inner)])
            inner = frame.along(index, frame.column)
            if frame.row or (self.rows and not frame.column):
                inner = frame.along(frame.row, index)
            if len(frame.axes) < 2 and fits(body, inner.axes):
                prefix = "row" if frame.row else "col" if frame.column else ""
                return self._function(prefix + term.how, [self.write(body, inner)])
        inner = frame.naming([index], self.batch_letter if is_batch_sum else "jkilm")
        inner = inner._replace(batch=index) if is_batch_sum else inner
        over = inner.letters[index] + self._range(index, body)
        if term.how != "sum":
            return self._function(term.how, [self.write(body, inner)], [self.signs(over)])
        is_short = len(over) == 1 and index.is_time and not frame.batch
        if (
            is_short
            and isinstance(body, Reduce)
            and body.how == "sum"
            and is_batch(body.binds[0], body.parts)
        ):
            inner = inner.naming(body.binds, self.batch_letter)._replace(batch=body.binds[0])
            over, (body,) = f"{over},{inner.letters[body.binds[0]]}", body.parts
        sign = self.style.lowered(self.style.sign("Σ"), self.signs(over))
        return f"{sign} {self.write(body, inner, PRODUCT)}", PRODUCT

    def _range(self, index: Index, body: Term) -> str:
        """Write the range of a sum over steps. It is left out if the sum covers all the steps."""
        if any(x.variable.is_per_loss and index in x.step.indices for x in body.symbols()):
            return f"={self.window}"
        computed = (x for x in body.symbols() if x.variable.kind not in ("input", "data"))
        wholes = (x.variable.pieces for x in computed if x.step == Subscript.of(index))
        covers_all = any(list(index.positions) == sorted(each) for each in wholes)
        if not index.is_time or index == LOSS_STEP or covers_all:
            return ""
        return f"={self.counting.steps(index.positions)}"

    def _matrix_product(self, index: Index, body: Term, frame: Frame) -> str | None:
        """Σ_j A[i, j] B[j, k] is A B. Either may be a vector, or several factors with ⊙."""
        _, factors = factors_of(body)
        left = {x: n for x, n in factors.items() if frame.row in x.free}
        right = {x: n for x, n in factors.items() if frame.column in x.free}
        rest = {x: n for x, n in factors.items() if x not in left and x not in right}
        if not frame.axes:
            pairs = sorted(rest.items(), key=lambda pair: _place_in_product(pair[0], self.rows))
            left, right = dict(pairs[:1]), dict(pairs[1:])
        else:
            (left if frame.column else right).update(rest)
        if not left or not right or left.keys() & right.keys():
            return None
        a, b = product(1, left), product(1, right)
        if not (fits(a, [frame.row, index]) and fits(b, [index, frame.column])):
            return None
        first = self.write(a, frame.along(frame.row, index), DOT)
        return self.style.beside([first, self.write(b, frame.along(index, frame.column), ATOM)])

    def _softmax(self, term: Softmax, frame: Frame) -> Written:
        (at,), (index,), (argument,) = term.subscripts, term.binds, term.parts
        own = at.plain(index.size)
        inner = frame.along(*(index if each == own else each for each in frame[:2]))
        if own in frame.axes and own not in argument.free and fits(argument, inner.axes):
            prefix = "" if len(frame.axes) == 1 else "row" if own == frame.column else "col"
            return self._function(f"{prefix}softmax", [self.write(argument, inner)])
        term = term.opened()  # Only its definition can say which element is meant.
        exponentials = Apply(ops.exp, parts=term.parts)
        below = Reduce("sum", binds=term.binds, parts=(exponentials,))
        above = exponentials.substituted({term.binds[0]: at})
        return self._product(Product(1, (1, -1), parts=(above, below)), frame)

    def _join(self, term: Join, frame: Frame) -> Written:
        (at,) = term.subscripts
        own = at.plain(term.size)
        is_whole = own in frame.axes
        is_row = own == frame.column if is_whole else self.rows
        inner = frame if is_whole else frame.along(None, None)
        blocks = [self._block(x, inner, is_row) for x in term.parts if isinstance(x, Block)]
        if len(blocks) > 1:
            blocks = [self.style.brackets((", " if is_row else "; ").join(blocks), "[]")]
        return blocks[0] if is_whole else self._element(blocks[0], [at], [term.size], frame), ATOM

    def _block(self, block: Block, frame: Frame, is_row: bool) -> str:
        """Write one block of a join. Several indices mean heads side by side: concat_k(…)."""
        (body,), others, last = block.parts, list(block.binds), None
        across = frame.row if is_row else frame.column
        if others and fits(body, [across, others[-1]]):
            last = others.pop()
        inner = (frame.along(across, last) if is_row else frame.along(last, across)).naming(others)
        written = self.write(body, inner)
        if not body.free.issuperset(inner.axes):
            sizes = [index.size if index else 1 for index in inner[:2]]
            size = self.signs("×".join(map(str, sizes)) if across else str(max(sizes)))
            repeated = self._function("repeat", [written, size])[0]
            written = self.style.lowered("0", size) if body == ZERO else repeated
        letters = [inner.letters[index] for index in others]
        return self._function("concat", [written], letters)[0] if others else written


def _place_in_product(factor: Term, rows: bool) -> int:
    """A weight goes before a column and after a row. A condition on the step goes first."""
    if isinstance(factor, Symbol) and factor.variable.kind == "weight":
        return 1 if rows else -1
    return -2 if isinstance(factor, During) or not factor.symbols() else 0


def _with_means(term: Product, frame: Frame) -> tuple[Fraction | float, Factors]:
    """A sum that is divided by its number of terms is a mean."""
    coefficient, factors = term.coefficient, Factors()
    for factor, n in zip(term.parts, term.powers):
        if isinstance(factor, Reduce) and factor.how == "sum" and n == 1:
            (index,), (body,) = factor.binds, factor.parts
            is_plain = len(factors_of(body)[1]) == 1 and not index.is_time
            is_divided = (
                isinstance(coefficient, Fraction) and not coefficient.denominator % index.size
            )
            # A sum of two terms that is halved is more likely a squared error than a mean.
            if is_plain and is_divided and index.size > 2 and not is_batch(index, [body]):
                coefficient, factor = coefficient * index.size, replace(factor, how="mean")
        factors[factor] = n
    return coefficient, factors
