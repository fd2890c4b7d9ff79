"""The losses: formulas, masks, extremes and refusals."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf
from tests.reference.losses import sigmoid

bce = F.binary_cross_entropy_with_logits
FORMULAS = {
    F.mse_loss: lambda x, d: (x - d) ** 2,
    bce: lambda x, d: -d * np.log(sigmoid(x)) - (1 - d) * np.log(1 - sigmoid(x)),
}
REDUCTIONS = {"mean": np.mean, "sum": np.sum, "none": np.asarray}
elementwise = pytest.mark.parametrize("loss", FORMULAS)
MASK = np.array([[True, True], [False, True], [False, False]])


@pytest.fixture
def x(rng):
    return rng.normal(size=(3, 2, 4))


@pytest.fixture
def target(rng):
    return rng.dirichlet(np.ones(4), (3, 2))


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@elementwise
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_elementwise_formulas(loss, reduction, x, target):
    expected = REDUCTIONS[reduction](FORMULAS[loss](x, target))
    assert_close(loss(leaf(x), target, reduction=reduction), expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_cross_entropy_takes_classes_on_the_last_axis(reduction, x, target):
    ids, reduce = target.argmax(-1), REDUCTIONS[reduction]
    for given, weights in [(ids, np.eye(4)[ids]), (target, target)]:
        expected = reduce(-(weights * log_softmax(x)).sum(-1))
        assert_close(F.cross_entropy(leaf(x), given, reduction=reduction), expected)


def test_cross_entropy_of_one_example():
    assert_close(F.cross_entropy(leaf([0, 0]), 1), np.log(2))


@pytest.mark.parametrize(
    "loss", [*FORMULAS, F.cross_entropy, lambda x, d: F.cross_entropy(x * d, [1, 0])]
)
def test_derivatives_by_input_and_target(loss, x, target):
    assert_first_order(loss, x[0], target[0])
    assert_second_order(loss, x[0], target[0])


@elementwise
@pytest.mark.parametrize(
    "mask", [MASK, MASK.astype(float), mg.tensor(MASK), MASK[:, 0], np.dstack([MASK, ~MASK] * 2)]
)
def test_a_mask_keeps_nan_out_and_the_mean_is_over_what_is_kept(loss, mask, x, target):
    keep = np.asarray(mask, bool)
    x[~keep] = target[~keep] = np.nan
    inputs = leaf(x), leaf(target)
    masked = loss(*inputs, mask=mask)
    assert_close(masked, FORMULAS[loss](x[keep], target[keep]).mean())
    picked = loss(*(each[keep] for each in inputs))
    for actual, expected in zip(mg.grad(masked, inputs), mg.grad(picked, inputs)):
        assert_close(actual, expected)
    assert not loss(*inputs, mask=mask, reduction="none").numpy()[~keep].any()


@pytest.mark.parametrize("options", [{}, {"ignore_index": 0}, {"ignore_index": 4}])
def test_ignored_ids_keep_nan_out(options, x, rng):
    ids = np.where(MASK, rng.integers(1, 4, MASK.shape), options.get("ignore_index", -100))
    x[~MASK] = np.nan
    logits = leaf(x)
    loss = F.cross_entropy(logits, ids, **options)
    loss.backward()
    logs, one_hot = log_softmax(x[MASK]), np.eye(4)[ids[MASK]]
    assert_close(loss, -(logs * one_hot).sum() / 3)
    assert_close(logits.grad[MASK], (np.exp(logs) - one_hot) / 3)
    assert not logits.grad[~MASK].any()


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.mse_loss(x, x * 2, mask=[False]),
        lambda x: bce(x, x * 0, mask=[False]),
        lambda x: F.cross_entropy(x, [-100]),
    ],
)
def test_nothing_kept_is_a_loss_of_zero(loss):
    x = leaf([[1, 2]])
    loss(x).backward()
    assert loss(x).item() == 0
    assert_close(x.grad, [[0, 0]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("loss", "target", "value", "gradient"),
    [
        (F.cross_entropy, 0, 2000, [-1, 1]),
        (F.cross_entropy, 1, 0, [0, 0]),
        (F.cross_entropy, [1.0, 0.0], 2000, [-1, 1]),
        (bce, [1, 0], 1000, [-0.5, 0.5]),
        (bce, [0, 1], 0, [0, 0]),
    ],
)
def test_extreme_logits(loss, target, value, gradient, dtype):
    x = leaf([-1000, 1000], dtype)
    result = loss(x, target)
    result.backward()
    assert_close(result, value)
    assert_close(x.grad, gradient)


@pytest.mark.parametrize("target", [0, [1.0, 0.0, 0.0]])
def test_a_class_ruled_out_by_minus_infinity(target):
    x = leaf([0, 0, -np.inf])
    loss = F.cross_entropy(x, target)
    loss.backward()
    assert_close(loss, np.log(2))
    assert_close(x.grad, [-0.5, 0.5, 0])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.mse_loss(x, np.ones((1, 2)), mask=[1]),
        lambda x: F.mse_loss(np.ones((1, 2)), x),
        lambda x: bce(x, np.ones((1, 2), bool)),
        lambda x: F.cross_entropy(x, np.array([1], "uint8")),
        lambda x: F.cross_entropy(x, np.full((1, 2), 0.5)),
    ],
)
def test_float32_stays_float32(loss):
    assert loss(leaf([[1, 2]], "float32")).dtype == np.float32


@elementwise
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (np.ones(3), {}, r"\(3, 1\).*\(3,\)"),
        (np.ones((3, 1)), {"mask": [True]}, r"leading axes.*\(3, 1\).*\(1,\)"),
        (np.ones((3, 1)), {"mask": [1, 0.5, 0]}, "not a weight"),
        (np.ones((3, 1)), {"reduction": "average"}, "'mean'.*'average'"),
    ],
)
def test_bad_input(loss, target, options, message):
    with pytest.raises(ValueError, match=message):
        loss(mg.ones(3, 1), target, **options)


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 1), (6,), (1, 2)])
def test_cross_entropy_refuses_targets_of_another_shape(shape, x):
    with pytest.raises(ValueError, match=r"last axis.*\(3, 2, 4\).*\(3, 2\)"):
        F.cross_entropy(x, np.zeros(shape, int))


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_a_masked_cross_entropy_is_that_of_the_kept_rows(as_probabilities, rng):
    mask = np.arange(3)[:, None] < np.array([3, 1])
    values, ids = rng.normal(size=(3, 2, 4)), rng.integers(4, size=(3, 2))
    hot, softmax = np.eye(4)[ids], np.exp(values) / np.exp(values).sum(-1, keepdims=True)
    logits = leaf(np.where(mask[..., None], values, np.nan))
    target = np.where(mask[..., None], hot, np.nan) if as_probabilities else np.where(mask, ids, 99)

    loss = F.cross_entropy(logits, target, mask=mask)
    loss.backward()
    assert_close(loss.item(), -(hot * np.log(softmax))[mask].sum() / 4)
    assert_close(logits.grad, (softmax - hot) * mask[..., None] / 4)
