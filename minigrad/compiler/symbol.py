"""A stand-in for values that change from step to step: a shape and a dtype, and no numbers."""

from __future__ import annotations

import functools
import math
from typing import Any, NoReturn

import numpy as np

from ..autograd.context import context

UNCOMPILED = "run it uncompiled, with layer.compile(None) or backend=None"


class CompileError(RuntimeError):
    """A step cannot be compiled, or not for the backend that was asked for."""


class Symbol:
    """The value of a traced node. Any attempt to read it is an error that says why."""

    __slots__ = ("dtype", "ndim", "shape", "size")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if context.tracer:
            raise CompileError(
                "A compiled step cannot read a value that changes with time (as `if`, .item(), "
                ".numpy(), print, a boolean index and mg.grad do): one trace serves every step. "
                f"Choose between values with mg.where, or {UNCOMPILED}."
            )
        raise leak_error()

    __array__ = __getattr__ = __getitem__ = __len__ = __bool__ = __matmul__ = _refuse


def leak_error() -> CompileError:
    return CompileError(
        "This tensor leaked out of a compiled step, where it stood for every step at once, so it "
        "has no value. Return it from the step as an output or a state, or label it with .named() "
        f"and read it with mg.history, or {UNCOMPILED}."
    )


@functools.lru_cache(4096)
def symbol(shape: tuple[int, ...], dtype: np.dtype) -> Symbol:
    return Symbol(shape, dtype)
