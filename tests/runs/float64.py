"""Data in float64, and how closely results from it must agree."""

from numpy.testing import assert_allclose

import minigrad as mg


def data(*shape):
    return mg.randn(*shape, dtype="float64").numpy()


def close(got, expected):
    assert_allclose(got, expected, rtol=1e-9, atol=1e-12)
