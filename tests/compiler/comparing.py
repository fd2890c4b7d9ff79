"""Running a recurrence compiled and as the explicit graph, and comparing all that comes out."""

import numpy as np

import minigrad as mg

TOLERANCE = {"float16": 1e-2, "float32": 2e-4, "float64": 1e-10}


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


def assert_close(got, expected, what=""):
    """Equal in shape, dtype and, to the precision of the largest finite element, in value."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, what)
        return
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    allowed = TOLERANCE.get(expected.dtype.name, 1e-10) * scale
    np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=what)


def outcome(run, backend, leaves, pick=None):
    """The results of `run(backend)`, and the leaves' gradients from those that `pick` numbers."""
    for leaf in leaves:
        leaf.grad = None
    results = flat(run(backend))
    if backend in ("numpy", "native"):
        assert {x.backend for x in mg.compiler.programs(results[0])} == {backend}
    picked = results if pick is None else [results[number] for number in pick]
    loss = weighted_sum(picked)
    if getattr(loss, "requires_grad", False):
        loss.backward()
    return results, [leaf.grad for leaf in leaves]


def assert_same(run, backend, leaves=(), pick=None, *, may_get_zeros=()):
    """`run(backend)` gives the values and gradients of `run(None)`. Returns its results.

    A leaf that no gradient reaches must get none, unless it is one of `may_get_zeros`: a program
    serves every length, and how far a gradient gets along a chain of states depends on the length.
    """
    expected, expected_grads = outcome(run, None, leaves, pick)
    results, grads = outcome(run, backend, leaves, pick)
    assert len(results) == len(expected)
    for number, (got, wanted) in enumerate(zip(results, expected)):
        assert_close(got.numpy(), wanted.numpy(), f"result {number}")
    for number, (got, wanted) in enumerate(zip(grads, expected_grads)):
        if wanted is None:
            is_excused = any(leaves[number] is each for each in may_get_zeros)
            assert got is None or (is_excused and not got.any()), f"gradient {number}"
        else:
            assert got is not None, f"gradient {number} is missing"
            assert_close(got, wanted, f"gradient {number}")
    return results


def assert_same_scan(step, xs, state, backend, captured=(), pick=None, **options):
    leaves = [x for x in [*flat(xs), *flat(state), *captured] if isinstance(x, mg.Tensor)]

    def run(backend):
        return mg.scan(step, xs, state, backend=backend, **options)

    return assert_same(run, backend, leaves, pick, may_get_zeros=flat(state))


def assert_same_layer(layer, x, backend, **options):
    leaves = [x, *layer.parameters()]
    return assert_same(lambda backend: layer.compile(backend)(x, **options), backend, leaves)
