"""What the compiler cannot vouch for runs as written under "auto", and is refused otherwise."""

import contextlib
import copy
import datetime
import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import apply
from minigrad.autograd.core import Primitive
from minigrad.autograd.shape_rules import ShapeInfo
from tests.compiler.comparing import (
    assert_identical,
    assert_same,
    assert_same_scan,
    history_of,
    outcome,
    variable,
    weighted_sum,
)


@pytest.fixture
def data(rng):
    return variable(rng, 6, 2, 3), variable(rng, 2, 3)


def assert_runs_as_written(make_step, data, cause, **options):
    """A new step from `make_step` gives the explicit graph to the bit, with one warning."""

    def everything(backend):
        mg.manual_seed(0)
        results = mg.scan(make_step(), *data, backend=backend, **options)
        assert mg.compiler.programs(results[1]) == []
        return outcome(results, data) | history_of(weighted_sum(results))

    expected = everything(None)
    with pytest.warns(UserWarning, match=f"runs as written.*{cause}") as caught:
        got = everything("auto")
    assert [each.filename for each in caught] == [__file__]
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert_identical(got[name], array, name)
    for backend in ("numpy", "native"):
        with pytest.raises(mg.compiler.CompileError, match=f"{cause}.*backend='auto'"):
            mg.scan(make_step(), *data, backend=backend, **options)


def written_over(h):
    h = h * 1
    h.data = np.ones(h.shape)
    return h


READS = {
    "if": lambda h: 2 if h.max() > 1 else 3,
    "item": lambda h: h.sum().item(),
    "float": lambda h: float(h.detach().sum()),
    "numpy": lambda h: h.numpy(),
    "data": lambda h: h.data,
    "asarray": lambda h: np.asarray(h.detach()),
    "a NumPy function": lambda h: np.sort(h.detach()),
    "text": lambda h: len(repr(h)),
    "copy": lambda h: copy.copy(h).detach(),
    "boolean index": lambda h: h[h > 0].sum(),
    "list index": lambda h: [1, 2, 3][h[0].argmax()],
    "requires_grad": lambda h: 1 + h.requires_grad,
    "a write": written_over,
    "a masked scan": lambda h: mg.scan(lambda x, s: (x, s + x), h[None], h, [1, 0])[1],
}


@pytest.mark.parametrize("source", ["input", "state"])
@pytest.mark.parametrize("name", READS)
def test_reading_a_value(name, source, data):
    read = READS[name]

    def step(x, h):
        return h, mg.tanh(h * read(x if source == "input" else h) + x)

    assert_runs_as_written(lambda: step, data, "reads a value")


@pytest.mark.parametrize("create_graph", [False, True])
def test_taking_a_gradient(create_graph, data):
    w = mg.ones(3, 3, dtype="float64", requires_grad=True)

    def step(x, h):
        (slope,) = mg.grad(mg.tanh(h @ w).sum(), w, create_graph=create_graph)
        return h, h @ slope / 9 + x

    assert_runs_as_written(lambda: step, data, "takes a gradient by a tensor from outside")


def test_shapes_and_the_values_of_weights_may_be_read(data, rng):
    w = variable(rng, 3)

    def step(x, h):
        scale = len(h) / h.shape[1] * h.ndim if (w * 2).max() > 0 else w[0].item()
        return h, mg.stack(list(h)) * scale + x * mg.ones_like(h) * w

    for sign in (1, -1):
        w.data = sign * np.abs(w.numpy())
        assert_same_scan(step, *data, "numpy", [w])


def test_random_numbers_from_numpys_generator(data):
    def make_step():
        generator = np.random.default_rng(0)
        return lambda x, h: (h, h * generator.random() + x)

    assert_runs_as_written(make_step, data, "changes the random generator")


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
    "an operation": lambda t, h: mg.tanh(h) if t % 2 else mg.sin(h),
    "an index": lambda t, h: h + TABLE[t],
    "a tensor": lambda t, h: h + ROWS[t],
    "the first step": lambda t, h: h if t else -h,
    "the last step": lambda t, h: h * (2 if t == 5 else 1),
}


@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": [6, 2]}], ids=str)
@pytest.mark.parametrize("name", CHANGES)
def test_a_step_that_changes_with_time(name, options, data):
    def make_step():
        counter, change = itertools.count(), CHANGES[name]
        return lambda x, h: (h, change(next(counter), h) + x)

    assert_runs_as_written(make_step, data, "can reach counter", **options)


def test_a_step_that_writes_to_a_tensor_that_it_uses(data):
    def make_step():
        def step(x, h):
            gain.data *= 0.5
            return h, h * gain + x

        gain = mg.ones(3, dtype="float64", name="gain")
        return step

    assert_runs_as_written(make_step, data, "changes the tensor gain")


@pytest.mark.parametrize("steps", range(1, 7))
@pytest.mark.filterwarnings("ignore:This step runs as written")
def test_each_effect_happens_once_and_a_kept_tensor_is_on_the_graph(steps, capsys):
    def step(x, h):
        print(x.item())
        log.append(h + x * w)
        return h, log[-1]

    log, w = [], mg.ones((), requires_grad=True)
    _, last = mg.scan(step, np.arange(steps), 0.0, backend="auto")
    assert capsys.readouterr().out.split() == [str(t) for t in range(steps)]
    assert [each.item() for each in log] == np.arange(steps).cumsum().tolist()
    assert mg.grad(last * 3, log[0])[0].item() == 3


def test_a_log_alone_is_named_as_the_cause(data):
    def make_step():
        log = []
        return lambda x, h: (log.append(h) or h, h + x)

    assert_runs_as_written(make_step, data, "changes the list log")


@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_that_fills_a_cache_is_compiled_from_its_second_step(reverse, compiled, data):
    def run(backend):
        def step(x, h):
            if not cache:
                cache.append(mg.ones(3, dtype="float64") / 2)
                h = -h
            return h, mg.tanh(h * cache[0] + x)

        cache = []
        return mg.scan(step, *data, reverse=reverse, backend=backend)

    assert_same(run, compiled, data)


def test_a_state_whose_dtype_never_settles(data):
    def step(x, h):
        return x, h.astype("float32" if h.dtype == np.float64 else "float64")

    assert_runs_as_written(lambda: step, data, "dtype")


def test_a_cell_that_branches_works_in_a_compiled_layer():
    class Clipping(nn.Cell):
        def forward(self, x, h):
            return x if h.max() > 1 else h + x

    layer = nn.Recurrent(Clipping, 1, 1)
    with pytest.raises(mg.compiler.CompileError, match=r"layer\.compile\(None\)"):
        layer.compile("numpy")(mg.ones(4, 1))
    with pytest.warns(UserWarning, match="reads a value") as caught:
        outputs, _ = layer.compile()(mg.ones(4, 1))
    assert outputs.numpy().ravel().tolist() == [1, 2, 1, 2]
    assert [each.filename for each in caught] == [__file__]


def test_an_ordinary_mistake_in_a_step_gets_its_ordinary_error(data):
    def step(x, h):
        return h, h + x[:, :2]

    with pytest.raises(ValueError, match=r"add of \(2, 3\) and \(2, 2\)"):
        mg.scan(step, *data, backend="numpy")


def test_a_step_that_catches_errors_takes_its_own_path(data):
    def step(x, h):
        scale = 1.0
        with contextlib.suppress(Exception):
            scale = h.max().item()
        return h, mg.tanh(x + h * scale)

    assert_runs_as_written(lambda: step, data, "reads a value")


MEDDLING = {
    "seed": lambda: mg.manual_seed(1),
    "restore": lambda: mg.set_rng_state(mg.get_rng_state()),
    "initialise": lambda: nn.Linear(2, 2),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_meddling_with_the_generator(name, data):
    def step(x, h):
        MEDDLING[name]()
        return h, h * mg.rand(3) + x

    assert_runs_as_written(lambda: step, data, "seeds the generator")


def test_a_class_written_in_c_may_tell_the_time(data):
    date = datetime.date

    def step(x, h):
        return h, h + x * (date.today().year > 0)

    assert_runs_as_written(lambda: step, data, "date")


@pytest.mark.parametrize("params", [{"axis": -1}, {"dim": 0}, {"dim": 1}], ids=str)
def test_a_new_primitive_whose_axes_cannot_be_shifted_stays_in_the_loop(params, rng):
    def shape_rule(x, **params):
        (axis,) = params.values()
        return ShapeInfo(x, [{each: each for each in range(len(x)) if each != axis % len(x)}])

    def forward(x, **params):
        return np.roll(x, 1, *params.values())

    roll = Primitive("roll", forward, shape_rule=shape_rule)
    xs, h = variable(rng, 3, 3, 3), variable(rng, 3, 3)
    assert_same_scan(lambda x, h: (h, h + apply(roll, x, **params)), xs, h, "numpy")
