"""The checks that the other tests rely on can fail."""

import numpy as np
import pytest

import minigrad as mg
from tests.compiler.comparing import assert_close, assert_identical, assert_same, variable


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("got", "expected"),
    [
        ([0, 0], [1e-20, -1e-20]),
        ([1e10, 0], [1e10, 1e-10]),
        ([1e-20], [0]),
        ([1e30], [np.inf]),
        ([-np.inf], [np.inf]),
        ([np.nan], [1]),
        ([1], [np.nan]),
    ],
)
def test_assert_close_refuses(got, expected, dtype):
    with pytest.raises(AssertionError):
        assert_close(np.array(got, dtype), np.array(expected, dtype))


def test_assert_identical_tells_the_zeros_apart():
    with pytest.raises(AssertionError):
        assert_identical(np.array([0.0]), np.array([-0.0]))


def test_assert_same_refuses_zeros_for_a_tiny_gradient(rng):
    def run(backend):
        return x * [1, 0] + x.detach() * [0, 1e-30] if backend else x * [1, 1e-30]

    x = variable(rng, 2)
    with pytest.raises(AssertionError, match="gradient 0"):
        assert_same(run, "faulty", [x])


def test_assert_same_refuses_zeros_for_no_gradient(rng):
    x, unused = variable(rng, 2), variable(rng, 2)
    with pytest.raises(AssertionError, match="gradient 1"):
        assert_same(lambda backend: x + unused * 0 if backend else x, "faulty", [x, unused])


def test_assert_same_refuses_an_output_that_requires_a_gradient_in_vain(rng):
    x = variable(rng, 2)
    with pytest.raises(AssertionError, match="requires_grad"):
        assert_same(lambda backend: x if backend else x.detach(), "faulty")


def test_assert_same_allows_for_cancellation_and_for_no_more():
    def run(backend):
        return (x * 3 - x * 2 - x if backend else x * 1 - x) + errors[backend]

    x = mg.tensor([0.1, 0.7, 1.3], "float64") * 1.1
    errors = {None: 0, "rounded": 0, "faulty": 1e-12}
    assert run("rounded").numpy().any()
    assert_same(run, "rounded")
    with pytest.raises(AssertionError, match="result 0"):
        assert_same(run, "faulty")
