"""What the plots share: Matplotlib, one row of a batch, and a colour scale for values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...runs.arrays import RunArrays

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MISSING = "0.6"  # the grey of padding and NaN


def require_names(names: Sequence[str]) -> Sequence[str]:
    if not names:
        raise ValueError(
            "This run has nothing to plot. Name a tensor in the step with .named(...)."
        )
    return names


def units_by_step(run: RunArrays, array: np.ndarray, row: int) -> np.ndarray:
    """One row of the batch from an array through time, as (units, steps). Padding is NaN."""
    values: np.ndarray = array.astype(np.float64)
    axis, rows = 0, 1  # the batch's axis in arrays through time, and its size
    if run.batch_axis is not None:
        axis = run.batch_axis + 1
        rows = next(each.shape[axis] for each in run.values.values() if each.ndim > axis)
    if not (isinstance(row, int | np.integer) and -rows <= row < rows):
        raise ValueError(f"row picks one of the batch's {rows} sequence(s), from 0; got {row!r}.")
    # A step's loss has fewer axes than a state: one number for each row, or just one number.
    axis = min(axis, values.ndim - 1)
    if axis and values.shape[axis] == rows:
        values = values.take(row, axis)
        if run.real is not None:
            values[~run.real[:, row]] = np.nan
    return values.reshape(len(values), -1).T


def value_colours(values: np.ndarray) -> dict[str, Any]:
    """Colours that span [0, 1] if the values lie within it, and are else centred on 0."""
    finite = values[np.isfinite(values)]
    top = max(1.0, np.abs(finite).max(initial=0))
    is_gate = top == 1 and finite.min(initial=0) >= 0
    colours = pyplot().get_cmap("viridis" if is_gate else "RdBu_r").with_extremes(bad=MISSING)
    return {"cmap": colours, "norm": pyplot().Normalize(0 if is_gate else -top, top)}


def figure_of(ax: Axes) -> Figure:
    """The figure for a plot to return, set up so that a notebook shows it only once."""
    figure: Any = ax.figure.figure  # `ax.figure` may be a subfigure.
    if "inline" in pyplot().get_backend():
        figure._repr_mimebundle_ = partial(_close, figure)
    return figure


def _close(figure: Figure, **_: object) -> None:
    """Close a figure that is a notebook cell's value, or it is shown again as an open figure."""
    pyplot().close(figure)


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need Matplotlib. In your clone of minigrad, run: pip install ".[examples]"'
        ) from error
    return pyplot
