"""Where a value is in memory. As in NumPy, slicing or transposing only changes the strides."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...autograd.ops.indexing import ALL, ARRAY, WHOLE, Key, picking
from ...autograd.ops.shapes import regrouping
from ...autograd.shape_rules import Shape
from ...tracing.ir import Var
from ...tracing.sizes import Size, Sizes, Sum, typical_size


@dataclass(frozen=True)
class Count:
    """An integer times some run-time sizes. Its `str` is a C expression."""

    factor: int
    sizes: tuple[Size, ...] = ()

    def __mul__(self, other: int | Size) -> Count:
        if isinstance(other, Size):
            return Count(self.factor, tuple(sorted([*self.sizes, other]))) if self else self
        return Count(self.factor * other, self.sizes if other else ())

    def __bool__(self) -> bool:
        return self.factor != 0

    def __str__(self) -> str:
        factor = [] if self.factor == 1 and self.sizes else [self.factor]
        return " * ".join(map(str, [*factor, *self.sizes]))

    @property
    def typical(self) -> int:
        return abs(self.factor) * typical_size(self.sizes)

    def value(self, sizes: Sizes) -> int:
        return self.factor * math.prod([sizes[size] for size in self.sizes])


ZERO, ONE = Count(0), Count(1)


def count(shape: Iterable[int | Size]) -> Count:
    return functools.reduce(operator.mul, shape, ONE)


Role = Literal["constant", "fixed", "sequence", "state", "next", "stacked", "total", "scratch"]


@dataclass(eq=False)
class Buffer:
    """The memory for one value.

    A scratch buffer belongs to the C function, and a constant needs none. All others are arrays.
    """

    role: Role
    var: Var
    number: int
    shape: Shape
    order: list[int]  # its axes, from the outermost in memory to the innermost
    rows: Size | None  # the batch axis that threads share out, if this value has it

    @property
    def down(self) -> Size | None:
        """The stride from one row to the next, if that is known only at run time."""
        has_any_stride = self.role in ("fixed", "sequence", "scratch")
        has_rows_first = self.rows and self.shape[self.order[0]] == self.rows
        return Size(f"down{self.number}") if has_any_stride and has_rows_first else None

    @property
    def row_size(self) -> Count:
        return count(size for size in self.shape if size != self.rows)

    def whole(self) -> View:
        strides, stride = [ZERO] * len(self.shape), ONE
        for axis in reversed(self.order):
            strides[axis] = ZERO if self.shape[axis] == 1 else stride
            stride *= self.shape[axis]
        if self.down:
            strides[self.order[0]] = ONE * self.down
        return View(self, self.shape, tuple(strides))


class Lookup(NamedTuple):
    """An array of positions along an axis, which has this size and stride."""

    positions: View
    size: int | Size
    stride: Count


class View(NamedTuple):
    """A strided view of a buffer.

    An element's address is the sum of the offsets, of each index times its stride, and of each
    lookup's position times its stride.
    """

    buffer: Buffer
    shape: Shape
    strides: tuple[Count, ...]  # zero where nothing changes along the axis
    offsets: tuple[Count, ...] = ()
    lookups: tuple[Lookup, ...] = ()

    def with_positions(self) -> Iterator[View]:
        yield self
        yield from (each.positions for each in self.lookups)

    def moves_along(self, size: Size | None) -> bool:
        return any(stride for each, stride in zip(self.shape, self.strides) if each == size)

    def broadcast_to(self, shape: Shape) -> View:
        return self._replace(
            shape=shape, strides=(ZERO,) * (len(shape) - len(self.shape)) + self.strides
        )

    def transposed(self, axes: Sequence[int | None]) -> View:
        """In `axes`, None adds an axis of size 1. Existing axes of size 1 may be left out."""
        return self._replace(
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            strides=tuple(ZERO if axis is None else self.strides[axis] for axis in axes),
            lookups=tuple(x._replace(positions=x.positions.transposed(axes)) for x in self.lookups),
        )

    def reshaped(self, shape: Shape) -> View | None:
        """The view in another shape, or None if the axes to merge are not contiguous in memory."""
        kept, old, new = regrouping(self.shape, shape)
        for outer, inner in itertools.pairwise(old):
            if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                return None
        strides, stride = [ZERO] * len(shape), self.strides[old[-1]] if old else ZERO
        for axis, place in kept.items():
            strides[place] = self.strides[axis]
        for place in reversed(new):
            strides[place], stride = stride, stride * shape[place]
        return self._replace(shape=shape, strides=tuple(strides))

    def indexed(self, key: Key, arrays: Sequence[View]) -> View:
        shape, parts, places, end = picking(self.shape, key, [each.shape for each in arrays])
        strides, offsets, lookups = [ZERO] * len(shape), list(self.offsets), list[Lookup]()
        for axis, (part, size, stride) in enumerate(zip(parts, self.shape, self.strides)):
            if part is ARRAY:
                ids = arrays[len(lookups)].broadcast_to(shape[:end])
                ids = ids._replace(shape=shape, strides=ids.strides + (ZERO,) * (len(shape) - end))
                lookups.append(Lookup(ids, size, stride))
            elif part == ALL:
                strides[places[axis]] = stride
            elif part in WHOLE:  # The axis is reversed, so it starts at its last element.
                strides[places[axis]] = stride * -1
                offsets += [stride * size, stride * -1]
            elif isinstance(size, Size):
                start = part.start if isinstance(part, slice) else part
                terms = start.terms if isinstance(start, Sum) else [start]
                offsets += [stride * term for term in terms]
                if axis in places and shape[places[axis]] != 1:
                    strides[places[axis]] = stride
            elif isinstance(part, slice):
                picked = range(size)[part]
                strides[places[axis]] = stride * picked.step if len(picked) > 1 else ZERO
                offsets.append(stride * picked.start)
            else:
                offsets.append(stride * range(size)[part])
        return View(
            self.buffer, shape, tuple(strides), tuple(filter(None, offsets)), tuple(lookups)
        )


def loop_order(shape: Shape, views: Sequence[View], rows: Size | None) -> list[int]:
    """An order of the axes, outermost first, that reads the largest views in memory order."""
    before: set[tuple[int, int]] = set()  # (a, b) means that axis a should be outside axis b
    for view in sorted(views, key=lambda view: view.strides.count(ZERO)):
        order = sorted(
            (axis for axis, stride in enumerate(view.strides) if stride and shape[axis] != rows),
            key=lambda axis: -view.strides[axis].typical,
        )
        pairs = {(a, b) for place, a in enumerate(order) for b in order[place + 1 :]}
        before |= {(a, b) for a, b in pairs if (b, a) not in before}
    remaining, found = sorted(range(len(shape)), key=lambda axis: shape[axis] != rows), []
    while remaining:
        found.append(min(remaining, key=lambda b: sum((a, b) in before for a in remaining)))
        remaining.remove(found[-1])
    return found
