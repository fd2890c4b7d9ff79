"""Data that only the head reads is an input, with a box: neither a weight nor a target."""

import re

import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.viz.pencil import assert_lines_are_true
from tests.viz.reading import Seen

T, BATCH = 4, 11


class Model(nn.Module):
    def __init__(self, meet):
        self.meet, self.rnn, self.side = meet, nn.RNN(2, 5), nn.Linear(2, 5)
        size = meet(self, mg.ones(1, 1, 5), mg.ones(1, 1, 2)).shape[-1]
        self.head = nn.Linear(size, 3)

    def forward(self, x, s):
        return self.head(self.meet(self, self.rnn(x)[0], s))


WAYS = {
    "joined": lambda model, h, s: mg.concatenate([h, s], -1),
    "scaled and joined": lambda model, h, s: mg.concatenate([h, mg.tanh(s / 2)], -1),
    "through a layer": lambda model, h, s: mg.tanh(h + model.side(s)),
}


def loss_of(model, s):
    y = model.double()(mg.randn(T, BATCH, 2, dtype="float64"), s)
    return F.mse_loss(y, mg.randn(*y.shape, dtype="float64"))


@pytest.mark.parametrize(("name", "symbol"), [("s", "s"), (None, "x′")])
@pytest.mark.parametrize("way", WAYS)
def test_it_is_given_at_each_step(way, name, symbol):
    loss = loss_of(Model(WAYS[way]), mg.randn(T, BATCH, 2, dtype="float64", name=name))
    equations = mg.equations(loss)
    assert f"Given: x_t, {symbol}_t, d_t." in str(equations)
    assert_lines_are_true(equations, BATCH)
    for view, step in [("steps", 2), ("folded", "t")]:
        assert (f"{symbol}_{step}", f"z_{step}") in Seen(loss, view).arrows()


def test_what_is_joined_to_the_last_state_has_no_step():
    model = Model(lambda model, h, s: mg.concatenate([h[-1], s.reshape(-1, 2)], -1))
    loss = loss_of(model, mg.randn(BATCH, 2, dtype="float64", name="s"))
    assert "Given: x_t, s, d." in str(mg.equations(loss))
    assert ("s", "z_3") in Seen(loss).arrows()


def test_a_frozen_head_is_not_taken_for_one():
    model = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 1))
    outputs, _ = nn.RNN(2, 5)(mg.randn(T, BATCH, 2))
    expected = Seen(model(outputs).sum(), numbers=False)
    for weight in model.parameters():
        weight.requires_grad = False
    assert Seen(model(outputs).sum(), numbers=False).arrows() == expected.arrows()


@pytest.mark.parametrize(
    "meet",
    [
        lambda model, h, s: mg.concatenate([h[-1], mg.tanh(s.reshape(-1, 2))], -1),
        lambda model, h, s: h + model.side(s / 2),
        lambda model, h, s: h * s[..., :1],
        lambda model, h, s: model.rnn(h[..., :2] * s)[0],
    ],
)
def test_a_name_does_not_make_data_a_weight(meet):
    text = str(mg.equations(loss_of(Model(meet), mg.randn(BATCH, 2, dtype="float64", name="s"))))
    assert "∂L/∂s" not in text and "s" in re.findall(r"\w+", text.partition("Given:")[2])


def test_a_fixed_named_matrix_that_every_step_uses_is_a_weight():
    turned = mg.randn(3, 3, name="W").T
    xs = mg.randn(T, BATCH, 3, requires_grad=True)
    ys, _ = mg.scan(lambda x, h: (mg.tanh(x + h @ turned),) * 2, xs, mg.zeros(BATCH, 3))
    assert Seen(ys.sum()).arrows()["h_0", "h_1"] == "W"
