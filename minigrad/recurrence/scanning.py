"""`scan`: any step, along a sequence."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..autograd.graph import Node
from ..autograd.mode import mode
from ..autograd.nested import in_order, leaves, rebuild, shapes
from ..autograd.provenance import Run, here
from ..autograd.tensor import Tensor, as_tensor
from ..autograd.unrolling import Body, Tensors, all_steps, unroll
from ..compiler.program import Backend, check_backend
from ..compiler.remembering import LastTrace
from ..compiler.scanning import compiled_scan
from . import padding
from .masks import inner_masks

Outputs = TypeVar("Outputs")
State = TypeVar("State")


def scan(
    step: Callable[[Any, Any], tuple[Outputs, State]],
    xs: ArrayLike | tuple[Any, ...] | dict[Any, Any],
    state: Any,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    state_names: Sequence[str] | None = None,
    *,
    mask: ArrayLike | None = None,
    backend: Backend | None = None,
    name: str = "scan",
) -> tuple[Outputs, State]:
    """Run `y, state = step(x, state)` along axis 0 of `xs`; return the stacked `y` and last state.

    `xs`, `y` and `state` are each a tensor, or tuples and dicts of them. With a `mask` of
    (time, batch) booleans, a row holds its state and puts out 0 where that is false; `lengths`
    masks each row after its own number of steps. `reverse` runs from the end; outputs keep the
    order of the inputs. `state_names` and `name` label pictures and `history`.
    With a `backend` ("auto", "numpy" or "native") the loop runs compiled.
    """
    return run_steps(step, xs, state, Plan(name, state_names, reverse, backend, lengths, mask))


class Plan(NamedTuple):
    """How to run a scan. The last four are for layers."""

    name: str
    state_names: Sequence[str] | None
    reverse: bool
    backend: Backend | None
    lengths: Any
    mask: Any
    reset: np.ndarray | None = None  # (time, batch): True where a new sequence starts
    fresh: Any = None  # the state from which it does
    cell: object | None = None  # so that pictures can join the calls of one layer
    last_trace: LastTrace | None = None


def run_steps(step: Callable[[Any, Any], Any], xs: Any, state: Any, plan: Plan) -> Any:
    backend, reverse = plan.backend, bool(plan.reverse)
    check_backend(backend)
    dtype = _float_dtype(leaves(xs) + leaves(state))
    inputs, initial = _tensors(xs, "xs", dtype), _tensors(state, "state", dtype)
    _check_steps(inputs)
    mask = padding.real_steps(plan.lengths, plan.mask, inputs, initial)
    restarts = ends_afresh = None
    if plan.reset is not None:
        restarts, ends_afresh = padding.restarts(plan.reset, mask, reverse)
    names, layout = _names(plan.state_names, state), rebuild(xs, range(len(inputs)))
    cell = None if plan.cell is None else weakref.ref(plan.cell)
    run = Run(plan.name, here.scope, names, reverse, mask, restarts, cell, input_layout=layout)

    flat = _FlatStep(step, rebuild(xs, inputs), rebuild(state, initial))
    body: Body = flat
    if restarts is not None:
        body, inputs = padding.start_afresh(body, inputs, leaves(plan.fresh), run)
    if mask is not None:
        body, inputs = padding.skip_padding(body, inputs, initial, run)
    before = Node(np.zeros(())) if mask is not None and not mask.any() else None
    with np.errstate(all="ignore") if before else nullcontext():  # there is no real step
        if backend is None or mode.tracer:  # within a compiled step, the loop is traced in full
            outputs, final = unroll(body, inputs, initial, run, all_steps(inputs, run))
        else:
            reach = step, layout, rebuild(state, range(len(initial)))
            last = plan.last_trace if body is flat else None  # masks bring tensors of their own
            outputs, final = compiled_scan(reach, body, inputs, initial, run, backend, last)
        if before:
            outputs, final = padding.no_steps(outputs, final, initial, before)
    if ends_afresh is not None and ends_afresh.any():  # their last sequence has no real step
        goes_on = Tensor(~ends_afresh)
        final = [padding.padding(goes_on, *pair) for pair in zip(final, leaves(plan.fresh))]
    return rebuild(flat.output, outputs), rebuild(state, final)


class _FlatStep:
    """A user's step as a function of flat lists, with a check on what it returns."""

    def __init__(self, step: Callable[[Any, Any], Any], xs: Any, state: Any) -> None:
        self.step, self.xs, self.state = step, xs, state
        self.state_shapes, self.masks = shapes(state), inner_masks(scan)
        self.output: Any = ...  # the first step's `y`, once there is one

    def __call__(self, x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        result = self.masks.step(self.step, rebuild(self.xs, x), rebuild(self.state, state))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"A step returns the pair (y, state); got {shapes(result)}.")
        y, new_state = result
        if shapes(new_state) != self.state_shapes:
            raise ValueError(
                "A step must return a state like the one it was given: expected shapes "
                f"{self.state_shapes}; got {shapes(new_state)}."
            )
        if self.output is ...:
            self.output, self.output_shapes = rebuild(y, leaves(y)), shapes(y)
        elif shapes(y) != self.output_shapes:
            raise ValueError(
                f"Every step must give outputs of the same shapes: the first gave "
                f"{self.output_shapes}, and step {here.scope.step} gave {shapes(y)}."
            )
        y, new_state = in_order(y, self.output), in_order(new_state, self.state)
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
            is_float = np.asarray(member).dtype.kind == "f"
            members[position] = as_tensor(member, dtype if is_float else None)
    return members


def _check_steps(inputs: Tensors) -> None:
    if not inputs:
        raise ValueError(
            "scan takes its number of steps from xs. To run without inputs, pass "
            "xs=np.arange(steps), and let the step ignore its x."
        )
    counts = {x.shape[:1] for x in inputs}
    if len(counts) != 1 or () in counts:
        raise ValueError(
            "xs needs time on axis 0, with one length for all its tensors; "
            f"got shapes {[x.shape for x in inputs]}."
        )
    if (0,) in counts:
        raise ValueError(f"A sequence needs at least one step; got shape {inputs[0].shape}.")


def _names(names: Sequence[str] | None, arranged: Any) -> tuple[str, ...]:
    state = leaves(arranged)
    if names is None and isinstance(arranged, dict):
        names = list(_paths(arranged))
    if names is None:
        return ("h",) if len(state) == 1 else tuple(f"state{i}" for i in range(len(state)))
    names = (names,) if isinstance(names, str) else tuple(names)
    if not len(set(names)) == len(names) == len(state):
        raise ValueError(
            f"state_names needs one distinct name for each of the state's {len(state)} "
            f"tensor(s); got {names}."
        )
    return names


def _paths(state: Any, above: str = "") -> Iterator[str]:
    """The keys that lead to each tensor of a dict, as in "lower.h"."""
    if isinstance(state, dict | tuple):
        for key, member in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _paths(member, f"{above}.{key}" if above else str(key))
    elif state is not None:
        yield above
