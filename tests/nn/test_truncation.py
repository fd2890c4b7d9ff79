"""`mg.truncated`, against truncated BPTT derived by hand."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from tests.autograd.checking import assert_close, leaf, members
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, Tagger, make
from tests.reference import losses, rnn


@pytest.fixture
def x(rng):
    return rng.normal(size=(STEPS, BATCH, INPUTS))


@pytest.fixture
def compare(on_backend, rng):
    """Add up the gradients of all windows, and compare with those from `deltas(weights, run)`."""

    def compare(deltas, **options):
        model, x = on_backend(Tagger()), leaf(rng.normal(size=(STEPS, INPUTS)))
        h0, targets = rng.normal(size=(1, HIDDEN)), rng.dirichlet(np.ones(INPUTS), STEPS)
        for outputs, span in mg.truncated(model, x, state=h0, **options):
            F.cross_entropy(outputs, targets[span], reduction="sum").backward()
        weights = model.reference_weights()
        run = rnn.forward(weights, x.numpy(), h0[0], targets, losses.softmax_cross_entropy)
        expected = rnn.gradients(weights, run, deltas(weights, run))
        for letter, tensor in {**model.letters(), "x": x}.items():
            assert_close(tensor.grad, expected[letter])

    return compare


@pytest.mark.parametrize("tau", [0, 1, 3, STEPS - 1, STEPS + 5])
def test_sliding_matches_the_tau_formula(tau, compare):
    compare(lambda weights, run: rnn.truncated_at(weights, run, tau), every=1, depth=tau + 1)


@pytest.mark.parametrize("size", [1, 2, 4, STEPS, STEPS + 1])
def test_chunks_match_chunked_bptt(size, compare):
    compare(lambda weights, run: rnn.in_chunks(weights, run, size), every=size)


@pytest.mark.parametrize(("depth", "expected"), [(3, 0.108), (2, 0.072), (1, 0.036)])
def test_three_steps_of_decay_as_a_plain_function(depth, expected, scan):
    w = leaf(0.2)

    def model(x, h):
        return scan(lambda x, h: (w * h, w * h), x, h)

    *_, (last, _) = mg.truncated(model, np.zeros(3), every=1, depth=depth, state=np.array(0.9))
    last.sum().backward()
    assert_close(w.grad, expected)


@pytest.mark.parametrize(
    ("kind", "every", "depth"),
    [("lstm", 4, None), ("rnn", 1, 3), ("gru", 2, 3), ("lstm", 2, 5), ("textbook_gru", 4, 9)],
)
def test_windows_tile_the_full_run_and_reach_back_by_depth(kind, every, depth, on_backend, x):
    layer, x = on_backend(make(kind, num_layers=2)), leaf(x)
    full, final = layer(x)
    windows, spans = mg.truncated(layer, x, every, depth), []
    for outputs, span in windows:
        spans.append(span)
        assert_close(outputs, full[span])
        reached = np.flatnonzero(mg.grad(outputs.sum(), x)[0].numpy().any((1, 2)))
        first = max(0, span.start - ((depth or every) - every))
        assert reached.tolist() == list(range(first, span.stop))
    assert spans == [slice(t, min(t + every, STEPS)) for t in range(0, STEPS, every)]
    assert len(windows) == len(spans)
    for ours, expected in zip(members(windows.state), members(final)):
        assert_close(ours, expected)
        assert not ours.requires_grad


def test_the_overlap_runs_again_with_the_current_weights(on_backend, x):
    layer = on_backend(make("gru"))
    optimiser, state_at_cut = optim.SGD(layer.parameters(), lr=0.5), None
    for outputs, span in mg.truncated(layer, x, every=2, depth=4):
        cut = max(0, span.start - 2)
        assert_close(outputs, layer(x[cut : span.stop], state_at_cut)[0][-2:])
        if span.start:
            state_at_cut = mg.detach(layer(x[cut : span.start], state_at_cut)[1])
        optimiser.zero_grad()
        outputs.sum().backward()
        optimiser.step()


@pytest.mark.parametrize("depth", [2, 3])
def test_resuming_from_the_state(depth, on_backend, x):
    layer = on_backend(make("lstm"))
    first = mg.truncated(layer, x, 2, depth)
    _, span = next(first)
    rest = mg.truncated(layer, x[span.stop :], 2, depth, state=first.state)
    assert_close(mg.concatenate([outputs for outputs, _ in rest]), layer(x)[0][2:])


@pytest.mark.parametrize("depth", [2, 3])
def test_a_state_set_in_the_loop_is_not_ignored(depth, on_backend, x):
    layer = on_backend(make("rnn"))
    windows = mg.truncated(layer, x, 2, depth)
    next(windows)
    windows.state = None
    assert_close(mg.concatenate([outputs for outputs, _ in windows]), layer(x[2:])[0])


class LanguageModel(nn.Module):
    def __init__(self):
        self.embed, self.rnn = nn.Embedding(7, INPUTS), make("gru", batch_first=True)

    def forward(self, ids, state=None):
        return self.rnn(self.embed(ids), state)


@pytest.mark.parametrize(
    ("build", "shape", "dtype", "axis"),
    [
        (lambda: make("gru", batch_first=True), (BATCH, STEPS, INPUTS), float, 1),
        (lambda: make("gru", batch_first=True), (STEPS, INPUTS), float, 0),
        (LanguageModel, (BATCH, STEPS), int, 1),
        (LanguageModel, (STEPS,), int, 0),
    ],
)
def test_time_is_the_axis_of_the_layers_inside(build, shape, dtype, axis, on_backend, rng):
    model, x = on_backend(build()), rng.uniform(0, 7, shape).astype(dtype)
    for runnable in (model, model.forward):
        windows = [outputs for outputs, _ in mg.truncated(runnable, x, 2, 3)]
        assert len(windows) == STEPS // 2
        assert_close(mg.concatenate(windows, axis), model(x)[0])


@pytest.mark.parametrize("every", [2, STEPS])
def test_a_function_around_a_batch_first_layer_needs_time_axis(every, on_backend, rng):
    layer, x = (
        on_backend(make("gru", batch_first=True)),
        rng.normal(size=(2 * STEPS, STEPS, INPUTS)),
    )

    def model(x, state):
        return layer(x, state)

    windows = [outputs for outputs, _ in mg.truncated(model, x, every, time_axis=1)]
    assert_close(mg.concatenate(windows, 1), layer(x)[0])
    with pytest.raises(ValueError, match="time_axis"):
        list(mg.truncated(model, x, every))


def test_layers_that_disagree_on_the_time_axis(x):
    model = nn.ModuleList([make("rnn"), make("rnn", batch_first=True)])
    with pytest.raises(ValueError, match=r"batch_first.*time_axis"):
        mg.truncated(model, x, 2)


def test_tuples_of_inputs_and_outputs(on_backend, x):
    layer = on_backend(make("rnn"))

    def model(inputs, state):
        outputs, state = layer(inputs[0] + inputs[1], state)
        return (outputs, inputs[1]), state

    for (outputs, second), span in mg.truncated(model, (x, 2 * x), 2, 3):
        assert_close(outputs, layer(3 * x)[0][span])
        assert_close(second, 2 * x[span])


def test_a_bidirectional_layer_is_refused_wherever_it_is(x):
    layer = make("rnn", bidirectional=True)
    for model in (layer, Tagger(bidirectional=True), lambda x, state: layer(x, state)):
        with pytest.raises(ValueError, match="bidirectional"):
            next(mg.truncated(model, x, 2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, ValueError, "every.*0"),
        ({"every": 1.5}, ValueError, "every.*1.5"),
        ({"depth": 1}, ValueError, "at least every=2"),
        ({"time_axis": 3}, ValueError, "axis 3"),
        ({"x": np.zeros((0, 2, 3))}, ValueError, "at least one step"),
        ({"model": lambda x, state: x}, TypeError, r"\(outputs, state\)"),
        ({"model": lambda x, state: (x.sum(), state), "depth": 3}, ValueError, "outputs need"),
    ],
)
def test_bad_input(options, error, message, x):
    with pytest.raises(error, match=message):
        next(mg.truncated(**{"model": make("rnn"), "x": x, "every": 2, **options}))
