"""`scan`: the one time loop in the library."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.context import Run, Scope, context, setting
from ..autograd.nested import leaves, rebuild, shapes
from ..autograd.ops.indexing import index
from ..autograd.tensor import Tensor, as_tensor
from ..compiler.program import check_backend
from ..compiler.scanning import compiled_scan
from . import padding

Tensors = list[Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # a step on flat lists


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    xs: Any,
    state: Any,
    lengths: Any = None,
    reverse: bool = False,
    state_names: Sequence[str] | None = None,
    *,
    backend: str | None = None,
    name: str = "scan",
) -> tuple[Any, Any]:
    """Run `y, state = step(x, state)` along axis 0 of `xs`; return the stacked `y` and last state.

    `xs`, `y` and `state` are each a tensor or a tuple of tensors. With `lengths`, axis 1 of `xs`
    is the batch, and each row stops after its own number of steps. `reverse` runs from the end;
    outputs keep the order of the inputs. `state_names` and `name` label pictures and `history`.
    With a `backend` ("auto", "numpy" or "native") the loop runs compiled.
    """
    check_backend(backend)
    dtype = _float_dtype(leaves(xs) + leaves(state))
    inputs, initial = _tensors(xs, "xs", dtype), _tensors(state, "state", dtype)
    _check_steps(inputs)
    run = Run(name, context.scope, _names(state_names, initial), bool(reverse))
    body: Body
    body = flat = _FlatStep(step, rebuild(xs, inputs), rebuild(state, initial))
    if lengths is not None:
        run.lengths = padding.checked_lengths(lengths, inputs, initial)
        body, inputs = padding.skip_padding(body, inputs, initial, run)

    if backend is None or context.tracer:  # within a compiled step, the loop is traced in full
        outputs, final = unroll(body, inputs, initial, run)
    else:
        author = getattr(step, "__code__", type(step)), type(getattr(step, "__self__", None))
        outputs, final = compiled_scan(body, inputs, initial, run, backend, unroll, author)
    return rebuild(flat.output, outputs), rebuild(state, final)


def unroll(body: Body, inputs: Tensors, state: Tensors, run: Run) -> tuple[Tensors, Tensors]:
    """The loop itself. Each step adds its own nodes to the graph, so backprop on it is BPTT."""
    steps = range(len(inputs[0]))
    outputs: list[Tensors] = [[] for _ in steps]

    labels = [{"state": name} for name in run.state_names]

    def hand_over(state: Tensors) -> Tensors:
        # A node for each state alone: through it, `jacobian` can vary c while h stays fixed.
        return [ops.carry.apply((each,), label) for each, label in zip(state, labels)]

    with setting("scope", Scope(run.outer.modules, run)), _collector_paused():
        state = hand_over(state)
        for t in reversed(steps) if run.reverse else steps:
            context.scope = Scope(run.outer.modules, run, t)
            outputs[t], state = body([index.apply((x,), {"key": (t,)}) for x in inputs], state)
            state = hand_over(state)
    with setting("scope", run.outer):
        return [ops.stack(column) for column in zip(*outputs)], state


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph has no cycles, yet Python would search it for some again and again as it grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _FlatStep:
    """A user's step as a function of flat lists, with a check on what it returns."""

    def __init__(self, step: Callable[[Any, Any], Any], xs: Any, state: Any) -> None:
        self.step, self.xs, self.state = step, xs, state
        self.state_shapes = shapes(state)
        self.output: Any = ...  # the first step's `y`, once there is one

    def __call__(self, x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        result = self.step(rebuild(self.xs, x), rebuild(self.state, state))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"A step returns the pair (y, state); got {shapes(result)}.")
        y, new_state = result
        if shapes(new_state) != self.state_shapes:
            raise ValueError(
                "A step must return a state like the one it was given: expected shapes "
                f"{self.state_shapes}; got {shapes(new_state)}."
            )
        if self.output is ...:
            self.output, self.output_shapes = y, shapes(y)
        elif shapes(y) != self.output_shapes:
            raise ValueError(
                f"Every step must give outputs of the same shapes: the first gave "
                f"{self.output_shapes}, and step {context.scope.step} gave {shapes(y)}."
            )
        return _tensors(y, "y"), _tensors(new_state, "state")


def _float_dtype(values: list[Any]) -> np.dtype | None:
    """The dtype that plain floats take: a float tensor's, or else a float array's."""
    for kind in (Tensor, np.ndarray):
        if dtypes := [x.dtype for x in values if isinstance(x, kind) and x.dtype.kind == "f"]:
            return max(dtypes)
    return None


def _tensors(value: Any, what: str, dtype: np.dtype | None = None) -> Tensors:
    members = leaves(value)
    for position, member in enumerate(members):
        if not isinstance(member, Tensor):
            if isinstance(member, list) and any(isinstance(each, Tensor) for each in member):
                raise TypeError(
                    f"{what} is a list of tensors. Use a tuple for separate tensors, or mg.stack "
                    "to join them into one."
                )
            members[position] = as_tensor(
                member, dtype if np.asarray(member).dtype.kind == "f" else None
            )
    return members


def _check_steps(inputs: Tensors) -> None:
    counts = {x.shape[:1] for x in inputs}
    if len(counts) != 1 or () in counts:
        raise ValueError(
            "xs needs time on axis 0, with one length for all its tensors; "
            f"got shapes {[x.shape for x in inputs]}."
        )
    if (0,) in counts:
        raise ValueError(f"A sequence needs at least one step; got shape {inputs[0].shape}.")


def _names(names: Sequence[str] | None, state: Tensors) -> tuple[str, ...]:
    if names is None:
        return ("h",) if len(state) == 1 else tuple(f"state{i}" for i in range(len(state)))
    names = (names,) if isinstance(names, str) else tuple(names)
    if not len(set(names)) == len(names) == len(state):
        raise ValueError(
            f"state_names needs one distinct name for each of the state's {len(state)} "
            f"tensor(s); got {names}."
        )
    return names
