"""What the views show: their boxes, arrows and numbers, read back from the DOT."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.cases import enough
from tests.viz.reading import VIEWS, Seen, lines


def last_step_loss(layer, steps, **options):
    outputs, _ = layer(mg.randn(steps, 2, layer.input_size), **options)
    return F.mse_loss(nn.Linear(outputs.shape[-1], 1)(outputs[-1]), mg.ones(2, 1))


def halving(steps, w=0.5, dtype="float64"):
    """h ← w h on 4 units, so that the gradient norm at step t is 2 w^(steps - 1 - t)."""
    layer = nn.RNN(1, 4, nonlinearity="identity", bias=False, dtype=dtype)
    layer.weight_hh_l0.data = w * np.eye(4)
    return layer(np.zeros((steps, 1, 1)))[0][-1].sum()


def test_an_rnn_has_the_textbook_arrows():
    seen = Seen(last_step_loss(nn.RNN(3, 4), 2))
    assert seen.arrows() == {
        ("h_init", "h_0"): "W_hh",
        ("h_0", "h_1"): "W_hh",
        ("x_0", "h_0"): "W_ih",
        ("x_1", "h_1"): "W_ih",
        ("h_1", "v_1"): "W",
        ("v_1", "loss"): "",
    }
    assert set(seen.arrows(dashed=True)) == {("h_1", "h_0"), ("h_0", "h_init")}


def test_norms_are_shown_and_the_colour_darkens_with_them():
    seen = Seen(halving(6))
    lightness = []
    for t in range(6):
        assert seen.norm(f"h_{t}") == pytest.approx(2 * 0.5 ** (5 - t), rel=0.05)
        colour = seen.boxes(f"h_{t}")[0].attr["fillcolor"]
        lightness.append(np.dot(list(bytes.fromhex(colour[1:])), [0.21, 0.72, 0.07]))
    assert (np.diff(lightness) < 0).all()


def test_tiny_float32_norms_are_not_shown_as_zero():
    seen = Seen(halving(1000, 10 ** (-30 / 999), "float32"))
    assert seen.norm("h_0") == pytest.approx(2e-30, rel=0.05, abs=0)
    assert "994 steps" in seen.source


def test_zero_infinite_and_nan_gradients_each_have_their_own_look():
    outputs, _ = mg.scan(lambda x, h: (h * x,) * 2, np.array([1, np.nan, np.inf, 1, 1]), np.ones(1))
    seen = Seen(outputs[3].sum())
    boxes = [seen.boxes(f"h_{t}")[0] for t in (0, 1, 3, 4)]
    assert [seen.text[box][-1].split()[-1] for box in boxes] == ["NaN", "inf", "1", "0"]
    assert len({box.attr["fillcolor"] for box in boxes}) == 4
    assert ("h_4", "h_3") not in seen.arrows(dashed=True)


@pytest.mark.parametrize("lengths", [None, [3, 1]])
def test_stacked_bidirectional_rows_share_their_columns(lengths):
    layer = nn.LSTM(3, 4, 2, bidirectional=True, dropout=0.5)
    seen = Seen(last_step_loss(layer, 3, lengths=lengths))
    columns = []
    for t in range(3):
        boxes = seen.boxes(f"x_{t}") + seen.boxes(f"h_{t}") + seen.boxes(f"c_{t}")
        assert len(boxes) == 9
        (x,) = {seen.at(box)[0] for box in boxes}
        columns.append(x)
    assert columns == sorted(columns)
    for row, (first, second) in enumerate(zip(seen.boxes("h_0"), seen.boxes("h_1"))):
        edge = seen.graph.get_edge(*((second, first) if row % 2 else (first, second)))
        assert edge.attr["style"] != "dashed"
        assert lines(edge.attr["label"]) == [f"W_hh({row // 2}{',rev' * (row % 2)})"]


@pytest.mark.parametrize("shape", [(3, 3, 4), (9, 4)])
def test_a_head_on_all_steps_has_a_box_and_a_norm_at_each(shape):
    outputs, _ = nn.GRU(3, 4, batch_first=True)(nn.Embedding(5, 3)(np.ones((3, 3), int)))
    y = nn.Linear(4, 1)(outputs.reshape(shape)).named("y")
    seen = Seen((y.reshape(3, 3) * np.array([1, 10, 100])).sum())
    for t in range(3):
        assert seen.norm(f"y_{t}") == pytest.approx(3**0.5 * 10**t, rel=0.05)
        assert {a for a, b in seen.arrows() if b == f"y_{t}"} == {f"h_{t}"}
    assert len(seen.boxes("Embedding")) == 3


def test_outputs_that_read_the_input_or_the_old_state_have_arrows_from_them():
    W = mg.randn(2, 2, requires_grad=True)
    x = mg.randn(3, 1, 2)
    ys, _ = mg.scan(lambda x, h: ((h + x @ W).named("y"), h @ W + x), x, mg.zeros(1, 2))
    arrows = Seen(ys.sum()).arrows()
    assert {("h_init", "y_0"), ("h_0", "y_1"), ("x_0", "y_0"), ("x_1", "y_1")} <= set(arrows)


def test_an_input_that_is_longer_than_the_loop_is_still_drawn_by_step():
    W, x, h = mg.randn(2, 2, requires_grad=True), mg.randn(9, 1, 2), mg.zeros(1, 2)
    for t in range(2):
        with mg.timestep(t):
            h = h @ W + x[t]
    assert {("x_0", "h_0"), ("x_1", "h_1")} <= set(Seen(h.sum()).arrows())


def test_a_layer_called_again_goes_on_in_the_same_row():
    layer, state = nn.GRU(1, 2), None
    for _ in range(3):
        outputs, state = layer(mg.randn(1, 1, 1), state)
    seen = Seen(outputs.sum())
    xs, ys = zip(*map(seen.at, (seen.boxes(f"h_{t}")[0] for t in range(3))))
    assert len(set(xs)) == 3 and len(set(ys)) == 1


def test_what_mixes_the_steps_has_arrows_from_all_of_them():
    outputs, _ = nn.RNN(3, 4)(mg.randn(3, 3, 3))
    arrows = Seen(mg.softmax(outputs, 0).named("a")[0].sum()).arrows()
    assert {a for a, b in arrows if b == "a_0"} == {"h_0", "h_1", "h_2"}


@pytest.mark.parametrize("view", VIEWS)
def test_only_a_truncated_window_shows_a_cut(view):
    windows = mg.truncated(nn.LSTM(1, 2), mg.randn(4, 1, 1), every=2)
    first, second = (Seen(outputs.sum(), view) for outputs, _ in windows)
    assert "✂ cut" not in first.titles and "✂ cut" in second.titles


def test_a_decoder_of_the_same_length_comes_after_its_encoder():
    _, state = nn.GRU(3, 4)(mg.randn(2, 1, 3, name="a"))
    seen = Seen(nn.GRU(3, 4)(mg.randn(2, 1, 3, name="b"), state)[0].sum())
    order = [seen.at(seen.boxes(title)[0])[0] for title in ("a_0", "a_1", "b_0", "b_1")]
    assert (np.diff(order) > 0).all()
    assert ("h_1", "h_init") in seen.arrows() and ("h_init", "h_1") in seen.arrows(dashed=True)


def test_a_hand_written_loop_has_its_own_weights_on_its_arrows():
    U, W, V = (mg.randn(2, 2, requires_grad=True, name=name) for name in "UWV")
    h, loss = mg.zeros(3, 2), 0
    for t in range(2):
        with mg.timestep(t):
            h = mg.tanh(np.ones((3, 2)) @ U + h @ W.T)
            loss = loss + ((h @ V).named("y") ** 2).sum()
    assert Seen(loss).arrows() == {
        ("h_init", "h_0"): "W",
        ("h_0", "h_1"): "W",
        **{(f"x_{t}", f"h_{t}"): "U" for t in range(2)},
        **{(f"h_{t}", f"y_{t}"): "V" for t in range(2)},
        **{(f"y_{t}", "loss"): "" for t in range(2)},
    }


@pytest.mark.parametrize("lengths", [None, [2, 1]])
def test_the_ops_view_spells_out_the_lstm(lengths):
    seen = Seen(last_step_loss(nn.LSTM(3, 4), 2, lengths=lengths), "ops")
    assert {
        "①_1 = W_ih x_1 + b_ih",
        "②_1 = W_hh h_0 + b_hh",
        "③_1 = ①_1 + ②_1",
        "f_1 = σ(③_1[4:8])",
        "g_1 = tanh(③_1[8:12])",
        "c_1 = f_1 ⊙ c_0 + i_1 ⊙ g_1",
        "h_1 = o_1 ⊙ tanh(c_1)",
    } <= set(seen.titles)
    clusters = [each for each in seen.graph.subgraphs() if each.name.startswith("cluster")]
    assert [len(each) for each in clusters] == [19, 19]
    assert len(seen.boxes("W_hh")) == 2
    assert set(seen.arrows(dashed=True)) == {
        ("h_0 = o_0 ⊙ tanh(c_0)", "h_0"),
        ("c_0 = f_0 ⊙ c_init + i_0 ⊙ g_0", "c_0"),
    }


def test_a_graph_without_time_shows_values_and_signed_gradients():
    a, b = (mg.tensor(v, requires_grad=True, name=name) for name, v in [("a", 2.0), ("b", 5.0)])
    assert sorted(Seen(3 * (a - b)).text.values()) == [
        ["L = 3 (a − b)", "−9", "δ 1"],
        ["a", "2", "∂L/∂a = 3"],
        ["a − b", "−3", "δ 3"],
        ["b", "5", "∂L/∂b = −3"],
    ]
    assert a.grad is None


def test_the_folded_view_has_each_layer_once_with_its_loops():
    seen = Seen(last_step_loss(nn.LSTM(3, 4, 2), 30), "folded")
    states = seen.boxes("h_t") + seen.boxes("c_t")
    assert len(states) == 4 and all(seen.graph.has_edge(box, box) for box in states)
    total = 2 * np.sqrt(sum(0.25**k for k in range(6)))
    assert Seen(halving(6), "folded").norm("h_t") == pytest.approx(total, rel=0.03)


@pytest.mark.parametrize(
    ("steps", "shown"),
    [
        (None, [0, 1, 2, 17, 18, 19]),
        ([-1, 7], [7, 19]),
        (range(2), [0, 1]),
        (slice(None, None, 9), [0, 9, 18]),
    ],
)
def test_steps_chooses(steps, shown):
    seen = Seen(halving(20), steps=steps)
    assert [t for t in range(20) if seen.boxes(f"h_{t}")] == shown
    assert sum(map(int, re.findall(r">(\d+) steps?<", seen.source))) == 20 - len(shown)


@enough(view=["steps"])
@pytest.mark.parametrize("view", VIEWS)
def test_the_same_graph_gives_the_same_dot_and_survives_an_update(view):
    def loss_and_layer():
        mg.manual_seed(1)
        layer = nn.GRU(3, 4, 2, bidirectional=True)
        return last_step_loss(layer, 9), layer

    loss, layer = loss_and_layer()
    loss.backward()
    mg.optim.SGD(layer.parameters(), lr=1).step()
    assert Seen(loss, view).source == Seen(loss_and_layer()[0], view).source
    assert "δ" not in Seen(loss, view, gradients=False).source


def test_deep_graphs_are_drawn_or_refused_without_recursion():
    deep = halving(2)
    for _ in range(20_000):
        deep = deep + 1
    assert Seen(deep).norm("h_0") == 1
    with pytest.raises(ValueError, match=r"more than 1,000 boxes.*steps="):
        mg.draw(deep, "ops")
    with pytest.raises(ValueError, match="more than 1,000 boxes"):
        mg.draw(halving(600), steps=slice(None))


@pytest.mark.parametrize("view", VIEWS)
def test_names_are_shown_as_typed(view):
    names = ["enc::h", "a\\", '<b>&"', r"\N", "隠れ状態", "&amp;", "]]>", "it's"]
    W = mg.ones(1, requires_grad=True, name="<W>")
    states = tuple(mg.ones(1) for _ in names)

    def step(x, states):
        return x, tuple(each * W for each in states)

    _, final = mg.scan(step, mg.ones(2, 1), states, state_names=names, name="\\G\n\0")
    svg = ElementTree.fromstring(mg.draw(sum(final).sum(), view)._repr_svg_())
    texts = {each.text for each in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert texts >= {*names} and any("<W>" in text for text in texts)
    assert any(text.startswith(r"\G\n\x00") for text in texts)


@pytest.mark.parametrize(
    ("suffix", "start"),
    [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")],
)
def test_every_format_renders_in_silence(suffix, start, tmp_path, capfd):
    mg.draw(halving(2)).save(tmp_path / f"a b;$x.{suffix}")
    assert (tmp_path / f"a b;$x.{suffix}").read_bytes().startswith(start)
    assert capfd.readouterr() == ("", "")


def test_a_failed_render_leaves_the_old_file(tmp_path):
    picture, path = mg.draw(mg.ones(2).sum()), tmp_path / "a.png"
    path.write_text("old")
    picture.digraph.node("broken", "<<TABLE>>")
    with pytest.raises(RuntimeError, match="could not render"):
        picture.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("view", VIEWS)
def test_without_any_graphviz_only_dot_is_saved(view, tmp_path, monkeypatch):
    expected = Seen(halving(2), view).arrows()
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('no libglib')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert expected.items() <= Seen(halving(2), view).arrows().items()
    picture = mg.draw(halving(2), view)
    with pytest.raises(ImportError, match=r"no libglib.*winget.*brew.*apt install"):
        picture.save(tmp_path / "a.png")
    picture.save(tmp_path / "a.dot")
    assert (tmp_path / "a.dot").exists() and not (tmp_path / "a.png").exists()


@pytest.mark.parametrize(
    ("ask", "error", "words"),
    [
        (lambda loss: mg.draw(loss.numpy()), TypeError, "got ndarray"),
        (lambda loss: mg.draw(loss, "unrolled"), ValueError, "'steps', 'ops'"),
        (lambda loss: mg.draw(loss, steps=2), TypeError, r"range\(4\)"),
        (lambda loss: mg.draw(loss, steps=[0.5]), TypeError, "integers"),
        (lambda loss: mg.draw(loss, steps=[3]), ValueError, "are 0 to 2"),
        (lambda loss: mg.draw(loss, steps=[]), ValueError, "picks none"),
        (lambda loss: mg.draw(loss, "folded", [0]), ValueError, "Leave out steps"),
        (lambda loss: mg.draw(mg.ones(1), "steps"), ValueError, "needs time steps"),
        (lambda loss: mg.draw(mg.ones(1), steps=[0]), ValueError, "has none"),
        (lambda loss: mg.draw(loss).save("a.jpg"), ValueError, "must end in"),
    ],
)
def test_refusals(ask, error, words):
    with pytest.raises(error, match=words):
        ask(halving(3))
