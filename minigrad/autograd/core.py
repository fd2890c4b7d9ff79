"""Reverse-mode automatic differentiation. This file is the whole idea, and it runs by itself.

A `Primitive` is a NumPy function with the rules for its derivatives. `apply` runs one, and records
a `Node` that points at its operands. A `Tensor` is the user's handle on a node. `sweep` visits the
nodes from the last to the first, and applies the chain rule to each.

The rest of minigrad comes in at three named points, which a first reading can pass over: `hooks`
for promotion and writes, `Deferred` for sums that are taken in bulk, and `mode.tracer` for tracing.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Any, Final, NamedTuple

import numpy as np

# An array or a tensor. Operations take both, and rules are written with operations. So one rule
# gives a first derivative quickly on arrays, and on tensors gives a graph for the second.
Value = Any
Rule = Callable[..., Value]
Params = dict[str, Any]  # the settings of an operation, such as an axis

DISCRETE = "biu"  # NumPy's kinds for booleans and integers, which have no gradient


# 1. A primitive is a function and its rules.


class Effect(Enum):
    """What a primitive does with its operands' values. Pictures draw only those that compute."""

    COMPUTES = auto()
    COPIES = auto()  # returns its operand's values unchanged
    CHECKS = auto()  # returns them unchanged, or raises an error if they are invalid
    VIEWS = auto()  # slices or reshapes its first operand
    JOINS = auto()  # puts its operands side by side
    DRAWS = auto()  # gives random numbers, whose node is a leaf


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An operation that the graph records as one node."""

    name: str
    forward: Callable[..., Any]  # forward(*arrays, **params) gives the result

    # rules[i](grad, result, *operands, **params) turns the result's gradient into operand i's.
    # It is None for an index or a condition. A rule may ignore broadcasting: see `unbroadcast`.
    rules: tuple[Rule | None, ...] = ()
    joint_rule: Rule | None = None  # in place of `rules`: gives a list for any number of operands
    differentiable: bool = field(init=False)  # whether it has any rule

    # This file reads none of the fields below. With them, no other file has to recognise a
    # primitive by its name.
    detaches: bool = False  # its node never keeps its operands
    promotes: bool = True  # its operands are cast to one float dtype
    needs_floats: bool = False  # integers alone are cast to float64
    elementwise: bool = False  # each element comes from the same place in its broadcast operands
    effect: Effect = Effect.COMPUTES
    shape_rule: Callable[..., Any] | None = None  # see shape_rules.py
    symbol: str | None = None  # what an equation writes in place of the name
    binding: int | None = None  # for a symbol between two operands: × binds tighter than +
    python: str | None = None  # an elementwise one in NumPy, on {0}, unless `forward` is a ufunc
    c: str | None = None  # an elementwise one in C: {0}, {1}... are vectors with `m` valid lanes
    c_integer: str | None = None  # the same on single integers

    def __post_init__(self) -> None:
        object.__setattr__(self, "differentiable", bool(self.joint_rule) or any(self.rules))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"


# 2. A node is a value and how it was made.


class Scope(NamedTuple):
    """Where in a model a node was made. Pictures read it, and no number depends on it."""

    modules: tuple[Any, ...] = ()  # the calls of modules that were under way, outermost first
    run: Any = None  # the loop through time, if there was one
    step: int | None = None  # the position in that loop's sequence
    function: Any = None  # the call of a function of several operations, such as softmax
    plain_operand: int | None = None  # formulas skip a guard against overflow and show this operand


next_serial = itertools.count().__next__


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A value, and the operation that made it. A leaf has no primitive and no inputs.

    Neither the value nor the inputs ever change, so a graph can be differentiated or drawn at any
    later time. Nodes point only back in time, so dropping the last tensor frees the graph.
    """

    value: Final[Any]  # a NumPy array
    primitive: Final[Primitive | None] = None
    inputs: Final[tuple[Node, ...]] = ()
    params: Final[Params] = field(default_factory=dict)
    requires_grad: Final[bool] = False
    scope: Final[Scope] = field(default=Scope())
    name: str | None = None
    tensor: weakref.ref[Any] | None = None  # the tensor whose `.grad` gets this node's gradient
    serial: Final[int] = field(default_factory=next_serial, init=False)  # counts up with time

    def __repr__(self) -> str:
        kind = self.primitive.name if self.primitive else "leaf"
        return f"Node({kind}, shape={self.value.shape}, name={self.name!r})"


Gradients = dict[Node, Value]


def topological(*roots: Node, after: int = -1) -> list[Node]:
    """The roots and all the nodes that they were computed from, in the order of their creation.

    A node is always made after its operands, so sorting by serial gives a topological order. With
    `after`, the search stops at nodes whose serial is not greater than that.
    """
    found, seen = list(dict.fromkeys(roots)), set(roots)
    for node in found:  # The list grows as it is read. Recursion would fail on a deep graph.
        for operand in node.inputs:
            if operand not in seen and operand.serial > after:
                seen.add(operand)
                found.append(operand)
    return sorted(found, key=attrgetter("serial"))


# 3. A tensor is a handle on a node.


class Tensor:
    """An array that remembers how it was computed. `mg.Tensor` is a subclass with more methods."""

    __slots__ = ("__weakref__", "_grad", "_node")

    def __init__(self, value: np.ndarray, requires_grad: bool = False) -> None:
        """A leaf. If it requires a gradient, its node points weakly back at this tensor."""
        self._node = Node(value, requires_grad=requires_grad)
        self._node.tensor = weakref.ref(self) if requires_grad else None
        self._grad: np.ndarray | None = None

    @staticmethod
    def of(node: Node) -> Tensor:
        """The tensor for a node that exists already."""
        tensor = object.__new__(Tensor)
        tensor._node, tensor._grad = node, None
        return tensor

    @property
    def node(self) -> Node:
        """The node that holds this tensor's value and how it was made."""
        return self._node

    @property
    def grad(self) -> Any:
        """The sum of the gradients that `backward` has brought here; None before the first."""
        return self._grad

    def backward(self, grad: Any = None) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it was computed from."""
        root = self.node
        seed = np.ones_like(root.value) if grad is None else grad
        order = [node for node in topological(root) if node.requires_grad]
        leaves = {node for node in order if node.tensor}
        hooks.accumulate(sweep(order, {root: seed}, leaves, wanted=set(order)))


def accumulate(gradients: Gradients) -> None:
    """Add each node's gradient to its tensor's `.grad`, if that tensor exists and requires one."""
    for node, grad in gradients.items():
        tensor = node.tensor() if node.tensor else None
        if tensor is not None and tensor._node.requires_grad:
            total = grad if tensor._grad is None else tensor._grad + grad
            tensor._grad = np.array(total, tensor._node.value.dtype, order="C")


# 4. The forward pass: every operation goes through `apply`.


class Mode(threading.local):
    """What this thread does with an operation."""

    recording = True  # False under `no_grad`
    scope = Scope()  # the scope that new nodes get
    # If there is a tracer, `apply` hands it each operation, and it gives the node of the result.
    tracer: Callable[[Primitive, tuple[Node, ...], Params], Node] | None = None


mode = Mode()

NO_PARAMS: Params = {}  # most nodes have none, and share this


def apply(primitive: Primitive, /, *operands: Value, **params: Any) -> Value:
    """Compute a primitive's result. If an operand is a tensor, also record how."""
    for operand in operands:
        if isinstance(operand, Tensor):
            break
    else:  # There is no tensor among them, so the result is a plain array.
        return primitive.forward(*hooks.arrays(primitive, operands), **params)

    inputs = hooks.nodes(primitive, operands)
    values = []
    for node in inputs:  # Every operation passes here, and a loop is faster than a comprehension.
        values.append(node.value)
    try:
        if mode.tracer:
            return hooks.tensor(mode.tracer(primitive, inputs, params))
        value = np.asarray(primitive.forward(*values, **params))
    except ValueError as error:
        shapes = " and ".join(str(each.shape) for each in values[:8])
        kind = np.linalg.LinAlgError if isinstance(error, np.linalg.LinAlgError) else ValueError
        raise kind(f"{primitive.name} of {shapes}: {error}") from error
    return hooks.tensor(record(primitive, inputs, params, value))


def record(primitive: Primitive, inputs: tuple[Node, ...], params: Params, value: Any) -> Node:
    """Make the node for an operation's result. It joins the graph if a gradient can pass it."""
    if mode.recording and primitive.differentiable and value.dtype.kind not in DISCRETE:
        for node in inputs:
            if node.requires_grad:
                return Node(value, primitive, inputs, params or NO_PARAMS, True, mode.scope)
    return hooks.passive(primitive, inputs, params, value)


# 5. The backward pass: the chain rule, from the last node to the first.


def sweep(
    order: list[Node],
    seeds: Gradients,
    targets: Collection[Node],
    create_graph: bool = False,
    wanted: Container[Node] | None = None,
) -> Gradients:
    """Send gradients back from `seeds` through the nodes in `order`, to the targets they reach.

    Only the `wanted` nodes get a gradient; by default, those that lead to a target. Gradients are
    arrays, which may share memory. With `create_graph` they are tensors, so the sweep is itself
    recorded and can be differentiated.
    """
    wanted = wanted or reaching(targets, order)
    totals = dict(seeds)  # the sum of the contributions that each node has received so far
    found = {}
    # In reverse order, a node is visited after all its users, so its total is complete by then.
    for node in reversed(order):
        grad = totals.pop(node, None)
        if grad is not None:
            if grad.shape != node.value.shape or grad.dtype is not node.value.dtype:
                grad = unbroadcast(grad, node)
            if node in targets:
                found[node] = grad
            if node.inputs:
                pull_back(node, grad, wanted, totals, create_graph)
    # If `order` is only the later part of a graph, some targets lie before it and were not visited.
    for node in totals.keys() & targets:
        found[node] = unbroadcast(totals[node], node)
    return found


def reaching(targets: Iterable[Node], order: list[Node]) -> set[Node]:
    """The targets, and every node through which a gradient can reach one."""
    wanted = set(targets)
    for node in order:
        if not wanted.isdisjoint(node.inputs) and node.value.dtype.kind not in DISCRETE:
            wanted.add(node)
    return wanted


def pull_back(
    node: Node, grad: Value, wanted: Container[Node], totals: Gradients, create_graph: bool = False
) -> None:
    """Apply one node's rules, and add what they give to the totals of its wanted operands."""
    primitive = node.primitive
    assert primitive
    if create_graph:
        args = [grad, hooks.tensor(node), *map(hooks.tensor, node.inputs)]
    else:
        args = [grad, node.value]
        for operand in node.inputs:
            args.append(operand.value)

    if primitive.joint_rule:
        for operand, contribution in zip(node.inputs, primitive.joint_rule(*args, **node.params)):
            if operand in wanted and contribution is not None:
                add_contribution(totals, operand, contribution)
    for operand, rule in zip(node.inputs, primitive.rules):
        if operand in wanted and rule:
            add_contribution(totals, operand, rule(*args, **node.params))


def add_contribution(totals: Gradients, node: Node, contribution: Value) -> None:
    """Add a contribution to the gradient of `node`.

    A node that was used several times gets the sum over its uses. For a weight that every step of a
    loop uses, that is the sum over time of BPTT.
    """
    total = totals.get(node)
    if total is None:
        totals[node] = contribution
    elif isinstance(total, Deferred):
        totals[node] = total.plus(contribution, node)
    elif isinstance(contribution, Deferred):
        totals[node] = contribution.plus(total, node)
    elif total.shape == contribution.shape:
        totals[node] = total + contribution
    else:
        totals[node] = unbroadcast(total, node) + unbroadcast(contribution, node)


def unbroadcast(grad: Value, node: Node) -> Value:
    """Give a gradient its node's shape and dtype.

    Broadcasting uses a value several times, so the gradient is summed over the axes that
    broadcasting added in front, and over those that it stretched from size 1.
    """
    if isinstance(grad, Deferred):
        grad = grad.evaluate()
    value = node.value
    if grad.shape != value.shape:
        if added := tuple(range(grad.ndim - value.ndim)):
            grad = grad.sum(added)
        if repeated := tuple(i for i, size in enumerate(value.shape) if size != grad.shape[i]):
            grad = grad.sum(repeated, keepdims=True)
    return grad if grad.dtype == value.dtype else grad.astype(value.dtype)


# 6. Where the rest of minigrad comes in.


class Deferred:
    """A gradient that a rule has described but not yet computed. deferred.py says why."""

    __slots__ = ()
    shape: Any = None  # No node has this shape, so the sweep always calls `unbroadcast` on it.

    def plus(self, contribution: Value, node: Node) -> Deferred:
        """The sum of this and another contribution to the gradient of `node`."""
        raise NotImplementedError

    def evaluate(self) -> Value:
        """Compute the gradient."""
        raise NotImplementedError


def _as_nodes(primitive: Primitive, operands: Sequence[Value]) -> tuple[Node, ...]:
    return tuple(x.node if isinstance(x, Tensor) else Node(np.array(x)) for x in operands)


@dataclass(slots=True)
class Hooks:
    """The steps that the library refines. tensor.py replaces every default on import."""

    # `arrays` prepares the operands if none is a tensor, and otherwise `nodes` gives a node for
    # each. The library's versions also promote dtypes, and notice writes through `.data`.
    arrays: Callable[[Primitive, Sequence[Value]], Sequence[Value]] = lambda _, operands: operands
    nodes: Callable[[Primitive, Sequence[Value]], tuple[Node, ...]] = _as_nodes
    # The node for a result that requires no gradient. The library keeps its past for pictures.
    passive: Callable[..., Node] = lambda primitive, inputs, params, value: Node(value)
    # The tensor for a result. The library's has operators and methods.
    tensor: Callable[[Node], Value] = Tensor.of
    # The end of `backward`. The library first checks that no weight has been stepped meanwhile.
    accumulate: Callable[[Gradients], None] = accumulate


hooks = Hooks()
