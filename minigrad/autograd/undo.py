"""Undoing the changes to weights that a function made before it raised."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..signals import uninterrupted
from .setting import Setting

Result = TypeVar("Result")


class _Journal(threading.local):
    # For each object that has changed, by its id: a function that sets it back.
    entries: dict[int, Callable[[], None]] | None = None


journal = _Journal()


def all_or_nothing(function: Callable[..., Result], *args: Any) -> Result:
    """Call `function`. If it raises, set back all that it entered in the `journal`."""
    entries: dict[int, Callable[[], None]] = {}
    try:
        with Setting(journal, "entries", entries):
            result = function(*args)
    except BaseException:
        _set_back(entries)
        raise
    if journal.entries is not None:  # This call is part of another, which may yet raise.
        journal.entries.update(entries | journal.entries)
    return result


def set_back() -> None:
    """Undo what the innermost `all_or_nothing` has done so far."""
    _set_back(journal.entries or {})


def _set_back(entries: dict[int, Callable[[], None]]) -> None:
    with uninterrupted(), Setting(journal, "entries", None):
        for undo in entries.values():
            undo()
