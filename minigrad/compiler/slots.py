"""The cache of a compiled function's entries, keyed by its object arguments and its signature."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

from ..nn import Module
from ..optim import Optimizer
from .entries import Entry
from .guard import Unwatched

MAX_OBJECTS = 16  # different sets of object arguments; few, since the cache keeps them alive
MAX_SIGNATURES = 256  # for each set of objects
MAX_ENTRIES = 4  # for each signature, such as one for training and one for evaluation

Value = TypeVar("Value")


class Slot:
    """The entries for one signature, the newest first."""

    entries: tuple[Entry, ...] = ()
    calls = 0  # how many calls no entry could serve
    failures = 0  # how many such calls in a row have not led to a new entry

    def add(self, entry: Entry) -> None:
        self.entries, self.failures = (entry, *self.entries[: MAX_ENTRIES - 1]), 0


class TraceCache(Unwatched):
    """The slots of compiled functions. A copied or unpickled model starts with none."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, dict[Hashable, Slot]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceCache, ()

    def slots(self, objects: Hashable) -> dict[Hashable, Slot]:
        found = self._slots.get(objects)
        return _added(self._slots, objects, {}, MAX_OBJECTS) if found is None else found


def new_slot(slots: dict[Hashable, Slot], signature: Hashable) -> Slot:
    return _added(slots, signature, Slot(), MAX_SIGNATURES)


def _added(cache: dict[Hashable, Value], key: Hashable, value: Value, limit: int) -> Value:
    """Add a value to a cache, and drop the oldest ones to stay within the limit."""
    for oldest in list(cache)[: 1 - limit]:
        cache.pop(oldest, None)
    return cache.setdefault(key, value)


def owner_of(args: tuple[Any, ...]) -> Any:
    """The module or optimiser that the function is a method of, or None.

    A method's traces are kept on its owner, so that they are freed with it.
    """
    return args[0] if args and isinstance(args[0], (Module, Optimizer)) else None


def traces_on(owner: Any) -> TraceCache:
    """The cache on a module or an optimiser. `setdefault` lets racing threads agree on one."""
    return vars(owner).get("_mg_traces") or vars(owner).setdefault("_mg_traces", TraceCache())


def is_time_to_retry(failures: int) -> bool:
    """Back off: the more often tracing has failed in a row, the less often it is tried again."""
    return failures <= 8 or failures.bit_count() == 1 or failures % 64 == 0
