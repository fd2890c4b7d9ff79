"""`mg.multinomial` in a compiled step picks the explicit graph's positions."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler.native import kernel
from tests.cases import in_c_too
from tests.compiler.comparing import assert_same, program_of, variable

OPTIONS = [(1,), (9, True), (3, False)]


def sampled(weights, options, backend, view=lambda x: x, **settings):
    def step(x, state):
        return mg.multinomial(view(x), *options), state

    mg.manual_seed(3)
    return mg.scan(step, mg.tensor(weights), (), backend=backend, **settings)[0].numpy()


def test_a_seed_gives_the_inverse_of_the_distribution_at_numpys_uniform_numbers(backend):
    uniform = np.random.default_rng(3).random((20, 2, 9))
    expected = np.select([uniform < 1 / 8, uniform < 1 / 2], [1, 3], 4)
    weights = np.tile(np.float32([0, 1, 0, 3, 4, 0]), (20, 2, 1))
    np.testing.assert_array_equal(sampled(weights, (9, True), backend), expected)


@in_c_too(dtype=["float32", "uint64"], options=[(3, False)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint64", "bool"])
def test_weights_of_any_dtype(dtype, options, compiled, rng):
    largest = {"uint64": 1.8e19, "bool": 1}.get(dtype) or np.finfo(dtype).max
    weights = (rng.random((30, 4, 37)) * rng.integers(0, 2, (30, 4, 37)) * largest).astype(dtype)
    expected = sampled(weights, options, None)
    np.testing.assert_array_equal(sampled(weights, options, compiled), expected, strict=True)


VIEWS = {
    "one row": lambda x: x[0],
    "a batch of one": lambda x: x[:1],
    "across the batch": lambda x: x.T,
    "backwards": lambda x: x[:, ::-1],
    "repeated": lambda x: mg.broadcast_to(x[:, :1], (5, 6)),
    "captured": lambda x, weights=mg.tensor([1.0, 2, 0, 4]): weights,  # noqa: B008
}


@in_c_too(view=["across the batch", "repeated"], options=[(1,)])
@pytest.mark.parametrize("options", [(1,), (3, False)], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_weights_in_any_layout(view, options, compiled, rng):
    weights = rng.random((12, 5, 7))
    got, expected = (sampled(weights, options, x, VIEWS[view]) for x in (compiled, None))
    np.testing.assert_array_equal(got, expected, strict=True)


def test_threads_and_padding(compiled, rng, monkeypatch):
    monkeypatch.setattr(kernel, "WORK_FOR_A_THREAD", 1)
    xs, h, lengths = variable(rng, 6, 70, 5), variable(rng, 70, 5), rng.integers(1, 7, 70)

    def step(x, h):
        drawn = mg.multinomial(mg.exp(h), 2)
        return drawn, mg.tanh(x + h * drawn[:, :1])

    def run(backend):
        mg.manual_seed(1)
        return mg.scan(step, xs, h, backend=backend, lengths=lengths)

    assert_same(run, compiled, [xs, h])


@in_c_too()
@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([1, -1, 1], (1,), "finite weights"),
        ([1, np.nan, 1], (4, True), "finite weights"),
        ([1, np.inf, 1], (2,), "finite weights"),
        ([0, 0, 0], (1,), r"1 weight\(s\) above 0"),
        ([0, 1, 0], (2,), r"2 weight\(s\) above 0.*replacement=True"),
    ],
)
def test_bad_weights_at_a_later_step_raise(row, options, message, backend):
    weights = np.ones((5, 2, 3), np.float32)
    weights[3, 1] = row
    with pytest.raises(ValueError, match=message):
        sampled(weights, options, backend)


def test_sampling_from_an_lstm_stays_in_float32(c_compiler):
    embedding, cell, head = nn.Embedding(65, 16), nn.LSTMCell(16, 128), nn.Linear(128, 65)

    def step(_, state):
        token, memory = state
        memory = cell(embedding(token), memory)
        token = mg.multinomial(mg.softmax(head(memory[0]), -1), 1)[:, 0]
        return token, (token, memory)

    def run(backend):
        mg.manual_seed(2)
        start = mg.tensor([0]), (mg.zeros(1, 128), mg.zeros(1, 128))
        return mg.scan(step, mg.zeros(50), start, backend=backend)[0]

    with mg.no_grad():
        tokens = run("native")
        assert tokens.numpy().tolist() == run(None).numpy().tolist()
    assert "as_float32" not in program_of(tokens).source  # A loop in doubles would round with it.
