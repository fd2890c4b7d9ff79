"""Calling a generated loop, with the rows of the batch shared out among threads."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import numpy as np

from ..execute import Arrays, Values
from ..loop import Loop, op
from ..schedule import Schedule, schedule
from ..totals import with_totals
from . import toolchain
from .fusion import Buffer, Plan
from .rows import Rows, Unavailable
from .writer import Writer, padded

# Starting a thread takes as long as this many multiply-adds take, several times over.
WORK_FOR_A_THREAD = 20_000_000
ELEMENT_COST = 16  # an elementwise operation, in multiply-adds of a product


def build(loop: Loop) -> tuple[Schedule, NativeKernel]:
    """Keep in the loop all that C can do; what it cannot must be able to leave."""
    loop, reasons = with_totals(loop), []
    for batched in (True, False):
        rows = Rows(loop, batched)
        scheduled = schedule(loop, prefers_outside=rows.obstacle)
        ends = scheduled.reads + scheduled.writes + loop.state
        found = itertools.chain(map(rows.obstacle, scheduled.step), map(rows.misfit, ends))
        if not (reason := next(filter(None, found), None)):
            return scheduled, NativeKernel(scheduled, rows)
        reasons.append(reason)
    raise Unavailable(reasons[0])


class NativeKernel:
    def __init__(self, schedule: Schedule, rows: Rows) -> None:
        plan = Plan(schedule, rows)
        writer = Writer(plan)
        self.source, self.work_size = writer.source, writer.work_size
        self.arguments = writer.arguments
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
        loop.run.argtypes = [ctypes.c_int64] * 5 + [ctypes.c_void_p] * 4
        self.helpers = [
            ctypes.cast(f, ctypes.c_void_p).value for f in (products.pack, products.product)
        ]
        self.function = loop.run

    def __call__(self, values: Values, state: Arrays, steps: int, reverse: bool) -> Arrays:
        if self.function is None:
            self.prepare()
        threads = min(steps * self.work_per_step // WORK_FOR_A_THREAD, self.rows // 4)
        threads = min(threads, thread_limit()) if threads > 1 else 1

        given = dict(zip(self.state, state))
        arrays: Arrays = []
        table: list[int] = []
        for buffer in self.arguments:
            array = self._array(buffer, given if buffer.role == "state" else values, steps, threads)
            step, row = array.strides[:2]
            table += (array.ctypes.data, step * (len(array) > 1), row * (array.shape[1] > 1))
            arrays.append(array)
        packed = struct.pack(f"{len(table)}q", *table)

        def run(thread: int, held: Arrays = arrays) -> None:  # an interrupt must not free them
            assert self.function
            first, stop = self.rows * thread // threads, self.rows * (thread + 1) // threads
            work = np.empty(self.work_size, self.dtype)
            self.function(
                steps, reverse, thread, first, stop, packed, work.ctypes.data, *self.helpers
            )

        if threads == 1:
            run(0)
        else:
            with ThreadPoolExecutor(threads - 1) as pool:
                others = [pool.submit(run, thread) for thread in range(1, threads)]
                run(0)
                for other in others:
                    other.result()

        for buffer, array in zip(self.arguments, arrays):
            role, node = buffer.role, buffer.node
            if role == "state":
                given[node] = np.array(array[steps % 2], node.value.dtype).reshape(node.value.shape)
            elif role == "total":
                total = array[0] if len(array) == 1 else array.sum(0)
                values[node] = total[:, : buffer.width].reshape(node.value.shape)
            elif role == "stacked" and node.value.dtype != self.dtype:
                values[node][...] = array.reshape(values[node].shape)
        return list(given.values())

    def _array(self, buffer: Buffer, values: Values, steps: int, threads: int) -> np.ndarray:
        """An argument as (time, rows, columns), with adjacent columns, in the loop's dtype.

        In the place of time, a state has two copies that take turns, and a total over rows has one
        for each thread. A weight is passed as it lies, since it is packed anyway.
        """
        role, node, width = buffer.role, buffer.node, buffer.width
        if role == "total":
            copies = 1 if op(node) == "total" else threads
            return np.zeros((copies, node.value.size // width, padded(width)), self.dtype)
        array = values[node]
        if role == "weight":
            return array
        if role == "state":
            turns = np.empty((2, self.rows, width), self.dtype)
            turns[0] = array.reshape(self.rows, width)
            return turns
        array = array.reshape((1, -1, width) if role == "fixed" else (steps, self.rows, width))
        if array.dtype == self.dtype and (array.strides[2] == array.itemsize or width == 1):
            return array
        if role == "stacked":
            return np.empty(array.shape, self.dtype)
        # What is only repeated, like the gradient of a sum, stays so.
        step, row = array.strides[:2]
        return np.ascontiguousarray(array[: None if step else 1, : None if row else 1], self.dtype)


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def thread_limit() -> int:
    """The cores that this process may use, or fewer if one of the usual settings says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
    settings = [os.environ.get(name, "").split(",")[0].strip() for name in names]
    return min([cores or 1, *(int(text) for text in settings if text.isdecimal() and int(text))])
