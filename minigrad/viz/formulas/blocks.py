"""A symbol for each gate's block of a packed weight: W_hf for rows 8 to 15 of W_hh."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from ..terms.indices import Subscript
from ..terms.terms import Line, Symbol, Variable
from .names import Names
from .pieces import Piece

Ranges = tuple[range, ...]  # one for each axis of the weight


def with_blocks(lines: list[Line], names: Names) -> list[Line]:
    """Split each weight that the lines use only in blocks that do not overlap."""
    users: dict[Variable, dict[Ranges | None, Variable]] = defaultdict(dict)
    for line in lines:
        for symbol in (each for each in line.term.symbols() if each.variable.kind == "weight"):
            users[symbol.variable].setdefault(_ranges(symbol), line.variable)
    blocks: dict[tuple[Variable, Ranges | None], Variable] = {}
    for weight, gates in users.items():
        used = sorted(filter(None, gates), key=lambda ranges: [each.start for each in ranges])
        overlaps = any(all(map(_overlap, a, b)) for a, b in itertools.combinations(used, 2))
        if len(used) == len(gates) > 1 and not overlaps:
            for ranges, tag in zip(used, _tags([gates[each] for each in used])):
                blocks[weight, ranges] = _block(weight, ranges, tag, names)

    def change(symbol: Symbol) -> Symbol:
        block = blocks.get((symbol.variable, _ranges(symbol)))
        axes = (each.scaled(1, -each.start) for each in symbol.axes if each.strides)
        return Symbol(block, subscripts=(symbol.step, *axes)) if block else symbol

    return [replace(line, term=line.term.with_symbols(change)) for line in lines]


def _ranges(symbol: Symbol) -> Ranges | None:
    """The range that a symbol takes along each axis, or None if one is not a plain slice."""
    found = []
    for each in symbol.axes:
        is_slice = [(stride, index.is_time) for index, stride in each.strides] == [(1, False)]
        if each.strides and not is_slice:
            return None
        found.append(range(each.start, each.start + (each.indices[0].size if is_slice else 1)))
    return tuple(found)


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _tags(gates: list[Variable]) -> list[str]:
    """The gates' letters, if those tell the blocks apart, and else numbers."""
    letters = [gate.name.base for gate in gates if gate.name and not gate.name.tag]
    return letters if len(set(letters)) == len(gates) else [str(n + 1) for n in range(len(gates))]


def _block(weight: Variable, ranges: Ranges, gate: str, names: Names) -> Variable:
    assert weight.name
    first, *others = weight.name.tag.split(",")
    # PyTorch's manual calls the forget gate's blocks of W_ih and W_hh W_if and W_hf.
    tags = [first[0] + gate, *others] if first in ("ih", "hh") else [first, *others, gate]
    name = names.unique(weight.name._replace(tag=",".join(filter(None, tags))))
    shape = tuple(len(each) for each in ranges if len(each) > 1)
    block = Variable(name, shape, False, "weight", of=weight)
    block.is_row = weight.is_row if shape else None
    indices = iter(block.indices)
    own = [Subscript.of(next(indices), x.start) if x[1:] else Subscript(x.start) for x in ranges]
    values = dict(zip(weight.indices, own))
    at = tuple(each.substituted(values) for each in weight.piece.at)
    block.pieces[0] = Piece(weight.piece.node, at)
    return block
