"""Modules that are lists of modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from ..autograd.tensor import Tensor, TensorLike
from .module import Module, Parameter

if TYPE_CHECKING:  # with a default, an empty ModuleList() needs no annotation
    import typing_extensions
    from typing_extensions import Self

    Member = typing_extensions.TypeVar("Member", bound=Module, default=Any)
else:
    Member = TypeVar("Member")


class ModuleList(Module, Generic[Member]):
    """A list of modules, whose parameters are named `0.weight`, `1.weight` and so on."""

    def __init__(self, modules: Iterable[Member] = ()) -> None:
        self._items: list[Member] = []
        self.extend(modules)

    def append(self, module: Member) -> Self:
        """Add a module at the end, and return this list."""
        self._items.append(self._checked(module))
        return self

    def extend(self, modules: Iterable[Member]) -> Self:
        """Add several modules at the end, and return this list."""
        self._items += [self._checked(module) for module in modules]
        return self

    def _checked(self, module: Member) -> Member:
        if not isinstance(module, Module):
            raise TypeError(
                f"{type(self).__name__} holds modules, such as nn.Tanh(); got {module!r}."
            )
        return module

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Member]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> Member: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._new_list(self._items[index])
        return self._items[index]

    def __setitem__(self, index: int, module: Member) -> None:
        self._items[index] = self._checked(module)

    def _new_list(self, modules: list[Member]) -> ModuleList:
        return ModuleList(modules)

    def _mg_members(self) -> Iterator[tuple[str, Parameter | Module]]:
        return ((name.removeprefix("_items."), member) for name, member in super()._mg_members())


class Sequential(ModuleList):
    """Modules applied one after another."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def _new_list(self, modules: list[Module]) -> Sequential:
        return Sequential(*modules)

    def forward(self, x: TensorLike) -> Tensor:
        """Pass `x` to the first module, and each module's result to the next."""
        y: Any = x
        for module in self:
            y = module(y)
        return y
