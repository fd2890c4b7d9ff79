"""Matplotlib figures of a run's history. Matplotlib is imported only when one is made."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from ..autograd.tensor import Tensor
from ..runs.arrays import RunArrays
from ..runs.recording import Recording, norm

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# Okabe and Ito's colours, which colour-blind readers can tell apart: one for each run on an axis.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", ":", "-.")  # one for each tensor of a run
_OURS: WeakSet[Line2D] = WeakSet()  # the lines drawn here, as against the user's own


def history(loss: Tensor) -> list[RunHistory]:
    """One `RunHistory` for each run through time behind `loss`, in forward order.

    A tensor that is not a scalar gives values but no gradients. No `.grad` changes.
    """
    recording = Recording(loss, "history")
    if not recording.loops:
        raise ValueError(
            "history found no time steps behind this tensor. Compute it outside no_grad, with a "
            "recurrent layer, mg.scan, a cell that goes on from its own last state, or a loop "
            "whose body is under `with mg.timestep(t):`."
        )
    return [RunHistory(recording, loop) for loop in recording.loops]


class RunHistory(RunArrays):
    """A run's arrays through time, and plots of them."""

    def plot_gradients(
        self, *names: str, ax: Axes | None = None, label: str | None = None
    ) -> Figure:
        """Plot gradient norms against time on a log axis; by default, those of the states.

        Pass one `ax` to several runs to compare them. `label` replaces the run's name.
        """
        return gradients(self, names, ax, label)

    def plot_gates(self, *names: str, row: int = 0, ax: Axes | None = None) -> Figure:
        """Heat maps, unit by step, for one row of the batch; by default, of the named tensors."""
        return gates(self, names, row, ax)


def gradients(run: RunArrays, names: Sequence[str], ax: Axes | None, label: str | None) -> Figure:
    """Gradient norms against time. Norms with no place on a log axis are marks on its edges."""
    states = [name for name in run.state_names if name in run.grads]
    names = _some(names or states or list(run.grads))
    curves = [np.array([norm(run.grads[name][t]) for t in run.steps]) for name in names]
    if ax is None:
        ax = _pyplot().subplots(figsize=(7, 4), layout="constrained")[1]
    earlier_lines = len(ax.lines)
    earlier_runs = len({line.get_color() for line in ax.lines})
    colour = COLOURS[earlier_runs % len(COLOURS)]
    steps = np.array(run.steps)
    ax.set_yscale("log")
    for number, (name, norms) in enumerate(zip(names, curves)):
        title = f"{run.name if label is None else label}: {name}"
        drawable = np.isfinite(norms) & (norms > 0)
        ax.plot(
            steps,
            np.where(drawable, norms, np.nan),
            DASHES[number % len(DASHES)],
            color=colour,
            marker="." if drawable.sum() <= 40 else "",
            label=title,
        )
        for what, found, height, marker in [
            ("0", norms == 0, 0, "v"),
            ("infinite", np.isinf(norms), 1, "^"),
            ("NaN", np.isnan(norms), 1, "x"),
        ]:
            if found.any():
                edge: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
                heights = np.full(found.sum(), height)
                ax.plot(steps[found], heights, marker, c=colour, label=f"{title} is {what}", **edge)
    ax.set(xlabel="step", ylabel="norm of the loss's gradient")
    ax.locator_params(axis="x", integer=True)
    ax.grid(True, alpha=0.3)
    _OURS.update(ax.lines[earlier_lines:])
    _legend(ax)
    return _figure(ax)


def _legend(ax: Axes) -> None:
    """Names go in afterwards: Matplotlib drops those that start with _, and reads $ as maths."""
    lines = [each for each in ax.lines if each in _OURS or str(each.get_label())[:1] != "_"]
    legend = ax.legend(lines, [""] * len(lines), frameon=False)
    for line, entry in zip(lines, legend.get_texts()):
        entry.set(text=line.get_label(), parse_math=line not in _OURS)


def gates(run: RunArrays, names: Sequence[str], row: int, ax: Axes | None) -> Figure:
    """One heat map for each name. Values within [0, 1] get that scale; others one centred on 0."""
    others = [name for name in run.values if name not in run.state_names]
    names = _some(names or others or list(run.values))
    if ax is not None and len(names) > 1:
        raise ValueError(
            f"One axis holds one heat map, and there are {len(names)}: {list(names)}. "
            f"Choose one, as in plot_gates({names[0]!r}, ax=ax)."
        )
    maps = [_units_by_step(run, name, row) for name in names]
    # Only the graph can tell a step that is missing from one whose values are NaN.
    spans = [(min(run._series[name]), max(run._series[name])) for name in names]
    if ax is not None:
        axes = [ax]
    else:
        size = (7, 0.8 + 1.3 * len(names))
        figure, grid = _pyplot().subplots(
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
        finite = values[np.isfinite(values)]
        top = max(1.0, np.abs(finite).max(initial=0))
        is_gate = top == 1 and finite.min(initial=0) >= 0
        image = axis.imshow(
            values,
            cmap=_pyplot().get_cmap("viridis" if is_gate else "RdBu_r").with_extremes(bad="0.6"),
            vmin=0 if is_gate else -top,
            vmax=top,
            aspect="auto",
            interpolation="nearest",
            extent=(first - 0.5, last + 0.5, len(values) - 0.5, -0.5),
        )
        axis.set_title(name, loc="left", fontweight="bold", parse_math=False)
        axis.set_ylabel("unit")
        axis.locator_params(integer=True, min_n_ticks=1)
        axis.figure.colorbar(image, ax=axis, pad=0.02, aspect=8)
    axis.set_xlabel("step")
    return _figure(axis)


def _some(names: Sequence[str]) -> Sequence[str]:
    if not names:
        raise ValueError(
            "This run has nothing to plot. Name a tensor in the step with .named(...)."
        )
    return names


def _units_by_step(run: RunArrays, name: str, row: int) -> np.ndarray:
    values: np.ndarray = run.values[name].astype(np.float64)
    axis, rows = 0, 1  # the batch's axis in arrays through time, and its size
    if run.batch_axis is not None:
        axis = run.batch_axis + 1
        rows = next(each.shape[axis] for each in run.values.values() if each.ndim > axis)
    if not (isinstance(row, int | np.integer) and -rows <= row < rows):
        raise ValueError(f"row picks one of the batch's {rows} sequence(s), from 0; got {row!r}.")
    axis = min(axis, values.ndim - 1)  # a loss may have one number for each row, or one in all
    if axis and values.shape[axis] == rows:
        values = values.take(row, axis)
        if run.real is not None:
            values[~run.real[:, row]] = np.nan
    return values.reshape(len(values), -1).T


def _figure(ax: Axes) -> Figure:
    figure: Any = ax.figure.figure  # the first may be a subfigure
    if "inline" in _pyplot().get_backend():
        figure._repr_mimebundle_ = partial(_close, figure)
    return figure


def _close(figure: Figure, **_: object) -> None:
    """A notebook shows a cell's value and then every open figure: close one that it is showing."""
    _pyplot().close(figure)


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need Matplotlib. In your clone of minigrad, run: pip install ".[examples]"'
        ) from error
    return pyplot
