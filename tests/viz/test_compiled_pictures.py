"""A compiled layer is seen exactly as the explicit one is."""

import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn
from minigrad.autograd.core import topological
from tests.cases import enough


def losses(kind, lengths):
    """The same loss from the explicit layer and from the compiled one, each with its layer."""
    for backend in (None, "numpy"):
        mg.manual_seed(0)
        layer = kind(3, 4, 2, bidirectional=True, dropout=0.2, recurrent_dropout=0.2).double()
        layer.compile(backend)
        outputs, _ = layer(mg.randn(3, 2, 3), lengths=lengths)
        yield (outputs.named("y") ** 2).sum(), layer


@enough(kind=[nn.GRU])
@pytest.mark.parametrize(("kind", "lengths"), [(nn.RNN, None), (nn.GRU, [3, 1])])
def test_the_same_pictures_and_history(kind, lengths):
    (explicit, _), (compiled, layer) = losses(kind, lengths)
    before = [(node, node.inputs) for node in topological(compiled.node)]
    assert len(before) < len(topological(explicit.node))
    for view in ("steps", "ops", "folded"):
        assert mg.draw(compiled, view).digraph.source == mg.draw(explicit, view).digraph.source
    runs = mg.history(compiled)
    for got, expected in zip(runs, mg.history(explicit), strict=True):
        assert list(got.values) == list(expected.values)
        for name in expected.values:
            assert_allclose(got.values[name], expected.values[name], atol=1e-12)
            assert_allclose(got.grads[name], expected.grads[name], atol=1e-12)
    assert [(node, node.inputs) for node in topological(compiled.node)] == before
    compiled.backward()
    weight = layer.weight_hh_l0
    assert_allclose(runs[0].contributions(weight).sum(0), weight.grad, atol=1e-12)


@pytest.mark.parametrize("view", ["steps", "ops", "folded"])
def test_a_constant_output_is_drawn_alike(view):
    def source(backend):
        w, xs = mg.ones(2, requires_grad=True), mg.ones(3, 2)
        ys, h = mg.scan(lambda x, h: (mg.ones(2), h * w + x), xs, mg.zeros(2), backend=backend)
        return mg.draw(h.sum() + (ys * 2).sum(), view).digraph.source

    assert source("numpy") == source(None)
