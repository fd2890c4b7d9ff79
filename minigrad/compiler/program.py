"""A step's compiled forward and backward loops, and the cache that keeps them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ..autograd import ops
from ..autograd.core import Node
from ..backends import Backend, CompileError
from ..files import printable
from ..tracing.ir import Loop, Var, Vars, cached_property
from ..tracing.sizes import Sizes
from ..tracing.tracer import Trace
from . import derive, memory, native, numpy_backend
from .derive import Flow, Numbers
from .executable import Executable
from .patterns import Outline, Pattern
from .saving import to_save
from .simplify import simplify

CACHE_SIZE = 128
LARGEST = 1 << 44  # elements in a value, so that no sum of sizes can overflow in C


class Program:
    """What a step was compiled to. Print it to read it.

    `backend` is "numpy" or "native", and `reason` says why. `source` is the generated code.
    """

    def __init__(
        self,
        trace: Trace,
        nodes: Mapping[Var, Node],
        outline: Outline,
        backend: Backend,
        needs_grad: bool,
    ) -> None:
        self.pattern = Pattern(trace, nodes, outline)
        self.step, variables = self.pattern.step, self.pattern.variables
        # A program serves many traces. Its variables and theirs match by position.
        self.positions = {var: position for position, var in enumerate(variables)}
        own = dict(zip(trace.variables, variables))
        self.operands = [own[var] for var in trace.xs + trace.step.state + trace.invariant]
        self.fixed_operands = [self.operands.index(var) for var in self.step.fixed]
        self.flow, self._needs_grad = Flow(self.step), needs_grad
        self.sources = functools.lru_cache(64)(self._sources)
        self._drawn = [own[var] for var in trace.draws]
        self.floats = derive.float_states(self.step)
        # The inputs that get a gradient, states aside: whether those do varies from call to call.
        requiring = {own[var] for var, node in nodes.items() if node.requires_grad}
        self.wanted = [var for var in self.step.sequences + self.step.fixed if var in requiring]

        self.backend: Literal["numpy", "native"] = "numpy" if backend == "numpy" else "native"
        self._is_auto = backend == "auto"
        self.reason = "a C compiler works" if self._is_auto else "asked for"
        if not all(var.size for var in variables):
            self.backend, self.reason = "numpy", "some of the step's values are empty"
        try:
            self._compile()
        except native.Unavailable as error:
            if backend == "native":
                raise CompileError(
                    f"The native backend cannot run this step: {error}. Use backend='auto' or "
                    "'numpy' to run it on NumPy."
                ) from None
            native.warn_if_build_failed(error)
            self.backend, self.reason = "numpy", str(error)
            self._compile()

    @native.announced_if_slow("compiling a step")
    def _compile(self) -> None:
        step = self.step
        self._backwards: dict[tuple[Numbers, Numbers], Executable] = {}
        floats = (number for number, var in enumerate(step.stacked) if var.dtype.kind == "f")
        self.all_gradients = (frozenset(floats), frozenset(self.floats))
        self.saved = self._read_by_backward() if self._needs_grad else ()
        apart = {*self.saved} - {*step.sequences, *step.stacked} | {*self._drawn}
        apart -= {old for old, new in zip(step.state, step.next) if new in (*apart, *step.stacked)}
        self.saved_apart = [var.type for var in apart]  # what takes memory of its own
        forward = replace(step, stacked=step.stacked + self.saved)
        self.forward = executable(forward, self.backend, len(step.stacked))
        if self._needs_grad:
            try:
                self._backwards[self.all_gradients] = self._built(*self.all_gradients, self.backend)
            except native.Unavailable as error:
                raise native.Unavailable(f"{error}, which the gradient needs") from None
        self.forward.prepare()

    def _read_by_backward(self) -> Vars:
        """What must be saved for a gradient from every output."""
        values = self.step.sequences + self.step.state + self.step.operations
        loop = derive.backward(self.step, self.wanted, values, *self.all_gradients)
        original = dict(zip(loop.sequences, values))
        read = [(var, original[x]) for var in loop.operations for x in var.inputs if x in original]
        compared = {x for var, x in read if var.primitive in (ops.equal, ops.not_equal)}
        return to_save(self.step, {x for _, x in read}, compared)

    def _built(self, ys: Numbers, live: Numbers, backend: str) -> Executable:
        loop = derive.backward(self.step, self.wanted, self.saved, ys, live)
        return executable(loop, backend, len(loop.stacked))

    def backward(self, ys: Numbers, live: Numbers) -> Executable:
        """The loop for gradients from these outputs and states. In C, if every state has one."""
        key, is_usual = (ys, live), live == self.all_gradients[1]
        if key not in self._backwards:
            self._backwards[key] = self._built(ys, live, self.backend if is_usual else "numpy")
        try:
            self._backwards[key].prepare()
        except native.Unavailable as error:  # the forward loop was built while the compiler worked
            if not self._is_auto:
                raise
            native.warn_if_build_failed(error)
            self._backwards[key] = self._built(ys, live, "numpy")
        return self._backwards[key]

    @cached_property
    def keeping_states(self) -> Executable:
        """The forward loop, with the state before each step as its last outputs."""
        stacked = self.step.stacked + self.saved + self.step.state
        return executable(replace(self.step, stacked=stacked), self.backend)

    def _sources(self, steps: int) -> list[set[Var]]:
        """For each output and last state, the inputs that its gradient reaches."""
        ends = [({number}, set[int]()) for number in range(len(self.step.stacked))]
        ends += [(set(), {number}) for number in range(len(self.step.state))]
        return [self.flow.follow(frozenset(ys), frozenset(live), steps)[1] for ys, live in ends]

    def _loops(self) -> dict[str, Executable]:
        if not self._needs_grad:
            return {"forward": self.forward}
        return {"forward": self.forward, "backward": self._backwards[self.all_gradients]}

    @property
    def source(self) -> str:
        return "\n".join(loop.source for loop in self._loops().values())

    def __str__(self) -> str:
        parts = [loop.listing(title) for title, loop in self._loops().items()]
        return printable("\n\n".join([f"backend: {self.backend} ({self.reason})", *parts]))

    def __repr__(self) -> str:
        return f"<Program on {self.backend}: {self.reason}>"


def executable(loop: Loop, backend: str, results: int = 0) -> Executable:
    build = native.build if backend == "native" else numpy_backend.build
    return build(simplify(loop), results)


# Most recently used first. Keys hold slices, which cannot be hashed but compare quickly. The list
# is replaced and never changed, so it needs no lock, which a forked child could find held.
_cache: list[tuple[Any, Program]] = []


def program_for(
    trace: Trace, nodes: Mapping[Var, Node], backend: Backend, needs_grad: bool
) -> tuple[Program, Sizes]:
    """The program for a trace, and the sizes to run it with.

    It depends on no value of the `nodes`, only on which are weights and which require a gradient.
    """
    global _cache
    if huge := [node.value.shape for node in nodes.values() if node.value.size > LARGEST]:
        raise MemoryError(f"A value of shape {huge[0]} fits no memory. Use smaller sizes.")
    outline = Outline(trace, nodes)
    key = (backend, needs_grad, backend == "numpy" or native.settings(), outline.operations)
    for known, program in _cache:
        if known == key and (sizes := program.pattern.fit(outline)) is not None:
            break
    else:
        memory.keep_freed_memory()
        program = Program(trace, nodes, outline, backend, needs_grad)
        sizes = program.pattern.fit(outline) or {}
    others = [entry for entry in _cache if entry[1] is not program]
    _cache = [(key, program), *others[: CACHE_SIZE - 1]]
    return program, sizes
