"""Masking padded steps, and resetting a row's state where a new sequence starts.

Work on the values of lengths and masks goes through `on_arrays`, so that a compiled function can
repeat it for new ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.arrays import plain_array
from ..autograd.core import Node, mode, sweep, topological
from ..autograd.listening import listener
from ..autograd.provenance import Call
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, as_tensor
from .unrolling import Body, Tensors


def real_steps(lengths: Any, mask: Any, inputs: Tensors, state: Tensors) -> np.ndarray | None:
    """(time, batch): True at the steps that are within `lengths` and allowed by `mask`."""
    if lengths is None and mask is None:
        return None
    batch = {x.shape[1:2] for x in inputs} | {each.shape[:1] for each in state}
    if len(batch) != 1 or () in batch:
        raise ValueError(
            "With lengths or a mask, inputs are (time, batch, ...) and states are (batch, ...); "
            f"got inputs {[x.shape for x in inputs]} and states {[each.shape for each in state]}."
        )
    return listener().on_arrays(_real_steps, lengths, mask, inputs[0].shape[:2])


def _real_steps(lengths: Any, mask: Any, shape: tuple[int, int]) -> np.ndarray:
    real = np.ones(shape, bool) if mask is None else flags("mask", mask, shape, "(time, batch)")
    if lengths is not None:
        real &= np.arange(shape[0])[:, None] < _checked_lengths(lengths, *shape)
    return real


def flags(name: str, given: Any, shape: tuple[int, ...], axes: str) -> np.ndarray:
    """A copy of `given` as booleans, one for each step of each sequence."""
    array = plain_array(given)
    if array.shape != shape:
        raise ValueError(f"{name} needs the input's {axes}, {shape}; got shape {array.shape}.")
    is_numeric = array.dtype.kind in "iuf"
    if not (array.dtype == bool or (is_numeric and np.isin(array, (0, 1)).all())):
        raise ValueError(f"{name} must hold booleans, or only 0 and 1; it is not a weight.")
    return array.astype(bool)


def _checked_lengths(lengths: Any, steps: int, rows: int) -> np.ndarray:
    array = plain_array(lengths)
    if array.shape != (rows,):
        raise ValueError(
            f"lengths needs one number for each of the {rows} sequence(s); got shape {array.shape}."
        )
    if array.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be integers; got {array.dtype}. Pass booleans as mask=.")
    for wrong, reason in [
        (array != np.floor(array), "is not an integer"),
        (array < 0, "is negative"),
        (array > steps, f"is more than the {steps} step(s) of the input"),
    ]:
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(f"lengths[{row}] = {array[row]} {reason}.")
    return array


def skip_padding(
    body: Body, inputs: Tensors, initial: Tensors, mask: np.ndarray, reverse: bool
) -> tuple[Body, Tensors]:
    """Wrap a step and its inputs, so that masked rows keep their state and output zeros.

    The step still computes on the masked rows, and their results are discarded. But a gradient of 0
    times NaN is NaN, so those rows need harmless values. Zeros would not do for a step that takes a
    log, so they get the input of the row's first real step, and the initial state.
    """
    on_arrays, real = listener().on_arrays, Tensor(mask[:, :, None])
    places = on_arrays(_first_real_steps, mask, reverse)
    spare_state = [Tensor(on_arrays(np.take, each, places[1], 0)) for each in initial]
    if on_arrays(has_any, mask):
        spare_inputs = [on_arrays(_at_places, x, places) for x in inputs]
    else:
        spare_inputs = [x.dtype.type(0) for x in inputs]
    batch = mask.shape[1]
    harmless = [padding(real, x, spare, batch_axis=1) for x, spare in zip(inputs, spare_inputs)]

    def masked_body(x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        *x, is_real = x
        ys, new_state = body(x, [padding(is_real, *pair) for pair in zip(state, spare_state)])
        if any(y.shape[:1] != (batch,) for y in ys):
            raise ValueError(
                "With lengths or a mask, a step's outputs are (batch, ...) with batch "
                f"{batch}; got {[y.shape for y in ys]}."
            )
        return (
            [padding(is_real, y, y.dtype.type(0)) for y in ys],
            [padding(is_real, new, old) for new, old in zip(new_state, state)],
        )

    return masked_body, [*harmless, real]


def _first_real_steps(mask: np.ndarray, reverse: bool) -> np.ndarray:
    """For each row, the (step, row) to copy harmless values from, as an array of (2, batch).

    That is the row's own first real step, or another row's if it has none.
    """
    is_used = mask.sum(0) > 0
    rows = np.where(is_used, np.arange(len(is_used)), is_used.argmax() if is_used.size else 0)
    steps = len(mask) - 1 - mask[::-1, rows].argmax(0) if reverse else mask[:, rows].argmax(0)
    return np.array([steps, rows])


def _at_places(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    return x[places[0], places[1]]


def has_any(flags: np.ndarray) -> bool:
    return bool(flags.any())


def no_steps(
    outputs: Tensors, final: Tensors, initial: Tensors, before: Node
) -> tuple[Tensors, Tensors]:
    """The results of a scan in which every step is masked.

    The scan has run on zeros, and made all its nodes after the node `before`. Whatever the loss,
    the gradient that enters its steps is 0, so one trial sweep shows whether they would turn that
    into NaN. If not, its results stand. Otherwise they are replaced by zeros and the initial state,
    linked to all that the steps used so that those get a gradient of 0.
    """
    results = [x.node for x in outputs + final if x.node.requires_grad]
    made = [node for node in topological(*results, after=before.serial) if node.inputs]
    given = {x for node in made for x in node.inputs if x.requires_grad} - set(made)
    used = sorted(given, key=lambda node: node.serial)
    if not listener().unrolls_loops:
        listener().on_unrepeatable()
        seeds = {node: np.zeros(node.value.shape, node.value.dtype) for node in results}
        found = sweep(made, seeds, given, wanted={*used, *made})
        if all(np.isfinite(each).all() for each in found.values()):
            return outputs, final
    zero = sum(ops.where(False, Tensor.of(node), 0).sum() for node in used)

    def linked(value: Any, like: Tensor) -> Tensor:
        tensor = as_tensor(value, like.dtype)
        return tensor + as_tensor(zero, like.dtype) if like.dtype.kind == "f" else tensor

    return [linked(np.zeros(y.shape), y) for y in outputs], [*map(linked, initial, final)]


def restarts(reset: np.ndarray, mask: np.ndarray | None, reverse: bool) -> np.ndarray:
    """Where each row must take a fresh state, as booleans of (time + 1, batch).

    Entry t is true if the row restarts just before step t. A reset on a masked step takes effect at
    the next real one. The extra last entry is true if no real step follows such a reset, so that
    the final state is a fresh one.

    A reverse run meets each sequence at its end, which is one step before the next one's start.
    """
    real = np.ones_like(reset) if mask is None else mask
    if reverse:
        begins = np.concatenate([np.zeros_like(reset[:1]), reset[:0:-1]])
        found = restarts(begins, real[::-1], reverse=False)
        return np.concatenate([found[-2::-1], found[-1:]])
    sequence = reset.cumsum(0)  # the number of the sequence that each step is in
    # That number at the latest real step so far. A row restarts wherever it goes up.
    latest = np.maximum.accumulate(np.where(real, sequence, 0), 0)
    ends = np.concatenate([np.zeros_like(latest[:1]), latest, sequence[-1:]])
    return ends[1:] > ends[:-1]


def start_afresh(
    body: Body, inputs: Tensors, fresh: Tensors, restarts: np.ndarray
) -> tuple[Body, Tensors]:
    """Wrap a step and its inputs, so that a row takes its state from `fresh` at a restart."""

    def restarting_body(x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        *x, goes_on = x
        return body(x, [padding(goes_on, *pair) for pair in zip(state, fresh)])

    return restarting_body, [*inputs, Tensor(~restarts[:, :, None])]


def padding(real: Tensor, value: Tensor, otherwise: Any, batch_axis: int = 0) -> Tensor:
    """`value` in the rows that are real, and `otherwise` in the others."""
    with Setting(mode, "scope", mode.scope._replace(function=Call("padding", is_padding=True))):
        if real.ndim != value.ndim:
            ones = (1,) * (value.ndim - batch_axis - 1)
            real = real.reshape(real.shape[: batch_axis + 1] + ones)
        return ops.where(real, value, otherwise)
