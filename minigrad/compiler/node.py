"""A compiled scan on the graph: an ordinary primitive, with several results and a rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..autograd import several
from ..autograd.backward import sweep
from ..autograd.graph import Node, next_serial, topological
from ..autograd.idle import Idle, is_worth_keeping
from ..autograd.mode import mode
from ..autograd.ops.indexing import Patch
from ..autograd.primitive import Primitive, Value
from ..autograd.provenance import Scope, here
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, apply
from ..autograd.unrolling import Tensors, unroll
from . import opaque, running
from .draws import Draws
from .executable import Arguments
from .fused import FUSED, spelled_out
from .program import Program
from .replay import replayed
from .sizes import Sizes
from .tracing import Trace


class Explicit(NamedTuple):
    nodes: list[Node]  # in order
    outputs: list[Node]  # for the scan's results


@dataclass(eq=False)
class Scan:
    """The settings of one call: which step ran, as which program, and where in the sequence."""

    trace: Trace
    program: Program
    sizes: Sizes
    steps: range
    draws: Draws | None
    operands: dict[int, Node]  # the inputs, the state and all that the step used, by position
    _explicit: Explicit | None = None

    @property
    def span(self) -> slice:
        first, last = sorted([self.steps[0], self.steps[-1]])
        return slice(first, last + 1)

    @property
    def ends(self) -> int:
        """How many of the results are outputs and last states. The saved values follow."""
        return len(self.trace.ys) + len(self.trace.next)

    def arguments(self, values: Sequence[np.ndarray]) -> Arguments:
        """What the program takes, from the values of the operands."""
        trace, steps, by_position = self.trace, len(self.steps), dict(zip(self.operands, values))
        fixed = [*map(by_position.__getitem__, self.program.fixed_positions)]
        xs = [x if len(x) == steps else x[self.span] for x in values[: len(trace.xs)]]
        state = list(values[len(xs) : len(xs) + len(trace.state)])
        mask, reverse = trace.run.mask, trace.run.reverse
        if trace.callees and not self.draws:
            xs += opaque.for_each_step(list(trace.callees.values()), steps, reverse)
        # A padded step repeats the row's first real one, so it can add nothing, not even a NaN.
        skips = mask is not None and self.program.forward.can_skip and bool(mask.any(0).all())
        return Arguments(fixed, xs, state, steps, reverse, self.sizes, skips, self.draws)

    def explicit(self, results: np.ndarray) -> Explicit:
        """The same run, one node for each operation. It has the values that the program gave."""
        if self._explicit is None:
            trace, first, start = self.trace, self.span.start, next_serial()
            series = dict(zip(trace.ys, results))
            call = self.arguments([node.value for node in self.operands.values()]).whole()
            series.update(zip(trace.drawn_ahead, call.sequences[len(trace.xs) :]))
            is_saved = len(running.stretches(self.program, call)) == 1 and not call.skips
            for var, array in zip(self.program.saved, results[self.ends :]) if is_saved else ():
                if var in self.program.positions:  # all but the code of users' primitives
                    series[self.program.positions[var]] = array
            states = range(len(trace.xs), len(trace.xs) + len(trace.state))
            if not all(state in series for state in states):
                series.update(zip(states, running.states(self.program, call)))

            def known(t: int) -> dict[int, np.ndarray]:
                found = {position: array[t - first, ...] for position, array in series.items()}
                later = t + self.steps.step  # a state before the next step is one after this
                is_last = later not in self.steps
                for state, position, last in zip(states, trace.next, results[len(trace.ys) :]):
                    found[position] = last if is_last else series[state][later - first, ...]
                return found

            xs, state = (list(map(Tensor.of, part)) for part in (trace.xs, trace.state))
            with Setting(mode, "recording", True), Setting(mode, "tracer", None):
                ys, state = unroll(replayed(trace, known), xs, state, trace.run, self.steps)
            outputs = [each.node for each in ys + state]
            self._explicit = Explicit(topological(*outputs, after=start), outputs)
        return self._explicit


def _forward(*values: np.ndarray, scan: Scan) -> np.ndarray:
    return several.bundle(running.forward(scan.program, scan.arguments(values)))


def _rule(grads: np.ndarray, results: Value, *values: Value, scan: Scan) -> list[Value]:
    if isinstance(results, Tensor):  # the gradient needs a graph, so it takes the explicit one
        nodes, outputs = scan.explicit(results.node.value)
        seeds = {node: grad for node, grad in zip(outputs, grads) if grad is not None}
        targets = {node for node in scan.operands.values() if node.requires_grad}
        found = sweep(nodes, seeds, targets, create_graph=True)
        return [found.pop(node, None) for node in scan.operands.values()]

    program, trace, steps = scan.program, scan.trace, len(scan.steps)
    saved, seeded = list(results[scan.ends :]), list(grads[: scan.ends])
    by_var = running.backward(program, scan.arguments(values), saved, seeded)
    shares: dict[int, Value] = {program.positions[var]: grad for var, grad in by_var.items()}
    for position, x in enumerate(values[: len(trace.xs)]):
        if position in shares and steps < len(x):
            shares[position] = Patch(shares[position], (scan.span,), (), x.shape)
    return [shares.get(position) for position in scan.operands]


SCAN = Primitive("compiled_scan", _forward, joint_rule=_rule, promotes=False)


def run_program(
    program: Program, sizes: Sizes, trace: Trace, steps: range
) -> tuple[Tensors, Tensors]:
    """The stacked outputs of these steps, and the last state."""
    operands = dict(enumerate(trace.xs + trace.state)) | trace.outside
    callees = list(trace.callees.values())
    draws = Draws(callees, len(steps), trace.run.reverse) if trace.drawn_ahead else None
    scan, outer = Scan(trace, program, sizes, steps, draws, operands), here.scope
    try:
        here.scope = Scope(outer.modules, trace.run)
        results = apply(SCAN, *map(Tensor.of, operands.values()), scan=scan).node
    finally:
        here.scope = outer

    requiring = {position for position, node in operands.items() if node.requires_grad}
    outputs = []
    for number, sources in enumerate(program.sources(len(steps))):
        requires_grad = results.requires_grad and not requiring.isdisjoint(sources)
        outputs.append(several.output(results, number, requires_grad, program=program))
    return outputs[: len(trace.ys)], outputs[len(trace.ys) :]


def programs(tensor: Tensor) -> list[Program]:
    """The programs that ran to compute `tensor`, in order: one for each compiled scan."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"programs takes a loss or a layer's outputs; got {type(tensor).__name__}.")
    outputs = [node for node in topological(tensor.node) if node.primitive is several.OUTPUT]
    return list({node.inputs or node: node.params["program"] for node in outputs}.values())


def explicit_copy(
    root: Node, spell: Callable[[Node], Explicit] = lambda x: x.params["scan"].explicit(x.value)
) -> dict[Node, Node]:
    """A copy of each node of a graph, in which every compiled scan is spelled out.

    It is empty if there is none. The graph itself stays as it is.
    """
    order, copies = topological(root), dict[Node, Node]()
    if not any(node.primitive in (SCAN, FUSED) for node in order):
        return copies

    def copy(node: Node) -> None:
        if node not in copies:
            inputs = tuple([copies.get(x, x) for x in node.inputs])
            if isinstance(node, Idle) and node.primitive:  # work on a constant output is dropped
                is_kept = is_worth_keeping(node.primitive, inputs, node.value, node.scope)
                inputs = inputs if is_kept else ()
            copies[node] = replace(node, inputs=inputs)

    for node in order:
        if node.primitive is SCAN:
            for each in spell(node).nodes:
                copy(each)
        elif node.inputs and node.inputs[0].primitive is SCAN:
            outputs = spell(node.inputs[0]).outputs
            copies[node] = copies[outputs[node.params["number"]]]
            copies[node].name = node.name
        elif node.primitive is FUSED and node.inputs:
            for each in spelled_out(node.params["function"], node.inputs, node.scope):
                copy(each)
            copies[node] = copies[each]
            copies[node].name = node.name
        else:
            copy(node)
    return copies
