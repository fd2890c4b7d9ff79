"""A compiled scan on the graph: one `LOOP` node, which runs a program forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..autograd import bundles
from ..autograd.core import Node, Scope, Value, apply, mode, next_serial, record, topological
from ..autograd.listening import listener
from ..autograd.ops.indexing import Patch
from ..autograd.provenance import Run
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..recurrence.unrolling import Tensors
from ..tracing.ir import Type, Var
from ..tracing.loops import LOOP, Expansion, LoopCall
from ..tracing.replay import explicit_steps
from ..tracing.sizes import Sizes
from ..tracing.tracer import Trace
from . import running
from .derive import having_gradients
from .draws import Draws
from .executable import Arguments, Arrays
from .program import Program
from .series import Series
from .tape import NO_TAPE, Tape


@dataclass(eq=False)
class ScanCall(LoopCall):
    """One compiled scan: its trace, its program, and the steps of the sequence that it covers.

    Its operands are the whole sequences, the initial state, and then the step's invariant values.
    Within a function's program it has no `draws`, and the random numbers are further operands.
    """

    trace: Trace
    program: Program
    sizes: Sizes
    run: Run
    steps: range
    draws: Draws | None = None
    _expansion: Expansion | None = field(default=None, init=False)

    def on_graph(
        self, inputs: tuple[Node, ...], first_draws: tuple[Node, ...]
    ) -> tuple[Tensors, Tensors]:
        """Run the loop and record it. Return its stacked outputs and its last state."""
        values, tracer = [node.value for node in inputs], listener()
        with Setting(mode, "tracer", None):
            value = bundles.bundle(self.forward(values))
        with Setting(mode, "scope", Scope(mode.scope.modules, self.run)):
            results = record(LOOP, inputs, {"call": self}, value)
            tracer.on_operation(
                results, LOOP, inputs + first_draws, {"call": replace(self, draws=None)}
            )
        if self.draws and not self.is_one_segment:
            tracer.on_unrepeatable()  # A function's program would hold all the draws at once.

        requiring = {at for at, node in zip(self.program.operands, inputs) if node.requires_grad}
        outputs, programs = [], [self.program]
        for number, sources in enumerate(self.program.sources(len(self.steps))):
            requires_grad = results.requires_grad and not requiring.isdisjoint(sources)
            outputs.append(bundles.output(results, number, requires_grad, programs=programs))
            tracer.on_operation(outputs[-1].node, bundles.OUTPUT, (results,), {"number": number})
        count = len(self.trace.step.stacked)
        return outputs[:count], outputs[count:]

    @property
    def span(self) -> slice:
        """The part of the sequence that the steps cover."""
        first, last = sorted([self.steps[0], self.steps[-1]])
        return slice(first, last + 1)

    @property
    def is_one_segment(self) -> bool:
        return len(running.segments(self.program, len(self.steps), self.sizes)) == 1

    def arguments(self, operands: Sequence[np.ndarray], tape: Tape = NO_TAPE) -> Arguments:
        """The arguments of the program's loops, from the values of the operands."""
        program, steps, count = self.program, len(self.steps), len(self.trace.xs)
        xs = [x if len(x) == steps else x[self.span] for x in operands[:count]]
        xs += operands[len(program.operands) :]
        state = list(operands[count : count + len(program.step.state)])
        fixed = [operands[number] for number in program.fixed_operands]
        # A padded step repeats its row's first real step, so skipping it hides nothing, not even a
        # NaN. That holds only if every row has a real step. The mask is the last of the inputs.
        may_skip = program.step.mask is not None and program.forward.can_skip
        skips = may_skip and tape.decide(_has_every_row, operands[count - 1])
        reverse = self.run.reverse
        return Arguments(fixed, xs, state, steps, reverse, self.sizes, skips, self.draws, tape)

    def forward(self, operands: Sequence[np.ndarray], tape: Tape = NO_TAPE) -> Arrays:
        return running.forward(self.program, self.arguments(operands, tape))

    def backward(self, grads: Any, results: Any, operands: Sequence[np.ndarray]) -> list[Value]:
        count = len(self.trace.step.outputs)  # The values that were saved come after these.
        saved, given = list(results[count:]), list(grads[:count])
        found = running.backward(self.program, self.arguments(operands), saved, given)
        return self._by_operand(found, operands)

    def traced_backward(self, grads: Any, results: Tensor, operands: Any) -> list[Value]:
        """Within a function's program, the gradient of a loop is another `LOOP` operation."""
        program, steps = self.program, len(self.steps)
        count, stacked = len(program.step.outputs), len(program.step.stacked)
        given = [number for number in range(count) if grads[number] is not None]
        ys, live = having_gradients(grads[:count], stacked)
        reached = program.flow.follow(ys, live, steps)[1] & {*program.wanted, *program.step.state}
        wanted = {var: x for var, x in zip(program.operands, operands) if var in reached}

        unknown = Type((), np.dtype(object))
        saved = [_output(results, number, unknown) for number in range(count, len(results))]
        call = _BackwardCall(self, len(operands), given, list(wanted))
        inputs = [*operands, *(grads[number] for number in given), *saved]
        loop = apply(LOOP, *inputs, call=call, type=Type((len(wanted),), unknown.dtype))
        found = {}
        for number, (var, x) in enumerate(wanted.items()):
            shape = (steps, *x.shape[1:]) if var in program.step.sequences else x.shape
            found[var] = _output(loop, number, Type(shape, x.dtype))
        return self._by_operand(found, operands)

    def _by_operand(self, grads: dict[Var, Value], operands: Sequence[Value]) -> list[Value]:
        """The gradients in the order of the operands. Steps outside `span` get zeros."""
        found: list[Value] = [grads.get(var) for var in self.program.operands]
        for number, x in enumerate(operands[: len(self.trace.xs)]):
            if found[number] is not None and len(self.steps) < len(x):
                found[number] = Patch(found[number], (self.span,), (), x.shape)
        return found

    def _operands(self, node: Node) -> dict[Var, Node]:
        return dict(zip(self.trace.xs + self.trace.step.state + self.trace.invariant, node.inputs))

    def _whole_arguments(self, node: Node) -> Arguments:
        return self.arguments([x.value for x in node.inputs]).whole()

    def expand(self, node: Node) -> Expansion:
        """The explicit graph, with the values that the program gave.

        Computing the states again could round them differently, so they are passed in as known.
        """
        if self._expansion is None:
            step, first = self.trace.step, self.span.start
            series = self._known_series(node)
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
            outputs = explicit_steps(self.trace, self._operands(node), known, self.run, self.steps)
            self._expansion = Expansion(topological(*outputs, after=start), outputs)
        return self._expansion

    def _known_series(self, node: Node) -> dict[Var, np.ndarray]:
        """The values at every step of the outputs, the draws, the states and all that was saved."""
        trace, program, results = self.trace, self.program, node.value
        call = self._whole_arguments(node)
        series = dict(zip(trace.step.stacked, results))
        series.update(zip(trace.draws, call.sequences[len(trace.xs) :]))
        if self.is_one_segment and not call.skips:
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
        operands, call = self._operands(node), functools.partial(self._whole_arguments, node)
        return Series(self.trace, self.program, self.run, self.steps, operands, call, node.value)


@dataclass(eq=False)
class _BackwardCall:
    """A scan's backward pass within a function's program.

    It takes the scan's operands, the gradients of the results that are `given`, and what was saved.
    """

    scan: ScanCall
    count: int  # the number of the scan's operands
    given: list[int]
    wanted: list[Var]

    def forward(self, operands: Arrays, tape: Tape) -> Arrays:
        program, rest = self.scan.program, operands[self.count :]
        by_number = dict(zip(self.given, rest))
        grads = [by_number.get(number) for number in range(len(program.step.outputs))]
        arguments = self.scan.arguments(operands[: self.count], tape)
        found = running.backward(program, arguments, rest[len(self.given) :], grads)
        return [found[var] for var in self.wanted]


def _output(loop: Tensor, number: int, type: Type) -> Tensor:
    return apply(bundles.OUTPUT, loop, number=number, type=type)


def _has_every_row(mask: np.ndarray) -> bool:
    return bool(mask.any(0).all())


def programs(tensor: Tensor) -> list[Program]:
    """The `Program`s that ran to compute `tensor`, in order: one for each compiled scan.

    A compiled function that has no scan gives the programs of its other work. The list is empty if
    nothing was compiled. Print a program to see which backend ran it, why, and what it does:

      outputs, _ = nn.LSTM(3, 8).compile()(x)
      (program,) = mg.compiler.programs(outputs)
      print(program)
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"programs takes a loss or a layer's outputs; got {type(tensor).__name__}.")
    lists = [
        node.params["programs"] for node in topological(tensor.node) if "programs" in node.params
    ]
    distinct = {id(each): each for each in lists}  # The results of one call share a list.
    return [program for each in distinct.values() for program in each]
