"""The history of a long compiled run is that of the explicit graph, which it does not build.

For a longer search than the suite's:  python -m tests.runs.test_abridged FIRST STOP [BACKEND]
"""

import contextlib
import random
import re
import sys
from unittest import mock

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd.nested import leaves
from minigrad.compiler import series
from minigrad.compiler.scan_call import ScanCall
from minigrad.runs import abridged
from tests.cases import enough
from tests.compiler.comparing import assert_agree, flat, weighted_sum
from tests.compiler.random_cells import Draw, EdgeCell, RandomCell

STEPS = 9


@contextlib.contextmanager
def nothing_is_short(chunk=4):
    """Have a few steps go the way of many. Gives the mock that builds explicit graphs."""
    with (
        mock.patch.object(abridged, "SHORT", 0),
        mock.patch.object(series, "CHUNK", chunk),
        mock.patch.object(
            ScanCall, "expand", autospec=True, side_effect=ScanCall.expand
        ) as explicit,
    ):
        yield explicit


def everything(loss):
    """All that `history` has without being asked for a step or a weight, in order."""
    found = {}
    for number, run in enumerate(mg.history(loss)):
        title = f"{number} {run} {run.reverse} {run.state_names} {run.steps} {run.batch_axis}"
        for part in ("values", "grads", "future_grads", "initial_grads"):
            found |= {f"{title} {part} {name}": x for name, x in getattr(run, part).items()}
        for part in ("inputs", "input_grads", "real", "lengths"):
            arrays = getattr(run, part)
            members = arrays if isinstance(arrays, tuple) else leaves(arrays)
            found |= {f"{title} {part} {n}": x for n, x in enumerate(members) if x is not None}
    return found


def is_abridged(loss, backend="numpy"):
    """Check the history of `loss(backend)`, and tell whether it did without the explicit graph."""
    with nothing_is_short() as explicit:
        assert_agree(lambda backend: everything(loss(backend)), backend)
    return not explicit.called


def named(move):
    """Few names, so that a step often uses one twice."""

    def naming(draw):
        value = move(draw)
        return value.named(draw.choice(["a", "b", "state0"])) if draw.random() < 0.5 else value

    return naming


def check_random_cell(kind, seed, backend):
    cell, choose = kind(seed, wild=True, own=False), random.Random(seed)
    cell.moves = [named(move) for move in cell.moves if move not in (Draw.custom, Draw.opaque)]
    if choose.random() < 0.9:  # else the first step may be unlike the others
        cell.is_mixed = False
        cell.input_dtypes = [cell.dtype] * len(cell.inputs)
        cell.state_dtypes = [cell.dtype] * len(cell.states)
    run, _ = cell.problem(choose.choice([1, 2, 5, 9, 10]))

    def loss(backend):
        results = flat(run(backend))
        return weighted_sum(results if cell.pick is None else [results[n] for n in cell.pick])

    try:
        everything(loss(None))
    except ValueError as error:  # there is no step, or a name's shape changes
        with nothing_is_short() as explicit, pytest.raises(ValueError, match=re.escape(str(error))):
            everything(loss(backend))
        return not explicit.called
    return is_abridged(loss, backend)


@enough(kind=[RandomCell])
@np.errstate(all="ignore")
@pytest.mark.parametrize(("kind", "count"), [(RandomCell, 30), (EdgeCell, 15)])
def test_random_cells(kind, count):
    assert np.mean([check_random_cell(kind, seed, "numpy") for seed in range(count)]) > 0.7


FLAGS = np.random.default_rng(0).random((STEPS, 3))
OPTIONS = {
    "plain": {},
    "lengths": {"lengths": [7, 0, 3]},
    "mask and reset": {"mask": FLAGS > 0.3, "reset": FLAGS[::-1] > 0.7},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("frozen", "last"), [(False, False), (True, True)])
def test_a_deep_model(options, frozen, last, rng):
    ids = rng.integers(5, size=(STEPS, 3))
    lstm = nn.LSTM(2, 3, num_layers=2, bidirectional=True, dtype="float64")
    embedding, head = nn.Embedding(5, 2).double(), nn.Linear(3, 2).double()
    for parameter in [*lstm.parameters(), *embedding.parameters()]:
        parameter.requires_grad = not frozen

    def loss(backend):
        ys, (h, _) = lstm.compile(backend)(embedding(ids), **OPTIONS[options])
        return weighted_sum([head(h[-1] if last else ys[..., 2:5])])

    assert is_abridged(loss)


def test_a_layer_with_dropout_on_each_backend(compiled):
    gru, x = nn.GRU(2, 3, recurrent_dropout=0.5), mg.randn(STEPS, 3, 2)

    def loss(backend):
        mg.manual_seed(1)
        return weighted_sum([gru.compile(backend)(x, lengths=[9, 2, 5])[0]])

    assert is_abridged(loss, compiled)


def test_a_decoder_with_a_matrix_state_sends_gradients_to_what_it_attends_to():
    encoder, x, w = nn.GRU(2, 3), mg.randn(STEPS, 2, 2), mg.randn(3, 3)

    def loss(backend):
        memory, h = encoder.compile(backend)(x)

        def step(x, state):
            weights = mg.softmax((memory @ w * state["h"]).sum(-1), 0).named("weights")
            key = mg.tanh((weights[..., None] * memory).sum(0) + x["shift"].named("shift"))
            matrix = state["M"] / 2 + key[:, :, None] * key[:, None, :]
            return key, {"h": (matrix @ key[..., None])[..., 0], "M": matrix}

        xs = {"shift": x[..., :1], "unread": x}
        _, last = mg.scan(step, xs, {"h": h[0], "M": mg.zeros(2, 3, 3)}, backend=backend)
        return last["h"].sum()

    assert is_abridged(loss)


def test_a_step_that_draws_random_numbers_shows_those_that_it_drew():
    x, dropout = mg.randn(STEPS, 2, 3), nn.Dropout(0.5)

    def step(x, h):
        return (mg.tanh(dropout(x + h).named("kept") + mg.randn(2, 3)),) * 2

    def loss(backend):
        mg.manual_seed(1)
        return weighted_sum(mg.scan(step, x, x[0], reverse=True, backend=backend))

    assert is_abridged(loss)


def test_steps_that_the_loss_does_not_use_are_missing():
    x = mg.randn(STEPS, 2)

    def step(x, state):
        return (), (mg.tanh(x + state[0]).named("u") * 2, state[0], state[1])

    def loss(backend):
        return mg.scan(step, x, (mg.zeros(2),) * 3, backend=backend)[1][2].sum()

    assert is_abridged(loss)
    assert mg.history(loss("numpy"))[0].steps == list(range(STEPS))
    assert np.isnan(mg.history(loss("numpy"))[0].values["u"][-2:]).all()


def test_an_input_that_no_step_reads_is_none(scan):
    x = mg.randn(3, 2)
    ys, _ = scan(lambda x, h: (x[0] + h,) * 2, (x, x), x[0])
    assert mg.history(ys)[0].inputs[1] is None


def chunks(x, backend):
    rnn = nn.RNN(2, 2).compile(backend)
    return rnn(x, rnn(x)[1])[0]


def beside_an_explicit_run(x, backend):
    return nn.RNN(2, 2)(nn.RNN(2, 2).compile(backend)(x)[0])[0]


def gradient_penalty(x, backend):
    x.requires_grad = True
    ys, _ = nn.RNN(2, 2).compile(backend)(x)
    return ys + mg.grad(ys.sum(), x, create_graph=True)[0]


def scanning(step):
    return lambda x, backend: mg.scan(step, x, (x[0], x[1]), backend=backend)[1][0]


weight = mg.ones(2)
HARD = {
    "joined calls": chunks,
    "a gradient penalty": gradient_penalty,
    "an explicit run": beside_an_explicit_run,
    "states that take turns": scanning(lambda x, s: ((), (mg.tanh(s[1]), s[0] * x))),
    "named work on weights": scanning(lambda x, s: ((), (s[0] * (weight / 2).named("w"), s[1]))),
    "a nested scan": scanning(
        lambda x, s: ((), (mg.scan(lambda x, h: (h * x,) * 2, x, x[0])[0] + s[0], s[1]))
    ),
}


@pytest.mark.parametrize("case", HARD)
def test_the_explicit_graph_serves_where_a_few_steps_cannot(case):
    def loss(backend):
        mg.manual_seed(0)
        return weighted_sum([HARD[case](mg.randn(STEPS, 3, 2), backend)])

    assert not is_abridged(loss)


def test_only_jacobians_and_contributions_build_the_explicit_graph():
    lstm, x = nn.LSTM(2, 3, num_layers=2), mg.randn(abridged.SHORT + 1, 2, 2)
    expected = mg.history(lstm(x)[0].sum())[1]
    loss = lstm.compile("numpy")(x)[0].sum()
    with mock.patch.object(ScanCall, "expand", side_effect=AssertionError):
        run = mg.history(loss)[1]
        np.testing.assert_allclose(run.grads["c"], expected.grads["c"], atol=1e-5)
    for ask in (lambda r: r.jacobian(9, 7, "h", "c"), lambda r: r.contributions(lstm.weight_hh_l1)):
        np.testing.assert_allclose(ask(run), ask(expected), atol=1e-5)
    np.testing.assert_array_equal(mg.history(loss)[1].grads["c"], run.grads["c"])


def test_plots_need_no_explicit_graph():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    with nothing_is_short() as explicit:
        (run,) = mg.history(nn.RNN(2, 3).compile("numpy")(mg.randn(STEPS, 2, 2))[0].sum())
        for figure in (run.plot_gradients(), run.plot_gates(), run.plot_text("a" * STEPS, "h")):
            pyplot.close(figure)
    assert not explicit.called


def test_each_array_is_the_callers_own():
    x = mg.randn(STEPS, 2)
    ys, _ = mg.scan(lambda x, h: (mg.tanh(x + h).named("a"),) * 2, x, x[0], backend="numpy")
    with nothing_is_short():
        arrays = [x.numpy(), ys.numpy(), *everything(ys.sum()).values()]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_outputs_have_values_alone():
    ys, _ = nn.RNN(2, 3).compile("numpy")(mg.randn(STEPS, 2, 2))
    with nothing_is_short() as explicit:
        (run,) = mg.history(ys)
        np.testing.assert_array_equal(run.values["h"], ys.numpy())
        with pytest.raises(ValueError, match="needs the history of a float scalar"):
            run.grads  # noqa: B018
    assert not explicit.called


if __name__ == "__main__":
    np.seterr(all="ignore")
    outcomes = []
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        for kind in (RandomCell, EdgeCell):
            try:
                outcomes.append(check_random_cell(kind, seed, (sys.argv[3:] or ["numpy"])[0]))
            except Exception as error:
                outcomes.append(None)
                print(kind.__name__, seed, repr(error)[:300], flush=True)
    print(f"{outcomes.count(None)} failed, {outcomes.count(False)} explicit, of {len(outcomes)}")
