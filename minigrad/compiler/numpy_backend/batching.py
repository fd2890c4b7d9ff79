"""Doing one step's operation for many steps at once, with time as a new first axis."""

from __future__ import annotations

from dataclasses import replace

from ...autograd import ops
from ...autograd.batching import has_index_arrays, with_first_axis
from ...autograd.core import Effect
from ...autograd.ops.indexing import ALL, ROWS
from ...tracing.ir import Type, Var, Vars, operation
from ...tracing.sizes import Size
from ..totals import Total

STEPS = Size("steps")


def for_many_steps(var: Var) -> Var:
    """An input that holds the values of `var` at many steps."""
    return Var(Type((STEPS, *var.shape), var.dtype), name=var.name)


def batched(var: Var, inputs: Vars) -> Var | None:
    """The operation of `var` for many steps at once, or None if it cannot be batched.

    Some of the `inputs` have a time axis, and the others are the same at every step.
    """
    primitive, has_time = var.primitive, [x.shape[:1] == (STEPS,) for x in inputs]
    assert primitive
    is_lookup = var.params.get("key") == ROWS and not has_time[0]
    if isinstance(primitive, Total) or is_lookup:
        type = var.type if isinstance(primitive, Total) else for_many_steps(var).type
        return replace(var, type=type, inputs=inputs)
    is_vector_product = primitive is ops.MATMUL and len(var.inputs[0].shape) == 1 and has_time[1]
    if not primitive.shape_rule or has_index_arrays(var.params) or is_vector_product:
        return None

    operands = []
    for x, x_has_time in zip(inputs, has_time):
        if primitive.elementwise or primitive in (ops.MATMUL, ops.BROADCAST_TO):
            # Broadcasting lines up the last axes, so the missing ones go after the time axis.
            missing = len(var.shape) + 1 - len(x.shape)
            if x_has_time and missing > 0:
                x = operation(ops.INDEX, x, key=(ALL, *[None] * missing))
        elif not x_has_time:
            x = operation(ops.BROADCAST_TO, x, shape=(STEPS, *x.shape))
        operands.append(x)
    type = for_many_steps(var).type
    params = with_first_axis(var.params, type.shape)
    if primitive.effect in (Effect.VIEWS, Effect.JOINS) or primitive is ops.SCATTER:
        return Var(type, primitive, tuple(operands), params, var.name)
    # Ask the shape rule to confirm that no steps are mixed, and that the other axes act as before.
    shape, kept_axes, *_ = primitive.shape_rule(*(x.shape for x in operands), **params)
    old_kept_axes = primitive.shape_rule(*(x.shape for x in var.inputs), **var.params).kept_axes
    for x, old, kept, kept_before in zip(operands, var.inputs, kept_axes, old_kept_axes):
        added = len(x.shape) - len(old.shape)
        expected = {(0, 0), *((axis + added, place + 1) for axis, place in kept_before.items())}
        if x.shape[:1] == (STEPS,) and not expected <= kept.items():
            return None
    return Var(type, primitive, tuple(operands), params, var.name) if shape == type.shape else None
