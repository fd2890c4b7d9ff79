"""`mg.compile` gives a function that does just what the plain one does."""

import collections
import contextlib
import copy
import math
import pickle
import threading
import weakref

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.compiler import CompileError, native
from tests.cases import in_c_too
from tests.compiler.comparing import (
    Runs,
    assert_agree,
    described,
    flat,
    history_of,
    outcome,
    variable,
    warm,
)

Pair = collections.namedtuple("Pair", "first second")


class Model(nn.Module):
    def __init__(self):
        self.embed, self.rnn, self.head = nn.Embedding(7, 3), nn.LSTM(3, 4), nn.Linear(4, 7)
        self.double()

    def forward(self, ids, lengths=None):
        return self.head(self.rnn(self.embed(ids), lengths=lengths)[0])

    @mg.compile
    def loss(self, ids):
        return F.cross_entropy(self(ids[:-1]), ids[1:])


def updater(model, optimizer, runs=lambda: None):
    def update(ids, targets, lengths=None):
        runs()
        loss = F.cross_entropy(model(ids, lengths), targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss

    return update


def test_training_agrees_with_pytorch(compiled, torch, rng):
    model, runs = Model(), Runs()
    layers = torch.nn.Embedding(7, 3), torch.nn.LSTM(3, 4), torch.nn.Linear(4, 7)
    theirs = torch.nn.ModuleDict(dict(zip(["embed", "rnn", "head"], layers))).double()
    theirs.load_state_dict({k: torch.tensor(v) for k, v in model.state_dict().items()})
    their_optimizer = torch.optim.Adam(theirs.parameters(), 0.01)
    update = mg.compile(updater(model, optim.Adam(model.parameters(), 0.01), runs), compiled)
    for ids, targets in rng.integers(7, size=(6, 2, 5, 3)):
        logits = theirs.head(theirs.rnn(theirs.embed(torch.tensor(ids)))[0])
        expected = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(targets))
        their_optimizer.zero_grad()
        expected.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        their_optimizer.step()
        assert update(ids, targets).item() == pytest.approx(expected.item(), 1e-7)
    assert runs.count == 1


def test_a_new_rate_length_or_batch_size_builds_nothing(c_compiler, monkeypatch, rng):
    model = Model()
    optimizer = optim.Adam(model.parameters())
    update = mg.compile(updater(model, optimizer), "native")
    update(*rng.integers(7, size=(2, 5, 3)), np.full(3, 5))
    monkeypatch.setattr(native.toolchain, "load", None)
    for steps, batch in [(5, 3), (9, 3), (4, 4), (7, 7), (3, 2), (1, 5), (40, 30)]:
        optimizer.lr /= 2
        lengths = rng.integers(1, steps + 1, batch)
        loss = warm(update, *rng.integers(7, size=(2, steps, batch)), lengths)
        assert {each.backend for each in mg.compiler.programs(loss)} == {"native"}


@pytest.mark.parametrize(("steps", "trains"), [(4, False), (40, True)])
def test_history_and_pictures_of_a_result(steps, trains, compiled, rng):
    ids, pictures = rng.integers(7, size=(steps, 3)), {}

    def compute(backend):
        mg.manual_seed(0)
        model = Model()
        update = updater(model, optim.SGD(model.parameters(), 0.1))
        function = update if trains else lambda x, y, n: F.cross_entropy(model(x, n), y)
        function = mg.compile(function, backend)
        for lengths in ([steps, 1, 2], [2, 2, 2], [1, 2, 3], [3, steps, 2]):
            loss = function(ids, ids[::-1], np.array(lengths))
        pictures[backend] = [mg.draw(loss, view=x).digraph.source for x in ("steps", "folded")]
        return history_of(loss) | {"lengths": mg.history(loss)[0].lengths}

    assert_agree(compute, compiled)
    assert pictures[compiled] == pictures[None]


def test_the_calls_of_a_compiled_step_make_one_run(compiled, rng):
    cell, xs = nn.LSTMCell(3, 4, dtype="float64"), variable(rng, 6, 2, 3)

    def compute(backend):
        step, state = mg.compile(cell, backend), None
        for x in xs:
            state = step(x, state)
        assert len(mg.history(state[0].sum())) == 1
        return outcome(state, [xs, *cell.parameters()]) | history_of(state[0].sum())

    assert_agree(compute, compiled)


@in_c_too(in_one_scan=[True])
@pytest.mark.parametrize("in_one_scan", [False, True])
def test_sampling_draws_the_same_tokens(in_one_scan, compiled):
    model, runs = Model(), Runs()

    def step(_, carry):
        outputs, state = model.rnn(model.embed(carry[0])[None], carry[1])
        token = mg.multinomial(model.head(outputs[0]).softmax(-1), 1)[:, 0]
        return token, (token, state)

    def sample(backend):
        mg.manual_seed(0)
        zeros = mg.zeros(1, 2, 4, dtype="float64")
        carry, tokens = (mg.tensor([0, 1]), (zeros, zeros)), []
        call = (lambda _, carry: mg.scan(step, np.arange(5), carry)) if in_one_scan else step
        call = mg.compile(
            mg.no_grad()(lambda carry, call=call: (runs(), call(0, carry))[1]), backend
        )
        for _ in range(12):
            drawn, carry = call(carry)
            tokens.append(drawn.numpy())
        return tokens

    np.testing.assert_array_equal(sample(compiled), sample(None))
    assert runs.count == 2 + 12


ON_ARRAYS = {
    "slices": lambda x, n: mg.tensor(x[1:, ::2]) * x[:-1, :2],
    "a mask": lambda x, n: mg.where(np.arange(3)[:, None] < n, mg.tensor(x), 0),
    "methods": lambda x, n: mg.tensor(x.T.astype(np.float32).reshape(-1)) / x.std(),
    "functions": lambda x, n: np.concatenate([np.sort(x, axis=0), np.split(x, 3)[1]]),
    "a scalar": lambda x, n: x.sum() + n.max(),
    "an index": lambda x, n: mg.tensor(x)[n % 3] + x[n[0] % 3],
    "operators": lambda x, n: (2 - x) // 0.3 + (~(n > 1) | (n == 2)) @ abs(-x),
    "its kind": lambda x, n: (isinstance(x, np.ndarray), len(x), x.shape, np.ndim(x), x.dtype.kind),
    "float32 wins": lambda x, n: mg.ones(3) * x + x * mg.ones(3),
    "rows": lambda x, n: [2 * row for row in x],
    "a constant": lambda x, n: np.ones(2),
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_numpy_works_on_array_arguments_as_ever(name, rng):
    runs, function = Runs(), ON_ARRAYS[name]
    fast = mg.compile(lambda x, n: (runs(), function(x, n))[1], "numpy")
    for _ in range(5):
        args = rng.normal(size=(3, 3)), rng.integers(4, size=3)
        assert described(fast(*args)) == described(function(*args))
    assert runs.count == 1


def test_a_shape_that_depends_on_the_values():
    fast = mg.compile(lambda x: mg.tensor(x[x > 0]).mean(), "numpy")
    for x in [[1.0, -1, 3]] * 3 + [[1.0, 2, 6], [-1.0, -1, 5]]:
        assert fast(np.array(x)).item() == np.mean([each for each in x if each > 0])


def test_structures_settings_and_identities():
    w = nn.Parameter([1.0, 2.0])

    def function(pair, *, options):
        y = pair.first * options["scale"] + pair.second[0] * w
        return {"y": Pair(y, y), "given": [pair.first], "w": w, "mode": options["mode"], "no": None}

    fast = mg.compile(function, "numpy")
    for scale, mode in [(2, "a")] * 4 + [(2.0, "a"), (-0.0, "b"), (0.0, "b"), (True, "b")] * 2:
        x = mg.randn(2)
        for pair in (Pair(x, [x]), Pair(x, [mg.randn(2)])):
            options = {"scale": scale, "mode": mode}
            got = fast(pair, options=options)
            assert described(got) == described(function(pair, options=options))
            assert got["y"][0] is got["y"][1] and got["given"][0] is x and got["w"] is w


def test_results_and_gradients_share_no_memory_with_later_calls(compiled):
    a, b = nn.Parameter(np.ones(3)), nn.Parameter(np.ones(3))

    @mg.compile(backend=compiled)
    def function(x):
        a.grad = b.grad = None
        y = mg.tanh(a + b) * x
        y.sum().backward()
        return y, x[:2]

    x, kept = np.zeros(3), []
    for n in range(5):
        x[:] = n
        kept.append((*function(x), a.grad))
        b.grad *= 0
    for n, (y, part, grad) in list(enumerate(kept))[1:]:
        np.testing.assert_allclose(
            [y.numpy(), grad], [[n * math.tanh(2)] * 3, [n / math.cosh(2) ** 2] * 3]
        )
        assert part.tolist() == [n, n]


def test_an_argument_that_the_function_also_reaches_by_itself():
    w, other = nn.Parameter([2.0]), nn.Parameter([5.0])
    fast = mg.compile(lambda x: (x * w).sum().backward(), "numpy")
    for x, expected in [(w, [4, None])] * 3 + [(other, [5, 2])] * 3 + [(w, [4, None])]:
        w.grad = other.grad = None
        fast(x)
        assert [None if p.grad is None else p.grad.item() for p in (w, other)] == expected


def through_variables(x):
    total = x.sum().item()
    report = {"total": total, "both": (float(x.max()), x * 2)}
    return report


@pytest.mark.parametrize("function", [lambda x: x.sum().item(), through_variables])
def test_numbers_that_are_only_returned_come_back_as_floats(function):
    fast = mg.compile(function, "numpy")
    for x in mg.randn(5, 3):
        assert described(fast(x)) == described(function(x))


@pytest.mark.filterwarnings("ignore:This function runs as written")
@pytest.mark.parametrize("how", ["auto", "numpy", "nested"])
def test_a_call_that_raises_changes_no_weight(how, rng):
    model = Model()
    optimizer, ids = optim.Adam(model.parameters()), rng.integers(7, size=(3, 2))
    update = updater(model, optimizer)
    if how == "nested":
        update = mg.compile(update, "numpy")

    @mg.compile(backend="numpy" if how == "numpy" else "auto")
    def fails_at_the_end(fails):
        loss = update(ids, ids)
        model.head.bias.data += 1
        if fails.item():
            raise KeyError
        return loss

    if how != "numpy":
        for _ in range(10):
            fails_at_the_end(mg.tensor(False))
    before = model.state_dict(), optimizer.state_dict()
    with pytest.raises(CompileError if how == "numpy" else KeyError):
        fails_at_the_end(mg.tensor(how != "numpy"))
    np.testing.assert_equal((model.state_dict(), optimizer.state_dict()), before)


@pytest.mark.parametrize("raises", [False, True])
def test_a_write_just_before_a_first_call_is_kept(raises, rng):
    model, ids = Model(), rng.integers(7, size=(3, 2))
    optimizer = optim.SGD([model.embed.weight], 0.1)
    model.head.bias.data[0] = model.rnn.bias_hh_l0.data[0] = 5
    with pytest.raises(IndexError) if raises else contextlib.nullcontext():
        mg.compile(updater(model, optimizer), "numpy")(ids, ids + 7 * raises)
    assert model.head.bias[0].item() == model.rnn.bias_hh_l0[0].item() == 5


def test_a_gradient_that_is_not_finite_is_refused_as_ever(compiled):
    w = nn.Parameter([1.0]).named("w")
    optimizer = optim.SGD([w], 0.5)

    @mg.compile(backend=compiled)
    def update(x):
        optimizer.zero_grad()
        (w * x).sum().backward()
        norm = nn.utils.clip_grad_norm_([w], 1)
        optimizer.step()
        return norm

    assert [update(mg.tensor([x])) for x in (2.0, 2.0, 2.0, 0.0, 2.0**100)] == [2, 2, 2, 0, 2**100]
    with pytest.raises(FloatingPointError, match="gradient of w"):
        update(mg.tensor([np.nan]))
    assert w.item() == -1


def test_the_loss_of_an_update_is_stale_but_is_a_number(rng):
    model, ids = Model(), rng.integers(7, size=(3, 2))
    loss = warm(mg.compile(updater(model, optim.Adam(model.parameters())), "numpy"), ids, ids)
    assert float(loss) == loss.item()
    with pytest.raises(RuntimeError, match="has been stepped"):
        loss.backward()


def test_a_state_with_its_graph_or_its_masks():
    layer, x = nn.GRU(1, 2, recurrent_dropout=0.5), mg.ones(3, 4, 1)

    def two_calls(call):
        mg.manual_seed(0)
        return [call(x, call(x, None)[1])[0].numpy() for _ in range(3)]

    with pytest.warns(UserWarning, match="dropout masks"):
        np.testing.assert_allclose(two_calls(mg.compile(layer)), two_calls(layer), 1e-5)
    train = mg.compile(lambda state: layer.eval()(x, state)[0].sum().backward(), "numpy")
    with pytest.raises(CompileError, match=r"mg\.detach"):
        train(layer.eval()(x)[1])


def test_methods_copies_and_pickles(rng):
    first, ids = Model(), rng.integers(7, size=(4, 2))
    first.fast = mg.compile(first.forward, "numpy")
    warm(first.fast, ids), warm(first.loss, ids)
    for other in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        other.head.bias.data += rng.normal(size=7)
        np.testing.assert_allclose(warm(other.fast, ids).numpy(), other(ids).numpy())
        expected = F.cross_entropy(other(ids[:-1]), ids[1:]).item()
        assert warm(other.loss, ids).item() == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(Model.loss)) is Model.loss and Model.loss.__name__ == "loss"


def test_nothing_is_kept_alive(no_cycle_collector, compiled, rng):
    model, x = Model(), variable(rng, 3, 2, 3)
    fast = mg.compile(lambda x: mg.detach(model.rnn(x)), compiled)
    kept, gone = warm(fast, x), weakref.ref(x.node.value)
    del x
    assert gone() is None and len(flat(kept)) == 3

    other = Model()
    warm(other.loss, rng.integers(7, size=(4, 2)))
    gone = weakref.ref(other)
    del other
    assert gone() is None


def test_threads_share_a_function_and_add_to_one_gradient(compiled):
    w, wrong = nn.Parameter(np.zeros(4)), []

    @mg.compile(backend=compiled)
    def function(x):
        y = mg.exp(w) * x + w * w
        y.sum().backward()
        return y

    def work(number):
        for _ in range(100):
            if (function(np.full(4, number)).numpy() != number).any():
                wrong.append(number)

    function(np.zeros(4))
    threads = [threading.Thread(target=work, args=(number,)) for number in (1, 2, 3)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert not wrong and w.grad.tolist() == [600] * 4


def test_truncated_still_sees_the_layers_in_a_compiled_model():
    layer, x = nn.GRU(1, 2, bidirectional=True), mg.ones(4, 2, 1)
    fast = mg.compile(lambda x, state: layer(x, state), "numpy")
    warm(fast, x[:2], None)
    with pytest.raises(ValueError, match="bidirectional"):
        next(mg.truncated(fast, x, 2))


def test_bad_arguments():
    with pytest.raises(TypeError, match="backend="):
        mg.compile("numpy")
    with pytest.raises(ValueError, match="backend must be"):
        mg.compile(len, "cuda")
