"""Optimisers: their arithmetic, their state, and what they refuse."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.autograd.checking import assert_close, leaf

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 1e-2, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
]
each_optimiser = pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
START = [np.array([[1.0, -2.0], [0.5, 3.0]]), np.array(0.7)]


def start(dtype=np.float64):
    return [leaf(each, dtype) for each in START]


def train(optimiser, parameters, steps):
    """Works for both libraries. The second parameter has no gradient at every third step."""
    matrix, scalar = parameters
    for step in steps:
        optimiser.zero_grad()
        (matrix * scalar if step % 3 else matrix).sin().sum().backward()
        optimiser.step()
    return [each.detach().numpy() for each in parameters]


@each_optimiser
def test_the_trajectory_is_that_of_pytorch(name, settings, torch):
    ours, theirs = start(), [torch.tensor(each, requires_grad=True) for each in START]
    our_optimiser = getattr(optim, name)(ours, **settings)
    their_optimiser = getattr(torch.optim, name)(theirs, **settings)
    for step in range(25):
        if step == 15:
            our_optimiser.lr = their_optimiser.param_groups[0]["lr"] = 0.03
        for a, b in zip(train(our_optimiser, ours, [step]), train(their_optimiser, theirs, [step])):
            assert_close(a, b)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (optim.SGD, [0.8, 0.6]),
        (partial(optim.SGD, momentum=0.5), [0.8, 0.5]),
        (partial(optim.SGD, momentum=0.5, nesterov=True), [0.7, 0.35]),
        (partial(optim.SGD, weight_decay=1), [0.7, 0.43]),
        (partial(optim.Adam, eps=0), [0.9, 0.8]),
        (partial(optim.AdamW, eps=0, weight_decay=1), [0.8, 0.62]),
    ],
)
def test_two_steps_worked_by_hand(make, expected):
    p = leaf(1)
    optimiser, p.grad = make([p], lr=0.1), 2.0
    for value in expected:
        optimiser.step()
        assert_close(p, value)
        assert p.grad == 2


@each_optimiser
def test_frozen_and_unreached_parameters_stay(name, settings):
    frozen, unreached, trained = leaf(1), leaf(1), leaf(1)
    optimiser = getattr(optim, name)([frozen, unreached, trained], **settings)
    (frozen * trained).backward()
    frozen.requires_grad = False
    optimiser.step()
    assert frozen.item() == unreached.item() == 1 > trained.item()
    optimiser.zero_grad()
    assert frozen.grad is trained.grad is None


@each_optimiser
def test_a_state_dict_continues_the_run_exactly(name, settings):
    parameters = start(np.float32)
    optimiser = getattr(optim, name)(parameters, **settings)
    optimiser.lr = np.float64(0.05)
    halfway = [leaf(each, np.float32) for each in train(optimiser, parameters, range(4))]
    state = optimiser.state_dict()
    untouched = copy.deepcopy(state)
    expected = train(optimiser, parameters, range(4, 9))

    resumed = getattr(optim, name)(halfway)
    resumed.load_state_dict(state)
    np.testing.assert_equal(train(resumed, halfway, range(4, 9)), expected)
    np.testing.assert_equal(state, untouched)
    assert expected[0].dtype == expected[1].dtype == np.float32


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_an_optimiser_copied_with_its_parameters_trains_the_copies(clone):
    parameters = start()
    optimiser = optim.Adam(parameters, lr=0.1)
    train(optimiser, parameters, range(3))
    twins = clone((optimiser, parameters))
    np.testing.assert_equal(train(*twins, range(3)), train(optimiser, parameters, range(3)))


def test_a_numpy_learning_rate_gives_the_same_bits_as_a_python_one(rng):
    gradient, results = rng.normal(size=100), []
    for lr in (0.1, np.float64(0.1)):
        p = mg.zeros(100, requires_grad=True)
        p.grad = gradient
        optim.SGD([p], lr).step()
        results.append(p.numpy())
    np.testing.assert_equal(*results)


def test_a_step_starts_from_a_value_written_through_data():
    p = leaf([1])
    held, p.grad = p.data, [1.0]
    held[0] = 10
    optim.SGD([p], lr=1).step()
    assert p.item() == held[0] == 9


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("settings"), "settings"),
        (lambda state: state.update(optimizer="AdamW"), "saved by AdamW"),
        (lambda state: state["settings"].update(extra=1), "extra"),
        (lambda state: state["settings"].update(eps=-1), "eps"),
        (lambda state: state["state"].pop(), "2 parameter"),
        (lambda state: state["state"][1].pop("exp_avg"), "parameter 1.*exp_avg"),
        (lambda state: state["state"][1].update(exp_avg=np.ones(3)), r"exp_avg.*\(3,\), not \(\)"),
        (lambda state: state["state"][1].update(step=-1), "step.*-1"),
    ],
)
def test_a_refused_state_changes_nothing(damage, message):
    parameters = start()
    other, optimiser = optim.Adam(parameters, lr=0.5), optim.Adam(parameters)
    train(other, parameters, range(3))
    state, before = other.state_dict(), optimiser.state_dict()
    damage(state)
    with pytest.raises(ValueError, match=message):
        optimiser.load_state_dict(state)
    np.testing.assert_equal(optimiser.state_dict(), before)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.SGD([]), ValueError, "no parameters"),
        (lambda: optim.SGD(leaf([1, 2])), TypeError, "list of tensors"),
        (lambda: optim.SGD(nn.Linear(1, 1)), TypeError, r"parameters\(\)"),
        (lambda: optim.SGD([leaf(1) * 2]), TypeError, "computed tensor"),
        (lambda: optim.SGD([{"params": start()}]), TypeError, "dict"),
        (lambda: optim.Adam(set(start())), TypeError, "set"),  # its state goes by position
        (lambda: optim.SGD(start(), lr=-1), ValueError, "lr.*-1"),
        (lambda: optim.SGD(start(), nesterov=True), ValueError, "momentum"),
        (lambda: optim.Adam(start(), betas=(0.9, 1)), ValueError, "betas"),
        (lambda: setattr(optim.Adam(start()), "lr", np.nan), ValueError, "lr.*nan"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_recurrent_network_learns_to_recall_its_first_input(on_backend, rng):
    gru, head = on_backend(nn.GRU(3, 5)), nn.Linear(5, 3)
    optimiser = optim.Adam([*gru.parameters(), *head.parameters()], lr=0.05)
    ids = rng.integers(0, 3, (4, 60))
    for _ in range(80):
        logits = head(gru(nn.functional.one_hot(ids, 3))[1][-1])
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, ids[0]).backward()
        optimiser.step()
    assert mg.mean(logits.argmax(-1) == ids[0]).item() == 1


def test_an_optimiser_that_writes_only_update_keeps_its_settings():
    class Sign(optim.Optimizer):
        def update(self, value, grad, state):
            return value - self.lr * np.sign(grad)

    first, second = (Sign([leaf([1.0])], lr=lr) for lr in (0.5, 0.1))
    second.load_state_dict(first.state_dict())
    assert repr(second) == "Sign(lr=0.5)"


@pytest.mark.parametrize("make", [optim.Adam, partial(optim.SGD, momentum=0.5, lr=10)])
def test_a_step_that_raises_half_way_changes_nothing(make):
    first, second = leaf([1.0]), leaf([1.0])
    optimiser = make([first, second])
    first.grad = second.grad = [1.0]
    optimiser.step()
    before = first.item(), second.item(), optimiser.state_dict()
    second.grad = [1e308]
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        optimiser.step()
    np.testing.assert_equal((first.item(), second.item(), optimiser.state_dict()), before)


@pytest.mark.parametrize("result", [None, np.ones(3)])
def test_an_update_that_returns_no_next_value(result):
    class Forgetful(optim.Optimizer):
        def update(self, value, grad, state):
            return result

    p = leaf(1)
    p.grad = 1.0
    with pytest.raises(ValueError, match=r"Forgetful\.update must return"):
        Forgetful([p]).step()
    assert p.item() == 1
