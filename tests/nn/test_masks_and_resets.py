"""`mask`, `reset`, `step_output` and dict states, each against runs of the pieces alone."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from minigrad.autograd.nested import leaves
from tests.cases import enough, in_c_too

T, B, I, H = 7, 4, 2, 3  # noqa: E741


class Reader(nn.Cell):
    """It has a dict for a state, a learnt start, and an output of another size."""

    state_names = ("h", "total")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.mix = nn.Linear(input_size + hidden_size, hidden_size)
        self.out = nn.Linear(input_size + hidden_size, 2)
        self.start = nn.Parameter(mg.randn(hidden_size))

    def initial_state(self, batch_size):
        h = self.start.broadcast_to((batch_size, self.hidden_size))
        return {"total": mg.ones(batch_size, 1), "h": h}

    def forward(self, x, state):
        h = mg.tanh(self.mix(mg.concatenate([x, state.pop("h")], -1)))
        return {"total": state["total"] + h[:, :1] ** 2, "h": h}

    def step_output(self, x, state):
        return (self.out(mg.concatenate([x, state["h"]], -1)) / state["total"]).named("y")


LAYERS = {
    "lstm": lambda **options: nn.LSTM(I, H, **options).double(),
    "reader": lambda **options: nn.Recurrent(Reader, I, H, **options).double(),
}


def close(got, expected):
    got, expected = (x.numpy() if isinstance(x, mg.Tensor) else x for x in (got, expected))
    assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def problem(rng, masked=True, resets=True):
    mask, reset = rng.random((T, B)) < (0.7 if masked else 2), rng.random((T, B)) < 0.3 * resets
    if masked:
        mask[:, 0], mask[:2, 1], mask[-2:, 2] = False, False, False
    if resets:
        reset[[0, -1], 2] = True  # its last sequence has no real step
    x = np.where(mask[..., None], rng.normal(size=(T, B, I)), np.nan)
    return mg.tensor(x, requires_grad=True), mask, reset


def pieces(mask, reset, row):
    """The real steps of each of a row's sequences."""
    cuts = sorted({0, T, *np.flatnonzero(reset[:, row])})
    return [[t for t in range(*ends) if mask[t, row]] for ends in itertools.pairwise(cuts)]


@in_c_too(kind=["lstm"], resets=[True])
@pytest.mark.parametrize(
    ("kind", "masked", "resets"),
    [("lstm", True, False), ("lstm", True, True), ("reader", False, True), ("reader", True, True)],
)
def test_each_piece_equals_its_own_run(kind, masked, resets, on_backend, rng):
    layer = LAYERS[kind](num_layers=2, bidirectional=True)
    x, mask, reset = problem(rng, masked, resets)
    weights = [x, *layer.parameters()]
    unused = [leaves(layer(np.zeros((1, 1, I)), mask=[[False]])[1])] * B  # the initial states
    alone, expected, finals = 0, {}, []
    for row in range(B):
        ends = []
        for steps in pieces(mask, reset, row):
            ys, final = layer(x[steps, row : row + 1]) if steps else ((), None)
            expected |= {(t, row): y[0] for t, y in zip(steps, ys)}
            ends.append(leaves(final) or unused[row])
        # Forward cells end with the last piece, and reverse ones with the first.
        finals.append([[ends[-1 + cell % 2][n][cell, 0] for cell in range(4)] for n in range(2)])
    alone = sum((y**3).sum() for y in expected.values())
    alone += sum((state**2).sum() for row in finals for member in row for state in member)

    options = {"mask": mask if masked else None, "reset": reset if resets else None}
    outputs, final = on_backend(layer)(x, **options)
    for t, row in np.ndindex(T, B):
        close(outputs[t, row], expected.get((t, row), 0))
    for number, member in enumerate(leaves(final)):
        close(member, mg.stack([mg.stack(row[number]) for row in finals], 1))
    together = (outputs**3).sum() + sum((each**2).sum() for each in leaves(final))
    for got, wanted in zip(mg.grad(together, weights), mg.grad(alone, weights)):
        close(got, wanted)


def test_a_given_state_starts_the_piece_that_each_direction_meets_first(rng):
    layer, x = nn.GRU(I, H, bidirectional=True).double(), rng.normal(size=(4, I))
    state = rng.normal(size=(2, H))
    outputs, _ = layer(x, state, reset=[0, 0, 1, 0])
    close(outputs[:2], layer(x[:2], state * [[1], [0]])[0])
    close(outputs[2:], layer(x[2:], state * [[0], [1]])[0])
    close(layer(x, state, reset=[1, 0, 0, 0])[0], layer(x, state * [[0], [1]])[0])


def test_batch_first_and_lengths_are_cases_of_the_same_mask(rng):
    layer, (x, mask, reset) = nn.GRU(I, H).double(), problem(rng)
    expected, _ = layer(x, mask=mask & (np.arange(T)[:, None] < [7, 5, 3, 6]), reset=reset)
    layer.batch_first = True
    got, _ = layer(x.swapaxes(0, 1), None, [7, 5, 3, 6], mask=mg.tensor(mask.T), reset=reset.T)
    close(got.swapaxes(0, 1), expected)


@pytest.mark.parametrize("depth", [2, 5])
@pytest.mark.parametrize("kind", LAYERS)
def test_windows_give_the_outputs_of_one_call(kind, depth, on_backend, rng):
    layer, (x, mask, reset) = on_backend(LAYERS[kind](num_layers=2)), problem(rng)
    expected, final = layer(x, mask=mask, reset=reset)
    stream = {"x": x.numpy(), "flags": (mask, reset)}

    def model(piece, state):
        return layer(piece["x"], state, mask=piece["flags"][0], reset=piece["flags"][1])

    windows = mg.truncated(model, stream, every=2, depth=depth)
    close(mg.concatenate([outputs for outputs, _ in windows]), expected)
    assert type(windows.state) is type(final)
    for got, wanted in zip(leaves(windows.state), leaves(final), strict=True):
        close(got, wanted)
        assert not got.requires_grad


@enough(kind=["reader"])
@pytest.mark.parametrize(
    ("kind", "backend"), [("lstm", "native"), ("reader", "numpy")], indirect=["backend"]
)
def test_history_and_pictures(kind, on_backend, rng):
    layer, (x, mask, reset) = LAYERS[kind](bidirectional=True), problem(rng)

    def loss():
        return (layer(x, mask=mask, reset=reset)[0] ** 3).sum()

    sources = [mg.draw(loss(), view).digraph.source for view in ("steps", "ops", "folded", "cell")]
    assert "some rows start afresh" in sources[0] and "padded rows hold" in sources[0]
    assert_history_is_that_of_the_pieces(loss(), layer, x, mask, reset)
    on_backend(layer)
    for source, view in zip(sources, ("steps", "ops", "folded", "cell")):
        assert mg.draw(loss(), view).digraph.source == source
    assert_history_is_that_of_the_pieces(loss(), layer, x, mask, reset)


def assert_history_is_that_of_the_pieces(loss, layer, x, mask, reset):
    runs = mg.history(loss)
    for steps in filter(None, pieces(mask, reset, row=3)):
        alone = mg.history((layer(x[steps, 3:])[0] ** 3).sum())
        for run, own in zip(runs, alone, strict=True):
            assert_array_equal(run.real, mask)
            close(run.input_grads[steps, 3], own.input_grads[:, 0])
            first, last = (-1, 0) if run.reverse else (0, -1)
            close(run.jacobian(steps[last], steps[first])[3], own.jacobian(last, first)[0])
            for name, arrays in itertools.product(own.values, ["values", "grads"]):
                close(getattr(run, arrays)[name][steps, 3], getattr(own, arrays)[name][:, 0])


def test_no_gradient_crosses_a_reset():
    loss = nn.RNN(1, 5)(mg.randn(4, 1), reset=[0, 0, 1, 0])[0].sum()
    (run,) = mg.history(loss)
    assert run.future_grads["h"].any((1, 2)).tolist() == [True, False, True, False]
    assert mg.draw(loss).digraph.source.count("style=dashed") == 3  # with that to the start


def test_scan_takes_a_mask_and_dicts_in_any_order(scan):
    def step(x, state):
        total = state["sum"] + x["a"] * x["more"][0]
        return {"b": total, "a": -total}, {"inner": {"n": state["inner"]["n"] + 1}, "sum": total}

    xs = {"a": np.array([[1.0, 1], [np.nan, 2], [3, 4]]), "more": (np.full((3, 2), 2.0),)}
    start = {"sum": mg.zeros(2, requires_grad=True), "inner": {"n": mg.zeros(2)}}
    ys, last = scan(step, xs, start, mask=~np.isnan(xs["a"]))
    assert ys["b"].numpy().tolist() == (-ys["a"]).numpy().tolist() == [[2, 2], [0, 6], [8, 14]]
    assert last["inner"]["n"].numpy().tolist() == [2, 3]
    (run,) = mg.history(ys["b"].sum() + last["inner"]["n"].sum())
    assert run.state_names == ("sum", "inner.n") and run.input_grads["a"][:, 0].tolist() == [
        4,
        0,
        2,
    ]
    assert not mg.detach(last)["sum"].requires_grad


def test_a_cell_with_a_dict_state_by_itself(rng):
    layer, x, state = LAYERS["reader"](), rng.normal(size=(3, I)), None
    for each in x:
        given, state = state, layer.cells[0](each, state)
        assert given is None or given.keys() == {"h", "total"}  # the step pops from a copy
    close(state["total"], layer(x)[1]["total"][0])
    assert mg.history(state["total"].sum())[0].state_names == ("h", "total")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mask": np.ones((B, T), bool)}, r"mask needs the input's \(time, batch\), \(7, 4\)"),
        ({"reset": np.ones(T, bool)}, "reset needs"),
        ({"mask": np.full((T, B), 0.5)}, "not a weight"),
        ({"state": {"h": np.zeros((1, B, H))}}, r"\(h, total\)"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        LAYERS["reader"]()(np.zeros((T, B, I)), **options)


def test_an_output_without_the_batch_is_refused():
    cell = type("Lost", (nn.GRUCell,), {"step_output": lambda self, x, h: (h, x)})
    with pytest.raises(ValueError, match="step_output must return one tensor"):
        nn.Recurrent(cell, I, H)


class Directions(nn.Cell):
    """Its step is 0 / 0 for an input of zeros."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.key = nn.Linear(input_size, hidden_size, bias=False)

    def forward(self, x, h):
        key = self.key(x)
        return h + key / mg.norm(key, axis=-1, keepdims=True)


def test_a_call_with_no_real_step_only_hands_its_state_on(on_backend):
    layer = on_backend(nn.Recurrent(Directions, 2, 2, num_layers=2))
    x, start = mg.ones(3, 1, 2, requires_grad=True), mg.randn(2, 1, 2, requires_grad=True)
    outputs, final = layer(x, start, mask=np.zeros((3, 1), bool))
    (outputs.sum() + 3 * final.sum()).backward()
    assert not outputs.numpy().any() and (final.numpy() == start.numpy()).all()
    assert (start.grad == 3).all()
    assert all((each.grad == 0).all() for each in [x, *layer.parameters()])
