"""The equations of a loss: their text, their numbers, and their truncated sums."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.cases import enough
from tests.reference import losses, rnn
from tests.viz.equations.cells import CELLS
from tests.viz.equations.random_steps import random_cell
from tests.viz.pencil import assert_lines_are_true
from tests.viz.random_models import RandomModel

T, BATCH = 5, 11


def lines(equations):
    return [" ".join(line.split()) for line in str(equations).splitlines()]


def close(got, expected):
    assert_allclose(got, expected, rtol=1e-8, atol=1e-11)


def problem():
    random = np.random.default_rng(1)
    shapes = {"U": (4, 3), "W": (4, 4), "b": (4,), "V": (2, 4), "c": (2,)}
    weights = SimpleNamespace(**{x: random.normal(size=shape) / 2 for x, shape in shapes.items()})
    return weights, random.normal(size=(T, 3)), np.eye(2)[[0, 1, 1, 0, 1]]


def simple_rnn(error, way):
    """The simple RNN, with a squared error after σ or a cross-entropy after softmax."""
    weights, x, d = problem()
    U, W, b, V, c = (mg.tensor(w, requires_grad=True, name=n) for n, w in vars(weights).items())

    def step(x, h):
        h = mg.tanh((U @ x + W @ h + b).named("u"))
        return V @ h + c, h

    def loss_of(v, d):
        if error == "squared":
            return ((mg.sigmoid(v) - d) ** 2).sum() / 2
        return -(d * mg.log(mg.softmax(v, -1))).sum()

    if way != "marked":
        return loss_of(mg.scan(step, x, np.zeros(4), backend=way)[0], d)
    h, loss = np.zeros(4), 0
    for t in range(T):
        with mg.timestep(t):
            v, h = step(x[t], h)
            loss = loss + loss_of(v, d[t])
    return loss


def by_hand(error):
    weights, x, d = problem()
    loss = losses.squared_error if error == "squared" else losses.softmax_cross_entropy
    return weights, rnn.forward(weights, x, np.zeros(4), d, loss)


@pytest.mark.parametrize("way", ["marked", None, "numpy"])
@pytest.mark.parametrize("error", ["squared", "cross-entropy"])
def test_the_simple_rnn_is_the_textbooks(error, way):
    equations, (weights, run) = mg.equations(simple_rnn(error, way)), by_hand(error)
    output_error = ["δy_t = y_t − d_t", "δv_t = δy_t ⊙ y_t ⊙ (1 − y_t)"]
    assert {
        "u_t = U x_t + W h_{t−1} + b",
        "v_t = V h_t + c",
        "L = Σ_t L_t",
        *(output_error if error == "squared" else ["δv_t = y_t − d_t"]),
        "δh_t = Vᵀ δv_t + Wᵀ δu_{t+1}",
        "δu_t = δh_t ⊙ (1 − h_t²)",
        "∂L/∂W = Σ_t δu_t h_{t−1}ᵀ",
        "∂L/∂V = Σ_t δv_t h_tᵀ",
    } <= set(lines(equations))
    values, delta = equations.values, rnn.by_recursion(weights, run)
    for name, expected in [("loss", run.loss), ("h", run.h), ("dv", run.e), ("du", delta)]:
        close(values[name], expected)
    for name in "UWbVc":
        close(values[f"d{name}"], rnn.gradients(weights, run, delta)[name])


@pytest.mark.parametrize("tau", [0, 1, 3, T])
def test_truncated_sums_are_those_derived_by_hand(tau):
    equations = mg.equations(simple_rnn("squared", "marked"), truncate=tau)
    weights, run = by_hand("squared")
    delta = rnn.truncated_at(weights, run, tau)
    close(equations.values["du"], delta)
    for name in "UWbVc":
        close(equations.values[f"d{name}"], rnn.gradients(weights, run, delta)[name])
    window = f"s,…,s−{tau}" if tau else "s"
    assert f"∂L/∂W ≈ Σ_s Σ_{{t={window}}} δ⁽ˢ⁾u_t h_{{t−1}}ᵀ" in lines(equations)
    assert "δ⁽ˢ⁾h_t = ⟦t = s⟧ Vᵀ δv_t + Wᵀ δ⁽ˢ⁾u_{t+1}" in lines(equations)


class Language(nn.Module):
    """Its head shares the embedding's table, and its initial state is learnt."""

    def __init__(self, kind=nn.LSTM, **options):
        self.embed, self.rnn = nn.Embedding(6, 3), kind(3, 3, 2, **options)
        self.head = nn.Linear(6 if options.get("bidirectional") else 3, 6)

    def forward(self, ids, state=None):
        outputs, state = self.rnn(self.embed(ids), state)
        return self.head(outputs), state


def tokens():
    ids = np.random.default_rng(0).integers(6, size=(T + 1, BATCH))
    return ids[:-1], ids[1:]


def test_truncation_is_what_training_does_with_stacked_layers_and_a_tied_table():
    model, (ids, targets) = Language().double(), tokens()
    model.head.weight = model.embed.weight
    values = mg.equations(
        F.cross_entropy(model(ids)[0], targets, reduction="sum"), truncate=2
    ).values
    for logits, span in mg.truncated(model, ids, every=1, depth=3):
        F.cross_entropy(logits, targets[span], reduction="sum").backward()
    close(values["dW"], model.embed.weight.grad)
    close(values["dW_hh_l0"], model.rnn.weight_hh_l0.grad)
    close(values["db_ih_l1"], model.rnn.bias_ih_l1.grad)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_learnt_start_gets_the_errors_that_reach_it(reverse):
    w, start = (
        mg.tensor(x, "float64", requires_grad=True, name=n) for n, x in [("w", 0.5), ("a", 2)]
    )
    ys, _ = mg.scan(lambda x, h: (w * h + x,) * 2, np.arange(4.0), start, reverse=reverse)
    for tau, expected in [(0, 0.5), (1, 0.75), (9, 0.9375)]:  # w + w² + …
        close(mg.equations(ys.sum(), truncate=tau).values["da"], expected)


@enough(options=[{}, {"dropout": 0.5}])
@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, None),
        ({"bidirectional": True}, None),
        ({"dropout": 0.5}, None),
        ({"bidirectional": True}, "numpy"),
        ({"dropout": 0.5}, "native"),
    ],
    indirect=["backend"],
)
def test_a_whole_model_has_the_numbers_of_history_and_its_text_is_true(options, on_backend):
    model, (ids, targets) = on_backend(Language(nn.GRU, **options).double()), tokens()
    loss = F.cross_entropy(model(ids)[0].reshape(-1, 6), targets.reshape(-1))
    equations = mg.equations(loss)
    assert {"e_t = W_embed[x_t]", "δv_t = (y_t − d_t) / 55"} <= set(lines(equations))
    values, run = equations.values, mg.history(loss)[-1]
    layer = "l1_rev" if "bidirectional" in options else "l1"
    for name in "hrzn":
        close(values[f"{name}_{layer}"], run.values[name])
        close(values[f"d{name}_{layer}"], run.grads[name])
    close(values["dW_embed"], mg.grad(loss, model.embed.weight)[0])
    close(values["dW_hh_l0"], mg.grad(loss, model.rnn.weight_hh_l0)[0])
    if not model.rnn._mg_backend:
        assert_lines_are_true(equations, BATCH, classes=6)


def loss_of_a_cell(cell):
    state, total = None, 0
    for x in mg.randn(3, BATCH, cell.input_size, dtype="float64"):
        state = cell(x, state)
        first = state[0] if isinstance(state, tuple) else state
        total = total + (first * mg.randn(*first.shape)).sum()
    return total


@pytest.mark.parametrize("name", CELLS)
def test_each_printed_line_is_true_for_cells_of_many_kinds(name):
    assert_lines_are_true(mg.equations(loss_of_a_cell(CELLS[name]())), BATCH)


@enough(seed=[0, 7, 27])
@pytest.mark.parametrize("seed", [*range(8), 27])
def test_each_printed_line_is_true_for_random_cells(seed):
    assert_lines_are_true(mg.equations(loss_of_a_cell(random_cell(seed))), BATCH)


@enough(seed=[0, 11, 25, 39])
@pytest.mark.parametrize("seed", [*range(10), 11, 25, 39])
def test_random_models_have_the_engines_gradients_or_a_plain_refusal(seed):
    model = RandomModel(seed, lengths=(2, 3, 4))
    try:
        values = mg.equations(model.loss).values
    except ValueError as error:
        assert "cumsum" in str(error) or "lengths=" in str(error)
    else:
        close(values["loss"], model.loss.item())
        x = model.sequences[0]
        rows = [np.abs(x.numpy() - each).sum((1, 2)).argmin() for each in values["x"]]
        close(values["dx"], mg.grad(model.loss, x)[0].numpy()[rows])  # in the order of the steps


def test_an_lstm_with_a_head_fits_on_a_page():
    outputs, _ = nn.LSTM(3, 8)(mg.randn(20, 4, 3))
    equations = mg.equations(F.mse_loss(nn.Linear(8, 2)(outputs[-1]), mg.randn(4, 2)))
    assert "δv_{T−1} = (v_{T−1} − d) / 4" in lines(equations)
    assert any(
        x.startswith("δh_t = ⟦t = T − 1⟧ Wᵀ δv_t + W_hiᵀ δa_{i,t+1}") for x in lines(equations)
    )
    assert len(lines(equations)) <= 58


def test_rows_and_steps_from_one():
    Wx, Wh = (
        mg.randn(n, 4, dtype="float64", requires_grad=True, name=x)
        for x, n in [("W_x", 3), ("W_h", 4)]
    )
    ys, _ = mg.scan(lambda x, h: (mg.tanh(x @ Wx + h @ Wh),) * 2, np.ones((T, 3)), np.zeros(4))
    usual, other = (mg.equations(ys.sum(), **x) for x in ({}, {"rows": True, "start": 1}))
    assert {
        "Forward, for t = 1, …, T",
        "h_0 = 0",
        "h_t = tanh(x_t W_x + h_{t−1} W_h)",
        "∂L/∂W_h = Σ_t h_{t−1}ᵀ δa_{h,t}",
    } <= set(lines(other))
    assert r"\mathrm{tanh}(x_{t}\, W_{x} + h_{t-1}\, W_{h})" in other.latex
    assert "x[t] @ W_x" in other.code and "W_x.T @ x[t]" in usual.code
    for name, value in usual.values.items():
        close(other.values[name], value)


def test_the_code_runs_by_itself_on_other_numbers():
    equations, names = mg.equations(simple_rnn("squared", None)), {}
    exec(equations.code, names)
    weights, x, d = problem()
    weights.W = -weights.W
    run = rnn.forward(weights, 2 * x, np.zeros(4), d, losses.squared_error)
    results = names["bptt"](equations.values | {"W": weights.W, "x": 2 * x})
    close(results["dW"], rnn.gradients(weights, run, rnn.by_recursion(weights, run))["W"])


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda v, d: F.binary_cross_entropy_with_logits(v, d, reduction="sum"),
        lambda v, d: -(d * mg.log(y := mg.sigmoid(v)) + (1 - d) * mg.log(1 - y)).sum(),
        lambda v, d: F.cross_entropy(v, d, reduction="sum"),
        lambda v, d: F.cross_entropy(v, d.argmax(-1), reduction="sum"),
        lambda v, d: -(d * mg.log(mg.exp(v) / mg.exp(v).sum(-1, keepdims=True))).sum(),
    ],
)
def test_however_a_cross_entropy_is_written_its_error_is_y_minus_d(loss_of):
    v = nn.Linear(4, 2)(nn.RNN(3, 4)(mg.randn(T, 3))[0])
    assert "δv_t = y_t − d_t" in lines(mg.equations(loss_of(v, problem()[2])))


def test_the_gradient_of_log_softmax_has_no_quotient():
    v = nn.Linear(4, 2)(nn.RNN(3, 4)(mg.randn(T, 3))[0])
    equations = mg.equations(-(problem()[2] * mg.log_softmax(v, -1)).sum())
    assert "δv_t = δz_t − sum(δz_t) softmax(v_t)" in lines(equations)


def test_targets_that_do_not_sum_to_one_keep_their_sum():
    v = nn.Linear(4, 2)(nn.RNN(3, 4)(mg.randn(T, 3))[0])
    equations = mg.equations(F.cross_entropy(v, 2 * problem()[2], reduction="sum"))
    assert "δv_t = sum(d_t) y_t − d_t" in lines(equations)


def test_latex_writes_a_means_factor_as_one_fraction():
    loss = F.mse_loss(nn.Linear(4, 1)(nn.RNN(3, 4)(mg.randn(T, 3))[0]), mg.randn(T, 1))
    assert r"\delta v_{t} &= \tfrac{2}{5}\, (v_{t} - d_{t})" in mg.equations(loss).latex


def test_a_masked_loss_has_its_mask():
    model, (ids, targets) = Language(nn.RNN).double(), tokens()
    loss = F.cross_entropy(model(ids)[0], targets, mask=ids > 1)
    close(mg.equations(loss).values["dW_head"], mg.grad(loss, model.head.weight)[0])
    assert f"δv_t = m_t (y_t − d_t) / {(ids > 1).sum()}" in lines(mg.equations(loss))


def test_a_joined_vector_heads_and_a_lag_are_written_as_such():
    W, R = (
        mg.randn(*x, dtype="float64", requires_grad=True, name=n)
        for n, x in [("W_f", (6, 9)), ("R", (2, 3, 3))]
    )
    hs, x = [mg.zeros(6, 1, dtype="float64")] * 3, np.random.default_rng(0).normal(size=(6, 3, 1))
    for t in range(6):
        with mg.timestep(t):
            f = mg.sigmoid(W @ np.vstack([hs[-1], x[t]])).named("f")
            hs.append((f * (R @ hs[-3].reshape(2, 3, 1)).reshape(6, 1) + f).named("h"))
    equations = mg.equations(hs[-1].sum())
    assert "f_t = σ(W_f [h_{t−1}; x_t])" in lines(equations)
    assert "concat_k(R[k] h_{t−3}[3k:3k+3])" in str(equations)
    close(equations.values["dR"], mg.grad(hs[-1].sum(), R)[0])


def test_padding_has_equations_but_no_numbers():
    equations = mg.equations(nn.GRU(2, 3)(mg.randn(3, 2, 2), lengths=[3, 1])[0].sum())
    assert "Padding and resets are left out" in str(equations)
    with pytest.raises(ValueError, match="lengths="):
        equations.check(h=np.zeros((3, 2, 3)))


def test_numbers_that_the_printed_formula_cannot_give_are_refused():
    v = (1e4 * nn.Linear(4, 2)(nn.RNN(3, 4)(mg.randn(T, 3))[0])).named("v")
    with pytest.raises(ValueError, match="not finite"):
        mg.equations(F.cross_entropy(v, [0, 1, 0, 1, 0])).check(loss=1)


def run(**options):
    return nn.GRU(2, 3, **options)(mg.randn(3, 2, 2))[0]


@pytest.mark.parametrize(
    ("ask", "error", "words"),
    [
        (lambda: mg.equations(mg.cumsum(run(), 0).sum()), ValueError, "use of cumsum"),
        (lambda: mg.equations(run()), ValueError, r"one float.*\(3, 2, 3\)"),
        (lambda: mg.equations(mg.ones(1)), ValueError, "no graph"),
        (lambda: mg.equations(Language()), TypeError, "pass its loss"),
        (lambda: mg.equations(nn.RNN(1, 1), truncate=2), ValueError, "pass its loss"),
        (lambda: mg.equations(nn.RNN(1, 1)).values, ValueError, "no numbers"),
        (lambda: mg.equations(run().sum(), truncate=-1), ValueError, "0 or more"),
        (lambda: mg.equations(run().sum(), truncate=1.5), ValueError, "0 or more"),
        (lambda: mg.equations(run().sum(), start=2), ValueError, "0 or 1"),
        (lambda: mg.equations(run(bidirectional=True).sum(), truncate=1), ValueError, "direction"),
    ],
)
def test_refusals(ask, error, words):
    with pytest.raises(error, match=words):
        ask()


def test_a_vector_beside_a_matrix_is_no_batch():
    A, C = (mg.randn(n, 3, requires_grad=True, name=name) for n, name in [(3, "A"), (2, "C")])

    def step(y, state):
        m, P = state
        return (y - C @ m).named("v"), (A @ m + P @ C.T @ y, A @ P @ A.T)

    start = mg.ones(3), mg.randn(3, 3)
    loss = (mg.scan(step, mg.randn(T, 2), start, state_names=("m", "P"))[0] ** 2).sum()
    equations = mg.equations(loss)
    assert "v_t = x_t − C m_{t−1}" in lines(equations) and "batch" not in str(equations)
    assert mg.history(loss)[0].jacobian(1, 0, "m", "m") == pytest.approx(A.numpy())


def test_where_sequences_affect_each_other_the_arrays_are_written_whole():
    W = mg.randn(4, 4, requires_grad=True, name="W")
    A, xs = mg.randn(3, 3, name="A"), mg.randn(T, 3, 4)
    ys, _ = mg.scan(lambda x, h: (mg.tanh(x + A @ h @ W),) * 2, xs, mg.zeros(3, 4))
    equations = mg.equations(ys.sum())
    assert "h_t = tanh(x_t + A h_{t−1} W)" in lines(equations) and "batch" not in str(equations)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda h: mg.clip(h, -0.5, 0.5).sum(),
        lambda h: F.huber_loss(h, np.arange(T)[:, None] / 50, delta=0.5),
        lambda h: mg.leaky_relu(h).sum(),
        lambda h: mg.elu(h).sum(),
    ],
)
def test_a_formula_does_not_depend_on_the_branch_that_the_numbers_took(loss_of):
    rnn = nn.RNN(1, 1, bias=False)
    rnn.weight_ih_l0.data[...], rnn.weight_hh_l0.data[...] = 1, 0.1
    inputs = np.linspace(0.1, 0.2, T)[:, None]
    assert len({str(mg.equations(loss_of(rnn(k * inputs)[0]))) for k in (-20, 1, 20)}) == 1


def test_a_comparison_outside_the_steps_is_never_taken_for_a_constant():
    h = nn.RNN(3, 4)(mg.randn(T, 3))[0]
    text = str(mg.equations(mg.where(h > 9, 0, h).sum()))
    assert "Worked out from the model's own values, with no gradient: m" in text


def test_a_gradient_inside_a_step_has_no_input_of_its_own():
    w = mg.randn(2, requires_grad=True, name="w")

    def step(x, h):
        (g,) = mg.grad(mg.sin(w * h).sum(), h, create_graph=True)
        return (h - g.named("g") + x,) * 2

    equations = mg.equations(mg.scan(step, mg.randn(T, 2), mg.ones(2))[0].sum())
    assert {"g_t = cos(w ⊙ h_{t−1}) ⊙ w", "Given: x_t."} <= set(lines(equations))


def test_a_sum_over_some_of_the_steps_says_which():
    cell, head, x, h, y = nn.RNNCell(2, 5), nn.Linear(5, 2), mg.randn(4, 1, 2), None, None
    for t in range(4):
        y = head(h := cell(y if t % 2 else x[t], h))
    (line,) = [each for each in lines(mg.equations(y.sum())) if each.startswith("∂L/∂W_ih")]
    assert line.endswith("Σ_{t=0,2} δw_{1,t} x_tᵀ")
