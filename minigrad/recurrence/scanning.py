"""`scan`: any step, along a sequence."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..autograd.mode import mode
from ..autograd.nested import leaves, rebuild, shapes
from ..autograd.provenance import Run, here
from ..autograd.tensor import Tensor, as_tensor
from ..autograd.unrolling import Body, Tensors, all_steps, unroll
from ..compiler.program import Backend, check_backend
from ..compiler.scanning import compiled_scan
from . import padding
from .masks import inner_masks

Outputs = TypeVar("Outputs")
State = TypeVar("State")


def scan(
    step: Callable[[Any, Any], tuple[Outputs, State]],
    xs: ArrayLike | tuple[Any, ...],
    state: Any,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    state_names: Sequence[str] | None = None,
    *,
    backend: Backend | None = None,
    name: str = "scan",
) -> tuple[Outputs, State]:
    """Run `y, state = step(x, state)` along axis 0 of `xs`; return the stacked `y` and last state.

    `xs`, `y` and `state` are each a tensor or a tuple of tensors. With `lengths`, axis 1 of `xs`
    is the batch, and each row stops after its own number of steps. `reverse` runs from the end;
    outputs keep the order of the inputs. `state_names` and `name` label pictures and `history`.
    With a `backend` ("auto", "numpy" or "native") the loop runs compiled.
    """
    return scan_cell(None, step, xs, state, lengths, reverse, state_names, backend, name)


def scan_cell(
    cell: object | None,
    step: Callable[[Any, Any], Any],
    xs: Any,
    state: Any,
    lengths: Any,
    reverse: bool,
    state_names: Sequence[str] | None,
    backend: Backend | None,
    name: str,
) -> Any:
    """`scan`, noting whose step it is, so that pictures can join the calls of one layer."""
    check_backend(backend)
    dtype = _float_dtype(leaves(xs) + leaves(state))
    inputs, initial = _tensors(xs, "xs", dtype), _tensors(state, "state", dtype)
    _check_steps(inputs)
    rows = None if lengths is None else padding.checked_lengths(lengths, inputs, initial)
    names, layout = _names(state_names, initial), rebuild(xs, range(len(inputs)))
    owner = None if cell is None else weakref.ref(cell)
    run = Run(name, here.scope, names, bool(reverse), rows, owner, input_layout=layout)
    flat = _FlatStep(step, rebuild(xs, inputs), rebuild(state, initial))
    body: Body = flat
    if rows is not None:
        body, inputs = padding.skip_padding(flat, inputs, initial, run)

    if backend is None or mode.tracer:  # within a compiled step, the loop is traced in full
        outputs, final = unroll(body, inputs, initial, run, all_steps(inputs, run))
    else:
        outputs, final = compiled_scan(
            (step, flat.xs, flat.state), body, inputs, initial, run, backend
        )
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
            self.output, self.output_shapes = y, shapes(y)
        elif shapes(y) != self.output_shapes:
            raise ValueError(
                f"Every step must give outputs of the same shapes: the first gave "
                f"{self.output_shapes}, and step {here.scope.step} gave {shapes(y)}."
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
