"""A compiled layer follows every change, and compiles again only when it has to."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.program import CACHE_SIZE
from tests.compiler.comparing import (
    assert_close,
    assert_same,
    assert_same_layer,
    assert_same_scan,
    program_of,
    variable,
)
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, make


@pytest.fixture
def x(rng):
    return variable(rng, STEPS, BATCH, INPUTS)


def take_a_step(layer):
    optim.SGD(layer.parameters(), lr=0.1).step()


def write_one_element(layer):
    layer.weight_hh_l0.data[0, 0] += 1


def load_other_weights(layer):
    layer.load_state_dict(make("lstm").state_dict())


def replace_a_parameter(layer):
    layer.weight_hh_l0 = nn.Parameter(layer.weight_hh_l0.numpy() * 2)


@pytest.mark.parametrize(
    "change", [take_a_step, write_one_element, load_other_weights, replace_a_parameter]
)
def test_new_weights(change, compiled, x):
    layer = make("lstm")
    before, *_ = assert_same_layer(layer, x, compiled)
    change(layer)
    after, *_ = assert_same_layer(layer, x, compiled)
    assert not np.allclose(before.numpy(), after.numpy())
    assert program_of(after) is program_of(before)


def test_another_dtype(compiled, x):
    layer = make("lstm")
    assert_same_layer(layer, x, compiled)
    single = mg.tensor(x.numpy(), "float32", requires_grad=True)
    outputs, *_ = assert_same_layer(layer.float(), single, compiled)
    assert outputs.dtype == np.float32


def test_freezing_and_thawing(compiled, x):
    layer = make("rnn")
    for frozen in ({"weight_hh_l0"}, {"weight_ih_l0", "bias_ih_l0", "bias_hh_l0"}, set()):
        for name, parameter in layer.named_parameters():
            parameter.requires_grad = name not in frozen
        assert_same_layer(layer, x, compiled)
        assert {name for name, each in layer.named_parameters() if each.grad is None} == frozen


def test_training_after_a_run_under_no_grad(compiled, x):
    layer = make("rnn").compile(compiled)
    with mg.no_grad():
        quiet, _ = layer(x)
    outputs, _ = assert_same_layer(layer, x, compiled)
    assert not quiet.requires_grad
    assert_close(quiet.numpy(), outputs.numpy())


def test_train_and_eval_with_a_new_mask_at_each_call(compiled, x):
    layer, seen = make("rnn", recurrent_dropout=0.5), set()
    for seed, training in enumerate([True, False, True]):

        def run(backend, seed=seed):
            mg.manual_seed(seed)
            return *layer.compile(backend)(x), mg.rand(3)  # the generator is left alike too

        layer.train(training)
        seen.add(assert_same(run, compiled, [x, *layer.parameters()])[0].sum().item())
    assert len(seen) == 3


def test_a_changed_attribute(compiled, x):
    layer = make("rnn")
    assert_same_layer(layer, x, compiled)
    layer.cells[0].nonlinearity = "relu"
    outputs, _ = assert_same_layer(layer, x, compiled)
    assert outputs.numpy().min() == 0


def test_a_changed_number_array_or_tensor_in_a_closure(compiled, x, rng):
    def step(x, h):
        return h, mg.tanh(rate * h + x * gains + bias)

    gains, programs = np.ones(INPUTS), set()
    for rate in (0, 1, 0.5):  # noqa: B007
        gains += rng.standard_normal(INPUTS)
        bias = variable(rng, INPUTS)
        ys, _ = assert_same_scan(step, x, np.ones((BATCH, INPUTS)), compiled, [bias])
        programs.add(program_of(ys))
    assert len(programs) == 1


def test_a_changed_slice_or_axis(x):
    def step(x, h):
        return mg.softmax(h, axis)[:, start : start + 1], h + x

    for axis, start in [(0, 0), (1, 0), (1, 2)]:  # noqa: B007
        assert_same_scan(step, x, np.ones((BATCH, INPUTS)), "numpy")


def test_weights_that_are_tied_and_then_not(compiled, x, rng):
    def step(x, h):
        return h, mg.tanh(h * a + x * b)

    a = variable(rng, INPUTS)
    for b in (a, mg.tensor(a.numpy(), requires_grad=True)):
        assert_same_scan(step, x, np.ones((BATCH, INPUTS)), compiled, [a, b])


def test_other_batch_sizes_and_lengths_of_rows(compiled, rng):
    layer = make("gru")
    for batch, lengths in [(1, None), (7, None), (2, [4, 1]), (2, [0, 3]), (2, [0, 0]), (2, None)]:
        assert_same_layer(layer, variable(rng, 4, batch, INPUTS), compiled, lengths=lengths)


def test_one_program_serves_every_length_direction_and_layer_of_one_size(compiled, rng):
    programs = set()
    for steps in (5, 1, 2, 40):
        layer = make("lstm", bidirectional=True)
        outputs, *_ = assert_same_layer(layer, variable(rng, steps, BATCH, INPUTS), compiled)
        programs.update(mg.compiler.programs(outputs))
    assert len(programs) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_has_weights_of_its_own(duplicate, compiled, x):
    layer = make("lstm").compile(compiled)
    expected = layer(x)[0].numpy()
    twin = duplicate(layer)
    write_one_element(layer)
    outputs, _ = twin(x)
    assert program_of(outputs).backend == compiled
    assert_close(outputs.numpy(), expected)


def test_a_built_in_function_survives_pickling():
    assert pickle.loads(pickle.dumps([mg.tanh, mg.maximum])) == [mg.tanh, mg.maximum]


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    def program(width):
        xs = mg.ones(1, width, requires_grad=True)
        return program_of(mg.scan(lambda x, h: (x[::width] * h, h), xs, 2.0, backend="numpy")[0])

    def step(x, h):
        return x * h, h

    xs = mg.ones(2, HIDDEN, 1, requires_grad=True)
    waiting, _ = mg.scan(step, xs, 3.0, backend="numpy")
    favourite, others = program(1), []
    for width in range(2, CACHE_SIZE + 20):
        others.append(weakref.ref(program(width)))
        assert program(1) is favourite
    gc.collect()
    assert sum(each() is not None for each in others) <= CACHE_SIZE

    waiting.sum().backward()  # its program has left the cache
    np.testing.assert_array_equal(xs.grad, np.full(xs.shape, 3))
