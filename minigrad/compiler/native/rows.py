"""What the C backend can do. It sees every value as rows that never mix, one for each sequence.

The number of rows is no part of the generated code, so a new batch size builds nothing, and
threads can take rows of their own. A step without a batch axis is a single row.
"""

from __future__ import annotations

import math

import numpy as np

from ...autograd import ops
from ...autograd.primitive import Effect
from ...autograd.promotion import GRADIENT_DTYPES
from ..ir import Level, Loop, Var
from ..symbol import CompileError
from ..totals import TOTAL, TOTAL_OF_PRODUCTS, TOTAL_OF_ROWS, TOTALS

# For each reduction, the function in vector.h that combines two values, and where to start.
REDUCTIONS = {
    ops.SUM: ("add", "0"),
    ops.MAX: ("maximum", "-__builtin_inf()"),
    ops.MIN: ("minimum", "__builtin_inf()"),
}


class Unavailable(CompileError):
    """The native backend cannot be had here, or cannot do this step. The message says why."""


class Rows:
    """One way to see a loop's values as rows: along axis 0, or each value whole."""

    def __init__(self, loop: Loop, batched: bool) -> None:
        self.levels = loop.levels
        ends = loop.state + loop.next + loop.sequences + loop.stacked
        floats = [var.dtype for var in ends if var.dtype.kind == "f"]
        self.dtype = np.dtype(floats[0] if floats else np.float32)
        self.lead = ends[0].shape[:1] if batched and ends else ()  # (batch size,) or ()
        self.count = math.prod(self.lead)

    def width(self, var: Var, user: Var | None = None) -> int:
        """The numbers in a row. A fixed operand's depend on how it lines up with its `user`."""
        shape = var.shape
        if user is not None and self.levels[var] == Level.FIXED:
            shape = (1,) * (len(user.shape) - len(shape)) + shape
        return math.prod(shape[len(self.lead) :])

    def offset(self, view: Var) -> int | None:
        """Where in its operand's row a view starts; None unless it is one stretch of that row."""
        source, *indices = view.inputs
        if indices or self.misfit(view) or not view.primitive:
            return None
        places = np.arange(source.size).reshape(source.shape)
        picked = np.reshape(view.primitive.forward(places, **view.params), (self.count, -1))
        start = int(picked[0, 0])
        stretch = places.reshape(self.count, -1)[:, start : start + picked.shape[1]]
        return start if np.array_equal(picked, stretch) else None

    def misfit(self, var: Var) -> str | None:
        """Why a value cannot be held as rows, if it cannot."""
        if self.dtype not in GRADIENT_DTYPES:
            return f"it computes in {self.dtype}"
        if var.dtype not in (self.dtype, bool):
            return f"it mixes {var.dtype} with {self.dtype} inside the loop"
        if self.levels[var] != Level.FIXED and var.shape[: len(self.lead)] != self.lead:
            return f"a value of shape {var.shape} does not have the batch on axis 0"
        return None

    def obstacle(self, var: Var) -> str | None:
        """Why C cannot do this operation, if it cannot."""
        assert var.primitive
        is_total = var.primitive in TOTALS
        if var.primitive.layout is None and not is_total:
            return f"{var.primitive.name} is a primitive of your own"
        for each in var.inputs if is_total else (var, *var.inputs):
            if reason := self.misfit(each):
                return reason
        shapes = " and ".join(str(each.shape) for each in var.inputs)
        return (
            None if self._can_do(var) else f"the C generator lacks {var.primitive.name} of {shapes}"
        )

    def _can_do(self, var: Var) -> bool:
        primitive, first, skip = var.primitive, var.inputs[0], len(self.lead)
        assert primitive
        if primitive.c:
            return all(self._lines_up(each, var) for each in var.inputs)
        if primitive.effect is Effect.VIEWS:
            return self.offset(var) is not None
        if primitive.effect is Effect.JOINS:
            axis = var.params["axis"]
            return axis >= skip and math.prod(var.shape[skip:axis]) == 1
        if primitive in REDUCTIONS:
            keeps_rows = not (skip and 0 in var.params["axis"])
            return keeps_rows and self.width(var) == 1 and var.dtype == first.dtype
        if primitive is ops.MATMUL:
            weight = var.inputs[1]
            is_weight = self.levels[weight] == Level.FIXED and len(weight.shape) == 2
            is_real = var.dtype == weight.dtype == self.dtype
            return is_weight and is_real and self.width(first) == weight.shape[0]
        if primitive in (TOTAL_OF_ROWS, TOTAL_OF_PRODUCTS):
            return all(each.shape[0] == self.count for each in var.inputs)
        return primitive is TOTAL

    def _lines_up(self, operand: Var, var: Var) -> bool:
        """Does each row of the result need that row of the operand, whole or as one number?"""
        varies = self.levels[operand] != Level.FIXED
        if self.lead and varies and len(operand.shape) != len(var.shape):
            return False
        return self.width(operand, var) in (1, self.width(var))
