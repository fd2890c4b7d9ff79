"""Batches of sequences that differ in length."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.provenance import Run, composite
from ..autograd.tensor import Tensor
from ..autograd.unrolling import Body, Tensors


def checked_lengths(lengths: Any, inputs: Tensors, state: Tensors) -> np.ndarray:
    """`lengths` as an array of one whole number for each row of the batch."""
    batch = {x.shape[1:2] for x in inputs} | {each.shape[:1] for each in state}
    if len(batch) != 1 or () in batch:
        raise ValueError(
            "With lengths, inputs are (time, batch, ...) and states are (batch, ...); got inputs "
            f"{[x.shape for x in inputs]} and states {[each.shape for each in state]}."
        )
    steps, rows = inputs[0].shape[:2]
    array = np.array(lengths)
    if array.shape != (rows,):
        raise ValueError(
            f"lengths needs one number for each of the {rows} sequence(s); got shape {array.shape}."
        )
    if array.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be whole numbers; got {array.dtype}.")
    for wrong, reason in [
        (array != np.floor(array), "is not a whole number"),
        (array < 0, "is negative"),
        (array > steps, f"is more than the {steps} step(s) of the input"),
    ]:
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(f"lengths[{row}] = {array[row]} {reason}.")
    return array.astype(np.intp)


def skip_padding(body: Body, inputs: Tensors, initial: Tensors, run: Run) -> tuple[Body, Tensors]:
    """A step, and inputs for it, under which padded rows keep their state and output zeros.

    The step still computes on those rows, and 0 × NaN is NaN, so it needs harmless values there.
    Zeros would not do for a step that takes a log. It gets the row's first real step again.
    """
    lengths = run.lengths
    assert lengths is not None
    real = Tensor(np.arange(len(inputs[0]))[:, None, None] < lengths[:, None])  # (time, batch, 1)
    rows = np.where(lengths > 0, np.arange(len(lengths)), lengths.argmax() if len(lengths) else 0)
    first = lengths[rows] - 1 if run.reverse else 0
    spare_state = [Tensor(each.node.value[rows]) for each in initial]
    spare_inputs = [x.node.value[first, rows] if lengths.any() else x.dtype.type(0) for x in inputs]
    harmless = [padding(real, x, spare, batch_axis=1) for x, spare in zip(inputs, spare_inputs)]

    def masked_body(x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        *x, is_real = x
        ys, new_state = body(x, [padding(is_real, *pair) for pair in zip(state, spare_state)])
        if any(y.shape[:1] != lengths.shape for y in ys):
            raise ValueError(
                f"With lengths, a step's outputs are (batch, ...) with batch {len(lengths)}; "
                f"got {[y.shape for y in ys]}."
            )
        return (
            [padding(is_real, y, y.dtype.type(0)) for y in ys],
            [padding(is_real, new, old) for new, old in zip(new_state, state)],
        )

    return masked_body, [*harmless, real]


@composite
def padding(real: Tensor, value: Tensor, otherwise: Any, batch_axis: int = 0) -> Tensor:
    """`value` in the rows that are real, and `otherwise` in the padded ones."""
    if real.ndim != value.ndim:
        real = real.reshape(real.shape[: batch_axis + 1] + (1,) * (value.ndim - batch_axis - 1))
    return ops.where(real, value, otherwise)
