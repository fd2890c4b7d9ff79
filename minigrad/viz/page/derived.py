"""The scenes of a derivation: each line at each step that the picture shows."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from ...runs.recording import norm
from ..diagram.abridging import GAP, abridge
from ..diagram.diagram import Diagram
from ..diagram.labels import Markup, numbers_text, sum_text, text
from ..equations.derivation import Derivation
from ..equations.notes import notes
from ..equations.values import Values
from ..equations.wording import Wording, as_written
from ..formulas.boxes import NOTATION
from ..formulas.inlining import needed
from ..terms.algebra import summands, total
from ..terms.indices import TIME, Subscript
from ..terms.terms import Line, Number, Reduce, Symbol, Term, Variable
from .boxes import Boxes, value_of
from .scenes import (
    MOST_NUMBERS,
    MOST_OPERANDS,
    MOST_STEPS,
    Scene,
    listed,
    outcome,
    put_numbers,
    steps_text,
    titled,
)

MOST_LINES = 2  # A scene for omitted steps writes up to this many lines; else the states'.


class Sheet:
    """The words of a derivation's scenes, which are those of its page of equations."""

    def __init__(self, derivation: Derivation) -> None:
        self.derivation, self.wording = derivation, Wording(derivation, NOTATION.style, False, 0)
        self.wording.notation = self.notation = NOTATION
        self.forward = [line for section in derivation.forward for line in section.lines]
        states = [line.variable for line in self.forward if line.variable.kind == "state"]
        self._recurrent = {line.variable for line in needed(self.forward, states)}
        rows = (x.rows for x in self.wording.paragraphs() if x.words == "Parameters")
        self.parameters = [f"{row.left[0]} = {row.right[0]}" for row in next(rows, [])]

    def opening(self) -> Scene:
        return Scene("Given", "", notes=abridge(self.parameters, 4, gap=GAP))

    def scene(self, line: Line, step: int | None) -> Scene:
        """The scene of a line at one step, or at a general step t if `step` is None."""
        variable, wording = line.variable, copy.copy(self.wording)
        steps = line.steps if step is None else (step,)
        wording.lines = [replace(as_written(line, step), steps=steps)]
        left, right = self.notation.sides(wording.lines[0], step)
        when = steps_text([step]) if step in variable.pieces and variable.is_timed else ""
        scene = Scene(
            "Backward" if variable.kind == "gradient" else "Forward",
            titled(self.run_name(variable), when, left),
            [f"{left} = {right}"],
            notes=["".join(note) for note in notes(wording)],
        )
        if line in self.derivation.weights.lines and variable.of and variable.of.of:
            block = self.notation.name(variable.of)
            scene.notes += [row for row in self.parameters if block in row][:1]
        return scene

    def run_name(self, variable: Variable) -> Markup:
        """The run that a variable belongs to, or else those whose states it is computed from."""
        timeline, own = self.derivation.timeline, self.underlying(variable)
        if len(timeline.loops) == 1 and timeline.loops[0].is_marked:
            return ""
        if own.kind == "weight" and (use := self.reader(own)):
            gate = self.underlying(use[0].variable)
            place = timeline.place.get(gate.piece.node) if gate.piece else None
            return text(place[0].name) if place else ""
        node = own.piece.node if own.piece and own.is_timed else None
        is_part = own in self._recurrent or node in timeline.place  # A head only reads the run.
        if node and is_part and (place := timeline.step_around(node)):
            return text(place[0].name)
        read = {x for line in self.forward if line.variable is own for x in line.term.variables}
        in_runs = self.derivation.variables.in_runs
        runs = (loop.name for (loop, _), x in in_runs.items() if x in read)
        names = " and ".join(dict.fromkeys(runs))
        return text(f"from {names}") if names else ""

    def underlying(self, variable: Variable) -> Variable:
        """The gate f, for any of f, δf and δa_f."""
        own = value_of(variable)
        return self.derivation.arguments.get(own, own)

    def reader(self, variable: Variable) -> tuple[Line, Symbol] | None:
        """The first line of the forward pass that reads a variable, and its symbol there."""
        lines = (line for line in self.forward if variable in line.term.variables)
        uses = ((line, x) for line in lines for x in line.term.symbols() if x.variable is variable)
        return next(uses, None)


def is_given_start(line: Line) -> bool:
    """Whether a line only says that a state starts from given numbers."""
    is_initial = isinstance(line.term, Symbol) and line.term.variable.kind == "initial"
    is_value = line.variable.kind == "state"
    return is_value and line.is_start and (is_initial or isinstance(line.term, Number))


class DerivedScenes:
    """The scenes of both passes, in order. Without `values`, they have symbols alone."""

    def __init__(self, diagram: Diagram, derivation: Derivation, values: Values | None) -> None:
        self.derivation, self.values, self.sheet = derivation, values, Sheet(derivation)
        self.boxes, self.notation = Boxes(diagram, derivation.variables), self.sheet.notation
        self._reader = cache(self.sheet.reader)

    def __iter__(self) -> Iterator[Scene]:
        yield self._given()
        for section in (*self.derivation.forward, *self.derivation.backward):
            steps = {line: set(line.steps) for line in section.lines if not is_given_start(line)}
            # A round is the lines that are worked out together: one step of a loop, or one line.
            if section.direction:
                rounds = [[(x, t) for x in steps if t in steps[x]] for t in section.steps]
            else:
                rounds = [[(line, line.steps[0])] for line in steps]
            for span, is_left_out in self._spans([[(x.variable, t) for x, t in r] for r in rounds]):
                work = [each for number in span for each in rounds[number]]
                if is_left_out:
                    yield self._gap(work)
                else:
                    yield from itertools.starmap(self._line, work)
        for line in self.derivation.weights.lines:
            yield from self._weight(line)

    def _home(self, variable: Variable, step: int) -> list[str]:
        """A variable's boxes. If it has none, those of the first thing that is computed from it."""
        own = value_of(variable)
        if own.kind == "weight":
            return self.boxes.of(own, None)
        for _ in self.sheet.forward:  # No path is longer, unless it goes round in a circle.
            if found := self.boxes.of(own, step):
                return found
            if own.kind == "state":  # The folded view has no box for its start.
                step = min(max(step, own.steps[0]), own.steps[-1])
            elif own in self.derivation.arguments:
                own = self.derivation.arguments[own]
            elif own not in self.derivation.given and (use := self._reader(own)):
                line, symbol = use
                step = step - symbol.step.start if TIME in symbol.free else line.steps[0]
                own = line.variable
        return self.boxes.of(own, step)

    def _spans(
        self, rounds: Sequence[list[tuple[Variable, int]]]
    ) -> Iterator[tuple[list[int], bool]]:
        """Group the rounds' numbers into spans, and say of each whether the picture leaves it out.

        A round that is shown is a span by itself. Where many rounds have the same boxes, as in the
        folded view, only the first and the last are shown.
        """
        homes = [{box for pair in each for box in self._home(*pair)} for each in rounds]
        homes = [boxes & self.boxes.gaps or boxes for boxes in homes]
        for boxes, group in itertools.groupby(range(len(rounds)), homes.__getitem__):
            span = list(group)
            if not boxes.isdisjoint(self.boxes.gaps):
                yield span, True
            elif len(span) > 3 and len({rounds[number][0][1] for number in span}) > 3:
                yield from [(span[:1], False), (span[1:-1], True), (span[-1:], False)]
            else:
                yield from (([number], False) for number in span)

    def _given(self) -> Scene:
        scene = self.sheet.opening()
        starts = [(x.variable, x.steps[0]) for x in self.sheet.forward if is_given_start(x)]
        given = sorted(self.derivation.given, key=lambda x: x.kind == "weight")
        given = [each for each in given if each.kind != "initial"]
        pairs = [(x, t) for x in given for t in abridge(x.steps, MOST_STEPS, 2)]
        if self.values:
            room = (
                2 * MOST_OPERANDS if self.derivation.variables.stages.are_small else MOST_OPERANDS
            )
            scene.operands = listed(pairs + starts, self.values.at, self.notation, 4, room)
        return scene

    def _line(self, line: Line, step: int) -> Scene:
        scene, line = self.sheet.scene(line, step), as_written(line, step)
        scene.writes = self.boxes.of(line.variable, step)
        scene.towards = [] if scene.writes else self._home(line.variable, step)
        self._add_reads(scene, line.term, step)
        if self.values:
            result = self.values.at(line.variable, step)
            put_numbers(scene, line, step, result, self.values.at, self.notation)
        return scene

    def _add_reads(self, scene: Scene, term: Term, step: int) -> None:
        for symbol in term.symbols():
            boxes = [x for t in symbol.steps_at(step) for x in self._home(symbol.variable, t)]
            scene.reads += boxes
            scene.senders += boxes if symbol.variable.kind == "gradient" else []

    def _gap(self, work: list[tuple[Line, int]]) -> Scene:
        """One scene for the omitted steps: their lines, and the values that they reach."""
        last, (line, _) = dict(work), work[-1]
        states = [x for x in last if self.sheet.underlying(x.variable).kind == "state"]
        lines = list(last) if len(last) <= MOST_LINES else states or [line]
        scenes = []
        for each in lines:  # Terms that count only at other steps need not be written.
            term, *others = {as_written(each, t).term for x, t in work if x is each}
            scenes.append(self.sheet.scene(each if others else replace(each, term=term), None))
        steps = list(dict.fromkeys(t for _, t in work))
        when = steps_text(steps) if line.variable.is_timed else GAP
        scene = Scene(scenes[0].part, titled(self.sheet.run_name(lines[0].variable), when))
        scene.equations = [each.equations[0] for each in scenes]
        scene.notes = list(dict.fromkeys(note for each in scenes for note in each.notes))
        scene.writes = [box for x, t in work for box in self.boxes.of(x.variable, t)]
        scene.towards = [] if scene.writes else self._home(line.variable, last[line])
        for each, step in (pair for pair in work if pair[1] == work[0][1]):
            self._add_reads(scene, as_written(each, step).term, step)
        if self.values:
            ends = [(each.variable, last[each]) for each in lines]
            scene.operands = listed(ends, self.values.at, self.notation, 4)
        return scene

    def _weight(self, line: Line) -> Iterator[Scene]:
        """A weight's gradient with each step's contribution. In a small model, each is a scene."""
        whole, variable, values = self._line(line, 0), line.variable, self.values
        whole.writes, whole.towards = self.boxes.of(variable, None), []
        contributions = list(self._contributions(line)) if values else []
        if not values or not contributions:
            yield whole
            return
        arrays = [values.of(term, line, 0) for _, term in contributions]
        whole.operands, largest = [], max(map(norm, arrays)) or 1
        for (steps, term), array in zip(contributions, arrays):
            own = replace(line, term=term)
            formula = self.notation.sides(own)[1]
            whole.operands.append(f"{formula} {outcome(array)}")
            whole.bars.append(round(norm(array) / largest, 3))
            if self.derivation.variables.stages.are_small and array.size <= MOST_NUMBERS:
                title = titled(whole.title, f"contribution of {steps_text(steps)}")
                scene = Scene("Backward", title, [*whole.equations, formula], notes=whole.notes)
                scene.writes = [box for t in steps for box in self.boxes.of(variable, t)]
                self._add_reads(scene, term, 0)
                put_numbers(scene, own, 0, array, values.at, self.notation)
                yield scene
        is_sum_of_numbers = not variable.shape and len(arrays) > 1
        terms = [numbers_text(array) for array in arrays] if is_sum_of_numbers else []
        whole.worked = f"= {sum_text(terms)}" if terms else ""
        yield whole

    def _contributions(self, line: Line) -> Iterator[tuple[list[int], Term]]:
        """The terms of a sum over steps: one for each step, or for each span that is left out."""
        sums = [each.opened() for each in summands(line.term)]
        if not all(isinstance(x, Reduce) and x.how == "sum" and x.binds[0].is_time for x in sums):
            return
        for each in sums:
            (index,), (body,) = each.binds, each.parts
            at_any = body.substituted({index: Subscript.of(TIME)}).symbols()
            gradients = [x for x in at_any if x.variable.kind == "gradient" and TIME in x.free]
            rounds = [
                [(x.variable, x.steps_at(t)[0]) for x in gradients or at_any[:1]]
                for t in index.positions
            ]
            for span, _ in self._spans(rounds):
                steps = [index.positions[number] for number in span]
                some = index._replace(positions=tuple(steps)).fresh()
                if len(steps) == 1:
                    yield steps, body.substituted({index: Subscript(steps[0])})
                else:
                    yield steps, total([some], body.substituted({index: Subscript.of(some)}))
