"""What the forward pass saves for the backward pass, which computes the rest again."""

from __future__ import annotations

from collections.abc import Collection

from ..autograd import ops
from ..autograd.core import Effect
from ..tracing.ir import Level, Loop, Var, Vars


def to_save(step: Loop, needed: Collection[Var], compared: Collection[Var]) -> Vars:
    """Values from which the `needed` ones follow by cheap operations, and that take little room.

    A matrix that is an outer product of two vectors is not saved: the vectors are. What is
    `compared` for equality, as the operands of a maximum are, is saved to the bit.
    """
    saved = dict.fromkeys([step.mask] if step.mask else [])
    at_hand = {*step.sequences, *step.stacked}
    # A state and its next value are one array, one step apart.
    twins = dict(zip(step.state, step.next)) | dict(zip(step.next, step.state))

    def sources(var: Var, known: dict[Var, set[Var]]) -> set[Var]:
        """The best values to save for the sake of this one."""
        if step.levels[var] == Level.FIXED:
            return set()
        if var in at_hand or twins.get(var) in at_hand or var in compared or not _is_cheap(var):
            return {var}
        operands = set().union(*(known[each] for each in var.inputs))
        room = sum(x.size for x in operands if x not in at_hand and twins.get(x) not in at_hand)
        is_view = var.primitive and var.primitive.effect is Effect.VIEWS
        return operands if room < var.size or (is_view and room == var.size) else {var}

    known: dict[Var, set[Var]] = {}
    for var in step.inputs + step.operations:
        known[var] = sources(var, known)
        if var in needed:
            saved |= dict.fromkeys(sorted(known[var], key=lambda each: each.serial))
            at_hand |= known[var]
    return tuple(saved)


def _is_cheap(var: Var) -> bool:
    """Whether an operation takes a fixed time for each element of its result."""
    primitive = var.primitive
    if primitive is ops.MATMUL:
        return var.inputs[0].shape[-1] == 1
    return primitive is not None and (
        primitive.elementwise or primitive.effect is not Effect.COMPUTES
    )
