"""A primitive: a name, a NumPy function, and one derivative rule for each input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .context import context
from .graph import Node, evaluate, record
from .tensor import Tensor, to_array

# Operations give an array for arrays and a Tensor as soon as one operand is a Tensor. Rules are
# written with them, so one rule is both the fast first derivative and a graph for the next.
Value = Any
Rule = Callable[..., Value]

PRIMITIVES: dict[str, Primitive] = {}  # every built-in one, by name


@dataclass(eq=False, repr=False, slots=True)
class Primitive:
    """An operation that the graph records as one node.

    `rules[i](grad, out, *inputs, **params)` turns the gradient of the output into that of input
    `i`; it is None where the input is an index or a condition. A rule may ignore broadcasting,
    which the reverse sweep undoes, and must not branch on values.
    """

    name: str
    forward: Callable[..., Any]
    rules: tuple[Rule | None, ...] = ()
    joint_rule: Rule | None = None  # for any number of inputs: gives all their gradients at once
    elementwise: bool = False
    promotes: bool = True  # see `operands`
    keeps_inputs: bool = True
    expand: Callable[[Node], Node] | None = None  # see `graph.expansions`
    differentiable: bool = False  # follows from the rules

    def __post_init__(self) -> None:
        self.differentiable = bool(self.joint_rule) or any(self.rules)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, *args: Value, **params: Any) -> Value:
        for arg in args:
            if isinstance(arg, Tensor):
                return Tensor.of(self.apply(self.operands(args), params))
        return self.forward(*args, **params)

    def apply(self, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        """Compute the result from the operands' nodes, and record it."""
        if context.tracer:
            return context.tracer(self, inputs, params)
        return record(self, inputs, params, evaluate(self, [node.value for node in inputs], params))

    def operands(self, args: Sequence[Value]) -> tuple[Node, ...]:
        """The arguments as nodes. Numbers, arrays and integers take a float tensor's dtype."""
        nodes = [arg.node for arg in args if isinstance(arg, Tensor) and arg.dtype.kind == "f"]
        if len(nodes) == len(args):
            return tuple(nodes)
        numeric = [bool(rule) for rule in self.rules] or [self.promotes] * len(args)
        dtype = _float_dtype([arg for arg, number in zip(args, numeric) if number])
        return tuple(_node(arg, dtype if number else None) for arg, number in zip(args, numeric))


def _float_dtype(args: list[Value]) -> np.dtype | None:
    dtypes = [arg.dtype for arg in args if isinstance(arg, Tensor) and arg.dtype.kind == "f"]
    if dtypes:
        return max(dtypes)
    return np.dtype(np.float32) if any(type(arg) is float for arg in args) else None


def _node(arg: Value, dtype: np.dtype | None) -> Node:
    if not isinstance(arg, Tensor):
        return Node(to_array(arg, dtype))  # a copy: the caller may refill its array
    return arg.node if dtype is None or arg.dtype.kind == "f" else arg.astype(dtype).node


def builtin(
    name: str, forward: Callable[..., Any], *rules: Rule | None, **traits: Any
) -> Primitive:
    """Declare one of minigrad's own primitives."""
    PRIMITIVES[name] = Primitive(name, forward, rules, **traits)
    return PRIMITIVES[name]
