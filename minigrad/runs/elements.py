"""Following single elements through a graph, by giving each a whole number as a label.

Pictures leave out the operations that only move elements about. To learn what `outputs[:, -1]`
was taken from, they run the same moves on labels in place of values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.core import Effect, Node, Primitive
from ..autograd.ops.indexing import ROWS
from ..autograd.versions import Version

Labels = Any  # an int for all of a value's elements, or an array that broadcasts to its shape
NONE = -1  # the label of an element that has none


def operation(node: Node) -> Primitive | None:
    """The primitive that made a node, unless the graph has only its result."""
    return node.primitive if node.inputs else None


def has_effect(node: Node, *effects: Effect) -> bool:
    return bool(node.inputs and node.primitive and node.primitive.effect in effects)


def is_padding(node: Node) -> bool:
    """Whether this is `where(real, value, otherwise)`, with which `scan` skips padded rows."""
    function = node.scope.function
    return function is not None and function.is_padding and operation(node) is ops.WHERE


def is_plain(node: Node) -> bool:
    """Whether this is a nameless leaf that requires no gradient, as a NumPy operand becomes."""
    return not (node.inputs or node.name or node.requires_grad)


def is_number(node: Node) -> bool:
    """Whether this is a plain number, such as the 2 in `2 * x`."""
    return is_plain(node) and not node.value.ndim


def is_copy(node: Node) -> bool:
    """Whether this passes its operand's elements on unchanged, each in its own place."""
    return has_effect(node, Effect.COPIES, Effect.CHECKS) or is_padding(node)


def is_lookup(node: Node) -> bool:
    """Whether this picks rows from a table, as an embedding does."""
    is_rows = operation(node) is ops.INDEX and node.params["key"] == ROWS
    return is_rows and not node.inputs[0].inputs


def is_move(node: Node) -> bool:
    """Whether this only rearranges elements. Lookups and joining features count as computing."""
    if operation(node) is ops.CONCATENATE:
        return len(node.inputs) == 1 or node.params["axis"] < node.value.ndim - 1
    if has_effect(node, Effect.VIEWS, Effect.JOINS):
        return not is_lookup(node)
    return is_copy(node)


def is_parameter(node: Node) -> bool:
    """Whether a node is a leaf that is trained, or would be if it were not frozen."""
    return not node.inputs and (node.requires_grad or isinstance(node, Version))


def behind(nodes: list[Node], ends: Iterable[Node]) -> set[Node]:
    """`ends`, and all that they are computed from. `nodes` are in the order of computation."""
    found = set(ends)
    for node in reversed(nodes):
        if node in found:
            found.update(operands(node))
    return found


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


def same_elements(node: Node, among: Container[Node]) -> Node | None:
    """The node in `among` that has the same elements in the same order, whatever its shape."""
    places = np.arange(node.value.size)
    while node not in among:
        if not is_move(node) or not places.size:
            return None
        sources = operands(node)
        if is_copy(node):
            node = sources[0]
            continue
        starts = np.cumsum([0, *(each.value.size for each in sources)])
        numbered = {
            each: np.arange(start, start + each.value.size).reshape(each.value.shape)
            for each, start in zip(sources, starts)
        }
        places = np.broadcast_to(moved(node, numbered.__getitem__), node.value.shape).flat[places]
        first, last = np.searchsorted(starts, [places.min(), places.max()], "right") - 1
        if first != last:
            return None
        node, places = sources[first], places - starts[first]
    return node if np.array_equal(places, np.arange(node.value.size)) else None


def moved(node: Node, labels_of: Callable[[Node], Labels]) -> Labels:
    """The labels of a move's result, given those of its operands."""
    sources = operands(node)
    labels = [labels_of(source) for source in sources]
    if is_copy(node) or all(isinstance(each, int) and each == labels[0] for each in labels):
        return labels[0]
    assert node.primitive
    arrays = [np.broadcast_to(each, source.value.shape) for each, source in zip(labels, sources)]
    positions = [each.value for each in node.inputs[len(sources) :]]
    return compact(np.asarray(node.primitive.forward(*arrays, *positions, **node.params)))


def compact(labels: Labels) -> Labels:
    """Shrink to size 1 each axis along which the labels do not change."""
    if isinstance(labels, int):
        return labels
    if not labels.size:
        return NONE
    for axis, stride in enumerate(labels.strides):
        first = labels[(slice(None),) * axis + (slice(1),)]
        if not stride or (labels == first).all():
            labels = first
    return int(labels.item()) if labels.size == 1 else labels


def distinct(labels: Labels) -> list[int]:
    """The labels that occur, in order. Negative ones mean "no label", and are left out."""
    found = [labels] if isinstance(labels, int) else np.unique(labels).tolist()
    return [label for label in found if label >= 0]


def kept_axes(node: Node, position: int) -> dict[int, int]:
    """Map each axis of an operand along which nothing is mixed to its axis in the result."""
    if not (node.primitive and node.primitive.shape_rule):
        return {}
    shapes = (each.value.shape for each in node.inputs)
    # A reshape's own setting may hold a -1, so the rule is given the shape that came of it.
    params = {"shape": node.value.shape} if node.primitive is ops.RESHAPE else node.params
    return node.primitive.shape_rule(*shapes, **params).kept_axes[position]


def carried(labels: Labels, axes: dict[int, int], ndim: int) -> list[Labels]:
    """Carry labels over to a value of `ndim` axes. `axes` maps the axes that stay to their places.

    If the labels change along an axis that does not stay, each element of the new value comes from
    several labels. The list then has one array for each distinct slice along that axis.
    """
    if isinstance(labels, int):
        return [labels]
    kept = sorted((axis for axis in axes if labels.shape[axis] > 1), key=axes.__getitem__)
    sizes = [1] * ndim
    for axis in kept:
        sizes[axes[axis]] = labels.shape[axis]
    mixed = [axis for axis in range(labels.ndim) if axis not in kept]
    rows = labels.transpose(mixed + kept).reshape(-1, math.prod(sizes))
    unique_rows = {row.tobytes(): row for row in rows}
    return [compact(row.reshape(sizes)) for row in unique_rows.values()]
