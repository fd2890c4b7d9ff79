"""Running a schedule. The backend supplies the step stage; the others are plain NumPy calls."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from ..autograd.graph import Node
from . import memory
from .loop import Level, is_ufunc, kind, may_view
from .schedule import Schedule
from .totals import TOTALS

Arrays = list[np.ndarray]
Values = dict[Node, np.ndarray]

BLOCK = 1 << 17  # numbers in the largest value of a block of steps, unless a weight has more


class Kernel(Protocol):
    """The step stage of a schedule, as a backend has generated it."""

    source: str

    def prepare(self) -> None:
        """Get ready to be called, or fail now."""

    def __call__(self, values: Values, state: Arrays, steps: int, reverse: bool) -> Arrays:
        """Read `reads`, fill `writes`, set `totals`, all in `values`; return the next state."""


class Executable:
    """A schedule with its kernel. It holds no array between runs, so threads may share it."""

    def __init__(self, schedule: Schedule, kernel: Kernel, results: int = 0) -> None:
        """The first `results` stacked outputs go to the user; the others are saved for backward."""
        self.schedule, self.kernel, loop = schedule, kernel, schedule.loop
        self.totals = [node for node in schedule.step + schedule.after if node.primitive in TOTALS]
        self.repeated = [node for node in schedule.kept if schedule.levels[node] == Level.FIXED]
        computed = [node for node in schedule.kept if node not in loop.sequences + self.repeated]
        alone = [node for node in computed if node not in schedule.lagging.values()]
        self.lagging = [(loop.state.index(old), old, new) for old, new in schedule.lagging.items()]
        self.results = [node for node in alone if node in loop.stacked[:results]]
        self.saved = memory.Layout([node for node in alone if node not in self.results])
        self.copied = [node for node in computed if node not in schedule.writes]
        passing = [node for node in schedule.writes if node not in computed]
        self.passing = memory.Layout(passing)

        # Work on many steps goes in blocks, so that its temporary arrays stay in the cache and do
        # not grow with the sequence. Each block also makes a pass over the weights.
        outside = [node for node in schedule.before + schedule.after if node not in self.totals]
        temporary = outside + passing
        weights = [node.value.size for node in schedule.loop.fixed + self.totals]
        budget = max([BLOCK, *(2 * size for size in weights)])
        last_reader = {x: node for node in schedule.before + schedule.after for x in node.inputs}
        self.last_reads: dict[Node, list[Node]] = {}
        for node in temporary:
            if node in last_reader and node not in computed + schedule.reads:
                self.last_reads.setdefault(last_reader[node], []).append(node)
        # Elementwise work overwrites an operand that nothing will read again, or takes a new line.
        viewed = {x for node in outside if may_view(node) for x in node.inputs}
        self.overwrites: dict[Node, Node | None] = {}
        for node in filter(is_ufunc, outside):
            spent = [x for x in self.last_reads.get(node, ()) if x in self.overwrites]
            fitting = (x for x in spent if kind(x) == kind(node) and x not in viewed)
            self.overwrites[node] = next(fitting, None)
        widest = max((node.value.size for node in temporary), default=0)
        self.block = max(1, budget // widest) if widest else None

    @np.errstate(all="ignore")
    def run(
        self, fixed: Arrays, sequences: Arrays, state: Arrays, steps: int, reverse: bool
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The loop's stacked outputs, its last state and its sums."""
        schedule, loop = self.schedule, self.schedule.loop
        shared = schedule.constants.copy()
        shared.update(zip(loop.fixed, fixed))
        _compute(schedule.once, shared)
        timed = dict(zip(loop.sequences, sequences))
        self.saved.allocate(timed, steps)
        for node in self.results:
            timed[node] = memory.empty((steps, *node.value.shape), node.value.dtype)
        for number, old, new in self.lagging:
            both = memory.empty((steps + 1, *new.value.shape), new.value.dtype)
            both[-reverse] = state[number]
            timed[old], timed[new] = (both[1:], both[:-1]) if reverse else (both[:-1], both[1:])

        starts = range(0, steps, self.block or steps)
        for start in reversed(starts) if reverse else starts:
            block = slice(start, min(start + starts.step, steps))
            count = block.stop - start
            values = shared | (timed if count == steps else {x: timed[x][block] for x in timed})
            self._compute_batched(schedule.before, values, count)
            self.passing.allocate(values, count)
            state = self.kernel(values, state, count, reverse)
            self._compute_batched(schedule.after, values, count)

            for node in self.copied:
                timed[node][block] = values[node]
            for node in self.totals:
                if node in shared:
                    shared[node] += values[node]
                else:
                    shared[node] = np.asarray(values[node])
        _compute(schedule.last, shared)
        for node in self.repeated:
            timed[node] = np.broadcast_to(shared[node], (steps, *node.value.shape))
        return [timed[x] for x in loop.stacked], state, [shared[x] for x in loop.summed]

    def _compute_batched(self, nodes: list[Node], values: Values, steps: int) -> None:
        for node in nodes:
            function, operands = self.schedule.batched[node], [values[x] for x in node.inputs]
            if node not in self.overwrites:
                values[node] = function(*operands)
            elif spent := self.overwrites[node]:
                values[node] = function(*operands, out=values[spent])
            else:
                out = memory.empty((steps, *node.value.shape), node.value.dtype)
                values[node] = function(*operands, out=out)
            for finished in self.last_reads.get(node, ()):
                del values[finished]  # so that the next result takes its place in the cache


def _compute(nodes: list[Node], values: Values) -> None:
    for node in nodes:
        assert node.primitive
        operands = map(values.__getitem__, node.inputs)
        values[node] = np.asarray(node.primitive.forward(*operands, **node.params))
