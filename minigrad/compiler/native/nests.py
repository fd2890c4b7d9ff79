"""Writing one nest of loops in C. Its innermost loop takes a whole vector at a time.

Each value is computed as far out as possible, so a broadcast operand is loaded only once. The
"level" of a value is the number of loops that it has to be inside.
"""

from __future__ import annotations

import textwrap
from collections.abc import Container, Iterable, Sequence

import numpy as np

from ...autograd import ops
from ...autograd.shape_rules import Shape
from ...tracing.sizes import Size
from .expressions import Value, applied, converted, held_as, is_integer, literal, neutral
from .fusion import Nest, is_scalar
from .lowering import POSITION
from .tasks import Task
from .views import ONE, Buffer, View, count

SHORT = 12  # An inner loop of at most this many lines is unrolled, to save on counting.
FEW_TERMS = 256  # a sum with no more terms needs no folding; see TERMS in loop.h


def block(opening: str, lines: Iterable[str], closing: str = "}") -> str:
    return "\n".join([opening, textwrap.indent("\n".join(lines), "    "), closing])


def indices(shape: Shape, rows: Size | None) -> list[str]:
    return ["r" if size == rows else f"i{axis}" for axis, size in enumerate(shape)]


def loop(index: str, size: object, lines: Iterable[str]) -> str:
    return block(f"for (count {index} = 0; {index} < {size}; {index}++) {{", lines)


def each_row(lines: Iterable[str]) -> str:
    """A loop over a tile's rows that are not skipped.

    Scratch buffers hold only those rows, and are indexed by `r`. Arrays hold all, and use `row`.
    """
    return loop("r", "rows", ["const count row = chosen[r];", *lines])


def address(view: View, indices: Sequence[str]) -> str:
    """The address of a view's element. Axes beyond the given indices are at position 0."""
    if view.buffer.role != "scratch":
        indices = ["row" if index == "r" else index for index in indices]
    moves = [i if x == ONE else f"{i} * {x}" for i, x in zip(indices, view.strides) if x]
    return " + ".join([f"p{view.buffer.number}", *map(str, view.offsets), *moves])


def _may_be_long(sizes: Iterable[int | Size]) -> bool:
    """Whether a sum along axes of these sizes has many terms, or a number not known yet."""
    terms = count(sizes)
    return bool(terms.sizes) or terms.factor > FEW_TERMS


class NestWriter:
    """Writes the C for one nest, as `source`."""

    def __init__(
        self, nest: Nest, rows: Size | None, real: np.dtype, in_memory: Container[Buffer]
    ) -> None:
        shape = nest[0].shape
        self.rows, self.in_memory, self.indices = rows, in_memory, indices(shape, rows)
        self.real = real
        self.first = int(shape[:1] == (rows,))  # The loop over rows is written by the stage.
        self.innermost = len(shape)
        self.is_scalar = is_scalar(nest[0], rows)
        # The lines before and after the loop at each level. The last level is the innermost body.
        self.before: list[list[str]] = [[] for _ in range(len(shape) + 1)]
        self.after: list[list[str]] = [[] for _ in range(len(shape) + 1)]
        self.registers: dict[View, Value] = {}
        self.count = 0
        for task in nest:
            self._task(task)

        lines = self.before[-1]
        for level in reversed(range(self.first, len(shape))):
            index, size = self.indices[level], shape[level]
            if self._has_lanes(level + 1):
                is_hot = level > self.first and isinstance(size, int) and len(lines) <= SHORT
                inner = block(f"ALONG{'_UNROLLED' if is_hot else ''}({index}, {size},", lines, ")")
            else:
                inner = loop(index, size, lines)
            lines = [*self.before[level], inner, *self.after[level]]
        self.source = block("{", ["const int m = 1;", *lines])

    def _has_lanes(self, level: int) -> bool:
        """Whether a vector's lanes differ at this level. Elsewhere they all hold one number."""
        return level == self.innermost and not self.is_scalar

    def _level(self, view: View) -> int:
        """The level of the innermost loop in which the view's address changes."""
        level = self.first
        for each in view.with_positions():
            for axis, stride in enumerate(each.strides):
                if stride:
                    level = max(level, axis + 1)
        return level

    def _new_name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def _define(self, value: Value) -> Value:
        name, level = self._new_name(), max(self.first, value.level)
        kind = "integer" if is_integer(value.dtype) else "vec"
        self.before[level].append(f"{kind} {name} = {value.text};")
        return Value(name, value.dtype, level)

    def _address(self, view: View) -> str:
        found = address(view, self.indices)
        for positions, size, stride in view.lookups:
            index = self._read(positions)
            checked = index._replace(text=f"position({index.text}, {size}, fault)", dtype=POSITION)
            found += f" + (count){self._define(checked).text} * {stride}"
        return found

    def _load(self, view: View, place: str) -> Value:
        dtype, level = view.buffer.var.dtype, self._level(view)
        if view.buffer.role == "constant":
            return Value(literal(view.buffer.var.params["value"], dtype), dtype)
        if is_integer(dtype):
            text = f"*({place})"
        elif not self._has_lanes(level):
            text = f"splat(*({place}))"
        elif view.strides[-1] == ONE:
            text = f"load({place}, m)"
        else:
            text = f"load_apart({place}, {view.strides[-1]}, m)"
        return Value(held_as(text, dtype, self.real), dtype, level)

    def _store(self, view: View, place: str, text: str) -> str:
        if is_integer(view.buffer.var.dtype):
            return f"*({place}) = {text};"
        if not self._has_lanes(self._level(view)):
            return f"*({place}) = first_lane({text});"
        if view.strides[-1] == ONE:
            return f"store({place}, {text}, m);"
        return f"store_apart({place}, {view.strides[-1]}, {text}, m);"

    def _read(self, view: View) -> Value:
        if view not in self.registers:
            self.registers[view] = self._define(self._load(view, self._address(view)))
        return self.registers[view]

    def _write(self, view: View, text: str) -> None:
        self.before[-1].append(self._store(view, self._address(view), text))

    def _task(self, task: Task) -> None:
        operands = [self._read(each) for each in task.operands]
        value = operands[0]
        if task.operation:
            assert task.operation.primitive
            dtype, level = task.operation.dtype, max(each.level for each in operands)
            text = held_as(applied(task.operation.primitive, operands, dtype), dtype, self.real)
            if not is_integer(dtype) and not self._has_lanes(level):
                text = f"splat(first_lane({text}))"
            if dtype.kind == "f" and not task.combine:  # A sum may use fused multiply-adds.
                text = f"rounded({text})"
            value = self._define(Value(text, dtype, level))
        dtype = task.result.buffer.var.dtype
        value = Value(converted(value, is_integer(dtype)), dtype, value.level)
        if task.combine:
            self._combine(task, value)
        else:
            self.registers[task.result] = value
            if task.result.buffer in self.in_memory:
                self._write(task.result, value.text)

    def _combine(self, task: Task, value: Value) -> None:
        """Add `value` to a reduction: in a register where that is possible, and else in memory."""
        combine, result, dtype = task.combine, task.result, value.dtype
        assert combine
        start, level, place = neutral(combine, dtype), self._level(result), self._address(result)

        def combined(a: str, b: str) -> str:
            return applied(combine, [Value(a, dtype), Value(b, dtype)], dtype)

        earlier = self._load(result, place).text
        is_sum = combine is ops.add and dtype.kind == "f" and not task.running
        is_in_register = level < self.innermost and (is_sum or not self.is_scalar)
        # If no outer loop comes back to an element of the result, it is stored just once, and needs
        # no starting value in memory.
        is_done_at_once = is_in_register and all(result.strides[self.first : level])
        is_done_at_once &= not result.lookups
        if task.starts_result and not is_done_at_once:
            self.before[self.first].insert(0, self._fill(result.buffer, start))
        if is_in_register:
            total = self._define(Value(start, dtype, level)).text
            term = f"first_lanes({value.text}, m, {start})"
            self.before[-1].append(f"{total} = {combined(total, term)};")
            if is_sum and _may_be_long(task.shape[level:]):
                self._fold_register(total, level)
            self.after[level].append(f"ACROSS({total}, {combined(total, 'other')})")
            last = total if task.starts_result and is_done_at_once else combined(earlier, total)
            self.after[level].append(self._store(result, place, last))
        else:
            total = self._define(Value(combined(earlier, value.text), dtype, self.innermost)).text
            self.before[-1].append(self._store(result, place, total))
            if task.running:
                self._write(task.running, total)
        if is_sum and not result.lookups:
            self._fold_memory(result, level)

    def _fold_register(self, partial: str, level: int) -> None:
        """Keep a long sum in a register accurate; see `Sum` in loop.h."""
        name = f"sum_{partial}"
        self.before[level].append(f"Sum {name} = {{0}};")
        self.before[-1].append(f"tally(&{name}, &{partial});")
        self.after[level].append(f"{partial} += {name}.total;")

    def _fold_memory(self, result: View, level: int) -> None:
        """Keep accurate the sums in memory that the loops outside `level` add to; see `Sums`."""
        summed = [axis for axis in range(self.first, level) if not result.strides[axis]]
        if not _may_be_long(result.shape[axis] for axis in summed):
            return
        outer, inner = summed[0], summed[-1] + 1
        size = count(result.shape[axis] for axis in range(outer, level) if axis not in summed)
        name = self._new_name()
        sums = f"&{name}, {address(result, self.indices[:outer])}, {size}"
        self.before[outer].append(f"Sums {name} = {{0}};")
        self.after[inner].append(f"tally_all({sums}, {count(result.shape[inner:level])});")
        self.after[outer].append(f"finish_all({sums});")

    def _fill(self, buffer: Buffer, value: str) -> str:
        whole = buffer.whole()
        row = address(whole, ["r" if size == self.rows else "0" for size in whole.shape])
        if is_integer(buffer.var.dtype):
            return loop("i", buffer.row_size, [f"({row})[i] = {value};"])
        return f"ALONG(i, {buffer.row_size}, store({row} + i, {value}, m);)"
