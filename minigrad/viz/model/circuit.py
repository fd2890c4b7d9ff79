"""One step as a circuit: a box for each gate, and a small round node for what joins them."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..equations.derivation import Derivation
from ..equations.notation import Label
from ..equations.terms import SCALAR, Term, factors_of, negative
from .labels import Markup

HOLE = "•"  # in an operation, stands for what an arrow brings


@dataclass(eq=False)
class Part:
    kind: str  # "input", "before", "after", "gate", "operation" or "junction"
    text: Markup
    sources: list[Part] = field(default_factory=list)
    symbol: Term | None = None  # of the line that it is part of


class Circuit:
    def __init__(self, derivation: Derivation) -> None:
        columns, symbols = derivation.columns, derivation.symbols
        self.parts: list[Part] = []  # each after its sources
        self._of: dict[Term, Part] = {}
        self._short, timed = Label(timed=()), Label()
        self._states = {symbols[node] for node in columns.after.values()}
        self._old = {symbols[node] for node in columns.before.values()}
        used = {each for _, term in derivation.forward for each in term.symbols()}
        for kind, nodes in [("before", columns.before), ("input", columns.inputs)]:
            for symbol in filter(used.__contains__, map(symbols.__getitem__, nodes.values())):
                self._of[symbol] = self._add(Part(kind, timed.write(symbol), symbol=symbol))

        ends = {}
        for self._line, term in derivation.forward:
            if self._line in self._states or self._line == symbols[columns.output]:
                self._of[self._line] = self._wired(term)
                ends[self._line] = Part(
                    "after", timed.write(self._line), [self._of[self._line]], self._line
                )
            else:
                self._of[self._line] = self._gate(
                    term, f"<B>{self._short.write(self._line)}</B> = "
                )
        self.parts += ends.values()
        self._bundle()
        paths = [
            self._path(self._of[symbols[columns.before[name]]], ends[symbols[node]])
            for name, node in columns.after.items()
            if name in columns.before and symbols[columns.before[name]] in self._of
        ]
        # The state's line: the way from an old state to its new one that passes the fewest gates.
        self.line = min(filter(None, paths), key=_cost, default=[])

    def _add(self, part: Part) -> Part:
        self.parts.append(part)
        return part

    def _gate(self, term: Term, name: Markup = "") -> Part:
        sources = dict.fromkeys(self._of[each] for each in term.symbols() if each in self._of)
        return self._add(
            Part("gate", name + self._notation(term).write(term), [*sources], self._line)
        )

    def _varies(self, term: Term) -> bool:
        return any(each in self._of for each in term.symbols())

    def _is_dense(self, term: Term) -> bool:
        """Whether it is weights times values, with what is added to that."""
        if term.kind == "sum":
            varying = [each for each in term.parts if self._varies(each)]
            return all(map(self._is_dense, varying))
        is_product = term.kind == "dot" or (term.kind == "product" and term.shape == (1, 1))
        has_weight = any(x.symbols() and not self._varies(x) for x in term.parts)
        return (is_product and has_weight) or (
            term.kind == "function" and self._is_dense(term.parts[0])
        )

    def _wired(self, term: Term) -> Part:
        """The part that gives a term of a state's line."""
        if term not in self._of:
            is_activation = term.kind in ("apply", "function") and len(term.parts) == 1
            if not self._varies(term) or self._is_dense(term.parts[0] if is_activation else term):
                self._of[term] = self._gate(term)
            elif term.kind in ("transpose", "truth"):
                self._of[term] = self._wired(term.parts[0])
            else:
                self._of[term] = self._operation(term)
        return self._of[term]

    def _operation(self, term: Term) -> Part:
        """What does not vary, such as the 1 of 1 − z, is written in the node."""
        if term.kind == "sum":  # all that weights add goes into one box
            dense = [each for each in term.parts if not self._varies(each) or self._is_dense(each)]
            if any(map(self._varies, dense)) and dense[1:]:
                others = [each for each in term.parts if each not in dense]
                term = term._replace(parts=(*others, term._replace(parts=tuple(dense))))
        parts = [each for each in term.parts if self._varies(each)]
        text = _sign(term) if len(parts) == len(term.parts) else ""
        parts = [negative(x) if term.kind == "sum" and factors_of(x)[0] < 0 else x for x in parts]
        parts = [each.parts[0] if each.kind == "transpose" else each for each in parts]
        nameless = [each for each in parts if each.kind != "symbol"]
        if not text and len(nameless) > 1:  # a reader could not tell which arrow is which
            return self._gate(term)
        text = text or self._notation(term, dict.fromkeys(nameless, HOLE)).write(term)
        sources = list(dict.fromkeys(map(self._wired, parts)))
        return self._add(Part("operation", text, sources, self._line))

    def _notation(self, term: Term, written: dict[Term, Markup] | None = None) -> Label:
        """Beside a new state, the states have their t."""
        is_clear = self._states.isdisjoint(term.symbols())
        return Label(() if is_clear else self._states | self._old, written)

    def _bundle(self) -> None:
        """Values that several gates all read go to them through one point."""
        gates = [part for part in self.parts if part.kind == "gate"]
        given = [part for part in self.parts if part.kind in ("before", "input")]
        readers = {part: [gate for gate in gates if part in gate.sources] for part in given}
        shared = [part for part in given if len(readers[part]) > 1]
        common = [gate for gate in gates if all(part in gate.sources for part in shared)]
        if len(shared) > 1 and len(common) > 1:
            junction = Part("junction", "", shared)
            self.parts.insert(len(given), junction)
            for gate in common:
                gate.sources = [junction, *(each for each in gate.sources if each not in shared)]

    def _path(self, start: Part, end: Part) -> list[Part]:
        best = {start: [start]}
        for part in self.parts:
            if ways := [best[each] for each in part.sources if each in best]:
                best[part] = [*min(ways, key=_cost), part]
        return best.get(end, [])


def _cost(path: list[Part]) -> tuple[int, int]:
    return sum(part.kind in ("gate", "junction") for part in path), len(path)


def _sign(term: Term) -> Markup:
    """The bare sign or name of an operation, where that says it all."""
    if term.kind == "product" and term.detail == (1, (1,) * len(term.parts)):
        return "⊙" if all(each.shape != SCALAR for each in term.parts) else "×"
    if term.kind == "sum" and all(factors_of(each)[0] > 0 for each in term.parts):
        return "+"
    is_call = term.kind in ("apply", "function") and len(term.parts) == 1
    return Label(written={term.parts[0]: ""}).write(term).removesuffix("()") if is_call else ""
