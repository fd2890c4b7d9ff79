"""The Matplotlib figures hold the numbers of the history."""

import io
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


def scaling(w, steps, name="scan", state="h"):
    """h ← w h, with the loss on the last step but one."""
    w = np.float64(w)
    outputs, _ = mg.scan(
        lambda x, h: (h * w + x,) * 2, np.zeros(steps), np.ones(()), name=name, state_names=[state]
    )
    return mg.history(outputs[-2])[0]


def test_several_runs_share_a_log_axis_and_zeros_are_marked():
    (ax,) = scaling(0.5, 5).plot_gradients().axes
    assert scaling(1e-100, 5).plot_gradients(ax=ax, label="tiny") is ax.figure
    lines = {line.get_label(): line for line in ax.lines}
    assert ax.get_yscale() == "log"
    assert_allclose(lines["scan: h"].get_ydata(), [0.125, 0.25, 0.5, 1, np.nan])
    assert_allclose(lines["tiny: h"].get_ydata(), [1e-300, 1e-200, 1e-100, 1, np.nan])
    assert list(lines["tiny: h is 0"].get_xdata()) == [4]
    assert lines["scan: h"].get_color() != lines["tiny: h"].get_color()


def test_names_are_not_read_as_mathematics_or_hidden():
    run = scaling(0.5, 3, name=r"_$\nonsense{$", state="$^$")
    for figure in (run.plot_gradients(), run.plot_gates()):
        figure.savefig(io.BytesIO())  # raises on malformed mathematics
    assert "nonsense" in run.plot_gradients().axes[0].get_legend().get_texts()[0].get_text()


def test_heat_maps_show_each_gate_and_leave_padding_blank():
    mg.manual_seed(0)
    (run,) = mg.history(nn.LSTM(2, 3)(mg.randn(6, 2, 2), lengths=[6, 4])[0])
    maps = {ax.get_title("left"): ax.images[0] for ax in run.plot_gates(row=1).axes if ax.images}
    assert list(maps) == ["i", "f", "g", "o"]
    assert_array_equal(maps["f"].get_array()[:, :4], run.values["f"][:4, 1].T)
    assert maps["f"].get_array().mask[:, 4:].all()
    assert maps["f"].get_clim() == (0, 1) and maps["g"].get_clim() == (-1, 1)
    _, ax = pyplot.subplots()
    assert run.plot_gates("c", ax=ax) is ax.figure
    with pytest.raises(ValueError, match="Choose one"):
        run.plot_gates(ax=ax)
    with pytest.raises(ValueError, match="2 sequence"):
        run.plot_gates(row=2)


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[examples\]"'):
        scaling(0.5, 3).plot_gradients()
