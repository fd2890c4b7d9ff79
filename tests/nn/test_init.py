"""Initialisers."""

import contextlib

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close

fillers = pytest.mark.parametrize("fill", [nn.init.orthogonal_, nn.init.xavier_uniform_])


@pytest.mark.parametrize("shape", [(5, 5), (7, 3), (3, 7), (3, 2, 4)])
def test_orthogonal(shape):
    matrix = nn.init.orthogonal_(mg.zeros(shape, dtype="float64"), gain=2).numpy()
    singular_values = np.linalg.svd(matrix.reshape(shape[0], -1), compute_uv=False)
    assert_close(singular_values, np.full(len(singular_values), 2))


def test_orthogonal_favours_no_sign():
    draws = [nn.init.orthogonal_(mg.zeros(2, 2)).numpy() for _ in range(300)]
    assert np.abs(np.mean(draws, 0)).max() < 0.15


@pytest.mark.parametrize(("shape", "fans"), [((100, 50), 150), ((30, 20, 4), 200)])
def test_xavier(shape, fans):
    values = nn.init.xavier_uniform_(mg.zeros(shape), gain=3).numpy()
    assert 0.99 < np.abs(values).max() / (3 * (6 / fans) ** 0.5) <= 1
    assert values.var() == pytest.approx(9 * 2 / fans, rel=0.06)


@fillers
def test_a_parameter_is_filled_in_place_from_the_seeded_generator(fill):
    parameters = [nn.Parameter(mg.zeros(3, 5)) for _ in range(2)]
    for parameter in parameters:
        mg.manual_seed(1)
        assert fill(parameter) is parameter
        assert parameter.data.all() and parameter.dtype == np.float32 and parameter.requires_grad
    assert_close(*parameters, 0)


@fillers
@pytest.mark.parametrize("mode", [contextlib.nullcontext, mg.no_grad])
def test_a_slice_of_a_parameter_is_refused(fill, mode):
    parameter = nn.Parameter(mg.zeros(6, 3))
    with mode(), pytest.raises(ValueError, match="slice"):
        fill(parameter[:3])


@fillers
def test_a_vector_is_refused(fill):
    with pytest.raises(ValueError, match="two axes"):
        fill(mg.zeros(3))


def test_chrono_spreads_memory_times_up_to_t_max():
    lstm = nn.LSTM(3, 100, bidirectional=True, dtype="float64")
    before = [(cell.bias_ih + cell.bias_hh).numpy() for cell in lstm.cells]
    assert nn.init.chrono_(lstm, 50) is lstm
    for cell, old in zip(lstm.cells, before):
        i, f, g, o = (cell.bias_ih + cell.bias_hh).numpy().reshape(4, -1)
        assert 1 <= np.exp(f).min() < 5 and 45 < np.exp(f).max() <= 49
        assert_close(i, -f)
        assert_close(np.concatenate([g, o]), old[200:])


@pytest.mark.parametrize(
    ("layer", "t_max", "message"),
    [
        (nn.GRU(3, 5), 9, "LSTM"),
        (nn.LSTM(3, 5, bias=False), 9, "biases"),
        (nn.LSTM(3, 5), 1, "t_max"),
    ],
)
def test_chrono_refuses_what_it_cannot_set(layer, t_max, message):
    with pytest.raises(ValueError, match=message):
        nn.init.chrono_(layer, t_max)
