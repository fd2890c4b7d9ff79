"""Where a compiled function keeps its entries: by the objects it was given, and by signature."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

from ..nn import Module
from ..optim import Optimizer
from .entries import Entry
from .guard import Unwatched

MAX_OBJECTS = 16  # sets of objects among the arguments. Their entries keep them alive.
MAX_SIGNATURES = 256
MAX_ENTRIES = 4  # for one signature, as for training and for evaluation

Value = TypeVar("Value")


class Slot:
    """The entries for one signature, the newest first."""

    entries: tuple[Entry, ...] = ()
    calls = 0  # how many calls no entry could serve
    failures = 0  # how many such calls in a row have not led to a new entry

    def add(self, entry: Entry) -> None:
        self.entries, self.failures = (entry, *self.entries[: MAX_ENTRIES - 1]), 0


class LastTraces(Unwatched):
    """The slots of compiled functions. A copied or unpickled model starts with none."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, dict[Hashable, Slot]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LastTraces, ()

    def slots(self, objects: Hashable) -> dict[Hashable, Slot]:
        found = self._slots.get(objects)
        return _added(self._slots, objects, {}, MAX_OBJECTS) if found is None else found


def new_slot(slots: dict[Hashable, Slot], signature: Hashable) -> Slot:
    return _added(slots, signature, Slot(), MAX_SIGNATURES)


def _added(cache: dict[Hashable, Value], key: Hashable, value: Value, limit: int) -> Value:
    for oldest in list(cache)[: 1 - limit]:
        cache.pop(oldest, None)
    return cache.setdefault(key, value)


def owner_of(args: tuple[Any, ...]) -> Any:
    """A method's traces are kept on its model or optimiser, so that they are freed with that."""
    return args[0] if args and isinstance(args[0], (Module, Optimizer)) else None


def traces_on(owner: Any) -> LastTraces:
    return vars(owner).get("_mg_traces") or vars(owner).setdefault("_mg_traces", LastTraces())


def is_time_to_retry(failures: int) -> bool:
    """What has failed many times in a row is tried less and less often."""
    return failures <= 8 or failures.bit_count() == 1 or failures % 64 == 0
