"""Setting an attribute for the length of a `with` block, in a way that Ctrl-C cannot leave set."""

from __future__ import annotations

import functools
import io
import itertools
from typing import Any


class Setting(io.IOBase):
    """`with Setting(owner, "name", value):` sets `owner.name`, and afterwards sets it back.

    Ctrl-C can land at the start of any Python function, so an `__exit__` in Python might never run.
    That of `io.IOBase` is written in C and only calls `close`, so this class inherits it.
    """

    closed = True  # Otherwise `IOBase` would call `close` again when the object is freed.

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.value = owner, name, value
        self.old_values: list[object] = []
        # close() is setattr(owner, name, self.old_values.pop()), built from C functions alone.
        popped = map(self.old_values.pop, itertools.repeat(-1))
        set_back = map(functools.partial(setattr, owner, name), popped)
        vars(self)["close"] = set_back.__next__

    def __enter__(self) -> Any:
        self.old_values.append(getattr(self.owner, self.name))
        try:
            setattr(self.owner, self.name, self.value)
        except BaseException:
            self.close()
            raise
