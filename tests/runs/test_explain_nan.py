"""`explain_nan` names the operation, the module and the step, compiled or not."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.cases import in_c_too

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Applying(nn.Cell):
    def __init__(self, input_size, hidden_size, function):
        super().__init__(input_size, hidden_size)
        self.function, self.w = function, nn.Parameter(mg.ones(1))

    def forward(self, x, h):
        return h + self.function(x * self.w)


class Model(nn.Module):
    def __init__(self, function):
        self.encoder = nn.Recurrent(Applying, 1, 1, function=function)

    def forward(self, odd):
        x = np.ones((12, 1))
        x[7] = odd
        return self.encoder(mg.tensor(x, name="prices"))[0].sum()


@in_c_too(function=[mg.sqrt])
@pytest.mark.parametrize(
    ("function", "odd", "sentence"),
    [
        (mg.log, -2, "log made NaN in encoder (Recurrent) at step 7; its operand was -2"),
        (mg.exp, 100, "forward pass, exp made infinity in encoder (Recurrent) at step 7"),
        (mg.sqrt, 0, "gradient of sqrt came to infinity in encoder (Recurrent) at step 7"),
        (mg.tanh, np.nan, "The data 'prices' held NaN from the start"),
        (mg.tanh, np.nan, "multiply made NaN in encoder (Recurrent) at step 7"),
    ],
)
def test_it_names_the_operation_module_and_step(function, odd, sentence, on_backend):
    model = on_backend(Model(function))
    assert sentence in mg.explain_nan(model(odd))
    assert mg.explain_nan(model(2)) is None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_work_on_a_whole_sequence_has_its_step_too():
    ys, _ = mg.scan(lambda x, h: (h - x,) * 2, np.ones(9), mg.tensor(4.5, requires_grad=True))
    assert "log made NaN at step 4;" in mg.explain_nan(mg.log(ys).sum())
    assert "sqrt came to infinity at step 3;" in mg.explain_nan(mg.sqrt((ys - 0.5) ** 2).sum())


def test_masks_and_padding_are_no_fault():
    x = np.ones((3, 2, 1))
    x[1:, 1] = np.nan
    outputs, _ = nn.GRU(1, 2)(x, lengths=[3, 1])
    masked = mg.where(np.array([True, False]), outputs, -np.inf)
    assert mg.explain_nan(F.cross_entropy(masked, np.zeros((3, 2), int))) is None
    assert "log made NaN" in mg.explain_nan(mg.log(mg.softmax(masked, -1) - 2).sum())


def test_a_harmless_overflow_does_not_hide_the_cause():
    w = mg.tensor(1000.0, requires_grad=True)
    harmless = mg.tanh(mg.exp(w.detach()) * w)
    assert "sqrt made NaN" in mg.explain_nan(harmless + mg.sqrt(-w))
    frozen = nn.Tanh()(mg.exp(nn.ReLU()(w.detach())))
    assert "exp made infinity" in (sentence := mg.explain_nan(frozen * w))
    assert "reaches neither" in sentence


def test_an_exploding_gradient_is_found_where_it_overflows():
    layer = nn.RNN(1, 1, nonlinearity="identity", bias=False)
    layer.weight_hh_l0.data = [[1e10]]
    sentence = mg.explain_nan(layer(np.zeros((9, 1)))[1].sum())
    assert "gradient of affine came to infinity in RNN at step 5" in sentence  # 1e40 is too large


def test_a_weight_that_is_already_nan_and_a_tensor_without_a_graph():
    layer = nn.Linear(2, 1)
    layer.bias.data = [np.nan]
    assert "The weight 'bias' held NaN" in mg.explain_nan(layer(np.ones(2)).sum())
    with mg.no_grad():
        assert "outside no_grad" in mg.explain_nan(layer(np.ones(2)).sum())
