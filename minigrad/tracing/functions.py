"""Tracing a whole function, whose weights and arguments vary from call to call.

Besides operations on tensors, the trace holds each compiled scan as a `LOOP` operation, NumPy's
work on plain arrays as `ON_ARRAYS` operations, and each call such as `backward` as an `Event`.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.arrays import to_array
from ..autograd.core import Node, Primitive, Scope, mode, next_serial, topological
from ..autograd.listening import Training
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..autograd.versions import Version
from .arrays import TracedArray, real, replaced
from .ir import Type, Var, Vars
from .numbers import Fate, fate
from .tracer import Operation, Tracer, Watcher

READS = (
    "reads or writes values in Python, as `if`, .item(), .numpy(), .data and print do. Return the "
    "tensor or its bare .item(), and go on outside; or choose between values with mg.where"
)
READS_ARRAY = (
    "reads an array argument in Python, as `if`, np.array, np.asarray and `table[array]` do, or "
    "writes to one. Do that outside, or make a tensor of it with mg.tensor and work on that"
)


class Deviation(Exception):
    """With these values the function would take another path than it took when it was traced."""


def _on_arrays(*values: np.ndarray, function: Callable[..., Any], expected: Any) -> Any:
    """Repeat a NumPy call, and raise `Deviation` if its result does not fit the trace.

    If the traced call gave an array, `expected` is its `Type`. If it gave a Python value, which the
    code may have branched on, `expected` is that value.
    """
    result = function(*values)
    if isinstance(expected, Type):
        if (result.shape, result.dtype) == expected:
            return result
    elif result == expected:
        return np.zeros(())
    raise Deviation


ON_ARRAYS = Primitive("on_arrays", _on_arrays)


class _Placeholder(int):
    """In the arguments of a recorded call, this marks where the operand with this number goes."""


def _filled_call(function: Callable[..., Any], args: Any, part: int | None, *values: Any) -> Any:
    """Call `function` with `values` in the placeholders. `part` picks one of several results."""
    result = function(*replaced(args, lambda x: values[x] if type(x) is _Placeholder else x))
    return result if part is None else result[part]


def _with_keywords(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Event(NamedTuple):
    """A call that changes gradients or weights."""

    kind: Training
    args: tuple[Any, ...]  # For "backward" these are the nodes, or variables, of its root and seed.


@dataclass(frozen=True, eq=False)
class FunctionTrace:
    """What one call of a function did. The only values that it holds are the constants."""

    variables: Vars  # every value, in execution order
    constants: dict[Var, Node]  # the leaves that the function made itself
    requiring: frozenset[Var]  # the values that require a gradient
    events: list[Event]
    flags: dict[int, Var]  # the masks and restarts of its runs, by the ids of the traced arrays
    scope: Scope
    serials: tuple[int, ...]  # the serial of the traced node behind each variable


class FunctionTracer(Tracer):
    """Records one call of a function. The call has its usual results and effects."""

    unrolls_loops = False

    def __init__(self, guard: Watcher, arguments: list[Node]) -> None:
        super().__init__(lambda xs, state: (xs, state), guard)
        self.is_repeatable = True
        self.events: list[Event] = []
        # The floats that the function may return. Each comes from a node's `item()`, or is the norm
        # of the clipping event with this number.
        self.numbers: list[tuple[float, Node | int]] = []
        # For each tensor whose `.grad` the function uses, whether it had one before the call.
        self.had_grad: dict[Tensor, bool] = {}
        self.arguments = arguments
        self.first_names = {node: node.name for node in arguments}
        self._first_grads: dict[Tensor, np.ndarray | None] = {}  # kept for `undo_gradients`
        self._arrays: dict[int, Node] = {}  # the node for each traced array, by the array's id
        # The values of each tensor that was made from a traced array, and how; by the values' id.
        self._converted: dict[int, tuple[np.ndarray, Operation]] = {}
        self._scope, self._first_serial = mode.scope, next_serial()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._frame: Any = inspect.currentframe()
        try:
            with Setting(mode, "tracer", self):
                return function(*args, **kwargs)
        finally:
            self._frame = None

    # Operations

    def _varies(self, node: Node) -> bool:
        """Whether a node may have other values in another call. The guard watches the rest."""
        self._note_conversions([node])
        return node in self._operations or node in self.first_names or isinstance(node, Version)

    def _note_conversions(self, nodes: Iterable[Node]) -> None:
        """Record the origin of any of these nodes that was made from a traced array."""
        for node in nodes:
            if node not in self._operations and id(node.value) in self._converted:
                self._operations[node] = self._converted[id(node.value)][1]

    def note(self, node: Node, operation: Operation) -> None:
        self._note_conversions(operation.inputs)
        self._operations[node] = operation

    def on_read(self, node: Node) -> None:
        if self._varies(node):
            self.on_untraceable(READS_ARRAY if id(node.value) in self._arrays else READS)

    def on_requires_grad(self, node: Node) -> None:
        """Reading `requires_grad` is harmless: the trace is reused only while that is the same."""

    def on_gradient(self, inputs: list[Node]) -> bool:
        self.on_untraceable("takes a gradient with mg.grad outside the step of a scan or a layer")
        return False

    def on_error(self) -> None:
        """Discard this trace without a warning, since the next call may raise no error."""
        self.on_unrepeatable()

    def on_unrepeatable(self) -> None:
        self.is_repeatable = False

    def on_number(self, node: Node, number: Any) -> None:
        if not (self._varies(node) and self._is_only_returned(number, node)):
            self.on_read(node)

    def _is_only_returned(self, number: Any, source: Node | int) -> bool:
        """Whether the user's code only returns or drops this number. A returned one is noted.

        This counts stack frames, so call it directly from an `on_...` method.
        """
        frame: Any = inspect.currentframe()
        # Skip the `on_...` method, and the library function that called it, such as `item`.
        found = fate(frame.f_back.f_back.f_back, self._frame)
        if found is Fate.RETURNED:
            self.numbers.append((number, source))
        return type(number) is float and found is not Fate.USED

    # Plain arrays

    def stand_in(self, array: Any, node: Node) -> TracedArray:
        self._arrays[id(array)] = node
        return TracedArray(array, node, self)

    def on_arrays(self, function: Callable[..., Any], *args: Any) -> Any:
        template, nodes = self._with_placeholders(args)
        values = replaced(real(args), lambda x: x.node.value if isinstance(x, Tensor) else x)
        result = self.attempt(function, *values)
        if not any(map(self._varies, nodes)):
            return result
        return self._noted(result, functools.partial(_filled_call, function, template, None), nodes)

    def on_numpy(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a NumPy call of the user's. It can be traced if all it does is make new arrays."""
        call = functools.partial(_with_keywords, function)
        template, nodes = self._with_placeholders((args, kwargs))
        operands: list[Any] = []
        replaced(real((args, kwargs)), operands.append)
        result = self.attempt(call, *real((args, kwargs)))

        parts = list(result) if type(result) in (tuple, list) else [result]
        is_plain = all(map(_is_plain, operands)) and all(map(_is_array, parts))
        if not is_plain or _writes(call, real((args, kwargs))):
            self.on_untraceable(READS_ARRAY)
            return result
        if type(result) not in (tuple, list):
            return self._noted(result, functools.partial(_filled_call, call, template, None), nodes)
        calls = (functools.partial(_filled_call, call, template, n) for n in range(len(parts)))
        return type(result)(self._noted(x, each, nodes) for x, each in zip(parts, calls))

    def on_conversion(self, array: TracedArray, dtype: DTypeLike | None) -> np.ndarray:
        """The values for a new tensor that is made from a traced array.

        The caller makes the node, so `_note_conversions` recognises it later by these values.
        """
        values = to_array(array.array, dtype)
        function = functools.partial(to_array, dtype=dtype)
        self._converted[id(values)] = values, _operation(function, values, [array.node])
        return values

    def _with_placeholders(self, args: Any) -> tuple[Any, list[Node]]:
        """The arguments with a placeholder for each tensor or traced array, and their nodes."""
        nodes: list[Node] = []

        def placeholder_for(each: Any) -> Any:
            if type(each) is TracedArray or isinstance(each, Tensor):
                nodes.append(each.node)
                return _Placeholder(len(nodes) - 1)
            return each.copy() if isinstance(each, np.ndarray) else each

        return replaced(args, placeholder_for), nodes

    def _noted(self, result: Any, function: Callable[..., Any], nodes: list[Node]) -> Any:
        """Record that `function` computes `result` from `nodes`. An array becomes a stand-in."""
        node = Node(np.asarray(result) if _is_array(result) else np.zeros(()))
        self.note(node, _operation(function, result, nodes))
        return self.stand_in(result, node) if _is_array(result) else result

    # Training

    def on_training(self, kind: Training, function: Callable[..., Any], *args: Any) -> Any:
        """Record the call as one event, untraced. compiler/training.py turns it into operations."""
        details = args
        if kind == "clear":
            self._first_grads.setdefault(args[0], args[0]._grad)
        elif kind == "backward":
            details = tuple(each.node for each in args)
            self._use_grads(x.tensor() for x in topological(args[0].node) if x.tensor)
        elif kind == "clip":
            self._use_grads(args[0])
        else:
            self._use_grads(args[0].params)
            # The optimiser may come to hold this trace, so a strong reference would make a cycle.
            details = (weakref.proxy(args[0]),)
        self.events.append(Event(kind, details))
        with Setting(mode, "tracer", None):
            result = self.attempt(function, *args)
        if kind == "clip" and not self._is_only_returned(result, len(self.events) - 1):
            self.on_untraceable("computes with the clipping's norm in Python. Return it")
        return result

    def _use_grads(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if tensor is not None and tensor not in self._first_grads:
                self.had_grad[tensor] = had_grad = tensor._grad is not None
                # The gradient is copied because clipping changes it in place.
                self._first_grads[tensor] = tensor._grad.copy() if had_grad else None

    def undo_gradients(self) -> None:
        """Give each tensor the `.grad` that it had before the call."""
        for tensor, grad in self._first_grads.items():
            tensor._grad = grad

    # The result

    def has_made(self, node: Node) -> bool:
        return node in self._operations

    def has_recorded(self, node: Node) -> bool:
        """False for a node that the function made under `no_grad`."""
        return node not in self._operations or self._operations[node].is_recorded

    def has_named(self, argument: Node) -> bool:
        """Whether the function changed the name of this argument."""
        return argument.name != self.first_names[argument]

    def function_trace(self, results: list[Node]) -> FunctionTrace:
        roots = [node for event in self.events if event.kind == "backward" for node in event.args]
        self._note_conversions(results + roots)
        found = self._variables(self.arguments, results + roots)
        self.nodes = {var: node for node, var in found.items()}
        events = [
            Event(kind, tuple(found[x] for x in args) if kind == "backward" else args)
            for kind, args in self.events
        ]
        runs = {var.scope.run for var in self.nodes if var.scope.run}
        flags = [id(each) for run in runs for each in (run.mask, run.restarts)]
        leaves = {
            var: node for var, node in self.nodes.items() if not (var.primitive or node.primitive)
        }
        constants = {
            x: node
            for x, node in leaves.items()
            if self.is_new(node) and not isinstance(node, Version)
        }
        return FunctionTrace(
            tuple(self.nodes),
            constants,
            frozenset(var for node, var in found.items() if node.requires_grad),
            events,
            {each: found[self._arrays[each]] for each in flags if each in self._arrays},
            self._scope,
            tuple(node.serial for node in found),
        )


def _operation(function: Callable[..., Any], result: Any, nodes: list[Node]) -> Operation:
    expected = Type(result.shape, result.dtype) if _is_array(result) else result
    params = {"function": function, "expected": expected}
    return Operation(ON_ARRAYS, tuple(nodes), params, mode.scope, False)


def _writes(function: Callable[..., Any], args: Any) -> bool:
    """Find out whether a valid call writes to its arrays, by trying it on read-only views."""

    def read_only(value: Any) -> Any:
        return np.broadcast_to(value, value.shape) if type(value) is np.ndarray else value

    try:
        with np.errstate(all="ignore"):
            function(*replaced(args, read_only))
    except (TypeError, ValueError):
        return True
    return False


def _is_plain(operand: Any) -> bool:
    """Whether an argument of a NumPy call is data or a setting, and not a tensor or a callback."""
    if isinstance(operand, slice):
        return all(map(_is_plain, (operand.start, operand.stop, operand.step)))
    settings = bool, int, float, str, type, np.dtype, type(None), type(...)
    if type(operand) is TracedArray:  # Within a slice, it has been read as an integer.
        return False
    return isinstance(operand, settings) or _is_array(operand)


def _is_array(value: Any) -> bool:
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and value.dtype.kind in "biuf"
