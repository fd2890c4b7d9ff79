"""Users' own primitives: declared like the built-in ones, and checked for common mistakes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from .arrays import plain_array
from .core import Primitive, Rule, Value, apply
from .listening import listener
from .tensor import NoTensor, Tensor, TensorLike


class CustomPrimitive(Primitive):
    """A primitive whose forward and rules are users' code. It has no shape rule."""

    @overload
    def __call__(self, *args: NoTensor, **params: Any) -> np.ndarray: ...
    @overload
    def __call__(self, *args: TensorLike, **params: Any) -> Tensor: ...
    def __call__(self, *args: Value, **params: Any) -> Value:
        if self.rules and len(args) != len(self.rules):
            raise TypeError(
                f"{self.name} has {len(self.rules)} rule(s) and got {len(args)} input(s). "
                "Give one rule for each input (None for an index), and settings by keyword."
            )
        for key, value in params.items():
            if isinstance(value, np.ndarray | Tensor):
                raise TypeError(
                    f"{self.name} got an array as the keyword {key!r}. Keywords are for fixed "
                    "settings; pass arrays by position, with None as their rule."
                )
        listener().on_opaque(self)  # A tracer would not see a call on arrays alone.
        return apply(self, *args, **params)


def primitive(name: str, forward: Callable[..., Any], *rules: Rule | None) -> CustomPrimitive:
    """Make an operation from a NumPy function and one `rule(grad, out, *inputs)` for each input.

    A rule returns its input's gradient, or is None for an input that has none. Keyword arguments
    of a call go to `forward` and to the rules. Rules that use only operators and minigrad's
    functions also give higher derivatives.
    """
    if not (isinstance(name, str) and callable(forward)) or not all(
        rule is None or callable(rule) for rule in rules
    ):
        raise TypeError("primitive takes a name, a forward function, and a rule for each input.")
    return CustomPrimitive(
        name,
        _guarded(forward, f"The forward function of {name}"),
        tuple(rule and _checked_rule(rule, name, position) for position, rule in enumerate(rules)),
    )


def _checked_rule(rule: Rule, name: str, position: int) -> Rule:
    what = f"The rule of {name} for input {position}"
    guarded = _guarded(rule, what)

    def call(grad: Value, out: Value, *inputs: Value, **params: Any) -> Value:
        found, shape = guarded(grad, out, *inputs, **params), inputs[position].shape
        sizes = zip(reversed(shape), reversed(found.shape))
        if found.ndim < len(shape) or any(size not in (1, got) for size, got in sizes):
            raise ValueError(f"{what} must give a gradient of shape {shape}; got {found.shape}.")
        return found if found.dtype.kind == "f" else found.astype(grad.dtype)

    return call


def _guarded(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """Give `function` read-only arrays and copy its result, so it cannot change the graph."""

    def call(*args: Value, **params: Any) -> Value:
        result = function(*map(_read_only, args), **params)
        if result is None or isinstance(result, tuple):
            raise TypeError(f"{what} must return one array, not {type(result).__name__}.")
        if any(isinstance(arg, Tensor) for arg in args):
            return result if isinstance(result, Tensor) else Tensor(result)
        return result.numpy() if isinstance(result, Tensor) else plain_array(result).copy()

    return call


def _read_only(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
