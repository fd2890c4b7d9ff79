"""Pictures, histories and higher derivatives see the explicit graph behind a compiled scan."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.compiler.comparing import assert_close, flat, program_of, variable, weighted_sum
from tests.compiler.random_cells import RandomCell
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, LayerNormLSTMCell, make

LAYERS = {
    "lstm": lambda: make("lstm", bidirectional=True),
    "layer norm": lambda: nn.Recurrent(LayerNormLSTMCell, INPUTS, HIDDEN, dtype="float64"),
}


@pytest.fixture
def x(rng):
    return variable(rng, STEPS, BATCH, INPUTS)


def loss_of(layer, x, backend, **options):
    outputs, state = layer.compile(backend)(x, **options)
    assert {each.backend for each in mg.compiler.programs(outputs)} == {backend} - {None}
    return weighted_sum([outputs, *state])


def assert_same_history(loss, explicit):
    for got, expected in zip(mg.history(loss), mg.history(explicit), strict=True):
        assert (got.name, got.reverse, got.steps) == (
            expected.name,
            expected.reverse,
            expected.steps,
        )
        for part in ("values", "grads", "initial_grads"):
            mine, theirs = getattr(got, part), getattr(expected, part)
            assert list(mine) == list(theirs)
            for name in theirs:
                assert_close(mine[name], theirs[name], f"{part} of {name}")


def assert_same_pictures(loss, explicit):
    for view in ("steps", "ops", "folded"):
        assert mg.draw(loss, view).digraph.source == mg.draw(explicit, view).digraph.source


@pytest.mark.parametrize("lengths", [None, [2, STEPS]])
@pytest.mark.parametrize("kind", LAYERS)
def test_pictures_and_history(kind, lengths, compiled, x):
    layer = LAYERS[kind]()
    loss, explicit = (loss_of(layer, x, each, lengths=lengths) for each in (compiled, None))
    assert_same_pictures(loss, explicit)
    assert_same_history(loss, explicit)
    got, expected = (mg.history(each)[0].jacobian(4, 1, "h", "c") for each in (loss, explicit))
    assert_close(got, expected)


@pytest.mark.parametrize("seed", range(3001, 3013))
def test_random_cells(seed):
    cell = RandomCell(seed, wild=True)
    run, leaves, _ = cell.problem(steps=4)
    loss, explicit = (weighted_sum(flat(run(backend))) for backend in ("numpy", None))
    assert_same_pictures(loss, explicit)
    assert_same_history(loss, explicit)
    assert_same_curvature(loss, explicit, [leaf for leaf in leaves if leaf.requires_grad])


def assert_same_curvature(loss, explicit, leaves):
    def derivatives(loss):
        first = mg.grad(loss, leaves, create_graph=True)
        return *first, *mg.grad(weighted_sum(first), leaves)

    for got, expected in zip(derivatives(loss), derivatives(explicit)):
        assert_close(got.numpy(), expected.numpy())


@pytest.mark.parametrize("kind", LAYERS)
def test_second_derivatives(kind, compiled, x):
    layer = LAYERS[kind]()
    loss, explicit = (loss_of(layer, x, each, lengths=[2, STEPS]) for each in (compiled, None))
    assert_same_curvature(loss, explicit, [x, *layer.parameters()])


def test_a_gradient_penalty_on_one_output_and_a_plain_loss_on_another(compiled, x):
    layer = make("lstm")

    def gradients(backend):
        outputs, (_, c) = layer.compile(backend)(x)
        (slope,) = mg.grad(outputs.sum(), x, create_graph=True)
        return mg.grad((slope * slope).sum() + c.sum(), [x, *layer.parameters()])

    for got, expected in zip(gradients(compiled), gradients(None)):
        assert_close(got.numpy(), expected.numpy())


def test_they_show_the_recorded_run_and_never_call_the_step_again(compiled, x, rng):
    w, calls = variable(rng, INPUTS), []

    def step(x, h):
        calls.append(None)
        return h, mg.tanh((h * w * rate).named("u") + x)

    rate = 0.5
    runs = [mg.scan(step, x, np.ones((BATCH, INPUTS)), backend=each) for each in (compiled, None)]
    loss, explicit = map(weighted_sum, runs)
    loss.backward()
    optim.SGD([w], lr=1).step()
    rate = 2
    calls.clear()
    assert_same_pictures(loss, explicit)
    assert_same_history(loss, explicit)
    assert not calls
    assert program_of(loss).backend == compiled


def test_a_state_that_is_handed_on_unchanged(x):
    def step(x, state):
        return state[0] * state[1], (mg.tanh(state[0] + x), state[1])

    start = x[0], x[1]
    runs = [mg.scan(step, x, start, backend=each) for each in ("numpy", None)]
    assert_same_pictures(*(weighted_sum(flat(run)) for run in runs))


def test_a_frozen_layer_is_still_seen(compiled, x):
    layer, head = make("lstm"), nn.Linear(HIDDEN, 1, dtype="float64")
    for parameter in layer.parameters():
        parameter.requires_grad = False
    loss, explicit = (head(layer.compile(each)(x.detach())[0]).sum() for each in (compiled, None))
    assert_same_pictures(loss, explicit)
    assert_same_history(loss, explicit)


def test_a_state_handed_from_one_scan_to_the_next(compiled, x):
    encoder, decoder = make("lstm"), make("lstm")

    def loss(backend):
        _, state = encoder.compile(backend)(x)
        return loss_of(decoder, x, backend, state=state)

    assert_same_pictures(loss(compiled), loss(None))
    assert_same_history(loss(compiled), loss(None))
    assert_same_curvature(loss(compiled), loss(None), [x, *encoder.parameters()])
