"""Skipping the trace of a step that is sure to do what it did at the last call.

It is sure to if it is pure, if nothing that it can reach has changed but the values of weights, and
if it read none of those values in Python.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..autograd.graph import Node
from ..autograd.mode import mode
from ..autograd.provenance import Run
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, record
from ..autograd.unrolling import Tensors
from . import native
from .program import Backend, Program
from .purity import Snapshot, Unwatched, Watch
from .sizes import Sizes
from .symbol import symbol_for
from .tracing import Trace


@dataclass(frozen=True)
class _Known:
    signature: Any
    watch: Watch
    trace: Trace  # with no weight and no input in it, so that it keeps no graph alive
    weights: dict[int, Tensor]  # by their positions in the trace
    program: Program
    sizes: Sizes


class LastTraces(Unwatched):
    """What a layer keeps for its cells. A copy of the layer starts afresh."""

    def __init__(self) -> None:
        self._by_number: dict[int, LastTrace] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LastTraces, ()

    def of(self, number: int, cell: object) -> LastTrace:
        last = self._by_number.get(number)
        if not last or last.cell is not cell:
            last = self._by_number[number] = LastTrace(cell)
        return last


class LastTrace:
    def __init__(self, cell: object) -> None:
        self.cell = cell
        self._known: _Known | None = None

    def keep(
        self, trace: Trace, before: Snapshot, backend: Backend, program: Program, sizes: Sizes
    ) -> None:
        """Remember a trace, if all that it used from outside can be found again."""
        self._known = None
        if trace.callees or trace.has_read_values or not (watch := before.watch()):
            return
        by_node, weights, nodes = {each.node: each for each in watch.weights}, {}, []
        if len(by_node) < len(watch.weights):  # two stand for one tensor now, and may not later
            return
        for position, node in enumerate(trace.nodes):
            if position in trace.operations:
                if node.scope.run is not trace.run:  # a loop within the step
                    return
            elif node in by_node:
                weights[position] = by_node[node]
            elif position in trace.outside:
                if not (position in trace.constants or watch.holds(node)):  # as with a dropout mask
                    return
                nodes.append(node)
                continue
            symbol = symbol_for(node.value.shape, node.value.dtype)
            nodes.append(Node(symbol, None, (), {}, node.requires_grad, node.scope, node.name))
        signature, bare = _signature(trace.xs, trace.state, watch, backend), copy.copy(trace)
        bare.forget_values(nodes)
        self._known = _Known(signature, watch, bare, weights, program, sizes)

    def recall(
        self, xs: Tensors, state: Tensors, run: Run, step: int, backend: Backend
    ) -> tuple[Program, Sizes, Trace] | None:
        """What tracing the step now would give, if that is certain."""
        known, inputs, before = self._known, [x.node for x in xs], [x.node for x in state]
        if not known or known.signature != _signature(inputs, before, known.watch, backend):
            return None
        if not known.watch.still_holds():
            return None
        trace = copy.copy(known.trace)
        trace.xs, trace.state, trace.run, trace.step = inputs, before, run, step
        nodes = trace.nodes = list(trace.nodes)
        for position in trace.outside:
            if position in known.weights:
                nodes[position] = known.weights[position].node
            elif position in trace.operations:  # work on weights alone is done at each call
                primitive, operands, params, recording = trace.operations[position]
                given, old = tuple(nodes[each] for each in operands), nodes[position]
                value = np.asarray(primitive.forward(*[x.value for x in given], **params))
                with Setting(mode, "recording", recording):
                    made = record(primitive, given, params, value)
                nodes[position] = replace(made, scope=old.scope, name=old.name)
        trace.outside = {position: nodes[position] for position in trace.outside}
        return known.program, known.sizes, trace


def _signature(xs: list[Node], state: list[Node], watch: Watch, backend: Backend) -> Any:
    """All that a trace depends on, beside what the watch is on."""
    nodes = state + [each.node for each in watch.weights]
    return (
        (mode.recording, backend, backend == "numpy" or native.settings()),
        [(type(x.value), x.value.shape[1:], x.value.dtype, x.requires_grad) for x in xs],
        [(type(x.value), x.value.shape, x.value.dtype, x.requires_grad) for x in nodes],
    )
