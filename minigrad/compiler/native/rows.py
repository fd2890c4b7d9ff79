"""What the C backend can do. It sees every value as rows that never mix, one for each sequence.

The number of rows is no part of the generated code, so a new batch size builds nothing, and
threads can take rows of their own. A step without a batch axis is a single row.
"""

from __future__ import annotations

import math

import numpy as np

from ...autograd.graph import Node
from ...autograd.tensor import GRADIENT_DTYPES
from ..loop import Level, Loop, is_basic, op
from ..symbol import CompileError

# Each elementwise primitive as a C expression on vectors. vector.h has the functions.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "power": "v_power({0}, {1}, m)",
    "relu": "v_maximum({0}, splat(0))",
    **{name: f"v_{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    **{name: f"v_{name}({{0}})" for name in ("abs", "sign", "exp", "tanh", "sigmoid")},
    **{name: f"v_{name}({{0}}, m)" for name in ("log", "log1p", "sqrt", "sin", "cos", "softplus")},
}
ON_BOOLEANS_TOO = {
    "equal": "TRUTH({0} == {1})",
    "not_equal": "TRUTH({0} != {1})",
    "less": "TRUTH({0} < {1})",
    "less_equal": "TRUTH({0} <= {1})",
    "greater": "TRUTH({0} > {1})",
    "greater_equal": "TRUTH({0} >= {1})",
    "bitwise_and": "{0} * {1}",
    "bitwise_or": "v_maximum({0}, {1})",
    "invert": "1 - {0}",
    "where": "PICK({0} != 0, {1}, {2})",
    "broadcast_to": "{0}",
}
REDUCTIONS = {
    "sum": ("add", "0"),
    "max": ("maximum", "-__builtin_inf()"),
    "min": ("minimum", "__builtin_inf()"),
}


class Unavailable(CompileError):
    """The native backend cannot be had here, or cannot do this step. The message says why."""


def expression(node: Node) -> str | None:
    """The C for an elementwise node; None for any other."""
    is_boolean = node.value.dtype == bool
    if op(node) == "astype":
        return "TRUTH({0} != 0)" if is_boolean else "{0}"
    return ON_BOOLEANS_TOO.get(op(node)) or (None if is_boolean else EXPRESSIONS.get(op(node)))


class Rows:
    """One way to see a loop's values as rows: along axis 0, or each value whole."""

    def __init__(self, loop: Loop, batched: bool) -> None:
        self.levels = loop.levels()
        ends = loop.state + loop.next + loop.sequences + loop.stacked
        floats = [node.value.dtype for node in ends if node.value.dtype.kind == "f"]
        self.dtype = np.dtype(floats[0] if floats else np.float32)
        self.lead = ends[0].value.shape[:1] if batched and ends else ()  # (batch size,) or ()
        self.count = math.prod(self.lead)

    def width(self, node: Node, user: Node | None = None) -> int:
        """The numbers in a row. A fixed operand's depend on how it lines up with its `user`."""
        shape = node.value.shape
        if user is not None and self.levels[node] == Level.FIXED:
            shape = (1,) * (user.value.ndim - len(shape)) + shape
        return math.prod(shape[len(self.lead) :])

    def offset(self, node: Node) -> int | None:
        """Where in its operand's row an index starts; None unless it picks one stretch of it."""
        source, key = node.inputs[0], node.params["key"]
        if not is_basic(key):
            return None
        places = np.arange(source.value.size).reshape(source.value.shape)
        picked = np.reshape(places[key], (self.count, -1))
        start = int(picked[0, 0])
        stretch = places.reshape(self.count, -1)[:, start : start + picked.shape[1]]
        return start if np.array_equal(picked, stretch) else None

    def misfit(self, node: Node) -> str | None:
        """Why a value cannot be held as rows, if it cannot."""
        shape, dtype = node.value.shape, node.value.dtype
        if self.dtype not in GRADIENT_DTYPES:
            return f"it computes in {self.dtype}"
        if dtype not in (self.dtype, bool):
            return f"it mixes {dtype} with {self.dtype} inside the loop"
        if self.levels.get(node) != Level.FIXED and shape[: len(self.lead)] != self.lead:
            return f"a value of shape {shape} does not have the batch on axis 0"
        return None

    def obstacle(self, node: Node) -> str | None:
        """Why C cannot do this operation, if it cannot."""
        assert node.primitive
        values = node.inputs if op(node).startswith("total") else (node, *node.inputs)
        shapes = " and ".join(str(each.value.shape) for each in node.inputs)
        lacking = f"the C generator lacks {node.primitive.name} of {shapes}"
        return next(filter(None, map(self.misfit, values)), None if self._can_do(node) else lacking)

    def _can_do(self, node: Node) -> bool:
        name, first, skip = op(node), node.inputs[0], len(self.lead)
        if any(self.misfit(each) for each in node.inputs):
            return False
        if expression(node):
            return all(self._lines_up(each, node) for each in node.inputs)
        if name in REDUCTIONS:
            keeps_rows = not (skip and 0 in node.params["axis"])
            return keeps_rows and self.width(node) == 1 and node.value.dtype == first.value.dtype
        if name == "index":
            return not self.misfit(node) and self.offset(node) is not None
        if name == "transpose":  # only if no number moves
            axes = [a for a in node.params["axes"] if first.value.shape[a] != 1 or a < skip]
            return axes == sorted(axes)
        if name in ("concatenate", "stack"):
            axis = node.params["axis"]
            return axis >= skip and math.prod(node.value.shape[skip:axis]) == 1
        if name == "matmul":
            weight = node.inputs[1]
            is_weight = self.levels[weight] == Level.FIXED and weight.value.ndim == 2
            is_real = node.value.dtype == weight.value.dtype == self.dtype
            return is_weight and is_real and self.width(first) == weight.value.shape[0]
        if name in ("total_of_rows", "total_of_products"):
            return all(each.value.shape[0] == self.count for each in node.inputs)
        return name in ("reshape", "total")

    def _lines_up(self, operand: Node, node: Node) -> bool:
        """Does each row of the result need that row of the operand, whole or as one number?"""
        varies = self.levels[operand] != Level.FIXED
        if self.lead and varies and operand.value.ndim != node.value.ndim:
            return False
        return self.width(operand, node) in (1, self.width(node))
