"""Steps with a loop or a scan inside, which is written out, and steps with many nests."""

import re

import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import enough
from tests.compiler.comparing import assert_same_scan, program_of, variable


@enough(steps=[3])
@pytest.mark.parametrize(("steps", "reverse"), [(3, False), (50, True)])
@pytest.mark.parametrize("inner_backend", [None, "auto"])
def test_a_scan_inside_a_step(steps, reverse, inner_backend, compiled, rng):
    w = variable(rng, 4, 4, scale=0.5)

    def inner(x, h):
        return h, mg.tanh(h @ w + x)

    def step(x, h):
        ys, h = mg.scan(inner, x, h, reverse=reverse, backend=inner_backend)
        return ys, h

    xs, h = variable(rng, 3, steps, 2, 4), variable(rng, 2, 4)
    assert_same_scan(step, xs, h, compiled, [w])


@pytest.mark.parametrize(
    ("inner_backend", "compiled"), [(None, "numpy"), ("auto", "native")], indirect=["compiled"]
)
def test_a_layer_inside_a_step(inner_backend, compiled, rng):
    layer = nn.LSTM(4, 2, bidirectional=True).double().compile(inner_backend)

    def step(x, h):
        ys, _ = layer(x + h)
        return ys[-1], ys.mean(0)

    xs, h = variable(rng, 3, 5, 2, 4), variable(rng, 2, 4)
    assert_same_scan(step, xs, h, compiled, list(layer.parameters()), reverse=True)


def test_a_loop_over_a_cell_inside_a_padded_step(compiled, rng):
    cell = nn.GRUCell(3, 4).double()

    def step(x, h):
        for _ in range(12):
            h = cell(x, h)
        return h, h

    xs, h = variable(rng, 4, 3, 3), variable(rng, 3, 4)
    assert_same_scan(step, xs, h, compiled, list(cell.parameters()), lengths=[4, 1, 2])


def test_no_nest_grows_with_the_step(c_compiler, rng):
    def longest_nest(substeps):
        def step(x, h):
            for _ in range(substeps):
                h = h + 0.1 * (x - h * h * h)
            return h, h

        xs, h = variable(rng, 3, 2, 11), variable(rng, 2, 11)
        ys, _ = assert_same_scan(step, xs, h, "native")
        nests = re.findall(r"void nest.*?\n}", program_of(ys).source, re.DOTALL)
        return max(nest.count("\n") for nest in nests)

    assert longest_nest(90) < 1.5 * longest_nest(30)


def test_nests_that_differ_only_in_their_sizes_share_a_function(c_compiler, rng):
    weights = [variable(rng, 2 + size, 3 * size + 2) for size in range(40)]

    def step(x, total):
        return tuple(mg.tanh(x * w) for w in weights), total + x

    with mg.no_grad():
        ys, _ = mg.scan(step, mg.tensor([0.5, 2.0], "float64"), 0.0, backend="native")
    assert program_of(ys[0]).source.count("void nest") < 6
    assert_same_scan(step, variable(rng, 2), variable(rng), "native", weights)
