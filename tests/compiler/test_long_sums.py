"""Long sums keep their digits. The terms are equal, which makes rounding errors pile up fastest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.compiler import running
from minigrad.compiler.native import execute, kernel
from tests.cases import enough, in_c_too

pytestmark = pytest.mark.usefixtures("c_compiler")

TENTH = float(np.float32(0.1))
CLOSE = 5e-6
LONG = 200_003  # not an integer of vectors

# How a step uses a weight, the weight's shape, and the terms that a row gives each of its elements.
WEIGHTS = {
    "bias": (lambda x, w: x + w, (3,), 1),
    "elementwise": (lambda x, w: x * w, (3,), 1),
    "scalar": (lambda x, w: x * w, (), 3),
    "matrix": (lambda x, w: x @ w, (3, 3), 1),
}


def gradient(use, shape, xs, backend="native", mixes=False, mask=None, dtype="float32"):
    """That of a weight, when each of the three outputs of `use(x, weight)` has a tenth."""
    weight = mg.ones(shape, dtype=dtype, requires_grad=True)

    def step(x, h):
        y = use(x, weight) + 0 * (h.mean(0) if mixes else h)
        return y, y

    ys, _ = mg.scan(step, xs, mg.zeros(xs.shape[1], 3, dtype=dtype), mask=mask, backend=backend)
    ys.backward(np.full(ys.shape, 0.1, dtype))
    return weight.grad


@in_c_too(kind=["bias", "matrix"])
@pytest.mark.parametrize(("steps", "rows"), [(2000, 512), (2, LONG), (20_000, 1)])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_weights_gradient(kind, steps, rows, compiled):
    use, shape, terms = WEIGHTS[kind]
    found = gradient(use, shape, mg.ones(steps, rows, 3), compiled)
    is_left_to_blas = (kind, compiled) == ("matrix", "numpy")
    assert_allclose(found, TENTH * steps * rows * terms, 2e-4 if is_left_to_blas else CLOSE)


@enough(kind=["bias"])
@pytest.mark.parametrize(("steps", "rows"), [(5000, 53), (2, LONG)])
@pytest.mark.parametrize("kind", ["bias", "scalar"])
def test_rows_that_mix(kind, steps, rows):
    use, shape, terms = WEIGHTS[kind]
    found = gradient(use, shape, mg.ones(steps, rows, 3), mixes=True)
    assert_allclose(found, TENTH * steps * rows * terms, CLOSE)


@enough(kind=["matrix"])
@pytest.mark.parametrize("kind", ["bias", "matrix"])
def test_rows_that_are_skipped(kind, rng):
    use, shape, _ = WEIGHTS[kind]
    mask = np.arange(4000)[:, None] < rng.integers(1, 4000, size=300)
    found = gradient(use, shape, mg.ones(4000, 300, 3), mask=mask)
    assert_allclose(found, TENTH * mask.sum(), CLOSE)


@enough(threads=[3])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_thread_and_each_row_has_its_own_sums(threads, monkeypatch):
    monkeypatch.setattr(kernel, "WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(execute, "thread_limit", lambda: threads)
    scales = 2.0 ** (np.arange(250 * 3).reshape(250, 3) % 7)
    xs = mg.tensor(np.tile(scales, (3000, 1, 1)), dtype="float32")
    assert_allclose(gradient(mg.multiply, (250, 3), xs), TENTH * 3000 * scales, CLOSE)
    assert_allclose(gradient(mg.multiply, (3,), xs), TENTH * 3000 * scales.sum(0), CLOSE)


def test_a_run_in_segments(monkeypatch):
    monkeypatch.setattr(running, "SAVING_LIMIT", 0)
    monkeypatch.setattr(running, "SEGMENT_BYTES", 0)
    found = gradient(lambda x, w: mg.exp(x @ w - 3), (3, 3), mg.ones(2500, 512, 3))
    assert_allclose(found, TENTH * 2500 * 512, CLOSE)


def test_an_embedding_of_which_one_row_takes_every_term():
    ids = mg.tensor(np.full((1000, 256), 7))
    found = gradient(lambda ids, table: table[ids], (100, 3), ids)
    assert_allclose(found[7], TENTH * ids.size, 2 * CLOSE)
    assert np.count_nonzero(found) == 3


def test_float64_keeps_its_digits_too():
    found = gradient(mg.add, (3,), mg.ones(2000, 512, 3, dtype="float64"), dtype="float64")
    assert_allclose(found, 0.1 * 2000 * 512, 1e-14)


def in_a_step(function, x):
    ys, _ = mg.scan(lambda x, h: (function(x), h), x[None], mg.zeros(len(x), 2), backend="native")
    return ys.numpy()[0]


# Each works on arrays as well as on tensors.
REDUCTIONS = {
    "sum": (lambda x: x.sum(-1), (2, LONG)),
    "mean of everything": (lambda x: x.mean(), (LONG, 3)),
    "along an outer axis": (lambda x: x.sum(2), (2, 3, LONG, 5)),
    "around an axis that stays": (lambda x: x.sum((1, 3)), (2, 1000, 3, 300)),
    "sum of sums": (lambda x: x.sum(1).sum(1), (2, 400, 400, 3)),
    "dot product": (lambda x: (x * x).sum(-1), (2, LONG)),
    "vector times matrix": (lambda x: x[:, None, :, 0] @ x, (2, LONG, 3)),
}


@enough(kind=["sum", "along an outer axis", "vector times matrix"])
@pytest.mark.parametrize("kind", REDUCTIONS)
def test_a_reduction_within_a_step(kind):
    function, shape = REDUCTIONS[kind]
    found = in_a_step(function, 0.1 * mg.ones(shape))
    assert_allclose(found, function(np.full(shape, TENTH)), CLOSE)


def test_one_row_times_a_wide_weight():
    weight = mg.ones(3, LONG)
    found = in_a_step(lambda x: x @ weight.T, 0.1 * mg.ones(1, LONG))
    assert_allclose(found, TENTH * LONG, CLOSE)


def test_cross_entropy_over_a_huge_vocabulary():
    logits = mg.tensor(np.where(np.arange(5 * LONG), -2, 0), dtype="float32")
    ys, _ = mg.scan(lambda x, h: (x + h, h), mg.zeros(2, 2, 1), mg.zeros(2, 1), backend="native")
    with mg.no_grad():
        loss = F.cross_entropy(ys + logits, np.zeros((2, 2), int))
    assert_allclose(loss.item(), np.log1p((5 * LONG - 1) * np.exp(-2)), 3e-7)


@pytest.mark.parametrize("shape", [(4, 5000), (4, 5000, 3)])
def test_infinity_and_nan_pass_through_a_fold(shape):
    x = np.ones(shape, np.float32)
    x[0, 0], x[1, 2000], x[2, 2000], x[3] = np.inf, -np.inf, np.nan, 2e36
    found = in_a_step(lambda x: x.sum(1), mg.tensor(x))
    assert_array_equal(found.reshape(4, -1)[:, 0], [np.inf, -np.inf, np.nan, np.inf])
