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
from .derive import Flow, Positions
from .executable import Executable
from .patterns import Outline, Pattern
from .saving import to_save
from .simplify import simplify

CACHE_SIZE = 128
LARGEST = 1 << 44  # the most elements in one value, so that no sum of sizes can overflow in C


class Program:
    """The generated forward and backward loops of one step. `mg.compiler.programs` gives these.

    backend  "native" for C, or "numpy"
    reason   why that backend was chosen
    source   the generated C or Python

    `print(program)` lists the operations that run before, in and after each loop. Sizes that are
    given at run time show by name, as `batch` and `n1`, and a new value of those builds nothing.
    Sizes that show as numbers are built in. A process keeps its 128 latest programs.

    A step runs on NumPy if there is no C compiler, or if it has `solve`, `slogdet`, `argsort` or
    `longdouble`; "native" raises `CompileError` instead. A step with an empty value always runs on
    NumPy. With `lengths` or a `mask`, C skips the padded steps of each row, unless the step mixes
    the rows or some row has no real step.

    The results differ from those of the explicit graph only in these ways:

    - Products, reductions and sums over time add their terms in another order, which in C depends
      on the number of threads. C takes a long sum in parts, so its error does not grow with the
      number of steps. Elementwise arithmetic is rounded as NumPy rounds it.
    - In C, `exp`, `log`, `sin`, `cos`, `tanh`, `softplus` and sigmoid are right to within a few
      units in the last place. Such rounding can, rarely, change a draw of `mg.multinomial`.
    - NaN and infinity propagate without warnings, and an unused operation raises no error.
    - Work on weights alone is done once, so its rule sees the sum of the steps' gradients. Where
      that sum is infinite, the explicit graph may give NaN instead.

    A picture, a run's `jacobian` or `contributions`, `mg.jvp` and `create_graph=True` first build
    the explicit graph, which takes that graph's time and memory.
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
        # The inputs that get a gradient. States are left out, since for them it varies between
        # calls.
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
        self._backwards: dict[tuple[Positions, Positions], Executable] = {}
        floats = (number for number, var in enumerate(step.stacked) if var.dtype.kind == "f")
        # The usual `(ys, live)`, in which every float output and state has a gradient.
        self.all_gradients = (frozenset(floats), frozenset(self.floats))
        self.saved = self._read_by_backward() if self._needs_grad else ()
        # Inputs and outputs are in memory anyway, and a state shares an array with its next value.
        extra = (set(self.saved) - {*step.sequences, *step.stacked}) | set(self._drawn)
        extra -= {old for old, new in zip(step.state, step.next) if new in (*extra, *step.stacked)}
        self.extra_saved = [var.type for var in extra]  # the saved values that take extra memory
        forward = replace(step, stacked=step.stacked + self.saved)
        self.forward = executable(forward, self.backend, len(step.stacked))
        if self._needs_grad:
            try:
                self._backwards[self.all_gradients] = self._build_backward(
                    *self.all_gradients, self.backend
                )
            except native.Unavailable as error:
                raise native.Unavailable(f"{error}, which the gradient needs") from None
        self.forward.prepare()

    def _read_by_backward(self) -> Vars:
        """The values that the forward loop must save, for a gradient from every output."""
        values = self.step.sequences + self.step.state + self.step.operations
        loop = derive.backward(self.step, self.wanted, values, *self.all_gradients)
        original = dict(zip(loop.sequences, values))
        read = [(var, original[x]) for var in loop.operations for x in var.inputs if x in original]
        compared = {x for var, x in read if var.primitive in (ops.equal, ops.not_equal)}
        return to_save(self.step, {x for _, x in read}, compared)

    def _build_backward(self, ys: Positions, live: Positions, backend: str) -> Executable:
        loop = derive.backward(self.step, self.wanted, self.saved, ys, live)
        return executable(loop, backend, len(loop.stacked))

    def backward(self, ys: Positions, live: Positions) -> Executable:
        """The backward loop for gradients from the outputs `ys` and the states `live`.

        The case in which some float state has no gradient is rare, and is not worth building in C.
        """
        key, is_usual = (ys, live), live == self.all_gradients[1]
        if key not in self._backwards:
            self._backwards[key] = self._build_backward(
                ys, live, self.backend if is_usual else "numpy"
            )
        try:
            self._backwards[key].prepare()
        except native.Unavailable as error:  # The C compiler has stopped working since `_compile`.
            if not self._is_auto:
                raise
            native.warn_if_build_failed(error)
            self._backwards[key] = self._build_backward(ys, live, "numpy")
        return self._backwards[key]

    @cached_property
    def keeping_states(self) -> Executable:
        """The forward loop, with the state before each step as its last outputs."""
        stacked = self.step.stacked + self.saved + self.step.state
        return executable(replace(self.step, stacked=stacked), self.backend)

    def _sources(self, steps: int) -> list[set[Var]]:
        """For each output and last state, the inputs that its gradient reaches."""
        none: Positions = frozenset()
        ends = [(frozenset([number]), none) for number in range(len(self.step.stacked))]
        ends += [(none, frozenset([number])) for number in range(len(self.step.state))]
        return [self.flow.follow(ys, live, steps)[1] for ys, live in ends]

    def _loops(self) -> dict[str, Executable]:
        if not self._needs_grad:
            return {"forward": self.forward}
        return {"forward": self.forward, "backward": self._backwards[self.all_gradients]}

    @property
    def source(self) -> str:
        """The generated C or Python, for the forward loop and then any backward loop."""
        return "\n".join(loop.source for loop in self._loops().values())

    def __str__(self) -> str:
        parts = [loop.listing(title) for title, loop in self._loops().items()]
        return printable("\n\n".join([f"backend: {self.backend} ({self.reason})", *parts]))

    def __repr__(self) -> str:
        return f"<Program on {self.backend}: {self.reason}>"


def executable(loop: Loop, backend: str, results: int = 0) -> Executable:
    """Build a loop for a backend. The first `results` stacked outputs are those the user gets."""
    build = native.build if backend == "native" else numpy_backend.build
    return build(simplify(loop), results)


# The cache, with the most recently used program first. It is a list because its keys hold slices,
# which cannot be hashed. It is replaced and never changed in place, so it needs no lock, which a
# forked child could find held.
_cache: list[tuple[Any, Program]] = []


def program_for(
    trace: Trace, nodes: Mapping[Var, Node], backend: Backend, needs_grad: bool
) -> tuple[Program, Sizes]:
    """The program for a trace, from the cache or newly built, and the sizes to run it with.

    The `nodes` tell which variables are weights and which require a gradient. Their values are not
    used.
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
