"""The operations that are made of others: against NumPy and PyTorch, to second order, compiled."""

import math

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf
from tests.cases import enough, in_c_too
from tests.compiler.comparing import assert_same_scan, variable
from tests.viz.equations.cells import a_problem, bptt_of, cell, engines_gradients

INF, NAN = math.inf, math.nan
PICKS = np.array([[[2, 0], [1, 1], [-1, 0]]])

# Each is called with `mg` or `np`, and an operand of shape (2, 3, 4).
AS_IN_NUMPY = [
    lambda lib, x: lib.prod(x),
    lambda lib, x: lib.prod(x, -2),
    lambda lib, x: lib.prod(x, (2, 0), keepdims=True),
    lambda lib, x: lib.prod(x, ()),
    lambda lib, x: lib.prod(x[:, :0], 1),
    lambda lib, x: lib.prod(x[:0], 1),
    lambda lib, x: lib.prod(x[0, 0, 0]),
    lambda lib, x: lib.cumprod(x, -2),
    lambda lib, x: lib.cumprod(x[0]),
    lambda lib, x: lib.cumprod(x[:, :0], 1),
    lambda lib, x: lib.std(x),
    lambda lib, x: lib.std(x, (0, -1), keepdims=True, ddof=1),
    lambda lib, x: getattr(lib, "linalg", lib).norm(x),
    lambda lib, x: getattr(lib, "linalg", lib).norm(x, axis=-1, keepdims=True),
    lambda lib, x: getattr(lib, "linalg", lib).norm(x[:0], axis=(0, 1)),
    lambda lib, x: lib.dot(x[0, 0], x[1, 1]),
    lambda lib, x: lib.dot(x, x[0, 0, 1]),
    lambda lib, x: lib.dot(x, x[0].T),
    lambda lib, x: lib.dot(x[0, :, 0], x),
    lambda lib, x: lib.dot(x, x.swapaxes(1, 2)),
    lambda lib, x: lib.outer(x[0], x[1, 0]),
    lambda lib, x: lib.outer(x[:0], x[1, 0]),
    lambda lib, x: lib.take_along_axis(x, PICKS, -1),
    lambda lib, x: lib.take_along_axis(x, PICKS[0, 0], None),
    lambda lib, x: lib.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    lambda lib, x: lib.pad(x, 0),
    lambda lib, x: lib.pad(x[0], (1, 2), constant_values=3),
    lambda lib, x: lib.pad(x[0], [(0, 1), (2, 1)], constant_values=[(1, 2), (3, 4)]),
    lambda lib, x: lib.pad(x[:0], 1),
    lambda lib, x: lib.tril(x),
    lambda lib, x: lib.tril(x[0, 0], -1),
    lambda lib, x: lib.triu(x, 1),
    lambda lib, x: lib.roll(x, 5),
    lambda lib, x: lib.roll(x, -6, -1),
    lambda lib, x: lib.roll(x, (1, 2, 4), (0, 1, 1)),
    lambda lib, x: lib.roll(x[:0], 1, 0),
    lambda lib, x: lib.repeat(x[0], 2),
    lambda lib, x: lib.repeat(x, 3, -2),
    lambda lib, x: lib.repeat(x, 0, 0),
    lambda lib, x: lib.repeat(x, [2, 0, 1], 1),
    lambda lib, x: lib.tile(x, 2),
    lambda lib, x: lib.tile(x[0], (2, 9, 1)),
    lambda lib, x: lib.tile(x, (0, 1)),
]
each_call = pytest.mark.parametrize("call", AS_IN_NUMPY, ids=range(len(AS_IN_NUMPY)))


@each_call
def test_values_and_dtypes_are_numpys(call, rng):
    values = rng.uniform(0, 3, (2, 3, 4))
    for dtype in ["float64", "float32", "int8", "bool"]:
        array = values.astype(int).astype(dtype) if dtype in ("int8", "bool") else values
        array = array.astype(dtype)
        expected = call(np, array)
        for result in (call(mg, mg.tensor(array)).numpy(), call(mg, array)):
            assert result.dtype == expected.dtype
            assert_close(result * 1.0, expected * 1.0, 1e-5 if dtype == "float32" else 1e-12)


@each_call
def test_derivatives(call, rng):
    values = rng.uniform(0.6, 1.3, (2, 3, 4))
    assert_first_order(lambda x: call(mg, x), values)
    assert_second_order(lambda x: call(mg, x), values)


@each_call
def test_in_a_compiled_step(call, rng):
    def step(x, h):
        y = call(mg, x * (1 + h / 8))
        return (y, call(mg, x)), mg.sin(h + y.sum())

    assert_same_scan(step, variable(rng, 3, 2, 3, 4), variable(rng), "numpy")


# Each takes and gives (batch, 4).
ALONG_ROWS = {
    "activations": lambda h: mg.silu(h) + mg.gelu(h) - mg.gelu(-h, "tanh") + mg.logsigmoid(h),
    "elementwise": lambda h: mg.expm1(h) + mg.logaddexp(h, h * h) + h % 0.3 + 3 % (h - 2),
    "flat": lambda h: mg.sign(h) * mg.where(mg.isnan(h), 0, h),
    "lengths": lambda h: h * mg.norm(h, axis=-1, keepdims=True) + h.std(1, keepdims=True),
    "products": lambda h: h.cumprod(-1) + h.prod(1, keepdims=True),
    "moves": lambda h: (
        mg.roll(h, 1, -1) + mg.tile(h[:, :2], 2) + mg.pad(h[:, 1:], [(0, 0), (1, 0)])
    ),
    "einsum": lambda h: mg.einsum("ij,bj->bi", np.tri(4), h) * mg.einsum("bi,bi->b", h, h)[:, None],
}


@in_c_too()
def test_work_along_rows_runs_on_each_backend(compiled, rng):
    def step(x, h):
        h = mg.tanh(x + sum(function(h) for function in ALONG_ROWS.values()) / 8)
        return h, h

    assert_same_scan(step, variable(rng, 3, 2, 4), variable(rng, 2, 4, scale=0.5), compiled)


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_work_along_rows_has_equations(name):
    own = cell(lambda self, x, h: mg.tanh(x @ self.U + ALONG_ROWS[name](h)), U=(3, 4))
    problem = a_problem(own)
    assert_close(
        bptt_of(own)(own.state_dict(), *problem)["U"], engines_gradients(own, *problem)["U"]
    )


def test_the_guards_of_activations_stay_out_of_equations():
    own = cell(lambda self, x, h: mg.gelu(x @ self.U) + mg.silu(h), U=(3, 4))
    assert "⟦" not in str(mg.equations(own))


@enough(size=[5, 33])
@pytest.mark.parametrize("size", [5, 33, 40])  # one by one, and as a primitive
@pytest.mark.parametrize("zeros", [[0], [2], [1, 3], [0, 2, -1]])
@pytest.mark.parametrize("function", [mg.prod, mg.cumprod])
def test_products_at_zeros(function, zeros, size, rng):
    values = rng.uniform(0.8, 1.2, size)
    values[zeros] = 0
    assert_first_order(function, values)
    assert_second_order(function, values)


@pytest.mark.parametrize("values", [[0] + [1e30] * 40, [1e30, 1e-30] * 20, [0, 1e30, 1e30]])
def test_products_overflow_only_where_numpys_do(values):
    array = np.array(values, np.float32)
    np.testing.assert_array_equal(mg.tensor(array).cumprod().numpy(), array.cumprod())
    assert mg.tensor(array).prod().item() == array.cumprod()[-1]


@pytest.mark.parametrize("function", [mg.norm, mg.std])
def test_a_length_of_zero_has_derivatives_of_zero(function):
    x = leaf([0, 0, 0])
    (first,) = mg.grad(function(x), x, create_graph=True)
    assert_close(first, [0, 0, 0])
    assert_close(mg.grad(first.sum(), x)[0], [0, 0, 0])


ACTIVATIONS = [("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"}), ("logsigmoid", {})]


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activations_match_pytorch_to_second_order(name, options, torch):
    values = np.array([-50, -39, -6, -1, -1e-9, 0, 0.5, 3, 39, 50])
    x, their_x = leaf(values), torch.tensor(values, requires_grad=True)
    y = getattr(mg, name)(x, **options)
    their_y = getattr(torch.nn.functional, name)(their_x, **options)
    for _ in range(2):
        assert_close(y, their_y.detach().numpy(), 1e-12)
        (y,) = mg.grad(y.sum(), x, create_graph=True)
        (their_y,) = torch.autograd.grad(their_y.sum(), their_x, create_graph=True)
    assert_close(y, their_y.detach().numpy(), 1e-12)


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activations_reach_their_limits(name, options):
    x = leaf([-INF, -3e38, 3e38, INF], np.float32)
    y = getattr(mg, name)(x, **options)
    (slope,) = mg.grad(y, x, mg.ones(4), create_graph=True)
    is_log = name == "logsigmoid"
    assert y.dtype == slope.dtype == np.float32
    assert_close(y, (np.minimum if is_log else np.maximum)(x.numpy(), 0))
    assert_close(slope, [1, 1, 0, 0] if is_log else [0, 0, 1, 1])
    assert_close(mg.grad(slope.sum(), x)[0], [0, 0, 0, 0])
    assert math.isnan(getattr(mg, name)(mg.tensor(NAN), **options).item())
    assert_close(*(getattr(mg, name)(mg.tensor([3], d), **options) for d in ("uint8", "float64")))


def test_small_results_keep_their_digits():
    assert mg.gelu(leaf(-10)).item() == pytest.approx(-7.619853024160527e-23, rel=1e-12, abs=0)
    x = leaf([1e-20, -50])
    mg.expm1(x).sum().backward()
    assert mg.expm1(x).numpy()[0] == 1e-20
    assert x.grad[1] == pytest.approx(math.exp(-50), rel=1e-12, abs=0)


def test_logaddexp_at_ties_and_extremes():
    a, b = leaf([1e300, -INF, -INF, INF, 0]), leaf([1e300, -INF, 2, 1, -1000])
    y = mg.logaddexp(a, b)
    y.backward(np.ones(5))
    assert_close(y, [1e300, -INF, 2, INF, 0])
    assert_close(a.grad, [0.5, 0, 0, 1, 1])
    assert_close(b.grad, [0.5, 0, 1, 0, 0])
    assert_second_order(mg.logaddexp, [0.5], [0.5])


def test_remainder_has_the_sign_of_the_divisor():
    assert (mg.tensor([7, -7]) % 3).numpy().tolist() == [1, 2]
    assert (7 % mg.tensor([-3.0, 2.5])).numpy().tolist() == [-2, 2]


def test_isnan_and_sign():
    x = leaf([-INF, 0, 2, NAN])
    assert mg.isnan(x).numpy().tolist() == [False, False, False, True]
    np.testing.assert_array_equal(mg.sign(x).numpy(), [-1, 0, 1, NAN])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: mg.einsum("i", x),
        lambda x: mg.pad(x, 0),
        lambda x: mg.roll(x, 0, 0),
        lambda x: mg.tile(x, 1),
        lambda x: x.copy(),
    ],
)
def test_a_result_is_a_new_tensor_even_if_nothing_moves(call):
    x = leaf([1, 2])
    call(x).named("y")
    assert x.name is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mg.pad(x, -1), ValueError, "at least 0"),
        (lambda x: mg.pad(x, (1, 1, 2, 2)), ValueError, "each of the 2 axes"),
        (lambda x: mg.pad(x, 1, "edge"), ValueError, "mg.concatenate"),
        (lambda x: mg.roll(x, 0.5), TypeError, "integers"),
        (lambda x: mg.tile(x, 1.5), ValueError, "integers"),
        (lambda x: x.repeat([1, 2], 1), ValueError, "one count, or 3"),
        (lambda x: mg.tril(x.sum()), ValueError, "matrix"),
        (lambda x: mg.take_along_axis(x, [0, 1], 1), ValueError, "expand_dims"),
        (lambda x: mg.take_along_axis(x, x, 1), IndexError, "astype"),
        (lambda x: mg.dot(x, mg.ones(2, 2, 2)), ValueError, "must match"),
        (lambda x: mg.gelu(x, "erf"), ValueError, "'none' or 'tanh'"),
        (lambda x: mg.norm(x, 1), TypeError, "positional"),
        (lambda x: x.std(1, True), TypeError, "positional"),
        (lambda x: mg.multinomial(-x, 1), ValueError, "mg.softmax"),
        (lambda x: mg.multinomial(x * NAN, 1), ValueError, "finite"),
        (lambda x: mg.multinomial(x * 0, 1, True), ValueError, "above 0"),
        (lambda x: mg.multinomial(x, 4), ValueError, "replacement=True"),
        (lambda x: mg.multinomial(x, 0), ValueError, "at least 1"),
        (lambda x: mg.multinomial(x[None], 1), ValueError, "Reshape"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(mg.ones(2, 3))


def test_multinomial_draws_in_proportion_and_repeatably():
    weights = leaf([[1, 0, 3], [1e308, 1e308, 0]])
    drawn = mg.multinomial(weights, 4000, replacement=True).numpy()
    assert drawn.dtype == np.int64
    shares = [np.bincount(row, minlength=3) / 4000 for row in drawn]
    assert_close(shares, [[0.25, 0, 0.75], [0.5, 0.5, 0]], 0.02)
    mg.manual_seed(0)
    assert_close(mg.multinomial(weights, 4000, replacement=True), drawn)


def test_multinomial_without_replacement_draws_the_heavy_first():
    drawn = mg.multinomial(np.tile([1.0, 0, 3], (1000, 1)), 2).numpy()
    assert (np.sort(drawn) == [0, 2]).all()
    assert (drawn[:, 0] == 2).mean() == pytest.approx(0.75, abs=0.04)
    assert mg.multinomial([0, 1], 1).numpy().tolist() == [1]
