"""Adding up gradients: a node that was used several times gets the sum of its shares."""

from __future__ import annotations

from typing import Any

from .graph import Node
from .ops.elementwise import astype
from .ops.reductions import sum_over
from .primitive import Deferred, Value

BULK = 1 << 15  # deferred shares may hold this many numbers, or as many as their sum if more


class Totals:
    """The gradients in flight, which live outside the graph."""

    def __init__(self, seeds: dict[Node, Value]) -> None:
        self.sums = dict(seeds)
        self.private: set[Node] = set()  # sums that nothing else refers to: add to them in place
        self.deferred: dict[Node, list[Any]] = {}
        self.held: dict[Node, int] = {}  # the size of each node's deferred shares

    def add(self, node: Node, share: Value) -> None:
        if isinstance(share, Deferred):
            self.deferred.setdefault(node, []).append(share)
            held = self.held[node] = self.held.get(node, 0) + share.size
            if held > BULK and held > node.value.size:
                self._settle(node)
        elif (total := self.sums.get(node)) is None:
            self.sums[node] = share
        elif total.shape != share.shape:
            self.sums[node] = fit(total, node) + fit(share, node)
        elif node in self.private:
            self.sums[node] += share
        else:
            self.sums[node] = total + share
            self.private.add(node)

    def pop(self, node: Node) -> Value:
        """The node's whole gradient, or None if none has reached it."""
        if node in self.deferred:
            self._settle(node)
        total = self.sums.pop(node, None)
        if total is None or (total.shape == node.value.shape and total.dtype is node.value.dtype):
            return total
        return fit(total, node)

    def _settle(self, node: Node) -> None:
        del self.held[node]
        shares = self.deferred.pop(node)
        kind: Any
        for kind in dict.fromkeys(map(type, shares)):
            self.add(node, kind.total([share for share in shares if type(share) is kind]))


def fit(grad: Value, node: Node) -> Value:
    """Give a gradient its node's shape and dtype. Broadcasting is undone here alone."""
    value = node.value
    if grad.shape != value.shape:
        if added := tuple(range(grad.ndim - value.ndim)):
            grad = sum_over(grad, axis=added, keepdims=False)
        if stretched := tuple(i for i, size in enumerate(value.shape) if size != grad.shape[i]):
            grad = sum_over(grad, axis=stretched, keepdims=True)
    return grad if grad.dtype == value.dtype else astype(grad, value.dtype)
