"""A pass that merges the time and batch axes, where a function treats all positions alike.

A head and a loss on (time, batch, features) then work on one tall matrix. Its rows go through the
cache a few at a time, threads share them out, and a weight's gradient is one product.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.arrays import GRADIENT_DTYPES
from ..autograd.ops.elementwise import ASTYPE
from ..autograd.ops.indexing import ALL, ARRAY, ROWS, skipped_axes
from ..autograd.shape_rules import Shape
from ..nn.checks import CHECKED_IDS
from ..tracing.ir import Type, Var, Vars, constant, operation, rewritten
from .simplify import reshaped

EXACT_IN_FLOAT32 = 1 << 24  # float32 holds every integer up to this exactly.


def operands_along(var: Var, axes: int) -> list[bool] | None:
    """For each operand, whether it shares the result's first `axes` axes.

    The other operands are the same at every position, as a weight is. The result is None if the
    operation mixes different positions along those axes.
    """
    if not (var.primitive and var.primitive.shape_rule) or len(var.shape) < axes:
        return None
    info = var.primitive.shape_rule(*[x.shape for x in var.inputs], **var.params)
    leading, found = {axis: axis for axis in range(axes)}, []
    for x, kept in zip(var.inputs, info.kept_axes):
        has_them = leading.items() <= kept.items() and x.shape[:axes] == var.shape[:axes]
        if not has_them and any(new < axes and x.shape[old] != 1 for old, new in kept.items()):
            return None
        found.append(has_them)
    return found if any(found) and len(found) == len(var.inputs) else None


def merge_axes(
    operations: Vars, constants: dict[Var, np.ndarray], cuts: set[Var]
) -> dict[Var, Var]:
    """A replacement for each operation. This may add to the `constants`.

    Gradients must still arrive at the `cuts`, so later work reads a cut itself, and not the tall
    matrix that it is a view of.
    """
    merged: dict[Var, Var] = {}  # for each view that has both axes again, its tall matrix

    def rewrite(var: Var, is_wanted: bool = False) -> Var:
        if var.primitive is ops.RESHAPE and var.inputs[0] in merged and var.is_recorded:
            rows = merged[var.inputs[0]]
            return rows if rows.shape == var.shape else var  # Users often merge them by hand.
        along = operands_along(var, 2)
        if not along or (params := _merged_params(var, along)) is None:
            return var
        if not (is_wanted or _starts_rows(var, along) or any(x in merged for x in var.inputs)):
            return var
        inputs = tuple(as_rows(x) if has_axes else x for x, has_axes in zip(var.inputs, along))
        rows = replace(var, type=Type(_tall(var.shape), var.dtype), inputs=inputs, params=params)
        whole = reshaped(rows, var.shape)
        merged[whole] = rows
        return whole

    def as_rows(x: Var) -> Var:
        return merged.get(x) or reshaped(x, _tall(x.shape))

    def picked_by_sum(x: Var, ids: Var) -> Var:
        """Pick `x[..., ids]` row by row as a masked sum, which unlike an index mixes no rows."""
        classes = Var(Type(x.shape[-1:], x.dtype))
        constants[classes] = np.arange(x.shape[-1], dtype=x.dtype)
        column = operation(ASTYPE, operation(ops.INDEX, ids, key=(..., None)), dtype=x.dtype)
        is_picked = rewrite(operation(ops.equal, column, classes), is_wanted=x in merged)
        terms = rewrite(operation(ops.WHERE, is_picked, x, constant(0, x.dtype)))
        return rewrite(operation(ops.SUM, terms, axis=(len(ids.shape),), keepdims=False))

    def rule(old: Var, inputs: Vars) -> Var:
        var = replace(old, inputs=inputs)
        new = picked_by_sum(inputs[0], inputs[-1]) if _picks_class(var, constants) else rewrite(var)
        return operation(ops.identity, new) if old in cuts else new

    return rewritten(operations, rule)


def _tall(shape: Shape) -> Shape:
    return shape[0] * shape[1], *shape[2:]


def _starts_rows(var: Var, along: list[bool]) -> bool:
    """Whether it is a product with a weight, or a lookup in an embedding."""
    if var.primitive in (ops.AFFINE, ops.MATMUL):
        return len(var.shape) > 2 and len(var.inputs[1].shape) == 2 and not any(along[1:])
    return var.primitive is ops.INDEX and var.params["key"] == ROWS and along == [False, True]


def _merged_params(var: Var, along: list[bool]) -> dict[str, Any] | None:
    """The operation's settings once the two axes are one, or None if it must keep both."""
    params, primitive = dict(var.params), var.primitive
    assert primitive
    if primitive.elementwise:
        rank = len(var.shape) - 2
        is_plain = all(has_axes or len(x.shape) <= rank for x, has_axes in zip(var.inputs, along))
        return params if is_plain else None
    if _starts_rows(var, along):
        return params
    if primitive is ops.INDEX and len(var.inputs) == 1:
        key = params["key"]
        if key[:1] == (...,) and skipped_axes(var.inputs[0].shape, key) >= 2:
            return params
        return {"key": key[1:]} if key[:2] == (ALL, ALL) else None
    if "axis" in params and all(along):
        axis = params["axis"]
        params["axis"] = tuple(x - 1 for x in axis) if isinstance(axis, tuple) else axis - 1
        return params
    return None


def _picks_class(var: Var, constants: dict[Var, np.ndarray]) -> bool:
    """Whether it is `x[i, j, ids[i, j]]` for every i and j, as in a cross-entropy."""
    if var.primitive is not ops.INDEX or len(var.inputs) < 3 or not var.is_recorded:
        return False
    x, *positions, ids = var.inputs
    if var.params["key"] != (ARRAY,) * len(x.shape) or ids.shape != x.shape[:-1]:
        return False
    grids: Any = np.indices(ids.shape, sparse=True)
    return (
        all(np.array_equal(constants.get(each, ()), grid) for each, grid in zip(positions, grids))
        and ids.primitive is CHECKED_IDS
        and ids.params["count"] == x.shape[-1] <= EXACT_IN_FLOAT32
        and x.dtype in GRADIENT_DTYPES
    )
