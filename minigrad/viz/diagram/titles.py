"""What the boxes of the ops view say: each value's symbol, and how it is computed."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from ...autograd import ops
from ...autograd.core import Node
from ...runs.elements import is_move, operands, underlying
from ..formulas.boxes import NOTATION, BoxFormulas
from ..formulas.pieces import Piece, pieces_along, time_axis
from ..formulas.stages import Stages
from ..formulas.variables import Variables
from ..terms.terms import Name, Variable
from .abridging import GAP, abridge
from .choices import count
from .diagram import Value
from .labels import Label, Markup, width
from .operations import Operations

LONGEST_FORMULA = 32  # in ems


class Titles:
    def __init__(self, operations: Operations, numbers: bool) -> None:
        self.operations, self.timeline = operations, operations.timeline
        self.variables = Variables(Stages(self.timeline))
        # The variable and the step of each box that has a formula. None stands for any step.
        self.computed: dict[Node, tuple[Variable, int | None]] = {}
        self._numbered = 0
        self._nameless: dict[object, list[Variable]] = defaultdict(list)
        for node, place in operations.in_order():
            if node and operations.has_formula(node) and operations.home(node) == place:
                self.computed[node] = self._variable(node)
        shown: dict[Variable, list[int]] = defaultdict(list)
        for variable, step in self.computed.values():
            shown[variable] += variable.steps if step is None else [step]
        self.formulas = BoxFormulas(self.variables, dict(shown), numbers)

    def _variable(self, node: Node) -> tuple[Variable, int | None]:
        """A node's variable and step. A nameless one is numbered, unless it is written out."""
        variables = self.variables
        if node not in variables.places and not self._is_short(node):
            number, before = self._numbered + 1, len(variables.all)
            name = Name(chr(ord("①") + number - 1) if number <= 10 else f"#{number}")
            variables.add(node, (node.primitive, node.value.shape), name)
            self._numbered += len(variables.all) - before
        if node in variables.places:
            variable, step, time = variables.places[node]
            return variable, None if time else step
        if time := time_axis(self.timeline, node):
            pieces = pieces_along(node, time)
            return Variable(None, pieces[min(pieces)].shape, True, pieces=pieces), None
        # Like operations of different steps are read together, so that their data get one name.
        piece, place = Piece.whole(node), variables.step_of(node)
        sequence, step = place or (node, 0)
        alike = self._nameless[sequence, node.primitive, piece.shape]
        if all(step in each.pieces for each in alike):
            alike.append(Variable(None, piece.shape, bool(place)))
        variable = next(each for each in alike if step not in each.pieces)
        variable.pieces[step] = piece
        return variable, step

    def _is_short(self, node: Node) -> bool:
        """Whether it is one operation on named values, and is read whole within its own step."""
        sources = [underlying(each) for each in operands(node)]
        is_simple = len(sources) < 3 and not node.scope.function
        is_simple &= all(x not in self.computed or self.computed[x][0].name for x in sources)
        for each in (readers := list(self.timeline.readers[node])):
            if is_move(each) and each.value.size == node.value.size:
                readers += [] if each in self.variables.places else self.timeline.readers[each]
            elif is_move(each) or self.operations.home(each) != self.operations.home(node):
                return False
        return is_simple

    def symbol(self, node: Node) -> Markup:
        """What formulas call a node as a whole."""
        if node in self.variables.places or not self.variables.is_data(node):
            return self.formulas.whole(node)
        if read := self.variables.as_data.get(node):
            # Its parts may be several variables, such as the targets of different sequences.
            own = [each for each in self.variables.all if any(each is x for x, _ in read)]
            step = None if len(read) > 1 else next(iter(read))[1]
            return ", ".join(abridge([NOTATION.name(each, step) for each in own], 3, gap=GAP))
        return NOTATION.style.word(node.name) if node.name else "data"

    def formula(self, node: Node) -> Markup:
        variable, step = self.computed[node]
        formula = self.formulas.text(variable, step, lambda x: width(x, 1) <= LONGEST_FORMULA)
        name = NOTATION.name(variable, "t" if step is None else step)
        if not formula:  # There is no one short line for it, so its operation is only named.
            name, formula = self.formulas.whole(node), self.formulas.call(node)
        return f"<B>{name}</B> = {formula}" if variable.name else formula

    def label(self, box: Value) -> Label:
        operations, recording, node = self.operations, self.operations.recording, box.node
        if node is None:
            if box.place:
                return Label(GAP, [count(len(operations.gaps[box.place]), "step")], kind="gap")
            return Label(GAP, [count(len(operations.left_out), "operation")], kind="gap")
        is_computed = node in self.computed and operations.home(node) == box.place
        title = self.formula(node) if is_computed else self.symbol(node)
        kind = "value"
        variable = self.variables.of.get(node)
        if node.primitive is ops.detach and not node.inputs:
            title = "✂ cut" if title == "data" else f"✂ {title}"
            kind = "cut"
        elif not is_computed and not operations.is_handed_in(box) and not node.requires_grad:
            kind = "input"
        elif node not in operations.starts and not node.inputs and operations.loops:
            kind = "weight"
        gradient = partial(recording.gradient, node)
        if node in operations.states:
            gradient = partial(recording.state_gradient, *operations.states[node])
        is_shown = recording.shows_gradient(node) and kind in ("value", "weight")
        label = Label(title, [], gradient if is_shown else None, kind, node.value)
        if variable and variable.kind == "weight":
            label.gradient_symbol = f"∂L/∂{title}"
        return label
