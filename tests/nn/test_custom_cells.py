"""A user's own cell gets everything that the built-in ones have."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close, assert_slopes, leaf, weighted_sum
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, LayerNormLSTMCell


class Accumulator(nn.Cell):
    """No parameters."""

    def forward(self, x, h):
        return h + x


class FastWeights(nn.Cell):
    """A learnt initial state, a state that is a matrix, and an option."""

    state_names = ("h", "memory")

    def __init__(self, input_size, hidden_size, decay):
        super().__init__(input_size, hidden_size)
        self.decay = decay
        self.key = nn.Linear(input_size, hidden_size)
        self.start = nn.Parameter(mg.randn(hidden_size))

    def initial_state(self, batch_size):
        size = self.hidden_size
        return self.start.broadcast_to((batch_size, size)), mg.zeros(batch_size, size, size)

    def forward(self, x, state):
        h, memory = state
        key = self.key(x)
        memory = self.decay * memory + h[:, :, None] * key[:, None]
        return mg.tanh((memory @ key[:, :, None])[..., 0]), memory


def test_the_gradients_of_a_layer_norm_lstm_stacked_bidirectional_and_ragged(on_backend, rng):
    layer = on_backend(nn.Recurrent(LayerNormLSTMCell, 1, 3, 2, bidirectional=True).double())
    x = leaf(rng.normal(size=(2, BATCH, 1)))

    def loss():
        outputs, (h, c) = layer(x, lengths=[1, 2])
        return weighted_sum(outputs, h, c)

    assert_slopes(loss, [x, *layer.parameters()])


def test_parameters_take_the_suffix_of_their_layer_and_direction():
    layer = nn.Recurrent(FastWeights, INPUTS, HIDDEN, 2, bidirectional=True, decay=0.5)
    assert list(layer.state_dict()) == [
        name + suffix
        for suffix in ("_l0", "_l0_reverse", "_l1", "_l1_reverse")
        for name in ("key.weight", "key.bias", "start")
    ]
    assert layer.state_dict()["key.weight_l1"].shape == (HIDDEN, 2 * HIDDEN)
    assert layer.start_l1 is layer.cells[2].start
    assert (
        repr(layer) == "Recurrent(FastWeights, 3, 5, num_layers=2, bidirectional=True, decay=0.5)"
    )


def test_a_cell_with_its_own_initial_state_and_state_shapes(backend, rng):
    layer = nn.Recurrent(FastWeights, INPUTS, HIDDEN, dtype="float64", decay=0.5)
    layer.compile("auto" if backend == "native" else backend)  # C has no product for each row
    x, lengths = rng.normal(size=(STEPS, BATCH, INPUTS)), [STEPS, 2]
    outputs, (_, final_memory) = layer(x, lengths=lengths)

    weights = layer.state_dict()
    for row, length in enumerate(lengths):
        h, memory = weights["start_l0"], 0
        for t in range(length):
            key = weights["key.weight_l0"] @ x[t, row] + weights["key.bias_l0"]
            memory = 0.5 * memory + np.outer(h, key)
            h = np.tanh(memory @ key)
            assert_close(outputs[t, row], h)
        assert_close(final_memory[0, row], memory)
    assert_close(layer.cells[0](x[0])[0], outputs[0])
    assert_close(layer(x[2:], layer(x[:2])[1])[0][:, 0], outputs[2:, 0])
    assert mg.gradcheck(lambda _: layer(x, lengths=lengths)[1][0], [layer.start_l0])


def test_a_cell_without_parameters(on_backend, rng):
    x = rng.normal(size=(STEPS, BATCH, INPUTS))
    layer = on_backend(nn.Recurrent(Accumulator, INPUTS, INPUTS, 2, dtype="float64"))
    assert_close(layer(x)[0], x.cumsum(0).cumsum(0))


def test_an_integer_input_does_not_round_the_state(on_backend):
    x, h = np.ones((2, INPUTS), int), np.full((1, INPUTS), 0.5)
    assert_close(on_backend(nn.Recurrent(Accumulator, INPUTS, INPUTS))(x, h)[1], h + 2)
    assert_close(Accumulator(INPUTS, INPUTS)(x[:1], h), h + 1)


def test_a_cell_made_of_cells(on_backend, rng):
    class Wrapped(nn.Cell):
        def __init__(self, input_size, hidden_size):
            super().__init__(input_size, hidden_size)
            self.inner = nn.GRUCell(input_size, hidden_size)

        def forward(self, x, h):
            return self.inner(x, h)

    layer, plain = on_backend(nn.Recurrent(Wrapped, INPUTS, HIDDEN)), nn.GRU(INPUTS, HIDDEN)
    layer.load_state_dict({f"inner.{name}": each for name, each in plain.state_dict().items()})
    x = rng.normal(size=(STEPS, BATCH, INPUTS))
    assert_close(layer(x)[0], plain(x)[0], 1e-5)


@pytest.mark.parametrize(
    ("names", "forward", "message"),
    [
        (("h",), lambda h: (h, h), "one tensor, h"),
        (("h",), lambda h: None, "None"),
        (("h",), lambda h: h[:, :1], r"\(2, 5\).*\(2, 1\)"),
        (("h", "c"), lambda state: state[0], r"a tuple \(h, c\)"),
        (("h", "c"), lambda state: (state[0], state), r"a tuple \(h, c\)"),
        (("h", "c"), list, "list"),
    ],
)
def test_a_cell_that_returns_the_wrong_thing(names, forward, message, on_backend):
    class Faulty(nn.Cell):
        state_names = names

        def forward(self, x, state):
            return forward(state)

    with pytest.raises(ValueError, match=rf"Faulty\.forward.*{message}"):
        on_backend(nn.Recurrent(Faulty, INPUTS, HIDDEN))(np.zeros((STEPS, BATCH, INPUTS)))
    with pytest.raises(ValueError, match=rf"Faulty\.forward.*{message}"):
        Faulty(INPUTS, HIDDEN)(np.zeros((BATCH, INPUTS)))


@pytest.mark.parametrize("state", [mg.zeros(HIDDEN), (mg.zeros(BATCH, HIDDEN),) * 2, None])
def test_a_wrong_initial_state(state):
    class Faulty(Accumulator):
        def initial_state(self, batch_size):
            return state

    with pytest.raises(ValueError, match=r"Faulty\.initial_state"):
        Faulty(HIDDEN, HIDDEN)(np.zeros((BATCH, HIDDEN)))


def test_a_cell_that_skips_the_base_class_init_is_told_so():
    class Forgetful(nn.Cell):
        def __init__(self, input_size, hidden_size):
            self.linear = nn.Linear(input_size, hidden_size)

    with pytest.raises(AttributeError, match=r"Forgetful.__init__ must first call super"):
        nn.Recurrent(Forgetful, 2, 3)


class Delay(nn.Cell):
    """Its second state is as wide as its input, which differs from layer to layer."""

    state_names = ("h", "previous")

    def initial_state(self, batch_size):
        return mg.zeros(batch_size, self.hidden_size), mg.zeros(batch_size, self.input_size)

    def forward(self, x, state):
        h, previous = state
        return h + previous.sum(-1, keepdims=True), x


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_states_of_different_shapes_come_as_a_tuple_and_go_back_in(batch, on_backend, rng):
    layer = on_backend(nn.Recurrent(Delay, 3, 4, num_layers=2, dtype="float64"))
    x = rng.normal(size=(6, *batch, 3))
    levels = [x]
    for _ in range(2):  # each layer gives the sum of all its earlier inputs
        sums = levels[-1].sum(-1, keepdims=True)
        levels.append((sums.cumsum(0) - sums).repeat(4, -1))

    _, state = layer(x[:3])
    outputs, (h, previous) = layer(x[3:], mg.detach(state))
    assert_close(outputs, levels[2][3:])
    assert_close(h, np.stack([levels[1][-1], levels[2][-1]]))
    assert type(previous) is tuple
    for actual, level in zip(previous, levels[:2], strict=True):
        assert_close(actual, level[-1])
    windows = [window for window, _ in mg.truncated(layer, x, every=2, depth=3)]
    assert_close(mg.concatenate(windows), levels[2])

    with pytest.raises(ValueError, match=r"a tuple \(previous\[0\], previous\[1\]\)"):
        layer(x, (h, h))
    with pytest.raises(ValueError, match=r"previous\[0\] of shape"):
        layer(x, (h, previous[::-1]))


def test_a_lone_state_that_widens_with_each_layer(on_backend):
    class Total(Accumulator):
        def initial_state(self, batch_size):
            return mg.zeros(batch_size, self.input_size)

    layer = on_backend(nn.Recurrent(Total, 1, 1, num_layers=2, bidirectional=True))
    start = tuple(leaf(np.zeros((1, width)), "float32") for width in (1, 1, 2, 2))
    _, state = layer(np.ones((3, 1, 1)), start)
    assert [each.numpy().tolist() for each in state] == [[[3]], [[3]], [[6, 6]], [[6, 6]]]
    state[2].sum().backward()
    assert start[0].grad.item() == start[1].grad.item() == 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("cell", "options", "fan"), [(nn.GRUCell, {}, 5), (FastWeights, {"decay": 0.5}, 3)]
)
def test_weights_are_drawn_in_the_layers_dtype(cell, options, fan, dtype):
    mg.manual_seed(7)
    first = next(nn.Recurrent(cell, 3, 5, dtype=dtype, **options).parameters()).numpy()
    bound = 1 / np.sqrt(fan)
    expected = np.random.default_rng(7).uniform(-bound, bound, first.shape).astype(dtype)
    np.testing.assert_array_equal(first, expected, strict=True)


def test_a_layers_dtype_does_not_outlast_its_construction():
    with pytest.raises(ValueError, match="hidden_size"):
        nn.GRU(3, 0, dtype="float64")
    assert nn.Linear(1, 1).weight.dtype == np.float32
