"""What a picture's formulas say is true, and they call each tensor what the equations do."""

import html
import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.viz.diagram import captions, titles
from minigrad.viz.formulas.boxes import BoxFormulas
from tests.cases import enough
from tests.viz.pencil import Formula, Missing, at_steps, layer_of
from tests.viz.random_models import B, RandomModel
from tests.viz.reading import VIEWS, Seen, lines


def plain(markup):
    text = re.sub("<SUB>(.*?)</SUB>", r"_{\1}", markup)
    return html.unescape(re.sub("<SUP>(.*?)</SUP>", r"^\1", text))


def as_printed(variable, step, letters):
    """Its numbers for sequence n, if formulas leave out its batch axis."""
    array = variable.pieces[step].value
    if variable.batch_axis is None:
        return array
    if letters["n"] >= B:
        raise Missing
    return array.take(letters["n"], variable.batch_axis)


class Boxes:
    """The graph's own numbers for each symbol of a picture."""

    def __init__(self, variables):
        self.named = {}
        for variable in variables.all:
            self.named.setdefault(variable.name, []).append(variable)

    def __call__(self, match, letters):
        base, lowered, layer = match["base"], match["long"] or "", layer_of(match)
        for variable in self.named.get((base, lowered, layer), ()):
            if not variable.is_timed:
                return as_printed(variable, 0, letters)
        tag, _, step = lowered.rpartition(",")

        def at(t):
            for variable in self.named[base, tag, layer]:
                if variable.is_timed and t in variable.pieces:
                    return as_printed(variable, t, letters)
            for start in self.named.get((base, f"{tag},init".lstrip(","), layer), ()):
                if step not in "ts" and (t < 0 or t == max(variable.pieces) + 1):
                    return as_printed(start, 0, letters)
            raise Missing

        return at_steps(step, letters, at)


@enough(seed=[0, 7])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("seed", range(8))
def test_each_formula_that_is_printed_in_full_gives_the_value_of_its_box(seed, view, monkeypatch):
    printed = []

    class Noting(BoxFormulas):
        def text(self, variable, step, *others):
            printed.append((self.variables, variable, step, super().text(variable, step, *others)))
            return printed[-1][-1]

    for module in (captions, titles):
        monkeypatch.setattr(module, "BoxFormulas", Noting)
    model = RandomModel(seed, lengths=(3, 4) if view == "ops" else (3, 4, 9), is_plain=True)
    source, count = mg.draw(model.loss, view, gradients=False).digraph.source, 0
    for variables, variable, step, formula in printed:
        assert formula in source
        text = plain(formula)
        if not text or re.search(r"cumsum|(?<![\w−+,])…", text):
            continue
        for t in variable.steps if step is None else [step]:
            letters = {"n": 1} | ({"t": t} if variable.is_timed else {})
            expected = as_printed(variable, t, letters)
            got = Formula(text, Boxes(variables))(letters)
            assert np.allclose(np.squeeze(got), expected, rtol=1e-4, atol=1e-8), text
            count += 1
    assert count


def heading(seen):
    return lines(seen.graph.graph_attr["label"])


def test_a_formula_keeps_its_steps():
    h, _ = nn.RNN(1, 2)(mg.randn(4, 1, 1))
    seen = Seen(((h[1:] - h[:-1]) ** 2).mean())
    assert seen.text[seen.boxes("loss")[0]][-1] == "L = Σ_t=1,…,3 sum((h_t − h_t−1)²) / 6"


@pytest.mark.parametrize("view", ["steps", "cell"])
def test_a_lag_is_written_as_one(view):
    w, states = mg.tensor(0.7, requires_grad=True, name="w"), [mg.zeros(1)] * 3
    for t, x in enumerate(mg.randn(6, 1)):
        with mg.timestep(t):
            states.append(mg.tanh(w * states[-1] + w * states[-3] + x))
    seen = Seen(states[-1].sum(), view)
    assert "h_t = tanh(w h_t−1 + w h_t−3 + x_t)" in heading(seen) + seen.titles


def test_attention_tells_the_encoders_states_from_the_decoders():
    memory, h = nn.GRU(3, 5)(mg.randn(3, 2, 3))
    cell, h = nn.GRUCell(5, 5), h[0]
    for _ in range(3):
        h = cell((mg.softmax((memory * h).sum(-1), 0).named("a")[..., None] * memory).sum(0), h)
    seen = Seen(h.sum(), layers=True)
    assert seen.text[seen.boxes("a_2")[0]][1] == "softmax(h_0…2(A) h_1(B))"


def test_the_folded_view_gives_each_step_its_own_target():
    W, h, loss = mg.tensor(0.5, requires_grad=True, name="W"), mg.ones(), 0
    for t, target in enumerate([0.5, 1, 3]):
        with mg.timestep(t):
            h = mg.tanh(W * h)
            loss = loss + (h - target) ** 2
    folded, unrolled = Seen(loss, "folded"), Seen(loss)
    assert folded.text[folded.boxes("L_t")[0]][1] == "(h_t − d_t)²"
    assert unrolled.text[unrolled.boxes("L_0")[0]][2] == "(h_0 − 0.5)²"


def test_a_tensor_has_one_name_in_every_view_and_in_the_equations():
    model = nn.Module()
    model.embed, model.rnn, model.head = nn.Embedding(5, 3), nn.LSTM(3, 4, 2), nn.Linear(4, 2)
    loss = model.head(model.rnn(model.embed(np.ones((2, 3), int)))[0]).sum()
    assert "v_t = W_head h_t⁽¹⁾ + b" in " ".join(str(mg.equations(loss)).split())
    for view in VIEWS:
        texts = [x for text in Seen(loss, view, layers=True).text.values() for x in text]
        assert any(re.search(r"W_head h_[t1]\(1\) \+ b", text) for text in texts)
    assert "c_t(0) = f_t(0) ⊙ c_t−1(0) + i_t(0) ⊙ g_t(0)" in Seen(loss, "cell", layers=True).titles


def test_a_users_name_is_kept_if_a_gate_has_it_too():
    z = nn.Linear(3, 5)(nn.GRU(2, 3)(mg.randn(2, 1, 2))[0]).named("z")
    assert Seen(z.sum(), show="z", layers=True).boxes("z_1")
    assert mg.equations(z.sum()).values["z"].shape == z.shape


def test_a_deep_step_is_drawn_and_derived():
    class Deep(nn.Cell):
        def __init__(self):
            super().__init__(2, 2)
            self.read, self.mix = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x, h):
            for _ in range(120):
                h = mg.tanh(self.mix(h) + self.read(x))
            return h

    assert mg.draw(Deep()).digraph.source.count(">tanh<") == 120


def test_lags_that_start_from_different_tensors_have_different_symbols():
    w, v = (mg.tensor(0.5, requires_grad=True, name=name) for name in "wv")
    states = [mg.tensor(1.0), mg.tensor(2.0)]
    for t, x in enumerate([1.0, -1.0, 0.5]):
        with mg.timestep(t):
            states.append(mg.tanh(w * states[-1] + v * states[-2] + x).named("h"))
    source = plain(mg.draw(states[-1] ** 2).digraph.source)
    assert "h_{−1}" in source and "h_{−2}" in source and "h_{init}" not in source


def test_a_formula_that_doubles_with_each_operation_is_cut_short():
    z = nn.RNN(2, 5)(mg.randn(3, 2, 2))[0]
    for _ in range(30):
        z = z + mg.tanh(z)
    assert (
        len(mg.draw(z.sum()).digraph.source) < 20_000 and len(str(mg.equations(z.sum()))) < 20_000
    )
