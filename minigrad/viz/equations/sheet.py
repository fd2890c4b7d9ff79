"""`equations`: a model's forward pass and its backpropagation through time, on one page."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ...autograd.tensor import Tensor
from ...files import printable
from ...nn.cell import Cell
from ...nn.recurrent import Recurrent
from ...runs.recording import Recording
from ...runs.timeline import Timeline
from ..terms.symbols import Latex, Text, without_accents
from ..terms.terms import Unwritable
from .derivation import Derivation
from .marking import Marking, Report
from .notes import Formula, notes
from .program import Program
from .sample import CURE, sample_of
from .values import Values
from .wording import Wording


def equations(
    model: Tensor | Cell | Recurrent[Any],
    *,
    truncate: int | None = None,
    rows: bool = False,
    start: int = 0,
) -> Equations:
    """Derive a model's forward pass and its backpropagation through time, as `Equations`.

    `model` is a loss, a cell or a recurrent layer. A loss gives the equations of the whole model
    that computed it, with their numbers. A cell gives those of one step, in which e_t is the
    gradient that its output gets from outside. A layer gives those of its first cell.

    With `truncate=τ`, which needs a loss, each step's error goes back τ steps and no further.
    `rows=True` writes vectors as rows, and `start=1` counts steps from 1.

    A cell is derived as it runs after `eval()`, so without dropout. It must do the same at every
    step, and must not read a tensor's values, as `.item()` or an `if` on a tensor does. A model
    with over 3,000 different operations is refused, and so is an operation that has no notation,
    such as `cumsum`. Each refusal is a `ValueError` that gives its cause.
    """
    _check_options(model, truncate, start)
    if isinstance(model, Tensor):
        if model.size != 1 or model.dtype.kind != "f" or not model.node.inputs:
            raise ValueError(
                "equations takes a loss: one float that was computed outside no_grad. Got a "
                f"{model.dtype} Tensor of shape {model.shape}"
                f"{'' if model.node.inputs else ' that has no graph'}."
            )
        sample, timeline = None, Timeline(Recording(model, "equations"))
    else:
        sample = sample_of(model.cells[0] if isinstance(model, Recurrent) else model)
        timeline = sample.timeline
    try:
        derivation = Derivation(timeline, truncate, sample)
    except Unwritable as reason:
        raise Unwritable(
            f"{sample.title if sample else 'This model'} has no equations, since {reason}. Write "
            "it with elementwise operations, products, sums, slices and concatenations, or see it "
            "with mg.draw."
        ) from None
    if sample and not derivation.steps_are_alike:
        raise Unwritable(
            "A cell with equations must do the same at every step, but this one may keep a counter "
            f"or draw random numbers. Pass what changes as an input or a state. {CURE}"
        )
    return Equations(derivation, bool(rows), start)


def _check_options(model: object, truncate: int | None, start: int) -> None:
    if not isinstance(model, Tensor | Cell | Recurrent):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"equations takes a loss, a cell or a recurrent layer, such as nn.LSTMCell(3, 8); got "
            f"{got}. For a whole model, run it and pass its loss."
        )
    if start not in (0, 1):
        raise ValueError(f"start= is the number of the first step, 0 or 1; got {start!r}.")
    if truncate is None:
        return
    if isinstance(truncate, bool) or not isinstance(truncate, int | np.integer) or truncate < 0:
        raise ValueError(f"truncate= is a number of steps, 0 or more; got {truncate!r}.")
    if not isinstance(model, Tensor):
        raise ValueError("truncate= needs each step's error. Run the model, and pass its loss.")


class Equations:
    """The forward and backward equations of a model, as `mg.equations` returns them.

    `print` shows them as plain text, and a notebook shows them typeset. `latex` is the same for a
    document, and `code` is a NumPy function that computes them. For a loss, `values` has the
    numbers of every line, and `check` compares your own numbers with those.
    """

    def __init__(self, derivation: Derivation, rows: bool, start: int) -> None:
        self._program = Program(derivation, rows)
        self._text = Wording(derivation, Text(), rows, start)
        self._latex = Wording(derivation, Latex(), rows, start)

    @property
    def code(self) -> str:
        """Python source that needs only NumPy, and defines the function `bptt`.

        For a cell, `bptt(parameters, xs, state, output_grads)` returns the gradient of each
        parameter, by name, for one sequence. `parameters` is the cell's `state_dict()` as arrays,
        `xs` has the shape (T, inputs), `state` is a tuple of arrays to start from, and
        `output_grads[t]` is the derivative of the loss by the output at step t. A learnt initial
        state has no entry in the result, and the values of buffers are written into the code.

        For a loss, `bptt(given)` returns the numbers of each line, by name; a value that has steps
        is a dict by step. `given` holds the weights and the data by name, as `values` does.
        """
        return self._program.source()

    @property
    def values(self) -> dict[str, np.ndarray]:
        """A copy of the numbers of each line, and of the weights and data, by their names in
        `code`.

        A gradient's name starts with d, as in `dh` and `dW`. Time is an array's first axis. It
        raises a `ValueError` for a cell, and for a run with padding or resets.
        """
        return {name: array.copy() for name, array in self._values.arrays.items()}

    @cached_property
    def _values(self) -> Values:
        return Values(self._program)

    def check(self, *, atol: float = 1e-6, rtol: float = 1e-4, **arrays: Any) -> Report:
        """Mark your own numbers, given by their names in `values`, as in `check(h=…, dW=…)`.

        The report is true if all agree. Printed, it shows the first line and step that differ.
        Two numbers agree if they differ by at most `atol`, plus `rtol` times the largest number of
        that line and step. In float32, the rounding that a long recurrence magnifies is forgiven
        too. Arrays through time may also be lists, or dicts by step.
        """
        return Marking(self._values, self._text.notation, atol, rtol).report(arrays)

    @property
    def latex(self) -> str:
        """An `align*` environment and then its notes, for a document that uses amsmath.

        Greek letters and accents, as in ŷ and h̃, work with pdflatex. Names in other scripts are
        put in `\\text`, and need an engine and a font that have them.
        """
        rows = " \\\\\n".join(self._latex_rows())
        table = f"{{\\allowdisplaybreaks\n\\begin{{align*}}\n{rows}\n\\end{{align*}}}}%"
        sentences = (
            "".join(f"${part}$" if isinstance(part, Formula) else part for part in note)
            for note in notes(self._latex)
        )
        return "\n".join([table, *sentences])

    def _repr_latex_(self) -> str:
        sentences = (
            "&" + "".join(x if isinstance(x, Formula) else rf"\text{{{x}}}" for x in note)
            for note in notes(self._latex)
        )
        rows = " \\\\\n".join([*self._latex_rows(), *sentences])
        return f"$$\\begin{{aligned}}\n{rows}\n\\end{{aligned}}$$"

    def __repr__(self) -> str:
        parts = [Text().word(self._text.title)]
        for words, steps, rows in self._text.paragraphs():
            widths, lines = [len(without_accents(row.left[0])) for row in rows], [words + steps]
            for ((first, *others), sign, right, own_steps), width in zip(rows, widths):
                left = " = ".join([first + " " * (max(widths) - width), *others])
                condition = f",  for {own_steps}" if own_steps else ""
                lines.append(f"  {left} {sign} {' '.join(right)}{condition}")
            parts.append("\n".join(lines))
        parts.append("\n".join("".join(note) for note in notes(self._text)))
        return printable("\n\n".join(filter(None, parts)))

    def _latex_rows(self) -> list[str]:
        found = []
        for (words, steps, rows), plain in zip(self._latex.paragraphs(), self._text.paragraphs()):
            found.append(rf"&\textbf{{{words}}} {steps}")
            # An LSTM has so many weights that they fit on its page only two to a row.
            is_paired = not steps and len(rows) > 3 and all(row.is_short for row in plain.rows)
            for number, ((first, *others), sign, right, own_steps) in enumerate(rows):
                rest = "".join(f"= {each} " for each in others) + f"{sign} "
                rest += " \\\\\n&\\quad ".join(right) + (own_steps and rf", \quad {own_steps}")
                if is_paired and number % 2:
                    found[-1] += rf", \qquad {first} {rest}"
                else:
                    found.append(f"{first} &{rest}")
        return found
