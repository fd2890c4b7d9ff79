"""Random steps on values of any rank, made from a seed.

Each axis has a letter, and the step knows only those. So the same step runs again with other sizes:
some 1, some equal by chance, and most no multiple of a vector. "b" is the batch, which is not
always first, or there at all.

For a longer search than the suite's:  python -m tests.compiler.random_tensors FIRST STOP [BACKEND]
"""

import random
import sys
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad import nn
from tests.compiler.comparing import Deterministic, assert_same
from tests.compiler.random_cells import BINARY, FLOATS, UNARY

LETTERS = "bijk"
SIZES = [1, 2, 3, 3, 3, 4, 5, 8, 9, 17]


class Value(NamedTuple):
    tensor: mg.Tensor
    axes: str

    def over(self, axes):
        """The tensor with these axes: averaged along others, and 1 along those that it lacks."""
        extra = tuple(n for n, axis in enumerate(self.axes) if axis not in axes)
        x = self.tensor.mean(extra) if extra else self.tensor
        own = [axis for axis in self.axes if axis in axes]
        order = [own.index(axis) for axis in axes if axis in own]
        x = x if order == sorted(order) else x.transpose(order)
        return x[tuple(slice(None) if axis in own else None for axis in axes)]


class Moves(random.Random):
    """One call of a random step. Each move gives a new value."""

    def __new__(cls, *args):  # Python 3.10 would take the arguments for a seed
        return super().__new__(cls)

    def __init__(self, cell, pool, ids):
        super().__init__(cell.seed)
        self.cell, self.pool, self.ids = cell, pool, ids

    def value(self):
        return self.choice(self.pool[-2:] if self.random() < 0.5 else self.pool)

    def other(self):
        """Another value, or a tensor from outside the step, with or without the batch."""
        if self.random() < 0.6:
            return self.value()
        axes = "".join(self.sample(LETTERS, self.randint(0, 3)))
        return Value(self.cell.captured(axes, self.random() < 0.5), axes)

    def some(self, axes):
        """Some of these axes in any order. Most often the batch stays, and comes first."""
        chosen = self.sample(axes, self.randint(0, min(3, len(axes))))
        if "b" in axes and self.random() < self.cell.tameness:
            chosen = ["b", *(axis for axis in chosen if axis != "b")]
        return "".join(chosen)

    def along(self):
        """A tensor, its axes, and the number of one of them."""
        x, axes = self.value()
        x, axes = (x, axes) if axes else (x + self.cell.captured("i", True), "i")
        is_tame = self.random() < self.cell.tameness
        numbers = [n for n, axis in enumerate(axes) if axis != "b" or not is_tame]
        return x, axes, self.choice(numbers or [0])

    def unary(self):
        x, axes = self.value()
        return Value(self.choice(UNARY[:-3])(x), axes)

    def binary(self):
        a, b = self.value(), self.other()
        axes = "".join(dict.fromkeys(a.axes + b.axes))
        return Value(self.choice(BINARY)(a.over(axes), b.over(axes)), axes)

    def einsum(self):
        a, b = self.sample([self.value(), self.other()], 2)
        axes = self.some([*dict.fromkeys(a.axes + b.axes)])
        product = mg.einsum(f"{a.axes},{b.axes}->{axes}", a.tensor, b.tensor)
        return Value(mg.tanh(product / 8), axes)

    def matmul(self):
        (a, axes, _), b = self.along(), self.other()
        free = [axis for axis in LETTERS[1:] if axis not in axes]
        if len(axes) < 2 or not free or axes[-1] not in b.axes:
            return self.einsum()
        right = b.over(axes[:-2] + axes[-1] + free[0]) + self.cell.captured(free[0], True)
        product = (
            a @ right
            if self.random() < 0.5
            else (right.swapaxes(-1, -2) @ a.swapaxes(-1, -2)).swapaxes(-1, -2)
        )
        return Value(mg.tanh(product / 8), axes[:-1] + free[0])

    def reduction(self):
        x, axes = self.value()
        kept, reduce = self.some(axes), self.choice([mg.sum, mg.max, mg.min, mg.logsumexp])
        gone = tuple(n for n, axis in enumerate(axes) if axis not in kept)
        return Value(mg.tanh(reduce(x, gone) / 4), "".join(x for x in axes if x in kept))

    def transposed(self):
        value = self.value()
        axes = "".join(self.sample(value.axes, len(value.axes)))
        return Value(value.over(axes), axes)

    def regrouped(self):
        x, axes, n = self.along()
        merged = x.reshape(*x.shape[:n], -1)
        merged = self.choice([lambda: mg.softmax(merged, -1), lambda: mg.flip(merged, -1)])()
        axes = axes[:n] + axes[n:][:: self.choice([1, -1])]
        return Value(merged.reshape([self.cell.sizes[axis] for axis in axes]), axes)

    def moved(self):
        x, axes, n = self.along()
        before, size = (slice(None),) * n, x.shape[n]
        choices = [
            lambda: mg.flip(x, n),
            lambda: mg.roll(x, 1, n),
            lambda: mg.tanh(mg.cumsum(x, n) / 4),
            lambda: mg.cumprod(mg.tanh(x), n),
            lambda: mg.softmax(x, n),
            lambda: x - x[(*before, -1, None)],
            lambda: mg.repeat(x, 2, n)[(*before, slice(size))],
            lambda: mg.concatenate([x, -x], n)[(*before, slice(None, None, 2))],
            lambda: mg.stack([x, x * x], n + 1).mean(n + 1),
        ]
        return Value(self.choice(choices)(), axes)

    def best(self):
        x, axes, n = self.along()
        tilt = np.arange(x.shape[n]).reshape(-1, *[1] * (x.ndim - n - 1)) * 0.0137
        places = mg.argmax(x + tilt, n, keepdims=True)
        return Value(x - mg.take_along_axis(x, places - self.randint(0, 1), n) / 2, axes)

    def gathered(self):
        (x, axes), ids = self.other(), self.ids
        free = [n for n, axis in enumerate(axes) if axis not in ids.axes]
        if not free or set(axes) & set(ids.axes):
            return self.counted()
        n = self.choice(free)
        picked = x[(*[slice(None)] * n, (ids.tensor * 3 + 1) % x.shape[n])]
        return Value(picked, axes[:n] + ids.axes + axes[n + 1 :])

    def counted(self):
        x, axes, n = self.along()
        flags = x > 0.137
        choices = [
            lambda: flags.sum(n, keepdims=True),
            lambda: mg.cumsum(flags, n) % 3,
            lambda: flags.max(n, keepdims=True) | ~flags,
            lambda: (flags.astype("int8") * 100 + 100).min(n, keepdims=True) > 0,
        ]
        return Value(x * mg.cos(self.choice(choices)().astype(x.dtype)), axes)

    def cast(self):
        x, axes = self.value()
        return Value(x.astype(self.choice(self.cell.dtypes)), axes)

    def noisy(self):
        x, axes = self.value()
        choices = [
            lambda: nn.Dropout(0.3)(x),
            lambda: x + mg.randn(x.shape, dtype=x.dtype) / 8,
            lambda: mg.where(mg.rand(x.shape[-1:]) < 0.5, x, -x),
        ]
        return Value(self.choice(choices)(), axes)


MOVES = [Moves.binary, Moves.einsum, Moves.matmul, Moves.moved] * 2
MOVES += [Moves.unary, Moves.reduction, Moves.transposed, Moves.regrouped, Moves.best]
MOVES += [Moves.gathered, Moves.counted, Moves.cast, Moves.noisy]


class TensorCell:
    def __init__(self, seed):
        self.seed, self.rng, choose = seed, np.random.default_rng(seed), random.Random(-seed - 1)
        self.tameness = choose.choice([1, 1, 0.8, 0.3])
        self.dtypes = choose.choice([FLOATS, FLOATS[:1], FLOATS[:1], FLOATS[1:], FLOATS[1:]])
        lead = "b" * (choose.random() < 0.9)

        def axes():
            return lead + "".join(choose.sample(LETTERS[1:], choose.randint(0, 3)))

        self.inputs, self.states = ([axes() for _ in range(choose.randint(1, 2))] for _ in "xs")
        self.id_axes, self.reverse = axes()[:2], choose.random() < 0.3
        self.choose = choose

    def leaf(self, axes, *steps):
        values = self.rng.standard_normal([*steps, *map(self.sizes.get, axes)])
        return mg.tensor(values, self.dtypes[len(axes) % len(self.dtypes)], requires_grad=True)

    def captured(self, axes, is_parameter):
        if (axes, is_parameter) not in self.outside:
            leaf = self.leaf(axes)
            self.outside[axes, is_parameter] = nn.Parameter(leaf) if is_parameter else leaf
        return self.outside[axes, is_parameter]

    def step(self, x, state):
        *x, ids = x
        pool = [*map(Value, x, self.inputs), *map(Value, state, self.states)]
        moves = Moves(self, pool, Value(ids, self.id_axes))
        for _ in range(moves.randint(2, 6)):
            pool.append(moves.choice(MOVES)(moves))
        made = [pool[-1], moves.value()]
        new = [mg.tanh(h / 2 + y.over(axes)) for h, y, axes in zip(state, made, self.states)]
        ys = pool[-1], moves.value()
        self.has_batch_first = all(each.axes[:1] == "b" for each in (*ys, pool[0]))
        return tuple(y.tensor for y in ys), tuple(new)

    def check(self, backend, calls=2):
        """Compare with the explicit graph, each time with other sizes and data."""
        self.sizes = {}
        for _ in range(calls):
            changed = self.choose.sample(LETTERS, 1) if self.sizes else LETTERS
            self.sizes |= {axis: self.choose.choice(SIZES) for axis in changed}
            self.compare(backend, self.choose.randint(3, 5))

    def compare(self, backend, steps):
        self.outside = {}
        xs = [self.leaf(axes, steps) for axes in self.inputs]
        state = tuple(self.leaf(axes) for axes in self.states)
        ids = self.rng.integers(-5, 5, [steps, *map(self.sizes.get, self.id_axes)])

        options = {"reverse": self.reverse}

        def run(backend):
            mg.manual_seed(self.seed)
            results = mg.scan(
                Deterministic(self.step), (*xs, ids), state, backend=backend, **options
            )
            return results, results[0][0].sum() * 0 + mg.rand(1)  # the generator's next number too

        run(None)  # makes what is captured
        if self.has_batch_first and self.seed % 2:
            options["mask"] = self.rng.random((steps, self.sizes["b"])) < 0.7
            options["mask"][1, ~options["mask"].any(0)] = True
        assert_same(run, backend, [*xs, *state, *self.outside.values()])


if __name__ == "__main__":
    first, stop, backend = int(sys.argv[1]), int(sys.argv[2]), (sys.argv[3:] or ["native"])[0]
    failures = 0
    for seed in range(first, stop):
        try:
            TensorCell(seed).check(backend)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:240], flush=True)
    print(f"{failures} of {stop - first} failed")
    sys.exit(failures > 0)
