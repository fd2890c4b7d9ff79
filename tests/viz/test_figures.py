"""Figures from textbooks: which boxes and arrows they have, `show`, and `numbers=False`."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.viz.reading import VIEWS, Seen, lines


def weights(names, *shape):
    return [mg.tensor(0.3 * mg.randn(*shape), requires_grad=True, name=name) for name in names]


def output_fed_back(shape=(5,), hidden="h", steps=3):
    U, W, V = weights("UWV", shape[0], shape[0])
    x, y = (mg.randn(steps, *shape, name=name) for name in "xy")
    o, loss = mg.zeros(*shape), 0
    for t in range(steps):
        with mg.timestep(t):
            h = mg.tanh(W @ o + U @ x[t])
            o = (V @ (h.named(hidden) if hidden else h)).named("o")
            loss = loss + ((o - y[t]) ** 2).sum().named("L")
    return loss


def teacher_forced():
    U, W, R = weights("UWR", 5, 5)
    x, y, h, loss = mg.randn(3, 5, name="x"), mg.randn(3, 5, name="y"), mg.zeros(5), 0
    for t in range(3):
        with mg.timestep(t):
            h = mg.tanh(W @ h + U @ x[t] + (R @ y[t - 1] if t else 0)).named("h")
            loss = loss + ((h - y[t]) ** 2).sum().named("L")
    return loss


def joined_columns():
    F, G = weights("FG", 5, 8)
    h = np.zeros((5, 1))
    for t in range(3):
        with mg.timestep(t):
            z = np.vstack([h, np.eye(3)[:, [t]]])
            h = (mg.sigmoid(F @ z).named("f") * mg.tanh(G @ z)).named("h")
    return h.sum()


def skip_loop(states, lags=(1, 3), steps=6):
    """h_t = x_t + Σ h_{t − lag} / 2^lag, in a linear loop whose gradients are known."""
    states, x = list(states), mg.randn(steps, *states[0].shape, requires_grad=True)
    for t in range(steps):
        with mg.timestep(t):
            h = x[t]
            for lag in lags:
                h = h + 0.5**lag * states[-lag]
            states.append(h.named("h"))
    return states[-1].sum()


@pytest.mark.parametrize("shape", [(5,), (5, 1), (1,)])
def test_an_output_that_is_fed_back_passes_the_hidden_layer(shape):
    seen = Seen(output_fed_back(shape), numbers=False)
    assert {pair: label for pair, label in seen.arrows().items() if label} == {
        **{(f"o_{a}", f"h_{b}"): "W" for a, b in [("init", 0), (0, 1), (1, 2)]},
        **{(f"x_{t}", f"h_{t}"): "U" for t in range(3)},
        **{(f"h_{t}", f"o_{t}"): "V" for t in range(3)},
    }
    assert Seen(output_fed_back(shape), "folded").arrows()["o_t", "h_t"] == "W t − 1"


def test_a_hidden_layer_needs_no_name():
    arrows = Seen(output_fed_back(hidden=None)).arrows()
    assert [arrows[x] for x in [("o_0", "y_1"), ("x_1", "y_1"), ("y_1", "o_1")]] == [*"WUV"]


def test_a_constant_vector_is_no_second_input():
    (U, W, V), o = weights("UWV", 2, 2), mg.zeros(2)
    for t in range(2):
        with mg.timestep(t):
            o = (V @ mg.tanh(W @ o + U @ mg.ones(2) * t).named("h")).named("o")
    arrows = Seen(o.sum(), numbers=False).arrows()
    assert {a: x for (a, b), x in arrows.items() if b == "h_1"} == {"o_0": "W", "x_1": ""}


def test_an_arrow_to_a_lower_row_never_rises():
    diagram = Seen(output_fed_back()).diagram
    heights = {box.id: box.centre[1] for box in diagram.boxes}
    falling = [x for x in diagram.arrows if heights[x.target] < heights[x.source]]
    assert len(falling) == 3
    assert all((np.diff([y for _, y in arrow.curve]) <= 0).all() for arrow in falling)


def test_every_skipping_arrow_is_drawn_with_the_gradient_that_it_brings_back():
    seen = Seen(skip_loop([mg.zeros(1)] * 3, steps=5))
    back = {pair: float(number) for pair, number in seen.arrows(dashed=True).items()}
    totals = {4: 1, 3: 1 / 2, 2: 1 / 4, 1: 1 / 8 + 1 / 8, 0: 1 / 8 + 1 / 16}
    expected = {(f"h_{t}", f"h_{t - 1}"): totals[t] / 2 for t in range(1, 5)}
    expected |= {(f"h_{t}", f"h_{t - 3 if t > 2 else 'init'}"): totals[t] / 8 for t in range(1, 5)}
    expected["h_0", "h_init"] = totals[0] * (1 / 2 + 1 / 8)
    expected["loss", "h_4"] = 1
    assert back == pytest.approx(expected, abs=1e-3)
    assert {(b, a) for a, b in back} <= set(seen.arrows())


@pytest.mark.parametrize("is_learnt", [False, True])
def test_lags_that_start_from_different_tensors_share_the_initial_box(is_learnt):
    seen = Seen(skip_loop([mg.randn(5, requires_grad=is_learnt) for _ in range(3)]))
    assert {b for a, b in seen.arrows() if a == "h_init"} == {"h_0", "h_1", "h_2"}
    assert {a for a, b in seen.arrows() if b == "h_1"} == {"h_init", "h_0", "x_1"}


@pytest.mark.parametrize(("lags", "label"), [((3,), "t − 3"), ((1, 6), "t − 1, t − 6")])
def test_the_folded_view_gives_the_true_lags(lags, label):
    seen = Seen(skip_loop([mg.zeros(5)] * 6, lags, steps=40), "folded")
    assert seen.arrows()["h_t", "h_t"] == label


def test_an_input_that_numpy_joined_to_the_initial_state_has_its_box():
    arrows = Seen(joined_columns(), numbers=False).arrows()
    assert arrows["x_0", "h_0"] == arrows["x_1", "h_1"] == arrows["h_init", "h_0"] == "F, G"


def test_attention_on_the_initial_state_has_its_arrow():
    memory, cell, h = nn.GRU(1, 4)(mg.randn(2, 3, 1))[0], nn.GRUCell(4, 4), mg.zeros(3, 4)
    for t in range(2):
        with mg.timestep(t):
            h = cell((mg.softmax(memory * h, 0) * memory).sum(0).named("c"), h)
    assert ("h_init", "c_0") in Seen(h.sum()).arrows()


@pytest.mark.parametrize("make", [output_fed_back, teacher_forced])
def test_a_target_that_is_shown_stands_beside_its_loss(make):
    seen = Seen(make(), show="y")
    for t in range(3):
        assert (f"y_{t}", f"L_{t}") in seen.arrows()
        assert seen.at(*seen.boxes(f"y_{t}"))[1] == seen.at(*seen.boxes(f"L_{t}"))[1]


@pytest.mark.parametrize("lengths", [None, [3, 2]])
def test_a_gate_that_is_shown_has_its_own_gradient(lengths, on_backend):
    loss = on_backend(nn.LSTM(3, 5))(mg.randn(3, 2, 3), lengths=lengths)[0].sum()
    seen, (run,) = Seen(loss, show=["f", "o"]), mg.history(loss)
    for t in range(3):
        assert seen.norm(f"o_{t}") == pytest.approx(np.linalg.norm(run.grads["o"][t]), rel=0.05)
        assert seen.boxes(f"f_{t}") and not seen.boxes(f"i_{t}")
    assert seen.arrows() == Seen(loss).arrows()
    assert Seen(loss, "folded", show="f").boxes("f_t")


def test_a_cell_of_one_unit_shows_its_gates_numbers():
    loss = nn.GRU(1, 1)(mg.randn(2, 1, 1))[0].sum()
    seen, (run,) = Seen(loss), mg.history(loss)
    for name in "rzn":
        value = seen.text[seen.boxes(f"{name}_1")[0]][1].replace("−", "-")
        assert float(value) == pytest.approx(run.values[name][1].item(), abs=1e-3)
    assert not Seen(loss, numbers=False).boxes("r_1")


def test_a_string_is_one_name():
    loss = output_fed_back(hidden="hidden")
    assert Seen(loss, show="hidden").source == Seen(loss, show=["hidden"]).source


@pytest.mark.parametrize("view", [*VIEWS, "cell"])
def test_an_unknown_name_is_refused_with_the_known_ones(view):
    layer = nn.GRU(1, 2)
    with pytest.raises(ValueError, match=r"'rz'.*'h', 'n', 'r'.*'z'"):
        mg.draw(layer if view == "cell" else layer(mg.ones(2, 1))[0], view, show="rz")
    with pytest.raises(TypeError, match="takes names"):
        mg.draw(layer(mg.ones(2, 1))[0], view, show=3)


@pytest.mark.parametrize("view", VIEWS)
def test_without_numbers_there_are_symbols_and_arrows_alone(view):
    loss = output_fed_back((1,))
    bare, full = Seen(loss, view, numbers=False), Seen(loss, view)
    assert all(len(text) == 1 for text in bare.text.values())
    assert not re.search("δ|∂|log scale|shared", bare.source)
    assert not re.search(r"\d\.\d", " ".join([*bare.titles, *bare.arrows().values()]))
    assert len(bare.arrows()) == len(full.arrows())
    assert lines(bare.graph.graph_attr["label"])[0].startswith("loop")


@pytest.mark.parametrize("view", [*VIEWS, "cell"])
def test_every_id_reaches_the_svg_once(view):
    seen = Seen(nn.LSTM(1, 1)(mg.randn(2, 1, 1))[0].sum(), view)
    found = [x.get("id") for x in ElementTree.fromstring(seen.picture._repr_svg_()).iter()]
    elements = [*seen.diagram.boxes, *seen.diagram.arrows, *seen.diagram.frames]
    assert all(found.count(each.id) == 1 for each in elements)


def test_a_box_says_which_values_it_shows():
    outputs, _ = nn.RNN(3, 5)(mg.randn(9, 1, 3))
    y = nn.Linear(5, 1)(outputs).named("y")
    shown = {lines(box.label.title)[0]: box.values for box in Seen(y.sum()).diagram.boxes}
    ((node, (_, step)),) = shown["h_7"]
    assert step == 7 and np.array_equal(node.value, outputs.numpy()[7])
    ((node, (_, step)),) = shown["y_1"]
    assert step == 1 and np.array_equal(node.value, y.numpy())
    assert [step for _, (_, step) in shown["⋯"]] == [3, 4, 5]
