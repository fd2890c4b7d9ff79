"""Passive nodes, which require no gradient, and how much of their past they keep.

A frozen model's graph is recorded too, for pictures and `history`. Nothing ever detaches its state,
though, so an endless loop would fill the memory. The graph is therefore cut when a chain of passive
nodes reaches a limit, which lies far beyond the size of any real loss.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

from .core import DISCRETE, Effect, Node, Primitive, Scope, mode
from .versions import Version

# A chain of passive nodes is cut when its fractions of these two limits add up to more than 1.
MAX_OPERATIONS = 50_000  # operations within a scan or a `timestep` do not count
MAX_BYTES = 1 << 30
NODE_BYTES = 500  # the size of a node itself, without its value


@dataclass(eq=False, repr=False, slots=True)
class PassiveNode(Node):
    is_unrecorded: Final[bool] = False  # it would require a gradient, had its graph been recorded
    budget_used: Final[float] = 0.0  # how much of the limits its costliest chain has used, up to 1
    is_cut: Final[bool] = False  # it let go of its inputs because the budget ran out
    came_from: Final[tuple[int, ...]] = ()  # if it kept no inputs, the serials of some ancestors


class PartOfWeight(PassiveNode):
    """A slice of a parameter, taken under `no_grad`.

    `row *= 0` on it raises an error, because the write would not reach the parameter.
    """

    __slots__ = ()


def passive_node(
    primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any], value: Any
) -> Node:
    """The node for an operation whose result requires no gradient."""
    scope = mode.scope
    if not primitive.differentiable and primitive.effect is Effect.DRAWS:
        # Random numbers are a leaf. A dropout mask asks for its own subclass of `Node`.
        return params.get("kind", Node)(value)
    if not mode.recording:
        return _unrecorded(primitive, inputs, params, value, scope)
    if primitive.detaches:
        (source,) = inputs
        while source.inputs and source.primitive and source.primitive.effect is Effect.COPIES:
            (source,) = source.inputs
        # Formulas need to know what was detached. Its serial says so, and keeps no graph alive.
        return Node(value, primitive, (), {"source": source.serial}, False, scope)
    budget_used, is_unrecorded = 0.0, False
    for node in inputs:
        if isinstance(node, PassiveNode):
            budget_used = max(budget_used, node.budget_used)
            is_unrecorded = is_unrecorded or node.is_unrecorded

    keeps_inputs = is_worth_keeping(primitive, inputs, value, scope)
    nbytes = sum(each.nbytes for each in value) if value.dtype.kind == "O" else value.nbytes
    budget_used += (nbytes + NODE_BYTES) / MAX_BYTES
    # A single call of a cell is a run of one step, so look for a loop around that call.
    loop_scope = scope.run.outer if scope.run and scope.run.is_call else scope
    if loop_scope.step is None:
        budget_used += 1 / MAX_OPERATIONS
    is_cut = keeps_inputs and budget_used > 1
    came_from = () if keeps_inputs else _ancestors(inputs)
    if is_cut or not keeps_inputs:
        inputs, budget_used = (), 0.0
    return PassiveNode(
        value,
        primitive,
        inputs,
        params,
        scope=scope,
        budget_used=budget_used,
        is_cut=is_cut,
        is_unrecorded=is_unrecorded,
        came_from=came_from,
    )


def _unrecorded(
    primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any], value: Any, scope: Scope
) -> Node:
    """The node for an operation under `no_grad`. It keeps none of its past."""
    node_class, is_unrecorded = PassiveNode, False
    for node in inputs:
        is_unrecorded |= node.requires_grad or (
            isinstance(node, PassiveNode) and node.is_unrecorded
        )
        is_weight = type(node) in (Version, PartOfWeight)
        if is_weight and len(inputs) == 1 and primitive.effect is Effect.VIEWS:
            node_class = PartOfWeight
    return node_class(value, primitive, (), params, False, scope, None, None, is_unrecorded)


def _ancestors(inputs: tuple[Node, ...]) -> tuple[int, ...]:
    """The serials of a few ancestors, so that a picture can show where an `argmax` came from.

    Unlike the nodes themselves, they keep no graph alive.
    """
    serials: list[int] = []
    while inputs and len(serials) < 16:
        # In `h > 0`, the latest input is the 0. What was computed comes before any such leaf.
        node = max(inputs, key=lambda each: (bool(each.inputs), each.serial))
        if isinstance(node, PassiveNode) and node.came_from:
            return node.came_from
        if node.inputs:
            serials.append(node.serial)
        inputs = node.inputs
    return tuple(serials)


def is_worth_keeping(
    primitive: Primitive, inputs: tuple[Node, ...], value: Any, scope: Scope
) -> bool:
    """Whether a passive node should keep its inputs, because it belongs in a model's picture."""
    if scope.step is not None or (scope.function and scope.function.is_piecewise):
        return True
    is_decision = not primitive.differentiable or value.dtype.kind in DISCRETE
    if is_decision and any(node.value.dtype.kind == "f" for node in inputs):
        return False  # Otherwise a list of predictions would keep whole training graphs alive.
    if scope.modules or scope.run:
        return True
    is_view = primitive.effect is Effect.VIEWS
    if is_view and any(node.name and node.value.size == value.size for node in inputs):
        return True  # `W @ x` reshapes a vector x, and the picture must still find its name.
    return any(node.inputs or isinstance(node, Version) for node in inputs)
