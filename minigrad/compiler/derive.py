"""From a step to its backward step, which is the engine's own reverse sweep, written down."""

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

Numbers = frozenset[int]  # some of a loop's outputs or states, by their place among those


def backward(step: Loop, wanted: Collection[Var], saved: Vars, ys: Numbers, live: Numbers) -> Loop:
    """The backward loop, when the outputs `ys` and the states `live` have gradients.

    fixed      as in `step`
    sequences  the `saved` values of the forward pass, and then the gradients of `ys`
    state      the gradient of each float state
    stacked    the gradient of each sequence, and then of each operation, that is `wanted`
    summed     the gradient of each fixed input that is `wanted`
    """
    var_of: dict[Node, Var] = {}

    def node(var: Var, *made_by: Any) -> Node:
        made = Node(var.type, *made_by)
        var_of[made] = var
        return made

    def write_down(primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any]) -> Node:
        operands = [var_of.get(x) or constant(x.value.item(), x.value.dtype) for x in inputs]
        return node(operation(primitive, *operands, **params))

    def incoming(end: Var) -> Node:
        return node(Var(end.type, name=f"d_{end.name or 'y'}"))

    # The step as an ordinary graph. The backward loop takes what is saved, and computes the rest.
    nodes: dict[Var, Node] = {}
    for var in step.inputs + operations_behind(step.outputs + saved):
        inputs = tuple(nodes[each] for each in var.inputs)
        if var in saved or not var.primitive:
            copy = Var(var.type, name=var.name)
        else:
            copy = replace(var, inputs=tuple(var_of[each] for each in inputs))
        nodes[var] = node(copy, var.primitive, inputs, var.params)

    floats = float_states(step)
    by_output = {number: incoming(step.stacked[number]) for number in sorted(ys)}
    by_state = {number: incoming(step.next[number]) for number in floats}
    ends = [(step.stacked[number], grad) for number, grad in by_output.items()]
    ends += [(step.next[number], by_state[number]) for number in sorted(live)]
    targets = {nodes[var] for var in (*wanted, *(step.state[number] for number in floats))}
    with Setting(mode, "tracer", write_down):
        seeds: dict[Node, Tensor] = {}
        for end, grad in ends:
            add_contribution(seeds, nodes[end], Tensor.of(grad))
        found = sweep(list(nodes.values()), seeds, targets, create_graph=True)

    def gradient(var: Var) -> Var:
        if nodes[var] in found:
            return var_of[found[nodes[var]].node]
        return operation(ops.BROADCAST_TO, constant(0, var.dtype), shape=var.shape)

    return Loop(
        fixed=tuple(var_of[nodes[var]] for var in step.fixed),
        sequences=tuple(var_of[x] for x in (*(nodes[var] for var in saved), *by_output.values())),
        state=tuple(var_of[each] for each in by_state.values()),
        next=tuple(gradient(step.state[number]) for number in floats),
        stacked=tuple(gradient(var) for var in step.sequences + step.operations if var in wanted),
        summed=tuple(gradient(var) for var in step.fixed if var in wanted),
        mask=var_of[nodes[step.mask]] if step.mask and step.mask in saved else None,
    )


def float_states(step: Loop) -> list[int]:
    return [number for number, var in enumerate(step.state) if var.dtype.kind == "f"]


class Flow:
    """Which inputs a gradient reaches. Along a chain of states, that depends on the length."""

    def __init__(self, step: Loop) -> None:
        sources = {var: {var} if var.dtype.kind == "f" else set() for var in step.inputs}
        for var in step.operations:
            sources[var] = set().union(*(sources[each] for each in _gets_gradient(var)))
        self._step = step
        self.follow = functools.lru_cache(64)(self._follow)
        self._sources: Mapping[Var, set[Var]] = sources

    def _follow(
        self, ys: Numbers, live: Numbers, steps: int
    ) -> tuple[list[tuple[Numbers, int]], set[Var]]:
        """Follow the gradients of the outputs `ys` and the last states `live` back through time.

        Returns the phases of time from the end, each as the states that have a gradient and a
        number of steps; and the inputs that get one. A state counts if the initial state does.
        """
        step, phases, reached = self._step, [], set[Var]()
        while steps:
            ends = [*(step.stacked[each] for each in ys), *(step.next[each] for each in live)]
            found = set().union(*(self._sources[end] for end in ends))
            reached = reached.difference(step.state) | found
            earlier = frozenset(number for number, var in enumerate(step.state) if var in found)
            count = steps if earlier == live else 1
            phases.append((live, count))
            live, steps = earlier, steps - count
        return phases, reached


def _gets_gradient(var: Var) -> list[Var]:
    """The operands to which an operation hands a gradient on."""
    assert var.primitive
    if var.dtype.kind != "f":
        return []
    if var.primitive.joint_rule:
        return list(var.inputs)
    return [each for each, rule in zip(var.inputs, var.primitive.rules) if rule]
