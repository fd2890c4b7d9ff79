"""Ctrl-C at any moment leaves a change made in full, or not at all."""

import copy
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minigrad import nn, optim
from minigrad.signals import uninterrupted


@pytest.fixture(autouse=True)
def _usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def is_interrupted(line, work, *arguments):
    """Send Ctrl-C once `work` has run this many lines of Python. False if it has fewer."""
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        work(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(lines) <= line, "the Ctrl-C was lost"
    return False


def contents(model, optimiser):
    arrays = [(p.numpy(), p.grad) for p in model.parameters()]
    return repr((arrays, optimiser.state_dict()))


SETTINGS = {"lr": 0.5, "betas": (0.5, 0.5), "eps": 0.5, "weight_decay": 0.5}
CHANGES = {
    "step": lambda model, optimiser: optimiser.step(),
    "load an optimiser": lambda model, optimiser: optimiser.load_state_dict(
        {"optimizer": "Adam", "settings": SETTINGS, "state": [{}, {}]}
    ),
    "load a model": lambda model, _: model.load_state_dict({"weight": [[7.0]], "bias": [8.0]}),
    "double": lambda model, _: model.double(),
    "clip": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_ctrl_c_at_every_line(change):
    model = nn.Linear(1, 1)
    optimiser = optim.Adam(model.parameters())
    model([2.0]).backward()
    optimiser.step()
    seen = set()
    for line in itertools.count():
        pair = copy.deepcopy((model, optimiser))
        with np.errstate():  # NumPy's own blocks can be interrupted on their way out
            if not is_interrupted(line, change, *pair):
                break
        seen.add(contents(*pair))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    before, after = contents(model, optimiser), contents(*pair)
    assert before != after and before in seen and seen <= {before, after}


def test_a_users_handler_runs_once_after_the_outermost_block():
    events = []
    signal.signal(signal.SIGINT, lambda number, frame: events.append(number))
    with uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        events.append("end")
    assert events == ["end", signal.SIGINT]


def test_an_ignored_signal_stays_ignored():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with uninterrupted():
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_step_outside_the_main_thread():
    p = nn.Parameter(1.0)
    p.grad = 2.0
    with ThreadPoolExecutor() as pool:
        pool.submit(optim.SGD([p], lr=1).step).result()
    assert p.item() == -1
