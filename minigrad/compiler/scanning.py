"""Compiling a scan.

The first step runs as written, while a tracer records its operations and a guard watches all that
it can reach. If it read no value that changes with time, and changed nothing, then every later step
would do the same, and a program runs them all. Otherwise the explicit graph goes on from that first
step, so no effect of the step happens twice.

A Python loop or a scan inside the step is unrolled, so the build takes longer in proportion.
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
    """The stacked outputs and the last state, as `unroll` gives them, but from a compiled program.

    `body` is the user's step on flat lists, and `step` holds the user's objects for the guard.
    """
    steps = all_steps(xs, run)

    # The first few steps may differ from the rest, as when one fills a cache, or a float32 state
    # meets float64 inputs. So steps are traced until one changes nothing. A new dtype may spread to
    # only one more member of the state at each step, which bounds the number of tries.
    outputs: list[Tensors] = []
    for done, t in enumerate(steps):
        guard = Guard(step)
        tracer = Tracer(body, guard)
        ys, after = take_steps(tracer.step, xs, state, run, [t])
        obstacle = tracer.obstacle or guard.obstacle
        change = obstacle or _change(guard, state, after)
        tracer.report_to_outer(is_compiled=not change)
        if not change:
            if results := _run_compiled(tracer, xs, state, run, steps[done:], backend):
                later, state = results
                if outputs:
                    later = _joined(stacked(outputs, run), later, run)
                return later, state
        elif not obstacle and done <= len(state):
            outputs, state = outputs + ys, after
            continue
        else:
            decline("step", change, backend, tracer.has_opaque_primitive)

        # The remaining steps run as written. A function around this scan cannot be compiled either,
        # but needs no warning of its own.
        listener().on_unrepeatable()
        rest, state = take_steps(body, xs, after, run, steps[done + 1 :])
        outputs += ys + rest
        break
    return stacked(outputs, run), state


def _run_compiled(
    tracer: Tracer, xs: Tensors, state: Tensors, run: Run, steps: range, backend: Backend
) -> tuple[Tensors, Tensors] | None:
    """Run these steps, of which the first was traced. None if a bad value stopped the program."""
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
    """What the step changed that could make the next step differ, in words; or None."""
    if what := guard.change() or guard.changed_weight():
        return f"changes {what}. Pass what changes as an input or a state"
    if any(old.dtype != new.dtype for old, new in zip(before, after)):
        return "changes its state's dtype every time. Keep to one"
    return None


def _joined(earlier: Tensors, later: Tensors, run: Run) -> Tensors:
    return [ops.concatenate(pair[::-1] if run.reverse else pair) for pair in zip(earlier, later)]
