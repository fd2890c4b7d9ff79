"""One program serves every length, batch size and source length, and no other shape."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import in_c_too
from tests.compiler.comparing import assert_same_layer, assert_same_scan, program_of, variable


def test_a_layer_has_one_program_for_every_length_and_batch_size(compiled, rng):
    layer, programs = nn.LSTM(3, 5, dtype="float64"), set()
    for steps, batch in [(4, 2), (2, 5), (1, 3), (5, 20), (3, 1)]:  # some equal the layer's sizes
        outputs, *_ = assert_same_layer(layer, variable(rng, steps, batch, 3), compiled)
        programs.add(program_of(outputs))
    assert len(programs) == 1


@pytest.mark.parametrize("time_first", [False, True])
def test_attention_has_one_program_for_every_source_length(time_first, compiled, rng):
    w, programs = variable(rng, 4, 4), set()

    def step(x, h):
        keys = source.swapaxes(0, 1) if time_first else source
        scores = mg.where(is_real, (keys @ (h @ w)[..., None])[..., 0], -np.inf)
        h = mg.tanh(x + mg.einsum("bs,bsh->bh", mg.softmax(scores, -1), keys))
        return h, h

    for batch, length in [(3, 5), (4, 4), (2, 19), (7, 2), (3, 8)]:
        source = variable(rng, *[batch, length][:: -1 if time_first else 1], 4)
        is_real = np.arange(length) <= rng.integers(length, size=(batch, 1))
        xs, h = variable(rng, 3, batch, 4), variable(rng, batch, 4)
        programs.add(program_of(assert_same_scan(step, xs, h, compiled, [w, source])[0]))
    assert len(programs) == 1


def test_a_batch_that_is_merged_with_heads_may_change(compiled, rng):
    w, programs = variable(rng, 3, 3), set()

    def step(x, h):
        h = mg.tanh(x + (h.reshape(-1, 3) @ w).reshape(h.shape))
        return h, h

    for batch in (5, 6, 4):
        xs, h = variable(rng, 3, batch, 6), variable(rng, batch, 6)
        programs.add(program_of(assert_same_scan(step, xs, h, compiled, [w])[0]))
    assert len(programs) == 1


@in_c_too()
def test_convolving_shifting_and_slicing_along_a_source_need_one_program(compiled, rng):
    conv, programs = nn.Conv1d(1, 1, 3, padding=1, dtype="float64"), set()

    def step(x, a):
        shifted = mg.pad(a[:, :-1], [(0, 0), (1, 0)]) + mg.roll(a, 2, 1) * a[:, -1:]
        a = mg.softmax(conv(a[:, None])[:, 0] + shifted + x, -1)
        return a[:, -2], a

    for batch, length in [(3, 9), (5, 5), (2, 19), (4, 3)]:
        xs, a = variable(rng, 3, batch, length), variable(rng, batch, length)
        programs.add(program_of(assert_same_scan(step, xs, a, compiled, [conv.weight])[0]))
    assert len(programs) == 1


def test_a_slice_that_is_as_long_as_the_batch_is_not_taken_for_it(c_compiler, rng):
    def step(x, h):
        return h, mg.tanh(h + (x * x)[1 : 1 + len(h), None])

    assert_same_scan(step, variable(rng, 3, 80), variable(rng, 70, 3), "native")


def test_what_all_the_rows_share_is_worked_out_once(c_compiler, rng):
    def step(inputs, h):
        x, shared = inputs
        return shared[0] @ w + shared[1], mg.tanh(h + x)

    w, xs = mg.randn(3, 3, dtype="float64"), (variable(rng, 4, 5, 3), variable(rng, 4, 2, 3))
    assert_same_scan(step, xs, variable(rng, 5, 3), "native")


# Steps whose operations are the same at every size, though their meaning is not.
SHIFTY = {
    "a slice": lambda h: h + h[:, 1:].sum(),
    "a slice from the middle": lambda h: h * h[:, h.shape[1] // 2 :][:, :1],
    "the last row": lambda h: h * h[-1],
    "a reshape": lambda h: h.reshape(h.shape[::-1]).T,
    "broadcasting": lambda h: h + h.sum(0)[: h.shape[1] % 2 * 9 + 1],
    "a mean": lambda h: h - h.mean(0),
    "running products": lambda h: mg.cumprod(mg.tile(mg.cos(h / 9), 17), 1)[:, -1:] + h,
}


@pytest.mark.parametrize("name", SHIFTY)
def test_sizes_that_were_equal_by_chance_may_part(name, rng):
    def step(x, h):
        return h, mg.tanh(x + SHIFTY[name](h))

    for shape in [(3, 3), (2, 3), (3, 2), (1, 3), (4, 4), (3, 1), (2, 6)]:
        assert_same_scan(step, variable(rng, 3, *shape), variable(rng, *shape), "numpy")


def test_an_empty_batch_does_not_take_the_program_of_a_full_one(c_compiler):
    layer = nn.RNN(3, 5).compile()
    assert program_of(layer(mg.ones(2, 4, 3))[0]).backend == "native"
    outputs, _ = layer(mg.ones(2, 0, 3))
    assert (outputs.shape, program_of(outputs).backend) == ((2, 0, 5), "numpy")
