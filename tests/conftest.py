"""Fixtures for the whole suite."""

import functools
import gc
import os
import shlex
import shutil
import subprocess
import tracemalloc
from collections import defaultdict

# OpenBLAS's idle threads spin on the cores that other workers need. It reads this when NumPy is
# imported. The better known settings would also keep minigrad's own loops to one thread.
os.environ.setdefault("GOTO_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

import minigrad as mg
from tests.cases import is_kept

# The ways to run a recurrence. None is the explicit graph.
BACKENDS = [None, "numpy", "native"]

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, max_examples=40
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption(
        "--all-cases",
        action="store_true",
        default=bool(os.environ.get("CI")),
        help="also run the cases that repeat a check with another seed, size, layer or backend",
    )


def pytest_report_header(config):
    if not config.option.all_cases:
        return "cases that repeat a slow check are left out; --all-cases runs them too"


def pytest_collection_modifyitems(config, items):
    """Leave out the cases that the marks of cases.py do not keep."""
    if config.option.all_cases:
        return
    by_test = defaultdict(list)
    for case in items:
        by_test[case.path, case.originalname].append(case)
    # If the user chose only cases that would be left out, they run.
    kept = {case for cases in by_test.values() for case in [*filter(is_kept, cases)] or cases}
    config.hook.pytest_deselected(items=[case for case in items if case not in kept])
    items[:] = [case for case in items if case in kept]


def pytest_configure(config):
    """Keep built C out of the user's cache, in a folder that workers and later runs share."""
    patch = pytest.MonkeyPatch()
    patch.setenv("XDG_CACHE_HOME", str(config.rootpath / ".pytest_cache" / "built"))
    config.add_cleanup(patch.undo)


def pytest_collection_finish():
    """Spare the cycle collector from searching the modules and the cases again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def c_compiler(tmp_path_factory):
    """The command of a working C compiler. Without one the test is skipped, or fails in CI.

    It is tried on C of its own, so that a fault in the generated C cannot pass for its absence.
    """
    if os.name != "posix":
        pytest.skip("the native backend needs a Unix")
    source = tmp_path_factory.mktemp("probe") / "probe.c"
    source.write_text("int probe(void) { return 0; }\n")
    chosen = shlex.split(os.environ.get("CC", ""))
    for name in chosen[:1] or ["cc", "gcc", "clang"]:
        if path := shutil.which(name):
            command = [path, *chosen[1:]]
            build = [*command, "-shared", "-fPIC", "-o", source.with_suffix(".so"), source]
            if subprocess.run(build, capture_output=True).returncode == 0:
                return command
            break
    _give_up("the native backend needs a working C compiler: install gcc or clang, or set CC")


@pytest.fixture
def no_c_compiler(monkeypatch):
    """A machine on which "auto" runs on NumPy. A test that is not about C then builds none."""
    monkeypatch.setenv("CC", "no-such-compiler")


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or _give_up("needs chromium on PATH")


@pytest.fixture(scope="session")
def dot():
    return shutil.which("dot") or _give_up("needs Graphviz's dot on PATH")


def _give_up(reason):
    """Skip a test that lacks a program. CI must have them all, so there the test fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _available(request):
    if request.param == "native":
        request.getfixturevalue("c_compiler")
    return request.param


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend or "explicit")
def backend(request):
    return _available(request)


@pytest.fixture(params=BACKENDS[1:])
def compiled(request):
    """Each backend but the explicit graph."""
    return _available(request)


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
    return pytest.importorskip("torch", reason="needs: pip install -e '.[torch]'")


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
