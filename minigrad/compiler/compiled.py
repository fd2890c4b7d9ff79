"""The callable that `mg.compile` returns."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from ..autograd.setting import Setting
from ..autograd.undo import all_or_nothing
from ..backends import Backend, CompiledBase, inherited
from ..nn import Module
from .declining import current, decline
from .function_program import Options
from .functions import CompiledFunction
from .signatures import Signature
from .slots import Slot

NO_MODULE = (
    "mg.compile(model) gives a function, not a module. Keep the model for its attributes, or "
    "compile its recurrent layers in place with model.compile()."
)


class Compiled(CompiledFunction, CompiledBase):
    """A function that `mg.compile` has compiled. Call it as you would the original, `function`.

    The first call is traced, and builds a program. Later calls run only that, and leave the
    weights, each `.grad`, the optimiser and the random generator as the plain call would. A call
    that raises changes no weight, and Ctrl-C leaves an update either done or undone. The results
    are on the graph. Layers and scans inside that name no backend get this function's.

    Arguments and results are tensors, arrays, numbers, strings, None, and tuples, lists or dicts of
    them. A module, an optimiser or a config may be an argument too, if it is the same object from
    call to call. The function may return `loss.item()` or the clipping's norm, but not compute with
    them. It may index its array arguments, and use NumPy's operators and most functions on them.

    Each new shape, and each new value of a number or string, is traced once more. That builds no C,
    but takes a few times as long as a plain call, so pass what changes at every call as an array or
    a tensor. Up to 256 kinds of call are remembered. Every call also checks each list, dict and
    array that the code names, so look tokens up in a large vocabulary outside the function.

    Outside its scans, the function runs in C where it treats each row alike, as a head or a loss
    does. The rest runs on NumPy, and so does a long Python loop over a cell.
    """

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        functools.update_wrapper(self, function, updated=())
        options = Options(backend, runs_passes=True, shows_regions=True)
        super().__init__(function, options)
        self._warnings: list[str] = []

    def _in_python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Within another compiled function, share its warnings, so that only one is given.
        outer = current.warnings
        warned = self._warnings if outer is None else outer
        backend = self.options.backend
        with Setting(inherited, "backend", backend), Setting(current, "warnings", warned):
            return all_or_nothing(functools.partial(function, *args, **kwargs))

    def _should_trace(self, signature: Signature, slot: Slot) -> bool:
        """Under "numpy" and "native", always trace, since only a trace finds what to refuse."""
        must_trace = self.options.backend != "auto" and not self._warnings
        return must_trace or super()._should_trace(signature, slot)

    def _decline(self, cause: str, has_opaque_primitive: bool) -> None:
        decline("function", cause, self.options.backend, has_opaque_primitive)

    def _warn(self, cause: str) -> None:
        advice = "Pass what changes as a tensor or an array"
        with Setting(current, "warnings", self._warnings):
            decline("function", f"{cause}. {advice}", "auto", has_opaque_primitive=False)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        """In a class, it is a method if the plain function would be."""
        is_method = instance is not None and isinstance(self.function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, like any other."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Compiled, (self.function, self.options.backend))

    def __repr__(self) -> str:
        return f"<compiled {self.function!r}>"

    # In PyTorch the result of compiling a module is a module, so users may treat this as one.

    def __getattr__(self, name: str) -> Any:
        is_of_module = isinstance(vars(self).get("function"), Module)
        raise AttributeError(NO_MODULE if is_of_module else f"A compiled function has no {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        function = vars(self).get("function")
        if isinstance(function, Module) and name[0] != "_" and hasattr(function, name):
            raise AttributeError(NO_MODULE)
        super().__setattr__(name, value)
