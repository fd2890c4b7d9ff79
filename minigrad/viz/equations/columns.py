"""A step again, as a textbook has it: for one sequence, on numbers, columns and matrices.

Every value here has two axes, and a vector is a column. The batch and all axes of size 1 are gone,
so reshapes that only add or remove those are too. A slice of a packed product becomes the product
of a slice of its weight. The nodes are ordinary ones, so the engine's rules apply to them.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.graph import Node, topological
from ...autograd.ops.indexing import is_basic
from ...autograd.primitive import Primitive, Shape
from ...compiler.ir import Type, result_type
from ...compiler.symbol import symbol_for
from ...runs.elements import is_copy, kept_axes
from .step import Step

FLOAT = np.dtype(np.float64)


class Piece(NamedTuple):
    """All of a weight, or a block of it."""

    weight: Node
    ranges: tuple[range, ...]  # one for each of the weight's own axes


def is_number(node: Node) -> bool:
    return isinstance(node.value, np.ndarray) and node.value.size == 1


def flat(shape: Shape) -> tuple[int, int]:
    """The two axes of a value of this shape."""
    first, *others = [size for size in shape if size != 1] or [1]
    return first, math.prod(others)


class Columns:
    def __init__(self, step: Step, splits_weights: bool = True) -> None:
        self.step, self.splits_weights = step, splits_weights
        self.names: dict[Node, str] = {}  # that the cell gave
        self.pieces: dict[Node, Piece] = {}
        self.constants: dict[Node, Node] = {}  # other arrays that it uses, with their own nodes
        self.calls: dict[Node, tuple[str, list[Node]]] = {}  # the results of composite functions
        self.inside: dict[Node, Node] = {}  # the rest of those, with their results
        self.obstacles: dict[Node, str] = {}  # what has no such form, and why
        self._made: dict[object, Node] = {}
        self._batch: dict[Node, int] = {}  # the axis, in the step's own nodes
        self._size = 1  # of the batch
        self._new: dict[Node, Node] = {}

        for node in (*step.inputs.values(), *step.before.values()):
            if step.batch_axis is not None and node.value.ndim > step.batch_axis:
                self._batch[node], self._size = step.batch_axis, node.value.shape[step.batch_axis]
            self._new[node] = self._leaf(self._shape(node), node.value.dtype)
        self.inputs = {name: self._new[node] for name, node in step.inputs.items()}
        self.before = {name: self._new[node] for name, node in step.before.items()}
        for node in step.operands:
            self._new[node] = self._converted(node)
            if node.scope.function and not node.scope.function.is_padding:
                self._note_call(node)
            if node.name and self._new[node].inputs:
                self.names.setdefault(self._new[node], node.name)
        self.after = {name: self._own(self._of(node)) for name, node in step.after.items()}
        self.order = topological(*self.after.values())
        self.calls = {node: self.calls[node] for node in self.order if node in self.calls}
        # The functions, such as softmax, that shift their argument so that nothing overflows.
        detached = (node for node in self.order if node.primitive is ops.detach)
        self.guarded = {self.inside[node] for node in detached if node in self.inside}

    @classmethod
    def of(cls, step: Step) -> Columns:
        """Weights are split unless their pieces would overlap."""
        columns = cls(step)
        pieces = [columns.pieces[node] for node in columns.order if node in columns.pieces]
        for number, (weight, ranges) in enumerate(pieces):
            for other, its_ranges in pieces[:number]:
                if other is weight and all({*a} & {*b} for a, b in zip(ranges, its_ranges)):
                    return cls(step, splits_weights=False)
        return columns

    # Making nodes

    def make(self, primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        """The node for an operation; the same one, if it is asked for again. It is a tracer too."""
        inputs = tuple(self.number(x.value) if is_number(x) else x for x in inputs)
        if primitive is ops.TRANSPOSE and inputs[0].value.size == 1:
            return inputs[0]
        if primitive is inputs[0].primitive is ops.TRANSPOSE and inputs[0] not in self.names:
            return inputs[0].inputs[0]
        key = primitive, inputs, repr(params)
        if key not in self._made:
            types = [Type(each.value.shape, each.value.dtype) for each in inputs]
            value = symbol_for(*result_type(primitive, types, params))
            self._made[key] = Node(value, primitive, inputs, params)
        return self._made[key]

    def number(self, value: np.ndarray) -> Node:
        exact = (
            float(str(value.ravel()[0])) if value.dtype.kind == "f" else value.item()
        )  # as typed
        return self._made.setdefault((exact, type(exact)), Node(np.full((1, 1), exact)))

    def _do(self, primitive: Primitive, *inputs: Node, **params: Any) -> Node:
        return self.make(primitive, inputs, params)

    def _turned(self, node: Node) -> Node:
        return self._do(ops.TRANSPOSE, node, axes=(1, 0))

    def _upright(self, node: Node) -> Node:
        return self._turned(node) if node.value.shape[0] == 1 else node

    def _leaf(self, shape: Shape, dtype: np.dtype = FLOAT) -> Node:
        node = Node(symbol_for(flat(shape), FLOAT if dtype.kind == "f" else dtype))
        if sum(size != 1 for size in shape) > 2:
            self.obstacles[node] = f"has a value of shape {tuple(x for x in shape if x != 1)}"
        return node

    def _own(self, state: Node) -> Node:
        """A state needs a node to itself, even if it is only handed on."""
        is_taken = not state.inputs or self._made.get(("state", state))
        self._made["state", state] = state
        return (
            Node(symbol_for(state.value.shape, state.value.dtype), ops.identity, (state,))
            if is_taken
            else state
        )

    def _piece(self, weight: Node, ranges: tuple[range, ...]) -> Node:
        piece = Piece(weight, ranges)
        if piece not in self._made:
            self._made[piece] = self._leaf(tuple(map(len, ranges)))
            self.pieces[self._made[piece]] = piece
        return self._made[piece]

    # From the step's own nodes

    def _shape(self, node: Node) -> Shape:
        return tuple(1 if self._batch.get(node) == i else n for i, n in enumerate(node.value.shape))

    def _axes(self, node: Node) -> list[int]:
        """Those that are left."""
        return [axis for axis, size in enumerate(self._shape(node)) if size != 1]

    def _of(self, node: Node) -> Node:
        if node not in self._new:
            value = node.value
            if node in self.step.weights:
                self._new[node] = self._piece(node, tuple(map(range, value.shape)))
            elif value.size and not (node.name or node.inputs) and (value == value.flat[0]).all():
                self._batch |= {node: 0} if value.shape[:1] == (self._size,) else {}
                number, shape = self.number(value), flat(self._shape(node))
                self._new[node] = (
                    self._do(ops.BROADCAST_TO, number, shape=shape) if shape != (1, 1) else number
                )
            else:
                self._batch |= {node: 0} if value.ndim > 1 and len(value) == self._size else {}
                self._new[node] = self._leaf(self._shape(node), value.dtype)
                self.constants[self._new[node]] = node
        return self._new[node]

    def _note_call(self, node: Node) -> None:
        """Each operation of a composite function is taken for its result, until another follows."""
        function, operands = node.scope.function, self.step.operands
        own = [each for each in operands if each.scope.function is function]
        if node is own[-1] and function and self._new[node].inputs:
            given = dict.fromkeys(
                self._of(x) for each in own for x in operands[each] if x not in own
            )
            name, arguments = function.name, [each for each in given if not is_number(each)]
            if name == "forward":  # a module's name implies its weights
                module = node.scope.modules[-1]
                name, arguments = module.attribute or module.name, arguments[:1]
            if arguments and self._new[node] not in given:
                self.calls[self._new[node]] = name, arguments
                self.inside |= {
                    self._new[x]: self._new[node] for x in own if self._new[x] not in given
                }

    def _converted(self, node: Node) -> Node:
        primitive, sources = node.primitive, self.step.operands[node]
        assert primitive
        new = [self._of(each) for each in sources]
        places = {self._batch_after(node, i) for i, x in enumerate(sources) if x in self._batch}
        if len(places) == 1 and None not in places:
            self._batch[node] = next(filter(lambda x: x is not None, places)) or 0
        result = None
        is_weights_slice = primitive is ops.INDEX and sources[0] in self.step.weights
        if len(self._axes(node)) <= 2 and (node in self._batch or not places or self._size == 1):
            if is_weights_slice or all(len(self._axes(each)) <= 2 for each in sources):
                result = self._rewritten(node, sources, new)
        if result is None:
            dtype = FLOAT if node.value.dtype.kind == "f" else node.value.dtype
            result = Node(symbol_for(flat(self._shape(node)), dtype), primitive, tuple(new))
            shapes = [tuple(n for n in self._shape(x) if n != 1) for x in (*sources[:2], node)]
            self.obstacles[result] = (
                f"uses {primitive.name} on {' and '.join(map(str, shapes[:-1]))} to give {shapes[-1]}"
            )
        return self._do(ops.detach, result) if node in self.step.detached else result

    def _batch_after(self, node: Node, position: int) -> int | None:
        sources = self.step.operands[node]
        axis = self._batch[sources[position]]
        if is_copy(node) or node.primitive is ops.detach:
            return axis
        if node.primitive is ops.INDEX and is_basic(node.params["key"]):
            picked, place = _picks(node.params["key"], sources[0].value.shape)[axis]
            return place if len(picked) == self._size else None
        return kept_axes(node, position).get(axis) if node.inputs else None

    def _rewritten(self, node: Node, sources: tuple[Node, ...], new: list[Node]) -> Node | None:
        """An operation on two axes, or None if it needs more, or is of another kind."""
        primitive, params, axes, x = node.primitive, node.params, self._axes(node), new[0]
        assert primitive

        def laid(position: int, places: list[int], onto: list[int] = axes) -> Node:
            """An operand whose axes go to these places: a row, if it lies along the second."""
            return (
                self._turned(new[position])
                if len(onto) == 2 and places == onto[1:]
                else new[position]
            )

        def from_the_end(position: int) -> list[int]:
            source = sources[position]
            return [axis + node.value.ndim - source.value.ndim for axis in self._axes(source)]

        if primitive is ops.elementwise.ASTYPE and node.value.dtype != sources[0].value.dtype:
            is_float = node.value.dtype.kind == "f"
            return (
                (x if x.value.dtype == FLOAT else self._do(primitive, x, dtype=FLOAT))
                if is_float
                else None
            )
        if is_copy(node) and primitive is not ops.detach:
            return x
        if primitive.elementwise or primitive is ops.BROADCAST_TO:
            if not all({*from_the_end(i)} <= {*axes} for i in range(len(new))):
                return None
            operands = [laid(i, from_the_end(i)) for i in range(len(new))]
            if primitive is ops.BROADCAST_TO:
                return self._do(primitive, *operands, shape=flat(self._shape(node)))
            column, row = sorted(operands, key=lambda each: each.value.shape[1])[
                :: len(new) - 1 or 1
            ] * (2 if len(new) == 1 else 1)
            if (
                primitive is ops.multiply
                and column.value.shape[1] == row.value.shape[0] == 1
                and len(axes) == 2
            ):
                return self._do(ops.MATMUL, column, row)
            return self.make(primitive, tuple(operands), {})
        if primitive is ops.RESHAPE:
            return x if x.value.shape == flat(self._shape(node)) else None
        if primitive is ops.TRANSPOSE:
            places = [params["axes"].index(axis) for axis in self._axes(sources[0])]
            return x if places == axes else self._turned(x)
        if primitive in (ops.SUM, ops.MAX, ops.MIN):
            reduced = tuple(
                i for i, axis in enumerate(self._axes(sources[0])) if axis in params["axis"]
            )
            return (
                self._upright(self._do(primitive, x, axis=reduced, keepdims=True)) if reduced else x
            )
        if primitive in (ops.MATMUL, ops.AFFINE):
            return self._product(node, sources, new)
        if primitive is ops.INDEX and is_basic(params["key"]):
            return self._indexed(sources[0], params["key"])
        if primitive in (ops.CONCATENATE, ops.STACK) and (len(new) == 1 or params["axis"] in axes):
            shift = primitive is ops.STACK
            parts = [
                laid(i, [axis + (shift and axis >= params["axis"]) for axis in self._axes(each)])
                for i, each in enumerate(sources)
            ]
            return (
                self._do(ops.CONCATENATE, *parts, axis=axes.index(params["axis"])) if new[1:] else x
            )
        return None

    def _product(self, node: Node, sources: tuple[Node, ...], new: list[Node]) -> Node | None:
        matrices = []
        for source, each in zip(sources[:2], new):
            axes, last = self._axes(source), source.value.ndim - 1
            if any(axis < last - 1 for axis in axes):
                return None  # a stack of products
            matrices.append(self._turned(each) if axes == [last] else each)
        left, right = matrices
        right = self._turned(right) if node.primitive is ops.AFFINE else right
        if left.value.shape[1] != right.value.shape[0]:
            return None
        if left.value.shape[0] == 1:  # x W is written Wᵀ x
            left, right = self._turned(right), self._turned(left)
        product = self._times(left, right)
        if len(new) == 2:
            return product
        return self._do(
            ops.add,
            product,
            new[2]
            if product.value.shape[1] == 1 or sources[2].value.size == 1
            else self._turned(new[2]),
        )

    def _times(self, left: Node, right: Node) -> Node:
        """W [x; h] is written W_x x + W_h h."""
        if 1 in (left.value.size, right.value.size):
            return self._do(ops.multiply, left, right)
        is_joined = right.primitive is ops.CONCATENATE and right.params.get("axis") == 0
        if not (is_joined and right not in self.names and self._can_split(left, 1)):
            return self._do(ops.MATMUL, left, right)
        ends = np.cumsum([part.value.shape[0] for part in right.inputs]).tolist()
        terms = [
            self._times(self._sliced(left, 1, range(end - part.value.shape[0], end)), part)
            for part, end in zip(right.inputs, ends)
        ]
        return functools.reduce(functools.partial(self._do, ops.add), terms)

    # Slices

    def _indexed(self, source: Node, key: tuple[Any, ...]) -> Node | None:
        ranges = tuple(picked for picked, _ in _picks(key, source.value.shape))
        if any((each.step != 1 and len(each) > 1) or not each for each in ranges):
            return None
        ranges = tuple(range(each[0], each[-1] + 1) for each in ranges)
        if source in self.step.weights and self.splits_weights:
            return self._piece(source, ranges)
        if len(self._axes(source)) > 2:
            return None
        result = self._of(source)
        for place, axis in enumerate(self._axes(source)):
            result = self._sliced(result, place, ranges[axis])
        return self._upright(result)

    def _can_split(self, node: Node, axis: int) -> bool:
        """Whether slices along this axis can be taken of weights instead."""
        if not self.splits_weights or any(
            node in x for x in (self.names, self.calls, self.obstacles)
        ):
            return False
        if node.primitive is ops.TRANSPOSE:
            return self._can_split(node.inputs[0], 1 - axis)
        if node.primitive is ops.MATMUL:
            return self._can_split(node.inputs[axis], axis)
        if node.primitive and node.primitive.elementwise:
            return all(x.value.shape[axis] == 1 or self._can_split(x, axis) for x in node.inputs)
        return node in self.pieces

    def _sliced(self, node: Node, axis: int, picked: range) -> Node:
        if node.value.shape[axis] in (1, len(picked)):
            return node
        if not self._can_split(node, axis):
            key = (slice(None),) * axis + (slice(picked.start, picked.stop),)
            return self._do(ops.INDEX, node, key=key)
        if node.primitive is ops.TRANSPOSE:
            return self._turned(self._sliced(node.inputs[0], 1 - axis, picked))
        if node.primitive is ops.MATMUL:
            factors = list(node.inputs)
            factors[axis] = self._sliced(factors[axis], axis, picked)
            return self._times(*factors)
        if node.primitive:
            operands = tuple(self._sliced(each, axis, picked) for each in node.inputs)
            return self.make(node.primitive, operands, node.params)
        weight, ranges = self.pieces[node]
        own = [number for number, each in enumerate(ranges) if len(each) > 1][axis]
        part = ranges[own][picked.start : picked.stop]
        piece = self._piece(weight, (*ranges[:own], part, *ranges[own + 1 :]))
        return self._turned(piece) if axis == 0 and len(picked) == 1 else piece


def _picks(key: tuple[Any, ...], shape: Shape) -> list[tuple[range, int | None]]:
    """For each axis, the positions that a plain index picks, and their axis in the result."""
    parts = list(key) if any(part is ... for part in key) else [*key, ...]
    used = sum(part is not None and part is not ... for part in parts)
    at = next(number for number, part in enumerate(parts) if part is ...)
    parts[at : at + 1] = [slice(None)] * (len(shape) - used)
    picks: list[tuple[range, int | None]] = []
    place = 0
    for part in parts:
        if isinstance(part, slice):
            picks.append((range(shape[len(picks)])[part], place))
        elif part is not None:
            first = range(shape[len(picks)])[part]
            picks.append((range(first, first + 1), None))
            continue
        place += 1
    return picks
