"""Turning a compiled scan back into the explicit graph, from its trace and not from users' code."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..autograd.context import Run, Scope, context, setting
from ..autograd.graph import Node, record
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor
from .symbol import Symbol
from .tracing import Body, Operation, Tensors, Trace, evaluate

Unroll = Callable[[Body, Tensors, Tensors, Run], tuple[Tensors, Tensors]]


def replay(trace: Trace, unroll: Unroll, after: int) -> list[Node]:
    """The outputs and final states as explicit nodes, numbered to follow the serial `after`."""
    serials = itertools.count(after + 1)

    def make(
        primitive: Primitive, inputs: tuple[Node, ...], params: Any, value: Any = None
    ) -> Node:
        value = evaluate(primitive, inputs, params) if value is None else value
        node = record(primitive, inputs, params, value)
        node.serial = next(serials)
        return node

    def body(xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        nodes, step = [each.node for each in xs + state], context.scope
        move = _Mover(step)
        for node, traced in zip(nodes, trace.nodes):
            node.name = traced.name
        for traced, entry in zip(trace.nodes[len(nodes) :], trace.entries[len(nodes) :]):
            if isinstance(entry, Operation):
                context.scope, context.recording = move(traced.scope), entry.recording
                inputs = tuple(nodes[position] for position in entry.operands)
                known = None if type(traced.value) is Symbol else traced.value
                nodes.append(make(entry.primitive, inputs, entry.params, known))
                nodes[-1].name = traced.name
            elif traced.serial > trace.start:  # a constant, which each step makes for itself
                nodes.append(replace(traced, serial=next(serials)))
            else:
                nodes.append(traced)
        context.scope, context.recording = step, True
        ys, next_state = ([Tensor.of(nodes[i]) for i in part] for part in (trace.ys, trace.next))
        return ys, next_state

    xs, state = ([Tensor.of(node) for node in part] for part in (trace.xs, trace.state))
    with setting("tracer", make), setting("recording", True):
        ys, state = unroll(body, xs, state, trace.run)
    return [each.node for each in ys + state]


class _Mover:
    """Moves scopes from the traced step to another. Calls and loops within it are made anew."""

    def __init__(self, step: Scope) -> None:
        self.step = step
        self.copies: dict[Any, Any] = {None: None, **{call: call for call in step.modules}}

    def _copy(self, thing: Any) -> Any:
        if thing not in self.copies:
            changes = {"outer": self(thing.outer)} if isinstance(thing, Run) else {}
            self.copies[thing] = replace(thing, **changes)
        return self.copies[thing]

    def __call__(self, scope: Scope) -> Scope:
        modules, function = tuple(map(self._copy, scope.modules)), self._copy(scope.function)
        if scope.run is self.step.run:
            return Scope(modules, scope.run, self.step.step, function)
        return Scope(modules, self._copy(scope.run), scope.step, function)
