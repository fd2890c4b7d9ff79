"""Which of a step's sizes may differ from call to call, so that one program serves them all.

Axes get one `Size` where an operation needs them to be equally long, and never because they happen
to be. A size is fixed where an operation's rule needs the number. So a program is right for any
trace that has its operations, and shapes that fit its pattern.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..autograd import ops
from ..autograd.graph import Node
from ..autograd.ops.cumulative import CUMPROD
from ..autograd.ops.indexing import Key
from ..autograd.ops.reductions import ARGMAX, CUMSUM
from ..autograd.primitive import Primitive, Shape
from ..autograd.tensor import Tensor
from ..autograd.versions import Version
from .axes import WHOLE, cuts, picking, regrouping
from .sizes import BATCH, Size, Sizes, resolved
from .tracing import Trace

Axis = tuple[int, int]  # a position in the trace, and one of that value's axes

FOR_ANY_SIZE = (ops.SUM, ops.MAX, ops.MIN, ARGMAX, ops.BROADCAST_TO, ops.STACK)


class Pattern:
    """The shape of each of a trace's values, with a `Size` wherever that can be."""

    def __init__(self, trace: Trace) -> None:
        self.shapes = _Axes(trace).shapes()
        self.keys: dict[int, Key] = {}  # of the indices that cut an axis whose size is open
        starts: dict[tuple[int, int], int | Size] = dict(trace.starts)
        for at in {at for at, _ in starts if at not in trace.outside}:
            _, (source, *arrays), params, _ = trace.operations[at]
            key, shape = list(params["key"]), self.shapes[source]
            indices = [trace.shapes[each] for each in arrays]
            places = picking(trace.shapes[source], params["key"], indices).places
            for place, axis in cuts(shape, params["key"]):
                if isinstance(shape[axis], Size):
                    start = key[place] = starts[at, place] = Size(f"at{at}_{place}")
                    if axis in places:
                        key[place] = slice(start, start + self.shapes[at][places[axis]])
            self.keys[at] = tuple(key)
        # Work on weights alone is no part of the program, so it may cut anywhere.
        self._cuts = [place for place in starts if place[0] not in trace.outside]
        self._numbers = (*itertools.chain(*self.shapes), *map(starts.__getitem__, self._cuts))
        self._places = {x: at for at, x in enumerate(self._numbers) if isinstance(x, Size)}

    def fit(self, trace: Trace) -> Sizes | None:
        """The sizes that make these shapes the trace's, if any do. An empty axis is never open."""
        lengths = list(itertools.chain(*trace.shapes))
        numbers = [*lengths, *map(trace.starts.__getitem__, self._cuts)]
        sizes = {size: numbers[place] for size, place in self._places.items()}
        is_as_empty = lengths.count(0) == self._numbers[: len(lengths)].count(0)
        return sizes if is_as_empty and tuple(numbers) == resolved(self._numbers, sizes) else None


class _Axes:
    """A trace's axes, in groups that must be equally long."""

    def __init__(self, trace: Trace) -> None:
        self.traced = trace.shapes
        self.leaders: dict[Axis, Axis] = {}  # following these ends at one axis for each group
        self.fixed: list[Axis] = []
        self.related: list[tuple[list[Axis], list[Axis]]] = []  # axes that are made of others
        states = range(len(trace.xs), len(trace.xs) + len(trace.state))
        for before, after in zip(states, trace.next):
            self.join_ends(before, after)
        for at, (primitive, operands, params, _) in trace.operations.items():
            if at not in trace.drawn_ahead:
                needed = self.follow(at, primitive, operands, params)
                self.fixed += [] if at in trace.outside else needed  # that is not in the program

        wide = [at for at in (*states, *range(len(trace.xs))) if len(self.traced[at]) > 1]
        self.batch = self.leader((wide[0], 0)) if wide else None
        for at, node in trace.outside.items():
            if at not in trace.operations and not self.has_batch(at):
                self.fixed += _weight_axes(node, self.axes(at))

    def axes(self, at: int) -> list[Axis]:
        return [(at, axis) for axis in range(len(self.traced[at]))]

    def length(self, axis: Axis) -> int:
        return self.traced[axis[0]][axis[1]]

    def leader(self, axis: Axis) -> Axis:
        while axis in self.leaders:
            axis = self.leaders[axis]
        return axis

    def has_batch(self, at: int) -> bool:
        if self.batch and self.length(self.batch) == 1:
            return self.traced[at][:1] == (1,)
        return any(self.leader(axis) == self.batch for axis in self.axes(at))

    def join(self, a: Axis, b: Axis) -> None:
        first, second = sorted([self.leader(a), self.leader(b)])
        if first != second and self.length(a) == self.length(b) > 1:
            self.leaders[second] = first

    def join_ends(self, a: int, b: int, end: int | None = None) -> None:
        """Line two values up by their last axes, as broadcasting does."""
        for pair in zip(reversed(self.axes(a)), reversed(self.axes(b)[:end])):
            self.join(*pair)

    def follow(
        self, at: int, primitive: Primitive, operands: Sequence[int], params: dict[str, Any]
    ) -> list[Axis]:
        """Join the axes that an operation ties together. Return those whose sizes it needs."""
        if primitive.layout is None:
            return [axis for each in (at, *operands) for axis in self.axes(each)]
        first, shapes = operands[0], [self.traced[each] for each in operands]
        if primitive is ops.INDEX:
            return self.follow_index(first, at, params["key"], operands[1:])
        if primitive is ops.SCATTER:  # only a rule makes one, so it is work on weights alone
            return []
        if primitive is ops.RESHAPE:
            kept, old, new = regrouping(shapes[0], self.traced[at])
            for axis, place in kept.items():
                self.join((first, axis), (at, place))
            self.related.append(([(first, x) for x in old], [(at, x) for x in new]))
            return []
        if primitive.elementwise or primitive in (CUMSUM, CUMPROD):
            for each in operands:
                self.join_ends(each, at)
            return self.axes(at)[params["axis"] :][:1] if primitive is CUMPROD else []  # its rule

        mixed, made = [], self.axes(at)
        for each, kept in zip(operands, primitive.layout(*shapes, **params).kept_axes):
            mixed += [axis for axis in self.axes(each) if axis[1] not in kept]
            made = [axis for axis in made if axis[1] not in kept.values()]
            for axis, place in kept.items():
                self.join((each, axis), (at, place))
        if primitive in (ops.MATMUL, ops.AFFINE):
            self.join(*mixed)
            return []
        if primitive is ops.CONCATENATE:
            self.related.append((mixed, made))
            return []
        if primitive in FOR_ANY_SIZE:
            return made if primitive is ops.STACK else []
        return mixed + made

    def follow_index(self, whole: int, part: int, key: Key, arrays: Sequence[int]) -> list[Axis]:
        picked, needed = picking(self.traced[whole], key, [self.traced[x] for x in arrays]), []
        for axis, how in enumerate(picked.parts):
            if how in WHOLE:
                self.join((whole, axis), (part, picked.places[axis]))
            elif isinstance(how, slice):
                cut = (part, picked.places[axis])
                needed += [(whole, axis), cut] if how.step not in (None, 1) else []
                if self.length(cut) > 1:
                    self.related.append(([(whole, axis)], [cut]))
        for each in arrays:
            self.join_ends(each, part, picked.arrays_end)
        return needed

    def shapes(self) -> list[Shape]:
        fixed = set(map(self.leader, self.fixed))

        def are_fixed(axes: Iterable[Axis]) -> bool:
            return all(self.length(axis) < 2 or self.leader(axis) in fixed for axis in axes)

        while found := [old + new for old, new in self.related if are_fixed(old) != are_fixed(new)]:
            fixed.update(map(self.leader, itertools.chain(*found)))  # 128 is cut into 4 × 32

        names = {self.batch: BATCH}

        def size(axis: Axis) -> int | Size:
            if self.length(axis) < 2 or self.leader(axis) in fixed:
                return self.length(axis)
            return names.setdefault(self.leader(axis), Size(f"n{len(names)}"))

        return [tuple(map(size, self.axes(at))) for at in range(len(self.traced))]


def _weight_axes(node: Node, axes: list[Axis]) -> list[Axis]:
    """Loops of a known length are faster, and a model's own sizes do not change. Those are all of
    a parameter's, and the last of any other tensor that is trained."""
    if isinstance(node, Version) and type(node.lineage.tensor()) is not Tensor:
        return axes
    return axes[-1:] if node.requires_grad else []
