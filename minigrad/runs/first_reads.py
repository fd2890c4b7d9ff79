"""Finding the first step that reads each element of a value that was made outside the steps."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..autograd.core import Effect, Node
from .elements import (
    NONE,
    Labels,
    carried,
    compact,
    distinct,
    has_effect,
    is_copy,
    is_move,
    kept_axes,
    moved,
    operands,
)
from .loops import Loop

UNREAD = np.iinfo(np.int32).max  # later than any moment


def first_reads(
    nodes: list[Node], moment_of: Mapping[Node, Labels], runs: list[Loop], starts: set[Node]
) -> dict[Node, Labels]:
    """For the values outside the steps, the first moment at which each element is read.

    A value that several steps of a run read whole, such as a weight, belongs to none of them, and
    is left out. `runs` has the run of each moment. The search goes backwards from the steps, and
    ends at `starts`, the initial states. Any node that is in `moment_of` counts as part of a step.
    """
    first: dict[Node, Labels] = {}
    # The first and the last moment at which each value is read, within the first run to read it.
    spans: dict[Node, tuple[int, int]] = {}
    places: dict[Node, np.ndarray] = {}  # each element's position in its tensor
    for node in reversed(nodes):
        outside = [(i, x) for i, x in enumerate(operands(node)) if x not in moment_of]
        if not outside or node in starts or not (node in moment_of or node in first):
            continue
        labels = moment_of[node] if node in moment_of else compact(first[node])
        span = _span(labels) if node in moment_of else spans[node]
        parts = _operand_labels(node, labels)
        for position, operand in outside:
            own = span
            if has_effect(node, Effect.JOINS) and isinstance(parts[position], int):
                own = span if isinstance(labels, int) else (parts[position], parts[position])
            if UNREAD in own:
                continue
            earlier, later = sorted([spans.get(operand, own), own])
            is_one_run = runs[earlier[0]] is runs[later[0]]
            spans[operand] = (earlier[0], max(earlier[1], later[1])) if is_one_run else earlier
            old = first.get(operand, UNREAD)
            if not parts:  # For a slice, touch only its own elements, or T slices would cost T².
                if operand not in places:
                    places[operand] = np.arange(operand.value.size).reshape(operand.value.shape)
                    first[operand] = np.full(operand.value.shape, old, np.int32)
                where = np.broadcast_to(moved(node, places.__getitem__), node.value.shape)
                moments = np.broadcast_to(labels, where.shape).astype(np.int32)
                np.minimum.at(first[operand].reshape(-1), where.ravel(), moments.ravel())
            elif operand in places:
                np.minimum(old, parts[position], out=old, casting="unsafe")
            elif isinstance(old, int) and isinstance(parts[position], int):
                first[operand] = min(old, parts[position])
            else:
                first[operand] = compact(np.minimum(old, parts[position]))
    read = {}
    for node, moments in first.items():
        labels = compact(np.where(moments == UNREAD, NONE, moments))
        first_reader, last_reader = spans[node]
        if len(distinct(labels)) > 1 or first_reader == last_reader:
            read[node] = labels
    return read


def _span(labels: Labels) -> tuple[int, int]:
    moments = distinct(labels)
    return min(moments), max(moments)


def _operand_labels(node: Node, labels: Labels) -> list[Labels]:
    """Label each operand's elements with the least label of the results that they go into.

    The list is empty for a slice or a reshape, which the caller follows element by element.
    """
    sources = operands(node)
    if is_move(node) and not is_copy(node) and not has_effect(node, Effect.JOINS):
        return []
    if isinstance(labels, int) or is_copy(node):
        return [labels] * len(sources)
    assert node.primitive
    if node.primitive.joint_rule and has_effect(node, Effect.JOINS):  # Its rule splits the labels.
        whole, values = np.broadcast_to(labels, node.value.shape), [x.value for x in sources]
        return [*map(compact, node.primitive.joint_rule(whole, node.value, *values, **node.params))]
    parts = []
    for position, source in enumerate(sources):
        shape = source.value.shape
        axes = {new: old for old, new in kept_axes(node, position).items() if shape[old] > 1}
        parts.append(np.minimum.reduce(np.broadcast_arrays(*carried(labels, axes, len(shape)))))
    return parts
