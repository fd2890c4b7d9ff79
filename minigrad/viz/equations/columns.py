"""A step again, as a textbook has it: for one sequence, with vectors as columns.

The batch and all axes of size 1 are gone, and with them the reshapes that only add or remove those.
"""

from __future__ import annotations

import itertools
from typing import Any

from ...autograd import ops
from ...autograd.core import Node, topological
from ...autograd.ops.elementwise import ASTYPE
from ...autograd.ops.indexing import is_basic
from ...autograd.shape_rules import Shape
from ...runs.elements import is_copy, kept_axes
from ...tracing.ir import Type
from .matrices import FLOAT, Matrices, essential, flat, is_number
from .step import Step


def columns_of(step: Step) -> Columns:
    """Weights are split, unless their pieces would overlap."""
    columns = Columns(step, splits_weights=True)
    pieces = [columns.pieces[node] for node in columns.order if node in columns.pieces]
    for a, b in itertools.combinations(pieces, 2):
        if a.weight is b.weight and all({*x} & {*y} for x, y in zip(a.ranges, b.ranges)):
            return Columns(step, splits_weights=False)
    return columns


class Columns(Matrices):
    """Its methods take the step's own nodes, and give the new ones."""

    def __init__(self, step: Step, splits_weights: bool) -> None:
        super().__init__(splits_weights)
        self.step = step
        self.constants: dict[Node, Node] = {}  # other arrays that it uses, with their own nodes
        self.inside: dict[Node, Node] = {}  # the nodes of composite functions, with their results
        self.guarded: set[Node] = set()  # results of those that, like softmax, shift their operand
        self._batch: dict[Node, int] = {}  # its axis
        self._rows = 1  # its size
        self._new: dict[Node, Node] = {}

        for node in (*step.inputs.values(), *step.before.values()):
            if step.batch_axis is not None and node.value.ndim > step.batch_axis:
                self._batch[node], self._rows = step.batch_axis, node.value.shape[step.batch_axis]
            self._new[node] = self.leaf(self._shape(node), node.value.dtype)
        self.inputs = {name: self._new[node] for name, node in step.inputs.items()}
        self.before = {name: self._new[node] for name, node in step.before.items()}
        results = {node.scope.function: node for node in step.operands}
        for node in step.operands:
            new = self._new[node] = self._converted(node)
            if results[node.scope.function] is node:
                self._note_call(node)
            if node.name and new.inputs:
                self.names.setdefault(new, node.name)
        self.after: dict[str, Node] = {}
        for name, node in step.after.items():
            self.after[name] = self._own(node)

        output = step.output or next(iter(step.after.values()))
        as_state = (self.after[name] for name, node in step.after.items() if node is output)
        self.output = next(as_state, None) or self._own(output)
        self.order = topological(*self.after.values(), self.output)
        self.calls = {node: self.calls[node] for node in self.order if node in self.calls}

    def _shape(self, node: Node) -> Shape:
        return tuple(1 if self._batch.get(node) == i else n for i, n in enumerate(node.value.shape))

    def _axes(self, node: Node) -> list[int]:
        """Those that are left."""
        return [axis for axis, size in enumerate(self._shape(node)) if size != 1]

    def _of(self, node: Node) -> Node:
        if node not in self._new:
            self._new[node] = self._given(node)
        return self._new[node]

    def _own(self, result: Node) -> Node:
        """A state or an output needs a node to itself, even if it is only handed on."""
        new = self._of(result)
        if new.inputs and new not in self.after.values():
            return new
        return Node(Type(new.value.shape, new.value.dtype), ops.identity, (new,))

    def _given(self, node: Node) -> Node:
        """A weight, a number, or some other array that the step did not compute."""
        value = node.value
        if node in self.step.weights:
            return self.piece(node, tuple(map(range, value.shape)))
        if value.ndim > 1 and len(value) == self._rows:
            self._batch[node] = 0
        shape = self._shape(node)
        if node.name or node.inputs or not value.size or (value != value.flat[0]).any():
            new = self.leaf(shape, value.dtype)
            self.constants[new] = node
            return new
        number = self.number(value)
        return self.do(ops.BROADCAST_TO, number, shape=flat(shape)) if essential(shape) else number

    def _note_call(self, result: Node) -> None:
        function, operands = result.scope.function, self.step.operands
        if not function or function.is_padding:
            return
        own = [each for each in operands if each.scope.function is function]
        given = dict.fromkeys(self._of(x) for each in own for x in operands[each] if x not in own)
        name, arguments = function.name, [each for each in given if not is_number(each)]
        if name == "forward":  # a module's name implies its weights
            module = result.scope.modules[-1]
            name, arguments = module.attribute or module.name, arguments[:1]
        if arguments and self._new[result] not in given:
            self.calls[self._new[result]] = name, arguments
            if any(each.primitive is ops.detach for each in own):
                self.guarded.add(self._new[result])
            inside = (self._new[each] for each in own if self._new[each] not in given)
            self.inside |= dict.fromkeys(inside, self._new[result])

    def _converted(self, node: Node) -> Node:
        sources = self.step.operands[node]
        operands = tuple(map(self._of, sources))
        has_few_axes = all(len(self._axes(each)) <= 2 for each in sources)
        is_weights_slice = node.primitive is ops.INDEX and sources[0] in self.step.weights
        keeps_rows_apart = self._follow_batch(node) or self._rows == 1
        result = None
        if keeps_rows_apart and len(self._axes(node)) <= 2 and (has_few_axes or is_weights_slice):
            result = self._rewritten(node, sources)
        if result is None:
            assert node.primitive
            value = self.leaf(self._shape(node), node.value.dtype).value
            result = Node(value, node.primitive, operands)
            *given, made = (str(essential(self._shape(x))) for x in (*sources[:2], node))
            what = f"{node.primitive.name} on {' and '.join(given)}"
            self.obstacles[result] = f"uses {what}, to give {made}"
        return self.do(ops.detach, result) if node in self.step.detached else result

    def _follow_batch(self, node: Node) -> bool:
        """Note which of a result's axes is the batch. It is False if the operation mixes that."""
        places: set[int | None] = set()
        for position, source in enumerate(self.step.operands[node]):
            if (axis := self._batch.get(source)) is None:
                continue
            if is_copy(node) or node.primitive is ops.detach:
                places.add(axis)
            elif node.primitive is ops.INDEX and is_basic(node.params["key"]):
                picked, place = _picks(node.params["key"], source.value.shape)[axis]
                places.add(place if len(picked) == self._rows else None)
            else:
                places.add(kept_axes(node, position).get(axis))
        if len(places) == 1 and (place := next(iter(places))) is not None:
            self._batch[node] = place
        return node in self._batch or not places

    def _rewritten(self, node: Node, sources: tuple[Node, ...]) -> Node | None:
        """An operation on two axes, or None if it is of a kind that has no such form."""
        primitive, params, x = node.primitive, node.params, self._of(sources[0])
        assert primitive
        if primitive is ASTYPE and node.value.dtype.kind != sources[0].value.dtype.kind:
            return self.do(ASTYPE, x, dtype=FLOAT) if node.value.dtype.kind == "f" else None
        if is_copy(node) and primitive is not ops.detach:
            return x
        if primitive.elementwise or primitive is ops.BROADCAST_TO:
            return self._broadcast(node, sources)
        if primitive is ops.RESHAPE:
            return x if x.value.shape == flat(self._shape(node)) else None
        if primitive is ops.TRANSPOSE:
            places = [params["axes"].index(axis) for axis in self._axes(sources[0])]
            return x if places == sorted(places) else self.turned(x)
        if primitive in (ops.SUM, ops.MAX, ops.MIN):
            own = enumerate(self._axes(sources[0]))
            axes = tuple(place for place, axis in own if axis in params["axis"])
            return self.upright(self.do(primitive, x, axis=axes, keepdims=True)) if axes else x
        if primitive in (ops.MATMUL, ops.AFFINE):
            return self._product(node, sources)
        if primitive is ops.INDEX and is_basic(params["key"]):
            return self._indexed(sources[0], params["key"])
        if primitive in (ops.CONCATENATE, ops.STACK):
            return self._joined(node, sources) if sources[1:] else x
        return None

    def _laid(self, source: Node, places: list[int], result: Node) -> Node:
        """An operand whose axes go to these places: a row, if it lies along a matrix's second."""
        is_row = places and places == self._axes(result)[1:]
        return self.turned(self._of(source)) if is_row else self._of(source)

    def _broadcast(self, node: Node, sources: tuple[Node, ...]) -> Node | None:
        assert node.primitive
        operands = []
        for source in sources:
            places = [axis + node.value.ndim - source.value.ndim for axis in self._axes(source)]
            if not {*places} <= {*self._axes(node)}:
                return None
            operands.append(self._laid(source, places, node))
        shape = flat(self._shape(node))
        if node.primitive is ops.BROADCAST_TO:
            return self.do(ops.BROADCAST_TO, *operands, shape=shape)
        is_outer = 1 not in shape and all(each.value.shape.count(1) == 1 for each in operands)
        if node.primitive is ops.multiply and is_outer:
            return self.do(ops.MATMUL, *sorted(operands, key=lambda each: each.value.shape[1]))
        return self.do(node.primitive, *operands)

    def _joined(self, node: Node, sources: tuple[Node, ...]) -> Node | None:
        axis, parts = node.params["axis"], []
        if axis not in self._axes(node):
            return None
        for source in sources:
            places = self._axes(source)
            if node.primitive is ops.STACK:
                places = [each + 1 if each >= axis else each for each in places]
            parts.append(self._laid(source, places, node))
        return self.do(ops.CONCATENATE, *parts, axis=self._axes(node).index(axis))

    def _product(self, node: Node, sources: tuple[Node, ...]) -> Node | None:
        matrices = []
        for source in sources[:2]:
            axes, last = self._axes(source), source.value.ndim - 1
            if any(axis < last - 1 for axis in axes):
                return None  # a stack of products
            matrices.append(self.turned(self._of(source)) if axes == [last] else self._of(source))
        left, right = matrices
        right = self.turned(right) if node.primitive is ops.AFFINE else right
        if left.value.shape[1] != right.value.shape[0]:
            return None
        if left.value.shape[0] == 1:  # x W is written Wᵀ x
            left, right = self.turned(right), self.turned(left)
        product = self.times(left, right)
        for bias in sources[2:]:
            product = self.do(ops.add, product, self._laid(bias, [node.value.ndim - 1], node))
        return product

    def _indexed(self, source: Node, key: tuple[Any, ...]) -> Node | None:
        picks = [picked for picked, _ in _picks(key, source.value.shape)]
        if not all(len(each) == 1 or (each and each.step == 1) for each in picks):
            return None
        ranges = tuple(range(each[0], each[-1] + 1) for each in picks)
        if source in self.step.weights and self.splits_weights:
            return self.piece(source, ranges)
        if len(self._axes(source)) > 2:
            return None
        result = self._of(source)
        for place, axis in enumerate(self._axes(source)):
            result = self.sliced(result, place, ranges[axis])
        return self.upright(result)


def _picks(key: tuple[Any, ...], shape: Shape) -> list[tuple[range, int | None]]:
    """For each axis, the positions that a plain index picks, and their axis in the result."""
    parts: list[Any] = list(key) if ... in key else [*key, ...]
    used = sum(part is not None and part is not ... for part in parts)
    at = parts.index(...)
    parts[at : at + 1] = [slice(None)] * (len(shape) - used)
    picks: list[tuple[range, int | None]] = []
    places = itertools.count()
    for part in parts:
        if part is None:
            next(places)
        elif isinstance(part, slice):
            picks.append((range(shape[len(picks)])[part], next(places)))
        else:
            first = range(shape[len(picks)])[part]
            picks.append((range(first, first + 1), None))
    return picks
