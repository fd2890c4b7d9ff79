"""A loop as data. The forward pass is one, and so is the backward pass: the same passes and the
same backends serve both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ..autograd.context import setting
from ..autograd.graph import Node, topological
from ..autograd.ops.indexing import Flag, Key
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor
from .tracing import evaluate


class Level(IntEnum):
    """What a value depends on, which decides how early it can be computed."""

    FIXED = 0  # parameters and constants alone
    INPUT = 1  # this step's input too
    STATE = 2  # the step before


@dataclass
class Loop:
    """The graph of one step, and the part that each of its ends plays."""

    fixed: list[Node]  # inputs that are the same at every step; any other leaf is a constant
    sequences: list[Node]  # inputs with a value for each step
    state: list[Node]  # inputs from the step before
    next: list[Node]  # outputs that become the state
    stacked: list[Node]  # outputs that are kept for each step
    summed: list[Node] = field(default_factory=list)  # outputs that are added up over the steps

    @property
    def outputs(self) -> list[Node]:
        return self.next + self.stacked + self.summed

    def operations(self) -> list[Node]:
        """The nodes to compute, in order. What no output needs is left out."""
        return [node for node in topological(*self.outputs) if node.inputs]

    def uses(self) -> Counter[Node]:
        """How often each node is an operand or an output."""
        return Counter([each for node in self.operations() for each in node.inputs] + self.outputs)

    def levels(self) -> dict[Node, Level]:
        levels = dict.fromkeys(self.sequences, Level.INPUT) | dict.fromkeys(self.state, Level.STATE)
        for node in topological(*self.outputs):
            levels.setdefault(node, max(map(levels.__getitem__, node.inputs), default=Level.FIXED))
        return levels

    def rewritten(self, rule: Callable[..., Tensor | None]) -> Loop:
        """A copy in which `rule(node, new)` may give a replacement for each operation.

        `new` maps the old nodes to their copies, as tensors, so rules are ordinary tensor code.
        """
        new: dict[Node, Tensor] = {}
        constants: dict[Any, Node] = {}
        inputs = {*self.fixed, *self.sequences, *self.state}
        with building():
            for node in topological(*self.outputs):
                if node.inputs:
                    found = rule(node, new)
                    new[node] = (
                        again(node, [new[x] for x in node.inputs]) if found is None else found
                    )
                    new[node].node.name = new[node].name or node.name
                else:
                    key = node if node in inputs else (*kind(node), node.value.tobytes())
                    new[node] = Tensor.of(constants.setdefault(key, node))
        ends = {part: getattr(self, part) for part in ("next", "stacked", "summed")}
        return replace(self, **{part: [new[x].node for x in nodes] for part, nodes in ends.items()})


def kind(node: Node) -> tuple[tuple[int, ...], np.dtype]:
    return node.value.shape, node.value.dtype


def op(node: Node) -> str:
    """The name of the built-in primitive that made a node; "" for leaves and users' primitives."""
    return node.primitive.name if node.inputs and type(node.primitive) is Primitive else ""


def is_ufunc(node: Node) -> bool:
    return bool(op(node) and node.primitive and isinstance(node.primitive.forward, np.ufunc))


def is_basic(key: Key) -> bool:
    """Whether an index is free of arrays and booleans, for which NumPy makes a copy."""
    return not any(isinstance(part, str | Flag) for part in key)


def may_view(node: Node) -> bool:
    """False if the result is certain to share no memory with an operand."""
    others = ("matmul", "panel_product", "row_dot", "sigmoid", "concatenate")
    return not (is_ufunc(node) or op(node) in others)


def again(node: Node, operands: list[Tensor]) -> Tensor:
    """The node's operation, on other operands."""
    assert node.primitive
    return node.primitive.apply(operands, node.params)


@contextmanager
def building() -> Iterator[None]:
    """While this lasts, tensor operations build a loop's graph, on sample values.

    Every operand is kept, whether or not it needs a gradient, and an operation that has been made
    before is not made again.
    """
    made: dict[Any, list[Node]] = {}

    def build(primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        alike = made.setdefault((primitive, inputs), [])
        for node in alike:
            if node.params == params:
                return node
        alike.append(Node(evaluate(primitive, inputs, params), primitive, inputs, params))
        return alike[-1]

    with setting("tracer", build), np.errstate(all="ignore"):
        yield
