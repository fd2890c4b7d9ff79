"""A compiled scan on the graph: one `LOOP` node, which runs a program forward and backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..autograd import bundles
from ..autograd.core import Node, Scope, Value, mode, next_serial, record, topological
from ..autograd.ops.indexing import Patch
from ..autograd.provenance import Run
from ..autograd.tensor import Tensor
from ..recurrence.unrolling import Tensors
from ..tracing.ir import Var
from ..tracing.loops import LOOP, Expansion, LoopCall
from ..tracing.replay import explicit_steps
from ..tracing.sizes import Sizes
from ..tracing.tracer import Trace
from . import running
from .draws import Draws
from .executable import Arguments
from .program import Program
from .series import Series


class ScanCall(LoopCall):
    """Which step runs, as which program, at which steps of a sequence, and on what."""

    def __init__(
        self,
        trace: Trace,
        program: Program,
        sizes: Sizes,
        run: Run,
        steps: range,
        xs: Tensors,
        state: Tensors,
        nodes: Mapping[Var, Node],
    ) -> None:
        """`nodes` has those of the invariant values, and of the first step's random draws."""
        self.trace, self.program, self.sizes = trace, program, sizes
        self.run, self.steps = run, steps
        # The operands are the whole sequences, the initial state, and then the invariant values.
        self.operands = {
            var: each.node for var, each in zip(trace.xs + trace.step.state, xs + state)
        }
        self.operands.update({var: nodes[var] for var in trace.invariant})
        first_draws = {var: nodes[var].value for var in trace.draws}
        self._draws = Draws(first_draws, len(steps), run.reverse) if first_draws else None
        self._expansion: Expansion | None = None

    def run_on_graph(self) -> tuple[Tensors, Tensors]:
        """Run the loop and record it. Return its stacked outputs and its last state."""
        inputs, outer = tuple(self.operands.values()), mode.scope
        value = bundles.bundle(self.forward([node.value for node in inputs]))
        try:
            mode.scope = Scope(outer.modules, self.run)
            results = record(LOOP, inputs, {"call": self}, value)
        finally:
            mode.scope = outer

        requiring = {at for at, node in zip(self.program.operands, inputs) if node.requires_grad}
        outputs = []
        for number, sources in enumerate(self.program.sources(len(self.steps))):
            requires_grad = results.requires_grad and not requiring.isdisjoint(sources)
            outputs.append(bundles.output(results, number, requires_grad, program=self.program))
        count = len(self.trace.step.stacked)
        return outputs[:count], outputs[count:]

    @property
    def span(self) -> slice:
        """The part of the sequence that it runs along."""
        first, last = sorted([self.steps[0], self.steps[-1]])
        return slice(first, last + 1)

    def arguments(self, operands: Sequence[np.ndarray] | None = None) -> Arguments:
        """What the program takes, from the values of the operands."""
        operands = operands or [node.value for node in self.operands.values()]
        steps, count, mask = len(self.steps), len(self.trace.xs), self.run.mask
        xs = [x if len(x) == steps else x[self.span] for x in operands[:count]]
        state = list(operands[count : count + len(self.trace.step.state)])
        fixed = [operands[number] for number in self.program.fixed_operands]
        # A padded step repeats the row's first real one, so it can add nothing, not even a NaN.
        skips = mask is not None and self.program.forward.can_skip and bool(mask.any(0).all())
        return Arguments(fixed, xs, state, steps, self.run.reverse, self.sizes, skips, self._draws)

    def forward(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return running.forward(self.program, self.arguments(operands))

    def backward(self, grads: Any, results: Any, operands: Sequence[np.ndarray]) -> list[Value]:
        count = len(self.trace.step.outputs)  # The values that were saved come after these.
        saved, given = list(results[count:]), list(grads[:count])
        by_var = running.backward(self.program, self.arguments(operands), saved, given)
        found: list[Value] = [by_var.get(var) for var in self.program.operands]
        for number, x in enumerate(operands[: len(self.trace.xs)]):
            if found[number] is not None and len(self.steps) < len(x):
                found[number] = Patch(found[number], (self.span,), (), x.shape)
        return found

    def expand(self, node: Node) -> Expansion:
        """The explicit graph has the values that the program gave, which rounding could change."""
        if self._expansion is None:
            step, first = self.trace.step, self.span.start
            series = self._known_series(node.value)
            last_state = node.value[len(step.stacked) :]

            def known(t: int) -> dict[Var, np.ndarray]:
                found = {var: array[t - first, ...] for var, array in series.items()}
                later = t + self.steps.step  # The state before that step is the one after this.
                for before, after, last in zip(step.state, step.next, last_state):
                    found[after] = (
                        series[before][later - first, ...] if later in self.steps else last
                    )
                return found

            start = next_serial()
            outputs = explicit_steps(self.trace, self.operands, known, self.run, self.steps)
            self._expansion = Expansion(topological(*outputs, after=start), outputs)
        return self._expansion

    def _known_series(self, results: np.ndarray) -> dict[Var, np.ndarray]:
        """At every step: the outputs, the random draws, the states, and all else that was saved."""
        trace, program, call = self.trace, self.program, self.arguments().whole()
        series = dict(zip(trace.step.stacked, results))
        series.update(zip(trace.draws, call.sequences[len(trace.xs) :]))
        if len(running.segments(program, call)) == 1 and not call.skips:
            for var, array in zip(program.saved, results[len(trace.step.outputs) :]):
                if var in program.positions:
                    series[trace.variables[program.positions[var]]] = array
        if not all(var in series for var in trace.step.state):
            series.update(zip(trace.step.state, running.states(program, call)))
        return series

    def through_time(self, node: Node) -> Series | None:
        is_whole = len(self.steps) == len(node.inputs[0].value) if node.inputs else False
        if not (is_whole and self.trace.step.state):
            return None
        call = self.arguments().whole
        return Series(
            self.trace, self.program, self.run, self.steps, self.operands, call, node.value
        )


def programs(tensor: Tensor) -> list[Program]:
    """The programs that ran to compute `tensor`, in order: one for each compiled scan."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"programs takes a loss or a layer's outputs; got {type(tensor).__name__}.")
    results = [node for node in topological(tensor.node) if node.primitive is bundles.OUTPUT]
    of_scans = [node for node in results if "program" in node.params]
    return list({node.inputs or node: node.params["program"] for node in of_scans}.values())
