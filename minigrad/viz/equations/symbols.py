"""A symbol for each value of a step. Different values never share one."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict

from ...autograd import ops
from ...autograd.core import Node
from ..model.names import textbook
from .columns import Columns
from .terms import Name, Term


class Symbols(dict[Node, Term]):
    """It starts with the inputs, the states, the named values and the weights."""

    def __init__(self, columns: Columns) -> None:
        self.columns, self.taken = columns, set[tuple[str, str]]()
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.varying = {*columns.inputs.values(), *columns.before.values(), *columns.after.values()}
        self.varying.add(columns.output)
        for node in columns.order:
            for operand in node.inputs:
                self.readers[operand].append(node)
                self.varying |= {node} if operand in self.varying else set()

        for name in {**columns.after, **columns.before}:
            state = self.fresh(*name.split("_", 1))
            for nodes, time in [(columns.after, 0), (columns.before, columns.step.delay)]:
                if name in nodes:
                    self.put(nodes[name], state._replace(time=time))
        named = [(columns.names[node], node) for node in columns.order if node in columns.names]
        for name, node in [*columns.inputs.items(), *named]:
            if node not in self:
                self.name(node, *name.split("_", 1))
        if columns.output not in self:
            self.name(columns.output, self.letter("yoq"))
        self._name_weights()
        for node in filter(columns.constants.__contains__, columns.order):
            own = columns.constants[node]  # a run's graph ends at `detach`
            usual = "detach(…)" if own.primitive is ops.detach else self.letter("KMC")
            self.name(node, *(own.name or usual).split("_", 1))

    def put(self, node: Node, name: Name) -> None:
        self[node] = Term("symbol", node.value.shape, (), name)

    def name(self, node: Node, base: str, index: str = "") -> None:
        self.put(node, self.fresh(base, index)._replace(time=0 if node in self.varying else None))

    def fresh(self, base: str, index: str = "") -> Name:
        base, index = (base, index) if base else (f"_{index}", "")
        numbered = (f"{index},{count}".lstrip(",") for count in itertools.count(2))
        index = next(x for x in itertools.chain([index], numbered) if (base, x) not in self.taken)
        self.taken.add((base, index))
        return Name(base, index)

    def letter(self, choices: str) -> str:
        """The first of some letters that no symbol starts with."""
        used = {base for base, _ in self.taken}
        return next((each for each in choices if each not in used), choices[0])

    def _name_weights(self) -> None:
        pieces: dict[Node, list[Node]] = defaultdict(list)
        for node in filter(self.columns.pieces.__contains__, self.columns.order):
            pieces[self.columns.pieces[node].weight].append(node)
        paths = {weight: self.columns.step.weights[weight][0].split(".") for weight in pieces}
        words = {weight: _spelling(path) for weight, path in paths.items()}
        counts = Counter(tuple(each) for each in words.values())
        unclear = [paths[weight][:-1] for weight in pieces if counts[tuple(words[weight])] > 1]
        for weight, nodes in pieces.items():
            base, *index = words[weight]
            index += paths[weight][:-1] if paths[weight][:-1] in unclear else []
            nodes.sort(key=lambda node: [each.start for each in self.columns.pieces[node].ranges])
            for node, suffix in zip(nodes, self._suffixes(nodes)):
                if suffix and index[:1] in (["ih"], ["hh"]):  # as PyTorch has them: W_if, W_hf
                    self.name(node, base, ",".join([index[0][0] + suffix, *index[1:]]))
                else:
                    self.name(node, base, ",".join(filter(None, [*index, suffix])))

    def _suffixes(self, pieces: list[Node]) -> list[str]:
        """What tells a weight's pieces apart: their gates, what they multiply, or else numbers."""
        weight, ranges = self.columns.pieces[pieces[0]]
        if tuple(map(len, ranges)) == weight.value.shape:
            return [""]
        gates, factors = [list(map(find, pieces)) for find in (self._gate, self._factor)]
        for suffixes in (gates, factors, list(map(str.__add__, factors, gates))):
            if all(suffixes) and len(set(suffixes)) == len(pieces):
                return suffixes
        return [str(number + 1) for number in range(len(pieces))]

    def _gate(self, piece: Node) -> str:
        node = self.readers[piece][0]
        while node not in self:
            node = self.readers[node][0]
        return self[node].detail.base

    def _factor(self, piece: Node) -> str:
        reader = self.readers[piece][0]
        while reader.primitive is ops.TRANSPOSE and self.readers[reader]:
            reader = self.readers[reader][0]
        node = reader.inputs[-1]
        while node not in self and node.inputs:  # of r ⊙ h, the h
            node = node.inputs[-1]
        return self[node].detail.base if node in self and node in self.varying else ""


def _spelling(path: list[str]) -> list[str]:
    """A weight's letter and subscripts. One in a list has a number for a name."""
    if path[-1].isdigit() and len(path) > 1:
        return [*_spelling(path[:-1]), path[-1]]
    base, *index = textbook(path[-1])
    return [base, *index] if index else re.split("(?<=.)_(?=.)", base, maxsplit=1)
