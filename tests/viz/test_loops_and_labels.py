"""Loops as courses write them: what their pictures show, and what they say."""

import contextlib
import re

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.viz.reading import Seen, lines

MARKINGS = [contextlib.nullcontext, mg.timestep]


def weight(name, *shape):
    return mg.tensor(0.3 * mg.randn(*shape), requires_grad=True, name=name)


def heading(seen):
    return " ".join(lines(seen.graph.graph_attr["label"]))


def column(seen, title):
    (x,) = {seen.at(box)[0] for box in seen.boxes(title)}
    return x


def characters(steps, mark):
    U, W, V = weight("U", 4, 5), weight("W", 4, 4), weight("V", 5, 4)
    h, loss = np.zeros((4, 1)), 0
    for t in range(steps):
        with mark(t):
            h = mg.tanh(U @ np.eye(5)[:, [t % 5]] + W @ h)
            loss += -mg.log(mg.softmax(V @ h, 0).named("p")[(t + 1) % 5, 0])
    return loss


@pytest.mark.parametrize("w", [0, 0.5])
def test_a_dashed_arrow_shows_what_crosses_it(w):
    layer = nn.RNN(1, 16, nonlinearity="identity", bias=False)
    layer.weight_hh_l0.data = w * np.eye(16)
    seen = Seen(layer(np.ones((3, 1, 1)))[0].sum())
    crossing = {("h_2", "h_1"): "2.0e+00", ("h_1", "h_0"): "3.0e+00", ("h_0", "h_init"): "3.5e+00"}
    assert seen.arrows(dashed=True) == (crossing if w else {})
    assert ("dashed" in heading(seen)) == bool(w)
    assert seen.norm("h_1") == 4 * (1 + w)


@pytest.mark.parametrize("mark", MARKINGS)
def test_a_loop_over_cells_is_drawn_as_their_layer_is(mark):
    layer, x, h, k = nn.GRU(3, 4, 2), mg.randn(9, 2, 3), None, None
    for t in range(9):
        with mark(t):
            h = layer.cells[0](x[t], h)
            k = layer.cells[1](h, k)
    seen, expected = Seen(k.sum()), Seen(layer(x)[0][-1].sum())
    assert seen.arrows().keys() == expected.arrows().keys()
    assert seen.arrows(dashed=True) == expected.arrows(dashed=True)
    for title in ("h_init", "h_0", "h_8"):
        assert [seen.text[x] for x in seen.boxes(title)] == [
            expected.text[x] for x in expected.boxes(title)
        ]
    assert {"GRU A", "GRU B"} <= set(seen.frames)
    assert not any(re.fullmatch(r"[①-⑩]_\d+", title) for title in Seen(k, "ops").titles)


def test_an_output_that_is_fed_back_has_a_row_of_its_own():
    U, W, V = (weight(name, 2, 2) for name in "UWV")
    h, y = mg.zeros(1, 2), mg.ones(1, 2)
    for t in range(2):
        with mg.timestep(t):
            h = mg.tanh(y @ U + h @ W).named("h")
            y = (h @ V).named("y")
    assert Seen(y.sum()).arrows() == {
        **{(f"h_{a}", f"h_{b}"): "W" for a, b in [("init", 0), (0, 1)]},
        **{(f"y_{a}", f"h_{b}"): "U" for a, b in [("init", 0), (0, 1)]},
        **{(f"h_{t}", f"y_{t}"): "V" for t in range(2)},
        ("y_1", "loss"): "",
    }
    assert Seen(y.sum(), "folded").arrows()["y_t", "h_t"] == "U t − 1"


def test_a_token_that_is_fed_back_through_argmax_has_its_arrow():
    embed, cell, head = nn.Embedding(5, 3), nn.GRUCell(3, 4), nn.Linear(4, 5)
    token, h, loss = np.zeros(2, int), None, 0
    for t in range(3):
        h = cell(embed(token), h)
        logits = head(h).named("z")
        token, loss = logits.argmax(-1), loss + F.cross_entropy(logits, [t, t])
    assert {(a, b) for a, b in Seen(loss).arrows() if b[0] == "x"} == {
        ("z_0", "x_1"),
        ("z_1", "x_2"),
    }
    assert sum(a[:2] == "z_" and b[:2] == "x_" for a, b in Seen(loss, "ops").arrows(True)) == 2


def test_attention_stands_under_the_step_that_it_serves():
    memory, h = nn.GRU(3, 4)(mg.randn(2, 1, 3))
    cell, h = nn.GRUCell(4, 4), h[0]
    for _ in range(3):
        h = cell((mg.softmax((memory * h).sum(-1), 0)[..., None] * memory).sum(0).named("c"), h)
    seen = Seen(h.sum())
    assert column(seen, "c_2") == column(seen, "h_2") > column(seen, "c_1") > column(seen, "c_0")


def test_the_two_directions_of_a_layer_share_columns_whatever_they_read():
    _, h = nn.RNN(2, 3)(mg.randn(1, 2, 2))
    layer = nn.GRU(3, 3, bidirectional=True)
    for x in (h.broadcast_to((3, 2, 3)), mg.cumsum(mg.randn(3, 2, 3, requires_grad=True), 0)):
        seen = Seen(layer(x, lengths=[3, 2])[1].sum())
        assert len(seen.boxes("h_2")) == 2 and column(seen, "h_1") < column(seen, "h_2")


def test_a_direction_made_by_hand_runs_from_right_to_left():
    x, (forward, backward) = mg.randn(3, 1, 2), (nn.GRUCell(2, 2) for _ in range(2))
    fs, bs = [None], [None]
    for t in range(3):
        fs.append(forward(x[t], fs[-1]))
        bs.append(backward(x[2 - t], bs[-1]))
    seen = Seen(sum((f * b).sum() for f, b in zip(fs[1:], bs[:0:-1])))
    first, last = ([seen.at(box)[0] for box in seen.boxes(title)] for title in ("h_0", "h_2"))
    assert first == last[::-1] and first[0] < first[1]


def test_an_arrow_says_which_state_it_carries_if_not_the_first():
    _, (_, c) = nn.LSTM(1, 2)(mg.randn(2, 1, 1))
    assert Seen(c.sum()).arrows()["c_1", "loss"] == "c"


@pytest.mark.parametrize(
    ("loss_of", "formula"),
    [
        (lambda y, d: ((y - d) ** 2).sum() / 6, "Σ_t (y_t − d_t)² / 6"),
        (lambda y, d: mg.abs(y - d).mean(), "Σ_t abs(y_t − d_t) / 3"),
        (lambda y, d: F.mse_loss(y, d), "Σ_t (y_t − d_t)² / 3"),
        (lambda y, d: sum(0.5 * (y[t, 0, 0] - t) ** 2 for t in range(3)), "Σ_t L_t"),
    ],
)
def test_a_loss_has_its_formula(loss_of, formula):
    y = nn.Linear(2, 1)(nn.RNN(1, 2)(mg.randn(3, 1, 1))[0]).named("y")
    seen = Seen(loss_of(y, np.arange(3.0).reshape(3, 1, 1)))
    assert seen.text[seen.boxes("loss")[0]][-1] == f"L = {formula}"


def test_a_loss_too_long_to_write_has_only_its_name():
    loss = nn.RNN(1, 2)(mg.randn(3, 1, 1))[0].sum()
    for _ in range(30):
        loss = mg.tanh(loss) / 2
    seen = Seen(loss)
    assert len(seen.text[seen.boxes("loss")[0]]) == 2  # and its value


def test_names_are_never_cut():
    model = nn.Module()
    model.enclosure, model.encore = nn.GRU(1, 1), nn.GRU(1, 1)
    labels = Seen(model.encore(model.enclosure(mg.randn(2, 1, 1))[0])[0].sum()).arrows().values()
    assert {"W_ih(enclosure)", "W_ih(encore)"} <= set(labels)


def test_a_character_model_on_columns():
    loss = characters(20, mg.timestep)
    seen = Seen(loss)
    assert seen.arrows()["x_19", "h_19"] == "U" and seen.arrows()["h_19", "p_19"] == "V"
    assert seen.text[seen.boxes("L_19")[0]][2] == "−d_19ᵀ log(p_19)"
    (run,) = mg.history(loss)
    assert run.state_names == ("h",) and run.inputs.shape == (20, 5, 1)
    assert run.plot_gates("h").axes[0].images[0].get_array().shape == (4, 20)


def test_a_large_graph_without_steps_shows_its_ends_and_points_to_timestep():
    loss = characters(40, contextlib.nullcontext)
    seen, whole = Seen(loss), Seen(loss, steps=slice(None))
    assert len(seen.titles) < 35 and "mg.timestep" in heading(seen)
    assert ["⋯", f"{40 * 9 - 14} operations"] in seen.text.values()
    assert len(whole.titles) > 40 * 9 and "mg.timestep" not in heading(whole)


def test_an_unmarked_loop_after_a_run_is_no_tangle_either():
    cell, h = nn.GRUCell(1, 2), nn.GRU(1, 2)(mg.randn(2, 1, 1))[1][0]
    for _ in range(50):
        h = (cell(mg.ones(1, 1), h) + h) / 2
    seen = Seen(h.sum())
    assert len(seen.titles) < 20 and "mg.timestep" in heading(seen)


def test_a_layer_that_runs_once_for_each_sentence_is_one_box_each_time():
    words, sentences = nn.RNN(1, 2), nn.GRU(2, 2)
    seen = Seen(sentences(mg.concatenate([words(x)[1] for x in mg.randn(6, 9, 1, 1)]))[1].sum())
    assert [seen.at(box)[0] for box in seen.boxes("RNN")] == [
        column(seen, f"h_{t}") for t in range(6)
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("view", ["steps", "ops"])
def test_the_step_at_which_a_value_or_a_gradient_stops_being_finite_is_shown(view):
    def shown(x, w):
        _, h = mg.scan(lambda x, h: (h, h * w + x), x, mg.zeros(1, requires_grad=True))
        titles = {
            title.split(" = ")[0]
            for title in Seen(h.sum(), view).titles
            if view == "steps" or "=" in title
        }
        return {t for t in range(3, 37) if f"h_{t}" in titles}

    x = np.zeros((40, 1), np.float32)
    assert shown(x, 1) == set()
    assert shown(x, 1e4) == {29}  # ten steps from the end it is 1e40
    x[17] = np.nan
    assert shown(x, 1) == {17}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_that_reaches_only_a_weights_gradient_is_pointed_out():
    U, x = weight("U", 1), np.ones((30, 1))
    x[12] = 0
    seen = Seen(mg.scan(lambda x, h: (h, h + mg.sqrt((U * x) ** 2)), x, mg.zeros(1))[1].sum())
    assert "The gradient of U" in heading(seen) and seen.boxes("h_12")


def test_a_mask_that_each_step_is_given_anew_is_no_input():
    memory, cell, h = nn.GRU(1, 4)(mg.randn(2, 3, 1))[0], nn.GRUCell(4, 4), mg.zeros(3, 4)
    for t in range(3):
        with mg.timestep(t):
            scores = (memory * h).sum(-1, keepdims=True) + np.where(np.eye(2, 3), 0, -9)[..., None]
            h = cell((mg.softmax(scores, 0) * memory).sum(0), h)
    assert sorted(title for title in Seen(h.sum()).titles if title[0] == "x") == ["x_0", "x_1"]


def test_a_summary_that_is_joined_to_each_input_keeps_the_steps_apart():
    z = nn.GRU(1, 2)(mg.randn(2, 3, 1, name="source"))[1].broadcast_to((3, 3, 2))
    joined = mg.concatenate([mg.randn(3, 3, 1, name="token"), z], -1).named("u")
    arrows = Seen(nn.GRU(3, 2)(joined)[0].sum()).arrows()
    assert [{a for a, b in arrows if b == f"u_{t}"} for t in range(3)] == [
        {f"token_{t}", "h_1"} for t in range(3)
    ]


def test_stacked_states_of_one_name_are_written_as_layers():
    W, states = weight("W", 5, 5), [mg.zeros(5), mg.zeros(5)]
    for t, h in enumerate(mg.randn(2, 5)):
        with mg.timestep(t):
            for layer in range(2):
                states[layer] = h = mg.tanh(h + states[layer] @ W).named("h")
    assert ("h_1(1)", "h_1(2)") in Seen(h.sum(), layers=True).arrows()
