"""Pictures, histories and higher derivatives see the explicit graph behind a compiled scan."""

import functools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.autograd.core import topological
from tests.cases import enough, in_c_too
from tests.compiler.comparing import (
    Deterministic,
    assert_agree,
    assert_close,
    assert_identical,
    flat,
    history_of,
    program_of,
    variable,
    weighted_sum,
)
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


def assert_same_history(loss, backend):
    """`loss(backend)` makes the loss, here and below."""
    assert_agree(lambda backend: history_of(loss(backend)), backend)


def assert_same_curvature(loss, backend, leaves):
    def derivatives(backend):
        first = mg.grad(loss(backend), leaves, create_graph=True)
        both = *first, *mg.grad(weighted_sum(first), leaves)
        return {f"derivative {number}": each.numpy() for number, each in enumerate(both)}

    assert_agree(derivatives, backend)


def assert_same_pictures(loss, explicit):
    for view in ("steps", "ops", "folded"):
        assert mg.draw(loss, view).digraph.source == mg.draw(explicit, view).digraph.source


@enough(kind=["lstm"], lengths=[[2, STEPS]])
@pytest.mark.parametrize("lengths", [None, [2, STEPS]])
@pytest.mark.parametrize("kind", LAYERS)
def test_pictures_and_history(kind, lengths, compiled, x):
    layer = LAYERS[kind]()
    loss, explicit = (loss_of(layer, x, each, lengths=lengths) for each in (compiled, None))
    assert_same_pictures(loss, explicit)
    assert_same_history(functools.partial(loss_of, layer, x, lengths=lengths), compiled)
    got, expected = (mg.history(each)[0].jacobian(4, 1, "h", "c") for each in (loss, explicit))
    assert_close(got, expected)


@enough(seed=[3008, 3009, 3011])
@pytest.mark.parametrize("seed", range(3001, 3013))
def test_random_cells(seed):
    cell = RandomCell(seed, wild=True, own=False)
    cell.trained[:], cell.state_dtypes = True, [cell.dtype] * len(cell.states)
    run, leaves = cell.problem(steps=4)

    def loss(backend):
        return weighted_sum(each for each in flat(run(backend)) if each.requires_grad)

    assert_same_pictures(loss("numpy"), loss(None))
    assert_same_curvature(loss, "numpy", [leaf for leaf in leaves if leaf.requires_grad])


@in_c_too(kind=["lstm"])
@pytest.mark.parametrize("kind", LAYERS)
def test_second_derivatives(kind, compiled, x):
    layer = LAYERS[kind]()
    loss = functools.partial(loss_of, layer, x, lengths=[2, STEPS])
    assert_same_curvature(loss, compiled, [x, *layer.parameters()])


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
    runs = [
        mg.scan(Deterministic(step), x, np.ones((BATCH, INPUTS)), backend=each)
        for each in (compiled, None)
    ]
    loss, explicit = map(weighted_sum, runs)
    loss.backward()
    optim.SGD([w], lr=1).step()
    rate = 2
    calls.clear()
    assert_same_pictures(loss, explicit)
    got, expected = history_of(loss), history_of(explicit)
    assert list(got) == list(expected)
    for name in expected:
        assert_close(got[name], expected[name], name)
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

    def loss(backend):
        return head(layer.compile(backend)(x.detach())[0]).sum()

    assert_same_pictures(loss(compiled), loss(None))
    assert_same_history(loss, compiled)


def test_a_state_handed_from_one_scan_to_the_next(compiled, x):
    encoder, decoder = make("lstm"), make("lstm")

    def loss(backend):
        _, state = encoder.compile(backend)(x)
        return loss_of(decoder, x, backend, state=state)

    assert_same_pictures(loss(compiled), loss(None))
    assert_same_history(loss, compiled)
    assert_same_curvature(loss, compiled, [x, *encoder.parameters()])


@in_c_too()
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_history_of_a_chaotic_run_is_that_very_run(trained, reverse, compiled, rng):
    """A difference in the last bit would grow until nothing was left of the likeness."""

    def step(x, h):
        h = mg.tanh(h @ w + x @ u)
        return 2 * h, h

    w, u = (mg.tensor(rng.standard_normal((32, 32)), "float32", trained) for _ in range(2))
    ys, h = mg.scan(
        step, mg.randn(200, 1, 32) / 99, mg.zeros(1, 32), None, reverse, backend=compiled
    )
    shown = mg.history(ys.sum() + h.sum())[0].values["h"]
    assert_identical(2 * shown, ys.numpy())
    assert_identical(shown[0 if reverse else -1], h.numpy())


@pytest.mark.parametrize("with_plain_loss", [False, True])
def test_the_history_of_a_loss_with_a_gradient_penalty(with_plain_loss, compiled, x):
    layer = make("lstm")

    def loss(backend):
        plain = loss_of(layer, x, backend)
        (slope,) = mg.grad(plain, x, create_graph=True)
        return (slope * slope).sum() + (plain if with_plain_loss else 0)

    assert_same_history(loss, compiled)


LOOKS = {
    "create_graph": lambda loss, x: mg.grad(loss, x, create_graph=True),
    "history": lambda loss, x: history_of(loss),
    "draw": lambda loss, x: mg.draw(loss, "ops"),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"], ids=["alike", "another first step"])
@pytest.mark.parametrize("look", LOOKS)
def test_looking_leaves_the_graph_and_its_gradient_as_they_were(look, dtype, compiled, x):
    def step(x, h):
        h = mg.tanh(h.named(f"{h.dtype}") * x + 1)
        return h, h

    def graph():
        return [(n, n.primitive, n.inputs, id(n.value), n.name) for n in topological(loss.node)]

    loss = weighted_sum(mg.scan(step, x, mg.ones(BATCH, INPUTS, dtype=dtype), backend=compiled))
    before, (gradient,) = graph(), mg.grad(loss, x)
    LOOKS[look](loss, x)
    assert graph() == before
    assert x.grad is None
    assert_identical(mg.grad(loss, x)[0].numpy(), gradient.numpy())
