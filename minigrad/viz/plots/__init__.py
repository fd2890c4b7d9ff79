"""`history`, and the Matplotlib figures of its runs. Matplotlib is imported only for a figure.

Start with `RunHistory` below. Its arrays come from runs/arrays.py, and its plots are drawn by
gradients.py, gates.py, text.py and triangle.py, with the help of common.py.
"""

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
    """The states, gates and gradients behind `loss`, as one `RunHistory` for each run.

    The runs are in the order in which they began. A tensor that is not a scalar gives values but no
    gradients. No `.grad` changes. A run is one pass along a sequence:

    - A layer makes one for each of its layers and directions, and `mg.scan` makes one.
    - In a plain loop, a call of a cell or a layer continues a run if it is given just the state
      that its last call gave. The calls of a bidirectional layer do not continue each other.
      A cell that is called once, or inside a scan or another cell, is no run of its own.
    - A loop whose body is under `with mg.timestep(t):` makes one. `t` may count up or down, and a
      new run starts where it repeats or turns round. Around cells, the marks only number the
      cells' steps and add the loop's other named tensors to their runs.

    The states of such a marked loop are the float tensors that a later step reads, without running
    totals such as a loss. Nameless ones are called "h", or "state0", "state1" and so on. Its inputs
    are what each step has to itself and computes the states from.

    A compiled run of over 32 steps is read from compiled loops, which is far quicker than building
    the explicit graph. That graph is still built if there is

    - a run that is not compiled, a run inside another, or calls that continue one run;
    - a gradient that was taken through a run with `create_graph=True`;
    - a compiled step that has no state, or whose first steps ran as written;
    - a state or a named tensor that the step computes from weights alone; or
    - a state, or one of two tensors of one name, that reaches the loss only at some steps.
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
    """One run's states, gates and gradients as NumPy arrays through time, and plots of them.

    Arrays have time first, even with `batch_first`, and steps count from 0. They are indexed by
    position in the input, in both directions; but the unmarked calls of a cell are in the order of
    the calls. An unbatched layer or cell has a batch of 1, and a loop's own tensors keep their
    shapes. The graph holds only what the loss was computed from: a step that is not in it has the
    value NaN and the gradient 0.

    name         That of the attribute that holds the layer or cell, or else of its kind. Runs of
                 one name get letters, as in "GRU A".
    reverse      Whether it ran from the last position to the first.
    state_names  The names in `values` that are states.
    steps        The steps that are in the graph.
    batch_axis   The axis of the batch in one step's arrays: 0; or 1 if the weights multiply from
                 the left, as in `W @ h`; or None for plain vectors.
    real         With `lengths` or a `mask`, a (time, batch) array that is False for padding.
    lengths      Each row's number of real steps. Without padding, this and `real` are None.

    Each plot needs Matplotlib, and returns its figure.
    """

    def plot_gradients(
        self, *names: str, ax: Axes | None = None, label: str | None = None
    ) -> Figure:
        """Plot gradient norms against time on a log axis; by default, those of the states.

        Norms of 0, infinity and NaN are marks on the edges. Pass one `ax` to several runs to
        compare them. `label` replaces the run's name in the legend.
        """
        return gradients(self, names, ax, label)

    def plot_gates(self, *names: str, row: int = 0, ax: Axes | None = None) -> Figure:
        """Plot a heat map of each name's values, unit by step, for one `row` of the batch.

        By default it plots the named tensors that are not states. Padding and NaN are grey. An `ax`
        holds one heat map, so it needs a single name.
        """
        return gates(self, names, row, ax)

    def plot_contributions(
        self, parameter: Tensor, ax: Axes | None = None, *, by_loss: bool = False
    ) -> Figure:
        """Plot each step's contribution to a weight's gradient; see `contributions`.

        A weight of up to four elements has a signed bar for each, and a larger one has its norm.
        The axis is logarithmic if the bars span more than two powers of ten. `by_loss` plots the
        norms of the double sum's terms instead: the step of the loss against the step of the use.
        """
        if by_loss:
            return triangle(self, parameter, self._rows_by_loss(parameter, copies=1), ax)
        return contributions(self, parameter, ax)

    def plot_text(
        self, tokens: Sequence[str], name: str, unit: int | None = None, row: int = 0
    ) -> Figure:
        """Plot what one `row` of the batch read as running text, with each token coloured.

        `tokens` is a string or a list of words, with one token for each step; padding may be left
        out. The colour is the value of one `unit` of the tensor `name`, or without a unit, the norm
        of that tensor's gradient. A newline is shown as ↵, and text runs from left to right.
        """
        return coloured_text(self, tokens, name, unit, row)
