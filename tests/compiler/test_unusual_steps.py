"""Steps at the edges of what the passes expect: odd wiring, shapes, dtypes and sizes."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import enough, in_c_too
from tests.compiler.comparing import (
    assert_identical,
    assert_same,
    assert_same_layer,
    assert_same_scan,
    program_of,
    variable,
)
from tests.nn.models import LayerNormLSTMCell


def without_gradient(x, h, w):
    with mg.no_grad():
        gate = mg.tanh(h @ w)
    return h, h * gate + x


def inner_loop(x, h, w):
    _, h = mg.scan(lambda x, h: (h, mg.tanh(h @ w + x)), mg.stack([x, -x]), h, backend="numpy")
    return h, h


WIRINGS = {
    "the input and the state, untouched": lambda x, h, w: ((x, h), h),
    "the input as the next state": lambda x, h, w: (h, x),
    "a weight as output and state": lambda x, h, w: ((h * x, w, w[:3] * 2), w[1:4]),
    "constants": lambda x, h, w: ((h * x, mg.ones(2), 3.0), mg.zeros_like(h)),
    "one value three times": lambda x, h, w: ((y := mg.tanh(x + h @ w), y), y),
    "no output": lambda x, h, w: ((), mg.tanh(x + h @ w)),
    "a weight used twice and transposed": lambda x, h, w: (x @ w.T, mg.tanh(h @ w) @ w),
    "overlapping slices": lambda x, h, w: (h[:, :4] * h[:, 1:], x * h[:, 2:3]),
    "no_grad within": without_gradient,
    "a loop within": inner_loop,
}


@in_c_too(name=["a weight as output and state", "overlapping slices"])
@pytest.mark.parametrize("name", WIRINGS)
def test_wiring(name, compiled, rng):
    w, xs, h = variable(rng, 5, 5, scale=0.5), variable(rng, 4, 3, 5), variable(rng, 3, 5)
    assert_same_scan(lambda x, h: WIRINGS[name](x, h, w), xs, h, compiled, [w])


@pytest.mark.parametrize("steps", range(1, 9))
def test_states_that_change_places(steps, compiled, rng):
    state = tuple(variable(rng, 2, 3) for _ in range(3))
    xs = variable(rng, steps, 2, 3)
    assert_same_scan(lambda x, s: (s[0] * x, (s[1], s[2], s[0])), xs, state, compiled)


@pytest.mark.parametrize("steps", range(1, 9))
def test_a_gradient_gets_as_far_along_a_chain_of_states_as_there_are_steps(steps, compiled):
    xs = mg.ones(steps, 2, requires_grad=True)
    start = tuple(mg.ones(2, requires_grad=True) for _ in range(5))
    ys, _ = mg.scan(lambda x, s: (s[0], (*s[1:], x)), xs, start, backend=compiled)
    ys.sum().backward()
    assert [each.grad is not None for each in start] == [n < steps for n in range(5)]
    assert (xs.grad is not None) == (steps > 5)

    ys, last = mg.scan(lambda x, s: (s[0], (*s[1:], x)), xs, mg.detach(start), backend=compiled)
    assert ys.requires_grad == (steps > 5)
    assert [each.requires_grad for each in last] == [n + steps >= 5 for n in range(5)]


@pytest.mark.parametrize("reverse", [False, True])
def test_an_unused_last_state_sends_no_gradient(reverse, compiled):
    w, xs = mg.ones(1, requires_grad=True), mg.tensor([[4.0], [0.0]][:: -1 if reverse else 1])
    ys, _ = mg.scan(
        lambda x, h: (h * w, mg.sqrt(x * w)), xs, mg.ones(1), reverse=reverse, backend=compiled
    )
    assert mg.grad(ys.sum(), w)[0].item() == 4  # of w + 2 w**1.5; sqrt(0) has an infinite slope


def test_the_first_step_sees_the_initial_state_as_it_was_given(compiled):
    start = mg.tensor([0.5], requires_grad=True)
    ys, _ = mg.scan(lambda x, h: (x + h, x + h > 0), mg.ones(3, 1), start, backend=compiled)
    assert ys.numpy().ravel().tolist() == [1.5, 2, 2]
    assert mg.grad(ys.sum(), start)[0].item() == 1

    fine = mg.tensor([1 + 2.0**-40], "float64")
    ys, _ = mg.scan(lambda x, h: (h - 1, x), mg.ones(3, 1), fine, backend=compiled)
    assert ys.numpy().ravel().tolist() == [2.0**-40, 0, 0]


ORDERS = {  # where h is -1, and x is 1e30
    "constants apart": (lambda x, h: 1 + h + 1e-8, 1e-8),
    "inputs apart": (lambda x, h: x + h - x, 0),
    "the state last": (lambda x, h: x - x + h, -1),
    "factors apart": (lambda x, h: x * (h / x) * x, -1e30),
    "divisors apart": (lambda x, h: h * x / x / x, -1e-30),
}


@in_c_too(name=["constants apart", "factors apart"])
@pytest.mark.parametrize("name", ORDERS)
def test_elementwise_arithmetic_keeps_its_order(name, compiled):
    formula, expected = ORDERS[name]
    xs, start = mg.ones(2, 1) * 1e30, (-mg.ones(1), mg.zeros(1))
    _, (_, y) = mg.scan(lambda x, s: ((), (s[0], formula(x, s[0]))), xs, start, backend=compiled)
    np.testing.assert_allclose(y.item(), expected, rtol=1e-6)


def test_zero_and_minus_zero_are_different_constants(compiled):
    for a, b in [(0.0, -0.0), (-0.0, 0.0)]:
        ys, _ = mg.scan(
            lambda x, h, a=a, b=b: ((h * a, h * b), h), mg.ones(2), 1.0, backend=compiled
        )
        assert program_of(ys[0]).backend == compiled
        assert_identical(mg.stack(ys).numpy(), np.float32([[a, a], [b, b]]))


def test_no_state(compiled, rng):
    assert_same_scan(lambda x, _: (mg.tanh(x), ()), variable(rng, 4, 2, 3), (), compiled)


def test_scalars(compiled, rng):
    assert_same_scan(lambda x, h: (h, mg.sin(h * x)), variable(rng, 5), variable(rng), compiled)


def test_an_unbatched_step_with_a_reduction(compiled, rng):
    def step(x, h):
        return h, mg.tanh(x * h.sum(-1)[..., None])

    assert_same_scan(step, variable(rng, 4, 5), variable(rng, 5), compiled)


def test_a_batch_as_large_as_the_rows_are_wide(compiled, rng):
    """Shapes cannot tell a value for each row from a value for each column."""
    row, column, whole = variable(rng, 4), variable(rng, 4, 1), variable(rng, 4, 4)

    def step(x, h):
        return h, mg.tanh(h * row + x * column + h @ whole * whole)

    xs, h = variable(rng, 3, 4, 4), variable(rng, 4, 4)
    assert_same_scan(step, xs, h, compiled, [row, column, whole])


@enough(mix=[mg.transpose])
@pytest.mark.parametrize(
    "mix",
    [lambda h: h * h.sum(-1), mg.transpose, lambda h: h @ h, lambda h: h * h[0]],
    ids=["sums as a row", "transpose", "product", "first row"],
)
def test_square_states_whose_rows_do_mix(mix, rng):
    xs, h = variable(rng, 3, 4, 4), variable(rng, 4, 4)
    assert_same_scan(lambda x, h: (h, mg.tanh(mix(h) + x)), xs, h, "auto")


def test_an_empty_batch(compiled, rng):
    layer = nn.GRU(3, 5).compile(compiled)
    outputs, h = layer(np.zeros((4, 0, 3)))
    outputs.sum().backward()
    assert (outputs.shape, h.shape) == ((4, 0, 5), (1, 0, 5))
    np.testing.assert_array_equal(layer.weight_hh_l0.grad, np.zeros((15, 5)))


def test_an_output_without_gradient_does_not_spread_its_infinity(compiled, rng):
    xs = mg.tensor(np.zeros((3, 2, 4)), requires_grad=True)
    with np.errstate(divide="ignore"):
        assert_same_scan(
            lambda x, h: ((h, mg.log(x * x * h)), h + x), xs, np.ones((2, 4)), compiled, pick=[0]
        )
    assert np.isfinite(xs.grad).all()


def test_a_boolean_state_and_output(compiled, rng):
    def step(x, state):
        h, fired = state
        h = mg.where(fired, 0, h) + x
        return (h, h > 0.5), (h, (h > 0.5) | (fired & (x > 0)))

    state = variable(rng, 2, 5), np.zeros((2, 5), bool)
    assert_same_scan(step, variable(rng, 6, 2, 5), state, compiled)


def test_booleans_that_are_compared_with_an_integer(compiled, rng):
    def step(x, count):
        return ((x > 0) == 1, (x > 0) != count, mg.where(x > 0, x < 1, False) > 0), count + 1

    assert_same_scan(step, variable(rng, 3, 2, 19), np.array(0), compiled)


def counting(x, state):
    h, count = state
    return count * 2, (mg.tanh(h + x) / (count + 1), count + 1)


def through_float64(x, h):
    return h, (h.astype("float64") * 1.1 + x).astype("float32")


def summing(x, h):
    return h, h + x


DTYPES = {
    "an integer counter": (counting, "float32", lambda h: (h.astype("float32"), np.array(0))),
    "float64 within float32": (through_float64, "float32", lambda h: h.astype("float32")),
    "a float32 state that becomes float64": (summing, "float64", lambda h: h.astype("float32")),
    "float32 inputs to a float64 state": (summing, "float32", lambda h: h),
    "integer inputs": (summing, "int32", lambda h: h),
    "an integer state that becomes float": (summing, "float32", lambda h: np.ones(h.shape, int)),
    "integers alone": (summing, "int64", lambda h: np.full(h.shape, 2**60 + 1)),
    "booleans alone": (lambda x, h: (h + x, h != x), "bool", lambda h: h.numpy() > 0),
    "float16": (summing, "float16", lambda h: h.numpy().astype("float16")),
    "longdouble": (summing, "longdouble", lambda h: h.numpy().astype("longdouble")),
}


@in_c_too(name=["float64 within float32", "float16", "longdouble"])
@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("name", DTYPES)
def test_dtypes(name, backend, rng):
    step, dtype, start = DTYPES[name]
    values = rng.integers(-2, 3, (4, 2, 3)).astype(dtype)
    xs, h = mg.tensor(values, requires_grad=dtype in ("float32", "float64")), variable(rng, 2, 3)
    if name.startswith("a float32 state"):  # its gradient has only that precision
        h = variable(rng, 2, 3, dtype="float32")
    assert_same(lambda backend: mg.scan(step, xs, start(h), backend=backend), backend, [xs, h])


def test_float64_shares_of_a_float32_weight_are_added_up_before_they_are_rounded(compiled):
    w, xs = mg.ones(1, requires_grad=True), np.array([[2.0**40 + 1], [-(2.0**40)]])
    _, h = mg.scan(lambda x, h: ((), h + x * w), xs, np.zeros(1), backend=compiled)
    assert mg.grad(h.sum(), w)[0].item() == 1


def test_true_and_one_are_different_indices(rng):
    xs, h = variable(rng, 3, 2, 4), variable(rng, 2, 4)
    for key in (1, True):
        assert_same_scan(lambda x, h, key=key: (h[key], h * x), xs, h, "numpy")
    assert_same_scan(lambda x, h: ((h[1], h[True]), h * x), xs, h, "numpy")


def test_an_index_out_of_range_at_a_late_step_is_an_error(compiled, rng):
    table = variable(rng, 4, 3)
    with pytest.raises(IndexError):
        mg.scan(lambda i, h: (h, h + table[i]), [[0], [4]], table[:1], backend=compiled)


VIEWS = {
    "time last in memory": lambda x: x.transpose((2, 1, 0))[:4, :3, :5],
    "every other column": lambda x: x[:4, :3, ::2],
    "backwards": lambda x: mg.flip(x[:4, :3, :5]),
    "repeated in time": lambda x: x[0, :3, :5].broadcast_to((4, 3, 5)),
    "repeated along rows": lambda x: x[:4, :3, :1].broadcast_to((4, 3, 5)),
    "one number": lambda x: x[0, 0, 0].broadcast_to((4, 3, 5)),
}


@in_c_too()
@pytest.mark.parametrize("name", VIEWS)
def test_operands_that_are_not_contiguous(name, compiled, rng):
    stored = variable(rng, 6, 6, 10, scale=0.5)

    def run(backend):
        xs = VIEWS[name](stored)
        w, b = xs[:, 0].T, xs[1, 2]
        return mg.scan(lambda x, h: (h, mg.tanh(h @ w @ w.T + x * b)), xs, xs[2], backend=backend)

    assert_same(run, compiled, [stored])


# Past the edges of vectors, of the product's panels and tiles, and of the blocks of time.
@in_c_too()
@enough(hidden=[37], steps=[3])
@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "dtype"),
    [
        *[(3, batch, 37, "float32") for batch in (1, 4, 6, 8, 11, 65, 131)],
        (700, 13, 37, "float64"),
        (3, 9, 531, "float64"),
    ],
)
def test_sizes(steps, batch, hidden, dtype, compiled, rng):
    layer = nn.GRU(3, hidden, bidirectional=True, dtype=dtype)
    assert_same_layer(layer, variable(rng, steps, batch, 3, dtype=dtype), compiled)


def test_a_long_padded_run_of_a_layer_norm_cell(compiled, rng):
    layer = nn.Recurrent(LayerNormLSTMCell, 3, 21, bidirectional=True, dtype="float64")
    lengths = rng.integers(41, size=70)
    assert_same_layer(layer, variable(rng, 40, 70, 3), compiled, lengths=lengths)


def test_embeddings_over_many_blocks_of_time(compiled, rng):
    table, ids = variable(rng, 7, 200), rng.integers(-7, 7, (90, 20))
    h = variable(rng, 20, 200)
    assert_same_scan(lambda i, h: (h, mg.tanh(h / 2 + table[i])), ids, h, compiled, [table])
