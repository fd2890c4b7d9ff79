"""Deciding when each operation runs, by what it depends on and what depends on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..autograd.graph import Node, topological
from .batching import Function, batched
from .loop import Level, Loop
from .symbol import symbol
from .totals import TOTALS


@dataclass
class Schedule:
    """A loop's operations in five stages. Only `step` goes one step at a time."""

    loop: Loop
    levels: dict[Node, Level]
    once: list[Node]  # on parameters alone
    before: list[Node]  # on inputs alone, for many steps in one call
    step: list[Node]
    after: list[Node]  # on the steps' results, for many steps in one call
    last: list[Node]  # on the sums over time
    batched: dict[Node, Function]  # how to run `before` and `after`

    def __post_init__(self) -> None:
        loop = self.loop
        # A state that is to be kept is its next value one step late, so the two share an array.
        self.lagging = {
            state: new
            for state, new in zip(loop.state, loop.next)
            if state in loop.stacked and new in self.step and loop.next.count(new) == 1
        }
        self.kept = list(dict.fromkeys(self.lagging.get(node, node) for node in loop.stacked))

        inside = {*self.step, *loop.state}
        read = dict.fromkeys([x for node in self.step for x in node.inputs] + loop.next)
        needed = dict.fromkeys([x for node in self.after for x in node.inputs] + self.kept)
        # What crosses the border of the step stage.
        self.reads = [node for node in read if node not in inside]
        self.writes = [node for node in needed if node in inside]

    def forget_samples(self) -> None:
        """Keep shapes and constants only, so that a cached program holds no user's data."""
        inputs = self.loop.fixed + self.loop.sequences + self.loop.state
        self.constants = {
            node: node.value
            for node in topological(*self.loop.outputs)
            if not node.inputs and node not in inputs
        }
        for node in inputs + self.loop.operations():
            node.value = symbol(node.value.shape, node.value.dtype)


def schedule(loop: Loop, prefers_outside: Callable[[Node], object]) -> Schedule:
    """Move out of the loop whatever can go, and what the backend prefers to be without."""
    levels, operations = loop.levels(), loop.operations()
    once = [node for node in operations if levels[node] == Level.FIXED]
    last: dict[Node, None] = {}
    functions: dict[Node, Function] = {}
    varying = []
    for node in operations:
        if any(x.primitive in TOTALS or x in last for x in node.inputs):
            last[node] = None
        elif levels[node] != Level.FIXED:
            varying.append(node)
            timed = [levels[x] != Level.FIXED for x in node.inputs]
            if node.primitive and node.primitive in TOTALS:
                functions[node] = functools.partial(node.primitive.forward, **node.params)
            elif function := batched(node, timed):
                functions[node] = function

    early = {*loop.sequences}  # what can be computed without running the loop
    for node in varying:
        ready = all(x in early or levels[x] == Level.FIXED for x in node.inputs)
        if ready and node in functions and node.primitive not in TOTALS:
            early.add(node)
    before: set[Node] = set()
    for node in reversed(varying):
        if node in early and (node in before or prefers_outside(node)):
            before.update([node], node.inputs)

    # What the next step needs cannot wait, nor can anything that must go step by step.
    urgent = set(topological(*loop.next, *(node for node in varying if node not in functions)))
    after: set[Node] = set()
    for node in varying:
        can_wait = node not in urgent and node not in before
        if can_wait and (prefers_outside(node) or not after.isdisjoint(node.inputs)):
            after.add(node)

    step = [node for node in varying if node not in before and node not in after]
    first, later = ([node for node in varying if node in stage] for stage in (before, after))
    return Schedule(loop, levels, once, first, step, later, list(last), functions)
