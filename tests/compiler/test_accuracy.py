"""The generated C's arithmetic, against extended precision and on numbers that are not finite."""

import ctypes
import ctypes.util
import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.compiler.comparing import program_of

pytestmark = pytest.mark.usefixtures("c_compiler")
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])

FORMULAS = {
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "softplus": lambda x: np.logaddexp(0, x),
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
}
ULPS = 4


def in_c(function, *arrays):
    """The results of `function`, whose operands and results are states, so that C computes them."""
    operands = [mg.tensor(each) for each in arrays]
    with np.errstate(all="ignore"):
        results = function(*operands)

    def step(_, state):
        return (), (state[0], tuple(function(*state[0])))

    start = tuple(operands), tuple(map(mg.zeros_like, results))
    _, (_, results) = mg.scan(step, mg.zeros(1, dtype=arrays[0].dtype), start, backend="native")
    assert program_of(results[0]).backend == "native"
    return [each.numpy() for each in results]


def arguments(dtype, rng):
    """Every binade, the usual range densely, and the edges where exp overflows and underflows."""
    limits = np.finfo(dtype)
    powers = rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, 40_000)
    edges = np.log(np.array([limits.max, limits.tiny, limits.smallest_subnormal], "float64"))
    parts = [np.exp2(powers), rng.uniform(0, 1, 20_000), rng.uniform(0, 25, 20_000)]
    parts += [rng.uniform(0, 800, 20_000), *(edge + np.linspace(-1, 1, 2000) for edge in edges)]
    x = np.concatenate([*parts, [0, limits.max, limits.smallest_subnormal]]).astype(dtype)
    return np.stack([x, -x])


@each_dtype
@np.errstate(all="ignore")
def test_functions_are_within_a_few_ulp(dtype, rng):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("this machine has no floats that are more precise")
    x = arguments(dtype, rng)
    results = in_c(lambda x: [getattr(mg, name)(x) for name in FORMULAS], x)
    for (name, formula), got in zip(FORMULAS.items(), results):
        exact = formula(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
        ulp = np.spacing(np.minimum(np.abs(rounded), np.finfo(dtype).max / 2))
        errors = (np.abs(got - exact) / ulp)[finite]
        assert errors.max() <= ULPS, f"{name}({x[finite][errors.argmax()]!r})"


SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -3.0, 1e30, -1e30]
BINARY = [np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum]
BINARY += [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
BINARY += [np.remainder, np.floor_divide, np.logaddexp]


@each_dtype
@np.errstate(all="ignore")
def test_nan_infinity_and_zero_behave_as_in_numpy(dtype):
    a, b = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T.reshape(2, 4, -1)
    unary = FORMULAS | {"abs": np.abs, "relu": lambda x: np.maximum(x, 0)}
    unary |= {"sign": np.sign, "floor": np.floor, "expm1": np.expm1}

    def everything(a, b):
        results = [getattr(mg, name)(a) for name in unary] + [ufunc(a, b) for ufunc in BINARY]
        return [*results, mg.where(a > 0, a, b), 1 / mg.tanh(a), 1 / -a, a.astype(bool)]

    expected = [formula(a) for formula in unary.values()] + [ufunc(a, b) for ufunc in BINARY]
    expected += [np.where(a > 0, a, b), 1 / np.tanh(a), 1 / -a, a.astype(bool)]
    for number, (got, wanted) in enumerate(zip(in_c(everything, a, b), expected, strict=True)):
        np.testing.assert_allclose(got, wanted, 8 * np.finfo(dtype).eps, err_msg=f"result {number}")


@each_dtype
def test_reductions_notice_nan_and_infinity_in_any_column(dtype):
    rows = np.concatenate(
        [np.where(np.eye(19), odd, rest) for odd in SPECIAL[:3] for rest in (-2, 2, odd)]
    ).astype(dtype)
    results = in_c(lambda x: [x.sum(1), x.max(1), x.min(1)], rows)
    np.testing.assert_equal(results, [rows.sum(1), rows.max(1), rows.min(1)])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@np.errstate(all="ignore")
def test_a_bad_input_reaches_what_it_reaches_in_the_explicit_graph_and_no_more(poison, compiled):
    layer, values = nn.GRU(3, 37), mg.randn(5, 7, 3).numpy()
    values[2, 4] = poison

    def finite(backend):
        x = mg.tensor(values, requires_grad=True)
        outputs, _ = layer.compile(backend)(x)
        results = outputs, *mg.grad(outputs.sum(), [x, *layer.parameters()])
        return [np.isfinite(each.numpy()) for each in results]

    got = finite(compiled)
    np.testing.assert_equal(got, finite(None))
    assert got[0].all(-1).sum() == 5 * 7 - 3


def test_denormal_numbers_survive_in_c_and_the_mode_is_left_as_it_was():
    libm, errors = ctypes.CDLL(ctypes.util.find_library("m")), np.geterr()
    tiny = np.array([[4]], np.uint32).view(np.float32)  # bits, which no mode can round to zero
    (halved,) = in_c(lambda x: [x * 0.5], tiny)
    assert halved.view(np.uint32) == 2
    assert (tiny * np.float32(0.5)).view(np.uint32) == 2
    assert (libm.fegetround(), np.geterr()) == (0, errors)
