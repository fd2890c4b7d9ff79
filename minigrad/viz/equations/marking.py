"""Marking a reader's own numbers against those of the equations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ...autograd import ops
from ...autograd.tensor import Tensor
from ...files import printable
from ..terms.algebra import add, apply, summands, tidy
from ..terms.notation import Notation
from ..terms.terms import Line, Symbol, Term
from .values import Values
from .wording import as_written

# Rounding at every operation may move a line this many times as far as rounding its data does.
DRIFTS = 30


@dataclass(frozen=True)
class Report:
    """The result of `check`: true if all agree. Printed, it says where they first differ."""

    is_right: bool
    text: str

    def __bool__(self) -> bool:
        return self.is_right

    def __repr__(self) -> str:
        return printable(self.text)


class Marking:
    def __init__(self, values: Values, notation: Notation, atol: float, rtol: float) -> None:
        self.values, self.program, self.notation = values, values.program, notation
        self.atol, self.rtol = atol, rtol

    def report(self, arrays: Mapping[str, Any]) -> Report:
        right, program = self.values.arrays, self.program
        unknown = [name for name in arrays if name not in right]
        if unknown or not arrays:
            problem = f"There is no {unknown[0]!r} here" if unknown else "There is nothing to check"
            raise ValueError(f"{problem}. Give arrays by these names: {', '.join(right)}.")
        if "L" in arrays and right["L"].size > 1 and _is_one_number(arrays["L"]):
            arrays = {"loss" if name == "L" else name: each for name, each in arrays.items()}
        yours = {name: self._as_array(name, array) for name, array in arrays.items()}
        root = program.derivation.timeline.recording.root
        is_float32 = any(x.dtype == np.float32 for x in (root.value, *yours.values()))
        for name in filter(yours.__contains__, right):
            if yours[name].squeeze().shape != right[name].squeeze().shape:
                return Report(False, self._wrong_shape(name, yours[name]))
            yours[name] = yours[name].reshape(right[name].shape)
        yours = self._blocks(yours) | yours

        for name in map(program.name, [*program.given, *program.blocks]):
            if name in yours and not self._agree(yours[name], right[name]):
                both = _both(yours[name], right[name])
                return Report(False, f"{name} is given, and yours is another.\n{both}")
        for line, step in program.derivation.work():
            name, at = program.key(line.variable), step if line.variable.is_timed else ...
            is_marked = name in yours and not line.is_start
            if not is_marked or self._agree(yours[name][at], right[name][at]):
                continue
            # A long recurrence magnifies rounding, which is not the reader's mistake.
            drift = np.max(self.values.drift[name][at]) if is_float32 else 0
            if not self._agree(yours[name][at], right[name][at], DRIFTS * drift):
                return Report(False, self._mistake(line, step, yours))
        return Report(True, " ".join([f"All agree: {', '.join(arrays)}.", *self._vanished(arrays)]))

    def _vanished(self, names: Iterable[str]) -> Iterator[str]:
        """Warn of numbers below `atol`, which agree with anything as small, even with 0."""
        for name in filter(self.program.results.__contains__, names):
            array = np.abs(self.values.arrays[name])
            rows = array if self.program.results[name].is_timed else [array]
            if any(0 < np.max(each) < self.atol for each in rows):
                yield f"At some steps {name} is below atol; pass a smaller one to mark those too."
                return

    def _as_array(self, name: str, array: Any) -> np.ndarray:
        """Convert an array, a list or a dict by step. A dict may hold the initial state too."""
        variable, right = self.program.results.get(name), self.values.arrays[name]
        steps = list(variable.steps) if variable and variable.is_timed else []
        if isinstance(array, Mapping):
            shifts = (self.notation.counting.start, 0, 1) if steps else ()
            keys = ([t + shift for t in steps] for shift in shifts)
            others = sorted(t for t in array if t >= 0)
            array = [array[t] for t in next((x for x in keys if array.keys() >= {*x}), others)]
        found = _as_numbers(name, array)
        if steps and len(steps) < len(right) and found.size == right[steps].size:
            whole = right.astype(found.dtype)  # Only the steps that exist were given.
            whole[steps] = found.reshape(right[steps].shape)
            return whole
        return found

    def _agree(self, yours: np.ndarray, right: np.ndarray, slack: float = 0) -> bool:
        exists = ~np.isnan(right)  # At a step that a value lacks, anything will do.
        largest = np.abs(right[exists]).max(initial=0)
        tolerance = self.atol + self.rtol * largest + slack
        return bool((np.abs(yours - right)[exists] <= tolerance).all())

    def _blocks(self, yours: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The gradient of a packed weight is marked gate by gate, as its equations are written."""
        name, found = self.program.name, {}
        for block, whole in self.program.blocks.items():
            gradient = self.program.derivation.gradients.get(block)
            if gradient and (array := yours.get(f"d{name(whole)}")) is not None:
                found[name(gradient)] = self.values.array(gradient, block.piece.of(array))
        return found

    def _wrong_shape(self, name: str, yours: np.ndarray) -> str:
        right, variable = self.values.arrays[name], self.program.results.get(name)
        hint = ""
        if variable and variable.is_timed:
            has_one_more = yours.shape[:1] == (len(right) + 1,)
            hint = (
                " Leave out the step outside the sequence." if has_one_more else " Time is first."
            )
        elif yours.squeeze().T.shape == right.squeeze().shape:
            hint = " Is it transposed?"
        return (
            f"{name} should have the shape {right.shape}, axes of size 1 aside; "
            f"yours has {yours.shape}.{hint}"
        )

    def _mistake(self, line: Line, step: int, arrays: dict[str, np.ndarray]) -> str:
        variable, key, start = line.variable, self.program.key, self.notation.counting.start
        name, at = key(variable), step if variable.is_timed else ...
        yours, right = arrays[name][at], self.values.arrays[name][at]
        where = f" at step {step + start}" if variable.is_timed else ""
        where += f", in {name}[{step}]" if where and start else ""
        parts = [f"{name} first differs{where}.", self._written(line, None)]
        if variable.is_per_loss:
            parts.append(f"  {name} is the sum of that over all s.")
        elif variable.is_timed:
            parts.append(self._written(line, step))
        parts.append(_both(yours, right))

        unseen = [x for x in map(key, line.term.variables) if x in self.program.results]
        unseen = [each for each in unseen if each not in arrays]
        if slip := self._usual_slip(line, step, yours) or self._other_form(yours, right):
            parts.append(slip)
        elif unseen:
            parts.append(
                f"The slip may lie further back. Pass {', '.join(unseen)} too, to find it."
            )
        else:
            parts.append("All that this line reads is right, so the slip is in the line itself.")
        return "\n".join(parts)

    def _written(self, line: Line, step: int | None) -> str:
        notation = self.notation
        if step is not None:
            notation = replace(notation, counting=notation.counting._replace(length=None))
        return "  " + " = ".join(notation.sides(as_written(line, step), step))

    def _usual_slip(self, line: Line, step: int, yours: np.ndarray) -> str | None:
        """Look for a common mistake in the line that gives exactly the reader's numbers."""
        line = as_written(line, step)
        if any(each.is_per_loss for each in (line.variable, *line.term.variables)):
            return None
        for term in _slips(line.term):
            try:
                value = self.values.of(term, line, step).reshape(yours.shape)
            except (KeyError, IndexError):
                continue
            if np.isfinite(value).all() and self._agree(yours, value):
                written = self._written(replace(line, term=term), step)
                return f"Your numbers are those of\n{written}"
        return None

    def _other_form(self, yours: np.ndarray, right: np.ndarray) -> str | None:
        """Say so if the reader's numbers are the right ones transposed or times a factor."""
        yours, right = yours.squeeze(), right.squeeze()
        if yours.T.shape == right.shape and self._agree(yours.T, right):
            return "Yours is the transpose of the right one."
        with np.errstate(all="ignore"):
            ratio = float((yours * right).sum() / (right**2).sum())
        if not 1e-9 < abs(ratio) < 1e9:
            return None
        factor = Fraction(round(ratio)) if abs(ratio) >= 1 else Fraction(1, round(1 / ratio))
        if not self._agree(yours / float(factor), right):
            return None
        cause = "a sign" if factor == -1 else "a mean for a sum, or a factor in the loss"
        return f"Yours is {factor} times the right one. Look for {cause}."


def _is_one_number(value: Any) -> bool:
    return isinstance(value, float) or getattr(value, "size", None) == 1


def _as_numbers(name: str, array: Any) -> np.ndarray:
    """An array of float64, unless the reader's own is of float32."""
    if isinstance(array, list | tuple):
        array = [each.numpy() if isinstance(each, Tensor) else each for each in array]
    try:
        if array is not None:
            found = np.array(array.numpy() if isinstance(array, Tensor) else array)
            return found if found.dtype == np.float32 else found.astype(float)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be an array of numbers, with one shape at all its steps.")


def _both(yours: np.ndarray, right: np.ndarray) -> str:
    """Show both arrays if they are small, and otherwise the element that differs most."""
    yours, right, where = yours.squeeze(), right.squeeze(), ""
    if right.size > 6:
        worst = np.unravel_index(np.argmax(np.abs(yours - right)), right.shape)
        yours, right, where = yours[worst], right[worst], f", at {list(map(int, worst))}"

    def written(array: np.ndarray) -> str:
        return f"[{', '.join(map(written, array))}]" if array.ndim else f"{array:.6g}"

    return f"  yours: {written(yours)}{where}\n  right: {written(right)}"


def _slips(term: Term) -> Iterator[Term]:
    """Yield the term with one mistake: a part left out, or one symbol miswritten throughout."""
    parts = summands(term)
    if len(parts) > 1:
        yield from (add(*parts[:number], *parts[number + 1 :]) for number in range(len(parts)))
        yield add(*(part for part in parts if not any(x.step.start for x in part.symbols())))
    for symbol in {(each.variable, each.step.start): each for each in term.symbols()}.values():
        variable, changes = symbol.variable, list[Callable[[Symbol], Term]]()
        if len(variable.shape) == 2 and variable.shape[0] == variable.shape[1]:
            changes.append(lambda x: replace(x, subscripts=(x.step, *reversed(x.axes))))
        if variable.is_timed:
            changes.append(lambda x: replace(x, subscripts=(x.step.scaled(1, 1), *x.axes)))
            changes.append(lambda x: replace(x, subscripts=(x.step.scaled(1, -1), *x.axes)))
        if variable.kind in ("value", "state"):  # as in tanh′ = 1 − tanh(h)², for 1 − h²
            changes += [lambda x: apply(ops.tanh, x), lambda x: apply(ops.sigmoid, x)]
        yield from (_miswritten(term, symbol, change) for change in changes)


def _miswritten(term: Term, symbol: Symbol, change: Callable[[Symbol], Term]) -> Term:
    def changed(other: Symbol) -> Term:
        is_same = other.variable is symbol.variable and other.step.start == symbol.step.start
        return change(other) if is_same else other

    return tidy(term.with_symbols(changed))
