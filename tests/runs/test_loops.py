"""However a loop is written, its history has the numbers that a layer gives."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from tests.cases import enough
from tests.runs.float64 import close, data

T, B, I, H = 5, 2, 3, 4  # noqa: E741
MARKINGS = [contextlib.nullcontext, mg.timestep]


def history_of(outputs):
    return mg.history((outputs**3).sum())


def assert_alike(run, expected, weights, fix=lambda array: array):
    """`fix` turns one of the run's arrays into the layer's layout."""
    assert (run.steps, run.reverse) == (expected.steps, expected.reverse)
    assert set(run.state_names) == set(expected.state_names)
    first, last = (-1, 0) if run.reverse else (0, -1)
    for name in expected.state_names:
        for arrays in ("values", "grads", "future_grads", "initial_grads"):
            close(fix(getattr(run, arrays)[name]), getattr(expected, arrays)[name])
        for wrt in expected.state_names:
            for t, k in [(last, first), (2, 2), (first, "initial"), (last, "initial")]:
                close(run.jacobian(t, k, name, wrt), expected.jacobian(t, k, name, wrt))
    close(fix(run.inputs), expected.inputs)
    close(fix(run.input_grads), expected.input_grads)
    for weight in weights:
        close(run.contributions(weight), expected.contributions(weight))


def test_future_and_input_gradients_follow_the_formulas(on_backend):
    layer, x = on_backend(nn.RNN(I, H, bidirectional=True).double()), data(T, B, I)
    for run, cell in zip(history_of(layer(x)[0]), layer.cells):
        delta, future = run.grads["u"], run.future_grads["h"]
        back, earlier, later = delta @ cell.weight_hh.numpy(), slice(-1), slice(1, None)
        close(future[later if run.reverse else earlier], back[earlier if run.reverse else later])
        assert not future[0 if run.reverse else -1].any()
        close(run.grads["h"], future + 3 * run.values["h"] ** 2)
        assert_array_equal(run.inputs, x)
        close(run.input_grads, delta @ cell.weight_ih.numpy())


def test_the_last_state_gets_nothing_from_the_future_though_the_loss_reads_it():
    _, h = nn.GRU(I, H)(data(T, B, I))
    (run,) = mg.history(h.sum())
    assert run.grads["h"][-1].all() and not run.future_grads["h"][-1].any()


def test_inputs_are_arranged_as_xs_is_and_padding_is_zero(scan):
    def step(x, h):
        (a, ids), _ = x
        return (h * a + ids,) * 2

    a, ids = np.full((3, 2), 2.0), np.arange(6).reshape(3, 2)
    ys, _ = scan(step, ((a, ids), a), mg.tensor(np.ones(2), requires_grad=True), lengths=[3, 1])
    (run,) = mg.history(ys[:, 0].sum() + ys[0, 1])
    (got, got_ids), unread = run.inputs
    assert got.tolist() == [[2, 2], [2, 0], [2, 0]] and got_ids.tolist() == [[0, 1], [2, 0], [4, 0]]
    assert run.input_grads[0][0].tolist() == [[7, 1], [6, 0], [6, 0]]
    assert unread is None and not run.input_grads[0][1].any()


@pytest.mark.parametrize("mark", MARKINGS)
@pytest.mark.parametrize(("kind", "batched"), [(nn.RNN, False), (nn.LSTM, True), (nn.GRU, False)])
def test_stacked_cells_in_one_loop(kind, batched, mark):
    layer, x = kind(I, H, 2).double(), data(T, B, I) if batched else data(T, I)
    states, outputs = [None, None], []
    for t, h in enumerate(x):
        with mark(t):
            for number, cell in enumerate(layer.cells):
                states[number] = cell(h, states[number])
                h = states[number][0] if kind is nn.LSTM else states[number]
            outputs.append(h)
    runs = history_of(mg.stack(outputs))
    assert len({run.name for run in runs}) == 2
    for run, expected, cell in zip(runs, history_of(layer(x)[0]), layer.cells, strict=True):
        assert list(run.values) == list(expected.values)
        assert_alike(run, expected, cell.parameters())


@enough(backend=["numpy"])
@pytest.mark.parametrize(("size", "mark"), [(1, mg.timestep), *((n, MARKINGS[0]) for n in (1, 2))])
def test_a_layer_called_for_each_token_or_chunk(size, mark, on_backend):
    layer, x = on_backend(nn.LSTM(I, H, 2, batch_first=True).double()), data(B, T, I)
    state, outputs = None, []
    for t in range(0, T, size):
        with mark(t):
            output, state = layer(x[:, t : t + size], state)
        outputs.append(output)
    runs = history_of(mg.concatenate(outputs, 1))
    for run, expected, cell in zip(runs, history_of(layer(x)[0]), layer.cells, strict=True):
        assert_alike(run, expected, cell.parameters())


def test_chunks_with_padding():
    layer, x = nn.GRU(I, H).double(), data(T, B, I)
    first, state = layer(x[:2])
    (run,) = history_of(mg.concatenate([first, layer(x[2:], state, lengths=[3, 1])[0]]))
    assert run.lengths.tolist() == [5, 3]
    assert_alike(run, history_of(layer(x, lengths=[5, 3])[0])[0], layer.parameters())


@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows", [1, B])
def test_an_lstm_on_bare_tensors(rows, reverse, columns):
    layer, x = nn.LSTM(I, H, bias=False, bidirectional=True).double(), data(T, rows, I)
    U, W = layer.cells[reverse].parameters()
    h = c = mg.tensor(np.zeros((H, rows) if columns else (rows, H)))  # one tensor for both
    outputs = {}
    for t in range(T)[:: -1 if reverse else 1]:
        with mg.timestep(t):
            u = U @ x[t].T + W @ h if columns else x[t] @ U.T + h @ W.T
            i, f, g, o = mg.split(u, 4, 0 if columns else 1)
            c = (mg.sigmoid(f) * c + mg.sigmoid(i) * mg.tanh(g)).named("c")
            outputs[t] = h = (mg.sigmoid(o) * mg.tanh(c)).named("h")
    (run,) = history_of(mg.stack(list(outputs.values())))
    expected = history_of(layer(x)[0])[reverse]
    assert_alike(run, expected, [U, W], lambda x: x.swapaxes(-1, -2) if columns else x)


@pytest.mark.parametrize("mark", MARKINGS)
def test_the_jacobian_of_a_decoder_takes_the_path_through_its_attention(mark):
    cell, memory = nn.GRUCell(H, H).double(), mg.tensor(data(3, B, H), requires_grad=True)

    def decode(h, steps):
        for t in range(steps):
            with mark(t):
                a = mg.softmax((memory * h).sum(-1), 0).named("a")
                h = cell((a[..., None] * memory).sum(0), h)
        return h

    (run,) = mg.history(decode(mg.tensor(data(B, H)), T).sum())
    assert run.state_names == ("h",) and ("a" in run.values) == (mark is mg.timestep)
    for unit, nudge in enumerate(1e-6 * np.eye(H)):
        up, down = (decode(mg.tensor(run.values["h"][1] + e), 3).numpy() for e in (nudge, -nudge))
        assert_allclose(run.jacobian(4, 1)[:, :, unit], (up - down) / 2e-6, atol=1e-8)


@pytest.mark.parametrize(
    "change", [lambda h: h * 1, lambda h: mg.flip(h, 0), lambda h: h[[0, 0]], mg.detach]
)
def test_a_state_that_was_changed_between_calls_starts_a_new_run(change):
    cell, h, total = nn.GRUCell(I, H), None, 0
    for t, x in enumerate(data(T, B, I)):
        h = cell(x, change(h) if t == 2 else h)
        total = total + h.sum()
    assert [len(run.steps) for run in mg.history(total)] == [2, 3]


def test_other_cells_and_branches_have_runs_of_their_own():
    h = None
    for x in data(3, B, I):
        h = nn.GRUCell(I, H)(x, h)  # each is freed, so the next may have its address
    with pytest.raises(ValueError, match="no time steps"):
        mg.history(h.sum())
    cell, x = nn.GRUCell(I, H), data(B, I)
    trunk = cell(x, cell(x))
    tips = [cell(x, cell(x, trunk)) for _ in range(2)]
    assert [len(run.steps) for run in mg.history(sum(tips).sum())] == [4, 2]


def test_marks_count_on_past_a_cut():
    cell, h, total = nn.GRUCell(I, H), None, 0
    for t, x in enumerate(data(T, B, I)):
        with mg.timestep(t):
            h = cell(x, mg.detach(h) if t == 2 else h)
            total = total + h.sum()
    (run,) = mg.history(total)
    assert run.future_grads["h"].any((1, 2)).tolist() == [True, False, True, True, False]
    assert not run.jacobian(3, 1).any()


def test_a_call_changes_no_gradient_of_the_tensors_that_it_gives():
    h, c = nn.LSTMCell(I, H).double()(data(B, I))
    (grad,) = mg.grad(h.sum(), c)
    close(grad.numpy(), h.numpy() / np.tanh(c.numpy()) * (1 - np.tanh(c.numpy()) ** 2))


@pytest.mark.parametrize(
    "add",
    [
        lambda total, h: total + h.sum(),
        lambda total, h: total - mg.log(mg.sigmoid(h)).sum(1),
        lambda total, h: 0.9 * total + (h * h).mean(),
        lambda total, h: (total + h).named("total") / 2,
    ],
)
def test_a_running_loss_is_not_a_state(add):
    h, total = mg.tensor(data(B, H), requires_grad=True), 0
    for t in range(T):
        with mg.timestep(t):
            h = mg.tanh(h)
            total = add(total, h)
    assert mg.history(total.sum())[0].state_names == ("h",)


def test_a_leaky_sum_alone_is_a_state_and_plain_numbers_are_inputs():
    h = mg.tensor(0.0, requires_grad=True)
    for t, x in enumerate([1.0, 2.0, -1.0]):
        with mg.timestep(t):
            h = 0.5 * h + x
    (run,) = mg.history(h)
    assert run.values["h"].tolist() == [1, 2.5, 0.25]
    assert run.inputs.tolist() == [1, 2, -1] and run.input_grads.tolist() == [0.25, 0.5, 1]


def test_jacobian_refuses_rows_that_affect_each_other():
    _, h = mg.scan(lambda x, h: (h, h - h.mean(0) + x), data(T, 3, H), mg.tensor(data(3, H)))
    with pytest.raises(ValueError, match="affect each other"):
        mg.history((h**2).sum())[0].jacobian(2, 1)


@pytest.mark.parametrize("shape", [(), (1,)], ids=["vectors", "columns"])
def test_numpy_arrays_that_several_gates_read_are_one_input_and_one_initial_state(shape):
    layer, x = nn.LSTM(I, H, bias=False).double(), data(T, I, *shape)
    Us, Ws = (mg.split(each, 4) for each in layer.parameters())
    h = c = np.zeros((H, *shape))
    outputs = []
    for t in range(T):
        with mg.timestep(t):
            i, f, g, o = (U @ x[t] + W @ h for U, W in zip(Us, Ws))
            c = (mg.sigmoid(f) * c + mg.sigmoid(i) * mg.tanh(g)).named("c")
            outputs.append(h := (mg.sigmoid(o) * mg.tanh(c)).named("h"))
    (run,), (expected,) = history_of(mg.stack(outputs)), history_of(layer(x.reshape(T, I))[0])
    close(run.inputs, x)
    close(run.input_grads.ravel(), expected.input_grads.ravel())
    for name in "hc":
        close(run.initial_grads[name].ravel(), expected.initial_grads[name].ravel())
        got, wanted = (each.jacobian(2, "initial", wrt=name) for each in (run, expected))
        close(got.ravel(), wanted.ravel())
    source = mg.draw(mg.stack(outputs).sum()).digraph.source
    assert source.count(">x<SUB>") == T and "x′" not in source


def test_an_initial_state_that_the_graph_does_not_show_is_refused():
    W, h = mg.tensor(data(H, H), requires_grad=True), data(B, H)
    for t, x in enumerate(data(T, B, H)):
        with mg.timestep(t):
            h = 0.5 * h + mg.tanh(h @ W + x)  # NumPy works out the first 0.5 * h
    (run,) = history_of(h)
    assert not run.initial_grads and run.inputs.shape == (T, B, H)
    with pytest.raises(ValueError, match="Start from a tensor"):
        run.jacobian(1, "initial")


@pytest.mark.parametrize("way", ["plain", "marked", "layer"])
def test_work_around_a_cell_has_its_share_at_each_step(way):
    layer, before, x = nn.GRU(H, H).double(), nn.Linear(I, H).double(), data(T, B, I)
    if way == "layer":
        e = before(x)
        loss = ((layer(e)[0] + e) ** 2).sum()
    else:
        h, loss = None, 0
        for t in range(T):
            with MARKINGS[way == "marked"](t):
                e = before(x[t])
                h = layer.cells[0](e, h)
                loss = loss + ((h + e) ** 2).sum()
    (run,) = mg.history(loss)
    by_e = run.input_grads + 2 * (run.values["h"] + run.inputs)
    close(run.contributions(before.weight), by_e.swapaxes(1, 2) @ x)
    close(run.contributions(before.bias), by_e.sum(1))
