"""Running a schedule. A backend supplies the step stage; the others are plain NumPy calls."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from . import memory
from .batching import STEPS
from .ir import Level, evaluate
from .schedule import Schedule
from .totals import TOTALS

Arrays = list[np.ndarray]

BLOCK = 1 << 17  # numbers in the largest value of a block of steps, unless a weight has more


class Kernel(Protocol):
    """The step stage, as a backend has generated it."""

    source: str

    def prepare(self) -> None:
        """Get ready to be called, or fail now."""

    def __call__(
        self, fixed: Arrays, xs: Arrays, state: Arrays, stacked: Arrays, steps: int, reverse: bool
    ) -> tuple[Arrays, Arrays]:
        """Fill `stacked`, and return the last state and the sums."""


class Executable:
    """A schedule with its kernel. It holds no array between runs, so threads may share it."""

    def __init__(self, schedule: Schedule, kernel: Kernel, results: int = 0) -> None:
        """The first `results` stacked outputs go to the user; the others are saved for backward."""
        self.schedule, self.kernel = schedule, kernel
        loop, step, twins = schedule.whole, schedule.step, schedule.twins
        kept = dict.fromkeys(twins.get(var, var) for var in loop.stacked)
        self.repeated = [var for var in kept if loop.levels[var] == Level.FIXED]
        computed = [var for var in kept if var not in (*loop.sequences, *self.repeated)]
        self.copied = [var for var in computed if var not in step.stacked]
        self.temporary = [var for var in step.stacked if var not in computed]
        # What the user gets must not keep alive the memory of what is only saved.
        alone = [var for var in computed if var not in twins.values()]
        self.groups = [[var] for var in alone if var in loop.stacked[:results]]
        self.groups.append([var for var in alone if var not in loop.stacked[:results]])
        self.totals = [var for var in loop.operations if var.primitive in TOTALS]

        # Work on many steps goes in blocks, so that its temporary arrays stay in the cache and do
        # not grow with the sequence. Each block also makes a pass over the weights.
        outside = [var for var in schedule.before + schedule.after if var.primitive not in TOTALS]
        widest = max((var.size for var in outside + self.temporary), default=0)
        budget = max([BLOCK, *(2 * var.size for var in (*loop.fixed, *self.totals))])
        self.block = max(1, budget // widest) if widest else None

    @np.errstate(all="ignore")
    def run(
        self, fixed: Arrays, sequences: Arrays, state: Arrays, steps: int, reverse: bool
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The loop's stacked outputs, its last state and its sums."""
        schedule = self.schedule
        loop, step, many = schedule.whole, schedule.step, schedule.many
        shared = dict(zip(loop.fixed, fixed))
        evaluate(schedule.once, shared, {})
        whole = dict(zip(loop.sequences, sequences))  # arrays that have all the steps
        for group in self.groups:
            whole.update(zip(group, memory.allocate(group, steps)))
        for old, new in schedule.twins.items():
            (both,) = memory.allocate([new], steps + 1)
            both[steps if reverse else 0] = state[loop.state.index(old)]
            whole[old], whole[new] = (both[1:], both[:-1]) if reverse else (both[:-1], both[1:])

        starts = range(0, steps, self.block or steps)
        for start in reversed(starts) if reverse else starts:
            count = min(starts.step, steps - start)
            block = slice(start, start + count)
            values = shared | {
                many[var]: x if count == steps else x[block] for var, x in whole.items()
            }
            evaluate(schedule.before, values, {STEPS: count})
            for var, array in zip(self.temporary, memory.allocate(self.temporary, count)):
                values[many[var]] = array
            state, sums = self.kernel(
                [shared[var] for var in step.fixed],
                [values[many[var]] for var in step.sequences],
                state,
                [values[many[var]] for var in step.stacked],
                count,
                reverse,
            )
            values.update(zip(step.summed, sums))
            evaluate(schedule.after, values, {STEPS: count})
            for var in self.copied:
                whole[var][block] = values[many[var]]
            for var in self.totals:
                if var in shared:
                    shared[var] += values[many[var]]
                else:
                    shared[var] = values[many[var]]

        evaluate(schedule.last, shared, {})
        for var in self.repeated:
            whole[var] = np.broadcast_to(shared[var], (steps, *var.shape))
        return [whole[var] for var in loop.stacked], state, [shared[var] for var in loop.summed]
