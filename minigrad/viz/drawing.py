"""`draw`: a picture of the graph behind a tensor."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from ..autograd.tensor import Tensor
from ..nn.cell import Cell
from ..nn.recurrent import Recurrent
from ..runs.recording import Recording
from ..runs.timeline import Timeline
from .diagram.choices import Options, StepLabels, Steps, check_names, shown_runs
from .diagram.diagram import Diagram
from .equations.sample import Sample, sample_of
from .page.story import story
from .render.painter import paint
from .render.picture import Picture
from .views.cell import cell_view
from .views.ops import ops_view
from .views.steps import steps_view

View = Literal["auto", "steps", "ops", "folded", "cell"]
VIEWS = get_args(View)


def draw(
    tensor: Tensor | Cell | Recurrent[Any],
    view: View = "auto",
    steps: Steps = None,
    gradients: bool = True,
    *,
    labels: StepLabels = None,
    title: str | None = None,
    scale: tuple[float, float] | None = None,
    show: str | Iterable[str] = (),
    numbers: bool = True,
) -> Picture:
    """A picture of how `tensor` was computed, with its gradients if it is a scalar.

    Write it to a file with `.save("graph.png")`. No `.grad` changes. A cell in place of `tensor` is
    drawn as its circuit, with no data, and so is the first cell of a layer.

    view       "steps" is the network unrolled through time, and "folded" has each layer once.
               "cell" is one step as a circuit, for up to four different cells. "ops" has every
               operation. "auto" is "steps" if the graph has time steps, and else "ops".
    steps      The steps to show, such as `range(4)`, `[0, 1, -1]` or a slice. They count from 0,
               and negative ones from the end of each sequence. By default the middle of a long
               sequence is left out, except where a value or a gradient first stops being finite.
    gradients  False shows the forward pass alone.
    labels     A string for each step, shown at its input. With several sequences, such as an
               encoder's and a decoder's, a dict of such lists by run name.
    title      Replaces the heading.
    scale      (low, high): the gradient norms at the ends of the logarithmic colour bar.
    show       The names of tensors, such as gates, that get boxes of their own.
    numbers    False leaves only symbols and arrows, as in a textbook.

    Unless `steps=slice(None)`, three more things are shortened: a graph of over 50 operations that
    has no steps, a step with over 20 boxes, and a layer that makes over four runs, which becomes
    one box for each call. `help(mg.history)` says what a run is.

    Arrows follow operations and not numbers, so a weight of 0 still has its arrow. Indexing,
    reshaping, stacking and padding get no boxes. A run inside another run's step is drawn as part
    of that step. An operation that mixes the steps of a sequence, such as `cumsum`, is one box.
    """
    if isinstance(tensor, Cell | Recurrent) and view == "auto":
        view = "cell"
    options = _checked(view, Options(steps, labels, title, scale, _names(show), bool(numbers)))
    if isinstance(tensor, Cell | Recurrent):
        if view != "cell":
            raise ValueError(f"The {view} view needs data. Run the model, and draw its loss.")
        sample = sample_of(tensor if isinstance(tensor, Cell) else tensor.cells[0])
        return _picture(sample.timeline.recording, "cell", options, gradients, sample)
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # Otherwise Python would search a long graph for cycles again and again.
        return _picture(Recording(tensor, "draw", gradients and numbers), view, options, gradients)
    finally:
        if was_collecting:
            gc.enable()


def _picture(
    recording: Recording,
    view: View,
    options: Options,
    gradients: bool,
    sample: Sample | None = None,
) -> Picture:
    diagram, timeline = _diagram(recording, view, options)
    scenes = partial(story, diagram, timeline, sample, gradients, options.numbers)
    return Picture(paint(diagram), diagram, scenes)


def _names(show: str | Iterable[str]) -> tuple[str, ...]:
    """The names in `show`. A string is one name, and not a name for each of its letters."""
    names = tuple(show) if isinstance(show, Iterable) and not isinstance(show, str) else (show,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'show= takes names, as in show=["f", "i"]; got {type(show).__name__}.')
    return names


def _checked(view: View, options: Options) -> Options:
    steps, labels, title, scale = options.steps, options.labels, options.title, options.scale
    if view not in VIEWS:
        raise ValueError(f"view is one of {', '.join(map(repr, VIEWS))}; got {view!r}.")
    if view in ("folded", "cell") and (steps is not None or labels is not None):
        raise ValueError(
            f"The {view} view shows all steps as one. Leave out steps= and labels=, or use "
            'view="steps".'
        )
    if not isinstance(title, str | None):
        raise TypeError(f"title= is a string; got {type(title).__name__}.")
    if scale is not None and not (np.shape(scale) == (2,) and 0 < scale[0] < scale[1] < np.inf):
        raise ValueError(
            f"scale= is (low, high), two gradient norms with 0 < low < high, as in (1e-6, 1); "
            f"got {scale!r}."
        )
    return options._replace(scale=None if scale is None else (scale[0], scale[1]))


def _diagram(recording: Recording, view: View, options: Options) -> tuple[Diagram, Timeline]:
    if options.show:
        in_runs = [name for loop in recording.loops for name in loop.tensors]
        check_names(options.show, [*in_runs, *(node.name for node in recording.order)])
    if view == "ops" or (view == "auto" and not recording.loops):
        timeline = Timeline(recording)
        return ops_view(timeline, options), timeline
    if not recording.loops:
        raise ValueError(
            f'The {view} view needs time steps, and this graph has none. Use view="ops", or '
            "compute the tensor outside no_grad with a layer, a cell, mg.scan or mg.timestep."
        )
    if view == "cell":
        timeline = Timeline(recording)
        return cell_view(timeline, options.title), timeline
    timeline = Timeline(recording, shown_runs(recording, options.steps))
    return steps_view(timeline, options, folded=view == "folded"), timeline
