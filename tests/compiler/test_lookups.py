"""An input product that is taken once for each entry of a small vocabulary changes no result."""

import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import in_c_too
from tests.compiler.comparing import (
    assert_agree,
    history_of,
    outcome,
    warm,
)


class TwoProducts(nn.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.gate, self.drop = nn.Linear(input_size, hidden_size), nn.Dropout()
        self.w = nn.Parameter(mg.randn(hidden_size, input_size))

    def forward(self, x, h):
        return self.gate(x).sigmoid() * self.drop(h) + mg.tanh(x @ (2 * self.w).T)


@in_c_too(frozen=["layer"])
@pytest.mark.parametrize(
    ("cell", "frozen"),
    [(nn.GRUCell, None), (nn.GRUCell, "table"), (TwoProducts, None), (TwoProducts, "layer")],
)
def test_many_tokens_of_a_small_vocabulary(cell, frozen, compiled, rng):
    embed, ids = nn.Embedding(4, 3, dtype="float64"), rng.integers(4, size=(5, 6))
    layer = nn.Recurrent(cell, 3, 2, bidirectional=True, batch_first=cell is TwoProducts).double()
    for weight in {None: [], "table": [embed.weight], "layer": layer.parameters()}[frozen]:
        weight.requires_grad = False

    def compute(backend):
        mg.manual_seed(0)
        results = warm(mg.compile(lambda ids: layer(embed(ids)), backend), ids)
        return outcome(results, [embed.weight, *layer.parameters()]) | history_of(results[0].sum())

    assert_agree(compute, compiled)
