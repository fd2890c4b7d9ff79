"""Native loops that share the rows of the batch out among threads."""

import os

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler.native.threads import thread_limit
from tests.cases import enough
from tests.compiler.comparing import assert_close, outcome, variable
from tests.compiler.processes import finish, start
from tests.nn.models import LayerNormLSTMCell

SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def results(backend, steps=24):
    """Values and gradients of a run large enough to share out, with every kind of total in it."""
    mg.manual_seed(0)
    rng = np.random.default_rng(0)
    layer = nn.Recurrent(LayerNormLSTMCell, 3, 83, dtype="float64").compile(backend)
    x, lengths = variable(rng, steps, 149, 3), rng.integers(steps + 1, size=149)
    offsets = variable(rng, 149, 83)  # a weight with a row for each sequence

    def run(backend):
        ys, state = layer(x, lengths=lengths)
        return mg.scan(lambda y, h: (h, mg.tanh(h * offsets + y)), ys, state[1][0], backend=backend)

    ys, h = run(backend)
    assert {each.backend for each in mg.compiler.programs(ys)} == {backend} - {None}
    return list(outcome([ys, h], [x, offsets, *layer.parameters()]).values())


# Pretends to have eight cores, and prints how many threads other than its own did any work.
PROLOGUE = """
import os, sys, threading, numpy
os.sched_getaffinity = lambda pid: range(8)
from minigrad.compiler.native import threads
threads.CGROUP /= "none"
workers = set()
threading.setprofile(lambda *event: workers.add(threading.get_ident()))
from tests.compiler.test_threads import results
results("native", steps=1)  # building takes threads too

def work():
    workers.clear()
    numpy.savez(sys.argv[1], *results("native"))
    print(len(workers - {threading.get_ident()}), flush=True)
"""


@pytest.fixture(scope="module")
def expected(c_compiler):
    return results(None)


@pytest.fixture
def helpers(expected, tmp_path):
    """Runs code in a process with these settings, checks its results, and counts its workers."""

    def run(code, **settings):
        path = tmp_path / "results.npz"
        printed = finish(start(PROLOGUE + code, path, **dict.fromkeys(SETTINGS, "") | settings))
        with np.load(path) as found:
            for got, wanted in zip(found.values(), expected, strict=True):
                assert_close(got, wanted, noise=1e-12 * np.abs(wanted).max())  # for what cancels
        return int(printed.split()[-1])

    return run


@enough(threads=[3])
@pytest.mark.parametrize("threads", [3, 7])
def test_several_threads_give_the_explicit_graphs_results(threads, helpers):
    assert helpers("work()", OMP_NUM_THREADS=str(threads)) > 0


@enough(setting=SETTINGS[:1])
@pytest.mark.parametrize("setting", SETTINGS[:2])
def test_one_thread_gives_them_too_and_is_all_that_runs(setting, helpers):
    assert helpers("work()", **{setting: "1"}) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork(helpers):
    code = """
import signal
work()
os.remove(sys.argv[1])
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(120)  # so that a deadlock ends
work()
os._exit(0)
"""
    assert helpers(code, OMP_NUM_THREADS="2") > 0


def test_in_a_thread_that_outlives_the_main_one(helpers):
    """Python's pools take no more work once the main thread has ended."""
    code = "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()"
    helpers(code, OMP_NUM_THREADS="2")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "1600000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}, 2),
    ],
)
def test_a_containers_quota_limits_the_threads(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("minigrad.compiler.native.threads.CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert thread_limit() == cores
