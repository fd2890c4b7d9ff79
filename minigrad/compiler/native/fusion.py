"""Grouping a step's operations into few loops.

Products work on all rows at once, and divide the step into stages. Within a stage, each row goes
through a few passes along its columns. Operations share a pass, and so hand their results on in
registers, unless one needs the whole of another's row: a slice, a reduction or a broadcast does.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...autograd import ops
from ...autograd.primitive import Effect
from ..ir import Level, Loop, Var
from ..totals import TOTAL_OF_PRODUCTS, TOTALS
from .rows import REDUCTIONS, Rows

Role = Literal["fixed", "weight", "sequence", "state", "next", "stacked", "total", "scratch"]
Kind = Literal["compute", "reduce", "copy", "total", "product", "total of products"]
PRODUCTS = ("product", "total of products")


@dataclass(eq=False)
class Buffer:
    """Rows of one value in memory. Scratch is the loop's own; the rest are arguments."""

    role: Role
    var: Var
    width: int
    writers: list[Task] = field(default_factory=list)
    readers: list[Task] = field(default_factory=list)


class Span(NamedTuple):
    buffer: Buffer
    start: int
    width: int


@dataclass(eq=False)
class Task:
    kind: Kind
    var: Var
    operands: list[Span]
    result: Span
    width: int  # of the pass that it belongs in
    stage: int = 0
    depth: int = 0  # 0 for a product; passes count from 1

    @property
    def place(self) -> tuple[int, int, int]:
        return self.stage, self.depth, self.width

    def takes_in_register(self, span: Span) -> bool:
        """Could this task have the operand straight from the task that computes it?"""
        writers = span.buffer.writers
        is_whole = span.width == span.buffer.width == self.width and self.kind not in PRODUCTS
        return is_whole and len(writers) == 1 and writers[0].kind == "compute"


class Plan:
    """The buffers and tasks of one step."""

    def __init__(self, loop: Loop, rows: Rows) -> None:
        self.rows, self.levels = rows, loop.levels
        self.tasks: list[Task] = []
        self.buffers: dict[tuple[object, ...], Buffer] = {}
        self.spans = {var: self._span("state", var) for var in loop.state}
        for var in loop.operations:
            self._add(var)
        for var, state in zip(loop.next, loop.state):
            self._task("copy", var, [self._read(var, state)], self._span("next", state))
        for var in loop.stacked:
            self._task("copy", var, [self._read(var, var)], self._span("stacked", var))
        self._postpone()

    def _span(self, role: Role, var: Var, width: int | None = None) -> Span:
        width = self.rows.width(var) if width is None else width
        return Span(self.buffers.setdefault((role, var, width), Buffer(role, var, width)), 0, width)

    def _read(self, var: Var, user: Var) -> Span:
        if self.levels[var] == Level.FIXED:
            return self._span("fixed", var, self.rows.width(var, user))
        return self.spans.get(var) or self._span("sequence", var)

    def _add(self, var: Var) -> None:
        primitive, source = var.primitive, var.inputs[0]
        assert primitive
        if primitive in TOTALS:
            operands = [self._read(each, each) for each in var.inputs]
            kind: Kind = "total of products" if primitive is TOTAL_OF_PRODUCTS else "total"
            self._task(kind, var, operands, self._span("total", var, operands[-1].width))
        elif primitive.effect is Effect.VIEWS and not primitive.c:
            buffer, start, _ = self._read(source, source)
            start += self.rows.offset(var) or 0
            self.spans[var] = Span(buffer, start, self.rows.width(var))
        else:
            result = self.spans[var] = self._span("scratch", var)
            if primitive.c:
                self._task("compute", var, [self._read(x, var) for x in var.inputs], result)
            elif primitive in REDUCTIONS:
                self._task("reduce", var, [self._read(source, source)], result)
            elif primitive is ops.MATMUL:
                weight = self._span("weight", var.inputs[1], result.width)
                self._task("product", var, [self._read(source, source), weight], result)
            else:  # joining: each part is copied to its columns
                start = 0
                for part in (self._read(each, each) for each in var.inputs):
                    self._task("copy", var, [part], Span(result.buffer, start, part.width))
                    start += part.width

    def _task(self, kind: Kind, var: Var, operands: list[Span], result: Span) -> None:
        """Add a task at the earliest place where its operands are ready."""
        width = operands[0].width if kind == "reduce" else result.width
        task = Task(kind, var, operands, result, width)
        ready = [(0, 1)]
        for span in operands:
            span.buffer.readers.append(task)
            wait = 0 if task.takes_in_register(span) else 1
            ready += [(writer.stage, writer.depth + wait) for writer in span.buffer.writers]
        task.stage, task.depth = max(ready)
        if kind in PRODUCTS:
            task.stage, task.depth = task.stage + 1, 0
        result.buffer.writers.append(task)
        self.tasks.append(task)

    def _postpone(self) -> None:
        """Move each computation into the pass that first needs it, to keep it out of memory."""
        for task in reversed(self.tasks):
            if task.kind == "compute":
                buffer = task.result.buffer
                first = min((reader.stage, reader.depth) for reader in buffer.readers)
                if all(
                    reader.takes_in_register(span)
                    for reader in buffer.readers
                    for span in reader.operands
                    if span.buffer is buffer and (reader.stage, reader.depth) == first
                ):
                    task.stage, task.depth = first

    def stages(self) -> list[tuple[list[Task], list[list[Task]]]]:
        """For each stage, its products and then its passes."""
        groups = defaultdict(list)
        for task in self.tasks:
            groups[task.place].append(task)
        stages: dict[int, tuple[list[Task], list[list[Task]]]] = {}
        for (stage, depth, _), tasks in sorted(groups.items()):
            products, passes = stages.setdefault(stage, ([], []))
            if depth:
                passes.append(tasks)
            else:
                products.extend(tasks)
        return list(stages.values())
