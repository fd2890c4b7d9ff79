"""Habits from NumPy and PyTorch either work or raise. None misfires in silence."""

import collections
import operator

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, assert_first_order, leaf

ARRAY = np.array([[1.0, 2.0], [3.0, 4.0]])
Pair = collections.namedtuple("Pair", "first second")
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ARRAY * x,
        lambda x: ARRAY @ x,
        lambda x: ARRAY - x,
        lambda x: ARRAY / x,
        lambda x: ARRAY**x,
        lambda x: np.float64(2) * x,
        lambda x: np.maximum(ARRAY, x),
        np.tanh,
        np.exp,
        np.square,
        np.reciprocal,
        abs,
        sum,
    ],
)
def test_numpy_operators_and_ufuncs_stay_on_the_graph(function):
    values = np.array([0.5, 2.5])
    assert isinstance(function(leaf(values)), mg.Tensor)
    assert_close(function(leaf(values)), function(values))
    assert_first_order(function, values)


@pytest.mark.parametrize(
    "function",
    [
        np.asarray,
        np.array,
        np.median,
        np.arctan,
        np.add.reduce,
        np.sort,
        lambda x: np.mean([x[0], x[1]]),
        lambda x: np.dstack([x, x]),
        lambda x: np.kron(ARRAY, x),
        lambda x: operator.iadd(np.zeros(2), x),
        lambda x: mg.tensor([x[0], x[1]]),
    ],
)
def test_other_ways_into_numpy_refuse_to_drop_a_gradient(function):
    with pytest.raises(TypeError, match=r"mg\.stack.*t\.numpy\(\)"):
        function(leaf([1, 2]))
    assert_close(function(mg.tensor(ARRAY[0])), function(ARRAY[0]))


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "log",
        "log1p",
        "sqrt",
        "abs",
        "sin",
        "cos",
        "tanh",
        "sigmoid",
        "relu",
        "softplus",
        "sum",
        "mean",
        "var",
        "max",
        "min",
        "logsumexp",
        "cumsum",
        "argmax",
        "squeeze",
        "flip",
        "transpose",
    ],
)
def test_a_method_is_its_function(name):
    x = leaf(ARRAY[None])
    assert_close(getattr(x, name)(), getattr(mg, name)(x), 0)


@pytest.mark.parametrize("update", IN_PLACE)
def test_in_place_on_a_leaf_needs_no_grad(update):
    p = leaf([3, 4])
    with pytest.raises(RuntimeError, match="no_grad"):
        update(p, 2)
    with mg.no_grad():
        assert update(p, 2) is p
    assert p.requires_grad
    assert_close(p, update(np.array([3.0, 4.0]), 2))


@pytest.mark.parametrize("update", IN_PLACE)
def test_in_place_on_other_tensors_makes_a_new_one(update):
    for before in (leaf([3, 4]) * 1, mg.tensor(np.array([3.0, 4.0]))):
        assert_close(update(before, 2), update(np.array([3.0, 4.0]), 2))
        assert_close(before, [3, 4])
    assert_first_order(lambda x: update(x * 1, x), [1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: operator.setitem(x, 0, 1), r"mg\.where.*t\.data\[i\]"),
        (lambda x: np.add(ARRAY, 1, out=x), r"t\.data"),
        (lambda x: np.add.at(x, 0, 1), r"t\.data"),
        (lambda x: x.transpose(0, 1), "swapaxes"),
        (lambda x: mg.transpose(x, 0, 1), "swapaxes"),
        (lambda x: x.softmax(), "axis"),
        (lambda x: x.log_softmax(), "axis"),
        (lambda x: x.sum(dim=0), "dim"),
    ],
)
def test_refusals_say_what_to_use(call, message):
    x = mg.tensor(ARRAY)
    with pytest.raises(TypeError, match=message):
        call(x)
    assert_close(x, ARRAY)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, c: mg.maximum(a, a, c),
        lambda a, c: mg.add(a, a, c),
        lambda a, c: mg.exp(a, c),
        lambda a, c: a.tanh(c),
        lambda a, c: mg.exp(a, out=np.zeros(2)),
    ],
)
def test_a_surplus_argument_is_not_a_place_to_write(call):
    a, c = mg.tensor(ARRAY[0]), mg.tensor(ARRAY[1])
    with pytest.raises(TypeError):
        call(a, c)
    assert_close(c, ARRAY[1])


def test_split_takes_the_number_of_parts():
    assert [part.shape for part in mg.ones(6).split(2)] == [(3,), (3,)]


def test_tensors_are_keys_by_identity():
    a, b = mg.ones(2), mg.ones(2)
    assert {a: 1, b: 2}[a] == 1
    assert a not in [None, "a"]


def test_cumsum_takes_one_axis():
    with pytest.raises(TypeError):
        mg.ones(2, 2).cumsum((0, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.var(1, True), "positional"),
        (lambda x: x.var(False), "ddof=1"),
        (lambda x: mg.max(x, mg.tensor(0)), r"mg\.maximum"),
        (lambda x: x.min(mg.tensor(1)), r"mg\.minimum"),
    ],
)
def test_what_pytorch_reads_another_way_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call(mg.tensor(ARRAY))


@pytest.mark.parametrize("kind", [collections.deque, collections.UserList, Pair._make])
@pytest.mark.parametrize("join", [np.stack, np.concatenate, np.vstack])
def test_numpy_takes_any_sequence_of_tensors(join, kind):
    assert_close(join(kind(list(map(mg.tensor, ARRAY)))), join(list(ARRAY)))
    assert_first_order(lambda *rows: join(kind(list(rows))), *ARRAY)
