"""Cross-entropy and Adam run in C after a model that does, and nothing else about them changes."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.autograd.bundles import OUTPUT
from minigrad.compiler import native, shortcuts
from tests.cases import enough
from tests.compiler.comparing import (
    assert_agree,
    assert_identical,
    history_of,
    outcome,
    variable,
    warm,
)
from tests.compiler.processes import finish, start

pytestmark = pytest.mark.usefixtures("c_compiler")


def is_compiled(loss):
    return loss.node.primitive is OUTPUT


@pytest.fixture
def model(rng, monkeypatch):
    """The logits on a backend, and all the leaves."""
    monkeypatch.setattr(shortcuts, "LARGE", 1000)
    rnn, head = nn.RNN(3, 5, dtype="float64"), nn.Linear(5, 19, dtype="float64")
    x = variable(rng, 40, 2, 3)
    return lambda backend: head(rnn.compile(backend)(x)[0]), [x, *rnn.parameters(), head.weight]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_agrees_with_pytorch(reduction, model, rng, torch):
    ids = np.where(rng.random((40, 2)) < 0.2, -100, rng.integers(1, 19, size=(40, 2)))
    offsets = np.where(ids[..., None] < 0, np.nan, 1e4) + np.where(np.arange(19), 0, -np.inf)
    logits = (model[0]("native") + offsets).swapaxes(0, 1)
    loss = warm(F.cross_entropy, logits, ids.T, reduction=reduction)
    assert is_compiled(loss)

    theirs = torch.tensor(np.nan_to_num(logits.numpy(), neginf=-np.inf), requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        theirs.mT, torch.tensor(ids.T), reduction=reduction
    )
    (expected**2).sum().backward()
    np.testing.assert_allclose(loss.numpy(), expected.detach(), 1e-12)
    np.testing.assert_allclose(mg.grad((loss**2).sum(), logits)[0].numpy(), theirs.grad, 1e-10)


def test_a_large_evaluation_agrees_with_the_formula(model, rng):
    model[0]("native")
    logits, ids = variable(rng, 9, 2000), rng.integers(2000, size=9)
    with mg.no_grad():
        losses = warm(F.cross_entropy, logits, ids, reduction="none")
    x = logits.numpy()
    np.testing.assert_allclose(losses.numpy(), np.log(np.exp(x).sum(1)) - x[range(9), ids], 1e-12)


@pytest.mark.parametrize("arrays", [(0,), (1,), (0, 1)])
def test_a_weight_or_a_bias_may_be_an_array(arrays, model, rng, monkeypatch):
    monkeypatch.setattr(shortcuts, "thread_limit", lambda: 3)
    monkeypatch.setattr(shortcuts, "WORTH_THREADS", 0)
    x, w, b = model[0]("native"), rng.normal(size=(4, 19)), rng.normal(size=4)
    weights = [each if at in arrays else mg.tensor(each) for at, each in enumerate((w, b))]
    np.testing.assert_allclose(warm(F.linear, x, *weights).numpy(), x.numpy() @ w.T + b, 1e-10)


def test_history_second_derivatives_and_pictures_are_the_explicit_graphs(model, rng):
    (logits, leaves), ids, pictures = model, rng.integers(19, size=(40, 2)), {}

    def compute(backend):
        loss = warm(F.cross_entropy, logits(backend), ids).named("loss")
        assert is_compiled(loss) == bool(backend)
        pictures[backend] = [mg.draw(loss, view=x).digraph.source for x in ("steps", "ops")]
        (slope,) = mg.grad(loss, leaves[0], create_graph=True)
        return outcome([loss, slope], leaves) | history_of(loss)

    assert_agree(compute, "native")
    assert pictures["native"] == pictures[None]


def test_with_threads_the_head_and_the_loss_are_shared_out(model, rng, monkeypatch):
    for module in (shortcuts, native.execute):
        monkeypatch.setattr(module, "thread_limit", lambda: 3)
    monkeypatch.setattr(shortcuts, "WORTH_THREADS", 0)
    monkeypatch.setattr(native.kernel, "WORK_FOR_A_THREAD", 1)
    (logits, leaves), ids, pictures = model, rng.integers(19, size=(39, 2)), {}

    def compute(backend):
        scores = warm(logits, backend)
        assert is_compiled(scores) == bool(backend)
        loss = warm(F.cross_entropy, scores[1:], ids)
        pictures[backend] = mg.draw(loss, view="ops").digraph.source
        (slope,) = mg.grad(loss, leaves[-1], create_graph=True)
        return outcome([scores, loss, slope], leaves) | history_of(loss)

    assert_agree(compute, "native")
    assert pictures["native"] == pictures[None]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_adam_has_the_same_bits_in_c(kind, dtype, model, monkeypatch):
    def train():
        mg.manual_seed(0)
        w = nn.Parameter(mg.randn(131, 129), dtype=dtype)
        optimizer = kind([w], 0.1, weight_decay=0.01)
        for scale in (1, 0, 1e-20, 1e3):
            w.grad = scale * mg.randn(w.shape).numpy()
            optimizer.step()
        return w.numpy(), optimizer.state[0]["exp_avg"], optimizer.state[0]["exp_avg_sq"]

    model[0]("native")
    in_c = train()
    monkeypatch.setattr(native, "is_in_use", lambda: False)
    for pair in zip(in_c, train()):
        assert_identical(*pair)


@enough(backend=["numpy"])
@pytest.mark.parametrize("backend", [None, "numpy"])
def test_a_program_that_does_not_ask_for_c_starts_no_compiler(backend):
    code = f"""
import subprocess
subprocess.Popen = None
import minigrad as mg, minigrad.nn.functional as F
model = mg.nn.ModuleList([mg.nn.LSTM(3, 80), mg.nn.Linear(80, 300)]).compile({backend!r})
optimizer = mg.optim.Adam(model.parameters())
F.cross_entropy(model[1](model[0](mg.randn(9, 8, 3))[0]), mg.zeros(9, 8, dtype=int)).backward()
optimizer.step()
print(mg.compiler.native.is_in_use())
"""
    assert finish(start(code)) == "False"
