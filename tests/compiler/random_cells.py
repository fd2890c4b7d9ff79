"""Random steps, made from a seed.

A step keeps a pool of values and adds to it by random moves. It draws from a generator that is
seeded anew at each call, so it is a pure function. `ROW_MOVES` keep the rows of the batch apart,
`WILD_MOVES` do not, and `OWN_MOVES` call users' primitives, which run as written. Every move keeps
values near 1, and kinks are offset so that rounding cannot decide a tie. `EdgeCell` does the
opposite: its values are zeros, infinities and numbers far apart in size, and its moves are those
that every backend must get right to the bit.

For a longer search than the suite's:  python -m tests.compiler.random_cells FIRST STOP [BACKEND]
"""

import random
import sys

import numpy as np

import minigrad as mg
import minigrad.nn.functional as F
from tests.compiler.comparing import (
    Deterministic,
    assert_agree,
    assert_identical,
    flat,
    history_of,
    outcome,
    weighted_sum,
)

WIDTHS = [1, 2, 3, 5, 7, 8, 16, 17, 19, 33]

FLOATS = ["float32", "float64"]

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
clipped = mg.primitive("clipped", lambda x: x, lambda g, y, x: mg.clip(g, -0.3, 0.3))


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

    def opaque(self):
        """A primitive that must run just as often as it is written, even on a weight or in vain."""
        f, a = self.choice([clipped, self.cell.noisy, self.cell.counting]), self.value()
        w = self.weight(a.shape[-1])
        return self.choice(
            [lambda: f(a), lambda: f(a) - f(a) / 2, lambda: a * f(w), lambda: (f(a), f(w), a)[2]]
        )()

    def cast(self):
        return self.value().astype(self.choice(FLOATS))


ROW_MOVES = [
    *[Draw.unary, Draw.binary, Draw.with_captured, Draw.product] * 2,
    *[Draw.reduction, Draw.columns, Draw.gates, Draw.joined, Draw.broadcast, Draw.unrecorded],
    *[Draw.embedded, Draw.unchanging],
]
WILD_MOVES = [
    *[Draw.weight_on_the_left, Draw.across_rows, Draw.shuffled, Draw.running_sum, Draw.outer],
    *[Draw.chosen_row, Draw.stacked, Draw.heads, Draw.changing_weight],
    *[Draw.counted, Draw.cast],
]
OWN_MOVES = [Draw.custom, Draw.opaque, Draw.opaque, Draw.opaque]


class RandomCell:
    tokens = 6

    def __init__(self, seed, wild, own=None):
        own = wild if own is None else own
        self.seed, self.moves = seed, ROW_MOVES + WILD_MOVES * wild + OWN_MOVES * own
        self.rng, choose = np.random.default_rng(seed), random.Random(-seed - 1)
        self.dtype, self.is_mixed = choose.choice(FLOATS), wild and choose.random() < 0.3
        self.lead = choose.choice([(1,), (2,), (3,), (5,), (7,), (13,), ()] + [(2, 3)] * wild)
        if len(self.lead) > 1:
            self.moves = [x for x in self.moves if x is not Draw.weight_on_the_left]
        self.inputs = [choose.choice(WIDTHS) for _ in range(choose.randint(1, 2))]
        self.states = [choose.choice(WIDTHS)]
        self.states += [
            choose.choice([self.states[0]] * 3 + WIDTHS[:2]) for _ in range(choose.randrange(5))
        ]
        self.reverse, self.has_lengths = choose.random() < 0.4, self.lead and choose.random() < 0.35
        self.has_integer_output = choose.random() < 0.2
        self.pick = choose.choice([None, None, [0], [-1], [0, -1]])
        self.frozen = choose.choice([0, 0, 0.4, 0.7, 1])
        self.trained = self.rng.random(len(self.inputs) + len(self.states)) >= self.frozen
        self.parameters = {}
        self.input_dtypes = [self.some_dtype() for _ in self.inputs]
        self.state_dtypes = [self.some_dtype() for _ in self.states]
        if choose.random() < 0.2:  # an initial state that the first step replaces by a float
            self.state_dtypes[0] = choose.choice(["float32" if wild else "int32", "int64", "bool"])

        calls, noise = self.calls, self.noise = [], np.random.default_rng()

        def counting(x):
            calls.append(x.shape)
            return x + len(calls) % 5 / 8

        def noisy(x):
            return x * noise.uniform(0.5, 1, x.shape).astype(x.dtype)

        self.counting = mg.primitive("counting", counting, lambda g, y, x: g)
        self.noisy = mg.primitive("noisy", noisy, lambda g, y, x: mg.tanh(g * y))

    def some_dtype(self):
        return str(self.rng.choice(FLOATS)) if self.is_mixed else self.dtype

    def numbers(self, shape):
        return self.rng.standard_normal(shape)

    def parameter(self, name, shape):
        if (name, shape) not in self.parameters:
            values = self.numbers(shape) / np.sqrt(max(shape, default=1))
            trained = self.rng.random() >= self.frozen
            self.parameters[name, shape] = mg.tensor(values, self.some_dtype(), trained)
        return self.parameters[name, shape]

    def step(self, x, state):
        *x, ids = x
        if state[0].dtype.kind != "f":
            state = (state[0].astype(self.dtype), *state[1:])
        draw = Draw(self, [*x, *state], ids)
        draw.pool = draw.pool[: draw.choice([None, None, -1])]  # a state that no move reads
        for _ in range(draw.randint(2, 10)):
            draw.pool.append(draw.choice(self.moves)(draw))
        new = [mg.tanh(draw.fitted(draw.pool[-1], self.states[0]) + state[0] / 2)]
        for width in self.states[1:]:
            handed_on = [each for each in (*state, *x, *new) if each.shape[-1] == width]
            handed_on += [
                draw.weight(*self.lead, width),
                mg.ones(*self.lead, width, dtype=self.dtype),
            ]
            is_delay = draw.random() < 0.6
            new.append(draw.choice(handed_on) if is_delay else mg.tanh(draw.value(width)))
        draw.pool += new
        ys = [draw.value() for _ in range(draw.randint(1, 3))]
        if self.has_integer_output:
            ys.append(mg.argmax(new[0] + np.arange(self.states[0]) * 0.0137, -1))
        return tuple(ys), tuple(new)

    def scattered(self, shape, dtype):
        """A leaf, and a function for a view of it that has this shape and may have gaps."""
        stored, view = [
            (shape, lambda x: x),
            (shape[::-1], lambda x: x.T),
            ((*shape[:-1], 2 * shape[-1]), lambda x: x[..., ::2]),
            ((*shape[:-1], shape[-1] + 3), lambda x: x[::-1][..., 1:-2]),
        ][self.rng.integers(4)]
        leaf = mg.tensor(self.numbers(stored), dtype)
        return leaf, view

    def problem(self, steps):
        """New data: a function of the backend that scans it, and all the leaves."""
        xs = [
            self.scattered((steps, *self.lead, width), dtype)
            for width, dtype in zip(self.inputs, self.input_dtypes)
        ]
        state = [
            self.scattered((*self.lead, width), dtype)
            for width, dtype in zip(self.states, self.state_dtypes)
        ]
        for (leaf, _), wanted in zip(xs + state, self.trained):
            leaf.requires_grad = wanted and leaf.dtype.kind == "f"
        ids = self.rng.integers(self.tokens, size=(steps, *self.lead))
        lengths = self.rng.integers(steps + 1, size=self.lead[0]) if self.has_lengths else None
        self.has_no_real_step = lengths is not None and not lengths.any()

        def run(backend):
            self.calls.clear()
            self.noise.bit_generator.state = np.random.PCG64(0).state
            inputs, start = (tuple(view(leaf) for leaf, view in part) for part in (xs, state))
            step = Deterministic(self.step)
            return mg.scan(step, (*inputs, ids), start, lengths, self.reverse, backend=backend)

        run(None)  # makes the parameters
        return run, [leaf for leaf, _ in xs + state] + list(self.parameters.values())

    def compare(self, run, leaves, backend):
        def compute(backend):
            results = flat(run(backend))
            found = outcome(results, leaves, self.pick)
            try:
                found |= history_of(weighted_sum(results))
            except ValueError as error:  # such a call drops steps that make NaN, on every backend
                assert self.has_no_real_step and "no time steps" in str(error)
            return found | {
                "calls": np.array(len(self.calls)),
                "next": self.noise.integers(9, size=9),
            }

        assert_agree(compute, backend)

    def check(self, backend):
        """Compare with the explicit graph twice, with other data, weights and length each time."""
        for steps in (3, int(self.rng.integers(1, 9))):
            try:
                self.compare(*self.problem(steps), backend)
            except mg.compiler.CompileError as error:  # states of two dtypes may change places
                if len(set(self.state_dtypes)) == 1 or "state's dtype" not in str(error):
                    raise
            for parameter in self.parameters.values():
                parameter.data = self.numbers(parameter.shape) / np.sqrt(max((1, *parameter.shape)))


EDGES = [0.0, -0.0, np.inf, -np.inf, 1.0, -1.0, 1.0, -1.0, 1e-8, 3e7, -3e7, 1e-17, 1e17, 0.3, -2.5]

# No product here is both inexact and added to something, so fused multiply-add changes nothing.
# Adding 0.0 hides the sign of a maximum of 0.0 and -0.0, which NumPy leaves to the processor.
EXACT = [
    lambda a, b, c: a + b + c,
    lambda a, b, c: a + (b + c),
    lambda a, b, c: a - b + c,
    lambda a, b, c: -a + b - c,
    lambda a, b, c: a + -b,
    lambda a, b, c: -(a - b),
    lambda a, b, c: 1 + a + 1e-8,
    lambda a, b, c: a * b / c,
    lambda a, b, c: a / b / c,
    lambda a, b, c: 1 / a,
    lambda a, b, c: a * 0.0,
    lambda a, b, c: a * -0.0 + b * 1,
    lambda a, b, c: a + 0.0,
    lambda a, b, c: 0.0 - a,
    lambda a, b, c: mg.sqrt(mg.abs(a)),
    lambda a, b, c: mg.maximum(a, b) + 0.0,
    lambda a, b, c: mg.relu(a) + 0.0,
    lambda a, b, c: mg.clip(a, -1, 1),
    lambda a, b, c: mg.where(a > b, b, c),
    lambda a, b, c: mg.where(mg.abs(a) < np.inf, a, b),
    lambda a, b, c: a.detach() - b,
]


class EdgeCell(RandomCell):
    def __init__(self, seed, wild, own=None):
        super().__init__(seed, wild, own)
        self.inputs, self.states = ([self.states[0]] * len(x) for x in (self.inputs, self.states))

    def numbers(self, shape):
        return self.rng.choice(EDGES, shape)

    def step(self, x, state):
        *x, ids = x
        draw = Draw(
            self, [*x, *(h if h.dtype.kind == "f" else h.astype(self.dtype) for h in state)], ids
        )
        for _ in range(draw.randint(1, 5)):
            operands = [draw.value() for _ in range(3)]
            if draw.random() < 0.5:  # never alone: its rule would come after the sum over time
                w = draw.weight(*self.lead, self.states[0])
                operands[0] = draw.choice([operands[0] + w, w - operands[0], w / operands[0]])
            draw.pool.append(draw.choice(EXACT)(*operands))
        return (draw.value(), draw.value()), tuple(draw.value() for _ in state)

    @np.errstate(all="ignore")
    def check(self, backend):
        super().check(backend)

    def compare(self, run, leaves, backend):
        for number, pair in enumerate(zip(flat(run(backend)), flat(run(None)), strict=True)):
            assert_identical(*(each.numpy() for each in pair), f"result {number}")
        super().compare(run, leaves, backend)


if __name__ == "__main__":
    first, stop, backend = int(sys.argv[1]), int(sys.argv[2]), (sys.argv[3:] or ["numpy"])[0]
    failures = 0
    for seed in range(first, stop):
        for kind in (RandomCell, EdgeCell):
            try:
                kind(seed, wild=True, own=False).check(backend)
            except Exception as error:
                failures += 1
                text = " ".join(str(error).split())[:240]
                print(kind.__name__, seed, type(error).__name__, text, flush=True)
    print(f"{failures} of {2 * (stop - first)} failed")
    sys.exit(failures > 0)
