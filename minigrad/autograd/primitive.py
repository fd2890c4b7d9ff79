"""A primitive: a name, a NumPy function, and one derivative rule for each input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .context import context
from .graph import Node, record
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
    promotes: bool = True  # False where the inputs are indices; see `_operand`
    keeps_inputs: bool = True
    expand: Callable[[Node], Node] | None = None  # see `graph.expansions`
    differentiable: bool = field(init=False)
    arity: int = field(init=False)  # 0 unless `forward` is one of NumPy's own functions

    def __post_init__(self) -> None:
        self.differentiable = bool(self.joint_rule) or any(self.rules)
        self.arity = 3 if self.forward is np.where else getattr(self.forward, "nin", 0)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, *args: Value, **params: Any) -> Value:
        if self.arity and (params or len(args) != self.arity):  # or NumPy would take one as `out`
            raise TypeError(f"{self.name} takes {self.arity} operand(s) and no options.")
        return self.apply(args, params)

    def apply(self, args: Sequence[Value], params: dict[str, Any]) -> Value:
        """Compute the result; if an operand is a tensor, also record how."""
        for arg in args:
            if isinstance(arg, Tensor):
                break
        else:  # no tensor among them
            return self.forward(*args, **params)

        inputs: list[Node] = []
        values = []
        for arg in args:
            if (
                isinstance(arg, Tensor)
                and arg._buffer is None
                and arg._node.value.dtype.kind == "f"
            ):
                node = arg._node  # the usual case
            else:
                node = self._operand(args, len(inputs))
            inputs.append(node)
            values.append(node.value)
        try:
            if context.tracer:
                return Tensor.of(context.tracer(self, tuple(inputs), params))
            value = np.asarray(self.forward(*values, **params))
        except ValueError as error:
            shapes = " and ".join(str(value.shape) for value in values[:8])
            raise ValueError(f"{self.name} of {shapes}: {error}") from error
        return Tensor.of(record(self, tuple(inputs), params, value))

    def _operand(self, args: Sequence[Value], position: int) -> Node:
        """An argument as a node. Numbers, arrays and integers take a float tensor's dtype."""
        arg, dtype = args[position], None
        is_number = self.rules[position] if self.rules else self.promotes  # not an index or a test
        if is_number:
            for other in args:
                if isinstance(other, Tensor) and other.dtype.kind == "f":
                    dtype = other.dtype if dtype is None else max(dtype, other.dtype)
            if dtype is None and float in map(type, args):
                dtype = np.dtype(np.float32)
        if not isinstance(arg, Tensor):
            return Node(to_array(arg, dtype))  # a copy: the caller may refill its array
        return arg.node if dtype is None or arg.dtype.kind == "f" else arg.astype(dtype).node


class Deferred:
    """A rule's result that is not worked out yet, because many of its kind are cheaper together.

    A loop sends a share of gradient to its input and to each weight at every step. Worked out one
    by one, each share would cost as much as the whole input or weight.
    """

    __slots__ = ()
    size: int  # how many numbers it holds

    @staticmethod
    def total(shares: Sequence[Any]) -> Value:
        """The sum of some shares of this kind."""
        raise NotImplementedError


def builtin(
    name: str, forward: Callable[..., Any], *rules: Rule | None, **traits: Any
) -> Primitive:
    """Declare one of minigrad's own primitives."""
    PRIMITIVES[name] = Primitive(name, forward, rules, **traits)
    return PRIMITIVES[name]
