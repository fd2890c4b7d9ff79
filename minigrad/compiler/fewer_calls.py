"""Rewrites for the NumPy backend alone, where each call in the loop has a price of its own."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from ..autograd.graph import Node
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor
from .loop import Level, Loop, again, op
from .simplify import New, columns

row_dot = Primitive("row_dot", lambda a, b: np.vecdot(a, b)[..., None])


def fewer_calls(loop: Loop) -> Loop:
    return _sums_as_products(_merge_gates(_merge_gates(loop, "add"), "sigmoid"))


def _merge_gates(loop: Loop, name: str) -> Loop:
    """Do an operation on several slices of the same tensors once, on the columns that span them."""
    levels = loop.levels()
    groups: dict[Any, dict[Node, range]] = defaultdict(dict)
    for node in loop.operations():
        if op(node) == name and levels[node] == Level.STATE:
            spans = {_sliced_columns(each) for each in node.inputs}
            if len(spans) == 1 and (span := spans.pop()):
                groups[tuple(each.inputs[0] for each in node.inputs)][node] = span

    def rule(node: Node, new: New) -> Tensor | None:
        sources = tuple(each.inputs[0] for each in node.inputs if each.inputs)
        spans = groups.get(sources, {})
        if node not in spans or len(spans) == 1:
            return None
        start, stop = min(x.start for x in spans.values()), max(x.stop for x in spans.values())
        if 3 * sum(map(len, spans.values())) < 2 * (stop - start):  # too much would be wasted
            return None
        wholes = [
            new[x] if stop - start == x.value.shape[-1] else new[x][..., start:stop]
            for x in sources
        ]
        return again(node, wholes)[..., spans[node].start - start : spans[node].stop - start]

    return loop.rewritten(rule)


def _sliced_columns(node: Node) -> range | None:
    if op(node) != "index" or len(node.inputs) > 1:
        return None
    shape = node.inputs[0].value.shape
    span = columns(node.params["key"], shape)
    return span if span and node.value.shape == (*shape[:-1], len(span)) else None


def _sums_as_products(loop: Loop) -> Loop:
    """A sum along rows is faster in BLAS, which also takes in a multiplication before it."""
    levels, uses = loop.levels(), loop.uses()

    def rule(node: Node, new: New) -> Tensor | None:
        source = node.inputs[0]
        is_in_step = levels[node] == Level.STATE and node.value.dtype.kind == "f"
        is_of_rows = source.value.ndim == 2 and node.value.shape == (len(source.value), 1)
        if not (op(node) == "sum" and is_in_step and is_of_rows and node.params["axis"] == (1,)):
            return None
        is_elementwise = all(each.value.shape == source.value.shape for each in source.inputs)
        if op(source) == "multiply" and uses[source] == 1 and is_elementwise:
            return row_dot(*(new[each] for each in source.inputs))
        return new[source] @ np.ones((source.value.shape[1], 1))

    return loop.rewritten(rule)
