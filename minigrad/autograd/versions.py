"""A leaf that is trained has one node for each value that it has had. These are its versions.

Counting them catches a common mistake: a recurrent state that is carried past an optimiser's step
without `detach`, so that the next gradient reaches weights that are out of date.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from .core import Node


@dataclass(eq=False)
class Lineage:
    """What all the versions of one tensor share."""

    first_serial: int  # the serial of the node from which the first version was made
    updates: int = 0  # how often training has changed it
    oldest_usable: int = 0  # versions with fewer `updates` are from before an optimiser's step
    # Whether a gradient has reached it since the last update. If so, the next write counts as one.
    differentiated: bool = False
    frozen: range = range(0)  # the serials of the nodes made while it was last frozen


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Version(Node):
    """The node of a parameter, or of any leaf that requires a gradient or once did."""

    lineage: Final[Lineage]
    updates: Final[int]  # the lineage's count when this version was made


def owner(node: Node) -> Lineage | Node:
    """The key under which a node's gradient is summed. All versions of a tensor share one."""
    return node.lineage if isinstance(node, Version) else node


def first_serial(node: Node) -> int:
    """No node that was made before this serial depends on the tensor, in any of its versions."""
    return node.lineage.first_serial if isinstance(node, Version) else node.serial


def refuse_stale(reached: Iterable[Node]) -> None:
    """Raise an error if a gradient has reached an outdated version of a tensor.

    Otherwise, mark each tensor that it reached as `differentiated`.
    """
    updates: dict[Lineage, int] = {}
    for node in reached:
        if isinstance(node, Version):
            has_two_versions = updates.setdefault(node.lineage, node.updates) != node.updates
            if has_two_versions or node.updates < node.lineage.oldest_usable:
                raise RuntimeError(
                    f"{node.name or 'A parameter'} has been stepped since this graph was recorded. "
                    "The usual cause is a recurrent state carried over from the last update: "
                    "detach it with `state = mg.detach(state)`. Otherwise, run the forward pass "
                    "again."
                )
    for lineage in updates:
        lineage.differentiated = True


def was_frozen_in(order: list[Node], lineage: Lineage, is_reached: bool) -> bool:
    """Whether this graph may have been computed from the tensor while it required no gradient."""
    if not lineage.frozen:
        return False
    for node in order:
        is_own = owner(node) is lineage or node.serial == lineage.frozen.start
        if is_own and not node.requires_grad:
            return True
        has_lost_its_inputs = node.primitive and not node.inputs and not node.primitive.detaches
        if has_lost_its_inputs and node.serial in lineage.frozen and not is_reached:
            return True
    return order[-1].serial < lineage.frozen.stop
