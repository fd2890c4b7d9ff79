"""Running a function's program: its loops on their backend, and the rest on NumPy."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..autograd.bundles import OUTPUT
from ..tracing.functions import Deviation
from ..tracing.ir import Var, Vars, operations_behind
from ..tracing.loops import LOOP
from .executable import Arrays
from .tape import NO_TAPE, Tape

# A tape keeps its arrays between calls, and copies inputs in and outputs out. So only small
# programs get one. These limits are in bytes: for a program's outputs, for one tape, and for all.
MAX_OUTPUTS = 1 << 20
MAX_TAPE = 1 << 23
MAX_ALL_TAPES = 1 << 26

_tape_sizes: dict[weakref.ref[_Recording], int] = {}  # the size of each live tape


class Runner:
    """Computes `outputs` from `inputs`. Threads may share it."""

    def __init__(
        self, inputs: Vars, outputs: Vars, constants: Mapping[Var, np.ndarray], immutable: int
    ) -> None:
        """The arrays of the first `immutable` inputs are never written to."""
        self.inputs, self.outputs, self.constants = inputs, outputs, constants
        self.operations, self.immutable = operations_behind(outputs, inputs), immutable
        self.used = {*outputs, *(x for var in self.operations for x in var.inputs)}
        last_uses = {x: var for var in self.operations for x in (*var.inputs, var)}
        self._freed_after: dict[Var, list[Var]] = {var: [] for var in self.operations}
        for x in last_uses.keys() - set(outputs):
            self._freed_after[last_uses[x]].append(x)
        self._tape_size: int | None = None  # None before the first run; 0 if it is to have no tape
        # The recording, while no thread uses it. A dict's `pop` takes it atomically, with no lock.
        self._idle: dict[str, _Recording] = {}

    @np.errstate(all="ignore")
    def __call__(self, arrays: Sequence[np.ndarray]) -> Arrays:
        recording = self._idle.pop("tape", None)
        if recording is None:
            return self._without_replay(arrays)
        try:
            outputs = recording.replay(arrays)
        except Deviation:
            return self.run(arrays, NO_TAPE)[0]
        self._idle["tape"] = recording
        return outputs

    def _without_replay(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """The first run measures its memory. If that is small, the second run is recorded."""
        size = self._tape_size
        if not size or size + sum(list(_tape_sizes.values())) > MAX_ALL_TAPES:
            outputs, total = self.run(arrays, NO_TAPE)
            if size is None:
                total += sum(x.nbytes for var, x in zip(self.inputs, arrays) if var in self.used)
                is_small = total <= MAX_TAPE and sum(x.nbytes for x in outputs) <= MAX_OUTPUTS
                self._tape_size = total if is_small else 0
            return outputs
        recording = _Recording(self, arrays, size)
        outputs = recording.copy_outputs()
        if recording.tape.is_recording:
            self._idle["tape"] = recording
        else:
            self._tape_size = 0
        return outputs

    def run(self, arrays: Sequence[Any], tape: Tape) -> tuple[Arrays, int]:
        """The outputs, and how many bytes were computed on the way."""
        values: dict[Var, Any] = {**self.constants, **dict(zip(self.inputs, arrays))}
        total = 0
        for var in self.operations:
            if var.primitive is LOOP:
                values[var] = var.params["call"].forward([values[x] for x in var.inputs], tape)
                total += sum([each.nbytes for each in values[var]])
            elif var.primitive is OUTPUT:
                values[var] = values[var.inputs[0]][var.params["number"]]
            else:
                tape.evaluate([var], values, {})
                total += values[var].nbytes if values[var].base is None else 0
            for x in self._freed_after[var]:
                del values[x]
        return [values[var] for var in self.outputs], total


class _Recording:
    """A tape, with the arrays that it reads its inputs from and writes its outputs to."""

    def __init__(self, runner: Runner, arrays: Sequence[np.ndarray], size: int) -> None:
        self.tape = Tape(is_recording=True)
        used = [at for at, var in enumerate(runner.inputs) if var in runner.used]
        own = {at: np.array(arrays[at]) for at in used}
        self._immutable = [(at, x) for at, x in own.items() if at < runner.immutable]
        self._others = [(at, x) for at, x in own.items() if at >= runner.immutable]
        self._last = arrays[: runner.immutable]
        self._outputs, _ = runner.run([own.get(at) for at in range(len(arrays))], self.tape)
        _tape_sizes[weakref.ref(self, _tape_sizes.pop)] = size

    def replay(self, arrays: Sequence[np.ndarray]) -> Arrays:
        last = self._last
        if not all(map(operator.is_, last, arrays)):  # Weights stay the same during inference.
            for at, own in self._immutable:
                if arrays[at] is not last[at]:
                    own[...] = arrays[at]
            self._last = arrays[: len(last)]
        for at, own in self._others:
            own[...] = arrays[at]
        for call in self.tape.calls:
            call()
        return self.copy_outputs()

    def copy_outputs(self) -> Arrays:
        """Each copy keeps its memory layout, since the rounding of a later sum depends on that."""
        return [*map(np.array, self._outputs)]
