"""Deriving the backward loop of a step, by tracing the engine's own reverse sweep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..autograd import ops
from ..autograd.core import Node, Params, Primitive, add_contribution, mode, sweep
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..tracing.ir import Loop, Var, Vars, constant, operation, operations_behind

Positions = frozenset[int]  # the positions of some of a loop's outputs, or of some of its states


def having_gradients(grads: Sequence[Any], outputs: int) -> tuple[Positions, Positions]:
    """Which outputs (`ys`) and which states (`live`) have a gradient that is not None.

    `grads` has an entry for each of the `outputs`, and then for each state.
    """
    ys = frozenset(n for n, grad in enumerate(grads[:outputs]) if grad is not None)
    live = frozenset(n for n, grad in enumerate(grads[outputs:]) if grad is not None)
    return ys, live


def backward(
    step: Loop, wanted: Collection[Var], saved: Vars, ys: Positions, live: Positions
) -> Loop:
    """The backward loop, when the outputs `ys` and the states `live` have gradients.

    fixed      as in `step`
    sequences  the `saved` values of the forward pass, and then the gradients of `ys`
    state      the gradient of each float state
    stacked    the gradient of each sequence, and then of each operation, that is `wanted`
    summed     the gradient of each fixed input that is `wanted`
    """
    # The backward loop takes saved values as inputs, and computes the others again.
    copies: dict[Var, Var] = {}
    for var in step.inputs + operations_behind(step.outputs + saved):
        if var in saved or not var.primitive:
            copies[var] = Var(var.type, name=var.name)
        else:
            copies[var] = replace(var, inputs=tuple(copies[each] for each in var.inputs))

    def incoming_gradient(end: Var) -> Var:
        return Var(end.type, name=f"d_{end.name or 'y'}")

    floats = float_states(step)
    y_grads = {number: incoming_gradient(step.stacked[number]) for number in sorted(ys)}
    state_grads = {number: incoming_gradient(step.next[number]) for number in floats}
    seeds = [(step.stacked[number], grad) for number, grad in y_grads.items()]
    seeds += [(step.next[number], state_grads[number]) for number in sorted(live)]
    targets = (*wanted, *(step.state[number] for number in floats))
    found = gradients(
        [var for var in copies if var.primitive and var not in step.inputs], seeds, targets, copies
    )

    def gradient(var: Var) -> Var:
        return found.get(var) or operation(
            ops.BROADCAST_TO, constant(0, var.dtype), shape=var.shape
        )

    return Loop(
        fixed=tuple(copies[var] for var in step.fixed),
        sequences=(*(copies[var] for var in saved), *y_grads.values()),
        state=tuple(state_grads.values()),
        next=tuple(gradient(step.state[number]) for number in floats),
        stacked=tuple(gradient(var) for var in step.sequences + step.operations if var in wanted),
        summed=tuple(gradient(var) for var in step.fixed if var in wanted),
        mask=copies[step.mask] if step.mask and step.mask in saved else None,
    )


def gradients(
    operations: Iterable[Var],
    seeds: Iterable[tuple[Var, Var]],
    targets: Iterable[Var],
    stand_ins: Mapping[Var, Var] | None = None,
) -> dict[Var, Var]:
    """Sweep back from the seeds through these operations. Return each reached target's gradient.

    Each seed is a value and its gradient. Where a rule reads a value, it gets that value's
    stand-in, if `stand_ins` are given.
    """
    tracer, nodes = _SymbolicTracer(), dict[Var, Node]()

    def node(var: Var, *how_it_was_made: Any) -> Node:
        if var not in nodes:
            nodes[var] = tracer.node(stand_ins[var] if stand_ins else var, *how_it_was_made)
        return nodes[var]

    for var in operations:
        if var.is_recorded:
            node(var, var.primitive, tuple(map(node, var.inputs)), var.params)
    with Setting(mode, "tracer", tracer):
        totals: dict[Node, Tensor] = {}
        for end, grad in seeds:
            add_contribution(totals, node(end), Tensor.of(tracer.node(grad)))
        wanted = {node(var): var for var in targets}
        found = sweep(list(nodes.values()), totals, wanted, create_graph=True)
    return {var: tracer.variables[found[x].node] for x, var in wanted.items() if x in found}


def traced(function: Callable[..., Iterable[Tensor]], inputs: Iterable[Var]) -> list[Var]:
    """Trace a function of tensors symbolically on these inputs, and return its results."""
    tracer = _SymbolicTracer()
    with Setting(mode, "tracer", tracer):
        results = function(*(Tensor.of(tracer.node(var)) for var in inputs))
        return [tracer.variables[each.node] for each in results]


class _SymbolicTracer:
    """Turns each operation into a variable. Its nodes have a shape and a dtype, but no numbers."""

    def __init__(self) -> None:
        self.variables: dict[Node, Var] = {}

    def node(self, var: Var, *how_it_was_made: Any) -> Node:
        node = Node(var.type, *how_it_was_made)
        self.variables[node] = var
        return node

    def __call__(self, primitive: Primitive, inputs: tuple[Node, ...], params: Params) -> Node:
        operands = [
            self.variables.get(x) or constant(x.value.item(), x.value.dtype) for x in inputs
        ]
        return self.node(operation(primitive, *operands, **params))


def float_states(step: Loop) -> list[int]:
    return [number for number, var in enumerate(step.state) if var.dtype.kind == "f"]


class Flow:
    """Finds which of a step's inputs a gradient reaches.

    If states feed one another, the answer depends on the number of steps.
    """

    def __init__(self, step: Loop) -> None:
        sources = {var: {var} if var.dtype.kind == "f" else set() for var in step.inputs}
        for var in step.operations:
            sources[var] = set().union(*(sources[each] for each in _differentiable_operands(var)))
        self._step = step
        self.follow = functools.lru_cache(64)(self._follow)
        self._sources: Mapping[Var, set[Var]] = sources

    def _follow(
        self, ys: Positions, live: Positions, steps: int
    ) -> tuple[list[tuple[Positions, int]], set[Var]]:
        """Follow the gradients of the outputs `ys` and the last states `live` back through time.

        Return the phases, from the last to the first, and the inputs that get a gradient. A phase
        is a set of states that have a gradient, and the number of steps for which that holds. A
        state is among the inputs only if the gradient reaches its initial value.
        """
        step, phases, reached = self._step, [], set[Var]()
        while steps:
            ends = [*(step.stacked[each] for each in ys), *(step.next[each] for each in live)]
            found = set().union(*(self._sources[end] for end in ends))
            reached = reached.difference(step.state) | found
            live_before = frozenset(number for number, var in enumerate(step.state) if var in found)
            count = steps if live_before == live else 1
            phases.append((live, count))
            live, steps = live_before, steps - count
        return phases, reached


def _differentiable_operands(var: Var) -> list[Var]:
    """The operands that get a contribution from this operation's gradient."""
    assert var.primitive
    if var.dtype.kind != "f":
        return []
    if var.primitive.joint_rule:
        return list(var.inputs)
    return [each for each, rule in zip(var.inputs, var.primitive.rules) if rule]
