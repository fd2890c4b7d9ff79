"""Passes that reduce a loop to the few kinds of operation that the C generator knows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from ...autograd import ops
from ...autograd.core import Effect, Primitive
from ...autograd.ops.elementwise import ASTYPE
from ...autograd.ops.reductions import ARGMAX
from ...autograd.shape_rules import ELEMENTWISE, Shape
from ...tracing.ir import Level, Loop, Type, Var, Vars, constant, operation
from ..simplify import drop_needless, merge_repeats, reshaped
from ..totals import TOTAL

BOOL, POSITION = np.dtype(bool), np.dtype(np.intp)
POSITIONS = Primitive("positions", lambda shape: np.arange(shape[0], dtype=POSITION).reshape(shape))
# This passes ids on unchanged, and reports a fault unless 0 <= id < count.
IN_RANGE = Primitive(
    "in_range", np.minimum, **ELEMENTWISE, c="{0}", c_integer="in_range({0}, {1}, fault)"
)


def lowered(loop: Loop) -> Loop:
    for each in (_decompose, _turn_transposes, drop_needless, _merge_sums, merge_repeats):
        loop = each(loop)
    return loop


def summed_in_place(var: Var) -> Var | None:
    """A sum can add straight to its total over time; see `with_totals`."""
    return Var(var.type, TOTAL, (var,)) if var.primitive is ops.SUM else None


def uses(loop: Loop) -> Counter[Var]:
    return Counter([*loop.outputs, *(x for var in loop.operations for x in var.inputs)])


def _with_axis(x: Var, axis: int) -> Var:
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _cast(x: Var, dtype: np.dtype) -> Var:
    return x if x.dtype == dtype else operation(ASTYPE, x, dtype=dtype)


def _decompose(loop: Loop) -> Loop:
    """Write products, `argmax`, stacks and checks in terms of simpler operations."""

    def rule(old: Var, inputs: Vars) -> Var | None:
        if loop.levels[old] == Level.FIXED:
            return None
        if old.primitive is ops.MATMUL:
            return _cast(_product(inputs[0], inputs[1], old.shape), old.dtype)
        if old.primitive is ARGMAX:
            return _argmax(inputs[0], **old.params)
        if old.primitive is ops.STACK:
            parts = [_with_axis(x, old.params["axis"]) for x in inputs]
            return operation(ops.CONCATENATE, *parts, **old.params)
        if old.primitive and old.primitive.effect is Effect.CHECKS:
            count = constant(old.params["count"], POSITION)
            return Var(old.type, IN_RANGE, (inputs[0], count))
        if old.primitive is ops.WHERE:
            return replace(old, inputs=(_cast(inputs[0], BOOL), *inputs[1:]))
        return None

    return loop.rewritten(rule)


def _product(a: Var, b: Var, shape: Shape) -> Var:
    """A matrix product as (…, m, k, 1) times (…, 1, k, n), summed along k.

    The multiplication is later fused with the sum, so its large result is never stored.
    """
    if a.shape[-1] == 1:
        return reshaped(operation(ops.multiply, a, b), shape)
    terms = operation(ops.multiply, _with_axis(a, len(a.shape)), _with_axis(b, len(b.shape) - 2))
    return reshaped(operation(ops.SUM, terms, axis=(len(terms.shape) - 2,), keepdims=False), shape)


def _argmax(x: Var, axis: int, keepdims: bool) -> Var:
    """The first position that holds the maximum or a NaN."""
    is_best = operation(ops.equal, x, operation(ops.MAX, x, axis=(axis,), keepdims=True))
    is_best = operation(ops.bitwise_or, is_best, operation(ops.not_equal, x, x))
    shape = (x.shape[axis], *[1] * (len(x.shape) - axis - 1))
    positions = Var(Type(shape, POSITION), POSITIONS, (), {"shape": shape})
    chosen = operation(ops.WHERE, is_best, positions, constant(np.iinfo(POSITION).max, POSITION))
    return operation(ops.MIN, chosen, axis=(axis,), keepdims=keepdims)


def _turn_transposes(loop: Loop) -> Loop:
    """Move a transpose of elementwise work, such as an outer product, onto its small operands.

    The result is then computed in the order in which it is read, so it can fuse with its readers.
    """

    def turned(x: Var, axes: tuple[int, ...], depth: int) -> Var | None:
        if (
            depth == 0
            or not x.primitive
            or not x.primitive.elementwise
            or x.primitive.effect is Effect.CHECKS
        ):
            return None
        operands = []
        for each in x.inputs:
            if each.shape == x.shape:
                operands.append(turned(each, axes, depth - 1))
            else:
                padded = reshaped(each, (1,) * (len(axes) - len(each.shape)) + each.shape)
                operands.append(operation(ops.TRANSPOSE, padded, axes=axes))
        found = tuple(filter(None, operands))
        return operation(x.primitive, *found, **x.params) if len(found) == len(operands) else None

    def rule(old: Var, inputs: Vars) -> Var | None:
        return turned(inputs[0], old.params["axes"], 4) if old.primitive is ops.TRANSPOSE else None

    return drop_needless(loop).rewritten(rule)


def _merge_sums(loop: Loop) -> Loop:
    """A sum of sums is one sum. That is how a product is added up over the rows of a batch."""
    used = uses(loop)

    def rule(old: Var, inputs: Vars) -> Var | None:
        is_sum_of_sum = old.primitive is ops.SUM and inputs[0].primitive is ops.SUM
        if not is_sum_of_sum or used[old.inputs[0]] > 1:
            return None
        (terms,), inner = inputs[0].inputs, inputs[0].params
        left = [x for x in range(len(terms.shape)) if inner["keepdims"] or x not in inner["axis"]]
        axes = tuple(sorted({*inner["axis"], *(left[axis] for axis in old.params["axis"])}))
        total = operation(ops.SUM, terms, axis=axes, keepdims=False)
        return total if total.shape == old.shape else reshaped(total, old.shape)

    return loop.rewritten(rule)
