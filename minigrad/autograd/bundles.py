"""Primitives with several results.

Such a primitive's value is a bundle: an array of objects, with one array for each result. `output`
takes one of them out. The gradient is a bundle too, with None for a result that got none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .core import Node, Primitive, Value, mode
from .deferred import Term
from .passive import PassiveNode, passive_node
from .tensor import Tensor


def bundle(members: Sequence[Value]) -> np.ndarray:
    array = np.empty(len(members), object)
    for number, member in enumerate(members):
        array[number] = member
    return array


class _OutputGradient(Term):
    """The gradient of result `number` of `count`. Summing these gathers them into a bundle."""

    size = 0

    def __init__(self, grad: Value, number: int, count: int) -> None:
        self.grad, self.number, self.count = grad, number, count

    @staticmethod
    def total(terms: Sequence[_OutputGradient]) -> np.ndarray:
        grads = {term.number: term.grad for term in terms}  # no result occurs twice
        return bundle([grads.get(number) for number in range(terms[0].count)])


OUTPUT = Primitive(
    "output",
    lambda results, number, **labels: results[number],
    (lambda g, y, results, number, **labels: _OutputGradient(g, number, len(results)),),
    promotes=False,
)


def output(results: Node, number: int, requires_grad: bool, **labels: Any) -> Tensor:
    """One result. It need not depend on every operand, so the caller says if it has a gradient."""
    value, params = results.value[number], {"number": number, **labels}
    if requires_grad:
        return Tensor.of(Node(value, OUTPUT, (results,), params, True, mode.scope))
    if isinstance(results, PassiveNode) and results.is_cut:
        return Tensor.of(PassiveNode(value, OUTPUT, (), params, scope=mode.scope, is_cut=True))
    return Tensor.of(passive_node(OUTPUT, (results,), params, value))
