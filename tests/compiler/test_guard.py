"""One trace stands for every step only if nothing that the step can reach changes.

Each function under `@impure` makes a `tick` that counts up, and keeps its count in another place.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import math
import os
import pathlib
import random
import sys
import threading
import time
import types
from typing import NamedTuple

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.compiler import CompileError
from tests.cases import enough
from tests.compiler.comparing import assert_same, assert_same_layer, assert_same_scan, variable

IMPURE = []
COUNT = 0


def impure(make):
    IMPURE.append(make)
    return make


def counter():
    return itertools.count().__next__


def bump(owner):
    owner.n += 1
    return owner.n


@impure
def a_list():
    log = []
    return lambda: log.append(0) or len(log)


@impure
def a_nonlocal():
    n = 0

    def tick():
        nonlocal n
        n += 1
        return n

    return tick


@impure
def a_global():
    def tick():
        global COUNT
        COUNT += 1
        return COUNT

    return tick


@impure
def a_global_by_its_name():
    return lambda: globals().update(COUNT=globals()["COUNT"] + 1) or globals()["COUNT"]


@impure
def a_default():
    return lambda log=[]: log.append(0) or len(log)


@impure
def a_keyword_default():
    return lambda *, log=[]: log.append(0) or len(log)


@impure
def a_function_attribute():
    def tick():
        return bump(tick)

    tick.n = 0
    return tick


@impure
def an_instance():
    return functools.partial(bump, types.SimpleNamespace(n=0))


@impure
def a_slot():
    owner = type("Slotted", (), {"__slots__": ("n",)})()
    owner.n = 0
    return lambda: bump(owner)


@impure
def a_class_attribute():
    owner = type("Counted", (), {"n": 0})()
    return lambda: bump(type(owner))


@impure
def a_base_class():
    base = type("Base", (), {"log": []})
    owner = type("Derived", (base,), {})()
    return lambda: owner.log.append(0) or len(owner.log)


@impure
def a_property():
    owner = type("Clock", (), {"n": 0, "now": property(bump)})()
    return lambda: owner.now


@impure
def a_missing_attribute():
    owner = type("Clock", (), {"n": 0, "__getattr__": lambda self, name: bump(self)})()
    return lambda: owner.now


@impure
def a_constructor():
    class Numbered:
        n = 0

        def __init__(self):
            self.number = bump(Numbered)

    return lambda: Numbered().number


@impure
def a_metaclass():
    kind = type("Meta", (type,), {"n": 0, "now": property(bump)})("Clock", (), {})
    return lambda: kind.now


@impure
def a_metaclass_with_an_iterator():
    tick = counter()
    kind = type("Meta", (type,), {"now": property(lambda _: tick())})("Clock", (), {})
    return lambda: kind.now


@impure
def a_call_that_is_a_static_method():
    return type("Clock", (), {"__call__": staticmethod(counter())})()


@impure
def a_call_that_is_a_partial_method():
    return type("Clock", (), {"n": 0, "__call__": functools.partialmethod(bump)})()


@impure
def a_call_that_is_added_after_a_first_use():
    owner = type("Clock", (), {"n": 0})()
    mg.scan(lambda x, h: (h, h + owner.n), mg.ones(2), 0.0, backend="numpy")
    type(owner).__call__ = staticmethod(counter())
    return owner


@impure
def a_method_of_an_enum():
    tick = counter()

    class Mode(enum.Enum):
        ON = 1

        def now(self):
            return tick()

    return Mode.ON.now


@impure
def a_subclass_of_float():
    rate = type("Rate", (float,), {"n": 0})(0.5)
    return lambda: bump(rate)


@impure
def another_module():
    module = types.ModuleType("settings")
    module.n = 0
    return lambda: bump(module)


@impure
def a_dict():
    seen = collections.Counter()
    return lambda: seen.update("a") or seen["a"]


@impure
def a_dict_within_a_tuple():
    held = ({"n": 0},)
    return lambda: held[0].update(n=held[0]["n"] + 1) or held[0]["n"]


@impure
def a_set():
    seen = set()
    return lambda: seen.add(len(seen)) or len(seen)


@impure
def a_deque():
    ring = collections.deque(range(99))
    return lambda: ring.rotate(-1) or ring[0]


@impure
def a_long_list():
    return list(range(20_000, 0, -1)).pop


@impure
def an_array():
    n = np.zeros(1)
    return lambda: np.add(n, 1, out=n)[0]


@impure
def a_bytearray():
    log = bytearray()
    return lambda: log.append(0) or len(log)


@impure
def the_data_of_a_tensor():
    n = mg.zeros(1)
    return lambda: np.add(n.data, 1, out=n.data)[0]


@impure
def the_grad_of_a_tensor():
    n = mg.zeros(1, requires_grad=True)
    return lambda: n.sum().backward() or n.grad[0]


@impure
def a_bound_method():
    return types.MethodType(bump, types.SimpleNamespace(n=0))


@impure
def an_iterator():
    numbers = iter(range(99))
    return lambda: next(numbers)


@impure
def a_generator():
    numbers = (n for n in range(99))
    return lambda: next(numbers)


@impure
def a_cache():
    cached = functools.cache(lambda n: n)
    return lambda: cached(cached.cache_info().currsize)


@impure
def a_thread_local():
    local = threading.local()
    local.n = 0
    return lambda: bump(local)


@impure
def a_context_variable():
    n = contextvars.ContextVar("n", default=0)
    return lambda: n.set(n.get() + 1) and n.get()


@impure
def the_environment():
    def tick():
        os.environ["TICKS"] += "."
        return len(os.environ["TICKS"])

    return tick


@impure
def an_import():
    def tick():
        import ticking

        return ticking.tick()

    return tick


@impure
def getattr_with_a_computed_name():
    owner, name = types.SimpleNamespace(hidden=counter()), "HIDDEN"
    return lambda: getattr(owner, name.lower())()


@impure
def getattribute():
    owner = types.SimpleNamespace(hidden=counter())
    return lambda: owner.__getattribute__("hidden")()


@impure
def a_vectorized_function():
    tick = counter()
    return functools.partial(np.vectorize(lambda _: tick(), otypes=[int]), 0)


@impure
def a_module_within_a_sequential():
    tick = counter()
    clock = type("Clock", (nn.Module,), {"forward": lambda self, x: tick()})
    return functools.partial(nn.Sequential(nn.Sequential(clock())), 0)


@impure
def a_function_under_no_grad():
    return mg.no_grad()(a_nonlocal())


@pytest.fixture
def places(monkeypatch):
    monkeypatch.setenv("TICKS", "")
    monkeypatch.setitem(sys.modules, "ticking", types.SimpleNamespace(tick=counter()))


def total(step):
    """The last output of six steps, which must run as written."""
    with pytest.warns(UserWarning, match="runs as written"):
        return mg.scan(step, mg.ones(6), 0.0, backend="auto")[0].numpy()[-1]


@pytest.mark.parametrize("make", IMPURE)
def test_a_change_at_a_late_step_of_a_later_call(make, places):
    def step(x, h):
        h = h + x if tick() < switch else h - x
        return h, h

    tick, switch = make(), math.inf
    assert total(step) == 6
    switch = tick() + 6  # which the last of the next six ticks reaches
    assert total(step) == 4
    with pytest.raises(CompileError):
        mg.scan(step, mg.ones(6), 0.0, backend="numpy")


GENERATOR, COIN = np.random.default_rng(0), random.Random(0)
DRAWS = {
    "random": lambda: random.random(),
    "a Random": lambda: COIN.random(),
    "np.random": lambda: np.random.rand(),
    "a Generator": lambda: GENERATOR.random(),
    "urandom": lambda: int.from_bytes(os.urandom(3), "big"),
    "time": lambda: time.perf_counter_ns() % 2**24,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_of_another_library_is_made_at_each_step(name):
    with pytest.warns(UserWarning, match="runs as written"):
        draw = DRAWS[name]
        ys, _ = mg.scan(lambda x, h: (x * draw(), h), np.ones(6), 0.0, backend="auto")
    assert len(set(ys.numpy())) > 1


@pytest.mark.parametrize("where", ["state", "xs"])
def test_a_method_of_a_named_tuple_that_the_step_is_given(where):
    tick = counter()

    class Given(NamedTuple):
        value: mg.Tensor

        def scaled(self):
            return self.value * tick()

    with pytest.warns(UserWarning, match="runs as written"):
        if where == "state":
            step, xs, state = lambda x, s: (s.scaled(), s), mg.ones(6), Given(mg.ones(()))
        else:
            step, xs, state = lambda x, h: (x.scaled(), h), Given(mg.ones(6)), 0.0
        ys, _ = mg.scan(step, xs, state, backend="auto")
    assert ys.numpy().tolist() == list(range(6))


class Gated(nn.Cell):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.mix = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh())
        self.rng, self.losses = np.random.default_rng(0), [0.5] * 50_000  # which no step uses

    def gain(self):
        return 0.5

    def forward(self, x, h):
        return self.mix(x + h) * self.gain()


@enough(method=["forward"])
@pytest.mark.parametrize("on", ["class", "instance"])
@pytest.mark.parametrize("method", ["gain", "forward"])
def test_a_cells_method_that_is_overridden_after_a_pure_run(method, on):
    def late(self, *args):
        return getattr(Gated, method)(self, *args) * (1 if tick() < 5 else 2)

    kind, tick = type("Derived", (Gated,), {}), counter()
    layer = nn.Recurrent(kind, 3, 3).compile("numpy")
    layer(mg.ones(6, 3))
    (cell,) = layer.cells
    setattr(*((kind, method, late) if on == "class" else (cell, method, late.__get__(cell))))
    with pytest.raises(CompileError, match="can reach tick"):
        layer(mg.ones(6, 3))


# Ordinary steps must not pay for all this.


@dataclasses.dataclass
class Settings:
    rate: float = 0.5
    gains: tuple = (1, 2)
    folder: pathlib.Path = pathlib.Path()  # which no step reads
    output: object = sys.stderr


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSettings:
    rate: float = 0.5


class Pair(NamedTuple):
    first: object
    second: object


class Kind(enum.Enum):
    SOFT, HARD = 1, 2


class Level(enum.IntEnum):
    LOW = 1


SETTINGS, FROZEN, PAIR, TABLE = Settings(), FrozenSettings(), Pair(0.5, 2), {"f": [mg.tanh]}
WORDS = {str(number): number for number in range(30_000)}
KIND, GAINS, HALF = Kind.SOFT, np.arange(3.0), np.float32(0.5)
PURE = {
    "math": lambda h: h / math.sqrt(h.shape[-1]),
    "numpy": lambda h: np.tanh(h) * np.arange(3) + np.sum(np.eye(3), 0) * GAINS * HALF,
    "minigrad": lambda h: F.linear(mg.softmax(h, -1), mg.ones(3, 3)),
    "builtins": lambda h: sum(x * float(n) for n, x in enumerate([h] * min(len(h), 2))),
    "a dataclass": lambda h: h * SETTINGS.rate * SETTINGS.gains[1],
    "a frozen dataclass with slots": lambda h: h * FROZEN.rate,
    "a named tuple": lambda h: Pair(h, h).second * PAIR.first,
    "an enum": lambda h: h * KIND.value * int(Level.LOW) if KIND is Kind.SOFT else h,
    "a table of functions": lambda h: TABLE["f"][0](h),
    "a partial": functools.partial(mg.softmax, axis=-1),
    "no_grad": mg.no_grad()(lambda h: h * 2),
    "a vocabulary": lambda h: h * WORDS["7"] / len(WORDS),
    "a generator that is not drawn from": lambda h: h * GENERATOR.random() if h.ndim > 9 else h,
    "a message": lambda h: h.named(f"h{h.ndim}"),
    "functools": lambda h: functools.reduce(mg.add, map(functools.partial(mg.add, 1), [h, h])),
}


@pytest.mark.parametrize("name", PURE)
def test_a_pure_step_is_compiled(name, rng):
    function, xs = PURE[name], variable(rng, 5, 2, 3)
    assert_same_scan(lambda x, h: (h, function(h) + x), xs, variable(rng, 2, 3), "numpy")


def test_a_pure_step_on_named_tuples_is_compiled(rng):
    xs, state = (Pair(variable(rng, *shape), variable(rng, *shape)) for shape in [(5, 3), (3,)])
    assert_same_scan(lambda x, s: (s.first, Pair(s.second, x.first)), xs, state, "numpy")


class Decoder(nn.Module):
    """Its step names `self`, and its `forward` uses much that the step does not."""

    def __init__(self):
        self.cell, self.settings = nn.GRUCell(3, 3, dtype="float64"), Settings()
        self.vocabulary = [Pair(str(number), []) for number in range(30_000)]
        self.generator, self.batches = np.random.default_rng(0), (n for n in range(99))
        self.corpus = np.zeros(1 << 23)

    def forward(self, xs, backend):
        def step(x, h):
            h = self.cell(x, h) * self.settings.rate
            return h, h

        print(next(self.batches), self.generator.random(), len(self.vocabulary), self.corpus[0])
        return mg.scan(step, xs, xs[0], backend=backend)


def test_what_a_model_holds_and_its_step_never_reads_is_no_obstacle(rng):
    model, xs = Decoder(), variable(rng, 5, 2, 3)
    assert_same(lambda backend: model(xs, backend), "numpy", [xs, *model.cell.parameters()])


class Halved(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(x, h) / 2


@enough(cell=[nn.LSTMCell, Gated, Halved])
@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell, Gated, Halved])
def test_a_pure_cell_is_compiled(cell, rng):
    layer, x = nn.Recurrent(cell, 3, 3), variable(rng, 5, 2, 3, dtype="float32")
    for lengths in [None, [5, 2]]:
        assert_same_layer(layer, x, "numpy", lengths=lengths)
