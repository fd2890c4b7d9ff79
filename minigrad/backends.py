"""The one door to the compiler. Nothing else in minigrad imports it, so it can be taken out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np

from .autograd.tensor import Tensor

Backend = Literal["auto", "numpy", "native"]
BACKENDS = get_args(Backend)


class CompileError(RuntimeError):
    """A step cannot be compiled, or not for the backend that was asked for."""


class Door:
    """What the library asks of a compiler, and what happens without one."""

    is_open = False

    def scan(self, *args: Any) -> Any:
        """A scan's stacked outputs and last state; compiler/scanning.py has the arguments."""
        raise NotImplementedError

    def by_rows(
        self,
        function: Callable[..., Tensor],
        tensors: Sequence[Tensor],
        axes: int,
        weights: Sequence[Tensor] = (),
    ) -> Tensor:
        """`function(*tensors, *weights)`, whose rows along the first `axes` axes never mix."""
        return function(*tensors, *weights)

    def elementwise(
        self, function: Callable[..., Any], arrays: Sequence[np.ndarray], numbers: Sequence[float]
    ) -> Any:
        """`function(*arrays, *numbers)`, which gives arrays and treats each element by itself."""
        return function(*arrays, *numbers)


door = Door()  # Importing `minigrad.compiler` puts its own in the place of this one.


def check_backend(backend: Backend | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, or None; got {backend!r}.")
    if backend is not None and not door.is_open:
        raise CompileError(
            f"The backend {backend!r} needs the folder minigrad/compiler, which is missing. Put "
            "it back, or run the explicit graph, with backend=None."
        )
