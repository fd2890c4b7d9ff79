"""Running a step once on symbols, to learn what it does at every step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autograd.context import Run, Scope, context
from ..autograd.creation import DrawnWhileTracing
from ..autograd.graph import Node, record
from ..autograd.primitive import PRIMITIVES, Primitive
from ..autograd.tensor import Tensor
from .symbol import UNCOMPILED, CompileError, Symbol, leak_error, symbol

Tensors = list[Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # (x, state) -> (y, state), all flat


class Operation(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]  # positions in the trace
    params: dict[str, Any]
    recording: bool  # False under no_grad


class Trace:
    """Everything that one step did, as a list of nodes in order.

    The first nodes stand for the step's input and state. What depends on them gets a `Symbol`.
    Work on parameters alone is done on the spot, on the ordinary graph, so it runs once and its
    gradient needs no compiler. Two traces with equal `structure` can share a program.
    """

    def __init__(self, body: Body, xs: list[Node], state: list[Node], run: Run, step: int) -> None:
        self.xs, self.state, self.run = xs, state, run
        self.nodes: list[Node] = []
        self.entries: list[Any] = []  # an Operation, or else the description of an input
        self.positions: dict[Node, int] = {}
        self.captured: list[Node] = []  # tensors and constants that the step used but did not make
        self._kinds: list[Symbol] = []  # each node's shape and dtype
        self._samples: list[np.ndarray] = []

        stand_ins: Tensors = []
        for source in xs + state:
            value, is_state = source.value, len(stand_ins) >= len(xs)
            if type(value) is Symbol:
                raise leak_error()
            shape = value.shape if is_state else value.shape[1:]
            node = Node(symbol(shape, value.dtype), inputs=(source,))
            node.requires_grad = source.requires_grad
            self._append(node, (shape, value.dtype, is_state or source.requires_grad), node.value)
            stand_ins.append(Tensor.of(node))
        self.start = node.serial

        scope, context.scope = context.scope, Scope(run.outer.modules, run, step)
        context.tracer = self._operation
        try:
            ys, next_state = body(stand_ins[: len(xs)], stand_ins[len(xs) :])
        except DrawnWhileTracing as error:
            raise CompileError(
                "A compiled step cannot draw random numbers: it is traced, so every step would get "
                "the same ones. Use nn.LockedDropout, pass the noise in as an input, or "
                f"{UNCOMPILED}."
            ) from error
        finally:
            context.scope, context.tracer = scope, None
        self.ys = [self._position(y.node) for y in ys]
        self.next = [self._position(each.node) for each in next_state]
        self.structure = (len(xs), self.ys, self.next, self.entries)

    def _append(self, node: Node, entry: Any, kind: Symbol) -> int:
        self.positions[node] = position = len(self.nodes)
        self.nodes.append(node)
        self.entries.append(entry)
        self._kinds.append(kind)
        return position

    def _position(self, node: Node) -> int:
        return self.positions[node] if node in self.positions else self._capture(node)

    def _capture(self, node: Node) -> int:
        if type(node.value) is Symbol:
            raise leak_error()
        self.captured.append(node)
        shape, dtype = node.value.shape, node.value.dtype
        return self._append(node, (shape, dtype, node.requires_grad), symbol(shape, dtype))

    def _operation(self, primitive: Primitive, inputs: tuple[Node, ...], params: Any) -> Node:
        key: tuple[Any, ...] = (primitive,)
        operands: tuple[int, ...] = ()
        varies = requires_grad = False
        for each in inputs:
            position = self._position(each)
            operands += (position,)
            key += (self._kinds[position],)
            varies = varies or type(each.value) is Symbol
            requires_grad = requires_grad or each.requires_grad
        entry = tuple.__new__(Operation, (primitive, operands, params, context.recording))
        if varies:
            kind = self._result(entry, key)
            passes = entry.recording and primitive.differentiable and kind.dtype.kind == "f"
            node = Node(kind, primitive, inputs, params, context.scope, requires_grad and passes)
        else:
            node = record(primitive, inputs, params, evaluate(primitive, inputs, params))
            kind = symbol(node.value.shape, node.value.dtype)
        self._append(node, entry, kind)
        return node

    def _result(self, operation: Operation, key: tuple[Any, ...]) -> Symbol:
        """The shape and dtype of a result: remembered, or else found by trying the operation."""
        for params, result in _known_results.get(key, ()):
            if params == operation.params:
                return result
        value = _sample(operation, self.samples())
        result = symbol(value.shape, value.dtype)
        if PRIMITIVES.get(operation.primitive.name) is operation.primitive:
            if len(_known_results) > 4096:
                _known_results.clear()
            _known_results[key] = [(operation.params, result), *_known_results.get(key, ())[:31]]
        return result

    def samples(self) -> list[np.ndarray]:
        """Real values for the nodes so far, as they would be at the first step."""
        done = self._samples
        for node, entry in zip(self.nodes[len(done) :], self.entries[len(done) :]):
            if type(node.value) is not Symbol:
                done.append(node.value)
            elif isinstance(entry, Operation):
                done.append(_sample(entry, done))
            else:
                source = node.inputs[0].value
                done.append(source[-self.run.reverse, ...] if len(done) < len(self.xs) else source)
        return done

    def constants(self) -> int:
        """A digest of the numbers that the step made for itself."""
        return hash(tuple([x.value.tobytes() for x in self.captured if x.serial > self.start]))

    def check_repeated_by(self, other: Trace) -> None:
        """Raise unless another trace of the step, at a later time, did just the same."""
        if self.structure != other.structure:
            difference = "It ran other operations"
        elif not all(map(other._same_input, self.captured, other.captured)):
            difference = "It used other numbers or tensors"
        else:
            return
        raise CompileError(
            f"A compiled step must do the same at every step, and this one differs. {difference} "
            "when it was called again: it may keep a counter, or draw random numbers. Pass what "
            f"changes as an input or a state, or {UNCOMPILED}."
        )

    def _same_input(self, earlier: Node, mine: Node) -> bool:
        """The very same tensor, or a constant that the step makes anew with the same value."""
        if earlier is mine:
            return True
        is_constant = mine.serial > self.start and not mine.requires_grad
        return is_constant and earlier.value.tobytes() == mine.value.tobytes()


_known_results: dict[tuple[Any, ...], list[tuple[dict[str, Any], Symbol]]] = {}


def evaluate(primitive: Primitive, inputs: tuple[Node, ...], params: Any) -> np.ndarray:
    return np.asarray(primitive.forward(*[node.value for node in inputs], **params))


@np.errstate(all="ignore")
def _sample(operation: Operation, samples: list[np.ndarray]) -> np.ndarray:
    operands = [samples[position] for position in operation.operands]
    return np.asarray(operation.primitive.forward(*operands, **operation.params))
