"""The way into the compiler. It has one rule: what the guard cannot vouch for runs as written.

The first step of a scan runs as written, while a tracer notes what it does. If every later step is
sure to do the same, a program runs them all. If not, the explicit graph goes on from that first
step, so no effect of the step happens twice.
"""

from __future__ import annotations

import inspect
import warnings

from ..autograd import ops
from ..autograd.core import mode
from ..autograd.provenance import Run
from ..backends import Backend, CompileError
from ..recurrence.unrolling import Body, Tensors, all_steps, stacked, take_steps
from ..tracing.tracer import Tracer
from .guard import Guard
from .program import program_for
from .remembering import last_trace
from .scan_call import ScanCall


def compiled_scan(
    step: tuple[object, ...],
    body: Body,
    xs: Tensors,
    state: Tensors,
    run: Run,
    backend: Backend,
    layer: tuple[object, int] | None,
) -> tuple[Tensors, Tensors]:
    """What `unroll` gives for all the steps.

    `body` is the user's step on flat lists, and `step` is all of the user's that it can reach. If
    the scan is a layer's, `layer` has that and its cell's number, and keeps the trace for later.
    """
    steps = all_steps(xs, run)
    last = last_trace(*layer) if layer else None
    if last and (call := last.recall(step, xs, state, run, backend)):
        return call.run_on_graph()

    # The first few steps may be unlike the rest: one fills a cache, or zeros of float32 meet
    # inputs of float64. Such a change can take a step to reach each member of the state.
    outputs: list[Tensors] = []
    for done, t in enumerate(steps):
        guard = Guard(step)
        tracer = Tracer(body, on_call=guard.add)
        ys, after = take_steps(tracer.step, xs, state, run, [t])
        obstacle = tracer.obstacle or guard.obstacle
        change = obstacle or _change(guard, state, after)
        if not change:
            trace = tracer.trace()
            needs_grad = mode.recording and any(x.requires_grad for x in tracer.nodes.values())
            program, sizes = program_for(trace, tracer.nodes, backend, needs_grad)
            call = ScanCall(trace, program, sizes, run, steps[done:], xs, state, tracer.nodes)
            if last and not done and not tracer.has_read_invariants:
                last.keep(step, call, guard, backend)
            later, state = call.run_on_graph()
            return _joined(stacked(outputs, run), later, run) if outputs else later, state

        outputs, state = outputs + ys, after
        if obstacle or done > len(state):
            _decline(change, backend, tracer.has_opaque_primitive)
            ys, state = take_steps(body, xs, state, run, steps[done + 1 :])
            outputs += ys
            break
    return stacked(outputs, run), state


def _change(guard: Guard, before: Tensors, after: Tensors) -> str | None:
    """What a step changed, so that the next one may do something else."""
    if what := guard.change():
        return f"changes {what}. Pass what changes as an input or a state"
    if any(old.dtype != new.dtype for old, new in zip(before, after)):
        return "changes its state's dtype every time. Keep to one"
    return None


def _joined(earlier: Tensors, later: Tensors, run: Run) -> Tensors:
    return [ops.concatenate(pair[::-1] if run.reverse else pair) for pair in zip(earlier, later)]


def _decline(cause: str, backend: Backend, has_opaque_primitive: bool) -> None:
    """Say why a step runs as written, or raise if the backend that was asked for does not let it.

    Users' primitives are NumPy code, so for them the explicit graph is what "numpy" asks for.
    """
    if backend == "native" or (backend == "numpy" and not has_opaque_primitive):
        raise CompileError(
            f"This step cannot be compiled, since it {cause}. Or let it run as written, with "
            "backend='auto' or None, as in layer.compile(None)."
        )
    message = f"This step runs as written, on the explicit graph, since it {cause}."
    warnings.warn(message, stacklevel=_frames_to_the_user())


def _frames_to_the_user() -> int:
    """Python shows a warning once for each line, so it should be a line of the user's."""
    frame, count = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "minigrad":
        frame, count = frame.f_back, count + 1
    return count
