"""Large arrays take other routes than small ones: blocks of steps, and buffers written in place."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import enough, in_c_too
from tests.compiler.comparing import assert_same_layer, assert_same_scan, variable


@in_c_too(batch=[67])
@enough(layer=[nn.GRU])
@pytest.mark.parametrize(
    ("layer", "batch", "hidden", "dtype"),
    [  # each size and each layer in both dtypes
        (nn.RNN, 32, 256, "float32"),
        (nn.LSTM, 32, 256, "float64"),
        (nn.GRU, 67, 131, "float32"),
        (nn.RNN, 67, 131, "float64"),
        (nn.LSTM, 1, 300, "float32"),
        (nn.GRU, 1, 300, "float64"),
    ],
)
def test_a_large_layer_agrees_with_the_explicit_graph(compiled, rng, layer, batch, hidden, dtype):
    x = variable(rng, 5, batch, 7, dtype=dtype)
    assert_same_layer(layer(7, hidden, dtype=dtype), x, compiled)


@in_c_too(batch=[1])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_single_step_needs_no_packing_and_agrees(compiled, rng, batch):
    assert_same_layer(nn.GRU(7, 131, dtype="float64"), variable(rng, 1, batch, 7), compiled)


def test_padding_is_skipped_in_several_tiles_of_rows(c_compiler, rng):
    layer, x = nn.GRU(7, 19, bidirectional=True, dtype="float64"), variable(rng, 6, 150, 7)
    mask = (rng.random((6, 150)) < 0.5) & (np.arange(6) != 2)[:, None]
    mask[4, ~mask.any(0)] = True
    outputs, _ = assert_same_layer(layer, x, "native", mask=mask, reset=rng.random((6, 150)) < 0.2)
    assert all(program.forward.can_skip for program in mg.compiler.programs(outputs))


def test_a_buffer_is_not_reused_while_a_view_of_it_is_needed(compiled, rng):
    def step(x, h):
        u = mg.tanh(x * 2) + h
        left, right = u.split(2, axis=-1)
        v = mg.exp(-u * u) + mg.sigmoid(x)
        h = v * mg.concatenate([right, left], axis=-1)
        return mg.tanh(h) * u, h

    assert_same_scan(step, variable(rng, 4, 64, 256), variable(rng, 64, 256), compiled)
