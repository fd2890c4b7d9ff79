"""The one time loop. Each step adds its own nodes to the graph, so `backward` on it is BPTT."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable

from .graph import Node
from .mode import mode
from .ops import CARRY, INDEX, stack
from .provenance import Run, Scope, here
from .tensor import Tensor, apply

Tensors = list[Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # (x, state) -> (y, state), all flat


def unroll(
    body: Body, xs: Tensors, state: Tensors, run: Run, steps: range
) -> tuple[Tensors, Tensors]:
    """Run `body` at these positions of `xs`. Return its stacked outputs and the last state."""
    outputs: list[Tensors] = []
    scope, was_collecting = here.scope, gc.isenabled()
    try:
        gc.disable()  # a graph has no cycles, yet Python would search it for some as it grows
        if steps[0] == all_steps(xs, run)[0]:
            here.scope = Scope(run.outer.modules, run)
            state = _hand_over(state, run.state_names)
        for t in steps:
            here.scope = Scope(run.outer.modules, run, t)
            ys, state = body([apply(INDEX, x, key=(t,)) for x in xs], state)
            outputs.append(ys)
            if mode.recording:
                run.states[t] = [_made(each.node, run).serial for each in state]
            state = _hand_over(state, run.state_names)
        here.scope = run.outer
        in_order = reversed(outputs) if run.reverse else outputs
        return [stack(column) for column in zip(*in_order)], state
    finally:
        here.scope = scope
        if was_collecting:
            gc.enable()


def all_steps(xs: Tensors, run: Run) -> range:
    """The positions of the sequence, in the order in which they run."""
    steps = range(len(xs[0]))
    return steps[::-1] if run.reverse else steps


def _made(state: Node, run: Run) -> Node:
    """With `lengths`, a state is `where(is_real, new, old)`, and the step made only `new`."""
    return state.inputs[1] if run.lengths is not None and state.inputs else state


def _hand_over(state: Tensors, names: Iterable[str]) -> Tensors:
    """A node for each state alone: through it, `jacobian` can vary c while h stays fixed."""
    return [apply(CARRY, each, state=name) for each, name in zip(state, names)]
