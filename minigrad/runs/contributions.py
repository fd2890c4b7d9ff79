"""A shared weight's gradient as a sum over its uses, and as a double sum over errors and uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.core import Gradients, Node, pull_back, reaching, sweep
from ..autograd.tensor import Tensor
from ..autograd.versions import owner
from .elements import Labels, distinct, is_padding, kept_axes
from .loops import Loop
from .recording import Recording
from .timeline import Timeline

# The double sum takes a reverse sweep for each step, and has a term for each pair of steps.
MAX_STEPS = 300
MAX_BYTES = 1 << 30


def refuse_too_many_terms(parameter: Tensor, steps: int, rows: int) -> None:
    """Raise if the double sum would take too long, or `rows` of its rows too much memory."""
    if steps > MAX_STEPS:
        raise ValueError(
            f"by_loss=True takes time quadratic in the number of steps, so it stops at {MAX_STEPS};"
            f" this run has {steps:,}. Run a shorter sequence, or leave by_loss out."
        )
    nbytes = rows * steps * parameter.size * parameter.dtype.itemsize
    if nbytes > MAX_BYTES:
        raise ValueError(
            f"by_loss=True would hold {rows} × {steps} arrays of shape {parameter.shape}, which "
            f"take {nbytes >> 20:,} MB; the limit is {MAX_BYTES >> 20:,} MB. Use fewer steps or a "
            "smaller weight, such as a bias. plot_contributions holds only one row at a time."
        )


class WeightUses:
    """The operations that use one weight, in each step of one run."""

    def __init__(self, recording: Recording, loop: Loop, parameter: Tensor) -> None:
        self.recording, self.loop, self.parameter = recording, loop, parameter
        itself = owner(recording.copies.get(parameter.origin, parameter.origin))
        self.versions = {node for node in recording.order if owner(node) is itself}
        timeline = Timeline(recording, [loop] if loop.is_nested else None)
        steps = {timeline.column(loop, step): step for step in loop.steps}

        # A step may use the weight through a value that is in no step, such as its transpose.
        timeless = [
            x
            for x in recording.order
            if x not in timeline.starts and not distinct(timeline.when(x))
        ]
        self.forms = reaching(self.versions, timeless)  # the weight, and all such forms of it
        self.order_of_forms = [node for node in timeless if node in self.forms]

        # For each step, the operations that use the weight. An operation such as a head's may work
        # on all the steps at once, so each comes with its elements' moments and the step's moment.
        self.uses: dict[int, list[tuple[Node, Labels, int]]] = defaultdict(list)
        for node in filter(recording.shows_gradient, timeline.nodes):
            is_in_other_run = node in timeline.place and node not in loop.step_of
            if is_in_other_run or node in self.forms or self.forms.isdisjoint(node.inputs):
                continue
            when = timeline.when(node)
            for moment in distinct(when):
                if (step := steps.get(timeline.columns[moment])) is not None:
                    self.uses[step].append((node, when, moment))
        if not self.uses:
            raise ValueError(
                f"The steps of {loop.name!r} do not use {parameter.name or 'this tensor'}. Each "
                "layer and direction is a run with weights of its own: ask the run that has it."
            )

    def by_step(self, gradients: Gradients) -> np.ndarray:
        """What each step sends to the weight, given the gradients of the operations that use it."""
        result = np.zeros((self.loop.length, *self.parameter.shape), self.parameter.dtype)
        for step in self.uses:
            result[step] = self._contribution_at(step, gradients)
        return result

    @np.errstate(all="ignore")
    def _contribution_at(self, step: int, gradients: Gradients) -> Any:
        totals: Gradients = {}
        for node, when, moment in self.uses.get(step, ()):
            if node in gradients:
                part, grad = _restricted(node, gradients[node], when == moment, self.forms)
                pull_back(part, grad, self.forms, totals)
        return sum(sweep(self.order_of_forms, totals, self.versions, wanted=self.forms).values())

    def by_loss(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each step t, with the contributions that the error entering at t makes alone."""
        order, root = self.recording.order, self.recording.root
        users = {node for uses in self.uses.values() for node, _, _ in uses}
        wanted, inside = reaching(users, order), _inside(self.loop)

        # This sweep stops where it meets the run. What it leaves there are the steps' errors.
        outside = [node for node in order if node not in inside]
        with np.errstate(all="ignore"):
            found = sweep(outside, {root: np.ones_like(root.value)}, users | inside, wanted=wanted)
        errors = {node: found.pop(node) for node in inside & found.keys()}

        for t, nodes in self.loop.steps.items():
            seeds = {node: errors[node] for node in nodes if node in errors}
            with np.errstate(all="ignore"):
                row = self.by_step(sweep(order, seeds, users, wanted=wanted) if seeds else {})
                row[t] += self._contribution_at(
                    t, found
                )  # A head's error reaches its weight outside the run.
            yield t, row


def _inside(loop: Loop) -> set[Node]:
    """The operations of a run at which an error from outside counts as having entered it.

    A running total, as in `loss = loss + ...`, is outside. So is whatever only hands a state on:
    the error of a padded row's final state enters at that row's last real step.
    """
    states = {node for series in loop.states.values() for node in series.values()}
    handing_on = {node for node in loop.step_of if node.primitive is ops.CARRY or is_padding(node)}
    totals: set[Node] = set()
    for node, step in loop.step_of.items():
        operands = [x for x in node.inputs if x not in states and x not in handing_on]
        if any(x in totals or loop.step_of.get(x, step) != step for x in operands):
            totals.add(node)
    return (loop.step_of.keys() - totals - handing_on) | states


def _restricted(
    node: Node, grad: np.ndarray, mask: Any, wanted: set[Node]
) -> tuple[Node, np.ndarray]:
    """An operation and its gradient, restricted to the elements in `mask`.

    Zeroing the other elements is always right, but doing so at each of T steps costs T². So where
    the mask picks along one axis, the operation is rebuilt on that slice alone.
    """
    if np.size(mask) == 1 or max(mask.shape) < mask.size:
        return node, np.where(mask, grad, 0)
    axis, rows, operands = int(np.argmax(mask.shape)), np.flatnonzero(mask), []
    for position, operand in enumerate(node.inputs):
        kept = [old for old, new in kept_axes(node, position).items() if new == axis]
        if not kept or operand.value.shape[kept[0]] == 1:
            operands.append(operand)
        elif operand in wanted:
            return node, np.where(mask, grad, 0)
        else:
            operands.append(Node(operand.value.take(rows, kept[0])))
    if all(new is old for new, old in zip(operands, node.inputs)):
        return node, np.where(mask, grad, 0)
    part = Node(node.value.take(rows, axis), node.primitive, tuple(operands), node.params)
    return part, grad.take(rows, axis)
