"""Allocating arrays that start on a cache line.

NumPy's own arrays may start anywhere, so that most vector loads and stores straddle two lines. That
can halve the speed of a loop over them.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence

import numpy as np

from ..autograd.shape_rules import Shape

LINE = 64  # bytes
WORTH_ALIGNING = 1 << 15  # bytes; for fewer, finding the address costs more than it saves


@functools.cache
def keep_freed_memory() -> None:
    """Make the allocator keep up to about 60 MB of freed memory for the next call.

    glibc returns freed memory to the system, and pays a page fault for each 4 kB to get it back. It
    raises its threshold for doing so once it has seen a large block freed, so this allocates and
    frees one. No page of the block is ever touched.
    """
    np.empty(30 << 20, np.uint8)


def allocate(types: Sequence[tuple[Shape, np.dtype]]) -> list[np.ndarray]:
    """An array of each type, all cut from one block of memory."""
    total = 0
    for shape, dtype in types:
        total += math.prod(shape) * dtype.itemsize + LINE
    if total < WORTH_ALIGNING:
        return [np.empty(*type) for type in types]
    if total > sys.maxsize - LINE:  # NumPy would call this a ValueError
        raise MemoryError(f"A compiled step needs {total:,} bytes. Use smaller sizes.")
    memory = np.empty(total + LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    arrays, offset = [], -address % LINE  # the distance to the next cache line
    for shape, dtype in types:
        arrays.append(np.ndarray(shape, dtype, memory, offset))
        offset += (arrays[-1].nbytes + LINE - 1) // LINE * LINE
    return arrays
