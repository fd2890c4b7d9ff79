"""Calling a generated loop, with the rows of the batch shared out among threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections import Counter
from collections.abc import Callable
from importlib import resources

import numpy as np

from ...autograd.primitive import Effect
from ...autograd.promotion import FLOAT32, FLOAT64
from .. import memory
from ..executable import Arguments, Arrays, Results
from ..ir import CONSTANT, Level, Loop, Type, Var, evaluate, operations_behind
from ..listing import listing
from ..sizes import BATCH, Sizes, resolved
from ..totals import TOTAL, after_totals, with_totals
from . import toolchain
from .expressions import is_whole
from .lowering import lowered, summed_in_place
from .tasks import RowsMix, Tasks
from .threads import side_by_side, thread_limit
from .toolchain import Unavailable
from .views import Buffer, Count, count
from .writer import Writer

# Starting a thread takes as long as this many multiply-adds take, several times over.
WORK_FOR_A_THREAD = 20_000_000
ELEMENT_COST = 8  # an elementwise operation, in multiply-adds of a product
COUNT = np.dtype(np.int64)


def build(loop: Loop, results: int = 0) -> NativeLoop:
    for var in loop.operations:
        if var.primitive and var.primitive.layout is None:
            raise Unavailable(f"{var.primitive.name} runs Python code at each step")
        if var.dtype.itemsize > 8:
            raise Unavailable(f"it computes in {var.dtype}")
    return NativeLoop(with_totals(lowered(loop), summed_in_place), results)


class NativeLoop:
    """NumPy does what is done once, before and after; C does every step.

    C holds floats and booleans in the widest float dtype of the step, and integers in 64 bits.
    """

    def __init__(self, loop: Loop, results: int) -> None:
        """The first `results` stacked outputs go to the user; the others are saved for backward."""
        self.loop, self.last = loop, after_totals(loop)
        self.once = tuple(x for x in loop.operations if loop.levels[x] == Level.FIXED)
        self.checks = [
            x for x in loop.operations if x.primitive.effect is Effect.CHECKS and x not in self.once
        ]  # type: ignore[union-attr]
        kept = loop.stacked + tuple(var.inputs[0] for var in self.checks)
        # A state's array serves for it and for its next value, if it has a place for each step.
        self.lasting = [old in kept or new in kept for old, new in zip(loop.state, loop.next)]
        given = {*loop.sequences, *loop.state, *loop.next, *loop.fixed, *self.once}
        stacked = tuple(var for var in dict.fromkeys(kept) if var not in given)
        # What the user gets must not keep alive the memory of what is only saved.
        self.groups = [[var] for var in stacked if var in loop.stacked[:results]]
        self.groups.append([var for var in stacked if var not in loop.stacked[:results]])

        totals = tuple(var for var in loop.operations if var.primitive is TOTAL)
        fixed = loop.fixed + tuple(var for var in self.once if not _is_free(var))
        self.step = Loop(fixed, loop.sequences, loop.state, loop.next, stacked, totals)
        tasks = _tasks(self.step)
        read = [each.var for each in tasks.buffers if each.role == "fixed"]
        self.needed_once = operations_behind(
            [
                *read,
                *(x for x in (*kept, *loop.summed) if x in self.once),
                *(x for var in self.last for x in var.inputs if x in self.once),
            ]
        )
        writer = Writer(tasks)
        self.source, self.arguments, self.sizes = writer.source, writer.arguments, writer.sizes
        self.rows = tasks.rows
        self.has_products = any(task.is_product for task in tasks.tasks)
        dtypes = [var.dtype for var in self.step.operations] + [x.var.dtype for x in tasks.buffers]
        self.real = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.work: Counter[Count] = Counter()
        for task in tasks.tasks:
            self.work[count(task.shape)] += 1 if task.is_product else ELEMENT_COST
        self.addresses = struct.Struct(f"{len(self.arguments)}P")
        self.function: Callable[..., int] | None = None

    def listing(self, title: str) -> str:
        steps = tuple(var for var in self.step.operations if var not in self.once)
        stages = {"once": self.once, "at each step": steps, "at the end": self.last}
        return listing(title, self.loop, stages, {})

    def prepare(self) -> None:
        if self.function:
            return
        header = f"#define BITS {8 * self.real.itemsize}\n{_text('vector.h')}\n"
        own = f"#define OBJECT_HEADER {object.__basicsize__}\n{_text('loop.h')}\n{self.source}"
        sources = [own, _text("products.c")] if self.has_products else [own]
        loop, *products = toolchain.load(*(header + source for source in sources))
        if not hasattr(loop, "run"):
            raise Unavailable("the compiler built no C function; set CC to gcc or clang")
        loop.run.restype, loop.run.argtypes = ctypes.c_int64, [ctypes.c_void_p] * 5
        functions = [products[0].pack, products[0].product] if products else [None, None]
        self.helpers = [ctypes.cast(each, ctypes.c_void_p).value for each in functions]
        self.function = loop.run

    def _stored(self, var: Var) -> np.dtype:
        return COUNT if is_whole(var.dtype) else self.real

    @np.errstate(all="ignore")
    def run(self, arguments: Arguments) -> Results:
        fixed, sequences, state, steps, reverse, sizes = arguments
        loop, threads = self.loop, self._threads(steps, sizes)
        values = dict(zip(loop.fixed, fixed))
        evaluate(self.needed_once, values, sizes)

        def allocate(variables: list[Var], steps: int) -> Arrays:
            return memory.allocate(
                [Type((steps, *resolved(x.shape, sizes)), self._stored(x)) for x in variables]
            )

        series = dict(zip(loop.sequences, sequences))  # the values of all the steps
        for group in self.groups:
            series.update(zip(group, allocate(group, steps)))
        states = {}
        for var, start, lasts in zip(loop.state, state, self.lasting):
            (states[var],) = allocate([var], steps + 1 if lasts else 2)
            states[var][(steps if reverse else 0) % len(states[var])] = start

        arrays = []
        for buffer in self.arguments:
            role, var = buffer.role, buffer.var
            if role == "total":
                shape = resolved([buffer.shape[axis] for axis in buffer.order], sizes)
                arrays.append(np.zeros((1 if buffer.rows else threads, *shape), self.real))
            elif role in ("state", "next"):
                arrays.append(states[var])
            else:
                array = values[var] if role == "fixed" else series[var]
                arrays.append(_fit_for_c(array, buffer, self._stored(var)))

        self.prepare()
        run = functools.partial(self._run, arrays, arguments, threads)
        faults = [run(0)] if threads == 1 else side_by_side(run, range(threads))

        last = []
        for old, new, lasts in zip(loop.state, loop.next, self.lasting):
            array = states[old]
            last.append(np.array(array[(0 if reverse else steps) % len(array)], old.dtype))
            if lasts:
                before, after = (array[1:], array[:-1]) if reverse else (array[:-1], array[1:])
                series = {new: after} | series | {old: before}

        def stacked(var: Var) -> np.ndarray:
            if var in values:
                return np.broadcast_to(values[var], (steps, *values[var].shape))
            return np.asarray(series[var], var.dtype)

        for var in self.checks:
            evaluate([var], {var.inputs[0]: stacked(var.inputs[0])}, sizes)
        for fault in faults:
            _report(*fault)
        for buffer, array in zip(self.arguments, arrays):
            if buffer.role == "total":
                total = array[0] if len(array) == 1 else array.sum(0)
                total = total.transpose([*map(buffer.order.index, range(total.ndim))])
                values[buffer.var] = np.asarray(
                    total.reshape(resolved(buffer.var.shape, sizes)), buffer.var.dtype
                )
        evaluate(self.last, values, sizes)
        return Results([*map(stacked, loop.stacked)], last, [values[var] for var in loop.summed])

    def _threads(self, steps: int, sizes: Sizes) -> int:
        if not self.rows or sizes[self.rows] < 8:
            return 1
        work = steps * sum(cost * size.value(sizes) for size, cost in self.work.items())
        threads = min(work // WORK_FOR_A_THREAD, sizes[self.rows] // 4)
        return min(threads, thread_limit()) if threads > 1 else 1

    def _run(self, arrays: Arrays, arguments: Arguments, threads: int, thread: int) -> list[int]:
        """Run one thread's rows. Return the fault, if any; see loop.h."""
        assert self.function
        _, _, _, steps, reverse, sizes = arguments
        rows = sizes[self.rows] if self.rows else 1
        numbers = [
            0,
            0,
            0,
            steps,
            reverse,
            thread,
            rows * thread // threads,
            rows * (thread + 1) // threads,
        ]
        numbers += [sizes[size] for size in self.sizes]
        given = (ctypes.c_int64 * len(numbers))(*numbers)
        work = np.empty(self.function(given, None, None, None, None), np.uint8)
        addresses = self.addresses.pack(*map(id, arrays))  # see `Array` in loop.h
        self.function(
            given, addresses, ctypes.byref(ctypes.c_char.from_buffer(work.data)), *self.helpers
        )
        return given[:3]


def _is_free(var: Var) -> bool:
    """Whether C has a value that never changes at no cost, so that NumPy need not make it."""
    if var.primitive is CONSTANT:
        return True
    assert var.primitive
    return var.primitive.effect is Effect.VIEWS and len(var.inputs) == 1


def _tasks(step: Loop) -> Tasks:
    """By rows if they never mix, unless they are so short that vectors had better go across them."""
    shapes = [var.shape for var in step.inputs + step.operations if BATCH in var.shape]
    if any(len(shape) - shape.count(1) > 1 for shape in shapes):
        with contextlib.suppress(RowsMix):
            return Tasks(step, BATCH)
    return Tasks(step, None)


def _fit_for_c(array: np.ndarray, buffer: Buffer, dtype: np.dtype) -> np.ndarray:
    """C takes any stride between steps, and between rows if those come first. So what is only
    repeated along them, like a sum's gradient, stays so."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    free = (buffer.role != "fixed") + bool(buffer.down)
    if array.dtype == dtype and array[(*[0] * free, ...)].flags.c_contiguous:
        return array
    distinct = [slice(None if stride else 1) for stride in array.strides[:free]]
    return np.asarray(array[(*distinct, ...)], dtype, order="C")


def _report(kind: int, value: int, size: int) -> None:
    if kind == 1:
        raise IndexError(f"index {value} is out of bounds for an axis with size {size}")
    if kind == 2:
        raise ValueError("Integers to negative integer powers are not allowed.")


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
