"""Kinks, ties, zeros and extremes. A NumPy warning fails these tests too."""

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, leaf


@pytest.mark.parametrize(
    ("function", "at", "order", "expected"),
    [
        (lambda x: x**0, 0, 1, 0),
        (lambda x: x**1, 0, 1, 1),
        (lambda x: x**1, 0, 2, 0),
        (lambda x: x**2, 0, 2, 2),
        (lambda x: x**2, 0, 3, 0),
        (lambda b: 0**b, 2, 1, 0),
        (lambda b: 0**b, 2, 2, 0),
        (mg.relu, 0, 1, 0),
        (mg.abs, 0, 1, 0),
        (mg.softplus, 0, 1, 0.5),
        (mg.softplus, 0, 2, 0.25),
        (lambda x: x.clip(0, 1), 1, 1, 1),
        (lambda x: x.clip(min=0), -1, 1, 0),
        (lambda x: x.clip(max=0), 1, 1, 0),
    ],
)
def test_derivative_at_an_awkward_point(function, at, order, expected):
    x = leaf(at)
    y = function(x)
    for _ in range(order):
        (y,) = mg.grad(y, x, create_graph=True)
    assert y.item() == expected


@pytest.mark.parametrize("choose", [mg.maximum, mg.minimum])
def test_a_tie_of_two_is_split(choose):
    a, b = leaf(1), leaf(1)
    choose(a, b).backward()
    assert a.grad == b.grad == 0.5


@pytest.mark.parametrize(("reduce", "sign"), [(mg.max, 1), (mg.min, -1)])
def test_ties_along_an_axis_are_split(reduce, sign):
    x = leaf(sign * np.array([[2, 2, 2], [0, 5, 5], [1, 0, 0]]))
    reduce(x, 1).sum().backward()
    assert_close(x.grad, [[1 / 3, 1 / 3, 1 / 3], [0, 0.5, 0.5], [1, 0, 0]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "values", "gradient"),
    [
        (mg.sigmoid, [0, 1], [0, 0]),
        (mg.tanh, [-1, 1], [0, 0]),
        (mg.softplus, [0, 1000], [0, 1]),
        (lambda x: x.softmax(0), [0, 1], [0, 0]),
        (lambda x: x.log_softmax(0), [-2000, 0], [1, -1]),
        (mg.logsumexp, 1000, [0, 1]),
    ],
)
def test_extreme_inputs_stay_finite(function, values, gradient, dtype):
    x = leaf([-1000, 1000], dtype)
    y = function(x)
    y.sum().backward()
    assert_close(y, values)
    assert_close(x.grad, gradient)


@pytest.mark.parametrize("function", [mg.sigmoid, mg.softplus])
def test_the_far_left_tail_keeps_its_precision(function):
    assert function(mg.tensor(-50.0)).item() / np.exp(-50) == pytest.approx(1, rel=1e-5)


def test_minus_infinity_masks_a_class():
    x = leaf([0, -np.inf, 0])
    x.logsumexp().backward()
    assert_close(x.softmax(0), [0.5, 0, 0.5])
    assert_close(x.grad, [0.5, 0, 0.5])


@pytest.mark.parametrize(
    "function", [mg.relu, mg.max, lambda x: x.clip(0, 1), lambda x: x.maximum(0)]
)
def test_nan_is_not_hidden(function):
    assert np.isnan(function(leaf([np.nan])).item())


def test_variance_divides_by_n_unless_told():
    x = leaf([1e8 + 1, 1e8 + 2, 1e8 + 3])
    assert_close(x.var(), 2 / 3)
    assert_close(x.var(ddof=1), 1)


@pytest.mark.parametrize("keepdims", [False, True])
def test_impossible_paths_in_log_space_get_no_gradient(keepdims):
    x = leaf([[-np.inf, -np.inf], [0, np.log(3)]])
    by_row = x.logsumexp(1, keepdims)
    assert_close(by_row.reshape(2), [-np.inf, np.log(4)])
    (first,) = mg.grad(by_row.logsumexp(), x, create_graph=True)
    assert_close(first, [[0, 0], [0.25, 0.75]])
    assert_close(mg.grad(first[1, 0], x)[0], [[0, 0], [3 / 16, -3 / 16]])


@pytest.mark.parametrize("wrap", [mg.tensor, np.asarray])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int64"])
@pytest.mark.parametrize(
    "function",
    [
        *(mg.exp, mg.log1p, mg.sqrt, mg.sin, mg.cos, mg.tanh, mg.sigmoid, mg.softplus),
        *(mg.mean, mg.var, mg.logsumexp, lambda x: mg.log(x[1:])),
        *(lambda x: mg.softmax(x, 0), lambda x: mg.log_softmax(x, 0)),
    ],
)
def test_integers_compute_in_float64(function, dtype, wrap):
    values = np.array([0, 12, 127]).astype(dtype)
    result = function(wrap(values))
    assert result.dtype == np.float64
    np.testing.assert_allclose(np.asarray(result), function(values.astype(np.float64)), rtol=1e-15)


@pytest.mark.parametrize("bounds", [(np.nan, 2), (0, np.nan), (leaf(np.nan), None)])
def test_a_bound_of_nan_is_not_hidden(bounds):
    assert np.isnan(leaf(1).clip(*bounds).item())


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1.0, 1e20, 1e37])
def test_a_norm_is_right_where_its_squares_are_out_of_range(scale):
    x = mg.tensor(np.array([[3, -4], [0, 0]]) * scale, "float32", requires_grad=True)
    lengths = mg.norm(x, axis=1)
    np.testing.assert_allclose(lengths.numpy(), [5 * scale, 0], 1e-6)
    np.testing.assert_allclose(mg.grad(lengths.sum(), x)[0].numpy(), [[0.6, -0.8], [0, 0]], 1e-6)
