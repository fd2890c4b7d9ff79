"""The table under a small model: each step's share of each weight's gradient."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from ..model.captions import MOST_WEIGHTS, Captions
from ..model.labels import Markup, is_small, numbers_text, width
from ..model.outline import Box
from ..model.shares import HEADING, ShareFormulas, shares_in
from ..render import style
from .grid import Grid, dimensions, position

if TYPE_CHECKING:
    from graphviz import Digraph

SIZE, ROW_HEIGHT = 12, 21


class ShareTable:
    def __init__(self, captions: Captions) -> None:
        self.rows: dict[Markup, dict[int, Markup]] = {}  # each entry by its column
        self.headings: dict[Markup, Markup] = {}
        self.names: dict[tuple[Markup, int], str] = {}
        self.widths: dict[int, float] = defaultdict(float)
        self.notes: list[Markup] = []
        outline = captions.outline
        if outline.stages.are_small and captions.recording.has_gradients and not outline.is_folded:
            formulas = ShareFormulas(captions)
            shares = shares_in(outline, captions.symbols)
            small = [x for x, by_box in shares.items() if is_small(next(iter(by_box.values())))]
            for weight in small[:MOST_WEIGHTS]:
                self._add(weight, shares[weight], formulas)
            self.notes = formulas.notes() if self.rows else []
            if self.rows and len(shares) > len(self.rows):
                self.notes.append(f"the table has {len(self.rows)} of the {len(shares)} weights")

    def _add(self, weight: Markup, shares: dict[Box, np.ndarray], formulas: ShareFormulas) -> None:
        self.headings[weight] = f"∂L/∂{weight} = {numbers_text(np.sum([*shares.values()], 0))} ="
        self.rows[weight], self.names[weight, HEADING] = {}, f"share{len(self.names)}"
        for number, column in enumerate(sorted({box.column for box in shares})):
            boxes = [box for box in shares if box.column == column]
            entry = numbers_text(np.sum([shares[box] for box in boxes], 0))
            if formula := len(boxes) == 1 and formulas.of(weight, boxes[0]):
                entry = f"({formula} = {entry})"
            entry = f"+ {entry}".replace("+ −", "− ") if number else entry
            self.rows[weight][column] = entry
            self.names[weight, column] = f"share{len(self.names)}"
            self.widths[column] = max(self.widths[column], width(entry, SIZE) - 10)

    def paint(self, graph: Digraph, grid: Grid) -> None:
        def put(name: str, entry: Markup, x: float, y: float) -> None:
            label, size = style.sized(entry, SIZE, style.BACKWARD), (width(entry, SIZE) + 8, 20)
            look = {"color": "white", "fillcolor": "white", **dimensions(*size)}
            graph.node(name, f"<{label}>", pos=position((x, y)), **look)

        for number, (weight, entries) in enumerate(self.rows.items()):
            first, y = min(self.widths), -46 - ROW_HEIGHT * number
            right = grid.x[first] - self.widths[first] / 2 - 20
            heading = self.headings[weight]
            put(self.names[weight, HEADING], heading, right - width(heading, SIZE) / 2, y)
            for column, entry in entries.items():
                put(self.names[weight, column], entry, grid.x[column], y)
