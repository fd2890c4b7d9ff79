"""What the declarations of the built-in primitives share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from ..core import Primitive, Rule, Value, apply
from ..shape_rules import ELEMENTWISE
from ..writes import OVERWRITTEN

# Operations need only the core's tensor. But what they give users is the public one, which is
# defined after them, and a type checker has to be told so.
if TYPE_CHECKING:
    from ..tensor import Tensor as Tensor
else:
    from ..core import Tensor

# Narrower than NumPy's ArrayLike, which would let a layer's (outputs, state) pass for a tensor.
NoTensor = np.ndarray | np.generic | float | Sequence[float] | list[Any]
TensorLike = Tensor | NoTensor
Array = TypeVar("Array", Tensor, np.ndarray)  # an operation gives the kind that it is given

PRIMITIVES: dict[str, Primitive] = {OVERWRITTEN.name: OVERWRITTEN}  # every built-in one


class _Function(Primitive):
    """A built-in primitive that users call like a function."""

    def document(self, arguments: str, doc: str) -> None:
        """`help` prints no signature for a callable object, so the docstring begins with it."""
        if doc:
            self.__doc__ = f"{self.name}({arguments})\n\n{doc}"

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may hold one, as in `self.activation = mg.tanh`, and be copied or pickled."""
        return _named, (self.name,)


def _named(name: str) -> Primitive:
    return PRIMITIVES[name]


class Unary(_Function):
    """A primitive that is called as `f(x)`."""

    @overload
    def __call__(self, x: NoTensor) -> np.ndarray: ...
    @overload
    def __call__(self, x: Tensor) -> Tensor: ...
    def __call__(self, x: Value) -> Value:
        return apply(self, x)


class Binary(_Function):
    """A primitive that is called as `f(a, b)`."""

    @overload
    def __call__(self, a: NoTensor, b: NoTensor) -> np.ndarray: ...
    @overload
    def __call__(self, a: Tensor, b: TensorLike) -> Tensor: ...
    @overload
    def __call__(self, a: NoTensor, b: Tensor) -> Tensor: ...
    def __call__(self, a: Value, b: Value) -> Value:
        return apply(self, a, b)


def builtin(name: str, forward: Callable[..., Any], *rules: Rule | None, **facts: Any) -> Primitive:
    """Declare one of minigrad's own primitives. The `facts` are the other fields of `Primitive`."""
    PRIMITIVES[name] = Primitive(name, forward, rules, **facts)
    return PRIMITIVES[name]


def unary(
    name: str, forward: Callable[..., Any], *rule: Rule, doc: str = "", **facts: Any
) -> Unary:
    """Declare an elementwise primitive of one operand. `doc` is what `help` says of it."""
    PRIMITIVES[name] = primitive = Unary(name, forward, rule, **ELEMENTWISE, **facts)
    primitive.document("x", doc)
    return primitive


def binary(
    name: str, forward: Callable[..., Any], *rules: Rule, doc: str = "", **facts: Any
) -> Binary:
    """Declare an elementwise primitive of two operands. `doc` is what `help` says of it."""
    PRIMITIVES[name] = primitive = Binary(name, forward, rules, **ELEMENTWISE, **facts)
    primitive.document("a, b", doc)
    return primitive


def unchanged(first: Value, *others: Value, **params: Any) -> Value:
    """The identity: as a forward function it returns its operand, and as a rule its gradient."""
    return first
