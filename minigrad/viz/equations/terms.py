"""Terms, and the tidying that a person does while writing them down. No derivative is here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Primitive

Shape = tuple[int, int]
SCALAR = (1, 1)
OPPOSITES = [
    (ops.equal, ops.not_equal),
    (ops.less, ops.greater_equal),
    (ops.greater, ops.less_equal),
]


class Name(NamedTuple):
    base: str
    tag: str = ""  # its subscript, without the time
    time: int | None = None  # from step t; None for what is the same at all steps
    is_gradient: bool = False


class Term(NamedTuple):
    """kind       parts           detail
    symbol                     its Name
    number                     its value
    sum        the terms
    product    the factors     the coefficient, and each factor's power. It is elementwise
    dot        two matrices
    transpose  one
    apply      the operands    an elementwise primitive, or one that has no other form
    function   the arguments   the name of a composite function, and its definition on symbols
    reduce     one             "sum", "mean", "max" or "min", and the axis; None for all
    slice      one             the axis, the start and the stop
    concat     the parts       the axis
    repeat     one, which is repeated to fill the shape
    truth      a condition, as 1 or 0
    """

    kind: str
    shape: Shape
    parts: tuple[Term, ...] = ()
    detail: Any = None

    def walk(self) -> Iterator[Term]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def symbols(self) -> list[Term]:
        return [each for each in self.walk() if each.kind == "symbol"]


Factors = dict[Term, float]  # each with its power


def length(term: Term) -> int:
    """About how much room a term takes."""
    sizes = {"transpose": 0, "apply": 3, "function": 3, "reduce": 3, "slice": 2}
    return sum(sizes.get(each.kind, 1) for each in term.walk())


def number(value: float) -> Term:
    return Term("number", SCALAR, (), value)


def broadcast(terms: Iterable[Term]) -> Shape:
    rows, columns = zip(SCALAR, *(each.shape for each in terms))
    return max(rows), max(columns)


def filled(term: Term, shape: Shape) -> Term:
    """Terms are broadcast where they meet. This is for the places where they are not."""
    return term if term.shape == shape else Term("repeat", shape, (term,))


def factors_of(term: Term) -> tuple[float, Factors]:
    if term.kind == "product":
        return term.detail[0], dict(zip(term.parts, term.detail[1]))
    return (term.detail, {}) if term.kind == "number" else (1, {term: 1})


def product(coefficient: float, factors: Factors) -> Term:
    factors = {factor: power for factor, power in factors.items() if power}
    for divisor in [each for each in factors if each.kind == "number"]:
        size = divisor.detail
        total = next((x for x in factors if _is_sum_of(x, size) and factors[x] == 1), None)
        if factors[divisor] == -1 and total:
            mean = total._replace(detail=("mean", total.detail[1]))
            factors = {mean if x == total else x: n for x, n in factors.items() if x != divisor}
        elif factors[divisor] > 0 or coefficient % size ** -factors[divisor] == 0:
            coefficient *= size ** factors.pop(divisor)
    if not factors or not coefficient:
        return number(coefficient)
    if coefficient == 1 and list(factors.values()) == [1]:
        return next(iter(factors))
    return Term("product", broadcast(factors), tuple(factors), (coefficient, (*factors.values(),)))


def _is_sum_of(term: Term, count: float) -> bool:
    is_sum = term.kind == "reduce" and term.detail[0] == "sum"
    return is_sum and math.prod(term.parts[0].shape) == count * math.prod(term.shape)


def multiply(*terms: Term) -> Term:
    coefficient, factors = 1.0, Factors()
    for term in terms:
        own, its_factors = factors_of(term)
        coefficient *= own
        for factor, power in its_factors.items():
            factors[factor] = factors.get(factor, 0) + power
    column, row = (
        {x: n for x, n in factors.items() if x.shape[axis] == 1 < max(x.shape) and n}
        for axis in (1, 0)
    )
    if column and row and all(1 in each.shape for each in factors):  # an outer product
        scalars = {x: n for x, n in factors.items() if x.shape == SCALAR}
        return multiply(product(coefficient, scalars), dot(product(1, column), product(1, row)))
    return product(coefficient, factors)


def power(base: Term, exponent: float) -> Term:
    coefficient, factors = factors_of(base)
    if exponent % 1 or not coefficient:
        with np.errstate(all="ignore"):
            return (
                product(1, {base: exponent})
                if factors
                else number(float(np.power(float(coefficient), exponent)))
            )
    factors = {factor: own * exponent for factor, own in factors.items()}
    if exponent > 0 or abs(coefficient) == 1:
        return product(coefficient**exponent, factors)
    divisor = {number(abs(coefficient)): exponent}  # 1 / 8 reads better than 0.125
    return multiply(
        product(math.copysign(1, coefficient) ** exponent, divisor), product(1, factors)
    )


def negative(term: Term) -> Term:
    return multiply(number(-1), term)


def add(*terms: Term) -> Term:
    """Like terms are collected."""
    found: dict[frozenset[tuple[Term, float]], tuple[float, Factors]] = {}
    for term in terms:
        for each in term.parts if term.kind == "sum" else [term]:
            coefficient, factors = factors_of(each)
            key = frozenset(factors.items())
            earlier, factors = found.get(key, (0, factors))
            found[key] = earlier + coefficient, factors
    parts = [product(*each) for each in found.values() if each[0]]
    if len(parts) == 2 and factors_of(parts[0])[0] < 0 < factors_of(parts[1])[0]:
        parts.reverse()
    return Term("sum", broadcast(parts), tuple(parts)) if parts[1:] else (parts or [number(0)])[0]


def factored(term: Term) -> Term:
    """A sum in which each gradient is a factor only once, and so is what all the terms share."""
    if term.kind != "sum":
        return term
    groups: dict[Term, list[Term]] = {}
    for part in term.parts:
        gradients = (x for x in factors_of(part)[1] if x.kind == "symbol" and x.detail.is_gradient)
        groups.setdefault(next(gradients, part), []).append(part)
    return _common_out(add(*(_common_out(add(*each)) for each in groups.values())))


def _common_out(term: Term) -> Term:
    if term.kind != "sum":
        return term
    first, *others = (factors_of(each)[1] for each in term.parts)
    common = {x: n for x, n in first.items() if all(each.get(x) == n for each in others)}
    rest = [
        product(coefficient, {x: n for x, n in factors.items() if x not in common})
        for coefficient, factors in map(factors_of, term.parts)
    ]
    return multiply(product(1, common), add(*rest))


def transpose(term: Term) -> Term:
    if term.shape == SCALAR:
        return term
    if term.kind == "transpose":
        return term.parts[0]
    if term.kind == "dot":
        return dot(transpose(term.parts[1]), transpose(term.parts[0]))
    if term.kind == "sum" and term.shape[1] > 1:
        return add(*map(transpose, term.parts))
    if term.kind == "product" and term.shape[1] > 1:
        coefficient, factors = factors_of(term)
        return product(coefficient, {transpose(x): n for x, n in factors.items()})
    return Term("transpose", term.shape[::-1], (term,))


def _scalars_out(term: Term) -> tuple[Term, Term]:
    """A term as a number times the rest."""
    coefficient, factors = factors_of(term)
    scalars = {x: n for x, n in factors.items() if x.shape == SCALAR}
    return product(coefficient, scalars), product(
        1, {x: factors[x] for x in factors if x not in scalars}
    )


def dot(left: Term, right: Term) -> Term:
    if SCALAR in (left.shape, right.shape):
        return multiply(left, right)
    if left.kind == "transpose" and left.parts[0].kind == "product":
        scalar, rest = _scalars_out(left.parts[0])
        left = multiply(scalar, transpose(rest))
    (a, left), (b, right) = _scalars_out(left), _scalars_out(right)
    if left.kind == "dot" and right.shape[1] == 1:  # (u vᵀ) w is u (vᵀ w)
        return multiply(a, b, dot(left.parts[0], dot(left.parts[1], right)))
    return multiply(a, b, Term("dot", (left.shape[0], right.shape[1]), (left, right)))


def reduce(how: str, term: Term, shape: Shape, axes: tuple[int, ...]) -> Term:
    """`shape` is the operand's own, which its term may fill only by broadcasting."""
    count = math.prod(shape[axis] for axis in axes if term.shape[axis] == 1)
    axes = tuple(axis for axis in axes if term.shape[axis] > 1)
    rows, columns = (1 if axis in axes else size for axis, size in enumerate(term.shape))
    outside = number(count if how == "sum" else 1)
    if not axes:
        return multiply(outside, term)
    if how == "sum":
        coefficient, factors = factors_of(term)
        fixed = {x: n for x, n in factors.items() if all(x.shape[axis] == 1 for axis in axes)}
        varying = {x: n for x, n in factors.items() if x not in fixed}
        outside, term = multiply(outside, product(coefficient, fixed)), product(1, varying)
        if as_product := _as_dot(varying, term.shape, axes):
            return multiply(outside, as_product)
        rows, columns = (1 if axis in axes else size for axis, size in enumerate(term.shape))
    axis = None if (rows, columns) == SCALAR else axes[0]
    return multiply(outside, Term("reduce", (rows, columns), (term,), (how, axis)))


def _as_dot(factors: Factors, shape: Shape, axes: tuple[int, ...]) -> Term | None:
    """The sum of a ⊙ b is aᵀ b, and so on for a matrix and a vector."""
    if len(axes) > 1:
        return None
    if 1 in shape:
        if list(factors.values()) != [1, 1]:
            return None
        a, b = factors if axes == (0,) else map(transpose, factors)
        return dot(transpose(a), b)
    vector = product(1, {x: n for x, n in factors.items() if 1 in x.shape})
    matrix = product(1, {x: n for x, n in factors.items() if 1 not in x.shape})
    if vector.shape == SCALAR:
        return None
    return dot(matrix, transpose(vector)) if axes == (1,) else dot(transpose(vector), matrix)


def apply(primitive: Primitive, *operands: Term) -> Term:
    """An elementwise operation that is no arithmetic."""
    known = [each.detail for each in operands if each.kind == "number"]
    if len(known) == len(operands):
        with np.errstate(all="ignore"):
            return number(np.asarray(primitive.forward(*map(np.asarray, known))).item())
    if known and primitive in (ops.bitwise_and, ops.bitwise_or):
        other = next(each for each in operands if each.kind != "number")
        return other if bool(known[0]) == (primitive is ops.bitwise_and) else number(known[0])
    return Term("apply", broadcast(operands), operands, primitive)


def truth(condition: Term) -> Term:
    if condition.kind == "number":
        return number(float(condition.detail))
    if condition.kind == "apply" and condition.detail is ops.invert:
        return untruth(condition.parts[0])
    return Term("truth", condition.shape, (condition,))


def untruth(condition: Term) -> Term:
    for a, b in OPPOSITES if condition.kind == "apply" else ():
        if condition.detail in (a, b):
            return truth(condition._replace(detail=b if condition.detail is a else a))
    return add(number(1), negative(truth(condition)))


def where(condition: Term, a: Term, b: Term) -> Term:
    if condition.kind == "number":
        return a if condition.detail else b
    if b == number(0):
        return multiply(a, truth(condition))
    if a == number(0):
        return multiply(b, untruth(condition))
    is_bound = condition.kind == "apply" and condition.parts == (b, a)  # as `clip` has it
    if is_bound and condition.detail in (ops.less, ops.greater):
        return apply(ops.maximum if condition.detail is ops.less else ops.minimum, b, a)
    (first, mine), (second, theirs) = factors_of(a), factors_of(b)
    common = {x: n for x, n in mine.items() if theirs.get(x) == n}
    a, b = (
        product(coefficient, {x: n for x, n in factors.items() if x not in common})
        for coefficient, factors in [(first, mine), (second, theirs)]
    )
    return multiply(product(1, common), apply(ops.WHERE, condition, a, b))


def later(term: Term, steps: int) -> Term:
    """The same term at another step."""
    if term.kind == "symbol" and term.detail.time is not None:
        return term._replace(detail=term.detail._replace(time=term.detail.time + steps))
    return term._replace(parts=tuple(later(each, steps) for each in term.parts))
