"""Which of a run's states share a frame in the steps view.

States that are computed from each other, as an LSTM's h and c are, do. Stacked cells in one step
do not, and nor does an output that is only fed back.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...autograd.core import Node
from ...runs.elements import operands
from ...runs.loops import INITIAL, Loop


@dataclass(eq=False)
class Cell:
    loop: Loop
    states: list[str]
    remembers: bool  # whether it reads any state of an earlier step


def cells_of(loop: Loop) -> list[Cell]:
    reads: dict[str, set[str]] = {name: set() for name in loop.states}
    remembering = set()
    for step in list(loop.steps)[-3:]:
        for name, found in _direct_reads(loop, step).items():
            reads[name] |= {other for other, _ in found}
            remembering |= {name for _, is_earlier in found if is_earlier}
    reach = {name: {name} | reads[name] if name in remembering else {name} for name in reads}
    for middle in remembering:  # each state comes to reach all that those it reaches do
        for name in remembering:
            if middle in reach[name]:
                reach[name] |= reach[middle]
    groups = {
        tuple(other for other in reads if other in reach[name] and name in reach[other]): None
        for name in reads
    }
    return [Cell(loop, list(group), group[0] in remembering) for group in groups]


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
