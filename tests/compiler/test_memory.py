"""What a compiled run keeps, and how much it needs at its peak."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


@pytest.fixture
def peak(allocated):
    """The most bytes that a forward and a backward pass hold at once, compiling apart."""

    def measure(layer, x):
        layer(x[:2])[0].sum().backward()
        return allocated(lambda: layer(x)[0].sum().backward())[1]

    return measure


def test_an_lstm_needs_at_most_half_of_what_the_explicit_graph_needs(compiled, peak):
    layer, x = nn.LSTM(64, 256), mg.randn(100, 32, 64)
    explicit = peak(layer, x)
    assert peak(layer.compile(compiled), x) <= explicit / 2


def test_memory_is_linear_in_the_length(compiled, peak):
    layer = nn.LSTM(8, 32).compile(compiled)
    short, long = (peak(layer, mg.randn(steps, 4, 8)) for steps in (300, 3000))
    assert long <= 10.5 * short


@pytest.mark.parametrize("how", ["no_grad", "frozen"])
def test_nothing_is_saved_when_no_gradient_is_wanted(how, compiled, allocated):
    layer, x, kept = nn.LSTM(8, 32).compile(compiled), mg.randn(2000, 32, 8), []
    for parameter in layer.parameters():
        parameter.requires_grad = how != "frozen"
    run = mg.no_grad()(layer) if how == "no_grad" else layer
    run(x[:2])
    left, peak = allocated(lambda: kept.append(run(x)[0]))
    outputs = kept[0].numpy().nbytes  # the gates alone would be four times as much
    assert outputs <= left < 1.05 * outputs
    assert peak < 1.5 * outputs


def test_only_what_backward_reads_is_saved(compiled, allocated):
    def run():
        kept.append(mg.scan(lambda x, h: ((), (h + x) / 2 - x), xs, h, backend=compiled))

    xs, h, kept = mg.randn(300, 8, 100, requires_grad=True), mg.zeros(8, 100), []
    run()
    assert allocated(run)[0] < xs.numpy().nbytes / 10


def test_the_cache_holds_no_data_and_reference_counts_free_a_run(compiled, allocated):
    def work(size):
        w = mg.tensor(np.ones((size, size)), requires_grad=True)
        xs = mg.tensor(np.ones((20, 50, size)))
        ys, _ = mg.scan(lambda x, h: (h, mg.sin(h @ w + x)), xs, xs[0], backend=compiled)
        ys.sum().backward()

    work(3)  # imports, and the code that all programs share
    one_state = 50 * 601 * 8
    for call in ("first", "later"):
        assert allocated(lambda: work(601))[0] < one_state, call
