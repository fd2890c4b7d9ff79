"""The one time loop. Each step adds its own nodes to the graph, so `backward` on it is BPTT."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd.core import Node, Scope, apply, mode
from ..autograd.nested import leaves, rebuild
from ..autograd.ops import CARRY, INDEX, identity, stack
from ..autograd.provenance import Run
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, as_tensor

Tensors = list[Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # (x, state) -> (y, state), all flat


def unroll(
    body: Body, xs: Tensors, state: Tensors, run: Run, steps: Sequence[int]
) -> tuple[Tensors, Tensors]:
    """Run `body` at these positions of `xs`. Return its stacked outputs and the last state."""
    outputs, state = take_steps(body, xs, state, run, steps)
    return stacked(outputs, run), state


def take_steps(
    body: Body, xs: Tensors, state: Tensors, run: Run, steps: Sequence[int]
) -> tuple[list[Tensors], Tensors]:
    """The outputs of each of these steps, and the state after the last."""
    outputs: list[Tensors] = []
    scope, was_collecting = mode.scope, gc.isenabled()
    try:
        gc.disable()  # A graph has no cycles, so the collector would only waste time searching it.
        # The compiler may run a sequence in pieces. Only the first piece marks the initial state.
        if all_steps(xs, run)[0] in steps[:1]:
            mode.scope = Scope(run.outer.modules, run)
            state = _hand_over(state, run.state_names)
        for t in steps:
            mode.scope = Scope(run.outer.modules, run, t)
            inputs = [apply(INDEX, x, key=(t,)) for x in xs]
            ys, state = body(inputs, state)
            outputs.append(ys)
            if mode.recording:  # Note this step's states and inputs, for pictures and `history`.
                made = [_made(each.node, run).serial for each in state]
                run.serials[t] = made + [x.node.serial for x in inputs]
            state = _hand_over(state, run.state_names)
        return outputs, state
    finally:
        mode.scope = scope
        if was_collecting:
            gc.enable()


def stacked(outputs: list[Tensors], run: Run) -> Tensors:
    """Stack each of the step's outputs along time, in the order of the inputs."""
    in_order = outputs[::-1] if run.reverse else outputs
    with Setting(mode, "scope", run.outer):
        return [stack(column) for column in zip(*in_order)]


def one_step(step: Callable[[Tensor, Any], Any], x: Tensor, state: Any, run: Run) -> Any:
    """Call `step` as a run of one step, as a cell does when it is called by itself.

    Each state that goes in or comes out gets a node of its own, so that it has its own gradient.
    """
    scope = mode.scope
    try:
        mode.scope = Scope(scope.modules, run)
        state = rebuild(state, _hand_over(leaves(state), run.state_names))
        mode.scope = Scope(scope.modules, run, 0)
        x = identity(x)
        state = step(x, state)
        made: Tensors = []
        for each in map(as_tensor, leaves(state)):
            is_own = each.node.scope.step == 0 and each.node.scope.run is run
            is_shared = any(each is other for other in (x, *made))
            made.append(each if is_own and not is_shared else identity(each))
        run.serials[0] = [each.node.serial for each in (*made, x)]
        return rebuild(state, made)
    finally:
        mode.scope = scope


def all_steps(xs: Tensors, run: Run) -> range:
    """The positions of the sequence, in the order in which they run."""
    steps = range(len(xs[0]))
    return steps[::-1] if run.reverse else steps


def _made(state: Node, run: Run) -> Node:
    """The node that the step made. Under a mask, it is `new` in `where(is_real, new, old)`."""
    return state.inputs[1] if run.mask is not None and state.inputs else state


def _hand_over(state: Tensors, names: Iterable[str]) -> Tensors:
    """Pass each state to the next step through a node of its own.

    In an LSTM, h is computed from c. The extra nodes let a Jacobian vary c while h stays fixed.
    """
    return [apply(CARRY, each, state=name) for each, name in zip(state, names)]
