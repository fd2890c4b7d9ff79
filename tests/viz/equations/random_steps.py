"""Random cells, from the operations that equations can be written with."""

import numpy as np

import minigrad as mg
from minigrad import nn


def random_cell(seed):
    mg.manual_seed(seed)
    random = np.random.default_rng(seed)
    inputs, units = (int(each) for each in random.choice([1, 2, 3, 3], 2))
    names = ("h", "c", "m")[: random.integers(1, 4)]

    class Random(nn.Cell):
        state_names = names

        def __init__(self):
            super().__init__(inputs, units)
            self.norm = nn.LayerNorm(units)

        def weight(self, *shape):
            """The next parameter, which the first call makes."""
            self_name = f"W{next(self.count)}"
            if not hasattr(self, self_name):
                setattr(self, self_name, nn.Parameter(mg.randn(*shape, dtype="float64") / 2))
            return getattr(self, self_name)

        def forward(self, x, state):
            self.count = iter(range(1000))
            choose = np.random.default_rng(seed)
            values = list(state) if len(names) > 1 else [state]
            values.append(x @ self.weight(inputs, units))
            for number in range(choose.integers(3, 9)):
                a, b, c = (values[each] for each in choose.integers(len(values), size=3))
                options = self.operations(x, a, b, c)
                value = options[choose.integers(len(options))]()
                values.append(value.named(f"g{number}") if choose.random() < 0.3 else value)
            new = [mg.tanh(sum(values[len(names) :]))]
            new += [values[choose.integers(len(values))] for _ in names[1:]]
            self.count = None
            return tuple(new) if len(names) > 1 else new[0]

        def gates(self, x, a):
            joined = mg.concatenate([x, a], -1)
            packed = joined @ self.weight(inputs + units, 2 * units) + self.weight(2 * units)
            first, second = mg.split(packed, 2, -1)
            return mg.sigmoid(first) * mg.tanh(second)

        def operations(self, x, a, b, c):
            return [
                lambda: a + b,
                lambda: a - 0.3 * b,
                lambda: a * b,
                lambda: a * a / 3,
                lambda: (1 - mg.sigmoid(a)) * b + mg.sigmoid(a) * c,
                lambda: a / (2 + mg.sin(b)),
                lambda: mg.sqrt(1 + a**2),
                lambda: (1 + a * a) ** -0.5,
                lambda: mg.softplus(a) ** mg.tanh(b),
                lambda: -mg.exp(-mg.abs(a)),
                lambda: mg.log1p(mg.relu(a + self.weight(units))),
                lambda: mg.maximum(a, b @ self.weight(units, units)),
                lambda: mg.clip(a, -0.2, 0.4),
                lambda: mg.where(a > 0.1, b, c * 2),
                lambda: a.detach() * b,
                lambda: a @ self.weight(units, units).T,
                lambda: nn.functional.linear(a, self.weight(units, units), self.weight(units)),
                lambda: self.gates(x, a),
                lambda: self.norm(a),
                lambda: mg.softmax(a, -1) * b,
                lambda: mg.log_softmax(a, -1) + mg.logsumexp(b, -1, keepdims=True),
                lambda: a - b.mean(-1, keepdims=True),
                lambda: a * (b * c).sum(-1, keepdims=True),
                lambda: a * mg.var(b, -1, keepdims=True) + b.max(-1, keepdims=True),
                lambda: mg.concatenate([a[:, -1:], b[:, :-1]], 1) if units > 1 else +a,
                lambda: a * self.weight(1) + mg.ones_like(a),
                lambda: (mg.tanh(a[:, :, None] * b[:, None, :]) @ c[:, :, None])[:, :, 0],
                lambda: (a[:, :, None] + self.weight(units, units) * b[:, None]).sum(1),
                lambda: mg.softmax(a[:, :, None] * self.weight(units, units), 2).mean(1),
                lambda: (mg.stack([a, b], 1) * self.weight(2, 1)).sum(1),
            ]

    cell = Random().double()
    cell(np.zeros(inputs))
    return cell
