"""`check` passes right homework, and leads a student to each of the usual slips."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn

T = 4
RANDOM = np.random.default_rng(2)
U, W, V, X, D = (RANDOM.normal(size=each) / 2 for each in [(3, 2), (3, 3), (2, 3), (T, 2), (T, 2)])


def equations(dtype="float64", **options):
    weights = zip("UWV", (U, W, V))
    u, w, v = (mg.tensor(value, dtype, requires_grad=True, name=name) for name, value in weights)
    h, loss = np.zeros(3), 0
    for t in range(T):
        with mg.timestep(t):
            h = mg.tanh((u @ X[t] + w @ h).named("u"))
            loss = loss + (((v @ h).named("y") - D[t]) ** 2).sum() / 2
    return mg.equations(loss, **options)


def homework(slip=None):
    h, u = np.zeros((T + 1, 3)), np.zeros((T, 3))  # h[-1] is the initial state
    for t in range(T):
        u[t] = U @ X[t] + W @ h[t - 1]
        h[t] = np.tanh(u[t])
    dy = (h[:T] @ V.T - D) / (T if slip == "mean" else 1)
    dh, du, dW = np.zeros((T, 3)), np.zeros((T + 1, 3)), np.zeros((3, 3))
    for t in reversed(range(T)):
        later = {"forgot": 0, "untransposed": W @ du[t + 1]}.get(slip, W.T @ du[t + 1])
        dh[t] = V.T @ dy[t] + later
        du[t] = dh[t] * (1 - np.tanh(h[t] if slip == "tanh of h" else u[t]) ** 2)
        dW += np.outer(du[t], h[t if slip == "same step" else t - 1])
    return {"h": h[:T], "dy": dy, "dh": dh, "du": du[:T], "dW": dW.T if slip == "turned" else dW}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_right_homework_passes_in_any_layout(dtype):
    right = homework()
    assert equations(dtype).check(**right)
    columns = {t: each[:, None] for t, each in enumerate(right["h"])} | {-1: np.zeros((3, 1))}
    assert equations(dtype).check(h=columns, du=list(right["du"]), dW=mg.tensor(right["dW"]))


@pytest.mark.parametrize(
    ("slip", "first", "hint"),
    [
        ("forgot", "dh first differs at step 2", "δh_2 = Vᵀ δy_2"),
        ("untransposed", "dh first differs at step 2", "δh_2 = Vᵀ δy_2 + W δu_3"),
        ("tanh of h", "du first differs at step 3", "δu_3 = δh_3 ⊙ (1 − tanh(h_3)²)"),
        ("same step", "dW first differs.", "∂L/∂W = Σ_t δu_t h_tᵀ"),
        (
            "mean",
            "dy first differs at step 3",
            "1/4 times the right one. Look for a mean for a sum",
        ),
        ("turned", "dW first differs.", "transpose"),
    ],
)
def test_a_report_names_the_first_line_that_differs_and_the_slip(slip, first, hint):
    report = equations().check(**homework(slip))
    assert not report and str(report).startswith(first)
    assert hint in str(report).splitlines()[-1]


def test_a_report_has_the_equation_and_both_numbers():
    yours, right = homework("forgot"), homework()
    text = str(equations(start=1).check(**yours))
    assert "at step 3, in dh[2]" in text and "δh_t = Vᵀ δy_t + Wᵀ δu_{t+1}" in text
    assert f"{yours['dh'][2, 0]:.6g}" in text and f"{right['dh'][2, 0]:.6g}" in text


def test_a_result_alone_asks_for_the_lines_before_it():
    assert "Pass du, h too" in str(equations().check(dW=homework("forgot")["dW"]))


def test_tolerances():
    rounded = {name: array.round(3) for name, array in homework().items()}
    assert not equations().check(**rounded) and equations().check(**rounded, atol=1e-3)
    assert not equations().check(dW=np.full((3, 3), np.nan))


def test_a_packed_weight_is_marked_gate_by_gate():
    layer = nn.LSTM(2, 3)
    loss = layer(X)[0].sum()
    (grad,) = mg.grad(loss, layer.weight_hh_l0)
    assert mg.equations(loss).check(dW_hh=grad)
    wrong = grad.numpy() * np.repeat([1, 3, 1, 1], 3)[:, None]
    assert str(mg.equations(loss).check(dW_hh=wrong)).startswith("dW_hf first differs")


def test_wrong_shapes_names_and_data():
    report = equations().check(h=np.zeros((T + 1, 3)))
    assert not report and "should have the shape (4, 3)" in str(report)
    assert "transposed" in str(equations().check(dV=V.T))
    assert "x is given" in str(equations().check(x=-X, **homework("forgot")))
    with pytest.raises(ValueError, match=r"no 'delta'.*\bdu\b"):
        equations().check(delta=homework()["du"])
    with pytest.raises(ValueError, match="array of numbers"):
        equations().check(h=[[1, 2], [3]])
    with pytest.raises(ValueError, match="nothing to check"):
        equations().check()


def scalar_loop(steps, w=0.5):
    """The loss of h_t = tanh(w h_{t−1} + x_t) at its last step, and its states by hand."""
    weight, h = mg.tensor(w, "float64", True, "w"), mg.tensor(0.1, "float64")
    states = {steps[0] - 1: 0.1}
    for t in steps:
        with mg.timestep(t):
            h = mg.tanh(weight * h + np.array([np.sin(t)])[0]).named("h")
        states[t] = np.tanh(w * states[t - 1] + np.sin(t))
    return h**2, states


@pytest.mark.parametrize("start", [0, 1])
def test_a_loop_that_counts_from_one_has_no_step_0(start):
    loss, h = scalar_loop(range(1, 5))
    equations = mg.equations(loss, start=start)
    assert "T = 4 steps" in str(equations) and "Forward, for t = 1, …, T\n" in str(equations)
    assert equations.check(h=h) and equations.check(h=list(h.values())[1:])
    assert "step 3" in str(equations.check(h=h | {3: 0.0}))


def test_a_dict_may_count_its_steps_as_the_text_does():
    loss, h = scalar_loop(range(4))
    assert mg.equations(loss, start=1).check(h={t + 1: each for t, each in h.items()})
    assert mg.equations(loss, start=1).check(h=h)


def test_a_report_says_when_gradients_are_too_small_to_mark():
    equations = mg.equations(scalar_loop(range(40))[0])
    dh = np.where(abs(equations.values["dh"]) < 1e-7, 0, equations.values["dh"])
    assert "below atol" in str(equations.check(dh=dh)) and not equations.check(dh=dh, atol=0)


def test_rounding_that_the_recurrence_magnifies_is_no_slip():
    rng = np.random.default_rng(0)
    W, x = (rng.normal(size=shape).astype("float32") for shape in [(32, 32), (70, 32)])
    W, x, h, states = W / 2, x / 10, np.zeros(32, "float32"), []
    for each in x:
        states.append(h := np.tanh(W @ h + each))
    weight = mg.tensor(W, "float64", True, "W")
    ys, _ = mg.scan(lambda x, h: (mg.tanh(weight @ h + x),) * 2, x.astype(float), np.zeros(32))
    equations = mg.equations(ys.sum())
    assert equations.check(h=states) and not equations.check(h=np.array(states, float))
    assert not equations.check(h=np.array(states) * np.float32(0.99))
