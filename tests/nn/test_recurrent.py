"""What `Recurrent` adds to a cell: layouts, stacking, directions, lengths, names and checks."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.autograd.checking import (
    assert_close,
    assert_first_order,
    assert_slopes,
    leaf,
    members,
    weighted_sum,
)
from tests.cases import enough, in_c_too
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, as_state, each_kind, make, random_states


@pytest.fixture
def x(rng):
    return rng.normal(size=(STEPS, BATCH, INPUTS))


@in_c_too()
@each_kind
def test_a_whole_layer_against_finite_differences(kind, on_backend, x, rng):
    layer = on_backend(make(kind))
    inputs = [leaf(each) for each in (x[:3], *random_states(layer, rng))]

    def loss(x, *others):
        outputs, final = layer(x, as_state(inputs[1:]))
        return weighted_sum(outputs, *members(final))

    assert mg.gradcheck(loss, [*inputs, *layer.parameters()])


@each_kind
def test_a_penalty_on_the_input_gradient(kind, on_backend, x):
    layer, x = on_backend(make(kind)), leaf(x[:2])

    def penalty():
        (by_x,) = mg.grad(weighted_sum(layer(x, lengths=[1, 2])[0]), x, create_graph=True)
        return (by_x * by_x).sum()

    assert penalty().item() > 1e-3
    assert_slopes(penalty, [x, *layer.parameters()])


@in_c_too(kind=["lstm"])
@each_kind
def test_a_stacked_bidirectional_layer_is_a_loop_over_its_cells(kind, on_backend, x):
    layer = on_backend(make(kind, num_layers=2, bidirectional=True))
    outputs, final = layer(x)

    def run(cell, xs):
        state, hs = None, []
        for row in xs:
            state = cell(row, state)
            hs.append(members(state)[0].numpy())
        finals.append([each.numpy() for each in members(state)])
        return np.array(hs)

    finals = []
    for ahead, back in (layer.cells[:2], layer.cells[2:]):
        x = np.concatenate([run(ahead, x), run(back, x[::-1])[::-1]], -1)
    assert_close(outputs, x)
    assert_close(mg.stack(members(final), 1), finals)


@in_c_too(kind=["lstm"])
@pytest.mark.parametrize(
    ("kind", "lengths"),
    [("rnn", [2, 0]), ("lstm", [3, 1]), ("lstm", [0, STEPS]), ("gru", [3, 1])],
    ids=str,
)
def test_with_lengths_each_row_equals_its_solo_run(kind, lengths, on_backend, x, rng):
    layer = on_backend(make(kind, num_layers=2, bidirectional=True))
    x[np.arange(STEPS)[:, None] >= lengths] = np.nan
    x, start = leaf(x), [leaf(each) for each in random_states(layer, rng)]
    outputs, final = layer(x, as_state(start), lengths)

    solo_loss = 0
    for row, length in enumerate(lengths):
        state = [each[:, row] for each in start]
        if length:
            solo, state = layer(x[:length, row], as_state(state))
            state = members(state)
            assert_close(outputs[:length, row], solo)
            solo_loss += solo.sum()
        assert not outputs.numpy()[length:, row].any()
        assert_close(mg.stack(members(final))[:, :, row], mg.stack(state))
        solo_loss += mg.stack(state).sin().sum()
    loss, inputs = (
        outputs.sum() + mg.stack(members(final)).sin().sum(),
        [x, *start, *layer.parameters()],
    )
    for actual, expected in zip(mg.grad(loss, inputs), mg.grad(solo_loss, inputs)):
        assert_close(actual, expected)


@pytest.mark.parametrize("lengths", [2, [2]])
def test_an_unbatched_sequence_with_a_length(lengths, on_backend, x):
    layer = on_backend(make("gru"))
    assert_close(layer(x[:, 0], lengths=lengths)[1], layer(x[:2, 0])[1])


@enough(kind=["lstm"])
@each_kind
def test_a_sequence_can_be_continued_from_the_final_state(kind, on_backend, x):
    layer = on_backend(make(kind, num_layers=2))

    def in_two_parts(x):
        first, state = layer(x[:1])
        return mg.concatenate([first, layer(x[1:], state)[0]])

    assert_close(in_two_parts(x), layer(x)[0])
    assert_first_order(in_two_parts, x[:2])


@in_c_too(kind=["lstm"])
@each_kind
def test_a_float32_layer_casts_input_and_state(kind, on_backend, x, rng):
    narrow, wide = on_backend(make(kind, dtype=None)), make(kind)
    wide.load_state_dict(narrow.state_dict())
    state, results = as_state(random_states(wide, rng)), []
    for layer, dtype in [(narrow, np.float32), (wide, np.float64)]:
        outputs, final = layer(leaf(x), state)
        results.append([outputs, *members(final), *mg.grad(outputs.sum(), layer.parameters())])
        assert all(each.dtype == dtype for each in results[-1])
    for single, double in zip(*results):
        assert_close(single, double, 1e-4)


def test_an_empty_batch(on_backend):
    layer = on_backend(make("lstm"))
    outputs, (h, _) = layer(np.zeros((STEPS, 0, INPUTS)))
    outputs.sum().backward()
    assert (outputs.shape, h.shape) == ((STEPS, 0, HIDDEN), (1, 0, HIDDEN))
    assert_close(layer.weight_hh_l0.grad, np.zeros((4 * HIDDEN, HIDDEN)))


@pytest.mark.parametrize("frozen", ["weight_hh_l0", "_l0", "bias", "_l"])
def test_frozen_parameters_get_no_gradient_and_change_no_other(frozen, on_backend, x):
    layer, x = on_backend(make("lstm", num_layers=2)), leaf(x)
    tensors = {"x": x, **dict(layer.named_parameters())}
    expected = mg.grad(layer(x)[0].sum(), tensors.values())
    for name, tensor in tensors.items():
        tensor.requires_grad = frozen not in name
    layer(x)[0].sum().backward()
    for (name, tensor), gradient in zip(tensors.items(), expected):
        if frozen in name:
            assert tensor.grad is None
        else:
            assert_close(tensor.grad, gradient)


def test_writes_between_forward_and_backward_change_no_gradient(on_backend, x):
    layer = on_backend(make("gru"))
    expected = mg.grad(layer(x)[0].sum(), layer.parameters())
    outputs, _ = layer(x)
    loss = outputs.sum()
    x[...] = outputs.data[...] = layer.weight_hh_l0.data[...] = 9
    layer.load_state_dict(make("gru").state_dict())
    layer(x)[0].sum()  # nor does another forward pass
    for times in (1, 2):
        loss.backward()
        for parameter, gradient in zip(layer.parameters(), expected):
            assert_close(parameter.grad, times * gradient)


def test_a_state_carried_over_a_step_has_to_be_detached(on_backend, x):
    layer = on_backend(make("lstm"))
    outputs, state = layer(x)
    outputs.sum().backward()
    optim.SGD(layer.parameters(), lr=0.1).step()
    layer.zero_grad()
    with pytest.raises(RuntimeError, match=r"state.*mg\.detach"):
        layer(x, state)[0].sum().backward()
    assert layer.weight_hh_l0.grad is None
    layer(x, mg.detach(state))[0].sum().backward()
    assert layer.weight_hh_l0.grad.any()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_used_layer_is_independent(clone, on_backend, x):
    layer = on_backend(make("lstm", num_layers=2))
    expected, _ = layer(x)
    twin = clone(layer)
    outputs, _ = twin(x)
    assert_close(outputs, expected, 0)
    outputs.sum().backward()
    optim.SGD(twin.parameters(), lr=1).step()
    assert layer.weight_hh_l0.grad is None
    assert_close(layer(x)[0], expected, 0)
    assert not np.allclose(twin(x)[0].numpy(), expected.numpy())


def test_threads_share_a_layer(on_backend, rng):
    layer, xs = on_backend(make("lstm")), rng.normal(size=(8, 30, BATCH, INPUTS))

    def gradient(x):
        return mg.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0].numpy()

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(gradient, xs))
    assert_close(together, [gradient(x) for x in xs])


def test_parameters_are_read_and_replaced_by_name(on_backend, x):
    layer = on_backend(make("rnn", num_layers=2, bidirectional=True))
    assert layer.weight_hh_l1_reverse is layer.cells[3].weight_hh
    assert not hasattr(layer, "weight_hh_l2")
    layer.weight_hh_l1 = replacement = nn.Parameter(np.eye(HIDDEN))
    layer(x)[0].sum().backward()
    assert dict(layer.named_parameters())["weight_hh_l1"] is replacement
    assert replacement.grad.any()
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        layer.weight_hh_l0 = mg.zeros(HIDDEN, HIDDEN)


@pytest.mark.parametrize(("options", "expected"), [({}, 1), ({"forget_bias": -2.5}, -2.5)])
def test_the_two_forget_biases_start_with_the_given_sum(options, expected):
    for cell in make("lstm", num_layers=2, bidirectional=True, **options).cells:
        gates = (cell.bias_ih.data + cell.bias_hh.data).reshape(4, HIDDEN)
        assert_close(gates[1], np.full(HIDDEN, expected))
        assert len(np.unique(gates)) == 3 * HIDDEN + 1


def test_weights_start_uniform_within_one_over_root_hidden():
    for parameter in nn.LSTM(3, 100, forget_bias=None).parameters():
        assert 0.095 < np.abs(parameter.data).max() <= 0.1
        assert parameter.data.std() == pytest.approx(0.1 / 3**0.5, rel=0.1)


def test_the_two_forms_of_gru_cannot_be_confused():
    usual, textbook = nn.GRU(3, 5), nn.GRU(3, 5, variant="textbook")
    assert "pytorch" in repr(usual) and "textbook" in repr(textbook)
    assert {name: each.shape for name, each in textbook.state_dict().items()} == {
        "weight_ih_l0": (15, 3),
        "weight_hh_l0": (10, 5),
        "weight_hn_l0": (5, 5),
        "bias_l0": (15,),
    }
    for source, target in [(usual, textbook), (textbook, usual)]:
        with pytest.raises(ValueError, match="weight_hn_l0"):
            target.load_state_dict(source.state_dict())


H = np.zeros((1, 2, 5))


@pytest.mark.parametrize(
    ("kind", "shape", "state", "message"),
    [
        ("rnn", (6, 2, 4), None, r"RNN expects 3 feature.*\(6, 2, 4\)"),
        ("rnn", (3,), None, r"\(time, batch, 3\).*\(3,\)"),
        ("rnn", (6, 2, 1, 3), None, r"\(time, batch, 3\).*\(6, 2, 1, 3\)"),
        ("rnn", (0, 2, 3), None, "at least one step"),
        ("rnn", (6, 2, 3), H[0], r"\(1, 2, 5\).*\(2, 5\)"),
        ("rnn", (6, 2, 3), H[:, :1], r"\(1, 2, 5\).*\(1, 1, 5\)"),
        ("rnn", (6, 3), H, r"\(1, 5\).*\(1, 2, 5\)"),
        ("gru", (6, 2, 3), (H, H), "one tensor, h"),
        ("lstm", (6, 2, 3), H, r"a tuple \(h, c\)"),
        ("lstm", (6, 2, 3), (H, H[..., :4]), r"state c.*\(1, 2, 5\).*\(1, 2, 4\)"),
    ],
)
def test_bad_input(kind, shape, state, message, on_backend):
    with pytest.raises(ValueError, match=message):
        on_backend(make(kind))(np.zeros(shape), state)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.RNN(3, 0), ValueError, "hidden_size.*0"),
        (lambda: nn.RNN(3.5, 5), ValueError, "input_size.*3.5"),
        (lambda: nn.RNN(3, 5, 0), ValueError, "num_layers"),
        (lambda: nn.RNN(3, 5, nonlinearity="gelu"), ValueError, "'tanh'.*'gelu'"),
        (lambda: nn.GRU(3, 5, variant="keras"), ValueError, "'textbook'.*'keras'"),
        (lambda: nn.GRU(3, 5, 2, dropout=1.5), ValueError, "dropout.*1.5"),
        (lambda: nn.GRU(3, 5, recurrent_dropout=-1), ValueError, "recurrent_dropout"),
        (lambda: nn.LSTM(3, 5, dtype=int), TypeError, "float32 or float64"),
        (lambda: nn.LSTM(3, 5, proj_size=2), TypeError, "proj_size"),
        (lambda: nn.Recurrent(nn.RNNCell(3, 5), 3, 5), TypeError, "subclass of nn.Cell"),
        (lambda: nn.RNNCell(3, 5)(np.zeros((6, 2, 3))), ValueError, "one step.*use a layer"),
        (lambda: nn.RNNCell(3, 5)(np.zeros((2, 3)), H[0, :1]), ValueError, r"\(2, 5\).*\(1, 5\)"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(("name", "value"), [("recurrent_dropout", 0.5), ("nonlinearity", "relu")])
def test_a_cells_option_set_on_the_layer_is_refused(name, value):
    with pytest.raises(AttributeError, match=r"would do nothing.*layer\.cells"):
        setattr(nn.RNN(1, 2), name, value)
