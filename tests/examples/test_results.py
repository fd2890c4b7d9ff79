"""Each example, at a small size, learns its task or agrees with its formula."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image  # comes with Matplotlib

from tests.cases import enough


def test_sine_wave_beats_the_last_value_and_admits_that_regression_wins(example, report):
    errors = example("sine_wave").main(["--updates", "150"])
    assert errors["linear regression"] < errors["RNN"] < errors["the last value"] / 2
    assert "Linear regression wins" in report(2)


def test_bptt_by_hand_agrees_three_ways(example, report):
    gaps, lost = example("bptt_by_hand").main(["--steps", "6", "--seed", "1"])
    assert max(gaps["autograd"], gaps["mg.truncated"]) < 1e-12
    assert 0 < gaps["finite differences"] < 1e-7
    assert lost[0] > 0.1
    assert lost[-1] < 1e-12
    printed = report(2)
    assert f"{gaps['finite differences']:.1e}" in printed
    assert "All agree" in printed and "dh first differs at step 4" in printed


def test_rnn_gradient_measures_what_the_theory_says(example, report):
    results = example("rnn_gradient").main(["--steps", "20"])
    for w in (0.9, 1.0, 1.1):
        assert_allclose(results["powers"][w], w ** np.arange(21), rtol=1e-12)

    jacobians = results["spectral bound"]
    for norm, curve in jacobians.items():
        assert (curve <= norm ** np.arange(0, 21, 2) * (1 + 1e-12)).all()
    assert 0 < jacobians[0.8][-1] < 0.01
    assert jacobians[3.0][-1] > 100

    left = {cell: curve[-1] for cell, curve in results["gates"].items()}
    assert min(left["LSTM", 4], left["GRU", 4]) > 0.1
    assert max(left["LSTM", 0], left["GRU", 0], left["RNN", 0]) < 0.01

    ends = results["clipping"]
    assert abs(ends[1.1, False]) > 100
    assert ends[1.1, True] == pytest.approx(1, abs=1e-4)
    assert ends[0.8, True] == ends[0.8, False] == pytest.approx(0.8, abs=1e-4)
    assert "w^T" in report(1)


def test_rtrl_is_bptt_in_constant_memory_and_finds_the_edge_of_chaos(example, monkeypatch, report):
    monkeypatch.setattr(example("rtrl"), "GAINS", (0.5, 0.9, 2.0, 3.0))
    gap, memory, exponents = example("rtrl").main(["--steps", "64", "--units", "32"])
    assert gap < 1e-12
    assert memory["RTRL"][-1] < 2 * memory["RTRL"][1] and memory["BPTT"][-1] > 8 * memory["BPTT"][1]
    assert exponents[0.5] == pytest.approx(np.log(0.5), abs=0.08)
    assert exponents[0.9] < 0 < exponents[2.0] < exponents[3.0]
    assert "exponent" in report(1)


def test_the_adding_problem_marks_one_number_in_each_half(example, rng):
    x, y = example("long_memory").make_data(7, 500, rng)
    assert_array_equal(x[:3, :, 1].sum(0), 1)
    assert_array_equal(x[3:, :, 1].sum(0), 1)
    assert_allclose(y, x[..., 0].T[x[..., 1].T == 1].reshape(500, 2).sum(1))


@enough(length=[8])
@pytest.mark.parametrize(
    ("length", "models"), [(8, "LSTM attention"), (40, "RNN GRU LSTM attention")]
)
def test_long_memory_is_learnt_by_all_but_the_rnn(length, models, example, request, report):
    if length == 8:  # Building C would take longer than the training.
        request.getfixturevalue("no_c_compiler")
    arguments = f"--length {length} --updates 800 --models {models}"
    results = example("long_memory").main(arguments.split())
    assert list(results) == models.split()
    if rnn := results.pop("RNN", None):
        assert rnn.test_error > 0.1
        assert rnn.flows[0][0] < 1e-6 * rnn.flows[0][-1]
    for result in results.values():
        assert result.test_error < 0.01
        assert result.flows[1][0] > 1e-2 * np.median(result.flows[1])
    assert "always 1" in report(2)


def test_long_memory_stops_after_the_updates_that_it_is_given(example, no_c_compiler):
    results = example("long_memory").main(["--length", "4", "--updates", "3", "--models", "RNN"])
    assert list(results["RNN"].curve) == [0, 3]


def test_speakers_beats_the_nearest_mean(example, report):
    scores = example("speakers").main(["--epochs", "20"])
    assert 0.85 < scores["nearest mean frame"] < 0.95 < scores["bidirectional GRU"]
    assert "370 test utterances" in report(1)


def test_speakers_validates_without_reading_the_test_set(example, monkeypatch, report):
    speakers = example("speakers")
    monkeypatch.setattr(speakers, "read", {"train": speakers.read("train")}.__getitem__)
    seen, unseen = speakers.make_data(validate=True, seed=0)
    assert len({each.tobytes() for each in seen.frames + unseen.frames}) == 270
    assert_allclose(np.concatenate(seen.frames).mean(0), 0, atol=1e-4)
    assert speakers.main(["--validate", "--epochs", "5"])["bidirectional GRU"] > 0.6
    assert "90 validation utterances" in report(1)


def test_sunspots_beats_regression_before_the_test_period(example, report):
    errors = example("sunspots").main(["--validate", "--epochs", "12", "--networks", "1"])
    assert errors["LSTM 1"] < errors["linear regression"] < errors["the last value"]
    assert "1915 to 1957, the validation period" in report(1)


def test_sunspots_scores_the_last_fifth(example, report):
    errors = example("sunspots").main(["--epochs", "2", "--networks", "2"])
    assert errors["mean of the LSTMs"] < (errors["LSTM 1"] + errors["LSTM 2"]) / 2
    assert errors["mean of the LSTMs"] < errors["the last value"]
    assert "1957 to 2009, the test period" in report(1)


def test_sunspots_never_looks_ahead(example):
    seen, unseen = example("sunspots").make_data(np.arange(1000.0))  # each value is its own date
    for cases in (seen, unseen):
        assert_array_equal(cases.y - cases.x[:, -1], 12)
        assert_array_equal(np.diff(cases.x), 1)
    assert seen.y.max() <= unseen.x[0, -1]
    assert_array_equal(unseen.y, np.arange(800, 1000))


def test_custom_cell_agrees_on_every_backend_and_learns(example, report):
    differences, accuracy = example("custom_cell").main(["--steps", "20", "--updates", "350"])
    assert max(differences["numpy"], differences["auto"]) < 1e-4
    assert accuracy > 0.9
    printed = report(2)
    assert "agree with finite differences" in printed
    assert "speed-up" in printed


def test_the_gallery_makes_every_picture_that_its_page_shows(example, monkeypatch, report):
    gallery = example("gallery")
    monkeypatch.setattr(gallery, "shrink", lambda path: None)  # It takes as long as the drawing.
    gallery.main(["--out", "pictures"])
    report(len(gallery.PICTURES))
    page = (Path(gallery.__file__).parents[1] / "docs" / "gallery.md").read_text(encoding="utf-8")
    shown = {part.split(")")[0] for part in page.split("](images/")[1:]}
    assert shown
    assert shown <= {path.name for path in Path("pictures").iterdir()}


def test_the_gallery_gives_its_files_a_palette(example):
    example("gallery").main(["neuron", "--out", "."])
    with Image.open("neuron.png") as image:
        assert image.mode == "P"
