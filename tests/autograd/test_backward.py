"""`backward`, `mg.grad` and `no_grad`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, leaf


def test_a_tensor_used_twice_gets_both_shares():
    a = leaf(1)
    b = 2 * a
    (b + b).backward()
    assert a.grad == 4


def test_a_shared_node_is_visited_once():
    y = x = leaf(1)
    for _ in range(200):  # 2**200 paths
        y = y + y
    y.backward()
    assert x.grad == 2.0**200


def test_a_very_deep_graph_needs_no_recursion():
    y = x = leaf(0)
    for _ in range(200_000):
        y = y + 1
    y.backward()
    assert "200000." in repr(y) and "add" in repr(y.node)
    del y
    assert x.grad == 1


def test_backward_twice_gives_exactly_twice_the_gradient(rng):
    x = leaf(rng.normal(size=3))
    hidden = x.tanh()
    loss = (hidden * hidden + hidden).sum()
    loss.backward()
    once = x.grad.copy()
    loss.backward()
    assert_close(x.grad, 2 * once, 0)


def test_grad_is_filled_for_reached_leaves_and_on_request():
    x, unused, constant = leaf(3), leaf(1), mg.tensor(2.0)
    plain, retained = x * constant, x * x
    retained.retain_grad()
    (plain + 5 * retained).backward()
    assert unused.grad is constant.grad is plain.grad is None
    assert (x.grad, retained.grad) == (32, 5)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_gradients_are_writable_arrays_that_share_no_memory(shape):
    a, b, seed = leaf(np.ones(shape)), leaf(np.ones(shape)), np.ones(shape)
    total = a + b
    total.backward(seed)
    assert type(a.grad) is np.ndarray and a.grad.shape == shape
    a.grad[...] = 9
    assert_close(b.grad, np.ones(shape))
    assert_close(seed, np.ones(shape))


def test_a_broadcast_gradient_is_spelled_out():
    x = leaf([1, 2])
    x.sum().backward()
    x.grad[0] = 5
    assert_close(x.grad, [5, 1])


def test_accumulating_changes_no_gradient_that_is_still_in_flight():
    a, b = leaf([1, 1]), leaf([1, 1])
    ((a + b) + a + a + a).backward([1, 2])
    assert_close(a.grad, [4, 8])
    assert_close(b.grad, [1, 2])


def test_grad_can_be_set():
    x, given = leaf([1, 2], "float32"), np.array([10.0, 20.0])
    x.grad = given
    x.grad *= 2
    x.sum().backward()
    assert_close(x.grad, [21, 41])
    assert_close(given, [10, 20])
    assert x.grad.dtype == np.float32
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        x.grad = np.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.backward(), ValueError, r"scalar.*\(2,\).*sum"),
        (lambda x: mg.grad(x * 2, x), ValueError, r"scalar.*\(2,\)"),
        (lambda x: x.backward(np.ones(3)), ValueError, r"\(2,\).*\(3,\)"),
        (lambda x: x.argmax().backward(), TypeError, "float.*int"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "requires_grad"),
        (lambda x: mg.grad(x.sum(), [x, mg.ones(2)]), ValueError, "Input 1 requires no gradient"),
        (mg.no_grad()(lambda x: mg.grad(x.sum(), x)), RuntimeError, "outside no_grad"),
        (lambda x: mg.grad(1.0, x), TypeError, "Tensor.*float"),
        (lambda x: x.detach().retain_grad(), RuntimeError, "requires a gradient"),
        (lambda x: setattr(x * 2, "requires_grad", False), RuntimeError, "detach"),
    ],
)
def test_bad_requests(call, error, message):
    x = leaf([1, 2])
    with pytest.raises(error, match=message):
        call(x)
    assert x.grad is None


def test_grad_of_leaves_intermediates_and_bystanders():
    x, bystander = leaf(3), leaf([1, 2], "float32")
    square = x * x
    results = mg.grad(square * x, [x, square, bystander, x])
    assert type(results) is tuple and not any(each.requires_grad for each in results)
    for result, expected in zip(results, [27, 3, [0, 0], 27]):
        assert_close(result, expected)
    assert results[2].dtype == np.float32
    assert x.grad is None


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_results_of_grad_are_independent(create_graph):
    a, b = leaf([1]), leaf([1])
    by_a, by_b = mg.grad(a + b, [a, b], create_graph=create_graph)
    by_a.data *= 5
    assert_close(by_b, [1])


def test_any_order_of_derivative():
    x = leaf(0.3)
    y = mg.sin(2 * x)
    for order in range(1, 7):
        (y,) = mg.grad(y, x, create_graph=True)
        assert_close(y, 2**order * math.sin(0.6 + order * math.pi / 2))


def test_the_seed_can_be_differentiated():
    x, seed = leaf([1, 2]), leaf([1, 1])
    (gradient,) = mg.grad(x * x, x, grad=seed, create_graph=True)
    assert_close(mg.grad(gradient.sum(), seed)[0], [2, 4])


def test_rules_run_only_on_the_way_to_a_target():
    x, exponent = leaf(-2), leaf(2)  # the exponent's rule would warn of log(-2)
    assert_close(mg.grad(x**exponent, x)[0], -4)


def test_detach_cuts_one_path():
    x = leaf(3)
    (x * x.detach()).backward()
    assert x.grad == 3


def test_detach_keeps_the_structure_of_a_state():
    h, (c, nothing) = mg.detach((leaf(1) * 2, (leaf(3), None)))
    assert (h.item(), c.item(), nothing, mg.detach(None)) == (2, 3, None, None)
    assert not h.requires_grad and not c.requires_grad


def test_no_grad_nests_and_ends_on_an_error():
    x = leaf(1)
    with pytest.raises(KeyError), mg.no_grad():
        with mg.no_grad():
            pass
        assert not (x * 2).requires_grad
        raise KeyError
    assert (x * 2).requires_grad


def test_no_grad_decorates_functions_and_generators():
    x = leaf(1)

    @mg.no_grad()
    def double():
        return x * 2

    @mg.no_grad()
    def doubles():
        yield x * 2
        yield x * 2

    assert not double().requires_grad
    assert [(y.requires_grad, (x * 2).requires_grad) for y in doubles()] == [(False, True)] * 2


def test_no_grad_is_per_thread():
    x = leaf(1)
    with mg.no_grad(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (x * 2).requires_grad).result()
        assert not (x * 2).requires_grad


def test_threads_differentiate_one_graph_at_once():
    meeting = threading.Barrier(2, timeout=30)

    def waiting_rule(grad, out, x):
        meeting.wait()
        return grad

    x = leaf(3)
    y = mg.primitive("wait", np.positive, waiting_rule)(x * x) + x
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda seed: mg.grad(y, x, seed)[0].item(), [1, 10])
    assert list(results) == [7, 70]


def test_threads_lose_no_share_of_an_accumulated_gradient():
    x = leaf(np.ones(50_000))  # large enough for NumPy to let other threads run
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: x.sum().backward(), range(400)))
    assert (x.grad == 400).all()
