"""Ctrl-C at any moment leaves the thread as it was: recording, not tracing, and in no step."""

import contextlib
import gc
import signal

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd.core import Scope
from minigrad.recurrence import masks

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a Unix timer")


def empty_blocks():
    with mg.no_grad(), mg.timestep(0), mg.no_grad():
        pass


def with_layer(backend, use):
    layer, x = nn.GRU(1, 2, recurrent_dropout=0.5).compile(backend), mg.ones(2, 1, 1)
    return lambda: use(layer(x)[0].sum(), layer)


def with_function():
    layer, x = nn.GRU(1, 2), np.ones((2, 1, 1))
    return lambda: mg.compile(lambda x: layer(x)[0].sum().backward(), "numpy")(x)


WORK = {
    "traced": with_function,
    "blocks": lambda: empty_blocks,
    "explicit": lambda: with_layer(None, lambda loss, layer: mg.grad(loss, layer.parameters())),
    "compiled": lambda: with_layer("numpy", lambda loss, layer: loss.backward()),
    "replayed": lambda: with_layer("numpy", lambda loss, layer: mg.history(loss)),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", WORK)
def test_an_interrupt_leaves_nothing_set(name, rng):
    work, kept, due = WORK[name](), [], []
    work()

    def interrupt(number, frame):
        due.clear()
        raise KeyboardInterrupt

    def work_until_interrupted(delay):
        due.append(True)
        signal.setitimer(signal.ITIMER_REAL, delay)
        while due:
            work()

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in rng.uniform(1e-6, 1e-3, 600):
            try:
                work_until_interrupted(delay)
            except KeyboardInterrupt as error:
                kept.append(error)  # with its frames, as a notebook keeps the last one
            node = (mg.ones(1, requires_grad=True) + mg.rand(1)).node
            assert node.requires_grad and node.scope == Scope()
            assert mg.backends.inherited.backend is None
            assert gc.isenabled() and masks.current.masks is None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert len(kept) > 300


def test_one_no_grad_object_can_be_entered_again_and_by_an_exit_stack():
    x, block = mg.tensor(np.ones(1), requires_grad=True), mg.no_grad()
    with block:
        with contextlib.ExitStack() as stack:
            stack.enter_context(block)
        assert not (x * 2).requires_grad
    assert (x * 2).requires_grad
    with mg.no_grad():
        del block, stack
        assert not (x * 2).requires_grad
