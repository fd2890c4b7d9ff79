"""Users' primitives in a program. Their code may draw random numbers or count its calls.

So it is no part of the program: it comes in with the inputs, as one `Callee` for each step. No pass
can then hoist a call or merge two, and its forward and its rules run as often as they would in
the explicit graph.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ..autograd.backward import fit
from ..autograd.graph import Node
from ..autograd.primitive import Primitive, Value
from ..autograd.tensor import apply
from .ir import Type, Var
from .symbol import UNCOMPILED, CompileError

CALLEE = Type((), np.dtype(object))


class Callee(NamedTuple):
    primitive: Primitive
    params: dict[str, Any]
    result: np.ndarray | None = None  # at the step that was traced, it has run already

    def is_like(self, primitive: Primitive, params: dict[str, Any]) -> bool:
        return primitive is self.primitive and repr(params) == repr(self.params)  # 0.0 == -0.0


def for_each_step(calls: list[Callee], steps: int, reverse: bool) -> list[np.ndarray]:
    arrays = [np.empty(steps, object) for _ in calls]
    for array, traced in zip(arrays, calls):
        array.fill(traced._replace(result=None))
        array[-1 if reverse else 0] = traced
    return arrays


def call(primitive: Primitive, callee: Var, *inputs: Var, type: Type, name: str | None) -> Var:
    """The operation that stands for a user's primitive."""
    rules = [
        functools.partial(_rule, primitive.name, position) if rule else None
        for position, rule in enumerate(primitive.rules)
    ]
    stand_in = Primitive(primitive.name, _run_forward, (None, *rules) if rules else ())
    return Var(type, stand_in, (callee, *inputs), {"type": type}, name)


def _rule(
    name: str, position: int, g: Value, y: Value, callee: Value, *xs: Value, type: Type
) -> Any:
    run = Primitive(f"{name}_rule", functools.partial(_run_rule, position), promotes=False)
    return apply(run, callee, g, y, *xs, type=Type(xs[position].shape, xs[position].dtype))


def _run_forward(callee: Callee, *xs: np.ndarray, type: Type) -> np.ndarray:
    primitive, params, result = callee
    if result is None:
        result = primitive.forward(*map(np.asarray, xs), **params)
    if (result.shape, result.dtype) != type:
        raise CompileError(
            f"{primitive.name} gave {type.dtype} of shape {type.shape} at one step and "
            f"{result.dtype} of shape {result.shape} at another. Keep to one, or {UNCOMPILED}."
        )
    return result


def _run_rule(position: int, callee: Callee, *args: np.ndarray, type: Type) -> np.ndarray:
    g, y, *xs = map(np.asarray, args)
    rule = callee.primitive.rules[position]
    assert rule
    return fit(rule(g, y, *xs, **callee.params), Node(xs[position]))
