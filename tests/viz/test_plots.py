"""The Matplotlib figures hold the numbers of the history."""

import io
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager, pyplot
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from tests.cases import enough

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


def powers(w, steps):
    """h ← w h from h = 1, with the loss on the last step but one."""
    w = mg.tensor(np.array(w, float), requires_grad=True, name="$w^$")
    outputs, _ = mg.scan(lambda x, h: (h * w + x,) * 2, np.zeros(steps), np.ones(w.shape))
    return mg.history(outputs[-2].sum())[0], w


def bars(ax):
    return [[bar.get_height() for bar in each] for each in ax.containers]


def test_a_small_weight_has_a_signed_bar_for_each_element():
    run, w = powers([-0.5, 2], 5)  # each of four steps adds w³ to the derivative of w⁴
    _, ax = pyplot.subplots()
    assert run.plot_contributions(w, ax=ax) is ax.figure
    assert bars(ax) == [[-0.125] * 4, [8] * 4] and ax.get_yscale() == "linear"
    assert [round(bar.get_center()[0]) for bar in ax.containers[1]] == [0, 1, 2, 3]
    assert [each.get_text() for each in ax.get_legend().get_texts()] == [
        "$w^$[0]: sum -0.5",
        "contribution to $w^$[0] is 0",
        "$w^$[1]: sum 32",
        "contribution to $w^$[1] is 0",
    ]
    ax.figure.savefig(io.BytesIO())


@enough(factor=[-0.1, -1e50])
@pytest.mark.parametrize("size", [1, 9])
@pytest.mark.parametrize("factor", [-0.1, -1e-50, -1e50])
def test_every_share_can_be_seen_over_many_powers_of_ten(size, factor):
    w = mg.tensor(np.zeros(size), requires_grad=True)
    _, h = mg.scan(lambda x, h: (h * np.float64(factor) + w * x,) * 2, np.ones(6), np.zeros(size))
    (ax,) = mg.history(h.sum())[0].plot_contributions(w).axes
    expected = factor ** np.arange(5.0, -1, -1)
    assert_allclose(bars(ax), [expected if size == 1 else 3 * abs(expected)])
    ax.figure.savefig(io.BytesIO())
    tips = ax.transData.transform([(0, y) for y in bars(ax)[0]])[:, 1]
    base = ax.transData.transform((0, 0))[1] if size == 1 else ax.bbox.y0
    assert (ax.bbox.y0 <= tips).all() and (tips <= ax.bbox.y1).all()
    assert (np.sign(bars(ax)[0]) * (tips - base)).min() > 5  # pixels


def echo(values):
    """A run whose h is `values`, (time, batch, units), and whose gradient by h is 2 h."""
    h, loss = mg.zeros(), 0
    for t, x in enumerate(np.array(values, float), 1):
        with mg.timestep(t):
            h = (0 * h + x).named("h")
            loss = loss + (h**2).sum()
    return mg.history(loss)[0]


def lines(figure):
    found = {}
    for each in figure.axes[0].texts:
        found[each.get_position()[1]] = found.get(each.get_position()[1], "") + each.get_text()
    return list(found.values())


def fills(figure):
    return figure.axes[0].collections[0].get_facecolor()


def test_tokens_take_the_colour_of_one_unit_or_of_the_gradient():
    run = echo([[[9, 9], [0, -2]], [[9, 9], [0, 0]], [[9, 9], [30, 1]], [[9, 9], [0, 0.05]]])
    figure = run.plot_text("abcd", "h", unit=1, row=1)
    assert_allclose(fills(figure), 0.4 + 0.6 * pyplot.get_cmap("RdBu_r")([0, 0.5, 0.75, 0.5125]))
    assert figure.axes[1].get_xlim() == (-2, 2)

    figure = run.plot_text(["one", "two", "three", "four"], "h", row=1)
    expected = 0.4 + 0.6 * pyplot.get_cmap("YlOrBr")((np.log10([4, 1, 2 * 901**0.5, 0.1]) + 1) / 3)
    expected[1] = 1  # white, for 0
    assert_allclose(fills(figure), expected)
    assert_allclose(figure.axes[1].get_xlim(), (0.1, 100))
    with pytest.raises(ValueError, match=r"2 unit.*got 2"):
        run.plot_text("abcd", "h", unit=2)


def test_a_padded_row_takes_its_tokens_with_or_without_the_padding():
    (run,) = mg.history(nn.GRU(2, 3)(mg.randn(6, 2, 2), lengths=[6, 4])[0].sum())
    short, padded = (fills(run.plot_text(each, "h", row=1)) for each in ("abcd", "abcd__"))
    assert_array_equal(short, padded[:4])
    assert_allclose(padded[4:, :3], 0.6)
    with pytest.raises(ValueError, match=r"5 tokens.* 6 steps, or 4 without"):
        run.plot_text("abcde", "h", row=1)
    with pytest.raises(ValueError, match=r"4 tokens.* 6 steps\."):
        run.plot_text("abcd", "h")


def test_text_stays_text_and_wraps_between_words():
    text = "a\tb\0\n\n" + "seven77 " * 8 + "too_long_for_it " + "x" * 80
    figure = echo(np.ones((len(text), 1, 1))).plot_text(text, "h")
    rest = ["seven77 " * 8, "too_long_for_it " + "x" * 56, "x" * 24]
    assert lines(figure) == ["a→b\\x00↵", "↵", *rest]
    words = [r"$\nonsense{$", r"\$", "_"]
    figure = echo(np.ones((3, 1, 1))).plot_text(words, "h", 0)
    figure.savefig(io.BytesIO())
    assert lines(figure) == ["".join(words)]


def test_wide_characters_get_two_columns_and_any_font_that_has_them(tmp_path, monkeypatch):
    font = TTFont(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif.ttf"))
    font["cmap"].getcmap(3, 10).cmap[ord("春")] = "A"
    for record in font["name"].names:
        record.string = "One Kanji"
    font.save(tmp_path / "kanji.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(tmp_path / "kanji.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    with pytest.warns(UserWarning) as caught:
        figure = echo(np.ones((40, 1, 1))).plot_text("春" * 39 + "夏", "h")
        figure.savefig(io.BytesIO())  # Matplotlib would warn of a character that its fonts lack
    (warning,) = (each for each in caught if "font" in str(each.message))
    assert "No installed font has 夏, so" in str(warning.message) and warning.filename == __file__
    assert lines(figure) == ["春" * 36, "春春春□"]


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


@pytest.mark.parametrize("reverse", [False, True])
def test_the_triangle_has_the_power_of_ten_of_each_term(reverse):
    w = mg.tensor(np.ones(4), requires_grad=True, name="$w^$")
    tiny = np.float64(1e-100)  # It underflows in four steps.
    outputs, _ = mg.scan(lambda x, h: (h * tiny + w,) * 2, np.ones(6), np.zeros(4), reverse=reverse)
    figure = mg.history(outputs.sum())[0].plot_contributions(w, by_loss=True)
    powers, zeros = (image.get_array() for image in figure.axes[0].images)
    t, k = np.indices((6, 6))
    lag = k - t if reverse else t - k
    expected = np.where((lag >= 0) & (lag < 4), np.log10(2) - 100 * lag, np.nan)
    assert_allclose(powers.filled(np.nan), expected)
    assert_array_equal(~zeros.mask, lag >= 4)
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize(("factor", "label"), [(0, "exactly 0"), (np.inf, "infinite or NaN")])
def test_a_triangle_with_nothing_on_its_scale_says_why(factor, label):
    w = mg.tensor(1.0, requires_grad=True)
    outputs, _ = mg.scan(lambda x, h: (h + w,) * 2, np.ones(3), 0.0)
    figure = mg.history(outputs.sum() * factor)[0].plot_contributions(w, by_loss=True)
    assert [each.get_text() for each in figure.axes[0].get_legend().get_texts()] == [label]
    figure.savefig(io.BytesIO())
