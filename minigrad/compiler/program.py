"""A step's compiled forward and backward loops, and the cache that keeps them."""

from __future__ import annotations

import threading
from typing import Any

from . import native, numpy_backend
from .derive import Step, Wiring
from .execute import Executable
from .listing import listing
from .loop import Loop
from .simplify import simplify
from .symbol import CompileError
from .tracing import Trace

BACKENDS = ("auto", "numpy", "native")
CACHE_SIZE = 128


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, or None; got {backend!r}.")


class Program:
    """What a step was compiled to. Print it to read it.

    `backend` is "numpy" or "native", and `reason` says why. `source` is the generated code.
    """

    def __init__(self, trace: Trace, backend: str, needs_grad: bool) -> None:
        self.checked: dict[Any, tuple[int, int]] = {}  # see `scanning._check_repeats`
        self.backend = "numpy" if backend == "numpy" else "native"
        self.reason = "a C compiler works" if backend == "auto" else "asked for"
        if not all(node.value.size for node in trace.nodes):
            self.backend, self.reason = "numpy", "some of the step's values are empty"
        try:
            self._compile(trace, needs_grad)
        except native.Unavailable as error:
            if backend == "native":
                raise CompileError(
                    f"The native backend cannot run this step: {error}. Use backend='auto' or "
                    "'numpy' to run it on NumPy."
                ) from None
            self.backend, self.reason = "numpy", str(error)
            self._compile(trace, needs_grad)

    def _compile(self, trace: Trace, needs_grad: bool) -> None:
        step = Step(trace)
        self.fixed = step.fixed  # these and `saved` are positions in the trace
        self.saved: list[int] = []
        self._backwards: dict[frozenset[int], tuple[Executable, Wiring]] = {}
        self._whole_backward = None
        if needs_grad:  # save what a gradient from every output would read, and no more
            ends = enumerate(trace.ys + trace.next)
            seeded = frozenset(i for i, end in ends if step.nodes[end].value.dtype.kind == "f")
            try:
                self._whole_backward, wiring = self._build_backward(step, seeded)
            except native.Unavailable as error:
                self._build(step.forward([]))  # an obstacle that the user wrote is a better reason
                raise native.Unavailable(f"{error}, which the gradient needs") from None
            self.saved = wiring.saved
        self.forward = self._build(step.forward(self.saved), len(trace.ys))
        self.forward.kernel.prepare()

    def _build(self, loop: Loop, results: int = 0) -> Executable:
        backend = native if self.backend == "native" else numpy_backend
        schedule, kernel = backend.build(simplify(loop))
        schedule.forget_samples()
        return Executable(schedule, kernel, results)

    def _build_backward(self, step: Step, seeded: frozenset[int]) -> tuple[Executable, Wiring]:
        loop, wiring = step.backward(seeded)
        self._backwards[seeded] = self._build(loop), wiring
        return self._backwards[seeded]

    def backward(self, trace: Trace, seeded: frozenset[int]) -> tuple[Executable, Wiring]:
        """The backward loop for gradients that come from these outputs and final states."""
        return self._backwards.get(seeded) or self._build_backward(Step(trace), seeded)

    def _loops(self) -> dict[str, Executable]:
        backward = {"backward": self._whole_backward} if self._whole_backward else {}
        return {"forward": self.forward, **backward}

    @property
    def source(self) -> str:
        return "\n".join(loop.kernel.source for loop in self._loops().values())

    def __str__(self) -> str:
        parts = [listing(title, loop.schedule) for title, loop in self._loops().items()]
        return "\n\n".join([f"backend: {self.backend} ({self.reason})", *parts])

    def __repr__(self) -> str:
        return f"<Program on {self.backend}: {self.reason}>"


# Most recently used first. Structures hold slices, which cannot be hashed but compare quickly.
_cache: list[tuple[Any, Program]] = []
_lock = threading.RLock()


def program_for(trace: Trace, backend: str, needs_grad: bool) -> Program:
    """The program for a trace. No value is part of it: not a weight, a constant or the length."""
    key = (backend, needs_grad, backend == "numpy" or native.settings(), trace.structure)
    with _lock:
        for position, (known, program) in enumerate(_cache):
            if known == key:
                _cache.insert(0, _cache.pop(position))
                return program
        program = Program(trace, backend, needs_grad)
        _cache[:] = [(key, program), *_cache[: CACHE_SIZE - 1]]
        return program
