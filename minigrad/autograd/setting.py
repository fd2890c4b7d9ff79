"""Setting an attribute for the length of a `with` block, in a way that Ctrl-C cannot leave set."""

from __future__ import annotations

import functools
import io
import itertools
from typing import Any


class Setting(io.IOBase):
    """`with Setting(owner, "name", value):` sets `owner.name`, and afterwards sets it back.

    Ctrl-C can land at the start of any Python function, so an `__exit__` in Python might never run.
    A file's is written in C, and only calls `close`. That is why this passes for a file.
    """

    closed = True  # or it would be closed once more when it is freed

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.value = owner, name, value
        self.earlier: list[object] = []
        # close() is setattr(owner, name, self.earlier.pop()), made of pieces that are all in C.
        popped = map(self.earlier.pop, itertools.repeat(-1))
        set_back = map(functools.partial(setattr, owner, name), popped)
        vars(self)["close"] = set_back.__next__

    def __enter__(self) -> Any:
        self.earlier.append(getattr(self.owner, self.name))
        try:
            setattr(self.owner, self.name, self.value)
        except BaseException:
            self.close()
            raise
