"""Operations written as equations, such as c₁ = f₁ ⊙ c₀ + i₁ ⊙ g₁."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container
from functools import partial
from operator import attrgetter
from typing import Any

from ...autograd import ops
from ...autograd.core import Node
from ...runs.elements import is_copy, is_lookup, is_move, is_number, operands, operation
from .labels import Markup, text, width

ATOM = 4  # the strength of what never needs brackets
LONGEST_OPERAND = 5.6  # in ems

Term = tuple[Markup, int]  # some text, and how strongly its outermost operation binds


Operand = Callable[[Node, int], Markup]  # a value's text, bracketed if it binds less than this


def written(node: Node, constants: Container[Node], operand: Operand) -> Term:
    """One operation; or the whole of a function such as softmax, if this node is its result."""
    primitive, inputs, function = node.primitive, operands(node), node.scope.function
    assert primitive
    if function and not function.is_padding:
        name, given = function.name, [x for x in _arguments(node) if x not in constants]
        if name == "forward" and node.scope.modules:  # a module's name implies its weights
            name = node.scope.modules[-1].attribute or node.scope.modules[-1].name
            given = given[:1] + [each for each in given[1:] if each.inputs or not each.name]
        return _function(name, given, operand)
    if is_move(node) and len(inputs) == 1:
        return after_move(node, operand(inputs[0], ATOM)), ATOM
    if is_lookup(node):
        return f"{operand(inputs[0], ATOM)}[{operand(inputs[1], 0)}]", ATOM
    if primitive is ops.AFFINE:
        x, weight, *bias = (operand(each, ATOM) for each in inputs)
        return " + ".join([f"{x} {weight}ᵀ", *bias]), 1 if bias else 2
    if primitive is ops.negative:
        return f"−{operand(inputs[0], 2)}", 1
    sign, strength = primitive.symbol or primitive.name, primitive.binding
    if strength is None:
        return _function(sign, list(inputs), operand)
    if primitive is ops.multiply and not all(each.value.ndim for each in inputs):
        sign = "·"
    left = operand(inputs[0], ATOM if primitive is ops.power else strength)
    right = operand(inputs[1], strength + 1)
    if primitive is ops.power and right == "2":
        return f"{left}²", strength
    return f"{left} {text(sign)} {right}", strength


def _function(name: str, arguments: list[Node], operand: Operand) -> Term:
    terms = [operand(each, 0) for each in arguments[:3]]
    return f"{text(name)}({', '.join(terms + ['…'] * (len(arguments) > 3))})", ATOM


def _arguments(result: Node) -> list[Node]:
    """What a composite function was given, in the order in which it used that."""
    inside, function = {result: None}, result.scope.function
    for node in (pending := [result]):
        found = [x for x in operands(node) if x.inputs and x.scope.function is function]
        pending += [each for each in found if each not in inside]
        inside |= dict.fromkeys(found)
    used = (each for node in sorted(inside, key=attrgetter("serial")) for each in operands(node))
    given = [each for each in dict.fromkeys(used) if each not in inside and not is_number(each)]
    return sorted(given, key=lambda each: each.value.dtype.kind != "f" or not each.inputs)


def bracketed(term: Term, strength: int) -> Markup:
    return term[0] if term[1] >= strength else f"({term[0]})"


class Formulas:
    """Those of the ops view. Call `write` for each box in order, and then `title`.

    A nameless operand is written out if it is short. Otherwise its box gets a number to go by.
    """

    def __init__(
        self,
        constants: Container[Node],
        symbol: Callable[[Node], Markup | None],
        source: Callable[[Node], Node],
    ) -> None:
        self.constants = constants
        self.symbol = symbol  # a value's name, if it has one
        self.source = source  # the node that moves have only packed and unpacked again
        self.terms: dict[Node, Term] = {}
        self.places: dict[Node, object] = {}
        self.numbers: dict[Node, Markup] = {}
        self.counts: Counter[object] = Counter()

    def write(self, node: Node, place: object) -> None:
        self.places[node] = place
        self.terms[node] = written(node, self.constants, partial(self._operand, place))

    def title(self, node: Node) -> Markup:
        name, formula = self.symbol(node), self.terms[node][0]
        if name:
            return f"<B>{name}</B> = {formula}"
        return f"{self.numbers[node]} = {formula}" if node in self.numbers else formula

    def _operand(self, place: object, node: Node, strength: int) -> Markup:
        moves, node = [], self.source(node)
        while not self.symbol(node) and node not in self.terms:
            if not is_move(node) or len(operands(node)) > 1:
                break
            moves.append(node)
            node = operands(node)[0]
        moves = [move for move in moves if after_move(move, "")]
        term = self.symbol(node) or self._nameless(node, None if moves else strength, place)
        for move in moves[::-1] if len(moves) <= 3 else ():
            term = after_move(move, term)
        return term

    def _nameless(self, node: Node, strength: int | None, place: object) -> Markup:
        """A box's formula or its number. Without a `strength`, always the number."""
        if node not in self.terms:
            return node.primitive.name if node.primitive and is_move(node) else "…"
        if self.places[node] != place:
            return "…"  # numbers start afresh in each step; the arrow shows which box is meant
        is_short = node not in self.numbers and width(self.terms[node][0], 1) <= LONGEST_OPERAND
        if strength is not None and is_short:
            return bracketed(self.terms[node], strength)
        if node not in self.numbers:
            self.counts[place] += 1
            number = self.counts[place]
            self.numbers[node] = chr(ord("①") + number - 1) if number <= 10 else f"#{number}"
        return self.numbers[node]


def after_move(move: Node, term: Markup) -> Markup:
    """A term after a move. Changes of shape alone are not written."""
    if is_copy(move):
        return term
    if operation(move) is ops.INDEX:
        key = [_key_text(part) for part in move.params["key"]]
        is_features = len(key) == move.value.ndim > 1 and set(key[:-1]) == {":"}
        if is_features and not term.endswith("</SUB>"):
            return f"{term}<SUB>{key[-1]}</SUB>"
        return f"{term}[{', '.join(key)}]"
    return f"{term}ᵀ" if operation(move) is ops.TRANSPOSE and move.value.ndim == 2 else term


def _key_text(part: Any) -> str:
    if isinstance(part, slice):
        bounds = (part.start, part.stop, part.step)[: 2 if part.step is None else 3]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return "…" if part is ... else str(part)
