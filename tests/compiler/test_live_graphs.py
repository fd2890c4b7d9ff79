"""Runs of one program never share memory with each other, or with anything a user can write to."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from tests.cases import in_c_too
from tests.compiler.comparing import (
    Deterministic,
    assert_close,
    assert_same,
    variable,
    weighted_sum,
)
from tests.nn.models import BATCH, HIDDEN, INPUTS, STEPS, make


def test_two_live_graphs_of_one_layer(compiled, rng):
    layer, xs = make("lstm"), [variable(rng, STEPS, BATCH, INPUTS) for _ in range(2)]

    def run(backend):
        layer.compile(backend)
        first, second = layer(xs[0]), layer(xs[1])
        return first, second, layer(xs[0], second[1])

    assert_same(run, compiled, [*xs, *layer.parameters()])


def test_a_second_backward_adds_the_same_gradient(compiled, rng):
    layer, x = make("lstm").compile(compiled), variable(rng, STEPS, BATCH, INPUTS)
    outputs, state = layer(x)
    loss, leaves = weighted_sum([outputs, *state]), [x, *layer.parameters()]
    loss.backward()
    once = [leaf.grad.copy() for leaf in leaves]
    mg.grad(layer(x * 2)[0].sum(), leaves)
    loss.backward()
    for leaf, grad in zip(leaves, once):
        assert_close(leaf.grad, 2 * grad)


def test_gradients_from_each_output_of_one_run_in_turn(compiled, rng):
    layer, x = make("lstm"), variable(rng, STEPS, BATCH, INPUTS)

    def gradients(backend):
        outputs, (h, c) = layer.compile(backend)(x)
        losses = [c.sum(), outputs[2].sum(), h.mean() + outputs.sum()]
        return [each for loss in losses for each in mg.grad(loss, [x, *layer.parameters()])]

    for got, expected in zip(gradients(compiled), gradients(None)):
        assert_close(got.numpy(), expected.numpy())


def test_threads_that_share_a_layer_from_its_first_call(compiled, rng):
    layer = make("gru", bias=False)
    xs = [variable(rng, 60, BATCH, INPUTS) for _ in range(3)]
    together = threading.Barrier(len(xs), timeout=60)

    def results(x):
        outputs, _ = layer(x)
        return [each.numpy() for each in (outputs, *mg.grad(outputs.sum(), layer.parameters()))]

    def work(x):
        together.wait()
        return [results(x) for _ in range(15)]

    expected = [results(x) for x in xs]
    layer.compile(compiled)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(xs)) as pool:
            found = list(pool.map(work, xs))
    finally:
        sys.setswitchinterval(interval)
    for repeats, wanted in zip(found, expected):
        for got in repeats:
            for pair in zip(got, wanted):
                assert_close(*pair)


def test_tracing_in_one_thread_leaves_another_alone():
    def step(x, h):
        with ThreadPoolExecutor(1) as pool:
            seen.add(pool.submit(lambda: (mg.rand(1) * 0 + 2).item()).result())
        return h, h + x

    seen = set()
    _, h = mg.scan(Deterministic(step), mg.ones(3), 0.0, backend="numpy")
    assert (seen, h.item()) == ({2}, 3)


@in_c_too()
def test_writes_between_forward_and_backward_change_no_gradient(compiled, rng):
    shapes = [(STEPS, BATCH, HIDDEN), (BATCH, HIDDEN), (HIDDEN, HIDDEN), (4, HIDDEN)]
    values = [rng.standard_normal(shape) / 2 for shape in shapes]

    def gradients(backend, writing):
        leaves = xs, h0, w, table = [mg.tensor(each, requires_grad=True) for each in values]
        buffers = [leaf.data for leaf in leaves]  # handed out before the forward pass
        ids, gains = np.ones((STEPS, BATCH), int), np.full(HIDDEN, 0.7)
        lengths = np.array([STEPS, 2])

        def step(x, h):
            h = mg.tanh(h @ w * gains + x[0] * table[x[1]])
            return h, h

        ys, h = mg.scan(step, (xs, ids), h0, lengths, backend=backend)
        loss = weighted_sum([ys, h])
        if writing:
            for array in (*buffers, ids, gains, lengths, ys.data, h.data):
                array[...] = 0
            mg.scan(step, (xs, ids), h0, lengths, backend=backend)  # takes note of the writes
        loss.backward()
        return [*(leaf.grad for leaf in leaves), mg.history(loss)[0].values["h"]]

    for pair in zip(gradients(compiled, True), gradients(None, False)):
        assert_close(*pair)


def test_backward_writes_to_neither_its_seed_nor_the_outputs(compiled, rng):
    xs, h0 = variable(rng, 4, 2, 3), variable(rng, 2, 3)
    ys, h = mg.scan(lambda x, h: (h, h + x), xs, h0, backend=compiled)
    seed, before = np.ones((2, 3)), (ys.numpy(), h.numpy())
    h.backward(seed)
    h0.grad[...] = 5
    assert (seed == 1).all() and (xs.grad == 1).all()
    np.testing.assert_equal((ys.numpy(), h.numpy()), before)


def test_backward_after_an_optimiser_step_names_the_usual_cause(compiled, rng):
    layer, x = make("lstm").compile(compiled), variable(rng, STEPS, BATCH, INPUTS)
    outputs, state = layer(x)
    outputs.sum().backward()
    optim.SGD(layer.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match=r"mg\.detach"):
        layer(x, state)[0].sum().backward()
