"""Passive nodes, which require no gradient, and how much of their past they keep.

A frozen model is recorded all the same, for pictures and `history`. Nothing ever detaches its
state, though, so an endless loop would fill the memory. Its record is therefore cut when a chain of
passive nodes reaches a limit, which lies far beyond the size of any real loss.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Final

from .core import DISCRETE, Effect, Node, Primitive, Scope, mode
from .versions import Version

# What one chain of passive nodes may hold. The two limits share one budget.
MAX_OPERATIONS = 50_000  # outside scans and `timestep`
MAX_BYTES = 1 << 30
NODE_BYTES = 500  # of a node itself, without its values


@dataclass(eq=False, repr=False, slots=True)
class PassiveNode(Node):
    is_unrecorded: Final[bool] = False  # it has a gradient, but no graph for that was recorded
    budget_used: Final[float] = 0.0  # by the costliest chain that ends here; 1 is all of it
    is_cut: Final[bool] = False  # it let go of its inputs because the budget ran out
    came_from: Final[tuple[int, ...]] = ()  # if it kept no inputs, the serials of some ancestors


class PartOfWeight(PassiveNode):
    """A slice of a parameter, taken under `no_grad`, where `row *= 0` means to change it."""

    __slots__ = ()


def passive_node(
    primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any], value: Any
) -> Node:
    """The node for an operation whose result requires no gradient."""
    scope = mode.scope
    if not primitive.differentiable and primitive.effect is Effect.DRAWS:
        return params.get("kind", Node)(value)
    if not mode.recording:
        return _unrecorded(primitive, inputs, params, value, scope)
    if primitive.detaches:
        return Node(value, primitive, (), params, False, scope)
    used, is_unrecorded = 0.0, False
    for node in inputs:
        if isinstance(node, PassiveNode):
            used, is_unrecorded = max(used, node.budget_used), is_unrecorded or node.is_unrecorded

    is_kept = is_worth_keeping(primitive, inputs, value, scope)
    size = sum(each.nbytes for each in value) if value.dtype.kind == "O" else value.nbytes
    used += (size + NODE_BYTES) / MAX_BYTES
    if (scope.run.outer if scope.run and scope.run.is_call else scope).step is None:
        used += 1 / MAX_OPERATIONS
    is_cut = is_kept and used > 1
    came_from = _ancestors(inputs) if not is_kept else ()
    if is_cut or not is_kept:
        inputs, used = (), 0.0
    return PassiveNode(
        value,
        primitive,
        inputs,
        params,
        scope=scope,
        budget_used=used,
        is_cut=is_cut,
        is_unrecorded=is_unrecorded,
        came_from=came_from,
    )


def _unrecorded(
    primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any], value: Any, scope: Scope
) -> Node:
    """The node for an operation under `no_grad`. It keeps none of its past."""
    kind, lost_gradient = PassiveNode, False
    for node in inputs:
        lost_gradient |= node.requires_grad or (
            isinstance(node, PassiveNode) and node.is_unrecorded
        )
        is_of_weight = type(node) in (Version, PartOfWeight)
        if is_of_weight and len(inputs) == 1 and primitive.effect is Effect.VIEWS:
            kind = PartOfWeight
    return kind(value, primitive, (), params, False, scope, None, None, lost_gradient)


def _ancestors(inputs: tuple[Node, ...]) -> tuple[int, ...]:
    """The serials of a few ancestors, so that a picture can show where an `argmax` came from.

    Unlike the nodes themselves, they keep no graph alive.
    """
    serials: list[int] = []
    while inputs and len(serials) < 16:
        node = max(inputs, key=attrgetter("serial"))
        if isinstance(node, PassiveNode) and node.came_from:
            return node.came_from
        serials += [node.serial] if node.inputs else []
        inputs = node.inputs
    return tuple(serials)


def is_worth_keeping(
    primitive: Primitive, inputs: tuple[Node, ...], value: Any, scope: Scope
) -> bool:
    """Whether an operation belongs in the picture of a model."""
    if scope.step is not None:
        return True
    is_decision = not primitive.differentiable or value.dtype.kind in DISCRETE
    if is_decision and any(node.value.dtype.kind == "f" for node in inputs):
        return False  # or a list of predictions would keep whole training graphs alive
    if scope.modules or scope.run:
        return True
    return any(node.inputs or isinstance(node, Version) for node in inputs)
