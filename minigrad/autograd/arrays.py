"""The one place where users' numbers, lists and arrays become the arrays of a graph."""

from __future__ import annotations

import operator
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .core import DISCRETE

FLOAT32, FLOAT64 = GRADIENT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
# An array with fewer elements takes about as much memory as its node, so its copies are not shared.
WORTH_SHARING = 256

# The latest copy of each large array, keyed by the array's address and layout. An entry lasts for
# as long as some graph holds the copy.
_copies: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


class StandIn:
    """What a tracer passes to a function in place of an array; see tracing/arrays.py."""

    __slots__ = ()
    array: Any  # the real array

    def converted(self, dtype: DTypeLike | None) -> np.ndarray:
        """What `to_array` returns for this stand-in."""
        raise NotImplementedError


def plain_array(data: Any) -> np.ndarray:
    """`np.asarray(data)`, except that a masked array which hides values is refused."""
    return np.asarray(data if type(data) is np.ndarray else unmasked(data))


def integer(number: Any) -> int:
    """`operator.index(number)`, except that a masked integer is refused."""
    return number if type(number) is int else operator.index(unmasked(number))


def unmasked(data: Any) -> Any:
    """Return `data`, or raise an error if it is a masked array that hides some values."""
    if _hides_values(data):
        raise ValueError(
            "This masked array hides some of its values, and a tensor has no mask, so they would "
            "be taken for data. Pass `array.filled(0)`, and leave those places out by giving the "
            "loss or the layer `mask=`, which is true where a value is real. `.filled()` takes "
            "any other stand-in too."
        )
    return data


def _hides_values(data: Any) -> bool:
    if isinstance(data, list | tuple):
        has_only_numbers = set(map(type, data)) <= {int, float, bool}
        return not has_only_numbers and any(map(_hides_values, data))
    is_subclass = isinstance(data, np.ndarray) and type(data) is not np.ndarray
    return is_subclass and bool(np.ma.is_masked(data))


def to_array(data: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """A private copy of `data`. Arrays keep their dtype; Python floats become float32."""
    if dtype is not None and type(data) in (int, float):
        return np.array(data, dtype)
    if isinstance(data, StandIn):
        return data.converted(dtype)
    array = plain_array(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"A tensor holds real numbers or booleans; got {type(data).__name__} "
            f"of dtype {array.dtype}."
        )
    if dtype is None:
        # The first element tells a list of Python floats from a list of float64 arrays.
        while isinstance(data, list | tuple) and data:
            data = data[0]
        from_python = array.dtype == FLOAT64 and not hasattr(data, "dtype")
        dtype = FLOAT32 if from_python else array.dtype.newbyteorder("=")
    return array.astype(dtype)


def shared_copy(data: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """`to_array` for an operand. Uses of one array share a copy for as long as it is unchanged.

    An operand must be copied, since its owner may refill it before `backward`. But a matrix that
    every step of a loop reads should not be in memory once for each step.
    """
    is_array = isinstance(data, np.ndarray) and not isinstance(data, StandIn)
    if not is_array or data.size < WORTH_SHARING or data.itemsize > 8:
        return to_array(data, dtype)
    array = plain_array(data)
    key = (array.ctypes.data, array.shape, array.strides, array.dtype.str, str(dtype))
    copy = _copies.get(key)
    if copy is None or not _have_same_bits(copy, array.astype(copy.dtype, copy=False)):
        copy = _copies[key] = to_array(array, dtype)
    return copy


def _have_same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Compare bit by bit. As floats, NaN would differ from itself, and -0 would equal 0."""
    bits = f"u{min(a.itemsize, 8)}"
    return a.itemsize <= 8 and bool((a.view(bits) == b.view(bits)).all())


def to_floats(data: Any) -> Any:
    """Cast integers and booleans to float64, and leave floats as they are.

    Left to itself, NumPy would compute `exp` of small integers in float16, and let negation wrap
    around.
    """
    data = data if hasattr(data, "dtype") else plain_array(data)
    return data.astype(FLOAT64) if data.dtype.kind in DISCRETE else data
