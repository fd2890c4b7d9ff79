"""Modules: objects that hold parameters, and other modules."""

from __future__ import annotations

import textwrap
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from reprlib import recursive_repr
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..autograd.core import Scope, mode
from ..autograd.listening import listener
from ..autograd.provenance import Call
from ..autograd.tensor import Tensor
from ..backends import Backend, CompiledBase, check_backend
from ..signals import uninterrupted
from .buffers import (
    Buffer,
    is_derived,
    is_trainable,
    noting_buffers,
    own_buffers,
    places,
    replace_buffers,
)
from .loading import IncompatibleKeys, load_state

AnyModule = TypeVar("AnyModule", bound="Module")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


class _HasForward(Protocol[Arguments, Result]):
    """Tells a type checker that calling a module is calling its `forward`."""

    def forward(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...


class Parameter(Tensor):
    """A tensor that its module trains and saves. It holds a copy of `data`.

    Freeze it with `p.requires_grad = False`, and set its values with `p.data = array`. To tie two
    layers, give both the same parameter.
    """

    __slots__ = ()
    _is_parameter = True

    def __init__(
        self, data: ArrayLike, requires_grad: bool = True, *, dtype: DTypeLike | None = None
    ) -> None:
        if isinstance(data, Tensor):
            super().__init__(data.numpy(), dtype, requires_grad, data.name)
        else:
            super().__init__(data, dtype, requires_grad)


class Module:
    """The base class of layers and models: set attributes in `__init__`, and write `forward`.

    Parameters and modules are found in the attributes, inside lists, tuples and dicts too. An
    attribute that holds a plain tensor when `__init__` returns is a buffer: it is saved and cast,
    but not trained. None, a NumPy array, or a tensor that was computed from a parameter makes no
    buffer. The last keeps the values of that moment, so compute it in `forward` instead.

    minigrad reserves only `training` and the names that start with `_mg_`. Any other name is free,
    even `modules`, which is why the methods here do not look each other up on the instance.
    """

    training = True
    _mg_dtype: np.dtype = np.dtype(np.float32)
    _mg_name: str | None = None  # this module's name in the one that holds it
    _mg_buffers: dict[str, bool] = {}  # noqa: RUF012  # {attribute: whether it is saved}
    # Tensors that sit in a buffer's container but were computed from weights, so are no buffers.
    _mg_derived: tuple[Tensor, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("minigrad."):  # The built-in layers have no buffers.
            for name in vars(cls).keys() & {"__init__", "__post_init__"}:
                setattr(cls, name, noting_buffers(vars(cls)[name]))

    @noting_buffers
    def __post_init__(self, *fields: Any) -> None:
        """Note the buffers of a dataclass, whose `__init__` is made too late to be wrapped."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation, which a subclass defines. Run it by calling the module."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(
        self: _HasForward[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        assert isinstance(self, Module)
        modules, run, step, function, _ = scope = mode.scope
        if mode.tracer:
            listener().on_call(self.forward)
        call = Call(type(self).__name__, self.extra_repr(), self._mg_name, weakref.ref(self))
        try:
            mode.scope = Scope((*modules, call), run, step, function)
            return self.forward(*args, **kwargs)
        finally:
            mode.scope = scope

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            value.named(value.name or name)
        elif value is not None and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{name} is a parameter, and a {type(value).__name__} in its place would not be "
                f"trained. Assign an nn.Parameter, or set {name}.data."
            )
        elif isinstance(value, CompiledBase) and isinstance(value.function, Module):
            raise TypeError(
                f"{name} would be a function, which hides its module's parameters. Set the module "
                "itself, and compile a function that calls it."
            )
        elif isinstance(value, Module) and value._mg_name is None:
            value._mg_name = name
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Set an attribute and make it a buffer, which is saved only if it is `persistent`.

        `tensor` may also be None for now, an array to make one of, or a container of tensors.
        """
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"A buffer's name is a string without dots; got {name!r}.")
        if isinstance(old := getattr(self, name, None), Parameter) or callable(old):
            raise ValueError(f"{name} is a {type(old).__name__}. Give the buffer another name.")
        if isinstance(tensor, np.ndarray | np.generic | int | float):
            tensor = Tensor(tensor)
        for _, each in places((), tensor):
            if isinstance(each, Parameter) or (isinstance(each, Tensor) and is_derived(each)):
                raise TypeError(
                    f"A buffer is not trained, so {name} cannot hold a Parameter, or a tensor "
                    "whose gradient goes on to others. Detach it."
                )
            if not isinstance(each, Tensor | None):
                raise TypeError(
                    f"A buffer holds tensors or None, and {name} has a {type(each).__name__}. "
                    "Use mg.tensor, on the whole or on each member."
                )
        setattr(self, name, tensor)
        self._mg_buffers = self._mg_buffers | {name: persistent}

    # Finding what a module holds

    def _mg_members(self) -> Iterator[tuple[str, Parameter | Module]]:
        """The parameters and modules that this module holds directly, with their names."""
        if mode.tracer:
            listener().on_members(self)
        for name, value in vars(self).items():
            if type(value) in _SETTINGS:
                continue
            if isinstance(value, (Parameter, Module)):
                yield name, value
            elif isinstance(value, CONTAINERS):
                yield from found_in(name, value)

    def _mg_qualified(self, member: str, parameter: str) -> str:
        """The full name of a member's parameter. A recurrent layer uses PyTorch's `_l0` form."""
        return f"{member}.{parameter}"

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, with its name. A tied one goes by its first name."""
        seen = set()
        for name, parameter in every_name(self):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield name, parameter

    def parameters(self) -> Iterator[Parameter]:
        """Each parameter once."""
        return iter(parameters_in(self))

    def modules(self) -> Iterator[Module]:
        """This module and all those inside it, once each."""
        return iter(modules_in(self))

    # Changing all of it

    def train(self: AnyModule, mode: bool = True) -> AnyModule:
        """Switch dropout on in all of this module, or off if `mode` is false. Return the module."""
        modules = modules_in(self)
        for module in modules:
            if not isinstance(module.training, bool | np.bool_):
                raise TypeError(
                    f"train() and eval() would overwrite {type(module).__name__}.training, which "
                    "is not True or False. Give that attribute another name."
                )
        for module in modules:
            if module.training is not bool(mode):
                module.training = bool(mode)
        return self

    def eval(self: AnyModule) -> AnyModule:
        """Switch dropout off in all of this module, and return the module."""
        return type(self).train(self, False)

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for parameter in parameters_in(self):
            parameter.grad = None

    def double(self: AnyModule) -> AnyModule:
        """Cast the parameters and buffers that hold floats to float64, and return the module."""
        return cast(self, np.float64)

    def float(self: AnyModule) -> AnyModule:
        """Cast the parameters and buffers that hold floats to float32, and return the module."""
        return cast(self, np.float32)

    def compile(self: AnyModule, backend: Backend | None = "auto") -> AnyModule:
        """Have the recurrent layers in this module run compiled, and return the module.

        "native" generates C, "numpy" needs no C compiler, and "auto" is native where it can be.
        None goes back to the explicit graph.
        """
        check_backend(backend)
        layers = [module for module in modules_in(self) if hasattr(type(module), "_mg_backend")]
        if not layers:
            warnings.warn(
                f"{type(self).__name__} has no recurrent layer to compile. Make one of a cell with "
                "nn.Recurrent, or pass backend= to mg.scan.",
                stacklevel=2,
            )
        for layer in layers:
            vars(layer)["_mg_backend"] = backend
        return self

    # Saving and showing

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the values of each parameter and persistent buffer, by name.

        A tied parameter appears under each of its names. The dict does not hold which parameters
        are frozen, nor the `train` or `eval` mode.
        """
        buffers = [(name, each.value) for name, each in _saved_buffers(self).items()]
        tensors = [*every_name(self), *buffers]
        return {name: each.numpy() for name, each in tensors if isinstance(each, Tensor)}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Take the values of a `state_dict`. If anything in it does not fit, nothing changes.

        Values are cast to their parameter's dtype, and a tied parameter needs only one of its
        names. Unless `strict`, missing and unexpected names are only listed in the result.

        A buffer becomes a new tensor of the saved shape, and keeps its dtype if it holds floats.
        Its list, tuple or dict grows to hold more tensors. A buffer that requires a gradient
        changes in place if its shape allows. One that the state lacks stays, with a warning.
        """
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict takes a dict, such as mg.load(path); got {type(state).__name__}."
            )
        parameters = dict(every_name(self))
        known = parameters.keys() | _saved_buffers(self)
        buffers = _saved_buffers(self, extra=[str(name) for name in state if name not in known])
        return load_state(type(self).__name__, parameters, buffers, state, strict)

    def extra_repr(self) -> str:
        """The arguments to show in `repr` and in pictures."""
        return ""

    @recursive_repr()
    def __repr__(self) -> str:
        inside = [
            f"({name}): {each!r}" for name, each in self._mg_members() if isinstance(each, Module)
        ]
        if self.extra_repr() or not inside:
            return f"{type(self).__name__}({self.extra_repr()})"
        return "{}(\n{}\n)".format(type(self).__name__, textwrap.indent("\n".join(inside), "  "))


def modules_in(module: Module) -> list[Module]:
    return [each for each in _inside(module, {}) if isinstance(each, Module)]


def parameters_in(module: Module) -> list[Parameter]:
    return [each for each in _inside(module, {}) if isinstance(each, Parameter)]


def cast(module: AnyModule, dtype: DTypeLike) -> AnyModule:
    """Give all of a module this dtype. If that fails, nothing changes."""
    buffers = [each for _, each in every_buffer(module) if isinstance(each.value, Tensor)]
    tensors = dict.fromkeys([*parameters_in(module), *(each.value for each in buffers)])
    floats = [each for each in tensors if each.dtype.kind == "f" and each.dtype != dtype]
    trained = [each for each in floats if is_trainable(each)]
    values = [p.numpy().astype(dtype) for p in trained]
    grads = [None if p.grad is None else p.grad.astype(dtype) for p in trained]
    new = {
        each: each.astype(dtype) if each.requires_grad else Tensor(each, dtype, name=each.name)
        for each in floats
        if not is_trainable(each)
    }
    with uninterrupted():
        for each in modules_in(module):
            each._mg_dtype = np.dtype(dtype)
        for tensor, value, grad in zip(trained, values, grads):
            tensor.assign(value)
            tensor.grad = grad
        replace_buffers([(each, new[each.value]) for each in buffers if each.value in new])
    return module


def _inside(module: Module, found: dict[int, Parameter | Module]) -> Iterable[Parameter | Module]:
    """Add the module and all that it holds to `found`, depth first."""
    found[id(module)] = module
    for _, member in module._mg_members():
        if isinstance(member, Parameter):
            found[id(member)] = member
        elif id(member) not in found:
            _inside(member, found)
    return found.values()


def every_name(module: Module, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Parameter]]:
    """Every parameter under every name it has. `above` guards against links to a parent."""
    above = (*above, id(module))
    for name, member in module._mg_members():
        if isinstance(member, Parameter):
            yield name, member
        elif id(member) not in above:
            for inner, parameter in every_name(member, above):
                yield module._mg_qualified(name, inner), parameter


def every_buffer(module: Module, extra: Sequence[str] = ()) -> Iterator[tuple[str, Buffer]]:
    """Every buffer under every name it has, with room for the `extra` names if possible."""
    for pattern, owner in _name_patterns(module):
        before, _, after = pattern.rpartition("*")
        own = [x.removesuffix(after) for x in extra if x.endswith(after)]
        own = [x.removeprefix(before) for x in own if x.startswith(before)]
        for name, buffer in own_buffers(owner, own):
            if not isinstance(buffer.value, Parameter | Module):
                yield before + name + after, buffer


def _name_patterns(module: Module, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
    """Every module, with the form that its attributes' names take, such as "encoder.*_l0"."""
    above = (*above, id(module))
    yield "*", module
    for name, member in module._mg_members():
        if isinstance(member, Module) and id(member) not in above:
            for inner, owner in _name_patterns(member, above):
                yield module._mg_qualified(name, inner), owner


def _saved_buffers(module: Module, extra: Sequence[str] = ()) -> dict[str, Buffer]:
    """The persistent buffers. No two of them or of the parameters may have one name."""
    buffers = [(name, each) for name, each in every_buffer(module, extra) if each.persistent]
    for name, count in Counter(name for name, _ in [*every_name(module), *buffers]).items():
        if count > 1:
            raise ValueError(
                f"{count} things in {type(module).__name__} would be saved as {name}. Give its "
                'dicts keys that differ as text, unlike 1 and "1", and that have no dots.'
            )
    return dict(buffers)


# Most attributes have one of these types, so the search for members tests for them first.
_SETTINGS = {bool, int, float, str, type(None)}
CONTAINERS = (list, tuple, dict, deque, set, frozenset)


def found_in(name: str, container: Any) -> Iterator[tuple[str, Parameter | Module]]:
    """The parameters and modules in a container, however deep, each with its dotted name."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, (Parameter, Module)):
            if isinstance(container, (set, frozenset)):
                raise TypeError(
                    f"{name} is a set, whose order varies. Keep layers in an nn.ModuleList."
                )
            yield f"{name}.{key}", value
        elif isinstance(value, CONTAINERS):
            yield from found_in(f"{name}.{key}", value)
