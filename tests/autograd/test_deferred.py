"""Shares of a gradient that are deferred and then added in bulk."""

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.autograd import deferred
from minigrad.autograd.ops.indexing import Patch
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf


@pytest.mark.parametrize("bulk", [0, 10, deferred.BULK])
def test_products_patches_and_plain_shares_of_one_weight(bulk, monkeypatch, rng):
    monkeypatch.setattr(deferred, "BULK", bulk)

    def function(w, h):
        for t in range(3):
            h = mg.tanh(h @ w + F.linear(h[None], w)[0] * w[t] + w[[0, 0]] + w.sum(0))
        return h

    arrays = rng.normal(size=(3, 3)) / 3, rng.normal(size=(2, 3))
    assert_first_order(function, *arrays)
    assert_second_order(function, *arrays)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("by_linear", [False, True])
@pytest.mark.parametrize(
    ("steps", "batch", "inputs", "outputs"),
    [
        (3, 2, 3, 5),
        (7, deferred.BULK // 16, 3, 5),  # settles on the way, with some shares left over
        (5, 3, 190, 181),  # a weight large enough to be multiplied in transposed form
        (3, 129, 190, 181),  # and too many rows for that
        (1, 1, 190, 181),
    ],
)
def test_a_weight_shared_by_steps(steps, batch, inputs, outputs, by_linear, create_graph, rng):
    xs, seeds = rng.normal(size=(steps, batch, inputs)), rng.normal(size=(steps, batch, outputs))
    weight, bias = rng.normal(size=(outputs, inputs)), rng.normal(size=outputs)
    x, w, b = leaf(xs), leaf(weight), leaf(bias)
    y = mg.stack([F.linear(row, w, b) if by_linear else row @ w.T + b for row in x])
    by_x, by_w, by_b = mg.grad(y, [x, w, b], seeds, create_graph)
    assert_close(y, xs @ weight.T + bias)
    assert_close(by_x, seeds @ weight)
    assert_close(by_w, np.einsum("tbo,tbi->oi", seeds, xs))
    assert_close(by_b, seeds.sum((0, 1)))


@pytest.mark.parametrize("picks", [5, deferred.BULK // 2])
def test_rows_picked_at_every_step(picks, rng):
    table, ids = leaf(np.ones((7, 3))), rng.integers(-7, 7, (4, picks))
    sum(table[row].sum() for row in ids).backward()
    counts = np.bincount(ids.ravel() % 7, minlength=7)
    assert_close(table.grad, np.outer(counts, np.ones(3)))


def test_a_loop_over_rows_fills_one_buffer(monkeypatch):
    buffers, total = [], Patch.total

    def counting_total(shares):
        buffers.append(len(shares))
        return total(shares)

    monkeypatch.setattr(Patch, "total", staticmethod(counting_total))
    x = leaf(np.ones((500, deferred.BULK // 100)))
    sum(row.sum() for row in x).backward()
    assert buffers == [500]
    assert_close(x.grad, np.ones(x.shape))


def test_deferred_shares_do_not_pile_up(allocated):
    w, h = leaf(np.eye(8)), mg.ones(512, 8)
    for _ in range(200):
        h = h @ w
    loss = h.sum()
    _, peak = allocated(loss.backward)
    assert peak < 30 * 512 * 8 * 8  # far below one gradient for each of the 200 steps
