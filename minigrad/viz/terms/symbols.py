"""The small pieces of a formula, as plain text, as a picture's markup and as LaTeX."""

from __future__ import annotations

import html
import re
import unicodedata

RAISED = str.maketrans("0123456789()sT", "⁰¹²³⁴⁵⁶⁷⁸⁹⁽⁾ˢᵀ")


class Text:
    """The plain-text style. A user's text is escaped by `word` or `function` on its way in."""

    times, minus = " ⊙ ", "−"

    def word(self, word: str) -> str:
        """Write a name, with escape sequences for the characters that cannot be printed."""
        return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in word)

    def sign(self, sign: str) -> str:
        return self.word(sign)

    def function(self, name: str) -> str:
        return self.word(name)

    def lowered(self, base: str, subscript: str) -> str:
        return f"{base}_{{{subscript}}}" if re.search(r"\W", subscript) else f"{base}_{subscript}"

    def raised(self, base: str, exponent: str) -> str:
        if re.fullmatch(r"[23T]|\((\d+|s)\)", exponent):
            return base + exponent.translate(RAISED)
        return f"{base}^{exponent}"

    def brackets(self, inside: str, pair: str = "()") -> str:
        return f"{pair[0]}{inside}{pair[1]}"

    def fraction(self, above: str, below: str, is_atom: bool) -> str:
        return f"{above} / {below if is_atom else self.brackets(below)}"

    def numeral(self, value: float) -> str:
        return f"{value:.12g}".replace("inf", self.sign("∞")).replace("e-0", "e-")

    def beside(self, parts: list[str]) -> str:
        return " ".join(parts)


class Markup(Text):
    """The style of a picture's boxes, which are Graphviz HTML labels."""

    def word(self, word: str) -> str:
        shown = super().word(word)
        return html.escape(shown.replace("\\", "\\\\")) if shown.strip() else "&#160;"

    def lowered(self, base: str, subscript: str) -> str:
        return f"{base}<SUB>{subscript}</SUB>"

    def raised(self, base: str, exponent: str) -> str:
        if exponent in ("2", "3", "T") or "<" in exponent:  # Graphviz cannot nest such tags.
            return super().raised(base, exponent)
        return f"{base}<SUP>{exponent}</SUP>"

    def numeral(self, value: float) -> str:
        return super().numeral(float(f"{value:.6g}"))


GREEK = [
    "alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda",
    "mu", "nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega", "Gamma",
    "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Upsilon", "Phi", "Psi", "Omega",
]  # fmt: skip
SIGNS = {
    "∞": r"\infty", "≠": r"\neq", "≤": r"\leq", "≥": r"\geq", "∧": r"\wedge", "∨": r"\vee",
    "×": r"\times", "…": r"\ldots", "−": "-", "⟦": r"[\![", "⟧": r"]\!]", " ": r"\ ",
    "\\": r"\backslash", "^": r"\hat{\ }", "~": r"\sim", "'": r"\prime", "′": r"{}^{\prime}{}",
    "∂": r"\partial", "Σ": r"\textstyle\sum", "≈": r"\approx", "∈": r"\in",
    "ℓ": r"\ell", "ϕ": r"\phi", "ϵ": r"\epsilon", "ϑ": r"\vartheta", "µ": r"\mu", "∇": r"\nabla",
    **{each: f"\\{each}" for each in "#$%&_{}"},
    **{chr(ord("₀") + digit): f"{{{{}}_{digit}}}" for digit in range(10)},
}  # fmt: skip
# Unicode's form NFD splits ŷ into y and a mark for the hat. These are LaTeX's names for such marks.
ACCENTS = {
    "\u0300": "grave", "\u0301": "acute", "\u0302": "hat", "\u0303": "tilde", "\u0304": "bar",
    "\u0306": "breve", "\u0307": "dot", "\u0308": "ddot", "\u030c": "check", "\u20d7": "vec",
}  # fmt: skip


class Latex(Text):
    times, minus = r" \odot ", "-"

    def sign(self, sign: str) -> str:
        written = SIGNS.get(sign) or _greek(sign) or sign
        return f"{written} " if written[0] == "\\" and written[-1].isalpha() else written

    def word(self, word: str) -> str:
        if word in GREEK:
            return f"\\{word} "
        letters = without_accents(word).rstrip("′")
        is_short = len(letters) <= 2 and letters.isalnum()
        return self._spelt(word) if is_short else rf"\mathrm{{{self._spelt(word)}}}"

    def function(self, name: str) -> str:
        return self.word(name) if len(name) == 1 else rf"\mathrm{{{self._spelt(name)}}}"

    def _spelt(self, word: str) -> str:
        letters: list[str] = []
        for each in unicodedata.normalize("NFD", Text().word(word)):
            if each in ACCENTS and letters:
                letters[-1] = rf"\{ACCENTS[each]}{{{letters[-1]}}}"
            else:
                letters.append(self.sign(each))
        # Other scripts, such as Japanese, go into \text, with the letters that NFD split rejoined.
        written = unicodedata.normalize("NFC", "".join(letters))
        return re.sub(r"[^ -~]+", r"\\text{\g<0>}", written)

    def lowered(self, base: str, subscript: str) -> str:
        return f"{base}_{{{subscript}}}"

    def raised(self, base: str, exponent: str) -> str:
        base = f"{{{base}}}" if "^" in base and base.endswith("}") else base
        return base + (r"^{\top}" if exponent == "T" else f"^{{{exponent}}}")

    def brackets(self, inside: str, pair: str = "()") -> str:
        if r"\frac" in inside and pair != "⟦⟧":
            return rf"\left{pair[0]}{inside}\right{pair[1]}"
        return self.sign(pair[0]) + inside + self.sign(pair[1])

    def fraction(self, above: str, below: str, is_atom: bool) -> str:
        if below.isdigit():  # A mean's divisor goes in front, as a small fraction.
            first, *others = above.split(r"\, ")
            number, rest = (first, others) if first.isdigit() else ("1", [above])
            return self.beside([rf"\tfrac{{{number}}}{{{below}}}", *rest])
        return rf"\frac{{{above}}}{{{below}}}"

    def numeral(self, value: float) -> str:
        digits, _, exponent = super().numeral(value).partition("e")
        if not exponent:
            return digits
        return ("" if digits == "1" else rf"{digits} \cdot ") + f"10^{{{int(exponent)}}}"

    def beside(self, parts: list[str]) -> str:
        return r"\, ".join(parts)


def without_accents(text: str) -> str:
    """The characters that take up room on a line. The tilde of h̃ is a character that does not."""
    return "".join(each for each in text if not unicodedata.combining(each))


def _greek(character: str) -> str | None:
    """The LaTeX command for a Greek letter, if it has one."""
    found = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if not found:
        return None
    letter = found[2].replace("LAMDA", "LAMBDA")
    letter = letter.lower() if found[1] == "SMALL" else letter.title()
    return f"\\{letter}" if letter in GREEK else None
