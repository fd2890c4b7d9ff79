"""Choosing what the forward pass saves for the backward pass, which recomputes the rest.

In general it saves the states, and the results of products and reductions. A larger value that
follows cheaply from those, such as attention's `tanh(keys + query)`, is computed again.
"""

from __future__ import annotations

from collections.abc import Collection

from ..autograd import ops
from ..autograd.core import Effect
from ..tracing.ir import Level, Loop, Var, Vars


def to_save(step: Loop, needed: Collection[Var], compared: Collection[Var]) -> Vars:
    """Values that take little memory, and from which the `needed` ones are cheap to recompute.

    A matrix that is an outer product of two vectors is not saved: the vectors are. A value that is
    `compared` for equality, as a maximum's operands are, is saved: recomputed, it might round
    differently.
    """
    saved = dict.fromkeys([step.mask] if step.mask else [])
    stored = {*step.sequences, *step.stacked}  # these are in memory anyway
    # A state and its next value share one array, one step apart, so saving either saves both.
    twins = dict(zip(step.state, step.next)) | dict(zip(step.next, step.state))

    def sources(var: Var, sources_of: dict[Var, set[Var]]) -> set[Var]:
        """The values to save so that `var` is available: itself, or those it is computed from."""
        if step.levels[var] == Level.FIXED:
            return set()
        if var in stored or twins.get(var) in stored or var in compared or not _is_cheap(var):
            return {var}
        operands = set().union(*(sources_of[each] for each in var.inputs))
        cost = sum(x.size for x in operands if x not in stored and twins.get(x) not in stored)
        is_view = var.primitive and var.primitive.effect is Effect.VIEWS
        return operands if cost < var.size or (is_view and cost == var.size) else {var}

    sources_of: dict[Var, set[Var]] = {}
    for var in step.inputs + step.operations:
        sources_of[var] = sources(var, sources_of)
        if var in needed:
            saved |= dict.fromkeys(sorted(sources_of[var], key=lambda each: each.serial))
            stored |= sources_of[var]
    return tuple(saved)


def _is_cheap(var: Var) -> bool:
    """Whether an operation takes a fixed time for each element of its result."""
    primitive = var.primitive
    if primitive is ops.MATMUL:
        return var.inputs[0].shape[-1] == 1
    return primitive is not None and (
        primitive.elementwise or primitive.effect is not Effect.COMPUTES
    )
