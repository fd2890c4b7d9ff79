"""How things look in every view: fonts, colours, the title and the legend."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..diagram.labels import Label, Markup, norm_text, text, width

if TYPE_CHECKING:
    from graphviz import Digraph

FONT = "DejaVu Sans,Verdana,sans-serif"
INK, FAINT, BACKWARD, FRAME = "#3f4650", "#6b7280", "#c2410c", "#f4f5f7"
FILLS = {"input": "#d8e9f8", "weight": "#e9e4f4", "gate": "#fee391", "operation": "#fbd5d5"}
PLAIN, BORDER = "#e8eaed", "#b6bcc6"
CIRCUIT = "#eef5e6", "#9db884"  # the fill and the border of its frame
LOOKS = {  # of the kinds of box that have more than a fill
    "gap": {"fillcolor": "#ffffff", "style": "rounded,filled,dashed"},
    "cut": {"fillcolor": "#ffffff", "style": "rounded,filled,dashed"},
    "contribution": {"fillcolor": "white", "color": "white", "fontcolor": BACKWARD},
    "equation": {"fillcolor": "white", "color": "white", "style": "filled"},
    "name": {"shape": "none", "style": ""},
    "sign": {"shape": "circle", "style": "filled", "fillcolor": FILLS["operation"]},
    "junction": {"shape": "point", "fillcolor": INK},
}
# Lightness falls steadily along the ramp, so it reads the same without colour vision.
RAMP = [(255, 252, 214), (254, 227, 145), (254, 186, 85), (251, 140, 55), (238, 98, 50)]
SPECIAL = {  # norms that have no place on a log scale
    "0": {"fillcolor": "#ffffff", "color": "#0072b2", "penwidth": "2.5"},
    "inf": {"fillcolor": "#5b2a86", "fontcolor": "#ffffff"},
    "NaN": {"fillcolor": "#111111", "fontcolor": "#ffffff"},
}
ARROW_SIZE = "0.8"
ARROW = "#717884"  # as far from black as from white, so it shows on any slide


def sized(markup: Markup, size: int, colour: str | None = None) -> Markup:
    attribute = f' COLOR="{colour}"' if colour else ""
    return f'<FONT POINT-SIZE="{size}"{attribute}>{markup}</FONT>'


def table(lines: Iterable[Markup], padding: int = 1) -> Markup:
    """Stack lines as table rows, since after a line break subscripts run into the next line."""
    rows = "".join(f"<TR><TD>{line}</TD></TR>" for line in lines)
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="{padding}">{rows}</TABLE>'


def flush_left(markup: Markup, wide: float) -> Markup:
    cell = f'<TD ALIGN="LEFT" WIDTH="{wide:.0f}">{markup}</TD>'
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR>{cell}</TR></TABLE>'


def _plate(markup: Markup, padding: int) -> Markup:
    """Text on white, which can be read whatever lies behind the picture."""
    look = f'BORDER="0" CELLSPACING="0" CELLPADDING="{padding}" BGCOLOR="white"'
    return f"<TABLE {look}><TR><TD>{markup}</TD></TR></TABLE>"


def for_any_background(source: str) -> str:
    """Give the arrows' labels a white ground, if the DOT source sets a background."""
    if "bgcolor=" not in source:
        return source
    return re.sub(r"( -> .* \[label=<)(.*?>)>", lambda m: f"{m[1]}{_plate(m[2], 1)}>", source)


class Scale:
    """A log scale of colour between `ends`, or else between the powers of ten around the norms."""

    def __init__(self, labels: Iterable[Label], ends: tuple[float, float] | None = None) -> None:
        norms = [label.norm for label in labels if label.norm is not None]
        self.special = [name for name in SPECIAL if name in map(norm_text, norms)]
        self.powers = [math.log10(size) for size in norms if 0 < size < math.inf]
        if ends:
            self.low, self.high = math.log10(ends[0]), math.log10(ends[1])
        else:
            self.low = math.floor(min(self.powers, default=0))
            self.high = max(math.ceil(max(self.powers, default=0)), self.low + 1)

    def fraction(self, size: float) -> float:
        """Where a norm lies on the scale, from 0 to 1."""
        if not 0 < size < math.inf:
            return 0.0 if size == 0 else 1.0
        return min(max((math.log10(size) - self.low) / (self.high - self.low), 0), 1)

    def attributes(self, label: Label) -> dict[str, str]:
        """The colours and border of a label's box."""
        if label.norm is None:
            return LOOKS.get(label.kind) or {"fillcolor": FILLS.get(label.kind, PLAIN)}
        if special := SPECIAL.get(norm_text(label.norm)):
            return special
        return {"fillcolor": FILLS.get(label.kind) or _ramp(self.fraction(label.norm))}

    def legend(self, meaning: str) -> list[Markup]:
        """A colour bar, or nothing if no gradient is shown."""
        if not self.powers and not self.special:
            return []
        cells = [_words(meaning, FAINT)]
        if self.powers:
            cells.append(_words(_power(self.low)))
            cells += [(9, f'BGCOLOR="{_ramp(i / 15)}"', "") for i in range(16)]
            cells.append(_words(_power(self.high)))
        for name in self.special:
            look = {"color": INK, "fontcolor": INK} | SPECIAL[name]
            box = f'BORDER="2" COLOR="{look["color"]}" BGCOLOR="{look["fillcolor"]}"'
            cells += [(10, "", ""), (36, box, sized(name, 11, look["fontcolor"]))]
        row = "".join(f'<TD WIDTH="{size}" {more}>{words}</TD>' for size, more, words in cells)
        # Graphviz stretches a table to the width of the title, unless its size is fixed.
        fixed = f'FIXEDSIZE="TRUE" WIDTH="{sum(cell[0] for cell in cells)}" HEIGHT="22"'
        return [f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0" {fixed}><TR>{row}</TR></TABLE>']


def meaning(labels: Iterable[Label]) -> str:
    """What the colours stand for."""
    has_norms = any("‖" in line for label in labels for line in label.lines[-1:])
    return "‖δ‖: gradient norm" if has_norms else "δ: the gradient · colour: its size"


def _power(exponent: float) -> str:
    return f"1e{round(exponent):+03}" if exponent % 1 == 0 else f"{10**exponent:.3g}"


def _words(words: str, colour: str | None = None) -> tuple[int, str, Markup]:
    """A cell of the legend: its width, its other attributes and its text."""
    return round(width(text(words), 11)) + 12, "", sized(text(words), 11, colour)


def _ramp(fraction: float) -> str:
    stops = np.linspace(0, 1, len(RAMP))
    red, green, blue = (round(np.interp(fraction, stops, channel)) for channel in zip(*RAMP))
    return f"#{red:02x}{green:02x}{blue:02x}"


def page(view: str, titles: Sequence[str], legend: list[Markup], notes: list[Markup]) -> Digraph:
    """An empty graph under its heading."""
    from graphviz import Digraph

    heading = [sized(f"<B>{text(title)}</B>", 17) for title in titles]
    heading += [*legend, *(sized(note, 11, FAINT) for note in notes)]
    label = table([_plate(table(heading, 2), 6), "&#160;"] if heading else ["&#160;"], 0)
    graph = Digraph(view)
    graph.attr(label=f"<{label}>", labelloc="t", fontname=FONT, pad="0.25")
    graph.attr("node", label=r"\N", shape="box", style="rounded,filled", color=INK, fontname=FONT)
    graph.attr("node", fillcolor=PLAIN)
    graph.attr("edge", color=ARROW, penwidth="1.2", fontname=FONT, arrowsize=ARROW_SIZE)
    return graph
