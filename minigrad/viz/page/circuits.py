"""The scenes of a circuit: each line once, for any step t, with its wires lit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from ..diagram.diagram import Diagram
from ..equations.derivation import Derivation
from ..formulas.boxes import NOTATION
from ..terms.terms import Line, Symbol, Variable
from .boxes import value_of
from .derived import Sheet, is_given_start
from .scenes import Scene


def circuit_scenes(diagram: Diagram, derivation: Derivation | None) -> Iterator[Scene]:
    """A scene for each line. Without a derivation, there is only the circuit's forward pass."""
    wiring = _Wiring(diagram)
    if not derivation:
        yield Scene("Given", "")
        for line in (line for circuit, _ in diagram.circuits for line in circuit.lines):
            left, right = NOTATION.sides(line)
            yield wiring.lit(Scene("Forward", left, [f"{left} = {right}"]), line)
        return
    sheet = Sheet(derivation)
    yield sheet.opening()
    for line in (each for each in sheet.wording.lines if not is_given_start(each)):
        scene = wiring.lit(sheet.scene(line, line.steps[0] if len(line.steps) == 1 else None), line)
        own = line.variable.of
        if own in derivation.arguments:  # It lies within its gate's box, before the activation.
            scene.writes = wiring.makers(sheet.underlying(line.variable))[-1:]
        elif own and own.kind == "weight" and (use := sheet.reader(own)):
            scene.writes = wiring.with_weights(use[0].variable)
        for read in (x for x in line.term.symbols() if x.variable.of in derivation.arguments):
            if not read.step.start:
                scene.reads += wiring.makers(sheet.underlying(read.variable))[-1:]
        yield scene


class _Wiring:
    """Finds the boxes and wires of a circuit that stand for a variable."""

    def __init__(self, diagram: Diagram) -> None:
        self._kinds = {box.id: box.label.kind for box in diagram.boxes}
        self._makers: dict[Hashable, list[str]] = defaultdict(list)
        self._wires: dict[tuple[Hashable, int], list[str]] = defaultdict(list)  # by the lag too
        for circuit, ids in diagram.circuits:
            for part, line in circuit.line_of.items():
                if part.kind == "after":
                    self._wires[_identity(line.variable), 0].append(ids[part])
                else:
                    self._makers[_identity(line.variable)].append(ids[part])
            for (variable, step), part in circuit.part_of.items():
                end = [] if part in circuit.line_of else [ids[part]]
                self._wires[_identity(variable), step.start] += [f"wire_{ids[part]}", *end]

    def makers(self, variable: Variable) -> list[str]:
        """The boxes that compute a variable."""
        return self._makers[_identity(variable)]

    def with_weights(self, variable: Variable) -> list[str]:
        makers = self.makers(variable)
        return [box for box in makers if self._kinds[box] == "gate"] or makers

    def wire(self, symbol: Symbol) -> list[str]:
        """The wire that carries a value or its gradient, and the named box at its end."""
        return self._wires[_identity(value_of(symbol.variable)), symbol.step.start]

    def lit(self, scene: Scene, line: Line) -> Scene:
        makers = self.makers(line.variable) if scene.part == "Forward" else []
        scene.writes = [] if line.is_start else [*makers, *self.wire(line.variable.symbol)]
        scene.writes += [f"wire_{box}" for box in makers]
        scene.reads = [each for symbol in line.term.symbols() for each in self.wire(symbol)]
        return scene


def _identity(variable: Variable) -> Hashable:
    """What a circuit's variable has in common with the derivation's."""
    return variable.pieces[max(variable.pieces)] or variable.name
