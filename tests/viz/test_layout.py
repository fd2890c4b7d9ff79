"""However awkward the model, nothing in its picture collides and nothing is left unconnected."""

import itertools
import re

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.cases import enough
from tests.viz.reading import Seen, lines, pygraphviz
from tests.viz.test_figures import joined_columns, output_fed_back, skip_loop, teacher_forced
from tests.viz.test_own_models import Normed, Tagger, attending

MODELS = [attending]


def model(function):
    MODELS.append(function)
    return function


@model
def ragged():
    layer = nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True, dropout=0.3)
    _, (h, _) = layer(mg.randn(3, 4, 3), lengths=[4, 1, 2])
    return F.mse_loss(nn.Linear(8, 1)(mg.concatenate([h[-2], h[-1]], -1)), mg.randn(3, 1))


@model
def flattened_tokens():
    e = nn.Embedding(9, 3, padding_idx=0)
    o, _ = nn.GRU(3, 4, batch_first=True, recurrent_dropout=0.2)(
        nn.Dropout(0.2)(e(np.ones((2, 20), int))), lengths=[20, 3]
    )
    return F.cross_entropy(nn.Linear(4, 9)(o.reshape(-1, 4)), np.ones(40, int))


@model
def attention_pooling():
    o, _ = nn.GRU(3, 4)(mg.randn(5, 2, 3))
    w = mg.softmax(nn.Linear(4, 1)(o), 0)
    return F.mse_loss(nn.Linear(4, 1)((w * o).sum(0)), mg.randn(2, 1))


@model
def attention():
    o, h = nn.GRU(3, 4)(mg.randn(3, 2, 3))
    cell = nn.GRUCell(7, 4)
    head = nn.Linear(4, 5)
    h = mg.tanh(nn.Linear(4, 4)(h[0]))
    ys = []
    for t in range(3):
        with mg.timestep(t):
            a = mg.softmax((o * h).sum(-1, keepdims=True), 0).named("a")
            h = cell(mg.concatenate([mg.randn(2, 3), (a * o).sum(0)], -1), h)
            ys.append(head(h))
    return F.cross_entropy(mg.stack(ys), np.ones((3, 2), int))


@model
def one_step():
    o, _ = nn.LSTM(3, 4)(mg.randn(1, 3))
    return (o**2).sum()


@model
def outputs():
    return nn.RNN(3, 4, 2)(mg.randn(4, 3))[0]


@model
def frozen():
    a = nn.RNN(3, 4)
    for p in a.parameters():
        p.requires_grad = False
    o, _ = nn.LSTM(4, 4)(a(mg.randn(5, 2, 3))[0])
    return o[-1].sum()


@model
def not_a_number():
    x = np.ones((4, 2, 3))
    x[2] = np.nan
    return nn.RNN(3, 4)(x)[0][-1].sum()


@model
def scalar():
    w = mg.tensor(0.2, requires_grad=True, name="w")
    h = mg.tensor(0.9)
    for t in range(3):
        with mg.timestep(t):
            h = w * h
    return h


@model
def custom_scan():
    W = mg.randn(4, 4, requires_grad=True, name="enc::W")
    head = nn.Linear(4, 2)
    h0 = mg.randn(4, requires_grad=True, name="a\\")

    def step(x, s):
        a, b = s
        b = 0.5 * b + x
        a = mg.tanh(a @ W.T + b)
        return head(a), (a, b)

    y, _ = mg.scan(
        step,
        mg.randn(3, 2, 4, name="隠れ状態 &amp;"),
        (h0.broadcast_to((2, 4)), mg.zeros(2, 4)),
        state_names=['<b>&"', "\\N"],
        name="\\G $x$",
    )
    return (y**2).mean() + (W**2).sum()


@model
def greedy():
    e, layer, head = nn.Embedding(5, 3), nn.LSTM(3, 4), nn.Linear(4, 5)
    _, s = nn.LSTM(3, 4)(mg.randn(9, 2, 3))
    tok = np.zeros((1, 2), int)
    loss = 0
    for t in range(9):
        with mg.timestep(t):
            o, s = layer(e(tok), s)
            z = head(o)
            tok = z.argmax(-1)
            loss = loss + F.cross_entropy(z, np.ones((1, 2), int))
    return loss / 9


@model
def cut_in_the_middle():
    c, head = nn.LSTMCell(3, 4), nn.Linear(4, 1)
    s = None
    hs = []
    for t, x in enumerate(np.ones((5, 2, 3))):
        if t == 3:
            s = mg.detach(s)
        with mg.timestep(t):
            s = c(x, s)
        hs.append(s[0])
    return sum(F.mse_loss(head(h), mg.randn(2, 1)) for h in hs)


@model
def encoder_decoder():
    _, s = nn.LSTM(3, 4, 2)(mg.randn(3, 2, 3))
    o, _ = nn.LSTM(3, 4, 2)(mg.randn(2, 2, 3), s)
    return (o**2).mean()


@model
def captioning():
    W = mg.randn(3, 4, requires_grad=True, name="W_image")
    h = mg.tanh(mg.randn(2, 3, name="image") @ W)
    return nn.GRU(3, 4)(mg.randn(3, 2, 3), h[None])[0].sum()


@model
def residual():
    x = mg.randn(4, 2, 4)
    o, _ = nn.GRU(4, 4)(x)
    y = nn.LayerNorm(4)(o + x)
    p, _ = nn.GRU(4, 4)(y)
    return ((p + y).mean(0) ** 2).sum()


@model
def nested():
    inner, outer = nn.GRU(3, 4), nn.GRUCell(4, 4)

    def step(x, h):
        h = outer(inner(x)[1][0], h)
        return h, h

    return mg.scan(step, mg.randn(3, 2, 2, 3), mg.zeros(2, 4))[1].sum()


@model
def penalty():
    x = mg.randn(3, 2, 3, requires_grad=True)
    y = nn.RNN(3, 4)(x)[0].sum()
    (g,) = mg.grad(y, [x], create_graph=True)
    return y + (g * g).sum()


@model
def stateless():
    layer = nn.Linear(3, 1)
    tot = 0
    for t in range(3):
        with mg.timestep(t):
            tot = tot + layer(mg.randn(2, 3)).sum()
    return tot


@model
def state_handed_on_unchanged():
    x, *start = (mg.randn(*shape, requires_grad=True) for shape in [(4, 2, 3), (2, 3), (2, 3)])
    y, s = mg.scan(lambda x, s: (s[0] * s[1], (mg.tanh(s[0] + x), s[1])), x, tuple(start))
    return y.sum() + s[0].sum() + s[1].sum()


@model
def normed():
    return Normed()(mg.randn(5, 2, 3))


@model
def tagger():
    return Tagger()(np.ones((9, 2), int))


@model
def skipping():
    return skip_loop([mg.zeros(5)] * 3, lags=(1, 2, 3), steps=9)


MODELS += [output_fed_back, teacher_forced, joined_columns]


@model
def top_down():
    U, W, R, F = (mg.randn(5, 5, requires_grad=True, name=name) for name in "UWRF")
    h, k = mg.zeros(5), mg.zeros(5)
    for t, x in enumerate(mg.randn(9, 5)):
        with mg.timestep(t):
            h = mg.tanh(U @ x + W @ h + F @ k).named("h")
            k = mg.tanh(R @ h).named("k")
    return k.sum()


@model
def one_unit():
    return nn.LSTM(1, 1, 2, bidirectional=True)(mg.randn(3, 1, 1))[0].sum()


HARDEST = [attending, ragged, greedy, skipping, custom_scan, flattened_tokens]


def numbers(text):
    return np.array(re.findall(r"-?[\d.]+", text), float)


def rectangle(node):
    half = 36 * np.array([float(node.attr["width"]), float(node.attr["height"])])
    return numbers(node.attr["pos"]), half


def curve(edge):
    """Points along an edge's Bézier curves."""
    controls, t = numbers(edge.attr["pos"]).reshape(-1, 2)[1:], np.linspace(0, 1, 60)[:, None]
    basis = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3])
    return np.vstack([basis @ controls[i : i + 4] for i in range(0, len(controls) - 1, 3)])


@enough(has_numbers=[True], make=HARDEST)
@pytest.mark.parametrize(
    ("view", "has_numbers"), [("steps", True), ("steps", False), ("ops", True), ("folded", True)]
)
@pytest.mark.parametrize("make", MODELS)
def test_nothing_collides(make, view, has_numbers, capfd):
    mg.manual_seed(0)
    graph = pygraphviz.AGraph(string=mg.draw(make(), view, numbers=has_numbers).digraph.source)
    boxes = {node: rectangle(node) for node in graph.nodes() if graph.degree(node)}
    for (a, half_a), (b, half_b) in itertools.combinations(boxes.values(), 2):
        assert (abs(a - b) >= half_a + half_b).any()

    points = np.vstack([curve(edge) for edge in graph.edges()])
    for node, (centre, half) in boxes.items():
        assert not (abs(points - centre) < half - 1).all(1).any(), f"an edge crosses {node}"
    for edge in graph.edges():
        if edge.attr["lp"]:
            letters = len(re.sub("<.*?>", "", edge.attr["label"].split("</TR>")[0]))
            inside = abs(points - numbers(edge.attr["lp"])) < [2.5 * letters, 6]
            assert not inside.all(1).any(), f"an edge crosses the label of {edge}"

    graph.draw(format="svg", prog="nop2")  # Graphviz warns of any text that does not fit its box
    assert "too small" not in capfd.readouterr().err
    if view == "ops":  # every operation leads to the result
        assert sum(not graph.out_degree(node) for node in graph.nodes()) == 1


def frames(graph):
    """The ops view's frames, by their headings."""
    clusters = (each for each in graph.subgraphs() if each.name.startswith("cluster"))
    return {lines(each.graph_attr["label"])[0]: each for each in clusters}


@enough(make=HARDEST[:2])
@pytest.mark.parametrize("make", MODELS)
def test_frames_hold_their_boxes_and_arrows_join_them_and_miss_the_headings(make):
    mg.manual_seed(0)
    graph = Seen(make(), "ops", steps=slice(None, None, 2)).graph
    for edge in graph.edges():
        tip, start = numbers(edge.attr["pos"]).reshape(-1, 2)[:2]
        for point, node in [(start, edge[0]), (tip, edge[1])]:
            centre, half = rectangle(node)
            assert abs((abs(point - centre) - half).max()) < 5, f"{edge} does not touch {node}"

    points = np.vstack([curve(edge) for edge in graph.edges()])
    for heading, frame in frames(graph).items():
        low, high = numbers(frame.graph_attr["bb"]).reshape(2, 2)
        for centre, half in map(rectangle, frame.nodes()):
            assert (low < centre - half).all() and (centre + half < high).all()
        inside = abs(points - numbers(frame.graph_attr["lp"])) < [3.8 * len(heading), 7]
        assert not inside.all(1).any(), f"an edge crosses {heading}"


def test_frames_stand_in_columns_and_rows_and_a_runs_steps_look_alike():
    outputs, _ = nn.LSTM(3, 4, 2, bidirectional=True)(mg.randn(3, 2, 3))
    seen = Seen(outputs.sum(), "ops")
    found = frames(seen.graph)
    runs = ["layer 0", "layer 0 reverse", "layer 1", "layer 1 reverse"]
    rows = [[found[f"LSTM {run} · step {t}"] for t in range(3)] for run in runs]
    edges = np.array([[numbers(frame.graph_attr["bb"]) for frame in row] for row in rows])
    left, bottom, right, top = edges.transpose(2, 0, 1)
    assert (right[:, :-1] < left[:, 1:]).all() and (top[:-1] < bottom[1:]).all()
    assert np.ptp(left + right, axis=0).max() < 1 and np.ptp(bottom + top, axis=1).max() < 1

    def reading_order(frame):
        boxes = sorted(frame.nodes(), key=lambda node: tuple(numbers(node.attr["pos"])[::-1]))
        return [lines(box.attr["label"])[0][0] for box in boxes]

    for first, *others in rows:
        assert all(reading_order(each) == reading_order(first) for each in others)
