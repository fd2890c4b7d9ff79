"""Optimisers. Their arguments and their arithmetic are those of PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import backends
from .autograd.tensor import Tensor
from .signals import uninterrupted

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

State = dict[str, Any]


class Optimizer:
    """The base class. A subclass names its state, and writes `update`."""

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
        self.state: list[State] = [{} for _ in self.params]
        self.settings = tuple(settings)
        vars(self).update({name: _checked(name, value) for name, value in settings.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _checked(name, value) if name in self.settings else value)

    def update(self, value: np.ndarray, grad: np.ndarray, state: State) -> np.ndarray:
        """A parameter's next value, as a new array. May set entries of `state`, and no more."""
        raise NotImplementedError

    def step(self) -> None:
        """Update each parameter that has a gradient and is not frozen: all of them, or none."""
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
        """Set every parameter's `.grad` to None."""
        for param in self.params:
            param.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, and of what has been gathered about each parameter."""
        return {
            "optimizer": type(self).__name__,
            "settings": {name: getattr(self, name) for name in self.settings},
            "state": [_copied(state, param) for state, param in zip(self.state, self.params)],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. If anything in it does not fit, nothing changes."""
        if problem := self._misfit(saved):
            raise ValueError(
                f"This state does not fit {type(self).__name__}, so nothing was loaded: {problem}."
            )
        settings = {name: _checked(name, value) for name, value in saved["settings"].items()}
        states = [_copied(state, param) for state, param in zip(saved["state"], self.params)]
        vars(self).update(settings, state=states)  # one call, which Ctrl-C cannot split

    def _misfit(self, saved: Any) -> str | None:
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
    """A setting in plain Python numbers: a NumPy float64 would change float32 arithmetic."""
    if name == "betas":
        if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
            raise ValueError(f"betas must be two numbers in [0, 1); got {value}.")
        return tuple(map(float, value))
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative; got {value}.")
    return value if isinstance(value, bool) else float(value)


class SGD(Optimizer):
    """Gradient descent, with momentum if asked."""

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

    def update(self, value: np.ndarray, grad: np.ndarray, state: State) -> np.ndarray:
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        if self.momentum:
            velocity = self.momentum * state.get("momentum_buffer", 0) + grad
            state["momentum_buffer"] = velocity
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return value - self.lr * grad


class Adam(Optimizer):
    """Steps of about `lr`, along a running mean of the gradient over its running magnitude."""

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

    def update(self, value: np.ndarray, grad: np.ndarray, state: State) -> np.ndarray:
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        return self._moved(value, grad, state, shrink=1)

    def _moved(
        self, value: np.ndarray, grad: np.ndarray, state: State, shrink: float
    ) -> np.ndarray:
        beta1, beta2 = self.betas
        step = state["step"] = state.get("step", 0) + 1
        means = [
            state[key] if key in state else np.zeros_like(grad) for key in ("exp_avg", "exp_avg_sq")
        ]
        # Both means start at 0, so early on they are too small by the factors 1 - beta**step.
        rate, root = self.lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
        numbers = [beta1, 1 - beta1, beta2, 1 - beta2, rate, root, self.eps, shrink]
        value, state["exp_avg"], state["exp_avg_sq"] = backends.door.elementwise(
            _adam, [value, grad, *means], numbers
        )
        return value


def _adam(value: Any, grad: Any, mean: Any, square: Any, *numbers: Any) -> tuple[Any, Any, Any]:
    """The next value and the two running means."""
    beta1, rest1, beta2, rest2, rate, root, eps, shrink = numbers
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

    def update(self, value: np.ndarray, grad: np.ndarray, state: State) -> np.ndarray:
        return self._moved(value, grad, state, shrink=1 - self.lr * self.weight_decay)
