"""Matching the operations of a marked loop with their *twins*, which do the same in other steps."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..autograd import ops
from ..autograd.core import Effect, Node
from .elements import has_effect, operation
from .loops import Loop, Reading, Use, modules_of

# A hash of a node's formula, and the node's number among those with that formula in its step.
Role = tuple[int, int]
Uses = dict[Node, list[Use]]  # those within the loop, by operand


def roles(loop: Loop, weights: set[Node]) -> dict[Node, Role]:
    """A key for each node of the steps, equal for the nodes that do the same in other steps."""
    found = {}
    for nodes in loop.steps.values():
        formulas: dict[Node, int] = {}
        seen: Counter[int] = Counter()
        for node in nodes:
            inputs = tuple(x if x in weights else formulas.get(x) for x in node.inputs)
            is_own = any(isinstance(each, int) for each in inputs)
            params = repr(node.params) if is_own else ""  # x[t] differs at every step
            formula = hash((node.primitive, inputs, params, modules_of(node)))
            seen[formula] += 1
            found[node] = formula, seen[formula]
            # A joined vector counts as given, since in the first steps NumPy may have joined it.
            if not has_effect(node, Effect.JOINS):
                formulas[node] = formula
    return found


class Twins:
    """Finds in an early step what stands for a later step's operation, operand or input."""

    def __init__(self, loop: Loop, uses: Uses, weights: set[Node]) -> None:
        self.loop, self.uses = loop, uses
        self.role_of = roles(loop, weights)
        self._alike: dict[tuple[int, int], list[Node]] = defaultdict(list)  # by step and formula
        for node, (formula, _) in self.role_of.items():
            self._alike[loop.step_of[node], formula].append(node)

    def of(self, node: Node, step: int) -> Node | None:
        """A node's twin in a step. Like nodes pair off in order, if both steps have as many."""
        formula, number = self.role_of[node]
        here, there = self._alike[self.loop.step_of[node], formula], self._alike[step, formula]
        return there[number - 1] if len(here) == len(there) else None

    def of_use(self, use: Use, step: int) -> list[Use]:
        """The twin of a use, in another step.

        If the use is in a concatenation that NumPy did in that step, the graph has only the joined
        array. The twins are then the uses of the matching part of that array.
        """
        reader, position = use.reader, use.position
        if twin := self.of(reader, step):
            return [Use(twin, position)]
        if operation(reader) is not ops.CONCATENATE:
            return []
        axis = reader.params["axis"]
        start = sum(each.value.shape[axis] for each in reader.inputs[:position])
        part = range(start, start + use.operand.value.shape[axis])
        found = []
        for onward in self.uses[reader]:
            twin = self.of(onward.reader, step)
            if not twin or twin.inputs[onward.position].value.shape != reader.value.shape:
                return []
            found.append(Use(twin, onward.position, part, axis))
        return found

    def of_input(self, reading: Reading, step: int) -> Reading | None:
        """The twin of a slice such as x[t], or else what the twins of its readers read."""
        if reading.node in self.loop.step_of and (twin := self.of(reading.node, step)):
            return Reading(twin, tuple(self.uses[twin]))
        found = [self.of_use(use, step) for use in reading.uses]
        uses = [use for each in found for use in each]
        return Reading(nodes_of(uses)[0], tuple(uses)) if all(found) else None


def nodes_of(uses: list[Use]) -> list[Node]:
    """The tensors that are used. A part has no node in the graph, so it gets one here."""
    whole = dict.fromkeys(use.operand for use in uses if not use.part)
    return [*whole, *(Node(use.part_of(use.operand.value)) for use in uses if use.part)]
