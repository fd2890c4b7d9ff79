"""Building terms in simplified, or tidy, form. Given tidy terms, each function returns one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ...autograd import ops
from ...autograd.core import Primitive
from ...autograd.ops.elementwise import ASTYPE
from .indices import LOSS_STEP, Index, Subscript
from .terms import (
    Add,
    Apply,
    Block,
    Join,
    Number,
    OneHot,
    Product,
    Real,
    Reduce,
    Softmax,
    Symbol,
    Term,
)

Factors = dict[Term, Real]  # maps each factor to its power

ZERO, ONE = Number(0), Number(1)
WINS: dict[Primitive, Primitive] = {ops.maximum: ops.greater_equal, ops.minimum: ops.less_equal}
OPPOSITES = {ops.equal: ops.not_equal, ops.less: ops.greater_equal, ops.greater: ops.less_equal}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}


def tidy(term: Term, change: Callable[[Term], Term] = lambda term: term) -> Term:
    """Simplify a term from its leaves up. `change` may replace each part once it is simplified."""
    term = term if LOSS_STEP in term.binds else term.opened()
    parts = [tidy(part, change) for part in term.parts]
    if LOSS_STEP in term.binds:  # The sum over the steps' losses has no index in its symbols.
        term = replace(term, parts=tuple(parts))
    elif isinstance(term, Add):
        term = add(*parts)
    elif isinstance(term, Product):
        term = multiply(Number(term.coefficient), *map(power, parts, term.powers))
    elif isinstance(term, Apply):
        term = apply(term.primitive, *parts)
    elif isinstance(term, Reduce) and term.how == "sum":
        term = total(term.binds, *parts)
    elif isinstance(term, Reduce | Softmax) and term.binds[0] not in parts[0].free:
        term = _of_equal_elements(term, parts[0])
    elif isinstance(term, Join):
        term = join(term.subscripts[0], parts)
    elif parts:
        term = replace(term, parts=tuple(parts)).closed()
    return change(term)


def _of_equal_elements(term: Reduce | Softmax, element: Term) -> Term:
    """The value of a reduction or a softmax whose elements are all the same."""
    count = term.binds[0].size
    if isinstance(term, Softmax):
        return Number(Fraction(1, count))
    return add(element, Number(math.log(count))) if term.how == "logsumexp" else element


# Products


def factors_of(term: Term) -> tuple[Real, Factors]:
    """Split any term into its numeric coefficient and its other factors."""
    if isinstance(term, Product):
        return term.coefficient, dict(zip(term.parts, term.powers))
    return (term.value, {}) if isinstance(term, Number) else (1, {term: 1})


def product(coefficient: Real, factors: Factors) -> Term:
    factors = _with_softmax({factor: n for factor, n in factors.items() if n})
    if not factors or not coefficient:
        return Number(coefficient)
    if coefficient == 1 and list(factors.values()) == [1]:
        return next(iter(factors))
    return Product(coefficient, tuple(factors.values()), parts=tuple(factors))


def multiply(*terms: Term) -> Term:
    coefficient: Real = 1
    factors: Factors = {}
    for term in terms:
        own, its_factors = factors_of(term)
        if Fraction in (type(own), type(coefficient)):  # 0.5 times 1 / 3 is 1 / 6
            own, coefficient = _as_fraction(own), _as_fraction(coefficient)
        coefficient *= own
        for factor, n in its_factors.items():
            factors[factor] = factors.get(factor, 0) + n
    return product(coefficient, factors)


def ratio(number: Real) -> tuple[float, int]:
    """The numerator and the denominator of a number's absolute value."""
    return abs(number).as_integer_ratio() if isinstance(number, Fraction) else (abs(number), 1)


def _as_fraction(number: Real) -> Real:
    """Turn a multiple of 1/8, such as 0.5, into a fraction, and leave other floats alone."""
    return Fraction(number) if (number * 8) % 1 == 0 else number


def power(base: Term, exponent: Real) -> Term:
    coefficient, factors = factors_of(base)
    is_exact = isinstance(coefficient, Fraction) or coefficient % 1 == 0
    if exponent % 1 == 0 and is_exact and coefficient:
        raised = Fraction(coefficient) ** int(exponent)
        coefficient = int(raised) if raised.denominator == 1 else raised
    elif exponent % 1 and factors:  # (a b)^½ is not a^½ b^½, since both may be negative
        return product(1, {base: exponent})
    else:
        with np.errstate(all="ignore"):
            coefficient = float(np.power(float(coefficient), float(exponent)))
    return product(coefficient, {factor: n * exponent for factor, n in factors.items()})


def negative(term: Term) -> Term:
    return multiply(Number(-1), term)


def is_negative(term: Term) -> bool:
    return factors_of(term)[0] < 0


# Sums


def summands(term: Term) -> tuple[Term, ...]:
    return term.parts if isinstance(term, Add) else (term,)


def add(*terms: Term) -> Term:
    """Add terms and collect the like ones, so that 2 a + a is 3 a."""
    found: dict[frozenset[tuple[Term, Real]], tuple[Real, Factors]] = {}
    for each in itertools.chain(*map(summands, terms)):
        coefficient, factors = factors_of(each)
        key = frozenset(factors.items())
        earlier, factors = found.get(key, (0, factors))
        found[key] = earlier + coefficient, factors
    parts = _with_joins_merged([product(*each) for each in found.values() if each[0]])
    if len(parts) == 2 and is_negative(parts[0]) and not is_negative(parts[1]):
        parts.reverse()  # b − a reads better than −a + b.
    return Add(parts=tuple(parts)) if len(parts) > 1 else (parts or [ZERO])[0]


def total(indices: Iterable[Index], term: Term) -> Term:
    """The sum over some indices. What does not depend on an index goes outside its sum."""
    for index in reversed(list(indices)):
        coefficient, factors = factors_of(term)
        inside = product(1, {x: n for x, n in factors.items() if index in x.free})
        outside = product(coefficient, {x: n for x, n in factors.items() if index not in x.free})
        if index.size == 1:
            summed = inside.substituted({index: Subscript(index.positions[0])})
        elif inside == ONE:
            summed = Number(index.size)
        elif _sums_to_one(inside, index):
            summed = ONE
        else:
            summed = Reduce("sum", binds=(index,), parts=(inside,)).closed()
        term = multiply(outside, summed)
    return term


def _sums_to_one(term: Term, index: Index) -> bool:
    if isinstance(term, Symbol) and (axis := term.variable.sums_to_one) is not None:
        is_once = sum(index in each.indices for each in term.subscripts) == 1
        return is_once and term.axes[axis].plain(term.variable.shape[axis]) == index
    is_one_hot = isinstance(term, OneHot) and term.subscripts[0].plain(term.size) == index
    return is_one_hot and index not in term.parts[0].free


def factored(term: Term) -> Term:
    """Group a sum by the gradients in it and take out common factors: δh a + δh b is δh (a + b)."""
    groups: dict[Term, list[Term]] = {}
    for part in summands(term):
        factors = factors_of(part)[1]
        gradients = (x for x in factors if isinstance(x, Symbol) and x.variable.kind == "gradient")
        groups.setdefault(next(gradients, part), []).append(part)
    return _common_out(add(*(_common_out(add(*each)) for each in groups.values())))


def _common_out(term: Term) -> Term:
    """Move the factors that all the terms of a sum share outside that sum."""
    if not isinstance(term, Add):
        return term
    coefficients, (first, *others) = zip(*map(factors_of, term.parts))
    common = {x: n for x, n in first.items() if all(each.get(x) == n for each in others)}
    size = abs(coefficients[0]) if len(set(map(abs, coefficients))) == 1 else 1
    rest = [
        product(coefficient, {x: n for x, n in factors.items() if x not in common})
        for coefficient, factors in map(factors_of, term.parts)
    ]
    if size != 1:
        rest = [product(-1 if is_negative(x) else 1, factors_of(x)[1]) for x in rest]
    return multiply(product(size, common), add(*rest))


def expanded(term: Term) -> Term:
    """Multiply a term out. Sums with a divisor go first, so that the divisor can cancel."""
    if isinstance(term, Add):
        return add(*map(expanded, term.parts))
    coefficient, factors = factors_of(term)
    sums = [x for x, n in factors.items() if isinstance(x, Add) and n == 1]
    if not sums:
        return term
    first = max(sums, key=has_divisor)
    rest = product(coefficient, {x: n for x, n in factors.items() if x != first})
    return add(*(expanded(multiply(part, rest)) for part in first.parts))


def has_divisor(term: Term) -> bool:
    return any(isinstance(each, Product) and min(each.powers) < 0 for each in term.walk())


# Functions and conditions


def apply(primitive: Primitive, *parts: Term) -> Term:
    """Apply an elementwise primitive to some terms, and simplify the result if possible."""
    a, b = parts[0], parts[-1]
    if primitive in (ops.add, ops.subtract):
        return add(a, b if primitive is ops.add else negative(b))
    if primitive in (ops.multiply, ops.divide):
        return multiply(a, b if primitive is ops.multiply else power(b, -1))
    if primitive is ops.negative:
        return negative(a)
    if primitive is ops.power and isinstance(b, Number):
        return power(a, b.value)
    if primitive is ops.WHERE and isinstance(a, Number):
        return parts[1] if a.value else parts[2]
    if primitive is ASTYPE:
        return truth(a)
    if primitive is ops.invert and isinstance(a, Apply) and a.primitive in OPPOSITES:
        return Apply(OPPOSITES[a.primitive], parts=a.parts)
    if primitive is ops.equal and isinstance(b, Apply) and b.primitive in WINS and a in b.parts:
        other = b.parts[1] if b.parts[0] == a else b.parts[0]
        return Apply(WINS[b.primitive], parts=(a, other))  # a = max(a, other) means a ≥ other.
    if primitive is ops.detach and all(x.variable.kind == "data" for x in a.symbols()):
        return a
    numbers = [float(part.value) for part in parts if isinstance(part, Number)]
    if numbers and primitive in (ops.bitwise_and, ops.bitwise_or, ops.invert):
        if primitive is ops.invert:
            return Number(int(not numbers[0]))
        if bool(numbers[0]) == (primitive is ops.bitwise_or):  # "true or x", "false and x"
            return Number(numbers[0])
        return b if isinstance(a, Number) else a
    if len(numbers) == len(parts):
        with np.errstate(all="ignore"):
            return Number(float(primitive.forward(*map(np.asarray, numbers))))
    if primitive is ops.log and (logarithm := _log_of_reduction(a)):
        return logarithm
    return Apply(primitive, parts=parts)


def truth(condition: Term) -> Term:
    """1 where a condition holds, and 0 elsewhere. Masks that are given count as numbers already."""
    is_number = isinstance(condition, Number) or (
        isinstance(condition, Symbol) and condition.variable.kind == "data"
    )
    return condition if is_number else Apply(ASTYPE, parts=(condition,))


def is_applied(term: Term, primitive: Primitive) -> bool:
    return isinstance(term, Apply) and term.primitive is primitive


def _log_of_reduction(term: Term) -> Term | None:
    """log Σ exp is logsumexp; and the log of the element that a class id picks is dᵀ log y."""
    if isinstance(term, Reduce) and term.how == "sum":
        term = term.opened()
        if is_applied(term.parts[0], ops.exp):
            return Reduce("logsumexp", binds=term.binds, parts=term.parts[0].parts).closed()
        if pick := picked(term):
            return total(term.binds, multiply(pick[0], apply(ops.log, pick[1])))
    return None


def picked(term: Term) -> tuple[OneHot, Term] | None:
    """If a sum only picks one element of an array, return its one-hot factor and that array."""
    if isinstance(term, Reduce) and term.how == "sum":
        coefficient, factors = factors_of(term.parts[0])
        for factor, n in factors.items():
            if isinstance(factor, OneHot) and n == 1 and _sums_to_one(factor, term.binds[0]):
                return factor, product(coefficient, factors | {factor: 0})
    return None


def position_in(array: Term, element: Term) -> Subscript | None:
    """Find the subscript at which the body of `array`, which binds one index, equals `element`."""
    for index in element.free - array.free:
        at = Subscript.of(index)
        if index.number >= 0 and array.parts[0].substituted({array.binds[0]: at}) == element:
            return at if at.plain(array.binds[0].size) else None
    return None


def _with_softmax(factors: Factors) -> Factors:
    """exp(v) / Σ exp(v) is written softmax(v), whether the library or its user computed it."""
    for divisor, factor in itertools.permutations(factors, 2):
        is_sum = isinstance(divisor, Reduce) and divisor.how == "sum" and factors[divisor] == -1
        is_exp = is_applied(factor, ops.exp) and factors[factor] == 1
        if is_sum and is_exp and (at := position_in(divisor, factor)):
            softmax = Softmax(binds=divisor.binds, parts=divisor.parts[0].parts, subscripts=(at,))
            return {softmax if x == factor else x: n for x, n in factors.items() if x != divisor}
    return factors


# Joined arrays


def join(at: Subscript, blocks: Iterable[Term]) -> Term:
    """Concatenate blocks. If the subscript stays within one block, return just its term."""
    blocks, start = tuple(blocks), 0
    if all(block.parts[0] == ZERO for block in blocks):
        return ZERO
    for block in blocks:
        assert isinstance(block, Block)
        if len(block.binds) < 2 and not any(index.is_time for index in at.indices):
            positions = at.positions(at.indices)
            if start <= positions.min() and positions.max() < start + block.size:
                block = block.opened()
                inside = dict.fromkeys(block.binds, at.scaled(1, -start))
                return block.parts[0].substituted(inside)
        start += block.size
    return Join(parts=blocks, subscripts=(at,))


def between_zeros(at: Subscript, placed: list[tuple[int, Block]], size: int) -> Term:
    """An array of this size that has each block from its start on, and zeros elsewhere."""
    blocks, end = [], 0
    for start, block in [*sorted(placed, key=lambda pair: pair[0]), (size, None)]:
        if start > end:
            gap = (Index(-1, range(start - end)),) if start - end > 1 else ()
            blocks.append(Block(binds=gap, parts=(ZERO,)))
        if block:
            blocks.append(block)
            end = start + block.size
    return join(at, blocks)


def starts_of(joined: Term) -> list[tuple[int, Block]]:
    """Pair each block of a `Join` with the position at which it starts."""
    blocks = [block for block in joined.parts if isinstance(block, Block)]
    return list(zip(itertools.accumulate((block.size for block in blocks), initial=0), blocks))


def _with_joins_merged(terms: list[Term]) -> list[Term]:
    """[a; 0] + [0; b] is [a; b]."""
    joins = [each for each in terms if isinstance(each, Join)]
    sizes = {(each.subscripts, each.size) for each in joins}
    if len(joins) < 2 or len(sizes) > 1:
        return terms
    placed = [(start, x) for each in joins for start, x in starts_of(each) if x.parts[0] != ZERO]
    placed.sort(key=lambda pair: pair[0])
    if any(start + block.size > after for (start, block), (after, _) in itertools.pairwise(placed)):
        return terms
    (((at,), size),) = sizes
    return [between_zeros(at, placed, size), *(x for x in terms if not isinstance(x, Join))]
