"""Dropout: plain, between layers, and locked across the steps of a run."""

import contextlib

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close, assert_slopes, leaf, weighted_sum
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, each_kind, make, random_states


def test_values_are_dropped_at_the_rate_and_the_rest_scaled():
    x, drop = leaf(np.ones(10_000), "float32"), nn.Dropout(0.75)
    y = drop(x)
    y.sum().backward()
    assert y.dtype == np.float32 and set(y.numpy()) == {0, 4}
    assert (y.numpy() == 0).mean() == pytest.approx(0.75, abs=0.02)
    assert_close(x.grad, y)
    assert (drop(x).numpy() != y.numpy()).any()


@pytest.mark.parametrize(
    ("drop", "expected"), [(nn.Dropout(0), 1), (nn.Dropout(1), 0), (nn.Dropout(0.5).eval(), 1)]
)
def test_the_extremes_and_evaluation(drop, expected):
    assert_close(drop(np.ones(20)), np.full(20, expected))


@pytest.mark.parametrize("p", [-0.1, 1.1, np.nan])
def test_a_rate_is_a_probability(p):
    with pytest.raises(ValueError, match="probability"):
        nn.Dropout(p)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_locked_mask_lasts_for_one_use_in_one_scan(scan, reverse):
    drop, ones = nn.LockedDropout(0.5), np.ones((STEPS, 20, INPUTS))

    def step(x, h):
        return (drop(x), drop(x)), h

    masks = [y.numpy() for _ in range(2) for y in scan(step, ones, ones[0], reverse=reverse)[0]]
    for mask in masks:
        assert set(mask.flat) == {0, 2}
        assert (mask == mask[0]).all()
        assert len(np.unique(mask[0], axis=0)) > 1  # rows differ
    assert len(np.unique(masks, axis=0)) == 4


class ShowsItsMask(nn.Cell):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.drop = nn.LockedDropout(0.5)

    def forward(self, x, h):
        return self.drop(x) + 0 * h


def first_seen(masks):
    """For each mask, the position of the first that equals it."""
    listed = [mask.numpy().tolist() for mask in masks]
    return [listed.index(mask) for mask in listed]


@pytest.mark.parametrize("shape", [(50,), (2, 50)])
@pytest.mark.parametrize("recording", [contextlib.nullcontext, mg.no_grad])
@pytest.mark.parametrize("label", [contextlib.nullcontext, mg.timestep])
def test_a_locked_mask_lasts_while_a_cell_goes_on_from_its_own_state(label, recording, shape):
    cell, h, masks = ShowsItsMask(50, 50), None, []
    for t in range(7):
        with label(t), recording():
            h = cell(np.ones(shape), {3: mg.detach(h), 5: None}.get(t, h))
        masks.append(h)
    assert first_seen(masks) == [0, 0, 0, 3, 3, 5, 5]
    assert set(h.numpy().flat) == {0, 2}


def test_two_sequences_that_take_turns_keep_their_masks_and_another_cell_has_its_own():
    cell, other, x = ShowsItsMask(50, 50), ShowsItsMask(50, 50), np.ones(50)
    a, b = cell(x), cell(x)
    assert first_seen([a, b, cell(x, a), cell(x, b), other(x, a)]) == [0, 1, 0, 1, 4]


def test_a_layer_that_goes_on_from_its_own_state_gives_the_whole_run(on_backend, rng):
    layer = on_backend(make("lstm", num_layers=2, recurrent_dropout=0.5))
    x = rng.normal(size=(STEPS, BATCH, INPUTS))
    mg.manual_seed(1)
    whole, _ = layer(x)
    mg.manual_seed(1)
    _, state = layer(x[:2])
    assert_close(layer(x[2:], state)[0], whole[2:])
    assert not np.allclose(layer(x[2:], mg.detach(state))[0].numpy(), whole[2:].numpy())


def test_a_cell_within_a_scan_keeps_its_mask(scan):
    cell = ShowsItsMask(50, 50)
    ys, _ = scan(lambda x, h: (cell(x, h),) * 2, np.ones((4, 1, 50)), mg.zeros(1, 50))
    assert first_seen(ys) == [0, 0, 0, 0]


def test_a_layer_that_starts_anew_at_each_step_draws_anew(scan):
    inner = nn.Recurrent(ShowsItsMask, 50, 50)

    def step(word, h):
        return inner(word)[1], h

    assert first_seen(scan(step, np.ones((3, 2, 50)), 0.0)[0]) == [0, 1, 2]


@pytest.mark.parametrize("label", [contextlib.nullcontext, mg.timestep])
@pytest.mark.parametrize("shape", [(5, 2, 32), (5, 32)])
def test_locked_dropout_outside_a_cell_cannot_know_the_steps(shape, label):
    drop = nn.LockedDropout(0.5)
    with label(0), pytest.raises(RuntimeError, match=r"inside an nn\.Cell.*nn\.Dropout"):
        drop(mg.ones(shape))
    assert_close(drop.eval()(mg.ones(shape)), np.ones(shape))


def test_dropout_acts_between_layers_only_and_anew_at_each_step(on_backend):
    layer = on_backend(make("rnn", num_layers=2, dropout=0.5, nonlinearity="identity"))
    for parameter in layer.parameters():
        parameter.data[...] = 0
    layer.weight_ih_l0.data[...] = 1 / INPUTS  # the first layer gives ones
    layer.weight_ih_l1.data = np.eye(HIDDEN)  # and the second shows what it was given
    x = np.ones((STEPS, BATCH, INPUTS))
    outputs, h = layer(x)
    assert set(outputs.numpy().round(9).flat) == {0, 2}
    assert len(np.unique(outputs.numpy(), axis=0)) > 1
    assert_close(h[0], np.ones((BATCH, HIDDEN)))
    assert_close(h[1], outputs[-1])
    assert_close(layer.eval()(x)[0], np.ones((STEPS, BATCH, HIDDEN)))


@each_kind
def test_recurrent_dropout_scales_columns_of_the_recurrent_weights(kind, on_backend, rng):
    """So it is locked, and touches neither the input nor the carried state."""
    layer, plain = on_backend(make(kind, recurrent_dropout=0.5)), make(kind)
    x = rng.normal(size=(STEPS, 1, INPUTS))
    start = random_states(layer, rng, batch=1)
    start = tuple(start) if kind == "lstm" else start[0]
    mg.manual_seed(1)
    outputs, _ = layer(x, start)
    outputs.sum().backward()
    kept = layer.weight_hh_l0.grad.any(0)
    assert 0 < kept.sum() < HIDDEN

    weights = layer.state_dict()
    plain.load_state_dict(
        {name: each * 2 * kept if "weight_h" in name else each for name, each in weights.items()}
    )
    assert_close(outputs, plain(x, start)[0])
    plain.load_state_dict(weights)
    assert_close(layer.eval()(x, start)[0], plain(x, start)[0])


def test_gradients_under_both_dropouts(on_backend, rng):
    layer = on_backend(make("gru", num_layers=2, dropout=0.3, recurrent_dropout=0.3))
    x = leaf(rng.normal(size=(3, BATCH, INPUTS)))
    assert_slopes(lambda: weighted_sum(layer(x)[0]), [x, *layer.parameters()])


def test_a_seed_gives_the_same_masks_on_every_backend(on_backend, rng):
    x, results = rng.normal(size=(STEPS, BATCH, INPUTS)), []
    for prepare in (on_backend, lambda layer: layer):
        mg.manual_seed(3)
        layer = prepare(make("gru", num_layers=2, dropout=0.3, recurrent_dropout=0.3))
        results.append(mg.stack([layer(x)[0], layer(x)[0]]).numpy())
    assert_close(*results)
    assert not np.allclose(*results[0])
