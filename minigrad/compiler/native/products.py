"""Writing calls of the matrix product in products.c, which needs its right operand packed."""

from __future__ import annotations

from collections.abc import Callable

from ...tracing.sizes import Size
from .nests import address, each_row, indices, loop
from .product_axes import is_weight
from .tasks import Task
from .views import ONE, Count, View, count

CHUNK = 256  # rows that are gathered, over several steps, for one product of a weight's gradient


class ProductWriter:
    """Writes the C for a step's matrix products.

    The lines in `setup` run before the time loop, and pack the weights. Those in `totals` run
    whenever enough rows have been gathered for the weights' gradients.
    """

    def __init__(self, rows: Size | None, reserve: Callable[[str, Count], None]) -> None:
        self.rows, self.reserve = rows, reserve
        self.setup: list[str] = []
        self.totals: list[str] = []
        self.weight_sizes: list[Count] = []
        self._copies: dict[object, str] = {}

    def gathers(self, task: Task) -> bool:
        """Whether the product sums over the batch, as a weight's gradient does.

        One step has too few terms for a fast product, so the rows of many steps are gathered.
        """
        return task.is_product and task.shape[-2] in (self.rows, 1)

    def step(self, task: Task) -> list[str]:
        """What a product does at each step."""
        m, k, n = ("rows" if size == self.rows else size for size in task.shape[-3:])
        if self.gathers(task):
            return self._gathered(task, m, k, n)
        (a, b), c, at = task.operands, task.result, indices(task.shape[:-3], self.rows)
        # It accumulates if the result is a total, or if an earlier turn of an outer loop wrote it.
        turns = [index for index, stride in zip(at, c.strides) if not stride]
        adds = "1" if c.buffer.role == "total" else " || ".join(turns) or "0"
        left = f"{m}, {n}, {k}, {address(a, at)}, {a.strides[-3]}"
        result = f"{address(c, at)}, {c.strides[-3]}, {adds}"

        size, calls = count([task.shape[-2], Size(f"padded({n})")]), []
        pack = f"pack({k}, {n}, {address(b, at)}, {b.strides[-2]}, {b.strides[-1]}, {{}}, {k}, 0);"
        if not is_weight(b, self.rows):
            packed = self._new_copy(task, size)
            calls.append(pack.format(packed))
        else:
            if a.strides[-2] == b.strides[-2] == ONE and m in ("rows", 1):
                right = f"{address(b, at)}, {b.strides[-1]}"
                calls.append(f"if (is_brief) unpacked_product({left}, {right}, {result}); else")
                pack = f"if (!is_brief) {pack}"
            packed = self._copy(b, size, pack, self.setup)
            self.weight_sizes.append(count(x for x, stride in zip(b.shape, b.strides) if stride))
        calls.append(f"product({left}, {a.strides[-2]}, {packed}, {k}, {result});")
        return [self._loops(c, "\n".join(calls), every=True)]

    def _gathered(self, task: Task, m: object, k: object, n: object) -> list[str]:
        (a, b), c, at = task.operands, task.result, indices(task.shape[:-3], self.rows)
        down, lines = Size(f"spaced({m})"), list[str]()
        row = f"{address(a, at)} + r * {a.strides[-2]}, {m}, {a.strides[-3]}"
        gather = f"for (count r = 0; r < {k}; r++) copy({{}} + (gathered + r) * {down}, {row});"
        left = self._copy(a, count([CHUNK, down]), gather, lines)
        source = f"{address(b, at)}, {b.strides[-2]}, {b.strides[-1]}"
        pack = f"pack({k}, {n}, {source}, {{}}, {CHUNK}, gathered);"
        right = self._copy(b, count([CHUNK, Size(f"padded({n})")]), pack, lines)
        result = f"{address(c, at)}, {c.strides[-3]}, 1"
        call = f"product({m}, {n}, gathered, {left}, 1, {down}, {right}, {CHUNK}, {result});"
        self.totals.append(self._loops(c, call, every=True))
        return lines

    def _copy(self, view: View, size: Count, line: str, lines: list[str]) -> str:
        """The address of an operand's copy, which products may share.

        `line` is the C that makes the copy, with {} for its address. It is added to `lines` once.
        """
        place = ""
        for index, length, stride in zip(indices(view.shape, None), view.shape[:-3], view.strides):
            if stride:
                place, size = f"{place} + {index} * {size}", size * length
        key = view.shape[:-3], line
        if key not in self._copies:
            line = line.format(self._new_copy(key, size) + place)
            lines.append(self._loops(view, line, every=False))
        return self._copies[key] + place

    def _new_copy(self, key: object, size: Count) -> str:
        name = self._copies[key] = f"copy{len(self._copies)}"
        self.reserve(name, size)
        return name

    def _loops(self, view: View, body: str, every: bool) -> str:
        """Wrap `body` in the outer loops: `every` one, or those along which the view moves."""
        outer = view.shape[:-3]
        for index, size, stride in reversed([*zip(indices(outer, self.rows), outer, view.strides)]):
            if every or stride:
                body = each_row([body]) if size == self.rows else loop(index, size, [body])
        return body
