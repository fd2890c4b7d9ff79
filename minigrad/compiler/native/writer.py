"""Spelling a plan out in C. The text holds numbered names and sizes, and nothing of the user's."""

from __future__ import annotations

import textwrap

from ..ir import Var
from ..totals import TOTAL_OF_PRODUCTS
from .fusion import Buffer, Plan, Span, Task
from .rows import REDUCTIONS

TILE = 64  # rows that go through time together
CHUNK = 256  # rows that are gathered, over several steps, for one product of a weight's gradient

ARGUMENTS = ("state", "weight", "fixed", "sequence", "stacked", "total")  # roles, in this order

TEMPLATE = """\
void run(count steps, count reverse, count thread, count start, count stop,
         const Array *const *array, Pack *pack, Product *product) {{
    real *const work = ALIGNED(array[0]->data);
{setup}
    count tiles = (stop - start + {tile} - 1) / {tile}, gathered = 0;
    for (count tile = 0; tile < tiles; tile++) {{
        const count first = start + (stop - start) * tile / tiles;
        const count rows = start + (stop - start) * (tile + 1) / tiles - first;
        for (count done = 0; done < steps; done++) {{
            const count t = reverse ? steps - 1 - done : done;
{step}
        }}
    }}
}}
"""


def padded(width: int) -> int:
    """A width in whole vectors, on any processor."""
    return -(-width // 16) * 16


def _indented(lines: list[str], levels: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)


def _block(opening: str, lines: list[str], closing: str = "}") -> str:
    return "\n".join([opening, _indented(lines), closing])


class Writer:
    """`source` is the C function, whose `array` lists room for `work_size` numbers and then the
    `arguments`."""

    def __init__(self, plan: Plan) -> None:
        self.numbers = {buffer: number for number, buffer in enumerate(plan.buffers.values())}
        self.arguments = [x for role in ARGUMENTS for x in self.numbers if x.role == role]
        self.work_size = 16  # the slack for aligning it
        self.setup: list[str] = []
        self.step: list[str] = []
        self.gathered: dict[tuple[Span, bool], str] = {}
        self.in_memory = {buffer for buffer in self.numbers if _needs_memory(buffer)}

        for buffer in self.numbers:
            self._declare(buffer)
        for products, passes in plan.stages():
            self.step += [self._product(task) for task in products if task.kind == "product"]
            if passes:
                loops = [self._pass(tasks) for tasks in passes]
                self.step.append(_block("EACH_ROW {", loops))
        self._sum_products([task for task in plan.tasks if task.kind == "total of products"])
        setup, step = _indented(self.setup), _indented(self.step, 3)
        self.source = TEMPLATE.format(setup=setup, step=step, tile=TILE)

    def _reserve(self, name: str, size: int) -> None:
        self.setup.append(f"real *const {name} = work + {self.work_size - 16};")
        self.work_size += size

    def _declare(self, buffer: Buffer) -> None:
        """`p3` points at the tile's first row of buffer 3, and `down3` is its stride."""
        n, width = self.numbers[buffer], padded(buffer.width)
        if buffer.role == "scratch":
            if buffer in self.in_memory:
                stages = {task.stage for task in buffer.writers + buffer.readers}
                one_row = len(stages) == 1 and buffer.writers[0].kind != "product"
                down = 0 if one_row else _spaced(width)
                self._reserve(f"p{n}", down * (TILE - 1) + width)
                self.setup.append(f"const count down{n} = {down};")
            return
        role, var = ("state" if buffer.role == "next" else buffer.role), buffer.var
        index = [(x.role, x.var, x.width) for x in self.arguments].index((role, var, buffer.width))
        array = f"array[{index + 1}]"
        data, step, row = f"data{n}", f"step{n}", f"down{n}"
        self.setup += [
            f"real *const {data} = {array}->data;",
            f"const count {step} = stride({array}, 0), {row} = stride({array}, 1);",
        ]
        if role == "weight":
            depth = var.shape[0]
            self._reserve(f"p{n}", depth * width)
            self.setup.append(
                f"pack({depth}, {buffer.width}, {data}, {step}, {row}, p{n}, {depth}, 0);"
            )
        elif var.primitive is TOTAL_OF_PRODUCTS:
            self.setup.append(f"real *const p{n} = {data} + thread * {step};")
        else:
            turns = {"state": "(done & 1)", "next": "(~done & 1)", "total": "thread"}
            start = f"{data} + {turns.get(buffer.role, 't')} * {step} + first * down{n}"
            self.step.append(f"real *const p{n} = {start};")

    def _rows(self, span: Span) -> str:
        """A span as two arguments: its first row and its stride."""
        n = self.numbers[span.buffer]
        return f"p{n} + {span.start}, down{n}"

    def _address(self, span: Span) -> str:
        n = self.numbers[span.buffer]
        return f"p{n} + r * down{n} + {span.start}"

    def _product(self, task: Task) -> str:
        left, weight = task.operands
        sizes, right = f"rows, {weight.width}, {left.width}", f"p{self.numbers[weight.buffer]}"
        operands = f"{self._rows(left)}, 1, {right}, {left.width}"
        return f"product({sizes}, {operands}, {self._rows(task.result)}, 0);"

    def _pass(self, tasks: list[Task]) -> str:
        before, body, after = [], [], []
        registers: dict[Span, str] = {}

        def read(span: Span) -> str:
            if span not in registers:
                address = self._address(span)
                value = f"splat(*({address}))" if span.width == 1 else f"load({address} + j, m)"
                registers[span] = f"in{len(registers)}"
                body.append(f"vec {registers[span]} = {value};")
            return registers[span]

        for task in tasks:
            operands = [read(span) for span in task.operands]
            name, address = f"v{self.numbers[task.result.buffer]}", self._address(task.result)
            if task.kind == "compute":
                registers[task.result] = name
                body.append(f"vec {name} = {_expression(task.var, operands)};")
                if task.result.buffer in self.in_memory:
                    body.append(f"store({address} + j, {name}, m);")
            elif task.kind == "reduce":
                assert task.var.primitive
                combine, neutral = REDUCTIONS[task.var.primitive]
                before.append(f"vec {name} = splat({neutral});")
                body.append(
                    f"{name} = v_{combine}({name}, first_lanes({operands[0]}, m, {neutral}));"
                )
                after.append(f"*({address}) = reduce_{combine}({name});")
            else:
                earlier = f"load({address} + j, m) + " if task.kind == "total" else ""
                body.append(f"store({address} + j, {earlier}{operands[0]}, m);")
        return "\n".join([*before, _block(f"ALONG({tasks[0].width},", body, ")"), *after])

    def _sum_products(self, tasks: list[Task]) -> None:
        """Gather both operands' rows over some steps, and then add their product to the total."""
        products = []
        for task in tasks:
            left, right = task.operands
            a, b = self._gather(left, packed=False), self._gather(right, packed=True)
            total = f"p{self.numbers[task.result.buffer]}"
            down, total_down = _spaced(padded(left.width)), padded(right.width)
            operands = f"{a}, 1, {down}, {b}, {CHUNK}, {total}, {total_down}"
            products.append(f"product({left.width}, {right.width}, gathered, {operands}, 1);")
        if products:
            is_due = f"gathered + rows > {CHUNK} || done == steps - 1"
            self.step += [
                "gathered += rows;",
                _block(f"if ({is_due}) {{", [*products, "gathered = 0;"]),
            ]

    def _gather(self, span: Span, packed: bool) -> str:
        if (span, packed) not in self.gathered:
            name = self.gathered[span, packed] = f"gather{len(self.gathered)}"
            down = _spaced(padded(span.width))
            self._reserve(name, CHUNK * down)
            if packed:
                copy = (
                    f"pack(rows, {span.width}, {self._rows(span)}, 1, {name}, {CHUNK}, gathered);"
                )
            else:
                ends = f"{name} + (gathered + r) * {down}, {self._address(span)}"
                copy = f"EACH_ROW __builtin_memcpy({ends}, {span.width} * sizeof(real));"
            self.step.append(copy)
        return self.gathered[span, packed]


def _expression(var: Var, operands: list[str]) -> str:
    assert var.primitive and var.primitive.c
    text = var.primitive.c.format(*operands)
    is_arithmetic_on_booleans = var.dtype == bool and var.primitive.differentiable
    return f"TRUTH(({text}) != 0)" if is_arithmetic_on_booleans else text


def _spaced(width: int) -> int:
    """A stride for rows. A multiple of a large power of two would crowd them into one cache set."""
    return width + 16 if width % 128 == 0 else width


def _needs_memory(buffer: Buffer) -> bool:
    """False for a value that is used only in the pass that computes it."""
    writer = buffer.writers[0] if buffer.writers else None
    return (
        not writer
        or writer.kind != "compute"
        or any(x.place != writer.place for x in buffer.readers)
    )
