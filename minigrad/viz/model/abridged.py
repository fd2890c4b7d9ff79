"""The formulas of the steps view, such as Σ (y − data)²: short, and in terms of other boxes."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from functools import cache, partial

import numpy as np

from ...autograd import ops
from ...autograd.core import Node
from ...runs.elements import (
    is_copy,
    is_move,
    is_padding,
    operands,
    operation,
    underlying,
)
from ...runs.timeline import Timeline
from .formulas import ATOM, Operand, Term, after_move, bracketed, written
from .labels import Markup, constant_text, text, width

DEEPEST = 10  # operations, one within another
LONGEST_TITLE, LONGEST_DETAIL, LONGEST_LOSS = 9, 17, 26  # in ems
NUMBER = re.compile(r"(?<![\w#.])(−?\d[\d.]*(?:e[+-]\d+)?)")


class Abridged:
    def __init__(
        self, timeline: Timeline, symbol: Callable[[Node], Markup | None], boxed: Container[Node]
    ) -> None:
        self.timeline, self.symbol, self.boxed = timeline, symbol, boxed
        self._term = cache(self._new_term)

    def detail(self, node: Node) -> list[Markup]:
        """The line under a box's name. A loss has its whole formula, or none."""
        if node is not self.timeline.recording.root:
            return [self._fitting(node)]
        formulas = (self._term(node, DEEPEST, inline)[0] for inline in (True, False))
        whole = (each for each in formulas if "…" not in each.replace("[…]", ""))
        return [each for each in whole if width(each, 1) <= LONGEST_LOSS][:1]

    def heading(self, node: Node) -> tuple[Markup, list[Markup]]:
        """For a box without a name: its formula, or else its last operation over the rest."""
        if is_move(node) and not node.scope.function:
            return after_move(node, self._value(node.inputs[0], DEEPEST, False)[0]), []
        name, formula = _short_name(node), self._fitting(node)
        if formula.startswith(f"{name}("):
            inside = formula[len(name) + 1 : -1]
            is_plain = not re.search(r"\(| [@⊙+−·/] ", inside)  # the arrows say as much
            return name, [] if is_plain else [f"of {inside}"]
        return (formula, []) if width(formula, 1) <= LONGEST_TITLE else (name, [formula])

    def _fitting(self, node: Node) -> Markup:
        room = LONGEST_DETAIL + width(_short_name(node), 1) * bool(node.scope.function)
        formulas = (self._term(node, depth, False)[0] for depth in range(DEEPEST, 0, -1))
        return next((each for each in formulas if width(each, 1) <= room), _short_name(node))

    def _new_term(self, node: Node, depth: int, inline: bool) -> Term:
        """With `inline`, nameless boxes are written out too."""
        operand = partial(self._operand, depth - 1, inline)
        if node.scope.function and not is_padding(node):
            return written(node, self.timeline.recording.constants, operand)
        if not is_move(node):
            return self._total(node, operand) or written(node, (), operand)
        source = operands(node)[0]  # the arrows show which steps are picked or stacked
        term = self._value(source, depth - 1, inline)
        if len(operands(node)) > 1:
            parts = {self._value(each, depth - 1, inline) for each in operands(node)}
            return term if len(parts) == 1 else written(node, (), operand)
        is_part = operation(node) is ops.INDEX and node.value.size < source.value.size
        is_by_step = len(node.inputs) == 1 and np.ndim(self.timeline.when(source))
        is_computed = source in self.timeline.after_runs or source.requires_grad
        is_packed = operation(underlying(source)) is ops.STACK  # as a layer's last states are
        if is_part and is_computed and not is_by_step and not (is_packed and len(node.inputs) == 1):
            return f"{bracketed(term, ATOM)}[…]", ATOM
        if operation(node) is ops.TRANSPOSE and node.value.ndim == 2:
            return f"{bracketed(term, ATOM)}ᵀ", ATOM
        return term

    def _value(self, node: Node, depth: int, inline: bool) -> Term:
        while is_copy(node) and not self.symbol(node) and node not in self.boxed:
            node = operands(node)[0]
        if (name := self.symbol(node)) and not (inline and name == "L" and not node.name):
            return name, ATOM
        is_data = not node.requires_grad and not underlying(node).inputs
        if is_data and node.value.size == 1 and node not in self.boxed:
            return constant_text(node.value), ATOM
        if not node.inputs:
            return "data", ATOM
        if node in self.boxed and not inline:
            title = self._term(node, min(depth, 2), False)[0] if depth > 0 else "…"
            title = (
                title
                if width(title, 1) <= LONGEST_TITLE and "(" not in title
                else _short_name(node)
            )
            return (f"({title})" if " " in title else title), ATOM
        return self._term(node, depth, inline) if depth > 0 else ("…", ATOM)

    def _operand(self, depth: int, inline: bool, node: Node, strength: int) -> Markup:
        return bracketed(self._value(node, depth, inline), strength)

    def _total(self, node: Node, operand: Operand) -> Term | None:
        """Like terms of different steps, added up one by one, as one Σ."""
        if node.primitive not in (ops.add, ops.subtract):
            return None
        (rest, last), count = node.inputs, 1
        parts = NUMBER.split(operand(last, 2))

        def takes(term: Node) -> bool:
            """Whether it is like the last. Where their numbers differ, those are data."""
            steps = {self.timeline.step_around(each) for each in (term, last)}
            if (
                len(steps - {None}) < 2
                or (its := NUMBER.split(operand(term, 2)))[::2] != parts[::2]
            ):
                return False
            parts[:] = [a if a == b else "data" for a, b in zip(parts, its)]
            return True

        while operation(rest) is node.primitive and takes(rest.inputs[1]):
            rest, count = rest.inputs[0], count + 1
        sign = "+" if node.primitive is ops.add else "−"
        if sign == "+" and takes(rest):
            return f"Σ {''.join(parts)}", 1
        is_zero = not (rest.inputs or rest.requires_grad or rest.value.any())
        start = sign.strip("+") if is_zero else f"{operand(rest, 1)} {sign} "
        return (f"{start}Σ {''.join(parts)}", 1) if count > 1 else None


def _short_name(node: Node) -> Markup:
    assert node.primitive
    function, primitive = node.scope.function, node.primitive
    if function and not function.is_padding:
        return text(function.name)
    return text(primitive.name if primitive.binding else primitive.symbol or primitive.name)
