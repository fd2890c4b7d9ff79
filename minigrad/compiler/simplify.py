"""Passes that give a loop less work, and a form that the backends know.

None of them reorders elementwise arithmetic, which would change its results.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..autograd import ops
from ..autograd.core import Effect
from ..autograd.ops.indexing import ALL, Key, is_basic
from ..autograd.shape_rules import Shape, broadcast
from ..tracing.ir import Level, Loop, Var, Vars, constant, operation
from ..tracing.sizes import is_open

# Given one operand, these change nothing if its shape stays the same.
ONLY_SHAPE = (ops.RESHAPE, ops.BROADCAST_TO, ops.CONCATENATE)


def simplify(loop: Loop) -> Loop:
    return merge_repeats(drop_needless(lower(drop_needless(loop))))


def transposed(x: Var) -> Var:
    """With its last two axes exchanged."""
    *stacks, rows, columns = range(len(x.shape))
    axes = (*stacks, columns, rows)
    if x.primitive is ops.TRANSPOSE and x.params["axes"] == axes:
        return x.inputs[0]
    return operation(ops.TRANSPOSE, x, axes=axes)


def add_up(terms: Sequence[Var]) -> Var:
    return functools.reduce(functools.partial(operation, ops.add), terms)


def merge_repeats(loop: Loop) -> Loop:
    """Do only once what is done several times to the same operands."""
    made: dict[Any, Var] = {}

    def rule(old: Var, inputs: Vars) -> Var:
        again = Var(old.type, old.primitive, inputs, old.params, old.name)
        return made.setdefault((old.primitive, inputs, old.type, repr(old.params)), again)

    return loop.rewritten(rule)


def drop_needless(loop: Loop) -> Loop:
    """Leave out copies, and moves that undo each other or that broadcasting would make anyway."""

    def rule(old: Var, inputs: Vars) -> Var | None:
        if not (old.primitive and inputs):
            return None
        primitive, x = old.primitive, inputs[0]
        may_go = primitive.effect is Effect.COPIES or primitive in ONLY_SHAPE
        if may_go and len(inputs) == 1 and x.type == old.type:
            return x
        if primitive is x.primitive is ops.RESHAPE:
            return operation(ops.RESHAPE, x.inputs[0], shape=old.shape)
        if primitive is x.primitive is ops.TRANSPOSE:
            axes = tuple(x.params["axes"][axis] for axis in old.params["axes"])
            is_undone = axes == tuple(range(len(axes)))
            return x.inputs[0] if is_undone else operation(primitive, x.inputs[0], axes=axes)
        if (
            primitive is ops.add
            and inputs[1].primitive is ops.negative
            and x.type == inputs[1].type
        ):
            return operation(ops.subtract, x, *inputs[1].inputs)
        if primitive.elementwise:
            bare = [y.inputs[0] if y.primitive is ops.BROADCAST_TO else y for y in inputs]
            if broadcast(*(y.shape for y in bare)).shape == old.shape:
                return operation(primitive, *bare, **old.params)
        return None

    return loop.rewritten(rule)


def lower(loop: Loop) -> Loop:
    """Write products as `rows @ weight`, and the gradients of slices as concatenations."""

    def rule(old: Var, inputs: Vars) -> Var | None:
        if old.primitive is ops.AFFINE:
            x, weight, *bias = inputs
            return add_up([operation(ops.MATMUL, x, transposed(weight)), *bias])
        if old.primitive is ops.MATMUL and loop.levels[old.inputs[0]] == Level.FIXED:
            weight, column = inputs
            if len(weight.shape) == 2 and column.shape[1:] == (1,) and len(old.shape) == 2:
                return transposed(operation(ops.MATMUL, transposed(column), transposed(weight)))
        if old.primitive is ops.SCATTER and all(map(is_basic, old.params["keys"])):
            is_known = not is_open(old.shape[-1:])
            return _side_by_side(inputs, old.params["keys"], old.shape) if is_known else None
        return None

    return loop.rewritten(rule)


def _columns(key: Key, shape: Shape) -> range | None:
    """The range of the last axis that an index picks, if that is all it does."""
    parts = [part for part in key if part is not None]
    if all(part in (..., ALL) for part in parts):
        return range(shape[-1])
    if ... not in parts[:-1] and len(parts) != len(shape):
        return None
    *before, last = parts
    if type(last) is int:
        last = slice(last, last + 1 or None)
    if any(part not in (..., ALL) for part in before) or not isinstance(last, slice):
        return None
    picked = range(shape[-1])[last]
    return picked if picked.step == 1 else None


def _side_by_side(parts: Vars, keys: Sequence[Key], shape: Shape) -> Var | None:
    """A scatter of columns as a concatenation. This is how the gates' gradients come together."""
    if not shape:
        return add_up([operation(ops.RESHAPE, part, shape=()) for part in parts])
    placed = [(span, part) for key, part in zip(keys, parts) if (span := _columns(key, shape))]
    if len(placed) < len(parts):
        return None

    def zeros(width: int) -> list[Var]:
        zero = constant(0, parts[0].dtype)
        return [operation(ops.BROADCAST_TO, zero, shape=(*shape[:-1], width))] if width else []

    rows: list[list[Var]] = [[]]  # parts that overlap go in separate rows, to be added
    end = 0
    for span, part in sorted(placed, key=lambda pair: pair[0].start):
        if span.start < end:
            rows[-1] += zeros(shape[-1] - end)
            rows, end = [*rows, []], 0
        rows[-1] += zeros(span.start - end)
        rows[-1].append(operation(ops.RESHAPE, part, shape=(*shape[:-1], len(span))))
        end = span.stop
    rows[-1] += zeros(shape[-1] - end)
    return add_up([operation(ops.CONCATENATE, *row, axis=len(shape) - 1) for row in rows])
