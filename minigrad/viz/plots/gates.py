"""Heat maps of a run's values, unit by step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...runs.arrays import RunArrays
from .common import figure_of, pyplot, require_names, units_by_step, value_colours

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def gates(run: RunArrays, names: Sequence[str], row: int, ax: Axes | None) -> Figure:
    """One heat map for each name."""
    not_states = [name for name in run.values if name not in run.state_names]
    names = require_names(names or not_states or list(run.values))
    if ax is not None and len(names) > 1:
        raise ValueError(
            f"One axis holds one heat map, and there are {len(names)}: {list(names)}. "
            f"Choose one, as in plot_gates({names[0]!r}, ax=ax)."
        )
    maps = [units_by_step(run, run.values[name], row) for name in names]
    # Only the graph can tell a step that is missing from one whose values are NaN.
    present = [run._loop.steps_of(run._loop.tensors[name]) for name in names]
    spans = [(steps.min(), steps.max()) for steps in present]
    if ax is not None:
        axes = [ax]
    else:
        size = (7, 0.8 + 1.3 * len(names))
        figure, grid = pyplot().subplots(
            len(names),
            figsize=size,
            sharex=len(set(spans)) == 1,
            squeeze=False,
            layout="constrained",
        )
        figure.suptitle(run.name, parse_math=False)
        axes = list(grid[:, 0])
    for axis, name, values, (first, last) in zip(axes, names, maps, spans):
        values = values[:, first : last + 1]
        image = axis.imshow(
            values,
            **value_colours(values),
            aspect="auto",
            interpolation="nearest",
            extent=(first - 0.5, last + 0.5, len(values) - 0.5, -0.5),
        )
        axis.set_title(name, loc="left", fontweight="bold", parse_math=False)
        axis.set_ylabel("unit")
        axis.locator_params(integer=True, min_n_ticks=1)
        axis.figure.colorbar(image, ax=axis, pad=0.02, aspect=8)
    axis.set_xlabel("step")
    return figure_of(axis)
