"""Deriving a step's backward step, by tracing the engine's own reverse sweep."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..autograd import ops
from ..autograd.core import Node, Primitive, add_contribution, mode, sweep
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..tracing.ir import Loop, Var, Vars, constant, operation, operations_behind

Numbers = frozenset[int]  # the positions of some of a loop's outputs, or of some of its states


def backward(step: Loop, wanted: Collection[Var], saved: Vars, ys: Numbers, live: Numbers) -> Loop:
    """The backward loop, when the outputs `ys` and the states `live` have gradients.

    fixed      as in `step`
    sequences  the `saved` values of the forward pass, and then the gradients of `ys`
    state      the gradient of each float state
    stacked    the gradient of each sequence, and then of each operation, that is `wanted`
    summed     the gradient of each fixed input that is `wanted`
    """
    var_of: dict[Node, Var] = {}

    def node(var: Var, *node_fields: Any) -> Node:
        """A node that stands for `var`. Its value is only a shape and a dtype."""
        made = Node(var.type, *node_fields)
        var_of[made] = var
        return made

    def tracer(primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        operands = [var_of.get(x) or constant(x.value.item(), x.value.dtype) for x in inputs]
        return node(operation(primitive, *operands, **params))

    def incoming_gradient(end: Var) -> Node:
        return node(Var(end.type, name=f"d_{end.name or 'y'}"))

    # Build the step's graph. The backward loop takes saved values as inputs, and recomputes others.
    nodes: dict[Var, Node] = {}
    for var in step.inputs + operations_behind(step.outputs + saved):
        inputs = tuple(nodes[each] for each in var.inputs)
        if var in saved or not var.primitive:
            copy = Var(var.type, name=var.name)
        else:
            copy = replace(var, inputs=tuple(var_of[each] for each in inputs))
        nodes[var] = node(copy, var.primitive, inputs, var.params)

    floats = float_states(step)
    y_grads = {number: incoming_gradient(step.stacked[number]) for number in sorted(ys)}
    state_grads = {number: incoming_gradient(step.next[number]) for number in floats}
    ends = [(step.stacked[number], grad) for number, grad in y_grads.items()]
    ends += [(step.next[number], state_grads[number]) for number in sorted(live)]
    targets = {nodes[var] for var in (*wanted, *(step.state[number] for number in floats))}
    with Setting(mode, "tracer", tracer):
        seeds: dict[Node, Tensor] = {}
        for end, grad in ends:
            add_contribution(seeds, nodes[end], Tensor.of(grad))
        gradients = sweep(list(nodes.values()), seeds, targets, create_graph=True)

    def gradient(var: Var) -> Var:
        if nodes[var] in gradients:
            return var_of[gradients[nodes[var]].node]
        return operation(ops.BROADCAST_TO, constant(0, var.dtype), shape=var.shape)

    return Loop(
        fixed=tuple(var_of[nodes[var]] for var in step.fixed),
        sequences=tuple(var_of[x] for x in (*(nodes[var] for var in saved), *y_grads.values())),
        state=tuple(var_of[each] for each in state_grads.values()),
        next=tuple(gradient(step.state[number]) for number in floats),
        stacked=tuple(gradient(var) for var in step.sequences + step.operations if var in wanted),
        summed=tuple(gradient(var) for var in step.fixed if var in wanted),
        mask=var_of[nodes[step.mask]] if step.mask and step.mask in saved else None,
    )


def float_states(step: Loop) -> list[int]:
    return [number for number, var in enumerate(step.state) if var.dtype.kind == "f"]


class Flow:
    """Which inputs a gradient reaches. If states feed one another, that depends on the length."""

    def __init__(self, step: Loop) -> None:
        sources = {var: {var} if var.dtype.kind == "f" else set() for var in step.inputs}
        for var in step.operations:
            sources[var] = set().union(*(sources[each] for each in _differentiable_operands(var)))
        self._step = step
        self.follow = functools.lru_cache(64)(self._follow)
        self._sources: Mapping[Var, set[Var]] = sources

    def _follow(
        self, ys: Numbers, live: Numbers, steps: int
    ) -> tuple[list[tuple[Numbers, int]], set[Var]]:
        """Follow the gradients of the outputs `ys` and the last states `live` back through time.

        Returns the phases, from the last to the first, and the inputs that get a gradient. A phase
        is (the states that have a gradient, the number of steps for which that holds). A state is
        among the inputs only if the gradient reaches its initial value.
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
