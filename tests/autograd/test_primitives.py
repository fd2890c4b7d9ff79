"""Every primitive in the table: its values against NumPy, its rules against finite differences."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.autograd import apply, ops
from minigrad.autograd.core import topological
from minigrad.autograd.ops import PRIMITIVES
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf


class Case(NamedTuple):
    ours: Any
    numpy: Any
    shapes: tuple = ((2, 3),)
    positive: bool = False

    def arrays(self):
        """Inputs that keep clear of the kink at 0."""
        rng = np.random.default_rng(2)
        return [
            rng.uniform(0.3, 1.5, shape) * (1 if self.positive else rng.choice([-1, 1], shape))
            for shape in self.shapes
        ]


def alike(function, *shapes, **options):
    """A case that is written the same way for tensors and for arrays."""
    return Case(function, function, shapes or ((2, 3),), **options)


def overwritten(x):
    y = x * 2
    y.data = y.numpy()
    return y * 1


def scattered(x):
    """The gradient of two overlapping picks, which is `scatter` of the rows of `x`."""
    source = mg.zeros(3, 3, dtype=x.dtype, requires_grad=True)
    total = (source[[2, 2]] * x).sum() + (source[1:] * x).sum()
    return mg.grad(total, source, create_graph=True)[0]


def regular(a):
    """Matrices that are far from singular."""
    return a + 5 * np.eye(a.shape[-1])


PAIR = ((2, 1, 3), (2, 1))  # each is broadcast
MASK = np.array([True, False, True])

CASES = {
    "add": [alike(operator.add, *PAIR)],
    "subtract": [alike(operator.sub, *PAIR)],
    "multiply": [alike(operator.mul, *PAIR), alike(lambda x: x * x)],
    "divide": [alike(operator.truediv, *PAIR), alike(lambda x: 2 / x)],
    "power": [
        alike(operator.pow, *PAIR, positive=True),
        alike(lambda x: x**3),
        alike(lambda x: x**-1),
        alike(lambda x: 2**x),
    ],
    "maximum": [Case(mg.maximum, np.maximum, PAIR)],
    "minimum": [Case(mg.minimum, np.minimum, PAIR)],
    "remainder": [alike(operator.mod, *PAIR), alike(lambda x: 2 % x)],
    "logaddexp": [Case(mg.logaddexp, np.logaddexp, PAIR)],
    "negative": [alike(operator.neg)],
    "exp": [Case(mg.exp, np.exp)],
    "expm1": [Case(mg.expm1, np.expm1)],
    "erfc": [Case(ops.elementwise.erfc, lambda x: 1 - np.vectorize(math.erf)(x))],
    "log": [Case(mg.log, np.log, positive=True)],
    "log1p": [Case(mg.log1p, np.log1p, positive=True)],
    "sqrt": [Case(mg.sqrt, np.sqrt, positive=True)],
    "abs": [Case(mg.abs, np.abs)],
    "sin": [Case(mg.sin, np.sin)],
    "cos": [Case(mg.cos, np.cos)],
    "tanh": [Case(mg.tanh, np.tanh)],
    "sigmoid": [Case(mg.sigmoid, lambda x: 1 / (1 + np.exp(-x)))],
    "relu": [Case(mg.relu, lambda x: x * (x > 0))],
    "softplus": [Case(mg.softplus, lambda x: np.logaddexp(0, x))],
    "where": [Case(lambda a, b: mg.where(MASK, a, b), lambda a, b: np.where(MASK, a, b), PAIR)],
    "identity": [Case(ops.identity, np.positive)],
    "overwritten": [Case(overwritten, lambda x: x * 2)],
    "carry": [
        Case(lambda x: mg.scan(lambda x, h: (h, h * x), x, x[0])[1], lambda x: x[0] * x.prod(0))
    ],
    "astype": [alike(lambda x: x.astype(x.dtype))],
    "index": [
        alike(lambda x: x[1, ::-2]),
        alike(lambda x: x[[1, 1, 0]]),
        alike(lambda x: x[:, MASK]),
        alike(lambda x: x[[0, 0, 1], [2, 2, 0]]),
    ],
    "scatter": [Case(scattered, lambda x: np.stack([0 * x[0], x[0], x[0] + 2 * x[1]]))],
    "reshape": [alike(lambda x: x.reshape(3, -1))],
    "transpose": [alike(lambda x: x.transpose((1, 2, 0)), (2, 3, 2))],
    "broadcast_to": [
        Case(lambda x: x.broadcast_to((2, 2, 3)), lambda x: x + np.zeros((2, 2, 3)), ((2, 1),))
    ],
    "concatenate": [
        Case(
            lambda *xs: mg.concatenate(xs, -1), lambda *xs: np.hstack(xs), ((2, 1), (2, 3), (2, 2))
        )
    ],
    "stack": [Case(lambda *xs: mg.stack(xs, 1), lambda *xs: np.stack(xs, 1), ((2, 3), (2, 3)))],
    "sum": [alike(lambda x: x.sum(1)), alike(lambda x: x.sum(0, keepdims=True))],
    "max": [alike(lambda x: x.max(1)), alike(lambda x: x.max())],
    "min": [alike(lambda x: x.min(0, keepdims=True))],
    "cumsum": [alike(lambda x: x.cumsum(1)), alike(lambda x: x.cumsum())],
    "cumprod": [alike(lambda x: x.cumprod(0), (33, 1))],
    "matmul": [
        alike(operator.matmul, left, right)
        for left, right in [
            ((2, 3), (3, 2)),
            ((3,), (3,)),
            ((3,), (2, 3, 2)),
            ((2, 2, 3), (3,)),
            ((2, 2, 3), (3, 2)),
            ((2, 3), (2, 3, 2)),
            ((2, 1, 2, 3), (2, 3, 1)),
        ]
    ],
    "affine": [
        Case(F.linear, lambda x, w, b=0: x @ w.T + b, shapes)
        for shapes in [
            ((2, 3), (2, 3), (2,)),
            ((3,), (2, 3), (2,)),
            ((2, 2, 3), (2, 3), (2,)),
            ((2, 3), (2, 3)),
        ]
    ],
    "solve": [
        Case(lambda a, b: mg.solve(regular(a), b), lambda a, b: np.linalg.solve(regular(a), b), x)
        for x in [((3, 3), (3,)), ((2, 1, 2, 2), (2, 2, 3)), ((2, 2, 2), (2,))]
    ],
    "inverse": [
        Case(
            lambda a: apply(ops.linalg.INVERSE, regular(a)),
            lambda a: np.linalg.inv(regular(a)),
            ((2, 2, 2),),
        )
    ],
    "slogdet": [alike(lambda a: np.linalg.slogdet(-regular(a))[1], x) for x in [(3, 3), (2, 2, 2)]],
    # These have no derivative.
    "floor": [alike(lambda x: np.floor(x * 3))],
    "floor_divide": [alike(lambda x: x // 0.3), alike(lambda x: 2 // x)],
    "argsort": [alike(lambda x: x.argsort()), alike(lambda x: x.argsort(None))],
    "sign": [Case(mg.sign, np.sign)],
    "detach": [Case(mg.detach, np.positive)],
    "argmax": [alike(lambda x: x.argmax(1)), alike(lambda x: x.argmax())],
    "equal": [alike(lambda x: x == x[0])],
    "not_equal": [alike(lambda x: x != x[0])],
    "less": [alike(lambda x: x < x[0])],
    "less_equal": [alike(lambda x: x <= x[0])],
    "greater": [alike(lambda x: x > x[0])],
    "greater_equal": [alike(lambda x: x >= x[0])],
    "bitwise_and": [alike(lambda x: (x > 0) & MASK)],
    "bitwise_or": [alike(lambda x: (x > 0) | MASK)],
    "invert": [alike(lambda x: ~(x > 0))],
}


def each_case(wanted=lambda primitive: True):
    cases = [
        pytest.param(name, case, id=f"{name}-{number}")
        for name, primitive in PRIMITIVES.items()
        for number, case in enumerate(CASES.get(name, []))
        if wanted(primitive)
    ]
    return pytest.mark.parametrize(("name", "case"), cases)


with_rules = each_case(lambda primitive: primitive.differentiable)


def test_every_primitive_has_a_case():
    assert {name for name, cases in CASES.items() if cases} == set(PRIMITIVES)


@each_case()
def test_the_case_puts_its_primitive_on_the_graph(name, case):
    result = case.ours(*map(leaf, case.arrays()))
    assert PRIMITIVES[name] in {node.primitive for node in topological(result.node)}


@each_case()
def test_values_match_numpy(name, case):
    result, expected = case.ours(*map(leaf, case.arrays())), case.numpy(*case.arrays())
    assert result.dtype == expected.dtype
    assert_close(result, expected, 1e-14)


@with_rules
def test_first_derivatives(name, case):
    assert_first_order(case.ours, *case.arrays())


@with_rules
def test_second_derivatives(name, case):
    assert_second_order(case.ours, *case.arrays())


@with_rules
def test_float32_stays_float32(name, case):
    inputs = [leaf(array, np.float32) for array in case.arrays()]
    result = case.ours(*inputs)
    gradients = mg.grad(result.sum(), inputs, create_graph=True)
    assert {each.dtype for each in (result, *gradients)} == {np.dtype(np.float32)}


@each_case(lambda primitive: not primitive.differentiable)
def test_a_primitive_without_rules_is_a_constant(name, case):
    (x,) = map(leaf, case.arrays())
    constant = case.ours(x)
    assert not constant.requires_grad
    (x.sum() * constant.sum()).backward()
    assert_close(x.grad, np.full(x.shape, constant.numpy().sum()))
