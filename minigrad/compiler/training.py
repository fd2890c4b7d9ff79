"""Training inside a compiled function.

The calls of `zero_grad`, `backward`, `clip_grad_norm_` and `step` become operations without side
effects. Once those have all succeeded, `commit` stores their results in the model.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd import ops
from ..autograd.arrays import FLOAT64
from ..autograd.tensor import Tensor, accumulating
from ..backends import Backend
from ..nn.utils import ORDINARY
from ..optim import Formula, FormulaOptimizer, Optimizer
from ..signals import uninterrupted
from ..tracing.functions import ON_ARRAYS, Deviation, Event
from ..tracing.ir import Type, Var, Vars, operation, operations_behind
from . import derive
from .executable import Arrays
from .per_weight import for_each

BUILT_IN_UPDATE = FormulaOptimizer.update


def is_built_in(optimizer: Optimizer) -> bool:
    return getattr(optimizer.update, "__func__", None) is BUILT_IN_UPDATE


class _Step(NamedTuple):
    """One `optimizer.step()`."""

    optimizer: Any
    formula: Formula
    positions: list[int]  # in `optimizer.params`, of the parameters that it updates


class TrainingProgram:
    """The operations that compute new gradients, weights and optimiser states.

    Besides the function's own inputs, they take `inputs`: the gradients that tensors had before the
    call, and then for each updated weight, its buffers and the optimiser's numbers, such as the
    rate.
    """

    def __init__(
        self,
        events: Sequence[Event],
        new: Mapping[Var, Var],
        weights: Mapping[Tensor, Var],
        had_grad: Mapping[Tensor, bool],
        trained: set[Tensor],
        backend: Backend,
    ) -> None:
        """`new` maps the trace's variables to the program's. `trained` weights need gradients."""
        self._weights, self._trained, self._backend = weights, trained, backend
        self._old_grads = [tensor for tensor, had in had_grad.items() if had]
        self.inputs = [Var(weights[tensor].type) for tensor in self._old_grads]
        self.norms: dict[int, Var] = {}  # by the number of the clipping's event
        self._grads: dict[Tensor, Var | None] = dict(zip(self._old_grads, self.inputs))
        self._differentiated: set[Tensor] = set()
        self._fresh: set[Var] = set()  # gradients that are in new, contiguous arrays
        self._steps: list[_Step] = []
        self._stepped: list[Var] = []  # for each weight, its new value and then its new buffers

        for number, (kind, args) in enumerate(events):
            if kind == "clear":
                self._grads[args[0]] = None
            elif kind == "backward":
                self._backward(*(new.get(var, var) for var in args))
            elif kind == "clip":
                self.norms[number] = self._clip(*args)
            else:
                self._step(*args)
        self._cleared = [tensor for tensor, var in self._grads.items() if var is None]
        new_grads = {
            # Users may write to a `.grad`, so it must share its memory with nothing else.
            tensor: var if var in self._fresh else _on_arrays(np.ndarray.copy, [var], var.type)
            for tensor, var in self._grads.items()
            if var and var not in self.inputs
        }
        self._given_grads = list(new_grads)
        self.outputs: Vars = (*new_grads.values(), *self._stepped)

    # Each event as operations

    def _backward(self, root: Var, seed: Var) -> None:
        wanted = {self._weights[each]: each for each in self._weights if each in self._trained}
        found = derive.gradients(operations_behind([root]), [(root, seed)], wanted)
        for var, grad in found.items():
            tensor = wanted[var]
            old = self._grads.get(tensor)
            self._grads[tensor] = operation(ops.add, old, grad) if old else grad
            self._differentiated.add(tensor)

    def _clip(self, tensors: list[Tensor], max_norm: float) -> Var:
        grads = {tensor: grad for tensor in tensors if (grad := self._grads.get(tensor))}
        squares = for_each(_squares, [([grad], []) for grad in grads.values()], self._backend)
        norm = _on_arrays(_norm, [each for (each,) in squares], Type((), FLOAT64))
        scales = {
            dtype: _on_arrays(functools.partial(_scale, max_norm, dtype), [norm], Type((), dtype))
            for dtype in {grad.dtype for grad in grads.values()}
        }
        operands = [([grad], [scales[grad.dtype]]) for grad in grads.values()]
        for tensor, (scaled,) in zip(grads, for_each(_scaled, operands, self._backend)):
            self._grads[tensor] = scaled
            if scaled.primitive is ops.RESHAPE:  # It comes from C, and not from NumPy.
                self._fresh.add(scaled)
        return norm

    def _step(self, optimizer: FormulaOptimizer) -> None:
        formula, positions, operands = optimizer._formula(), [], []
        for position, param in enumerate(optimizer.params):
            if (grad := self._grads.get(param)) and param in self._trained:
                buffers = [Var(grad.type) for _ in formula.buffers]
                numbers = Var(Type((len(optimizer._numbers(1)),), grad.dtype))
                self.inputs += [*buffers, numbers]
                operands.append(([self._weights[param], grad, *buffers], [numbers]))
                positions.append(position)

        self._stepped += itertools.chain(*for_each(_update(formula), operands, self._backend))
        self._steps.append(_Step(optimizer, formula, positions))

    # Each call

    def arrays(self) -> tuple[Arrays, list[list[dict[str, Any]]]]:
        """The values of `inputs`, and each optimiser's next state without its new buffers."""
        arrays: list[Any] = [tensor._grad for tensor in self._old_grads]
        next_states = []
        for optimizer, formula, positions in self._steps:
            states, counts = list(vars(optimizer)["state"]), "step" in optimizer.state_keys
            numbers: dict[Any, np.ndarray] = {}
            for position in positions:
                value = optimizer.params[position]._node.value
                state = states[position] = states[position].copy()
                step = state.get("step", 0) + 1
                if counts:
                    state["step"] = step
                for key in formula.buffers:
                    buffer = state[key] if key in state else np.zeros_like(value)
                    arrays.append(np.asarray(buffer, value.dtype))
                if (step, value.dtype) not in numbers:
                    numbers[step, value.dtype] = np.array(optimizer._numbers(step), value.dtype)
                arrays.append(numbers[step, value.dtype])
            next_states.append(states)
        return arrays, next_states

    def commit(self, arrays: Arrays, next_states: list[Any], outputs: Arrays) -> None:
        """Change the model as the plain call would have. Either all changes are made, or none."""
        remaining = iter(outputs)
        with uninterrupted(), accumulating:
            if any(tensor._grad is not old for tensor, old in zip(self._old_grads, arrays)):
                raise Deviation  # Another thread has added to a gradient meanwhile.
            for tensor in self._cleared:
                tensor._grad = None
            for tensor, grad in zip(self._given_grads, remaining):
                tensor._grad = grad
            for tensor in self._differentiated:
                tensor._node.lineage.differentiated = True  # type: ignore[attr-defined]
            for (optimizer, formula, positions), states in zip(self._steps, next_states):
                for position in positions:
                    optimizer.params[position].assign(next(remaining), update=True)
                    states[position].update(zip(formula.buffers, remaining))
                optimizer._set_states(states)


def _on_arrays(function: Callable[..., Any], inputs: Sequence[Var], type: Type) -> Var:
    return Var(type, ON_ARRAYS, tuple(inputs), {"function": function, "expected": type})


@functools.cache
def _update(formula: Formula) -> Callable[..., Any]:
    def update(*tensors: Tensor) -> Any:
        *arrays, numbers = tensors
        return formula.function(*formula.options, *arrays, *numbers)

    return update


def _squares(grad: Tensor) -> list[Tensor]:
    return [(grad * grad).sum()]


def _scaled(grad: Tensor, scale: Tensor) -> list[Tensor]:
    return [grad * scale]


def _norm(*squares: np.ndarray) -> np.float64:
    total = math.fsum(np.concatenate(squares, axis=None).tolist()) if squares else 0
    if not 1 / ORDINARY < total < ORDINARY:  # Leave extreme norms to `clip_grad_norm_` itself.
        raise Deviation
    return np.float64(math.sqrt(total))


def _scale(max_norm: float, dtype: np.dtype, norm: np.ndarray) -> np.generic:
    scale = min(1, max_norm / norm.item())
    if scale <= 1 / ORDINARY:
        raise Deviation
    return dtype.type(scale)
