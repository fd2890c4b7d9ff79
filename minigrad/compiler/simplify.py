"""Passes that rewrite a loop into one with the same results and less work at each step."""

from __future__ import annotations

import functools
from collections import Counter

import numpy as np

from ..autograd import ops
from ..autograd.graph import Node
from ..autograd.ops.indexing import ARRAY, Patch, patches
from ..autograd.tensor import Tensor
from .loop import Level, Loop, again, kind, op

New = dict[Node, Tensor]


def simplify(loop: Loop) -> Loop:
    return regroup(tidy(regroup(tidy(tidy(loop)))))  # each pass opens chances for the other


def tidy(loop: Loop) -> Loop:
    """Drop operations that do nothing, and give the rest a form that the backends know."""
    levels = loop.levels()

    def rule(node: Node, new: New) -> Tensor | None:
        operands, name = [new[each] for each in node.inputs], op(node)
        x = operands[0]
        if name in ("identity", "detach", "carry", "overwritten"):
            return x
        if name in ("reshape", "broadcast_to", "astype") and kind(x.node) == kind(node):
            return x
        if name == "concatenate" and len(operands) == 1:
            return x
        if name == "reshape" and op(x.node) == "reshape":
            return Tensor.of(x.node.inputs[0]).reshape(node.value.shape)
        if name == "transpose" and op(x.node) == "transpose":
            source = Tensor.of(x.node.inputs[0])
            axes = tuple(x.node.params["axes"][axis] for axis in node.params["axes"])
            return source if axes == tuple(range(x.ndim)) else source.transpose(axes)
        if name == "sum" and op(x.node) == "negative" and x.dtype.kind == "f":
            return again(node, [Tensor.of(x.node.inputs[0])]) * -1
        is_by_known = name == "divide" and levels[node.inputs[1]] < levels[node] == Level.STATE
        if is_by_known and node.value.shape[-1:] == (1,) and node.value.dtype == x.dtype:
            return x * (1 / operands[1].astype(x.dtype))  # for `regroup`: the factors of a norm
        if node.primitive and node.primitive.elementwise and len(operands) > 1:  # it broadcasts
            bare = [
                Tensor.of(y.node.inputs[0]) if op(y.node) == "broadcast_to" else y for y in operands
            ]
            if np.broadcast_shapes(*(y.shape for y in bare)) == node.value.shape:
                operands = bare
        if name == "affine":
            return functools.reduce(ops.add, operands[2:], x @ operands[1].T)
        if name == "add":
            for a, b in (operands, operands[::-1]):
                if op(b.node) == "negative" and a.dtype == b.dtype:
                    return a - Tensor.of(b.node.inputs[0])
        if name == "matmul" and levels[node.inputs[0]] == Level.FIXED and node.value.ndim == 2:
            return (operands[1].T @ x.T).T if operands[1].shape[1] == 1 else None  # W @ column
        if name == "scatter":
            return _side_by_side(list(patches(operands, **node.params)))
        return again(node, operands)

    return loop.rewritten(rule)


def columns(key: tuple[object, ...], shape: tuple[int, ...]) -> range | None:
    """The stretch of the last axis that an index picks, if that is all it does."""
    parts = [part for part in key if part is not None]
    if not shape or not parts or (... not in parts[:-1] and len(parts) != len(shape)):
        return None
    *before, last = parts
    if any(part not in (..., slice(None)) for part in before):
        return None
    if type(last) is int:
        last = slice(last, last + 1 or None)
    picked = range(shape[-1])[last] if isinstance(last, slice) else None
    return picked if picked and picked.step == 1 else None


def _side_by_side(parts: list[Patch]) -> Tensor | None:
    """Patches of columns as a concatenation. This is how the gates' gradients come together."""
    shape, dtype = parts[0].shape, parts[0].values.dtype
    whole = [x for x in parts if all(each in (None, ..., slice(None)) for each in x.key)]
    if whole:  # as from x[..., None]
        others = [x for x in parts if x not in whole]
        terms = [x.values.reshape(shape) for x in whole]
        if others:
            joined = _side_by_side(others)
            terms.append(Patch.total(others) if joined is None else joined)
        return functools.reduce(ops.add, terms)
    spans = [None if ARRAY in part.key else columns(part.key, shape) for part in parts]
    placed = [(span, part.values) for span, part in zip(spans, parts) if span]
    if len(placed) < len(parts):
        return None

    def padded(pieces: list[Tensor], start: int, stop: int) -> list[Tensor]:
        gap = (*shape[:-1], stop - start)
        return [*pieces, Tensor(0, dtype).broadcast_to(gap)] if start < stop else pieces

    rows: list[list[Tensor]] = [[]]  # patches that overlap go in separate rows, to be added
    end = 0
    for span, values in sorted(placed, key=lambda pair: pair[0].start):
        if span.start < end:
            rows[-1:], end = [padded(rows[-1], end, shape[-1]), []], 0
        piece = values.reshape(*shape[:-1], len(span)) if shape[1:] else values.reshape(len(span))
        rows[-1], end = [*padded(rows[-1], end, span.start), piece], span.stop
    rows[-1] = padded(rows[-1], end, shape[-1])
    return functools.reduce(ops.add, [ops.concatenate(row, -1) for row in rows])


def regroup(loop: Loop) -> Loop:
    """Reorder sums and products so that the terms which need not wait for the state meet first.

    `(x U + b) + (h W + c)` becomes `(x U + (b + c)) + h W`: one addition is left in the loop.
    """
    levels, uses = loop.levels(), loop.uses()

    def terms(node: Node) -> list[Node]:
        found, pending = [], list(reversed(node.inputs))
        while pending:
            each = pending.pop()
            if (
                op(each) == op(node)
                and kind(each) == kind(node)
                and uses[each] == 1
                and levels[each]
            ):
                pending += reversed(each.inputs)
            else:
                found.append(each)
        return found

    def rule(node: Node, new: New) -> Tensor | None:
        if op(node) not in ("add", "multiply") or levels[node] != Level.STATE:
            return None
        found = sorted(terms(node), key=lambda x: (x.value.size, levels[x]))
        if any(x.value.dtype != node.value.dtype for x in found) or node.value.dtype.kind != "f":
            return None
        if op(node) == "add":  # the gradient of x * x has the same term twice
            parts = [new[x] * n if n > 1 else new[x] for x, n in Counter(found).items()]
        else:
            parts = [new[x] for x in found]
        is_better = levels[found[1]] < Level.STATE or found[1].value.size < node.value.size
        if is_better or len(parts) < len(found):
            return functools.reduce(lambda a, b: again(node, [a, b]), parts)
        return None

    return loop.rewritten(rule)
