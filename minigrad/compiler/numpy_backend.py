"""The step stage as straight-line Python that calls NumPy on buffers made before the loop."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ..autograd.graph import Node
from . import memory
from .execute import Arrays, Values
from .fewer_calls import fewer_calls
from .loop import Level, Loop, is_basic, is_ufunc, kind, may_view, op
from .panels import with_panels
from .schedule import Schedule, schedule
from .symbol import UNCOMPILED, CompileError
from .totals import with_totals

SMALL = 1 << 13  # numbers


def build(loop: Loop) -> tuple[Schedule, NumpyKernel]:
    scheduled = schedule(with_totals(with_panels(fewer_calls(loop))), _prefers_outside)
    return scheduled, NumpyKernel(scheduled)


def _prefers_outside(node: Node) -> bool:
    """A NumPy call costs more than a small array's arithmetic, so all that can leave the loop does.
    Only elementwise work on large arrays is faster within it, where they are in the cache."""
    return not (is_ufunc(node) and node.value.size >= SMALL)


class NumpyKernel:
    def __init__(self, schedule: Schedule) -> None:
        writer = _Writer(schedule)
        self.source, self.operands = writer.source(), schedule.reads + schedule.writes
        self.namespace = writer.namespace
        exec(compile(self.source, "<compiled step>", "exec"), self.namespace)

    def prepare(self) -> None:
        """Python needs no building."""

    def __call__(self, values: Values, state: Arrays, steps: int, reverse: bool) -> Arrays:
        operands = [values[node] for node in self.operands]
        return self.namespace["run"](
            steps, slice(None, None, -1 if reverse else 1), *state, *operands
        )


def _rows(array: np.ndarray) -> Any:
    """Something that iterates over writable rows, even if they are scalars."""
    return array if array.ndim > 1 else (array[i, ...] for i in range(len(array)))


class _Writer:
    """Writes the function. Only numbered names go into its text; all else is in `namespace`."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.loop = schedule, schedule.loop
        self.namespace: dict[str, Any] = {"np": np, "cycle": itertools.cycle}
        self.namespace |= {"rows": _rows, "empty": memory.empty}
        self.names: dict[Node, str] = {}
        self.setup: list[str] = []  # lines before the loop
        self.body: list[str] = []
        self.iterated: dict[str, str] = {"_": "range(steps)"}  # the loop's variables
        self.places: dict[Node, str] = {}  # the array that a node's result must end up in
        self.still: set[Node] = set()  # nodes that live in the same memory at every step
        self.uses = Counter(x for node in schedule.step for x in node.inputs)
        # A buffer is used again after its last reader, unless a reader may have kept a view of it.
        self.last_reader = {x: node for node in schedule.step for x in node.inputs}
        self.viewed = {x for node in schedule.step if may_view(node) for x in node.inputs}
        self.free: dict[Any, list[str]] = defaultdict(list)

    def name(self, node: Node) -> str:
        return self.names.setdefault(node, f"v{len(self.names)}")

    def constant(self, value: Any, hint: str = "k") -> str:
        name = f"{hint}{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def empty(self, node: Node) -> str:
        return f"empty({node.value.shape}, {self.constant(node.value.dtype, 'dtype')})"

    def source(self) -> str:
        schedule, state = self.schedule, [self.name(node) for node in self.loop.state]
        arguments = []
        for node in schedule.reads:
            name = self.name(node)
            if schedule.levels[node] == Level.FIXED:
                arguments.append(name)
            else:
                arguments.append(f"all_{name}")
                self.iterated[name] = f"all_{name}[order]"
        for node in dict.fromkeys(schedule.writes + self.loop.next):
            place = self.places[node] = f"out_{self.name(node)}"
            if node in schedule.writes:
                arguments.append(f"all_{place}")
                self.iterated[place] = f"rows(all_{place}[order])"
            else:  # two buffers in turn: one is read as the state while the other is written
                self.iterated[place] = f"cycle([{self.empty(node)}, {self.empty(node)}])"

        self._place_parts()
        for node in schedule.step:
            if node.primitive and node.primitive.elementwise:  # it may work in place
                self._release(node)
                self._compute(node)
            else:
                self._compute(node)
                self._release(node)
        for node, place in self.places.items():
            if node not in schedule.step:
                self.body.append(f"{place}[...] = {self.name(node)}")
        if state:
            self.body.append(
                f"{', '.join(state)} = {', '.join(self.places[x] for x in self.loop.next)}"
            )
        lines = [
            *self.setup,
            f"for {', '.join(self.iterated)}, in zip({', '.join(self.iterated.values())}):",
            *(f"    {line}" for line in self.body or ["pass"]),
            f"return [{', '.join(f'np.array({name})' for name in state)}]",
        ]
        header = f"def run({', '.join(['steps', 'order', *state, *arguments])}):"
        return "\n    ".join([header, *lines]) + "\n"

    def _buffer(self, node: Node) -> str:
        if node not in self.places:
            free = self.free[kind(node)]
            if not free:
                free.append(f"out_{self.name(node)}")
                self.setup.append(f"{free[0]} = {self.empty(node)}")
            self.places[node] = free.pop()  # the latest, which is still in the cache
            self.still.add(node)
        return self.places[node]

    def _release(self, reader: Node) -> None:
        for node in dict.fromkeys(reader.inputs):
            if node in self.still and node not in self.viewed and self.last_reader[node] is reader:
                self.free[kind(node)].append(self.places[node])

    def _place_parts(self) -> None:
        """Have the parts of a concatenation computed where they belong, to save copying them."""
        self.parts: dict[Node, list[str]] = {}
        for node in reversed(self.schedule.step):
            if op(node) == "concatenate":
                whole, start, self.parts[node] = self._buffer(node), 0, []
                for part in node.inputs:
                    stop = start + part.value.shape[node.params["axis"]]
                    place = f"{whole}[{':, ' * node.params['axis']}{start}:{stop}]"
                    is_free = part not in self.places and self.uses[part] == 1
                    if is_free and part in self.schedule.step and is_ufunc(part):
                        self.places[part] = place
                    else:
                        self.parts[node].append(f"{place} = {self.name(part)}")
                    start = stop

    def _compute(self, node: Node) -> None:
        assert node.primitive
        name, operands = self.name(node), [self.name(each) for each in node.inputs]
        listed, is_float = ", ".join(operands), all(x.value.dtype.kind == "f" for x in node.inputs)
        alike = all(x.value.dtype == node.value.dtype and x.value.ndim == 2 for x in node.inputs)
        if is_ufunc(node):
            function = self.constant(node.primitive.forward, op(node))
            listed = ", ".join(self._spread(each, node) for each in node.inputs)
            keyword = "out=" * (op(node) in ("maximum", "minimum"))  # elsewhere it only costs time
            self.body.append(f"{name} = {function}({listed}, {keyword}{self._buffer(node)})")
        elif op(node) == "matmul" and is_float and alike:
            (left, right), out = operands, self._buffer(node)
            if self.schedule.levels[node.inputs[1]] == Level.FIXED:
                self.setup.append(f"{right} = np.ascontiguousarray({right})")
            self.body.append(f"{name} = {left}.dot({right}, {out})")
        elif op(node) == "panel_product":
            product = functools.partial(node.primitive.forward, **node.params)
            function = self.constant(product, op(node))
            self.body.append(f"{name} = {function}({listed}, {self._buffer(node)})")
        elif op(node) == "row_dot":
            out = self._buffer(node)
            self.body.append(f"{name} = np.vecdot({listed}, {out}, keepdims=True)")
        elif op(node) == "sigmoid" and is_float:
            out, one = self._buffer(node), self.constant(np.ones((), node.value.dtype), "one")
            negated = f"np.negative({listed}, {out})"
            self.body.append(f"np.add(np.exp({negated}, {out}), {one}, {out})")
            self.body.append(f"{name} = np.divide({one}, {out}, {out})")
        elif op(node) == "concatenate":
            self.body += [*self.parts[node], f"{name} = {self.places[node]}"]
        else:
            self._call(node, name, listed)

    def _spread(self, operand: Node, node: Node) -> str:
        """Repeat a fixed vector once to a small result's shape: broadcasting is slow to start."""
        name, shape = self.name(operand), node.value.shape
        is_fixed = self.schedule.levels[operand] == Level.FIXED and operand.value.ndim
        if not is_fixed or operand.value.shape == shape or node.value.size > SMALL:
            return name
        spread = f"{name}_for_{self.name(node)}"
        self.setup += [f"{spread} = empty({shape}, {name}.dtype)", f"{spread}[...] = {name}"]
        return spread

    def _call(self, node: Node, name: str, listed: str) -> None:
        """Any other operation makes its own result, which is copied if it has a place to be."""
        assert node.primitive
        source = node.inputs[0]
        if op(node) == "index" and len(node.inputs) == 1:
            key = self.constant(node.params["key"], "key")
            is_view = node.value.ndim and is_basic(node.params["key"])
            if is_view and source in self.still:
                self.setup.append(f"{name} = {self.places[source]}[{key}]")
            else:
                self.body.append(f"{name} = {listed}[{key}]")
        else:
            forward: Any = functools.partial(node.primitive.forward, **node.params)
            if not op(node):
                forward = functools.partial(_custom, node, forward)
            function = self.constant(forward, op(node) or "custom")
            self.body.append(f"{name} = {function}({listed})")
        if node in self.places:
            self.body.append(f"{self.places[node]}[...] = {name}")


def _custom(node: Node, forward: Any, *operands: np.ndarray) -> np.ndarray:
    """A user's primitive, whose result must be like the one that was traced."""
    assert node.primitive
    result = forward(*operands)
    if (result.shape, result.dtype) != kind(node):
        raise CompileError(
            f"{node.primitive.name} gave {node.value.dtype} of shape {node.value.shape} at one "
            f"step and {result.dtype} of shape {result.shape} at another. Keep to one, or "
            f"{UNCOMPILED}."
        )
    return result
