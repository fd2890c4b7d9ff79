"""The pass that takes sums over time as early as possible, so that what follows is done once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..autograd import ops
from ..autograd.core import Primitive
from ..autograd.ops.elementwise import ASTYPE
from ..tracing.ir import Level, Loop, Var, Vars
from .simplify import merge_repeats


class Total(Primitive):
    """A primitive that takes its operands for many steps, time first, and gives their sum."""


TOTAL = Total("total", lambda x: x.sum(0))

LINEAR = (ops.add, ops.subtract, ops.negative, ops.SUM, ops.TRANSPOSE, ops.RESHAPE)


def with_totals(loop: Loop, own_total: Callable[[Var], Var | None]) -> Loop:
    """The loop, with each summed output replaced by its sum over time.

    `own_total(var)` is the backend's faster way to sum an operation over time, or None if it has
    none. In that case the sum moves inside linear operations: Σ(a + b) becomes Σa + Σb.
    """
    varying = {var for var, level in loop.levels.items() if level != Level.FIXED}

    def total(var: Var) -> Var:
        if var.inputs and varying.issuperset(var.inputs):
            if found := own_total(var):
                return found
            is_narrowing = var.primitive is ASTYPE and var.dtype < var.inputs[0].dtype
            if var.primitive in LINEAR or is_narrowing:
                return replace(var, inputs=tuple(map(total, var.inputs)))
        return Var(var.type, TOTAL, (var,))

    # A summed output that does not vary is a gradient of zeros, and so is its own sum.
    summed = tuple(total(var) if var in varying else var for var in loop.summed)
    return merge_repeats(replace(loop, summed=summed))


def after_totals(loop: Loop) -> Vars:
    """The operations that work on the sums over time."""
    found: dict[Var, None] = {}
    for var in loop.operations:
        if any(isinstance(x.primitive, Total) or x in found for x in var.inputs):
            found[var] = None
    return tuple(found)
