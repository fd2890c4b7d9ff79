"""Choosing symbols, so that different tensors of a model never share one."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ...autograd.core import Node
from ...runs.loops import Loop
from ...runs.timeline import Timeline
from ..terms.terms import Name

T = TypeVar("T")
SHORT = {"reverse": "rev", "encoder": "enc", "decoder": "dec"}


class Names:
    def __init__(self) -> None:
        self._taken: set[Name] = set()

    def unique(self, name: Name) -> Name:
        """This name, or if that is taken, the same with primes or a number."""
        primed = (name._replace(base=name.base + "′" * count) for count in range(3))
        tags = (f"{name.tag},{count}".lstrip(",") for count in itertools.count(4))
        options = itertools.chain(primed, (name._replace(tag=tag) for tag in tags))
        name = next(each for each in options if each not in self._taken)
        self._taken.add(name)
        return name

    def letter(self, choices: str) -> str:
        """The first of these letters that is not yet a name's base, or else the very first."""
        used = {name.base for name in self._taken}
        return next((each for each in choices if each not in used), choices[0])

    def fresh(self, choices: str) -> Name:
        return self.unique(Name(self.letter(choices)))


def spelt(name: str) -> Name:
    """A user's name as textbooks write it: `W_k` and `weight_hh` have subscripts."""
    if match := re.fullmatch(r"(weight|bias)(?:_(\w{1,2}))?", name):
        return Name("W" if match[1] == "weight" else "b", match[2] or "")
    return Name(*re.split("(?<=.)_(?=.)", name, maxsplit=1))


def spelt_in_run(name: str, others: Iterable[str], layer: str) -> Name:
    """Spell a name within a run. Repeats in one step, "h" and "h (2)", become h⁽¹⁾ and h⁽²⁾."""
    if numbered := re.fullmatch(r"(.*) \((\d+)\)", name):
        name, number = numbered.groups()
    else:
        number = "1" if f"{name} (2)" in others else ""
    return spelt(name)._replace(layer=",".join(filter(None, [layer, number])))


def run_words(loops: Sequence[Loop | None]) -> list[str]:
    """What tells runs apart in their names, such as "1,rev" for the reverse of layer 1."""
    titles = [loop.name if loop else "" for loop in loops]
    words = [[SHORT.get(x, x) for x in title.split() if x != "layer"] for title in titles]
    return [",".join(each) for each in _uncommon(words)]


def told_apart(words: list[str]) -> list[str]:
    """Add a letter to each word that is repeated, as happens when a layer runs twice."""
    return [
        f"{each},{_letter(words[:place].count(each))}".lstrip(",")
        if words.count(each) > 1
        else each
        for place, each in enumerate(words)
    ]


def _letter(number: int) -> str:
    return chr(ord("a") + number) if number < 26 else f"#{number + 1}"


def weight_names(timeline: Timeline, weights: Sequence[Node]) -> list[Name]:
    """Weights of one name are told apart by their modules, then their runs, then by letters."""
    names = {weight: _weight_name(weight) for weight in weights}

    def clashes() -> list[list[Node]]:
        groups = defaultdict(list)
        for weight, name in names.items():
            groups[name].append(weight)
        return [group for group in groups.values() if len(group) > 1]

    def add_tag(weight: Node, words: Iterable[str]) -> None:
        tag = ",".join(filter(None, [names[weight].tag, *words]))
        names[weight] = names[weight]._replace(tag=tag)

    def readers(group: list[Node]) -> list[Node]:
        return [next(iter(timeline.readers[weight]), weight) for weight in group]

    for group in (each for each in clashes() if each[0].name):
        for weight, words in zip(group, _module_words(timeline, readers(group))):
            add_tag(weight, words)
    for group in (each for each in clashes() if each[0].name):
        loops = [timeline.place.get(reader, [None])[0] for reader in readers(group)]
        for weight, layer in zip(group, run_words(loops)):
            names[weight] = names[weight]._replace(layer=layer)
    for group in clashes():
        for number, weight in enumerate(group):
            add_tag(weight, [_letter(number)])
    return list(names.values())


def _weight_name(weight: Node) -> Name:
    """A weight in a list is named by its position, so weight 0 is written W_0."""
    if weight.name and weight.name.isdigit():
        return Name("W", weight.name)
    return spelt(weight.name or "W")


def _module_words(timeline: Timeline, nodes: list[Node]) -> list[list[str]]:
    """The words that tell nodes apart: the attribute names of their modules inside the run."""
    found = []
    for node, calls in zip(nodes, _uncommon([node.scope.modules for node in nodes])):
        loop, run = timeline.place.get(node, [None])[0], node.scope.run
        depth = len(run.outer.modules) + (run.is_call and not loop.is_marked) if loop and run else 0
        inside = [call for call in calls if call not in node.scope.modules[:depth]]
        attributes = [call.attribute for call in inside if call.attribute]
        found.append(attributes or [call.name for call in inside[-1:] if not loop])
    return _uncommon(found)


def _uncommon(groups: Sequence[Sequence[T]]) -> list[list[T]]:
    """Each group without the members that all of them have."""
    common = set(groups[0]).intersection(*groups) if groups else set()
    return [[member for member in group if member not in common] for group in groups]
