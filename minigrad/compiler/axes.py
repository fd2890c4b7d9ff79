"""Where a reshape or an index puts each axis. Sizes may be whole numbers or `Size`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..autograd.ops.declaring import broadcast
from ..autograd.ops.indexing import ALL, ARRAY, Flag, Key, is_basic
from ..autograd.primitive import Shape
from .sizes import Size, Sum

WHOLE = (ALL, slice(None, None, -1))  # the slices that mean the same on an axis of any length


class Regrouping(NamedTuple):
    """What a reshape does to the axes that are longer than 1."""

    kept: dict[int, int]  # those at either end that stay as they are, each with its new place
    old: list[int]  # the others, which are merged...
    new: list[int]  # ...and cut into these


def regrouping(before: Shape, after: Shape) -> Regrouping:
    old, new = ([axis for axis, size in enumerate(x) if size != 1] for x in (before, after))
    kept = {}
    for end in (0, -1):
        while old and new and before[old[end]] == after[new[end]]:
            kept[old.pop(end)] = new.pop(end)
    return Regrouping(kept, old, new)


class Picking(NamedTuple):
    """What an index does, by NumPy's rules."""

    shape: Shape  # of the result
    parts: list[Any]  # for each of the operand's axes: an integer, a slice or ARRAY
    places: dict[int, int]  # where each axis that is sliced is in the result
    arrays_end: int  # the index arrays are broadcast to the result's axes just before this one


def picking(shape: Shape, key: Key, arrays: Sequence[Shape]) -> Picking:
    key = key if ... in key else (*key, ...)
    parts: list[Any] = []
    kept: list[tuple[int | None, Any]] = []  # the axes that slices and None give, with their sizes
    picks: list[tuple[int, int]] = []  # each other part's place in the key, and in `kept`
    for place, part in enumerate(key):
        if part is None:
            kept.append((None, 1))
        elif part is ... or isinstance(part, slice):
            for each in [ALL] * (len(shape) - _taken(key)) if part is ... else [part]:
                kept.append((len(parts), _length(each, shape[len(parts)])))
                parts.append(each)
        else:
            picks.append((place, len(kept)))
            parts += [] if isinstance(part, Flag) else [part]

    start = end = 0
    if not is_basic(key):
        flags = [(int(part.value),) for part in key if isinstance(part, Flag)]
        common = broadcast(*arrays, *flags).shape
        are_neighbours = picks[-1][0] - picks[0][0] == len(picks) - 1
        start = picks[0][1] if are_neighbours else 0
        end = start + len(common)
        kept[start:start] = [(None, size) for size in common]
    places = {axis: place for place, (axis, _) in enumerate(kept) if axis is not None}
    return Picking(tuple(size for _, size in kept), parts, places, end)


def _length(part: slice, size: int | Size) -> int | Size:
    if part in WHOLE:
        return size
    if isinstance(size, Size):
        return part.stop.terms[-1] if isinstance(part.stop, Sum) else part.stop - part.start
    return len(range(size)[part])


def cuts(shape: Shape, key: Key) -> list[tuple[int, int]]:
    """For each integer or proper slice in an index, its place there and the axis that it cuts."""
    axis, found = 0, []
    for place, part in enumerate(key):
        if part is ...:
            axis += len(shape) - _taken(key)
        elif part is not None and type(part) is not Flag:
            found += [] if part is ARRAY or part in WHOLE else [(place, axis)]
            axis += 1
    return found


def _taken(key: Key) -> int:
    return sum(part is not None and part is not ... and type(part) is not Flag for part in key)
