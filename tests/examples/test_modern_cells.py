"""The eight cells against PyTorch and formulas, their benchmark's check, and associative recall."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn

CELLS = ["selective", "mLSTM", "delta", "attention", "CRF", "spiking", "block-diagonal", "TTT"]
SMALL = {"T": 12, "B": 3, "H": 10}
FURTHER = {
    "selective": {"N": 4},
    "mLSTM": {"I": 4, "heads": 2},
    "delta": {"I": 4},
    "attention": {"I": 4, "S": 5},
    "CRF": {},
    "spiking": {"I": 4},
    "block-diagonal": {"I": 4, "heads": 2},
    "TTT": {"I": 4, "heads": 2},
}


@pytest.fixture
def benchmark_file(example, monkeypatch):
    """`benchmark_file(name)` is that file of examples/benchmarks, as a module."""
    monkeypatch.syspath_prepend(Path(example("modern_cells").__file__).parent / "benchmarks")
    return example


@pytest.mark.parametrize("kind", CELLS)
def test_the_loss_and_every_gradient_are_pytorchs(kind, benchmark_file, torch):
    case = benchmark_file("cell_cases").CellCase(kind, SMALL | FURTHER[kind])
    expected = benchmark_file("cells_torch").contender(case)()
    for ours, theirs in zip(case.minigrad(None)(), map(np.asarray, expected), strict=True):
        assert theirs.any()
        assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def test_the_script_finds_every_compiled_gradient_right(example, report):
    gaps = example("modern_cells").main(["--steps", "12"])
    assert list(gaps) == CELLS
    assert all(gap < 1e-12 for gap in gaps.values())
    assert "Backend" in report(1)


def test_the_mlstms_running_maximum_changes_nothing(example):
    layer = nn.Recurrent(example("modern_cells").MLSTMCell, 3, 4, heads=1).double()
    xs, w = 3 * mg.randn(8, 3, dtype="float64").numpy(), layer.cells[0].state_dict()
    names = "query", "key", "value", "input_gate", "forget_gate"
    C, n = 0, 0
    for x, y in zip(xs, layer(xs)[0].numpy()):
        q, k, v, i, f = (w[f"{name}.weight"] @ x + w[f"{name}.bias"] for name in names)
        k, i, f = k / 2, np.exp(i), 1 / (1 + np.exp(-f))
        C, n = f * C + i * np.outer(v, k), f * n + i * k
        assert_allclose(y, C @ q / max(abs(n @ q), 1), rtol=1e-9)


def test_the_crf_sums_over_every_path(example):
    layer = nn.Recurrent(example("modern_cells").CRFCell, 3, 3).double()
    e, A = mg.randn(4, 3, dtype="float64").numpy(), layer.A_l0.numpy()
    totals = np.zeros(3)
    for path in itertools.product(range(3), repeat=5):  # the first tag comes before any input
        totals[path[-1]] += np.exp(A[path[:-1], path[1:]].sum() + e[range(4), path[1:]].sum())
    assert_allclose(layer(e)[0].numpy()[-1], np.log(totals), rtol=1e-12)


def test_the_benchmarks_potentials_keep_off_the_threshold(benchmark_file, monkeypatch):
    monkeypatch.setattr(benchmark_file("cell_cases"), "MARGIN", 0.05)
    case = benchmark_file("cell_cases").CellCase("spiking", {"T": 30, "B": 4, "I": 4, "H": 10})
    (run,) = mg.history(case.model(*case.inputs)[0])
    assert np.abs(run.values["v"] - 1).min() > 0.0499
    assert set(run.values["s"].ravel()) == {0, 1}


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_benchmark_stops_at_one_wrong_gradient(factor, benchmark_file):
    case = benchmark_file("cell_cases").CellCase("CRF", SMALL)
    loss, by_weight, by_input = case.minigrad(None)()
    wrong = {"peer": lambda: [loss, by_weight, factor * by_input]}
    with pytest.raises(SystemExit, match="input 0 from peer"):
        benchmark_file("cells").check_agreement(case, wrong)


def test_recall_asks_once_for_each_letter_and_hides_its_digit(example, rng):
    xs, answers = example("associative_recall").make_data(5, 20, rng)
    assert not xs[5:, :, 26:].any()
    for x, digits in zip(xs.swapaxes(0, 1), answers.T):
        letters = x[:, :26].argmax(-1)
        shown = dict(zip(letters[:5], x[:5, 26:].argmax(-1)))
        assert sorted(letters[5:]) == sorted(shown)
        assert_array_equal(digits, [shown[letter] for letter in letters[5:]])


def test_recall_is_learnt_by_the_delta_rule_and_not_by_the_lstm(example, report, no_c_compiler):
    recall = example("associative_recall")
    results = recall.main(["--updates", "100"])
    assert results["delta rule"].test_accuracy > 0.8
    assert results["LSTM"].test_accuracy < 0.3
    counts = [sum(p.size for p in each.model.parameters()) for each in results.values()]
    assert counts[0] <= counts[1] < 1.01 * counts[0]
    assert "commonest digit" in report(1)


def test_recalls_picture_shows_the_shares_that_finite_differences_give(example, rng):
    recall = example("associative_recall")
    model, x = recall.Recall("delta rule").double(), recall.make_data(3, 1, rng)[0].astype(float)
    squares = np.zeros((3, 3))
    for pair in range(3):
        nudges = np.zeros((6, 10, 36))  # a copy of the sequence for each digit
        nudges[pair, :, 26:] = 1e-6 * np.eye(10)
        squares[:, pair] = ((model(x + nudges) - model(x - nudges)).numpy() ** 2).sum((1, 2))
    expected = squares / squares.sum(1, keepdims=True)
    assert_allclose(recall.reliance(model, x[:, 0]), expected, rtol=1e-6)
