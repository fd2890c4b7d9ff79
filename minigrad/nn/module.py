"""Modules: objects that hold parameters, and other modules."""

from __future__ import annotations

import textwrap
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from reprlib import recursive_repr
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.context import Call, Scope, context
from ..autograd.tensor import Tensor
from ..compiler.program import check_backend

AnyModule = TypeVar("AnyModule", bound="Module")


class Parameter(Tensor):
    """A tensor that its module trains."""

    __slots__ = ()

    def __init__(
        self, data: Any, requires_grad: bool = True, *, dtype: DTypeLike | None = None
    ) -> None:
        if isinstance(data, Tensor):
            super().__init__(data.numpy(), dtype, requires_grad, data.name)
        else:
            super().__init__(data, dtype, requires_grad)


class Module:
    """The base class of layers and models: set attributes in `__init__`, and write `forward`.

    Parameters and modules are found in the attributes, inside lists, tuples and dicts too.
    """

    training = True
    _dtype: np.dtype = np.dtype(np.float32)
    _attribute: str | None = None  # this module's name in the one that holds it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scope = context.scope
        call = Call(type(self).__name__, self.extra_repr(), self._attribute)
        context.scope = Scope((*scope.modules, call), *scope[1:])
        try:
            return self.forward(*args, **kwargs)
        finally:
            context.scope = scope

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            value.named(value.name or name)
        elif value is not None and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{name} is a parameter, and a {type(value).__name__} in its place would not be "
                f"trained. Assign an nn.Parameter, or set {name}.data."
            )
        elif isinstance(value, Module) and value._attribute is None:
            value._attribute = name
        super().__setattr__(name, value)

    # Finding what a module holds

    def _members(self) -> Iterator[tuple[str, Parameter | Module]]:
        for name, value in vars(self).items():
            if type(value) in _SETTINGS:
                continue
            if isinstance(value, (Parameter, Module)):
                yield name, value
            elif isinstance(value, _CONTAINERS):
                yield from _found_in(name, value)

    def _named_parameters(self, above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Parameter]]:
        """Every parameter under every name it has. `above` guards against links to a parent."""
        above = (*above, self)
        for name, member in self._members():
            if isinstance(member, Parameter):
                yield name, member
            elif member not in above:
                for inner, parameter in member._named_parameters(above):
                    yield self._qualified(name, inner), parameter

    def _qualified(self, member: str, parameter: str) -> str:
        return f"{member}.{parameter}"

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, with its name. A tied one goes by its first name."""
        seen = set()
        for name, parameter in self._named_parameters():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield name, parameter

    def parameters(self) -> Iterator[Parameter]:
        """Each parameter once."""
        return iter([each for each in self._inside({}) if isinstance(each, Parameter)])

    def modules(self) -> Iterator[Module]:
        """This module and all those inside it, once each."""
        return iter([each for each in self._inside({}) if isinstance(each, Module)])

    def _inside(self, found: dict[int, Parameter | Module]) -> Iterable[Parameter | Module]:
        """Add this module and all that it holds to `found`, depth first."""
        found[id(self)] = self
        for _, member in self._members():
            if isinstance(member, Parameter):
                found[id(member)] = member
            elif id(member) not in found:
                member._inside(found)
        return found.values()

    # Changing all of it

    def train(self: AnyModule, mode: bool = True) -> AnyModule:
        """Switch dropout on."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self: AnyModule) -> AnyModule:
        """Switch dropout off."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def _cast(self: AnyModule, dtype: DTypeLike) -> AnyModule:
        for module in self.modules():
            module._dtype = np.dtype(dtype)
        for parameter in self.parameters():
            if parameter.dtype.kind == "f" and parameter.dtype != dtype:
                parameter.assign(parameter.numpy().astype(dtype))
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.astype(dtype)
        return self

    def double(self: AnyModule) -> AnyModule:
        """Hold float64 from now on."""
        return self._cast(np.float64)

    def float(self: AnyModule) -> AnyModule:
        """Hold float32 from now on."""
        return self._cast(np.float32)

    def compile(self: AnyModule, backend: str | None = "auto") -> AnyModule:
        """Have the recurrent layers in this module run compiled, and return the module.

        "native" generates C, "numpy" needs no C compiler, and "auto" is native where it can be.
        None goes back to the explicit graph.
        """
        check_backend(backend)
        layers = [module for module in self.modules() if hasattr(module, "_backend")]
        if not layers:
            warnings.warn(
                f"{type(self).__name__} has no recurrent layer to compile. Make one of a cell with "
                "nn.Recurrent, or pass backend= to mg.scan.",
                stacklevel=2,
            )
        for layer in layers:
            vars(layer)["_backend"] = backend
        return self

    # Saving and showing

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of each parameter's values, by name."""
        return {name: parameter.numpy() for name, parameter in self._named_parameters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict`. If anything in it does not fit, nothing changes."""
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict takes a dict, such as mg.load(path); got {type(state).__name__}."
            )
        parameters = dict(self._named_parameters())
        problems = [f"{name} is missing" for name in parameters if name not in state]
        problems += [f"{name} is not one of its parameters" for name in state.keys() - parameters]
        values: dict[Parameter, np.ndarray] = {}
        for name, parameter in parameters.items():
            if name in state:
                given = state[name]
                array = given.numpy() if isinstance(given, Tensor) else np.array(given)
                if array.shape != parameter.shape:
                    problems.append(f"{name} has shape {array.shape}, not {parameter.shape}")
                elif array.dtype.kind not in "biuf":
                    problems.append(f"{name} holds {array.dtype}, not real numbers")
                elif not np.array_equal(values.setdefault(parameter, array), array, equal_nan=True):
                    problems.append(f"{name} differs from the entry that it is tied to")
        if problems:
            raise ValueError(
                f"This state does not fit {type(self).__name__}, so nothing was loaded: "
                f"{'; '.join(sorted(problems))}. Build the model as it was when it was saved, "
                "and from a checkpoint pass the model's part alone."
            )
        for parameter, array in values.items():
            parameter.assign(array.astype(parameter.dtype, order="C"))

    def extra_repr(self) -> str:
        """The arguments to show in `repr` and in pictures."""
        return ""

    @recursive_repr()
    def __repr__(self) -> str:
        inside = [
            f"({name}): {each!r}" for name, each in self._members() if isinstance(each, Module)
        ]
        if self.extra_repr() or not inside:
            return f"{type(self).__name__}({self.extra_repr()})"
        return "{}(\n{}\n)".format(type(self).__name__, textwrap.indent("\n".join(inside), "  "))


_SETTINGS = {bool, int, float, str, type(None)}  # most attributes, and quick to pass over
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)


def _found_in(name: str, container: Any) -> Iterator[tuple[str, Parameter | Module]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, (Parameter, Module)):
            if isinstance(container, (set, frozenset)):
                raise TypeError(
                    f"{name} is a set, whose order varies. Keep layers in an nn.ModuleList."
                )
            yield f"{name}.{key}", value
        elif isinstance(value, _CONTAINERS):
            yield from _found_in(f"{name}.{key}", value)
