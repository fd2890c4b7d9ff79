"""Making the nodes of an explicit graph from a trace, without running users' code again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd.core import Node, Scope, mode, record
from ..autograd.provenance import Run
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..recurrence.unrolling import Tensors, unroll
from .ir import Var
from .tracer import Trace


def node_for(var: Var, nodes: Mapping[Var, Node], scope: Scope, value: Any = None) -> Node:
    """Record a traced operation again, on the `nodes` of its operands.

    The result is computed unless its `value` is given.
    """
    assert var.primitive
    inputs, params = tuple([nodes[x] for x in var.inputs]), dict(var.params)
    if value is None:
        value = np.asarray(var.primitive.forward(*[x.value for x in inputs], **params))
    outer = mode.recording, mode.scope
    try:
        mode.recording, mode.scope = var.is_recorded, scope
        node = record(var.primitive, inputs, params, value)
    finally:
        mode.recording, mode.scope = outer
    node.name = var.name
    return node


def explicit_steps(
    trace: Trace,
    operands: Mapping[Var, Node],
    known: Callable[[int], Mapping[Var, np.ndarray]],
    run: Run,
    steps: Sequence[int],
) -> list[Node]:
    """Build the explicit graph of these steps. Return the nodes of the outputs and the last state.

    `operands` has the nodes of the whole sequences, the initial state and the invariant values.
    `known(t)` gives the values at step `t` that are to be used instead of being computed again.
    """
    invariant_values = {var: operands[var].value for var in trace.invariant}

    @np.errstate(all="ignore")
    def body(xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        assert mode.scope.step is not None
        move = ScopeMover(trace.scope, mode.scope)
        values = {**invariant_values, **known(mode.scope.step)}
        nodes = {var: each.node for var, each in zip(trace.xs + trace.step.state, xs + state)}
        for var in trace.variables:
            if var in nodes:
                nodes[var].name = var.name
            elif var.primitive:
                nodes[var] = node_for(var, nodes, move(var.scope), values.get(var))
            elif var in trace.constants:  # Each step of an explicit graph makes its own.
                nodes[var] = replace(operands[var])
            else:
                nodes[var] = operands[var]
        move.renumber({old: nodes[var].serial for old, var in zip(trace.serials, trace.variables)})
        ys = [Tensor.of(nodes[var]) for var in trace.step.stacked]
        return ys, [Tensor.of(nodes[var]) for var in trace.step.next]

    xs = [Tensor.of(operands[var]) for var in trace.xs]
    state = [Tensor.of(operands[var]) for var in trace.step.state]
    with Setting(mode, "recording", True), Setting(mode, "tracer", None):
        ys, state = unroll(body, xs, state, run, steps)
    return [each.node for each in ys + state]


class ScopeMover:
    """Translates the scopes in a trace to those of the step or call that is being replayed.

    Each module call and inner run is copied, since pictures tell them apart by identity.
    """

    def __init__(self, traced: Scope, step: Scope, flags: Mapping[int, Any] | None = None) -> None:
        """`flags` has new arrays for the runs' masks and restarts, by the old arrays' ids."""
        self.traced, self.step, self.flags = traced, step, flags or {}
        self.copies: dict[Any, Any] = {None: None}

    def __call__(self, scope: Scope) -> Scope:
        inner = scope.modules[len(self.traced.modules) :]
        modules = (*self.step.modules, *map(self._copy, inner))
        moved = scope._replace(modules=modules, function=self._copy(scope.function))
        if scope.run is self.traced.run:
            return moved._replace(run=self.step.run, step=self.step.step)
        return moved._replace(run=self._copy(scope.run))

    def _copy(self, original: Any) -> Any:
        """This step's own copy of a `Call` or a `Run`."""
        if original not in self.copies:
            if isinstance(original, Run):
                mask, restarts = (
                    self.flags.get(id(x), x) for x in (original.mask, original.restarts)
                )
                outer = self(original.outer)
                self.copies[original] = replace(
                    original, outer=outer, mask=mask, restarts=restarts, serials={}
                )
            else:
                self.copies[original] = replace(original)
        return self.copies[original]

    def renumber(self, serials: dict[int, int]) -> None:
        """Tell each inner run the new serials of its states and inputs, given {old: new}."""
        for old, new in self.copies.items():
            if isinstance(old, Run):
                for t, noted in old.serials.items():
                    if not serials.keys().isdisjoint(noted):  # A compiled scan fills in its own.
                        new.serials[t] = [serials.get(each, each) for each in noted]
