"""The stand-in that a traced function gets for each NumPy array among its arguments.

It behaves like the array, and tells the tracer of each NumPy call, so that `ids[:-1]` or
`np.arange(T)[:, None] < lengths` can be repeated on the next call's arrays. It passes `isinstance`,
but is not a subclass of `ndarray`: NumPy would read a subclass's values without telling anyone.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.arrays import StandIn, to_array
from ..autograd.core import Node, Tensor
from ..autograd.nested import is_named_tuple, same_kind

METADATA = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes"}  # These reveal no values.


class ArrayTracer(Protocol):
    def on_read(self, node: Node) -> None: ...
    def on_numpy(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    def on_conversion(self, array: TracedArray, dtype: DTypeLike | None) -> np.ndarray: ...


class TracedArray(StandIn):
    __slots__ = ("_tracer", "array", "node")

    def __init__(self, array: Any, node: Node, tracer: ArrayTracer) -> None:
        self.array, self.node = array, node  # The array may also be one of NumPy's scalars.
        self._tracer = weakref.ref(tracer)  # After tracing, calls go straight to the array.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This makes `isinstance(x, np.ndarray)` true."""
        return type(self.array)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a NumPy function through the tracer, so that later calls can repeat it."""
        tracer = self._tracer()
        if tracer is None:
            return function(*real(args), **real(kwargs))
        return tracer.on_numpy(function, *args, **kwargs)

    def _read(self) -> Any:
        """The real array. The tracer is told that Python sees its values."""
        if tracer := self._tracer():
            tracer.on_read(self.node)
        return self.array

    def converted(self, dtype: DTypeLike | None) -> np.ndarray:
        tracer = self._tracer()
        return tracer.on_conversion(self, dtype) if tracer else to_array(self.array, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Tensor) for each in args):
            return NotImplemented  # The tensor keeps the operation on the graph.
        return self._call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(each, Tensor) for each in types):
            return NotImplemented
        if function in (np.shape, np.ndim, np.size):
            return function(*real(args), **kwargs)
        return self._call(function, *args, **kwargs)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._read(), dtype) if copy else np.asarray(self._read(), dtype)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.array, name)
        if name in METADATA:
            return found
        if name == "T":
            return self._call(np.transpose, self)
        if callable(found) and not name.startswith("_"):
            return functools.partial(self._call, _method, self, name)
        self._read()
        return found

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._call(operator.getitem, self, key)


def _method(array: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists and dicts, in which each leaf `x` becomes `replace(x)`."""
    if type(value) in (tuple, list):
        return type(value)([replaced(each, replace) for each in value])
    if is_named_tuple(value):
        return same_kind(value, [replaced(each, replace) for each in value])
    if type(value) is dict:
        return {key: replaced(each, replace) for key, each in value.items()}
    return replace(value)


def real(value: Any) -> Any:
    """`value` with the real array in place of each stand-in."""
    return replaced(value, lambda each: each.array if type(each) is TracedArray else each)


def _add_operator(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    """Give `TracedArray` an operator that is traced."""

    def method(self: TracedArray, *others: Any) -> Any:
        if any(isinstance(each, Tensor) and hasattr(type(each), name) for each in others):
            return NotImplemented  # The tensor keeps the operation on the graph.
        operands = (*others, self) if is_reflected else (self, *others)
        return self._call(function, *operands)

    setattr(TracedArray, name, method)


def _add_reader(name: str, function: Callable[..., Any]) -> None:
    """Give `TracedArray` a special method that reads or writes the array's values."""
    setattr(TracedArray, name, lambda self, *others: function(self._read(), *real(others)))


ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
for _name in (*ARITHMETIC, "and", "or", "xor", "lshift", "rshift"):
    _add_operator(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _add_operator(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)
    _add_reader(f"__i{_name}__", getattr(operator, f"__i{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    _add_operator(f"__{_name}__", getattr(operator, f"__{_name}__"))
for _name in ("index", "setitem", "contains"):
    _add_reader(f"__{_name}__", getattr(operator, f"__{_name}__"))
for _reader in (bool, int, float, complex, repr, str, format, round, divmod, hash):
    _add_reader(f"__{_reader.__name__}__", _reader)
_add_reader("__reduce_ex__", lambda array, protocol: array.__reduce_ex__(protocol))
