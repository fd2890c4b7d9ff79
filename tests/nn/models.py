"""Layers and cells that several test files share.

All have the same sizes, so that a compiled backend builds few programs.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn

STEPS, BATCH, INPUTS, HIDDEN = 6, 2, 3, 5

LAYERS = {
    "rnn": nn.RNN,
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "textbook_gru": partial(nn.GRU, variant="textbook"),
}
each_kind = pytest.mark.parametrize("kind", LAYERS)


def make(kind, **options):
    return LAYERS[kind](INPUTS, HIDDEN, **{"dtype": np.float64, **options})


def as_state(members):
    return tuple(members) if len(members) > 1 else members[0]


def random_states(layer, rng, batch=BATCH):
    """One array for each member of the layer's state."""
    return [rng.normal(size=(len(layer.cells), batch, HIDDEN)) for _ in layer.cells[0].state_names]


class LayerNormLSTMCell(nn.Cell):
    """A cell as a user would write it, with public names only."""

    state_names = ("h", "c")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.gates = nn.Linear(input_size + hidden_size, 4 * hidden_size, bias=False)
        self.gate_norm = nn.LayerNorm(4 * hidden_size)
        self.cell_norm = nn.LayerNorm(hidden_size)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.gate_norm(self.gates(mg.concatenate([x, h], -1))).split(4, -1)
        c = mg.sigmoid(f) * c + mg.sigmoid(i) * mg.tanh(g)
        return mg.sigmoid(o) * mg.tanh(self.cell_norm(c)), c


class Tagger(nn.Module):
    """A simple RNN with a read-out at every step: the network of `tests.reference.rnn`."""

    def __init__(self, **options):
        self.rnn = make("rnn", **options)
        self.head = nn.Linear(HIDDEN, INPUTS, dtype=np.float64)

    def forward(self, x, state=None):
        outputs, state = self.rnn(x, state)
        return self.head(outputs), state

    def letters(self):
        """The parameters, by their letters in the reference."""
        rnn, head = self.rnn, self.head
        weights = {"U": rnn.weight_ih_l0, "W": rnn.weight_hh_l0, "b": rnn.bias_ih_l0}
        return {**weights, "V": head.weight, "c": head.bias}

    def reference_weights(self):
        weights = SimpleNamespace(**{key: each.numpy() for key, each in self.letters().items()})
        weights.b += self.rnn.bias_hh_l0.numpy()
        return weights
