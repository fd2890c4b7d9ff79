"""Contributions to a gradient that wait to be added up, because that is cheaper in bulk.

A loop sends a contribution to its input and to each weight at every step. Computed one by one, each
would cost as much as the whole input or weight. So a rule may return a `Term` that only describes
its contribution: see `Patch` in ops/indexing.py and `Product` in ops/products.py. This changes only
the speed and the rounding, so a first reading can skip it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .core import Deferred, Node, Value, unbroadcast

# Waiting terms are added up once their size exceeds both this and four times the size of their sum.
BULK = 1 << 16


class Term(Deferred):
    """A contribution that is not computed yet. Each subclass knows how to add up its own kind."""

    __slots__ = ()
    size: int  # how many elements it holds while it waits

    @staticmethod
    def total(terms: Sequence[Any]) -> Value:
        """The sum of some terms of this kind."""
        raise NotImplementedError

    def plus(self, contribution: Value, node: Node) -> Deferred:
        return _Sum(self).plus(contribution, node)

    def evaluate(self) -> Value:
        return self.total([self])


class _Sum(Deferred):
    """One node's contributions: the sum of those that are computed, and a list of the others."""

    def __init__(self, first: Term) -> None:
        self.computed: Value = None
        self.waiting, self.size = [first], first.size

    def plus(self, contribution: Value, node: Node) -> Deferred:
        if isinstance(contribution, Term):
            self.waiting.append(contribution)
            self.size += contribution.size
            if self.size > BULK and self.size > 4 * node.value.size:
                self.evaluate()
        else:
            self._add(unbroadcast(contribution, node))
        return self

    def evaluate(self) -> Value:
        for kind in dict.fromkeys(type(term) for term in self.waiting):
            self._add(kind.total([term for term in self.waiting if type(term) is kind]))
        self.waiting, self.size = [], 0
        return self.computed

    def _add(self, value: Value) -> None:
        self.computed = value if self.computed is None else self.computed + value
