"""The ops view: every operation, in one cluster for each step. Graphviz lays it out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ..autograd import ops
from ..autograd.graph import Node
from . import style
from .choices import Steps, check_size, count, shown_steps, spans, titles
from .elements import Labels, distinct, is_copy, is_lookup, is_move, moved, operands, operation
from .loops import Loop
from .recording import Recording
from .style import Label, Markup
from .timeline import Timeline

if TYPE_CHECKING:
    from graphviz import Digraph

Place = tuple[Loop, int] | None  # a step of a run, or outside all of them

SIGNS = {"add": "+", "subtract": "−", "multiply": "×", "divide": "÷", "matmul": "@", "power": "^"}
SHORT = {"sigmoid": "σ", "concatenate": "concat"}


@dataclass(eq=False)
class _Box:
    label: Label
    place: Place
    name: str


def ops_view(recording: Recording, steps: Steps) -> Digraph:
    return _Operations(recording, steps).paint()


class _Operations:
    """Boxes for the operations that compute. Those that only move values become edge labels."""

    def __init__(self, recording: Recording, steps: Steps) -> None:
        self.recording, self.timeline = recording, Timeline(recording)
        loops, self.nodes = self.timeline.loops, self.timeline.nodes
        self.shown = shown_steps(loops, steps, room=3)
        self.gaps = {
            (loop, step): span
            for loop in loops
            for span in spans(loop, self.shown[loop])
            for step in span
            if step not in self.shown[loop]
        }
        self.states: dict[Node, tuple[str, object]] = {}  # the name and subscript of each
        for loop in loops:
            self.states |= {node: (name, "init") for name, node in loop.initial.items()}
            for name, series in loop.states.items():
                self.states |= {node: (name, step) for step, node in series.items()}
        self.starts = {node for loop in loops for node in loop.initial.values()}
        self.boxes: dict[object, _Box] = {}
        self.edges: dict[tuple[_Box, _Box], Markup] = {}
        self.hand_overs: dict[tuple[_Box, _Box], None] = {}  # from a state to its copy a step on
        self.makers: dict[Node, Labels] = {}  # for each element, the position of a boxed node
        self.calls: dict[object, list[Node]] = {}  # the nodes of each composite function
        for node in self.nodes:
            if key := self._call(node):
                self.calls.setdefault(key, []).append(node)
        for number, node in enumerate(self.nodes):
            if self._is_hidden(node):
                self.makers[node] = moved(node, self.makers.__getitem__)
            else:
                self.makers[node] = number
                if node.inputs or node is recording.root:
                    self._add(node)

    def _call(self, node: Node) -> object:
        function = node.scope.function
        if function and function.name != "padding" and node.inputs:
            return function, self.timeline.place.get(node)
        return None

    def _is_hidden(self, node: Node) -> bool:
        is_kept = node.name or node in self.states or node is self.recording.root
        return is_move(node) and not (is_kept or self._call(node) or self._is_step_input(node))

    def _is_step_input(self, node: Node) -> bool:
        """Whether this is `x[t]` in step t."""
        place = self.timeline.place.get(node)
        if not place or operation(node) != "index" or node.inputs[0] in self.timeline.place:
            return False
        return any(type(part) is int and part == place[1] for part in node.params["key"])

    def _result(self, node: Node) -> Node:
        return self.calls[key][-1] if (key := self._call(node)) else node

    # Boxes and edges

    def _box(self, node: Node, place: Place) -> _Box:
        """The box of a node as seen from a place. Each step has its own copy of a leaf."""
        if place in self.gaps:
            assert place
            span = self.gaps[place]
            key: object = place[0], span[0]
            if key not in self.boxes:
                details = [place[0].run.name, count(len(span), "step")]
                self._new(key, Label("⋯", details, kind="gap"), (place[0], span[0]))
            return self.boxes[key]
        node = self._result(node)
        if (node, place) not in self.boxes:
            self._new((node, place), self._label(node, place), place)
        return self.boxes[node, place]

    def _new(self, key: object, label: Label, place: Place) -> None:
        self.boxes[key] = _Box(label, place, f"n{len(self.boxes)}")
        check_size(len(self.boxes), has_time=bool(self.timeline.loops))

    def _add(self, node: Node) -> None:
        place = self.timeline.place.get(node)
        if node in self.starts and node.primitive is ops.carry:
            return  # drawn by the step that reads it
        box = self._box(node, place)
        letters = self._letters(node)
        for operand in operands(node):
            for source in self._sources(operand):
                if self._is_written_in(source, node):
                    continue
                note = " ".join(filter(None, [letters.get(operand), _moves(operand, source)]))
                self._join(source, box, note)

    def _sources(self, node: Node) -> list[Node]:
        return [self.nodes[number] for number in distinct(self.makers[node])]

    def _is_written_in(self, source: Node, reader: Node) -> bool:
        """Whether an operand needs no box: a number, a function's own constant, or all of x."""
        if source.inputs or source in self.starts:
            return False
        if self._is_step_input(reader) or self.timeline.place.get(reader) in self.gaps:
            return True
        is_internal = source.scope.function or source.value.dtype.kind != "f"
        return _is_constant(source) and bool(
            not source.value.ndim or self._call(reader) and is_internal
        )

    def _join(self, source: Node, box: _Box, note: Markup) -> None:
        home, place = self.timeline.place.get(source), box.place
        is_handed_over = source in self.starts or bool(home and place and home[0] is place[0])
        if not source.inputs or (is_handed_over and home != place):
            first = self._box(source, place)
            is_carry = source.primitive is ops.carry and source.inputs
            for each in self._sources(source.inputs[0]) if is_carry else [source]:
                if each.inputs or (each is not source and not _is_constant(each)):
                    earlier = self._box(each, self.timeline.place.get(each))
                    if earlier is not first:
                        self.hand_overs[earlier, first] = None
        else:
            first = self._box(source, home)
        if first is not box:
            is_gap = "gap" in (first.label.kind, box.label.kind)
            self.edges.setdefault((first, box), "" if is_gap else note)

    # Text

    def _symbol(self, node: Node) -> Markup | None:
        """What formulas call a value, if it has a name."""
        place = self.timeline.place.get(node)
        if node in self.states:
            return style.symbol(*self.states[node])
        if node.name:
            return (
                style.symbol(node.name, place and place[1])
                if node.inputs
                else style.weight_symbol(node.name)
            )
        if place and self._is_step_input(node):
            return (
                style.symbol(self._sources(node.inputs[0])[0].name or "x", place[1])
                if not self._sources(node.inputs[0])[0].inputs
                else style.symbol("x", place[1])
            )
        return style.summary(node.value) if _is_constant(node) and not node.value.ndim else None

    def _term(self, operand: Node) -> Markup | None:
        while self._is_hidden(operand) and is_copy(operand):
            operand = operands(operand)[0]
        if self._is_hidden(operand) and operation(operand) == "transpose":
            inner = self._symbol(operand.inputs[0])
            return inner and inner + "ᵀ"
        return self._symbol(operand)

    def _letters(self, node: Node) -> dict[Node, str]:
        """Letters for the nameless operands, where their order matters and is not plain."""
        nameless = [each for each in dict.fromkeys(operands(node)) if not self._term(each)]
        is_ordered = operation(node) in ("subtract", "divide", "power", "matmul", "where")
        return (
            dict(zip(nameless, "abc"))
            if is_ordered and len(nameless) > 1 and not self._call(node)
            else {}
        )

    def _formula(self, node: Node) -> Markup:
        if self._call(node) and node.scope.function:
            return style.text(node.scope.function.name)
        name, letters = operation(node), self._letters(node)
        terms = [self._term(each) or letters.get(each, "□") for each in operands(node)]
        if is_copy(node):
            return terms[0]
        if name == "affine":
            return " + ".join([f"{terms[0]} {terms[1]}ᵀ", *terms[2:]])
        if is_lookup(node):
            return f"{terms[0]}[{terms[1]}]"
        if name in SIGNS:
            return SIGNS[name] if set(terms) == {"□"} else f" {SIGNS[name]} ".join(terms)
        function = style.text(SHORT.get(name, name))
        return (
            function if set(terms) == {"□"} or len(terms) > 3 else f"{function}({', '.join(terms)})"
        )

    def _label(self, node: Node, place: Place) -> Label:
        recording, title = self.recording, self._symbol(node)
        home = self.timeline.place.get(node)
        details, kind = [style.summary(node.value)], "value"
        gradient = partial(recording.gradient, node)
        if home and node in self.states:
            gradient = partial(recording.state_gradient, home[0], self.states[node][0], home[1])
        if node in self.starts:
            pass
        elif node.primitive is ops.detach:
            title, kind = "✂ cut", "cut"
        elif not node.inputs:
            is_weight = bool(self.timeline.loops and (node.requires_grad or node.name))
            kind = "weight" if is_weight else "value" if node.requires_grad else "input"
            title = title or ("leaf" if node.requires_grad else "data")
        elif self._is_step_input(node):
            kind = "value" if node.requires_grad else "input"
        elif home == place:
            formula = self._formula(node)
            title = f"<B>{title}</B> = {formula}" if title else formula
        is_shown = recording.shows_gradient(node) and (kind == "value" or node.requires_grad)
        return Label(title or "□", details, gradient if is_shown else None, kind)

    def paint(self) -> Digraph:
        loops = self.timeline.loops
        labels = [box.label for box in self.boxes.values()]
        scale = style.Scale(label for label in labels if label.kind == "value")
        legend = scale.legend("‖∇‖: gradient norm, log scale")
        notes = ["dashed arrows hand a state on · weights are repeated in each step"] * bool(loops)
        if loops and legend:
            notes[0] += ", with their gradient over all steps"
        graph = style.page("ops", titles(loops, "unrolled"), legend, notes)
        graph.attr(rankdir="BT" if loops else "LR", nodesep="0.14", ranksep="0.28", newrank="true")
        graph.attr("node", margin="0.06,0.03", width="0.5", height="0.3")
        places: dict[Place, list[_Box]] = {}
        for box in self.boxes.values():
            places.setdefault(None if box.label.kind == "gap" else box.place, []).append(box)
        for number, (place, boxes) in enumerate(places.items()):
            with graph.subgraph(name=f"cluster_{number}" if place else "outside") as part:
                if place:
                    title = style.text(f"{place[0].run.name} · step {place[1]}")
                    part.attr(label=f"<{style.sized(title, 13)}>", labelloc="b", labeljust="l")
                    part.attr(style="rounded,filled", fillcolor=style.FRAME, color="#b6bcc6")
                for box in boxes:
                    part.node(box.name, f"<{box.label.markup(13)}>", **scale.attributes(box.label))
        for (first, second), note in self.edges.items():
            look = {"label": f"<{style.sized(note, 10, style.FAINT)}>"} if note else {}
            graph.edge(first.name, second.name, **look)
        for first, second in self.hand_overs:
            graph.edge(first.name, second.name, style="dashed", constraint="false")
        return graph


def _is_constant(node: Node) -> bool:
    return not (node.inputs or node.name or node.requires_grad or node.primitive is ops.detach)


def _moves(operand: Node, source: Node) -> Markup:
    """The slices that lead from a box to an operand, such as "[:, 0:4]"."""
    slices = []
    while operand is not source and len(operands(operand)) == 1:
        if operation(operand) == "index":
            slices.append(f"[{', '.join(map(_key_text, operand.params['key']))}]")
        operand = operands(operand)[0]
    return style.text("".join(reversed(slices))) if slices and operand is source else ""


def _key_text(part: Any) -> str:
    if isinstance(part, slice):
        bounds = (part.start, part.stop, part.step)[: 2 if part.step is None else 3]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return "…" if part is ... else str(part)
