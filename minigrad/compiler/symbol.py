"""A stand-in for values that change from step to step: a shape and a dtype, and no numbers."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import numpy as np

from ..autograd.mode import Untraceable, mode
from .ir import Type
from .sizes import typical_size

UNCOMPILED = "run it uncompiled, with layer.compile(None) or backend=None"


class CompileError(RuntimeError):
    """A step cannot be compiled, or not for the backend that was asked for."""


class Symbol:
    """The value of a traced node. Any attempt to read it is an error that says why."""

    __slots__ = ("dtype", "ndim", "shape", "size", "type")

    def __init__(self, type: Type) -> None:
        self.type, (self.shape, self.dtype) = type, type
        self.ndim, self.size = len(self.shape), typical_size(self.shape)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if mode.tracer:
            raise Untraceable(
                "read a value that changes with time (as `if`, .item(), .numpy(), print, mg.grad, "
                "a boolean index and an index into an array do): one trace serves every step. "
                "Choose between values with mg.where, index tensors"
            )
        raise leak_error()

    __array__ = __getattr__ = __getitem__ = __len__ = __bool__ = __matmul__ = __neg__ = _refuse


@functools.lru_cache(4096)
def symbol_for(shape: tuple[int, ...], dtype: np.dtype) -> Symbol:
    return Symbol(Type(shape, dtype))


def leak_error() -> CompileError:
    return CompileError(
        "This tensor leaked out of a compiled step, where it stood for every step at once, so it "
        "has no value. Return it from the step as an output or a state, or label it with .named() "
        f"and read it with mg.history, or {UNCOMPILED}."
    )
