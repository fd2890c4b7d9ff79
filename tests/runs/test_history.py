"""`history` against the formulas of BPTT, in float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.runs.float64 import close, data

T, B, I, H = 5, 2, 3, 4  # noqa: E741


def run_of(layer, x, **options):
    (run,) = mg.history((layer(x, **options)[0] ** 2).sum())
    return run


@pytest.mark.parametrize(
    ("nonlinearity", "slope", "bound"),
    [("tanh", lambda h: 1 - h * h, 1), ("sigmoid", lambda h: h * (1 - h), 0.25)],
)
def test_jacobian_is_the_product_of_the_steps_and_respects_the_bound(nonlinearity, slope, bound):
    layer = nn.RNN(I, H, nonlinearity=nonlinearity).double()
    run, W = run_of(layer, data(T, B, I)), layer.weight_hh_l0.numpy()
    for k, t in itertools.combinations(range(-1, T), 2):
        product = np.eye(H)
        for j in range(k + 1, t + 1):
            product = slope(run.values["h"][j])[:, :, None] * W @ product
        jacobian = run.jacobian(t, "initial" if k < 0 else k)
        close(jacobian, product)
        limit = (bound * np.linalg.norm(W, 2)) ** (t - k)
        assert np.linalg.norm(jacobian, 2, axis=(1, 2)).max() <= limit


def test_the_constant_error_carousel():
    run = run_of(nn.LSTM(I, H).double(), data(T, B, I))
    for t in range(1, T):
        close(run.jacobian(t, t - 1, "c", "c"), run.values["f"][t][:, :, None] * np.eye(H))
    close(run.jacobian(2, 2, "c", "c"), np.broadcast_to(np.eye(H), (B, H, H)))
    assert not run.jacobian(2, 2, "h", "c").any()  # h is held fixed


@pytest.mark.parametrize("w", [0.9, 1.1])
def test_a_linear_rnn_gives_powers_of_its_weight(w):
    layer = nn.RNN(1, 1, nonlinearity="identity").double()
    layer.weight_hh_l0.data = [[w]]
    (run,) = mg.history(layer(data(50, 1, 1))[0][-1].sum())
    close(run.jacobian(-1, "initial"), w**50)
    close(run.initial_grads["h"], w**50)
    close(run.grads["h"].ravel(), w ** np.arange(49, -1, -1))


def test_jacobian_with_padding_matches_finite_differences():
    layer, x, lengths = nn.LSTM(I, H).double(), data(T, 3, I), [5, 2, 0]
    h, c = data(1, 3, H), data(1, 3, H)
    jacobian = run_of(layer, x, state=(h, c), lengths=lengths).jacobian(-1, "initial", "c", "c")
    for unit, nudge in enumerate(1e-6 * np.eye(H)):
        up, down = (layer(x, (h, c + e), lengths)[1][1].numpy()[0] for e in (nudge, -nudge))
        assert_allclose(jacobian[:, :, unit], (up - down) / 2e-6, atol=1e-8)


def test_the_error_terms_of_an_rnn_with_softmax():
    layer, head = nn.RNN(I, H).double(), nn.Linear(H, 6).double()
    x, d = data(T, B, I), np.eye(6)[np.arange(T * B).reshape(T, B) % 6]

    def step(x, h):
        h = layer.cells[0](x, h)
        return head(h).named("v"), h

    logits, _ = mg.scan(step, x, np.zeros((B, H)))
    (run,) = mg.history(F.cross_entropy(logits, d, reduction="sum"))
    y = np.exp(logits.numpy()) / np.exp(logits.numpy()).sum(-1, keepdims=True)
    close(run.grads["v"], y - d)
    delta, h, W = np.zeros((B, H)), run.values["h"], layer.weight_hh_l0.numpy()
    shares = run.contributions(layer.weight_hh_l0)
    for t in reversed(range(T)):
        delta = ((y - d)[t] @ head.weight.numpy() + delta @ W) * (1 - h[t] ** 2)
        close(run.grads["u"][t], delta)
        close(shares[t], delta.T @ h[t - 1] if t else 0)
    close(run.initial_grads["h"], delta @ W)


def test_the_gradient_of_c_is_total():
    layer = nn.LSTM(I, H).double()
    run = run_of(layer, data(T, B, I))
    f, o, c = (run.values[name] for name in "foc")
    later = 0
    for t in reversed(range(T)):
        dc = later + run.grads["h"][t] * o[t] * (1 - np.tanh(c[t]) ** 2)
        close(run.grads["c"][t], dc)
        later = dc * f[t]
    close(run.initial_grads["c"], later)


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_contributions_sum_to_the_gradient_even_after_an_update(kind):
    layer = kind(I, H, 2, bidirectional=True).double()
    loss = (layer(data(T, B, I), lengths=[5, 3])[0] ** 2).sum()
    loss.backward()
    mg.optim.SGD(layer.parameters(), lr=1).step()
    runs = mg.history(loss)
    assert [run.reverse for run in runs] == [False, True, False, True]
    for run, cell in zip(runs, layer.cells):
        for parameter in cell.parameters():
            close(run.contributions(parameter).sum(0), parameter.grad)


def test_each_padded_row_has_the_history_of_its_solo_run():
    layer, x, lengths = nn.LSTM(I, H, bidirectional=True).double(), data(T, 2, I), [2, 5]
    x[2:, 0] = np.nan

    def runs(x, lengths):
        outputs, (_, c) = layer(x, lengths=lengths)
        return mg.history((outputs**2).sum() + (c**2).sum())

    for run, solo in zip(runs(x, lengths), runs(x[:2, :1], None)):
        for name in "hcifgo":
            close(run.values[name][:2, 0], solo.values[name][:, 0])
            close(run.grads[name][:2, 0], solo.grads[name][:, 0])
        assert not run.values["f"][2:, 0].any() and not run.grads["f"][2:, 0].any()
        close(run.values["c"][4, 0], 0 if run.reverse else solo.values["c"][-1, 0])


def test_a_reverse_run_is_indexed_by_position_in_the_input():
    layer = nn.RNN(I, H, bidirectional=True).double()
    outputs, _ = layer(data(T, B, I))
    _, run = mg.history(outputs)
    assert_array_equal(run.values["h"], outputs.numpy()[..., H:])
    slope = 1 - run.values["h"][1] ** 2
    close(run.jacobian(1, 2), slope[:, :, None] * layer.weight_hh_l0_reverse.numpy())


def test_a_hand_written_loop_with_nameless_states_and_a_hoisted_weight():
    W = mg.tensor(data(H, H), requires_grad=True)
    transposed, h, loss, states = W.T, mg.tensor(data(B, H)), 0, []
    for t in range(T):
        with mg.timestep(t):
            h = mg.tanh(h @ transposed)
            loss = loss + h.sum()
        states.append(h.numpy())
    (run,) = mg.history(loss)
    assert run.state_names == ("h",)
    assert_array_equal(run.values["h"], states)
    dh = 0
    for t in reversed(range(T)):
        close(run.grads["h"][t], dh + 1)
        dh = (dh + 1) * (1 - states[t] ** 2) @ W.numpy()
    close(run.initial_grads["h"], dh)
    loss.backward()
    close(run.contributions(W).sum(0), W.grad)
    close(run.jacobian(1, 0), (1 - states[1] ** 2)[:, :, None] * W.numpy())


def test_a_layer_called_one_step_at_a_time_has_the_history_of_one_call():
    layer, x, state, outputs = nn.LSTM(I, H).double(), data(T, B, I), None, []
    for t in range(T):
        with mg.timestep(t):
            output, state = layer(x[t : t + 1], state)
        outputs.append(output)
    (loop,) = mg.history((mg.stack(outputs) ** 2).sum())
    assert loop.state_names == ("h", "c")
    close(loop.grads["c"], run_of(layer, x).grads["c"])


def test_the_last_state_of_a_scan_is_found_without_a_name():
    def step(x, state):
        a, b = state
        b = b + x
        a = a * 2 + b
        return a * 3, (a, b)

    outputs, _ = mg.scan(step, np.ones(3), (np.zeros(()), np.zeros(())), state_names=["a", "b"])
    (run,) = mg.history(outputs.sum())
    assert run.values["b"].tolist() == [1, 2, 3] and run.values["a"].tolist() == [1, 4, 11]
    assert run.grads["a"].tolist() == [21, 9, 3]


def test_a_repeated_name_keeps_both_tensors():
    def step(x, h):
        return (x * 2).named("y") + (x * 3).named("y") + h, h + x

    (run,) = mg.history(mg.scan(step, np.ones(2), np.zeros(()))[0])
    assert run.values["y"].tolist() == [2, 2] and run.values["y (2)"].tolist() == [3, 3]


def test_history_changes_nothing_and_shares_no_memory():
    layer = nn.GRU(I, H)
    outputs, _ = layer(mg.randn(T, B, I))
    loss = outputs.sum()
    (run,) = mg.history(loss)
    before = run.values["h"].copy(), run.initial_grads["h"].copy()
    run.values["h"][:] = run.initial_grads["h"][:] = 0
    (again,) = mg.history(loss)
    assert_array_equal(again.values["h"], before[0])
    assert_array_equal(again.initial_grads["h"], before[1])
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("ask", "error", "words"),
    [
        (lambda run: run.values["q"], KeyError, "it has .*'h'"),
        (lambda run: run.jacobian(1, 3), ValueError, "Exchange"),
        (lambda run: run.jacobian(T, 0), ValueError, "from 0 to 4"),
        (lambda run: run.jacobian(1, "start"), ValueError, '"initial"'),
        (lambda run: run.jacobian(1, 0, of="u"), ValueError, "name states"),
        (lambda run: run.contributions("weight_hh"), TypeError, "parameter itself"),
        (lambda run: run.contributions(nn.Linear(1, 1).weight), ValueError, "do not use weight"),
        (lambda run: mg.history(mg.ones(2).sum()), ValueError, "no time steps"),
        (lambda run: mg.history(nn.RNN(I, H)(data(T, I))), TypeError, "got tuple"),
        (lambda run: mg.history(nn.RNN(I, H)(data(T, I))[0])[0].grads, ValueError, "scalar"),
    ],
)
def test_refusals(ask, error, words):
    with pytest.raises(error, match=words):
        ask(run_of(nn.RNN(I, H), data(T, B, I)))


def test_two_cells_that_tick_at_different_rates_each_keep_their_own_series():
    slow, fast, x = nn.GRUCell(3, 3), nn.GRUCell(3, 3), mg.randn(6, 1, 3)
    h = k = mg.zeros(1, 3)
    hs, ks = [], []
    for t in range(6):
        with mg.timestep(t):
            if t % 2 == 0:
                k = slow(h, k)
                ks.append(k.numpy())
            h = fast(x[t] + k, h)
            hs.append(h.numpy())
    run, other = mg.history(h.sum())
    assert (run.name, run.steps, other.name) == ("GRU A", [0, 2, 4], "GRU B")
    np.testing.assert_array_equal(run.values["h"][::2], ks)
    np.testing.assert_array_equal(other.values["h"], hs)
    assert np.isnan(run.values["h"][1::2]).all() and np.isnan(run.values["z"][1::2]).all()
    assert np.isfinite(other.values["z"]).all()


def test_a_state_that_nothing_reads_is_never_taken_for_another(scan):
    def step(x, s):
        return s[2], (s[0] + x, x * 0 + 1, x * 0)

    ys, last = scan(step, mg.ones(3, 1, requires_grad=True), (mg.zeros(1),) * 3)
    (run,) = mg.history(ys.sum() + sum(last).sum())
    np.testing.assert_array_equal(run.values["state1"].ravel(), [np.nan, np.nan, 1])
    np.testing.assert_array_equal(run.values["state2"].ravel(), [0, 0, 0])


def test_the_last_state_of_an_inner_run_is_found_though_only_its_outputs_are_used(scan):
    def step(row, total):
        ys, _ = mg.scan(lambda x, h: (h + x,) * 2, row, total)
        return ys, ys[-1]

    ys, _ = scan(step, mg.ones(2, 3, requires_grad=True), 0.0)
    _, *inner = mg.history(ys.sum())
    assert [run.values["h"].tolist() for run in inner] == [[1, 2, 3], [4, 5, 6]]


def test_a_layer_that_is_gone_is_not_taken_for_a_later_one():
    y = mg.randn(3, 1, 2)
    for _ in range(20):
        y, _ = nn.RNN(2, 2)(y)  # Python is free to put each at the address of the last.
    assert len({run.name for run in mg.history(y.sum())}) == 20
