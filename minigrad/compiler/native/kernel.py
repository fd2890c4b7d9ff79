"""Calling a generated loop, with the rows of the batch shared out among threads."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from importlib import resources

import numpy as np

from ..execute import Arrays
from ..ir import Loop
from ..schedule import Schedule, schedule
from ..totals import TOTAL
from . import toolchain
from .fusion import Plan
from .rows import Rows, Unavailable
from .threads import side_by_side, thread_limit
from .writer import ARGUMENTS, Writer, padded

# Starting a thread takes as long as this many multiply-adds take, several times over.
WORK_FOR_A_THREAD = 20_000_000
ELEMENT_COST = 16  # an elementwise operation, in multiply-adds of a product


def build(loop: Loop) -> tuple[Schedule, NativeKernel]:
    """Keep in the loop all that C can do; what it cannot must be able to leave."""
    reasons = []
    for batched in (True, False):
        rows = Rows(loop, batched)
        scheduled = schedule(loop, prefers_outside=rows.obstacle)
        step = scheduled.step
        ends = step.inputs + step.stacked
        found = itertools.chain(map(rows.obstacle, step.operations), map(rows.misfit, ends))
        if not (reason := next(filter(None, found), None)):
            return scheduled, NativeKernel(step, rows)
        reasons.append(reason)
    has_batch = any(len(var.shape) > 1 for var in loop.state + loop.sequences)
    raise Unavailable(reasons[0 if has_batch else 1])


class NativeKernel:
    """Gives the loop each argument as (time, rows, columns), in the loop's dtype.

    In the place of time, a state has two copies that take turns, and a total over rows has one for
    each thread. A weight is passed as it lies, since it is packed anyway.
    """

    def __init__(self, loop: Loop, rows: Rows) -> None:
        self.loop, plan = loop, Plan(loop, rows)
        writer = Writer(plan)
        self.source, self.work_size = writer.source, writer.work_size
        self.rows, self.dtype = rows.count, rows.dtype
        self.work_per_step = self.rows * sum(
            task.width * (task.operands[0].width if task.depth == 0 else ELEMENT_COST)
            for task in plan.tasks
        )
        self.states, self.weights, self.fixed, self.sequences, self.stacked, self.totals = (
            [(x.var, x.width) for x in writer.arguments if x.role == role] for role in ARGUMENTS
        )
        self.addresses = struct.Struct(f"{len(writer.arguments) + 1}P")
        self.function: Callable[..., None] | None = None

    def prepare(self) -> None:
        if self.function:
            return
        header = (
            f"#define BITS {8 * self.dtype.itemsize}\n"
            f"#define OBJECT_HEADER {object.__basicsize__}\n{_text('vector.h')}\n"
        )
        products, loop = toolchain.load(header + _text("products.c"), header + self.source)
        if not hasattr(loop, "run"):
            raise Unavailable("the compiler built no C function; set CC to gcc or clang")
        loop.run.restype = None
        loop.run.argtypes = [ctypes.c_int64] * 5 + [ctypes.c_void_p] * 3
        self.helpers = [
            ctypes.cast(f, ctypes.c_void_p).value for f in (products.pack, products.product)
        ]
        self.function = loop.run

    def __call__(
        self, fixed: Arrays, xs: Arrays, state: Arrays, stacked: Arrays, steps: int, reverse: bool
    ) -> tuple[Arrays, Arrays]:
        loop, rows, dtype = self.loop, self.rows, self.dtype
        values = dict(zip(loop.fixed + loop.sequences + loop.stacked, fixed + xs + stacked))
        threads = min(steps * self.work_per_step // WORK_FOR_A_THREAD, rows // 4)
        threads = min(threads, thread_limit()) if threads > 1 else 1

        arrays = []
        for start, (_, width) in zip(state, self.states):
            arrays.append(turns := np.empty((2, rows, width), dtype))
            turns[0] = start.reshape(rows, width)
        for var, _ in self.weights:
            arrays.append(values[var])
        for var, width in self.fixed:
            arrays.append(_adjacent(values[var].reshape(1, -1, width), dtype))
        for var, width in self.sequences:
            arrays.append(_adjacent(_shaped(values[var], (steps, rows, width)), dtype))
        casts = []
        for var, width in self.stacked:
            array = _shaped(values[var], (steps, rows, width))
            if array.dtype != dtype:
                casts.append((array, np.empty(array.shape, dtype)))
                array = casts[-1][1]
            arrays.append(array)
        totals = []
        for var, width in self.totals:
            copies = 1 if threads == 1 or var.primitive is TOTAL else threads
            totals.append(np.zeros((copies, var.size // width, padded(width)), dtype))
        arrays += totals

        self.prepare()
        if threads == 1:
            self._run(arrays, steps, reverse, 1, 0)
        else:
            run = functools.partial(self._run, arrays, steps, reverse, threads)
            side_by_side(run, range(threads))

        for wanted, written in casts:
            wanted[...] = written
        sums = []
        for (var, width), parts in zip(self.totals, totals):
            total = parts[0, :, :width] if len(parts) == 1 else parts[..., :width].sum(0)
            sums.append(_shaped(total, var.shape))
        last = [
            np.asarray(_shaped(turns[steps % 2], var.shape), var.dtype)
            for turns, (var, _) in zip(arrays, self.states)
        ]
        return last, sums

    def _run(self, arrays: Arrays, steps: int, reverse: bool, threads: int, thread: int) -> None:
        assert self.function
        first, stop = self.rows * thread // threads, self.rows * (thread + 1) // threads
        work = np.empty(self.work_size, self.dtype)
        addresses = self.addresses.pack(id(work), *map(id, arrays))  # see `Array` in vector.h
        self.function(steps, reverse, thread, first, stop, addresses, *self.helpers)


def _shaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array if array.shape == shape else array.reshape(shape)


def _adjacent(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array with adjacent columns. What is only repeated, like a sum's gradient, stays so."""
    step, row, column = array.strides
    if array.dtype == dtype and (column == dtype.itemsize or array.shape[2] == 1):
        return array
    return np.ascontiguousarray(array[: None if step else 1, : None if row else 1], dtype)


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
