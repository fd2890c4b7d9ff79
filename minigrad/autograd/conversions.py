"""A tensor as a Python number, as text, and as an argument of NumPy's functions."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from .arrays import GRADIENT_DTYPES
from .core import mode
from .listening import listener
from .numpy_functions import FUNCTIONS, UFUNCS, WITHOUT_GRADIENT, Unsupported
from .writes import Writable

NO_WRITE = (
    "This write would change values that the graph has recorded. Build a new tensor with mg.where, "
    "mg.stack or mg.concatenate, or write to `t.data` outside the graph, as in `t.data[i] = v`."
)
NO_ARRAY = (
    "Putting this tensor into a NumPy array would drop its gradient, and so would a NumPy function "
    "that minigrad lacks. To stay on the graph, use minigrad's operations, such as mg.exp; in "
    "place of `hs[t] = h`, collect the results in a list and join them with mg.stack. For the "
    "values alone, use t.numpy() or t.item()."
)
NO_FLOAT = (
    "Turning this tensor into a Python float, as math.exp(t), float(t) and `array[i] = t` do, "
    "would drop its gradient. To stay on the graph, use mg.exp and its kin, and collect results "
    "in a list for mg.stack. For the number alone, as in a log, use t.item()."
)


class Convertible(Writable):
    """The part of `Tensor` that converts it to Python's and NumPy's types."""

    __slots__ = ()

    def numpy(self) -> np.ndarray:
        """A copy of the values, as a NumPy array."""
        return np.array(self._read(), order="C")

    def item(self) -> Any:
        """The value of a tensor of one element, as a Python number. It has no gradient."""
        node = self.node
        value = node.value
        if value.size != 1:
            raise ValueError(
                f"Only a tensor of one element is a number or a truth value; got shape "
                f"{value.shape}. Reduce it first, or use t.numpy()."
            )
        number = value.item()
        if mode.tracer:
            listener().on_number(node, number)
        return number

    def __bool__(self) -> bool:
        return bool(self.item())

    def _has_gradient_to_lose(self) -> bool:
        """Whether converting this tensor would silently cut a gradient's path.

        It would not under `no_grad`, nor for a loss whose `backward` has already run.
        """
        node = self.node
        return mode.recording and node.requires_grad and node is not self._differentiated

    def __float__(self) -> float:
        if self._has_gradient_to_lose():
            raise TypeError(NO_FLOAT)
        if self.dtype in GRADIENT_DTYPES:
            return self.item()  # A tracer recognises this float object, so do not convert it.
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        value = self.node.value
        if value.ndim or value.dtype.kind not in "iu":
            raise TypeError(f"Expected one integer; got {value.dtype} of shape {value.shape}.")
        return self.item()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        node, prefix = self.node, f"{type(self).__name__}("
        parts = [np.array2string(self.numpy(), separator=", ", prefix=prefix)]
        if node.value.dtype != np.float32:
            parts.append(f"dtype={node.value.dtype}")
        if node.requires_grad:
            parts.append("requires_grad=True")
        if node.name is not None:
            parts.append(f"name={node.name!r}")
        return prefix + ", ".join(parts) + ")"

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """Copies and pickles are leaves: they keep the values and drop the graph."""
        return _rebuild, (type(self), self.numpy(), self.requires_grad, self.name, self.grad)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(NO_WRITE)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self._has_gradient_to_lose():
            raise TypeError(NO_ARRAY)
        return np.array(self._read(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy calls this for `array * t` and `np.tanh(t)`, so that they stay on the graph."""
        if method == "__call__" and ufunc in FUNCTIONS:
            return _call(ufunc, ufunc, args, kwargs)
        if method == "__call__" and not kwargs and ufunc in UFUNCS:
            return UFUNCS[ufunc](*args)
        return _on_copies(getattr(ufunc, method), args, kwargs, ufunc in WITHOUT_GRADIENT)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy calls this for `np.dot(array, t)` and its other functions that are no ufuncs."""

        def numpy_code(*args: Any, **kwargs: Any) -> Any:
            # This runs NumPy's implementation. Calling `function` could dispatch back to here.
            return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

        return _call(function, numpy_code, args, kwargs)


def _call(function: Any, numpy_code: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run minigrad's counterpart of a NumPy function if a graph is needed, and else NumPy's code.

    A graph is needed for a gradient. Inside a time step it is needed even without one, because
    `history` and pictures read it.
    """
    counterpart, has_no_gradient = FUNCTIONS.get(function), function in WITHOUT_GRADIENT
    tensors = list(_tensors([*args, *kwargs.values()]))
    needs_gradient = any(tensor.node.requires_grad for tensor in tensors)
    if counterpart and (needs_gradient or mode.scope.run):
        try:
            return counterpart(*args, **kwargs)
        except Unsupported as error:
            if not has_no_gradient and any(each._has_gradient_to_lose() for each in tensors):
                raise TypeError(
                    f"np.{function.__name__} cannot take {error} and keep a tensor on the graph. "
                    f"{error.cure}, or pass t.numpy() for the values alone."
                ) from None
    return _on_copies(numpy_code, args, kwargs, has_no_gradient)


def _tensors(value: Any) -> Iterator[Convertible]:
    if isinstance(value, Convertible):
        yield value
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for member in value:
            yield from _tensors(member)


def _on_copies(function: Any, args: Any, kwargs: dict[str, Any], has_no_gradient: bool) -> Any:
    """Call `function` with a copy in place of each tensor, and refuse it if it writes to one."""
    copies: list[tuple[Convertible, np.ndarray]] = []

    def copied(value: Any) -> Any:
        if type(value) in (list, tuple, deque):
            return type(value)(map(copied, value))
        if not isinstance(value, Convertible):
            return value
        # `__array__` raises an error if the copy would drop a gradient.
        copy = value.numpy() if has_no_gradient else value.__array__()
        copies.append((value, copy))
        return copy

    result = function(*copied(args), **{name: copied(value) for name, value in kwargs.items()})
    if any(copy.tobytes() != tensor.node.value.tobytes() for tensor, copy in copies):
        raise TypeError(NO_WRITE)
    return result


def _rebuild(kind: type, data: np.ndarray, requires_grad: bool, name: str, grad: Any) -> Any:
    tensor: Any = object.__new__(kind)
    Writable.__init__(tensor, data, requires_grad=requires_grad, name=name)
    tensor.grad = grad
    return tensor
