"""A frozen model has the history of a trainable one, or else an error that says it was cut."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.autograd import passive
from minigrad.autograd.core import topological
from tests.cases import enough


def frozen(module):
    for parameter in module.parameters():
        parameter.requires_grad = False
    return module


def summed_losses(outputs, head):
    return sum(F.mse_loss(head(y), mg.ones(2, 1)) for y in outputs)


def deep_head(outputs, head):
    for _ in range(200):
        outputs = outputs + mg.tanh(head(outputs)) / 100
    return outputs.mean()


@enough(loss_of=[summed_losses], backend=["numpy"])
@pytest.mark.parametrize(
    ("loss_of", "backend"),
    [(summed_losses, None), (summed_losses, "numpy"), (deep_head, None), (deep_head, "native")],
    indirect=["backend"],
)
def test_it_has_the_history_of_a_trainable_one(loss_of, on_backend):
    layer, head = on_backend(nn.GRU(1, 4, num_layers=2).double()), nn.Linear(4, 1).double()
    x = mg.randn(150, 2, 1)
    expected = mg.history(loss_of(layer(x)[0], head))
    runs = mg.history(loss_of(frozen(layer)(x)[0], frozen(head)))
    for run, wanted, cell in zip(runs, expected, layer.cells, strict=True):
        for name in "hrzn":
            assert_allclose(run.grads[name], wanted.grads[name], rtol=1e-9, atol=1e-18)
        shares = (each.contributions(cell.weight_hh) for each in (run, wanted))
        assert_allclose(*shares, rtol=1e-9, atol=1e-18)


def test_a_frozen_weight_is_followed_through_work_before_the_loop():
    def shares(requires_grad):
        w = mg.tensor(np.array([[0.5, 0.1], [0.2, 0.3]]), requires_grad=True)
        w.requires_grad = requires_grad
        back = w.T * 2
        _, h = mg.scan(lambda x, h: (h, mg.tanh(h @ w @ back + x)), np.ones((3, 2)), np.ones(2))
        return mg.history(h.sum())[0].contributions(w)

    assert_allclose(shares(False), shares(True))


def test_a_gradient_through_spikes_that_are_outputs_is_not_dropped(scan):
    w = mg.tensor(np.array(1.5), requires_grad=True)

    def step(x, v):
        spikes = (v > 1).astype(v.dtype).named("spikes")
        return spikes, w * v + x - spikes

    spikes, _ = scan(step, np.ones(4), np.zeros(()))
    assert_allclose(mg.history((3 * spikes).sum() + 0 * w)[0].grads["spikes"], [3, 3, 3, 3])


@pytest.mark.parametrize("limit", [("MAX_OPERATIONS", 20), ("MAX_BYTES", 20_000)], ids=str)
@pytest.mark.parametrize("look", [mg.history, mg.draw])
def test_a_cut_that_would_change_the_numbers_is_an_error(look, limit, on_backend, monkeypatch):
    monkeypatch.setattr(passive, *limit)
    layer, head = frozen(on_backend(nn.GRU(1, 4))), frozen(nn.Linear(4, 1))
    x = mg.randn(60, 2, 1)
    with pytest.raises(RuntimeError, match=r"was cut.*require a gradient"):
        look(summed_losses(layer(x)[0], head))
    x.requires_grad = True
    assert mg.history(summed_losses(layer(x)[0], head))[0].grads["h"].all()


def test_a_cut_before_the_runs_changes_nothing(monkeypatch):
    layer, x = frozen(nn.GRU(1, 4)), mg.randn(5, 2, 1)
    expected = mg.history(layer(x)[0].sum())[0].grads["h"]
    monkeypatch.setattr(passive, "MAX_OPERATIONS", 20)
    x = nn.ReLU()(x) - nn.ReLU()(-x)  # the same values, but on the record
    for _ in range(25):
        x = +x
    assert_allclose(mg.history(layer(x)[0].sum())[0].grads["h"], expected)


def test_an_endless_marked_loop_is_bounded_too(monkeypatch):
    monkeypatch.setattr(passive, "MAX_BYTES", 50_000)
    cell, h, sizes = frozen(nn.GRUCell(1, 4)), None, []
    for t in range(200):
        with mg.timestep(t):
            h = cell(np.ones(1), h)
        sizes.append(len(topological(h.node)))
    assert max(sizes[100:]) <= max(sizes[:100])
