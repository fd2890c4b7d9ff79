"""The one way in which pictures shorten what is long: both ends stay, with "⋯" between them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

GAP = "⋯"


def abridge(
    items: Iterable[T], most: int, kept: int | None = None, gap: T | None = None
) -> list[T]:
    """All of up to `most` items. Of more, half of `kept` from each end, with `gap` between them.

    By default `kept` is `most`. If it is 1, only the last item stays.
    """
    items = list(items)
    if len(items) <= most:
        return items
    kept = most if kept is None else kept
    first, last = kept // 2, 1 if kept == 1 else kept // 2
    return [*items[:first], *([] if gap is None else [gap]), *items[len(items) - last :]]
