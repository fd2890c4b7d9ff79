"""Terms as plain text, as a picture's labels, and as LaTeX."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Container

from ...autograd import ops
from ..model import labels
from .terms import SCALAR, Factors, Name, Term, factors_of, negative

CONDITION, SUM, PRODUCT, DOT, ATOM = range(5)  # how strongly each binds
ROW_LENGTH = 85  # a sum of this many characters of plain text fits across a typeset page


class Text:
    """The other notations change only its small pieces."""

    times, minus = " ⊙ ", "−"

    def write(self, term: Term, strength: int = CONDITION) -> str:
        written, own = getattr(self, f"_{term.kind}")(term, *term.parts)
        return written if own >= strength else self.brackets(written)

    # The pieces

    def word(self, word: str) -> str:
        return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in word)

    def sign(self, sign: str) -> str:
        return self.word(sign)

    def function(self, name: str) -> str:
        return self.word(name)

    def lowered(self, base: str, subscript: str) -> str:
        return (
            f"{base}_{{{subscript}}}" if re.search(r"[^\w]", subscript) else f"{base}_{subscript}"
        )

    def raised(self, base: str, exponent: str) -> str:
        return base + {"2": "²", "3": "³", "T": "ᵀ"}.get(exponent, f"^{exponent}")

    def brackets(self, inside: str, pair: str = "()") -> str:
        return f"{pair[0]}{inside}{pair[1]}"

    def fraction(self, above: str, below: str, is_atom: bool) -> str:
        return f"{above} / {below if is_atom else self.brackets(below)}"

    def numeral(self, value: float) -> str:
        return f"{value:.12g}".replace("inf", self.sign("∞")).replace("e-0", "e-")

    def beside(self, parts: list[str]) -> str:
        return " ".join(parts)

    def derivative(self, weight: Term) -> str:
        return f"∂L/∂{self.write(weight)}"

    def total(self, share: Term) -> str:
        return f"{self.lowered('Σ', 't')} {self.write(share, PRODUCT)}"

    def side(self, term: Term) -> str:
        """The right side of an equation."""
        return self.write(term, SUM)

    def time(self, offset: int) -> str:
        return f"t{'+' if offset > 0 else self.minus}{abs(offset)}" if offset else "t"

    def name(self, name: Name) -> str:
        time = "" if name.time is None else self.time(name.time)
        subscript = ",".join(filter(None, [name.tag and self.word(name.tag), time]))
        base = (self.sign("δ") if name.is_gradient else "") + self.word(name.base)
        return self.lowered(base, subscript) if subscript else base

    # Each kind of term, and how strongly it binds

    def _symbol(self, term: Term) -> tuple[str, int]:
        return self.name(term.detail), ATOM

    def _number(self, term: Term) -> tuple[str, int]:
        if term.detail < 0:
            return self.minus + self.numeral(-term.detail), SUM
        return self.numeral(term.detail), ATOM

    def _sum(self, term: Term, first: Term, *others: Term) -> tuple[str, int]:
        written = self.write(first, SUM)
        for each in others:
            is_negative = factors_of(each)[0] < 0
            written += f" {self.minus if is_negative else '+'} "
            written += self.write(negative(each) if is_negative else each, PRODUCT)
        return written, SUM

    def _product(self, term: Term, *_: Term) -> tuple[str, int]:
        coefficient, factors = factors_of(term)
        above = self._factors({x: n for x, n in factors.items() if n > 0}, abs(coefficient))
        below = {x: -n for x, n in factors.items() if n < 0}
        if below:
            above = self.fraction(above, self._factors(below, 1), len(below) == 1)
        if coefficient < 0:
            return self.minus + above, SUM
        return above, DOT if coefficient == 1 and len(factors) == 1 and not below else PRODUCT

    def _factors(self, factors: Factors, coefficient: float) -> str:
        """Numbers first, side by side; then the arrays, with ⊙ between them."""

        def written(factor: Term) -> str:
            is_alone = len(arrays) == 1 and factor in arrays and factors[factor] == 1
            inside = self.write(factor, DOT if is_alone else ATOM)
            return (
                inside
                if factors[factor] == 1
                else self.raised(inside, self.numeral(factors[factor]))
            )

        arrays = [each for each in factors if each.shape != SCALAR]
        scalars = sorted((x for x in factors if x not in arrays), key=lambda x: x.kind != "number")
        parts = [self.numeral(coefficient)] if coefficient != 1 or not factors else []
        parts += [*map(written, scalars), self.times.join(map(written, arrays))]
        return self.beside([*filter(None, parts)])

    def _dot(self, term: Term, left: Term, right: Term) -> tuple[str, int]:
        return self.beside([self.write(left, DOT), self.write(right, ATOM)]), DOT

    def _transpose(self, term: Term, part: Term) -> tuple[str, int]:
        return self.raised(self.write(part, ATOM), "T"), ATOM

    def _call(self, name: str, *arguments: Term) -> tuple[str, int]:
        return self.function(name) + self.brackets(", ".join(map(self.write, arguments))), ATOM

    def _apply(self, term: Term, *parts: Term) -> tuple[str, int]:
        primitive = term.detail
        if primitive is ops.power:
            return self.raised(self.write(parts[0], ATOM), self.write(parts[1], ATOM)), DOT
        if primitive.binding is None:
            return self._call(primitive.symbol or primitive.name, *parts)
        return f" {self.sign(primitive.symbol)} ".join(self.write(x, SUM) for x in parts), CONDITION

    def _function(self, term: Term, *parts: Term) -> tuple[str, int]:
        return self._call(term.detail[0], *parts)

    def _reduce(self, term: Term, part: Term) -> tuple[str, int]:
        how, axis = term.detail
        return self._call({None: "", 0: "col", 1: "row"}[axis] + how, part)

    def _slice(self, term: Term, part: Term) -> tuple[str, int]:
        axis, start, stop = term.detail
        return self.write(part, ATOM) + f"[{':, ' if axis else ''}{start}:{stop}]", ATOM

    def _concat(self, term: Term, *parts: Term) -> tuple[str, int]:
        return self.brackets(
            (", " if term.detail else "; ").join(map(self.write, parts)), "[]"
        ), ATOM

    def _repeat(self, term: Term, part: Term) -> tuple[str, int]:
        size = self.sign("×").join(str(each) for each in term.shape[: 1 + (term.shape[1] > 1)])
        if part.kind == "number" and not part.detail:
            return self.lowered("0", size), ATOM
        return self.function("repeat") + self.brackets(f"{self.write(part)}, {size}"), ATOM

    def _truth(self, term: Term, part: Term) -> tuple[str, int]:
        return self.brackets(self.write(part), "⟦⟧"), ATOM


class Label(Text):
    """For Graphviz. If given, only the symbols `timed` have their t, and `written` has the text
    for some terms."""

    def __init__(
        self, timed: Container[Term] | None = None, written: dict[Term, str] | None = None
    ) -> None:
        self.timed, self.written = timed, written or {}

    def write(self, term: Term, strength: int = CONDITION) -> str:
        return self.written[term] if term in self.written else super().write(term, strength)

    def _symbol(self, term: Term) -> tuple[str, int]:
        is_timed = self.timed is None or term in self.timed
        return self.name(term.detail if is_timed else term.detail._replace(time=None)), ATOM

    def word(self, word: str) -> str:
        return labels.text(word)

    def lowered(self, base: str, subscript: str) -> str:
        return f"{base}<SUB>{subscript}</SUB>"


class AtStep(Label):
    """With a step's number in place of t."""

    def __init__(self, steps: Container[int], step: int) -> None:
        super().__init__()
        self.steps, self.step = steps, step

    def time(self, offset: int) -> str:
        return str(self.step + offset) if self.step + offset in self.steps else "init"


GREEK = [
    "alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda",
    "mu", "nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega", "Gamma",
    "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Upsilon", "Phi", "Psi", "Omega",
]  # fmt: skip
SIGNS = {
    "∞": r"\infty", "≠": r"\neq", "≤": r"\leq", "≥": r"\geq", "∧": r"\wedge", "∨": r"\vee",
    "×": r"\times", "…": r"\ldots", "−": "-", "⟦": r"[\![", "⟧": r"]\!]", " ": r"\ ",
    "\\": r"\backslash", "^": r"\hat{\ }", "~": r"\sim", "'": r"\prime", "<": "<", ">": ">",
    **{each: f"\\{each}" for each in "#$%&_{}"},
}  # fmt: skip


class Latex(Text):
    times, minus = r" \odot ", "-"

    def sign(self, sign: str) -> str:
        greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(sign, ""))
        letter = greek and greek[2].replace("LAMDA", "LAMBDA")
        letter = greek and letter and (letter.lower() if greek[1] == "SMALL" else letter.title())
        written = f"\\{letter}" if letter in GREEK else SIGNS.get(sign, sign)
        return f"{written} " if written[0] == "\\" and written[-1].isalpha() else written

    def word(self, word: str) -> str:
        if word in GREEK:
            return f"\\{word} "
        written = "".join(map(self.sign, super().word(word)))
        return written if len(word) <= 2 and word.isalnum() else rf"\mathrm{{{written}}}"

    def function(self, name: str) -> str:
        return (
            self.word(name)
            if len(name) == 1
            else rf"\mathrm{{{''.join(map(self.sign, super().word(name)))}}}"
        )

    def lowered(self, base: str, subscript: str) -> str:
        return f"{base}_{{{subscript}}}"

    def raised(self, base: str, exponent: str) -> str:
        base = f"{{{base}}}" if re.search(r"\^\{[^{}]*\}$", base) else base
        return base + (r"^{\top}" if exponent == "T" else f"^{{{exponent}}}")

    def brackets(self, inside: str, pair: str = "()") -> str:
        if r"\frac" in inside and pair != "⟦⟧":
            return rf"\left{pair[0]}{inside}\right{pair[1]}"
        return self.sign(pair[0]) + inside + self.sign(pair[1])

    def fraction(self, above: str, below: str, is_atom: bool) -> str:
        return rf"\frac{{{above}}}{{{below}}}"

    def numeral(self, value: float) -> str:
        return re.sub(
            r"(?:^1|([\d.]+))e\+?(-?\d+)",
            lambda m: (m[1] + r" \cdot " if m[1] else "") + f"10^{{{m[2]}}}",
            super().numeral(value),
        )

    def beside(self, parts: list[str]) -> str:
        return r"\, ".join(parts)

    def side(self, term: Term) -> str:
        """A long sum goes on in the next row."""
        if term.kind != "sum":
            return super().side(term)
        rows: list[Term] = []
        for part in term.parts:
            longer = rows and term._replace(parts=(*rows[-1].parts, part))
            if longer and len(Text().write(longer)) <= ROW_LENGTH:
                rows[-1] = longer
            else:
                rows.append(term._replace(parts=(part,)))
        first, *others = map(self.write, rows)
        signed = (row if row.startswith(self.minus) else f"+ {row}" for row in others)
        return " \\\\\n&\\quad ".join([first, *signed])

    def derivative(self, weight: Term) -> str:
        return rf"\partial L / \partial {self.write(weight)}"

    def total(self, share: Term) -> str:
        return rf"\textstyle\sum_t {self.write(share, PRODUCT)}"
