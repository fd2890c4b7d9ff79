"""`mg.jacobian` and `mg.jvp`, and `mg.grad` in a loop."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import batching
from tests.autograd.checking import assert_close, leaf
from tests.autograd.test_primitives import with_rules


@with_rules
def test_every_primitive_agrees_with_one_sweep_for_each_row(name, case, rng):
    """test_primitives.py holds those sweeps to finite differences."""
    inputs = [leaf(array) for array in case.arrays()]
    output = mg.sin(case.ours(*inputs))
    rows = [mg.grad(output, inputs, x.reshape(output.shape)) for x in np.eye(output.size)]
    tangents, change = [rng.normal(size=x.shape) for x in inputs], 0
    for found, column, x, v in zip(mg.jacobian(output, inputs), zip(*rows), inputs, tangents):
        expected = mg.stack(column).numpy().reshape(output.shape + x.shape)
        assert_close(found, expected)
        change = change + np.tensordot(expected, v, x.ndim)
    assert_close(mg.jvp(output, inputs, tangents), change)


def test_through_a_layer_they_are_pytorchs(on_backend, torch, rng, monkeypatch):
    monkeypatch.setattr(batching, "MAX_ELEMENTS", 1000)  # so that the seeds go in several groups
    layer, theirs = on_backend(nn.LSTM(3, 4).double()), torch.nn.LSTM(3, 4).double()
    layer.load_state_dict({name: each.numpy() for name, each in theirs.state_dict().items()})
    inputs = [leaf(rng.normal(size=(5, 2, 3))), layer.weight_hh_l0]
    tangents = [rng.normal(size=x.shape) for x in inputs]
    outputs, _ = layer(inputs[0])

    def function(x, weight):
        return torch.func.functional_call(theirs, {"weight_hh_l0": weight}, x)[0]

    at, along = (tuple(map(torch.tensor, x)) for x in ([x.numpy() for x in inputs], tangents))
    expected = torch.autograd.functional.jacobian(function, at)
    for ours, right in zip(mg.jacobian(outputs, inputs), expected, strict=True):
        assert_close(ours, right.numpy())
    right = torch.autograd.functional.jvp(function, at, along)[1]
    assert_close(mg.jvp(outputs, inputs, tangents), right.numpy())
    assert layer.weight_hh_l0.grad is None


def test_both_can_be_differentiated(scan, rng):
    def both(x, w, v):
        y, _ = scan(lambda x, h: (mg.tanh(h @ w + x),) * 2, x, x[0])
        return *mg.jacobian(y, [x, w], create_graph=True), mg.jvp(y, w, v, create_graph=True)

    assert mg.gradcheck(both, [leaf(rng.normal(size=(2, 2))) for _ in range(3)])


def test_a_hessian_and_its_product_with_a_vector(rng):
    a, x, v = rng.normal(size=(3, 3)), leaf([1, 2, 3]), rng.normal(size=3)
    (slope,) = mg.grad(x @ a @ x, x, create_graph=True)
    assert_close(mg.jacobian(slope, x)[0], a + a.T)
    assert_close(mg.jvp(slope, x, v), (a + a.T) @ v)


def test_scalars_unused_inputs_and_empty_outputs():
    x, unused = mg.tensor(3.0, requires_grad=True), mg.ones(2, requires_grad=True)
    square = x * x
    with mg.no_grad():
        by_x, by_unused = mg.jacobian(square, [x, unused])
        change = mg.jvp(square, x, 2.0)
    assert (by_x.item(), by_unused.numpy().tolist(), change.item()) == (6, [0, 0], 12)
    assert by_x.dtype == change.dtype == np.float32
    assert not (by_x.requires_grad or change.requires_grad)
    assert mg.jvp(square, unused, np.ones(2)).item() == 0
    assert mg.jacobian(unused[:0] * x, unused)[0].shape == (0, 2)


def test_a_rule_in_plain_numpy_gives_a_jacobian():
    sinh = mg.primitive("sinh", np.sinh, lambda g, y, x: g * np.cosh(x))
    x = leaf([1, 2])
    assert_close(mg.jacobian(sinh(x), x)[0], np.diag(np.cosh([1, 2])))
    _, h = mg.scan(lambda _, h: (h, sinh(h)), np.zeros(1), x)
    assert_close(mg.history(h)[0].jacobian(0, "initial"), np.diag(np.cosh([1, 2])))


@pytest.mark.parametrize(
    ("ask", "error", "words"),
    [
        (lambda x: mg.jacobian(mg.tanh, x), TypeError, r"jacobian\(\) differentiates a Tensor"),
        (lambda x: mg.jvp(x > 0, x, x), TypeError, "float32 or float64"),
        (lambda x: mg.jacobian(x * 2, mg.ones(2)), ValueError, "requires no gradient"),
        (lambda x: mg.jacobian(x * 2, x[0]), ValueError, "a computed tensor"),
        (lambda x: mg.jvp(x * 2, x, np.ones(3)), ValueError, r"\(2,\)\], and the tangents \[\(3,"),
        (lambda x: mg.jvp(x * 2, [x, x], x), ValueError, "a tangent for each input"),
        (lambda x: mg.grad(mg.jvp(x * x, x, x).sum(), x), RuntimeError, "create_graph=True"),
        (lambda x: mg.grad(mg.jacobian(x * x, x)[0].sum(), x), RuntimeError, "create_graph=True"),
        (lambda x: mg.enable_grad(mg.tanh), TypeError, r"@mg.enable_grad\(\)"),
    ],
)
def test_refusals(ask, error, words):
    with pytest.raises(error, match=words):
        ask(leaf([1, 2]))


def test_enable_grad_records_under_no_grad():
    x = leaf(3)
    with mg.no_grad():
        with mg.enable_grad():
            assert (x * x).requires_grad
        assert mg.enable_grad()(lambda: x * x)().requires_grad
        assert not (x * x).requires_grad


def test_a_gradient_at_each_step_of_a_loop_is_by_that_steps_tensor_alone():
    x = start = leaf(1)
    for _ in range(10):
        x = x - 0.1 * mg.grad(x * x, x, create_graph=True)[0]
    assert_close(x, 0.8**10)
    assert_close(mg.grad(x, start)[0], 0.8**10)
