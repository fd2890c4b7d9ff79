"""The graph: one node for each operation that ran, pointing back at its operands."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .context import Scope, context

if TYPE_CHECKING:
    from weakref import ref

    from .primitive import Primitive
    from .tensor import Tensor

NOWHERE = Scope()

# A frozen layer needs no gradient and is recorded only to be drawn. Such a record is cut after
# this many operations outside time steps, so that a long-running loop does not grow without end.
# An `argmax` or a comparison starts at the limit, or it would keep a whole training graph alive.
MAX_IDLE_DEPTH = 64

# The gaps let a node that stands for many operations be expanded without renumbering the others.
_clock = itertools.count(step=1 << 32)


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A value, and the operation that made it. A node without inputs is a leaf.

    Nothing ever writes to `value`, so a graph can be differentiated or drawn at any later time.
    Every strong reference points back in time, so dropping the last tensor frees the graph.
    """

    value: Any  # a NumPy array
    primitive: Primitive | None = None
    inputs: tuple[Node, ...] = ()
    params: dict[str, Any] = field(default_factory=dict)  # static arguments, such as an axis
    scope: Scope = NOWHERE
    requires_grad: bool = False
    idle_depth: int = 0  # see MAX_IDLE_DEPTH
    unrecorded: bool = False  # it has a gradient, but the graph for that was not recorded
    name: str | None = None
    owner: ref[Tensor] | None = None  # the tensor whose `.grad` this node's gradient goes to
    updates: int = 0  # how often an optimiser had stepped the owner when the node was made
    serial: int = field(default_factory=_clock.__next__)  # later nodes have larger serials

    def __repr__(self) -> str:
        kind = self.primitive.name if self.primitive else "leaf"
        return f"Node({kind}, shape={self.value.shape}, name={self.name!r})"


def record(
    primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any], value: Any
) -> Node:
    """Make the node for an operation that has given `value`. Every operation ends up here."""
    for node in inputs:
        if node.requires_grad:
            if context.recording and primitive.differentiable and value.dtype.kind == "f":
                return Node(value, primitive, inputs, params, context.scope, True)  # requires_grad
            break
    return _without_gradient(Node(value, primitive, inputs, params, context.scope))


def _without_gradient(node: Node) -> Node:
    """No gradient passes this node, so it keeps its operands only within a model, for pictures."""
    inputs, scope, node.inputs = node.inputs, node.scope, ()
    blocks_gradient = any(map(attrgetter("requires_grad"), inputs))
    unrecorded = any(map(attrgetter("unrecorded"), inputs))
    if not context.recording:
        node.unrecorded = unrecorded or blocks_gradient
    elif node.primitive and node.primitive.keeps_inputs:
        node.unrecorded = unrecorded
        depth = MAX_IDLE_DEPTH if blocks_gradient else max(map(attrgetter("idle_depth"), inputs))
        depth += scope.step is None
        in_model = scope.modules or scope.run or any(each.inputs for each in inputs)
        if in_model and depth <= MAX_IDLE_DEPTH:
            node.inputs, node.idle_depth = inputs, depth
    return node


def topological(*roots: Node) -> list[Node]:
    """The roots and all that they were computed from, in the order in which they were made."""
    seen = set(roots)
    pending = list(seen)
    while pending:  # a loop, not recursion: unrolled graphs are deep
        for node in pending.pop().inputs:
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return sorted(seen, key=attrgetter("serial"))


def expansions(root: Node) -> dict[Node, Node]:
    """For each node that stands for many operations, the same value as an explicit graph."""
    return {
        node: node.primitive.expand(node)
        for node in topological(root)
        if node.inputs and node.primitive and node.primitive.expand
    }
