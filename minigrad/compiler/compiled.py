"""What `mg.compile` gives."""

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
from .declining import decline, running
from .function_program import Options
from .functions import CompiledFunction
from .signatures import Signature
from .slots import Slot

NO_MODULE = (
    "mg.compile(model) gives a function, not a module. Keep the model for its attributes, or "
    "compile its recurrent layers in place with model.compile()."
)


class Compiled(CompiledFunction, CompiledBase):
    """A user's function. Its scans get its backend, and if it raises it changes no weight."""

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        functools.update_wrapper(self, function, updated=())
        options = Options(backend, runs_passes=True, shows_regions=True)
        super().__init__(function, options)
        self._warnings: list[str] = []

    def _in_python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        warned = self._warnings if running.warnings is None else running.warnings
        backend = self.options.backend
        with Setting(inherited, "backend", backend), Setting(running, "warnings", warned):
            return all_or_nothing(functools.partial(function, *args, **kwargs))

    def _should_trace(self, signature: Signature, slot: Slot) -> bool:
        """Only a trace can find what another backend than "auto" must refuse."""
        must = self.options.backend != "auto" and not self._warnings
        return must or super()._should_trace(signature, slot)

    def _decline(self, cause: str, has_opaque_primitive: bool) -> None:
        decline("function", cause, self.options.backend, has_opaque_primitive)

    def _warn(self, cause: str) -> None:
        with Setting(running, "warnings", self._warnings):
            decline(
                "function", f"{cause}. Pass what changes as a tensor or an array", "auto", False
            )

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
