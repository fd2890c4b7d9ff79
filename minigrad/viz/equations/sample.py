"""A few steps of a cell on one made-up sequence, so that a cell alone has a graph too."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Effect, Node, Params, Primitive, Scope, mode
from ...autograd.creation import get_rng_state, set_rng_state
from ...autograd.nested import leaves, rebuild
from ...autograd.provenance import Run
from ...autograd.setting import Setting
from ...autograd.tensor import Tensor
from ...nn.cell import Cell, cell_dtype, starting_state
from ...nn.layers import Dropout
from ...nn.module import every_name, modules_in
from ...recurrence.masks import Masks
from ...recurrence.unrolling import Tensors, unroll
from ...runs.recording import Recording
from ...runs.timeline import Timeline
from ...tracing.tracer import Tracer
from ..terms.derivatives import keeping_operands
from ..terms.terms import Unwritable

STEPS = 4  # enough to tell the first step and the last from the others
CURE = "Or run it, and pass the loss."


class Sample(NamedTuple):
    title: str
    timeline: Timeline
    parameters: dict[Node, list[str]]  # each with its keys in `state_dict`; several, if it is tied
    state_names: tuple[str, ...]
    output_grads: Node  # the loss is Σ_t output_grads[t] ⊙ output[t]
    has_dropout: bool  # whether the cell has dropout, which the equations leave out


class _Keeper(Tracer):
    """A tracer that records all that a step does, even what is detached or under `no_grad`."""

    def __call__(self, primitive: Primitive, inputs: tuple[Node, ...], params: Params) -> Node:
        if primitive.effect is Effect.DRAWS:
            raise Unwritable(
                f"A cell with equations cannot draw random numbers. Pass noise as an input. {CURE}"
            )
        node = keeping_operands(primitive, inputs, params)
        self.on_operation(node, primitive, inputs, params)
        if mode.recording or primitive is ops.detach:
            return node
        return self(ops.detach, (node,), {})


def sample_of(cell: Cell) -> Sample:
    """Run a cell for a few steps, as after `eval()`, and record the graph of a made-up loss."""
    dtype, modules, masks = cell_dtype(cell), modules_in(cell), Masks()
    title, generator = f"{type(cell).__name__}({cell.extra_repr()})", get_rng_state()

    def body(xs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        output, new = masks.step(Cell._step, cell, xs[0], rebuild(start, state))
        if not any(output is each for each in leaves(new)) and not output.name:
            output = ops.identity(output).named("y")
        return [output], leaves(new)

    tracer = _Keeper(body)
    with ExitStack() as settings:
        settings.callback(set_rng_state, generator)
        settings.enter_context(np.errstate(all="ignore"))
        settings.enter_context(Setting(mode, "recording", True))
        settings.enter_context(Setting(mode, "scope", Scope()))
        for module in modules:
            settings.enter_context(Setting(module, "training", False))
        start = starting_state(cell, 1, dtype)
        xs = Tensor(np.ones((STEPS, 1, cell.input_size), dtype), requires_grad=True)
        state = [Tensor(each.numpy()) for each in leaves(start)]
        run = Run(title, Scope(), cell.state_names)
        (outputs,), final = unroll(tracer.step, [xs], state, run, range(STEPS))
        output_grads = Tensor(np.random.default_rng(0).normal(size=outputs.shape).astype(dtype))
        # The final states add 0 to the loss, but keep their own operations in its graph.
        loss = (outputs * output_grads.named("e")).sum() + 0 * sum(x.sum() for x in final)
    if tracer.obstacle and not tracer.has_opaque_primitive:  # That is refused later, by its name.
        raise Unwritable(f"This cell has no equations, since it {tracer.obstacle}. {CURE}")

    timeline = Timeline(Recording(loss, "equations", gradients=False))
    # The equations begin at a given state, so a parameter that only makes that state is left out.
    in_start = Recording(sum(x.sum() for x in leaves(start)), "equations").order  # type: ignore[arg-type]
    parameters: dict[Node, list[str]] = {}
    for name, parameter in every_name(cell):
        if parameter.node in timeline.readers or parameter.node not in in_start:
            parameters.setdefault(parameter.node, []).append(name)
    has_dropout = any(isinstance(each, Dropout) and each.p for each in modules)
    return Sample(title, timeline, parameters, cell.state_names, output_grads.node, has_dropout)
