"""Writing a whole loop in C. All its names are generated, so no user's text gets into it."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...tracing.sizes import Size
from .expressions import held_as, stored_as
from .fusion import in_memory, stages
from .nests import NestWriter, address, block, each_row, indices, loop
from .products import CHUNK, ProductWriter
from .tasks import Task, Tasks
from .views import Buffer, Count, View, count

TEMPLATE = """\
{nests}/* Without `work`, it only returns how many counts that must hold. */
{attributes}count run(const count *given, Array *const *array, Array *work,
        Pack *pack, Product *product) {{
    const count steps = given[0], reverse = given[1], thread = given[2];
    const count start = given[3], stop = given[4], skips = given[5];
    const int is_brief = steps * (stop - start) <= 3;
    count used = 0, gathered = 0, *const fault = work ? work->data : 0;
{reserving}
    if (!work) return used / sizeof(count) + 16;
    *fault = 0;
{setup}
    const count tiles = (stop - start + together - 1) / together;
    for (count tile = 0; tile < tiles; tile++) {{
        const count first = start + (stop - start) * tile / tiles;
        const count all_rows = start + (stop - start) * (tile + 1) / tiles - first;
        count rows = all_rows, chosen[MOST_ROWS];
        for (count r = 0; r < rows; r++) chosen[r] = r;
        for (count done = 0; done < steps; done++) {{
            const count t = reverse ? steps - 1 - done : done;
{step}
        }}
    }}
    return *fault;
}}
"""
MANY_NESTS = 12  # Inlining more nests than this would make the C compiler slow.
MANY_BUFFERS = 150  # So would optimising a `run` with more pointers; see UNOPTIMISED in loop.h.
FIRST_SIZE = 6  # the position in `given` at which the sizes start
CROWDING = 64  # A scatter's terms count this many times, since most may go to a few places.
LAST_OF_ALL = "done == steps - 1 && tile == tiles - 1"

# For each role of buffer, the index into the first axis of its array.
TURNS = {
    "sequence": "t",
    "stacked": "t",
    "state": "turn({}, t + reverse)",
    "next": "turn({}, t + !reverse)",
    "total": "thread",
}


class Writer:
    """`source` is the C function. It takes the `sizes`, and an array for each of `arguments`."""

    def __init__(self, tasks: Tasks, real: np.dtype) -> None:
        self.rows, fused = tasks.rows, stages(tasks.tasks, tasks.rows)
        needed = in_memory(fused)
        self.arguments = [x for x in tasks.buffers if x.role not in ("constant", "scratch")]
        self.sizes = sorted(tasks.loop.sizes)
        self.types = {"r": "count", "row": "count", "fault": "count *"}
        self.types |= {size.name: "count" for size in self.sizes}
        for buffer in tasks.buffers:
            self.types[f"p{buffer.number}"] = f"{stored_as(buffer.var.dtype)} *"
            self.types[f"down{buffer.number}"] = "count"
        self.reserving: list[str] = []
        self.setup: list[str] = []
        self.step: list[str] = []

        # First the pointers, then the stages, and last the upkeep of the totals over time.
        for number, buffer in enumerate(self.arguments):
            self._point_at_array(buffer, f"array[{number}]")
        for buffer, for_all_rows in needed.items():
            if buffer.role == "scratch":
                self._point_at_scratch(buffer, for_all_rows)
        if tasks.mask:
            self.step.append(self._choose_rows(tasks.mask))
        products = ProductWriter(self.rows, self._reserve)
        nests = [
            NestWriter(nest, self.rows, real, needed).source
            for stage in fused
            for nest in stage.nests
        ]
        functions, nest_calls = self._functions(nests)
        for stage in fused:
            by_rows: list[str] = []
            for nest in stage.nests:  # A nest without rows never depends on one with rows.
                lines = by_rows if self.rows in nest[0].shape else self.step
                lines.append(next(nest_calls))
            if by_rows:
                self.step.append(each_row(by_rows))
            for task in stage.calls:
                self.step += products.step(task) if task.is_product else [self._sample(task)]
        for task in tasks.tasks:
            if task.result.buffer.role == "total":
                lines = products.totals if products.gathers(task) else self.step
                lines.append(self._tally(task))
        if products.totals:
            is_due = f"gathered + together > {CHUNK} || ({LAST_OF_ALL})"
            self.step.append("gathered += rows;")
            self.step.append(block(f"if ({is_due}) {{", [*products.totals, "gathered = 0;"]))
        for buffer in self.arguments:
            if buffer.role == "total":  # each tile has its own part of a total that has rows
                is_last = "done == steps - 1" if buffer.rows else LAST_OF_ALL
                self.setup.append(f"Sums sums{buffer.number} = {{0}};")
                self.step.append(f"if ({is_last}) finish_all({_sums(buffer)});")

        lasting = [x for x, for_all in needed.items() if for_all or x.role != "scratch"]
        row_size = _total([x.row_size for x in lasting if x.rows])
        self.reserving[:0] = [
            *(f"const count {x} = given[{at}];" for at, x in enumerate(self.sizes, FIRST_SIZE)),
            f"const count row_size = {row_size};",
            f"const count weight_size = {_total(products.weight_sizes)};",
            "const count together = rows_together(stop - start, row_size, weight_size);",
        ]
        is_long = len({*self.arguments, *needed}) > MANY_BUFFERS
        is_inline = len(nests) <= MANY_NESTS and not is_long
        kind = "INLINE void" if is_inline else "static __attribute__((noinline)) void"
        self.source = TEMPLATE.format(
            nests="".join(f"{kind} {function}\n\n" for function in functions),
            attributes="UNOPTIMISED " if is_long else "",
            reserving=_indented(self.reserving, 1),
            setup=_indented(self.setup + products.setup, 1),
            step=_indented(self.step, 3),
        )

    def _choose_rows(self, mask: View) -> str:
        """The C that lists this step's real rows. The padded rows only keep their state."""
        states = {x.var: x for x in self.arguments if x.role == "state"}
        copies = []
        for new in (x for x in self.arguments if x.role == "next"):
            ends = (f"p{x.number} + row * {new.row_size}" for x in (new, states[new.var]))
            size = f"{new.row_size} * sizeof({stored_as(new.var.dtype)})"
            copies.append(f"__builtin_memcpy({', '.join(ends)}, {size});")
        choice = f"if (!skips || *({address(mask, ['r'])})) chosen[rows++] = row;"
        return "rows = 0;\n" + loop("row", "all_rows", [choice, block("else {", copies)])

    def _sample(self, task: Task) -> str:
        """Call `multinomial` in loop.h for each row, with a copy of its weights as doubles."""
        assert task.operation
        (weights, bits), result = task.operands, task.result
        *rows, classes = weights.shape
        at, room = indices(tuple(rows), self.rows), f"room{result.buffer.number}"
        self._reserve(room, count([classes]), "Class")
        dtype = weights.buffer.var.dtype
        weight = held_as(f"*({address(weights, [*at, 'i'])})", dtype, dtype)
        sizes = f"{classes}, {result.shape[-1]}, {task.operation.params['distinct']}"
        lines = [
            loop("i", classes, [f"{room}[i] = (Class){{{weight}, i}};"]),
            f"multinomial({room}, {sizes}, {address(bits, at)}, {address(result, at)}, fault);",
        ]
        if rows == [self.rows]:
            return each_row(lines)
        return loop(at[0], rows[0], lines) if rows else "\n".join(lines)

    def _tally(self, task: Task) -> str:
        """Count the terms that a task has added to a total over time; see `Sums` in loop.h."""
        shape = [Size("rows") if size == self.rows else size for size in task.shape]
        if task.is_product:
            del shape[-2]  # it sums along this axis first, and adds the result as one term
        if task.result.lookups:
            shape.append(CROWDING)
        return f"tally_all({_sums(task.result.buffer)}, {count(shape)});"

    def _functions(self, nests: list[str]) -> tuple[list[str], Iterator[str]]:
        """C functions for the nests, and a call for each nest.

        Nests that differ only in their buffers and sizes share a function, which is built once.
        """
        alike: dict[str, dict[int, list[str]]] = defaultdict(dict)
        for number, nest in enumerate(nests):
            form, arguments = self._form(nest)
            alike[form][number] = arguments
        functions, calls = list[str](), {}
        for form, members in alike.items():
            # For each gap, `gaps` has the word that each member puts there. A number on which all
            # agree is written into the function, and the other words become its parameters.
            name, gaps = f"nest{len(functions)}", list(zip(*members.values()))
            passed = [x for x in dict.fromkeys(gaps) if x[0] in self.types or len(set(x)) > 1]
            names = {
                x: f"{x[0].rstrip('0123456789') or 'size'}_{at}" for at, x in enumerate(passed)
            }
            parameters = ", ".join(f"{self.types.get(x[0], 'count')} {names[x]}" for x in passed)
            body, *rest = re.split("@.*?@", form)
            body += "".join(names.get(gap, gap[0]) + text for gap, text in zip(gaps, rest))
            functions.append(f"{name}({parameters}) {body}")
            for at, number in enumerate(members):
                calls[number] = f"{name}({', '.join(gap[at] for gap in passed)});"
        return functions, map(calls.__getitem__, range(len(nests)))

    def _form(self, nest: str) -> tuple[str, list[str]]:
        """The nest with a gap such as `@count@` for each pointer and size, and what was there."""
        arguments = []

        def gap(word: re.Match[str]) -> str:
            if not (word[0] in self.types or word[0].isdecimal()):
                return word[0]
            arguments.append(word[0])
            return f"@{self.types.get(word[0], 'count')}@"

        return re.sub(r"(?:e[+-]|[\w.])+", gap, nest), arguments

    def _reserve(self, name: str, size: Count | str, type: str = "real") -> None:
        self.reserving.append(f"{type} *const {name} = RESERVE({type}, {size});")

    def _point_at_scratch(self, buffer: Buffer, for_all_rows: bool) -> None:
        size = str(buffer.row_size)
        if buffer.down:
            stride = f"spaced({size})" if for_all_rows else 0
            self.reserving.append(f"const count {buffer.down} = {stride};")
            size = f"{buffer.down} * together" if for_all_rows else size
        self._reserve(f"p{buffer.number}", size, stored_as(buffer.var.dtype))

    def _point_at_array(self, buffer: Buffer, array: str) -> None:
        """Declare a pointer such as `p3`, at the tile's first row of buffer 3 at this step."""
        n, type, has_turns = buffer.number, stored_as(buffer.var.dtype), buffer.role in TURNS
        self.setup.append(f"{type} *const data{n} = {array}->data;")
        place = f"data{n}"
        if has_turns:
            self.setup.append(f"const count step{n} = STRIDE({type}, {array}, 0);")
            place += f" + {TURNS[buffer.role].format(array)} * step{n}"
        if buffer.down:
            self.setup.append(
                f"const count {buffer.down} = STRIDE({type}, {array}, {has_turns:d});"
            )
        if buffer.rows:
            place += f" + first * {buffer.whole().strides[buffer.shape.index(buffer.rows)]}"
        lines = self.step if has_turns or buffer.rows else self.setup
        lines.append(f"{type} *const p{n} = {place};")


def _sums(total: Buffer) -> str:
    """The arguments by which `tally_all` and `finish_all` know a total."""
    size = f"all_rows * {total.row_size}" if total.rows else total.row_size
    return f"&sums{total.number}, p{total.number}, {size}"


def _total(counts: list[Count]) -> str:
    known = sum(each.factor for each in counts if not each.sizes)
    return " + ".join(map(str, [known, *(each for each in counts if each.sizes)]))


def _indented(lines: list[str], levels: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)
