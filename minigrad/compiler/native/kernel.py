"""A step's C function, and calling it with the rows of the batch shared out among threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections import Counter
from collections.abc import Callable
from importlib import resources

import numpy as np

from ...autograd.arrays import FLOAT32, FLOAT64
from ...autograd.creation import bad_weights, too_few_weights
from ...tracing.ir import Loop, Var
from ...tracing.sizes import BATCH, Sizes
from ..executable import Arguments, Arrays
from . import toolchain
from .expressions import is_integer
from .tasks import RowsMix, Tasks
from .threads import in_parallel
from .toolchain import BuildFailed
from .views import Count, count
from .writer import FIRST_SIZE, Writer

# A thread must get at least this many multiply-adds, to outweigh the cost of starting it.
WORK_FOR_A_THREAD = 20_000_000
ELEMENT_COST = 8  # the cost of an elementwise operation, in multiply-adds of a product
COUNT = np.dtype(np.int64)
OUT_OF_RANGE, NEGATIVE_POWER, BAD_WEIGHTS, TOO_FEW_WEIGHTS = 1, 2, 3, 4  # as in loop.h

Job = Callable[[], Exception | None]  # It returns the error that NumPy would have raised, if any.


class Kernel:
    """A loop's C function. It takes an array for each of `arguments`, in the `stored` dtype."""

    def __init__(self, step: Loop) -> None:
        tasks = _tasks(step)
        dtypes = [var.dtype for var in step.operations] + [x.var.dtype for x in tasks.buffers]
        self.real = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.rows = tasks.rows
        writer = Writer(tasks, self.real)
        self.source, self.arguments, self._sizes = writer.source, writer.arguments, writer.sizes
        self._splits_time = not (step.state or self.rows)  # Threads can share out the steps.
        self.can_skip = tasks.mask is not None
        self._has_products = any(task.is_product for task in tasks.tasks)
        self._work: Counter[Count] = Counter()
        for task in tasks.tasks:
            self._work[count(task.shape)] += 1 if task.is_product else ELEMENT_COST
        self._addresses = struct.Struct(f"{len(self.arguments)}P")
        self._numbers = struct.Struct(f"{FIRST_SIZE + len(self._sizes)}q")
        self._function: Callable[..., int] | None = None

    def stored(self, var: Var) -> np.dtype:
        """Floats and booleans are held in the step's widest float dtype."""
        return COUNT if is_integer(var.dtype) else self.real

    def prepare(self) -> None:
        if self._function:
            return
        header = f"#define BITS {8 * self.real.itemsize}\n{_text('vector.h')}\n"
        own = f"#define OBJECT_HEADER {object.__basicsize__}\n{_text('loop.h')}\n{self.source}"
        sources = [own, _text("products.c")] if self._has_products else [own]
        loop, *products = toolchain.load(*(header + source for source in sources))
        if not hasattr(loop, "run"):
            raise BuildFailed("the compiler built no C function; set CC to gcc or clang")
        loop.run.restype, loop.run.argtypes = ctypes.c_int64, [ctypes.c_void_p] * 5
        self._helpers = [products[0].pack, products[0].product] if products else [None, None]
        self._function = loop.run

    def _parts(self, steps: int, sizes: Sizes) -> int:
        """How many rows, or else steps, can be shared out among threads."""
        if self.rows:
            return sizes[self.rows]
        return steps if self._splits_time else 1

    def threads(self, steps: int, sizes: Sizes) -> int:
        """How many threads a call has enough work for."""
        parts = self._parts(steps, sizes)
        if parts < 8:
            return 1
        work = steps * sum([cost * size.value(sizes) for size, cost in self._work.items()])
        return min(work // WORK_FOR_A_THREAD, parts // 4)

    def bound(self, arrays: Arrays, call: Arguments, threads: int) -> Job:
        """A job that runs all the steps on these arrays. A tape may call it many times."""
        self.prepare()
        jobs = [self._job(arrays, call, threads, thread) for thread in range(threads)]

        def run_all() -> Exception | None:
            errors = in_parallel(lambda job: job(), jobs)
            return next((error for error in errors if error), None)

        return jobs[0] if threads == 1 else run_all

    def _job(self, arrays: Arrays, call: Arguments, threads: int, thread: int) -> Job:
        assert self._function
        steps, parts = call.steps, self._parts(call.steps, call.sizes)
        start, stop = parts * thread // threads, parts * (thread + 1) // threads
        if self._splits_time:
            is_timed = [each.role in ("sequence", "stacked") for each in self.arguments]
            arrays = [x[start:stop] if timed else x for x, timed in zip(arrays, is_timed)]
            steps, start, stop = stop - start, 0, 1
        sizes = map(call.sizes.__getitem__, self._sizes)
        numbers = self._numbers.pack(steps, call.reverse, thread, start, stop, call.skips, *sizes)
        # Called without arrays, the function only returns how much scratch memory it needs.
        work = np.empty(self._function(numbers, None, None, None, None), COUNT)
        addresses = self._addresses.pack(*map(id, arrays))  # see `Array` in loop.h
        run = functools.partial(self._function, numbers, addresses, id(work), *self._helpers)

        # C has only the addresses of the arrays, so the job must hold references to them.
        def job(keeps_alive: Arrays = arrays) -> Exception | None:
            fault = run()
            return _error(fault, work) if fault else None

        return job


def _error(fault: int, work: np.ndarray) -> Exception | None:
    if fault == OUT_OF_RANGE:
        return IndexError(f"index {work[1]} is out of bounds for an axis with size {work[2]}")
    if fault == NEGATIVE_POWER:
        return ValueError("Integers to negative integer powers are not allowed.")
    if fault in (BAD_WEIGHTS, TOO_FEW_WEIGHTS):
        return bad_weights() if fault == BAD_WEIGHTS else too_few_weights(work[1])
    return None


def _tasks(step: Loop) -> Tasks:
    """The step's tasks, split by rows if those never mix, and skipping padding if possible.

    If each row is a single number, the step is not split, so that vectors can go across the rows.
    """
    shapes = [var.shape for var in step.inputs + step.operations if BATCH in var.shape]
    if any(len(shape) - shape.count(1) > 1 for shape in shapes):
        for mask in dict.fromkeys([step.mask, None]):
            with contextlib.suppress(RowsMix):
                return Tasks(step, BATCH, mask)
    return Tasks(step, None, None)


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
