"""A cell's equations: their code gives the engine's gradients, and their text is a textbook's."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn
from tests.cases import enough
from tests.reference import gru, lstm
from tests.viz.equations.cells import (
    CELLS,
    FastWeights,
    a_problem,
    bptt_of,
    cell,
    engines_gradients,
)
from tests.viz.equations.random_steps import random_cell


def close(got, expected):
    assert_allclose(got, expected, rtol=1e-8, atol=1e-10)


def assert_code_is_right(cell):
    problem = a_problem(cell)
    grads = bptt_of(cell)(cell.state_dict(), *problem)
    assert grads.keys() == cell.state_dict().keys()
    for name, expected in engines_gradients(cell, *problem).items():
        close(grads[name], expected)


@pytest.mark.parametrize("name", CELLS)
def test_cells_of_many_kinds(name):
    assert_code_is_right(CELLS[name]())


@enough(seed=[34, 39, 53])
@pytest.mark.parametrize("seed", [*range(30, 42), 53])
def test_random_cells(seed):
    assert_code_is_right(random_cell(seed))


@pytest.mark.parametrize("name", ["concatenated", "normed", "attending", "delta rule"])
def test_the_code_agrees_with_finite_differences(name):
    cell = CELLS[name]()
    xs, state, output_grads = a_problem(cell, steps=3)

    def loss():
        now, total = tuple(each[None] for each in state), 0
        for x, grad in zip(xs, output_grads):
            now = cell(x[None], now if len(state) > 1 else now[0])
            now = now if len(state) > 1 else (now,)
            total += (now[0].numpy() * grad).sum()
        return total

    grads = bptt_of(cell)(cell.state_dict(), xs, state, output_grads)
    for key, parameter in cell.named_parameters():
        start, direction = parameter.numpy(), mg.randn(*parameter.shape).numpy()
        parameter.data = start + 1e-6 * direction.astype(float)
        up = loss()
        parameter.data = start - 1e-6 * direction.astype(float)
        assert (grads[key] * direction).sum() == pytest.approx((up - loss()) / 2e-6, rel=1e-5)
        parameter.data = start


@pytest.mark.parametrize(
    ("name", "by_hand"),
    [("lstm", lstm.bptt), ("gru", gru.pytorch_bptt), ("textbook", gru.textbook_bptt)],
)
def test_the_code_agrees_with_the_derivations_by_hand(name, by_hand):
    cell = CELLS[name]()
    xs, state, output_grads = a_problem(cell)
    nothing = tuple(0 * each for each in state)
    expected = by_hand(cell.state_dict(), xs, state, output_grads, nothing)[2]
    for key, grad in bptt_of(cell)(cell.state_dict(), xs, state, output_grads).items():
        close(grad, expected[key])


def test_an_lstm_reads_like_the_textbook_and_fits_on_a_page():
    text = str(mg.equations(nn.LSTM(3, 8)))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {
        "f_t = σ(W_if x_t + b_if + W_hf h_{t−1} + b_hf)",
        "c_t = f_t ⊙ c_{t−1} + i_t ⊙ g_t",
        "δh_t = e_t + W_hiᵀ δa_{i,t+1} + W_hfᵀ δa_{f,t+1} + W_hgᵀ δa_{g,t+1} + W_hoᵀ δa_{o,t+1}",
        "δc_t = δh_t ⊙ o_t ⊙ (1 − tanh(c_t)²) + δc_{t+1} ⊙ f_{t+1}",
        "δf_t = δc_t ⊙ c_{t−1}",
        "δa_{f,t} = δf_t ⊙ f_t ⊙ (1 − f_t)",
        "δa_{g,t} = δg_t ⊙ (1 − g_t²)",
        "∂L/∂W_hf = Σ_t δa_{f,t} h_{t−1}ᵀ",
        "∂L/∂b_if = ∂L/∂b_hf = Σ_t δa_{f,t}",
        "weight_hh = [W_hi; W_hf; W_hg; W_ho]",
    } <= set(lines)
    assert len(lines) <= 50 and max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("rnn", "δu_t = δh_t ⊙ (1 − h_t²)"),
        ("textbook", "∂L/∂W_hn = Σ_t δa_{n,t} (r_t ⊙ h_{t−1})ᵀ"),
        ("gru", "δn_t = δh_t ⊙ (1 − z_t)"),
        ("concatenated", "f_t = σ(W_f [x_t; h_{t−1}] + b_f)"),
        ("attending", "δa_{p,t} = p_t ⊙ (δp_t − δp_tᵀ p_t)"),
        ("normed", "δv_{1,t} = δv_{2,t} − mean(δv_{2,t})"),
        ("delta rule", "δq_t = S_tᵀ δy_t"),
    ],
)
def test_other_cells_have_their_textbook_lines(name, line):
    assert line in [" ".join(each.split()) for each in str(mg.equations(CELLS[name]())).split("\n")]


def test_each_delta_is_the_gradient_that_history_gives():
    layer, (xs, _, output_grads) = nn.GRU(3, 4).double(), a_problem(CELLS["gru"](), steps=1)
    (run,) = mg.history((layer(xs)[0] * output_grads).sum())
    names = {}
    exec(mg.equations(layer).code.replace("return grads", "return locals()"), names)
    values = names["bptt"](layer.cells[0].state_dict(), xs, (np.zeros(4),), output_grads)
    for name in "hrzn":
        close(values[f"d{name}"][0], run.grads[name][0, 0])
    close(values["dx"][0], run.input_grads[0, 0])


def test_an_output_that_is_no_state_gets_the_gradient_from_outside():
    layer, xs, output_grads = nn.Recurrent(FastWeights, 2, 3).double(), np.eye(4, 2), np.eye(4, 3)
    (layer(xs)[0] * output_grads).sum().backward()
    (own,) = layer.cells
    assert "δy_t = e_t" in " ".join(str(mg.equations(own)).split())
    grads = bptt_of(own)(own.state_dict(), xs, (np.zeros((3, 3)),), output_grads)
    for name, parameter in own.named_parameters():
        close(grads[name], parameter.grad)


def test_tied_frozen_overlapping_and_unused_weights():
    def step(self, x, h):
        return mg.tanh(x @ self.W[:3] + h @ self.W + h @ self.same.T + self.frozen)

    own = cell(step, W=(4, 4), frozen=(4,), unused=(2,))
    own.same = own.W
    problem = a_problem(own)
    expected = engines_gradients(own, *problem)
    own.frozen.requires_grad = False
    grads = bptt_of(own)(own.state_dict(), *problem)
    for name in ("W", "same", "frozen", "unused"):
        close(grads[name], expected.get(name, expected["W"]))


def test_it_changes_nothing_and_leaves_dropout_out():
    lstm, before = nn.LSTMCell(2, 3, recurrent_dropout=0.5), repr(mg.get_rng_state())
    with mg.no_grad():
        text = str(mg.equations(lstm))
    assert text == str(mg.equations(nn.LSTMCell(2, 3))) + "\nDropout is left out, as after eval()."
    assert lstm.training and lstm.drop.training and lstm.weight_hh.grad is None
    mg.set_rng_state(eval(before))
    mg.equations(lstm)
    assert repr(mg.get_rng_state()) == before


NAMES = [
    "np",
    "for",
    "t",
    "x",
    "h",
    "e",
    "a",
    "dh",
    "2",
    "_",
    "a b",
    '"""\n1/0',
    "$\\{%",
    "θ",
    "ﬁ",
    "fi",
]


def oddly_named():
    def step(self, x, h):
        for name in NAMES:
            h = mg.sigmoid(h + x @ self.U).named(name)
        return mg.softmax(h @ getattr(self, "a'\"]; b"), -1)

    return cell(step, U=(3, 4), **{"a'\"]; b": (4, 4)})


def test_any_names_stay_text_and_stay_apart():
    assert_code_is_right(oddly_named())
    forward = str(mg.equations(oddly_named())).split("\n\n")[1].splitlines()[1:]
    assert len({line.split(" = ")[0].strip() for line in forward}) == len(forward) > len(NAMES)


def test_latex():
    equations = mg.equations(nn.RNNCell(3, 4))
    assert r"\delta h_{t} &= e_{t} + W_{hh}^{\top}\, \delta u_{t+1} \\" in equations.latex
    rows = [row.removesuffix(r" \\") for row in equations.latex.splitlines() if "&" in row]
    assert all(row in equations._repr_latex_() for row in rows)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(tmp_path):
    cells = [make() for make in CELLS.values()]
    cells.append(cell(lambda self, x, h: mg.tanh(h).named("$\\{%_^~#& θ") * 2))
    names = ["ŷ", "h̃", "θ̂_x̄", "h₁", "ℓ", "größe"]
    cells += [cell(lambda self, x, h, name=name: mg.tanh(h).named(name) * 2) for name in names]
    body = "\n".join(mg.equations(each).latex for each in cells)
    source = (
        rf"\documentclass{{article}}\usepackage{{amsmath}}\begin{{document}}{body}\end{{document}}"
    )
    (tmp_path / "a.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "a.tex"]
    log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    assert b"Overfull \\vbox" not in log  # nothing falls off the foot of a page


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_an_lstm_with_a_head_fits_on_a_page(tmp_path):
    logits = nn.Linear(4, 2)(nn.LSTM(3, 4)(mg.randn(5, 3))[0])
    body = mg.equations(nn.functional.cross_entropy(logits, np.ones(5, int))).latex
    start = r"\documentclass[a4paper]{article}\usepackage{amsmath}\begin{document}"
    (tmp_path / "a.tex").write_text(start + body + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "a.tex"]
    log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    assert b"(1 page," in log and b"Overfull" not in log


twice = mg.primitive("twice", lambda x: 2 * x, lambda g, y, x: 2 * g)
counter = itertools.count()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda self, x, h: mg.cumsum(h, -1), "use of cumsum"),
        (lambda self, x, h: twice(h), "use of twice"),
        (lambda self, x, h: h * next(counter), "keep a counter"),
        (lambda self, x, h: h if h.sum() > 0 else -h, "reads a value"),
        (lambda self, x, h: h + mg.randn(4), "random numbers"),
    ],
)
def test_what_cannot_be_written_is_refused(step, words):
    with pytest.raises(ValueError, match=words):
        mg.equations(cell(step))


@pytest.mark.parametrize(
    ("given", "words"), [(nn.GRUCell, "the class GRUCell"), (np.ones(1), "ndarray")]
)
def test_it_takes_a_cell(given, words):
    with pytest.raises(TypeError, match=words):
        mg.equations(given)


@pytest.mark.parametrize("page", ["README.md", "docs/bptt.md"])
def test_the_manual_quotes_the_equations_as_they_are(page):
    source = (Path(__file__).parents[3] / page).read_text(encoding="utf-8")
    (quoted,) = [each for each in re.findall(r"```text\n(.*?)```", source, re.S) if "δa_" in each]
    printed = {" ".join(line.split()) for line in str(mg.equations(nn.LSTMCell(3, 4))).splitlines()}
    assert {" ".join(line.split()) for line in quoted.splitlines()} <= printed


def test_the_manual_quotes_its_first_derivation_as_it_is():
    source = (Path(__file__).parents[3] / "docs" / "bptt.md").read_text(encoding="utf-8")
    code, quoted = (re.search(rf"```{x}\n(.*?)```", source, re.S)[1] for x in ("python", "text"))
    exec(code, names := {})
    assert quoted in str(names["equations"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "step",
    [
        lambda self, x, h: mg.tanh(mg.where(x > 0, mg.log(x), 0.0) @ self.U + h),
        lambda self, x, h: mg.sigmoid(mg.relu(x @ self.U + h).named("relu")),
        lambda self, x, h: mg.tanh(x @ self.U + h.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 4)),
        lambda self, x, h: mg.tanh(x @ self.U + mg.flip(h, 1) * mg.roll(h, 1, 1)),
        lambda self, x, h: x @ self.U * mg.concatenate([h[:, ::2], mg.gelu(h[:, 1::2])], 1),
        lambda self, x, h: mg.silu(x @ self.U) / mg.norm(h, axis=1, keepdims=True),
    ],
)
def test_choices_odd_names_and_rearrangements(step):
    assert_code_is_right(cell(step, U=(3, 4)))


@pytest.mark.parametrize(
    ("name", "latex"),
    [("ŷ", r"\hat{y}_{t}"), ("h̃", r"\tilde{h}_{t}"), ("がく", r"\text{がく}_{t}")],
)
def test_an_accent_is_typeset_and_takes_no_room(name, latex):
    equations = mg.equations(cell(lambda self, x, h: mg.tanh(h).named(name) * 2))
    assert latex in equations.latex
    _, *forward = str(equations).replace("\u0303", "").split("\n\n")[1].splitlines()
    assert len({line.index("=") for line in forward}) == 1


def test_the_code_gives_no_false_zero_for_a_learnt_initial_state():
    class LearntStart(nn.RNNCell):
        def __init__(self):
            super().__init__(2, 3, bias=False)
            self.start = nn.Parameter(mg.ones(3))

        def initial_state(self, batch_size):
            return self.start.broadcast_to((batch_size, 3))

    learnt, derived = LearntStart(), {}
    exec(mg.equations(learnt).code, derived)
    grads = derived["bptt"](learnt.state_dict(), np.ones((4, 2)), (np.ones(3),), np.ones((4, 3)))
    assert set(grads) == {"weight_ih", "weight_hh"}
