"""A layer skips the trace of its cell only when that could show nothing new."""

import dataclasses
import gc
import operator
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import running, scanning
from tests.cases import enough
from tests.compiler.comparing import assert_agree, flat, history_of, outcome, variable, weighted_sum

GAIN = {"value": 1.0}


def squash(x, slope=1.0):
    return mg.tanh(slope * x)


class Cell(nn.Cell):
    leak = 0.5

    def __init__(self, input_size, hidden_size, read=None):
        super().__init__(input_size, hidden_size)
        self.linear, self.rate = (
            nn.Linear(input_size, hidden_size),
            nn.Parameter(mg.rand(hidden_size)),
        )
        self.scales, self.array, self.plain = [1.0], np.ones(hidden_size), mg.ones(hidden_size)
        self.read, self.drop = read, nn.LockedDropout(0)

    def forward(self, x, h):
        scale = self.scales[-1] * GAIN["value"] * (self.read(self.rate) if self.read else 1)
        kept = self.leak * mg.sigmoid(self.rate).named("rate") * self.drop(h) * self.array
        return squash(self.linear(x) * scale + kept * self.plain).named("h")


def new_layer(**options):
    return nn.Recurrent(Cell, 3, 4, dtype="float64", **options)


def assert_right(layer, x):
    def compute(backend):
        mg.manual_seed(1)
        results = flat(layer.compile(backend)(x))
        return outcome(results, [x, *layer.parameters()]) | history_of(weighted_sum(results))

    assert_agree(compute, "numpy")


@pytest.fixture
def traces():
    with mock.patch.object(scanning, "Tracer", wraps=scanning.Tracer) as counted:
        yield counted


def test_training_traces_once_and_keeps_up_with_the_weights(traces, rng):
    layer = new_layer(num_layers=2)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    for _ in range(4):
        assert_right(layer, variable(rng, 3, 2, 3))
        optimizer.step()
    assert traces.call_count == 2


def test_the_picture_is_that_of_the_call_and_not_of_the_trace(traces):
    class Model(nn.Module):
        def __init__(self):
            self.inner = layer

        def forward(self, x):
            return self.inner(x)[0]

    layer, x = new_layer().compile("numpy"), mg.randn(3, 2, 3, dtype="float64")
    model = Model()
    layer(x)
    compiled = mg.draw(model(x).sum(), view="ops").digraph.source
    layer.compile(None)
    assert compiled == mg.draw(model(x).sum(), view="ops").digraph.source
    assert traces.call_count == 1


def other_squash(x, slope=1.0):
    return mg.sin(slope * x)


CHANGES = {
    "an attribute": lambda cell, patch: setattr(cell, "leak", 0.25),
    "a class attribute": lambda cell, patch: patch.setattr(Cell, "leak", 0.25),
    "a list": lambda cell, patch: cell.scales.append(2.0),
    "a global dict": lambda cell, patch: patch.setitem(GAIN, "value", 2.0),
    "a global": lambda cell, patch: patch.setitem(globals(), "squash", other_squash),
    "a function of minigrad": lambda cell, patch: patch.setattr(mg, "sigmoid", mg.sin),
    "what a built-in layer calls": lambda cell, patch: patch.setattr(
        nn.layers, "linear", lambda x, weight, bias: x @ weight.T
    ),
    "reloaded code": lambda cell, patch: patch.setattr(squash, "__code__", other_squash.__code__),
    "a default": lambda cell, patch: patch.setattr(squash, "__defaults__", (3.0,)),
    "an array": lambda cell, patch: cell.array.fill(2),
    "a plain tensor": lambda cell, patch: cell.plain.data.fill(2),
    "a write to a weight": lambda cell, patch: cell.rate.data.fill(2),
    "another weight": lambda cell, patch: setattr(cell, "rate", nn.Parameter(np.ones(1))),
    "freezing": lambda cell, patch: setattr(cell.rate, "requires_grad", False),
    "an inner layer": lambda cell, patch: setattr(cell.linear, "bias", None),
    "an inner class": lambda cell, patch: setattr(cell.drop, "__class__", nn.Tanh),
    "all attributes": lambda cell, patch: setattr(cell, "__dict__", vars(cell) | {"leak": 0.1}),
    "dropout": lambda cell, patch: setattr(cell.drop, "p", 0.5),
    "a built-in class": lambda cell, patch: patch.setattr(
        nn.Linear, "forward", lambda _, x: x[:, :1]
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_takes_effect(name, monkeypatch, rng):
    layer, x = new_layer(), variable(rng, 3, 2, 3)
    assert_right(layer, x)
    CHANGES[name](layer.cells[0], monkeypatch)
    assert_right(layer, x)


def written(w):
    other = mg.zeros_like(w)
    other.data = w
    return other


READS = {
    "item": lambda w: w[0].item(),
    "if": lambda w: 2 if w.sum() > 4 else 1,
    "numpy": lambda w: w.numpy(),
    "data": lambda w: w.data,
    "asarray": lambda w: np.asarray(w.detach()),
    "a NumPy function": lambda w: np.median(w.detach()),
    "a write of them": written,
}


@pytest.mark.parametrize("name", READS)
def test_a_cell_that_reads_a_weights_values_sees_the_new_ones(name, rng):
    layer, x = new_layer(read=READS[name]), variable(rng, 3, 2, 3)
    assert_right(layer, x)
    layer.cells[0].rate.data += 1
    assert_right(layer, x)


@dataclasses.dataclass
class Options:
    inner: object


def matched(config):
    match config:
        case types.SimpleNamespace(cell=types.SimpleNamespace(mode="add")):
            return True
    return False


find, fill_in, as_text = getattr, "{0.cell.mode}".format, repr
ADDING = types.SimpleNamespace(cell=types.SimpleNamespace(mode="add"))
UNNAMED = {
    "format": lambda config: "{0.cell.mode}".format(config) == "add",  # noqa: UP030, UP032
    "format_map": lambda config: "{x.cell.mode}".format_map({"x": config}) == "add",
    "a bound format": lambda config: fill_in(config) == "add",
    "str": lambda config: "add" in str(config),
    "repr by another name": lambda config: "add" in as_text(config),
    "an f-string": lambda config: "add" in f"{config}",
    "percent": lambda config: "add" in "%s" % config,  # noqa: UP031
    "getattr by another name": lambda config: find(find(config, "cell"), "mode") == "add",
    "attrgetter": lambda config: operator.attrgetter("cell.mode")(config) == "add",
    "vars": lambda config: vars(vars(config)["cell"])["mode"] == "add",
    "match": matched,
    "equality": lambda config: config == ADDING,
    "membership": lambda config: config in [ADDING],
    "a dataclass's equality": lambda config: Options(config) == Options(ADDING),
}


@pytest.mark.parametrize("name", UNNAMED)
def test_a_setting_that_the_code_does_not_name_takes_effect(name):
    class Switching(nn.Cell):
        def forward(self, x, h):
            return h + x if adds(config) else h - x

    adds, config = UNNAMED[name], types.SimpleNamespace(cell=types.SimpleNamespace(mode="add"))
    layer, x = nn.Recurrent(Switching, 1, 1).compile("numpy"), mg.ones(3, 1, 1)
    assert [layer(x)[1].item() for _ in range(2)] == [3, 3]
    config.cell.mode = "subtract"
    assert layer(x)[1].item() == -3


def test_other_weights_for_one_call(rng):
    layer, x, w = new_layer(), variable(rng, 3, 2, 3), variable(rng, 4)

    def compute(backend):
        layer.compile(backend)(x)
        return outcome(flat(nn.utils.functional_call(layer, {"rate_l0": w * w}, x)), [w])

    assert_agree(compute, "numpy")


def test_weights_that_were_tied_for_one_call(rng):
    layer, x, w = nn.RNN(3, 3, dtype="float64"), variable(rng, 3, 2, 3), variable(rng, 3, 3)

    def compute(backend):
        nn.utils.functional_call(layer.compile(backend), {"weight_ih_l0": w, "weight_hh_l0": w}, x)
        return outcome(flat(layer(x)), list(layer.parameters()))

    assert_agree(compute, "numpy")


def test_a_graph_that_the_cell_held_is_freed():
    layer, x = new_layer().compile("numpy"), mg.randn(3, 2, 3, dtype="float64")
    layer.cells[0].last = layer(x)[0]
    layer(x)
    gone = weakref.ref(layer.cells[0].last.node.value)
    del layer.cells[0].last
    assert gone() is None


def test_it_keeps_no_input_no_old_weight_and_no_layer_alive():
    layer, x = new_layer().compile("numpy"), mg.randn(3, 2, 3, dtype="float64")
    cell = layer.cells[0]
    gone = [weakref.ref(each.node.value) for each in (x, cell.rate, layer(x)[0])]
    cell.rate.data = np.ones(4)
    del x
    gc.collect()
    assert [each() is None for each in gone] == [True] * 3
    gone = weakref.ref(cell)
    del layer, cell
    assert gone() is None


@enough(options=[{"bidirectional": True}])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"batch_first": True}])
@pytest.mark.parametrize("steps", [3, 30])
def test_a_first_call_has_the_bits_of_later_ones(options, steps, compiled):
    """A run that resumes from a checkpoint makes a first call where the whole run did not."""
    layer, x = (
        nn.GRU(8, 40, **options).compile(compiled),
        mg.randn(steps, 20, 8, requires_grad=True),
    )
    ids, outcomes = np.arange(steps * 20).reshape(steps, 20) % 40, []
    for _ in range(4):
        outputs = layer(x)[0]
        loss = nn.functional.cross_entropy(mg.concatenate([outputs, x, outputs], -1), ids)
        outcomes.append(outcome([loss, outputs.sum()], [x, *layer.parameters()]))
        np.testing.assert_equal(outcomes[-1], outcomes[0])


def test_the_backward_pass_does_not_run_the_forward_pass_again(rng):
    layer, x = nn.LSTM(3, 4, dtype="float64").compile("numpy"), variable(rng, 5, 2, 3)
    outputs = [layer(x)[0] for _ in range(2)][-1]
    with mock.patch.object(running, "forward", side_effect=AssertionError):
        outputs.sum().backward()
    assert x.grad.any()
