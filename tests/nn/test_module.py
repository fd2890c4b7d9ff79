"""Modules: finding parameters, switching modes, and state dicts."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.autograd.checking import assert_close


class Holder(nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def names(module):
    return [name for name, _ in module.named_parameters()]


def small_model():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def test_parameters_are_named_by_path_in_order_of_assignment():
    model = Holder(scale=nn.Parameter(1.0), body=small_model(), constant=mg.ones(2))
    assert names(model) == ["scale", "body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias"]
    assert list(model.state_dict()) == [*names(model), "constant"]


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda layer: [layer], "0"),
        (lambda layer: (1, layer), "1"),
        (lambda layer: {"a": [layer]}, "a.0"),
        (lambda layer: nn.ModuleList([layer]), "0"),
    ],
)
def test_layers_in_containers_are_trained(wrap, path):
    layer = nn.Linear(1, 1, bias=False)
    model, before = Holder(layers=wrap(layer)), layer.weight.item()
    layer([2.0]).backward()
    optim.SGD(model.parameters(), lr=1).step()
    assert layer.weight.item() == pytest.approx(before - 2)
    assert names(model) == [f"layers.{path}.weight"]
    model.eval().double()
    assert not layer.training and layer.weight.dtype == np.float64


def test_a_layer_appended_later_is_found():
    model = Holder(layers=[])
    assert names(model) == []
    model.layers.append(nn.Linear(1, 1, bias=False))
    assert names(model) == ["layers.0.weight"]


def test_layers_in_a_set_are_refused():
    with pytest.raises(TypeError, match="ModuleList"):
        names(Holder(layers={nn.Linear(1, 1)}))


def test_a_link_to_the_parent_is_harmless():
    model = Holder(child=Holder(w=nn.Parameter(1.0)))
    model.child.parent = model
    assert names(model.eval()) == ["child.w"]
    assert "Holder" in repr(model)


def test_a_tied_parameter_is_listed_once_and_stepped_once():
    model = Holder(a=nn.Linear(1, 1, bias=False), b=nn.Linear(1, 1, bias=False))
    model.b.weight = model.a.weight
    before = model.a.weight.item()
    (model.a([1.0]) + model.b([2.0])).backward()
    optim.SGD([*model.a.parameters(), *model.b.parameters()], lr=1).step()
    assert names(model) == ["a.weight"]
    assert model.b.weight.item() == pytest.approx(before - 3)

    twin = copy.deepcopy(model)
    assert twin.a.weight is twin.b.weight is not model.a.weight
    assert list(model.state_dict()) == ["a.weight", "b.weight"]  # as in PyTorch
    with pytest.raises(ValueError, match="tied"):
        model.load_state_dict({"a.weight": [[1.0]], "b.weight": [[2.0]]})


def test_a_parameter_cannot_be_replaced_by_something_untrained():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"weight.*nn\.Parameter"):
        layer.weight = layer.weight * 2
    weight, before = layer.weight, layer.weight.item()
    with mg.no_grad():
        layer.weight *= 2
    assert layer.weight is weight and weight.item() == 2 * before


def test_a_parameter_is_a_new_leaf():
    source = mg.ones(2, requires_grad=True)
    parameter = nn.Parameter(source * 2)
    parameter.sum().backward()
    assert source.grad is None
    assert_close(parameter.grad, [1, 1])


def test_modes_and_zero_grad_reach_every_module():
    model = Holder(body=small_model())
    assert model.eval() is model and not model.body[1].training
    assert model.train() is model and model.body[1].training
    model.body(np.ones(3)).sum().backward()
    model.zero_grad()
    assert [each.grad for each in model.parameters()] == [None] * 4


def test_casting_keeps_the_parameters_that_an_optimiser_holds():
    layer = nn.Linear(1, 1, bias=False)
    optimiser, before = optim.SGD(layer.parameters(), lr=1), layer.weight.item()
    layer([1.0]).backward()
    held = layer.weight.data
    assert layer.double()([1]).dtype == layer.weight.grad.dtype == np.float64
    optimiser.step()
    assert layer.weight.data.item() == before - 1 and held.dtype == np.float32
    assert layer.float()(np.ones(1)).dtype == layer.weight.grad.dtype == np.float32


def test_state_dicts_are_copied_both_ways_and_cast():
    source, target, x = small_model().double(), small_model(), np.ones(3)
    expected, state = source(x), source.state_dict()
    target.load_state_dict(state)
    for array in state.values():
        assert type(array) is np.ndarray
        array[...] = 0
    assert_close(source(x), expected, 0)
    assert_close(target(x), expected, 1e-6)
    assert target[0].weight.dtype == np.float32


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("2.bias"), "2.bias is missing"),
        (lambda state: state.update(extra=np.ones(1)), "extra is not"),
        (
            lambda state: state.update({"2.bias": np.ones(1)}),
            r"2.bias has shape \(1,\), not \(2,\)",
        ),
        (lambda state: state.update({"2.bias": ["a", "b"]}), "2.bias holds"),
        (lambda state: state.update({"2.bias": [1j, 1j]}), "2.bias holds complex"),
    ],
)
def test_a_refused_state_changes_nothing(damage, message):
    model, state = small_model(), small_model().state_dict()
    before = model.state_dict()
    damage(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), before)


def test_a_path_is_not_a_state():
    with pytest.raises(TypeError, match=r"mg\.load"):
        small_model().load_state_dict("weights.safetensors")


def test_repr_shows_the_tree():
    assert repr(Holder(rnn=nn.LSTM(3, 5, batch_first=True), head=small_model()[1:])) == (
        "Holder(\n"
        "  (rnn): LSTM(3, 5, batch_first=True)\n"
        "  (head): Sequential(\n"
        "    (0): Tanh()\n"
        "    (1): Linear(5, 2)\n"
        "  )\n"
        ")"
    )


def test_a_module_list_is_a_list_of_modules():
    a, b, c = nn.Tanh(), nn.ReLU(), nn.Tanh()
    layers = nn.ModuleList([a]).append(b).extend([a])
    layers[2] = c
    assert (list(layers), len(layers), layers[-1], list(layers[:2])) == ([a, b, c], 3, c, [a, b])
    with pytest.raises(TypeError, match="holds modules"):
        layers.append(mg.tanh)
    with pytest.raises(NotImplementedError, match="forward"):
        layers(np.ones(1))


@pytest.mark.parametrize("name", ["a.weight", "b.weight"])
def test_a_tied_parameter_loads_from_any_one_of_its_names(name):
    model = Holder(a=nn.Linear(1, 1, bias=False), b=nn.Linear(1, 1, bias=False))
    model.b.weight = model.a.weight
    model.load_state_dict({name: [[7.0]]})
    assert model.a.weight.item() == 7
    with pytest.raises(ValueError, match=f"{name} is missing"):
        model.load_state_dict({})


def test_a_cast_that_overflows_half_way_changes_nothing():
    model = Holder(a=nn.Parameter(0.1, dtype="float64"), b=nn.Parameter(1e300, dtype="float64"))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        model.float()
    assert model.a.item() == 0.1


def test_a_load_that_overflows_half_way_changes_nothing():
    model = Holder(a=nn.Parameter(1.0), b=nn.Parameter(1.0))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        model.load_state_dict({"a": 2.0, "b": 1e300})
    assert model.a.item() == 1


@pytest.mark.parametrize(
    "name",
    ["modules", "parameters", "train", "_backend", "_dtype", "_attribute", "_members", "_step"],
)
def test_a_users_attributes_are_left_alone(name):
    class Model(Holder):
        def forward(self, x, state):
            return self.rnn(x, state)

    model = Model(rnn=nn.LSTM(1, 2))
    cell = model.rnn.cells[0]
    for module in model, model.rnn, cell:
        setattr(module, name, "mine")
    nn.init.chrono_(model, 10).eval().double().compile("numpy")
    ((outputs, _),) = mg.truncated(model, np.ones((3, 1, 1)), every=3)
    assert outputs.dtype == np.float64 and mg.compiler.programs(outputs) and not cell.training
    outputs.sum().backward()
    model.float().zero_grad()
    model.load_state_dict(model.state_dict())
    assert cell.weight_hh.grad is None and "LSTM(1, 2)" in repr(model)
    assert [getattr(module, name) for module in (model, model.rnn, cell)] == ["mine"] * 3


def test_layers_in_an_attribute_called_modules():
    model = Holder(modules=[nn.Linear(1, 1, bias=False)]).eval()
    assert names(model) == ["modules.0.weight"] and not model.modules[0].training


def test_eval_does_not_overwrite_a_users_attribute_called_training():
    model = Holder(inner=Holder(training=[1, 2]))
    with pytest.raises(TypeError, match=r"Holder\.training.*another name"):
        model.eval()
    assert model.training and model.inner.training == [1, 2]


def test_loading_without_strict_lists_the_names_that_pytorch_does(torch):
    ours, theirs = (x.Sequential(x.Linear(2, 3), x.Linear(3, 1)) for x in (nn, torch.nn))
    ours.register_buffer("scale", mg.ones(1))
    theirs.register_buffer("scale", torch.ones(1))
    before, state = ours.state_dict(), {"0.bias": np.arange(3.0), "head": np.ones(1)}
    with pytest.raises(ValueError, match=r"nothing was loaded: 1\.bias has shape"):
        ours.load_state_dict(state | {"1.bias": np.ones(2)}, strict=False)
    assert ours[0].bias.numpy().tolist() == before["0.bias"].tolist()

    found = ours.load_state_dict(state, strict=False)
    expected = theirs.load_state_dict({x: torch.tensor(state[x]) for x in state}, strict=False)
    assert sorted(found.missing_keys) == sorted(expected.missing_keys)
    assert found.unexpected_keys == expected.unexpected_keys
    np.testing.assert_equal(ours.state_dict(), before | {"0.bias": state["0.bias"]})
    assert ours.load_state_dict(before) == ([], [])
