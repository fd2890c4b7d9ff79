"""The runs in a graph: the nodes of each step, and which of them are states."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.graph import Node
from ..autograd.provenance import Run
from .elements import is_move, is_padding, operands

Series = dict[int, Node]  # one tensor of the step, at each step


class Loop:
    """What the graph holds of one run: only the nodes that the root was computed from."""

    def __init__(
        self, run: Run, steps: dict[int, list[Node]], starts: list[Node], by_serial: dict[int, Node]
    ) -> None:
        self.run = run
        self.steps = steps  # in the order in which they ran, with the nodes of inner runs
        self.step_of = {node: step for step, nodes in steps.items() for node in nodes}
        self.states: dict[str, Series] = {name: {} for name in run.state_names}
        self.initial = {node.params["state"]: node for node in starts}
        self.carries: dict[tuple[str, int], Node] = {}
        if run.state_names:
            self._read_states(by_serial)
        else:
            self._infer_initial(self._infer_states())
            self._complete_states()
        self.states = {name: series for name, series in self.states.items() if series}

    def where_real(self, step: int, real: np.ndarray, padded: Any) -> np.ndarray:
        """`real` in the rows whose sequence includes `step`, and `padded` in the others."""
        lengths = self.run.lengths
        if lengths is None or real.shape[:1] != lengths.shape:
            return real
        mask = (step < lengths).reshape(-1, *[1] * (real.ndim - 1))
        return np.where(mask, real, np.asarray(padded, real.dtype))

    def named(self) -> dict[str, Series]:
        """The tensors of the step that have a name and are not states."""
        found: dict[str, Series] = {}
        labels = _Labels(taken=self.states)
        for step in self.steps:
            listed = {(x.get(step), name.partition(" (")[0]) for name, x in self.states.items()}
            for node in self._own(step):
                is_state = node.primitive is ops.CARRY or (node, node.name) in listed
                if node.name and not is_state:
                    found.setdefault(labels.of(node, node.name, step), {})[step] = node
        return found

    def _own(self, step: int) -> list[Node]:
        return [node for node in self.steps[step] if node.scope.run is self.run]

    def _read_states(self, by_serial: dict[int, Node]) -> None:
        """A scan notes its states, and hands each on through a `carry`."""
        for step in self.steps:
            for node in self._own(step):
                if node.primitive is ops.CARRY and node.inputs:
                    self.carries[node.params["state"], step] = node
            for name, serial in zip(self.run.state_names, self.run.states.get(step, ())):
                state = by_serial.get(serial)
                if state and self.step_of.get(state) == step and not is_padding(state):
                    self.states[name][step] = state
                elif (name, step) in self.carries:  # it is only handed on, and needs its own node
                    self.states[name][step] = self.carries[name, step]

    def _infer_states(self) -> dict[Node, str]:
        """In a hand-written loop a state is what a later step reads, a running loss aside.

        Returns the state's name for each node that is read as one.
        """
        readers: dict[Node, list[Node]] = {node: [] for node in self.step_of}
        totals: set[Node] = set()
        for node in reversed(self.step_of):
            for operand in filter(readers.__contains__, node.inputs):
                readers[operand].append(node)
            if node.primitive is ops.add and not node.value.ndim and totals >= {*readers[node]}:
                totals.add(node)
        names, labels = {}, _Labels(taken=())
        for step, nodes in self.steps.items():
            passed_on = {
                node: self._unpacked(node)
                for node in nodes
                if node.value.dtype.kind == "f" and node not in totals
                if any(self.step_of[reader] != step for reader in readers[node])
            }
            states = dict.fromkeys(state for members in passed_on.values() for state in members)
            for number, state in enumerate(states):
                default = "h" if len(states) == 1 else f"state{number}"
                names[state] = labels.of(state, state.name or default, step)
                self.states.setdefault(names[state], {})[step] = state
            names |= {node: names[each[0]] for node, each in passed_on.items() if len(each) == 1}
        # The last to be computed is usually the output, which a scan's states begin with.
        order = {node: position for position, node in enumerate(self.step_of)}
        ranked = sorted(self.states.items(), key=lambda item: -order[next(iter(item[1].values()))])
        self.states = dict(ranked)
        return names

    def _unpacked(self, node: Node) -> list[Node]:
        """The named tensors that a node only packs, as a layer's final state does; else itself."""
        found, pending = [], [node]
        while pending:
            each = pending.pop()
            if self.step_of.get(each) != self.step_of[node] or not (each.name or is_move(each)):
                return [node]
            if each.name:
                found.append(each)
            else:
                pending += reversed(operands(each))
        return found if sum(each.value.size for each in found) == node.value.size else [node]

    def _complete_states(self) -> None:
        """Find the states that nothing reads as states, such as those of the last step."""
        for series in self.states.values():
            step, latest = next(reversed(series.items()))
            role = self._roles(step)[latest]
            for step in [step for step in self.steps if step not in series]:
                alike = [node for node, its in self._roles(step).items() if its == role]
                named = [x for x in self.steps[step] if latest.name and x.name == latest.name]
                if found := alike or [node for node in named if _maker(node) == _maker(latest)]:
                    series[step] = found[-1]

    def _infer_initial(self, names: dict[Node, str]) -> None:
        """The first step reads the initial state where the second reads the first's result."""
        if len(self.steps) < 2:
            return
        first, second, *_ = self.steps
        twins = {role: node for node, role in self._roles(first).items()}
        for node, role in self._roles(second).items():
            for operand, twin in zip(node.inputs, twins[role].inputs if role in twins else ()):
                if operand in names and twin not in self.step_of:
                    self.initial.setdefault(names[operand], twin)

    def _roles(self, step: int) -> dict[Node, tuple[int, int]]:
        """A key for each node of a step, equal for the nodes that do the same in other steps."""
        formulas: dict[Node, int] = {}
        seen: Counter[int] = Counter()
        roles = {}
        for node in self.steps[step]:
            inputs = tuple(formulas.get(operand) for operand in node.inputs)
            params = repr(node.params) if any(inputs) else ""  # x[t] differs at every step
            formula = formulas[node] = hash((node.primitive, inputs, params, _maker(node)))
            seen[formula] += 1
            roles[node] = formula, seen[formula]
        return roles


def find_loops(order: list[Node], by_serial: dict[int, Node]) -> list[Loop]:
    """The runs that have a step among these nodes, in the order in which they began."""
    steps: dict[Run, dict[int, list[Node]]] = {}
    starts: dict[Run, list[Node]] = {}
    for node in order:
        for run, step in node.scope.places():
            if step is not None:
                steps.setdefault(run, {}).setdefault(step, []).append(node)
            elif node.primitive is ops.CARRY:
                starts.setdefault(run, []).append(node)
    return [Loop(run, steps[run], starts.get(run, []), by_serial) for run in steps]


def _maker(node: Node) -> tuple[int | None, ...]:
    """The modules in which a node was made."""
    return tuple(call.module for call in node.scope.modules)


class _Labels:
    """Gives tensors of one name "h", "h (2)" and so on. Each module keeps its own through time."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)
        self.given: dict[object, str] = {}
        self.uses: Counter[object] = Counter()

    def of(self, node: Node, name: str, step: int) -> str:
        self.uses[name, _maker(node), step] += 1
        key = name, _maker(node), self.uses[name, _maker(node), step]
        if key not in self.given:
            labels = (f"{name} ({count})" if count > 1 else name for count in itertools.count(1))
            self.given[key] = next(label for label in labels if label not in self.taken)
            self.taken.add(self.given[key])
        return self.given[key]
