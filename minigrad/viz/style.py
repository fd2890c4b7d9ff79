"""How things look in every view: text, numbers, colours, the title and the legend."""

from __future__ import annotations

import html
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from .recording import norm

if TYPE_CHECKING:
    from graphviz import Digraph

Markup = str  # part of a Graphviz HTML label. Users' text enters only through `text`.

FONT = "DejaVu Sans,Verdana,sans-serif"
INK, FAINT, BACKWARD, FRAME = "#3f4650", "#6b7280", "#c2410c", "#f4f5f7"
FILLS = {"input": "#d8e9f8", "weight": "#e9e4f4", "cut": "#ffffff", "gap": "#ffffff"}
PLAIN, BORDER = "#e8eaed", "#b6bcc6"
# Lightness falls steadily along the ramp, so it reads the same without colour vision.
RAMP = [(255, 252, 214), (254, 227, 145), (254, 186, 85), (251, 140, 55), (238, 98, 50)]
SPECIAL = {  # norms that have no place on a log scale
    "0": {"fillcolor": "#ffffff", "color": "#0072b2", "penwidth": "2.5"},
    "inf": {"fillcolor": "#5b2a86", "fontcolor": "#ffffff"},
    "NaN": {"fillcolor": "#111111", "fontcolor": "#ffffff"},
}
TITLE_SIZE, DETAIL_SIZE = 15, 10
ARROW_SIZE = "0.8"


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
    """A scalar's value, or an array's shape."""
    return shape_text(value.shape) if value.ndim else f"{value.item():.4g}"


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
    details: Sequence[str] = ()
    gradient: Callable[[], np.ndarray] | None = None
    kind: str = "value"  # or a key of FILLS

    @cached_property
    def norm(self) -> float | None:
        return norm(self.gradient()) if self.gradient else None

    @cached_property
    def lines(self) -> list[Markup]:
        """The lines under the title. A scalar's gradient keeps its sign."""
        lines = [text(detail) for detail in self.details]
        if self.gradient and self.norm is not None:
            gradient = self.gradient()
            signed = not gradient.ndim and not math.isnan(self.norm)
            lines.append(f"∇ {gradient:.4g}" if signed else f"‖∇‖ {norm_text(self.norm)}")
        return lines

    def size(self, size: int = TITLE_SIZE) -> tuple[float, float]:
        """The width and height of a box for this label."""
        widths = [width(self.title, size), *(width(line, DETAIL_SIZE) for line in self.lines)]
        return max(44, *widths) + 14, 2 * size + 13 * len(self.lines)

    def markup(self, size: int = TITLE_SIZE) -> Markup:
        return table([sized(self.title, size), *(sized(each, DETAIL_SIZE) for each in self.lines)])


def sized(markup: Markup, size: int, colour: str | None = None) -> Markup:
    attribute = f' COLOR="{colour}"' if colour else ""
    return f'<FONT POINT-SIZE="{size}"{attribute}>{markup}</FONT>'


def table(lines: Iterable[Markup], padding: int = 1) -> Markup:
    """Lines as table rows: after a line break, Graphviz lets subscripts run into the next line."""
    rows = "".join(f"<TR><TD>{line}</TD></TR>" for line in lines)
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="{padding}">{rows}</TABLE>'


class Scale:
    """A log scale of colour that spans whole powers of ten around some labels' norms."""

    def __init__(self, labels: Iterable[Label]) -> None:
        norms = [label.norm for label in labels if label.norm is not None]
        self.special = [name for name in SPECIAL if name in map(norm_text, norms)]
        self.powers = [math.log10(size) for size in norms if 0 < size < math.inf]
        self.low = math.floor(min(self.powers, default=0))
        self.high = max(math.ceil(max(self.powers, default=0)), self.low + 1)

    def fraction(self, size: float) -> float:
        if not 0 < size < math.inf:
            return 0.0 if size == 0 else 1.0
        return (math.log10(size) - self.low) / (self.high - self.low)

    def attributes(self, label: Label) -> dict[str, str]:
        """The colours and border of a label's box."""
        if label.norm is None:
            dashed = {"style": "rounded,filled,dashed"} if label.kind in ("gap", "cut") else {}
            return {"fillcolor": FILLS.get(label.kind, PLAIN), **dashed}
        if special := SPECIAL.get(norm_text(label.norm)):
            return special
        return {"fillcolor": FILLS.get(label.kind) or _ramp(self.fraction(label.norm))}

    def legend(self, meaning: str) -> list[Markup]:
        """A colour bar, or nothing if no gradient is shown."""
        if not self.powers and not self.special:
            return []
        cells = [f"<TD>{sized(text(meaning), 11, FAINT)}&#160;&#160;</TD>"]
        if self.powers:
            cells.append(f"<TD>{sized(f'1e{self.low:+03} ', 11)}</TD>")
            cells += [f'<TD WIDTH="9" BGCOLOR="{_ramp(i / 15)}"></TD>' for i in range(16)]
            cells.append(f"<TD>{sized(f' 1e{self.high:+03}', 11)}</TD>")
        for name in self.special:
            look = {"color": INK, "fontcolor": INK} | SPECIAL[name]
            cells.append(
                f'<TD WIDTH="10"></TD><TD WIDTH="32" BORDER="2" COLOR="{look["color"]}" '
                f'BGCOLOR="{look["fillcolor"]}">{sized(name, 11, look["fontcolor"])}</TD>'
            )
        row = "".join(cells)
        return [f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="2"><TR>{row}</TR></TABLE>']


def _ramp(fraction: float) -> str:
    stops = np.linspace(0, 1, len(RAMP))
    red, green, blue = (round(np.interp(fraction, stops, channel)) for channel in zip(*RAMP))
    return f"#{red:02x}{green:02x}{blue:02x}"


def page(view: str, titles: Sequence[str], legend: list[Markup], notes: list[Markup]) -> Digraph:
    """An empty graph under its heading."""
    from graphviz import Digraph

    heading = [sized(f"<B>{text(title)}</B>", 17) for title in titles]
    heading += [*legend, *(sized(note, 11, FAINT) for note in notes), "&#160;"]
    graph = Digraph(view)
    graph.attr(label=f"<{table(heading, 2)}>", labelloc="t", fontname=FONT, pad="0.25")
    graph.attr("node", shape="box", style="rounded,filled", color=INK, fontname=FONT)
    graph.attr("edge", color=INK, fontname=FONT, arrowsize=ARROW_SIZE)
    return graph


def fix_positions(graph: Digraph) -> None:
    """Have Graphviz only paint: it keeps the positions and sizes given, and the order of nodes."""
    graph.attr(layout="nop2", outputorder="nodesfirst")
    graph.attr("node", fixedsize="true", margin="0")
