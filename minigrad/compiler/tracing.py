"""Running a step once on symbols, to learn what it does."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.creation import DRAW
from ..autograd.graph import Node, next_serial
from ..autograd.mode import Untraceable, mode
from ..autograd.ops.indexing import Key
from ..autograd.primitive import Primitive, Shape
from ..autograd.provenance import Run, Scope, here
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, record
from ..autograd.unrolling import Body
from . import opaque
from .axes import cuts
from .ir import Loop, Type, Var, operations_behind, result_type
from .purity import Snapshot
from .symbol import UNCOMPILED, CompileError, Symbol, leak_error, symbol_for

LARGEST = 1 << 44  # elements in a value, so that no sum of sizes can overflow in C

# A primitive, the positions of its operands in the trace, its settings, and False under no_grad.
Operation = tuple[Primitive, tuple[int, ...], dict[str, Any], bool]


class Trace:
    """Everything that one step did, as a list of nodes in order.

    The first nodes stand for the step's input and state. What depends on them gets a `Symbol`.
    Work on parameters alone is done on the spot, on the ordinary graph, so it runs once and its
    gradient needs no compiler. Traces with an equal `key` differ at most in `shapes` and `starts`.
    """

    def __init__(
        self,
        body: Body,
        xs: list[Node],
        state: list[Node],
        run: Run,
        step: int,
        first: Trace | None = None,
    ) -> None:
        """With `first`, this is a later step, which is traced only to be compared with that."""
        self._first = first
        self.xs, self.state, self.run, self.step = xs, state, run, step
        self.nodes: list[Node] = []
        self.operations: dict[int, Operation] = {}  # the other nodes were not made by the step
        self.outside: dict[int, Node] = {}  # the nodes that are on the ordinary graph
        self.constants: set[int] = set()  # those of them that are numbers or arrays of its own
        self.callees: dict[int, opaque.Callee] = {}  # users' primitives, and random draws
        self.code_before: list[Snapshot] = []  # what each of those could reach when it was called
        self._positions: dict[Node, int] = {}
        self._symbols: list[Symbol] = []  # each node's shape and dtype
        self.shapes: list[Shape] = []
        self.starts: dict[tuple[int, int], int] = {}  # of slices, by node and place in the index
        self._entries: list[Any] = []  # all else that the program depends on, for each node
        self._values: list[np.ndarray] = []

        inputs = [self._stand_in(x, x.value.shape[1:], x.requires_grad) for x in xs]
        before = [self._stand_in(each, each.value.shape, None) for each in state]
        self._start = next_serial()
        self.scope = Scope(run.outer.modules, run, step)  # which its nodes' scopes start from
        scope, mode.refusal, mode.has_read = here.scope, None, False
        try:
            here.scope, mode.tracer = self.scope, self._operation
            ys, after = body(inputs, before)
        except Untraceable as error:
            raise CompileError(f"A compiled step cannot {error}, or {UNCOMPILED}.") from error
        finally:
            here.scope, mode.tracer = scope, None
        if mode.refusal:  # the step caught the error, and went on by a path that is not its own
            raise CompileError(f"A compiled step cannot {mode.refusal}, or {UNCOMPILED}.")
        self.has_read_values = mode.has_read
        self.ys = tuple(self._position(y.node) for y in ys)
        self.next = tuple(self._position(each.node) for each in after)
        # Random numbers can be drawn before the loop, unless other code has turns between them.
        called = [self.operations[position][:2] for position in self.callees]
        self.drawn_ahead = list(self.callees) if all(x == (DRAW, ()) for x in called) else []

    def _add(self, node: Node, symbol: Symbol, entry: Any) -> int:
        if symbol.size > LARGEST:
            raise MemoryError(f"A value of shape {symbol.shape} fits no memory. Use smaller sizes.")
        self._positions[node] = position = len(self.nodes)
        self.nodes.append(node)
        self._symbols.append(symbol)
        self.shapes.append(symbol.shape)
        self._entries.append((entry, symbol.ndim, symbol.dtype))
        return position

    @property
    def key(self) -> tuple[Any, ...]:
        return len(self.xs), self.run.mask is None, self.ys, self.next, self._entries

    def _stand_in(self, source: Node, shape: tuple[int, ...], requires_grad: bool | None) -> Tensor:
        if type(source.value) is Symbol:
            raise leak_error()
        symbol = symbol_for(shape, source.value.dtype)
        node = Node(symbol, None, (source,), {}, source.requires_grad)
        self._add(node, symbol, requires_grad)
        return Tensor.of(node)

    def _position(self, node: Node) -> int:
        if node in self._positions:
            return self._positions[node]
        if type(node.value) is Symbol:
            raise leak_error()
        self.outside[len(self.nodes)] = node
        if type(node) is Node and node.serial > self._start and not node.inputs:
            self.constants.add(len(self.nodes))
        symbol = symbol_for(node.value.shape, node.value.dtype)
        return self._add(node, symbol, node.requires_grad)

    def _operation(self, primitive: Primitive, inputs: tuple[Node, ...], params: Any) -> Node:
        operands: tuple[int, ...] = ()
        signature: tuple[Any, ...] = (primitive,)
        varies, requires_grad, recording = primitive.layout is None, False, mode.recording
        for each in inputs:
            position = self._position(each)
            operands += (position,)
            signature += (self._symbols[position],)
            varies = varies or type(each.value) is Symbol
            requires_grad = requires_grad or each.requires_grad
        operation = self.operations[len(self.nodes)] = primitive, operands, params, recording
        entry: Any = operation
        if "shape" in params:  # which `shapes` has
            entry = primitive, operands, params.get("keys"), recording
        elif primitive is ops.INDEX:
            entry = (
                primitive,
                operands,
                self._outline(inputs[0].value.shape, params["key"]),
                recording,
            )

        if not varies:
            value = np.asarray(primitive.forward(*[each.value for each in inputs], **params))
            node = self.outside[len(self.nodes)] = record(primitive, inputs, params, value)
            symbol = symbol_for(value.shape, value.dtype)
        else:
            if primitive.layout:
                symbol = _result(signature, params)
            else:  # its code and its settings are no part of the program
                symbol = self._call(operation)
                rules = list(map(bool, primitive.rules))
                entry = primitive.name, primitive is DRAW, rules, operands, recording
            passes = recording and primitive.differentiable and symbol.dtype.kind == "f"
            node = Node(symbol, primitive, inputs, params, requires_grad and passes, here.scope)
        self._add(node, symbol, entry)
        return node

    def _outline(self, shape: Shape, key: Key) -> list[Any]:
        """An index without its positions, which go to `starts`. Its lengths are in `shapes`."""
        outline = list(key)
        for place, axis in cuts(shape, key):
            if axis < len(shape):  # or else the operation is about to raise
                part, size = key[place], shape[axis]
                is_slice = isinstance(part, slice)
                start = part.indices(size)[0] if is_slice else part + size * (part < 0)
                self.starts[len(self.nodes), place] = int(start)
                outline[place] = ("slice", part.step) if is_slice else "integer"
        return outline

    def _call(self, operation: Operation) -> Symbol:
        """Only running a user's primitive tells the shape of its result. The loop reuses that."""
        primitive, operands, params, _ = operation
        if self._first:
            earlier = self._first.callees.get(len(self.nodes))
            if not earlier or not earlier.is_like(primitive, params):
                raise self._first.differs(self, "ran other operations")
            return self._first.nodes[len(self.nodes)].value
        if primitive is not DRAW:
            self.code_before.append(Snapshot((primitive.forward, params)))
        for position in range(len(self._values), len(self.nodes)) if operands else ():
            self._values.append(self._real_value(position))
        result = self._computed(operation)
        self.callees[len(self.nodes)] = opaque.Callee(primitive, params, result)
        return symbol_for(result.shape, result.dtype)

    def _real_value(self, position: int) -> np.ndarray:
        node = self.nodes[position]
        if not isinstance(node.value, Symbol):
            return node.value
        if position in self.callees:
            return np.asarray(self.callees[position].result)
        if position in self.operations:
            return self._computed(self.operations[position])
        source = node.inputs[0].value
        return source[self.step, ...] if position < len(self.xs) else source

    @np.errstate(all="ignore")
    def _computed(self, operation: Operation) -> np.ndarray:
        primitive, operands, params, _ = operation
        with Setting(mode, "tracer", None):
            return np.asarray(primitive.forward(*[self._values[i] for i in operands], **params))

    def forget_values(self, nodes: list[Node]) -> None:
        """Keep only what the step did, with these nodes in place of its own."""
        self.nodes, self.outside = nodes, {position: nodes[position] for position in self.outside}
        self.xs, self.state, self._positions = [], [], {}

    def check_repeated_by(self, later: Trace) -> None:
        """Raise unless the trace of a later step did just the same."""
        if (self.key, self.shapes, self.starts) != (later.key, later.shapes, later.starts):
            raise self.differs(later, "ran other operations")
        if not all(self._has_same(later, position) for position in range(len(self.nodes))):
            raise self.differs(later, "used other numbers, tensors or names")
        if not all(each.still_holds() for each in self.code_before):
            raise self.differs(later, "left other values for your primitives to read")

    def differs(self, later: Trace, how: str) -> CompileError:
        return CompileError(
            f"A compiled step must do the same at every step, but step {later.step} {how} than "
            f"step {self.step}: it may keep a counter, or draw random numbers but not with "
            f"minigrad. Pass what changes as an input or a state, or {UNCOMPILED}."
        )

    def _has_same(self, later: Trace, position: int) -> bool:
        mine, theirs = self.nodes[position], later.nodes[position]
        if mine is theirs or position in self.operations or isinstance(mine.value, Symbol):
            return mine.name == theirs.name
        are_constants = position in self.constants and position in later.constants
        return are_constants and mine.value.tobytes() == theirs.value.tobytes()

    def as_loop(self, shapes: list[Shape], keys: dict[int, Key]) -> tuple[Loop, list[Var]]:
        """The part that varies with time, and the value that stands for each position.

        It takes its `shapes`, and the `keys` of its indices, from a pattern.
        """
        count, found, extras = len(self.xs), list[Var](), []
        names = ["x", *(f"x{number}" for number in range(1, count))]
        for position, node in enumerate(self.nodes):
            type = Type(shapes[position], self._symbols[position].dtype)
            if position < count:
                var = Var(type, name=node.name or names[position])
            elif position < count + len(self.state):
                var = Var(type, name=f"{self.run.state_names[position - count]}_before")
            elif position in self.drawn_ahead:
                extras.append(var := Var(type, name=node.name or "drawn"))
            elif position in self.outside and not self._is_transpose(position):
                var = Var(type, name=node.name)
            else:
                primitive, operands, params, recording = self.operations[position]
                inputs = tuple(found[each] for each in operands)
                if position in self.callees:
                    extras.append(Var(opaque.CALLEE, name=f"code_of_{primitive.name}"))
                    var = opaque.call(primitive, extras[-1], *inputs, type=type, name=node.name)
                else:
                    params = {**params, "shape": type.shape} if "shape" in params else params
                    params = {"key": keys[position]} if position in keys else params
                    var = Var(type, primitive, inputs, params, node.name)
                if not recording:
                    var = Var(type, ops.detach, (var,))
            found.append(var)

        ys, after = (tuple(found[each] for each in part) for part in (self.ys, self.next))
        ends = [*ys, *after, *(found[each] for each in self.callees)]
        used = {*ends, *(each for var in operations_behind(ends) for each in var.inputs)}
        fixed = tuple(
            x for x in (found[at] for at in self.outside) if x in used and not x.primitive
        )
        state = tuple(found[count : count + len(self.state)])
        mask = None if self.run.mask is None else found[count - 1]
        return Loop(fixed, (*found[:count], *extras), state, after, ys, (), mask), found

    def _is_transpose(self, position: int) -> bool:
        """A program takes a weight as it lies in memory, and does its own transposing."""
        return position in self.operations and self.operations[position][0] is ops.TRANSPOSE


# A step is traced at every call, with the same few shapes. Settings hold slices, so have no hash.
_results: dict[tuple[Any, ...], list[tuple[dict[str, Any], Symbol]]] = {}


def _result(signature: tuple[Any, ...], params: dict[str, Any]) -> Symbol:
    """The result of a primitive, given with the symbols of its operands."""
    known = _results.get(signature, ())
    for settings, symbol in known:
        if settings == params:
            return symbol
    primitive, *operands = signature
    symbol = symbol_for(*result_type(primitive, [each.type for each in operands], params))
    if len(_results) > 4096:
        _results.clear()
    _results[signature] = [(params, symbol), *known[:31]]
    return symbol
