"""Symbols for weights and other leaves. Within a picture, different tensors never share one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from ...autograd.graph import Node
from ...autograd.provenance import Scope
from ...autograd.versions import owner
from ...runs.elements import is_mask
from .labels import Markup, symbol

T = TypeVar("T")


def leaf_symbols(
    readers: dict[Node, Node], nameless: Callable[[Node, Node], str]
) -> dict[Node, Markup]:
    """A symbol for each leaf, given its first reader.

    Leaves of one name get subscripts until they differ: their module, their run, or else a letter.
    """
    first: dict[object, Node] = {}  # a tensor that was written to has had several nodes
    same = {leaf: first.setdefault(owner(leaf), leaf) for leaf in readers}
    words = {leaf: _textbook(leaf.name or nameless(leaf, readers[leaf])) for leaf in first.values()}

    def clashes() -> Iterable[list[Node]]:
        groups = defaultdict(list)
        for leaf, spelling in words.items():
            groups[tuple(spelling)].append(leaf)
        return (group for group in groups.values() if len(group) > 1)

    for clue in (_module_words, run_words):
        for group in clashes():
            scopes = [readers[leaf].scope if leaf.name else Scope() for leaf in group]
            for leaf, more in zip(group, clue(scopes)):
                words[leaf] += more
    for group in clashes():
        for number, leaf in enumerate(group):
            words[leaf].append(chr(ord("a") + number) if number < 26 else f"#{number + 1}")
    symbols = {leaf: symbol(name, ",".join(rest) or None) for leaf, (name, *rest) in words.items()}
    return {leaf: symbols[same[leaf]] for leaf in readers}


def _textbook(name: str) -> list[str]:
    """The usual names as textbooks write them: `weight_hh` is W with the subscript hh."""
    if match := re.fullmatch(r"(weight|bias)(?:_(\w{1,2}))?", name):
        return ["W" if match[1] == "weight" else "b", *filter(None, [match[2]])]
    return [name]


def _module_words(scopes: list[Scope]) -> list[list[str]]:
    """What tells scopes apart: their modules' attribute names, as far out as the run."""
    found = []
    for scope, calls in zip(scopes, _uncommon([each.modules for each in scopes])):
        inside = [call for call in calls if not scope.run or call not in scope.run.outer.modules]
        attributes = [call.attribute for call in inside if call.attribute]
        found.append(attributes or [call.name for call in inside[-1:] if not scope.run])
    return _uncommon(found)


def run_words(scopes: list[Scope]) -> list[list[str]]:
    """What tells scopes apart in their runs' names, in three letters if that is enough."""
    names = [each.run.name.replace(" layer ", " L").split() if each.run else [] for each in scopes]
    names = _uncommon(names)
    words = {word for name in names for word in name}
    length = 3 if len({word[:3] for word in words}) == len(words) else None
    return [[word[:length] if word.islower() else word for word in name] for name in names]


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
