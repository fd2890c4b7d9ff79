"""The cell view: one step as a circuit."""

from __future__ import annotations

from functools import partial

from ..equations.derivation import Derivation
from ..equations.step import Step
from ..layout.circuit import add_circuit
from ..model.abridging import abridge
from ..model.choices import count
from ..model.circuit import HOLE, Circuit
from ..model.diagram import Diagram
from ..model.parts import Part
from ..model.scenes import circuit_scenes

MOST_CIRCUITS = 4


def cell_view(steps: list[Step], title: str | None) -> Diagram:
    """One circuit for each step that is unlike the others."""
    circuits: dict[object, tuple[Step, Circuit]] = {}
    alike: dict[Step, dict[str, None]] = {}
    for step in steps:
        circuit = Circuit(Derivation(step, backward=False))
        first, _ = circuits.setdefault(circuit.form, (step, circuit))
        alike.setdefault(first, {})[step.title] = None
    shown = abridge(circuits.values(), MOST_CIRCUITS)
    what = (" or ".join(abridge(alike[step], 3)) for step, _ in shown)
    titles = [f"One step of {'; below it, of '.join(what)}"]

    diagram = Diagram("cell", titles if title is None else title.splitlines())
    ids: dict[Part, str] = {}
    for _, circuit in shown:
        ids |= add_circuit(diagram, circuit.parts, circuit.equations)
    if any(HOLE in part.text for part in ids):
        diagram.notes.append(f"{HOLE} is what an arrow brings")
    if len(circuits) > len(shown):
        diagram.notes.append(f"left out: {count(len(circuits) - len(shown), 'other cell')}")
    diagram.scenes = partial(circuit_scenes, shown, ids)
    return diagram
