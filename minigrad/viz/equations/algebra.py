"""From the nodes of `Columns` to terms, going back as far as the values that have symbols."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator

from ...autograd import ops
from ...autograd.core import Effect, Node
from . import terms
from .columns import Columns
from .matrices import is_number
from .terms import Name, Term, add, filled, multiply, negative, number

REDUCTIONS = {ops.SUM: "sum", ops.MAX: "max", ops.MIN: "min"}


class Algebra:
    def __init__(self, columns: Columns, symbols: dict[Node, Term], whole: Container[Node]) -> None:
        """`whole` has the results of the composite functions that are not to be spelt out."""
        self.columns, self.symbols, self.whole = columns, symbols, whole
        self._definitions: dict[Node, Term] = {}
        self._last = columns.order[-1].serial  # of the forward pass

    def term(self, node: Node) -> Term:
        return self.symbols.get(node) or self.definition(node)

    def definition(self, node: Node) -> Term:
        if node not in self._definitions:
            term = self._function(node) if node in self.whole else self._operation(node)
            self._definitions[node] = self._tidied(term) if node.serial > self._last else term
        return self._definitions[node]

    def _function(self, node: Node) -> Term:
        name, arguments = self.columns.calls[node]
        letters = {x: Term("symbol", x.value.shape, (), Name("x", "?")) for x in arguments}
        body = Algebra(self.columns, self.symbols | letters, ())._operation(node)
        parts = tuple(filled(self.term(x), x.value.shape) for x in arguments)
        return Term("function", node.value.shape, parts, (name, body))

    def _tidied(self, term: Term) -> Term:
        """In the backward pass: factor sums, and know a function's value when it turns up."""
        coefficient, factors = terms.factors_of(terms.factored(term))
        for node in self.columns.calls:
            if node in self.whole and len(factors) > 1:
                _, its = terms.factors_of(self._operation(node))
                if len(its) > 1 and its.items() <= factors.items():
                    rest = {x: n for x, n in factors.items() if x not in its}
                    coefficient, factors = terms.factors_of(
                        multiply(self.term(node), terms.product(coefficient, rest))
                    )
        return terms.product(coefficient, factors)

    def _operation(self, node: Node) -> Term:
        primitive, shape = node.primitive, node.value.shape
        if is_number(node):
            return number(node.value.item())
        assert primitive
        operands = [self.term(each) for each in node.inputs]
        a, b = (operands * 2)[:2]
        if primitive is ops.add:
            return _joined(add(a, b))
        if primitive is ops.subtract:
            return add(a, negative(b))
        if primitive is ops.negative:
            return negative(a)
        if primitive is ops.multiply:
            return multiply(a, b)
        if primitive is ops.divide:
            return multiply(a, terms.power(b, -1))
        if primitive is ops.power and b.kind == "number":
            return terms.power(a, b.detail)
        if primitive is ops.WHERE:
            return self._where(node, *operands)
        if primitive is ops.detach:
            return a if node in self.columns.inside else terms.apply(primitive, a)
        if primitive.effect is Effect.COPIES or primitive is ops.BROADCAST_TO:
            return terms.truth(a) if node.inputs[0].value.dtype == bool != node.value.dtype else a
        if primitive.elementwise:
            return self._elementwise(node, operands)
        if node in self.columns.obstacles:  # good enough for a circuit
            if primitive in (ops.MATMUL, ops.AFFINE):
                return add(
                    Term("dot", shape, (b, a) if primitive is ops.AFFINE else (a, b)), *operands[2:]
                )
            is_same = primitive is ops.RESHAPE and a.shape == shape
            return a if is_same else Term("apply", shape, tuple(operands), primitive)
        if primitive is ops.TRANSPOSE:
            return terms.transpose(a)
        if primitive in REDUCTIONS:
            a = terms.truth(a) if node.inputs[0].value.dtype == bool else a
            return terms.reduce(
                REDUCTIONS[primitive], a, node.inputs[0].value.shape, node.params["axis"]
            )
        full = [filled(each, source.value.shape) for each, source in zip(operands, node.inputs)]
        if primitive is ops.MATMUL:
            return number(0) if number(0) in operands else terms.dot(*full)
        if primitive is ops.CONCATENATE:
            return Term("concat", shape, tuple(full), node.params["axis"])
        if primitive is ops.INDEX:
            return _slice(full[0], shape, node.params["key"])
        assert primitive is ops.SCATTER
        return _placed(full[0], shape, *node.params["keys"])

    def _elementwise(self, node: Node, operands: list[Term]) -> Term:
        """A function's guards against infinity and a sum of 0 are no part of its formula."""
        assert node.primitive
        if node in self.columns.inside and node.primitive in (ops.less, ops.equal):
            is_guard = operands[1] == number(float("inf") if node.primitive is ops.less else 0)
            if is_guard and self.columns.inside[node] in self.columns.guarded:
                return number(node.primitive is ops.less)
        return terms.apply(node.primitive, *operands)

    def _where(self, node: Node, condition: Term, a: Term, b: Term) -> Term:
        if node.inputs[0].value.dtype != bool:
            condition = terms.apply(ops.not_equal, condition, number(0))
        if node.value.dtype == bool:
            return terms.apply(ops.WHERE, condition, a, b)
        return terms.where(condition, a, b)


def _span(key: tuple[slice, ...], shape: terms.Shape) -> tuple[int, int, int]:
    axis = len(key) - 1
    start, stop, _ = key[-1].indices(shape[axis])
    return axis, start, stop


def _slice(term: Term, shape: terms.Shape, key: tuple[slice, ...]) -> Term:
    span = axis, start, stop = _span(key, term.shape)
    if term.kind == "concat" and term.detail == axis:
        for at, part in _starts(term):
            if (at, at + part.shape[axis]) == (start, stop):
                return part
    return term if shape == term.shape else Term("slice", shape, (term,), span)


def _placed(term: Term, shape: terms.Shape, key: tuple[slice, ...]) -> Term:
    """The gradient of a slice, between zeros."""
    axis, start, _ = _span(key, shape)
    return _between_zeros([(start, term)], shape, axis)


def _between_zeros(placed: list[tuple[int, Term]], shape: terms.Shape, axis: int) -> Term:
    """A concatenation of parts that each start where they say, in order."""

    def zeros(count: int) -> list[Term]:
        size = (count, shape[1]) if axis == 0 else (shape[0], count)
        return [filled(number(0), size)] if count else []

    parts, end = [], 0
    for start, part in placed:
        parts += [*zeros(start - end), part]
        end = start + part.shape[axis]
    return Term("concat", shape, (*parts, *zeros(shape[axis] - end)), axis)


def _starts(joined: Term) -> Iterator[tuple[int, Term]]:
    """The parts of a concatenation, each with its first position."""
    sizes = (part.shape[joined.detail] for part in joined.parts)
    return zip(itertools.accumulate(sizes, initial=0), joined.parts)


def _joined(total: Term) -> Term:
    """[a; 0] + [0; b] is [a; b]."""
    forms = {(each.kind, each.shape, each.detail) for each in total.parts}
    if total.kind != "sum" or len(forms) > 1 or total.parts[0].kind != "concat":
        return total
    axis = total.parts[0].detail
    placed = [pair for each in total.parts for pair in _starts(each)]
    placed = [(start, x) for start, x in placed if x != filled(number(0), x.shape)]
    placed.sort(key=lambda pair: pair[0])
    overlap = any(a + x.shape[axis] > b for (a, x), (b, _) in itertools.pairwise(placed))
    return total if overlap else _between_zeros(placed, total.shape, axis)
