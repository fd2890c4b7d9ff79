"""A step's compiled forward and backward loops, and the cache that keeps them."""

from __future__ import annotations

import functools
import math
import threading
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from ..files import printable
from . import derive, native, numpy_backend
from .derive import Flow, Numbers
from .execute import Arrays, Executable
from .ir import Loop, Var, Vars
from .listing import listing
from .simplify import simplify
from .symbol import CompileError
from .totals import with_totals
from .tracing import Trace

Backend = Literal["auto", "numpy", "native"]
BACKENDS = get_args(Backend)
CACHE_SIZE = 128


def check_backend(backend: Backend | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, or None; got {backend!r}.")


class Program:
    """What a step was compiled to. Print it to read it.

    `backend` is "numpy" or "native", and `reason` says why. `source` is the generated code.
    """

    def __init__(self, trace: Trace, backend: Backend, needs_grad: bool) -> None:
        self.step, variables = trace.as_loop()
        self.positions = {var: position for position, var in enumerate(variables)}  # in the trace
        self.flow, self._needs_grad = Flow(self.step), needs_grad
        self.sources = functools.lru_cache(64)(self._sources)
        self._calls = tuple(variables[position] for position in trace.callees)
        self._floats = derive.float_states(self.step)
        # The inputs that get a gradient, states aside: whether those do varies from call to call.
        requiring = {var for var, node in zip(variables, trace.nodes) if node.requires_grad}
        self._wanted = [var for var in self.step.sequences + self.step.fixed if var in requiring]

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
            self.backend, self.reason = "numpy", str(error)
            self._compile()

    def _compile(self) -> None:
        step = self.step
        # A user's primitive runs even if nothing reads it, and not again for a picture. So
        # `states` could not be had later.
        self.saved = self._calls + step.state if self._calls else ()
        self._backwards: dict[tuple[Numbers, Numbers], Executable] = {}
        floats = (number for number, var in enumerate(step.stacked) if var.dtype.kind == "f")
        self._everything = (frozenset(floats), frozenset(self._floats))
        if self._needs_grad:
            self.saved = tuple(dict.fromkeys(self._read_by_backward() + self.saved))
        forward = replace(step, stacked=step.stacked + self.saved)
        self._forward = _executable(forward, self.backend, len(step.stacked))
        if self._needs_grad:
            try:
                self._backward(*self._everything, self.backend)
            except native.Unavailable as error:
                raise native.Unavailable(f"{error}, which the gradient needs") from None
        self._forward.kernel.prepare()

    def _read_by_backward(self) -> Vars:
        """What a gradient from every output would read. Only that is saved."""
        varying = self.step.sequences + self.step.state + self.step.operations
        loop = derive.backward(self.step, self._wanted, varying, *self._everything)
        read = {x for var in loop.operations for x in var.inputs}
        return tuple(var for var, copy in zip(varying, loop.sequences) if copy in read)

    def _backward(self, ys: Numbers, live: Numbers, backend: str) -> Executable:
        if (ys, live) not in self._backwards:
            loop = derive.backward(self.step, self._wanted, self.saved, ys, live)
            self._backwards[ys, live] = _executable(loop, backend)
        return self._backwards[ys, live]

    def _sources(self, steps: int) -> list[set[int]]:
        """For each output and last state, the positions of the inputs that its gradient reaches."""
        ends = [({number}, set[int]()) for number in range(len(self.step.stacked))]
        ends += [(set(), {number}) for number in range(len(self.step.state))]
        found = (self.flow.follow(frozenset(ys), frozenset(live), steps)[1] for ys, live in ends)
        return [{self.positions[var] for var in reached} for reached in found]

    def forward(self, fixed: Arrays, xs: Arrays, state: Arrays, reverse: bool) -> Arrays:
        """The stacked outputs, then the last state, then the saved values."""
        stacked, last, _ = self._forward.run(fixed, xs, state, len(xs[0]), reverse)
        count = len(self.step.stacked)
        return stacked[:count] + last + stacked[count:]

    def states(self, fixed: Arrays, xs: Arrays, state: Arrays, reverse: bool) -> Arrays:
        """The state before each step. A chaotic run repeats only under the very same rounding."""
        return self._keeping_states.run(fixed, xs, state, len(xs[0]), reverse)[0][-len(state) :]

    @functools.cached_property
    def _keeping_states(self) -> Executable:
        stacked = self.step.stacked + self.saved + self.step.state
        loop = _executable(replace(self.step, stacked=stacked), self.backend)
        loop.block = self._forward.block
        return loop

    def backward(
        self, fixed: Arrays, saved: Arrays, grads: list[Any], steps: int, reverse: bool
    ) -> dict[Var, np.ndarray]:
        """The gradient of each input that gets one, given those of the outputs and the last state.

        Some of those are None, and a state may go without a gradient for the last few steps. Zeros
        in their place give the same result in a single loop, unless they meet infinity and make
        NaN, or go to a user's rule. Then each stretch of time gets a loop of its own.
        """
        count = len(self.step.stacked)
        ys = frozenset(n for n, grad in enumerate(grads[:count]) if grad is not None)
        live = frozenset(n for n, grad in enumerate(grads[count:]) if grad is not None)
        sequences = saved + [grads[number] for number in sorted(ys)]
        state = [
            grads[count + n] if n in live else np.zeros(*self.step.state[n].type)
            for n in self._floats
        ]
        stretches, reached = self.flow.follow(ys, live, steps)

        def run(stretches: list[tuple[Numbers, int]]) -> dict[Var, np.ndarray]:
            found = self._run_backward(ys, stretches, fixed, sequences, state, steps, reverse)
            return {var: grad for var, grad in found.items() if var in reached}

        single_loop = [(self._everything[1], steps)]
        if stretches != single_loop and not self._calls:
            found = run(single_loop)
            if not any(map(_has_nan, found.values())):
                return found
        return run(stretches)

    def _run_backward(
        self,
        ys: Numbers,
        stretches: list[tuple[Numbers, int]],
        fixed: Arrays,
        sequences: Arrays,
        state: Arrays,
        steps: int,
        reverse: bool,
    ) -> dict[Var, np.ndarray]:
        sums: Arrays = []
        done, pieces = 0, []
        for live, count in stretches:
            try:
                loop = self._backward(
                    ys, live, self.backend if live == self._everything[1] else "numpy"
                )
                if self._is_auto:  # the forward loop may have been built while the compiler worked
                    loop.kernel.prepare()
            except native.Unavailable:
                self._backwards.pop((ys, live), None)
                loop = self._backward(ys, live, "numpy")
            start = done if reverse else steps - done - count
            part = [x[start : start + count] for x in sequences] if count < steps else sequences
            stacked, state, summed = loop.run(fixed, part, state, count, not reverse)
            pieces.append(stacked)
            sums = [a + b for a, b in zip(sums, summed)] if done else summed
            done += count
        in_order = pieces if reverse else pieces[::-1]
        joined = [np.concatenate(each) if len(each) > 1 else each[0] for each in zip(*in_order)]
        states = [self.step.state[number] for number in self._floats]
        return dict(zip(self._wanted + states, joined + sums + state))

    def _loops(self) -> dict[str, Executable]:
        if not self._needs_grad:
            return {"forward": self._forward}
        return {"forward": self._forward, "backward": self._backwards[self._everything]}

    @property
    def source(self) -> str:
        return "\n".join(loop.kernel.source for loop in self._loops().values())

    def __str__(self) -> str:
        parts = [listing(title, loop.schedule) for title, loop in self._loops().items()]
        return printable("\n\n".join([f"backend: {self.backend} ({self.reason})", *parts]))

    def __repr__(self) -> str:
        return f"<Program on {self.backend}: {self.reason}>"


def _has_nan(array: np.ndarray) -> bool:
    flat = array.ravel("K")
    return flat.size > 0 and math.isnan(flat[flat.argmax()])  # argmax stops at a NaN


def _executable(loop: Loop, backend: str, results: int = 0) -> Executable:
    """The passes, in order. The backend runs the last, `schedule`, with its own preferences."""
    build = native.build if backend == "native" else numpy_backend.build
    schedule, kernel = build(with_totals(simplify(loop)))
    return Executable(schedule, kernel, results)


# Most recently used first. Keys hold slices, which cannot be hashed but compare quickly.
_cache: list[tuple[Any, Program]] = []
_lock = threading.RLock()


def program_for(trace: Trace, backend: Backend, needs_grad: bool) -> Program:
    """The program for a trace. It does not depend on a weight, a constant or the length."""
    key = (backend, needs_grad, backend == "numpy" or native.settings(), trace.key)
    with _lock:
        for position, (known, program) in enumerate(_cache):
            if known == key:
                _cache.insert(0, _cache.pop(position))
                return program
        program = Program(trace, backend, needs_grad)
        _cache[:] = [(key, program), *_cache[: CACHE_SIZE - 1]]
        return program
