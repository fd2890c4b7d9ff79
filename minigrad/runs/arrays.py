"""Every state, gate and gradient of a run, as arrays through time."""

from __future__ import annotations

import operator
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..autograd.backward import Gradients, pull_back, reaching, sweep
from ..autograd.graph import Node
from ..autograd.tensor import Tensor
from ..autograd.versions import owner
from .loops import Loop
from .recording import Recording


class ByName(dict[str, np.ndarray]):
    """A dict whose KeyError lists the names that it has."""

    def __missing__(self, name: str) -> np.ndarray:
        raise KeyError(
            f"This run has no {name!r}; it has {list(self)}. Name a tensor in the step with "
            ".named(...). One that the loss was not computed from is not recorded, and "
            "integers have no gradient."
        )


class RunArrays:
    """One layer and direction. Arrays are indexed by position in the input sequence, from 0."""

    def __init__(self, recording: Recording, loop: Loop) -> None:
        self._recording, self._loop = recording, loop
        self._series = loop.states | loop.named()
        self.name = loop.run.name
        self.reverse = loop.run.reverse
        self.lengths = None if loop.run.lengths is None else loop.run.lengths.copy()
        self.state_names = tuple(loop.states)
        self.steps = sorted(loop.steps)  # those that the loss was computed from

    @property
    def batch_axis(self) -> int | None:
        """The batch's axis in a step's arrays: 0, or 1 for columns as in `W @ h`, or None."""
        return 0 if next(iter(self.values.values())).ndim > 2 else None

    @property
    def real(self) -> np.ndarray | None:
        """(time, batch): False where a row is padding. None if there are no `lengths`."""
        steps = np.arange(self.steps[-1] + 1)
        return None if self.lengths is None else steps[:, None] < self.lengths

    def __repr__(self) -> str:
        return f"<run {self.name!r}: {len(self.steps)} step(s) of {', '.join(self._series)}>"

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """Each state and named tensor, (time, ...). Over padding states hold, and others are 0."""
        loop, values = self._loop, ByName()
        for name, series in self._series.items():
            rows = {}
            padded = loop.initial[name].value if name in loop.initial else 0
            for step in filter(series.__contains__, loop.steps):
                rows[step] = loop.where_real(step, series[step].value, padded)
                padded = rows[step] if name in loop.states else 0
            values[name] = self._through_time(name, rows, np.nan)
        return values

    @cached_property
    def grads(self) -> dict[str, np.ndarray]:
        """The total derivative of the loss by each of `values` that holds floats."""
        self._need_gradients("grads")
        recording, loop, grads = self._recording, self._loop, ByName()
        for name, series in self._series.items():
            rows = {
                step: recording.state_gradient(loop, name, step)
                if name in loop.states
                else loop.where_real(step, recording.gradient(node), 0)
                for step, node in series.items()
                if recording.shows_gradient(node)
            }
            if rows:
                grads[name] = self._through_time(name, rows, 0)
        return grads

    @cached_property
    def initial_grads(self) -> dict[str, np.ndarray]:
        """The derivative of the loss by each initial state."""
        self._need_gradients("initial_grads")
        initial = self._loop.initial
        return ByName({name: np.array(self._recording.gradient(initial[name])) for name in initial})

    def jacobian(
        self, t: int, k: int | Literal["initial"], of: str = "h", wrt: str = "h"
    ) -> np.ndarray:
        """The derivative of state `of` after step `t` by state `wrt` after step `k`.

        The other states at `k` are held fixed, and `k` may be "initial". The result is
        (batch, of's units, wrt's units); rows of the batch are taken to be independent.
        """
        loop = self._loop
        if not loop.run.state_names:
            raise ValueError(
                "jacobian needs the states that mg.scan marks, and this run is a hand-written "
                "loop. Write it with mg.scan or nn.Recurrent."
            )
        for name in (of, wrt):
            if name not in loop.states:
                raise ValueError(f"of= and wrt= name states: {self.state_names}; got {name!r}.")
        ran = list(loop.steps)
        end = self._position("t", t)
        start = -1 if isinstance(k, str) and k == "initial" else self._position("k", k)
        if start > end:
            raise ValueError(
                f"Step k={k} comes after step t={t} in this {'reverse ' * self.reverse}run, so "
                "it cannot affect it. Exchange them: jacobian(t, k) is ∂state[t]/∂state[k]."
            )
        if ran[end] not in loop.states[of]:
            raise ValueError(
                f"The graph has no {of!r} after step {t}, because nothing was computed from it. "
                "Take the history of a tensor that uses it."
            )

        def carry(name: str, position: int) -> Node | None:
            return (
                loop.carries.get((name, ran[position])) if position >= 0 else loop.initial.get(name)
            )

        result, source = loop.states[of][ran[end]], carry(wrt, start)
        between = [node for step in ran[start + 1 : end + 1] for node in loop.steps[step]]
        batch = result.value.shape[:1] if result.value.ndim > 1 else ()
        units = result.value.shape[len(batch) :]
        wrt_units = next(iter(loop.states[wrt].values())).value.shape[len(batch) :]
        jacobian = np.zeros(batch + units + wrt_units, result.value.dtype)
        for unit in np.ndindex(units):  # one reverse sweep for each row of the Jacobian
            row = (slice(None),) * len(batch) + unit
            seed = np.zeros_like(result.value)
            seed[row] = 1
            if start < end:
                seeds = {result: loop.where_real(ran[end], seed, 0)}
                if held := carry(of, end - 1):  # a padded row's state is the one before
                    seeds[held] = seed - seeds[result]
                jacobian[row] = _sum_at([source] if source else [], between, seeds)
            elif of == wrt:
                jacobian[row] = seed
        return jacobian

    def contributions(self, parameter: Tensor) -> np.ndarray:
        """Each step's share of a shared weight's gradient, (time, *parameter.shape).

        The shares add up to the gradient, unless the weight is also used outside this run.
        """
        if not isinstance(parameter, Tensor):
            raise TypeError(
                "contributions takes the parameter itself, such as layer.weight_hh_l0; "
                f"got {type(parameter).__name__}."
            )
        self._need_gradients("contributions")
        recording, loop = self._recording, self._loop
        itself = owner(recording.copies.get(parameter.origin, parameter.origin))
        versions = [node for node in recording.order if owner(node) is itself]
        # A step may use the weight through something made before the loop, such as its transpose.
        outside = [node for node in recording.order if node.scope.run is loop.run.outer.run]
        wanted = reaching(versions, outside)
        outside = [node for node in outside if node in wanted]
        users = [node for node in loop.step_of if not wanted.isdisjoint(node.inputs)]
        if not users:
            raise ValueError(
                f"The steps of {self.name!r} do not use {parameter.name or 'this tensor'}. Each "
                "layer and direction is a run with weights of its own: ask the run that has it."
            )
        shares: dict[int, Gradients] = {loop.step_of[node]: {} for node in users}
        with np.errstate(all="ignore"):
            for node in filter(recording.shows_gradient, users):
                pull_back(node, recording.gradient(node), wanted, shares[loop.step_of[node]])
        result = np.zeros((self.steps[-1] + 1, *parameter.shape), parameter.dtype)
        for step in list(shares):
            result[step] = _sum_at(versions, outside, shares.pop(step))
        return result

    def _through_time(self, name: str, rows: dict[int, np.ndarray], missing: float) -> np.ndarray:
        shapes = {row.shape for row in rows.values()}
        if len(shapes) > 1:
            raise ValueError(
                f"{name!r} changes shape from step to step, {sorted(shapes)[:2]}, so it cannot be "
                "one array. Pad it to one shape, or leave it without a name."
            )
        first = next(iter(rows.values()))
        filler = np.full_like(first, missing if first.dtype.kind == "f" else 0)
        return np.stack([rows.get(step, filler) for step in range(self.steps[-1] + 1)])

    def _position(self, argument: str, step: Any) -> int:
        """How many steps ran before this one. Negative steps count from the end."""
        if hasattr(step, "__index__"):
            index = operator.index(step)
            index += (self.steps[-1] + 1) * (index < 0)
            if index in self._loop.steps:
                return list(self._loop.steps).index(index)
        also = ' or "initial"' * (argument == "k")
        raise ValueError(
            f"{argument} must be a step from {self.steps[0]} to {self.steps[-1]}{also}; "
            f"got {step!r}."
        )

    def _need_gradients(self, what: str) -> None:
        if not self._recording.has_gradients:
            value = self._recording.root.value
            raise ValueError(
                f"{what} needs the history of a float scalar; this is that of a {value.dtype} "
                f"tensor of shape {value.shape}. Pass the loss to mg.history."
            )


@np.errstate(all="ignore")
def _sum_at(sources: list[Node], order: list[Node], seeds: Gradients) -> Any:
    """Send the gradients in `seeds` back, and return the sum of what reaches the sources."""
    return sum(sweep(order, seeds, set(sources)).values())
