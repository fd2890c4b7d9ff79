"""Which boxes each box is computed from.

One pass through the graph notes, for each element of each value, the boxes that reach it without
passing another. So every arrow is a real dependence, and every dependence has a path of arrows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Effect, Node
from ...runs.elements import (
    NONE,
    Labels,
    carried,
    has_effect,
    is_move,
    kept_axes,
    moved,
    operands,
    operation,
)


class Strand(NamedTuple):
    """For each element of a value, one box that it comes from. A value may have several strands."""

    makers: Labels  # the boxes' numbers
    weights: tuple[Node, ...] = ()  # those that have multiplied it on the way
    has_weight_label: bool = False  # only the first weight matrix on a path labels its arrow


class Wiring:
    """Call `visit` for each node in order. `arrows` has each pair of boxes, with its weights."""

    def __init__(self, weights: dict[Node, list[Node]]) -> None:
        self.weights = weights
        self.strands: dict[Node, list[Strand]] = {}
        self.arrows: dict[tuple[int, int], dict[Node, None]] = defaultdict(dict)

    def visit(self, node: Node, boxes: list[Labels], given: dict[Node, list[Labels]]) -> None:
        """Note where a node comes from, and add the arrows into its own `boxes`, if it has any.

        `given` has boxes that stand in for some of its operands.
        """
        incoming = [
            [*map(Strand, given[each])] if each in given else self.strands.get(each, [])
            for each in operands(node)
        ]
        strands = self._through(node, incoming) if any(incoming) else []
        for makers in boxes:  # several, if it is two states at once
            self.join(strands, makers)
        self.strands[node] = [Strand(boxes[0])] if boxes else strands

    def join(self, strands: Iterable[Strand], makers: Labels) -> None:
        """Add the arrows that bring these strands to some boxes."""
        for sources, weights, _ in strands:
            pairs: Iterable[tuple[int, int]] = [(sources, makers)]
            if not (isinstance(sources, int) and isinstance(makers, int)):
                pairs = zip(*(x.ravel().tolist() for x in np.broadcast_arrays(sources, makers)))
            for pair in dict.fromkeys(pairs):
                if NONE not in pair:
                    self.arrows[pair] |= dict.fromkeys(weights)

    def join_if_whole(self, source: Node, makers: Labels) -> None:
        """Add the arrows from a value of which an unknown part was used.

        They are certain only if all its elements come from the same boxes, so else none is added.
        """
        strands = self.strands.get(source, [])
        if all(type(each.makers) is int for each in strands):
            self.join(strands, makers)

    def _through(self, node: Node, incoming: list[list[Strand]]) -> list[Strand]:
        """The strands of an operation's result, given those of each operand."""
        weights = self._multipliers(node)
        strands = [strand for each in incoming for strand in each]
        is_plain = all(type(strand.makers) is int for strand in strands)
        if is_plain and not weights and not has_effect(node, Effect.JOINS):  # the usual case
            return strands if len(incoming) == 1 else list(dict.fromkeys(strands))
        if is_move(node) or (has_effect(node, Effect.JOINS) and not is_plain and not weights):
            return _moved(node, incoming)
        found: dict[object, Strand] = {}
        is_product = bool(weights) and operation(node) in (ops.AFFINE, ops.MATMUL)
        for position, strands in enumerate(incoming):
            for strand in strands:
                if weights and not strand.has_weight_label:
                    all_weights = tuple(dict.fromkeys(strand.weights + weights))
                    strand = Strand(strand.makers, all_weights, is_product)
                if isinstance(strand.makers, int):
                    found[strand] = strand
                    continue
                for makers in carried(strand.makers, kept_axes(node, position), node.value.ndim):
                    key = np.shape(makers), np.asarray(makers).tobytes(), *strand[1:]
                    found[key] = strand._replace(makers=makers)
        return list(found.values())

    def _multipliers(self, node: Node) -> tuple[Node, ...]:
        """The weights among a node's operands, without those that are only added."""
        if self.weights.keys().isdisjoint(node.inputs) or node.primitive in (ops.add, ops.subtract):
            return ()
        factors = node.inputs[:2] if node.primitive is ops.AFFINE else node.inputs
        return tuple([weight for each in factors for weight in self.weights.get(each, ())])


def _moved(node: Node, incoming: list[list[Strand]]) -> list[Strand]:
    """Strands with the same weights move together, one from each operand at a time."""
    groups: dict[tuple[int, tuple[Node, ...], bool], dict[Node, Labels]] = defaultdict(dict)
    for operand, strands in dict(zip(operands(node), incoming)).items():
        for number, strand in enumerate(strands):
            groups[number, strand.weights, strand.has_weight_label][operand] = strand.makers
    return [
        Strand(moved(node, lambda each: makers.get(each, NONE)), weights, has_weight_label)  # noqa: B023
        for (_, weights, has_weight_label), makers in groups.items()
    ]
