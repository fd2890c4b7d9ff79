"""Large arrays take other routes than small ones: panels, bands, and buffers written in place."""

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler import panels
from tests.compiler.comparing import assert_same_layer, assert_same_scan, program_of, variable


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("batch", "hidden"), [(32, 256), (67, 131), (1, 300)])
def test_a_large_layer_agrees_with_the_explicit_graph(compiled, rng, layer, batch, hidden, dtype):
    x = variable(rng, 5, batch, 7, dtype=dtype)
    assert_same_layer(layer(7, hidden, dtype=dtype), x, compiled)


@pytest.mark.parametrize(
    ("batch", "hidden", "is_cut"), [(32, 256, True), (48, 768, True), (33, 257, False)]
)
@pytest.mark.parametrize("is_avx512", [True, False])
def test_a_weight_is_cut_into_panels_where_that_pays(
    monkeypatch, rng, batch, hidden, is_cut, is_avx512
):
    monkeypatch.setattr(panels, "_has_direct_kernels", lambda: is_avx512)
    w, batch = variable(rng, hidden, hidden, scale=hidden**-0.5), batch + 8 * is_avx512

    def step(x, h):  # the batch size differs by processor, so that each gets a program of its own
        h = mg.tanh(h @ w + x)
        return h, h

    xs, h = variable(rng, 3, batch, hidden), variable(rng, batch, hidden)
    results = assert_same_scan(step, xs, h, "numpy", [w])
    assert ("panel_product" in str(program_of(results[0]))) == (is_cut and is_avx512)


def test_a_buffer_is_not_reused_while_a_view_of_it_is_needed(compiled, rng):
    def step(x, h):
        u = mg.tanh(x * 2) + h
        left, right = u.split(2, axis=-1)
        v = mg.exp(-u * u) + mg.sigmoid(x)
        h = v * mg.concatenate([right, left], axis=-1)
        return mg.tanh(h) * u, h

    assert_same_scan(step, variable(rng, 4, 64, 256), variable(rng, 64, 256), compiled)
