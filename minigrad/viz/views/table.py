"""The table under a small model: each step's contribution to each weight's gradient."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ..diagram.abridging import abridge
from ..diagram.captions import MOST_WEIGHTS, Captions
from ..diagram.contributions import ContributionFormulas, contributions_in
from ..diagram.diagram import Box, Value
from ..diagram.labels import Label, Markup, is_small, numbers_text, width
from ..diagram.outline import End, Slot

FONT_SIZE, ROW_HEIGHT = 12, 21
HEADING = -2  # the column that has each weight's name and total


class ContributionTable:
    """Its entries are known before the grid is, since the columns must be wide enough for them."""

    def __init__(self, captions: Captions) -> None:
        self.entries: dict[tuple[Markup, int], Markup] = {}  # by the weight's symbol and the column
        self.widths: dict[float, float] = defaultdict(float)
        self.notes: list[Markup] = []
        self.values: dict[tuple[Markup, int], list[Value]] = {}  # the weight, at an entry's steps
        self.outline = outline = captions.outline
        self.weights = {symbol: node for node, symbol in captions.symbols.items()}
        if outline.stages.are_small and captions.recording.has_gradients and not outline.is_folded:
            formulas = ContributionFormulas(outline)
            contributions = contributions_in(outline, captions.symbols)
            small = [symbol for symbol in contributions if is_small(self.weights[symbol].value)]
            listed = abridge(small, MOST_WEIGHTS)
            for weight in listed:
                self._add(weight, contributions[weight], formulas)
            self.notes = formulas.notes() if listed else []
            if 0 < len(listed) < len(contributions):
                self.notes.append(
                    f"the table has {len(listed)} of the {len(contributions)} weights"
                )

    def _add(
        self, weight: Markup, contributions: dict[Slot, np.ndarray], formulas: ContributionFormulas
    ) -> None:
        total = numbers_text(np.sum([*contributions.values()], 0))
        self.entries[weight, HEADING] = f"∂L/∂{weight} = {total} ="
        self.values[weight, HEADING] = [Value(self.weights[weight], None)]
        for number, column in enumerate(sorted({slot.column for slot in contributions})):
            slots = [slot for slot in contributions if slot.column == column]
            entry = numbers_text(np.sum([contributions[slot] for slot in slots], 0))
            if formula := len(slots) == 1 and formulas.of(weight, slots[0]):
                entry = f"({formula} = {entry})"
            entry = f"+ {entry}".replace("+ −", "− ") if number else entry
            self.entries[weight, column] = entry
            places = [x.place for slot in slots for x in self.outline.values(End(slot))]
            self.values[weight, column] = [Value(self.weights[weight], at) for at in places]
            self.widths[column] = max(self.widths[column], width(entry, FONT_SIZE) - 10)

    def boxes(self, column_x: dict[float, float]) -> list[Box]:
        """A row for each weight under the grid, with its total to the left of the first column."""
        boxes, y = [], -25
        for number, ((weight, column), entry) in enumerate(self.entries.items()):
            wide = width(entry, FONT_SIZE)
            if column == HEADING:
                first = min(self.widths)
                x, y = column_x[first] - self.widths[first] / 2 - 20 - wide / 2, y - ROW_HEIGHT
            else:
                x = column_x[column]
            label = Label(entry, kind="contribution", font_size=FONT_SIZE)
            values = self.values[weight, column]
            boxes.append(Box(f"share{number}", label, (x, y), (wide + 8, 20), values))
        return boxes
