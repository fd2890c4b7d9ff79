"""Shares of a gradient that wait to be added up, because many together are cheaper than each alone.

A loop sends a share to its input and to each weight at every step. Worked out one by one, each
would cost as much as the whole input or weight. No result depends on this file, rounding aside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .graph import Node
from .primitive import Value

BULK = 1 << 16  # waiting shares may hold this many numbers, or four times their sum's if more


class Deferred:
    """What a rule may return in place of a gradient."""

    __slots__ = ()
    size: int  # how many numbers it holds
    shape: Any = None  # which no finished gradient has

    @staticmethod
    def total(shares: Sequence[Any]) -> Value:
        """The sum of some shares of this kind."""
        raise NotImplementedError

    def worked_out(self) -> Value:
        return self.total([self])


class _Pile(Deferred):
    """One node's shares: the sum of those that are worked out, and a list of the others."""

    def __init__(self, first: Value) -> None:
        is_deferred = isinstance(first, Deferred)
        self.sum: Value = None if is_deferred else first
        self.waiting: list[Deferred] = [first] if is_deferred else []
        self.size = first.size if is_deferred else 0

    def worked_out(self) -> Value:
        for kind in dict.fromkeys(type(share) for share in self.waiting):
            total = kind.total([share for share in self.waiting if type(share) is kind])
            self.sum = total if self.sum is None else self.sum + total
        self.waiting, self.size = [], 0
        return self.sum


def pile_up(total: Value, share: Value, node: Node) -> Deferred:
    """`total + share` for a node, where at least one of the two is deferred."""
    pile = total if isinstance(total, _Pile) else _Pile(total)
    if isinstance(share, Deferred):
        pile.waiting.append(share)
        pile.size += share.size
    else:
        pile.sum = share if pile.sum is None else pile.sum + share
    if pile.size > BULK and pile.size > 4 * node.value.size:
        pile.worked_out()
    return pile
