"""Fixtures for the whole suite."""

import functools
import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import settings

import minigrad as mg

# The ways to run a recurrence. None is the explicit graph.
BACKENDS = [None, "numpy", "native"]

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, max_examples=40
)
settings.load_profile("repeatable")


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend or "explicit")
def backend(request):
    return request.param


@pytest.fixture
def on_backend(backend):
    """`on_backend(module)` is the module, set to run on each backend in turn."""
    return lambda module: module if backend is None else module.compile(backend)


@pytest.fixture
def scan(backend):
    """`mg.scan`, on each backend in turn."""
    return mg.scan if backend is None else functools.partial(mg.scan, backend=backend)


@pytest.fixture(autouse=True)
def _seeded():
    mg.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="the comparisons with PyTorch need it installed")


@pytest.fixture
def no_cycle_collector():
    """Only reference counts free memory during the test."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def allocated(no_cycle_collector):
    """`allocated(work)` runs `work()` and gives the bytes it left behind, and its peak."""

    def measure(work):
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    return measure
