"""One step as a circuit: a box for each gate, and a small round node for what joins them."""

from __future__ import annotations

from dataclasses import replace

from ...autograd.ops.elementwise import ASTYPE
from ...runs.loops import Loop
from ..formulas.boxes import NOTATION, batch_of_inputs
from ..formulas.inlining import in_order, is_activation, name_all, with_gates, worth_writing
from ..formulas.lines import Lines
from ..formulas.variables import Variables
from ..terms.algebra import add, factors_of, summands
from ..terms.counting import spaced
from ..terms.frames import in_order_of_axes, is_batch
from ..terms.indices import TIME, Subscript
from ..terms.terms import (
    Add,
    Apply,
    Block,
    Call,
    Join,
    Line,
    Name,
    Product,
    Reduce,
    Softmax,
    Symbol,
    Term,
    Variable,
    find_batch,
)
from .labels import Markup
from .parts import Kind, Part

HOLE = "•"  # in an operation, stands for what an arrow brings
# A circuit is read from a run's last steps, up to these limits.
LAST_STEPS, MOST_OPERATIONS = 12, 3000


class Circuit:
    """The parts of one run's step, which are made from the terms of its equations."""

    def __init__(self, variables: Variables, loop: Loop) -> None:
        self.lines = _lines_of_step(variables, loop)
        self.parts: list[Part] = []  # each after its sources
        self.line_of: dict[Part, Line] = {}  # for those that compute
        self.part_of: dict[tuple[Variable, Subscript], Part] = {}  # for each symbol, by its step
        self._states = {variables.in_runs[loop, name]: name for name in loop.states}
        self._shared: dict[Term, Part] = {}
        self._made_here = {line.variable for line in self.lines}
        usual: dict[Variable, Line] = {}  # of several lines, the one that holds at most steps
        for line in sorted(self.lines, key=lambda line: len(line.steps)):
            usual[line.variable] = line
        read = {variable for line in self.lines for variable in line.term.variables}
        for line in self.lines:
            self._line, variable = line, line.variable
            if usual[variable] is line and variable.is_timed:
                self._add_line(variable, is_result=variable in self._states or variable not in read)
        steps = {t for line in self.lines if line.variable.is_timed for t in line.steps}
        self.equations = [_equation(line, steps) for line in self.lines]

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for circuits that differ only in their layer and their inputs."""
        return tuple(
            (x.kind, x.kind in ("gate", "operation") and x.text, *map(self.parts.index, x.sources))
            for x in self.parts
        )

    def _add_line(self, variable: Variable, is_result: bool) -> None:
        term, name = self._line.term, NOTATION.name(variable)
        part = (
            self._part_for(term)
            if self._varies(term)
            else self._add("gate", NOTATION.alone(term), [])
        )
        self.part_of[variable, variable.symbol.step] = part
        if is_result:
            after = Part("after", name, [part], state=self._states.get(variable))
            self.parts.append(after)
            self.line_of[after] = self._line
        elif part in self.line_of and not part.name:
            part.name = name

    def _add(self, kind: Kind, text: Markup, sources: list[Term]) -> Part:
        wired = list(dict.fromkeys(map(self._part_for, sources)))
        part = Part(kind, text, wired)
        self.parts.append(part)
        self.line_of[part] = self._line
        return part

    def _varies(self, term: Term) -> bool:
        """Whether a term has more in it than weights and constants."""
        return any(
            x.is_timed or not (x.kind in ("weight", "data") or x in self._made_here)
            for x in term.variables
        )

    def _part_for(self, term: Term) -> Part:
        """The part that computes a term. It is added, with its sources, if it is not there yet."""
        if isinstance(term, Symbol):
            return self.part_of.get((term.variable, term.step)) or self._given(term)
        if isinstance(term, Block) or (isinstance(term, Join) and len(term.parts) == 1):
            return self._part_for(term.parts[0])
        if term not in self._shared:
            self._shared[term] = self._gate(term) or self._operation(term)
        return self._shared[term]

    def _given(self, symbol: Symbol) -> Part:
        """Add a part for what the step is given: an earlier state, or an input."""
        variable = symbol.variable
        if any(not index.is_time for index in symbol.step.indices):  # a stack of steps
            text = NOTATION.alone(replace(symbol, subscripts=(symbol.step, *variable.symbol.axes)))
        else:
            step = NOTATION.counting.subscript(symbol.step, {TIME: "t"}, True)
            text = NOTATION.name(variable, step)
        state = self._states.get(variable.of or variable)
        part = Part("before" if state else "input", text, state=state)
        given_so_far = sum(not each.sources and each not in self.line_of for each in self.parts)
        self.parts.insert(given_so_far, part)
        self.part_of[variable, symbol.step] = part
        return part

    def _gate(self, term: Term) -> Part | None:
        """Add a part for a term that is a layer of weights, with its activation if it has one."""
        argument = term.parts[0] if is_activation(term) else term
        varying = list(filter(self._varies, summands(argument)))
        weighted = [self._weighted(each) for each in varying]
        if not (all(weighted) or (any(weighted) and argument is not term)):
            return None
        sources = [each for own, whole in zip(weighted, varying) for each in own or [whole]]
        return self._add("gate", "linear" if argument is term else _sign(term), sources)

    def _weighted(self, term: Term) -> list[Term]:
        """What the weights multiply, if the term is just such a product, and else nothing."""
        if isinstance(term, Join | Block):
            own = [self._weighted(part) for part in term.parts if self._varies(part)]
            return [each for terms in own for each in terms] if all(own) else []
        factors = factors_of(term.parts[0] if isinstance(term, Reduce) else term)[1]
        weights = [x for x in factors if x.variables and not self._varies(x)]
        varying = [x for x in factors if self._varies(x)]
        if not weights or (isinstance(term, Reduce) and term.how != "sum"):
            return []
        if len(varying) > 1:
            powers = tuple(factors[each] for each in varying)
            return [Product(1, powers, parts=tuple(varying))] if isinstance(term, Reduce) else []
        (factor,) = varying
        joined = [x for x in factor.parts if self._varies(x)] if isinstance(factor, Join) else None
        return (joined or varying) if factors[factor] == 1 else []

    def _operation(self, term: Term) -> Part:
        """Add a part for any other term. Constants, such as the 1 of 1 − z, are written in it."""
        if isinstance(term, Add):  # All that weights add goes into one box.
            dense = [x for x in term.parts if not self._varies(x) or self._weighted(x)]
            if len(dense) > 1 and any(map(self._varies, dense)):
                term = Add(parts=(*(x for x in term.parts if x not in dense), add(*dense)))
        if isinstance(term, Reduce) and isinstance(term.parts[0], Product):
            parts = term.parts[0].parts  # a product of two values, such as aᵀ b
        elif (
            isinstance(term, Add)
            and sum(not isinstance(_unsigned(x), Symbol) for x in term.parts) < 2
        ):
            parts = tuple(map(_unsigned, term.parts))
        else:
            parts = term.parts
        sources = [each for each in parts if self._varies(each)]
        is_all_wired = parts == term.parts == tuple(sources)
        text = _sign(term) if is_all_wired or isinstance(term, Call) else ""
        return self._add("operation", text or NOTATION.alone(_with_holes(term, sources)), sources)


def _lines_of_step(variables: Variables, loop: Loop) -> list[Line]:
    """The lines that a run's states need; for a cell or a scan, those of its other results too."""
    last = set(list(loop.steps)[-LAST_STEPS:])
    own = [x for x in variables.all if not variables.is_given(x) and x.piece.node in loop.step_of]
    own = [each for each in own if each.is_timed and each.kind != "initial"]
    wanted = {variable: last.intersection(variable.steps) for variable in own}
    lines = Lines(variables, expands=False).of(dict(wanted), MOST_OPERATIONS)
    lines = [line for line in lines if not line.is_start]
    lines = worth_writing(lines, [x for x in own if x.kind == "state" or not loop.is_marked])
    lines = in_order(lines)
    lines = with_gates(lines)
    find_batch([*batch_of_inputs(variables), *lines])
    return name_all(lines, variables.names)


def _equation(line: Line, steps: set[int]) -> Markup:
    written = " = ".join(NOTATION.sides(line))
    if line.variable.is_timed and len(line.steps) < len(steps) - 1:
        return f"{written}, for t = {spaced(NOTATION.counting.steps(line.steps))}"
    return written


def _unsigned(term: Term) -> Term:
    coefficient, factors = factors_of(term)
    return next(iter(factors)) if coefficient == -1 and [*factors.values()] == [1] else term


def _with_holes(term: Term, sources: list[Term]) -> Term:
    """A term as its node shows it: a dot for each nameless source, and names without steps."""
    if term not in sources:
        return replace(term, parts=tuple(_with_holes(part, sources) for part in term.parts))
    if isinstance(term, Symbol) and term.variable.name:
        is_alone = sum(term.variable in each.variables for each in sources) == 1
        name = term.variable.name._replace(layer="")
        return replace(term, variable=replace(term.variable, name=name, is_timed=not is_alone))
    if isinstance(term, Block):
        return replace(term, parts=(_with_holes(term.parts[0], [*term.parts]),))
    own = [index for index in in_order_of_axes(term) if not is_batch(index, [term])]
    hole = Variable(Name(HOLE), tuple(index.size for index in own), False)
    return Symbol(hole, subscripts=(Subscript(), *map(Subscript.of, own)))


def _sign(term: Term) -> Markup:
    """The bare sign or name of an operation, where that says it all."""
    if isinstance(term, Product) and term.coefficient == 1 and set(term.powers) == {1}:
        return "⊙" if all(any(x.features for x in y.variables) for y in term.parts) else "×"
    if isinstance(term, Add):
        return "+"  # A part that is subtracted has its own node, which changes its sign.
    if isinstance(term, Reduce):
        return term.how
    if isinstance(term, Apply) and len(term.parts) == 1 and term.primitive.binding is None:
        name = NOTATION.style.function(term.primitive.symbol or term.primitive.name)
        return "" if term.primitive is ASTYPE else name
    if isinstance(term, Call):
        return NOTATION.style.function(term.name)
    return {Softmax: "softmax", Join: "concat"}.get(type(term), "")
