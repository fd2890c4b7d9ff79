"""One step as a circuit: a box for each gate, and a small round node for what joins them."""

from __future__ import annotations

from ..equations.derivation import Derivation
from ..equations.notation import Label
from ..equations.terms import SCALAR, Term, factors_of, negative
from .labels import Markup
from .parts import Part

HOLE = "•"  # in an operation, stands for what an arrow brings


class Circuit:
    def __init__(self, derivation: Derivation) -> None:
        columns, symbols = derivation.columns, derivation.symbols
        self.parts: list[Part] = []  # each after its sources
        self.symbols: dict[Part, Term] = {}  # of the line that each is part of
        self._of: dict[Term, Part] = {}
        self._short, timed = Label(timed=()), Label()
        self._states = {symbols[node] for node in columns.after.values()}
        self._old = {symbols[node] for node in columns.before.values()}
        used = {each for _, term in derivation.forward for each in term.symbols()}
        states = {symbols[x]: name for name, x in [*columns.before.items(), *columns.after.items()]}
        for node in [*columns.before.values(), *columns.inputs.values()]:
            self._line = symbol = symbols[node]
            if symbol in used:
                part = Part("before" if symbol in states else "input", timed.write(symbol))
                part.state, self._of[symbol] = states.get(symbol), self._add(part)

        for self._line, term in derivation.forward:
            line, name = self._line, timed.write(self._line)
            if line in self._states or line == symbols[columns.output]:
                self._of[line] = self._wired(term)
                self._add(Part("after", name, [self._of[line]], state=states.get(line)))
            else:
                self._of[line] = self._gate(term, name)
        self.equations = [" = ".join(map(timed.write, line)) for line in derivation.forward]
        self.form = tuple(" = ".join(map(self._short.write, line)) for line in derivation.forward)

    def _add(self, part: Part) -> Part:
        self.parts.append(part)
        self.symbols[part] = self._line
        return part

    def _gate(self, term: Term, name: Markup = "") -> Part:
        sources = dict.fromkeys(self._of[each] for each in term.symbols() if each in self._of)
        text = _sign(term) if term.kind in ("apply", "function") else ""
        text = text or ("linear" if self._is_dense(term) else self._notation(term).write(term))
        return self._add(Part("gate", text, [*sources], name))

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
        return self._add(Part("operation", text, sources))

    def _notation(self, term: Term, written: dict[Term, Markup] | None = None) -> Label:
        """Beside a new state, the states have their t."""
        is_clear = self._states.isdisjoint(term.symbols())
        return Label(() if is_clear else self._states | self._old, written)


def _sign(term: Term) -> Markup:
    """The bare sign or name of an operation, where that says it all."""
    if term.kind == "product" and term.detail == (1, (1,) * len(term.parts)):
        return "⊙" if all(each.shape != SCALAR for each in term.parts) else "×"
    if term.kind == "sum" and all(factors_of(each)[0] > 0 for each in term.parts):
        return "+"
    is_call = term.kind in ("apply", "function") and len(term.parts) == 1
    return Label(written={term.parts[0]: ""}).write(term).removesuffix("()") if is_call else ""
