"""Whole stories of training, plain against compiled, with things happening between the calls."""

import copy
import random
import signal

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from tests.cases import enough
from tests.compiler.comparing import Runs

TOKENS = 6

LAYERS = [
    lambda: nn.LSTM(3, 4),
    lambda: nn.GRU(3, 4, 2, dropout=0.3),
    lambda: nn.RNN(3, 2, bidirectional=True),
    lambda: nn.GRU(3, 4, recurrent_dropout=0.3),
    lambda: nn.Recurrent(NoisyCell, 3, 4),
]
OPTIMIZERS = [
    lambda params: optim.Adam(params, 0.01),
    lambda params: optim.AdamW(params, 0.01),
    lambda params: optim.SGD(params, 0.1),
    lambda params: optim.SGD(params, 0.1, 0.9, nesterov=True, weight_decay=0.01),
]


class NoisyCell(nn.GRUCell):
    """Its two kinds of dropout take turns at the generator in the first step."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.before, self.locked, self.after = nn.Dropout(0.2), nn.LockedDropout(0.2), nn.Dropout()

    def forward(self, x, h):
        return super().forward(self.after(self.locked(self.before(x))), h)


class Model(nn.Module):
    def __init__(self, layer):
        self.embed, self.rnn = nn.Embedding(TOKENS, 3), layer()
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(4, TOKENS)
        self.unused, self.gain = nn.Parameter(mg.ones(2)), mg.ones(4)

    def forward(self, ids, **options):
        outputs, state = self.rnn(self.embed(ids), **options)
        return self.head(self.drop(outputs) * self.gain), state


class Story:
    """Two of these with one seed make the same choices."""

    def __init__(self, seed, backend):
        mg.manual_seed(seed)
        self.choose, self.rng, self.runs = random.Random(seed), np.random.default_rng(seed), Runs()
        self.model = Model(LAYERS[seed % len(LAYERS)]).double()
        self.optimizer = self.choose.choice(OPTIMIZERS)(self.model.parameters())
        self.max_norm = self.choose.choice([None, 0.1, 10.0])
        self.order = self.choose.choice(["clear first", "clear last", "accumulate"])
        self.padding = self.choose.choice(["", "lengths", "mask", "reset", "lengths reset"])
        self.wrap = self.choose.choice([np.asarray, mg.tensor])
        self.shape, self.checkpoint, self.state = (4, 3), None, None
        self.update = mg.compile(self.plain_update, backend)

    def plain_update(self, text, state, **options):
        self.runs()
        logits, state = self.model(text[:-1], state=state, **options)
        loss = F.cross_entropy(logits, text[1:], mask=options.get("mask"))
        if self.order == "clear first":
            self.optimizer.zero_grad()
        loss.backward()
        norm = None
        if self.max_norm:
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        if self.order != "accumulate":
            self.optimizer.step()
        if self.order == "clear last":
            self.model.zero_grad()
        return {"loss": loss.item(), "norm": norm, "guess": logits.argmax(-1)}, mg.detach(state)

    def call(self, bad_id=None):
        (steps, batch), rng = self.shape, self.rng
        text = rng.integers(TOKENS, size=(steps + 1, batch))
        if bad_id is not None:
            text[self.choose.choice([0, -1]), 0] = bad_id
        options = {
            "lengths": rng.integers(steps + 1, size=batch),
            "mask": rng.random(self.shape) < 0.7,
            "reset": rng.random(self.shape) < 0.3,
        }
        options = {name: self.wrap(options[name]) for name in self.padding.split()}
        try:
            report, self.state = self.update(self.wrap(text), self.state, **options)
        except IndexError as error:
            return {"error": str(error)}
        if self.order == "accumulate" and self.choose.random() < 0.4:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return report | {"guess": report["guess"].numpy()}

    def everything(self):
        return {
            "weights": self.model.state_dict(),
            "grads": [p.grad for p in self.model.parameters()],
            "optimizer": self.optimizer.state_dict()["state"],
            "generator": mg.get_rng_state(),
        }

    def some_weight(self):
        return self.choose.choice(list(self.model.parameters()))

    # What may happen between two calls

    def new_rate(self):
        self.optimizer.lr *= 0.7

    def new_decay(self):
        self.optimizer.weight_decay = self.choose.choice([0, 0.1])

    def switch_mode(self):
        self.model.train(not self.model.training)

    def freeze(self):
        weight = self.some_weight()
        weight.requires_grad = not weight.requires_grad
        self.model.head.bias.requires_grad = True

    def write(self):
        self.some_weight().data[0] += 0.5

    def write_to_a_gradient(self):
        if (weight := self.some_weight()).grad is not None:
            weight.grad *= 2

    def write_to_a_buffer(self):
        self.model.gain.data[0] *= 0.9

    def save_or_load(self):
        if self.checkpoint:
            self.model.load_state_dict(self.checkpoint[0])
            self.optimizer.load_state_dict(self.checkpoint[1])
        self.checkpoint = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def swap_a_module(self):
        self.model.head = nn.Linear(4, TOKENS, dtype="float64")

    def new_optimizer(self):
        self.optimizer = self.choose.choice(OPTIMIZERS)(self.model.parameters())
        self.checkpoint = None

    def seed(self):
        mg.manual_seed(self.choose.randrange(9))

    def new_shape(self):
        self.shape, self.state = (self.choose.choice([1, 4, 5]), self.choose.choice([2, 3])), None

    def new_dropout(self):
        self.model.drop.p = self.choose.choice([0, 0.2, 0.5])

    def bad_id(self):
        return self.call(self.choose.choice([-1, TOKENS]))


NAMES = list(vars(Story))
HAPPENINGS = [
    vars(Story)[name] for name in NAMES[NAMES.index("new_rate") : NAMES.index("bad_id") + 1]
]


def told(seed, backend, calls):
    story, log = Story(seed, backend), []
    for _ in range(calls):
        if story.choose.random() < 0.3:
            log.append(story.choose.choice(HAPPENINGS)(story))
        log += [story.call(), copy.deepcopy(story.everything())]
    return log, story.runs.count


def assert_alike(got, expected, where=""):
    assert type(got) is type(expected), where
    if isinstance(expected, dict | list):
        assert len(got) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(got[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, np.ndarray | float):
        np.testing.assert_allclose(got, expected, 1e-7, 1e-9, err_msg=where, strict=True)
    else:
        assert got == expected, where


def check(seed, backend, calls=40):
    (expected, plain_runs), (got, runs) = told(seed, None, calls), told(seed, backend, calls)
    assert_alike(got, expected)
    assert runs < 0.8 * plain_runs  # Many calls ran the program, and not the Python.


@enough(seed=[4])
@pytest.mark.parametrize("seed", range(5))
def test_a_story_on_numpy(seed):
    check(seed, "numpy")


@enough(seed=[22])
@pytest.mark.parametrize("seed", [20, 22])
def test_a_story_in_c(seed, c_compiler):
    check(seed, "native")


@enough(seed=[22])
@pytest.mark.parametrize("seed", [20, 22, 23])
def test_a_function_that_is_compiled_anew_gives_the_same_bits(seed, compiled):
    """So a run that resumes from a checkpoint repeats exactly."""
    logs = []
    for is_renewed in (False, True):
        story = Story(seed, compiled)
        for _ in range(7):
            if is_renewed:
                story.update = mg.compile(story.plain_update, compiled)
            report = story.call()
        logs.append([report, story.everything()])
    np.testing.assert_equal(*logs)


@enough(is_traced_anew=[False])
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a Unix timer")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_traced_anew", [False, True])
def test_ctrl_c_leaves_an_update_done_or_undone(is_traced_anew, compiled, rng):
    """Each gradient is 1, so after n whole updates every weight is -n, and every mean alike."""
    weights = [nn.Parameter(np.zeros(3)) for _ in range(5)]
    optimizer = optim.Adam(weights, 1, eps=0)

    def plain():
        optimizer.zero_grad()
        sum(w.sum() for w in weights).backward()
        optimizer.step()

    update = mg.compile(plain, compiled)
    update()
    due = []

    def interrupt(number, frame):
        due.clear()
        signal.raise_signal(signal.SIGINT)

    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGALRM: interrupt}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        for delay in rng.uniform(1e-5, 1e-2 if is_traced_anew else 1e-3, 150):
            with pytest.raises(KeyboardInterrupt):
                due.append(True)
                signal.setitimer(signal.ITIMER_REAL, delay)
                while due:
                    (mg.compile(plain, compiled) if is_traced_anew else update)()
                raise KeyboardInterrupt  # Python ignores one that lands in a finaliser.
            (count,) = {state["step"] for state in optimizer.state}
            np.testing.assert_allclose([w.numpy() for w in weights], -count, 1e-9)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
