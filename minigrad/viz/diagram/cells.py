"""Which of a run's states share a frame in the steps view.

States share a frame if they are computed from each other, as an LSTM's h and c are. Cells that are
stacked within one step get a frame each, and so does an output that is only fed back. A gate that
is shown stands in the frame of the first state that is computed from it.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import dataclass, field

from ...autograd.core import Node
from ...runs.elements import operands
from ...runs.loops import INITIAL, Loop, Series
from ..formulas.stages import Stages


@dataclass(eq=False)
class Cell:
    """The states and gates that share one frame."""

    loop: Loop
    states: list[str]
    remembers: bool  # whether it reads any state of an earlier step
    gates: dict[str, Series] = field(default_factory=dict)  # those that are shown


def shown_gates(stages: Stages, show: Collection[str], of_single_units: bool) -> set[Node]:
    """The named tensors within cells that get boxes in their frames."""
    gates: set[Node] = set()
    for loop in stages.timeline.loops:
        shows_all = of_single_units and _has_one_unit(loop)
        for name, series in loop.named().items() if show or shows_all else ():
            gates.update(x for x in series.values() if shows_all or name in show or x.name in show)
    return (gates & stages.in_cell) - stages.of.keys()


def _has_one_unit(loop: Loop) -> bool:
    return all(next(iter(series.values())).value.size == 1 for series in loop.states.values())


def cells_of(loop: Loop, gates: Container[Node]) -> list[Cell]:
    """Group a run's states into cells: those that can reach each other through what they read."""
    reads: dict[str, set[str]] = {name: set() for name in loop.states}
    remembering = set()
    for step in list(loop.steps)[-3:]:
        for name, found in _direct_reads(loop, step).items():
            reads[name] |= {other for other, _ in found}
            if any(is_earlier for _, is_earlier in found):
                remembering.add(name)
    reach = {name: {name} | reads[name] if name in remembering else {name} for name in reads}
    for middle in remembering:  # This is Warshall's algorithm for the transitive closure.
        for name in remembering:
            if middle in reach[name]:
                reach[name] |= reach[middle]
    cells: list[Cell] = []
    for name in reads:
        group = [other for other in reads if other in reach[name] and name in reach[other]]
        if name == group[0]:
            cells.append(Cell(loop, group, name in remembering))
    for name, series in loop.named().items() if gates else ():
        step, gate = next(iter(series.items()))
        if gate in gates:
            _reader(cells, step, gate).gates[name] = series
    return cells


def _reader(cells: list[Cell], step: int, gate: Node) -> Cell:
    """The cell of the first state that is computed from a gate."""
    loop, reached = cells[0].loop, {gate}
    owners = {loop.states[name].get(step): cell for cell in cells for name in cell.states}
    for node in loop.steps[step]:
        if not reached.isdisjoint(node.inputs):
            if node in owners:
                return owners[node]
            reached.add(node)
    return cells[0]


def _direct_reads(loop: Loop, step: int) -> dict[str, set[tuple[str, bool]]]:
    """The states that each state is computed from, and whether they are of an earlier step."""
    behind: dict[Node, set[tuple[str, bool]]] = {}
    for (name, made), reading in loop.readings.items():
        if made != step and (made != INITIAL or step == next(iter(loop.steps))):
            behind.setdefault(reading.node, set()).add((name, True))
    found: dict[str, set[tuple[str, bool]]] = {}
    for node in loop.steps[step]:
        if node not in behind:
            behind[node] = set().union(*(behind.get(each, ()) for each in operands(node)))
        if names := [name for name, series in loop.states.items() if series.get(step) is node]:
            found |= dict.fromkeys(names, behind[node])
            behind[node] = {(name, False) for name in names}
    return found
