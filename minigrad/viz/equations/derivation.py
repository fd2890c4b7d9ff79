"""The lines of a step's equations. The backward ones are the engine's own rules, written down."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

from ...autograd import ops
from ...autograd.core import Gradients, Node, mode, pull_back, reaching, unbroadcast
from ...autograd.setting import Setting
from ...autograd.tensor import Tensor
from ...tracing.ir import Type
from .algebra import Algebra
from .columns import columns_of
from .matrices import is_number
from .step import Step, Unwritable
from .symbols import Symbols
from .terms import Name, Term, add, filled, later, length

# How long a nameless result may be and still be written out wherever it is used, forward and
# backward; and how long, if it is used only once.
SHORT, SHORT_GRADIENT, LONG = 5, 3, 24


class Line(NamedTuple):
    symbol: Term
    term: Term


class Derivation:
    """With `backward=False` it has only `forward`, for any step, with every function left whole.

    A nameless value has the same symbol either way.
    """

    def __init__(self, step: Step, backward: bool = True) -> None:
        self.step, self.columns = step, columns_of(step)
        columns = self.columns
        self.symbols = Symbols(columns)
        self.whole = {  # the functions that are not spelt out
            node
            for node, (_, (argument, *others)) in columns.calls.items()
            if not backward
            or (node in columns.guarded and not others and argument.value.shape[1] == 1)
        }
        self.gradients: dict[Node, Node] = {}  # from the last value to the first
        self.arguments: dict[Name, Name] = {}  # of the gates' activations, each with its gate
        self._futures: dict[Node, Node] = {}  # what each old state's gradient is to the step before
        self._counts, self._known = Counter[bool](), dict[Node, Name]()  # of nameless values
        if backward:
            self._differentiate()
        else:
            with suppress(Unwritable):
                self._agree_with(Derivation(step))
        algebra, symbols, gradients = self._choose_lines(), self.symbols, self.gradients

        def line(symbol: Node, node: Node) -> Line:
            return Line(symbols[symbol], filled(algebra.definition(node), node.value.shape))

        self.forward = [line(x, x) for x in columns.order if x.inputs and x in symbols]
        values = sorted(gradients, key=lambda node: (not node.inputs, node.serial))
        computed = [gradients[node] for node in values if gradients[node] in symbols]
        self.backward = _as_needed([line(node, node) for node in computed])
        # What the step before is sent, and this step's shares of the weights' gradients.
        self.handed_back = [line(future, gradients[old]) for old, future in self._futures.items()]
        self.shares = [
            line(x, gradients[x]) for x in symbols if x in columns.pieces and x in gradients
        ]

    def through_time(self) -> list[Line]:
        """The backward lines, with what the next step sends back written out."""
        sent = {symbol: later(term, -self.step.delay) for symbol, term in self.handed_back}

        def spelt(term: Term) -> Term:
            parts = tuple(map(spelt, term.parts))
            return sent.get(term) or (
                add(*parts) if term.kind == "sum" else term._replace(parts=parts)
            )

        return [Line(symbol, spelt(term)) for symbol, term in self.backward]

    def _agree_with(self, full: Derivation) -> None:
        pairs = zip(self.columns.order, full.columns.order, strict=True)
        self._known = {
            own: full.symbols[same].detail for own, same in pairs if same in full.symbols
        }
        self._counts = full._counts

    def _differentiate(self) -> None:
        columns, symbols = self.columns, self.symbols
        for node in filter(columns.obstacles.__contains__, columns.order):
            raise Unwritable(
                f"{self.step.title} {columns.obstacles[node]} for each sequence. Equations are "
                "written with numbers, vectors and matrices, and minigrad's elementwise "
                "operations, products, sums, slices and concatenations. Write the cell with "
                'those, or see it with mg.draw(cell) and mg.draw(loss, view="ops").'
            )
        output = columns.output
        self.from_outside = self._given(
            output, symbols.fresh(symbols.letter("egη"))._replace(time=0)
        )
        while True:  # a state has a future if some gradient reaches it through the step
            self._sweep(output)
            reached = [(name, x) for name, x in columns.before.items() if x in self.gradients]
            new = [
                (name, old)
                for name, old in reached
                if old not in self._futures and name in columns.after
            ]
            if not new:
                break
            for _, old in new:
                name = symbols[old].detail
                future = name._replace(
                    tag=f"{name.tag}_next".lstrip("_"), time=None, is_gradient=True
                )
                self._futures[old] = self._given(old, future)
        for node, gradient in self.gradients.items():
            if node in symbols and (node.inputs or node in columns.inputs.values()):
                symbols.put(gradient, symbols[node].detail._replace(time=0, is_gradient=True))

    def _given(self, like: Node, name: Name) -> Node:
        node = Node(Type(like.value.shape, like.value.dtype))
        self.symbols.put(node, name)
        return node

    def _sweep(self, output: Node) -> None:
        """The engine's reverse sweep, but that each share is worked out by itself."""
        columns, self.gradients = self.columns, {}
        targets = [*columns.pieces, *columns.inputs.values(), *columns.before.values()]
        wanted = reaching((x for x in targets if x.value.dtype.kind == "f"), columns.order)
        shares: dict[Node, list[Tensor]] = defaultdict(list)
        for name, old in columns.before.items():
            if old in self._futures:
                shares[columns.after[name]].append(Tensor.of(self._futures[old]))
        with Setting(mode, "tracer", columns.make):
            for node in reversed(columns.order):
                own = [Tensor.of(self.from_outside)] * (node is output) + shares[node][::-1]
                if own:
                    total = functools.reduce(ops.add, own).node
                    value = Type(node.value.shape, node.value.dtype)
                    self.gradients[node] = Node(value, ops.identity, (total,))
                    found: Gradients = {}
                    if node.inputs:
                        pull_back(node, Tensor.of(self.gradients[node]), wanted, found, True)
                    for operand, share in found.items():
                        shares[operand].append(unbroadcast(share, operand))

    def _choose_lines(self) -> Algebra:
        """Give a line to each nameless result that is long and is used more than once."""
        columns, symbols, gradients = self.columns, self.symbols, self.gradients
        hidden = {x for x, result in columns.inside.items() if result in self.whole} - {*self.whole}
        values = [x for x in columns.order if x.inputs and x not in symbols and x not in hidden]
        values = list(filter(self._may_have_a_line, values))
        # Of a function and its argument, it is the function that gets the line.
        limits = {node: SHORT for node in values if not self._function_of(node)}
        limits |= {x: 0 for x in limits if symbols.readers[x][0].primitive is ops.INDEX}
        for node in filter(gradients.__contains__, reversed(values)):
            limits[gradients[node]] = SHORT_GRADIENT
        chosen = self._worth_a_line(limits)

        letters = {False: symbols.letter("vuwqp"), True: symbols.letter("smkλ")}
        argument = symbols.letter("auzα")
        has_arrays = any(node.value.size > 1 for node in values)
        functions = {x: self._function_of(x) for x in values if gradients.get(x) in chosen}
        gates = {x: f for x, f in functions.items() if f and (f in symbols or f in chosen)}
        for node in (x for x in values if (x in chosen or x in functions) and x not in gates):
            is_scalar = has_arrays and node.value.size == 1
            if node in self._known:
                symbols.put(node, self._known[node])
            else:
                self._counts[is_scalar] += 1
                symbols.name(node, letters[is_scalar], str(self._counts[is_scalar]))
        for node in functions:
            if node in gates:
                gate = symbols[gates[node]].detail
                name = symbols.fresh(argument, gate.base + gate.tag)
                self.arguments[name] = gate._replace(time=None)
            else:
                name = symbols[node].detail
            symbols.put(gradients[node], name._replace(time=0, is_gradient=True))
        return Algebra(columns, symbols, self.whole)

    def _may_have_a_line(self, node: Node) -> bool:
        """A condition, a row and the sum within a mean read better where they are used."""
        (rows, columns), reader = node.value.shape, self.symbols.readers[node][0]
        is_divided = reader.primitive is ops.divide and is_number(reader.inputs[1])
        is_in_mean = node.primitive is ops.SUM and is_divided
        return not (node.value.dtype == bool or rows == 1 < columns or is_in_mean)

    def _function_of(self, node: Node) -> Node | None:
        """The function of one argument, such as tanh, that alone reads a value."""
        inside = self.columns.inside
        readers = {
            inside[x] if inside.get(x) in self.whole else x for x in self.symbols.readers[node]
        }
        reader = readers.pop()
        is_unary = len(reader.inputs) == 1 and reader.primitive and reader.primitive.elementwise
        is_whole = reader in self.whole and len(self.columns.calls[reader][1]) == 1
        return reader if not readers and (is_unary or is_whole) else None

    def _worth_a_line(self, limits: dict[Node, int]) -> set[Node]:
        """Try a line for each node above its limit, and drop those that turn out to be needless."""
        ends = [gradient for node, gradient in self.gradients.items() if not node.inputs]
        while True:
            trial, lengths = dict(self.symbols), {}
            algebra = Algebra(self.columns, trial, self.whole)
            for node, limit in limits.items():
                if (size := length(algebra.definition(node))) > limit:
                    lengths[node] = size
                    trial[node] = Term("symbol", node.value.shape, (), Name(str(node.serial), "?"))
            lines = {node for node in trial if node.inputs}.union(ends)
            uses = Counter(each for node in lines for each in algebra.definition(node).symbols())
            needless = [x for x in lengths if uses[trial[x]] < (2 if lengths[x] <= LONG else 1)]
            if not needless:
                return set(lengths)
            limits = {node: limit for node, limit in limits.items() if node not in needless}


def _as_needed(lines: list[Line]) -> list[Line]:
    """The lines in their order, but that each comes after those that it uses."""
    definitions, found = dict(lines), dict[Term, Term]()

    def put(symbol: Term) -> None:
        if symbol in definitions and symbol not in found:
            for each in definitions[symbol].symbols():
                put(each)
            found[symbol] = definitions[symbol]

    for symbol in definitions:
        put(symbol)
    return [Line(*each) for each in found.items()]
