"""The public `Tensor`: the core's, with operators, methods and checks on what users pass."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import ops
from .arrays import shared_copy
from .conversions import Convertible
from .core import Gradients, Node, Primitive, accumulate, apply, hooks
from .hints import refuse
from .listening import listener
from .ops.declaring import NoTensor as NoTensor
from .ops.shapes import Axes, Integers
from .passive import passive_node
from .promotion import promoted_arrays, promoted_nodes
from .versions import refuse_stale
from .writes import MaybeNone as MaybeNone

if TYPE_CHECKING:
    Operator = Callable[[Any, "TensorLike"], "Tensor"]
    Same = TypeVar("Same")  # after `p -= step`, a Parameter is still one


def _named_after(primitive: Primitive, method: Same) -> Same:
    """Give a method its primitive's name, and its docstring without the line for the signature."""
    function: Any = method
    function.__name__ = primitive.name
    function.__doc__ = vars(primitive).get("__doc__", "").partition("\n\n")[2]
    return method


def _unary(primitive: Primitive) -> Callable[[Any], Tensor]:
    def method(self: Tensor) -> Tensor:
        return apply(primitive, self)

    return _named_after(primitive, method)


def _binary(primitive: Primitive) -> Operator:
    def method(self: Tensor, b: TensorLike) -> Tensor:
        return apply(primitive, self, b)

    return _named_after(primitive, method)


def _arithmetic(
    primitive: Primitive,
) -> tuple[Operator, Operator, Callable[[Same, TensorLike], Same]]:
    """The methods behind `t + other`, `other + t` and `t += other`."""

    def reflected(self: Tensor, other: TensorLike) -> Tensor:
        return apply(primitive, other, self)

    def in_place(self: Any, other: TensorLike) -> Any:
        return self._in_place(apply(primitive, self, other))

    return _binary(primitive), reflected, in_place


class Tensor(Convertible):
    """An array that remembers how it was computed. Make one with `mg.tensor`.

    Operators, indexing and broadcasting work as in NumPy. A number, an array or an integer tensor
    takes the dtype of the float tensor that it is combined with. NumPy functions that minigrad also
    has, such as `np.tanh(t)`, stay on the graph. Any other, and `float(t)`, raises an error if it
    would drop a gradient; use `t.numpy()` or `t.item()` for the values alone.

    The class is built in layers: core.py has the node and `backward`, writes.py adds `.data` and
    `.grad`, and conversions.py adds the conversions to Python and NumPy.
    """

    __slots__ = ()

    @staticmethod
    def of(node: Node) -> Tensor:
        """The tensor for a node that exists already."""
        tensor = object.__new__(Tensor)
        tensor._node = node
        tensor._grad = tensor._buffer = tensor._differentiated = tensor._masks = None
        return tensor

    @property
    def name(self) -> str | None:
        """The label that `named` or the constructor gave this tensor, or None."""
        return self._node.name

    def named(self, name: str) -> Tensor:
        """Label this tensor for pictures, equations and `history`, and return it.

        What follows an underscore is shown as a subscript, as in "W_f". Names such as "θ" and "ŷ"
        are shown as they are typed.
        """
        self._set_name(name)
        return self

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A scalar tensor has no length and no rows; use t.item().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def backward(self, grad: ArrayLike | None = None) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it was computed from.

        `grad` is the gradient to start from, in this tensor's shape. It may be left out if the
        tensor has one element. The graph is kept, so `backward` can be called again.
        """
        seed = seed_for(self, grad, "backward")
        if not self.requires_grad:
            raise RuntimeError(
                "backward() found no graph: this tensor was computed under no_grad, from a "
                "gradient taken without create_graph=True, or from nothing that has "
                "requires_grad=True."
            )
        listener().on_training("backward", Tensor._backward, self, seed)

    def _backward(self, seed: Tensor) -> None:
        super().backward(seed.node.value)
        if self.size == 1:
            self._differentiated = self._node

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` of this computed tensor too."""
        listener().on_untraceable("calls retain_grad(); name the tensor and use mg.history")
        if not self.requires_grad:
            raise RuntimeError("retain_grad needs a tensor that requires a gradient.")
        self.origin.tensor = weakref.ref(self)

    # Each of the rest is another way to call an operation in `ops`.

    __add__, __radd__, __iadd__ = _arithmetic(ops.add)
    __sub__, __rsub__, __isub__ = _arithmetic(ops.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(ops.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(ops.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(ops.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(ops.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(ops.power)
    __and__, __rand__, __iand__ = _arithmetic(ops.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(ops.bitwise_or)
    __lt__ = _binary(ops.less)
    __le__ = _binary(ops.less_equal)
    __gt__ = _binary(ops.greater)
    __ge__ = _binary(ops.greater_equal)
    __pos__ = _unary(ops.identity)
    __neg__ = _unary(ops.negative)
    __abs__ = _unary(ops.abs)
    __invert__ = _unary(ops.invert)
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_foreign(other) else ops.equal(self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_foreign(other) else ops.not_equal(self, other)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(other, self)

    def __imatmul__(self, other: TensorLike) -> Tensor:
        return self._in_place(self @ other)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.getitem(self, key)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            refuse("t", name, f"{type(self).__name__!r} object")

    exp = _unary(ops.exp)
    log = _unary(ops.log)
    log1p = _unary(ops.log1p)
    sqrt = _unary(ops.sqrt)
    abs = _unary(ops.abs)
    sin = _unary(ops.sin)
    cos = _unary(ops.cos)
    tanh = _unary(ops.tanh)
    sigmoid = _unary(ops.sigmoid)
    relu = _unary(ops.relu)
    softplus = _unary(ops.softplus)
    detach = _unary(ops.detach)
    maximum = _binary(ops.maximum)
    minimum = _binary(ops.minimum)

    def clip(self, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
        """Limit the values to [min, max]. A value on a bound keeps its gradient."""
        return ops.clip(self, min, max)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The values in another dtype, still on the graph."""
        return ops.astype(self, dtype)

    def copy(self) -> Tensor:
        """The same values in a new tensor, still on the graph."""
        return ops.identity(self)

    def dot(self, b: TensorLike) -> Tensor:
        """NumPy's `dot`, which is `self @ b` for vectors and matrices."""
        return ops.dot(self, b)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along `axis`; by default, of everything."""
        return ops.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along `axis`; by default, of everything."""
        return ops.mean(self, axis, keepdims)

    def var(self, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The variance along `axis`. As in NumPy, it divides by `n - ddof`."""
        return ops.var(self, axis, keepdims=keepdims, ddof=ddof)

    def std(self, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The square root of `var`. Where that is 0, so is the gradient."""
        return ops.std(self, axis, keepdims=keepdims, ddof=ddof)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The product along `axis`; by default, of everything."""
        return ops.prod(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest value along `axis`. Ties share the gradient evenly."""
        return ops.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The smallest value along `axis`. Ties share the gradient evenly."""
        return ops.min(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The position of the first largest value; by default, among the flattened values."""
        return ops.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The position of the first smallest value; by default, among the flattened values."""
        return ops.argmin(self, axis, keepdims)

    def argsort(self, axis: int | None = -1) -> Tensor:
        """The positions that would sort the values along `axis`. Ties keep their order."""
        return ops.argsort(self, axis)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether some value along `axis` is not 0."""
        return ops.any(self, axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether no value along `axis` is 0."""
        return ops.all(self, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        """Running sums along `axis`; by default, along the flattened values."""
        return ops.cumsum(self, axis)

    def cumprod(self, axis: int | None = None) -> Tensor:
        """Running products along `axis`; by default, along the flattened values."""
        return ops.cumprod(self, axis)

    def logsumexp(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """`log(sum(exp(self)))` along `axis`, without overflow."""
        return ops.logsumexp(self, axis, keepdims)

    def softmax(self, axis: Axes) -> Tensor:
        """`exp(self)`, scaled to sum to 1 along `axis`."""
        return ops.softmax(self, axis)

    def log_softmax(self, axis: Axes) -> Tensor:
        """The logarithm of `softmax`, accurate where that would round to 0."""
        return ops.log_softmax(self, axis)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """Another shape, as `t.reshape(2, 3)` or `t.reshape((2, 3))`. One size may be -1."""
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return ops.reshape(self, sizes)

    def ravel(self) -> Tensor:
        """The same values along one axis."""
        return ops.reshape(self, -1)

    def transpose(self, axes: Sequence[int] | None = None, *more: int) -> Tensor:
        """Put the axes in the order of the one tuple `axes`; by default, reverse them."""
        return ops.transpose(self, axes, *more)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return ops.transpose(self)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """Exchange two axes."""
        return ops.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Remove the given axes of size 1; by default, all of them."""
        return ops.squeeze(self, axis)

    def expand_dims(self, axis: int | Sequence[int]) -> Tensor:
        """Insert axes of size 1 at these positions of the result."""
        return ops.expand_dims(self, axis)

    def broadcast_to(self, shape: int | Sequence[int]) -> Tensor:
        """Repeat the values along new or size-1 axes until they have this shape."""
        return ops.broadcast_to(self, shape)

    def flip(self, axis: Axes = None) -> Tensor:
        """Reverse the order along the given axes; by default, along all of them."""
        return ops.flip(self, axis)

    def repeat(self, repeats: Integers, axis: int | None = None) -> Tensor:
        """Repeat each value in its place: a a b b. `repeats` is one count, or one for each."""
        return ops.repeat(self, repeats, axis)

    def split(self, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        """Cut the tensor into `sections` equal parts, or at the positions that it lists."""
        return ops.split(self, sections, axis)


TensorLike = Tensor | NoTensor


def _is_foreign(value: Any) -> bool:
    """Whether `value` is no number or array, like None, so that `==` should not broadcast."""
    return not isinstance(value, int | float | list | tuple) and not hasattr(value, "__array__")


def as_tensor(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`value` as a tensor of `dtype`: itself if it is one, and still on the graph if cast."""
    if not isinstance(value, Tensor):
        return Tensor.of(Node(shared_copy(value, dtype)))
    return value if dtype is None or value.dtype == dtype else value.astype(dtype)


def need_floats(output: Tensor, caller: str) -> None:
    """Raise unless `output` is a tensor that can be differentiated."""
    if not isinstance(output, Tensor):
        raise TypeError(f"{caller}() differentiates a Tensor; got {type(output).__name__}.")
    if output.dtype.kind != "f":
        raise TypeError(f"{caller}() needs a float32 or float64 tensor; got {output.dtype}.")


class Seed(Node):
    """The 1 from which a sweep starts. In a gradient's graph, it is a constant and not an input."""

    __slots__ = ()


def seed_for(output: Tensor, grad: Any, caller: str) -> Tensor:
    """The gradient from which a sweep starts: the caller's, or 1 for a scalar."""
    need_floats(output, caller)
    if grad is None:
        if output.size != 1:
            raise ValueError(
                f"{caller}() needs a scalar; got shape {output.shape}. Reduce it with .sum() or "
                ".mean(), or pass grad= of that shape."
            )
        return Tensor.of(Seed(np.array(1, output.dtype, ndmin=output.ndim)))
    seed = as_tensor(grad, output.dtype)
    if seed.shape != output.shape:
        raise ValueError(f"grad= must have the output's shape {output.shape}; got {seed.shape}.")
    return seed


accumulating = threading.Lock()  # Two threads may add to one `.grad`.
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock while it is held.
    os.register_at_fork(
        before=accumulating.acquire,
        after_in_parent=accumulating.release,
        after_in_child=accumulating.release,
    )


def _checked_accumulate(gradients: Gradients) -> None:
    refuse_stale(gradients)
    with accumulating:
        accumulate(gradients)


hooks.arrays = promoted_arrays
hooks.nodes = promoted_nodes
hooks.passive = passive_node
hooks.tensor = Tensor.of
hooks.accumulate = _checked_accumulate
