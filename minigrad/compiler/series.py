"""A compiled scan's values and gradients at every step, without its explicit graph.

The program gives the state before each step. With that as one more input, the step gives any of its
values without recurrence, and a backward loop that does the step again gives any gradient.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from ..autograd import ops
from ..autograd.graph import Node, next_serial, topological
from ..autograd.mode import mode
from ..autograd.primitive import Value
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..autograd.unrolling import unroll
from . import derive, native, running
from .derive import Numbers
from .executable import Arguments, Arrays, Executable
from .ir import Loop, Var, Vars
from .node import Explicit, Scan
from .program import CACHE_SIZE, _executable
from .replay import replayed
from .symbol import Symbol

Place = int | str  # a position in the trace; or a state's name, for what the step hands on

CHUNK = 256  # steps in one call of a loop, so that only the results grow with the sequence


class Unrolled:
    """One compiled scan. Each array that it gives is a new one, with time first."""

    def __init__(self, node: Node) -> None:
        self.scan: Scan = node.params["scan"]
        self.results = node.value
        self.run = replace(self.scan.trace.run, serials={})  # the explicit graph has the original
        self.places: dict[int, Place] = {}  # of the nodes of `abridged`, by their serials
        # Which states matter may differ in the last few steps. The first stands for the others.
        steps, count = self.scan.steps, len(self.run.state_names)
        self.early = steps[: max(1, len(steps) - count - 1)]
        self.kept = [steps[0], *steps[len(self.early) :]]
        program = self.scan.program
        self._vars: dict[Place, Var] = {at: var for var, at in program.positions.items()}
        self._vars.update(zip(self.run.state_names, program.step.state))
        self._call = self.scan.arguments([x.value for x in self.scan.operands.values()]).whole()

    @functools.cached_property
    def abridged(self) -> Explicit:
        """The explicit graph of the `kept` steps alone, with blanks for their values."""
        trace, run, start = self.scan.trace, self.run, next_serial()
        blanks = {
            position: np.broadcast_to(np.zeros((), node.value.dtype), node.value.shape)
            for position, node in enumerate(trace.nodes)
            if isinstance(node.value, Symbol)
        }
        xs, state = (list(map(Tensor.of, part)) for part in (trace.xs, trace.state))
        with Setting(mode, "recording", True), Setting(mode, "tracer", None):
            ys, state = unroll(replayed(trace, lambda t: blanks), xs, state, run, self.kept)
        outputs = []
        for y, whole in zip(ys, self.results):
            rows, more = y.node.inputs, len(self.early) - 1
            rows = rows + rows[-1:] * more if run.reverse else rows[:1] * more + rows
            outputs.append(replace(y.node, value=whole, inputs=rows))
        outputs += [each.node for each in state]

        nodes = topological(*outputs, after=start)
        positions = {id(blank): position for position, blank in blanks.items()}
        for node in nodes:
            if node.primitive is ops.CARRY and node.scope.run is run:
                self.places[node.serial] = node.params["state"]
            elif id(node.value) in positions:
                self.places[node.serial] = positions[id(node.value)]
        for serials in run.serials.values():
            self.places.update(zip(serials[len(state) :], range(len(xs))))
        return Explicit(nodes, outputs)

    def values(self, places: Sequence[Place]) -> Arrays:
        """The values at these places. States and outputs are the very ones that the loop gave."""
        trace, step, sequences = self.scan.trace, self.scan.program.step, self._sequences()
        given = [*zip(trace.ys, self.results), *enumerate(sequences[: len(trace.xs)])]
        known: dict[Place, Arrays] = {position: [array] for position, array in given}  # in parts
        states = zip(sequences[len(step.sequences) :], self.results[len(trace.ys) :])
        for name, position, (before, last) in zip(self.run.state_names, trace.next, states):
            parts = [last[None], before[:-1]] if self.run.reverse else [before[1:], last[None]]
            known[name] = known[position] = parts

        arrays = [np.concatenate(known[x]) if x in known else self._zeros(x) for x in places]
        if others := [(self._vars[x], array) for x, array in zip(places, arrays) if x not in known]:
            loop = _value_loop(step, tuple(var for var, _ in others))
            self._fill([array for _, array in others], loop, sequences, [], self.scan.steps)
        return arrays

    def gradients(
        self, places: Sequence[Place], grads: Sequence[Value], wanted: Container[Node]
    ) -> tuple[Arrays, dict[str, np.ndarray], list[tuple[Node, np.ndarray]]]:
        """The gradients at these places, given those of the results, of which some are None.

        Also those of the initial states, by name; and the shares of the operands that are `wanted`.
        """
        scan, program, step = self.scan, self.scan.program, self.scan.program.step
        count, floats = len(step.stacked), program.floats
        ys = frozenset(n for n in range(count) if grads[n] is not None)
        live = frozenset(n for n in floats if grads[count + n] is not None)
        phases, reached = program.flow.follow(ys, live, len(scan.steps))
        operands = {self._vars[at]: x for at, x in scan.operands.items() if x in wanted}
        xs, fixed = (
            tuple(var for var in part if var in operands and var in reached)
            for part in (step.sequences, step.fixed)
        )
        every = [*places, *(program.positions[var] for var in xs)]
        arrays = [self._zeros(place) for place in every]
        variables = [self._vars[place] for place in every]
        stacked = [(var, array) for var, array in zip(variables, arrays) if var.dtype.kind == "f"]

        sequences = self._sequences() + [grads[n] for n in sorted(ys)]
        state = [
            grads[count + n] if n in live else np.zeros_like(self.results[count + n])
            for n in floats
        ]
        sums, left = [np.zeros_like(operands[var].value) for var in fixed], scan.steps[::-1]
        # Zeros in place of a state's gradient could make NaN, so each phase has its own loop.
        for live, steps in phases:
            backend = program.backend if steps > CHUNK else "numpy"  # few are worth no build
            loop = _gradient_loop(step, tuple(x for x, _ in stacked), fixed, ys, live, backend)
            state = self._fill([x for _, x in stacked], loop, sequences, state, left[:steps], sums)
            left = left[steps:]

        initial = (step.state[n] for n in floats)
        shares = zip([*xs, *fixed, *initial], arrays[len(places) :] + sums + state)
        return (
            arrays[: len(places)],
            {self.run.state_names[n]: grad for n, grad in zip(floats, state)},
            [(operands[x], share) for x, share in shares if x in operands and x in reached],
        )

    def _sequences(self) -> Arrays:
        """The inputs of each step, and then the state before it."""
        return self._call.sequences + running.states(self.scan.program, self._call)

    def _zeros(self, place: Place) -> np.ndarray:
        like = self.scan.trace.nodes[self.scan.program.positions[self._vars[place]]].value
        return np.zeros((len(self.scan.steps), *like.shape), like.dtype)

    def _fill(
        self,
        arrays: Arrays,
        loop: Executable,
        sequences: Arrays,
        state: Arrays,
        steps: range,
        sums: Sequence[np.ndarray] = (),
    ) -> Arrays:
        """Run a loop at these steps. Write to `arrays`, add to `sums`, and give the last state."""
        for start in range(0, len(steps), CHUNK):
            chunk = steps[start : start + CHUNK]
            span = slice(min(chunk[0], chunk[-1]), max(chunk[0], chunk[-1]) + 1)
            xs = [x[span] for x in sequences]
            call = Arguments(
                self._call.fixed, xs, state, len(chunk), chunk.step < 0, self.scan.sizes
            )
            stacked, state, summed = loop.run(call)
            for array, part in zip(arrays, stacked):
                array[span] = part
            for total, part in zip(sums, summed):
                total += part
        return state


@functools.lru_cache(CACHE_SIZE)
def _value_loop(step: Loop, wanted: Vars) -> Executable:
    """It has no state, so NumPy does many steps in each call."""
    return _executable(Loop(step.fixed, step.sequences + step.state, (), (), wanted), "numpy")


@functools.lru_cache(CACHE_SIZE)
def _gradient_loop(
    step: Loop, stacked: Vars, summed: Vars, ys: Numbers, live: Numbers, backend: str
) -> Executable:
    """A backward loop that computes the step's values again, where the program's reads saved ones.

    A state among `stacked` stands for the gradient that comes to it from the next step.
    """
    wanted = [var for var in step.sequences + step.operations if var in stacked]
    back = derive.backward(step, [*wanted, *summed], step.sequences + step.state, ys, live)
    gradient = dict(zip(wanted, back.stacked))
    gradient.update(zip([step.state[n] for n in derive.float_states(step)], back.state))
    loop = replace(back, stacked=tuple(gradient[var] for var in stacked))
    with contextlib.suppress(native.Unavailable):
        executable = _executable(loop, backend)
        executable.prepare()
        return executable
    return _executable(loop, "numpy")
