"""Steps that differentiate: test-time training, Hamiltonian dynamics, an extended Kalman filter."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.autograd import passive
from tests.cases import in_c_too
from tests.compiler.comparing import Runs, assert_same_scan, program_of, variable, warm


class Learner(nn.Cell):
    """Its state is the weight of a small model, which takes a step of descent on each input."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.key = nn.Linear(input_size, hidden_size)

    def initial_state(self, batch_size):
        return mg.zeros(batch_size, self.hidden_size, self.hidden_size)

    def forward(self, x, W):
        with mg.enable_grad():
            loss = ((mg.tanh(self.key(x)[:, None] @ W)[:, 0] - x) ** 2).sum()
            (slope,) = mg.grad(loss, W, create_graph=True)
        return W - 0.1 * slope

    def step_output(self, x, W):
        return (x[:, None] @ W)[:, 0]


def learner_in_pytorch(torch, xs, weight, bias):
    W, ys = torch.zeros(xs.shape[1], 3, 3, dtype=xs.dtype, requires_grad=True), []
    for x in xs:
        loss = (((x @ weight.T + bias)[:, None] @ W).tanh()[:, 0] - x).square().sum()
        W = W - 0.1 * torch.autograd.grad(loss, W, create_graph=True)[0]
        ys.append((x[:, None] @ W)[:, 0])
    return torch.stack(ys)


def test_a_layer_that_learns_as_it_reads_is_pytorchs(backend, on_backend, torch, rng):
    layer, x = on_backend(nn.Recurrent(Learner, 3, 3).double()), variable(rng, 6, 2, 3)
    ours = [x, *layer.parameters()]
    theirs = [torch.tensor(each.numpy(), requires_grad=True) for each in ours]
    outputs, expected = layer(x)[0], learner_in_pytorch(torch, *theirs)
    assert backend is None or program_of(outputs).backend == backend
    np.testing.assert_allclose(outputs.numpy(), expected.detach(), 1e-10)
    for order in (1, 2):
        found = mg.grad((outputs**2).sum(), ours, create_graph=order == 1)
        wanted = torch.autograd.grad(expected.square().sum(), theirs, create_graph=True)
        for got, right in zip(found, wanted):
            np.testing.assert_allclose(got.numpy(), right.detach(), 1e-9)
        outputs, expected = found[0] + outputs, wanted[0] + expected

    expected = learner_in_pytorch(torch, *theirs).detach()
    with mg.no_grad():
        outputs, state = layer(x)
        alone = layer.cells[0](x[1], layer.cells[0](x[0]))
    assert not (outputs.requires_grad or state.requires_grad)
    np.testing.assert_allclose(outputs.numpy(), expected, 1e-10)
    np.testing.assert_allclose((x[1, :, None] @ alone)[:, 0].numpy(), expected[1], 1e-10)


def test_a_whole_update_with_lengths_is_traced_once(rng):
    x, runs = rng.normal(size=(6, 2, 3)), Runs()

    def train(wrap):
        mg.manual_seed(0)
        layer = nn.Recurrent(Learner, 3, 3).double()
        optimizer = optim.SGD(layer.parameters(), 0.1)

        @wrap
        def update(x, lengths):
            runs()
            loss = F.mse_loss(layer(x, lengths=lengths)[0], x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        return [update(x, np.array([6, length])) for length in range(1, 6)]

    losses = train(mg.compile(backend="numpy"))
    assert runs.count <= 2
    np.testing.assert_allclose(losses, train(lambda function: function), 1e-10)


def hamiltonian(x, h, w):
    energy = mg.softplus(h @ w).sum() + (h[:, :2] * h[:, 2:]).mean()
    (slope,) = mg.grad(energy, h, create_graph=True)
    return x + h + 0.1 * mg.concatenate([slope[:, 2:], -slope[:, :2]], 1)


def first_order(x, h, w):
    return mg.tanh(h @ w + mg.grad(mg.sin(h * x).sum(), x)[0])


def by_a_copy_of_a_weight(x, h, w):
    copy = +w
    loss = F.cross_entropy(h @ copy, x.argmax(1))
    return mg.tanh(h @ (w - mg.grad(loss, copy, create_graph=True)[0]))


def along_a_tangent(x, h, w):
    return mg.jvp(mg.tanh(h @ w), h, x, create_graph=True)


def linearised(x, h, w):
    (jacobian,) = mg.jacobian(mg.tanh(h @ w).sum(0), h, create_graph=True)
    return mg.tanh(x + jacobian.sum(0))


@in_c_too(update=[linearised])
@pytest.mark.parametrize(
    "update", [hamiltonian, first_order, by_a_copy_of_a_weight, along_a_tangent, linearised]
)
def test_a_step_that_differentiates_is_compiled(update, compiled, rng):
    w = variable(rng, 4, 4)
    for batch in (2, 3) if compiled == "numpy" else (2,):
        xs, h = variable(rng, 4, batch, 4), mg.randn(batch, 4, dtype="float64")
        assert_same_scan(lambda x, h: (h, update(x, h, w)), xs, h, compiled, [w])


@pytest.mark.parametrize("update", [along_a_tangent, linearised])
def test_so_is_a_function_that_trains_it(update, rng):
    w, xs = variable(rng, 4, 4), rng.normal(size=(3, 2, 4))

    def train(xs):
        w.grad = None
        mg.scan(lambda x, h: (h, update(x, h, w)), xs, xs[0])[1].sum().backward()

    train(xs)
    expected = w.grad
    warm(mg.compile(train, "numpy"), xs)
    np.testing.assert_allclose(w.grad, expected, 1e-10)


def test_a_new_batch_size_builds_nothing_and_a_new_slice_is_not_mistaken(rng):
    def run(batch, part):
        def step(x, h):
            return mg.grad(h[:, part].sum(), h)[0], h + x

        return mg.scan(step, mg.ones(2, batch, 4), mg.ones(batch, 4), backend="numpy")[0]

    first, larger, other = run(2, slice(2)), run(3, slice(2)), run(2, slice(2, 4))
    assert program_of(first) is program_of(larger)
    np.testing.assert_array_equal(larger.numpy()[1, 2], [1, 1, 0, 0])
    np.testing.assert_array_equal(other.numpy()[1, 1], [0, 0, 1, 1])


def test_a_step_under_no_grad_is_told_of_enable_grad(scan):
    with mg.no_grad(), pytest.raises(RuntimeError, match="under enable_grad"):
        scan(lambda x, h: (h, mg.grad(h * h, h)[0]), mg.ones(2), 1.0)


def test_a_frozen_graph_that_was_cut_gives_no_wrong_gradient(monkeypatch):
    monkeypatch.setattr(passive, "MAX_BYTES", 10_000)

    def step(x, h):
        return h, mg.grad(sum(h * power for power in range(50)), h)[0]

    with pytest.raises(RuntimeError, match="was cut"):
        mg.scan(step, mg.ones(2), 1.0)
