"""Making the explicit graph of some steps from their trace, without running users' code again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd.creation import DRAW
from ..autograd.mode import mode
from ..autograd.provenance import Run, Scope, here
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, record
from ..autograd.unrolling import Body, Tensors
from .symbol import Symbol
from .tracing import Trace


def replayed(trace: Trace, known: Callable[[int], dict[int, np.ndarray]]) -> Body:
    """A step that records what the trace did. `known(t)[position]` is a value not to compute."""

    @np.errstate(all="ignore")
    def body(xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        nodes, scope = [each.node for each in xs + state], here.scope
        assert scope.step is not None
        move, values = _Mover(trace.scope, scope), known(scope.step)
        for node, traced in zip(nodes, trace.nodes):
            node.name = traced.name
        with Setting(mode, "recording", True), Setting(here, "scope", scope):
            for position, traced in enumerate(trace.nodes[len(nodes) :], len(nodes)):
                if position not in trace.operations:  # each step makes its own constants
                    nodes.append(replace(traced) if position in trace.constants else traced)
                    continue
                primitive, operands, params, recording = trace.operations[position]
                mode.recording, here.scope = recording, move(traced.scope)
                inputs = tuple(nodes[each] for each in operands)
                value = values.get(position, traced.value)
                if isinstance(value, Symbol):
                    value = np.asarray(primitive.forward(*[x.value for x in inputs], **params))
                is_leaf = primitive is DRAW
                nodes.append(
                    params["kind"](value) if is_leaf else record(primitive, inputs, params, value)
                )
                nodes[-1].name = traced.name
        move.renumber({traced.serial: node.serial for traced, node in zip(trace.nodes, nodes)})
        return [Tensor.of(nodes[i]) for i in trace.ys], [Tensor.of(nodes[i]) for i in trace.next]

    return body


class _Mover:
    """Moves scopes from the traced step to another. Calls and loops within it are made anew."""

    def __init__(self, traced: Scope, step: Scope) -> None:
        self.traced, self.step = traced, step
        self.copies: dict[Any, Any] = {None: None}

    def _copy(self, thing: Any) -> Any:
        if thing not in self.copies:
            changes: Any = (
                {"outer": self(thing.outer), "serials": {}} if isinstance(thing, Run) else {}
            )
            self.copies[thing] = replace(thing, **changes)
        return self.copies[thing]

    def renumber(self, serials: dict[int, int]) -> None:
        """Tell each inner run which of the new nodes are its states and inputs."""
        for old, new in self.copies.items():
            for t, noted in old.serials.items() if isinstance(old, Run) else ():
                new.serials[t] = [serials.get(each, each) for each in noted]

    def __call__(self, scope: Scope) -> Scope:
        inner = scope.modules[len(self.traced.modules) :]
        modules, function = (
            (*self.step.modules, *map(self._copy, inner)),
            self._copy(scope.function),
        )
        if scope.run is self.traced.run:
            return Scope(modules, self.step.run, self.step.step, function)
        return Scope(modules, self._copy(scope.run), scope.step, function)
