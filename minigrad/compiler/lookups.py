"""A pass that computes a scan's input product once for each entry of a small vocabulary.

If the inputs are `table[ids]`, and the step only multiplies them by weights, then it can look up
`(table @ W)[ids]` instead. That is less work if there are more ids than the table has rows.
"""

from __future__ import annotations

from dataclasses import replace

from ..autograd import ops
from ..autograd.ops.indexing import ROWS
from ..tracing.ir import Type, Var, Vars, operation, rewritten
from ..tracing.loops import LOOP
from ..tracing.tracer import Trace
from .regions import Facts, program_from
from .scan_call import ScanCall

# The largest vocabulary for which this is done. A training batch usually has more tokens. The
# batch's real size is not consulted, since a new length could then need another build.
SMALL = 128
BATCH_FIRST = {"axes": (1, 0, 2)}


def with_lookups(operations: Vars, cuts: set[Var], facts: Facts) -> dict[Var, Var]:
    """A replacement for each operation. Gradients must still come to the `cuts`."""

    def rule(old: Var, inputs: Vars) -> Var | None:
        if old.primitive is not LOOP or old not in facts.requiring:
            return None
        call, x = old.params["call"], old.inputs[0]
        lookup, trace = _lookup(inputs[0]), call.trace
        if not lookup or len(call.steps) != x.shape[0] or not cuts.isdisjoint([x, *x.inputs]):
            return None
        users = [var for var in trace.variables if trace.xs[0] in var.inputs]
        is_only_multiplied = all(_is_input_product(var, trace) for var in users)
        if not users or not is_only_multiplied or trace.xs[0] in trace.step.outputs:
            return None
        return _looking_up(old, inputs, *lookup, users, facts)

    return rewritten(operations, rule)


def _lookup(x: Var) -> tuple[Var, Var] | None:
    """The table and the ids, if these are a sequence's embeddings from a small table."""
    if not x.is_recorded:
        return None
    if x.primitive is ops.TRANSPOSE and x.params == BATCH_FIRST:
        found = _lookup(x.inputs[0])
        return found and (found[0], operation(ops.TRANSPOSE, found[1], axes=(1, 0)))
    if x.primitive is ops.INDEX and x.params["key"] == ROWS:
        table, ids = x.inputs
        if len(table.shape) == len(ids.shape) == 2 and table.shape[0] <= SMALL:
            return table, ids
    return None


def _is_input_product(var: Var, trace: Trace) -> bool:
    if var.primitive not in (ops.AFFINE, ops.MATMUL) or not var.is_recorded:
        return False
    x, *weights = var.inputs
    return x is trace.xs[0] and len(weights[0].shape) == 2 and set(weights) <= set(trace.invariant)


def _looking_up(
    loop: Var, inputs: Vars, table: Var, ids: Var, products: list[Var], facts: Facts
) -> Var:
    """The loop with ids for its first input, and with a new operand for each of the products."""
    call: ScanCall = loop.params["call"]
    trace, step = call.trace, call.trace.step
    operands = dict(zip(trace.xs + step.state + trace.invariant, inputs))
    traced = dict(zip(operands, loop.inputs))  # `facts` knows the operands by these variables.
    tables: dict[Var, Var] = {}  # for each product, the step's variable for `table @ W`
    for var in products:
        tables[var] = Var(Type((table.shape[0], var.shape[1]), var.dtype))
        weights = (operands[x] for x in var.inputs[1:])
        operands[tables[var]] = replace(var, type=tables[var].type, inputs=(table, *weights))
        sources = [traced[x] for x in var.inputs if traced[x] in facts.requiring]
        traced[tables[var]] = sources[0] if sources else tables[var]
    token = Var(Type(ids.shape[1:], ids.dtype), name="ids")

    def rule(old: Var, inputs: Vars) -> Var | None:
        if old not in tables:
            return None
        return replace(old, primitive=ops.INDEX, inputs=(tables[old], token), params={"key": ROWS})

    new = rewritten([var for var in trace.variables if var.primitive], rule) | {trace.xs[0]: token}

    def part(variables: Vars) -> Vars:
        return tuple(new.get(var, var) for var in variables)

    added = tuple(tables.values())
    ends = (step.fixed + added, step.sequences, step.state, step.next, step.stacked)
    fixed, sequences, state, next_state, stacked = map(part, ends)
    new_trace = replace(
        trace,
        step=replace(
            step, fixed=fixed, sequences=sequences, state=state, next=next_state, stacked=stacked
        ),
        variables=added + part(trace.variables),
        invariant=part(trace.invariant) + added,
        draws=part(trace.draws),
    )
    stands_for = {new.get(var, var): x for var, x in traced.items() if var is not trace.xs[0]}
    program, sizes = program_from(new_trace, stands_for, True, facts)

    call = replace(call, trace=new_trace, program=program, sizes=sizes)
    count = len(step.outputs) + len(program.saved if call.is_one_segment else step.state)
    draws = inputs[len(operands) - len(added) :]
    return replace(
        loop,
        type=Type((count,), loop.dtype),
        inputs=(ids, *list(operands.values())[1:], *draws),
        params={"call": call},
    )
