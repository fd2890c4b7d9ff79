"""The equation in each box of the ops view, such as c₁ = f₁ ⊙ c₀ + i₁ ⊙ g₁.

A nameless operand is written out if it is short. Otherwise its box gets a number to go by.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from ...autograd import ops
from ...autograd.graph import Node
from ...runs.elements import is_copy, is_lookup, is_move, operands, operation
from .labels import Markup, text, width

ATOM = 4  # the strength of what never needs brackets
LONGEST_OPERAND = 5.6  # in ems

Term = tuple[Markup, int]  # some text, and how strongly its outermost operation binds


class Formulas:
    """Call `write` for each box in order, and then `title`."""

    def __init__(
        self, symbol: Callable[[Node], Markup | None], source: Callable[[Node], Node]
    ) -> None:
        self.symbol = symbol  # a value's name, if it has one
        self.source = source  # the node that moves have only packed and unpacked again
        self.terms: dict[Node, Term] = {}
        self.places: dict[Node, object] = {}
        self.numbers: dict[Node, Markup] = {}
        self.counts: Counter[object] = Counter()

    def write(self, node: Node, place: object, call: tuple[str, list[Node]] | None) -> None:
        """Note a box's formula. `call` is the name and arguments of a function shown as one."""
        self.places[node] = place
        self.terms[node] = self._function(*call, place) if call else self._operation(node, place)

    def title(self, node: Node) -> Markup:
        name, formula = self.symbol(node), self.terms[node][0]
        if name:
            return f"<B>{name}</B> = {formula}"
        return f"{self.numbers[node]} = {formula}" if node in self.numbers else formula

    def _operation(self, node: Node, place: object) -> Term:
        primitive, inputs = node.primitive, operands(node)
        assert primitive
        if is_move(node) and len(inputs) == 1:
            return _moved(node, self._operand(inputs[0], ATOM, place)), ATOM
        if is_lookup(node):
            table, ids = (self._operand(each, ATOM, place) for each in inputs)
            return f"{table}[{ids}]", ATOM
        if primitive is ops.AFFINE:
            x, weight, *bias = (self._operand(each, ATOM, place) for each in inputs)
            return " + ".join([f"{x} {weight}ᵀ", *bias]), 1 if bias else 2
        sign, strength = primitive.symbol or primitive.name, primitive.binding
        if strength is None:
            return self._function(sign, list(inputs), place)
        if primitive is ops.multiply and not all(each.value.ndim for each in inputs):
            sign = "·"
        left = self._operand(inputs[0], ATOM if primitive is ops.power else strength, place)
        right = self._operand(inputs[1], strength + 1, place)
        return f"{left} {text(sign)} {right}", strength

    def _function(self, name: str, arguments: list[Node], place: object) -> Term:
        terms = [self._operand(each, 0, place) for each in arguments[:3]]
        return f"{text(name)}({', '.join(terms + ['…'] * (len(arguments) > 3))})", ATOM

    def _operand(self, node: Node, strength: int, place: object) -> Markup:
        """An operand's text, in brackets if it binds less strongly than `strength`."""
        moves, node = [], self.source(node)
        while not self.symbol(node) and node not in self.terms:
            if not is_move(node) or len(operands(node)) > 1:
                break
            moves.append(node)
            node = operands(node)[0]
        moves = [move for move in moves if _moved(move, "")]
        term = self.symbol(node) or self._nameless(node, None if moves else strength, place)
        for move in moves[::-1] if len(moves) <= 3 else ():
            term = _moved(move, term)
        return term

    def _nameless(self, node: Node, strength: int | None, place: object) -> Markup:
        """A box's formula or its number. Without a `strength`, always the number."""
        if node not in self.terms:
            return node.primitive.name if node.primitive and is_move(node) else "…"
        if self.places[node] != place:
            return "…"  # numbers start afresh in each step; the arrow shows which box is meant
        formula, own = self.terms[node]
        if (
            strength is not None
            and node not in self.numbers
            and width(formula, 1) <= LONGEST_OPERAND
        ):
            return formula if own >= strength else f"({formula})"
        if node not in self.numbers:
            self.counts[place] += 1
            number = self.counts[place]
            self.numbers[node] = chr(ord("①") + number - 1) if number <= 10 else f"#{number}"
        return self.numbers[node]


def _moved(move: Node, term: Markup) -> Markup:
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
