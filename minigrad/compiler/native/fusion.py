"""Grouping a step's operations into few loops.

Products work on all rows at once, and divide the step into stages. Within a stage, each row goes
through a few passes along its columns. Operations share a pass, and so hand their results on in
registers, unless one needs the whole of another's row: a slice, a reduction or a broadcast does.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...autograd.graph import Node
from ..loop import Level, op
from ..schedule import Schedule
from .rows import REDUCTIONS, Rows, expression

Role = Literal["fixed", "weight", "sequence", "state", "next", "stacked", "total", "scratch"]


@dataclass(eq=False)
class Buffer:
    """Rows of one value in memory. Scratch is the loop's own; the rest are arguments."""

    role: Role
    node: Node
    width: int
    writers: list[Task] = field(default_factory=list)
    readers: list[Task] = field(default_factory=list)


class Span(NamedTuple):
    buffer: Buffer
    start: int
    width: int


@dataclass(eq=False)
class Task:
    kind: Literal["compute", "reduce", "copy", "accumulate", "product", "products"]
    node: Node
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
        is_whole = span.width == span.buffer.width == self.width and not self.kind.startswith(
            "product"
        )
        return is_whole and len(writers) == 1 and writers[0].kind == "compute"


class Plan:
    """The buffers and tasks of one step."""

    def __init__(self, schedule: Schedule, rows: Rows) -> None:
        self.rows, self.levels = rows, schedule.levels
        self.tasks: list[Task] = []
        self.buffers: dict[tuple[object, ...], Buffer] = {}
        loop = schedule.loop
        self.spans = {node: self._span("state", node) for node in loop.state}
        for node in schedule.step:
            self._add(node)
        for node, state in zip(loop.next, loop.state):
            self._task("copy", node, [self._read(node, state)], self._span("next", state))
        for node in schedule.writes:
            self._task("copy", node, [self._read(node, node)], self._span("stacked", node))
        self._postpone()

    def _span(self, role: Role, node: Node, width: int | None = None) -> Span:
        width = self.rows.width(node) if width is None else width
        return Span(
            self.buffers.setdefault((role, node, width), Buffer(role, node, width)), 0, width
        )

    def _read(self, node: Node, user: Node) -> Span:
        if self.levels[node] == Level.FIXED:
            return self._span("fixed", node, self.rows.width(node, user))
        return self.spans.get(node) or self._span("sequence", node)

    def _add(self, node: Node) -> None:
        name, source = op(node), node.inputs[0]
        if name.startswith("total"):
            operands = [self._read(each, each) for each in node.inputs]
            kind = "products" if name == "total_of_products" else "accumulate"
            self._task(kind, node, operands, self._span("total", node, operands[-1].width))
        elif name in ("index", "reshape", "transpose"):  # a view of its operand's rows
            buffer, start, _ = self._read(source, source)
            start += (self.rows.offset(node) or 0) if name == "index" else 0
            self.spans[node] = Span(buffer, start, self.rows.width(node))
        else:
            result = self.spans[node] = self._span("scratch", node)
            if expression(node):
                self._task("compute", node, [self._read(x, node) for x in node.inputs], result)
            elif name in REDUCTIONS:
                self._task("reduce", node, [self._read(source, source)], result)
            elif name == "matmul":
                weight = self._span("weight", node.inputs[1], result.width)
                self._task("product", node, [self._read(source, source), weight], result)
            else:  # joining: each part is copied to its columns
                start = 0
                for part in (self._read(each, each) for each in node.inputs):
                    self._task("copy", node, [part], Span(result.buffer, start, part.width))
                    start += part.width

    def _task(self, kind: Any, node: Node, operands: list[Span], result: Span) -> None:
        """Add a task at the earliest place where its operands are ready."""
        task = Task(
            kind, node, operands, result, (operands[0] if kind == "reduce" else result).width
        )
        ready = [(0, 1)]
        for span in operands:
            span.buffer.readers.append(task)
            wait = not task.takes_in_register(span)
            ready += [(writer.stage, writer.depth + wait) for writer in span.buffer.writers]
        task.stage, task.depth = max(ready)
        if kind.startswith("product"):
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
