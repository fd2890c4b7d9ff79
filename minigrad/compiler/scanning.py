"""The way into the compiler: trace a step, see that the trace stands for every step, and run it."""

from __future__ import annotations

import warnings

from ..autograd import ops
from ..autograd.creation import DRAW
from ..autograd.mode import mode
from ..autograd.provenance import Run, here
from ..autograd.unrolling import Body, Tensors, all_steps, unroll
from .node import run_program
from .program import Backend, program_for
from .purity import Snapshot
from .remembering import LastTrace
from .replay import replayed
from .symbol import UNCOMPILED, CompileError
from .tracing import Trace


def compiled_scan(
    step: object,
    body: Body,
    xs: Tensors,
    state: Tensors,
    run: Run,
    backend: Backend,
    last: LastTrace | None,
) -> tuple[Tensors, Tensors]:
    """What `unroll` gives for all the steps. `body` is the user's step, on flat lists, and
    `step` is all of the user's that it can reach.

    The step is traced on every call, so that nothing goes stale, unless the `last` trace holds.
    """
    steps = all_steps(xs, run)
    if last and (known := last.recall(xs, state, run, steps[0], backend)):
        return run_program(*known, steps)
    pieces, dtypes = list[Tensors](), [[each.dtype for each in state]]
    while steps:
        before = Snapshot(step)
        trace = Trace(body, [x.node for x in xs], [each.node for each in state], run, steps[0])
        for each, traced in zip(state, trace.nodes[len(xs) :]) if pieces else ():
            each.node.name = traced.name  # as a replay would, which must change no node
        dtypes.append([trace.nodes[position].value.dtype for position in trace.next])
        if dtypes[-1] == dtypes[-2]:
            ys, state = _repeat(
                trace, before, body, xs, state, steps, backend, None if pieces else last
            )
            steps = range(0)
        elif dtypes[-1] in dtypes[:-1]:
            raise CompileError(
                f"The state's dtype changes at every step. Keep to one, or {UNCOMPILED}."
            )
        else:  # as when zeros of float32 meet inputs of float64: this step is unlike the others
            ys, state = unroll(_as_traced(trace), xs, state, run, steps[:1])
            steps = steps[1:]
        pieces.append(ys)
    if len(pieces) > 1:
        ys = [ops.concatenate(each[::-1] if run.reverse else each) for each in zip(*pieces)]
    return ys, state


def _repeat(
    trace: Trace,
    before: Snapshot,
    body: Body,
    xs: Tensors,
    state: Tensors,
    steps: range,
    backend: Backend,
    last: LastTrace | None,
) -> tuple[Tensors, Tensors]:
    """Do at all of `steps` what was traced at the first, if the step would have."""
    is_pure = len(steps) == 1 or before.still_holds()
    needs_grad = mode.recording and any(node.requires_grad for node in trace.nodes)
    program, sizes = program_for(trace, backend, needs_grad)
    if last:
        last.keep(trace, before, backend, program, sizes)
    # A primitive or a setting that the step makes, such as a `ctx`, is another one at each step.
    own = [each for each in trace.callees.values() if each.primitive is not DRAW]
    used = [x for each in own for x in (each.primitive, *each.params.values())]
    is_apart = len(steps) == 1 or (is_pure and all(map(before.has, used)))
    if not is_apart and not all(each.still_holds() for each in trace.code_before):
        # The step and its primitives may share state, so they must take turns as they were written.
        _warn_if_long(steps, "runs uncompiled, since both it and a primitive of yours keep state")
        first = _as_traced(trace)

        def in_turn(x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
            return first(x, state) if here.scope.step == trace.step else body(x, state)

        return unroll(in_turn, xs, state, trace.run, steps)
    if not is_pure:
        _warn_if_long(steps, f"is traced at every step, since it {before.doubt}")
        for t in steps[1:]:
            trace.check_repeated_by(Trace(body, trace.xs, trace.state, trace.run, t, trace))

    results = run_program(program, sizes, trace, steps)
    relied_on = [before] if is_pure else []
    relied_on += [] if is_apart else trace.code_before
    if own and len(steps) > 1 and not all(each.still_holds() for each in relied_on):
        raise CompileError(
            "A primitive of yours changed something that the rest of the step can read, which a "
            f"compiled step reads only once. Pass that on as a state, or {UNCOMPILED}."
        )
    return results


def _warn_if_long(steps: range, how: str) -> None:
    if len(steps) > 10:
        message = f"This compiled step is slow: it {how}. Keep that out of its reach."
        warnings.warn(message, stacklevel=6)


def _as_traced(trace: Trace) -> Body:
    results = {at: each.result for at, each in trace.callees.items() if each.result is not None}
    return replayed(trace, lambda t: results)
