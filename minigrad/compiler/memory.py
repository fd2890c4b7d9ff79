"""Arrays that start on a cache line.

NumPy's own start anywhere, so that most vector loads and stores straddle two lines. That can halve
the speed of a loop over them.
"""

from __future__ import annotations

import ctypes
import itertools
import math

import numpy as np

from ..autograd.graph import Node

LINE = 64  # bytes
WORTH_ALIGNING = 1 << 13  # numbers; for fewer, finding the address costs more than it saves


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape)
    if size < WORTH_ALIGNING:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, *_lines(size * dtype.itemsize))


def copy(array: np.ndarray) -> np.ndarray:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def _lines(size: int) -> tuple[np.ndarray, int]:
    """Memory, and the offset of a line in it that has `size` bytes after it."""
    memory = np.empty(size + LINE, np.uint8)
    return memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % LINE


class Layout:
    """An array of all steps for each of some nodes, cut from one block of memory.

    The allocator keeps one large block for the next call, where it would hand many back to the
    system and pay a page fault for each 4 kB to get them again.
    """

    def __init__(self, nodes: list[Node]) -> None:
        sizes = [node.value.size * node.value.dtype.itemsize for node in nodes]
        self.starts, self.size = list(zip(nodes, itertools.accumulate([0, *sizes]))), sum(sizes)

    def allocate(self, values: dict[Node, np.ndarray], steps: int) -> None:
        if self.starts:
            memory, first = _lines(steps * self.size + LINE * len(self.starts))
            for number, (node, start) in enumerate(self.starts):
                kind, offset = node.value, first + (steps * start // LINE + number) * LINE
                values[node] = np.ndarray((steps, *kind.shape), kind.dtype, memory, offset)
