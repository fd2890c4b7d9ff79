"""A primitive is an operation that the graph records as one node. This file says what one declares.

The chain rule needs only `forward` and the rules. The other facts are there so that no code has to
recognise a primitive by its name.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

# An array or a tensor. Operations take both, and rules are written with operations. So one rule
# gives a first derivative quickly on arrays, and on tensors gives a graph for the second.
Value = Any
Rule = Callable[..., Value]
Shape = tuple[Any, ...]  # whole numbers; in the compiler, also sizes that are not known yet


class Layout(NamedTuple):
    """What a primitive makes of its operands' shapes."""

    shape: Shape  # of the result
    # For each operand, the axes along which nothing is mixed, each with its place in the result.
    # Pictures follow time along them. One that is left out is only taken to be mixed.
    kept_axes: tuple[dict[int, int], ...]


class Effect(Enum):
    """Pictures give a box only to what computes. If in doubt, it does."""

    COMPUTES = auto()
    COPIES = auto()  # gives the values of its operand, each in its place
    CHECKS = auto()  # the same, unless it raises an error
    VIEWS = auto()  # slices or reshapes its first operand, so its `.data` is read-only
    JOINS = auto()  # puts its operands side by side


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    name: str
    forward: Callable[..., Any]  # forward(*arrays, **params) gives the result

    # rules[i](grad, result, *operands, **params) turns the result's gradient into operand i's.
    # It is None for an index or a condition. It may ignore broadcasting, which `backward.fit`
    # undoes, and it must use minigrad's operations and not branch on values.
    rules: tuple[Rule | None, ...] = ()
    joint_rule: Rule | None = None  # in place of `rules`: gives a list for any number of operands
    detaches: bool = False  # its node never keeps its operands

    promotes: bool = True  # its operands are cast to one float dtype; see promotion.py
    needs_floats: bool = False  # integers alone are cast to float64

    # layout(*shapes, **params). Without one the primitive is opaque: nothing is assumed of it.
    layout: Callable[..., Layout] | None = None
    effect: Effect = Effect.COMPUTES
    elementwise: bool = False  # each element comes from the same place in its broadcast operands

    symbol: str | None = None  # what an equation writes in place of the name
    binding: int | None = None  # for a symbol between two operands: × binds tighter than +
    python: str | None = None  # an elementwise one in NumPy, on {0}, unless `forward` is a ufunc
    c: str | None = None  # an elementwise one in C, on vectors {0}, {1}... of which `m` lanes count
    c_integer: str | None = None  # the same on single integers

    differentiable: bool = field(init=False)  # whether it has any rule

    def __post_init__(self) -> None:
        object.__setattr__(self, "differentiable", bool(self.joint_rule) or any(self.rules))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"
