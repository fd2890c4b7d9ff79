"""Running the stages of a schedule, one block of steps at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...tracing.ir import Level, Var, evaluate
from ...tracing.sizes import Sizes, resolved
from .. import memory
from ..executable import Arguments, Arrays, Results
from ..listing import listing
from ..totals import Total
from .batching import STEPS
from .kernel import NumpyKernel
from .schedule import Schedule

BLOCK = 1 << 17  # the most elements in one array of a block of steps, unless a weight has more


class NumpyLoop:
    can_skip = False

    def __init__(self, schedule: Schedule, results: int) -> None:
        """The first `results` stacked outputs go to the user; the others are saved for backward."""
        self.schedule, self.kernel = schedule, NumpyKernel(schedule.step)
        self.source = self.kernel.source
        loop, step, twins = schedule.whole, schedule.step, schedule.twins
        kept = dict.fromkeys(twins.get(var, var) for var in loop.stacked)
        # Outputs that are the same at every step are only broadcast.
        self.repeated = [var for var in kept if loop.levels[var] == Level.FIXED]
        computed = [var for var in kept if var not in (*loop.sequences, *self.repeated)]
        # Outputs that are computed outside the kernel are copied into place, and what the kernel
        # stacks only for the work after it is needed for just one block.
        self.copied = [var for var in computed if var not in step.stacked]
        self.temporary = [var for var in step.stacked if var not in computed]
        # Each group is one allocation. Each of the user's results has its own, so that it does not
        # keep the saved values alive.
        alone = [var for var in computed if var not in twins.values()]
        self.groups = [[var] for var in alone if var in loop.stacked[:results]]
        self.groups.append([var for var in alone if var not in loop.stacked[:results]])
        self.totals = [var for var in loop.operations if isinstance(var.primitive, Total)]
        outside = [x for var in schedule.before + schedule.after for x in (var, *var.inputs)]
        self.per_step = {var.shape for var in outside if STEPS in var.shape}
        self.weights = {var.shape for var in (*loop.fixed, *self.totals)}

    def listing(self, title: str) -> str:
        schedule = self.schedule
        stages = {
            "once": schedule.once,
            "before the loop, many steps in one call": schedule.before,
            "at each step": schedule.step.operations,
            "after the loop, many steps in one call": schedule.after,
            "at the end": schedule.last,
        }
        return listing(title, schedule.whole, stages, {b: a for a, b in schedule.many.items()})

    def prepare(self) -> None:
        """Python needs no building."""

    def block(self, steps: int, sizes: Sizes) -> int:
        """How many steps to take at a time.

        Blocks keep the temporary arrays in the cache, however long the sequence is. But each block
        also makes a pass over the weights, so larger weights call for larger blocks.
        """
        sizes = {**sizes, STEPS: 1}
        widest = max((math.prod(resolved(shape, sizes)) for shape in self.per_step), default=0)
        budget = max([BLOCK, *(2 * math.prod(resolved(shape, sizes)) for shape in self.weights)])
        return max(1, budget // widest) if widest else steps

    @np.errstate(all="ignore")
    def run(self, arguments: Arguments) -> Results:
        fixed, sequences, state, steps, reverse, sizes, *_ = arguments
        arguments.tape.give_up()
        schedule = self.schedule
        loop, step, many = schedule.whole, schedule.step, schedule.many

        def allocate(variables: Sequence[Var], steps: int) -> Arrays:
            return memory.allocate(
                [((steps, *resolved(x.shape, sizes)), x.dtype) for x in variables]
            )

        shared = dict(zip(loop.fixed, fixed))
        evaluate(schedule.once, shared, sizes)
        whole = dict(zip(loop.sequences, sequences))  # arrays that have all the steps
        for group in self.groups:
            whole.update(zip(group, allocate(group, steps)))
        for old, new in schedule.twins.items():
            (both,) = allocate([new], steps + 1)
            both[steps if reverse else 0] = state[loop.state.index(old)]
            whole[old], whole[new] = (both[1:], both[:-1]) if reverse else (both[:-1], both[1:])

        starts = range(0, steps, self.block(steps, sizes))
        for start in reversed(starts) if reverse else starts:
            count = min(starts.step, steps - start)
            block = slice(start, start + count)
            values = shared | {
                many[var]: x if count == steps else x[block] for var, x in whole.items()
            }
            evaluate(schedule.before, values, {**sizes, STEPS: count})
            for var, array in zip(self.temporary, allocate(self.temporary, count)):
                values[many[var]] = array
            xs = [values[many[var]] for var in step.sequences]
            state = self.kernel(
                Arguments([shared[var] for var in step.fixed], xs, state, count, reverse, sizes),
                [values[many[var]] for var in step.stacked],
            )
            evaluate(schedule.after, values, {**sizes, STEPS: count})
            for var in self.copied:
                whole[var][block] = values[many[var]]
            for var in self.totals:
                if var in shared:
                    shared[var] += values[many[var]]
                else:
                    shared[var] = values[many[var]]

        evaluate(schedule.last, shared, sizes)
        for var in self.repeated:
            whole[var] = np.broadcast_to(shared[var], (steps, *shared[var].shape))
        stacked = [whole[var] for var in loop.stacked]
        return Results(stacked, state, [shared[var] for var in loop.summed])
