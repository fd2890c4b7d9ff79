"""The cell view: one step as a circuit."""

from __future__ import annotations

from ...runs.timeline import Timeline
from ..diagram.abridging import GAP, abridge
from ..diagram.choices import count
from ..diagram.circuit import HOLE, Circuit
from ..diagram.diagram import Diagram
from ..diagram.labels import text
from ..formulas.stages import Stages
from ..formulas.variables import Variables
from ..layout.circuit import add_circuit

MOST_CIRCUITS = 4


def cell_view(timeline: Timeline, title: str | None) -> Diagram:
    """One circuit for each run whose step is unlike those of the others."""
    variables = Variables(Stages(timeline))
    alike: dict[object, dict[Circuit, str]] = {}  # each with the name of its run
    for loop in (each for each in timeline.loops if each.states):
        circuit = Circuit(variables, loop)
        alike.setdefault(circuit.form, {})[circuit] = loop.name
    if not alike:
        raise ValueError('No step here reads a state, so there is no cell. Use view="ops".')
    shown = abridge(alike.values(), MOST_CIRCUITS)
    names = [list(dict.fromkeys(each.values())) for each in shown]
    titles = [f"One step of {'; below it, of '.join(first for first, *_ in names)}"]

    diagram = Diagram("cell", titles if title is None else title.splitlines())
    for first, *others in shown:
        ids = add_circuit(diagram, first.parts, first.equations).values()
        diagram.circuits += [(each, dict(zip(each.parts, ids))) for each in (first, *others)]
    if any(HOLE in part.text for circuit, _ in diagram.circuits for part in circuit.parts):
        diagram.notes.append(f"{HOLE} is what an arrow brings")
    for first_name, *others_alike in (each for each in names if each[1:]):
        listed = ", ".join(map(text, abridge(others_alike, 3, gap=GAP)))
        diagram.notes.append(f"wired like {text(first_name)}: {listed}")
    if len(alike) > len(shown):
        diagram.notes.append(f"left out: {count(len(alike) - len(shown), 'other cell')}")
    return diagram
