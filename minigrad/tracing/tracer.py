"""Running a step as usual, on real values, and writing down what it does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..autograd.core import Node, Params, Primitive, Scope, mode, next_serial, record
from ..autograd.creation import DRAW
from ..autograd.mode import Listener
from ..autograd.writes import Accumulator
from ..recurrence.unrolling import Body, Tensors
from .ir import Loop, Type, Var, Vars


@dataclass(frozen=True, eq=False)
class Trace:
    """What one step did. It holds no values, so it may stand for later steps and later calls."""

    # The sequences of `step` are its inputs and then its random draws. Its fixed inputs are all
    # that it captured from outside, such as weights.
    step: Loop
    variables: Vars  # every value in the order of the work, even one that no result needs
    invariant: Vars  # the captured values, and those that are computed from them alone
    constants: frozenset[Var]  # the captured values that the step made itself, such as numbers
    draws: Vars
    scope: Scope  # in which the step ran
    serials: tuple[int, ...]  # of the nodes that the variables stood for

    @property
    def xs(self) -> Vars:
        return self.step.sequences[: len(self.step.sequences) - len(self.draws)]


class _Operation(NamedTuple):
    primitive: Primitive
    inputs: tuple[Node, ...]
    params: Params
    scope: Scope
    is_recorded: bool


class Tracer(Listener):
    """Takes the place of a step for one call. That call has the step's own results and effects.

    Afterwards, `obstacle` says why the trace cannot stand for other steps, if the tracer saw why.
    """

    def __init__(self, body: Body, on_call: Callable[[Any], None] | None = None) -> None:
        self.obstacle: str | None = None  # it goes on from "the step"
        self.has_opaque_primitive = False
        self.has_read_invariants = False  # whether Python saw the values of a weight or a constant
        self.nodes: dict[Var, Node] = {}  # what each variable stood for, once there is a trace
        self._body, self._on_call = body, on_call
        self._operations: dict[Node, _Operation] = {}
        self._varying: set[Node] = set()  # the nodes whose values change from step to step

    def step(self, xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Call the step."""
        self._xs, self._before = [x.node for x in xs], [each.node for each in state]
        self._varying.update(self._xs, self._before)
        self._scope, self._first_serial, outer = mode.scope, next_serial(), mode.tracer
        try:
            mode.tracer = self
            with np.errstate(all="ignore"):  # The compiled steps give no warnings either.
                ys, state = self._body(xs, state)
        finally:
            mode.tracer = outer
        self._ys, self._after = [y.node for y in ys], [each.node for each in state]
        return ys, state

    def __call__(self, primitive: Primitive, inputs: tuple[Node, ...], params: Params) -> Node:
        """Do what `apply` would, and note it."""
        value = np.asarray(primitive.forward(*[node.value for node in inputs], **params))
        node = record(primitive, inputs, params, value)
        if not primitive.shape_rule and primitive is not DRAW:
            self.on_opaque(primitive)
        if primitive is DRAW or not self._varying.isdisjoint(inputs):
            self._varying.add(node)
        self._operations[node] = _Operation(primitive, inputs, params, mode.scope, mode.recording)
        return node

    def on_read(self, node: Node) -> None:
        if node in self._varying:
            self.on_untraceable(
                "reads a value that changes with time, as `if`, .item(), .numpy(), print, "
                "requires_grad, a boolean index and an index into an array do. Choose between "
                "values with mg.where, and index tensors"
            )
        else:
            self.has_read_invariants = True

    def on_call(self, function: Any) -> None:
        if self._on_call:
            self._on_call(function)

    def on_opaque(self, primitive: Primitive) -> None:
        if not self.has_opaque_primitive:
            self.obstacle = f"calls {primitive.name}, a primitive of your own"
        self.has_opaque_primitive = True

    def on_untraceable(self, what: str) -> None:
        self.obstacle = self.obstacle or what

    def trace(self) -> Trace:
        """The step as a program. It is made afterwards, since tensors are named after they are."""
        found: dict[Node, Var] = {}

        def variable(node: Node) -> Var:
            if node not in found:  # It is an input, or was captured.
                found[node] = Var(Type(node.value.shape, node.value.dtype), name=node.name)
            return found[node]

        xs, before = (tuple(map(variable, nodes)) for nodes in (self._xs, self._before))
        for node, (primitive, inputs, params, scope, is_recorded) in self._operations.items():
            type, operands = Type(node.value.shape, node.value.dtype), (*map(variable, inputs),)
            found[node] = Var(type, primitive, operands, params, node.name, scope, is_recorded)
        ys, after = (tuple(map(variable, nodes)) for nodes in (self._ys, self._after))

        self.nodes = {var: node for node, var in found.items()}
        draws = tuple(var for var in self.nodes if var.primitive is DRAW)
        invariant = tuple(var for node, var in found.items() if node not in self._varying)
        captured = tuple(var for var in invariant if not var.primitive)
        has_mask = self._scope.run is not None and self._scope.run.mask is not None
        return Trace(
            Loop(captured, xs + draws, before, after, ys, mask=xs[-1] if has_mask else None),
            tuple(self.nodes),
            invariant,
            frozenset(var for var in captured if self._is_constant(self.nodes[var])),
            draws,
            self._scope,
            tuple(node.serial for node in found),
        )

    def _is_constant(self, node: Node) -> bool:
        """Whether the step made this leaf. A locked dropout mask, which steps share, is none."""
        is_new = node.serial > self._first_serial
        return is_new and type(node) in (Node, Accumulator) and not node.inputs
