"""Modules that are lists of modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .module import Module, Parameter


class ModuleList(Module):
    """A list of modules, whose parameters are named `0.weight`, `1.weight` and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._items: list[Module] = []
        self.extend(modules)

    def append(self, module: Module) -> ModuleList:
        self._items.append(self._checked(module))
        return self

    def extend(self, modules: Iterable[Module]) -> ModuleList:
        self._items += [self._checked(module) for module in modules]
        return self

    def _checked(self, module: Module) -> Module:
        if not isinstance(module, Module):
            raise TypeError(
                f"{type(self).__name__} holds modules, such as nn.Tanh(); got {module!r}."
            )
        return module

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._items)

    def __getitem__(self, index: int | slice) -> Any:
        return self._holding(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._items[index] = self._checked(module)

    def _holding(self, modules: list[Module]) -> ModuleList:
        return ModuleList(modules)

    def _mg_members(self) -> Iterator[tuple[str, Parameter | Module]]:
        return ((name.removeprefix("_items."), member) for name, member in super()._mg_members())


class Sequential(ModuleList):
    """Modules applied one after another."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def _holding(self, modules: list[Module]) -> Sequential:
        return Sequential(*modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
