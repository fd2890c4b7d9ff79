"""`draw`: a picture of the graph behind a tensor."""

from __future__ import annotations

import gc
from typing import Literal, get_args

from ..autograd.tensor import Tensor
from ..runs.recording import Recording
from ..runs.timeline import Timeline
from .model.choices import Steps, shown_runs
from .render.picture import Picture
from .views.ops import ops_view
from .views.steps import steps_view

View = Literal["auto", "steps", "ops", "folded"]
VIEWS = get_args(View)


def draw(
    tensor: Tensor, view: View = "auto", steps: Steps = None, gradients: bool = True
) -> Picture:
    """A picture of how `tensor` was computed, with its gradients if it is a scalar.

    `view` is "steps" (the network unrolled through time), "ops" (every operation) or "folded"
    (each recurrent layer once); "auto" is steps if the graph has time steps, and else ops.
    `steps` lists the steps to show, such as `range(4)` or `[0, 1, -1]`; by default the middle of a
    long sequence is left out. No `.grad` changes.
    """
    if view not in VIEWS:
        raise ValueError(f"view is one of {', '.join(map(repr, VIEWS))}; got {view!r}.")
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # or Python would search a long graph for cycles again and again
        return _drawn(Recording(tensor, "draw", gradients), view, steps)
    finally:
        if was_collecting:
            gc.enable()


def _drawn(recording: Recording, view: View, steps: Steps) -> Picture:
    if view == "ops" or (view == "auto" and not recording.loops):
        return Picture(ops_view(Timeline(recording), steps))
    if not recording.loops:
        raise ValueError(
            f'The {view} view needs time steps, and this graph has none. Use view="ops", or '
            "compute the tensor outside no_grad with a layer, a cell, mg.scan or mg.timestep."
        )
    if view == "folded" and steps is not None:
        raise ValueError(
            'The folded view shows all steps as one. Leave out steps=, or use view="steps".'
        )
    timeline = Timeline(recording, shown_runs(recording, steps))
    return Picture(steps_view(timeline, steps, folded=view == "folded"))
