"""`contributions(..., by_loss=True)` against the double sum of BPTT, in float64."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.reference import losses, rnn
from tests.runs.float64 import close, data

T, I, H, C = 5, 3, 4, 2  # noqa: E741


def by_layer(p, x, h0, loss_of):
    layer = nn.RNN(I, H).double()
    cell = layer.cells[0]
    cell.weight_ih, cell.weight_hh, cell.bias_ih = p.U, p.W, p.b
    cell.bias_hh.data[:] = 0
    return loss_of(layer(x, h0[None])[0] @ p.V.T + p.c, slice(None))


def by_scan(p, x, h0, loss_of):
    def step(x, h):
        h = mg.tanh(p.U @ x + p.W @ h + p.b)
        return p.V @ h + p.c, h

    return loss_of(mg.scan(step, x, h0)[0], slice(None))


def by_marked_loop(p, x, h0, loss_of):
    h, loss = mg.tensor(h0), 0
    for t in range(T):
        with mg.timestep(t):
            h = mg.tanh(p.U @ x[t] + p.W @ h + p.b)
            loss = loss + loss_of(p.V @ h + p.c, t)
    return loss


@pytest.mark.parametrize("model", [by_layer, by_scan, by_marked_loop])
def test_each_term_is_that_of_the_derivation_by_hand(model):
    p = SimpleNamespace(U=data(H, I), W=data(H, H), b=data(H), V=data(C, H), c=data(C))
    x, h0, d = data(T, I), data(H), np.eye(C)[np.arange(T) % C]
    weights = SimpleNamespace(**{name: nn.Parameter(each) for name, each in vars(p).items()})
    loss = model(weights, x, h0, lambda v, t: F.cross_entropy(v, d[t], reduction="sum"))
    (run,) = mg.history(loss)
    terms = {name: run.contributions(each, by_loss=True) for name, each in vars(weights).items()}

    hand = rnn.forward(p, x, h0, d, losses.softmax_cross_entropy)
    for t, error in enumerate(list(hand.e)):
        hand.e = [error * (step == t) for step in range(T)]
        delta = rnn.by_double_sum(p, hand)
        close(terms["b"][t], delta)
        close(terms["W"][t], np.einsum("ki,kj->kij", delta, hand.h_before))
        close(terms["U"][t], np.einsum("ki,kj->kij", delta, x))
        close(terms["V"][t], np.einsum("ki,kj->kij", hand.e, hand.h))  # on the diagonal alone

    hand = rnn.forward(p, x, h0, d, losses.softmax_cross_entropy)
    band = np.tri(T) - np.tri(T, k=-3)
    close(np.einsum("tk,tki->ki", band, terms["b"]), rnn.truncated_at(p, hand, 2))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_row_is_the_gradient_of_one_steps_loss(kind, on_backend):
    layer, x = on_backend(kind(I, H, bidirectional=True).double()), data(T, 2, I)
    outputs, _ = layer(x, lengths=[5, 3])
    for number, run in enumerate(mg.history((outputs**2).sum())):
        weight = layer.cells[number].weight_hh
        terms = run.contributions(weight, by_loss=True)
        close(terms.sum(0), run.contributions(weight))
        for t in range(T):
            close(terms[t].sum(0), mg.grad((outputs[t] ** 2).sum(), weight)[0].numpy())
            assert not (terms[t, :t] if run.reverse else terms[t, t + 1 :]).any()


def test_a_lower_layer_takes_its_errors_from_the_layer_above():
    embed, layer = nn.Linear(I, I).double(), nn.RNN(I, H, 2).double()
    lower, upper = mg.history((layer(embed(data(T, 1, I)))[0] ** 2).sum())
    cell, slope = layer.cells[0], 1 - lower.values["h"][:, 0] ** 2
    terms = lower.contributions(cell.bias_ih, by_loss=True)
    for t in range(T):
        for k in range(t + 1):
            close(terms[t, k], slope[k] * (upper.input_grads[t, 0] @ lower.jacobian(t, k)[0]))
    close(lower.contributions(embed.bias, by_loss=True), terms @ cell.weight_ih.numpy())


def test_a_loss_on_the_final_state_enters_at_each_rows_last_step(on_backend):
    layer, x = on_backend(nn.LSTM(I, H).double()), data(T, 2, I)

    def terms(x, lengths=None):
        (run,) = mg.history(layer(x, lengths=lengths)[1][1].sum())
        return run.contributions(layer.weight_ih_l0, by_loss=True)

    both = terms(x, [5, 2])
    assert not both[[0, 2, 3]].any()
    close(both[4], terms(x[:, :1])[4])
    close(both[1, :2], terms(x[:2, 1:])[1])


@pytest.mark.parametrize("mark", [contextlib.nullcontext, mg.timestep])
def test_a_fed_back_head(mark):
    cell, head = nn.GRUCell(I, H).double(), nn.Linear(H, I).double()
    y, h, loss, own = data(2, I), None, 0, []
    for t in range(T):
        with mark(t):
            h = cell(y, h)
            y = head(h)
            own.append((y**2).sum())
            loss = loss + own[-1]
    (run,) = mg.history(loss)
    for weight in (cell.weight_hh, head.weight):
        terms = run.contributions(weight, by_loss=True)
        close(terms.sum(0), run.contributions(weight))
        for t in range(T):
            close(terms[t].sum(0), mg.grad(own[t], weight)[0].numpy())


def test_a_discounted_total_in_a_marked_loop_is_outside_the_run():
    w, h, loss = mg.tensor(1.0, "float64", requires_grad=True), mg.zeros(dtype="float64"), 0
    for t in range(T):
        with mg.timestep(t):
            h = mg.relu(0.5 * h + w)
            loss = 0.9 * loss + h
    t, k = np.indices((T, T))
    expected = np.tri(T) * 0.9 ** (T - 1 - t) * 0.5 ** (t - k + 0.0)
    close(mg.history(loss)[0].contributions(w, by_loss=True), expected)


def test_a_linear_recurrence_gives_powers_even_in_a_compiled_function():
    w = mg.tensor(1.0, "float64", requires_grad=True)

    @mg.compile(backend="numpy")
    def loss(x):
        return mg.scan(lambda x, h: (2 * h, 0.5 * h + w * x), x, np.zeros(()))[0].sum()

    (run,) = mg.history(loss(np.ones(40)))
    t, k = np.indices((40, 40))  # Step t puts out the state of the step before.
    close(run.contributions(w, by_loss=True), np.where(k < t, 2 * 0.5 ** (t - 1.0 - k), 0))


@pytest.mark.parametrize(
    ("steps", "size", "words"), [(301, 1, "stops at 300"), (200, 100, "1,525 MB.*1,024 MB")]
)
def test_too_many_terms_are_refused_before_the_graph_is_built(steps, size, words, monkeypatch):
    layer = nn.RNN(1, size).compile("numpy")
    (run,) = mg.history(layer(mg.ones(steps, 1))[0].sum())
    monkeypatch.delattr("minigrad.runs.abridged.Recording")
    with pytest.raises(ValueError, match=words):
        run.contributions(layer.weight_hh_l0, by_loss=True)
