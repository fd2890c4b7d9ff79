"""Graphs are freed by reference counts alone, and long loops do not accumulate them."""

import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import passive
from minigrad.autograd.core import topological
from tests.autograd.checking import leaf

pytestmark = pytest.mark.usefixtures("no_cycle_collector")
LIMIT = 64


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(passive, "MAX_OPERATIONS", LIMIT)


def watch(tensor):
    """A weak reference that lives as long as the tensor's node does."""
    return weakref.ref(tensor.node.value)


@pytest.mark.parametrize(
    "use",
    [
        lambda loss, x: None,
        lambda loss, x: loss.backward(),
        lambda loss, x: mg.grad(loss, x),
        lambda loss, x: mg.grad(loss, x, create_graph=True),
    ],
    ids=["unused", "backward", "grad", "create_graph"],
)
def test_deleting_the_loss_frees_its_graph_at_once(use):
    x = leaf(np.ones((2, 2)))
    hidden = mg.tanh(x @ x)
    hidden.retain_grad()
    alive, loss = watch(hidden), hidden[[0]].sum()
    use(loss, x)
    del hidden
    assert alive() is not None
    del loss
    assert alive() is None


def test_a_leaf_is_freed_at_once():
    x = leaf([1])
    (x * x).backward()
    alive = weakref.ref(x)
    del x
    assert alive() is None


@pytest.mark.parametrize("keep", [mg.detach, mg.no_grad()(mg.tanh)], ids=["detach", "no_grad"])
def test_a_result_off_the_graph_does_not_hold_it(keep):
    hidden = leaf([1, 2]).exp()
    alive, kept = watch(hidden), keep(hidden * 2)
    del hidden
    assert alive() is None and kept.shape == (2,)


def test_collected_predictions_do_not_hold_their_graphs():
    hidden = leaf([1, 2]).exp()
    alive, prediction = watch(hidden), (hidden * 2).argmax()
    del hidden
    assert alive() is None and prediction.item() == 1


def test_a_prediction_fed_back_does_not_chain_graphs_without_end():
    embed, head, token = nn.Embedding(4, 3), nn.Linear(3, 4), mg.tensor([0])
    sizes = []
    for _ in range(2):
        for _ in range(2 * LIMIT):
            token = head(embed(token)).argmax(-1)
            sizes.append(len(topological(token.node)))
    assert max(sizes) == max(sizes[: len(sizes) // 2])


def test_plain_work_without_gradients_keeps_no_graph():
    x = mg.ones(2)
    for _ in range(10):
        x = x * 2
    assert len(topological(x.node)) == 1


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_frozen_layer_in_an_endless_loop_keeps_a_bounded_graph(recurrent, on_backend, low_limit):
    layer = on_backend(nn.RNN(3, 5)) if recurrent else nn.Linear(5, 5)
    for parameter in layer.parameters():
        parameter.requires_grad = False
    h, sizes = mg.ones(1, 5), []
    for _ in range(4 * LIMIT):
        h = layer(np.ones((2, 3)), h)[1] if recurrent else layer(h)
        sizes.append(len(topological(h.node)))
    assert max(sizes) <= 1.1 * max(sizes[: len(sizes) // 2])


def test_cutting_an_idle_graph_changes_no_gradient(low_limit):
    frozen, w = nn.Tanh(), leaf(2)
    h, expected = mg.tensor(np.array(1.0)), 1.0
    for _ in range(3 * LIMIT):
        h, expected = frozen(h), np.tanh(expected)
    (h * w).backward()
    assert w.grad == pytest.approx(expected)
