"""Sizes that are known only when a program runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..autograd.primitive import Shape

TYPICAL = 32  # what a pass takes a `Size` to be, where it has to weigh one way against another


class Size(NamedTuple):
    """The length of an axis. Two axes that have the same `Size` are always equally long."""

    name: str

    def __repr__(self) -> str:
        return self.name


Sizes = Mapping[Size, int]  # their values in one call

BATCH = Size("batch")


def resolved(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple([sizes.get(size, size) for size in shape])


def typical_size(shape: Shape) -> int:
    return math.prod(TYPICAL if isinstance(size, Size) else size for size in shape)


def is_open(shape: Shape) -> bool:
    return Size in map(type, shape)
