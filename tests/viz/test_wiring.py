"""Each arrow that is drawn is a real dependence, and each dependence has a path of arrows.

What depends on what is found by sending random gradients back, which the pictures never do.
"""

import numpy as np
import pytest

from minigrad.autograd import ops
from minigrad.autograd.core import pull_back, unbroadcast
from minigrad.runs.recording import Recording
from minigrad.runs.timeline import Timeline
from minigrad.viz.model.choices import Options, shown_steps
from minigrad.viz.model.operations import Operations
from minigrad.viz.model.outline import Outline
from minigrad.viz.model.stages import Stages
from minigrad.viz.views.steps import steps_view
from tests.viz.random_models import RandomModel
from tests.viz.reading import pygraphviz


def elements(box):
    """The nodes that a box shows, each with a mask of the elements that it shows."""
    if cell := box.row.cell:
        loop = cell.loop
        if box.is_start:
            return {loop.initial[name]: True for name in cell.states if name in loop.initial}
        series = [loop.states[name] for name in cell.states]
        return {each[step]: True for each in series for step in box.steps if step in each}
    return {
        stage.result: np.isin(stage.when, box.moments) if np.ndim(stage.when) else True
        for stage in box.stages
    }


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


@pytest.mark.parametrize("seed", range(100))
def test_arrows_are_the_dependences(seed):
    recording = Recording(RandomModel(seed).loss, "draw", gradients=False)
    timeline, steps = Timeline(recording), [0, 1, -1]
    boxes = Outline(Stages(timeline), shown_steps(timeline, steps, 0)).boxes
    graph = pygraphviz.AGraph(string=steps_view(timeline, Options(steps), False).digraph.source)
    arrows = {tuple(end.partition("_")[0] for end in edge) for edge in graph.edges()}

    shown = {f"n{number}": elements(box) for number, box in enumerate(boxes)}
    real = direct_dependences(recording.order, shown)
    assert arrows <= real
    assert all(target in reachable(source, arrows) for source, target in real - arrows)


@pytest.mark.parametrize("seed", range(100, 130))
def test_so_are_those_of_the_ops_view(seed):
    recording = Recording(RandomModel(seed, lengths=[2]).loss, "draw", gradients=False)
    operations = Operations(Timeline(recording), slice(None))
    arrows = {(a.node, b.node) for a, b in operations.edges if a.node is not b.node}
    shown = {box.node: {box.node: True} for box in operations.boxes.values()}
    real = direct_dependences(recording.order, shown)
    for _, target in arrows - real:  # a zero, as in an initial state, lets no gradient through
        assert not all(each.value.any() for each in target.inputs)
    for source, target in real - arrows:
        is_part_of_input = target.primitive is ops.INDEX and not source.inputs  # drawn as x_t
        assert is_part_of_input or target in reachable(source, arrows)
