"""Integers, booleans and mixed floats in C, and what C does with bad indices and huge sizes."""

import itertools
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import enough, in_c_too
from tests.compiler.comparing import assert_identical, assert_same_scan, variable
from tests.compiler.test_accuracy import in_c

pytestmark = pytest.mark.usefixtures("c_compiler")


def arithmetic(a, b):
    """The same code serves arrays and tensors."""
    results = [
        a + b,
        a - b,
        a * b,
        -a,
        abs(a),
        a % b,
        a & b,
        a | b,
        ~a,
        np.sign(a),
        a ** np.maximum(b, b - b),
    ]
    results += [np.maximum(a, b), np.minimum(a, b), a < b, a >= b, a == b, np.where(a > b, a, b)]
    results += [a.sum(0), a.max(1), a.min(0), a.argmax(1), a.cumsum(1), a @ b.T, (a > b).sum(1)]
    return [*results, a.astype("int16"), a.astype(bool), a.astype("float64"), a * (a > b)]


@enough(dtype=["uint8", "int64"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
@np.errstate(all="ignore")
def test_integers_wrap_and_compare_as_in_numpy(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = [0, 1, 2, 7, most, most - 1, least, least + 3, max(least, -1)]
    a, b = np.array(list(itertools.product(edges, repeat=2)), dtype).T.reshape(2, 9, 9)
    for number, pair in enumerate(zip(in_c(arithmetic, a, b), arithmetic(a, b), strict=True)):
        assert_identical(*pair, f"result {number}")


@np.errstate(all="ignore")
def test_narrow_floats_are_rounded_in_a_loop_that_has_wider_ones(rng):
    def casts(x, half):
        single = x.astype("float32")
        small = np.clip(np.where(x == x, x, 0), -1e9, 1e9)
        return [single * single + single, half * half + half, single + x, small.astype("int32")]

    x = rng.standard_normal((4, 500)) * 10 ** rng.uniform(-9, 6, (4, 500))
    x[0, :8] = np.nan, np.inf, -0.0, 255.4, 255.5, 2.0**-12, 3 * 2.0**-13, 1e300
    arrays = x, x.astype("float16")
    for number, pair in enumerate(zip(in_c(casts, *arrays), casts(*arrays), strict=True)):
        assert_identical(*pair, f"result {number}")


def test_argmax_takes_the_first_maximum_or_the_first_nan():
    rows = np.array([[1, 3, 3], [1, np.nan, np.nan], [-np.inf] * 3, [np.inf, 0, np.nan]])
    results = in_c(lambda x: [x.argmax(1), x.argmax(0), x.argmax()], rows)
    np.testing.assert_equal(results, [[1, 1, 0, 2], [3, 1, 1], 4])


@in_c_too()
@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_an_index_out_of_range_is_an_index_error(index, compiled, rng):
    table, ids = variable(rng, 5, 3), np.array([[0, 4], [-5, 1], [2, 2]])

    def step(i, h):
        return h, mg.tanh(h + table[i + (h[:, 0] > 9)])

    assert_same_scan(step, ids, variable(rng, 2, 3), compiled, [table])
    ids[1, 1] = index
    with pytest.raises(IndexError, match=f"index {index} is out of bounds .* size 5"):
        mg.scan(step, ids, variable(rng, 2, 3), backend=compiled)


@pytest.mark.parametrize("index", [5, -1])
def test_an_embedding_keeps_its_own_words_for_a_bad_id(index):
    embed, ids = nn.Embedding(5, 3), np.array([[0, 4], [index, 1]])
    with pytest.raises(IndexError, match=f"{index} is out of range: there are 5"):
        mg.scan(
            lambda i, h: (h, h + embed(i + h.argmax(1) * 0)), ids, mg.zeros(2, 3), backend="native"
        )


def test_a_negative_power_of_an_integer_is_a_value_error():
    with pytest.raises(ValueError, match="negative integer powers"):
        mg.scan(lambda x, h: (h**x, h), np.array([[1], [-1]]), np.array([2]), backend="native")


def squared(x, h):
    """A matrix that two nests read, so that it needs memory."""
    square = mg.tanh(h[:, None] * x[None, :])
    return (square / square.sum(0)).max(), h


@pytest.mark.parametrize("size", [4_000_000, 5_000_000])
def test_a_value_that_fits_no_memory_is_a_memory_error(size):
    xs = mg.ones(2, 1).broadcast_to((2, size))
    with pytest.raises(MemoryError):
        mg.scan(squared, xs, xs[0], backend="native")


def test_large_values_need_no_stack(rng):
    xs, found = mg.tensor(rng.uniform(1, 2, (2, 1500)), "float32"), []
    mg.scan(squared, xs[:, :9], xs[0, :9], backend="native")
    usual = threading.stack_size(1 << 18)
    try:
        thread = threading.Thread(
            target=lambda: found.extend(mg.scan(squared, xs, xs[0], backend="native"))
        )
        thread.start()
        thread.join()
    finally:
        threading.stack_size(usual)
    np.testing.assert_allclose(found[0].numpy(), mg.scan(squared, xs, xs[0])[0].numpy(), 1e-4)
