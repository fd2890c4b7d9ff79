"""Plots against time: the gradients of a run's tensors, and the contributions to a weight's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from ...autograd.tensor import Tensor
from ...runs.arrays import RunArrays
from ...runs.recording import norm, norms
from .common import figure_of, pyplot, require_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# Okabe and Ito's colours, which colour-blind readers can tell apart: one for each run on an axis.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", ":", "-.")  # one for each tensor of a run
FEW = 4  # a weight of up to this many elements has a bar for each
_OURS: WeakSet[Line2D] = WeakSet()  # the lines drawn here, as against the user's own


def gradients(run: RunArrays, names: Sequence[str], ax: Axes | None, label: str | None) -> Figure:
    """Gradient norms against time. Norms with no place on a log axis are marks on its edges."""
    states = [name for name in run.state_names if name in run.grads]
    names = require_names(names or states or list(run.grads))
    curves = [norms(run.grads[name])[run.steps] for name in names]
    if ax is None:
        ax = pyplot().subplots(figsize=(7, 4), layout="constrained")[1]
    earlier_lines = len(ax.lines)
    earlier_runs = len({line.get_color() for line in ax.lines})
    colour = COLOURS[earlier_runs % len(COLOURS)]
    steps = np.array(run.steps)
    ax.set_yscale("log")
    for number, (name, curve) in enumerate(zip(names, curves)):
        title = f"{run.name if label is None else label}: {name}"
        drawable = np.isfinite(curve) & (curve > 0)
        ax.plot(
            steps,
            np.where(drawable, curve, np.nan),
            DASHES[number % len(DASHES)],
            color=colour,
            marker="." if drawable.sum() <= 40 else "",
            label=title,
        )
        _mark_edges(ax, steps, curve, title, colour)
    ax.set(xlabel="step", ylabel="norm of the loss's gradient")
    ax.locator_params(axis="x", integer=True)
    ax.grid(True, alpha=0.3)
    _OURS.update(ax.lines[earlier_lines:])
    _legend(ax)
    return figure_of(ax)


def contributions(run: RunArrays, parameter: Tensor, ax: Axes | None) -> Figure:
    """A bar for each step's contribution. One that is 0, infinite or NaN gets a mark instead."""
    steps = np.array(run.steps)
    by_step = run.contributions(parameter)
    is_signed = parameter.size <= FEW
    name = parameter.name or "weight"
    if is_signed:
        elements = [f"{name}{list(index)}" for index in np.ndindex(parameter.shape)]
        by_element = by_step[steps].reshape(len(steps), -1).T.astype(float)
        bars = dict(zip(elements if parameter.size > 1 else [name], by_element))
    else:
        bars = {name: norms(by_step)[steps]}
    if ax is None:
        ax = pyplot().subplots(figsize=(7, 4), layout="constrained")[1]
    earlier_lines = len(ax.lines)
    _fit_scale(ax, np.array(list(bars.values())), is_signed)
    width = (0.8 if len(steps) <= 100 else 1) / len(bars)  # gaps between thin bars would flicker
    for number, (title, heights) in enumerate(bars.items()):
        colour, x = COLOURS[number], steps + (number - (len(bars) - 1) / 2) * width
        drawable = np.isfinite(heights) & (heights != 0)
        ax.bar(x[drawable], heights[drawable], width, color=colour, linewidth=0, snap=False)
        with np.errstate(all="ignore"):
            total = heights.sum() if is_signed else norm(by_step.sum(0))
        meaning = "sum" if is_signed else "norm of the sum"
        ax.plot([], [], "s", color=colour, label=f"{title}: {meaning} {total:.4g}")
        _mark_edges(
            ax, x, heights, "contribution" if len(bars) == 1 else f"contribution to {title}", colour
        )
    ax.set(xlabel="step", ylabel="contribution" if is_signed else "norm of the contribution")
    ax.set(xlim=(steps[0] - 0.6, steps[-1] + 0.6), axisbelow=True)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.grid(True, axis="y", alpha=0.3)
    _OURS.update(ax.lines[earlier_lines:])
    # Bars leave no room for a legend among them.
    _legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=2)
    return figure_of(ax)


def _fit_scale(ax: Axes, heights: np.ndarray, is_signed: bool) -> None:
    """Make the axis logarithmic if some bars would be too short to see on a linear one."""
    shown = heights[np.isfinite(heights) & (heights != 0)]
    powers = np.log10(np.abs(shown))
    if not powers.size or np.ptp(powers) <= 2:
        return
    if not is_signed:
        ax.set_yscale("log")
        return
    # Powers of ten on both sides of 0. Matplotlib's "symlog" fails over very many of them.
    low, high = int(np.floor(powers.min())), min(int(np.ceil(powers.max())), 308)
    stride = int(np.ceil((high - low) / 5))
    ticks = range(high, low - 1, -stride)
    zero = min(low - 1, ticks[-1] - stride)  # the power that is drawn at 0

    @np.errstate(all="ignore")
    def height(y: np.ndarray) -> np.ndarray:
        return np.sign(y) * np.maximum(np.log10(np.abs(y)) - zero, 0)

    def value(height: np.ndarray) -> np.ndarray:
        return np.sign(height) * 10.0 ** np.minimum(np.abs(height) + zero, 308)

    ax.set_yscale("function", functions=(height, value))
    ends = height(np.array([shown.min(initial=0), shown.max(initial=0)]))
    ax.set_ylim(*value(1.05 * ends))
    labels = {sign * 10.0**p: f"${sign * 10}^{{{p}}}$" for p in ticks for sign in (1, -1)}
    ax.yaxis.set_major_locator(pyplot().FixedLocator([0, *labels]))
    ax.yaxis.set_major_formatter(lambda y, _: labels.get(y, "0"))


def _mark_edges(ax: Axes, x: np.ndarray, y: np.ndarray, title: str, colour: str) -> None:
    """Marks for 0, infinity and NaN: on the axes' edges, where the scale has no place for them."""
    for what, found, height, marker in [
        ("0", y == 0, 0, "v"),
        ("infinite", np.isinf(y), 1, "^"),
        ("NaN", np.isnan(y), 1, "x"),
    ]:
        look: dict[str, Any] = {"c": colour, "label": f"{title} is {what}", "clip_on": False}
        if what == "0" and ax.get_yscale() != "log":
            marker = "."
        else:
            look["transform"] = ax.get_xaxis_transform()
        if found.any():
            ax.plot(x[found], np.full(found.sum(), height), marker, **look)


def _legend(ax: Axes, **place: Any) -> None:
    """Add a legend that shows the user's names as typed.

    Matplotlib drops labels that start with _, and reads $ as maths, so the text is set afterwards.
    """
    lines = [each for each in ax.lines if each in _OURS or str(each.get_label())[:1] != "_"]
    legend = ax.legend(lines, [""] * len(lines), frameon=False, **place)
    for line, entry in zip(lines, legend.get_texts()):
        entry.set(text=line.get_label(), parse_math=line not in _OURS)
