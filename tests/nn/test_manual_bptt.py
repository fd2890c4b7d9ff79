"""Backprop on the unrolled graph equals the BPTT that is derived by hand in tests/reference."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from tests.autograd.checking import assert_close, leaf, members
from tests.cases import in_c_too
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, Tagger, as_state, make, random_states
from tests.reference import gru, losses, lstm, rnn

LOSSES = {
    losses.squared_error: lambda v, d: F.mse_loss(mg.sigmoid(v), d, reduction="sum") / 2,
    losses.softmax_cross_entropy: lambda v, d: F.cross_entropy(v, d, reduction="sum"),
}


@in_c_too(activation=["tanh"])
@pytest.mark.parametrize("derivation", [rnn.by_recursion, rnn.by_double_sum])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", rnn.ACTIVATIONS)
def test_simple_rnn(activation, loss, derivation, on_backend, rng):
    model = on_backend(Tagger(nonlinearity=activation))
    x, h0 = leaf(rng.normal(size=(STEPS, INPUTS))), leaf(rng.normal(size=(1, HIDDEN)))
    targets = rng.dirichlet(np.ones(INPUTS), STEPS)
    total = LOSSES[loss](model(x, h0)[0], targets)
    total.backward()

    weights = model.reference_weights()
    run = rnn.forward(weights, x.numpy(), h0.numpy()[0], targets, loss, activation)
    expected = rnn.gradients(weights, run, derivation(weights, run))
    assert_close(total, run.loss)
    for letter, tensor in {**model.letters(), "x": x}.items():
        assert_close(tensor.grad, expected[letter])
    assert_close(model.rnn.bias_hh_l0.grad, expected["b"])
    assert_close(h0.grad[0], expected["h0"])


@in_c_too()
@pytest.mark.parametrize(
    ("kind", "bptt"),
    [("lstm", lstm.bptt), ("gru", gru.pytorch_bptt), ("textbook_gru", gru.textbook_bptt)],
)
def test_gated_cells(kind, bptt, on_backend, rng):
    layer = on_backend(make(kind))
    x = leaf(rng.normal(size=(STEPS, BATCH, INPUTS)))
    start = [leaf(each) for each in random_states(layer, rng)]
    to_outputs, to_final = rng.normal(size=(STEPS, BATCH, HIDDEN)), random_states(layer, rng)
    outputs, final = layer(x, as_state(start))
    final = members(final)
    sum((a * b).sum() for a, b in zip([outputs, *final], [to_outputs, *to_final])).backward()

    weights, by_row = layer.cells[0].state_dict(), []
    for row in range(BATCH):
        row_outputs, row_final, by_weight, by_x, by_start = bptt(
            weights,
            x.numpy()[:, row],
            [each.numpy()[0, row] for each in start],
            to_outputs[:, row],
            [each[0, row] for each in to_final],
        )
        assert_close(outputs[:, row], row_outputs)
        assert_close([each.numpy()[0, row] for each in final], row_final)
        assert_close(x.grad[:, row], by_x)
        assert_close([each.grad[0, row] for each in start], by_start)
        by_row.append(by_weight)
    for name in weights:
        assert_close(getattr(layer, f"{name}_l0").grad, sum(each[name] for each in by_row))


def test_without_recurrent_weights_the_cell_state_passes_through_the_forget_gates(on_backend, rng):
    layer, x = on_backend(make("lstm")), rng.normal(size=(STEPS, INPUTS))
    layer.weight_hh_l0.data[...] = 0
    c0 = leaf(rng.normal(size=(1, HIDDEN)))
    layer(x, (np.zeros((1, HIDDEN)), c0))[1][1].sum().backward()
    gates = x @ layer.weight_ih_l0.data.T + layer.bias_ih_l0.data + layer.bias_hh_l0.data
    assert_close(c0.grad[0], losses.sigmoid(gates[:, HIDDEN : 2 * HIDDEN]).prod(0))
