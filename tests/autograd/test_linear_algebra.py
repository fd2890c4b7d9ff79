"""Linear algebra, rounding, sorting, two activations and the constructors, and what they allow."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.autograd.checking import assert_close, assert_second_order, leaf
from tests.cases import in_c_too
from tests.compiler.comparing import assert_same_scan, program_of, variable

# Each is written with NumPy's spelling, which reaches minigrad's operation on tensors.
AS_IN_NUMPY = {
    "diag of a vector": lambda x: np.diag(x[0]),
    "diag above": lambda x: np.diag(x[0], 2),
    "diag below": lambda x: np.diag(x[0], k=-1),
    "diag of a matrix": lambda x: np.diag(x, 2),
    "diag of a tall matrix": lambda x: np.diag(x.T, -1),
    "trace": lambda x: np.trace(x),
    "trace of a stack": lambda x: np.trace(x.reshape(2, 3, 2), -1, axis1=-1, axis2=0),
    "tensordot": lambda x: np.tensordot(x, x),
    "tensordot of none": lambda x: np.tensordot(x[0], x, 0),
    "tensordot of one": lambda x: np.tensordot(x.reshape(2, 2, 3), x, 1),
    "tensordot of lists": lambda x: np.tensordot(x.reshape(3, 2, 2), x[:2, :3], ([-1, 0], [0, 1])),
    "argmin": lambda x: x * np.argmin(x, 1, keepdims=True) + np.argmin(x),
}
ACTIVATIONS = {"leaky_relu": lambda x: mg.leaky_relu(x, 0.2), "elu": lambda x: mg.elu(x, 0.5)}
LOSSES = {
    "l1_loss": lambda x: F.l1_loss(x, x[::-1] * 0.5, mask=np.array([True, False, True])),
    "huber_loss": lambda x: F.huber_loss(x, x[::-1] * 0.5, delta=0.7, reduction="none"),
}
COMPOSED = AS_IN_NUMPY | ACTIVATIONS | LOSSES


@pytest.mark.parametrize("name", COMPOSED)
def test_values_and_second_derivatives(name, rng):
    x = rng.normal(size=(3, 4))
    if name in AS_IN_NUMPY:
        assert_close(COMPOSED[name](leaf(x)), COMPOSED[name](x))
    assert COMPOSED[name](leaf(x, np.float32)).dtype == np.float32
    assert_second_order(COMPOSED[name], x)


def test_they_all_compile(compiled, rng):
    def step(x, h):
        ys = tuple(function(x + h) for function in COMPOSED.values())
        return ys, mg.sin(h + sum(y.mean() for y in ys))

    assert_same_scan(step, variable(rng, 3, 3, 4), variable(rng, 3, 4), compiled)


def test_they_can_all_be_drawn(rng):
    x = leaf(rng.normal(size=(3, 4)))
    a = x[:, :3]
    more = {"solve": mg.solve(a, x), "slogdet": mg.slogdet(a).logabsdet}
    results = {name.split()[0]: function(x) for name, function in COMPOSED.items()} | more
    del results["argmin"]  # Outside a step, a picture ends at a decision.
    source = str(mg.draw(sum(each.sum() for each in results.values()), view="ops").digraph)
    written_out = {"tensordot", "l1_loss", "huber_loss"}  # as the sums that they are
    assert [name for name in results.keys() - written_out if name not in source] == []
    assert "abs(" in source


@pytest.mark.parametrize("name", ["leaky_relu", "elu", "l1_loss", "huber_loss"])
def test_against_pytorch_at_kinks_and_far_out(name, torch):
    values = [-1000, -1, -0.3, 0, 0.3, 1, 1000]
    found = []
    for x, library, grad in [
        (leaf(values), F if "loss" in name else mg, mg.grad),
        (
            torch.tensor(values, dtype=float).requires_grad_(),
            torch.nn.functional,
            torch.autograd.grad,
        ),
    ]:
        y = getattr(library, name)(*[x, x.detach() * 0][: 1 + ("loss" in name)])
        found.append([y.detach().numpy(), grad(y.sum(), x)[0].numpy()])
    for ours, theirs in zip(*found):
        assert_close(ours, theirs)


def test_huber_loss_is_curved_at_no_error_and_masks_nan():
    x = leaf([0, np.nan])
    loss = F.huber_loss(x, np.zeros(2), mask=[True, False])
    assert_close(mg.jacobian(mg.grad(loss, x, create_graph=True)[0], x)[0], [[1, 0], [0, 0]])


@in_c_too()
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_rounding_down_and_argmin_at_the_edges(dtype, scan):
    floats = [1, 0.1, -0.0, np.inf, -np.inf, np.nan, -7, 2.5]
    values = np.array([-128, -1, 0, 127, 7, -7, 2] if dtype == "int8" else floats, dtype)

    def step(a, b):
        return (a[:, None] // b, mg.floor(b), b.argmin()), b

    with np.errstate(all="ignore"):
        found = scan(step, values[None], values)[0]
        expected = values[:, None] // values, np.floor(values), values.argmin()
    for got, right in zip(found, expected):
        np.testing.assert_array_equal(got.numpy()[0], right, strict=True)


def kalman_likelihood(library, scan, A, log_noise, ys):
    """The log-likelihood of a linear Gaussian system that is seen whole, up to a constant."""
    noise = library.diag(library.exp(log_noise))

    def step(y, state):
        mean, P = A @ state[0], A @ state[1] @ A.T + noise
        S, error = P + 0.5 * noise, y - mean
        gain = library.linalg.solve(S, P).T
        term = error @ library.linalg.solve(S, error) + library.linalg.slogdet(S).logabsdet
        return -term / 2, (mean + gain @ error, P - gain @ P)

    return scan(step, ys, (ys[0] * 0, noise))[0].sum()


def cayley_rnn(library, scan, A, log_noise, xs):
    """An RNN whose weight is orthogonal for any A."""
    one = library.diag(log_noise * 0 + 1)
    W = library.linalg.solve(one + A - A.T, one - A + A.T)
    return scan(lambda x, h: (library.tanh(h @ W + x),) * 2, xs, log_noise)[0].sum()


@pytest.mark.parametrize("backend", [None, "numpy", "auto"])
@pytest.mark.parametrize("model", [kalman_likelihood, cayley_rnn])
def test_two_models_are_pytorchs(model, backend, torch, rng):
    def loop(step, xs, state):
        ys = []
        for x in xs:
            y, state = step(x, state)
            ys.append(y)
        return torch.stack(ys), state

    def ours(*inputs):
        return model(np, mg.scan, *inputs)

    arrays = [rng.normal(size=shape) / 2 for shape in [(3, 3), (3,), (6, 3)]]
    inputs, theirs = [*map(leaf, arrays)], [torch.tensor(x, requires_grad=True) for x in arrays]
    loss = (mg.compile(ours, backend) if backend else ours)(*inputs)
    expected = model(torch, loop, *theirs)
    assert_close(loss, expected.item())
    slopes = torch.autograd.grad(expected, theirs, create_graph=True)
    for got, right in zip(mg.grad(loss, inputs), slopes):
        assert_close(got, right.detach().numpy())
    curvature = mg.grad(mg.grad(loss, inputs[0], create_graph=True)[0].sum(), inputs[0])[0]
    assert_close(curvature, torch.autograd.grad(slopes[0].sum(), theirs[0])[0].numpy())


def test_outside_a_step_solve_leaves_the_rest_to_c(c_compiler, rng):
    head, a = nn.Linear(3, 3).double(), variable(rng, 5, 3, 3)

    def function(a):
        return mg.tanh(head(mg.solve(a, a * a)[:, 0])) * mg.slogdet(a)[1][:, None]

    result = mg.compile(function, "native")(a)
    assert_close(result, function(a))
    assert {each.backend for each in mg.compiler.programs(result)} == {"native"}


def test_inside_a_step_it_runs_on_numpy_and_says_so(c_compiler):
    ys, _ = mg.scan(lambda a, h: (h, mg.solve(a, h)), mg.eye(2)[None], mg.ones(2), backend="auto")
    assert program_of(ys).backend == "numpy" and "solve" in program_of(ys).reason


@in_c_too()
@pytest.mark.parametrize("backend", [None, "auto"])
def test_a_singular_matrix_is_an_error(backend):
    matrices = mg.tensor([np.eye(2), np.ones((2, 2))], requires_grad=True)
    with pytest.raises(np.linalg.LinAlgError, match=r"singular.*mg\.eye"):
        mg.scan(lambda a, h: (h, mg.solve(a, h)), matrices, np.ones(2), backend=backend)
    (sign, logs), _ = mg.scan(lambda a, h: (mg.slogdet(a), h), matrices, 0.0, backend=backend)
    assert (sign.numpy().tolist(), logs.numpy().tolist()) == ([1, 0], [0, -np.inf])
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        logs.sum().backward()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mg.solve(mg.ones(2, 3), mg.ones(2)), "square"),
        (lambda: mg.solve(mg.ones(5, 2, 2), mg.ones(5, 2)), "batch of vectors"),
        (lambda: mg.solve(mg.eye(2), mg.ones(3)), "as many rows"),
        (lambda: mg.slogdet(mg.ones(2)), "square"),
        (lambda: mg.diag(mg.ones(2, 2, 2)), "For a batch"),
        (lambda: mg.trace(mg.ones(2)), "out of bounds"),
        (lambda: mg.tensordot(mg.ones(2, 1), mg.ones(3, 2), 1), "equally long"),
        (lambda: F.huber_loss(mg.ones(2), mg.ones(2), delta=0), "above 0"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize(
    ("name", "arguments", "dtype"),
    [
        ("eye", (2, 3, 1), "float32"),
        ("arange", (3,), "int64"),
        ("arange", (1, 2, 0.1), "float32"),
        ("linspace", (0, 1, 4, False), "float32"),
        ("full", ((2, 3), 0.1), "float32"),
        ("full", (2, 7), "int64"),
    ],
)
def test_constructors_are_numpys_in_float32(name, arguments, dtype):
    expected = getattr(np, name)(*arguments)
    made = getattr(mg, name)(*arguments)
    np.testing.assert_array_equal(made.numpy(), expected.astype(dtype), strict=True)
    made = getattr(mg, name)(*arguments, dtype="float64", requires_grad=True, name="w")
    np.testing.assert_array_equal(made.numpy(), expected.astype(float), strict=True)
    assert made.requires_grad and made.name == "w"
