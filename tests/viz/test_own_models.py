"""Models that users write: what their pictures call things, and what they leave out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.autograd.ops import PRIMITIVES
from tests.cases import enough
from tests.viz.reading import VIEWS, Seen, lines


class NormedCell(nn.Cell):
    state_names = ("h", "c")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.U = nn.Parameter(mg.randn(input_size, hidden_size))
        self.W = nn.Parameter(mg.randn(hidden_size, hidden_size))
        self.norm_h, self.norm_c = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)

    def forward(self, x, state):
        h, c = state
        c = mg.sigmoid(x @ self.U + self.norm_h(h @ self.W)).named("f") * c
        return mg.tanh(self.norm_c(c)), c


class Normed(nn.Module):
    def __init__(self):
        self.layer, self.head = nn.Recurrent(NormedCell, 3, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.layer(x)[0]).sum()


class Tagger(nn.Module):
    def __init__(self):
        self.embed, self.rnn = nn.Embedding(6, 3), nn.GRU(3, 4, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 2))

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids), lengths=[3, 2])[0]).sum()


def attending(backend=None):
    mg.manual_seed(0)
    encoder, decoder = nn.GRU(3, 4).compile(backend), nn.GRUCell(6, 4)
    memory, state = encoder(mg.randn(5, 2, 3), lengths=[5, 2])
    is_real = np.arange(5)[:, None] < [5, 2]

    def decode(y, h):
        scores = mg.where(is_real, (memory * h).sum(-1), -np.inf)
        h = decoder(mg.concatenate([y, (scores.softmax(0)[..., None] * memory).sum(0)], -1), h)
        return h, h

    return mg.scan(decode, mg.randn(7, 2, 2), state[0], name="decoder", backend=backend)[0].sum()


def notes(seen):
    return lines(seen.graph.graph_attr["label"])


@enough(lengths=[None])
@pytest.mark.parametrize("backend", [None, "numpy"])
@pytest.mark.parametrize("lengths", [None, [4, 4]])
def test_a_state_that_is_handed_on_has_each_steps_own_gradient(lengths, backend):
    start = mg.ones(2, 2, requires_grad=True), mg.ones(2, 2, requires_grad=True)

    def step(x, state):
        return state[1] * x, (state[0] + x, state[1])

    ys, (h, k) = mg.scan(step, mg.ones(4, 2, 2), start, lengths, False, ["h", "k"], backend=backend)
    loss = ys.sum() + h.sum() + k.sum()
    (run,) = mg.history(loss)
    assert_allclose(run.grads["k"][:, 0, 0], [4, 3, 2, 1])
    assert_allclose(run.jacobian(3, 1, "k", "k")[0], np.eye(2))
    assert [Seen(loss).norm(f"k_{t}") for t in ("init", 0, 3)] == [10, 8, 2]
    assert {"k_0 = k_init", "k_3 = k_2"} <= set(Seen(loss, "ops").titles)


@pytest.mark.parametrize("view", VIEWS)
def test_a_functions_own_constants_are_not_inputs(view):
    class Model(nn.Module):
        def forward(self, ids):
            return nn.LSTM(8, 4)(F.one_hot(ids, 8))[0].sum()

    seen = Seen(Model()(np.zeros((3, 2), int)), view)
    assert not any("(8,)" in text for text in seen.text.values())
    arrow = {"steps": ("x_2", "z_2"), "folded": ("x_t", "z_t")}
    assert arrow.get(view, ("x_0…2", "z_t = one_hot(x_t)")) in seen.arrows()


def test_weights_of_one_name_go_by_their_modules():
    seen = Seen(Normed()(mg.randn(2, 2, 3)))
    arrows = seen.arrows()
    assert (arrows["h_0", "c_1"], arrows["h_1", "v_1"]) == ("W", "W_head")
    assert "shared by every step: U, W, W_norm_h, b_norm_h, W_norm_c, b_norm_c" in notes(seen)


def test_a_weight_that_acts_after_a_state_is_not_on_its_arrow():
    assert Seen(Normed()(mg.randn(2, 2, 3))).arrows()["c_0", "c_1"] == ""


def test_weights_that_nothing_else_tells_apart_get_letters_and_a_tied_one_has_one_name():
    first, second, third = (nn.Linear(2, 2, bias=False) for _ in range(3))
    third.weight = first.weight
    y = second(first(mg.randn(1, 2, name="x")).named("a")).named("b")
    assert {"a = W_a x", "b = W_b a", "z = W_a b"} <= set(Seen(third(y)).titles)


@pytest.mark.parametrize("backend", [None, "numpy"])
def test_a_layer_norm_is_one_operation(backend):
    seen = Seen(Normed().compile(backend)(mg.randn(2, 2, 3)), "ops")
    arrows = {(a.split(" = ")[0], b.split(" = ")[-1]) for a, b in seen.arrows()}
    assert {a for a, b in arrows if b == "norm_c(c_1)"} == {"c_1", "W_norm_c", "b_norm_c"}
    assert not any("sqrt" in title for title in seen.titles)


def test_a_cell_called_directly_has_distinct_inputs_and_stands_upright():
    cell, x = NormedCell(3, 4), mg.randn(2, 3)
    seen = Seen(cell(x)[0].sum())
    assert {"x U", "x′ W"} <= set(seen.titles) and "data" not in seen.titles
    assert seen.graph.graph_attr["rankdir"] == "BT"
    assert {"x", "x′", "x′′"} <= set(Seen(cell(x, tuple(mg.randn(2, 2, 4)))[0]).titles)


def test_a_padded_bidirectional_tagger():
    loss = Tagger()(np.ones((3, 2), int))
    arrows, operations = Seen(loss).arrows(), Seen(loss, "ops")
    assert (arrows["h_0", "h_1"], arrows["h_1", "h_0"]) == ("W_hh", "W_hh(rev)")
    assert (arrows["x_0", "e_0"], arrows["q_0", "v_0"]) == ("W_embed", "W_head")
    assert {"e_t = W_embed[x_t]", "q_t = [h_t; h_t]", "q_t ⊙ m_t"} <= set(operations.titles)
    assert "sequences of 2 to 3 steps; padded rows hold their state" in notes(operations)


def test_attention_reads_one_stack_of_the_encoders_states():
    seen = Seen(attending(), "ops")
    (memory,) = seen.boxes("h_0…4")
    assert seen.text[memory][1] == "5×2×4"
    assert seen.graph.out_degree(memory) == 3  # the left-out steps, and two products in the last
    frames = [each for each in seen.graph.subgraphs() if each.name.startswith("cluster")]
    headings = [lines(each.graph_attr["label"]) for each in frames]
    assert headings == [["GRU · step 4"], ["decoder · step 6"]]


def test_attention_in_the_steps_and_folded_views():
    seen = Seen(attending())
    assert len(seen.boxes("h_2")) == 1  # a gap would be no narrower than the step that it hid
    assert "GRU: sequences of 2 to 5 steps; padded rows hold their state" in notes(seen)
    folded = Seen(attending(), "folded").graph
    assert ["init, W_ih(dec)"] in [lines(edge.attr["label"]) for edge in folded.edges()]


@enough(view=["steps"])
@pytest.mark.parametrize("view", VIEWS)
def test_compiled_attention_looks_the_same(view):
    assert Seen(attending("numpy"), view).source == Seen(attending(), view).source


@enough(name=["index", "bitwise_and", "output", "leaf"])
@pytest.mark.parametrize("name", [*PRIMITIVES, "checked_ids", "output", "compiled_scan", "leaf"])
def test_a_users_primitive_is_drawn_alike_whatever_its_name(name):
    def sources(name):
        twice = mg.primitive(name, lambda x: 2 * x, lambda g, y, x: 2 * g)
        xs = mg.ones(2, 1, 3, requires_grad=True)
        ys, _ = mg.scan(lambda x, h: (twice(h + x),) * 2, twice(xs), mg.ones(1, 3))
        loss = twice(ys).max()
        assert mg.history(loss)[0].grads["h"].any()
        return [mg.draw(loss, view).digraph.source for view in ("steps", "ops")]

    for source, expected in zip(sources(name), sources("Q" * len(name))):
        assert source.count("->") == expected.count("->")
        assert source.count(f"{name}(") >= expected.count(f"{'Q' * len(name)}(")


def test_a_module_called_padding_is_drawn_like_any_other():
    def source(name):
        mg.manual_seed(0)
        head = type(name, (nn.Module,), {"forward": lambda self, x: mg.tanh(x) * 2})()
        _, h = nn.RNN(2, 3)(mg.randn(3, 1, 2))
        return mg.draw(head(h).sum()).digraph.source

    mine, other = source("padding"), source("pudding")
    assert mine.count("padding") == other.count("pudding") > 0


def test_a_causal_convolution_reads_no_later_step():
    x, conv = mg.randn(4, 2, 3), nn.Conv1d(3, 3, 2, padding=1)
    outputs, _ = nn.RNN(3, 5)(conv(x.transpose((1, 2, 0)))[..., :4].transpose((2, 0, 1)))
    seen = Seen(outputs.sum())
    columns = sorted(seen.at(box)[0] for box in seen.boxes("Conv1d"))
    edges = (seen.graph.out_edges(seen.boxes(f"x_{t}")[0]) for t in range(4))
    readers = [sorted(columns.index(seen.at(b)[0]) for _, b in each) for each in edges]
    assert readers == [[0, 1], [1, 2], [2, 3], [3]]
