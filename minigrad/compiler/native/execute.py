"""Running a loop. C does every step, and NumPy the work that is done once, before and after."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ...autograd.core import Effect
from ...autograd.ops.indexing import Key
from ...autograd.shape_rules import Shape
from ...tracing.ir import CONSTANT, Level, Loop, Type, Var, operations_behind
from ...tracing.sizes import Size, resolved
from .. import memory
from ..executable import Arguments, Results
from ..listing import listing
from ..tape import Tape
from ..totals import TOTAL, after_totals, with_totals
from .kernel import Kernel
from .lowering import lowered, summed_in_place
from .threads import thread_limit
from .toolchain import Unavailable
from .views import Buffer


def build(loop: Loop, results: int = 0) -> NativeLoop:
    for var in loop.operations:
        if var.dtype.itemsize > 8:
            raise Unavailable(f"it computes in {var.dtype}")
    return NativeLoop(with_totals(lowered(loop), summed_in_place), results)


class _Types(NamedTuple):
    """The types of the arrays that a call needs, which follow from its sizes."""

    groups: list[list[Type]]
    states: list[Type]
    totals: list[Shape]
    threads: int  # how many the call has enough work for


class NativeLoop:
    def __init__(self, loop: Loop, results: int) -> None:
        """The first `results` stacked outputs go to the user; the others are saved for backward."""
        self.loop, self.last = loop, after_totals(loop)
        unchanging = [var for var in loop.operations if loop.levels[var] == Level.FIXED]
        # If a state or its next value is stacked, its array has a slot for each step and serves
        # both. Otherwise it has just two slots, which take turns.
        self.keeps_all_steps = [
            old in loop.stacked or new in loop.stacked for old, new in zip(loop.state, loop.next)
        ]
        at_hand = {*loop.inputs, *loop.next, *unchanging}
        stacked = tuple(var for var in dict.fromkeys(loop.stacked) if var not in at_hand)
        # Each group is one allocation. Each of the user's results has its own, so that it does not
        # keep the saved values alive.
        self.groups = [[var] for var in stacked if var in loop.stacked[:results]]
        self.groups.append([var for var in stacked if var not in loop.stacked[:results]])
        # The user's results must be 0 in the rows that are skipped.
        self.zeroed = [x for x in stacked if x in loop.stacked[:results]]

        fixed = loop.fixed + tuple(var for var in unchanging if not _is_free(var))
        totals = tuple(var for var in loop.operations if var.primitive is TOTAL)
        self.step = Loop(fixed, loop.sequences, loop.state, loop.next, stacked, totals, loop.mask)
        self.kernel = Kernel(self.step)
        self.source, self.can_skip = self.kernel.source, self.kernel.can_skip
        self.arguments = [(each, self.kernel.stored(each.var)) for each in self.kernel.arguments]
        self.totals = [each for each in self.kernel.arguments if each.role == "total"]
        self.types = functools.lru_cache(64)(self._types)
        read = [each.var for each in self.kernel.arguments if each.role == "fixed"]
        read += [*loop.stacked, *loop.summed, *(x for var in self.last for x in var.inputs)]
        self.once = operations_behind(var for var in read if var in unchanging)

    def listing(self, title: str) -> str:
        stages = {"once": self.once, "at each step": self.step.operations, "at the end": self.last}
        return listing(title, self.loop, stages, {})

    def prepare(self) -> None:
        self.kernel.prepare()

    def _types(self, steps: int, *lengths: tuple[Size, int]) -> _Types:
        sizes, stored = dict(lengths), self.kernel.stored

        def many(count: int, var: Var) -> Type:
            return Type((count, *resolved(var.shape, sizes)), stored(var))

        def total(buffer: Buffer) -> Shape:
            return resolved(tuple(buffer.shape[axis] for axis in buffer.order), sizes)

        return _Types(
            [[many(steps, var) for var in group] for group in self.groups],
            [
                many(steps + 1 if keeps_all else 2, x)
                for x, keeps_all in zip(self.loop.state, self.keeps_all_steps)
            ],
            [total(buffer) for buffer in self.totals],
            self.kernel.threads(steps, sizes),
        )

    @np.errstate(all="ignore")
    def run(self, call: Arguments) -> Results:
        fixed, sequences, state, steps, reverse, sizes, *_, tape = call
        loop, kernel, types = self.loop, self.kernel, self.types(steps, *sizes.items())
        values = dict(zip(loop.fixed, fixed))  # the values that are the same at every step
        tape.evaluate(self.once, values, sizes)
        series = dict(zip(loop.sequences, sequences))  # the values that have a time axis
        for group, group_types in zip(self.groups, types.groups):
            series.update(zip(group, memory.allocate(group_types)))
        if call.skips:
            for var in self.zeroed:
                tape.do(series[var].fill, 0)
        first, last = (steps, 0) if reverse else (0, steps)
        for var, start, type in zip(loop.state, state, types.states):
            both = series[var] = memory.allocate([type])[0]
            tape.do(both.__setitem__, first % len(both), start)
        threads = min(types.threads, tape.decide(thread_limit)) if types.threads > 1 else 1
        # Each thread adds to its own copy of a total, unless the total has rows that they share
        # out.
        for buffer, shape in zip(self.totals, types.totals):
            series[buffer.var] = np.empty((1 if buffer.rows else threads, *shape), kernel.real)
            tape.do(series[buffer.var].fill, 0)

        arrays = []
        for buffer, dtype in self.arguments:
            array = (values if buffer.role == "fixed" else series)[buffer.var]
            is_fit = array.dtype == dtype and array.flags.c_contiguous
            arrays.append(array if is_fit else _fit_for_c(array, buffer, dtype, tape))
        error = tape.decide(kernel.bound(arrays, call, threads))

        state = []
        for old, new, keeps_all in zip(loop.state, loop.next, self.keeps_all_steps):
            both = series[old]
            # A view would keep every step's state alive, but a tape's results are copied anyway.
            final = tape.cast(both[last % len(both), ...], old.dtype)
            state.append(final if tape.is_recording else final.copy())
            if keeps_all:
                series[old], after = (both[1:], both[:-1]) if reverse else (both[:-1], both[1:])
                series.setdefault(new, after)

        def stacked(var: Var) -> np.ndarray:
            if var in values:
                return np.broadcast_to(values[var], (steps, *values[var].shape))
            return tape.cast(series[var], var.dtype)

        if error:
            raise error
        for buffer in self.totals:
            var, parts = buffer.var, series[buffer.var]
            total = parts[0, ...] if len(parts) == 1 else tape.compute(parts.sum, 0)
            total = total.transpose([*map(buffer.order.index, range(total.ndim))])
            total = tape.view(np.reshape, total, resolved(var.shape, sizes))
            values[var] = tape.cast(total, var.dtype)
        tape.evaluate(self.last, values, sizes)
        return Results([*map(stacked, loop.stacked)], state, [values[var] for var in loop.summed])


def _is_free(var: Var) -> bool:
    """Whether C gets this fixed value at no cost, as a literal or a view, without NumPy's help."""
    assert var.primitive
    is_view = var.primitive.effect is Effect.VIEWS and len(var.inputs) == 1
    return var.primitive is CONSTANT or is_view


def _fit_for_c(array: np.ndarray, buffer: Buffer, dtype: np.dtype, tape: Tape) -> np.ndarray:
    """The array in the dtype and layout that C needs, copied only if it has to be.

    C accepts any stride between steps, and between rows if those come first. So an array that is
    only broadcast along those axes, like the gradient of a sum, is not expanded.
    """
    strided_axes = (buffer.role != "fixed") + bool(buffer.down)  # time, and then rows
    strides = array.strides[:strided_axes]
    first: Key = (*[slice(1)] * len(strides), ...)
    if array.dtype == dtype and array[first].flags.c_contiguous:
        return array
    distinct: Key = (*[slice(None if stride else 1) for stride in strides], ...)
    return tape.cast(array[distinct], dtype, "C")
