"""The chain rule on a term.

The derivative of a function such as tanh comes from its primitive's own backward rule. This file
adds only what terms need beyond that: sums and products of many parts, and the handling of indices.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Node, Params, Primitive, mode
from ...autograd.setting import Setting
from ...autograd.tensor import Tensor
from .algebra import (
    ZERO,
    add,
    apply,
    between_zeros,
    factors_of,
    multiply,
    negative,
    power,
    product,
    starts_of,
    total,
    truth,
)
from .indices import TIME, Index, Subscript, indices_in
from .terms import (
    Add,
    Apply,
    Block,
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
    Unwritable,
    Variable,
)


class Contribution(NamedTuple):
    """What one use of a variable adds to its gradient, at some of its steps."""

    variable: Variable
    steps: tuple[int, ...]
    term: Term


def pull_back(line: Line, gradient: Term, wanted: Container[Variable]) -> Iterator[Contribution]:
    """Yield what a line adds to each wanted variable's gradient, given that of its left side."""
    own = line.variable
    indices = [Index(0, line.steps, is_time=True).fresh(), *(x.fresh() for x in own.indices)]
    fresh = dict(zip((TIME, *own.indices), map(Subscript.of, indices)))
    term, gradient, result = (x.substituted(fresh) for x in (line.term, gradient, own.symbol))
    for symbol, part, scope in _pulled(term, gradient, indices, wanted, result):
        if part != ZERO:
            yield _contribution(symbol, part, scope)


def _pulled(
    term: Term,
    g: Term,
    scope: list[Index],
    wanted: Container[Variable],
    result: Term | None = None,
) -> Iterator[tuple[Symbol, Term, list[Index]]]:
    """Yield each symbol in a term, with its gradient and the indices that are in scope there.

    `g` is the term's own gradient, and `result` is its symbol, if it has one.
    """
    if not any(symbol.variable in wanted for symbol in term.symbols()):
        return
    if isinstance(term, Symbol):
        yield term, g, scope
    elif isinstance(term, Join):
        along = Index(0, range(term.size)).fresh()
        kept = [x for x in scope if any(x in block.free for block in term.parts)]
        g = _gathered(g, [x for x in scope if x not in kept], term.subscripts, [along], kept)
        for start, block in starts_of(term):
            block = block.opened()
            part = g.substituted({along: Subscript.flat(block.binds, start)})
            yield from _pulled(block.parts[0], part, [*kept, *block.binds], wanted)
    elif isinstance(term, Softmax):
        opened = term.opened()
        (at,), (along,), (argument,) = opened.subscripts, opened.binds, opened.parts
        kept = [x for x in scope if x in argument.free]
        g = _gathered(g, [x for x in scope if x not in kept], [at], [along], kept)
        y: Term = Softmax(binds=term.binds, parts=term.parts, subscripts=(Subscript.of(along),))
        index = at.plain(along.size)
        y = result.substituted({index: Subscript.of(along)}) if result and index else y
        common = negative(total([along], multiply(g, y)))
        cancels = y in factors_of(g)[1]  # The gradient of log y is a quotient by y.
        # The softmax's rule is y (g − Σ g y). It is multiplied out if y then cancels.
        g = add(multiply(y, g), multiply(y, common)) if cancels else multiply(y, add(g, common))
        yield from _pulled(argument, g, [*kept, along], wanted)
    else:
        whole = term.opened()
        for part, gradient in zip(whole.parts, _gradients(whole, g, result or term)):
            yield from _pulled(part, gradient, [*scope, *whole.binds], wanted)


def _gradients(term: Term, g: Term, y: Term) -> list[Term]:
    """The gradient of each part of a term whose value is `y`."""
    if isinstance(term, Add):
        return [g] * len(term.parts)
    if isinstance(term, Product):
        coefficient, factors = factors_of(term)
        gradients = []
        for factor, n in factors.items():
            others = product(coefficient, factors | {factor: 0})
            gradients.append(multiply(g, others, Number(n), power(factor, n - 1)))
        return gradients
    if isinstance(term, Apply):
        if term.primitive in (ops.maximum, ops.minimum):
            y = term  # Written out, the rule's condition a = max(a, b) simplifies to a ≥ b.
        rules = range(len(term.primitive.rules))
        return [_by_rule(term.primitive, position, (g, y, *term.parts)) for position in rules]
    if not isinstance(term, Reduce):
        return []  # The other kinds of term are made of integers, which have no gradient.
    if term.how == "sum":
        return [g]
    if term.how == "logsumexp":
        at = (Subscript.of(term.binds[0]),)
        return [multiply(g, Softmax(binds=term.binds, parts=term.parts, subscripts=at).closed())]
    # The elements that tie for a maximum or a minimum share its gradient equally.
    wins = truth(apply(ops.equal, term.parts[0], term.closed()))
    return [multiply(g, wins, power(total(term.binds, wins), -1))]


def _by_rule(primitive: Primitive, position: int, arguments: Sequence[Term]) -> Term:
    """What a primitive's rule gives for these terms, which stand for (g, y, *operands)."""
    if not primitive.rules[position]:
        return ZERO
    leaves, result = _traced_rule(primitive, position, len(arguments))

    def written(node: Node) -> Term:
        if node in leaves:
            return arguments[leaves.index(node)]
        if not node.primitive:
            return Number(node.value.item())
        parts = [written(each) for each in node.inputs]
        if node.primitive is ops.WHERE and ZERO in parts[1:]:  # as in relu′: g ⊙ ⟦y > 0⟧
            condition, a, b = parts
            condition = condition if b == ZERO else apply(ops.invert, condition)
            return multiply(add(a, b), truth(condition))
        return apply(node.primitive, *parts)

    return written(result)


@functools.cache
def _traced_rule(primitive: Primitive, position: int, count: int) -> tuple[list[Node], Node]:
    """Run a backward rule on scalars, and return the leaves and the result of its graph."""
    rule, leaves = primitive.rules[position], [Node(np.ones(())) for _ in range(count)]
    assert rule
    if primitive is ops.WHERE:
        leaves[2] = Node(np.array(True))
    with Setting(mode, "tracer", keeping_operands), np.errstate(all="ignore"):
        return leaves, rule(*map(Tensor.of, leaves)).node


def keeping_operands(primitive: Primitive, inputs: tuple[Node, ...], params: Params) -> Node:
    """A tracer under which every node keeps its operands, even that of a comparison or `detach`."""
    value = np.asarray(primitive.forward(*(each.value for each in inputs), **params))
    return Node(value, primitive, inputs, params, scope=mode.scope)


def _contribution(symbol: Symbol, g: Term, scope: list[Index]) -> Contribution:
    """Turn the gradient of one symbol into one for its variable, in that variable's own indices."""
    variable, step, steps = symbol.variable, symbol.step, (symbol.step.start,)
    if step.strides:  # If step t of the line reads step t − 1, then step t is read by step t + 1.
        (index, stride), *others = step.strides
        if others or abs(stride) != 1:
            raise Unwritable("it reads a window of steps, or only every few steps")
        reader = {index: Subscript.of(TIME, -step.start).scaled(stride, 0)}
        steps = tuple(sorted(step.positions([index]).tolist()))
        g, symbol = g.substituted(reader), symbol.substituted(reader)
        scope = [each for each in scope if each != index]
    return Contribution(variable, steps, _gathered(g, scope, symbol.axes, variable.indices))


def _gathered(
    g: Term,
    scope: list[Index],
    subscripts: Sequence[Subscript],
    targets: Sequence[Index],
    kept: Sequence[Index] = (),
) -> Term:
    """The gradient of an array at `targets`, given that of its element at `subscripts`.

    It sums over the indices in `scope`. The indices in `kept` stay free in the result.
    """
    used = [index for each in subscripts for index in each.indices]
    blocks = {}  # the axes along which a contiguous slice is read
    for subscript, target in zip(subscripts, targets):
        own = subscript.indices
        is_alone = all(used.count(x) == 1 and x not in kept and not x.is_time for x in own)
        if is_alone and subscript == Subscript.flat(own, subscript.start):
            blocks[target] = subscript
        else:
            position = Position(subscripts=(subscript,))
            at = (Subscript.of(target),)
            g = multiply(g, OneHot(target.size, parts=(position,), subscripts=at))
    g = total([x for x in scope if x not in indices_in(blocks.values())], g)
    for target, subscript in blocks.items():
        block = Block(binds=tuple(subscript.indices), parts=(g,)).closed()
        g = between_zeros(Subscript.of(target), [(subscript.start, block)], target.size)
    return g
