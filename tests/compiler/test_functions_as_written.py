"""A function that cannot be compiled runs as written, with each effect once and one warning."""

import dataclasses
import math
import warnings
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import CompileError
from tests.cases import in_c_too
from tests.compiler.comparing import Runs, described


class Sign(optim.Optimizer):
    def update(self, value, grad, state):
        return value - np.sign(grad)


def branch_on_a_returned_number(x, w, log):
    number = (x * w).sum().item()
    if math.floor(number) % 2:
        return number, x
    return number, -x


def two_updates(x, w, log):
    for _ in range(2):
        (x * w * w).sum().backward()
        log["sgd"].step()


def own_optimizer(x, w, log):
    (x * w).sum().backward()
    log["sign"].step()


def write_to_data(x, w, log):
    w.data -= 1


def write_to_an_array(x, w, log):
    x[0] += 1
    return w * x


def clip_and_branch(x, w, log):
    (x * w).sum().backward()
    return w * 2 if nn.utils.clip_grad_norm_(w, 1) > 2 else w * 3


def logging_step(x, w, log):
    return mg.scan(lambda x, h: (log["list"].append(1) or h, h * w + x), x, w)


AS_WRITTEN = {
    "reads": lambda x, w, log: w * 2 if (x * w).sum() > 0 else w * 3,
    "reads|a number": lambda x, w, log: w * (x * w).sum().item(),
    "reads|an exponent": lambda x, w, log: math.exp((x * w).detach().sum()),
    "reads|an array": lambda x, w, log: w * 2 if x.sum() > 0 else w * 3,
    "reads|np.asarray": lambda x, w, log: w * np.asarray(x),
    "reads|a sort in place": lambda x, w, log: (x.sort(), w * x),
    "reads|out": lambda x, w, log: w * np.multiply(x, 2, x),
    "reads|a write of the same": lambda x, w, log: w * x.clip(-99, 99, x),
    "reads|a tensor": lambda x, w, log: np.hypot(x, w.detach()),
    "reads|a returned number": branch_on_a_returned_number,
    "reads|.data": write_to_data,
    "reads|a write": write_to_an_array,
    "changes": lambda x, w, log: (log["list"].append(len(log["list"])), w * x),
    "changes|a dict": lambda x, w, log: log.update(count=log["count"] + 1),
    "changes|a rate": lambda x, w, log: setattr(log["sgd"], "lr", log["sgd"].lr / 2),
    "changes|a generator": lambda x, w, log: w * log["rng"].random(),
    "changes|in a step": logging_step,
    "seeds": lambda x, w, log: (mg.manual_seed(1), mg.rand(2)),
    "print": lambda x, w, log: print("", end=""),
    "mg.grad": lambda x, w, log: mg.grad((w * w * x).sum(), w),
    "norm": clip_and_branch,
    "after stepping": two_updates,
    "Sign": own_optimizer,
    "returns a set": lambda x, w, log: {1},
}


def effects(name, backend):
    mg.manual_seed(0)
    w, rng, seen = nn.Parameter(np.ones(2)), np.random.default_rng(0), []
    log = {"list": [], "count": 0, "rng": rng, "sgd": optim.SGD([w], 0.1), "sign": Sign([w])}
    function = AS_WRITTEN[name]
    fast = mg.compile(lambda x: function(x, w, log), backend)
    for x in np.random.default_rng(1).normal(size=(12, 2)) * 3:
        seen.append(described([fast(x), x, w, w.grad, log["list"], log["count"], log["sgd"].lr]))
    return seen


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_what_cannot_be_compiled_runs_as_written_with_one_warning(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert effects(name, "auto") == effects(name, None)
    (warning,) = caught
    assert name.partition("|")[0] in str(warning.message) and warning.filename == __file__
    with pytest.raises(CompileError, match=name.partition("|")[0]):
        effects(name, "numpy")


def test_an_array_divided_by_a_tensor_is_a_tensor_either_way():
    w, x = mg.tensor([2.0]), np.array([5.0])
    assert described(mg.compile(lambda x: x // w, "numpy")(x)) == described(x // w)


def test_a_dict_that_the_function_fills():
    fast = mg.compile(lambda batch: batch.update(y=mg.tensor(batch["x"]) + 1))
    with pytest.warns(UserWarning, match="changes a list or a dict"):
        for n in range(4):
            fast(batch := {"x": np.full(1, n)})
            assert type(batch["x"]) is np.ndarray and batch["y"].item() == n + 1


@in_c_too()
def test_an_error_that_the_function_catches(compiled):
    def story(backend):
        w, embed = nn.Parameter([1.0]), nn.Embedding(2, 1)
        embed.weight.data = [[1], [2]]
        optimizer = optim.SGD([w], 1)

        @mg.compile(backend=backend)
        def update(x, ids):
            try:
                x = x * embed(ids)
            except IndexError:
                x = x * 10
            optimizer.zero_grad()
            (w * x).sum().backward()
            try:
                nn.utils.clip_grad_norm_([w], 100)
            except FloatingPointError:
                return
            optimizer.step()

        for x, id in [(np.nan, 0), (1, 9), (1, 0), (1, 1), (1, 0), (np.nan, 1), (1, 9), (1, 1)]:
            update(mg.tensor([float(x)]), np.array([id]))
        return w.item()

    assert story(compiled) == story(None) == 1 - 26


@pytest.mark.filterwarnings("ignore:This step runs as written.*catches")
@pytest.mark.parametrize("ids", [[9, 1, 0, 1], [1, 0, 9, 1]])
def test_an_error_that_a_step_catches(ids):
    embed = nn.Embedding(2, 3)

    def step(id, h):
        h = h + mg.rand(3)
        try:
            return h, h + embed(id)
        except IndexError:
            return h, -h

    def run(backend):
        mg.manual_seed(0)
        return described([mg.scan(step, ids, mg.zeros(3), backend=backend)[1], mg.rand(1)])

    assert run("auto") == run(None)


@dataclasses.dataclass
class Batch:
    x: np.ndarray


@pytest.mark.parametrize("argument", [float, lambda n: Batch(np.full(1, n))])
def test_a_function_that_is_never_the_same_twice_says_so(argument):
    fast, kept = mg.compile(lambda a: mg.ones(1) * getattr(a, "x", a)), []
    with pytest.warns(UserWarning, match="changed at every call") as caught:
        for n in range(100):
            given = argument(n)
            kept += [weakref.ref(given)] if isinstance(given, Batch) else []
            assert fast(given).item() == n
    assert len(caught) == 1 and sum(each() is not None for each in kept) < 20


def test_a_state_may_be_detached_inside_and_its_graph_is_let_go():
    layer, runs, state = nn.GRU(1, 2), Runs(), mg.zeros(1, 3, 2)

    @mg.compile(backend="numpy")
    def window(x, state):
        runs()
        layer.train()
        outputs, state = layer(x, mg.detach(state))
        layer.zero_grad()
        outputs.sum().backward()
        return state

    inputs = []
    for _ in range(6):
        inputs.append(weakref.ref((x := mg.ones(4, 3, 1)).node.value))
        state = window(x, state)
    assert runs.count == 2 and [each() is None for each in inputs[:-2]] == [True] * 4
    assert mg.history(state.sum())[0].values["h"].shape == (4, 3, 2)


def test_a_compiled_module_is_not_taken_for_a_module():
    fast, model = mg.compile(nn.Linear(2, 1)), nn.Module()
    for misuse in (lambda: fast.eval(), lambda: setattr(fast, "bias", None)):
        with pytest.raises(AttributeError, match="not a module"):
            misuse()
    with pytest.raises(TypeError, match="hides its module's parameters"):
        model.layer = fast
