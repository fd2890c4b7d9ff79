"""The one way in which pictures shorten what is long: both ends stay, with "⋯" between them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

GAP = "⋯"


def abridge(
    items: Iterable[T], most: int, kept: int | None = None, gap: T | None = None
) -> list[T]:
    """Return all the items if there are at most `most`, and else both ends with `gap` between them.

    Each end has half of `kept` items, and `kept` is `most` by default. If it is 1, only the last
    item stays.
    """
    items = list(items)
    if len(items) <= most:
        return items
    kept = most if kept is None else kept
    at_start = kept // 2
    at_end = 1 if kept == 1 else at_start
    middle = [] if gap is None else [gap]
    return [*items[:at_start], *middle, *items[len(items) - at_end :]]
