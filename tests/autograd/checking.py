"""Assertions on values and derivatives. None relies on `mg.gradcheck`."""

import numpy as np

import minigrad as mg
from tests.reference.differences import numeric_gradients


def leaf(data, dtype=np.float64):
    return mg.tensor(data, dtype, requires_grad=True)


def members(state):
    """A state as a tuple, even if it is one tensor."""
    return state if isinstance(state, tuple) else (state,)


def assert_close(actual, expected, tolerance=1e-10):
    """The same shape, no NaN, and the same values to within `tolerance`."""
    actual, expected = (
        each.numpy() if isinstance(each, mg.Tensor) else each for each in (actual, expected)
    )
    assert actual is not None
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def weighted_sum(*tensors):
    """A scalar in which each element has a fixed weight of its own, so errors cannot cancel."""
    rng = np.random.default_rng(1)
    return sum((each * rng.uniform(0.5, 1.5, each.shape)).sum() for each in tensors)


def assert_first_order(function, *arrays):
    """`backward` through `function` agrees with finite differences."""
    inputs = [leaf(array) for array in arrays]
    weighted_sum(function(*inputs)).backward()
    expected = numeric_gradients(
        lambda *values: weighted_sum(function(*map(leaf, values))).item(), arrays
    )
    for tensor, gradient in zip(inputs, expected):
        assert_close(tensor.grad, gradient, 1e-6)


def assert_second_order(function, *arrays):
    """The gradient built as a graph is the plain one, and its own gradient is right."""

    def gradients(inputs, create_graph):
        # The sine makes the gradient that enters `function` depend on the inputs as well.
        return mg.grad(weighted_sum(mg.sin(function(*inputs))), inputs, create_graph=create_graph)

    inputs = [leaf(array) for array in arrays]
    recorded = gradients(inputs, True)
    for first, second in zip(recorded, gradients(inputs, False)):
        assert_close(first, second)
    expected = numeric_gradients(
        lambda *values: weighted_sum(*gradients([*map(leaf, values)], False)).item(), arrays
    )
    for actual, gradient in zip(mg.grad(weighted_sum(*recorded), inputs), expected):
        assert_close(actual, gradient, 1e-5)


def assert_slopes(loss, tensors, eps=1e-6):
    """The gradient of `loss()` by each tensor gives its slope along a random direction.

    Any wrong element changes that slope. So two calls check a whole weight, where differences
    element by element would take hundreds. Every call draws the same random numbers.
    """
    rng, state = np.random.default_rng(2), mg.get_rng_state()

    def at(tensor, values):
        tensor.data[...] = values
        mg.set_rng_state(state)
        return loss().item()

    for tensor, gradient in zip(tensors, mg.grad(loss(), tensors), strict=True):
        centre, direction = tensor.numpy().copy(), rng.normal(size=tensor.shape)
        above, below = at(tensor, centre + eps * direction), at(tensor, centre - eps * direction)
        tensor.data[...] = centre
        assert_close((gradient * direction).sum(), (above - below) / (2 * eps), 1e-6)
