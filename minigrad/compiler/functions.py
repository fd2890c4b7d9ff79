"""Compiling a whole function, and reusing its trace for later calls.

The first call runs as written, while a tracer records what it does. A later call runs the program
of that trace, if it has the same signature and the guard has seen no change but in the weights'
values. Otherwise that call is traced too.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..autograd import undo
from ..autograd.core import Node, mode
from ..autograd.creation import generator
from ..autograd.listening import listener
from ..autograd.tensor import Tensor
from ..nn.recurrent import observed
from ..recurrence import masks
from ..tracing.arrays import real
from ..tracing.functions import Deviation, FunctionTracer
from .declining import Obstacle
from .entries import Entry
from .function_program import Options
from .guard import Guard, Unwatched
from .results import ResultTemplate
from .signatures import Signature, replace_within
from .slots import Slot, TraceCache, is_time_to_retry, new_slot, owner_of, traces_on

# Making a program takes as long as several small calls. So once a layer has met many shapes, a new
# shape is traced only after it has come a few times.
MANY_SIGNATURES, FEW_CALLS = 12, 3
MAX_MISSES = 50  # Warn after this many calls in a row with equal shapes but no usable trace.


class CompiledFunction(Unwatched):
    """A function with a cache of traces.

    This class serves minigrad's own functions, which run as written without a warning if they must.
    Its subclass `Compiled` adds what a user's function needs.
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.options, self.function, self._traces = options, function, TraceCache()
        self._misses, self._last_shapes = 0, list[Any]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside another traced function or a scan's step, this function is just a part of that.
        if mode.tracer or mode.scope.run or masks.current.masks:
            listener().on_call(self.function)
            return self._in_python(self.function, *args, **kwargs)

        signature, owner = Signature((args, kwargs) if kwargs else args), owner_of(args)
        traces = self._traces if owner is None else traces_on(owner)
        slots = traces.slots((self, *map(id, signature.objects)))
        key = mode.recording, bool(kwargs), signature.key
        slot = slots.get(key) or new_slot(slots, key)
        for entry in slot.entries:
            if entry.holds(signature.leaves):
                try:
                    returned = entry.call(signature.leaves)
                except Deviation:
                    break
                self._misses = 0
                return returned

        slot.calls += 1
        is_rare = len(slots) > MANY_SIGNATURES and slot.calls <= FEW_CALLS
        if (is_rare and not self.options.runs_passes) or not self._should_trace(signature, slot):
            return self._in_python(self.function, *args, **kwargs)
        return self._in_python(self._trace, signature, slot, args, kwargs)

    def _should_trace(self, signature: Signature, slot: Slot) -> bool:
        """Count a call that no trace could serve, and tell whether to trace it."""
        shapes = [leaf.shape for leaf in signature.leaves]
        self._misses = self._misses + 1 if shapes == self._last_shapes else 0
        self._last_shapes = shapes
        slot.failures += 1  # `Slot.add` resets this if the trace succeeds.
        if self._misses == MAX_MISSES and slot.failures == 1:
            change = slot.entries[0].guard.change() if slot.entries else "an argument's setting"
            self._warn(f"finds that {change or 'a weight or a value'} has changed at every call")
        return is_time_to_retry(max(slot.failures, self._misses - MAX_MISSES))

    def _trace(self, signature: Signature, slot: Slot, args: Any, kwargs: Any) -> Any:
        """Call the function under a tracer, and keep an entry for later calls if that is safe."""
        guard, leaves = Guard(self.function), signature.leaves
        for each in signature.objects:
            guard.add(each)
        nodes = {id(x): x.node if isinstance(x, Tensor) else Node(x) for x in leaves}
        tracer = FunctionTracer(guard, [nodes[id(x)] for x in leaves])
        given = {
            id(x): x if isinstance(x, Tensor) else tracer.stand_in(x, nodes[id(x)]) for x in leaves
        }
        random_state = generator().bit_generator.state
        log, layer_calls = observed.get(), list[Any]()  # See `Entry.layer_calls`.
        try:
            observed.set(layer_calls)
            arguments = replace_within((args, kwargs), lambda x: given.get(id(x), x))
            returned = tracer.call(self.function, *arguments)
        finally:
            observed.set(log)
            replace_within((args, kwargs), real)

        try:
            _check_call(tracer, guard, signature, (args, kwargs) if kwargs else args)
            results = ResultTemplate(returned, [given[id(x)] for x in leaves], tracer, guard)
            entry = Entry(tracer, guard, leaves, results, self.options)
        except Obstacle as obstacle:
            if obstacle.args:
                self._decline(obstacle.args[0], tracer.has_opaque_primitive)
        else:
            guard.finish(owner := owner_of(args))
            entry.objects = [each for each in signature.objects if each is not owner]
            entry.layer_calls = [(weakref.ref(layer), shape) for layer, shape in layer_calls]
            # The owner holds the entry, and must not keep a captured tensor's graph alive by it.
            if owner is None or not any(node.inputs for node in guard.tensors.values()):
                slot.add(entry)

            # The passes change the rounding, yet a run that resumes from a checkpoint must repeat
            # bit for bit. So the traced call is undone, and its results come from the program too.
            if self.options.runs_passes and _can_undo(tracer):
                tracer.undo_gradients()
                if tracer.events:
                    undo.set_back()
                try:
                    return entry.call(leaves, tracer.nodes)
                except Deviation:
                    generator().bit_generator.state = random_state
                    return self.function(*args, **kwargs)
        if log is not None:
            log += layer_calls
        return replace_within(returned, real)

    def _in_python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run Python code for this function: the function as written, or its tracing."""
        return function(*args, **kwargs)

    def _decline(self, cause: str, has_opaque_primitive: bool) -> None:
        """Called when a trace cannot serve later calls."""

    def _warn(self, cause: str) -> None:
        """Called when the traces are valid, but something changes before each can be reused."""


def _can_undo(tracer: FunctionTracer) -> bool:
    """Whether the traced call's gradients can be set back safely.

    They cannot if it only adds to gradients, since other threads may be adding to them too.
    """
    steps = any(event.kind == "step" for event in tracer.events)
    return steps or not tracer.had_grad or threading.active_count() == 1


def _check_call(tracer: FunctionTracer, guard: Guard, signature: Signature, arguments: Any) -> None:
    """Raise `Obstacle` if the call did something that its trace does not hold."""
    if cause := tracer.obstacle or guard.obstacle:
        raise Obstacle(cause)
    if what := guard.change():
        raise Obstacle(f"changes {what}. Do that outside; or if it is a tensor, return the new one")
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
