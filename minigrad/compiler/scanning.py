"""Compiling a scan. What the guard cannot vouch for runs as written.

The first step of a scan runs as written, while a tracer notes what it does. If every later step is
sure to do the same, a program runs them all. If not, the explicit graph goes on from that first
step, so no effect of the step happens twice.
"""

from __future__ import annotations

from ..autograd import ops
from ..autograd.core import mode
from ..autograd.listening import listener
from ..autograd.provenance import Run
from ..backends import Backend
from ..recurrence.unrolling import Body, Tensors, all_steps, stacked, take_steps
from ..tracing.tracer import Tracer
from .declining import FAILURES, decline
from .draws import Draws
from .guard import Guard
from .program import program_for
from .scan_call import ScanCall


def compiled_scan(
    step: tuple[object, ...],
    body: Body,
    xs: Tensors,
    state: Tensors,
    run: Run,
    backend: Backend,
) -> tuple[Tensors, Tensors]:
    """What `unroll` gives for all the steps.

    `body` is the user's step on flat lists, and `step` holds the user's objects for the guard.
    """
    steps = all_steps(xs, run)

    # The first few steps may be unlike the rest: one fills a cache, or zeros of float32 meet
    # inputs of float64. Such a change can take a step to reach each member of the state.
    outputs: list[Tensors] = []
    for done, t in enumerate(steps):
        guard = Guard(step)
        tracer = Tracer(body, guard)
        ys, after = take_steps(tracer.step, xs, state, run, [t])
        obstacle = tracer.obstacle or guard.obstacle
        change = obstacle or _change(guard, state, after)
        tracer.hand_over(is_compiled=not change)
        if not change:
            if results := _run_compiled(tracer, xs, state, run, steps[done:], backend):
                later, state = results
                return _joined(stacked(outputs, run), later, run) if outputs else later, state
        elif not obstacle and done <= len(state):
            outputs, state = outputs + ys, after
            continue
        else:
            decline("step", change, backend, tracer.has_opaque_primitive)

        listener().on_unrepeatable()  # The function around this scan has nothing more to say.
        rest, state = take_steps(body, xs, after, run, steps[done + 1 :])
        outputs += ys + rest
        break
    return stacked(outputs, run), state


def _run_compiled(
    tracer: Tracer, xs: Tensors, state: Tensors, run: Run, steps: range, backend: Backend
) -> tuple[Tensors, Tensors] | None:
    """The results of these steps, of which the first was traced. None for bad values."""
    trace, nodes = tracer.trace(), tracer.nodes
    needs_grad = mode.recording and any(node.requires_grad for node in nodes.values())
    program, sizes = program_for(trace, nodes, backend, needs_grad)
    first_draws = {var: nodes[var].value for var in trace.draws}
    draws = Draws(first_draws, len(steps), run.reverse) if first_draws else None
    call = ScanCall(trace, program, sizes, run, steps, draws)
    operands = [x.node for x in xs + state] + [nodes[var] for var in trace.invariant]
    try:
        return call.on_graph(tuple(operands), tuple(nodes[var] for var in trace.draws))
    except FAILURES:
        if draws:
            draws.take_back()
        return None


def _change(guard: Guard, before: Tensors, after: Tensors) -> str | None:
    """What a step changed, so that the next one may do something else."""
    if what := guard.change() or guard.changed_weight():
        return f"changes {what}. Pass what changes as an input or a state"
    if any(old.dtype != new.dtype for old, new in zip(before, after)):
        return "changes its state's dtype every time. Keep to one"
    return None


def _joined(earlier: Tensors, later: Tensors, run: Run) -> Tensors:
    return [ops.concatenate(pair[::-1] if run.reverse else pair) for pair in zip(earlier, later)]
