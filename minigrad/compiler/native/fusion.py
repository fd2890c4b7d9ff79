"""Loop fusion: grouping a step's tasks into as few nests of loops as possible.

Tasks of one shape can share a nest if each reads from the others only the element that they have
just computed, which stays in a register. Matrix products work on many rows at once, so they divide
the step into stages. Within a stage, each row goes through all the nests on its own.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple

from ...autograd.shape_rules import Shape
from ...tracing.sizes import Size, typical_size
from .expressions import works_on_integers
from .tasks import Task
from .views import Buffer

Nest = list[Task]

LONGEST = 64  # the most tasks in a nest, as a C compiler is slow on long functions


class Stage(NamedTuple):
    nests: list[Nest]
    calls: list[Task]  # the matrix products and samplings, which run after the nests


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
    """Whether `task` reads from `writer` only the element that `writer` has just computed."""
    written = {view.buffer for view in writer.writes()}
    read = [view for view in task.reads() if view.buffer in written]
    return not writer.combine and bool(read) and all(view == writer.result for view in read)


def stages(tasks: list[Task], rows: Size | None) -> list[Stage]:
    """Schedule the tasks into stages of fused nests.

    Small nests go first, so that as many tasks as possible are ready to join each large one.
    """
    loops: dict[Task, tuple[Shape, bool]] = {x: (x.shape, is_scalar(x, rows)) for x in tasks}
    sizes = {task: typical_size(task.shape) for task in tasks}
    numbers = {task: number for number, task in enumerate(tasks)}
    waits_for = {task: set(task.after) for task in tasks}
    readers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for writer in waits_for[task]:
            readers[writer].append(task)
    ready = {task for task in tasks if not task.after}

    def take(task: Task) -> list[Task]:
        """Mark a task as done. Return those that waited only for it."""
        for reader in readers[task]:
            waits_for[reader].remove(task)
        freed = [reader for reader in readers[task] if not waits_for[reader]]
        ready.remove(task)
        ready.update(freed)
        return freed

    def nest_like(first: Task) -> Nest:
        """A nest of all the tasks that are or become ready, and can share loops with `first`."""
        nest: dict[Task, None] = {}

        def fits(task: Task) -> bool:
            in_registers = all(takes_in_register(task, x) for x in task.after if x in nest)
            return loops[task] == loops[first] and not task.is_call and in_registers

        queue = sorted(numbers[task] for task in ready if fits(task))
        while queue:
            task = tasks[heapq.heappop(queue)]
            nest[task] = None
            for freed in filter(fits, take(task)):
                heapq.heappush(queue, numbers[freed])
        return list(nest)

    found = []
    while ready:
        nests = []
        while candidates := [task for task in ready if not task.is_call]:
            nests.append(nest_like(min(candidates, key=lambda x: (sizes[x], numbers[x]))))
        found.append(Stage(nests, sorted(ready, key=numbers.__getitem__)))
        for task in found[-1].calls:
            take(task)
    _postpone(tasks, found, loops, readers)
    return [Stage(_cut(nests), calls) for nests, calls in found]


def _cut(nests: list[Nest]) -> list[Nest]:
    return [nest[at : at + LONGEST] for nest in nests for at in range(0, len(nest), LONGEST)]


def _postpone(
    tasks: list[Task],
    stages: list[Stage],
    loops: dict[Task, tuple[Shape, bool]],
    readers: dict[Task, list[Task]],
) -> None:
    """Move each task into the nest that first reads its result, to keep that out of memory."""
    groups = [group for stage in stages for group in (*stage.nests, stage.calls)]
    place = {task: number for number, group in enumerate(groups) for task in group}
    for task in reversed(tasks):
        first = min(map(place.__getitem__, readers[task]), default=place[task])
        there = [x for x in readers[task] if place[x] == first]
        fit = [takes_in_register(x, task) and loops[x] == loops[task] for x in there]
        if first > place[task] and all(fit) and not any(x.is_call for x in (task, *there)):
            groups[place[task]].remove(task)
            groups[first].insert(0, task)
            place[task] = first


def in_memory(stages: list[Stage]) -> dict[Buffer, bool]:
    """The buffers that need memory, and whether each must hold all the rows of a tile at once.

    A buffer that only one stage uses needs room for just one row.
    """
    needed: set[Buffer] = set()
    users: dict[Buffer, set[int]] = {}  # the numbers of the stages that use each buffer
    for number, stage in enumerate(stages):
        for nest in stage.nests:
            in_registers = {task.result for task in nest if not task.combine}
            for task in nest:
                needed.update(view.buffer for view in task.reads() if view not in in_registers)
                if task.combine or task.result.buffer.role != "scratch":
                    needed.update(view.buffer for view in task.writes())
                for view in (*task.reads(), *task.writes()):
                    users.setdefault(view.buffer, set()).add(number)
        for view in (view for task in stage.calls for view in (*task.operands, task.result)):
            needed.add(view.buffer)
            users.setdefault(view.buffer, set()).update([number, number + 1])
    return {buffer: len(numbers) > 1 for buffer, numbers in users.items() if buffer in needed}
