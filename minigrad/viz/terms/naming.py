"""The leaves of a formula: a variable's symbol, with its step and its slices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .counting import Counting, spaced
from .frames import Frame
from .indices import Subscript
from .symbols import Text
from .terms import During, Position, Symbol, Variable

CONDITION, SUM, PRODUCT, DOT, ATOM = range(5)  # how strongly a piece of a formula binds
Written = tuple[str, int]  # some text, and how strongly it binds


@dataclass
class Naming:
    """Writes the leaves of a formula. `Notation` adds the terms that have parts."""

    style: Text = field(default_factory=Text)
    counting: Counting = field(default_factory=Counting)
    says_init: bool = False  # an initial state is h_init, as in pictures, rather than h_{−1}
    window: str = ""  # the steps t that the error of step s reaches, in a truncated sum
    batch_letter: str = "n"  # counts the sequences of the batch

    def name(self, variable: Variable, step: int | str | None = "t") -> str:
        """Write a variable's symbol at a step, or without a step if `step` is None."""
        style, own = self.style, variable.of if variable.kind == "gradient" else variable
        if not own or not own.name:
            return style.sign("…")
        if isinstance(step, int):
            is_initial = self.says_init and own.has_one_start and step not in own.pieces
            step = "init" if is_initial else self.counting.step(step)
        base, tag, layer = own.name
        written = style.word(base)
        lowered = [style.word(tag)] if tag else []
        lowered += [self.signs(step)] if step and own.is_timed else []
        written = style.lowered(written, ",".join(lowered)) if lowered else written
        written = style.raised(written, f"({style.word(layer)})") if layer else written
        if own is variable:
            return written
        if own.kind == "weight":
            return self.signs("∂L/∂") + written
        delta = style.sign("δ")
        return (style.raised(delta, "(s)") if variable.is_per_loss else delta) + written

    def signs(self, text: str) -> str:
        """Write text sign by sign. It must not hold a user's names, which need `style.word`."""
        return "".join(each if each == " " else self.style.sign(each) for each in text)

    def _position(self, term: Position, frame: Frame) -> Written:
        written = self.counting.subscript(term.subscripts[0], frame.letters, term.is_step)
        return self.signs(written), SUM

    def _during(self, term: During, frame: Frame) -> Written:
        steps = self.signs(f"t = {spaced(self.counting.steps(term.steps))}")
        return self.style.brackets(steps, "⟦⟧"), ATOM

    def _symbol(self, term: Symbol, frame: Frame) -> Written:
        step, axes, shape = term.step, term.axes, term.variable.shape
        when: int | str = step.start
        if stacked := [index for index in step.indices if index in frame.axes]:
            (index,) = stacked  # The steps are the rows of a matrix: h_{0…3}.
            ends = (step.substituted({index: Subscript(index.positions[at])}) for at in (0, -1))
            when = "…".join(self.counting.subscript(end, frame.letters, True) for end in ends)
            axes, shape = (Subscript.of(index), *axes), (index.size, *shape)
        elif step.strides:
            when = self.counting.subscript(step, frame.letters, True)
        return self._element(self.name(term.variable, when), axes, shape, frame), ATOM

    def _element(
        self, array: str, subscripts: Sequence[Subscript], shape: Sequence[int], frame: Frame
    ) -> str:
        """An array with the slices that its subscripts make, transposed if the frame needs it."""
        keys = [
            self._key(subscript, size, frame)
            for subscript, size in zip(subscripts, shape)
            if not frame.batch or subscript.plain(size) != frame.batch
        ]
        while keys[-1:] == [":"]:
            keys.pop()
        array += f"[{', '.join(keys)}]" if keys else ""
        order = [index for each in subscripts for index in each.indices if index in frame.axes]
        return array if order == frame.axes else self.style.raised(array, "T")

    def _key(self, subscript: Subscript, size: int, frame: Frame) -> str:
        """Write one subscript as an index or a slice, such as k, 0:4 or a lone colon."""

        def at(position: Subscript) -> str:
            written = self.counting.subscript(position, frame.letters, False)
            return written.replace("−", self.style.minus)

        if not subscript.strides or subscript.indices[-1] not in frame.axes:
            return at(subscript)
        if subscript.plain(size):
            return ":"
        first, stop, stride = subscript.as_slice(subscript.indices[-1])
        key = f"{at(first)}:{at(stop) if stop else ''}"
        return key if stride == 1 else f"{key}:{stride}".replace("-", self.style.minus)
