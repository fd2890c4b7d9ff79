"""`explain_nan`: where a value or a gradient first stopped being finite."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..autograd.core import Node
from ..autograd.passive import PassiveNode
from ..autograd.tensor import Tensor
from .elements import NONE, distinct, is_move, operands
from .loops import Reading, Use
from .recording import Recording
from .timeline import Column, Timeline


class Failure(NamedTuple):
    node: Node  # the operation
    flawed: np.ndarray  # what it made: its result, or its contribution to an operand's gradient
    operand: Node | None = None  # in the backward pass, that operand


def explain_nan(loss: Tensor) -> str | None:
    """A sentence on where NaN or infinity came from, or None if both passes are finite.

    It names the first operation that made NaN or infinity from finite operands, with its module and
    its step. It looks in the forward pass, and then, if `loss` is a scalar, in the backward pass.
    If an input or a weight held the NaN from the start, it says so. A mask of -inf, or NaN in
    padding, is no fault unless it spoils the loss.

    It reads the recorded graph, so call it before or after `backward()`. No `.grad` changes.
    """
    recording = Recording(loss, "explain_nan")
    root = recording.root
    if not root.inputs and not _is_finite(root.value):
        is_unrecorded = isinstance(root, PassiveNode) and root.primitive
        cure = " Compute it outside no_grad, from a model's weights." if is_unrecorded else ""
        return f"This tensor holds {_flaw(root.value)}, and has no graph that says why.{cure}"
    if failure := _spoiling_the_result(recording) or _in_forward_pass(recording.order):
        sentence = _forward_sentence(Timeline(recording), failure)
        if _is_finite(root.value) and not _in_backward_pass(recording):
            sentence += " It reaches neither the result nor a gradient."
        return sentence
    if failure := _in_backward_pass(recording):
        node, flawed, operand = failure
        assert operand
        what = f"the gradient of {_operation_text(node)} came to {_flaw(flawed)}"
        if _is_finite(_contribution(recording, node, operand)):
            what = f"adding up finite gradients overflowed at an operand of {_operation_text(node)}"
        where, given = (
            _where_text(Timeline(recording), failure),
            _range_text(recording.gradient(node)),
        )
        return (
            f"The forward pass is finite, but in the backward pass {what}{where}"
            f"{_operands_text(node)}, and the gradient of its result was {given}."
        )
    return None


def first_failures(timeline: Timeline) -> Iterator[Column]:
    """Yield the steps that a picture must not leave out.

    They are the step at which the result was spoilt, and in each run the first step whose state is
    not finite, and the first that the backward pass gives a gradient that is not finite.
    """
    recording = timeline.recording
    if failure := _spoiling_the_result(recording):
        yield from (timeline.columns[moment] for moment in _moments(timeline, failure)[:1])
    found = []
    for loop in timeline.loops:
        states = [(t, x[t]) for t in loop.steps for x in loop.states.values() if t in x]
        values = (t for t, node in states if not _is_finite(node.value))
        shown = [(t, node) for t, node in reversed(states) if recording.shows_gradient(node)]
        gradients = (t for t, node in shown if not _is_finite(recording.gradient(node)))
        for steps in (values, gradients):
            found += [timeline.column(loop, t) for t in islice(steps, 1)]
    yield from found
    if not found and flawed_weights(recording):  # only a step's input or a weight got the NaN
        recording.focus_on(recording.order)
        if failure := _in_backward_pass(recording):
            yield from (timeline.columns[moment] for moment in _moments(timeline, failure)[:1])


def flawed_weights(recording: Recording) -> list[Node]:
    """The weights whose gradient is not finite."""
    trained = filter(recording.shows_gradient, recording.trained)
    return [node for node in trained if not _is_finite(recording.gradient(node))]


def _spoiling_the_result(recording: Recording) -> Failure | None:
    """The first operation on the trail of values, none of them finite, that leads to the root."""
    if _is_finite(recording.root.value):
        return None
    trail = {recording.root}
    for node in reversed(recording.order):
        if node in trail:
            trail.update(each for each in node.inputs if not _is_finite(each.value))
    nodes = [node for node in recording.order if node in trail and node.inputs]
    # An infinity that was put in on purpose, as a mask, is no fault until it makes a NaN.
    spoiling = (x for x in nodes if np.isnan(x.value).any() and not is_move(x))
    first = next(spoiling, next((x for x in nodes if not is_move(x)), recording.root))
    earlier = nodes[: nodes.index(first) + 1] if nodes else []
    return _in_forward_pass(earlier) or Failure(first, first.value)


def _in_forward_pass(nodes: list[Node]) -> Failure | None:
    """The first operation whose operands are finite and whose result is not."""
    for node in nodes:
        is_flawed = node.inputs and not _is_finite(node.value)
        if is_flawed and all(_is_finite(each.value) for each in node.inputs):
            return Failure(node, node.value)
    return None


def _in_backward_pass(recording: Recording) -> Failure | None:
    """The first operation that turns a finite gradient into one that is not finite.

    It looks only at the gradients that `backward` computes.
    """
    if not recording.has_gradients:
        return None
    trained = [node for node in reversed(recording.order) if node.requires_grad]
    flawed = {node for node in trained if not _is_finite(recording.gradient(node))}
    sound = [node for node in trained if node not in flawed]
    suspects = [(node, operand) for node in sound for operand in node.inputs if operand in flawed]
    for node, operand in suspects:
        contribution = _contribution(recording, node, operand)
        if not _is_finite(contribution):
            return Failure(node, contribution, operand)
    if not suspects:
        return None
    node, operand = suspects[0]  # Every contribution is finite, so their sum overflowed.
    return Failure(node, recording.gradient(operand), operand)


def _contribution(recording: Recording, node: Node, operand: Node) -> np.ndarray:
    """The part of an operand's gradient that one operation sends back."""
    uses = [Use(node, position) for position, each in enumerate(node.inputs) if each is operand]
    return recording.through(Reading(operand, tuple(uses)))


def _forward_sentence(timeline: Timeline, failure: Failure) -> str:
    node, where = failure.node, _where_text(timeline, failure)
    made = f"{_operation_text(node)} made {_flaw(node.value)}{where}"
    source = node
    while flawed := [each for each in source.inputs if not _is_finite(each.value)]:
        source = max(flawed, key=lambda each: np.isnan(each.value).any())
    if source is node:
        function = node.scope.function
        in_function = [x for x in timeline.nodes if function and x.scope.function is function]
        given = [operand for each in in_function for operand in each.inputs]
        is_masked = any(np.isneginf(x.value).all(-1).any() for x in given if x.value.ndim)
        hint = " It was given a row that is all -inf." if is_masked else ""
        return f"In the forward pass, {made}{_operands_text(node)}.{hint}"
    kind = "The weight" if source.requires_grad and source.name else "The data"
    called = repr(source.name) if source.name else f"of shape {source.value.shape}"
    return f"{kind} {called} held {_flaw(source.value)} from the start, and from it {made}."


def _operation_text(node: Node) -> str:
    assert node.primitive
    function, name = node.scope.function, node.primitive.name
    if function and not function.is_padding and function.name != "forward":
        name += f" (in {function.name})"
    return name + (f", which gives {node.name!r}," if node.name else "")


def _where_text(timeline: Timeline, failure: Failure) -> str:
    """Such as " in decoder.norm (LayerNorm) at step 3"."""
    node, loops, words = failure.node, timeline.recording.loops, ""
    if modules := node.scope.modules:
        path = ".".join(call.attribute for call in modules if call.attribute)
        words = f" in {path} ({modules[-1].name})" if path else f" in {modules[-1].name}"
    steps = [(loop, loop.step_of[node]) for loop in loops if node in loop.step_of]
    for loop, step in steps or [timeline.moments[each] for each in _moments(timeline, failure)[:1]]:
        words += f" at step {step}" + (f" of {loop.name!r}" if len(loops) > 1 else "")
    return words


def _moments(timeline: Timeline, failure: Failure) -> list[int]:
    """The moments of the elements that are not finite."""
    node, flawed, operand = failure
    when = timeline.when(node if isinstance(timeline.when(node), int) else operand or node)
    return distinct(when if isinstance(when, int) else np.where(np.isfinite(flawed), NONE, when))


def _range_text(value: np.ndarray) -> str:
    low, high = (f"{each:.4g}" for each in (value.min(), value.max()))
    return low if low == high else f"from {low} to {high}"


def _operands_text(node: Node) -> str:
    """A clause that gives the value or the range of up to three operands."""
    ranges = [_range_text(each.value) for each in operands(node) if each.value.size]
    *others, last = ranges[:3] or ["empty"]
    if others:
        return f"; its operands were {', '.join(others)} and {last}"
    return f"; its operand was {last}"


def _is_finite(value: np.ndarray) -> bool:
    return value.dtype.kind != "f" or bool(np.isfinite(value).all())


def _flaw(value: np.ndarray) -> str:
    return "NaN" if np.isnan(value).any() else "infinity"
