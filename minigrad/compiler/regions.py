"""A pass that turns the work outside a function's scans into loops, so that it too runs in C.

A region is a group of operations that treat each row alike. That is just what a step does, so it is
compiled as a loop of one step, with no state. NumPy does the rest, such as a mean over the rows.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..autograd import ops
from ..autograd.bundles import OUTPUT
from ..autograd.core import Effect, Node, Scope
from ..autograd.provenance import Run
from ..backends import Backend
from ..tracing.ir import Loop, Type, Var, Vars
from ..tracing.loops import LOOP
from ..tracing.sizes import Sizes
from ..tracing.tracer import Trace
from .program import Program, program_for
from .rows import operands_along
from .scan_call import ScanCall
from .simplify import reshaped

# A longer region is a loop that Python has unrolled. Each length would need a slow build.
MAX_OPERATIONS = 200

# The native backend lacks these. They are kept out of regions, so that the rest still runs in C.
NOT_IN_C = (ops.linalg.SOLVE, ops.linalg.SLOGDET, ops.reductions.ARGSORT)

RUN = Run("region", Scope())


class Facts(NamedTuple):
    """What a region's program depends on, besides its operations."""

    backend: Backend
    requiring: set[Var]  # the values that require a gradient
    weights: Mapping[Var, weakref.ref[Any] | None]  # the tensors that inputs stand for


def with_regions(operations: Vars, ends: set[Var], cuts: set[Var], facts: Facts) -> dict[Var, Var]:
    """A replacement for each value that is needed outside its region, as the `ends` are.

    Gradients must arrive at the `cuts`, so no region has a cut in its interior.
    """
    along = {var: found for var in operations if (found := _rows_of(var))}
    users: dict[Var, list[Var]] = defaultdict(list)
    for var in operations:
        for x in var.inputs:
            users[x].append(var)

    def may_fuse(x: Var, user: Var) -> bool:
        if x not in along or user not in along or x in cuts:
            return False
        return all(has_rows for each, has_rows in zip(user.inputs, along[user]) if each is x)

    # Stages run from the highest number down to 0. Regions are in the odd stages, and NumPy's work
    # is in the even ones. Each operation goes in the latest stage that its users allow, so that it
    # joins them if it can.
    stage: dict[Var, int] = {}
    for var in reversed(operations):
        least = 0
        for user in users[var]:
            must_precede = user in along and not may_fuse(var, user)
            least = max(least, stage[user] + 1 if must_precede else stage[user])
        is_region_stage = least % 2 == 1
        stage[var] = least if is_region_stage == (var in along) else least + 1

    # Neighbours in one stage are merged into groups.
    groups = {var: [var] for var in operations}
    for var in along:
        for x in var.inputs:
            if may_fuse(x, var) and stage[x] == stage[var] and groups[x] is not groups[var]:
                small, large = sorted([groups[x], groups[var]], key=len)
                large += small
                groups.update(dict.fromkeys(small, large))

    new: dict[Var, Var] = {}
    done: set[int] = set()
    for var in sorted(operations, key=lambda var: -stage[var]):
        if id(groups[var]) not in done:
            done.add(id(groups[var]))
            group = sorted(groups[var], key=lambda var: var.serial)
            members = set(group)
            outputs = [x for x in group if x in ends or not members.issuperset(users[x])]
            new.update(_replacements(group, outputs, along, new, facts))
    return new


def _rows_of(var: Var) -> list[bool] | None:
    """Which operands have the result's rows, if this operation can be in a region."""
    if var.primitive in NOT_IN_C:
        return None
    if var.primitive is ops.RESHAPE and len(var.shape) != len(var.inputs[0].shape):
        return None  # Whether it keeps its rows could depend on an axis that happens to be 1.
    return operands_along(var, 1) if var.size else None


def _is_worth_c(group: list[Var]) -> bool:
    """NumPy matches C for one or two passes over floats, but not for a product or a lookup."""
    work = 0
    for var in group:
        assert var.primitive
        if any(x.dtype.kind == "f" for x in var.inputs):
            is_lookup = var.primitive is ops.INDEX and len(var.inputs) > 1
            is_heavy = is_lookup or var.primitive in (ops.AFFINE, ops.MATMUL)
            work += 3 if is_heavy else var.primitive.effect in (Effect.COMPUTES, Effect.DRAWS)
    return work >= 3 and len(group) <= MAX_OPERATIONS


def _replacements(
    group: list[Var],
    outputs: list[Var],
    along: Mapping[Var, list[bool]],
    new: Mapping[Var, Var],
    facts: Facts,
) -> dict[Var, Var]:
    """The outputs of one group: from a loop in C if that is worth it, or else as before."""
    if group[0] in along and _is_worth_c(group):
        pairs = [pair for var in group for pair in zip(var.inputs, along[var])]
        rows = {x: None for x, has_rows in pairs if has_rows and x not in group}
        shared = {x: None for x, has_rows in pairs if x not in rows and x not in group}
        call, operands = as_loop(group, [*rows], [*shared], outputs, facts)
        if call.program.backend == "native":
            sequences = [reshaped(new.get(x, x), (1, *x.shape)) for x in rows]
            types = [Type((1, *x.shape), x.dtype) for x in outputs]
            results = loop_operation(call, [*sequences, *(new.get(x, x) for x in operands)], types)
            return {x: reshaped(result, x.shape) for x, result in zip(outputs, results)}
    copies: dict[Var, Var] = {}
    for var in group:
        copies[var] = replace(var, inputs=tuple(copies.get(x) or new.get(x, x) for x in var.inputs))
    return copies


def loop_operation(call: ScanCall, operands: list[Var], types: list[Type]) -> list[Var]:
    """The results of a loop from `as_loop`, which have these types."""
    count = len(types) + len(call.program.saved)
    loop = Var(Type((count,), np.dtype(object)), LOOP, tuple(operands), {"call": call})
    return [Var(type, OUTPUT, (loop,), {"number": n}) for n, type in enumerate(types)]


def as_loop(
    operations: Sequence[Var],
    sequences: Sequence[Var],
    shared: Sequence[Var],
    outputs: Sequence[Var],
    facts: Facts,
    steps: int = 1,
) -> tuple[ScanCall, list[Var]]:
    """These operations as a step with no state, and its operands after the `sequences`."""
    own: dict[Var, Var] = {x: Var(x.type, name=x.name) for x in sequences}
    for x in shared:
        # The transpose of a weight goes inside the step, so that the program knows its layout.
        source = x.inputs[0] if x.primitive is ops.TRANSPOSE else x
        if x is not source and source not in sequences:
            weight = own.setdefault(source, Var(source.type, name=source.name))
            own[x] = replace(x, inputs=(weight,))
        else:
            own.setdefault(x, Var(x.type, name=x.name))
    operands = [*own][len(sequences) :]
    for var in operations:
        own[var] = replace(var, inputs=tuple(own[x] for x in var.inputs))

    def part(variables: Sequence[Var]) -> Vars:
        return tuple(own[x] for x in variables)

    captured = tuple(x for x in part(operands) if not x.primitive)
    step = Loop(captured, part(sequences), (), (), part(outputs))
    trace = Trace(step, tuple(own.values()), part(operands), frozenset(), (), Scope(run=RUN), ())
    needs_grad = not facts.requiring.isdisjoint(outputs)
    program, sizes = program_from(trace, {copy: x for x, copy in own.items()}, needs_grad, facts)
    return ScanCall(trace, program, sizes, RUN, range(steps)), operands


def program_from(
    trace: Trace, stands_for: Mapping[Var, Var], needs_grad: bool, facts: Facts
) -> tuple[Program, Sizes]:
    """The program for a step that a pass has made.

    `stands_for` maps the step's operands to the function's variables, which the `facts` describe.
    """
    nodes = {}
    for var in trace.variables:
        outer = stands_for.get(var, var)
        tensor = facts.weights.get(outer) if outer.type == var.type else None
        nodes[var] = Node(var.type, requires_grad=outer in facts.requiring, tensor=tensor)
    return program_for(trace, nodes, facts.backend, needs_grad)
