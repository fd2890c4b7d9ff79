"""Recording a run's NumPy and C calls, to repeat them without the Python in between.

For a small model, choosing arrays, views and dtypes takes far longer than the arithmetic. But the
same shapes lead to the same choices. So a tape records a run as a list of calls on the very arrays
that it used. A replay copies new numbers into the input arrays, and makes the calls again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..autograd.core import Effect
from ..tracing.functions import Deviation
from ..tracing.ir import CONSTANT, Var, evaluate
from ..tracing.sizes import Sizes


class Tape:
    """Each method does its work at once. While it records, it also notes the work in `calls`."""

    def __init__(self, is_recording: bool) -> None:
        self.is_recording = is_recording
        self.calls: list[Callable[[], Any]] = []

    def give_up(self) -> None:
        """Stop recording, because work follows that bypasses the tape and would not be replayed."""
        self.is_recording = False

    def do(self, function: Callable[..., Any], *args: Any) -> None:
        """Call a function that writes to arrays."""
        function(*args)
        if self.is_recording:
            self.calls.append(functools.partial(function, *args))

    def decide(self, function: Callable[..., Any], *args: Any) -> Any:
        """Compute a value that Python branches on. A replay raises `Deviation` if it differs."""
        value = function(*args)

        def decide_again() -> None:
            if function(*args) != value:
                raise Deviation

        if self.is_recording:
            self.calls.append(decide_again)
        return value

    def compute(self, function: Callable[..., Any], /, *args: Any, **params: Any) -> np.ndarray:
        """The array that a function gives. A replay refills it."""
        if not self.is_recording:
            return np.asarray(function(*args, **params))
        result = np.array(function(*args, **params))

        def refill() -> None:
            result[...] = function(*args, **params)

        is_ufunc = isinstance(function, np.ufunc)
        self.calls.append(functools.partial(function, *args, out=result) if is_ufunc else refill)
        return result

    def view(
        self, function: Callable[..., Any], x: np.ndarray, /, *args: Any, **params: Any
    ) -> np.ndarray:
        """`compute` for a function that may give a view of `x`, which needs no refilling."""
        result = np.asarray(function(x, *args, **params))
        if self.is_recording and not np.may_share_memory(result, x):
            return self.compute(function, x, *args, **params)
        return result

    def cast(self, x: np.ndarray, dtype: np.dtype, order: Any = None) -> np.ndarray:
        """`np.asarray`: the array itself if it has this dtype and order, and else a copy."""
        result = np.asarray(x, dtype, order)
        if self.is_recording and result is not x:
            self.calls.append(functools.partial(result.__setitem__, ..., x))
        return result

    def evaluate(self, operations: Iterable[Var], values: dict[Var, Any], sizes: Sizes) -> None:
        """Compute operations with NumPy, and add them to `values`."""
        if not self.is_recording:
            evaluate(operations, values, sizes)
            return
        for var in operations:
            assert var.primitive
            function, operands = var.primitive.forward, [values[x] for x in var.inputs]
            params = var.params_for(sizes)
            if var.primitive is CONSTANT:
                values[var] = np.asarray(function(*operands, **params))
            elif len(operands) == 1 and var.primitive.effect in (Effect.VIEWS, Effect.COPIES):
                values[var] = self.view(function, *operands, **params)
            elif var.primitive.effect is Effect.CHECKS:
                self.do(functools.partial(function, **params), *operands)
                values[var] = operands[0]
            else:
                values[var] = self.compute(function, *operands, **params)


NO_TAPE = Tape(is_recording=False)
