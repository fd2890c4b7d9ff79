"""Skipping the trace of a layer's step, when that is sure to do what it did at the last call.

It is sure to if the guard sees no change but in the values of weights, and the step read none of
those values in Python.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd.core import Node, mode
from ..autograd.provenance import Run
from ..autograd.tensor import Tensor
from ..backends import Backend
from ..recurrence.unrolling import Tensors, all_steps
from ..tracing.ir import Var
from ..tracing.replay import node_for
from ..tracing.sizes import Sizes
from ..tracing.tracer import Trace
from . import native
from .guard import Guard, Unwatched
from .program import Program
from .scan_call import ScanCall


@dataclass(frozen=True)
class _Known:
    """It holds no input and no weight's values, so it keeps no graph alive."""

    signature: Any
    guard: Guard
    trace: Trace
    program: Program
    sizes: Sizes
    weights: dict[Var, Tensor]  # the captured values that are looked up again at each call
    unchanged: dict[Var, Node]  # the other captured values


class LastTraces(Unwatched):
    """What the compiler keeps on a layer, by the numbers of its cells. A copy starts afresh."""

    def __init__(self) -> None:
        self.by_number: dict[int, LastTrace] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LastTraces, ()


def last_trace(layer: object, number: int) -> LastTrace:
    kept = vars(layer).get("_mg_traces") or vars(layer).setdefault("_mg_traces", LastTraces())
    return kept.by_number.get(number) or kept.by_number.setdefault(number, LastTrace())


class LastTrace:
    _known: _Known | None = None

    def keep(self, step: Any, call: ScanCall, guard: Guard, backend: Backend) -> None:
        """Remember a trace, if all that it captured can be found again."""
        self._known, trace = None, call.trace
        by_node = {node: tensor for tensor, node in guard.weights.items()}
        are_tied_for_now = len(by_node) < len(guard.weights)  # as `functional_call` may do
        if trace.draws or are_tied_for_now or not guard.can_serve_later_calls():
            return
        weights, unchanged = {}, {}
        for var in trace.step.fixed:
            node = call.operands[var]
            if node in by_node:
                weights[var] = by_node[node]
            elif var in trace.constants or node in guard.tensors.values():
                unchanged[var] = node
            else:  # It is made for each call, as a locked dropout mask is.
                return
        guard.forget_weights_values()
        inputs = [call.operands[var] for var in trace.xs + trace.step.state]
        signature = _signature(step, inputs, len(trace.xs), guard, backend)
        self._known = _Known(signature, guard, trace, call.program, call.sizes, weights, unchanged)

    def recall(
        self, step: Any, xs: Tensors, state: Tensors, run: Run, backend: Backend
    ) -> ScanCall | None:
        """The call that tracing the step now would lead to, if that is certain."""
        known, inputs = self._known, [each.node for each in xs + state]
        if not known or known.signature != _signature(step, inputs, len(xs), known.guard, backend):
            return None
        if known.guard.change():
            return None
        nodes = known.unchanged | {var: weight.node for var, weight in known.weights.items()}
        for var in known.trace.invariant:
            if var.primitive:  # Work on weights alone is done again at each call.
                with np.errstate(all="ignore"):
                    nodes[var] = node_for(var, nodes, var.scope)
        steps = all_steps(xs, run)
        return ScanCall(known.trace, known.program, known.sizes, run, steps, xs, state, nodes)


def _signature(step: Any, inputs: list[Node], count: int, guard: Guard, backend: Backend) -> Any:
    """All that a trace depends on, beside what the guard watches. `count` inputs have time."""
    others = inputs[count:] + [weight.node for weight in guard.weights]
    return (
        (step, mode.recording, backend, backend == "numpy" or native.settings()),
        [(x.value.shape[1:], x.value.dtype, x.requires_grad) for x in inputs[:count]],
        [(x.value.shape, x.value.dtype, x.requires_grad) for x in others],
    )
