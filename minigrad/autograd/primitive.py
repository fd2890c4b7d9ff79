"""A primitive is an operation that the graph records as one node. This file says what one declares.

The engine needs only `forward` and the rules. The compiler and the pictures read the rest, so that
neither has to recognise a primitive by its name.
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
    kept_axes: tuple[dict[int, int], ...]


class Effect(Enum):
    COMPUTES = auto()
    COPIES = auto()  # gives the values of its operand, each in its place
    CHECKS = auto()  # the same, unless it raises an error
    VIEWS = auto()  # picks or rearranges the elements of its first operand
    JOINS = auto()  # puts its operands side by side


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    name: str
    forward: Callable[..., Any]  # forward(*arrays, **params) gives the result

    # rules[i](grad, result, *operands, **params) turns the result's gradient into operand i's.
    # It is None for an index or a condition. It may ignore broadcasting, which `backward.fit`
    # undoes, and it must not branch on values.
    rules: tuple[Rule | None, ...] = ()
    joint_rule: Rule | None = None  # in place of `rules`: gives a list for any number of operands
    detaches: bool = False  # its node never keeps its operands

    promotes: bool = True  # its operands are cast to one float dtype; see promotion.py
    needs_floats: bool = False  # integers alone are cast to float64

    # layout(*shapes, **params). Without one the primitive is opaque: nothing is assumed of it.
    layout: Callable[..., Layout] | None = None
    effect: Effect = Effect.COMPUTES
    elementwise: bool = False

    symbol: str | None = None  # what an equation writes in place of the name
    binding: int | None = None  # for a symbol between two operands: × binds tighter than +
    c: str | None = None  # an elementwise primitive in C, with {0} for its first operand

    differentiable: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "differentiable", bool(self.joint_rule) or any(self.rules))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"
