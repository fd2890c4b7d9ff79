"""The lines of a model's forward pass, with one for each value whose gradient will be shown."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

from ...autograd import ops
from ..formulas.inlining import (
    Extraction,
    in_order,
    is_activation,
    is_long,
    name_all,
    needed,
    with_gates,
    worth_writing,
    written_out,
)
from ..formulas.lines import Lines, uniform_number
from ..formulas.variables import Variables
from ..terms.algebra import add, factors_of, is_applied, multiply, product, summands, total
from ..terms.indices import TIME, Subscript
from ..terms.terms import (
    Call,
    Line,
    Name,
    Number,
    Real,
    Reduce,
    Symbol,
    Term,
    Unwritable,
    Variable,
    find_batch,
)

MOST_OPERATIONS = 3000  # in one step, or in all the steps that are unlike each other


class Forward:
    """The forward lines. A cell keeps every state and gate, and its made-up loss gets no L_t."""

    def __init__(self, variables: Variables, is_cell: bool, joins_starts: bool) -> None:
        self.variables, self.names = variables, variables.names
        self.loss = variables.of[variables.timeline.recording.root]
        self.arguments: dict[Variable, Variable] = {}  # maps each a_f to its gate f
        lines = self._from_the_graph(is_cell, joins_starts)
        if not is_cell:
            lines = [each for line in lines for each in self._with_outputs(line)]
        lines = with_gates(lines)
        states = [each for each in variables.all if each.kind == "state"]
        self._after_runs = {x.variable for x in lines} - {x.variable for x in needed(lines, states)}
        self._name_outputs(lines)
        lines = name_all(lines, self.names)
        self.lines = [each for line in lines for each in self._with_argument(line)]
        find_batch(self.lines)

    def shown(self, backward: list[Line]) -> list[Line]:
        """The lines to print. A gate's argument is inlined, unless the backward pass reads it."""
        hidden = self.arguments.keys() - {x for line in backward for x in line.term.variables}
        definitions = {line.variable: [line] for line in self.lines if line.variable in hidden}
        return [written_out(x, definitions) for x in self.lines if x.variable not in hidden]

    def _from_the_graph(self, is_cell: bool, joins_starts: bool) -> list[Line]:
        variables = self.variables
        computed = [each for each in variables.all if not variables.is_given(each)]
        writer = Lines(variables, expands=True, joins_starts=joins_starts)
        lines = writer.of({x: x.steps for x in computed}, MOST_OPERATIONS)
        if len(lines) >= MOST_OPERATIONS:
            raise Unwritable(
                f"it takes over {MOST_OPERATIONS:,} different operations. If it has a loop over "
                "bare tensors, put the body under `with mg.timestep(t):`"
            )
        roots = [self.loss, *(variables.in_runs.values() if is_cell else ())]
        lines = worth_writing(lines, roots)

        # An initial state needs no symbol of its own: h_{−1} = 0 says it all.
        starts = {line.variable: [line] for line in lines if line.variable.kind == "initial"}
        for start in (x for x in variables.all if x.kind == "initial" and x not in computed):
            if not is_cell and (number := uniform_number(start.piece.value)):
                starts[start] = [Line(start, (0,), number)]
        lines = needed([written_out(line, starts) for line in lines], roots)
        for term in (each for line in lines for each in line.term.walk()):
            if isinstance(term, Call):
                raise Unwritable(f"they have no notation for its use of {term.name}")
        return in_order(lines)

    def _with_outputs(self, line: Line) -> list[Line]:
        """Split the loss into Σ_t L_t, and give an activation in it, such as softmax, a line."""
        if line.variable is not self.loss and line.variable.name != Name("L"):
            return [line]
        lines = _with_step_losses(line) if line.variable is self.loss else [line]
        for step_loss in lines[:-1]:
            step_loss.variable.name = self.names.unique(Name("L"))

        def is_output(term: Term) -> bool:
            return is_activation(term) and not is_applied(term, ops.exp)

        extraction = Extraction()
        return [new for each in lines for new in extraction.from_line(each, is_output)]

    def _name_outputs(self, lines: list[Line]) -> None:
        """A nameless activation after the runs is y, and its argument is v."""
        for line in lines:
            if line.variable in self._after_runs and is_activation(line.term):
                line.variable.name = line.variable.name or self.names.fresh("ypq")
                argument = line.term.parts[0]
                if isinstance(argument, Symbol) and argument.variable in self._after_runs:
                    argument.variable.name = argument.variable.name or self.names.fresh("vuq")

    def _with_argument(self, line: Line) -> list[Line]:
        """Give an activation's long argument a line, so that it has a gradient: δa_f or δv."""
        gate, activation = line.variable, line.term.opened()
        if not (is_activation(activation) and is_long(activation.parts[0]) and gate.name):
            return [line]
        # A softmax binds an index of its own. The argument's line uses the gate's index instead.
        along = [at.plain(index.size) for at, index in zip(activation.subscripts, activation.binds)]
        own = [index for index in along if index and index not in activation.parts[0].free]
        if own != along:
            return [line]
        extraction = Extraction()
        term = activation.parts[0].substituted(dict(zip(activation.binds, map(Subscript.of, own))))
        symbol = extraction.symbol_for(term, line.steps)
        symbol = symbol.substituted(dict(zip(own, map(Subscript.of, activation.binds))))
        (argument,) = extraction.lines.values()
        if gate in self._after_runs:
            argument.variable.name = self.names.fresh("vuq")
        else:
            earlier = (each.name.base for each in self.arguments if each.name)
            letter, tag = next(earlier, self.names.letter("auzα")), gate.name.base + gate.name.tag
            argument.variable.name = self.names.unique(Name(letter, tag, gate.name.layer))
            self.arguments[argument.variable] = gate
        return [argument, replace(line, term=replace(activation, parts=(symbol,)).closed())]


def _with_step_losses(line: Line) -> list[Line]:
    """A line L_t for each sum over steps in the loss, and then the loss's own."""
    extraction, terms = Extraction(), []
    for summand in summands(line.term):
        coefficient, factors = factors_of(summand)
        whole = product(1, factors).opened()
        is_over_steps = isinstance(whole, Reduce) and whole.binds[0].is_time
        if is_over_steps and not isinstance(whole.parts[0], Symbol):
            (index,), (body,) = whole.binds, whole.parts
            # Only the divisor of a mean stays outside; a sign or a half goes into L_t.
            is_mean = isinstance(coefficient, Fraction) and coefficient.denominator > 2
            outside: Real = max(coefficient, -coefficient) if is_mean else 1
            body = body.substituted({index: Subscript.of(TIME)})
            body = multiply(Number(coefficient / outside), body)
            symbol = extraction.symbol_for(body, tuple(index.positions))
            summand = total([index], symbol.substituted({TIME: Subscript.of(index)}))
            summand = multiply(Number(outside), summand)
        terms.append(summand)
    return [*extraction.lines.values(), replace(line, term=add(*terms))]
