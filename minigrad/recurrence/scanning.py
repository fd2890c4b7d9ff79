"""`scan`: any step, along a sequence."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .. import backends
from ..autograd.arrays import StandIn
from ..autograd.core import Node, mode
from ..autograd.listening import listener
from ..autograd.nested import leaves, shapes
from ..autograd.provenance import Run
from ..autograd.tensor import Tensor
from ..backends import Backend, check_backend
from . import padding
from .masks import inner_masks
from .states import Structure, names_for, with_tensors
from .unrolling import Body, Tensors, all_steps, unroll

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

    `xs`, `y` and `state` are each a tensor, or tuples and dicts of them, and must keep their shapes
    from step to step.

    - `mask` holds (time, batch) booleans. Where it is false, a row keeps its state and outputs 0.
      Inputs must then be (time, batch, ...), and states and outputs (batch, ...).
    - `lengths` masks each row after its own number of steps.
    - `reverse` starts from the end. The outputs stay in the order of the inputs.
    - `state_names` and `name` are labels for pictures and `history`. A dict's keys name its states.
    - `backend` ("auto", "numpy" or "native") runs the loop compiled. So does `mg.compile` on a
      function around the scan, but `module.compile()` does not.
    """
    return run_steps(step, xs, state, Plan(name, state_names, reverse, backend, lengths, mask))


class Plan(NamedTuple):
    """How to run a scan: the arguments of `scan`, and three more that only layers use."""

    name: str
    state_names: Sequence[str] | None
    reverse: bool
    backend: Backend | None
    lengths: Any
    mask: Any
    reset: np.ndarray | None = None  # (time, batch): True where a new sequence starts
    fresh: Any = None  # the state from which a new sequence starts
    cell: object | None = None  # so that pictures can join the calls of one layer


def run_steps(step: Callable[[Any, Any], Any], xs: Any, state: Any, plan: Plan) -> Any:
    """Check a scan's arguments, add its masks and resets to the step, and run the loop."""
    check_backend(plan.backend)
    backend = plan.backend or backends.inherited.backend
    reverse = bool(plan.reverse)
    on_arrays = listener().on_arrays
    dtype = _float_dtype(leaves(xs) + leaves(state))
    xs, state = with_tensors(xs, "xs", dtype), with_tensors(state, "state", dtype)
    inputs, initial = leaves(xs), leaves(state)
    _check_steps(inputs)
    mask = padding.real_steps(plan.lengths, plan.mask, inputs, initial)
    restarts = ends_afresh = None
    if plan.reset is not None:
        both = on_arrays(padding.restarts, plan.reset, mask, reverse)
        restarts, ends_afresh = both[:-1], both[-1]
    flat = _FlatStep(step, xs, state)
    run = Run(
        plan.name,
        outer=mode.scope,
        state_names=names_for(state, plan.state_names),
        reverse=reverse,
        mask=_real_array(mask),
        restarts=_real_array(restarts),
        cell=None if plan.cell is None else weakref.ref(plan.cell),
        input_layout=flat.xs.numbered,
    )

    body: Body = flat
    if restarts is not None:
        body, inputs = padding.start_afresh(body, inputs, leaves(plan.fresh), restarts)
    if mask is not None:
        body, inputs = padding.skip_padding(body, inputs, initial, mask, reverse)
    is_all_padding = mask is not None and not on_arrays(padding.has_any, mask)
    # With no real step, `no_steps` has to find the scan's nodes: those made after this marker.
    start = Node(np.zeros(())) if is_all_padding else None
    with np.errstate(all="ignore") if start else nullcontext():
        if backend is None or listener().unrolls_loops:
            outputs, final = unroll(body, inputs, initial, run, all_steps(inputs, run))
        else:
            # The compiler checks all the code that the step can reach. That includes the
            # structures of the inputs and the state, since named tuples may have methods.
            reach = step, flat.xs.numbered, flat.state.numbered
            outputs, final = backends.door.scan(reach, body, inputs, initial, run, backend)
        if start:
            outputs, final = padding.no_steps(outputs, final, initial, start)
    if ends_afresh is not None and on_arrays(padding.has_any, ends_afresh):
        # In these rows, the last sequence has no real step.
        goes_on = Tensor(~ends_afresh)
        final = [padding.padding(goes_on, *pair) for pair in zip(final, leaves(plan.fresh))]
    return flat.results(outputs, final)


def _real_array(array: Any) -> Any:
    """The array itself, even if a tracer has put a stand-in in its place."""
    return array.array if isinstance(array, StandIn) else array


class _FlatStep:
    """A user's step as a function of flat lists, with a check on what it returns."""

    def __init__(self, step: Callable[[Any, Any], Any], xs: Any, state: Any) -> None:
        self.step, self.masks = step, inner_masks(scan)
        self.xs, self.state = Structure(xs), Structure(state)
        self.output: Structure | None = None  # that of the first step's `y`

    def __call__(self, x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        result = self.masks.step(self.step, self.xs.unflatten(x), self.state.unflatten(state))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"A step returns the pair (y, state); got {shapes(result)}.")
        y, new_state = result
        y = y if isinstance(y, Tensor) else with_tensors(y, "y")
        state = self.state.flatten(
            new_state, "A step must return a state like the one it was given"
        )
        self.output = self.output or Structure(y)
        rule = f"The outputs of step {mode.scope.step} must be like those of the first step"
        return self.output.flatten(y, rule), state

    def results(self, outputs: Tensors, state: Tensors) -> tuple[Any, Any]:
        """The results of the scan, arranged as those of its step are."""
        assert self.output
        return self.output.unflatten(outputs), self.state.unflatten(state)


def _float_dtype(values: list[Any]) -> np.dtype | None:
    """The dtype that plain floats take: a float tensor's, or else a float array's."""
    for kind in (Tensor, np.ndarray):
        if dtypes := [x.dtype for x in values if isinstance(x, kind) and x.dtype.kind == "f"]:
            return max(dtypes)
    return None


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
