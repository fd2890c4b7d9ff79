"""`timestep` labels a loop that is written by hand, and changes no number."""

import pytest

import minigrad as mg
from tests.autograd.checking import leaf


def scope_at(t):
    with mg.timestep(t):
        return (leaf(1) * 2).node.scope


def test_gradients_are_those_of_the_plain_loop():
    w, h = leaf(0.2), 0.9
    for t in range(3):
        with mg.timestep(t):
            h = w * h
    h.backward()
    assert w.grad == pytest.approx(0.108)


def test_a_step_that_does_not_increase_starts_a_new_run():
    steps = [0, 1, 5, 5, 6, 0]
    scopes = [scope_at(t) for t in steps]
    runs = [scope.run for scope in scopes]
    assert [scope.step for scope in scopes] == steps
    assert [runs.index(run) for run in runs] == [0, 0, 0, 3, 3, 5]


def test_an_inner_loop_does_not_break_the_outer_run():
    outer, inner = [], []
    for t in range(2):
        with mg.timestep(t):
            inner.append(scope_at(t).run)
            outer.append((leaf(1) * 2).node.scope.run)
    assert outer[0] is outer[1]
    assert len({outer[0], *inner}) == 3


def test_the_label_ends_with_the_block_even_on_an_error():
    with pytest.raises(KeyError), mg.timestep(0):
        raise KeyError
    assert (leaf(1) * 2).node.scope.step is None


@pytest.mark.parametrize(("t", "error"), [(-1, ValueError), (0.5, TypeError)])
def test_a_step_is_a_count(t, error):
    with pytest.raises(error):
        scope_at(t)
