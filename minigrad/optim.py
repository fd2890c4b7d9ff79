"""Optimisers. Their arguments and their arithmetic are those of PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import backends
from .autograd.listening import listener
from .autograd.tensor import Tensor
from .autograd.undo import journal
from .signals import uninterrupted

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

State = dict[str, Any]


class Optimizer:
    """The base class of optimisers. A subclass needs only `update`.

    The keyword `settings`, such as `lr`, become attributes, so a schedule is an assignment to
    `optimizer.lr`. For different rates in different parts of a model, use an optimiser for each. If
    `update` keeps anything in `state`, list the keys in `state_keys`, so that it can be loaded.
    """

    settings: tuple[str, ...] = ()
    state_keys: tuple[str, ...] = ()  # "step" is a count; the others are shaped like the parameter
    lr: float
    weight_decay: float

    def __init__(self, params: Iterable[Tensor], **settings: Any) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError("An optimiser takes a list of tensors, or model.parameters().")
        if isinstance(params, set | frozenset):
            raise TypeError("A set's order varies, and saved state goes by position: pass a list.")
        params = list(params)
        if not params:
            raise ValueError("The optimiser got no parameters; pass model.parameters().")
        for position, param in enumerate(params):
            if not isinstance(param, Tensor) or (param.requires_grad and param.node.inputs):
                raise TypeError(
                    f"Parameter {position} must be an nn.Parameter or a leaf tensor; got "
                    f"{'a computed tensor' if isinstance(param, Tensor) else type(param).__name__}."
                )
        self.params = list(dict.fromkeys(params))  # a tied parameter is stepped once
        self.state = [{} for _ in self.params]
        self.settings = tuple(settings)
        vars(self).update({name: _checked(name, value) for name, value in settings.items()})

    @property
    def state(self) -> list[State]:
        """A dict for each parameter, with what `update` keeps between steps, such as momentum."""
        listener().on_untraceable("uses an optimiser's state")
        return vars(self)["state"]

    @state.setter
    def state(self, states: list[State]) -> None:
        listener().on_untraceable("makes an optimiser, or sets its state")
        self._set_states(states)

    def _set_states(self, states: list[State]) -> None:
        if journal.entries is not None and "state" in vars(self):
            set_back = functools.partial(vars(self).update, state=vars(self)["state"])
            journal.entries.setdefault(id(self), set_back)
        vars(self)["state"] = states

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _checked(name, value) if name in self.settings else value)

    def update(self, value: np.ndarray, grad: np.ndarray, state: State) -> np.ndarray:
        """Return a parameter's next value, as a new array.

        It may set entries of the parameter's `state`, but must not write into any array. That way,
        a step that raises an error changes nothing.
        """
        raise NotImplementedError

    def step(self) -> None:
        """Update each parameter that has a gradient and is not frozen.

        Either all of them change or none does: a Ctrl-C takes effect once the step is over.
        """
        backends.door.shortcut(_announce_step, self)

    def _step(self) -> None:
        with uninterrupted():
            states = [dict(state) for state in self.state]
            values = {
                param: self._next_value(param, param.grad, state)
                for param, state in zip(self.params, states)
                if param.grad is not None and param.requires_grad
            }
            self.state = states  # nothing has changed before this line, in case `update` raises
            for param, value in values.items():
                param.assign(value, update=True)

    def _next_value(self, param: Tensor, grad: np.ndarray, state: State) -> np.ndarray:
        value = self.update(param.node.value, grad, state)
        if value is None or np.shape(value) != param.shape:
            raise ValueError(
                f"{type(self).__name__}.update must return the parameter's next value, of shape "
                f"{param.shape}; got {None if value is None else np.shape(value)}."
            )
        return np.asarray(value, param.dtype)

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None. Until then, gradients add up."""
        for param in self.params:
            param.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, which `mg.save` can store."""
        return {
            "optimizer": type(self).__name__,
            "settings": {name: getattr(self, name) for name in self.settings},
            "state": [_copied(state, param) for state, param in zip(self.state, self.params)],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. If anything in it does not fit, nothing changes.

        It restores settings such as `lr` too. States go by position, so the parameters must be in
        the order in which they were when it was saved.
        """
        if problem := self._misfit(saved):
            raise ValueError(
                f"This state does not fit {type(self).__name__}, so nothing was loaded: {problem}."
            )
        settings = {name: _checked(name, value) for name, value in saved["settings"].items()}
        states = [_copied(state, param) for state, param in zip(saved["state"], self.params)]
        vars(self).update(settings, state=states)  # one call, which Ctrl-C cannot split

    def _misfit(self, saved: Any) -> str | None:
        """Why `saved` cannot be loaded into this optimiser, or None if it can."""
        if problem := _wrong_keys("it", saved, ("optimizer", "settings", "state")):
            return problem
        if saved["optimizer"] != type(self).__name__:
            return f"it was saved by {saved['optimizer']}"
        if problem := _wrong_keys("settings", saved["settings"], self.settings):
            return problem
        if not isinstance(saved["state"], list) or len(saved["state"]) != len(self.params):
            return f"state is not a list with an entry for each of {len(self.params)} parameter(s)"
        for position, (state, param) in enumerate(zip(saved["state"], self.params)):
            where = f"the state of parameter {position}"
            if state != {} and (problem := _wrong_keys(where, state, self.state_keys)):
                return problem
            for key, value in state.items():
                if key == "step" and not (isinstance(value, int) and value >= 0):
                    return f"step in {where} is {value!r}, not a count"
                if key != "step" and np.shape(value) != param.shape:
                    return f"{key} in {where} has shape {np.shape(value)}, not {param.shape}"
        return None

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in self.settings)
        return f"{type(self).__name__}({settings})"


def _announce_step(optimizer: Optimizer) -> None:
    """Take a step through the listener, so that a tracer can record it as one event."""
    listener().on_training("step", Optimizer._step, optimizer)


def _wrong_keys(what: str, found: Any, expected: tuple[str, ...]) -> str | None:
    if isinstance(found, Mapping) and set(found) == set(expected):
        return None
    got = list(found) if isinstance(found, Mapping) else type(found).__name__
    return f"{what} should have the entries {list(expected)}; got {got}"


def _copied(state: State, param: Tensor) -> State:
    return {
        key: each if key == "step" else np.array(each, param.dtype) for key, each in state.items()
    }


def _checked(name: str, value: Any) -> Any:
    """A valid setting, as Python numbers. A NumPy float64 would widen float32 arithmetic."""
    if name == "betas":
        if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
            raise ValueError(f"betas must be two numbers in [0, 1); got {value}.")
        return tuple(map(float, value))
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative; got {value}.")
    return value if isinstance(value, bool) else float(value)


class Formula(NamedTuple):
    """An update as arithmetic alone, which works on arrays and can be compiled."""

    # function(*options, value, grad, *buffers, *numbers) returns (next value, *next buffers).
    function: Callable[..., Any]
    buffers: tuple[str, ...]  # their keys in the state; each starts as zeros
    options: tuple[bool, ...]  # flags that choose among the function's branches


class FormulaOptimizer(Optimizer):
    """The base class of the built-in optimisers.

    Each splits its update into a fixed formula and the numbers that may change from step to step,
    such as the learning rate. So one compiled formula serves a whole run.
    """

    def _formula(self) -> Formula:
        raise NotImplementedError

    def _numbers(self, step: int) -> tuple[float, ...]:
        """The formula's last arguments. `step` counts from 1, if the optimiser keeps a count."""
        raise NotImplementedError

    def update(self, value: np.ndarray, grad: np.ndarray, state: State) -> np.ndarray:
        """Return a parameter's next value by this optimiser's formula, and update `state`."""
        function, keys, options = self._formula()
        if "step" in self.state_keys:
            state["step"] = state.get("step", 0) + 1
        buffers = [state[key] if key in state else np.zeros_like(grad) for key in keys]
        numbers = self._numbers(state.get("step", 0))
        value, *buffers = function(*options, value, grad, *buffers, *numbers)
        state.update(zip(keys, buffers))
        return value


class SGD(FormulaOptimizer):
    """Gradient descent: each step subtracts `lr` times the gradient.

    With `momentum`, it follows the velocity v = momentum · v + gradient instead, and with
    `nesterov`, gradient + momentum · v. `weight_decay` times the parameter is first added to the
    gradient.
    """

    state_keys = ("momentum_buffer",)
    momentum: float
    nesterov: bool

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0.")
        super().__init__(
            params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )

    def _formula(self) -> Formula:
        decays = bool(self.weight_decay)
        if self.momentum:
            return Formula(_momentum, self.state_keys, (decays, bool(self.nesterov)))
        return Formula(_descent, (), (decays,))

    def _numbers(self, step: int) -> tuple[float, ...]:
        return self.lr, self.weight_decay, self.momentum


def _descent(decays: bool, value: Any, grad: Any, lr: Any, decay: Any, momentum: Any) -> Any:
    if decays:
        grad = grad + decay * value
    return (value - lr * grad,)


def _momentum(
    decays: bool, nesterov: bool, value: Any, grad: Any, velocity: Any, *numbers: Any
) -> Any:
    lr, decay, momentum = numbers
    if decays:
        grad = grad + decay * value
    velocity = momentum * velocity + grad
    direction = grad + momentum * velocity if nesterov else velocity
    return value - lr * direction, velocity


class Adam(FormulaOptimizer):
    """Steps of about `lr`: a running mean of the gradient, divided by its running magnitude.

    `betas` are the decay rates of the running means of the gradient and of its square, and `eps` is
    added to the divisor. `weight_decay` times the parameter is first added to the gradient.
    """

    state_keys = ("step", "exp_avg", "exp_avg_sq")
    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _formula(self) -> Formula:
        return Formula(_adam, ("exp_avg", "exp_avg_sq"), (bool(self._decay()[0]),))

    def _decay(self) -> tuple[float, float]:
        """How much of the value is added to its gradient, and the factor by which it shrinks."""
        return self.weight_decay, 1

    def _numbers(self, step: int) -> tuple[float, ...]:
        beta1, beta2 = self.betas
        # Both means start at 0, so early on they are too small by the factors 1 - beta**step.
        rate = self.lr / (1 - beta1**step)
        root = math.sqrt(1 - beta2**step)
        return beta1, 1 - beta1, beta2, 1 - beta2, rate, root, self.eps, *self._decay()


def _adam(decays: bool, value: Any, grad: Any, mean: Any, square: Any, *numbers: Any) -> Any:
    beta1, rest1, beta2, rest2, rate, root, eps, decay, shrink = numbers
    if decays:
        grad = grad + decay * value
    mean = beta1 * mean + rest1 * grad
    square = beta2 * square + rest2 * grad * grad
    return value * shrink - rate * mean / (np.sqrt(square) / root + eps), mean, square


class AdamW(Adam):
    """Adam, with weight decay that shrinks the parameter instead of adding to its gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _decay(self) -> tuple[float, float]:
        return 0, 1 - self.lr * self.weight_decay
