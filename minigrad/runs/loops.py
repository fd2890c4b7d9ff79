"""A run as the graph holds it: the nodes of each step, and which of them are states and inputs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..autograd import ops
from ..autograd.core import Node
from ..autograd.provenance import Call, Run
from .elements import behind, operation

Series = dict[int, Node]  # one tensor of the step, at each step
INITIAL = -1  # stands for the step before the first


class Use(NamedTuple):
    """One operand of one operation, or a part of it."""

    reader: Node
    position: int
    part: range | None = None  # of a vector that NumPy joined before the graph saw it
    axis: int = 0  # along which that part lies

    @property
    def operand(self) -> Node:
        return self.reader.inputs[self.position]

    def part_of(self, array: np.ndarray) -> np.ndarray:
        """The part of the operand's value or gradient that this use covers."""
        return array.take(self.part, self.axis) if self.part else array


class Reading(NamedTuple):
    """A tensor as a run reads it. If it lists `uses`, only those count towards its gradient."""

    node: Node
    uses: tuple[Use, ...] = ()

    @property
    def readers(self) -> list[Node]:
        return list(dict.fromkeys(use.reader for use in self.uses))

    @property
    def copies(self) -> list[Node]:
        """The other nodes for this tensor: a NumPy array becomes a new node at each use."""
        whole = dict.fromkeys(use.operand for use in self.uses if not use.part)
        return [node for node in whole if node is not self.node]


@dataclass(eq=False)
class Loop:
    """One run through time. It has only the nodes that the graph's root was computed from."""

    name: str
    pieces: list[Run]  # as they were recorded
    steps: dict[int, list[Node]]  # in the order in which they ran, with the nodes of inner runs
    reverse: bool = False
    states: dict[str, Series] = field(default_factory=dict)
    # By a state's name and the step that made it:
    carries: dict[tuple[str, int], Node] = field(default_factory=dict)  # what a scan hands on
    readings: dict[tuple[str, int], Reading] = field(default_factory=dict)  # by later steps
    inputs: dict[int, dict[int, Reading]] = field(default_factory=dict)  # by number, then by step
    input_layout: Any = 0  # the inputs' numbers, nested as the inputs were given
    # Error messages for a marked loop whose graph does not show an initial state, or the inputs.
    unknown_initial: dict[str, str] = field(default_factory=dict)
    unknown_inputs: str = ""
    real: dict[int, np.ndarray] = field(default_factory=dict)  # the rows that are not padding
    restarts: list[int] = field(default_factory=list)  # the steps at which some row starts afresh
    marks: Run | None = None  # the first block of the `timestep` loop that numbers its steps
    beside: dict[int, list[Node]] = field(
        default_factory=dict
    )  # that loop's nodes around the cells
    is_nested: bool = False  # within one step of another run
    # In an abridged graph, one step stands for many. This lists them, and `real` has rows for each.
    alike: dict[int, np.ndarray] = field(default_factory=dict)
    letter: str = ""  # tells it from other layers or loops of its name

    @cached_property
    def step_of(self) -> dict[Node, int]:
        return {node: step for step, nodes in self.steps.items() for node in nodes}

    @cached_property
    def initial(self) -> dict[str, Node]:
        return {name: each.node for (name, step), each in self.readings.items() if step == INITIAL}

    @cached_property
    def tensors(self) -> dict[str, Series]:
        return self.states | self.named()

    @cached_property
    def length(self) -> int:
        """The length of the run's arrays through time, which always start at step 0."""
        return int(self.steps_of(self.steps).max()) + 1

    def steps_of(self, series: Container[int]) -> np.ndarray:
        """The steps that are in `series`, in the order in which they ran."""
        return np.concatenate([self.alike.get(t, [t]) for t in self.steps if t in series])

    @property
    def is_marked(self) -> bool:
        """Whether this is a hand-written loop under `timestep`, which declares no states."""
        return not self.pieces[0].state_names

    @property
    def lengths(self) -> np.ndarray:
        """How many real steps each row has, in a run with padding."""
        if len(self.pieces) == 1 and (mask := self.pieces[0].mask) is not None:
            return mask.sum(0)  # its last steps may be missing from the graph
        return np.sum([*self.real.values()], 0) + len(self.steps) - len(self.real)

    @property
    def call(self) -> Call | None:
        """The first call of the run's cell, or else that of the module that contains the run."""
        run = self.pieces[0]
        inside = (node.scope.modules for node in self.step_of if run.is_call)
        modules = next((each for each in inside if each != run.outer.modules), run.outer.modules)
        return next(reversed(modules[: len(run.outer.modules) + 1]), None)

    def handed_on(self, name: str, step: int) -> Node | None:
        """The state that a step leaves behind, in padded rows too."""
        if step == INITIAL:
            return self.initial.get(name)
        return self.carries.get((name, step)) or self.states[name].get(step)

    def where_real(self, step: int, real: np.ndarray, padded: Any) -> np.ndarray:
        """`real` in the rows whose sequence includes `step`, and `padded` in the others."""
        rows = self.real.get(step)
        if rows is None or real.shape[:1] != rows.shape:
            return real
        mask = rows.reshape(-1, *[1] * (real.ndim - 1))
        return np.where(mask, real, np.asarray(padded, real.dtype))

    def cell(self, step: int) -> list[Node]:
        """The nodes of a step that its states are computed from."""
        states = [self.handed_on(name, step) for name in self.states]
        states += [series.get(step) for series in self.states.values()]
        needed = behind(self.steps[step], filter(None, states))
        return [node for node in self.steps[step] if node in needed]

    def named(self) -> dict[str, Series]:
        """The tensors of the step that have a name and are not states."""
        found: dict[str, Series] = {}
        names, own = UniqueNames(taken=self.states), {*self.pieces}
        for step, nodes in self.steps.items():
            listed = {(x.get(step), name.partition(" (")[0]) for name, x in self.states.items()}
            mine = [node for node in nodes if node.name and _is_in(node, own)]
            for node in mine + self.beside.get(step, []):
                is_state = node.primitive is ops.CARRY or (node, node.name) in listed
                if node.name and not is_state:
                    found.setdefault(names.of(node, node.name, step), {})[step] = node
        return found

    @cached_property
    def batch_axis(self) -> int | None:
        """The axis of the batch in a step's tensors, or None if the states are plain vectors.

        It is 0, unless all the weights multiply from the left, as in `W @ h`; then it is 1.
        """
        last = next(reversed(self.steps))
        ranks = {next(iter(series.values())).value.ndim for series in self.states.values()}
        if max(ranks, default=2) < 2:
            return None
        given = [*self.readings.values(), *(x[last] for x in self.inputs.values() if last in x)]
        varying = {each.node for each in given}
        sides = set()  # for each matrix product, whether its left and its right operand vary
        for node in self.steps[last]:
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
                if operation(node) in (ops.MATMUL, ops.AFFINE) and node.value.ndim == 2:
                    sides.add(tuple(each in varying for each in node.inputs[:2]))
        if 1 in ranks and (False, True) in sides:
            return None  # a vector beside a matrix, as in a Kalman filter
        has_columns = (False, True) in sides and (True, False) not in sides
        return 1 if ranks <= {2} and has_columns and not self.pieces[0].cell else 0


def _is_in(node: Node, pieces: set[Run]) -> bool:
    """Whether a node was made in these pieces, or by a cell that they call."""
    run = node.scope.run
    return run in pieces or bool(run and run.is_call and run.outer.run in pieces)


def modules_of(node: Node) -> tuple[int | None, ...]:
    return tuple(call.module for call in node.scope.modules)


class UniqueNames:
    """Names namesakes "h", "h (2)" and so on, so that each has one name at every step."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)
        self.given: dict[object, str] = {}
        self.uses: Counter[object] = Counter()

    def of(self, node: Node, name: str, step: int) -> str:
        self.uses[name, modules_of(node), step] += 1
        key = name, modules_of(node), self.uses[name, modules_of(node), step]
        if key not in self.given:
            labels = (f"{name} ({count})" if count > 1 else name for count in itertools.count(1))
            self.given[key] = next(label for label in labels if label not in self.taken)
            self.taken.add(self.given[key])
        return self.given[key]
