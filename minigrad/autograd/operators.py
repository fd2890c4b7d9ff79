"""A tensor's operators and methods. Each is another way to call an operation in `ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import DTypeLike

from minigrad import autograd  # a tensor and its operations need each other

from .conversions import Convertible
from .hints import refuse

if TYPE_CHECKING:
    from .ops.shapes import Axes, Integers
    from .tensor import Tensor, TensorLike

    Operator = Callable[[Any, TensorLike], Tensor]
    Same = TypeVar("Same")  # after `p -= step`, a Parameter is still one


def _unary(name: str) -> Callable[[Any], Tensor]:
    def method(self: Tensor) -> Tensor:
        return autograd.apply(getattr(autograd.ops, name), self)

    method.__name__, method.__doc__ = name, f"The operation `{name}` of this tensor."
    return method


def _binary(name: str) -> Operator:
    def method(self: Tensor, b: TensorLike) -> Tensor:
        return autograd.apply(getattr(autograd.ops, name), self, b)

    method.__name__, method.__doc__ = name, f"The operation `{name}` of this tensor and `b`."
    return method


def _arithmetic(name: str) -> tuple[Operator, Operator, Callable[[Same, TensorLike], Same]]:
    """The methods behind `t + other`, `other + t` and `t += other`."""

    def reflected(self: Tensor, other: TensorLike) -> Tensor:
        return autograd.apply(getattr(autograd.ops, name), other, self)

    def in_place(self: Any, other: TensorLike) -> Any:
        return self._in_place(autograd.apply(getattr(autograd.ops, name), self, other))

    return _binary(name), reflected, in_place


class Operators(Convertible):
    __slots__ = ()

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("power")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __pos__ = _unary("identity")
    __neg__ = _unary("negative")
    __abs__ = _unary("abs")
    __invert__ = _unary("invert")
    __hash__ = object.__hash__

    def __eq__(self: Any, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_foreign(other) else autograd.ops.equal(self, other)

    def __ne__(self: Any, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_foreign(other) else autograd.ops.not_equal(self, other)

    def __matmul__(self: Any, other: TensorLike) -> Tensor:
        return autograd.ops.matmul(self, other)

    def __rmatmul__(self: Any, other: TensorLike) -> Tensor:
        return autograd.ops.matmul(other, self)

    def __imatmul__(self: Any, other: TensorLike) -> Tensor:
        return self._in_place(self @ other)

    def __getitem__(self: Any, key: Any) -> Tensor:
        return autograd.ops.getitem(self, key)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            refuse("t", name, f"{type(self).__name__!r} object")

    exp = _unary("exp")
    log = _unary("log")
    log1p = _unary("log1p")
    sqrt = _unary("sqrt")
    abs = _unary("abs")
    sin = _unary("sin")
    cos = _unary("cos")
    tanh = _unary("tanh")
    sigmoid = _unary("sigmoid")
    relu = _unary("relu")
    softplus = _unary("softplus")
    detach = _unary("detach")
    maximum = _binary("maximum")
    minimum = _binary("minimum")

    def clip(self: Any, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
        return autograd.ops.clip(self, min, max)

    def astype(self: Any, dtype: DTypeLike) -> Tensor:
        return autograd.ops.astype(self, dtype)

    def copy(self: Any) -> Tensor:
        return autograd.ops.identity(self)

    def dot(self: Any, b: TensorLike) -> Tensor:
        return autograd.ops.dot(self, b)

    def sum(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.sum(self, axis, keepdims)

    def mean(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.mean(self, axis, keepdims)

    def var(self: Any, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
        return autograd.ops.var(self, axis, keepdims=keepdims, ddof=ddof)

    def std(self: Any, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
        return autograd.ops.std(self, axis, keepdims=keepdims, ddof=ddof)

    def prod(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.prod(self, axis, keepdims)

    def max(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.max(self, axis, keepdims)

    def min(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.min(self, axis, keepdims)

    def argmax(self: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.argmax(self, axis, keepdims)

    def cumsum(self: Any, axis: int | None = None) -> Tensor:
        return autograd.ops.cumsum(self, axis)

    def cumprod(self: Any, axis: int | None = None) -> Tensor:
        return autograd.ops.cumprod(self, axis)

    def logsumexp(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return autograd.ops.logsumexp(self, axis, keepdims)

    def softmax(self: Any, axis: Axes) -> Tensor:
        return autograd.ops.softmax(self, axis)

    def log_softmax(self: Any, axis: Axes) -> Tensor:
        return autograd.ops.log_softmax(self, axis)

    def reshape(self: Any, *shape: int | Sequence[int]) -> Tensor:
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return autograd.ops.reshape(self, sizes)

    def ravel(self: Any) -> Tensor:
        return autograd.ops.reshape(self, -1)

    def transpose(self: Any, axes: Sequence[int] | None = None, *more: int) -> Tensor:
        return autograd.ops.transpose(self, axes, *more)

    @property
    def T(self: Any) -> Tensor:
        return autograd.ops.transpose(self)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Tensor:
        return autograd.ops.swapaxes(self, axis1, axis2)

    def squeeze(self: Any, axis: Axes = None) -> Tensor:
        return autograd.ops.squeeze(self, axis)

    def expand_dims(self: Any, axis: int | Sequence[int]) -> Tensor:
        return autograd.ops.expand_dims(self, axis)

    def broadcast_to(self: Any, shape: int | Sequence[int]) -> Tensor:
        return autograd.ops.broadcast_to(self, shape)

    def flip(self: Any, axis: Axes = None) -> Tensor:
        return autograd.ops.flip(self, axis)

    def repeat(self: Any, repeats: Integers, axis: int | None = None) -> Tensor:
        return autograd.ops.repeat(self, repeats, axis)

    def split(self: Any, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        return autograd.ops.split(self, sections, axis)


def _is_foreign(value: Any) -> bool:
    return not isinstance(value, int | float | list | tuple) and not hasattr(value, "__array__")
