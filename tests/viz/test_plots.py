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


def heat_maps(figure):
    return {ax.get_title("left"): ax.images[0] for ax in figure.axes if ax.images}


def test_names_are_not_read_as_mathematics_or_hidden():
    name, state = r"_$\nonsense{$", r"$^$ \$"
    run = scaling(0.5, 3, name=name, state=state)
    curves, maps = run.plot_gradients(), run.plot_gates()
    for figure in (curves, maps):
        figure.savefig(io.BytesIO())  # raises on malformed mathematics
    assert curves.axes[0].get_legend().get_texts()[0].get_text() == f"{name}: {state}"
    assert maps.get_suptitle() == name and list(heat_maps(maps)) == [state]


def test_the_users_own_lines_keep_matplotlibs_rules():
    _, ax = pyplot.subplots()
    ax.axhline(1)
    ax.plot([1, 2], label=r"$\lambda^t$")
    scaling(0.5, 3).plot_gradients(ax=ax, label="_a")
    scaling(0.5, 3).plot_gradients(ax=ax, label="b")
    entries = {each.get_text(): each.get_parse_math() for each in ax.get_legend().get_texts()}
    assert list(entries) == [r"$\lambda^t$", "_a: h", "_a: h is 0", "b: h", "b: h is 0"]
    assert list(entries.values()) == [True, False, False, False, False]


def test_heat_maps_show_each_gate_and_leave_padding_blank():
    mg.manual_seed(0)
    (run,) = mg.history(nn.LSTM(2, 3)(mg.randn(6, 2, 2), lengths=[6, 4])[0])
    maps = heat_maps(run.plot_gates(row=1))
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


@pytest.mark.parametrize("batch", [1, 2])
def test_heat_maps_of_column_vectors_have_a_row_for_each_unit(batch):
    mg.manual_seed(0)
    W, h, loss = mg.randn(4, 4, requires_grad=True), mg.randn(4, batch), 0
    for t in range(3):
        with mg.timestep(t):
            h = mg.tanh(W @ h).named("h")
            loss = loss + h.sum(0).named("each").sum().named("all")
    (run,) = mg.history(loss)
    maps = heat_maps(run.plot_gates("h", "each", "all", row=batch - 1))
    assert_array_equal(maps["h"].get_array(), run.values["h"][:, :, -1].T)
    assert_array_equal(maps["each"].get_array(), [run.values["each"][:, -1]])
    assert_array_equal(maps["all"].get_array(), [run.values["all"]])
    with pytest.raises(ValueError, match=f"{batch} sequence"):
        run.plot_gates(row=batch)


def test_heat_maps_span_the_steps_that_a_tensor_has_even_if_it_is_nan():
    h = one = mg.ones(1, 2, requires_grad=True)
    for t in range(1, 6):
        with mg.timestep(t):
            extra = mg.exp(one - 1).named("sometimes") if t in (2, 3) else 0
            h = ((h.sum() * np.nan).named("bad") + extra + h).named("h")
    maps = heat_maps(mg.history(h)[0].plot_gates("sometimes", "bad"))
    assert maps["sometimes"].axes.get_xlim() == (1.5, 3.5)
    assert maps["sometimes"].get_array().tolist() == [[1, 1], [1, 1]]
    assert maps["bad"].axes.get_xlim() == (0.5, 5.5)
    assert maps["bad"].get_array().mask.tolist() == [[True] * 5]


@pytest.mark.parametrize("plot", ["plot_gates", "plot_gradients"])
def test_a_notebook_that_shows_a_figure_does_not_find_it_open_afterwards(plot, monkeypatch):
    draw = getattr(scaling(0.5, 3), plot)
    assert not hasattr(draw(), "_repr_mimebundle_")  # in a console, its window must stay
    monkeypatch.setattr(pyplot, "get_backend", lambda: "module://matplotlib_inline.backend_inline")
    figure = draw()
    number = figure.number
    assert pyplot.fignum_exists(number)
    assert figure._repr_mimebundle_(include=None, exclude=None) is None
    assert not pyplot.fignum_exists(number)


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[examples\]"'):
        scaling(0.5, 3).plot_gradients()
