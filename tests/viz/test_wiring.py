"""Each arrow that is drawn is a real dependence, and each dependence has a path of arrows.

What depends on what is found by sending random gradients back, which the pictures never do.
"""

import numpy as np
import pytest

from minigrad.autograd import ops
from minigrad.autograd.core import pull_back, unbroadcast
from minigrad.runs.recording import Recording
from minigrad.runs.timeline import Timeline
from minigrad.viz.diagram.choices import Options
from minigrad.viz.diagram.operations import Operations
from minigrad.viz.views.steps import steps_view
from tests.cases import enough
from tests.viz.random_models import RandomModel


def elements(timeline, values):
    """The nodes behind some boxes' values, each with a mask of the elements that are shown."""
    masks = {}
    for node, place in values:
        when = timeline.when(node)
        is_part = np.ndim(when) and node not in timeline.starts
        mask = when == timeline.number.get(place, -1) if is_part else True
        masks[node] = masks.get(node, False) | mask
    return masks


def direct_dependences(order, shown):
    """The pairs of boxes between which a gradient passes without meeting a third."""
    random, pairs = np.random.default_rng(0), set()
    boxed = {node for parts in shown.values() for node in parts}
    wanted = {node for node in order if node.value.dtype.kind == "f" and node.inputs} | boxed
    for target, parts in shown.items():
        totals, reached = {}, {}
        for node in reversed(order):
            grad = unbroadcast(totals.pop(node), node) if node in totals else None
            if node in boxed and grad is not None:
                reached[node], grad = grad, None
            if node in parts:
                grad = random.uniform(1, 2, node.value.shape) * parts[node]
            if grad is not None and node.inputs:
                pull_back(node, grad, wanted, totals)
        for source, its_parts in shown.items():
            if any(np.any(reached.get(node, 0) * mask) for node, mask in its_parts.items()):
                pairs.add((source, target))
    return {(source, target) for source, target in pairs if source != target}


def reachable(start, arrows):
    found = [start]
    for box in found:
        found += {target for source, target in arrows if source == box} - set(found)
    return found


@enough(seed=[*range(8), 76])
@pytest.mark.parametrize("seed", [*range(30), 76, 97])
def test_arrows_are_the_dependences(seed):
    recording = Recording(RandomModel(seed).loss, "draw", gradients=False)
    timeline = Timeline(recording)
    diagram = steps_view(timeline, Options([0, 1, -1]), folded=False)
    whole = {box.id: box.id for box in diagram.boxes}  # an arrow goes into a frame as a whole
    whole |= {name: frame.id for frame in diagram.frames for name in frame.boxes}
    arrows = {(whole[arrow.source], whole[arrow.target]) for arrow in diagram.arrows}

    values = {name: [] for name in whole.values()}
    for box in diagram.boxes:
        values[whole[box.id]] += box.values
    shown = {name: elements(timeline, each) for name, each in values.items()}
    real = direct_dependences(recording.order, shown)
    assert arrows <= real
    assert all(target in reachable(source, arrows) for source, target in real - arrows)


@enough(seed=[*range(100, 108), 127])
@pytest.mark.parametrize("seed", range(100, 130))
def test_so_are_those_of_the_ops_view(seed):
    recording = Recording(RandomModel(seed, lengths=[2]).loss, "draw", gradients=False)
    operations = Operations(Timeline(recording), slice(None))
    arrows = {(a.node, b.node) for a, b in operations.edges if a.node is not b.node}
    shown = {box.node: {box.node: True} for box in operations.ids}
    real = direct_dependences(recording.order, shown)
    for _, target in arrows - real:  # a zero, as in an initial state, lets no gradient through
        assert not all(each.value.any() for each in target.inputs)
    for source, target in real - arrows:
        is_part_of_input = target.primitive is ops.INDEX and not source.inputs  # drawn as x_t
        assert is_part_of_input or target in reachable(source, arrows)
