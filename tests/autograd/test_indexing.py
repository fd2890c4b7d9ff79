"""Indexing, and the errors of operations on shapes."""

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf


def test_a_repeated_index_counts_twice():
    x = leaf([5, 6])
    x[[1, 1, 0]].sum().backward()
    assert_close(x.grad, [1, 2])


@pytest.mark.parametrize(
    "key",
    [
        [-1, 1, -2],
        [],
        np.array([[1], [0]], "uint8"),
        np.array(1),
        np.int64(-1),
        range(2),
        [True, False],
        True,
        np.array(True),
        (..., None, [0, 0]),
        ([1, 0], None, slice(1, None), [1, 1]),
        (0, np.array([[True, False], [False, False], [True, True]])),
    ],
    ids=repr,
)
def test_unusual_keys_behave_as_in_numpy(key, rng):
    values = rng.normal(size=(2, 3, 2))
    assert_close(leaf(values)[key], values[key])
    assert_first_order(lambda x: x[key], values)
    assert_second_order(lambda x: x[key], values)


def test_tensors_serve_as_indices_and_bounds():
    x = leaf([3, 9, 4])
    (x[x.argmax()] + x[mg.tensor([0, 0])].sum() + x[mg.tensor(2) :].sum() + x[x > 5][0]).backward()
    assert_close(x.grad, [2, 2, 1])


def test_slices_of_a_transposed_gradient_mix_with_picked_rows(rng):
    def function(x):
        return mg.concatenate([x[[2, 2]].T, x[:2].T, x[1:].T], 1)

    assert_first_order(function, rng.normal(size=(3, 2)))
    assert_first_order(lambda x: x[[2, 2]].sum() + x[:2].T, rng.normal(size=(3, 2)))


@pytest.mark.parametrize("key", [2, [0, 2], 0.5, [0.0], [True, False, True], (0, 0, 0)], ids=repr)
def test_bad_keys(key):
    with pytest.raises(IndexError):
        leaf(np.ones((2, 3)))[key]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + mg.ones(2), ValueError, r"\(2, 3\).*\(2,\)"),
        (lambda x: x @ x, ValueError, r"\(2, 3\) @ \(2, 3\)"),
        (lambda x: x @ 2, ValueError, r"\(2, 3\) @ \(\)"),
        (lambda x: x.reshape(4), ValueError, r"\(2, 3\).*4"),
        (lambda x: x.sum(2), ValueError, "axis 2"),
        (lambda x: x.squeeze(0), ValueError, r"size 1.*\(2, 3\)"),
        (lambda x: x.split(2, axis=1), ValueError, "number of parts"),
        (lambda x: mg.stack([x, x.T]), ValueError, r"\(2, 3\).*\(3, 2\)"),
        (lambda x: mg.concatenate([x, x.T]), ValueError, r"\(2, 3\).*\(3, 2\)"),
        (lambda x: mg.stack([]), ValueError, "at least one"),
        (lambda x: mg.concatenate(x, x), TypeError, "list of tensors"),
    ],
)
def test_shape_errors_say_what_came(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.ones(2, 3))
