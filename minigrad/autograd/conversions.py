"""A tensor as a Python number, as text, and as an argument of NumPy's functions."""

from __future__ import annotations

import dis
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from minigrad import autograd  # a tensor and its operations need each other

from .provenance import here
from .writes import Writable

NO_WRITE = (
    "This write would change values that the graph has recorded. Build a new tensor with mg.where, "
    "mg.stack or mg.concatenate, or write to `t.data` outside the graph, as in `t.data[i] = v`."
)
NO_ARRAY = (
    "Putting this tensor into a NumPy array would drop its gradient, and so would a NumPy function "
    "that minigrad lacks. To stay on the graph, use "
    "minigrad's operations; in place of `hs[t] = h`, collect the results in a list and join them "
    "with mg.stack. For the values alone, use t.numpy() or t.item()."
)


class Convertible(Writable):
    __slots__ = ()

    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return np.array(self._read(), order="C")

    def item(self) -> Any:
        """The only value, as a Python number."""
        value = self._read()
        if value.size != 1:
            raise ValueError(
                f"Only a tensor of one element is a number or a truth value; got shape "
                f"{value.shape}. Reduce it first, or use t.numpy()."
            )
        return value.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        # NumPy calls this for `array[i, j] = t`. Only the caller's code tells that from float(t).
        if self.node.requires_grad and (caller := sys._getframe().f_back):
            instruction = dis.opname[caller.f_code.co_code[caller.f_lasti]]
            if instruction == "STORE_SUBSCR":
                raise TypeError(NO_ARRAY)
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
        if self.node.requires_grad:
            raise TypeError(NO_ARRAY)
        return np.array(self._read(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """`array * t` and `np.tanh(t)` stay on the graph."""
        if method == "__call__" and ufunc in autograd.ops.FUNCTIONS:
            return _call(ufunc, ufunc, args, kwargs)
        if method == "__call__" and not kwargs and ufunc in autograd.ops.UFUNCS:
            return autograd.ops.UFUNCS[ufunc](*args)
        return _on_copies(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """So do `np.dot(array, t)` and the other functions that minigrad has."""

        def own_code(*args: Any, **kwargs: Any) -> Any:  # `function` would ask the tensors again
            return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

        return _call(function, own_code, args, kwargs)


def _call(function: Any, own_code: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run minigrad's counterpart of a NumPy function if a graph is at stake, and else NumPy's code.

    One is at stake inside a cell or a scan even without a gradient: `history` and pictures read it.
    """
    counterpart = autograd.ops.FUNCTIONS.get(function)
    nodes = [tensor.node for tensor in _tensors([*args, *kwargs.values()])]
    cannot_copy = any(x.requires_grad or not isinstance(x.value, np.ndarray) for x in nodes)
    is_in_step = any(run.state_names for run, _ in here.scope.places())
    if counterpart and (cannot_copy or is_in_step):
        try:
            return counterpart(*args, **kwargs)
        except autograd.ops.Unsupported as error:
            if cannot_copy:
                raise TypeError(
                    f"np.{function.__name__} cannot take {error} and keep a tensor on the graph. "
                    f"{error.cure}, or pass t.numpy() for the values alone."
                ) from None
    return _on_copies(own_code, args, kwargs)


def _tensors(value: Any) -> Iterator[Convertible]:
    if isinstance(value, Convertible):
        yield value
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for member in value:
            yield from _tensors(member)


def _on_copies(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` with a copy in place of each tensor, and refuse it if it writes to one."""
    copies: list[tuple[Convertible, np.ndarray]] = []
    result = function(*_copied(args, copies), **{k: _copied(v, copies) for k, v in kwargs.items()})
    if any(copy.tobytes() != tensor.node.value.tobytes() for tensor, copy in copies):
        raise TypeError(NO_WRITE)
    return result


def _copied(value: Any, copies: list[tuple[Convertible, np.ndarray]]) -> Any:
    if type(value) in (list, tuple, deque):
        return type(value)(_copied(member, copies) for member in value)
    if not isinstance(value, Convertible):
        return value
    copies.append((value, value.__array__()))
    return copies[-1][1]


def _rebuild(kind: type, data: np.ndarray, requires_grad: bool, name: str, grad: Any) -> Any:
    tensor: Any = object.__new__(kind)
    autograd.Tensor.__init__(tensor, data, requires_grad=requires_grad, name=name)
    tensor.grad = grad
    return tensor
