"""Buffers: the plain tensors that a module saves, loads and casts."""

import copy
import pickle
from abc import ABC
from collections import deque, namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn.utils import functional_call

pytestmark = pytest.mark.filterwarnings("error")

Pair = namedtuple("Pair", "h c")


class Holder(nn.Module):
    def __init__(self, **members):
        for name, member in members.items():
            setattr(self, name, member)


class Stateful(nn.Module):
    def __init__(self):
        self.mixing, self.readout = mg.randn(3, 3), nn.Linear(3, 1)
        self.h = self.start = mg.zeros(1, 3)
        self.previous, self.log = None, []

    def forward(self, x):
        self.previous, self.h = self.h, mg.tanh(x + self.h @ self.mixing)
        self.last_output = self.readout(self.h)
        self.log.append(self.last_output)
        return self.last_output


class ReservoirCell(nn.Cell):
    def __init__(self, input_size, hidden_size, gain=None):
        super().__init__(input_size, hidden_size)
        self.linear = nn.Linear(input_size, hidden_size)
        self.mixing = mg.randn(hidden_size, hidden_size)
        self.gain = 1.0 if gain is None else gain

    def forward(self, x, h):
        return mg.tanh(self.linear(x) + self.gain * h @ self.mixing)


def test_a_model_that_has_run_goes_on_in_a_new_one(tmp_path):
    used, fresh, x = Stateful(), Stateful(), mg.randn(5, 3)
    used(x), used(x)
    mg.save(used.state_dict(), tmp_path / "model")
    saved = mg.load(tmp_path / "model")
    assert saved.keys() == {"readout.weight", "readout.bias", "mixing", "h", "start"}
    fresh.load_state_dict(saved)
    assert fresh.h.shape == (5, 3) and not fresh.h.requires_grad
    assert_equal(fresh.start.numpy(), np.zeros((1, 3)))
    assert_equal(fresh(x).numpy(), used(x).numpy())
    assert len(list(fresh.parameters())) == 2


@pytest.mark.parametrize(
    ("wrap", "key", "name"),
    [
        (lambda t: [t], 0, "held.0"),
        (lambda t: ("other", t), 1, "held.1"),
        (lambda t: Pair(None, t), 1, "held.1"),
        (lambda t: deque([t], 4), 0, "held.0"),
        (lambda t: {"a.b": t}, "a.b", "held.a.b"),
    ],
)
def test_a_container_is_copied_and_stays_shared(wrap, key, name):
    mine = wrap(mg.ones(2))
    model = Holder(held=mine, inner=Holder(held=mine))
    assert list(model.state_dict()) == [name, f"inner.{name}"]
    model.double().load_state_dict({name: [7, 8, 9]})
    assert type(model.held) is type(mine) and model.held[key] is model.inner.held[key]
    assert model.held is model.inner.held or isinstance(mine, tuple)
    assert model.held[key].dtype == np.float64 and list(model.held[key].numpy()) == [7, 8, 9]
    assert mine[key].dtype == np.float32 and list(mine[key].numpy()) == [1, 1]


def test_nested_containers_beside_layers():
    layer = nn.Linear(1, 1, bias=False)
    model = Holder(parts={"a": [(mg.ones(1), mg.ones(1)), layer]})
    model.load_state_dict({"parts.a.0.0": 2, "parts.a.0.1": 3, "parts.a.1.weight": [[4]]})
    (first, second), kept = model.parts["a"]
    assert (first.item(), second.item(), layer.weight.item()) == (2, 3, 4) and kept is layer


def test_loading_one_model_leaves_another_that_has_the_same_tensor():
    mask = mg.ones(1, name="mask")
    one, other = Holder(mask=mask), Holder(mask=mask)
    one.double().load_state_dict({"mask": [5.0]})
    assert other.mask is mask and (mask.item(), mask.dtype) == (1, np.float32)
    assert one.mask.name == "mask"


def test_only_floats_are_cast_and_no_value_is_cut_to_an_integer():
    model = Holder(ids=mg.tensor([1]), keep=mg.tensor([True]), total=mg.tensor(0), x=mg.ones(1))
    model.double().load_state_dict({"ids": [2], "keep": [False], "total": 0.5, "x": [1]})
    assert [each.dtype.kind for each in model.state_dict().values()] == ["i", "b", "f", "f"]
    assert model.total.item() == 0.5 and model.x.dtype == np.float64


def test_a_leaf_that_an_optimiser_holds_changes_in_place():
    leaf = mg.ones(1, requires_grad=True)
    model, optimiser = Holder(w=leaf), optim.SGD([leaf], lr=1)
    model.double().load_state_dict({"w": [5.0]})
    (2 * model.w).sum().backward()
    optimiser.step()
    assert (model.w.item(), model.w.dtype) == (3, np.float64)
    model.load_state_dict({"w": [1.0, 2.0]})
    assert model.w.shape == (2,) and model.w.requires_grad


def test_a_cast_keeps_a_computed_tensor_on_the_graph():
    source = mg.ones(1, requires_grad=True)
    model = Holder(w=mg.ones(1))
    model.w = 3 * source
    model.double().w.sum().backward()
    assert source.grad == 3


def test_an_earlier_checkpoint_loads_with_a_warning():
    model = Holder(w=nn.Parameter(1.0), inner=Holder(mask=mg.tensor(3.0)))
    with pytest.raises(UserWarning):  # A warning that is made an error comes before any change.
        model.load_state_dict({"w": 2.0})
    assert model.w.item() == 1
    with pytest.warns(UserWarning, match=r"lacks the buffers inner\.mask") as caught:
        model.load_state_dict({"w": 2.0})
    assert (model.w.item(), model.inner.mask.item(), caught[0].filename) == (2, 3, __file__)


def test_a_model_that_has_reset_its_state_still_loads():
    model = Holder(h=mg.ones(1), pair=(mg.ones(1), mg.ones(1)))
    state = model.state_dict()
    model.h = model.pair = None
    model.load_state_dict(model.double().state_dict())
    del model.h
    model.load_state_dict(state)
    assert [(x.item(), x.dtype) for x in (model.h, *model.pair)] == [(1, np.float64)] * 3


def test_a_buffer_that_comes_to_hold_the_state_of_an_lstm():
    class Stream(nn.Module):
        def __init__(self):
            self.lstm = nn.LSTM(2, 3)
            self.register_buffer("h", None)

        def forward(self, x):
            y, state = self.lstm(x, self.h)
            self.h = mg.detach(state)
            return y

    used, fresh, x = Stream(), Stream(), mg.randn(4, 1, 2)
    used(x)
    fresh.double().load_state_dict(used.state_dict())
    assert type(fresh.h) is tuple and used.state_dict().keys() >= {"h.0", "h.1"}
    assert {each.dtype.name for each in (*fresh.h, *used.double().h)} == {"float64"}
    assert_equal(fresh(x).numpy(), used(x).numpy())


@pytest.mark.parametrize(
    ("start", "grow"),
    [
        (None, lambda a, b: (a, (b, b))),
        ([], lambda a, b: [a] * 11 + [b]),
        ([mg.ones(1)], lambda a, b: [a, (a, b)]),
        ((), lambda a, b: (a, b)),
        (deque(maxlen=2), lambda a, b: deque([a, b], 2)),
        ({}, lambda a, b: {"c": a, "h": (a, b)}),
    ],
)
def test_a_buffer_grows_to_what_was_saved(start, grow):
    class Cell(ReservoirCell):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.register_buffer("memory", start)

    used, fresh = (Holder(layer=nn.Recurrent(Cell, 1, 1, bidirectional=True)) for _ in range(2))
    used.layer.memory_l0_reverse = grow(mg.tensor([2.0]), mg.tensor([3.0]))
    fresh.load_state_dict(dict(sorted(used.state_dict().items())))
    assert repr(fresh.layer.memory_l0_reverse) == repr(used.layer.memory_l0_reverse)
    assert repr(fresh.layer.memory_l0) == repr(start)


def test_what_is_appended_to_a_list_of_buffers_is_saved():
    model = Holder(memory=[mg.ones(1)])
    model.memory.append(mg.zeros(1))
    assert model.state_dict() == {"memory.0": 1, "memory.1": 0}


def test_a_shared_list_that_grows_stays_shared():
    memory = [mg.ones(1)]
    model = Holder(a=memory, b=memory)
    model.load_state_dict({"a.0": 2.0, "a.1": 3.0, "b.0": 2.0, "b.1": 3.0})
    assert model.a is model.b and [each.item() for each in model.a] == [2, 3]


@pytest.mark.parametrize(
    ("start", "key"),
    [(None, "a"), (None, "1"), ({}, "0"), (deque(maxlen=0), "0"), (Pair(None, None), "2")],
)
def test_a_buffer_that_cannot_make_room_is_refused(start, key):
    model = Holder()
    model.register_buffer("h", start)
    with pytest.raises(ValueError, match=rf"h\.{key} is not one of.*same containers"):
        model.load_state_dict({f"h.{key}": 1.0})
    assert model.h is start


def test_an_empty_buffer_of_a_model_that_was_never_cast_takes_the_saved_dtype():
    model = Holder()
    model.register_buffer("h", None)
    model.load_state_dict({"h": np.float64(0.1)})
    assert model.h.item() == 0.1


@pytest.mark.parametrize("kind", [mg.tensor, nn.Parameter])
def test_two_tensors_are_never_saved_under_one_name(kind):
    with pytest.raises(ValueError, match=r"saved as held\.1"):
        Holder(held={1: kind(1.0), "1": kind(2.0)}).state_dict()


def test_what_is_computed_from_a_parameter_is_no_buffer_and_keeps_its_gradient():
    w = nn.Parameter([[1.0, 2.0]])
    model = Holder(w=w, wt=w.T, mixed=[3 * w, mg.ones(1)], h=mg.zeros(1))
    model.h = w.sum()  # A buffer stays one.
    assert list(model.state_dict()) == ["w", "mixed.1", "h"]
    model.load_state_dict(model.state_dict())
    (model.wt.sum() + model.mixed[0].sum()).backward()
    assert w.grad.tolist() == [[4, 4]]


@pytest.mark.parametrize("bad", [{"b": "text"}, {"b": 1e300}, {"w": [1, 2]}, {"extra": 1}])
def test_a_load_that_fails_changes_nothing(bad):
    model = Holder(w=nn.Parameter(1.0), a=mg.tensor(1.0), b=mg.tensor(1.0))
    with np.errstate(over="raise"), pytest.raises((ValueError, FloatingPointError)):
        model.load_state_dict({"w": 2.0, "a": 2.0, "b": 2.0} | bad)
    assert model.state_dict() == {"w": 1, "a": 1, "b": 1}


def test_a_cast_that_fails_changes_nothing():
    model = Holder(w=nn.Parameter(1.0), a=mg.tensor(1.0), b=mg.tensor(1e300, "float64")).double()
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        model.float()
    assert model.w.dtype == model.a.dtype == np.float64


def test_register_buffer_agrees_with_pytorch(torch):
    def build(lib):
        model = lib.nn.Sequential(lib.nn.Linear(1, 1))
        model[0].register_buffer("kept", lib.ones(2))
        model[0].register_buffer("left", lib.ones(2), persistent=False)
        model.register_buffer("count", lib.tensor(3))
        model.register_buffer("later", None)
        model.register_buffer("never", None)
        model.later = lib.ones(3)
        return model.double()

    ours, theirs = build(mg), build(torch)
    ours.load_state_dict({name: each.numpy() for name, each in theirs.state_dict().items()})
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, array in ours.state_dict().items():
        assert_equal(array, theirs.state_dict()[name].numpy(), strict=True)
    assert_equal(ours[0].left.numpy(), theirs[0].left.numpy(), strict=True)


def test_opting_out_and_in():
    class Model(Holder):
        def __init__(self):
            super().__init__(mask=mg.ones(1), array=np.ones(1), table=np.ones(1))
            self.register_buffer("mask", self.mask, persistent=False)
            self.register_buffer("masks", [mg.ones(1)], persistent=False)
            self.masks.append(mg.ones(1))
            self.register_buffer("table", self.table)
            self.register_buffer("h", None)

    used, fresh = Model(), Model()
    used.h, used.cache = mg.ones(4), mg.ones(1)
    assert list(used.state_dict()) == ["table", "h"]
    fresh.load_state_dict(used.state_dict())
    assert fresh.h.shape == (4,) and fresh.double().masks[1].dtype == np.float64
    with pytest.raises(ValueError, match="mask is not one of"):
        fresh.load_state_dict({**used.state_dict(), "mask": [1.0]})


@pytest.mark.parametrize("name", ["", "a.b", 3, "weight", "forward"])
def test_a_buffer_needs_a_free_name(name):
    with pytest.raises(ValueError, match="name"):
        nn.Linear(1, 1).register_buffer(name, mg.ones(1))


@pytest.mark.parametrize(
    "value",
    [
        nn.Parameter(1.0),
        2 * nn.Parameter(1.0),
        "text",
        nn.Tanh(),
        (np.zeros(2), np.zeros(2)),
        [1.0],
    ],
)
def test_what_cannot_be_a_buffer(value):
    model = Holder()
    with pytest.raises(TypeError):
        model.register_buffer("a", value)
    assert vars(model) == {}


def test_subclasses_and_dataclasses():
    class Trained(Holder, ABC):
        def __init__(self):
            super().__init__(w=mg.ones(1), fixed=mg.ones(1))
            self.w = nn.Parameter(self.w)

    @dataclass
    class Fields(nn.Module):
        mask: mg.Tensor = field(default_factory=lambda: mg.ones(1))

    @dataclass
    class Derived(Fields):
        def __post_init__(self):
            self.twice = 2 * self.mask

    assert list(Trained().state_dict()) == ["w", "fixed"]
    assert list(Fields().state_dict()) == ["mask"]
    assert list(Derived().double().state_dict()) == ["mask", "twice"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_same_buffers(clone):
    model = Stateful()
    model(mg.ones(2, 3))
    twin = clone(model)
    assert_equal(twin.state_dict(), model.state_dict())
    twin.register_buffer("more", mg.ones(1))
    assert twin.double().h.dtype != model.h.dtype and "more" not in model.state_dict()


def test_the_buffers_of_cells(on_backend):
    def build():
        options = {"bidirectional": True, "dtype": "float64", "gain": mg.rand(1)}
        return on_backend(nn.Recurrent(ReservoirCell, 2, 3, 2, **options))

    used, fresh, x = build(), build(), mg.randn(4, 2, 2)
    state = used.state_dict()
    assert {name for name in state if "linear" not in name} == {
        name + end
        for name in ("mixing", "gain")
        for end in ("_l0", "_l0_reverse", "_l1", "_l1_reverse")
    }
    assert {each.dtype.name for each in state.values()} == {"float64"}
    fresh(x), fresh(x)  # A compiled layer remembers its traces, with the old buffers in them.
    fresh.load_state_dict(state)
    assert_allclose(fresh(x)[0].numpy(), used(x)[0].numpy(), 1e-12)

    assert fresh.mixing_l1 is fresh.cells[2].mixing
    fresh.register_buffer("mixing_l1", mg.zeros(3, 3), persistent=False)
    assert not fresh.cells[2].mixing.numpy().any() and "mixing_l1" not in fresh.state_dict()


def test_functional_call_takes_buffers_and_puts_them_back():
    model, x = Stateful(), np.ones((2, 3), "float32")
    before, h = dict(vars(model)), np.full((2, 3), 0.5)
    mixing = mg.tensor(np.eye(3), requires_grad=True)
    functional_call(model, {"mixing": mixing, "h": h}, x).sum().backward()
    slope = (1 - np.tanh(1.5) ** 2) * model.readout.weight.numpy()
    assert_allclose(mixing.grad, np.ones((3, 1)) * slope, 1e-5)
    assert all(getattr(model, name) is before[name] for name in ("mixing", "h", "start"))


def test_functional_call_keeps_buffers_tied():
    class Sum(Holder):
        def forward(self):
            return self.a + self.inner.b[0]

    one = mg.ones(1)
    model = Sum(a=one, inner=Holder(b=[one]))
    assert functional_call(model, {"a": [4.0]}, ()).item() == 8
    assert model().item() == 2


def test_the_code_of_equations_takes_a_state_dict_with_buffers():
    cell, xs, derived = ReservoirCell(2, 3).double(), np.ones((4, 2)), {}
    exec(mg.equations(cell).code, derived)
    grads = derived["bptt"](cell.state_dict(), xs, (np.zeros(3),), np.ones((4, 3)))
    h, loss = None, 0
    for x in xs:
        h = cell(x, h)
        loss = loss + h.sum()
    loss.backward()
    assert grads.keys() == {"linear.weight", "linear.bias"}
    assert_allclose(grads["linear.weight"], cell.linear.weight.grad)
