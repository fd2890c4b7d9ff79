"""`scan`: the same values and gradients as a loop written by hand."""

import gc
from collections import namedtuple

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf

XS = np.arange(1.0, 25.0).reshape(4, 2, 3)
ZERO = np.zeros((2, 3))


def running_sum(x, total):
    return total + x, total + x


@pytest.mark.parametrize("steps", [1, 4])
def test_outputs_and_final_state(scan, steps):
    outputs, final = scan(running_sum, XS[:steps], ZERO + 10)
    assert_close(outputs, XS[:steps].cumsum(0) + 10)
    assert_close(final, XS[:steps].sum(0) + 10)


def test_in_reverse_outputs_keep_the_order_of_inputs(scan):
    outputs, final = scan(running_sum, XS, ZERO, reverse=True)
    assert_close(outputs, XS[::-1].cumsum(0)[::-1])
    assert_close(final, XS.sum(0))


def test_tuples_of_inputs_outputs_and_states(scan):
    def step(x, state):
        (a, b), (total, product) = x, state
        return (total, a * b), (total + a, product * b)

    (before, both), (total, product) = scan(step, (XS, XS / 7), (ZERO, ZERO + 1))
    assert_close(before, XS.cumsum(0) - XS)
    assert_close(both, XS * XS / 7)
    assert_close(total, XS.sum(0))
    assert_close(product, (XS / 7).prod(0))


def test_a_named_tuple_stays_one(scan):
    State = namedtuple("State", ["old", "new"])
    _, final = scan(lambda x, s: (x, State(s.new, x)), XS, State(ZERO, ZERO))
    assert_close(final.old, XS[-2])
    assert_close(final.new, XS[-1])


@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_of_inputs_state_and_captured_tensors(scan, reverse, rng):
    def function(xs, h, w):
        def step(x, h):
            new = mg.tanh(x + h @ w)
            return new * h, new

        outputs, final = scan(step, xs, h, reverse=reverse)
        return mg.concatenate([outputs, final[None]])

    arrays = [rng.normal(size=shape) for shape in [(3, 2, 3), (2, 3), (3, 3)]]
    assert_first_order(function, *arrays)
    assert_second_order(function, *arrays)


def test_a_state_that_is_passed_on_untouched_or_ignored(scan):
    kept, dropped = leaf(ZERO + 2), leaf(ZERO)
    outputs, _ = scan(lambda x, s: (x * s[0], (s[0], x)), XS, (kept, dropped))
    by_kept, by_dropped = mg.grad(outputs.sum(), [kept, dropped])
    assert_close(by_kept, XS.sum(0))
    assert_close(by_dropped, ZERO)


def test_each_call_sees_the_current_closure(scan):
    def step(x, h):
        return x * factor, h

    for factor in (2.0, 3.0):
        assert_close(scan(step, XS, ZERO)[0], XS * factor)


def test_integer_inputs_index_a_captured_table(scan):
    table, ids = leaf(XS[:, 0]), np.array([[0, 3], [3, 3], [1, 0]])
    _, final = scan(lambda i, h: (h, h + table[i]), ids, ZERO)
    final.sum().backward()
    assert_close(final, XS[:, 0][ids].sum(0))
    assert_close(table.grad, np.outer([2, 1, 0, 3], np.ones(3)))


@pytest.mark.parametrize("w", [0.9, 1.1])
def test_a_scalar_linear_recurrence_scales_the_gradient_by_w_each_step(scan, w):
    start = leaf(1)
    scan(lambda x, h: (h, w * h + x), np.zeros(50), start)[1].backward()
    assert_close(start.grad, w**50)


def test_the_weight_gradient_of_three_decay_steps(scan):
    w = leaf(0.2)
    scan(lambda x, h: (h, w * h), np.zeros(3), np.array(0.9))[1].backward()
    assert_close(w.grad, 0.108)


def test_a_tiny_float32_gradient_survives_a_thousand_steps(scan):
    start, w = leaf(1, "float32"), 1e-30 ** (1 / 1000)
    scan(lambda x, h: (h, w * h + x), mg.zeros(1000), start)[1].backward()
    assert start.grad / 1e-30 == pytest.approx(1, rel=1e-3)


def test_a_python_float_as_state_takes_the_dtype_of_the_inputs(scan):
    _, final = scan(running_sum, mg.zeros(2, dtype="float64"), 0.9)
    assert final.item() == 0.9


def test_a_plain_array_as_input_takes_the_dtype_of_the_state(scan):
    outputs, final = scan(running_sum, XS, mg.zeros(2, 3))
    assert outputs.dtype == final.dtype == np.float32


def test_no_graph_under_no_grad(scan):
    with mg.no_grad():
        outputs, final = scan(running_sum, leaf(XS), leaf(ZERO))
    assert_close(outputs, XS.cumsum(0))
    assert not (outputs.requires_grad or final.requires_grad or outputs.node.inputs)


@pytest.mark.parametrize(
    ("step", "xs", "options", "error", "message"),
    [
        (running_sum, XS[:0], {}, ValueError, r"at least one step.*\(0, 2, 3\)"),
        (running_sum, None, {}, ValueError, r"without inputs.*np\.arange\(steps\)"),
        (running_sum, 1.0, {}, ValueError, "time on axis 0"),
        (running_sum, (XS, XS[1:]), {}, ValueError, r"\(4, 2, 3\).*\(3, 2, 3\)"),
        (running_sum, [mg.ones(2, 3)] * 2, {}, TypeError, "tuple.*mg.stack"),
        (running_sum, XS, {"state_names": ("h", "c")}, ValueError, "state_names.*1 tensor"),
        (lambda x, h: h, XS, {}, TypeError, r"pair \(y, state\)"),
        (lambda x, h: (h, h[0]), XS, {}, ValueError, r"\(2, 3\).*\(3,\)"),
        (lambda x, h: (h, (h, h)), XS, {}, ValueError, "state like the one"),
        (lambda x, h: (h, None), XS, {}, ValueError, "state like the one"),
    ],
)
def test_bad_input(scan, step, xs, options, error, message):
    with pytest.raises(error, match=message):
        scan(step, xs, ZERO, **options)
    assert mg.ones(1).exp().node.scope.run is None  # the failed scan has left no trace


def test_the_explicit_graph_lets_a_step_read_values():
    outputs, _ = mg.scan(lambda x, h: (x if x > 0 else -x, h), np.array([1.0, -2.0]), 0.0)
    assert_close(outputs, [1, 2])


def test_outputs_that_change_shape_are_refused():
    with pytest.raises(ValueError, match=r"step 1.*\(1,\).*\(2,\)"):
        mg.scan(lambda n, h: (mg.ones(n.item()), h), np.array([1, 2]), 0.0)


def test_a_scan_inside_a_step():
    def step(row, total):
        return mg.scan(running_sum, row, total)

    xs = leaf(XS[:, 0])
    outputs, _ = mg.scan(step, xs, np.zeros(()))
    outputs.sum().backward()
    assert_close(outputs, XS[:, 0].cumsum().reshape(4, 3))
    assert_close(xs.grad, np.arange(12, 0, -1).reshape(4, 3))


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_even_if_a_step_fails(enabled, no_cycle_collector):
    if enabled:
        gc.enable()
    mg.scan(lambda x, h: (h, h + x), XS, ZERO)
    assert gc.isenabled() == enabled
    with pytest.raises(ZeroDivisionError):
        mg.scan(lambda x, h: 1 / 0, XS, ZERO)
    assert gc.isenabled() == enabled
