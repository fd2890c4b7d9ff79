"""A step that one trace cannot stand for gets an error, which says why and how to go on."""

import copy
import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import apply
from minigrad.autograd.primitive import Layout, Primitive
from tests.compiler.comparing import assert_same, assert_same_scan, variable


def refused(why):
    return pytest.raises(mg.compiler.CompileError, match=f"(?s){why}.*uncompiled.*backend=None")


@pytest.fixture
def data(rng):
    return variable(rng, 6, 2, 3), variable(rng, 2, 3)


READS = {
    "if": lambda h: bool(h.max() > 1),
    "item": lambda h: h.sum().item(),
    "float": lambda h: float(h.detach().sum()),
    "numpy": lambda h: h.numpy(),
    "data": lambda h: h.data,
    "asarray": lambda h: np.asarray(h.detach()),
    "print": repr,
    "copy": copy.deepcopy,
    "boolean index": lambda h: h[h > 0],
    "list index": lambda h: [1, 2, 3][h[0].argmax()],
    "grad": lambda h: mg.grad((h * h).sum(), h),
    "backward": lambda h: (h * h).sum().backward(),
}


@pytest.mark.parametrize("source", ["input", "state"])
@pytest.mark.parametrize("name", READS)
def test_reading_a_value(name, source, data):
    def step(x, h):
        READS[name](x if source == "input" else h)
        return h, h + x

    mg.scan(step, *data)
    with refused("cannot read a value"):
        mg.scan(step, *data, backend="numpy")


def test_shapes_and_the_values_of_weights_may_be_read(data, rng):
    w = variable(rng, 3)

    def step(x, h):
        scale = len(h) / h.shape[1] * h.ndim if (w * 2).max() > 0 else w[0].item()
        return h, mg.stack(list(h)) * scale + x * mg.ones_like(h) * w

    for sign in (1, -1):
        w.data = sign * np.abs(w.numpy())
        assert_same_scan(step, *data, "numpy", [w])


def test_random_numbers_from_numpys_generator(compiled, data):
    def step(x, h):
        return h, h * np.random.default_rng().random() + x

    for _ in range(2):  # the program is in the cache the second time
        with refused("random"):
            mg.scan(step, *data, backend=compiled)


def test_noise_that_is_switched_on_after_a_pure_run(data):
    def step(x, h):
        return h, h + x + level * np.random.default_rng().random()

    level = 0
    assert_same_scan(step, *data, "numpy")
    level = 1
    with refused("random"):
        mg.scan(step, *data, backend="numpy")


def test_dropout_that_is_switched_on_after_a_run_in_eval_mode(data):
    drop = nn.Dropout(0.5).eval()

    def step(x, h):
        return h, drop(h) + x

    assert_same_scan(step, *data, "numpy")
    drop.train()
    assert_same(lambda x: mg.manual_seed(0) or mg.scan(step, *data, backend=x), "numpy", data)


TABLE = mg.tensor(np.arange(18.0).reshape(6, 3))
ROWS = list(TABLE)
CHANGES = {
    "a number": lambda t, h: h * t,
    "the sign of a zero": lambda t, h: h * (-0.0 if t else 0.0),
    "an operation": lambda t, h: mg.tanh(h) if t % 2 else mg.sin(h),
    "an index": lambda t, h: h + TABLE[t],
    "a tensor": lambda t, h: h + ROWS[t],
    "the first step": lambda t, h: h if t else -h,
    "the last step": lambda t, h: h * (2 if t == 5 else 1),
}


def with_counter(change):
    counter = itertools.count()
    return lambda x, h: (h, change(next(counter), h) + x)


@pytest.mark.parametrize("name", CHANGES)
def test_a_step_that_changes_with_time(name, data):
    with refused("same at every step"):
        mg.scan(with_counter(CHANGES[name]), *data, backend="numpy")


def test_a_change_that_only_a_longer_run_reaches(data):
    def late(t, h):
        return h / (2 if t > 3 else 3)

    xs, h = data
    mg.scan(with_counter(late), xs[:3], h, backend="numpy")
    with refused("same at every step"):
        mg.scan(with_counter(late), xs, h, backend="numpy")


def test_a_step_that_writes_to_a_tensor_that_it_uses(data):
    gain = mg.ones(3, dtype="float64")

    def step(x, h):
        gain.data *= 0.5
        return h, h * gain + x

    with refused("same at every step"):
        mg.scan(step, *data, backend="numpy")


USES = {
    "numpy": lambda h: h.numpy(),
    "item": lambda h: h[0, 0].item(),
    "repr": repr,
    "add": lambda h: h + 1,
    "tanh": mg.tanh,
    "product": lambda h: h @ np.ones((3, 3)),
    "product from the left": lambda h: mg.ones(2, 2) @ h,
    "stack": lambda h: mg.stack([h, h]),
    "concatenate": lambda h: mg.concatenate([h, h]),
    "sum": lambda h: h.sum(),
    "transpose": lambda h: h.T,
    "detach": lambda h: h.detach().numpy(),
    "backward": lambda h: h.backward(np.ones((2, 3))),
    "history": lambda h: mg.history(h.named("u"))[0].values,
    "as a state": lambda h: mg.scan(lambda x, h: (h, h + x), mg.ones(2, 2, 3), h, backend="numpy"),
    "in a step": lambda h: mg.scan(lambda x, _: (x + h, ()), mg.ones(2, 3), (), backend="numpy"),
}


@pytest.mark.parametrize("name", USES)
def test_a_leaked_tensor_is_refused_once_it_is_used(name, data):
    log = []

    def step(x, h):
        log.append(h + x)
        return h, log[-1]

    assert_same_scan(step, *data, "numpy")
    with refused("leaked"):
        USES[name](log[-1])


def test_the_gradient_by_a_leaked_tensor_is_refused_and_not_zero(data):
    log = []

    def step(x, h):
        log.append(h + x)
        return h, log[-1]

    _, h = mg.scan(step, *data, backend="numpy")
    with refused("leaked"):
        mg.grad(h.sum(), log[-1])


def test_a_state_kept_on_the_side(data):
    kept = [data[1]]

    def step(x, h):
        kept.append(kept[-1] + x)
        return kept[-1], h

    with refused("leaked"):
        mg.scan(step, *data, backend="numpy")


def test_a_state_whose_dtype_never_settles(data):
    def step(x, h):
        return x, h.astype("float32" if h.dtype == np.float64 else "float64")

    with refused("dtype changes"):
        mg.scan(step, *data, backend="numpy")


def test_the_advice_works_and_the_error_leaves_nothing_behind():
    class Clipping(nn.Cell):
        def forward(self, x, h):
            return x if h.max() > 1 else h + x

    layer = nn.Recurrent(Clipping, 1, 1).compile("numpy")
    with pytest.raises(mg.compiler.CompileError, match=r"layer\.compile\(None\)"):
        layer(mg.ones(4, 1))
    outputs, _ = layer.compile(None)(mg.ones(4, 1))
    assert outputs.numpy().ravel().tolist() == [1, 2, 1, 2]


def test_an_ordinary_mistake_in_a_step_gets_its_ordinary_error(data):
    def step(x, h):
        return h, h + x[:, :2]

    with pytest.raises(ValueError, match=r"add of \(2, 3\) and \(2, 2\)"):
        mg.scan(step, *data, backend="numpy")


@pytest.mark.parametrize("attempt", [lambda h: h.max().item(), lambda h: mg.rand(1).item()])
def test_a_step_that_catches_the_refusal_is_refused_all_the_same(attempt, data):
    def step(x, h):
        try:
            scale = attempt(h)
        except Exception:
            scale = 1.0
        return h, x + h * scale

    with refused("cannot"):
        mg.scan(step, *data, backend="numpy")


def test_a_step_that_asks_whether_its_state_requires_a_gradient(data):
    with refused("requires_grad"):
        mg.scan(lambda x, h: (h, x + (h / 2 if h.requires_grad else h)), *data, backend="numpy")


def test_a_step_that_must_be_traced_throughout_says_why():
    rng, log, xs = np.random.default_rng(0), [], mg.ones(20)
    with pytest.warns(UserWarning, match="traced at every step.*Generator"):
        mg.scan(lambda x, h: (h, h + x * (rng.random() < 2)), xs, 0.0, backend="numpy")
    with pytest.warns(UserWarning, match="traced at every step.*changes something") as caught:
        mg.scan(lambda x, h: (log.append(0) or h, h + x), xs, 0.0, backend="numpy")
    assert (caught[0].filename, len(log)) == (__file__, 20)


@pytest.mark.parametrize("params", [{"axis": -1}, {"dim": 0}, {"dim": 1}], ids=str)
def test_a_new_primitive_whose_axes_cannot_be_shifted_stays_in_the_loop(params, rng):
    def layout(x, **params):
        (axis,) = params.values()
        return Layout(x, ({each: each for each in range(len(x)) if each != axis % len(x)},))

    roll = Primitive("roll", lambda x, **params: np.roll(x, 1, *params.values()), layout=layout)
    xs, h = variable(rng, 3, 3, 3), variable(rng, 3, 3)
    assert_same_scan(lambda x, h: (h, h + apply(roll, x, **params)), xs, h, "numpy")
