"""Random models: runs written in every way, with all sorts of work before, between and after."""

import numpy as np

import minigrad as mg
from minigrad import nn

B, H = 2, 3


class RandomModel:
    """Sequences are (time, B, H) tensors."""

    def __init__(self, seed, lengths=(2, 3, 4, 9), is_plain=False):
        """A plain one has no padding, and never looks at the sequences of its batch one by one."""
        self.is_plain = is_plain
        mg.manual_seed(seed)
        self.random = np.random.default_rng(seed)
        self.steps = self.pick(*lengths)
        self.sequences = [self.tensor(self.steps, B, H).named("x")]
        for _ in range(self.pick(1, 2, 3)):
            if self.pick(True, False):
                self.add(self.between)
            self.add(self.pick(self.layer, self.cells, self.scan, self.marked, self.decoder))
        for _ in range(self.pick(0, 1, 2)):
            self.add(self.between)
        self.loss = self.a_loss(self.sequences[-1])

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def tensor(self, *shape):
        return mg.tensor(self.random.normal(size=shape) / 2, requires_grad=True)

    def weight(self):
        return self.tensor(H, H).named("W")

    def add(self, block):
        self.sequences.append(block(self.sequences[-1]))

    def start(self, x):
        return mg.tanh(self.pick(self.tensor(B, H), x[-1], x.mean(0)))

    def between(self, x):
        other, linear = self.pick(*self.sequences), nn.Linear(H, H).double()
        y = self.pick(
            lambda: linear(x),
            lambda: linear(x.reshape(-1, H)).reshape(x.shape),
            lambda: linear(x.swapaxes(0, 1)).swapaxes(0, 1),
            lambda: mg.stack([linear(each) for each in x]),
            lambda: mg.flip(x, 0),
            lambda: mg.concatenate([self.tensor(1, B, H), x[:-1]]) * 2,
            lambda: x * mg.tanh(other),
            lambda: x * mg.flip(mg.tanh(other), 0),
            lambda: x * mg.tanh(x[-1]),
            lambda: x * x.mean(0),
            lambda: mg.cumsum(x, 0),
            lambda: mg.softmax(x, 0),
            lambda: mg.concatenate([x, other], -1) @ self.tensor(2 * H, H),
            lambda: (x.swapaxes(0, 1) @ other.transpose((1, 2, 0)) @ x.swapaxes(0, 1)).swapaxes(
                0, 1
            ),
        )()
        return y.named(f"mid{len(self.sequences)}") if self.pick(True, False, False) else y

    def layer(self, x):
        kind, both = self.pick(nn.RNN, nn.LSTM, nn.GRU), self.pick(True, False)
        layer = kind(H, H, self.pick(1, 2), bidirectional=both).double()
        layer.compile(self.pick(None, None, "numpy"))
        if both:
            y = layer(x, lengths=None if self.is_plain else self.pick(None, [len(x), 1]))[0]
            return y[..., :H] * y[..., H:]
        state, pieces, size = None, [], self.pick(1, 2, len(x))
        for t in range(0, len(x), size):
            y, state = layer(x[t : t + size], state)
            pieces.append(y)
        return mg.concatenate(pieces)

    def cells(self, x):
        lower, upper = nn.LSTMCell(H, H).double(), nn.GRUCell(H, H).double()
        head, feeds_back = nn.Linear(H, H).double(), self.pick(True, False)
        state, h, ys = None, self.start(x), {}
        for t in self.marks(len(x), self.pick(True, False)):
            state = lower(x[t] * ys[next(reversed(ys))] if feeds_back and ys else x[t], state)
            h = upper(state[0], h)
            ys[t] = head(h)
        return mg.stack([ys[t] for t in range(len(x))])

    def marks(self, steps, is_marked):
        for t in self.pick(range(steps), range(steps)[::-1]):
            if is_marked:
                with mg.timestep(t):
                    yield t
            else:
                yield t

    def a_step(self):
        """Two states, which read the input and each other in one of several ways."""
        U, V, W = self.weight(), self.weight(), self.weight()

        def coupled(x, a, b):
            b = b * mg.sigmoid(a @ W) + x @ U
            return mg.tanh(b) * mg.sigmoid(a @ V), b

        def stacked(x, a, b):
            b = mg.tanh(x @ U + b @ W)
            return mg.tanh(b @ V + a), b

        def fed_back(x, a, b):
            b = mg.tanh(x + a @ U + b @ W)
            return b @ V, b

        def delayed(x, a, b):
            return mg.tanh(b @ W + a), mg.tanh(x @ U)

        return self.pick(coupled, stacked, fed_back, delayed)

    def scan(self, x):
        step, reads_old_state = self.a_step(), self.pick(True, False)

        def body(x, state):
            a, b = step(x, *state)
            return a * state[1] * x if reads_old_state else a, (a, b)

        start = self.start(x), self.start(x)
        return mg.scan(body, x, start, reverse=self.pick(True, False))[0]

    def marked(self, x):
        step, a, b, ys = self.a_step(), +self.start(x), +self.start(x), {}
        for t in self.marks(len(x), True):
            a, b = step(x[t], a, b)
            ys[t] = a
        return mg.stack([ys[t] for t in range(len(x))])

    def decoder(self, memory):
        cell, h, ys = nn.GRUCell(H, H).double(), self.start(memory), []
        for _ in self.marks(len(memory), self.pick(True, False)):
            context = (mg.softmax((memory * h).sum(-1), 0)[..., None] * memory).sum(0)
            h = cell(context, h)
            ys.append(h * context)
        return mg.stack(ys)

    def a_loss(self, y):
        target = self.random.normal(size=y.shape)
        losses = (
            lambda: ((y - target) ** 2).mean(),
            lambda: (y[-1] ** 2).sum(),
            lambda: sum((each**2).mean() for each in y[1:]),
            lambda: ((y[:, :1, 0] * target[:, 0, 0]).named("broadcast") ** 2).sum(),
            lambda: ((y[:, :1, 0] * self.sequences[0][:, 0, 0]).named("broadcast") ** 2).sum(),
        )
        return self.pick(*losses[: 3 if self.is_plain else None])()
