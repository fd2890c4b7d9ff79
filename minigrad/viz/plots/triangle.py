"""The double sum of BPTT: how much of each step's error reaches each use of a weight."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ...autograd.tensor import Tensor
from ...runs.arrays import RunArrays
from ...runs.recording import norms
from .common import figure_of, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ZERO, NOT_FINITE = "#e3e3e3", "#d62728"  # the colours of terms that a log scale has no place for


def triangle(
    run: RunArrays, parameter: Tensor, rows: Iterable[tuple[int, np.ndarray]], ax: Axes | None
) -> Figure:
    """A square for each term's norm. Those whose use comes after their loss are left blank."""
    steps = run.steps[-1] + 1
    sizes = np.zeros((steps, steps))
    for t, row in rows:
        sizes[t] = norms(row)
    if ax is None:
        ax = pyplot().subplots(figsize=(6, 4.8), layout="constrained")[1]
    from matplotlib import colors, patches, ticker

    # The image holds exponents, since Matplotlib's own log scale fails over very many of them.
    drawable = np.isfinite(sizes) & (sizes > 0)
    powers = np.ma.masked_array(np.log10(np.where(drawable, sizes, 1)), ~drawable)
    low, high = (np.floor(powers.min()), np.floor(powers.max()) + 1) if drawable.any() else (0, 1)
    image = ax.imshow(powers, "viridis", vmin=low, vmax=high, interpolation="nearest")
    bar = ax.figure.colorbar(image, ax=ax, ticks=ticker.MaxNLocator(8, integer=True))
    bar.formatter = ticker.FuncFormatter(lambda power, _: f"$10^{{{power:.0f}}}$")
    name = parameter.name or "the weight"
    bar.set_label(f"norm of the term in the gradient of {name}", parse_math=False)

    is_reachable = np.tri(steps, dtype=bool).T if run.reverse else np.tri(steps, dtype=bool)
    keys = []
    for label, colour, found in [
        ("exactly 0", ZERO, is_reachable & (sizes == 0)),
        ("infinite or NaN", NOT_FINITE, ~np.isfinite(sizes)),
    ]:
        if found.any():
            squares = np.ma.masked_array(found, ~found)
            ax.imshow(squares, colors.ListedColormap([colour]), interpolation="nearest")
            keys.append(patches.Patch(color=colour, label=label))
    if keys:  # They go in the blank half.
        ax.legend(handles=keys, frameon=False, loc="lower left" if run.reverse else "upper right")
    ax.set(xlabel="step $k$, at which the weight is used", ylabel="step $t$ of the loss")
    ax.locator_params(integer=True, min_n_ticks=1)
    ax.spines[["top", "right"]].set_visible(run.reverse)
    return figure_of(ax)
