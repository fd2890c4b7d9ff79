"""NumPy's functions on tensors, and the hints for PyTorch's names."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.autograd.hints import HINTS
from minigrad.autograd.numpy_functions import FUNCTIONS
from tests.autograd.checking import assert_close, assert_first_order, leaf
from tests.cases import in_c_too

X = np.array([[0.5, -1.5, 2.0], [1.25, 0.75, -0.25]])
ODD = np.array([[np.nan, np.inf, 0], [0, 0, -np.inf]])

# fmt: off
CALLS = [
    "sum(x, 1, None, None, True)", "sum(a=x, axis=0, where=True)", "prod(x, 0, None, None, True)",
    "mean(x, 1, None, None, True)", "var(x, 1, None, None, 1, True)", "std(x, correction=1)",
    "max(x, 1, None, True)", "amax(x)", "min(x, axis=0)", "amin(x, 1)", "cumsum(x, 1)",
    "cumprod(x, axis=0)", "linalg.norm(x, None, 1, True)", "linalg.norm(x[0], 2)",
    "linalg.norm(x, 'fro')", "dot(X.T, x)", "dot(x, b=[1, 2, 3])", "outer(x, X[0])",
    "einsum('ij,kj', x, X, optimize=True)", "where(x > 0, x, 2)", "clip(x, 0, None)",
    "clip(x, a_min=0, a_max=1)", "copy(x)", "zeros_like(x) + x", "ones_like(x, shape=3) * x",
    "reshape(x, (3, 2), order='C')", "ravel(x)", "transpose(x)", "swapaxes(x, 0, 1)",
    "squeeze(x[:1], 0)", "expand_dims(x, axis=-1)", "broadcast_to(x, (2, 2, 3))", "flip(x, 1)",
    "split(x, indices_or_sections=[1], axis=1)[1]", "concatenate((X, x), 1)",
    "concatenate([x, X], None)", "concatenate(x)", "stack(x, -1)", "vstack((x[0], X))",
    "hstack([x, X])", "hstack([x[0], x[1, 0], 2])", "column_stack([x[:, 0], x])",
    "take_along_axis(x, np.array([[2], [0]]), 1)", "pad(x, 1, 'constant', constant_values=2)",
    "tril(x, k=1)", "triu(x)", "roll(x, 1, 1)", "repeat(x, 2, 0)", "tile(x, reps=2)", "expm1(x)",
    "logaddexp(X[0], x)", "full_like(x, x[0])",
    "linalg.solve(x[:, :2], X)", "linalg.slogdet(x[:, 1:]).logabsdet", "diag(x, k=1)",
    "trace(x, 1)", "tensordot(x, X, axes=(0, 0))",
]
FLAT = [
    "argmax(x, 1, keepdims=True)", "shape(x)", "ndim(x)", "size(x)", "size(x, 1)", "any(x * I)",
    "all(x * I, 1)", "full_like(x, 2.5, int)", "empty_like(x).shape", "logical_not(x * I)",
    "logical_and(x * I, X > 0)", "logical_or(X > 0, x * I)", "logical_xor(x * I, x > 0)",
    "isnan(x + ODD)", "isfinite(x + ODD)", "isinf(x + ODD)", "isposinf(x + ODD)",
    "isneginf(x + ODD)", "isclose(x + ODD, X + ODD + I, 0.1)", "isclose(X, x + ODD)",
    "argmin(x, 1)", "argsort(x, axis=0)", "floor(x)",
]
# These have no counterpart in minigrad, and no gradient to lose.
QUESTIONS = [
    "allclose(x, X)", "array_equal(X, x)", "argsort(x, kind='stable')", "nonzero(x * I)",
    "count_nonzero(x * I)", "where(x * I)", "searchsorted(X[1, ::-1], x)", "signbit(x)", "ceil(x)",
    "round(x, 1)", "isclose(x + ODD, X + ODD, equal_nan=True)", "result_type(x) == float",
    "isfinite(x + ODD).all()", "isnan(x + ODD).any(1)", "linalg.matrix_rank(x)",
]
# fmt: on


def run(call, x):
    return eval(
        f"np.{call}", {"np": np, "X": X, "ODD": ODD, "I": np.array([[0, 1, 0], [1, 1, 1]]), "x": x}
    )


def test_every_function_has_a_case():
    assert {run(call.partition("(")[0], None) for call in CALLS + FLAT} == set(FUNCTIONS)


@pytest.mark.parametrize("call", CALLS + FLAT)
def test_a_gradient_stays_on_the_graph(call):
    assert_close(run(call, leaf(X)), run(call, X))
    if call in CALLS:
        assert_first_order(lambda x: run(call, x), X)


@pytest.mark.parametrize("call", QUESTIONS)
def test_a_function_with_no_gradient_to_lose_takes_any_tensor(call):
    assert np.array_equal(run(call, leaf(X)), run(call, X))


@in_c_too(call=["any(x * I)", "isclose(X, x + ODD)", "argmin(x, 1)"])
@pytest.mark.parametrize("call", [x for x in FLAT if "argsort" not in x])  # C does not sort
def test_sizes_and_tests_of_each_element_work_in_a_compiled_step(call, scan):
    namespace = {"np": np, "X": X, "ODD": ODD, "I": np.array([[0, 1, 0], [1, 1, 1]])}
    step = eval(f"lambda x, h: (np.multiply(np.{call}, h), h)", namespace)
    xs = np.stack([X, -X, 0 * X])
    ys, _ = scan(step, leaf(xs), np.ones(()))
    assert_close(ys, [run(call, x) for x in xs])


@pytest.mark.parametrize("call", [x for x in CALLS + FLAT if "_like" not in x])
def test_without_a_gradient_the_result_is_numpys_own(call):
    assert type(run(call, mg.tensor(X))) is type(run(call, X))


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        ("sum(x, 0, np.float32)", "dtype="),
        ("sum(x, where=X > 0)", "where="),
        ("max(x, 0, None, False, 1.0)", "initial="),
        ("dot(x, X.T, np.zeros((2, 2)))", "out="),
        ("expm1(x, out=X * 0)", "out="),
        ("vstack([x, x], dtype=np.float32)", "dtype="),
        ("einsum('ij', x, dtype=float)", "dtype="),
        ("einsum(x, [0, 1])", "lists of axes"),
        ("reshape(x, 6, 'F')", "order="),
        ("ravel(x.T, 'K')", "order="),
        ("linalg.norm(x, 2)", "ord=2"),
        ("linalg.norm(x[0], 1)", "ord=1"),
        ("pad(x, 1, 'edge')", "mode='edge'"),
    ],
)
def test_an_argument_is_refused_and_never_ignored(call, argument):
    with pytest.raises(TypeError, match=f"cannot take {argument}.*t.numpy"):
        run(call, leaf(X))
    assert_close(run(call, mg.tensor(X)), run(call, X))


def char_rnn(Wxh, Whh, Why, bh, hprev):
    xs, hs, ps, loss = {}, {-1: np.copy(hprev)}, {}, 0
    for t, (ix, target) in enumerate([(0, 1), (1, 2), (2, 0)]):
        xs[t] = np.zeros((3, 1))
        xs[t][ix] = 1
        hs[t] = np.tanh(np.dot(Wxh, xs[t]) + np.dot(Whh, hs[t - 1]) + bh)
        y = np.dot(Why, hs[t])
        ps[t] = np.exp(y) / np.sum(np.exp(y))
        loss += -np.log(ps[t][target, 0])
    return loss


def lstm(W, b, Wy, xs):
    h, c, loss = np.zeros((2, 1)), np.zeros_like(b[:2]), 0.0
    for x in xs:
        f, i, o, g = np.split(W.dot(np.vstack((h.copy(), x.reshape(-1, 1)))) + b, 4)
        f, i, o = (1 / (1 + np.exp(-each)) for each in (f, i, o))
        c *= f
        c += i * np.tanh(g)
        h = np.multiply(o, np.tanh(c))
        y = np.dot(Wy, h).ravel()
        e = np.exp(y - np.max(y))
        loss -= np.log(np.clip(e / e.sum(), 1e-9, 1))[1]
    return loss + np.linalg.norm(W)


@pytest.mark.parametrize(
    ("handout", "shapes"),
    [
        (char_rnn, [(2, 3), (2, 2), (3, 2), (2, 1), (2, 1)]),
        (lstm, [(8, 5), (8, 1), (3, 2), (3, 3)]),
    ],
)
def test_a_handout_runs_unchanged(handout, shapes, rng):
    arrays = [rng.normal(size=shape) for shape in shapes]
    assert_close(handout(*map(leaf, arrays)), handout(*arrays))
    assert_first_order(handout, *arrays)
    with mg.no_grad():
        assert_close(handout(*map(leaf, arrays)), handout(*arrays))


def test_a_handouts_adagrad_memory_accumulates():
    memories = [np.zeros_like(leaf(X))]
    for _ in range(2):
        for memory in memories:
            memory += X * X
    assert_close(memories[0], 2 * X * X)


def test_a_step_stays_on_the_graph_without_a_gradient(scan):
    def step(x, h):
        h = np.dot(x, 2) + np.copy(h)
        return h, h

    ys, _ = scan(step, mg.ones(3, 1, 2), mg.zeros(1, 2))
    assert_close(mg.history(ys.sum())[0].input_grads[:, 0, 0], [6, 4, 2])


def test_a_marked_step_stays_on_the_graph_without_a_gradient():
    h = mg.zeros(1)
    for t in range(3):
        with mg.timestep(t):
            h = (mg.tensor([[2.0, 1.0]]) @ np.hstack([h, np.ones(1)])).named("h")
    assert_close(mg.history(h.sum())[0].grads["h"][:, 0], [4, 2, 1])


def test_assigning_into_an_array_says_to_collect_a_list():
    array, h = np.zeros((2, 3)), leaf(X[0])
    with pytest.raises(TypeError, match="in a list"):
        array[0] = h
    with pytest.raises((TypeError, ValueError)) as caught:
        array[0, 1] = h.sum()
    assert "in a list" in str(caught.value.__cause__ or caught.value)  # NumPy wraps it
    assert not array.any()
    array[0, 1], array[0, 2] = h.sum().item(), h.sum().detach()
    assert_close(array[0], [0, 1, 1])


OWNERS = {"mg": mg, "t": mg.ones(2), "F": F, "nn": nn, "nn.init": nn.init}


def test_each_hint_is_for_a_name_that_is_missing():
    for key in HINTS:
        prefix, _, name = key.rpartition(".")
        assert not hasattr(OWNERS[prefix], name)
        with pytest.raises(AttributeError, match=f"no attribute '{name}'. In minigrad, use "):
            getattr(OWNERS[prefix], name)


@pytest.mark.parametrize(
    ("prefix", "name", "message"),
    [
        ("mg", "cat", r"mg\.concatenate"),
        ("t", "unsqueeze", r"t\.expand_dims"),
        ("F", "log_softmax", r"mg\.log_softmax\(x, axis\)"),
        ("nn", "CrossEntropyLoss", r"F\.cross_entropy"),
        ("t", "nonsense", "^'Tensor' object has no attribute 'nonsense'$"),
        ("mg", "nonsense", "^module 'minigrad' has no attribute 'nonsense'$"),
    ],
)
def test_a_missing_name_says_what_to_use(prefix, name, message):
    with pytest.raises(AttributeError, match=message):
        getattr(OWNERS[prefix], name)


@pytest.mark.parametrize("backend", [None, "numpy"])
@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda array, t: array % t, [1, 1]),
        (lambda array, t: array // t, [2, -3]),
        (lambda array, t: array & t, [3, 2]),
        (lambda array, t: array | t, [7, -5]),
    ],
)
def test_an_operator_on_an_array_and_a_tensor_gives_a_tensor(operation, expected, backend):
    result = mg.compile(operation, backend)(np.array([7, -5]), mg.tensor([3, 2]))
    assert isinstance(result, mg.Tensor)
    assert result.numpy().tolist() == expected
