"""What is saved for the backward pass, and long runs that are computed again in segments."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler import running
from tests.compiler.comparing import assert_identical, flat, history_of, outcome, variable
from tests.compiler.random_cells import RandomCell
from tests.compiler.random_tensors import TensorCell


@pytest.fixture
def always_in_segments(monkeypatch):
    def switch_on():
        monkeypatch.setattr(running, "SAVING_LIMIT", 0)
        monkeypatch.setattr(running, "SEGMENT_BYTES", 0)

    return switch_on


@pytest.mark.parametrize("seed", range(3000, 3006))
def test_random_cells_in_segments(seed, always_in_segments):
    always_in_segments()
    RandomCell(seed, wild=True, own=False).check("numpy")
    TensorCell(seed).check("numpy", calls=1)


def test_a_chaotic_run_has_the_very_same_gradients_and_history(c_compiler, always_in_segments, rng):
    layer = nn.LSTM(3, 5, bidirectional=True, dtype="float64").compile("native")
    for parameter in layer.parameters():
        parameter.data *= 30
    x = variable(rng, 150, 2, 3)

    def compute():
        results = flat(copy.deepcopy(layer)(x))
        return outcome(results, [x]) | history_of(results[0].sum())

    whole = compute()
    always_in_segments()
    for name, array in compute().items():
        assert_identical(array, whole[name], name)


def selective(steps, backend, size=64):
    """A forward and backward pass with a matrix state, ready to run."""
    A = nn.Parameter(mg.rand(size, size))
    xs = tuple(mg.rand(steps, 1, size, requires_grad=True) for _ in range(4))

    def step(inputs, h):
        u, delta, b, c = inputs
        h = mg.exp(-delta[..., None] * mg.exp(A)) * h + (delta * u)[..., None] * b[:, None]
        return (h * c[:, None]).sum(-1), h

    return lambda: mg.scan(step, xs, mg.zeros(1, size, size), backend=backend)[0].sum().backward()


def test_a_large_value_that_is_cheap_is_not_saved(compiled, allocated):
    selective(2, compiled)()
    states = 1000 * 64 * 64 * 4
    assert states < allocated(selective(1000, compiled))[1] < 1.7 * states


def test_a_long_run_needs_far_less_than_its_states(c_compiler, allocated):
    selective(2, "native")()
    assert allocated(selective(20_000, "native"))[1] < 20_000 * 64 * 64 * 4 / 4


def test_a_long_run_does_not_keep_its_random_numbers(allocated, monkeypatch):
    def step(x, h):
        return h.sum(), mg.where(mg.rand(h.shape) < 0.5, h, x)

    monkeypatch.setattr(running, "SAVING_LIMIT", 1 << 22)
    xs, h = mg.ones(2000, 1, requires_grad=True), mg.ones(50, 100)
    peak = allocated(lambda: mg.scan(step, xs, h, backend="numpy")[0].sum().backward())[1]
    assert peak < 2000 * h.numpy().nbytes / 3


def test_a_maximum_finds_its_operand_again_in_a_loop_on_another_backend(c_compiler, rng):
    """Infinity sends the last step's gradient to NumPy, whose tanh has other bits than C's."""

    def step(x, state):
        h, unused = state
        best = mg.tanh(h[:, :, None] + x[:, None, :]).max(-1)
        return best, (best, unused * x * np.inf)

    def gradient(backend):
        ys, _ = mg.scan(step, xs, (xs[0], xs[1].detach()), backend=backend)
        return mg.grad(ys.sum(), xs)[0].numpy()

    xs = variable(rng, 4, 3, 19)
    np.testing.assert_allclose(gradient("native"), gradient(None), 1e-9)
