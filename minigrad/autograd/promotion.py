"""Which dtype a value gets. It is NumPy's choice, except that a float tensor's dtype wins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .graph import Node
from .primitive import Primitive

FLOAT32, FLOAT64 = GRADIENT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
DISCRETE = "biu"  # NumPy's kinds for booleans and integers, which have no gradient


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
        from_python = array.dtype == FLOAT64 and not hasattr(data, "dtype")
        dtype = FLOAT32 if from_python else array.dtype.newbyteorder("=")
    return array.astype(dtype, copy=False)


def to_floats(data: Any) -> Any:
    """Integers and booleans as float64. NumPy would take small ones to float16, or wrap around."""
    data = data if hasattr(data, "dtype") else np.asarray(data)
    return data.astype(FLOAT64) if data.dtype.kind in DISCRETE else data


def promoted(primitive: Primitive, operands: Sequence[Any]) -> list[np.dtype | None]:
    """The dtype to cast each operand to, or None. Tensors are given as their nodes.

    Numbers, arrays and integer tensors take the dtype of the widest float tensor.
    """
    common: np.dtype | None = None
    for operand in operands:
        if isinstance(operand, Node) and operand.value.dtype.kind == "f":
            common = operand.value.dtype if common is None else max(common, operand.value.dtype)
    if common is None and primitive.needs_floats:
        common = FLOAT64
    elif common is None and float in map(type, operands):
        common = FLOAT32

    dtypes = []
    for position, operand in enumerate(operands):
        is_index = not primitive.promotes or (primitive.rules and not primitive.rules[position])
        is_float = isinstance(operand, Node) and operand.value.dtype.kind == "f"
        dtypes.append(None if is_index or is_float else common)
    return dtypes
