"""Symbols for weights and other leaves. Within a picture, different tensors never share one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ...autograd.core import Node
from ...autograd.versions import owner
from ...runs.elements import is_mask
from ...runs.loops import Loop
from ...runs.timeline import Timeline
from .labels import Markup, symbol

T = TypeVar("T")


def leaf_symbols(
    timeline: Timeline, leaves: Iterable[Node], nameless: Callable[[Node, Node], str]
) -> dict[Node, Markup]:
    """A symbol for each leaf. `nameless` makes a name from one and its first reader.

    Leaves of one name get subscripts until they differ: their module, their run, or else a letter.
    """
    readers = {leaf: timeline.readers[leaf][0] for leaf in leaves}
    first: dict[object, Node] = {}  # a tensor that was written to has had several nodes
    same = {leaf: first.setdefault(owner(leaf), leaf) for leaf in readers}
    words = {leaf: textbook(leaf.name or nameless(leaf, readers[leaf])) for leaf in first.values()}

    def clashes() -> Iterable[list[Node]]:
        groups = defaultdict(list)
        for leaf, spelling in words.items():
            groups[tuple(spelling)].append(leaf)
        return (group for group in groups.values() if len(group) > 1)

    def by_run(nodes: list[Node]) -> list[list[str]]:
        return run_words([timeline.place.get(node, [None])[0] for node in nodes])

    for clue in (partial(_module_words, timeline), by_run):
        for group in clashes():
            named = [leaf for leaf in group if leaf.name]
            for leaf, more in zip(named, clue([readers[leaf] for leaf in named]) if named else ()):
                words[leaf] += more
    for group in clashes():
        for number, leaf in enumerate(group):
            words[leaf].append(chr(ord("a") + number) if number < 26 else f"#{number + 1}")
    symbols = {leaf: symbol(name, ",".join(rest) or None) for leaf, (name, *rest) in words.items()}
    return {leaf: symbols[same[leaf]] for leaf in readers}


def textbook(name: str) -> list[str]:
    """The usual names as textbooks write them: `weight_hh` is W with the subscript hh."""
    if match := re.fullmatch(r"(weight|bias)(?:_(\w{1,2}))?", name):
        return ["W" if match[1] == "weight" else "b", *filter(None, [match[2]])]
    return [name]


def _module_words(timeline: Timeline, nodes: list[Node]) -> list[list[str]]:
    """What tells nodes apart: their modules' attribute names, as far out as the run."""
    found = []
    for node, calls in zip(nodes, _uncommon([node.scope.modules for node in nodes])):
        loop, run = timeline.place.get(node, [None])[0], node.scope.run
        depth = len(run.outer.modules) + (run.is_call and not loop.is_marked) if loop and run else 0
        inside = [call for call in calls if call not in node.scope.modules[:depth]]
        attributes = [call.attribute for call in inside if call.attribute]
        found.append(attributes or [call.name for call in inside[-1:] if not loop])
    return _uncommon(found)


def run_words(loops: Sequence[Loop | None]) -> list[list[str]]:
    """What tells runs apart in their names."""
    titles = [loop.name if loop else "" for loop in loops]
    return _uncommon(
        [x.replace(" layer ", " L").replace(" reverse", " rev").split() for x in titles]
    )


def _uncommon(groups: Sequence[Sequence[T]]) -> list[list[T]]:
    """Each group without the members that all of them have."""
    common = set(groups[0]).intersection(*groups)
    return [[member for member in group if member not in common] for group in groups]


def nameless_kind(leaf: Node, reader: Node) -> str:
    """What to call a leaf that has no name."""
    if leaf.value.dtype.kind != "f":
        return "mask" if leaf.value.dtype == bool else "ids"
    if not leaf.value.any():
        return "zeros"
    return "mask" if is_mask(leaf, reader) and len(np.unique(leaf.value)) == 2 else "data"
