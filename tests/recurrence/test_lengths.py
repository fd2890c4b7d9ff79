"""`scan` with `lengths`: each row is a run of that row alone, whatever the padding holds."""

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, leaf
from tests.cases import in_c_too


def accumulate(x, h):
    return h + x, h + x


def assert_rows_run_alone(scan, cell, xs, start, lengths, reverse=False):
    """Compare a scan of `h = cell(x, h, w)` with a loop over each row's real steps."""
    inputs = x, h0, w = leaf(xs), leaf(start), leaf(1)
    outputs, final = scan(lambda x, h: (cell(x, h, w),) * 2, x, h0, lengths, reverse)
    total = 0 * w
    for row, length in enumerate(lengths):
        h = h0[row]
        for t in range(length)[:: -1 if reverse else 1]:
            h = cell(x[t, row], h, w)
            assert_close(outputs[t, row], h)
            total = total + h.sum()
        assert_close(final[row], h)
        assert not outputs.numpy()[length:, row].any()
        total = total + 3 * h.sum()
    ours = mg.grad(outputs.sum() + 3 * final.sum(), inputs)
    for actual, expected in zip(ours, mg.grad(total, inputs)):
        assert_close(actual, expected)


@in_c_too()
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("filler", [np.nan, np.inf])
@pytest.mark.parametrize("lengths", [[3, 1], [1, 3], [2, 0], [0, 2], [0, 0], [3, 3]], ids=str)
def test_each_row_runs_as_if_alone(scan, lengths, filler, reverse, rng):
    xs = rng.normal(size=(3, 2, 3))
    xs[np.arange(3)[:, None] >= lengths] = filler

    def cell(x, h, w):
        return mg.tanh(w * x + w * h)

    assert_rows_run_alone(scan, cell, xs, rng.normal(size=(2, 3)), lengths, reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_that_cannot_take_zeros(scan, reverse, rng):
    lengths, xs = [0, 3, 1], rng.uniform(1, 2, (3, 3, 3))
    xs[np.arange(3)[:, None] >= lengths] = 0

    def cell(x, h, w):
        return w * mg.log(x) + h

    assert_rows_run_alone(scan, cell, xs, np.zeros((3, 3)), lengths, reverse)


@pytest.mark.parametrize(
    ("reverse", "xs"),
    [(False, [[50, 1], [2, 0], [9, 0]]), (True, [[2, -1], [50, 50], [50, 0]])],
)
def test_a_step_that_is_finite_only_on_the_steps_that_a_row_really_takes(scan, reverse, xs):
    def cell(x, h, w):
        return w * mg.log(x + h) - 2

    lengths = [3, 2] if reverse else [3, 1]
    assert_rows_run_alone(scan, cell, np.array(xs)[..., None], np.zeros((2, 1)), lengths, reverse)


def test_members_of_any_rank_and_dtype(scan):
    def step(x, state):
        (value, count), (total, matrix) = x, state
        return count, (total + value, matrix + value[:, None, None])

    xs = np.ones((3, 2)), np.full((3, 2), 7)
    counts, (total, matrix) = scan(step, xs, (np.zeros(2), np.zeros((2, 3, 3))), [1, 3])
    assert counts.dtype.kind == "i"
    assert_close(counts, [[7, 7], [0, 7], [0, 7]])
    assert_close(total, [1, 3])
    assert_close(matrix, np.ones((2, 3, 3)) * [[[1]], [[3]]])


@pytest.mark.parametrize(
    "lengths", [(1, 3), np.array([1, 3], "uint8"), [1.0, 3.0], mg.tensor([1, 3])], ids=repr
)
def test_forms_of_lengths(scan, lengths):
    _, final = scan(accumulate, np.ones((3, 2, 3)), np.zeros((2, 3)), lengths)
    assert_close(final[:, 0], [1, 3])


def test_lengths_changed_before_backward(scan):
    xs, lengths = leaf(np.ones((3, 2, 3))), np.array([1, 3])
    _, final = scan(accumulate, xs, np.zeros((2, 3)), lengths)
    lengths[:] = 2
    final.sum().backward()
    assert_close(xs.grad[..., 0], [[1, 1], [0, 1], [0, 1]])


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([1, -1], ValueError, r"lengths\[1\] = -1 is negative"),
        ([4, 1], ValueError, r"lengths\[0\] = 4 is more than the 3 step"),
        ([1, 1.5], ValueError, "1.5 is not an integer"),
        ([1, np.nan], ValueError, "not an integer"),
        ([1, 1, 1], ValueError, r"2 sequence.*\(3,\)"),
        ([1], ValueError, r"2 sequence.*\(1,\)"),
        (2, ValueError, "2 sequence"),
        ([True, False], TypeError, "integers.*bool"),
    ],
)
def test_bad_lengths(scan, lengths, error, message):
    with pytest.raises(error, match=message):
        scan(accumulate, np.ones((3, 2, 3)), np.zeros((2, 3)), lengths)


@pytest.mark.parametrize(
    ("step", "state"), [(accumulate, np.zeros(3)), (lambda x, h: (x.sum(), h), np.zeros((2, 3)))]
)
def test_states_and_outputs_need_a_batch_axis(scan, step, state):
    with pytest.raises(ValueError, match=r"With lengths.*\(batch, \.\.\.\)"):
        scan(step, np.ones((3, 2, 3)), state, [1, 2])
