"""Each box's share of each weight's gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ...autograd.core import Gradients, Node, pull_back, sweep
from ...runs.loops import Loop
from ...runs.recording import Recording
from ..equations.derivation import Derivation, Line
from ..equations.notation import AtStep, Label
from ..equations.step import Unwritable, step_of_loop
from ..equations.terms import Name, Term
from .captions import Captions
from .labels import Markup
from .outline import Outline, Slot

HEADING = -2  # in the table of shares, the column of the weights' names

AnyBox = TypeVar("AnyBox", bound=Hashable)
Shares = dict[Markup, dict[AnyBox, np.ndarray]]  # by the weight's symbol, then by the box


@np.errstate(all="ignore")
def shares_of(
    recording: Recording,
    weights: dict[Node, list[Node]],
    symbols: dict[Node, Markup],
    parts: Callable[[Node], Iterable[tuple[AnyBox, np.ndarray | bool]]],
) -> Shares[AnyBox]:
    """`weights` also has what is made of them alone. `parts` gives the boxes that stand for an
    operation, each with a mask of its elements."""
    users = [x for x in recording.order if x not in weights and weights.keys() & x.inputs]
    recording.focus_on(users)
    seeds: dict[AnyBox, Gradients] = defaultdict(dict)
    for user in filter(recording.shows_gradient, users):
        for box, mask in parts(user):
            pull_back(user, np.where(mask, recording.gradient(user), 0), weights, seeds[box])
    leaves = [node for node in weights if not node.inputs and node in symbols]
    shares: Shares[AnyBox] = {symbols[leaf]: {} for leaf in leaves}
    for box, each in seeds.items():
        for leaf, share in sweep(list(weights), each, set(leaves), wanted=weights).items():
            shares[symbols[leaf]][box] = shares[symbols[leaf]].get(box, 0) + share
    return {symbol: by_box for symbol, by_box in shares.items() if by_box}


def shares_in(outline: Outline, symbols: dict[Node, Markup]) -> Shares[Slot]:
    timeline = outline.timeline

    def parts(user: Node) -> Iterable[tuple[Slot, np.ndarray | bool]]:
        node, when = user, timeline.when(user)
        while node in timeline.readers and node not in outline.slots_of:  # on to the next box
            readers = timeline.readers[node]
            node = next((x for x in readers if x in outline.stages.in_cell), readers[0])
        left = np.ones(np.shape(when), bool)
        *others, last = outline.slots_of.get(node) or outline.slots[-1:]
        for box in others:
            mask = np.isin(when, box.moments)
            left &= ~mask
            yield box, mask
        yield last, left

    return shares_of(timeline.recording, outline.stages.weights, symbols, parts)


class ShareFormulas:
    """How a step's share of a single number's gradient comes about, such as δu₁ h₀."""

    def __init__(self, captions: Captions) -> None:
        self._shares: dict[tuple[Loop, Markup], Term] = {}
        self._lines: dict[tuple[Loop, Term], Term] = {}
        self._meanings: dict[Name, Markup] = {}
        self._forward: list[Line] = []
        self._used: dict[tuple[Loop, Term], None] = {}
        for loop in (each for each in captions.timeline.loops if len(each.states) == 1):
            with suppress(Unwritable):
                self._read(loop, Derivation(step_of_loop(loop)), captions)

    def _read(self, loop: Loop, derivation: Derivation, captions: Captions) -> None:
        shares, symbols = dict(derivation.shares), derivation.symbols
        for node, (weight, _) in derivation.columns.pieces.items():
            term = shares.get(symbols[node]) if node in symbols else None
            if term and weight.value.size == 1 and len(term.symbols()) <= 2:
                self._shares[loop, captions.symbols.get(weight, "")] = term
        for argument, gate in derivation.arguments.items():
            self._meanings[argument] = (
                f"{Label().name(argument)} is what goes into {Label().name(gate)}'s activation"
            )
        self._forward += derivation.forward if len(captions.timeline.loops) == 1 else []
        self._lines |= {(loop, symbol): term for symbol, term in derivation.backward[1:]}

    def of(self, weight: Markup, box: Slot) -> Markup:
        cell = box.row.cell
        if not cell or len(box.steps) != 1 or (cell.loop, weight) not in self._shares:
            return ""
        term = self._shares[cell.loop, weight]
        self._used |= {(cell.loop, symbol): None for symbol in term.symbols()}
        return AtStep(cell.loop.steps, box.steps[0]).write(term)

    def notes(self) -> list[Markup]:
        """A short cell's equations, and the gradients that formulas use and no box shows."""
        write = Label().write
        lines = [f"{write(x[1])} = {write(self._lines[x])}" for x in self._used if x in self._lines]
        forward = [f"{write(symbol)} = {write(term)}" for symbol, term in self._forward]
        used = dict.fromkeys(
            symbol.detail._replace(is_gradient=False, time=None) for _, symbol in self._used
        )
        meaning = ["δ is a gradient", *(self._meanings[x] for x in used if x in self._meanings)]
        lines += [", and ".join(meaning)] if lines else []
        return [*(forward if len(forward) < 5 else []), *dict.fromkeys(lines)]
