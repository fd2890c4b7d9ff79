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


def runs_of(*loops, chained=True):
    """The steps of each run, in the order in which they ran."""
    total = 0
    for steps in loops:
        h = leaf(1)
        for t in steps:
            with mg.timestep(t):
                h = mg.tanh(h if chained else leaf(1))
            total = total + h
    return [run.steps[:: -1 if run.reverse else 1] for run in mg.history(total)]


@pytest.mark.parametrize(
    "loops",
    [
        [[0, 1, 5], [5, 6], [0, 1]],
        [[0, 1, 2], [2, 1, 0], [2, 1, 0]],
        [[0, 1, 2], [3, 2, 1, 0]],
        [[0], [4, 2, 0], [1, 2]],
    ],
)
def test_a_step_that_repeats_or_turns_round_starts_a_new_run(loops):
    assert runs_of(*loops) == loops


def test_steps_that_do_not_read_each_other_are_one_run_if_they_count_on():
    assert runs_of([0, 1], [2, 3], [3, 2], chained=False) == [[0, 1, 2, 3], [3, 2]]


def test_an_earlier_loop_has_no_say():
    runs_of([0, 1, 2])
    assert runs_of([3, 2, 1]) == [[3, 2, 1]]


def test_two_directions_may_take_turns_in_one_loop():
    forward, backward = leaf(1), leaf(2)
    for t in range(4):
        with mg.timestep(t):
            forward = mg.tanh(forward)
        with mg.timestep(3 - t):
            backward = mg.tanh(backward)
    runs = mg.history(forward * backward)
    assert [(run.steps, run.reverse) for run in runs] == [([0, 1, 2, 3], x) for x in (False, True)]


def test_an_inner_loop_does_not_break_the_outer_run():
    h = leaf(1)
    for t in range(2):
        with mg.timestep(t):
            for tick in range(3):
                with mg.timestep(tick):
                    h = mg.tanh(h)
    assert [len(run.steps) for run in mg.history(h)] == [2, 3, 3]


def test_the_label_ends_with_the_block_even_on_an_error():
    with pytest.raises(KeyError), mg.timestep(0):
        raise KeyError
    assert (leaf(1) * 2).node.scope.step is None


@pytest.mark.parametrize(("t", "error"), [(-1, ValueError), (0.5, TypeError)])
def test_a_step_is_a_count(t, error):
    with pytest.raises(error):
        scope_at(t)
