"""Symbolic sizes, such as the batch size, whose values are known only when a program runs.

A shape or a size is called "open" if it is symbolic in this way.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..autograd.shape_rules import Shape

TYPICAL = 32  # the value that a pass assumes for a `Size` when it estimates costs


class Size(NamedTuple):
    """A symbolic length of an axis, or position along one. Axes of one `Size` are equally long."""

    name: str

    def __repr__(self) -> str:
        return self.name

    def __add__(self, other: Any) -> Sum:  # type: ignore[override]
        return Sum((self, other))

    def __radd__(self, other: int) -> Sum:
        return Sum((other, self))


@dataclass(frozen=True, repr=False)
class Sum:
    """A symbolic start or stop of a slice.

    A stop is always made by adding the slice's length to its start, so the length is its last term.
    """

    terms: tuple[int | Size, ...]

    def __repr__(self) -> str:
        return "+".join(map(str, self.terms))

    def __add__(self, other: int | Size) -> Sum:
        return Sum((*self.terms, other))

    def __sub__(self, start: object) -> int | Size:
        """The length of the slice from `start` to this."""
        return self.terms[-1]


Sizes = Mapping[Size, int]  # the value of each size in one call

BATCH = Size("batch")


def resolved(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    """The shape with each `Size` replaced by its value."""
    return tuple([sizes.get(size, size) for size in shape])


def with_numbers(setting: Any, sizes: Sizes) -> Any:
    """A setting, such as a shape or an index, with each `Size` replaced by its value."""
    if isinstance(setting, Size):
        return sizes[setting]
    if isinstance(setting, Sum):
        return sum(with_numbers(setting.terms, sizes))
    if isinstance(setting, slice):
        return slice(*with_numbers((setting.start, setting.stop, setting.step), sizes))
    if type(setting) is tuple:
        return tuple([with_numbers(each, sizes) for each in setting])
    return setting


def typical_size(shape: Shape) -> int:
    return math.prod(TYPICAL if isinstance(size, Size) else size for size in shape)


def is_open(shape: Shape) -> bool:
    return Size in map(type, shape)
