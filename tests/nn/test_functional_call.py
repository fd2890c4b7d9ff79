"""`functional_call` against a module that really has the weights, and against PyTorch."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn
from minigrad.nn.utils import functional_call


def close(got, expected):
    assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_dropped_weights_in_a_stack_in_both_directions(on_backend, rng):
    layer, x = nn.LSTM(2, 3, 2, bidirectional=True).double(), rng.normal(size=(4, 2, 2))
    keep, names = rng.random((12, 3)) < 0.5, ["weight_hh_l0", "weight_hh_l1_reverse"]
    other, before = copy.deepcopy(layer), layer.state_dict()
    for name in names:
        getattr(other, name).data *= keep
    expected = (other(x, lengths=[4, 2])[0] ** 2).sum()
    dropped = {name: getattr(layer, name) * keep for name in names}
    loss = (functional_call(on_backend(layer), dropped, x, {"lengths": [4, 2]})[0] ** 2).sum()
    loss.backward()
    expected.backward()
    close(loss.item(), expected.item())
    for (name, got), wanted in zip(layer.named_parameters(), other.parameters()):
        close(got.grad, wanted.grad * (keep if name in names else 1))
        close(got.numpy(), before[name])
    close(mg.history(loss)[0].contributions(layer.weight_hh_l0).sum(0), layer.weight_hh_l0.grad)


def test_meta_learning_matches_pytorch(on_backend, torch, rng):
    layer, theirs = on_backend(nn.GRU(2, 3).double()), torch.nn.GRU(2, 3).double()
    theirs.load_state_dict({name: torch.tensor(x) for name, x in layer.state_dict().items()})
    support, query = rng.normal(size=(2, 4, 1, 2))

    def adapted_loss(model, grad, call, array):
        own = dict(model.named_parameters())
        grads = grad((model(array(support))[0] ** 2).sum(), list(own.values()), create_graph=True)
        fast = {name: own[name] - 0.3 * each for name, each in zip(own, grads)}
        return (call(model, fast, (array(query),))[0] ** 3).sum()

    adapted_loss(layer, mg.grad, functional_call, mg.tensor).backward()
    adapted_loss(theirs, torch.autograd.grad, torch.func.functional_call, torch.tensor).backward()
    for ours, wanted in zip(layer.parameters(), theirs.parameters()):
        close(ours.grad, wanted.grad.numpy())


def test_a_weight_with_dropout_is_still_drawn_as_a_weight():
    layer = nn.RNN(1, 5)
    dropped = {"weight_hh_l0": nn.Dropout(0.5)(layer.weight_hh_l0)}
    x = mg.randn(3, 1)
    got, plain = (mg.draw(functional_call(layer, each, x)[0].sum()) for each in (dropped, {}))
    assert got.digraph.source.count("->") == plain.digraph.source.count("->")


def test_ties_hold_and_the_module_is_as_it_was_after_an_error():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = weight = model[0].weight
    view, before = weight.data, weight.numpy()
    assert functional_call(model, {"1.weight": 3 * np.eye(2)}, np.ones(2)).numpy().tolist() == [
        9,
        9,
    ]
    with pytest.raises(ValueError, match="feature"):
        functional_call(model, {"0.weight": np.eye(2)}, np.ones(5))
    view += 1
    close(weight.numpy(), before + 1)
    for given, words in [
        ({"weight": before}, r"no 'weight'; it has \['0.weight'"),
        ({"0.weight": np.ones(2)}, r"has shape \(2, 2\)"),
        ({"0.weight": before, "1.weight": -before}, "is tied to"),
    ]:
        with pytest.raises(ValueError, match=words):
            functional_call(model, given, np.ones(2))
