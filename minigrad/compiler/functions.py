"""`mg.compile`: a whole function as one program, behind one guard.

The first call runs as written, while a tracer notes what it does. A later call runs the program of
that trace, if it has the same signature and the guard has seen no change. If not, it is traced too.
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from ..autograd.core import Node, mode
from ..autograd.listening import listener
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..autograd.undo import all_or_nothing
from ..backends import Backend, inherited
from ..nn import Module
from ..nn.recurrent import observed
from ..optim import Optimizer
from ..recurrence import masks
from ..tracing.arrays import real
from ..tracing.functions import Deviation, FunctionTracer
from .declining import Obstacle, decline, running
from .entries import Entry
from .function_program import Options
from .guard import Guard, Unwatched
from .results import Results
from .signatures import Signature, replace_within

MAX_SIGNATURES = 256
MAX_ENTRIES = 4  # for one signature, as for training and for evaluation
# Making a program takes as long as several small calls. So where shapes keep changing, a new one
# must first show that it comes again.
MANY_SIGNATURES, WAIT, LARGE = 12, 3, 1 << 16


class _Slot:
    """The entries for one signature, the newest first."""

    entries: tuple[Entry, ...] = ()
    misses = 0  # how many calls in a row none of them has served

    def __init__(self, wait: int) -> None:
        self.wait = wait  # how many more calls run as written before one is traced

    def is_worth_tracing(self) -> bool:
        """A function that is never the same twice is traced less and less often."""
        if self.wait:
            self.wait -= 1
            return False
        self.misses += 1
        return self.misses <= 8 or self.misses.bit_count() == 1 or self.misses % 64 == 0


class LastTraces(Unwatched):
    """What a compiled function remembers, by signature. A copy starts afresh."""

    def __init__(self) -> None:
        self.slots: dict[Hashable, _Slot] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LastTraces, ()

    def new_slot(self, key: Hashable, leaves: list[Any]) -> _Slot:
        for oldest in list(self.slots)[: 1 - MAX_SIGNATURES]:
            self.slots.pop(oldest, None)
        waits = len(self.slots) >= MANY_SIGNATURES and sum(x.size for x in leaves) < LARGE
        return self.slots.setdefault(key, _Slot(WAIT if waits else 0))


class LibraryFunction(Unwatched):
    """One of minigrad's own functions, compiled. If it cannot be, it runs as written in silence."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.backend, self._options = function, options.backend, options
        self._traces = LastTraces()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if mode.tracer or mode.scope.run or masks.current.masks:  # It is part of something larger.
            listener().on_call(self.function)
            return self._as_written(self.function, args, kwargs)

        signature = Signature((args, kwargs) if kwargs else args)
        key = self, mode.recording, bool(kwargs), signature.key
        traces = _traces_of(args[0]) if _is_owner(args) else self._traces
        slot = traces.slots.get(key) or traces.new_slot(key, signature.leaves)
        for entry in slot.entries:
            if entry.holds(signature.leaves):
                try:
                    returned = entry.call(signature.leaves)
                except Deviation:
                    break
                slot.misses = 0
                return returned
        if slot.is_worth_tracing() or self._must_compile():
            return self._as_written(self._trace, (signature, slot, args, kwargs), {})
        return self._as_written(self.function, args, kwargs)

    def _trace(self, signature: Signature, slot: _Slot, args: Any, kwargs: Any) -> Any:
        guard = Guard(self.function)
        for each in signature.objects:
            guard.add(each)
        nodes = {id(x): x.node if isinstance(x, Tensor) else Node(x) for x in signature.leaves}
        tracer = FunctionTracer(guard, [nodes[id(x)] for x in signature.leaves])
        given = {
            id(x): x if isinstance(x, Tensor) else tracer.stand_in(x, nodes[id(x)])
            for x in signature.leaves
        }
        layer_calls: list[Any] = []
        log = observed.get()
        try:
            observed.set(layer_calls)
            arguments = replace_within((args, kwargs), lambda x: given.get(id(x), x))
            returned = tracer.call(self.function, *arguments)
        finally:
            observed.set(log)
            replace_within((args, kwargs), real)
        if log is not None:
            log += layer_calls

        try:
            _check_call(tracer, guard, signature, (args, kwargs) if kwargs else args)
            results = Results(returned, [given[id(x)] for x in signature.leaves], tracer, guard)
            entry = Entry(tracer, guard, signature.leaves, results, self._options)
            owner = args[0] if _is_owner(args) else None
            guard.finish(owner)
            entry.objects = [each for each in signature.objects if each is not owner]
            entry.layer_calls = [(weakref.ref(layer), shape) for layer, shape in layer_calls]
            self._keep(entry, slot)
        except Obstacle as obstacle:
            if obstacle.args:
                self._decline(obstacle.args[0], tracer.has_opaque_primitive)
        return replace_within(returned, real)

    def _keep(self, entry: Entry, slot: _Slot) -> None:
        if not any(
            node.inputs for node in entry.guard.tensors.values()
        ):  # or it would hold a graph
            slot.entries = (entry, *slot.entries[: MAX_ENTRIES - 1])

    def _as_written(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def _decline(self, cause: str, has_opaque_primitive: bool) -> None:
        pass

    def _must_compile(self) -> bool:
        return False


class Compiled(LibraryFunction):
    """A user's function. Its scans get its backend, and if it raises it changes no weight."""

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            function, Options(backend, has_regions=True, shows_regions=True, lookups={})
        )
        self._warnings: list[str] = []
        self._built: set[int] = set()  # the lengths of the traces whose programs have been built

    def _as_written(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        warned = self._warnings if running.warnings is None else running.warnings
        with Setting(inherited, "backend", self.backend), Setting(running, "warnings", warned):
            return all_or_nothing(functools.partial(function, *args, **kwargs))

    def _keep(self, entry: Entry, slot: _Slot) -> None:
        """The first call does the building. A trace that is like an earlier one needs no C, so its
        program is made only if a second call comes for it."""
        if len(entry.trace.variables) not in self._built:
            _ = entry.program
            self._built.add(len(entry.trace.variables))
        slot.entries = (entry, *slot.entries[: MAX_ENTRIES - 1])

    def _decline(self, cause: str, has_opaque_primitive: bool) -> None:
        decline("function", cause, self.backend, has_opaque_primitive)

    def _must_compile(self) -> bool:
        return self.backend != "auto" and not self._warnings

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        """In a class, it is a method if the plain function would be."""
        is_method = instance is not None and isinstance(self.function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, like any other."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Compiled, (self.function, self.backend))

    def __repr__(self) -> str:
        return f"<compiled {self.function!r}>"


def _is_owner(args: Any) -> bool:
    """A method's traces are kept on its model, so that they are freed with it."""
    return bool(args) and isinstance(args[0], (Module, Optimizer))


def _traces_of(owner: Any) -> LastTraces:
    return vars(owner).get("_mg_traces") or vars(owner).setdefault("_mg_traces", LastTraces())


def _check_call(tracer: FunctionTracer, guard: Guard, signature: Signature, arguments: Any) -> None:
    """Raise `Obstacle` if the call did something that its trace does not hold."""
    if cause := tracer.obstacle or guard.obstacle:
        raise Obstacle(cause)
    if what := guard.change():
        raise Obstacle(f"changes {what}. Do that outside, or pass it in and return it")
    if any(isinstance(x, Tensor) and masks.carries_masks(x) for x in signature.leaves):
        raise Obstacle("is given a state that carries dropout masks. Pass mg.detach(state)")
    after = Signature(arguments)
    if after.key != signature.key or [*map(id, after.leaves)] != [*map(id, signature.leaves)]:
        raise Obstacle("changes a list or a dict that it was given. Return a new one")
    guard.add_what_is_only_read()
    if guard.obstacle:
        raise Obstacle(f"compares or formats objects, and so {guard.obstacle}")
    if not tracer.is_repeatable:
        raise Obstacle
