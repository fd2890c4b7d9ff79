"""Passes that remove needless work from a loop, and put it in a form that the backends know.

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

# With a single operand that already has the result's shape, these do nothing.
ONLY_SHAPE = (ops.RESHAPE, ops.BROADCAST_TO, ops.CONCATENATE)


def simplify(loop: Loop) -> Loop:
    for each_pass in (drop_needless, lower, drop_needless, merge_repeats):
        loop = each_pass(loop)
    return loop


def transposed(x: Var) -> Var:
    """`x` with its last two axes exchanged."""
    *stacks, rows, columns = range(len(x.shape))
    axes = (*stacks, columns, rows)
    if x.primitive is ops.TRANSPOSE and x.params["axes"] == axes:
        return x.inputs[0]
    return operation(ops.TRANSPOSE, x, axes=axes)


def reshaped(x: Var, shape: Shape) -> Var:
    return operation(ops.RESHAPE, x, shape=shape)


def add_up(terms: Sequence[Var]) -> Var:
    return functools.reduce(functools.partial(operation, ops.add), terms)


def merge_repeats(loop: Loop) -> Loop:
    """Eliminate common subexpressions: equal operations on the same operands become one."""
    seen: dict[Any, Var] = {}

    def rule(old: Var, inputs: Vars) -> Var:
        copy = Var(old.type, old.primitive, inputs, old.params, old.name)
        return seen.setdefault((old.primitive, inputs, old.type, repr(old.params)), copy)

    return loop.rewritten(rule)


def drop_needless(loop: Loop) -> Loop:
    """Drop copies and needless broadcasts, merge reshapes and transposes, and shorten `a + -b`."""

    def rule(old: Var, inputs: Vars) -> Var | None:
        if not (old.primitive and inputs):
            return None
        primitive, x = old.primitive, inputs[0]
        may_be_identity = primitive.effect is Effect.COPIES or primitive in ONLY_SHAPE
        if may_be_identity and len(inputs) == 1 and x.type == old.type:
            return x
        if primitive is x.primitive is ops.RESHAPE:
            return reshaped(x.inputs[0], old.shape)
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
            sources = [y.inputs[0] if y.primitive is ops.BROADCAST_TO else y for y in inputs]
            if broadcast(*(y.shape for y in sources)).shape == old.shape:
                return operation(primitive, *sources, **old.params)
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
            has_width = not is_open(old.shape[-1:])
            return _as_concatenation(inputs, old.params["keys"], old.shape) if has_width else None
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


def _as_concatenation(parts: Vars, keys: Sequence[Key], shape: Shape) -> Var | None:
    """Rewrite a scatter of column ranges as a concatenation, or return None.

    This is how the gradients of an LSTM's gates, which are slices of one matrix, come together.
    """
    if not shape:
        return add_up([reshaped(part, ()) for part in parts])
    placed = [(span, part) for key, part in zip(keys, parts) if (span := _columns(key, shape))]
    if len(placed) < len(parts):
        return None

    def zeros(width: int) -> list[Var]:
        zero = constant(0, parts[0].dtype)
        return [operation(ops.BROADCAST_TO, zero, shape=(*shape[:-1], width))] if width else []

    layers: list[list[Var]] = [[]]  # Parts that overlap go in separate layers, which are added.
    end = 0
    for span, part in sorted(placed, key=lambda pair: pair[0].start):
        if span.start < end:
            layers[-1] += zeros(shape[-1] - end)
            layers, end = [*layers, []], 0
        layers[-1] += zeros(span.start - end)
        layers[-1].append(reshaped(part, (*shape[:-1], len(span))))
        end = span.stop
    layers[-1] += zeros(shape[-1] - end)
    return add_up([operation(ops.CONCATENATE, *each, axis=len(shape) - 1) for each in layers])
