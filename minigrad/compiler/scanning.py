"""A whole compiled scan as one node of the graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd.context import Run, context
from ..autograd.graph import Node, record, topological
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor, as_tensor
from .program import Program, program_for
from .replay import Unroll, replay
from .symbol import UNCOMPILED, CompileError
from .tracing import Body, Tensors, Trace

CHECKED_STEPS = 10_000  # the longest look at a step function; it takes under a second


class Gradients(dict[int, np.ndarray]):
    """The gradient of a scan's node: those of its outputs, by number. It passes for a scalar."""

    shape, dtype = (), np.dtype(np.float64)

    def __add__(self, other: Gradients) -> Gradients:
        return Gradients(self | other)  # each output is one node, so it reports once


@dataclass(eq=False)
class Recording:
    """One run of a program: all that its backward pass and its replay need."""

    program: Program
    trace: Trace
    unroll: Unroll
    saved: dict[int, np.ndarray]
    explicit: list[Node] | None = None


def compiled_scan(
    body: Body, xs: Tensors, state: Tensors, run: Run, backend: str, unroll: Unroll, author: Any
) -> tuple[Tensors, Tensors]:
    """What `unroll(body, xs, state, run)` gives, from a compiled program.

    The step is traced on every call, so nothing that it reads can go stale. `author` tells step
    functions apart.
    """
    inputs, steps = [x.node for x in xs], len(xs[0])
    trace = _trace(body, inputs, state, run)
    needs_grad = context.recording and any(node.requires_grad for node in trace.nodes)
    program = program_for(trace, backend, needs_grad)

    trace = _check_repeats(body, trace, program, author, steps)

    fixed = [trace.nodes[position] for position in program.fixed]
    weights, series, start = ([x.value for x in part] for part in (fixed, inputs, trace.state))
    count = len(trace.ys)
    stacked, final, _ = program.forward.run(weights, series, start, steps, run.reverse)

    scan = record(_scan, (*inputs, *trace.state, *fixed), {}, np.zeros(()))
    if scan.inputs:
        saved = dict(zip(program.saved, stacked[count:]))
        scan.params["recording"] = Recording(program, trace, unroll, saved)
    outputs = []
    for number, value in enumerate(stacked[:count] + final):
        node = record(_output, (scan,), {"number": number, "program": program}, value)
        node.inputs = node.inputs if scan.inputs else ()
        outputs.append(Tensor.of(node))
    return outputs[:count], outputs[count:]


def _trace(body: Body, inputs: list[Node], state: Tensors, run: Run) -> Trace:
    """Trace the step, from a state that has the dtypes which the step returns."""
    for attempt in range(2 * len(state) + 1):
        trace = Trace(body, inputs, [each.node for each in state], run, -attempt)
        dtypes = [trace.nodes[position].value.dtype for position in trace.next]
        if dtypes == [each.dtype for each in state]:
            return trace
        state = [as_tensor(each, dtype) for each, dtype in zip(state, dtypes)]
    raise CompileError(f"The state's dtype changes at every step. Keep to one, or {UNCOMPILED}.")


def _check_repeats(body: Body, trace: Trace, program: Program, author: Any, steps: int) -> Trace:
    """Refuse a step that changes with time, by tracing it again. Return the latest trace.

    Some steps change only late, so a function that is new to the program is traced for every step,
    and again when the sequences outgrow that. Otherwise one more trace is enough, and only when the
    step's constants are not those of last time.
    """
    seen, constants = program.checked.get(author, (0, None))
    now = trace.constants()
    if seen < min(steps, CHECKED_STEPS):
        seen = traces = min(max(steps, 2 * seen), CHECKED_STEPS)
    else:
        traces = 1 if now == constants else min(steps, 2)
    for step in range(1, traces):
        trace, earlier = Trace(body, trace.xs, trace.state, trace.run, step), trace
        earlier.check_repeated_by(trace)
    if steps > 1:
        program.checked[author] = seen, now
    return trace


def _backward(grads: Gradients, out: Any, *inputs: np.ndarray, recording: Recording) -> list[Any]:
    trace, program = recording.trace, recording.program
    loop, wiring = program.backward(trace, frozenset(grads))
    count = len(trace.ys)
    state = []
    for number in wiring.states:
        grad, start = grads.get(count + number), trace.state[number].value
        state.append(np.zeros(start.shape, start.dtype) if grad is None else grad)
    by_step, by_state, by_fixed = loop.run(
        [trace.nodes[position].value for position in wiring.fixed],
        [recording.saved[position] for position in wiring.saved] + [grads[y] for y in wiring.ys],
        state,
        len(inputs[0]),
        not trace.run.reverse,
    )
    shares = dict(zip(wiring.xs + wiring.captured, by_step + by_fixed))
    shares |= {len(trace.xs) + number: grad for number, grad in zip(wiring.states, by_state)}
    return [
        shares.get(position)
        for position in (*range(len(inputs) - len(program.fixed)), *program.fixed)
    ]


def _expand(output: Node) -> Node:
    (scan,) = output.inputs
    recording = scan.params["recording"]
    if recording.explicit is None:
        recording.explicit = replay(recording.trace, recording.unroll, scan.serial)
    return recording.explicit[output.params["number"]]


def _never_called(*args: Any, **params: Any) -> Any:
    raise NotImplementedError("compiled_scan computes these values itself")


_scan = Primitive("compiled_scan", _never_called, joint_rule=_backward)
_output = Primitive(
    "scan_output",
    _never_called,
    (lambda g, y, scan, number, program: Gradients({number: g}),),
    expand=_expand,
)


def programs(tensor: Tensor) -> list[Program]:
    """The programs that ran to compute `tensor`, in order: one for each compiled scan."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"programs takes a loss or a layer's outputs; got {type(tensor).__name__}.")
    outputs = [node for node in topological(tensor.node) if node.primitive is _output]
    return list({node.inputs or node: node.params["program"] for node in outputs}.values())
