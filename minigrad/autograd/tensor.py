"""The tensor, a user's handle on a node; and `apply`, through which every operation goes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad import autograd  # a tensor and its operations need each other

from .graph import Node
from .idle import idle_node
from .mode import Untraceable, mode
from .operators import Operators
from .primitive import Primitive, Value
from .promotion import DISCRETE, promoted, to_array, to_floats
from .provenance import here

MaybeNone = Any  # in `X | MaybeNone`, a type checker checks uses of X and asks for no test of None

NO_PARAMS: dict[str, Any] = {}  # most nodes have none, and share this

# The computed tensors whose `.grad` is wanted, by their nodes.
retained: weakref.WeakValueDictionary[Node, Tensor] = weakref.WeakValueDictionary()


def _of_the_value(name: str) -> Any:
    return property(attrgetter(f"_node.value.{name}"), doc=f"The array's `{name}`.")


class Tensor(Operators):
    """An array that remembers how it was computed. Make one with `mg.tensor`.

    It holds a `node` and a `grad`. Its base classes add the rest: operators.py the methods,
    conversions.py the ways into NumPy, and writes.py `.data`, whose copy is `_buffer`.
    """

    __slots__ = ("_grad", "_masks")

    _masks: dict[int, Any] | None  # only a cell's state has any; see recurrence/masks.py

    def __init__(
        self,
        data: ArrayLike,
        dtype: DTypeLike | None = None,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        self._node, self._buffer, self._masks = Node(to_array(data, dtype)), None, None
        self._grad: np.ndarray | None = None
        if requires_grad or type(self) is not Tensor:  # a Parameter has versions even if frozen
            self._new_version(self._node.value, bool(requires_grad))
        if name is not None:
            self.named(name)

    @staticmethod
    def of(node: Node) -> Tensor:
        """The tensor for a node that exists already."""
        tensor = object.__new__(Tensor)
        tensor._node = node
        tensor._grad = tensor._buffer = tensor._masks = None
        return tensor

    shape: tuple[int, ...] = _of_the_value("shape")
    ndim: int = _of_the_value("ndim")
    size: int = _of_the_value("size")
    dtype: np.dtype = _of_the_value("dtype")

    @property
    def name(self) -> str | None:
        return self._node.name

    def named(self, name: str) -> Tensor:
        """Label this tensor for pictures and `history`, and return it."""
        if not isinstance(name, str):
            raise TypeError(f"A name is a string; got {type(name).__name__}.")
        self._node.name = name
        return self

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A scalar tensor has no length and no rows; use t.item().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    @property
    def requires_grad(self) -> bool:
        if mode.tracer and not isinstance(self._node.value, np.ndarray):
            raise Untraceable("ask for requires_grad, which may change with time. Ask outside it")
        return self._node.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self._set_requires_grad(bool(wanted))

    @property
    def grad(self) -> np.ndarray | MaybeNone:
        """The sum of the gradients that `backward` has brought here; None before the first."""
        return self._grad

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is not self._grad:
            self._grad = None if value is None else self._fitted(value, "grad")

    def backward(self, grad: ArrayLike | None = None) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it was computed from."""
        autograd.backward.backward(self, grad)

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` of this computed tensor too."""
        if not self.requires_grad:
            raise RuntimeError("retain_grad needs a tensor that requires a gradient.")
        if mode.tracer:
            raise Untraceable("call retain_grad(). Name the tensor and use mg.history")
        retained[self.origin] = self


# Narrower than NumPy's ArrayLike, which would let a layer's (outputs, state) pass for a tensor.
NoTensor = np.ndarray | np.generic | float | Sequence[float] | list[Any]
TensorLike = Tensor | NoTensor


def as_tensor(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`value` as a tensor of `dtype`: itself if it is one, and still on the graph if cast."""
    if not isinstance(value, Tensor):
        return Tensor(value, dtype)
    return value if dtype is None or value.dtype == dtype else value.astype(dtype)


def apply(primitive: Primitive, /, *args: Value, **params: Any) -> Value:
    """Compute a primitive's result. If an operand is a tensor, also record how."""
    for arg in args:
        if isinstance(arg, Tensor):
            break
    else:  # no tensor among them
        arrays = map(to_floats, args) if primitive.needs_floats else args
        return primitive.forward(*arrays, **params)

    inputs, values = [], []
    for arg in args:
        node = arg._node if isinstance(arg, Tensor) and arg._buffer is None else None
        if node and (node.requires_grad or node.value.dtype.kind == "f"):
            inputs.append(node)  # the usual case: floats that no one is writing to
            values.append(node.value)
        else:
            inputs = promoted_nodes(primitive, args)
            values = [each.value for each in inputs]
            break
    try:
        if mode.tracer:
            return Tensor.of(mode.tracer(primitive, tuple(inputs), params))
        value = np.asarray(primitive.forward(*values, **params))
    except ValueError as error:
        shapes = " and ".join(str(each.shape) for each in values[:8])
        raise ValueError(f"{primitive.name} of {shapes}: {error}") from error
    return Tensor.of(record(primitive, tuple(inputs), params, value))


def record(
    primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any], value: Any
) -> Node:
    """The node for an operation that has given `value`."""
    if mode.recording and primitive.differentiable and value.dtype.kind not in DISCRETE:
        for node in inputs:
            if node.requires_grad:
                return Node(value, primitive, inputs, params or NO_PARAMS, True, here.scope)
    return idle_node(primitive, inputs, params, value)


def promoted_nodes(primitive: Primitive, args: tuple[Value, ...]) -> list[Node]:
    """A node for each operand. An array is copied, since the caller may refill it."""
    operands = [arg.node if isinstance(arg, Tensor) else arg for arg in args]
    for position, dtype in enumerate(promoted(primitive, operands)):
        if not isinstance(args[position], Tensor):
            operands[position] = Node(to_array(args[position], dtype))
        elif dtype is not None:
            operands[position] = as_tensor(args[position], dtype).node
    return operands
