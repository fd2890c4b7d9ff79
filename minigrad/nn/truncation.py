"""Truncated backpropagation through time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..autograd.mode import no_grad
from ..autograd.nested import detach, leaves, rebuild, shapes
from ..autograd.tensor import MaybeNone, Tensor, TensorLike, as_tensor
from . import checks
from .module import Module, modules_in
from .recurrent import Recurrent, observed

Outputs = TypeVar("Outputs")
State = TypeVar("State")


class truncated(Generic[Outputs, State]):
    """Run `model(x, state) -> (outputs, state)` over a long sequence, a window at a time.

    Iterating gives `(outputs, span)` for each window of `every` steps, where `span` is its slice of
    time. The last window may be shorter. The outputs' graph covers `depth` steps, by default
    `every`: the window, and the `depth - every` steps before it, which run again with the current
    weights. So an optimiser may be stepped in the loop.

    `x` may be a tuple or dict, so that masks and resets are cut with it. Time is axis 0, or axis 1
    if the model's layers are `batch_first`, unless `time_axis` says otherwise.

    The attribute `state` is the detached state after the latest window; pass it as `state=` to
    resume. With `depth > every`, the first windows after that cannot reach back before the point of
    resuming, so their gradients differ from those of an unbroken run.
    """

    state: State | MaybeNone

    def __init__(
        self,
        model: Callable[[Any, Any], tuple[Outputs, State]],
        x: TensorLike | tuple[Any, ...] | dict[Any, Any],
        every: int,
        depth: int | None = None,
        state: Any = None,
        *,
        time_axis: int | None = None,
    ) -> None:
        self.every = checks.size("every", every)
        self.depth = self.every if depth is None else checks.size("depth", depth)
        if self.depth < self.every:
            raise ValueError(
                f"depth counts the window's own steps, so it must be at least every={every}; "
                f"got {depth}."
            )
        owner = getattr(model, "__self__", model)
        modules = modules_in(owner) if isinstance(owner, Module) else ()
        layers = [module for module in modules if isinstance(module, Recurrent)]
        _refuse_bidirectional(layers)

        # Arrays are not copied until they are sliced, so the input may be a memory map of any size.
        inputs = [each if hasattr(each, "shape") else as_tensor(each) for each in leaves(x)]
        self._model, self._x = model, rebuild(x, inputs)
        self._axis_is_inferred = time_axis is None
        self._axis = _time_axis(layers, inputs[0]) if time_axis is None else time_axis
        self._steps = _count_steps(inputs, self._axis)
        self._position = 0  # the first step of the next window
        self._cut = 0  # the first step of that window's graph
        self.state = self._last_state = self._state_at_cut = detach(state)

    def __iter__(self) -> truncated[Outputs, State]:
        return self

    def __len__(self) -> int:
        return -(-self._steps // self.every)  # rounded up

    def __next__(self) -> tuple[Outputs, slice]:
        start, stop = self._position, min(self._position + self.every, self._steps)
        if start == stop:
            raise StopIteration
        if self.state is not self._last_state:  # The caller has set `state`, so start from there.
            self._cut, self._state_at_cut = start, detach(self.state)  # type: ignore[arg-type]
        # The graph runs from `cut` to `stop`. The next window's graph will begin at `next_cut`.
        cut = self._cut
        next_cut = max(cut, stop - (self.depth - self.every))
        outputs, final = self._run(cut, stop, self._state_at_cut)
        self.state = self._last_state = detach(final)
        if next_cut == stop:
            self._state_at_cut = self.state
        elif cut < next_cut and stop < self._steps:
            with no_grad():  # The model returns only its last state, so run again up to the cut.
                self._state_at_cut = detach(self._run(cut, next_cut, self._state_at_cut)[1])
        self._position, self._cut = stop, next_cut
        if cut < start:
            outputs = self._window(outputs, start - cut, stop - cut)
        return outputs, slice(start, stop)

    def _window(self, value: Any, start: int, stop: int) -> Any:
        key = (*[slice(None)] * self._axis, slice(start, stop))
        return rebuild(value, [each[key] for each in leaves(value)])

    def _run(self, start: int, stop: int, state: Any) -> tuple[Any, Any]:
        """Call the model, and check that it ran along the axis that is being cut."""
        x = self._window(self._x, start, stop)
        layer_calls: list[tuple[Recurrent, Any]] = []  # each layer, with its input's shape
        token = observed.set(layer_calls)
        try:
            result = self._model(rebuild(x, map(as_tensor, leaves(x))), state)
        finally:
            observed.reset(token)
        _refuse_bidirectional([layer for layer, _ in layer_calls])
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"The model must return (outputs, state); got {shapes(result)}.")
        if layer_calls and self._axis_is_inferred:
            layer, shape = layer_calls[0]
            axis = int(layer.batch_first and len(shape) == 3)
            ran_whole_window = shape[axis] == stop - start and (axis <= self._axis or shape[0] == 1)
            ran_step_by_step = shape[axis] == 1 and len(layer_calls) >= stop - start > 1
            if not (ran_whole_window or ran_step_by_step):
                raise ValueError(
                    f"A window has {stop - start} step(s) on axis {self._axis}, but the model's "
                    f"recurrent layer ran over {shape[axis]} on axis {axis}. Say which axis is "
                    "time with time_axis=."
                )
        if self.depth > self.every and any(
            each.shape[self._axis :][:1] != (stop - start,) for each in leaves(result[0])
        ):
            raise ValueError(
                f"With depth > every, the outputs need the input's {stop - start} step(s) on axis "
                f"{self._axis}; got {shapes(result[0])}."
            )
        return result


def _refuse_bidirectional(layers: list[Recurrent]) -> None:
    if any(layer.bidirectional for layer in layers):
        raise ValueError(
            "truncated cannot run a bidirectional layer, whose reverse direction starts from the "
            "end of the whole sequence. Use bidirectional=False, or run it on separate pieces."
        )


def _time_axis(layers: list[Recurrent], x: Tensor) -> int:
    layouts = {layer.batch_first for layer in layers}
    if len(layouts) > 1:
        raise ValueError("The model's layers disagree on batch_first. Say time_axis=0 or 1.")
    unbatched = x.ndim == 1 or (x.ndim == 2 and x.dtype.kind == "f")  # ids have no feature axis
    return int(layouts == {True} and not unbatched)


def _count_steps(inputs: list[Tensor], axis: int) -> int:
    counts = {each.shape[axis] if 0 <= axis < each.ndim else 0 for each in inputs}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"The input needs at least one step, and the same number in each tensor, on axis "
            f"{axis} (counted from 0); got shapes {[each.shape for each in inputs]}."
        )
    return counts.pop()
