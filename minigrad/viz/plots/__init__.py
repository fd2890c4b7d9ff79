"""Matplotlib figures of a run's history. Matplotlib is imported only when one is made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...autograd.tensor import Tensor
from ...runs.abridged import for_history
from ...runs.arrays import RunArrays
from .gates import gates
from .gradients import contributions, gradients
from .text import coloured_text
from .triangle import triangle

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def history(loss: Tensor) -> list[RunHistory]:
    """One `RunHistory` for each run through time behind `loss`, in forward order.

    A tensor that is not a scalar gives values but no gradients. No `.grad` changes.
    """
    recording = for_history(loss)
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

    def plot_contributions(
        self, parameter: Tensor, ax: Axes | None = None, *, by_loss: bool = False
    ) -> Figure:
        """Each step's share of a weight's gradient: signed for up to 4 elements, else its norm.

        `by_loss` draws the norms of the double sum's terms: the loss's step against the use's.
        """
        if by_loss:
            return triangle(self, parameter, self._rows_by_loss(parameter, copies=1), ax)
        return contributions(self, parameter, ax)

    def plot_text(
        self, tokens: Sequence[str], name: str, unit: int | None = None, row: int = 0
    ) -> Figure:
        """The characters or words that one row of the batch read, one for each step, in colour.

        The colour is the value of one `unit` of `name`, or else the norm of its gradient.
        """
        return coloured_text(self, tokens, name, unit, row)
