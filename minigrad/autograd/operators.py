"""A tensor's operators and methods. Each is another way to call a function in `ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import DTypeLike

from minigrad import autograd  # operations and tensors need each other; used only inside methods

if TYPE_CHECKING:
    from .ops.shapes import Axes
    from .tensor import Tensor


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return getattr(autograd.ops, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `mg.{name}(t, ...)`."
    return method


def _arithmetic(name: str) -> tuple[Callable[..., Tensor], ...]:
    """The methods behind `t + other`, `other + t` and `t += other`."""

    def left(self: Tensor, other: Any) -> Tensor:
        return getattr(autograd.ops, name).apply((self, other), {})

    def right(self: Tensor, other: Any) -> Tensor:
        return getattr(autograd.ops, name).apply((other, self), {})

    def in_place(self: Tensor, other: Any) -> Tensor:
        return self._in_place(left(self, other))

    return left, right, in_place


class Operators:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __pow__, __rpow__, __ipow__ = _arithmetic("power")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __matmul__ = _method("matmul")
    __pos__ = _method("identity")
    __neg__ = _method("negative")
    __abs__ = _method("abs")
    __invert__ = _method("invert")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")
    __getitem__ = _method("getitem")

    exp = _method("exp")
    log = _method("log")
    log1p = _method("log1p")
    sqrt = _method("sqrt")
    abs = _method("abs")
    sin = _method("sin")
    cos = _method("cos")
    tanh = _method("tanh")
    sigmoid = _method("sigmoid")
    relu = _method("relu")
    softplus = _method("softplus")
    maximum = _method("maximum")
    minimum = _method("minimum")
    clip = _method("clip")
    sum = _method("sum")
    mean = _method("mean")
    var = _method("var")
    max = _method("max")
    min = _method("min")
    logsumexp = _method("logsumexp")
    softmax = _method("softmax")
    log_softmax = _method("log_softmax")
    cumsum = _method("cumsum")
    argmax = _method("argmax")
    swapaxes = _method("swapaxes")
    squeeze = _method("squeeze")
    expand_dims = _method("expand_dims")
    broadcast_to = _method("broadcast_to")
    flip = _method("flip")
    detach = _method("detach")

    def __rmatmul__(self, other: Any) -> Tensor:
        return autograd.ops.matmul(other, self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return autograd.ops.astype(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return autograd.ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, axes: Axes = None, *more: int) -> Tensor:
        return autograd.ops.transpose(self, axes, *more)

    def split(self, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        return autograd.ops.split(self, sections, axis)

    @property
    def T(self) -> Tensor:
        return autograd.ops.transpose(self)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if _is_foreign(other) else autograd.ops.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if _is_foreign(other) else autograd.ops.not_equal(self, other)

    __hash__ = object.__hash__

    def __bool__(self: Any) -> bool:
        return bool(self.item())

    def __float__(self: Any) -> float:
        return float(self.item())

    def __int__(self: Any) -> int:
        return int(self.item())

    def __index__(self: Any) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"Expected one integer; got {self.dtype} of shape {self.shape}.")
        return self.item()

    def __format__(self: Any, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "`t[i] = v` would change values that the graph has recorded. Build a new tensor with "
            "mg.where, mg.stack or mg.concatenate, or write `t.data[i] = v` outside the graph."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """`array * t` and `np.tanh(t)` stay on the graph."""
        if method == "__call__" and not kwargs and ufunc in autograd.ops.UFUNCS:
            return autograd.ops.UFUNCS[ufunc](*args)
        if any(isinstance(out, Operators) for out in kwargs.get("out", ())) or method == "at":
            self[...] = args  # refused, with advice
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Other NumPy functions get arrays, which a tensor that requires a gradient refuses."""
        return function(*_arrays(args), **{key: _arrays(arg) for key, arg in kwargs.items()})


def _is_foreign(value: Any) -> bool:
    return not isinstance(value, int | float | list | tuple) and not hasattr(value, "__array__")


def _arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_arrays, value))
    return value.__array__() if isinstance(value, autograd.Tensor) else value
