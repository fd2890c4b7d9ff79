"""Which scenes a picture gets."""

from __future__ import annotations

from contextlib import suppress

from ...runs.timeline import Timeline
from ..diagram.diagram import Diagram
from ..equations.derivation import Derivation
from ..equations.program import Program
from ..equations.sample import Sample
from ..equations.values import Values
from ..terms.terms import Unwritable
from .circuits import circuit_scenes
from .derived import DerivedScenes
from .recorded import RecordedScenes
from .scenes import Scene


def story(
    diagram: Diagram, timeline: Timeline, sample: Sample | None, gradients: bool, numbers: bool
) -> list[Scene]:
    """The scenes of a picture.

    They follow the derivation, if there is one that can be evaluated on this graph's numbers.
    Otherwise there is a scene for each box.
    """
    root, derivation, values = timeline.recording.root, None, None
    if root.value.size == 1 and root.value.dtype.kind == "f" and root.inputs:
        with suppress(Unwritable):
            derivation = Derivation(timeline, sample=sample, of_starts=not sample)
    if derivation and numbers and not diagram.circuits:
        with suppress(ValueError):
            values = Values(Program(derivation, rows=False))
    if diagram.circuits:
        scenes = list(circuit_scenes(diagram, derivation))
    elif derivation and (values or not numbers):
        scenes = list(DerivedScenes(diagram, derivation, values))
    else:
        scenes = list(RecordedScenes(diagram, timeline))
    return [scene for scene in scenes if gradients or scene.part != "Backward"]
