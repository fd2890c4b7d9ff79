"""Primitives with several results.

Such a primitive's value is a bundle: an array of objects, with one array for each result. `output`
takes one of them out. The gradient is a bundle too, with None for a result that got none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .deferred import Deferred
from .graph import Node
from .idle import Idle, idle_node
from .primitive import Primitive, Value
from .provenance import here
from .tensor import Tensor


def bundle(members: Sequence[Value]) -> np.ndarray:
    array = np.empty(len(members), object)
    for number, member in enumerate(members):
        array[number] = member
    return array


class _OneOfBundle(Deferred):
    size = 0

    def __init__(self, grad: Value, number: int, count: int) -> None:
        self.grad, self.number, self.count = grad, number, count

    @staticmethod
    def total(shares: Sequence[_OneOfBundle]) -> np.ndarray:
        grads = {share.number: share.grad for share in shares}  # each result has one node
        return bundle([grads.get(number) for number in range(shares[0].count)])


OUTPUT = Primitive(
    "output",
    lambda results, number, **labels: results[number],
    (lambda g, y, results, number, **labels: _OneOfBundle(g, number, len(results)),),
)


def output(results: Node, number: int, requires_grad: bool, **labels: Any) -> Tensor:
    """One result. It need not depend on every operand, so the caller says if it has a gradient."""
    value, params = results.value[number], {"number": number, **labels}
    if requires_grad:
        return Tensor.of(Node(value, OUTPUT, (results,), params, True, here.scope))
    if isinstance(results, Idle) and results.is_cut:
        return Tensor.of(Idle(value, OUTPUT, (), params, scope=here.scope, is_cut=True))
    return Tensor.of(idle_node(OUTPUT, (results,), params, value))
