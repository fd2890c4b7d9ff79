"""A small model shows all its numbers; and `labels`, `title` and `scale`."""

import html
import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.viz.diagram.labels import numbers_text
from tests.viz.reading import VIEWS, Seen, lines


def exercise(way):
    """h = tanh(U x + W h) and y = V h, whose numbers are worked out by hand in the notebook."""
    xs, targets = np.array([1.0, 2, -1]), np.array([0.5, 1, 0])
    if way == "marked":
        U, W, V = (mg.tensor(x, requires_grad=True, name=n) for n, x in zip("UWV", (0.5, 0.8, 1.5)))
        h, loss = 0.0, 0
        for t in range(3):
            with mg.timestep(t):
                h = mg.tanh(U * xs[t] + W * h)
                loss = loss + 0.5 * ((V * h).named("y") - targets[t]) ** 2
        return loss
    layer, head = nn.RNN(1, 1, bias=False).compile(way), nn.Linear(1, 1, bias=False)
    layer.weight_ih_l0.data, layer.weight_hh_l0.data, head.weight.data = [[0.5]], [[0.8]], [[1.5]]
    return ((head(layer(xs[:, None])[0]).named("y") - targets[:, None]) ** 2).sum() / 2


def table(seen):
    """Each row of the table under a picture, without its formulas."""
    rows = {}
    for node in sorted((x for x in seen.text if x.startswith("share")), key=seen.at):
        entry = re.sub(r"\(.* = (.*)\)", r"\1", seen.text[node][0])
        rows[seen.at(node)[1]] = f"{rows.get(seen.at(node)[1], '')} {entry}".strip()
    return [row.partition(" = ")[2].replace("+ −", "− ") for row in rows.values()]


@pytest.mark.parametrize("way", ["marked", None, "numpy"])
def test_every_number_of_an_exercise(way):
    seen = Seen(exercise(way))
    assert [seen.text[seen.boxes(f"h_{t}")[0]][1:] for t in ("init", 0, 1, 2)] == [
        ["0", "δ 0.277"],
        ["0.462", "δ 0.290 + 0.150 = 0.440"],
        ["0.879", "δ 0.477 + 0.346 = 0.823"],
        ["0.200", "δ 0.450"],
    ]
    assert seen.arrows(dashed=True) == {
        ("h_0", "h_init"): "0.277",
        ("h_1", "h_0"): "0.150",
        ("h_2", "h_1"): "0.346",
        ("y_0", "h_0"): "0.290",
        ("y_1", "h_1"): "0.477",
        ("y_2", "h_2"): "0.450",
    }
    assert seen.arrows()["h_0", "h_1"].endswith(" = 0.8")
    assert set(table(seen)) == {
        "0.289 = 0.346 + 0.375 − 0.432",
        "0.467 = 0 + 0.087 + 0.380",
        "0.429 = 0.089 + 0.279 + 0.060",
    }


def test_a_steps_own_loss_shows_its_target_and_a_share_its_formula():
    seen = Seen(exercise("marked"))
    assert seen.text[seen.boxes("L_1")[0]][1:] == ["0.051", "0.5 (y_1 − 1)²", "δ 1"]
    assert "+ (δa_h,1 h_0 = 0.087)" in seen.titles


def test_vectors_of_up_to_four_numbers_and_the_shares_of_left_out_steps():
    w = mg.tensor([1.0, -1.0], requires_grad=True, name="w")
    _, h = mg.scan(lambda x, h: (h, h + w * x), np.arange(10.0), mg.zeros(2))
    seen = Seen(h[0] - 2 * h[1], steps=[0, -1])
    assert seen.text[seen.boxes("h_9")[0]][1:] == ["[45, −45]", "δ [1, −2]"]
    assert table(seen) == ["[45, −90] = [0, 0] + [36, −72] + [9, −18]"]
    large = Seen(nn.RNN(1, 5)(mg.randn(2, 1))[0].sum())
    assert large.text[large.boxes("h_1")[0]][1] == "1×5" and not table(large)


def reading(words=3):
    model = nn.Module()
    model.embed, model.encoder, model.decoder = nn.Embedding(5, 3), nn.GRU(3, 5), nn.GRU(3, 5)
    _, h = model.encoder(model.embed(np.ones((words, 1), int)))
    return h.sum(), model.decoder(mg.randn(2, 1, 3), h)[0].sum()


def test_labels_stand_at_the_inputs():
    first, second = reading()
    assert {"x_0 “<b>”", "x_1 “ ”", "x_2 “\\\\n”"} <= set(
        Seen(first, labels=["<b>", " ", "\n"]).titles
    )
    titles = Seen(second, labels={"decoder": "ab"}).titles
    assert [title for title in titles if "“" in title] == ["x′_0 “a”", "x′_1 “b”"]
    assert "step 2 · “c”" in html.unescape(Seen(first, "ops", labels="abc").source)


@pytest.mark.parametrize("view", [*VIEWS, "cell"])
def test_a_title_is_shown_as_typed(view):
    seen = Seen(reading()[0], view, title="a <b> & c")
    assert lines(seen.graph.graph_attr["label"])[0] == "a <b> & c"


def test_a_fixed_scale_gives_one_norm_one_colour_in_any_picture():
    def colour(words, **options):
        seen = Seen(reading(words)[0], **options)
        return seen.boxes(f"h_{words - 1}")[0].attr["fillcolor"]

    assert colour(2) != colour(60) and colour(2, scale=(1e-3, 10)) == colour(60, scale=(1e-3, 10))
    assert colour(2, scale=(1e-3, 1e-2)) == colour(2, scale=(1e-9, 1e-8))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"labels": "abc"}, ValueError, r"dict of lists by run name, from \['encoder', 'decoder'"),
        ({"labels": {"decoder": "abc"}}, ValueError, "each of the 2 steps of 'decoder'; got 3"),
        ({"labels": {"other": "abc"}}, ValueError, "the runs are"),
        ({"labels": "abc", "view": "folded"}, ValueError, "Leave out"),
        ({"scale": (0, 1)}, ValueError, "0 < low < high"),
        ({"scale": 3}, ValueError, "0 < low < high"),
        ({"title": 3}, TypeError, "a string"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        mg.draw(reading()[1], **options)


@pytest.mark.parametrize(("count", "rows"), [(12, 12), (30, 24)])
def test_no_weight_is_left_out_of_the_table_without_a_word(count, rows):
    weights = [mg.tensor(0.1, requires_grad=True, name=f"w{k}") for k in range(count)]
    h = mg.tensor(1.0)
    for t in range(2):
        with mg.timestep(t):
            h = mg.tanh(sum(w * h for w in weights))
    assert len(table(Seen(h))) == rows
    assert (f"{rows} of the {count} weights" in mg.draw(h).digraph.source) == (rows < count)


def test_an_array_with_three_long_axes_is_written_row_by_row():
    assert numbers_text(np.arange(8.0).reshape(2, 2, 2)) == "[0, 1; 2, 3; 4, 5; 6, 7]"


@pytest.mark.parametrize("view", ["steps", "ops"])
def test_a_vector_that_is_multiplied_outside_the_steps_keeps_its_name(view):
    R, W = mg.randn(3, 7, requires_grad=True, name="R"), mg.randn(3, 3, requires_grad=True)
    h = R @ mg.randn(7, name="image")
    for t in range(3):
        with mg.timestep(t):
            h = mg.tanh(W @ h)
    assert "image" in Seen(h.sum(), view).titles
