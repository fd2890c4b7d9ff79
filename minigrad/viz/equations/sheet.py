"""`equations`: a cell's forward pass and its backpropagation through time, on one page."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...autograd import ops
from ...autograd.core import Node
from ...files import printable
from ...nn.cell import Cell
from ...nn.recurrent import Recurrent
from ..model.names import textbook
from .code import Code, index_text
from .derivation import Derivation
from .notation import Latex, Text
from .step import step_of_cell
from .terms import SCALAR, Term

Row = tuple[str, str]  # the two sides of an equation
Note = list[str | Term]


def equations(cell: Cell | Recurrent[Any]) -> Equations:
    """The equations of a cell, or of a layer's first one: forward, and back through time."""
    if isinstance(cell, Recurrent):
        cell = cell.cells[0]
    if not isinstance(cell, Cell):
        got = f"the class {cell.__name__}" if isinstance(cell, type) else type(cell).__name__
        raise TypeError(
            f"equations takes a cell or a recurrent layer, such as nn.LSTMCell(3, 8); got {got}."
        )
    return Equations(Derivation(step_of_cell(cell)))


class Equations:
    """`str()` is plain text, and a notebook shows them typeset."""

    def __init__(self, derivation: Derivation) -> None:
        self._derivation = derivation

    @property
    def code(self) -> str:
        """NumPy source that defines `bptt(parameters, xs, state, output_grads)`."""
        return Code(self._derivation).source()

    @property
    def latex(self) -> str:
        """An `align*` environment and then its notes, for a document that uses amsmath."""
        rows = " \\\\\n".join(self._latex_rows())
        notes = (
            "".join(x if isinstance(x, str) else f"${Latex().write(x)}$" for x in note)
            for note in self._notes()
        )
        table = f"{{\\allowdisplaybreaks\n\\begin{{align*}}\n{rows}\n\\end{{align*}}}}%"
        return "\n".join([table, *notes])

    def _repr_latex_(self) -> str:
        notes = (
            "&"
            + "".join(rf"\text{{{x}}}" if isinstance(x, str) else Latex().write(x) for x in note)
            for note in self._notes()
        )
        rows = " \\\\\n".join([*self._latex_rows(), *notes])
        return f"$$\\begin{{aligned}}\n{rows}\n\\end{{aligned}}$$"

    def __repr__(self) -> str:
        text = Text()
        parts = [text.word(self._derivation.step.title)]
        for heading, rows in self._sections(text):
            width = max(len(left) for left, _ in rows)
            parts.append("\n".join([heading, *(f"  {a:<{width}} = {b}" for a, b in rows)]))
        notes = (
            "".join(x if isinstance(x, str) else text.write(x) for x in each)
            for each in self._notes()
        )
        return printable("\n\n".join([*parts, "\n".join(notes)]))

    def _latex_rows(self) -> list[str]:
        latex, rows = Latex(), []
        for heading, its_rows in self._sections(latex):
            words, _, steps = heading.partition("t = ")
            steps = steps and "t = " + "".join(latex.sign(c) for c in steps if c != " ")
            rows.append(rf"&\textbf{{{words}}} {steps}")
            rows += [f"{left} &= {right}" for left, right in its_rows]
        return rows

    def _sections(self, notation: Text) -> Iterator[tuple[str, list[Row]]]:
        derivation, write = self._derivation, notation.write
        yield (
            "Forward, for t = 0, …, T − 1",
            [(write(a), notation.side(b)) for a, b in derivation.forward],
        )
        yield (
            "Backward, for t = T − 1, …, 0",
            [(write(a), notation.side(b)) for a, b in derivation.through_time()],
        )
        weights = defaultdict(list)  # two biases that are added have one gradient
        for weight, share in derivation.shares:
            weights[notation.total(share)].append(notation.derivative(weight))
        if weights:
            rows = [
                (first, " = ".join([*others, total])) for total, (first, *others) in weights.items()
            ]
            yield "Gradients of the weights", rows
        if blocks := list(self._blocks(notation)):
            yield "Parameters", blocks

    def _blocks(self, notation: Text) -> Iterator[Row]:
        """Which parameter each symbol stands for, where that is not its name."""
        columns, symbols = self._derivation.columns, self._derivation.symbols
        pieces: dict[Node, list[Node]] = defaultdict(list)
        for node in filter(columns.pieces.__contains__, symbols):
            pieces[columns.pieces[node].weight].append(node)
        for weight in filter(pieces.__contains__, columns.step.weights):
            name, nodes = columns.step.weights[weight][0], pieces[weight]
            sizes = [math.prod(map(len, columns.pieces[node].ranges)) for node in nodes]
            if len(nodes) == 1 and sizes == [weight.value.size]:
                if Text().write(symbols[nodes[0]]) != "_".join(textbook(name)):
                    yield notation.function(name), notation.write(symbols[nodes[0]])
            elif sum(sizes) == weight.value.size and weight.value.ndim <= 2:
                rows = itertools.groupby(nodes, lambda node: columns.pieces[node].ranges[0])
                listed = (", ".join(notation.write(symbols[x]) for x in row) for _, row in rows)
                yield notation.function(name), notation.brackets("; ".join(listed), "[]")
            else:
                for node in nodes:
                    key = index_text(columns.pieces[node].ranges, weight.value.shape)
                    yield notation.function(name) + key, notation.write(symbols[node])

    def _notes(self) -> Iterator[Note]:
        derivation, symbols = self._derivation, self._derivation.symbols
        lines = (
            derivation.forward + derivation.backward + derivation.handed_back + derivation.shares
        )
        terms = [each for line in lines for each in line.term.walk()]
        output = symbols[derivation.columns.output]
        gradient = output._replace(detail=output.detail._replace(is_gradient=True))
        outside = symbols[derivation.from_outside]
        yield [
            gradient,
            " is the loss's whole derivative by ",
            output,
            ", and ",
            outside,
            " is the part from outside the cell.",
        ]
        if derivation.handed_back:
            yield ["Terms of the next step are 0 at the last one."]
        if derivation.arguments:
            names, gates = (
                [Term("symbol", (1, 1), (), x) for x in each]
                for each in zip(*derivation.arguments.items())
            )
            verb = (
                " are the arguments of the functions that give "
                if names[1:]
                else " is the argument of the function that gives "
            )
            yield [*_listed(names), verb, *_listed(gates), "."]
        if constants := [symbols[node] for node in symbols if node in derivation.columns.constants]:
            yield ["Fixed, and not among the parameters: ", *_listed(constants), "."]
        numbers = [symbol for symbol, _ in derivation.forward if symbol.shape == SCALAR]
        if 0 < len(numbers) < len(derivation.forward):
            yield ["Single numbers: ", *_listed(numbers), "."]
        if any(each.kind == "truth" for each in terms):
            yield ["A condition in double brackets is 1 where it holds, and 0 elsewhere."]
        if any(each.kind == "apply" and each.detail is ops.WHERE for each in terms):
            yield ["where(condition, a, b) is a where the condition holds, and b elsewhere."]
        if any(each.kind == "apply" and each.detail is ops.detach for each in terms):
            yield ["No gradient passes detach."]
        if any(_meets_a_vector(each) for each in terms):
            yield ["A column or a row that meets a matrix is repeated to fill it."]
        if derivation.step.has_dropout:
            yield ["Dropout is left out, as after eval()."]


def _meets_a_vector(term: Term) -> bool:
    is_elementwise = term.kind in ("sum", "product", "apply") and 1 not in term.shape
    return is_elementwise and any(each.shape.count(1) == 1 for each in term.parts)


def _listed(terms: list[Term]) -> Note:
    return [part for term in terms for part in (", ", term)][1:]
