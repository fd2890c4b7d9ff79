"""The boxes that show each variable at each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...autograd.core import Node
from ...runs.elements import underlying
from ..diagram.diagram import Diagram, Place
from ..formulas.variables import Variables
from ..terms.terms import Variable

# A variable and a step. The step is None for an initial state, and for a weight as a whole.
Key = tuple[Variable, int | None]


def value_of(variable: Variable) -> Variable:
    """The variable h, for either h or δh."""
    return variable.of if variable.kind == "gradient" and variable.of else variable


class Boxes:
    """A picture has variables of its own, so its boxes are matched to these by their nodes."""

    def __init__(self, diagram: Diagram, variables: Variables) -> None:
        self.variables = variables
        self.gaps = {box.id for box in diagram.boxes if box.label.kind == "gap"}
        self._ids: dict[Key, dict[str, None]] = defaultdict(dict)
        for box in diagram.boxes:
            for node, place in box.values:
                is_entry = box.label.kind == "contribution"
                for key in self.keys(node, place, is_entry) if node else ():
                    self._ids[key][box.id] = None

    def keys(self, node: Node, place: Place, is_entry: bool = False) -> Iterator[Key]:
        """What a box shows of a node. An entry of the table is one step of a weight's gradient."""
        variables = self.variables
        own = variables.places.get(node)
        variable = own.variable if own else variables.of.get(node)
        if not variable and (whole := variables.of.get(underlying(node))) and whole.kind == "input":
            variable = whole  # The ops view has a box for each step's slice.
        if place and (started := [x for x, start in place[0].initial.items() if start is node]):
            states = (variables.in_runs.get((place[0], name)) for name in started)
            yield from ((state, None) for state in states if state)
        elif variable and variable.kind == "weight":
            yield variable, place[1] if place and is_entry else None
        elif own and not own.time:
            yield own.variable, own.step
        elif variable and place in variables.timeline.number:
            yield variable, variables.timeline.column(*place)[1]
        elif variable:
            yield from ((variable, step) for step in variable.steps)

    def of(self, variable: Variable, step: int | None) -> list[str]:
        """The ids of a variable's boxes. A gradient or a block has those of what it belongs to."""
        while variable.of:
            step = None if variable.kind == "initial" else step
            variable = variable.of
        is_start = variable.kind == "state" and step not in variable.pieces
        return list(self._ids.get((variable, None if is_start else step), ()))
