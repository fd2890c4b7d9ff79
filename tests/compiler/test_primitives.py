"""Every primitive in the engine's table, inside a compiled step."""

import functools

import numpy as np
import pytest

import minigrad as mg
from minigrad.autograd import apply
from minigrad.autograd.ops import PRIMITIVES
from tests.autograd.test_primitives import CASES
from tests.cases import enough
from tests.compiler.comparing import assert_same_scan, program_of, variable

# Its case reads values through `.data`, which a step may not do.
READ_VALUES = {"overwritten"}
ALL_CASES = [
    pytest.param(case, id=f"{name}-{number}")
    for name in PRIMITIVES
    if name not in READ_VALUES
    for number, case in enumerate(CASES[name])
]

# Where an operation runs depends on what it reads and on what reads it.
PLACES = ["before the loop", "in the loop", "after the loop", "first fixed", "last fixed"]


def check_case(case, place, backend):
    arrays = case.arrays()
    xs = tuple(mg.tensor([a, a * 0.9, a * 1.1], requires_grad=True) for a in arrays)
    weights = [mg.tensor(a, requires_grad=True) for a in arrays]

    def step(x, h):
        operands = list(x) if place == "before the loop" else [each * (1 + h / 8) for each in x]
        if place.endswith("fixed"):
            position = 0 if place == "first fixed" else -1
            operands[position] = weights[position]
        y = case.ours(*operands)
        fed_back = x[0] if place == "after the loop" else y.astype(h.dtype)
        return y, mg.sin(h + fed_back.mean())

    assert_same_scan(step, xs, mg.tensor(0.5, "float64", requires_grad=True), backend, weights)


@pytest.mark.parametrize("case", ALL_CASES)
def test_on_numpy(case):
    for place in PLACES:
        check_case(case, place, "numpy")


ON_NUMPY_ALONE = {"solve", "inverse", "slogdet", "argsort"}


@enough(name=["matmul", "index", "max", "cumsum"])
@pytest.mark.parametrize(
    "name", [x for x in PRIMITIVES if not (PRIMITIVES[x].elementwise or x in ON_NUMPY_ALONE)]
)
def test_the_operations_on_whole_arrays_run_in_c(name, c_compiler):
    for case in [] if name in READ_VALUES else CASES[name][:2]:
        check_case(case, "in the loop", "native")


# How to apply the elementwise primitives whose operands are not just any positive numbers.
SPECIAL = {
    "where": lambda where, a, b: where(a > b, a, -b),
    "astype": lambda _, a, b: (a > b).astype(a.dtype) * mg.relu(a - b).astype(bool),
    "bitwise_and": lambda both, a, b: both(a > 1, b > 1),
    "bitwise_or": lambda either, a, b: either(a > 1, b > 1),
    "floor_divide": lambda divide, a, b: divide(a, b - 1),
    "invert": lambda invert, a, b: invert(a > b),
    **dict.fromkeys(["abs", "sign", "relu"], lambda f, a, b: f(a - b)),
    **dict.fromkeys(  # with ties
        ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"],
        lambda compare, a, b: compare(mg.clip(a, 0.8, 1.2), mg.clip(b, 0.8, 1.2)),
    ),
}


def applied(name, a, b):
    primitive = PRIMITIVES[name]
    if name in SPECIAL:
        return SPECIAL[name](functools.partial(apply, primitive), a, b)
    return apply(primitive, *[a, b][: len(primitive.rules) or 1])


ELEMENTWISE = [name for name, primitive in PRIMITIVES.items() if primitive.elementwise]
GROUPS = [ELEMENTWISE[start : start + 5] for start in range(0, len(ELEMENTWISE), 5)]


@enough(dtype=["float32"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("names", GROUPS, ids=" ".join)  # a few to a build, which is the quickest
def test_every_elementwise_primitive_runs_in_c(names, dtype, c_compiler, rng):
    """Each feeds a state of its own, so none can be moved out of the loop and left to NumPy."""

    def step(x, state):
        ys = [applied(name, x[0] + h / 4, x[1] - h / 4) for name, h in zip(names, state)]
        return tuple(ys), tuple(mg.tanh(y.astype(dtype)) for y in ys)

    xs = tuple(mg.tensor(rng.uniform(0.5, 1.5, (3, 2, 19)), dtype, True) for _ in range(2))
    state = tuple(variable(rng, 2, 19, dtype=dtype, scale=0.2) for _ in names)
    assert_same_scan(step, xs, state, "native")


ALONG_ROWS = {
    "reductions": lambda h: h.sum(-1, keepdims=True) * h.max(1)[:, None] + h.min(-1)[:, None] * h,
    "ellipsis and new axis": lambda h: h.sum(-1)[..., None] * h,
    "softmax": lambda h: mg.softmax(h, -1) + mg.log_softmax(h, -1),
    "pieces": lambda h: mg.concatenate([h[:, 7:], h[:, 2:8], h[:, 0][:, None]], -1),
    "stack and reshape": lambda h: mg.stack([h, -h], 1).reshape(len(h), -1)[:, 5:24],
}


@enough(name=["softmax", "pieces"])
@pytest.mark.parametrize("name", ALONG_ROWS)
def test_work_along_rows_runs_in_c(name, c_compiler, rng):
    def step(x, h):
        h = mg.tanh(x + ALONG_ROWS[name](h) / 4)
        return h, h

    assert_same_scan(step, variable(rng, 4, 3, 19), variable(rng, 3, 19), "native")


def test_ties_share_the_gradient_evenly(compiled):
    def step(x, h):
        return (x * h).max(-1) + mg.maximum(x, h).sum(-1), h

    xs = mg.tensor([[[1.0, 0.0, 1.0]]], requires_grad=True)
    ys, _ = mg.scan(step, xs, mg.ones(1, 3), backend=compiled)
    ys.sum().backward()
    assert program_of(ys).backend == compiled
    np.testing.assert_array_equal(xs.grad, [[[1, 0, 1]]])
