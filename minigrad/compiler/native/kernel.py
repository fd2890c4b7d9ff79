"""Calling a generated loop, with the rows of the batch shared out among threads."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable
from importlib import resources

import numpy as np

from ..execute import Arrays, Executable, Values
from ..loop import Loop, op
from ..schedule import Schedule, schedule
from . import toolchain
from .fusion import Buffer, Plan
from .rows import Rows, Unavailable
from .writer import Writer, padded

# Starting a thread takes as long as this many multiply-adds take, several times over.
WORK_FOR_A_THREAD = 20_000_000
ELEMENT_COST = 16  # an elementwise operation, in multiply-adds of a product


def build(loop: Loop) -> Executable:
    """Keep in the loop all that C can do; what it cannot must be able to leave."""
    reasons = []
    for batched in (True, False):
        rows = Rows(loop, batched)
        scheduled = schedule(loop, prefers_outside=rows.obstacle)
        ends = scheduled.reads + scheduled.writes + loop.state
        found = itertools.chain(map(rows.obstacle, scheduled.step), map(rows.misfit, ends))
        if not (reason := next(filter(None, found), None)):
            return Executable(scheduled, NativeKernel(scheduled, rows))
        reasons.append(reason)
    raise Unavailable(reasons[0])


class NativeKernel:
    def __init__(self, schedule: Schedule, rows: Rows) -> None:
        plan = Plan(schedule, rows)
        writer = Writer(plan)
        self.source, self.arguments, self.work_size = (
            writer.source,
            writer.arguments,
            writer.work_size,
        )
        self.state, self.rows, self.dtype = schedule.loop.state, rows.count, rows.dtype
        self.work_per_step = self.rows * sum(
            task.width * (task.operands[0].width if task.depth == 0 else ELEMENT_COST)
            for task in plan.tasks
        )
        self.function: Callable[..., None] | None = None

    def prepare(self) -> None:
        header = f"#define BITS {8 * self.dtype.itemsize}\n{_text('vector.h')}\n"
        products, loop = toolchain.load(header + _text("products.c"), header + self.source)
        loop.run.restype = None
        loop.run.argtypes = [ctypes.c_int64] * 2 + [ctypes.c_void_p] * 4
        self.helpers = [
            ctypes.cast(f, ctypes.c_void_p).value for f in (products.pack, products.product)
        ]
        self.function = loop.run

    def __call__(self, values: Values, state: Arrays, steps: int, reverse: bool) -> Arrays:
        if self.function is None:
            self.prepare()
        threads = min(steps * self.work_per_step // WORK_FOR_A_THREAD, self.rows // 4)
        threads = min(threads, thread_limit()) if threads > 1 else 1

        turns = {}
        for node, array in zip(self.state, state):
            turns[node] = np.empty((2, self.rows, array.size // self.rows), self.dtype)
            turns[node][0] = array.reshape(self.rows, -1)
        arrays = [
            turns[x.node] if x.role in ("state", "next") else self._array(x, values, steps, threads)
            for x in self.arguments
        ]
        calls = [self._call(arrays, steps, reverse, thread, threads) for thread in range(threads)]
        workers = [threading.Thread(target=call) for call in calls[1:]]
        for worker in workers:
            worker.start()
        calls[0]()
        for worker in workers:
            worker.join()

        for buffer, array in zip(self.arguments, arrays):
            node = buffer.node
            if buffer.role == "total":
                total = functools.reduce(np.add, array)[:, : buffer.width]
                values[node] = total.reshape(node.value.shape)
            elif buffer.role == "stacked" and node.value.dtype != self.dtype:
                values[node][...] = array.reshape(values[node].shape)
        return [
            np.array(turns[node][steps % 2].reshape(node.value.shape), node.value.dtype)
            for node in self.state
        ]

    def _array(self, buffer: Buffer, values: Values, steps: int, threads: int) -> np.ndarray:
        """An argument as (time, rows, columns), with adjacent columns, in the loop's dtype.

        A total has a copy for each thread in the place of time, unless it has a row for each
        sequence. A weight is passed as it lies, since it is packed anyway.
        """
        role, node, width = buffer.role, buffer.node, buffer.width
        if role == "total":
            shape = (threads, node.value.size // width, padded(width))
            return np.zeros((1, *shape[1:]) if op(node) == "total" else shape, self.dtype)
        array = values[node]
        if role == "weight":
            return array
        array = array.reshape((1, -1, width) if role == "fixed" else (steps, self.rows, width))
        if array.dtype == self.dtype and (array.strides[2] == array.itemsize or width == 1):
            return array
        if role == "stacked":
            return np.empty(array.shape, self.dtype)
        # What is only repeated, like the gradient of a sum, stays so.
        unique = array[tuple(slice(None if stride else 1) for stride in array.strides[:2])]
        return np.ascontiguousarray(unique, self.dtype)

    def _call(
        self, arrays: Arrays, steps: int, reverse: bool, thread: int, threads: int
    ) -> Callable[[], None]:
        """One thread's share of the work. It holds its arrays, so an interrupt cannot free them."""
        first, stop = (self.rows * part // threads for part in (thread, thread + 1))
        size = self.dtype.itemsize
        table: list[int] = []
        for buffer, array in zip(self.arguments, arrays):
            address, role = array.ctypes.data, buffer.role
            step = array.strides[0] if array.shape[0] > 1 else 0
            row = array.strides[1] if array.shape[1] > 1 else 0
            if role == "total":
                address, step = address + thread * step, 0
                row *= op(buffer.node) == "total"
            elif reverse and role in ("sequence", "stacked"):
                address, step = address + (steps - 1) * step, -step
            table += (address + first * row * (role != "weight"), step // size, row // size)
        packed = np.array(table, np.int64).tobytes()
        work = np.empty(self.work_size + 16, self.dtype)

        def call(held: Arrays = arrays) -> None:
            assert self.function
            aligned = -(-work.ctypes.data // 64) * 64
            self.function(steps, stop - first, packed, aligned, *self.helpers)

        return call


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def thread_limit() -> int:
    """The cores that this process may use, or fewer if one of the usual settings says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
    settings = [os.environ.get(name, "").split(",")[0].strip() for name in names]
    return min([cores or 1, *(int(text) for text in settings if text.isdecimal() and int(text))])
