"""One step as a graph: traced from a cell, or read from a run."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from ...autograd import ops
from ...autograd.core import Effect, Node, Scope, mode, topological
from ...autograd.creation import get_rng_state, set_rng_state
from ...autograd.nested import leaves, rebuild
from ...autograd.provenance import Run
from ...autograd.setting import Setting
from ...autograd.tensor import Tensor
from ...autograd.versions import Version
from ...nn.cell import Cell, cell_dtype, starting_state
from ...nn.layers import Dropout
from ...nn.module import every_name, modules_in
from ...recurrence.masks import Masks
from ...recurrence.unrolling import Tensors
from ...runs.elements import is_copy, is_move, operands as operands_of, underlying
from ...runs.loops import INITIAL, Loop
from ...tracing.ir import Var
from ...tracing.tracer import Trace, Tracer


class Unwritable(ValueError):
    """A step cannot be written as equations."""


@dataclass(eq=False)
class Step:
    title: str
    operands: dict[Node, tuple[Node, ...]]  # of each of its operations, in order
    inputs: dict[str, Node]
    before: dict[str, Node]  # the states that it is given
    after: dict[str, Node]
    weights: dict[Node, list[str]]  # each with its keys in `state_dict`, or else its name
    batch_axis: int | None = 0
    delay: int = -1  # when the states that it is given were made, from this step
    output: Node | None = None  # by default, the first state
    detached: set[Node] = field(default_factory=set)  # made under no_grad
    has_dropout: bool = False  # which is left out


def step_of_cell(cell: Cell) -> Step:
    """What a cell does to one sequence, when it is not training."""
    start, modules = starting_state(cell, 1, cell_dtype(cell)), modules_in(cell)
    masks, scope = Masks(), Scope(run=Run("cell", Scope(), cell.state_names), step=0)

    def body(xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        output, new = masks.step(Cell._step, cell, xs[0], rebuild(start, state))
        return [output], leaves(new)

    def traced() -> Tracer:
        tracer = Tracer(body)
        x = Tensor(np.ones((1, cell.input_size), cell_dtype(cell)))
        tracer.step([x], [Tensor(each.numpy()) for each in leaves(start)])
        return tracer

    generator = get_rng_state()
    try:
        with ExitStack() as settings:
            settings.enter_context(Setting(mode, "recording", True))
            settings.enter_context(Setting(mode, "scope", scope))
            for module in modules:
                settings.enter_context(Setting(module, "training", False))
            first, second = traced(), traced()
    finally:
        set_rng_state(generator)
    trace = _checked_trace(first, second)

    # The equations begin at a given state, so they have no gradient for what only makes that.
    only_in_start = {*topological(*(each.node for each in leaves(start)))} - {*first.nodes.values()}
    weights: dict[Node, list[str]] = {}
    for name, parameter in every_name(cell):
        if parameter.node not in only_in_start:
            weights.setdefault(parameter.node, []).append(name)
    nodes, operations = first.nodes, [var for var in trace.variables if var.primitive]
    return Step(
        f"{type(cell).__name__}({cell.extra_repr()})",
        {nodes[var]: tuple(nodes[x] for x in var.inputs) for var in operations},
        {"x": nodes[trace.xs[0]]},
        {name: nodes[var] for name, var in zip(cell.state_names, trace.step.state)},
        {name: nodes[var] for name, var in zip(cell.state_names, trace.step.next)},
        weights,
        output=nodes[trace.step.stacked[0]],
        detached={nodes[var] for var in operations if not var.is_recorded},
        has_dropout=any(isinstance(each, Dropout) and each.p for each in modules),
    )


def _checked_trace(first: Tracer, second: Tracer) -> Trace:
    """The trace of a step, if one set of equations holds for every step, as two calls show."""
    trace, cure = first.trace(), "Or draw its run with mg.draw."
    if any(var.primitive and var.primitive.effect is Effect.DRAWS for var in trace.variables):
        raise Unwritable(
            f"A cell with equations cannot draw random numbers. Pass noise in as an input. {cure}"
        )
    if first.obstacle and not first.has_opaque_primitive:  # That is refused later, by its name.
        raise Unwritable(f"This cell has no equations, since it {first.obstacle}. {cure}")
    if _all_it_did(trace, first.nodes) != _all_it_did(second.trace(), second.nodes):
        raise Unwritable(
            "A cell with equations must do the same at every step, but this one may keep a counter "
            f"or draw random numbers. Pass what changes as an input or a state. {cure}"
        )
    return trace


def _all_it_did(trace: Trace, nodes: dict[Var, Node]) -> list[object]:
    position = {var: number for number, var in enumerate(trace.variables)}
    done: list[object] = [position[var] for var in trace.step.outputs]
    for var in trace.variables:
        done += [var.type, var.primitive, var.params, [position[x] for x in var.inputs]]
    for var in trace.step.fixed:
        done.append(nodes[var].value.tobytes() if var in trace.constants else nodes[var])
    return done


def step_of_loop(loop: Loop) -> Step:
    """The last of a run's steps that gives as many of its states as any does."""
    steps = list(loop.steps)
    step = max(reversed(steps), key=lambda t: sum(t in each for each in loop.states.values()))
    earlier = ([INITIAL, *steps])[steps.index(step)]
    readings = {name: loop.readings.get((name, earlier)) for name in loop.states}
    before = {name: series[earlier] for name, series in loop.states.items() if earlier in series}
    before |= {name: reading.node for name, reading in readings.items() if reading}
    read = [each[step] for each in loop.inputs.values() if step in each]
    usual = [f"x_{number}" for number in range(len(read))] if len(read) > 1 else ["x"]
    inputs = {underlying(x.node).name or name: x.node for name, x in zip(usual, read)}
    after = {name: series[step] for name, series in loop.states.items() if step in series}
    given = {
        x: each.node
        for each in (*read, *readings.values())
        if each
        for x in (each.node, *each.copies)
    }

    operands: dict[Node, tuple[Node, ...]] = {}
    weights: dict[Node, list[str]] = {}
    for node in (each for each in loop.steps[step] if each not in given):
        sources = operands_of(node)
        if node.primitive is ops.detach:  # it lets go of its operand, but gives the very same array
            sources = tuple(
                x for x in (*given, *before.values(), *operands) if x.value is node.value
            )[:1]
        for source in sources:
            moves: list[Node] = []  # a weight may be transposed or sliced before the loop
            while source not in loop.step_of and len(source.inputs) == 1 and is_move(source):
                moves, source = [source, *moves], source.inputs[0]
            if isinstance(source, Version) and given.keys().isdisjoint([source, *moves]):
                weights.setdefault(source, [_path(source, node)])
                operands |= {move: move.inputs for move in moves}
        if sources:
            operands[node] = tuple(given.get(each, each) for each in sources)
    delay = 1 if loop.reverse else -1
    output = None if loop.is_marked else _output(operands, after)
    return Step(loop.name, operands, inputs, before, after, weights, loop.batch_axis, delay, output)


def _output(operands: dict[Node, tuple[Node, ...]], after: dict[str, Node]) -> Node | None:
    """The one value that a step gives beside its states, if there is just one."""
    computed = {node: sources for node, sources in operands.items() if not is_copy(node)}
    read = {*after.values()}
    for node in reversed(operands):
        read.update(operands[node] if node in computed or node in read else ())
    ends = [node for node in computed if node not in read and node.value.dtype.kind == "f"]
    return ends[0] if len(ends) == 1 else None


def _path(weight: Node, reader: Node) -> str:
    """A weight's name, after those of the modules within the cell that hold it."""
    run, modules = reader.scope.run, reader.scope.modules
    inside = modules[len(run.outer.modules) + run.is_call :] if run else ()
    return ".".join([*filter(None, (call.attribute for call in inside)), weight.name or "W"])
