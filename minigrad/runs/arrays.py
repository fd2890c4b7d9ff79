"""Every state, gate and gradient of a run, as arrays through time."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..autograd.batching import for_each_seed, has_opaque_rules, unit_arrays
from ..autograd.core import Value, reaching, sweep, topological
from ..autograd.nested import leaves, rebuild
from ..autograd.tensor import Tensor
from .contributions import WeightUses, refuse_too_many_terms
from .loops import INITIAL, Loop, Reading, Series
from .recording import Recording, gradient_through


class ByName(dict[str, np.ndarray]):
    """A dict whose KeyError lists the names that it has."""

    def __init__(self, reasons: dict[str, str] | None = None) -> None:
        self.reasons = reasons or {}  # why some names are missing

    def __missing__(self, name: str) -> np.ndarray:
        if name in self.reasons:
            raise KeyError(self.reasons[name])
        raise KeyError(
            f"This run has no {name!r}; it has {list(self)}. Name a tensor in the step with "
            ".named(...). One that the loss was not computed from is not recorded, and "
            "integers have no gradient."
        )


class RunArrays:
    """The arrays of one run. `RunHistory` in viz/plots adds the plots, and describes them all."""

    def __init__(self, recording: Recording, loop: Loop) -> None:
        self._recording, self._loop = recording, loop  # Both may be abridged; see abridged.py.
        self.name = loop.name
        self.reverse = loop.reverse
        self.state_names = tuple(loop.states)
        # The graph has only the steps that the loss was computed from.
        self.steps: list[int] = np.sort(loop.steps_of(loop.steps)).tolist()
        self.batch_axis = loop.batch_axis  # in one step's arrays; None if they have none
        self.real = self.lengths = None
        if loop.real:
            self.real = np.ones((loop.length, next(iter(loop.real.values())).shape[-1]), bool)
            for step, rows in loop.real.items():
                self.real[loop.alike.get(step, step)] = rows
            self.lengths = loop.lengths

    def __repr__(self) -> str:
        names = ", ".join(self._loop.tensors)
        return f"<run {self.name!r}: {len(self.steps)} step(s) of {names}>"

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """Each state and named tensor by its name, as an array of shape (time, ...).

        A name that is used twice in a step gives "h" and "h (2)". Over padding, a state holds its
        last real value, and other tensors are 0.
        """
        loop, values = self._loop, ByName()
        for name, series in loop.tensors.items():
            values[name] = self._through_time(name, _as_read(series), gradient=False)
            if name in loop.states:
                self._hold_over_padding(name, values[name])
        return values

    @cached_property
    def grads(self) -> dict[str, np.ndarray]:
        """The total derivative of the loss by each of `values` that holds floats.

        Over padding, a state has the gradient that it passes back, and other tensors have 0.
        """
        self._need_gradients("grads")
        recording, loop, grads = self._recording, self._loop, ByName()
        for name, series in loop.tensors.items():
            floats = {t: node for t, node in series.items() if recording.shows_gradient(node)}
            if not floats:
                continue
            grads[name] = array = self._through_time(name, _as_read(floats), gradient=True)
            # A padded row skips the step, so its gradient is that of the state that is handed on.
            carries = {t: loop.carries[name, t] for t in floats if (name, t) in loop.carries}
            if carries and (rows := self._padding(array, carries)):
                array[rows] = recording.through_time(loop, name, _as_read(carries), True)[rows]
        return grads

    @cached_property
    def future_grads(self) -> dict[str, np.ndarray]:
        """The part of each state's `grads` that comes back from later steps; 0 at the last step.

        In a plain loop over cells, it is only what comes back through the next call's state.
        """
        self._need_gradients("future_grads")
        loop, grads = self._loop, ByName()
        for name in filter(self.grads.__contains__, loop.states):
            read = {t: x for t in loop.states[name] if (x := loop.readings.get((name, t)))}
            if read:
                grads[name] = self._recording.through_time(loop, name, read, gradient=True)
            else:
                grads[name] = np.zeros_like(self.grads[name])
        return grads

    @cached_property
    def initial_grads(self) -> dict[str, np.ndarray]:
        """The derivative of the loss by each initial state, by the state's name.

        In a marked loop, it includes every use that the steps make of that tensor, at any lag. But
        what NumPy computes from a NumPy initial state, such as `0.5 * h0`, is a constant to the
        graph, so start from a tensor. Where the graph does not show a state's start, looking it up
        raises a KeyError that says why.
        """
        self._need_gradients("initial_grads")
        loop, grads = self._loop, ByName(self._loop.unknown_initial)
        for name in loop.initial:
            grads[name] = np.array(self._recording.future_gradient(loop, name, INITIAL))
        return grads

    @cached_property
    def inputs(self) -> Any:
        """What each step read, as an array of shape (time, ...) in which padding is 0.

        Several inputs give a tuple, or a dict if the scan was given one. An input that no step
        reads is None.
        """
        return self._each_input(gradient=False)

    @cached_property
    def input_grads(self) -> Any:
        """The derivative of the loss by `inputs`, by way of this run alone.

        It is given whether or not the inputs require a gradient. For integers it is 0.
        """
        self._need_gradients("input_grads")
        return self._each_input(gradient=True)

    def _each_input(self, gradient: bool) -> Any:
        loop = self._loop
        if loop.unknown_inputs:
            raise ValueError(loop.unknown_inputs)
        read = [loop.inputs.get(number) for number in leaves(loop.input_layout)]
        arrays = [self._through_time("The input", x, gradient) if x else None for x in read]
        return rebuild(loop.input_layout, arrays)

    def _through_time(self, name: str, series: dict[int, Reading], gradient: bool) -> np.ndarray:
        """A tensor's values or gradients, with 0 for padding."""
        array = self._recording.through_time(self._loop, name, series, gradient)
        if rows := self._padding(array, series):
            array[rows] = 0
        return array

    def _padding(self, array: np.ndarray, series: Container[int]) -> tuple[np.ndarray, ...]:
        """The (steps, rows) index of the padding at these steps, or () if no mask applies."""
        if self.real is None or array.shape[:2] != self.real.shape:
            return ()
        steps = self._loop.steps_of(series)
        turns, rows = np.nonzero(~self.real[steps])
        return steps[turns], rows

    def _hold_over_padding(self, name: str, array: np.ndarray) -> None:
        """Give a state's padded rows the value of their latest real step, or the initial one."""
        if self.real is not None and array.shape[:2] == self.real.shape:
            steps = self._loop.steps_of(self._loop.states[name])
            real = self.real[steps]
            latest = np.maximum.accumulate(np.where(real, np.arange(len(steps))[:, None], -1))
            turns, rows = np.nonzero(~real & (latest >= 0))
            array[steps[turns], rows] = array[steps[latest[turns, rows]], rows]
            if initial := self._loop.initial.get(name):
                turns, rows = np.nonzero(latest < 0)
                array[steps[turns], rows] = initial.value[rows]

    @property
    def _whole_recording(self) -> Recording:
        """The recording with every step expanded, which `jacobian` and `contributions` need."""
        return self._recording.whole

    @cached_property
    def _whole_loop(self) -> Loop:
        return self._whole_recording.loops[self._recording.loops.index(self._loop)]

    def jacobian(
        self, t: int, k: int | Literal["initial"], of: str = "h", wrt: str = "h"
    ) -> np.ndarray:
        """The derivative of state `of` after step `t` by state `wrt` after step `k`.

        `k` may be "initial", and negative steps count from the end. In a reverse run, `k >= t`. The
        other states at `k` are held fixed. Every path counts, such as one through attention or
        through an output that is fed back.

        The result is (batch, of's units, wrt's units), so the batch's sequences must not affect
        each other. It has no batch axis if the states have none. It costs one reverse sweep from
        `t` to `k` for each unit.
        """
        loop = self._whole_loop
        if "h" not in loop.states and len(loop.states) == 1:
            of, wrt = (self.state_names[0] if name == "h" else name for name in (of, wrt))
        for name in (of, wrt):
            if name not in loop.states:
                raise ValueError(f"of= and wrt= name states: {self.state_names}; got {name!r}.")
        t = self._step("t", t)
        k = INITIAL if isinstance(k, str) and k == "initial" else self._step("k", k)
        if k != INITIAL and (k < t if self.reverse else k > t):
            raise ValueError(
                f"Step k={k} comes after step t={t} in this {'reverse ' * self.reverse}run, so "
                "it cannot affect it. Exchange them: jacobian(t, k) is ∂state[t]/∂state[k]."
            )
        if t not in loop.states[of]:
            raise ValueError(
                f"The graph has no {of!r} after step {t}, because nothing was computed from it. "
                "Take the history of a tensor that uses it."
            )
        result, like = loop.states[of][t].value, next(iter(loop.states[wrt].values())).value
        if self.batch_axis is None or result.ndim < 2 or not like.ndim:
            rows = self._pull_back(unit_arrays(result), of, t, wrt, k, like)
            return rows.reshape(result.shape + like.shape)

        # If the sequences are independent, one seed for each unit serves the whole batch. A few
        # more seeds test that: each is 0 in some rows, which must then get no gradient back.
        result = result.swapaxes(0, self.batch_axis)
        units, halves = unit_arrays(result[0])[:, None], _separating_masks(len(result))
        noise = np.random.default_rng(0).uniform(1, 2, result.shape).astype(result.dtype)
        tests = noise * halves.reshape(halves.shape + (1,) * (result.ndim - 1))
        seeds = np.concatenate([tests, units.repeat(len(result), 1)])
        axis = self.batch_axis + 1
        rows = self._pull_back(seeds.swapaxes(1, axis), of, t, wrt, k, like).swapaxes(1, axis)
        if rows.shape[1] != len(result) or (np.abs(rows[: len(tests)][~halves]) > 0).any():
            raise ValueError(
                f"jacobian takes axis {self.batch_axis} of the state for a batch of separate "
                "sequences, but in this run they affect each other. Give the state a batch "
                "axis in front, if only of size 1, or use mg.jacobian."
            )
        return rows[len(tests) :].swapaxes(0, 1).reshape(result.shape + rows.shape[2:])

    @np.errstate(all="ignore")
    def _pull_back(
        self, seeds: np.ndarray, of: str, t: int, wrt: str, k: int, like: np.ndarray
    ) -> np.ndarray:
        """Send each seed back from `of` at step t to `wrt` at step k, which is shaped as `like`."""
        loop, zeros = self._whole_loop, np.zeros((len(seeds), *like.shape), like.dtype)
        if t == k:
            return zeros + seeds if of == wrt else zeros
        source, result = loop.handed_on(wrt, k), loop.states[of][t]
        if k == INITIAL and wrt in loop.unknown_initial:
            raise ValueError(loop.unknown_initial[wrt])
        if source is None:
            return zeros
        reading = loop.readings[wrt, k] if k == INITIAL else Reading(source)
        if reading.uses and source.value.shape != like.shape:
            raise ValueError(
                f"The initial {wrt!r} has another shape than the later ones, {source.value.shape}. "
                "Give it theirs before the loop, as with mg.broadcast_to."
            )
        # A row that is padding at step t still holds the state of the step before.
        held = loop.handed_on(of, self._step_before[t]) if t in loop.real else None
        is_real = loop.where_real(t, np.ones_like(result.value), 0)
        targets = set(reading.readers or [source])
        others = {loop.handed_on(name, k) for name in loop.states}
        later = topological(result, held or result, after=min(x.serial for x in targets) - 1)
        wanted = reaching(targets, [node for node in later if node not in others])
        between = [node for node in later if node in wanted]

        def pull(seed: Value) -> list[Value]:
            start = {result: seed * is_real, held: seed * (1 - is_real)} if held else {result: seed}
            found = sweep(between, start, targets, isinstance(seed, Tensor), wanted)
            if reading.uses:
                return [gradient_through(reading, found)]
            return [found[source] if source in found else zeros[0]]

        one_by_one = bool(reading.uses) or has_opaque_rules(between)
        return zeros + for_each_seed(pull, seeds, one_by_one, as_tensors=False)[0]

    @cached_property
    def _step_before(self) -> dict[int, int]:
        return dict(zip(self._whole_loop.steps, [INITIAL, *self._whole_loop.steps]))

    def contributions(self, parameter: Tensor, by_loss: bool = False) -> np.ndarray:
        """Each step's contribution to a shared weight's gradient, (time, *parameter.shape).

        The weight is one of the cell's own, or one that is used at each step around it, such as a
        head's. The contributions add up to its gradient, unless it is also used in another run, or
        in work that belongs to none of this run's steps.

        `by_loss` splits them further, into (time, time, *parameter.shape). Entry [t, k] is the part
        that enters the run as the error of step t, and ends in the weight's use at step k. This
        takes a reverse sweep for each step, and is refused for more than 300 steps.
        """
        if not by_loss:
            return self._uses_of(parameter).by_step(self._whole_recording.gradients)
        steps = self._loop.length
        rows = self._rows_by_loss(parameter, copies=steps)
        terms = np.zeros((steps, steps, *parameter.shape), parameter.dtype)
        for t, row in rows:
            terms[t] = row
        return terms

    def _rows_by_loss(self, parameter: Tensor, copies: int) -> Iterator[tuple[int, np.ndarray]]:
        """The rows of the double sum, for a caller who keeps `copies` of them at once."""
        if isinstance(parameter, Tensor):  # Refuse before any explicit graph is built.
            refuse_too_many_terms(parameter, self._loop.length, copies)
        return self._uses_of(parameter).by_loss()

    def _uses_of(self, parameter: Tensor) -> WeightUses:
        if not isinstance(parameter, Tensor):
            raise TypeError(
                "contributions takes the parameter itself, such as layer.weight_hh_l0; "
                f"got {type(parameter).__name__}."
            )
        self._need_gradients("contributions")
        return WeightUses(self._whole_recording, self._whole_loop, parameter)

    def _step(self, argument: str, step: Any) -> int:
        """A step of this run. Negative steps count from the end."""
        if hasattr(step, "__index__"):
            index = operator.index(step)
            if index < 0:
                index += self.steps[-1] + 1
            if index in self._whole_loop.steps:
                return index
        also = ' or "initial"' if argument == "k" else ""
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


def _as_read(series: Series) -> dict[int, Reading]:
    return {step: Reading(node) for step, node in series.items()}


def _separating_masks(rows: int) -> np.ndarray:
    """Masks over the rows such that, for any two rows, some mask has the first and not the second.

    Two row numbers differ in some bit, so two masks for each bit are enough.
    """
    bits = (np.arange(rows) >> np.arange((rows - 1).bit_length())[:, None]) & 1
    return np.concatenate([bits == 0, bits == 1])
