"""Calls of the matrix product in products.c. Its right operand has to be packed first."""

from __future__ import annotations

from collections.abc import Callable

from ..sizes import Size
from .nests import address, each_row, indices, loop
from .product_axes import is_weight
from .tasks import Task
from .views import ONE, Count, View, count

CHUNK = 256  # rows that are gathered, over several steps, for one product of a weight's gradient


class ProductWriter:
    """`setup` runs before the time loop, and `totals` whenever enough rows have been gathered."""

    def __init__(self, rows: Size | None, reserve: Callable[[str, Count], None]) -> None:
        self.rows, self.reserve = rows, reserve
        self.setup: list[str] = []
        self.totals: list[str] = []
        self.weight_sizes: list[Count] = []
        self._copies: dict[tuple[object, ...], str] = {}

    def step(self, task: Task) -> list[str]:
        """What a product does at each step."""
        (a, b), c = task.operands, task.result
        m, k, n = ("rows" if size == self.rows else size for size in task.shape[-3:])
        at, lines = indices(task.shape[:-3], self.rows), list[str]()
        result = f"{address(c, at)}, {c.strides[-3]}"

        def pack(to: str, capacity: object, first: object) -> str:
            source = f"{address(b, at)}, {b.strides[-2]}, {b.strides[-1]}"
            return f"pack({k}, {n}, {source}, {to}, {capacity}, {first});"

        if k in ("rows", 1):  # too few terms for a good product, so those of many steps are taken
            down = Size(f"spaced({m})")
            row = f"{address(a, at)} + r * {a.strides[-2]}, {m}, {a.strides[-3]}"

            def gather(to: str) -> str:
                return loop("r", k, [f"copy({to} + (gathered + r) * {down}, {row});"])

            left = self._copy(a, -1, count([CHUNK, down]), lines, gather)
            size = count([CHUNK, Size(f"padded({n})")])
            right = self._copy(b, -3, size, lines, lambda to: pack(to, CHUNK, "gathered"))
            call = f"product({m}, {n}, gathered, {left}, 1, {down}, {right}, {CHUNK}, {result}, 1);"
            self.totals.append(self._loops(c, call, every=True))
            return lines

        size, is_once = count([task.shape[-2], Size(f"padded({n})")]), is_weight(b, self.rows)
        may_skip = is_once and a.strides[-2] == b.strides[-2] == ONE and m in ("rows", 1)
        if is_once:
            guard = "if (!is_brief) " if may_skip else ""
            right, calls = (
                self._copy(b, -3, size, self.setup, lambda to: guard + pack(to, k, 0), guard),
                [],
            )
            self.weight_sizes.append(count(x for x, stride in zip(b.shape, b.strides) if stride))
        else:
            right = self._copies[task,] = f"copy{len(self._copies)}"
            self.reserve(right, size)
            calls = [pack(right, k, 0)]
        # It adds to a total, and to what earlier turns of the loops around it have summed.
        turns = [index for index, stride in zip(at, c.strides) if not stride]
        adds = "1" if c.buffer.role == "total" else " || ".join(turns) or "0"
        left = f"{address(a, at)}, {a.strides[-3]}, {a.strides[-2]}"
        if may_skip:
            operands = f"{address(a, at)}, {a.strides[-3]}, {address(b, at)}, {b.strides[-1]}"
            calls.append(
                f"if (is_brief) unpacked_product({m}, {n}, {k}, {operands}, {result}, {adds}); else"
            )
        calls.append(f"product({m}, {n}, {k}, {left}, {right}, {k}, {result}, {adds});")
        return [self._loops(c, "\n".join(calls), every=True)]

    def _copy(
        self,
        view: View,
        unused: int,
        size: Count,
        lines: list[str],
        make: Callable[[str], str],
        guard: str = "",
    ) -> str:
        """Where a copy of an operand is, made by `lines`. Two products may share it."""
        place = ""
        for index, length, stride in zip(indices(view.shape, None), view.shape[:-3], view.strides):
            if stride:
                place, size = f"{place} + {index} * {size}", size * length
        shape = list(view.shape)
        shape[unused] = None
        key = view._replace(shape=tuple(shape)), unused, guard
        if key not in self._copies:
            self._copies[key] = f"copy{len(self._copies)}"
            self.reserve(self._copies[key], size)
            lines.append(self._loops(view, make(self._copies[key] + place), every=False))
        return self._copies[key] + place

    def _loops(self, view: View, body: str, every: bool) -> str:
        """The loops around a product: every one, or those along which the view moves."""
        outer = view.shape[:-3]
        for index, size, stride in reversed([*zip(indices(outer, self.rows), outer, view.strides)]):
            if every or stride:
                body = each_row([body]) if size == self.rows else loop(index, size, [body])
        return body
