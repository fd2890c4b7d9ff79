"""Layers without a time loop."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.autograd.checking import assert_close, leaf


@pytest.mark.parametrize("leading", [(), (2,), (4, 2), (0,)])
def test_linear_acts_on_the_last_axis(leading, rng):
    layer, x = nn.Linear(3, 5, dtype="float64"), rng.normal(size=(*leading, 3))
    assert_close(layer(x), x @ layer.weight.data.T + layer.bias.data)


def test_linear_starts_within_one_over_root_inputs():
    assert 0.099 < np.abs(nn.Linear(100, 30).weight.data).max() <= 0.1


def test_the_linear_function_refuses_a_bias_that_would_broadcast():
    with pytest.raises(ValueError, match=r"\(5, 3\), \(1,\)"):
        F.linear(mg.ones(2, 3), mg.ones(5, 3), mg.ones(1))


def test_the_linear_function_promotes_to_a_wider_bias():
    result = F.linear(mg.ones(1, 1), mg.ones(1, 1), leaf([0.1]))
    assert result.item() == 1.1


def test_layer_norm(rng):
    layer, x = nn.LayerNorm(3, dtype="float64"), rng.normal(size=(4, 3))
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_close(layer(x), normal)
    layer.weight.data, layer.bias.data = [1, 2, 3], [4, 5, 6]
    assert_close(layer(x), normal * [1, 2, 3] + [4, 5, 6])
    assert_close(layer(np.ones(3)), [4, 5, 6])


def test_sequential_applies_its_modules_in_order():
    x = np.array([-1.0, 2.0])
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 2, bias=False, dtype="float64"), nn.ReLU())
    model[1].weight.data = -np.eye(2)
    assert_close(model(x), [np.tanh(1), 0])


@pytest.mark.parametrize("layer", [nn.Linear(3, 2), nn.LayerNorm(3)], ids=repr)
def test_input_is_cast_and_gradients_are_right(layer, rng):
    x = leaf(rng.normal(size=(2, 3)))
    assert layer.float()(x).dtype == layer([1, 2, 3]).dtype == np.float32
    assert mg.gradcheck(lambda x, *_: layer(x), [x, *layer.double().parameters()])


def test_an_embedding_adds_up_the_gradients_of_a_repeated_token():
    embedding = nn.Embedding(3, 1)
    rows = embedding([[1, 1, 0]])
    rows.sum().backward()
    assert_close(rows, embedding.weight.data[None, [1, 1, 0]])
    assert_close(embedding.weight.grad, [[1], [2], [0]])


def test_the_padding_token_starts_at_zero_and_is_not_trained():
    embedding = nn.Embedding(2, 1, padding_idx=1)
    embedding([0, 1]).sum().backward()
    assert embedding(1).item() == 0
    assert_close(embedding.weight.grad, [[1], [0]])


def test_one_hot():
    encoded = F.one_hot([[2, 0]], 3)
    assert encoded.dtype == np.float32
    assert_close(encoded, [[[0, 0, 1], [1, 0, 0]]])


@pytest.mark.parametrize(
    "use",
    [
        nn.Embedding(4, 2),
        lambda ids: F.one_hot(ids, 4),
        lambda ids: F.cross_entropy(mg.ones(2, 4), ids),
    ],
    ids=["Embedding", "one_hot", "cross_entropy"],
)
@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (-1, IndexError, "id -1 .*0 to 3"),
        (4, IndexError, "id 4 .*0 to 3"),
        (1.0, TypeError, "integers"),
    ],
)
def test_ids_do_not_wrap_around(use, wrong, error, message):
    with pytest.raises(error, match=message):
        use([0, wrong])


def test_ids_are_checked_at_every_step_and_not_in_the_padding(scan):
    embedding, ids = nn.Embedding(4, 3), np.array([[0, 1], [2, -1]])

    def step(ids, h):
        return h, h + embedding(ids)

    table = embedding.weight.data
    assert_close(scan(step, ids, mg.zeros(2, 3), [2, 1])[1], [table[0] + table[2], table[1]], 1e-6)
    with pytest.raises(IndexError, match="id -1"):
        scan(step, ids, mg.zeros(2, 3))


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (nn.Linear(4, 2), ValueError, r"Linear expects 4 feature.*\(2, 3\)"),
        (nn.LayerNorm(1), ValueError, r"\(1,\).*\(2, 3\)"),
        (nn.Sequential(nn.RNN(3, 5), nn.Linear(5, 1)), TypeError, r"\(outputs, state\)"),
    ],
)
def test_bad_input(layer, error, message):
    with pytest.raises(error, match=message):
        layer(np.ones((2, 3)))
