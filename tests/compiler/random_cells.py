"""Random steps, made from a seed.

A step keeps a pool of values and adds to it by random moves. It draws from a generator that is
seeded anew at each call, so it is a pure function. `ROW_MOVES` keep the rows of the batch apart,
which C can do; `WILD_MOVES` do not. Every move keeps values near 1, and kinks are offset so that
rounding cannot decide a tie.

For a longer search than the suite's:  python -m tests.compiler.random_cells FIRST STOP [BACKEND]
"""

import random
import sys

import numpy as np

import minigrad as mg
import minigrad.nn.functional as F
from tests.compiler.comparing import assert_same

WIDTHS = [1, 2, 3, 5, 7, 8, 16, 17, 19, 33]

UNARY = [
    mg.tanh,
    mg.sigmoid,
    mg.sin,
    mg.cos,
    mg.softplus,
    lambda a: -a,
    lambda a: a * 0.5 + 0.25,
    lambda a: 1 - a,
    lambda a: a / 3,
    lambda a: mg.relu(a + 0.137),
    lambda a: mg.abs(a - 0.137),
    lambda a: mg.exp(-(a * a)),
    lambda a: mg.log(a * a + 0.5),
    lambda a: mg.log1p(a**2),
    lambda a: mg.sqrt(a * a + 1),
    lambda a: mg.tanh(a) ** 3,
    lambda a: mg.clip(a, -0.437, 0.637),
    lambda a: a.detach(),
    lambda a: (a > 0.137).astype(a.dtype),
    lambda a: mg.softmax(a, -1),
    lambda a: mg.log_softmax(a, -1),
    lambda a: (a - a.mean(-1, keepdims=True)) / mg.sqrt(a.var(-1, keepdims=True) + 0.5),
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a + b + a,
    lambda a, b: a - b,
    lambda a, b: -a + b,
    lambda a, b: a * mg.tanh(b),
    lambda a, b: mg.tanh(a) * 0.5 * b,
    lambda a, b: a / (b * b + 1),
    lambda a, b: (mg.sigmoid(a) + 0.5) ** mg.tanh(b),
    lambda a, b: mg.maximum(a, b + 0.137),
    lambda a, b: mg.minimum(a - 0.137, b),
    lambda a, b: mg.where(a > b + 0.137, a, b),
    lambda a, b: mg.where((a < 0.237) & ~(b >= 0.337) | (a <= -0.937), 0.5, b),
]
cube = mg.primitive("cube", lambda x: x**3, lambda g, y, x: 3 * g * np.square(x))


class Draw(random.Random):
    """One call of a random step."""

    def __new__(cls, *args):  # Python 3.10 would take the arguments for a seed
        return super().__new__(cls)

    def __init__(self, cell, pool, ids):
        super().__init__(cell.seed)
        self.cell, self.pool, self.ids = cell, pool, ids
        self.lead = cell.lead

    def value(self, width=None):
        """One of the pool, more likely a late one, brought to `width` if that is given."""
        value = self.choice(self.pool[-3:] if self.random() < 0.5 else self.pool)
        return value if width is None else self.fitted(value, width)

    def fitted(self, a, width):
        have = a.shape[-1]
        if have == width:
            return a
        if have > width and self.random() < 0.5:
            start = self.randint(0, have - width)
            return a[..., start : start + width]
        return a @ self.weight(have, width)

    def weight(self, *shape):
        """Few names, so that weights of one shape are often the same weight."""
        return self.cell.parameter(self.randrange(2), shape)

    def width(self):
        return self.choice(WIDTHS)

    def unary(self):
        return self.choice(UNARY)(self.value())

    def binary(self):
        a = self.value()
        pair = [a, self.value(self.choice([a.shape[-1], a.shape[-1], 1]))]
        self.shuffle(pair)
        return self.choice(BINARY)(*pair)

    def with_captured(self):
        a = self.value()
        width = a.shape[-1]
        shape = self.choice([(), (1,), (width,), (*self.lead, width), (*self.lead, 1)])
        pair = [a, self.weight(*shape)]
        self.shuffle(pair)
        return self.choice(BINARY)(*pair)

    def reduction(self):
        a, reduce = self.value(), self.choice([mg.mean, mg.max, mg.min, mg.logsumexp, mg.sum])
        reduced = reduce(a, -1, keepdims=True) if self.random() < 0.5 else reduce(a, -1)[..., None]
        return mg.tanh(reduced / 2)

    def product(self):
        a, width = self.value(), self.width()
        have = a.shape[-1]
        return self.choice(
            [
                lambda: a @ self.weight(have, width),
                lambda: a @ self.weight(width, have).T,
                lambda: a @ self.weight(have + 2, width + 3)[1:-1, 3:],
                lambda: a @ mg.tanh(self.weight(have, width)),
                lambda: F.linear(a, self.weight(width, have), self.weight(width)),
                lambda: mg.tanh(a @ (w := self.weight(have, width))) @ w.T,
                lambda: mg.tanh(a @ (w := self.weight(have, have))) @ w,
                lambda: (a @ self.weight(have))[..., None],
            ]
        )()

    def columns(self):
        a = self.value()
        start = self.randrange(a.shape[-1])
        if self.random() < 0.3:
            return a[..., start - self.choice([0, a.shape[-1]])][..., None]
        return a[..., start : self.randint(start + 1, a.shape[-1])]

    def gates(self):
        width = self.width()
        left, right = (mg.split(self.value(3 * width), 3, -1) for _ in range(2))
        a, b, c = (
            self.choice([mg.sigmoid, mg.sigmoid, mg.tanh])(p + q) for p, q in zip(left, right)
        )
        return a * b + c * right[self.randrange(3)]

    def joined(self):
        parts = [self.value() for _ in range(self.randint(1, 3))]
        if self.random() < 0.3:
            parts.insert(self.randrange(2), self.weight(*self.lead, 2))
        return mg.concatenate(parts, -1)

    def stacked(self):
        a = self.value()
        both = mg.tanh(mg.stack([a, self.value(a.shape[-1])], -2))
        return both[..., 1, :] if self.random() < 0.5 else both.reshape(*self.lead, -1)

    def broadcast(self):
        return self.value(1).broadcast_to((*self.lead, self.width()))

    def unrecorded(self):
        a = self.value()
        with mg.no_grad():
            b = mg.tanh(a * self.weight(a.shape[-1]))
        return a * b

    def unchanging(self):
        return mg.tanh(self.weight(*self.lead, self.width()))

    def embedded(self):
        return self.weight(self.cell.tokens, self.width())[self.ids]

    def weight_on_the_left(self):
        a = self.value()
        weight = self.weight(self.width(), a.shape[-1])
        return (weight @ a.T).T if self.random() < 0.5 else (weight @ a[..., None])[..., 0]

    def across_rows(self):
        a = self.value()
        return self.choice(
            [
                lambda: a - a.mean(0),
                lambda: a - a.max(0, keepdims=True) / 2,
                lambda: a * mg.tanh(a.sum() / a.size),
                lambda: mg.flip(a, 0),
                lambda: a + a[0],
                lambda: mg.concatenate([a[1:], a[:1]]),
                lambda: a.T.reshape(a.shape),
                lambda: mg.tanh(mg.cumsum(a).reshape(a.shape) / a.size),
            ]
        )()

    def shuffled(self):
        a = self.value()
        places = [self.randrange(a.shape[-1]) for _ in range(self.width())]
        return a[..., self.choice([places, slice(None, None, 2), slice(None, None, -1)])]

    def running_sum(self):
        return mg.tanh(mg.cumsum(self.value(), -1) / 3)

    def outer(self):
        a, b = self.value(), self.value()
        square = mg.tanh(a[..., :, None] * b[..., None, :])
        return self.choice(
            [
                lambda: square.mean(-2),
                lambda: square.swapaxes(-1, -2).mean(-2),
                lambda: (square @ b[..., None])[..., 0] / b.shape[-1],
                lambda: (square @ self.weight(b.shape[-1], 3)).mean(-2),
            ]
        )()

    def chosen_row(self):
        a = self.value()
        best = mg.argmax(a + np.arange(a.shape[-1]) * 0.0137, -1)
        return self.weight(a.shape[-1], self.width())[best]

    def heads(self):
        a = self.value(6).reshape(*self.lead, 2, 3) * self.weight(*self.choice([(3,), (2, 1)]))
        return mg.softmax(a, self.choice([-1, -2])).reshape(*self.lead, 6)

    def changing_weight(self):
        a = self.value()
        return F.linear(a, mg.tanh(self.weight(3, a.shape[-1]) * self.value().mean()))

    def counted(self):
        a = self.value()
        return a * (a > 0.137).astype("int32").sum(-1, keepdims=True) / a.shape[-1]

    def custom(self):
        return cube(mg.tanh(self.value()))


ROW_MOVES = [
    *[Draw.unary, Draw.binary, Draw.with_captured, Draw.product] * 2,
    *[Draw.reduction, Draw.columns, Draw.gates, Draw.joined, Draw.broadcast, Draw.unrecorded],
    *[Draw.embedded, Draw.unchanging],
]
WILD_MOVES = [
    *[Draw.weight_on_the_left, Draw.across_rows, Draw.shuffled, Draw.running_sum, Draw.outer],
    *[Draw.chosen_row, Draw.custom, Draw.stacked, Draw.heads, Draw.changing_weight],
    Draw.counted,
]


class RandomCell:
    tokens = 6

    def __init__(self, seed, wild):
        self.seed, self.moves = seed, ROW_MOVES + WILD_MOVES * wild
        self.rng, choose = np.random.default_rng(seed), random.Random(-seed - 1)
        self.dtype = choose.choice(["float32", "float64"])
        self.lead = choose.choice([(1,), (2,), (3,), (5,), (7,), (13,), ()] + [(2, 3)] * wild)
        if len(self.lead) > 1:
            self.moves = [x for x in self.moves if x is not Draw.weight_on_the_left]
        self.inputs = [choose.choice(WIDTHS) for _ in range(choose.randint(1, 2))]
        self.states = [choose.choice(WIDTHS)]
        self.states += [
            choose.choice([self.states[0], *WIDTHS[:2]]) for _ in range(choose.randrange(3))
        ]
        self.reverse, self.has_lengths = choose.random() < 0.4, self.lead and choose.random() < 0.35
        self.has_integer_output = choose.random() < 0.2
        self.pick = choose.choice([None, None, [0], [-1], [0, -1]])
        self.frozen = choose.choice([0, 0, 0.4])
        self.trained = self.rng.random(len(self.inputs) + len(self.states)) >= self.frozen
        self.parameters = {}

    def parameter(self, name, shape):
        if (name, shape) not in self.parameters:
            values = self.rng.standard_normal(shape) / np.sqrt(max(shape, default=1))
            trained = self.rng.random() >= self.frozen
            self.parameters[name, shape] = mg.tensor(values, self.dtype, requires_grad=trained)
        return self.parameters[name, shape]

    def step(self, x, state):
        *x, ids = x
        draw = Draw(self, [*x, *state], ids)
        for _ in range(draw.randint(2, 10)):
            draw.pool.append(draw.choice(self.moves)(draw))
        new = [mg.tanh(draw.fitted(draw.pool[-1], self.states[0]) + state[0] / 2)]
        for width in self.states[1:]:
            handed_on = [each for each in (*state, *x, *new) if each.shape[-1] == width]
            is_delay = handed_on and draw.random() < 0.5
            new.append(draw.choice(handed_on) if is_delay else mg.tanh(draw.value(width)))
        draw.pool += new
        ys = [draw.value() for _ in range(draw.randint(1, 3))]
        if self.has_integer_output:
            ys.append(mg.argmax(new[0] + np.arange(self.states[0]) * 0.0137, -1))
        return tuple(ys), tuple(new)

    def scattered(self, shape):
        """A leaf, and a function for a view of it that has this shape and may have gaps."""
        stored, view = [
            (shape, lambda x: x),
            (shape[::-1], lambda x: x.T),
            ((*shape[:-1], 2 * shape[-1]), lambda x: x[..., ::2]),
            ((*shape[:-1], shape[-1] + 3), lambda x: x[::-1][..., 1:-2]),
        ][self.rng.integers(4)]
        leaf = mg.tensor(self.rng.standard_normal(stored), self.dtype)
        return leaf, view

    def problem(self, steps):
        """New data: a function of the backend that scans it, all the leaves, and the states'."""
        xs = [self.scattered((steps, *self.lead, width)) for width in self.inputs]
        state = [self.scattered((*self.lead, width)) for width in self.states]
        for (leaf, _), wanted in zip(xs + state, self.trained):
            leaf.requires_grad = wanted
        ids = self.rng.integers(self.tokens, size=(steps, *self.lead))
        lengths = self.rng.integers(steps + 1, size=self.lead[0]) if self.has_lengths else None

        def run(backend):
            inputs, start = (tuple(view(leaf) for leaf, view in part) for part in (xs, state))
            return mg.scan(self.step, (*inputs, ids), start, lengths, self.reverse, backend=backend)

        run(None)  # makes the parameters
        leaves = [leaf for leaf, _ in xs + state] + list(self.parameters.values())
        return run, leaves, [leaf for leaf, _ in state]

    def check(self, backend):
        """Compare with the explicit graph twice, with other data, weights and length each time."""
        for steps in (3, int(self.rng.integers(1, 9))):
            run, leaves, state = self.problem(steps)
            excused = leaves if steps <= len(state) else state
            assert_same(run, backend, leaves, self.pick, may_get_zeros=excused)
            for parameter in self.parameters.values():
                parameter.data = parameter.data * self.rng.uniform(-1, 1, parameter.shape)


if __name__ == "__main__":
    first, stop, backend = int(sys.argv[1]), int(sys.argv[2]), (sys.argv[3:] or ["numpy"])[0]
    failures = 0
    for seed in range(first, stop):
        try:
            RandomCell(seed, wild=backend != "native").check(backend)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:240], flush=True)
    print(f"{failures} of {stop - first} failed")
    sys.exit(failures > 0)
