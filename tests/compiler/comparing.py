"""Running a recurrence compiled and as the explicit graph, and comparing all that comes out."""

import contextlib
from unittest import mock

import numpy as np

import minigrad as mg
from minigrad.autograd import core
from minigrad.compiler.guard import Unwatched

TOLERANCE = {"float16": 1e-2, "float32": 2e-5, "float64": 1e-11}  # of each element's own size

# For `other_rounding`: the primitives that round, and those of them that add up many terms.
SUMS = {"matmul", "affine", "sum", "cumsum"}
ROUND = SUMS | {"add", "subtract", "multiply", "divide", "power", "exp", "log", "log1p", "sqrt"}
ROUND |= {"sin", "cos", "tanh", "sigmoid", "softplus", "expm1", "erfc", "logaddexp", "cumprod"}


class Deterministic(Unwatched):
    """A step that the guard takes on trust. The random cells choose their operations with a
    generator that they seed at each step, which it could not tell from one that differs."""

    def __init__(self, step):
        self.step = step

    def __call__(self, *args):
        return self.step(*args)


class Runs(Unwatched):
    """Call it in a function, to count how often Python runs that. The guard sees no effect."""

    count = 0

    def __call__(self):
        self.count += 1


def warm(function, *args, **kwargs):
    """The result of a fourth call from one seed. The first three trace, run and record."""
    state = mg.get_rng_state()
    for _ in range(3):
        function(*args, **kwargs)
        mg.set_rng_state(state)
    return function(*args, **kwargs)


def described(value):
    """The types and the text of all that a function returned."""
    if isinstance(value, tuple | list):
        return type(value), [*map(described, value)]
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return type(value), repr(value)


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, tuple) else [value]


def variable(rng, *shape, dtype="float64", scale=1.0):
    return mg.tensor(scale * rng.standard_normal(shape), dtype, requires_grad=True)


def weighted_sum(tensors):
    """A loss that gives every element a gradient of its own."""
    rng = np.random.default_rng(1)
    return sum((x * rng.standard_normal(x.shape)).sum() for x in tensors if x.dtype.kind == "f")


def program_of(tensor):
    (program,) = mg.compiler.programs(tensor)
    return program


@np.errstate(all="ignore")
def assert_close(got, expected, what="", noise=0.0):
    """Equal in shape and dtype, and each element to its own precision, give or take `noise`."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    is_close = got == expected
    if expected.dtype.kind == "f":
        allowed = TOLERANCE.get(expected.dtype.name, 1e-11) * np.abs(expected) + noise
        allowed = allowed + np.finfo(expected.dtype).tiny
        is_close |= np.isfinite(expected) & (np.abs(got - expected) <= allowed)
        is_close |= np.isnan(got) & np.isnan(expected)
    assert is_close.all(), f"{what}: got {got[~is_close][:4]} for {expected[~is_close][:4]}"


def assert_identical(got, expected, what=""):
    """Equal to the last bit, and in the sign of each zero."""
    np.testing.assert_array_equal(got, expected, what, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]), what)


@contextlib.contextmanager
def other_rounding(seed):
    """Have the explicit graph get each result and each share of a gradient wrong by a few ulp."""
    rng = np.random.default_rng(seed)
    record, add_contribution = core.record, core.add_contribution

    def shaken(x, like=None):
        if not isinstance(x, np.ndarray | np.floating) or x.dtype.kind != "f":
            return x
        eps = np.finfo((x if like is None else like).dtype).eps
        return np.asarray(x * (1 + rng.uniform(-4, 4, x.shape) * eps), x.dtype)

    def added(totals, node, share):
        add_contribution(
            totals, node, shaken(share, node.value)
        )  # it may be cast before it is added

    def recorded(primitive, inputs, params, value):
        name = primitive.shape_rule and primitive.name
        if name in SUMS:
            value = np.asarray(primitive.forward(*[shaken(x.value) for x in inputs], **params))
        return record(primitive, inputs, params, shaken(value) if name in ROUND else value)

    with (
        mock.patch.object(core, "record", recorded),
        mock.patch.object(core, "add_contribution", added),
        np.errstate(all="ignore"),
    ):
        yield


def assert_agree(compute, backend):
    """`compute(backend)` gives the arrays, by name, that `compute(None)` does.

    An element that is small because its terms cancel cannot be held to its own precision, and its
    neighbours' sizes say nothing about it. So it may be off by as much as other rounding moves that
    very element in the explicit graph. One that is small because its factors are gets no excuse.
    """
    expected, got = compute(None), compute(backend)
    assert list(got) == list(expected), got.keys() ^ expected.keys()
    noise = dict.fromkeys(expected, 0.0)

    def compare():
        for name in expected:
            assert_close(got[name], expected[name], name, noise[name])

    for seed in range(8):
        with contextlib.suppress(AssertionError):
            return compare()
        with other_rounding(seed):
            for name, other in compute(None).items():
                if other.dtype.kind == "f":
                    moved = np.nan_to_num(np.abs(other - expected[name]), posinf=0)
                    noise[name] = np.maximum(noise[name], 8 * moved)
    compare()


def outcome(results, leaves, pick=None):
    """The results, and the gradients that those which `pick` numbers give. None is left out."""
    for leaf in leaves:
        leaf.grad = None
    loss = weighted_sum(results if pick is None else [results[number] for number in pick])
    if getattr(loss, "requires_grad", False):
        loss.backward()
    return {
        "requires_grad": np.array([x.requires_grad for x in results]),
        **{f"result {number}": x.numpy() for number, x in enumerate(results)},
        **{f"gradient {number}": x.grad for number, x in enumerate(leaves) if x.grad is not None},
    }


def history_of(loss):
    """All that `history` shows, by name."""
    return {
        f"{number} {run.name} {run.reverse} {run.steps}: {part} of {name}": array
        for number, run in enumerate(mg.history(loss))
        for part in ("values", "grads", "initial_grads")
        for name, array in getattr(run, part).items()
    }


def assert_same(run, backend, leaves=(), pick=None):
    """`run(backend)` gives the values and gradients of `run(None)`. Returns its results."""
    results = {}

    def compute(backend):
        results[backend] = flat(run(backend))
        used = {x.backend for each in results[backend] for x in mg.compiler.programs(each)}
        assert backend not in ("numpy", "native") or used == {backend}
        return outcome(results[backend], leaves, pick)

    assert_agree(compute, backend)
    return results[backend]


def assert_same_scan(step, xs, state, backend, captured=(), pick=None, **options):
    leaves = [x for x in [*flat(xs), *flat(state), *captured] if isinstance(x, mg.Tensor)]

    def run(backend):
        return mg.scan(step, xs, state, backend=backend, **options)

    return assert_same(run, backend, leaves, pick)


def assert_same_layer(layer, x, backend, **options):
    def run(backend):
        layer.compile(backend)
        return warm(layer, x, **options) if backend else layer(x, **options)

    return assert_same(run, backend, [x, *layer.parameters()])
