"""Turning a step into tasks, which all have one form. For each element of some shape:

    result = operation(operands)    or    result = combine(result, operation(operands))

The views of the operands and the result express the rest. In a reduction, the result has a stride
of 0 along some axes, and in a broadcast an operand has. A gather reads through a lookup, and a
scatter writes through one. Only `multinomial` has another form: it calls a C function for each row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ...autograd import ops
from ...autograd.core import Effect, Primitive
from ...autograd.creation import MULTINOMIAL
from ...autograd.ops.cumulative import CUMPROD
from ...autograd.ops.indexing import ALL, Key, patches, picking
from ...autograd.ops.reductions import CUMSUM
from ...autograd.ops.shapes import regrouping
from ...autograd.shape_rules import Shape
from ...tracing.ir import CONSTANT, Loop, Var
from ...tracing.sizes import Size
from ..totals import TOTAL
from .lowering import uses
from .product_axes import product_axes
from .toolchain import Unavailable
from .views import Buffer, Role, View, loop_order

REDUCTIONS = {ops.SUM: ops.add, ops.MAX: ops.maximum, ops.MIN: ops.minimum}
RUNNING = {CUMSUM: ops.add, CUMPROD: ops.multiply}


class RowsMix(Exception):
    """The step mixes the rows of the batch, so they cannot go through time separately."""


@dataclass(eq=False)
class Task:
    """One operation. Its views all have one shape, with the axes in the order of the loops."""

    operation: Var | None  # an elementwise operation, or None for a copy
    operands: list[View]
    result: View
    combine: Primitive | None = None
    running: View | None = None  # for `cumsum` and `cumprod`: gets each intermediate result
    is_product: bool = False  # the last three axes are a matrix product's rows, terms and columns
    starts_result: bool = False  # it is the first to combine into memory that holds nothing yet
    after: list[Task] = field(default_factory=list)  # the tasks that must run before it

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def is_call(self) -> bool:
        """Whether it is a call of a C function between the nests, and not a part of one."""
        return self.is_product or bool(self.operation and self.operation.primitive is MULTINOMIAL)

    def reads(self) -> Iterator[View]:
        yield from (view for operand in self.operands for view in operand.with_positions())
        yield from (lookup.positions for lookup in self.result.lookups)

    def writes(self) -> list[View]:
        return [self.result, self.running] if self.running else [self.result]


class Tasks:
    """The tasks of one step, in an order in which they can run.

    With `rows`, each row along that axis must depend on no other, or `RowsMix` is raised. With a
    `mask` too, the rows that it leaves out are skipped.
    """

    def __init__(self, loop: Loop, rows: Size | None, mask: Var | None) -> None:
        self.loop, self.rows = loop, rows
        self.tasks: list[Task] = []
        self.buffers: list[Buffer] = []
        self._writers: dict[Buffer, list[Task]] = defaultdict(list)
        self._views: dict[Var, View] = {}
        for var in loop.state:
            self._refuse_if(rows is not None and rows not in var.shape)
            self._views[var] = self._buffer("state", var)
        self._refuse_if(mask is not None and mask.shape[:1] != (rows,))
        self.mask = self._view(mask) if mask else None
        # The outputs that are not written yet, each with its buffer's role and variable. An output
        # that is computed in memory order goes straight there, and the others are copied at the
        # end.
        self._ends: list[tuple[Var, Role, Var]] = [
            *((var, "next", state) for var, state in zip(loop.next, loop.state)),
            *((var, "stacked", var) for var in loop.stacked),
        ]

        # An absorbed operation gets no task of its own: its only reader's task does it too.
        used, self._absorbed = uses(loop), set[Var]()
        for var in loop.operations:
            self._absorbed.update(x for x in var.inputs if used[x] == 1 and _absorbs(var, x))
        for var in loop.operations:
            if var not in self._absorbed:
                self._views[var] = self._add(var)
        for var, role, place in self._ends:
            self._copy(self._view(var), self._buffer(role, place))

    def _refuse_if(self, rows_mix: bool) -> None:
        if rows_mix:
            raise RowsMix

    def _buffer(
        self, role: Role, var: Var, shape: Shape | None = None, order: list[int] | None = None
    ) -> View:
        shape = var.shape if shape is None else shape
        self._refuse_if(shape.count(self.rows) > 1)
        rows = self.rows if self.rows in shape else None
        order = order or list(range(len(shape)))
        self.buffers.append(Buffer(role, var, len(self.buffers), shape, order, rows))
        return self.buffers[-1].whole()

    def _result(self, var: Var, shape: Shape, order: list[int]) -> View:
        """Memory for a value whose elements are computed in this order."""
        axes = [axis for axis in order if shape[axis] != 1]
        is_own = self.rows is None or self.rows in shape  # Otherwise every thread would write it.
        if is_own and axes == sorted(axes):
            for output, role, place in self._ends:
                if output is var:
                    self._ends.remove((output, role, place))
                    return self._buffer(role, place, shape)
        return self._buffer("total" if var.primitive is TOTAL else "scratch", var, shape, order)

    def _view(self, var: Var) -> View:
        if var not in self._views:
            role: Role = "fixed" if var in self.loop.fixed else "sequence"
            self._views[var] = self._buffer("constant" if var.primitive is CONSTANT else role, var)
        return self._views[var]

    def _add(self, var: Var) -> View:
        """Add the tasks of one operation. Return where its result is."""
        primitive = var.primitive
        assert primitive
        if primitive is CONSTANT:
            return self._view(var)
        if primitive is TOTAL:
            (x,) = var.inputs
            if x in self._absorbed and x.primitive is ops.SCATTER:
                return self._scatter(var, x)
            if x in self._absorbed and x.primitive is ops.SUM:
                return self._compute(var, x.inputs[0], ops.add, x.params["axis"])
            return self._compute(var, x, ops.add)
        if primitive in REDUCTIONS:
            return self._compute(var, var.inputs[0], REDUCTIONS[primitive], var.params["axis"])
        if primitive is ops.SCATTER:
            return self._scatter(var, var)
        if primitive.effect is Effect.VIEWS:
            return self._rearranged(var)
        if primitive.c:
            return self._compute(var, var)
        if primitive in RUNNING:
            return self._running(var)
        if primitive is ops.CONCATENATE:
            return self._joined(var)
        if primitive is MULTINOMIAL:
            return self._sampled(var)
        raise Unavailable(f"the C generator lacks {primitive.name}")

    def _compute(
        self, var: Var, terms: Var, combine: Primitive | None = None, axes: Collection[int] = ()
    ) -> View:
        """Add the task that computes `var` from `terms`, reduced by `combine` along the `axes`."""
        operation = terms if terms is var or terms in self._absorbed else None
        shape, is_total = terms.shape, var.primitive is TOTAL
        inputs = terms.inputs if operation else [terms]
        operands = [self._view(x).broadcast_to(shape) for x in inputs]
        axes = [axis for axis in axes if shape[axis] != 1]
        if self.rows:
            is_reduced = any(shape[axis] == self.rows for axis in axes)
            # A total may sum over the rows, but must have them. Any other sum must keep them apart.
            self._refuse_if(self.rows not in shape if is_total else is_reduced)

        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        product = operation and combine and product_axes(shape, operands, axes, self.rows, is_total)
        order = product.order if product else loop_order(shape, operands, self.rows)
        loops, operands = (product.loops, product.operands) if product else (order, operands)
        spans_rows = any(axis is not None and shape[axis] == self.rows for axis in loops[-3:])
        if self.mask and product and spans_rows:
            # The product needs evenly spaced rows, but skipping leaves gaps in the arrays.
            self._refuse_if(is_total and self.rows in kept)
            operands = [*map(self._in_scratch, operands)]
            result = self._buffer("total" if is_total else "scratch", var, kept, order)
        else:
            result = self._result(var, kept, order)
        combine = combine if axes or is_total else None
        task = Task(
            operation, operands, result.broadcast_to(shape), combine, is_product=bool(product)
        )
        self._append(task, loops)
        return self._reshaped(var, result)

    def _in_scratch(self, view: View) -> View:
        """The view, or a copy of it in scratch memory, where skipped rows leave no gaps."""
        if view.buffer.role == "scratch" or not view.moves_along(self.rows):
            return view
        shape = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides))
        order = loop_order(shape, [view], self.rows)
        copy = self._buffer("scratch", view.buffer.var, shape, order)
        return self._copy(view._replace(shape=shape), copy).broadcast_to(view.shape)

    def _rearranged(self, var: Var) -> View:
        source, *arrays = map(self._view, var.inputs)
        self._refuse_if(var.shape.count(self.rows) > 1)
        if var.primitive is ops.BROADCAST_TO:
            return source.broadcast_to(var.shape)
        if var.primitive is ops.TRANSPOSE:
            return source.transposed(var.params["axes"])
        if var.primitive is ops.INDEX:
            picked = self._indexed(source, var.params["key"], arrays)
            order = self._in_order(var.shape)
            return self._copy(picked, self._result(var, var.shape, order)) if arrays else picked
        return self._reshaped(var, source)

    def _reshaped(self, var: Var, source: View) -> View:
        _, old, new = regrouping(source.shape, var.shape)
        regrouped = [source.shape[axis] for axis in old] + [var.shape[axis] for axis in new]
        self._refuse_if(self.rows in regrouped)
        if view := source.reshaped(var.shape):
            return view
        copy = self._buffer("scratch", var, source.shape, self._in_order(source.shape))
        return self._reshaped(var, self._copy(source, copy))

    def _in_order(self, shape: Shape) -> list[int]:
        return loop_order(shape, [], self.rows)

    def _indexed(self, whole: View, key: Key, arrays: Sequence[View]) -> View:
        shape, parts, places, _ = picking(whole.shape, key, [each.shape for each in arrays])
        for axis, part in enumerate(parts):
            sizes = whole.shape[axis], shape[places[axis]] if axis in places else 1
            self._refuse_if(self.rows in sizes and part != ALL)
        return whole.indexed(key, arrays)

    def _scatter(self, var: Var, scatter: Var) -> View:
        result = self._result(var, var.shape, self._in_order(var.shape))
        for patch in patches(scatter.inputs, **scatter.params):
            values = self._view(patch.values)
            places = self._indexed(result, patch.key, [*map(self._view, patch.arrays)])
            if self.rows and self.rows not in var.shape:
                self._refuse_if((self.rows in places.shape) != (var.primitive is TOTAL))
            self._append(Task(None, [values], places, ops.add), self._in_order(places.shape))
        return result

    def _running(self, var: Var) -> View:
        source, axis = self._view(var.inputs[0]), var.params["axis"]
        self._refuse_if(var.shape[axis] == self.rows)
        order = loop_order(var.shape, [source], self.rows)
        result = self._result(var, var.shape, order)
        so_far = self._buffer("scratch", var, (*var.shape[:axis], 1, *var.shape[axis + 1 :]), order)
        assert var.primitive
        task = Task(None, [source], so_far.broadcast_to(var.shape), RUNNING[var.primitive], result)
        self._append(task, order)
        return result

    def _joined(self, var: Var) -> View:
        result = self._result(var, var.shape, self._in_order(var.shape))
        axis, start = var.params["axis"], 0
        for part in var.inputs:
            stop = start + part.shape[axis]
            place = self._indexed(result, (*[ALL] * axis, slice(start, stop)), [])
            self._copy(self._view(part), place)
            start = stop
        return result

    def _sampled(self, var: Var) -> View:
        weights, bits = map(self._view, var.inputs)
        self._refuse_if(self.rows in (weights.shape[-1], bits.shape[-1]))
        result = self._result(var, var.shape, self._in_order(var.shape))
        self._record(Task(var, [weights, bits], result))
        return result

    def _copy(self, source: View, result: View) -> View:
        self._append(Task(None, [source], result), loop_order(result.shape, [result], self.rows))
        return result

    def _append(self, task: Task, order: Sequence[int | None]) -> None:
        """Put a task's axes in the order of its loops, and record it."""
        self._refuse_if(task.shape.count(self.rows) > 1)
        axes = [axis for axis in order if axis is None or task.shape[axis] != 1]
        task.operands = [each.transposed(axes) for each in task.operands]
        task.result = task.result.transposed(axes)
        task.running = task.running and task.running.transposed(axes)
        self._record(task)

    def _record(self, task: Task) -> None:
        """Add a task to the list, and note what it has to wait for."""
        task.after = [x for view in task.reads() for x in self._writers[view.buffer]]
        if task.combine:
            earlier = self._writers[task.result.buffer]
            task.after += earlier[-1:]
            task.starts_result = not earlier and task.result.buffer.role != "total"
        for view in task.writes():
            self._writers[view.buffer].append(task)
        self.tasks.append(task)


def _absorbs(var: Var, operand: Var) -> bool:
    """Whether one task can do an operation together with an operand that nothing else reads."""
    if operand.primitive is ops.multiply:
        return var.primitive in (ops.SUM, TOTAL) and operand.dtype.kind == "f"
    return var.primitive is TOTAL and operand.primitive in (ops.SUM, ops.SCATTER)
