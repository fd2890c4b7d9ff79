"""Finding which of a step's sizes can stay open, so that one program serves many shapes.

Axes share a `Size` where a shape rule needs them to be equally long, and never because they happen
to be. So a program is right for any trace that has the same operations, and shapes that fit its
pattern. The batch size and the length of a captured sequence usually stay open. These sizes are
built into the program, so each new value of one builds another:

- a weight's sizes, and those that are tied to them;
- that of an axis along which the step takes `cumprod` or a slice such as `[::2]`;
- the number of classes of a `one_hot`;
- a size that was 1 when the program was built, since it may have been broadcast.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ..autograd import ops
from ..autograd.core import Node
from ..autograd.creation import DRAW
from ..autograd.ops.indexing import ARRAY, WHOLE, Flag, Key, picking, skipped_axes
from ..autograd.shape_rules import Shape
from ..autograd.tensor import Tensor
from ..tracing.ir import Loop, Type, Var, operations_behind
from ..tracing.sizes import BATCH, Size, Sizes, resolved
from ..tracing.tracer import Trace

Axis = tuple[Var, int]


class Outline:
    """A trace, split into its structure and its numbers.

    The structure, `operations`, is the key for the cache of programs. The numbers are the `lengths`
    of all its axes, and the `starts` of its slices.
    """

    def __init__(self, trace: Trace, nodes: Mapping[Var, Node]) -> None:
        step, invariant = trace.step, set(trace.invariant)
        position = {var: number for number, var in enumerate(trace.variables)}
        # Variables are named by their positions, so that the keys of two traces can be equal.
        ends = [[position[var] for var in part] for part in (step.state, step.stacked, step.next)]
        self.operations: list[Any] = [ends, step.mask is None]
        self.lengths = [length for var in trace.variables for length in var.type.shape]
        self.starts: dict[tuple[Var, int], int] = {}  # by the operation, and the place in its key
        for var in trace.variables:
            primitive, (shape, dtype), settings = var.primitive, var.type, var.params
            if not primitive:  # Whether a state requires a gradient may differ from call to call.
                entry: Any = None if var in step.state else nodes[var].requires_grad
            else:
                if primitive is DRAW:  # Draws are made outside the program.
                    settings = {}
                elif "shape" in settings:  # Its numbers are among the lengths.
                    settings = {**settings, "shape": None}
                elif primitive is ops.INDEX:  # Work on weights alone is no part of the program.
                    settings = {} if var in invariant else {"key": self._without_starts(var)}
                entry = primitive, [position[x] for x in var.inputs], settings, var.is_recorded
            self.operations.append((entry, len(shape), dtype))

    def _without_starts(self, index: Var) -> list[Any]:
        """An index's key, with the positions where its cuts start moved to `self.starts`."""
        shape, key = index.inputs[0].type.shape, list(index.params["key"])
        for place, axis in _cuts(shape, index.params["key"]):
            part = key[place]
            if isinstance(part, slice):
                self.starts[index, place] = part.indices(shape[axis])[0]
                key[place] = "slice", part.step
            else:
                self.starts[index, place] = int(part) % shape[axis]
                key[place] = "integer"
        return key


def _cuts(shape: Shape, key: Key) -> list[tuple[int, int]]:
    """For each integer or partial slice in an index, its place in the key and the axis it cuts."""
    axis, found = 0, []
    for place, part in enumerate(key):
        if part is ...:
            axis += skipped_axes(shape, key)
        elif part is not None and type(part) is not Flag:
            if part is not ARRAY and part not in WHOLE:
                found.append((place, axis))
            axis += 1
    return found


class Pattern:
    """A traced step with a `Size` for each length that can stay open.

    The work on weights alone is left out. It stays on the ordinary graph, where it is done once.
    """

    def __init__(self, trace: Trace, nodes: Mapping[Var, Node], outline: Outline) -> None:
        self._shapes = _Groups(trace, nodes).open_shapes()
        self._starts: dict[tuple[Var, int], int | Size] = dict(outline.starts)
        self._open: dict[Var, Var] = {}
        names = ["x", *(f"x{number}" for number in range(1, len(trace.xs)))]
        usual_names = dict(zip(trace.xs, names)) | dict.fromkeys(trace.draws, "drawn")
        state_names = dict(zip(trace.step.state, trace.scope.run.state_names))
        invariant = set(trace.invariant)
        for var in trace.variables:
            type = Type(self._shapes[var], var.dtype)
            if var in state_names:
                self._open[var] = Var(type, name=f"{state_names[var]}_before")
            elif var in usual_names:
                self._open[var] = Var(type, name=var.name or usual_names[var])
            elif var in invariant and var.primitive is not ops.TRANSPOSE:
                self._open[var] = Var(type, name=var.name)
            else:  # This includes a weight's transpose, so that the program knows its layout.
                self._open[var] = self._operation(var, type)

        self.variables = list(self._open.values())  # one for each of the trace's
        self.step = self._loop(trace)
        lengths = list(itertools.chain(*self._shapes.values()))
        self._numbers = (*lengths, *self._starts.values())
        self._empty_axes = lengths.count(0)
        self._places = {x: at for at, x in enumerate(self._numbers) if isinstance(x, Size)}
        del self._shapes, self._starts, self._open  # A program must not keep its trace alive.

    def fit(self, outline: Outline) -> Sizes | None:
        """The sizes that make this pattern match a trace, or None. No open axis may be empty."""
        numbers = (*outline.lengths, *outline.starts.values())
        sizes = {size: numbers[place] for size, place in self._places.items()}
        is_as_empty = outline.lengths.count(0) == self._empty_axes
        return sizes if is_as_empty and numbers == resolved(self._numbers, sizes) else None

    def _operation(self, var: Var, type: Type) -> Var:
        params = dict(var.params)
        if "shape" in params:
            params["shape"] = type.shape
        elif var.primitive is ops.INDEX:
            params["key"] = self._open_key(var)
        made = Var(type, var.primitive, tuple(self._open[x] for x in var.inputs), params, var.name)
        return made if var.is_recorded else Var(type, ops.detach, (made,))

    def _open_key(self, index: Var) -> Key:
        """An index's key, in which a cut of an open axis starts at a `Size` of its own."""
        (whole, *arrays), key = index.inputs, list(index.params["key"])
        places = picking(whole.shape, index.params["key"], [x.shape for x in arrays]).places
        for place, axis in _cuts(whole.shape, index.params["key"]):
            if isinstance(self._shapes[whole][axis], Size):
                start = self._starts[index, place] = Size(f"at{len(self._open)}_{place}")
                length = self._shapes[index][places[axis]] if axis in places else None
                key[place] = start if length is None else slice(start, start + length)
        return tuple(key)

    def _loop(self, trace: Trace) -> Loop:
        def opened(variables: Iterable[Var]) -> tuple[Var, ...]:
            return tuple(self._open[var] for var in variables)

        step = trace.step
        ends = opened(step.outputs)
        used = {*ends, *(x for var in operations_behind(ends) for x in var.inputs)}
        fixed = tuple(var for var in opened(trace.invariant) if var in used and not var.primitive)
        parts = map(opened, (step.sequences, step.state, step.next, step.stacked))
        sequences, state, next_state, stacked = parts
        mask = step.mask and self._open[step.mask]
        return Loop(fixed, sequences, state, next_state, stacked, mask=mask)


class _Groups:
    """A union-find structure that groups the axes of a trace which must be equally long."""

    def __init__(self, trace: Trace, nodes: Mapping[Var, Node]) -> None:
        self.variables = trace.variables
        self.leaders: dict[Axis, Axis] = {}  # each axis's parent; a group's leader has none
        self.built_in: list[Axis] = []  # the axes whose lengths cannot stay open
        self.regrouped: list[tuple[list[Axis], list[Axis]]] = []  # before and after each reshape
        for before, after in zip(trace.step.state, trace.step.next):
            for pair in zip(_axes(before), _axes(after)):
                self.join(*pair)
        invariant = set(trace.invariant)
        for var in trace.variables:
            if var.inputs:
                needed = self.follow(var)
                if var not in invariant:
                    self.built_in += needed

        wide = [var for var in trace.step.state + trace.xs if len(var.shape) > 1]
        self.batch = self.leader((wide[0], 0)) if wide else None
        for var in trace.step.fixed:
            if not self.has_batch(var):
                self.built_in += _weight_axes(nodes[var], _axes(var))

    def leader(self, axis: Axis) -> Axis:
        while axis in self.leaders:
            axis = self.leaders[axis]
        return axis

    def join(self, a: Axis, b: Axis) -> None:
        first, second = sorted(map(self.leader, (a, b)), key=lambda x: (x[0].serial, x[1]))
        if first != second and _length(a) == _length(b) > 1:
            self.leaders[second] = first

    def has_batch(self, var: Var) -> bool:
        if self.batch and _length(self.batch) == 1:
            return var.shape[:1] == (1,)
        return any(self.leader(axis) == self.batch for axis in _axes(var))

    def follow(self, var: Var) -> list[Axis]:
        """Join the axes that an operation's shape rule ties together.

        Return the axes that the rule does not mention, whose lengths must be built in.
        """
        assert var.primitive and var.primitive.shape_rule
        info = var.primitive.shape_rule(*[x.shape for x in var.inputs], **var.params)
        values = [*var.inputs, var]  # Shape rules number the result -1.
        left_out = {(number, axis) for number, x in enumerate(var.inputs) for _, axis in _axes(x)}
        left_out |= {(-1, axis) for _, axis in _axes(var)}

        def taken(group: Iterable[tuple[int, int]]) -> list[Axis]:
            left_out.difference_update(group)
            return [(values[number], axis) for number, axis in group]

        kept = [
            [(number, old), (-1, new)]
            for number, axes in enumerate(info.kept_axes)
            for old, new in axes.items()
        ]
        for group in (*kept, *info.any_length):
            for pair in itertools.combinations(taken(group), 2):
                self.join(*pair)
        self.regrouped += [(taken(old), taken(new)) for old, new in info.regrouped]
        return [(values[number], axis) for number, axis in left_out]

    def open_shapes(self) -> dict[Var, Shape]:
        """Each variable's shape, with a `Size` for each group that is not built in."""
        built_in = set(map(self.leader, self.built_in))

        def are_known(axes: Iterable[Axis]) -> bool:
            return all(_length(axis) < 2 or self.leader(axis) in built_in for axis in axes)

        # If an axis of 128 is built in, so are the 4 and the 32 that it is cut into, and so on.
        while found := [a + b for a, b in self.regrouped if are_known(a) != are_known(b)]:
            built_in.update(map(self.leader, itertools.chain(*found)))

        names = {self.batch: BATCH}

        def size(axis: Axis) -> int | Size:
            if are_known([axis]):
                return _length(axis)
            return names.setdefault(self.leader(axis), Size(f"n{len(names)}"))

        return {var: tuple(map(size, _axes(var))) for var in self.variables}


def _axes(var: Var) -> list[Axis]:
    return [(var, axis) for axis in range(len(var.shape))]


def _length(axis: Axis) -> int:
    var, number = axis
    return var.shape[number]


def _weight_axes(node: Node, axes: list[Axis]) -> list[Axis]:
    """The axes of a captured tensor to build in, because C loops of a known length are faster.

    These are the model's own sizes, which do not change: all the axes of a parameter, and the last
    axis of any other tensor that requires a gradient.
    """
    tensor: Tensor | None = node.tensor() if node.tensor else None
    if tensor is not None and tensor._is_parameter:
        return axes
    return axes[-1:] if node.requires_grad else []
