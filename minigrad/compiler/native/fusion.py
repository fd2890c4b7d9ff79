"""Grouping a step's tasks into few nests of loops.

Tasks of one shape share a nest, where each takes from the others only the element that they have
just computed. That stays in a register. Matrix products work on many rows at once, and so divide
the step into stages. Within a stage, each row goes through all the nests on its own.
"""

from __future__ import annotations

from typing import NamedTuple

from ...autograd.shape_rules import Shape
from ...tracing.sizes import Size, typical_size
from .expressions import works_on_integers
from .tasks import Task
from .views import Buffer

Nest = list[Task]


class Stage(NamedTuple):
    nests: list[Nest]
    products: list[Task]  # these come after the nests


def is_scalar(task: Task, rows: Size | None) -> bool:
    """Whether a task must take its elements one by one. Only floats and booleans go in vectors."""
    if not task.shape or task.shape[-1] == rows:
        return True
    if task.running and not task.result.strides[-1]:
        return True
    if task.combine and task.result.buffer.var.dtype.kind in "iu":
        return True
    if (made := task.operation) and works_on_integers([x.dtype for x in made.inputs], made.dtype):
        return True
    views = [*task.reads(), *task.writes()]
    return any(view.strides[-1] and view.buffer.var.dtype.kind in "iu" for view in views)


def takes_in_register(task: Task, writer: Task) -> bool:
    """Whether all that `task` reads from `writer` is the element that it has just computed."""
    written = {view.buffer for view in writer.writes()}
    read = [view for view in task.reads() if view.buffer in written]
    return not writer.combine and bool(read) and all(view == writer.result for view in read)


def stages(tasks: list[Task], rows: Size | None) -> list[Stage]:
    """Group tasks into stages. Small nests go first, so that more tasks can join a large one."""
    # Two tasks can share a nest only if they need the same loops.
    loops: dict[Task, tuple[Shape, bool]] = {x: (x.shape, is_scalar(x, rows)) for x in tasks}
    pending, found = dict.fromkeys(tasks), []

    def ready(products: bool) -> list[Task]:
        return [
            x for x in pending if x.is_product == products and pending.keys().isdisjoint(x.after)
        ]

    while pending:
        nests = []
        while candidates := ready(products=False):
            first = min(candidates, key=lambda task: typical_size(task.shape))
            nest: Nest = []
            for task in pending:
                if loops[task] == loops[first] and not task.is_product:
                    waits_for = filter(pending.__contains__, task.after)
                    if all(x in nest and takes_in_register(task, x) for x in waits_for):
                        nest.append(task)
            nests.append(nest)
            pending = {task: None for task in pending if task not in nest}
        products = ready(products=True)
        found.append(Stage(nests, products))
        pending = {task: None for task in pending if task not in products}
    _postpone(tasks, found, loops)
    return [Stage([*filter(None, nests)], products) for nests, products in found]


def _postpone(
    tasks: list[Task], stages: list[Stage], loops: dict[Task, tuple[Shape, bool]]
) -> None:
    """Move each computation into the nest that first needs it, to keep it out of memory."""
    groups = [group for stage in stages for group in (*stage.nests, stage.products)]
    place = {task: number for number, group in enumerate(groups) for task in group}
    readers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in reversed(tasks):
        first = min(map(place.__getitem__, readers[task]), default=place[task])
        earliest = [x for x in readers[task] if place[x] == first]
        fuses = [takes_in_register(x, task) and loops[x] == loops[task] for x in earliest]
        if first > place[task] and all(fuses) and not any(x.is_product for x in (task, *earliest)):
            groups[place[task]].remove(task)
            groups[first].insert(0, task)
            place[task] = first
        for writer in task.after:
            readers[writer].append(task)


def in_memory(stages: list[Stage]) -> dict[Buffer, bool]:
    """The buffers that need memory: True if for all rows at once, and False if for one row."""
    needed: set[Buffer] = set()
    used_in: dict[Buffer, set[int]] = {}
    for number, stage in enumerate(stages):
        for nest in stage.nests:
            in_registers = {task.result for task in nest if not task.combine}
            for task in nest:
                needed.update(view.buffer for view in task.reads() if view not in in_registers)
                if task.combine or task.result.buffer.role != "scratch":
                    needed.update(view.buffer for view in task.writes())
                for view in (*task.reads(), *task.writes()):
                    used_in.setdefault(view.buffer, set()).add(number)
        for view in (view for task in stage.products for view in (*task.operands, task.result)):
            needed.add(view.buffer)
            used_in.setdefault(view.buffer, set()).update([number, number + 1])  # all rows
    return {buffer: len(numbers) > 1 for buffer, numbers in used_in.items() if buffer in needed}
