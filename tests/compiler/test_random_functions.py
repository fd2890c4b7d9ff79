"""Random functions give the plain call's values, gradients and pictures when they are compiled."""

import random
import re

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.cases import enough
from tests.compiler.comparing import (
    Deterministic,
    Runs,
    assert_agree,
    flat,
    outcome,
    variable,
    warm,
)
from tests.compiler.random_tensors import LETTERS, SIZES, TensorCell


def assert_replays(function, args, leaves, backend):
    """Also with only some results in the loss, and with new numbers on the same tape."""
    runs = Runs()

    def counted(*args):
        runs()
        return function(*args)

    fast = mg.compile(counted, backend)
    for pick in (None, None, None, None, [0]):
        for leaf in leaves:
            leaf.data = np.roll(leaf.numpy(), 1)

        def compute(backend, pick=pick):
            mg.manual_seed(1)
            results = flat((fast if backend else function)(*args))
            return outcome(results, leaves, pick) | {"next": mg.rand(1).numpy()}

        assert_agree(compute, backend)
    assert runs.count == 1


def check_step(seed, backend):
    cell = TensorCell(seed)
    cell.sizes, cell.outside = {axis: cell.choose.choice(SIZES) for axis in LETTERS}, {}
    xs, state = (tuple(map(cell.leaf, part)) for part in (cell.inputs, cell.states))
    ids = cell.rng.integers(-5, 5, [*map(cell.sizes.get, cell.id_axes)])
    args, step = ((*xs, mg.tensor(ids)), state), Deterministic(cell.step)
    step(*args)  # makes what is captured
    captured = list(cell.outside.values())
    assert_replays(
        lambda *args: (captured, step(*args))[1], args, [*xs, *state, *captured], backend
    )


@pytest.mark.parametrize("seed", range(15))
def test_values_of_any_rank_on_numpy(seed):
    check_step(seed, "numpy")


@enough(seed=[100])
@pytest.mark.parametrize("seed", range(100, 102))
def test_values_of_any_rank_in_c(seed, c_compiler):
    check_step(seed, "native")


class Head:
    """Random work on a (time, batch, features) sequence. All three are often equally long."""

    def __init__(self, seed):
        choose, rng = random.Random(seed), np.random.default_rng(seed)
        self.shape = T, B, n = [choose.choice([1, 3, 3, 3, 4]) for _ in range(3)]
        self.x, self.ids = variable(rng, T, B, n), rng.integers(n, size=(T, B))
        self.w, self.table = (nn.Parameter(rng.normal(size=(n, n))) for _ in range(2))
        self.bias, self.by_row = variable(rng, n), variable(rng, B, 1)
        self.leaves = [self.x, self.w, self.table, self.bias, self.by_row]
        self.moves = [choose.choice(MOVES) for _ in range(choose.randint(2, 6))]
        self.ends = choose.sample(ENDS, 2)

    def __call__(self, x, ids):
        values = [F.linear(x, self.w, self.bias)]
        for move in self.moves:
            values.append(move(self, values[-1], values[len(values) // 2], ids))
        return *(end(values[-1], ids) for end in self.ends), values[1]


def unrecorded(head, x, y, ids):
    with mg.no_grad():
        frozen = mg.tanh(x @ head.w)
    return frozen * y


MOVES = [
    lambda head, x, y, ids: mg.tanh(x) * y,
    lambda head, x, y, ids: x @ head.w.T + head.bias,
    lambda head, x, y, ids: x @ mg.tanh(head.w),
    lambda head, x, y, ids: x + head.table[ids],
    lambda head, x, y, ids: x * head.by_row,
    lambda head, x, y, ids: x - y.mean(0),
    lambda head, x, y, ids: x - y.mean(1, keepdims=True),
    lambda head, x, y, ids: x.softmax(-1) + y.softmax(0),
    lambda head, x, y, ids: x.cumsum(-1) + y.cumsum(1),
    lambda head, x, y, ids: x[..., ::-1] * y[:, :, :1] + y[::-1],
    lambda head, x, y, ids: mg.concatenate([x[..., 1:], y[..., :1]], -1),
    lambda head, x, y, ids: mg.stack([x, y], -1).max(-1),
    lambda head, x, y, ids: mg.where((ids > 0)[..., None], x, y.detach()),
    lambda head, x, y, ids: mg.sin(x.reshape(-1, x.shape[-1])).reshape(x.shape),
    lambda head, x, y, ids: mg.sin(x.swapaxes(0, 1) @ head.w).swapaxes(0, 1),
    lambda head, x, y, ids: x @ y.swapaxes(1, 2) @ x / 9,
    lambda head, x, y, ids: x * mg.rand(x.shape, dtype=x.dtype),
    lambda head, x, y, ids: x + head.table[y.argmax(-1)],
    lambda head, x, y, ids: mg.scan(lambda x, h: (h, mg.tanh(h + x)), x, y[0])[0],
    unrecorded,
]
ENDS = [
    lambda x, ids: F.cross_entropy(x, ids),
    lambda x, ids: F.cross_entropy(x.reshape(-1, x.shape[-1]), ids.reshape(-1), ignore_index=0),
    lambda x, ids: F.cross_entropy(x, ids, mask=ids != 1, reduction="none"),
    lambda x, ids: F.cross_entropy(x[-1], ids[-1]),
    lambda x, ids: F.mse_loss(x[..., 0], ids),
    lambda x, ids: x,
]


@enough(seed=range(8))
@pytest.mark.parametrize("seed", range(20))
def test_heads_and_losses_on_numpy(seed):
    head = Head(seed)
    assert_replays(head, (head.x, head.ids), head.leaves, "numpy")


@enough(seed=[100])
@pytest.mark.parametrize("seed", range(100, 102))
def test_heads_and_losses_in_c(seed, c_compiler):
    head = Head(seed)
    assert_replays(head, (head.x, head.ids), head.leaves, "native")


@pytest.mark.parametrize("seed", [*range(4), 7, 19])
def test_gradients_between_results_second_derivatives_and_pictures(seed):
    head, pictures = Head(seed), {}

    def compute(backend):
        mg.manual_seed(0)
        *ends, inner = warm(mg.compile(head, backend), head.x, head.ids)
        loss = (ends[0] ** 2).sum() + inner.sum()
        source = mg.draw(loss, "ops", gradients=False).digraph.source
        pictures[backend] = re.sub(r"−?[\d.]+e-1\d", "0", source)  # what rounding leaves of 0
        slopes = mg.grad(loss, [head.x, inner], create_graph=True)
        return outcome([*slopes, *mg.grad(loss, inner)], head.leaves)

    assert_agree(compute, "numpy")
    assert pictures["numpy"] == pictures[None]
