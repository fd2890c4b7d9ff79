"""What a box says: text, symbols, shapes and norms."""

from __future__ import annotations

import html
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...runs.recording import norm

Markup = str  # part of a Graphviz HTML label. Users' text enters only through `text`.


def text(plain: str) -> Markup:
    """Text that Graphviz shows as typed. Characters that cannot be shown are spelt out."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in plain)
    return html.escape(shown.replace("\\", "\\\\")) if shown.strip() else "&#160;"


def symbol(name: str, subscript: object = None) -> Markup:
    return text(name) + ("" if subscript is None else f"<SUB>{text(str(subscript))}</SUB>")


def shape_text(shape: Sequence[int]) -> str:
    """A vector's shape is in brackets, to tell it from a scalar's value."""
    return f"({shape[0]},)" if len(shape) == 1 else "×".join(map(str, shape)) or "scalar"


def summary(value: np.ndarray) -> str:
    """A scalar's value; or an array's shape, and whether it is finite."""
    if not value.ndim:
        return f"{value.item():.4g}".replace("nan", "NaN")
    flaw = ", has NaN" if np.isnan(value).any() else ", has inf" if np.isinf(value).any() else ""
    return shape_text(value.shape) + flaw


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

    subscripts = "".join(re.findall("<SUB>(.*?)</SUB>", markup))
    return size * (plain(markup) - 0.15 * plain(subscripts))


@dataclass(eq=False)
class Label:
    """What a box says. The gradient is worked out only if the picture is going to be drawn."""

    title: Markup
    details: Sequence[Markup] = ()
    gradient: Callable[[], np.ndarray] | None = None
    kind: str = "value"  # or a key of FILLS

    @cached_property
    def norm(self) -> float | None:
        return norm(self.gradient()) if self.gradient else None

    @cached_property
    def lines(self) -> list[Markup]:
        """The lines under the title. A scalar's gradient keeps its sign."""
        lines = list(self.details)
        if self.gradient and self.norm is not None:
            gradient = self.gradient()
            signed = not gradient.ndim and not math.isnan(self.norm)
            lines.append(f"∇ {gradient:.4g}" if signed else f"‖∇‖ {norm_text(self.norm)}")
        return lines
