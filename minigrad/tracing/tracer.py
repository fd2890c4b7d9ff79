"""Running a step as usual, on real values, and writing down what it does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..autograd.core import Node, Params, Primitive, Scope, mode, next_serial, record
from ..autograd.creation import DRAW
from ..autograd.listening import Listener, listener
from ..autograd.writes import Accumulator
from ..recurrence.unrolling import Body, Tensors
from .ir import Loop, Type, Var, Vars


@dataclass(frozen=True, eq=False)
class Trace:
    """What one step did. It holds no values, so it can be reused for later steps and calls."""

    # The sequences of `step` are its inputs and then its random draws. Its fixed inputs are all
    # that it captured from outside, such as weights.
    step: Loop
    variables: Vars  # every value in execution order, even those that no result needs
    invariant: Vars  # the captured values, and those that are computed from them alone
    constants: frozenset[Var]  # the captured values that the step made itself, such as numbers
    draws: Vars  # the random numbers
    scope: Scope  # the scope in which the step ran
    serials: tuple[int, ...]  # the serial of the traced node behind each variable

    @property
    def xs(self) -> Vars:
        """The step's inputs, without its random draws."""
        return self.step.sequences[: len(self.step.sequences) - len(self.draws)]


class Operation(NamedTuple):
    """How a node was made. The node itself may not keep this, as under `no_grad`."""

    primitive: Primitive
    inputs: tuple[Node, ...]
    params: Params
    scope: Scope
    is_recorded: bool


class Watcher(Protocol):
    """The compiler's guard, which must be told of code and modules before they are used."""

    def add(self, value: object) -> None: ...
    def add_members(self, module: Any) -> None: ...


class Tracer(Listener):
    """Wraps a step and records its operations. The step has its usual results and effects.

    Afterwards, `obstacle` is None, or says why other steps may not do the same as this one.
    `Listener` describes the `on_...` methods.
    """

    unrolls_loops = True

    def __init__(self, body: Body, guard: Watcher | None = None) -> None:
        self.obstacle: str | None = None  # It completes the sentence "The step ...".
        self.has_opaque_primitive = False
        self.nodes: dict[Var, Node] = {}  # the traced node behind each variable; set by `trace`
        self._body, self._guard = body, guard
        self._operations: dict[Node, Operation] = {}
        self._varying: set[Node] = set()  # the nodes whose values change from step to step
        self._read: list[Node] = []  # the other nodes whose values Python saw

    def step(self, xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Call the step, with this tracer active."""
        self._xs, self._before = [x.node for x in xs], [each.node for each in state]
        self._varying.update(self._xs, self._before)
        self._scope, self._first_serial, outer = mode.scope, next_serial(), mode.tracer
        self.outer = listener() if outer else None
        try:
            mode.tracer = self
            with np.errstate(all="ignore"):  # The compiled steps give no warnings either.
                ys, state = self._body(xs, state)
        finally:
            mode.tracer = outer
        self._ys, self._after = [y.node for y in ys], [each.node for each in state]
        return ys, state

    def __call__(self, primitive: Primitive, inputs: tuple[Node, ...], params: Params) -> Node:
        """Apply a primitive, as `apply` would, and record the operation."""
        value = np.asarray(self.attempt(primitive.forward, *[x.value for x in inputs], **params))
        node = record(primitive, inputs, params, value)
        if not primitive.shape_rule and primitive is not DRAW:
            self.on_opaque(primitive)
        self.on_operation(node, primitive, inputs, params)
        return node

    def attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, and take note if it raises.

        User code that catches the error branches on values, which a trace cannot represent.
        """
        try:
            return function(*args, **kwargs)
        except Exception:
            self.on_error()
            raise

    def on_error(self) -> None:
        self.on_untraceable("catches the error of an operation. Check its operands beforehand")

    def on_operation(
        self, node: Node, primitive: Primitive, inputs: tuple[Node, ...], params: Params
    ) -> None:
        self.note(node, Operation(primitive, inputs, params, mode.scope, mode.recording))

    def note(self, node: Node, operation: Operation) -> None:
        """Add an operation to the trace."""
        if operation.primitive is DRAW or not self._varying.isdisjoint(operation.inputs):
            self._varying.add(node)
        self._operations[node] = operation

    def on_read(self, node: Node) -> None:
        if node in self._varying:
            self.on_untraceable(
                "reads a value that changes with time, as `if`, .item(), .numpy(), print, "
                "requires_grad, a boolean index and an index into an array do. Choose between "
                "values with mg.where, and index tensors"
            )
        else:
            self._read.append(node)

    def on_requires_grad(self, node: Node) -> None:
        if node in self._varying:  # A state may start to require a gradient at a later step.
            self.on_read(node)

    def on_call(self, function: Any) -> None:
        if self._guard:
            self._guard.add(function)
        if self.outer:
            self.outer.on_call(function)

    def on_members(self, module: Any) -> None:
        if self._guard:
            self._guard.add_members(module)
        if self.outer:
            self.outer.on_members(module)

    def on_opaque(self, primitive: Primitive) -> None:
        if not self.has_opaque_primitive:
            self.obstacle = f"calls {primitive.name}, a primitive of your own"
        self.has_opaque_primitive = True

    def on_gradient(self, inputs: list[Node]) -> bool:
        """A backward sweep can be traced like other operations, if it stays within the step."""
        if not all(self.is_new(node) or node in self._xs + self._before for node in inputs):
            self.on_untraceable(
                "takes a gradient by a tensor from outside, which may pass through earlier steps. "
                "Take it by a state, an input, or a copy that the step makes, such as `+weight`"
            )
        return not self.obstacle

    def is_new(self, node: Node) -> bool:
        """Whether the node was made after tracing began."""
        return node.serial > self._first_serial

    def on_untraceable(self, what: str) -> None:
        self.obstacle = self.obstacle or what

    def report_to_outer(self, is_compiled: bool) -> None:
        """If a function is being traced around this step, pass the step's operations on to it.

        If a compiled loop will replace the step, the outer tracer gets only what computes that
        loop's operands: the work on weights alone, and the first step's random draws.
        """
        outer = self.outer
        if not isinstance(outer, Tracer):
            return
        # The outer tracer has recorded operations on the step's results, such as carrying the
        # state. The compiled loop replaces those too.
        if is_compiled:
            for node, operation in list(outer._operations.items()):
                if not self._varying.isdisjoint(operation.inputs):
                    del outer._operations[node]
        for node, operation in self._operations.items():
            if not is_compiled or node not in self._varying or operation.primitive is DRAW:
                outer.note(node, operation)
        for node in self._read:
            outer.on_read(node)

    def trace(self) -> Trace:
        """The step as a program. Call this after the step, when its tensors have their names."""
        found = self._variables(self._xs + self._before, self._ys + self._after)
        parts = (self._xs, self._before, self._ys, self._after)
        xs, before, ys, after = (tuple(found[node] for node in part) for part in parts)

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

    def _variables(self, inputs: list[Node], outputs: list[Node]) -> dict[Node, Var]:
        """A variable for each of these nodes, each operation, and each node that was captured."""
        found: dict[Node, Var] = {}

        def variable(node: Node) -> Var:
            if node not in found:
                found[node] = Var(Type(node.value.shape, node.value.dtype), name=node.name)
            return found[node]

        for node in inputs:
            variable(node)
        for node in sorted(self._operations, key=lambda node: node.serial):
            primitive, operands, params, scope, is_recorded = self._operations[node]
            type = Type(node.value.shape, node.value.dtype)
            variables = tuple(map(variable, operands))
            found[node] = Var(type, primitive, variables, params, node.name, scope, is_recorded)
        for node in outputs:
            variable(node)
        return found

    def _is_constant(self, node: Node) -> bool:
        """Whether each step makes this leaf anew. A locked dropout mask is shared by the steps."""
        return self.is_new(node) and type(node) in (Node, Accumulator) and not node.inputs
