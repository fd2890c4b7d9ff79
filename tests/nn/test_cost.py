"""Claims about time and memory, checked by counting calls, bytes and live nodes."""

import gc
import sys

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim
from minigrad.autograd.core import Node
from tests.cases import enough
from tests.nn.models import BATCH, INPUTS, make


def live_nodes():
    return list(map(type, gc.get_objects())).count(Node)


def fill_free_lists():
    """Python keeps up to 2,000 spare tuples of each small size, which would pass for a leak."""
    spare = [(None,) * size for size in range(1, 21) for _ in range(2000)]
    spare.clear()


def calls_made(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(before)
    return count


def test_work_and_memory_are_at_most_linear_in_the_length(on_backend, allocated):
    layer = on_backend(make("lstm"))

    def both_passes(steps):
        x = mg.ones(steps, BATCH, INPUTS, requires_grad=True)
        return lambda: layer(x)[0].sum().backward()

    short, long = both_passes(50), both_passes(400)
    short(), long()  # whatever is set up once
    assert calls_made(long) < 9 * calls_made(short)
    assert allocated(long)[1] < 10 * allocated(short)[1]


@enough(backend=[None], depth=[5])
@pytest.mark.parametrize("depth", [3, 5])
def test_training_along_a_stream_holds_constant_memory(depth, on_backend, allocated):
    layer = on_backend(make("rnn"))
    optimiser = optim.Adam(layer.parameters())
    stream = np.broadcast_to(1.0, (10**10, BATCH, INPUTS))  # far too long to be copied
    windows = mg.truncated(layer, stream, every=3, depth=depth)

    def train(updates):
        for _ in range(updates):
            outputs, _ = next(windows)
            optimiser.zero_grad()
            F.mse_loss(outputs, np.zeros(outputs.shape)).backward()
            optimiser.step()

    train(50)  # whatever is set up once
    fill_free_lists()
    nodes = live_nodes()
    few, many = allocated(lambda: train(20))[0], allocated(lambda: train(220))[0]
    assert live_nodes() == nodes
    assert many - few < 200 * 200  # a leak of one array for each update would exceed this


@enough(backend=[None])
def test_a_layer_under_no_grad_keeps_no_steps(on_backend, no_cycle_collector):
    layer, x = on_backend(make("lstm")), np.ones((200, BATCH, INPUTS))
    with mg.no_grad():
        layer(x[:2])  # whatever is set up once
    before = live_nodes()
    with mg.no_grad():
        result = layer(x)
    assert live_nodes() - before < 10
    assert result[0].shape[0] == 200


def test_the_backward_of_an_embedding_costs_by_tokens_not_vocabulary_times_steps(
    monkeypatch, allocated
):
    embedding, tables, zeros = nn.Embedding(20_000, 8), [], np.zeros
    loss = sum(embedding([t, t + 1]).sum() for t in range(100))

    def counting_zeros(*args, **kwargs):
        array = zeros(*args, **kwargs)
        tables.append(array.size >= embedding.weight.size)
        return array

    monkeypatch.setattr(np, "zeros", counting_zeros)
    _, peak = allocated(loss.backward)
    assert sum(tables) == 1
    assert peak < 3 * embedding.weight.grad.nbytes
    assert embedding.weight.grad.sum() == 200 * 8
