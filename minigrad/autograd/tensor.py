"""The tensor: a user's handle on one node of the graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad import autograd  # operations and tensors need each other; used only inside methods

from .context import context
from .graph import Node
from .operators import Operators

GRADIENT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def to_array(data: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """A private copy of `data`. Arrays keep their dtype; Python floats become float32."""
    if dtype is not None and type(data) in (int, float):
        return np.array(data, dtype)
    array = np.array(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"A tensor holds real numbers or booleans; got {type(data).__name__} "
            f"of dtype {array.dtype}."
        )
    if dtype is None:
        while isinstance(data, list | tuple) and data:
            data = data[0]
        from_python = array.dtype == np.float64 and not hasattr(data, "dtype")
        dtype = np.float32 if from_python else array.dtype.newbyteorder("=")
    return array.astype(dtype, copy=False)


def _of_values(attribute: str) -> Any:
    return property(attrgetter(f"_node.value.{attribute}"), doc=f"The array's `{attribute}`.")


class Tensor(Operators):
    """An array that remembers how it was computed. Make one with `mg.tensor`."""

    __slots__ = ("__weakref__", "_buffer", "_grad", "_node")

    _node: Node
    _grad: np.ndarray | None
    _buffer: np.ndarray | None  # the writable copy that `.data` has handed out, if any

    def __init__(
        self,
        data: Any,
        dtype: DTypeLike | None = None,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        self._node = Node(to_array(data, dtype))
        self._grad = self._buffer = None
        if requires_grad:
            self.requires_grad = True
        if name is not None:
            self.named(name)

    @staticmethod
    def of(node: Node) -> Tensor:
        """The tensor for a node that exists already."""
        tensor = object.__new__(Tensor)
        tensor._node = node
        tensor._grad = tensor._buffer = None
        return tensor

    # Describing

    shape: tuple[int, ...] = _of_values("shape")
    ndim: int = _of_values("ndim")
    size: int = _of_values("size")
    dtype: np.dtype = _of_values("dtype")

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

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        parts = [np.array2string(self.numpy(), separator=", ", prefix=prefix)]
        parts += [f"dtype={self.dtype}"] * (self.dtype != np.float32)
        parts += ["requires_grad=True"] * self.requires_grad
        parts += [f"name={self.name!r}"] * (self.name is not None)
        return prefix + ", ".join(parts) + ")"

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self._node.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if self.requires_grad and self._node.inputs:
            if wanted:
                return
            raise RuntimeError("Only a leaf can be frozen; use t.detach() on a computed tensor.")
        if wanted and self.dtype not in GRADIENT_DTYPES:
            raise TypeError(
                f"Gradients exist for float32 and float64 only; got {self.dtype}. "
                "Write 1.0 for 1, or pass dtype='float32'."
            )
        self._become_leaf(self.node.value, bool(wanted))

    @property
    def grad(self) -> np.ndarray | None:
        """The sum of the gradients that `backward` has brought here; None before the first."""
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None and value is not self._grad:
            value = self._fitted(value, "grad")
        self._grad = value

    def backward(self, grad: Any = None) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it was computed from."""
        autograd.backward(self, grad)

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` of this computed tensor too."""
        if not self.requires_grad:
            raise RuntimeError("retain_grad needs a tensor that requires a gradient.")
        self.origin.owner = weakref.ref(self)

    # Reading

    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return np.array(self.node.value, order="C")

    def item(self) -> Any:
        """The only value, as a Python number."""
        if self.node.value.size != 1:
            raise ValueError(
                f"Only a tensor of one element is a number or a truth value; got shape "
                f"{self.shape}. Reduce it first, or use t.numpy()."
            )
        return self.node.value.item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.requires_grad:
            raise TypeError(
                "Turning this tensor into a NumPy array would drop its gradient. Use minigrad's "
                "operations to stay on the graph (mg.stack joins a list of tensors), or "
                "t.numpy() for the values alone."
            )
        return np.array(self.node.value, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are leaves: they keep the values and drop the graph."""
        return _rebuild, (type(self), self.numpy(), self.requires_grad, self.name, self._grad)

    # Writing. Recorded arrays never change: a write gives the tensor a new node.

    @property
    def data(self) -> np.ndarray:
        """The values, in an array that may be written to. Writes affect later operations only."""
        if self._buffer is None:
            self._buffer = self.numpy()
        return self._buffer

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self._buffer:
            value = self._fitted(value, "data")
            self._buffer = None  # an array that was handed out earlier keeps the old values
            self.assign(value)

    @property
    def node(self) -> Node:
        """The node of the current values, after noticing any write through `.data`."""
        if self._buffer is not None:
            if self._buffer.tobytes() != self._node.value.tobytes():
                self.assign(self._buffer.copy())
            # Keep watching the buffer only if someone else still holds it: otherwise letting
            # go of it frees it, and the weak reference gives None.
            held, self._buffer = weakref.ref(self._buffer), None
            self._buffer = held()
        return self._node

    @property
    def origin(self) -> Node:
        """The node that collects this tensor's gradient, whatever was written to it since."""
        node = self._node
        return node.inputs[0] if node.primitive is autograd.ops.overwritten else node

    def assign(self, value: np.ndarray, *, update: bool = False) -> None:
        """Take `value`, which the caller gives up. `update` marks a training step."""
        if self.requires_grad and self._node.inputs:
            self._node = Node(value, autograd.ops.overwritten, (self.origin,), requires_grad=True)
        else:
            self._become_leaf(value, self.requires_grad)
            self._node.updates += update
        if self._buffer is not None and self._buffer.dtype == value.dtype:
            self._buffer[...] = value
        else:
            self._buffer = None

    def _become_leaf(self, value: np.ndarray, requires_grad: bool) -> None:
        old, owner = self._node, weakref.ref(self) if requires_grad else None
        self._node = Node(value, requires_grad=requires_grad, owner=owner)
        self._node.name, self._node.updates = old.name, old.updates

    def _fitted(self, value: Any, what: str) -> np.ndarray:
        array = value.numpy() if isinstance(value, Tensor) else np.array(value)
        if array.shape != self.shape:
            raise ValueError(f"t.{what} must keep the shape {self.shape}; got {array.shape}.")
        return array.astype(self.dtype, casting="same_kind", copy=False)

    def _in_place(self, result: Tensor) -> Tensor:
        """The outcome of `self += ...` and its kin, given that of `self + ...`."""
        is_parameter = type(self) is not Tensor  # frozen or not, it is changed for its module too
        if self._node.inputs or not (
            self.requires_grad or (is_parameter and not context.recording)
        ):
            return result
        if context.recording:
            raise RuntimeError(
                "A leaf that requires a gradient cannot change in place while the graph is "
                "recorded. Update it under `with mg.no_grad():`, or write `y = p + ...`."
            )
        self.assign(self._fitted(result, "data"), update=True)
        return self


def _rebuild(kind: type, data: np.ndarray, requires_grad: bool, name: str, grad: Any) -> Tensor:
    tensor: Tensor = object.__new__(kind)
    Tensor.__init__(tensor, data, requires_grad=requires_grad, name=name)
    tensor.grad = grad
    return tensor


def as_tensor(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`value` as a tensor of `dtype`: itself if it is one, and still on the graph if cast."""
    if not isinstance(value, Tensor):
        return Tensor(value, dtype)
    return value if dtype is None or value.dtype == dtype else value.astype(dtype)
