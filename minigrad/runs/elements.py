"""Following single elements through a graph, by giving each a whole number as a label.

Pictures leave out the operations that only move elements about. To learn what `outputs[:, -1]`
was taken from, they run the same moves on labels in place of values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.graph import Node
from ..autograd.ops.indexing import ROWS
from ..autograd.primitive import Effect, Primitive

Labels = Any  # an int for all of a value's elements, or an array that broadcasts to its shape


def operation(node: Node) -> Primitive | None:
    """The primitive that made a node, unless the graph has only its result."""
    return node.primitive if node.inputs else None


def has_effect(node: Node, *effects: Effect) -> bool:
    return bool(node.inputs and node.primitive and node.primitive.effect in effects)


def is_padding(node: Node) -> bool:
    """Whether this is `where(real, value, otherwise)`, with which `scan` skips padded rows."""
    function = node.scope.function
    return function is not None and function.is_padding and operation(node) is ops.WHERE


def is_copy(node: Node) -> bool:
    return has_effect(node, Effect.COPIES, Effect.CHECKS) or is_padding(node)


def is_lookup(node: Node) -> bool:
    """Whether this picks rows from a table, as an embedding does."""
    is_rows = operation(node) is ops.INDEX and node.params["key"] == ROWS
    return is_rows and not node.inputs[0].inputs


def is_move(node: Node) -> bool:
    """Whether this only rearranges. Lookups and joining features count as mathematics."""
    if operation(node) is ops.CONCATENATE:
        return len(node.inputs) == 1 or node.params["axis"] < node.value.ndim - 1
    return not is_lookup(node) if has_effect(node, Effect.VIEWS, Effect.JOINS) else is_copy(node)


def is_mask(leaf: Node, reader: Node) -> bool:
    """Whether a constant picks or scales another value's elements, as dropout's does."""
    if operation(reader) is ops.WHERE:
        return reader.inputs[0] is leaf
    return (
        operation(reader) is ops.multiply
        and bool(reader.scope.modules)
        and reader.inputs[1] is leaf
    )


def operands(node: Node) -> tuple[Node, ...]:
    """A node's inputs, without the masks of padding and the positions of an index."""
    if node.primitive is ops.INDEX:
        return node.inputs if len(node.inputs) < 2 or is_lookup(node) else node.inputs[:1]
    return node.inputs[1:2] if node.primitive is ops.WHERE and is_padding(node) else node.inputs


def underlying(node: Node) -> Node:
    """What a chain of moves started from, or the first named tensor on the way there."""
    while not node.name and is_move(node) and len(operands(node)) == 1:
        node = operands(node)[0]
    return node


def moved(node: Node, labels_of: Callable[[Node], Labels]) -> Labels:
    """The labels of a move's result, given those of its operands."""
    sources = operands(node)
    labels = [labels_of(source) for source in sources]
    if is_copy(node) or all(isinstance(each, int) and each == labels[0] for each in labels):
        return labels[0]
    assert node.primitive
    arrays = [np.broadcast_to(each, source.value.shape) for each, source in zip(labels, sources)]
    positions = [each.value for each in node.inputs[len(sources) :]]
    return compact(node.primitive.forward(*arrays, *positions, **node.params))


def compact(labels: Labels) -> Labels:
    """Shrink to size 1 each axis along which the labels do not change."""
    labels = np.asarray(labels)
    if not labels.size:
        return -1
    for axis, stride in enumerate(labels.strides):
        first = labels[(slice(None),) * axis + (slice(1),)]
        if not stride or (labels == first).all():
            labels = first
    return int(labels.item()) if labels.size == 1 else labels


def distinct(labels: Labels) -> list[int]:
    """The labels that occur, without the negative ones, which stand for none."""
    found = [labels] if isinstance(labels, int) else np.unique(labels).tolist()
    return [label for label in found if label >= 0]


def kept_axes(node: Node, position: int) -> dict[int, int]:
    """For each axis of an operand along which the operation mixes nothing, the result's axis."""
    if not (node.primitive and node.primitive.layout):
        return {}
    shapes = (each.value.shape for each in node.inputs)
    return node.primitive.layout(*shapes, **node.params).kept_axes[position]


def carried(labels: np.ndarray, axes: dict[int, int], shape: tuple[int, ...]) -> Labels:
    """The labels for a value of this shape, or None if they change along an axis that it lacks."""
    sizes = [1] * len(shape)
    for axis, size in enumerate(labels.shape):
        if size > 1:
            if axis not in axes or shape[axes[axis]] != size:
                return None
            sizes[axes[axis]] = size
    return labels.reshape(sizes)
