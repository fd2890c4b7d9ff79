"""Running a program's loops over a sequence: forward, and then backward.

A run that would save more than 128 MB is checkpointed. It saves only the state at the start of each
segment of about √T steps, and the backward pass runs each segment again. That costs one more
forward pass, and gives exactly the same gradients.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..tracing.ir import Var
from ..tracing.sizes import Sizes, resolved
from .derive import Positions, having_gradients
from .executable import Arguments, Arrays, Executable
from .program import Program

SAVING_LIMIT = 1 << 27  # A run that would save more bytes is split into segments.
SEGMENT_BYTES = 1 << 22  # A segment is long enough to save at least this many bytes.


def segments(program: Program, steps: int, sizes: Sizes) -> range:
    """The step at which each segment starts."""
    size = 0
    for shape, dtype in program.extra_saved:
        size += math.prod(resolved(shape, sizes)) * dtype.itemsize
    if size * steps <= SAVING_LIMIT:
        return range(0, steps, steps)
    return range(0, steps, max(math.isqrt(steps), SEGMENT_BYTES // size))


def forward(program: Program, call: Arguments) -> Arrays:
    """The stacked outputs, then the last state, and then what `backward` needs."""
    count, starts = len(program.step.stacked), segments(program, call.steps, call.sizes)
    if len(starts) == 1:
        stacked, last, _ = program.forward.run(call.whole())
        return stacked[:count] + last + stacked[count:]
    call.tape.give_up()
    outputs, states = _in_segments(program.forward, call, starts, slice(count))
    return outputs + states.pop() + [np.stack(each) for each in zip(*states)]


def states(program: Program, call: Arguments) -> Arrays:
    """The state before each step, from running the forward loop again.

    The loop has the program's own backend and segments, because a chaotic recurrence repeats only
    if the rounding is exactly the same.
    """
    wanted = slice(len(program.step.stacked + program.saved), None)
    starts = segments(program, call.steps, call.sizes)
    return _in_segments(program.keeping_states, call, starts, wanted)[0]


def _in_segments(
    loop: Executable, call: Arguments, starts: range, wanted: slice
) -> tuple[Arrays, list[Arrays]]:
    """Run a loop segment by segment.

    Return the `wanted` stacked outputs, and the state before each segment and after the last.
    """
    pieces, states = [], [call.state]
    for start in starts:
        stacked, state, _ = loop.run(
            call.between(start, min(start + starts.step, call.steps), states[-1])
        )
        pieces.append(stacked[wanted])
        states.append(state)
        del stacked  # so that the next segment can have its memory
    return _joined(pieces, call.reverse), states


def _joined(pieces: list[Arrays], reverse: bool) -> Arrays:
    in_order = pieces[::-1] if reverse else pieces
    return [np.concatenate(each) if len(each) > 1 else each[0] for each in zip(*in_order)]


def backward(
    program: Program, call: Arguments, kept: Arrays, grads: list[Any]
) -> dict[Var, np.ndarray]:
    """The gradient of each input that gets one, given those of the outputs and the last state.

    `kept` is what `forward` saved. Some of the `grads` are None, so a state may have no gradient
    for the last few steps. The fast way is to put zeros in their place, and run a single loop. But
    zero times infinity is NaN. So if the result is not finite, the pass runs again, with a loop for
    each phase (see `Flow`) and without skipping padding.
    """
    step, count = program.step, len(program.step.stacked)
    ys, live = having_gradients(grads, count)
    state = [
        grads[count + n] if n in live else np.zeros_like(call.state[n]) for n in program.floats
    ]
    given = call._replace(
        sequences=[grads[n] for n in sorted(ys)], state=state, reverse=not call.reverse, draws=None
    )
    phases, reached = program.flow.follow(ys, live, call.steps)
    inputs = program.wanted + [step.state[number] for number in program.floats]

    def run(phases: list[tuple[Positions, int]], skips: bool) -> dict[Var, np.ndarray]:
        saved = _saved(program, call._replace(skips=skips), kept, again=skips != call.skips)
        found = _run_backward(program, saved, given._replace(skips=skips), ys, phases)
        return {var: grad for var, grad in zip(inputs, found) if var in reached}

    all_states = program.all_gradients[1]
    single_loop = [(all_states, call.steps)]
    if phases != single_loop or call.skips:
        found = run(single_loop, call.skips and program.backward(ys, all_states).can_skip)
        if call.tape.decide(_are_finite, *found.values()):
            return found
        call.tape.give_up()
    return run(phases, skips=False)


def _saved(
    program: Program, call: Arguments, kept: Arrays, again: bool
) -> Iterator[tuple[int, Arrays]]:
    """The length and the saved values of each segment, from the last to the first.

    With `again`, the forward loop is run anew, since the one that saved `kept` skipped padded rows.
    """
    starts, count = segments(program, call.steps, call.sizes), len(program.step.stacked)
    if len(starts) == 1:
        yield call.steps, program.forward.run(call.whole()).stacked[count:] if again else kept
        return
    call.tape.give_up()
    for number, start in reversed(list(enumerate(starts))):
        stop, state = min(start + starts.step, call.steps), [x[number, ...] for x in kept]
        part = call.between(start, stop, state)
        yield part.steps, program.forward.run(part).stacked[count:]


def _run_backward(
    program: Program,
    saved: Iterator[tuple[int, Arrays]],
    given: Arguments,
    ys: Positions,
    phases: list[tuple[Positions, int]],
) -> Arrays:
    """The backward loop's stacked outputs, its sums and its last state."""
    state, sums, pieces = given.state, Arrays(), list[Arrays]()
    phases, done = list(phases), 0
    for length, values in saved:
        segment = given.between(done, done + length, state)
        segment, start = segment._replace(sequences=values + segment.sequences), 0
        # A segment may span several phases, and a phase several segments.
        while start < length:
            live, count = phases.pop(0)
            stop = min(start + count, length)
            if stop < start + count:
                phases.insert(0, (live, start + count - stop))
            loop = program.backward(ys, live)
            stacked, state, summed = loop.run(segment.between(start, stop, state))
            sums = [a + b for a, b in zip(sums, summed)] if pieces else summed
            pieces.append(stacked)
            start = stop
        done += length
        del values, segment  # so that the next segment can have their memory
    return _joined(pieces, given.reverse) + sums + state


def _are_finite(*arrays: np.ndarray) -> bool:
    """Test the sums of squares, which is quickest. An overflow only causes a needless slow pass."""
    flat = [array.ravel("K") for array in arrays]
    return all(map(math.isfinite, map(np.vdot, flat, flat)))
