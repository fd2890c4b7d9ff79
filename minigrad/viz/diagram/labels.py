"""What a box or an arrow says: text, symbols, shapes and norms."""

from __future__ import annotations

import html
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...runs.recording import norm
from ..formulas.stages import is_small as is_small
from ..terms.symbols import Markup as MarkupStyle

Markup = str  # part of a Graphviz HTML label. Users' text enters only through `text`.

TITLE_SIZE, DETAIL_SIZE, ARROW_TEXT_SIZE = 15, 10, 12  # of fonts, in points


text = MarkupStyle().word  # Escapes a string, so that Graphviz shows it as typed.


def shape_text(shape: Sequence[int]) -> str:
    """A vector's shape is in brackets, to tell it from a scalar's value."""
    return f"({shape[0]},)" if len(shape) == 1 else "×".join(map(str, shape)) or "scalar"


def number_text(number: float) -> str:
    """A number to three decimals, as in an exercise. A tiny or huge one has three digits."""
    if not math.isfinite(number):
        return str(number).replace("nan", "NaN").replace("-", "−")
    short = f"{number + 0:.3g}"  # Adding 0 turns -0.0 into 0.0.
    if 0.01 <= abs(number) < 1000 and not math.isclose(float(short), number, rel_tol=1e-7):
        short = f"{number:.3f}"
    return re.sub("^-", "−", short)


def numbers_text(array: np.ndarray) -> str:
    """All the numbers of a small array. Semicolons part the rows, which lie along the last axis."""
    rows = np.atleast_2d(array.squeeze())
    rows = rows.reshape(-1, rows.shape[-1])
    has_large = np.abs(rows).max() >= 0.01

    def show(number: float) -> str:
        if array.dtype.kind != "f":
            return str(int(number))
        if has_large and 0 < abs(number) < 0.01:  # Beside large numbers, it has three decimals too.
            return f"{round(number, 3) + 0:.3f}".replace("-", "−")
        return number_text(number)

    listed = "; ".join(", ".join(map(show, row)) for row in rows.tolist())
    return listed if array.size == 1 else f"[{listed}]"


def summary(value: np.ndarray) -> str:
    """A small array's numbers; or its shape, and whether it is finite."""
    if is_small(value):
        return numbers_text(value)
    flaw = ", has NaN" if np.isnan(value).any() else ", has inf" if np.isinf(value).any() else ""
    return shape_text(value.shape) + flaw


def sum_text(terms: Sequence[str]) -> str:
    """Terms with plus signs between them, or a minus sign before a negative one."""
    return " + ".join(terms).replace("+ −", "− ")


def norm_text(size: float) -> str:
    if math.isnan(size):
        return "NaN"
    return "0" if size == 0 else f"{size:.1e}"


def width(markup: Markup, size: float) -> float:
    """About how many points wide some text is, erring on the wide side."""

    def ems(character: str) -> float:
        is_wide = unicodedata.east_asian_width(character) in "WF"
        if is_wide or character in "WMmw@%⋯✂①②③④⑤⑥⑦⑧⑨⑩":
            return 1.0
        if character in " .,:iljtfr()‖":
            return 0.36
        return 0.76 if character.isupper() or character in "+−=×⊙^" else 0.66

    def plain(part: str) -> float:
        return sum(map(ems, html.unescape(re.sub("<.*?>", "", part))))

    subscripts = "".join(re.findall("<SU[BP]>(.*?)</SU[BP]>", markup))
    return size * (plain(markup) - 0.15 * plain(subscripts))


@dataclass(eq=False)
class Label:
    """What a box says. The gradient is worked out only if the picture is going to be drawn."""

    title: Markup
    details: Sequence[Markup] = ()
    gradient: Callable[[], np.ndarray] | None = None
    kind: str = "value"  # or a key of the looks in render/style.py
    value: np.ndarray | None = None
    parts: Sequence[np.ndarray] = ()  # of a state's gradient: from this step, and from later ones
    is_name: bool = False  # whether the title is a symbol, which " = 0.5" may follow
    font_size: int = TITLE_SIZE  # of the title
    gradient_symbol: Markup = "δ"  # a weight's is ∂L/∂W

    def bare(self) -> Label:
        """The title alone, as in a textbook's figure."""
        return replace(self, details=(), gradient=None, value=None, parts=())

    @property
    def size(self) -> tuple[float, float]:
        """The width and height of a box for it."""
        widths = [width(self.heading, self.font_size), *(width(x, DETAIL_SIZE) for x in self.lines)]
        raised = sum("<SUP>" in each for each in (self.heading, *self.lines))  # Those are taller.
        height = 2 * self.font_size + 13 * len(self.lines) + 4 * raised
        return max(44 if self.lines else 34, *widths) + 14, height

    @cached_property
    def norm(self) -> float | None:
        return norm(self.gradient()) if self.gradient else None

    @property
    def heading(self) -> Markup:
        if self.is_name and self.value is not None and self.value.size == 1:
            return f"{self.title} = {summary(self.value)}"
        return self.title

    @cached_property
    def lines(self) -> list[Markup]:
        """The lines under the heading. A small gradient has its numbers, with their signs."""
        lines = list(self.details)
        if self.value is not None and self.heading == self.title:
            lines.append(summary(self.value))
        if self.gradient:
            lines += self._gradient_lines(self.gradient())
        return lines

    def _gradient_lines(self, gradient: np.ndarray) -> list[Markup]:
        symbol = self.gradient_symbol
        if not is_small(gradient) or self.value is None:
            return [f"‖{symbol}‖ {norm_text(norm(gradient))}"]
        total = numbers_text(gradient)
        terms = [numbers_text(part) for part in self.parts if part.any()]
        if len(terms) < 2:
            return [f"δ {total}" if symbol == "δ" else f"{symbol} = {total}"]
        if gradient.size == 1:
            return [f"{symbol} {sum_text(terms)} = {total}"]
        # The part that comes from later steps is written on its arrow.
        return [f"{symbol} from this step {terms[0]}", f"{symbol} in all {total}"]


@dataclass(eq=False)
class ArrowLabel:
    """What an arrow says. A dashed one has only a gradient, and a solid one has none."""

    weights: Sequence[Label] = ()  # each with its symbol, and perhaps its value
    states: Markup = ""  # those that it carries, where the picture does not show that
    delay: Markup = ""  # the steps that it comes from, such as t − 1
    gradient: np.ndarray | None = None
    may_wrap: bool = False  # there is room for several lines

    @property
    def lines(self) -> list[Markup]:
        """The lines of text, without the delay."""
        if self.gradient is not None:
            gradient = self.gradient
            return [numbers_text(gradient) if is_small(gradient) else norm_text(norm(gradient))]
        words = [weight.heading for weight in self.weights]
        line = " · ".join(filter(None, [self.states, ", ".join(words)]))
        has_room = self.may_wrap and not self.delay  # A delay takes the second line.
        if has_room and len(words) > 1 and width(line, ARROW_TEXT_SIZE) > 60:
            half = (len(words) + 1) // 2
            return [", ".join(words[:half]), ", ".join(words[half:])]
        return [line] if line else []

    @property
    def width(self) -> float:
        size = ARROW_TEXT_SIZE if self.gradient is None else DETAIL_SIZE
        widest = max((width(line, size) for line in self.lines), default=0)
        delay = width(f" {self.delay}", DETAIL_SIZE) if self.delay else 0
        return max(widest, delay) if self.may_wrap else widest + delay
