"""The pass that decides when each operation runs, by what it reads and what reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...tracing.ir import Level, Loop, Var, Vars, operations_behind
from ..totals import Total, after_totals
from .batching import batched, for_many_steps
from .kernel import SMALL


@dataclass(frozen=True, eq=False)
class Schedule:
    """A loop in five stages. Only `step` goes one step at a time."""

    whole: Loop
    once: Vars  # the work on weights alone
    before: Vars  # the work on inputs alone, for many steps in one call
    step: Loop
    after: Vars  # the work on the steps' results, for many steps in one call
    last: Vars  # the work on the sums over time
    many: Mapping[Var, Var]  # for each of the loop's values, the variable for many steps of it
    # Each stacked state, with its next value. The two share one array, one step apart.
    twins: Mapping[Var, Var]


def schedule(loop: Loop) -> Schedule:
    """Move each operation out of the loop if it can be batched, and is faster that way."""
    once = [var for var in loop.operations if loop.levels[var] == Level.FIXED]
    last = after_totals(loop)
    varying = [x for x in loop.operations if loop.levels[x] != Level.FIXED and x not in last]
    before, after = _outside(loop, varying)

    many = {var: var for var in (*loop.fixed, *once)}
    many |= {var: for_many_steps(var) for var in loop.sequences + loop.state}
    inside = []
    for var in varying:
        if var in before or var in after:
            outside = batched(var, tuple(many[x] for x in var.inputs))
            assert outside
            many[var] = outside
        else:
            many[var] = for_many_steps(var)
            inside.append(var)

    twins = {
        old: new
        for old, new in zip(loop.state, loop.next)
        if old in loop.stacked and new in inside and loop.next.count(new) == 1
    }

    # The step's inputs are what it reads from outside, and its outputs what is needed afterwards.
    kept = [twins.get(var, var) for var in loop.stacked]
    in_step = {*inside, *loop.state}
    read = dict.fromkeys([*(x for var in inside for x in var.inputs), *loop.next])
    needed = dict.fromkeys([*(x for var in varying if var in after for x in var.inputs), *kept])
    step = Loop(
        fixed=tuple(x for x in read if loop.levels[x] == Level.FIXED),
        sequences=tuple(x for x in read if loop.levels[x] != Level.FIXED and x not in in_step),
        state=loop.state,
        next=loop.next,
        stacked=tuple(x for x in needed if x in in_step),
    )
    early = operations_behind([many[var] for var in before], once)
    late = operations_behind([many[var] for var in after], [*once, *early])
    return Schedule(loop, tuple(once), early, step, late, last, many, twins)


def _outside(loop: Loop, varying: list[Var]) -> tuple[set[Var], set[Var]]:
    """The operations to run before the loop, and those to run after it."""
    fixed = {var for var, level in loop.levels.items() if level == Level.FIXED}
    batchable = {
        var
        for var in varying
        if batched(var, tuple(x if x in fixed else for_many_steps(x) for x in var.inputs))
    }
    independent = {*fixed, *loop.sequences}  # what needs no step of the loop to have run
    for var in varying:
        is_total = isinstance(var.primitive, Total)
        if independent.issuperset(var.inputs) and var in batchable and not is_total:
            independent.add(var)
    before: set[Var] = set()
    for var in reversed(varying):
        if var in independent and (var in before or _is_faster_outside(var)):
            before.update([var], var.inputs)

    # What the next step needs cannot wait, nor can anything that must go step by step.
    cannot_wait = set(operations_behind([*loop.next, *(set(varying) - batchable)]))
    after: set[Var] = set()
    for var in varying:
        can_wait = var not in cannot_wait and var not in before
        if can_wait and (_is_faster_outside(var) or not after.isdisjoint(var.inputs)):
            after.add(var)
    return before, after


def _is_faster_outside(var: Var) -> bool:
    """Batching saves NumPy calls, so nearly all work is faster outside the loop.

    The exception is elementwise work on large arrays, which are still in the cache within it.
    """
    return not (var.primitive and var.primitive.elementwise and var.size >= SMALL)
