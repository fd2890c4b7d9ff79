"""A derivation as NumPy source, with one statement for each line."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from ..formulas.pieces import array_shape, long_axes
from ..terms.algebra import ZERO, add, summands
from ..terms.code import Code, shape_text
from ..terms.indices import LOSS_STEP, TIME, Subscript
from ..terms.terms import During, Line, Symbol, Term, Variable
from .derivation import Derivation
from .schedule import Section, by_steps

FOR_A_CELL = '''def bptt(parameters, xs, state, output_grads):
    """The gradient of each parameter, by name, for one sequence.

    `parameters` is the cell's state_dict(), `xs` is (T, inputs), and `state` is a tuple of arrays
    to start from. `output_grads[t]` is the loss's derivative by the output at step t.
    """
    T = len(xs)'''
FOR_A_LOSS = '''def bptt(given):
    """Each line's numbers, by name. What has steps is a dict by step.

    `given` has the weights and the data by name, as `equations.values` does.
    """'''


class Program:
    def __init__(self, derivation: Derivation, rows: bool) -> None:
        self.derivation, self.sample = derivation, derivation.sample
        self.code = Code(rows, derivation.length)
        self.name = self.code.name
        for variable in derivation.variables.all:  # Users' own names get the first choice.
            self.name(variable)
        self.blocks = {x: x.of for x in derivation.given if x.kind == "weight" and x.of}
        self.given = list(dict.fromkeys(self.blocks.get(x, x) for x in derivation.given))
        made_up = derivation.loss if self.sample else None
        self.results = {
            self.key(line.variable): line.variable
            for line in derivation.lines
            if line.variable is not made_up
        }

    def key(self, variable: Variable) -> str:
        """A variable's key in `values`. A truncated gradient there is the sum over all losses."""
        return self.name(variable).removesuffix("_s" if variable.is_per_loss else "")

    def source(self, returns_locals: bool = False) -> str:
        """With `returns_locals`, `bptt` gives all its variables, not only the lines' results."""
        derivation, name = self.derivation, self.name
        timed = [each for each in self.results.values() if each.is_timed and not each.is_per_loss]
        body = [f"T = {derivation.length}"] if derivation.length and not self.sample else []
        body += map(self._loading, self.given)
        body += [f"{name(x)} = {name(whole)}{self._slice(x)}" for x, whole in self.blocks.items()]
        body += ["", "# Forward. Each value is kept for each step."]
        body += [f"{name(each)} = {{}}" for each in timed if each.kind != "gradient"]
        body += self._sections(derivation.forward)
        body += ["", "# Backward"]
        body += [f"{name(each)} = {{}}" for each in timed if each.kind == "gradient"]
        if derivation.truncated_loop:
            body += self._truncated(derivation.truncated_loop)
        else:
            body += self._sections([*derivation.backward, derivation.weights])
        ending = self._gradients_by_key() if self.sample else self._everything()
        body += ["", *(["return locals()"] if returns_locals else ending)]

        head = FOR_A_CELL if self.sample else FOR_A_LOSS
        function = "\n".join([head, *(line.rstrip() for line in _indented(body))])
        imports = "import numpy as np"
        if derivation.truncated_loop:
            imports = f"from collections import defaultdict\n\n{imports}"
        return "\n\n\n".join([imports, *self.code.functions.values(), function]) + "\n"

    # What is given

    def _loading(self, variable: Variable) -> str:
        """The statement that gets a weight or some data, without its axes of size 1."""
        name, node, sample = self.name(variable), variable.piece.node, self.sample
        source, shape = f'given["{name}"]', array_shape(variable.piece)
        if sample and node in sample.parameters:
            source = f"parameters[{_quoted(sample.parameters[node][0])}]"
        elif sample and variable.kind == "initial":
            states = [sample.timeline.loops[0].initial.get(each) for each in sample.state_names]
            source, shape = f"state[{states.index(node)}]", shape[1:]
        elif sample and variable.is_timed:
            source, shape = "output_grads" if node is sample.output_grads else "xs", shape[1:]
        elif sample:
            listed = re.sub("inf|nan", r"np.\g<0>", repr(variable.piece.value.tolist()))
            return f"{name} = np.array({listed})"
        if shape != variable.shape:
            steps = [-1] if variable.is_timed else []
            source = f"np.reshape({source}, {shape_text([*steps, *variable.shape])})"
        return f"{name} = {source}"

    def _slice(self, block: Variable) -> str:
        """The index that takes a block from its whole weight."""
        (node, at), whole = block.piece, self.blocks[block]
        symbol = Symbol(whole, subscripts=(Subscript(), *long_axes(at, node.value.shape)))
        return self.code.write(symbol, block.indices).removeprefix(self.name(whole))

    # The lines

    def _sections(self, sections: Iterable[Section], steps: str | None = None) -> list[str]:
        """The statements of some sections. If `steps` is given, the loops run over that."""
        statements = []
        for section in sections:
            lines = [line for line in section.lines if self.key(line.variable) in self.results]
            if section.direction:
                every = tuple(sorted(section.steps))
                over = steps or self.code.steps(every)
                over = over if section.direction > 0 else f"reversed({over})"
                statements.append(f"for t in {over}:")
                statements += _indented(each for x in lines for each in self._in_loop(x, every))
            else:
                statements += [self._assignment(x, x.term, step=x.steps[0]) for x in lines]
        return statements

    def _in_loop(self, line: Line, every: tuple[int, ...]) -> list[str]:
        """The summands that count only at some steps are added under an `if`."""
        groups: dict[tuple[int, ...], list[Term]] = {line.steps: []}
        for steps, term in by_steps(line):
            groups.setdefault(steps, []).append(term)
        statements = []
        for steps, terms in groups.items():
            so_far = [] if steps == line.steps else [line.variable.symbol]
            statement = self._assignment(line, add(*so_far, *terms))
            if steps == every:
                statements.append(statement)
            else:
                statements += [f"if {self._condition(steps, every)}:", *_indented([statement])]
        return statements

    def _condition(self, steps: tuple[int, ...], every: tuple[int, ...]) -> str:
        if len(steps) > 1 and steps == every[: len(steps)]:
            return f"t < {self.code.step(steps[-1], 1)}"
        if len(steps) > 1 and steps == every[-len(steps) :]:
            return f"t >= {self.code.step(steps[0])}"
        return self.code.write(During(steps), [])

    def _assignment(self, line: Line, term: Term, step: int | None = None) -> str:
        at, indices = {} if step is None else {TIME: Subscript(step)}, line.variable.indices
        left = self.code.write(line.variable.symbol.substituted(at), indices)
        return f"{left} = {self.code.whole(term.substituted(at), indices)}"

    def _truncated(self, loop: Section) -> list[str]:
        """The backward loop runs once for the error of each step s, over that step's window."""
        derivation, name, key = self.derivation, self.name, self.key
        sections = [*derivation.backward, derivation.weights]
        lines = [line for section in sections for line in section.lines]
        per_loss = dict.fromkeys(line.variable for line in lines if line.variable.is_per_loss)
        sums = {line: own for line in lines if (own := _over_losses(line.term)[0]) != ZERO}
        late = {line.variable for line in sums}  # These are known only after the loop over s.
        for line in lines:
            if not late.isdisjoint(line.term.variables):
                late.add(line.variable)

        def only(is_kept: Callable[[Variable], bool]) -> list[Section]:
            kept = ([x for x in section.lines if is_kept(x.variable)] for section in sections)
            return [Section(x.direction, own) for x, own in zip(sections, kept) if own]

        def zeros(variable: Variable) -> str:
            return self.code.whole(ZERO, variable.indices)

        s, tau = self.code.other_step, derivation.truncate or 0
        first, end = self.code.step(min(loop.steps)), self.code.step(max(loop.steps), 1)
        earliest, stop = f"max({s} - {tau}, {first})", f"min({s} + {tau + 1}, {end})"
        window = f"{earliest}, {s} + 1" if loop.direction < 0 else f"{s}, {stop}"
        body = [f"window = range({window})"]
        body += [f"{name(each)} = defaultdict(lambda: {zeros(each)})" for each in per_loss]
        body += self._sections(only(per_loss.__contains__), steps="window")
        body += [self._assignment(x, add(x.variable.symbol, term)) for x, term in sums.items()]
        body += ["for t in window:", *_indented(f"{key(x)}[t] += {name(x)}[t]" for x in per_loss)]

        statements = self._sections(only(lambda each: each not in per_loss and each not in late))
        statements += [self._assignment(line, ZERO) for line in sums]
        statements += [f"{key(each)} = defaultdict(lambda: {zeros(each)})" for each in per_loss]
        statements += [f"for {s} in {self.code.steps(sorted(loop.steps))}:", *_indented(body)]
        for line in (each for each in lines if each.variable in late):
            if (rest := _over_losses(line.term)[1]) != ZERO:
                so_far = [line.variable.symbol] if line in sums else []
                statements.append(self._assignment(line, add(*so_far, rest)))
        return statements

    # What it returns

    def _gradients_by_key(self) -> list[str]:
        assert self.sample
        keys = ", ".join(_quoted(key) for each in self.sample.parameters.values() for key in each)
        statements = [f"grads = {{name: np.zeros(parameters[name].shape) for name in [{keys}]}}"]
        for gradient in (line.variable for line in self.derivation.weights.lines):
            node = gradient.piece.node
            part = self._slice(gradient.of) if gradient.of in self.blocks else "[...]"
            part = f".squeeze(){part}" if 1 in node.value.shape else part
            for key in self.sample.parameters[node]:
                statements.append(f"grads[{_quoted(key)}]{part} = {self.name(gradient)}")
        return [*statements, "return grads"]

    def _everything(self) -> list[str]:
        return ["return {", *_indented(f'"{key}": {key},' for key in self.results), "}"]


def _over_losses(term: Term) -> tuple[Term, Term]:
    """Split a term into the body of its sum over s, and the rest."""
    inside = [each.parts[0] for each in summands(term) if each.binds == (LOSS_STEP,)]
    return add(*inside), add(*(each for each in summands(term) if each.binds != (LOSS_STEP,)))


def _indented(statements: Iterable[str]) -> list[str]:
    return [f"    {each}" for each in statements]


def _quoted(name: str) -> str:
    return f'"{name}"' if re.fullmatch(r"[\w.]+", name) else repr(name)
