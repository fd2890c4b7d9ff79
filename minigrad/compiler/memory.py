"""Arrays that start on a cache line.

NumPy's own start anywhere, so that most vector loads and stores straddle two lines. That can halve
the speed of a loop over them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from .ir import Var

LINE = 64  # bytes
WORTH_ALIGNING = 1 << 13  # numbers; for fewer, finding the address costs more than it saves


def allocate(variables: Sequence[Var], steps: int) -> list[np.ndarray]:
    """An array of so many steps for each variable, all cut from one block of memory.

    The allocator keeps one large block for the next call, where it would hand many back to the
    system and pay a page fault for each 4 kB to get them again.
    """
    if not any(steps * var.size >= WORTH_ALIGNING for var in variables):
        return [np.empty((steps, *var.shape), var.dtype) for var in variables]
    sizes = [-(-steps * var.size * var.dtype.itemsize // LINE) * LINE for var in variables]
    memory = np.empty(sum(sizes) + LINE, np.uint8)
    arrays, offset = [], -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % LINE
    for var, size in zip(variables, sizes):
        arrays.append(np.ndarray((steps, *var.shape), var.dtype, memory, offset))
        offset += size
    return arrays
