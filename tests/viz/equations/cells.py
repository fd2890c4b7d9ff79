"""Cells of many kinds, as users would write them."""

import numpy as np

import minigrad as mg
from minigrad import nn


def cell(step, states=("h",), shapes=None, sizes=(3, 4), **members):
    """A float64 cell. Its members are modules, or the shapes of parameters."""

    class Own(nn.Cell):
        state_names = states

        def __init__(self):
            super().__init__(*sizes)
            for name, member in members.items():
                is_shape = isinstance(member, tuple)
                setattr(self, name, nn.Parameter(mg.randn(*member) / 2) if is_shape else member)

        def initial_state(self, batch_size):
            start = tuple(
                mg.zeros(batch_size, *each) for each in shapes or [sizes[1:]] * len(states)
            )
            return start if len(states) > 1 else start[0]

        def forward(self, x, state):
            return step(self, x, *(state if len(states) > 1 else [state]))

    return Own().double()


def concatenated(self, x, h, c):
    i, f, g, o = mg.split(self.gates(mg.concatenate([x, h], -1)), 4, -1)
    i, f, o = (mg.sigmoid(each).named(name) for each, name in zip((i, f, o), "ifo"))
    c = f * c + i * mg.tanh(g).named("g")
    return o * mg.tanh(c), c


def normed(self, x, h):
    return mg.tanh(self.norm(x @ self.U + h @ self.W))


def normed_lstm(self, x, h, c):
    i, f, g, o = mg.split(self.norm_x(x @ self.U) + self.norm_h(h @ self.W), 4, axis=-1)
    c = mg.sigmoid(f).named("f") * c + mg.sigmoid(i).named("i") * mg.tanh(g).named("g")
    return mg.sigmoid(o).named("o") * mg.tanh(self.norm_c(c)), c


def attending(self, x, h):
    p = mg.softmax(x @ self.U + h @ self.W, -1).named("p")
    return mg.tanh(p @ self.M)


def delta_rule(self, x, y, S):
    k, v, q = (x @ self.W_k).named("k"), (x @ self.W_v).named("v"), (x @ self.W_q).named("q")
    beta = mg.sigmoid(x @ self.w).named("beta")
    error = v - (S @ k[:, :, None])[:, :, 0]
    S = S + beta[:, :, None] * (error[:, :, None] * k[:, None, :])
    return (S * q[:, None, :]).sum(-1), S


def exponential(self, x, h, c, n, m):
    i, f, z = (x @ self.W[k] + h @ self.R[k] for k in range(3))
    new = mg.maximum(f + m, i)
    i, f = mg.exp(i - new).named("i"), mg.exp(f + m - new).named("f")
    c, n = f * c + i * mg.tanh(z).named("z"), f * n + i
    return c / (1 + n * n), c, n, new


def spiking(self, x, s, v):
    v = 0.9 * v + x @ self.U - s.detach()
    smooth = mg.sigmoid(4 * (v - 1))
    return smooth + ((v > 1).astype(v.dtype) - smooth).detach(), v


def diagonal(self, x, h):
    decay = mg.exp(-mg.softplus(self.rate)).named("lambda")
    return decay * h + mg.sqrt(1 - decay**2) * mg.relu(x @ self.U) + mg.clip(h @ self.K, -0.3, 0.3)


def packed_state(self, x, h):
    position, speed = h[:, :2], h[:, 2:]
    speed = speed + 0.1 * mg.tanh(x @ self.U - position)
    return mg.concatenate([position + 0.1 * speed, speed], 1)


def scores(self, x, h):
    return mg.log_softmax(x @ self.U + h, -1) + mg.logsumexp(h @ self.W, -1, keepdims=True) / 9


def forward_algorithm(self, x, alpha):
    return mg.logsumexp(alpha[:, :, None] + self.A, 1) + x @ self.U


class FastWeights(nn.Cell):
    """Its state is a dict, and its output is no state."""

    state_names = ("S",)

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.key, self.value, self.query = (nn.Linear(input_size, hidden_size) for _ in range(3))

    def initial_state(self, batch_size):
        return {"S": mg.zeros(batch_size, self.hidden_size, self.hidden_size)}

    def forward(self, x, state):
        return {"S": 0.9 * state["S"] + self.value(x)[:, :, None] * self.key(x)[:, None, :]}

    def step_output(self, x, state):
        return (state["S"] @ self.query(x)[:, :, None])[:, :, 0]


CELLS = {
    "rnn": lambda: nn.RNNCell(3, 4).double(),
    "relu": lambda: nn.RNNCell(1, 4, nonlinearity="relu").double(),
    "one unit": lambda: nn.LSTMCell(1, 1).double(),
    "one unit, three inputs": lambda: nn.GRUCell(3, 1).double(),
    "lstm": lambda: nn.LSTMCell(3, 4).double(),
    "gru": lambda: nn.GRUCell(3, 4).double(),
    "textbook": lambda: nn.GRUCell(3, 4, variant="textbook").double(),
    "concatenated": lambda: cell(concatenated, ("h", "c"), gates=nn.Linear(7, 16)),
    "normed": lambda: cell(normed, U=(3, 4), W=(4, 4), norm=nn.LayerNorm(4)),
    "normed lstm": lambda: cell(
        normed_lstm, ("h", "c"), U=(3, 16), W=(4, 16),
        norm_x=nn.LayerNorm(16), norm_h=nn.LayerNorm(16), norm_c=nn.LayerNorm(4),
    ),
    "attending": lambda: cell(attending, U=(3, 5), W=(4, 5), M=(5, 4)),
    "delta rule": lambda: cell(
        delta_rule, ("y", "S"), [(4,), (4, 2)], W_k=(3, 2), W_v=(3, 4), W_q=(3, 2), w=(3, 1)
    ),
    "exponential": lambda: cell(exponential, tuple("hcnm"), W=(3, 3, 4), R=(3, 4, 4)),
    "spiking": lambda: cell(spiking, ("s", "v"), U=(3, 4)),
    "diagonal": lambda: cell(diagonal, rate=(4,), U=(3, 4), K=np.tri(4) / 2),
    "packed state": lambda: cell(packed_state, U=(3, 2)),
    "scores": lambda: cell(scores, U=(3, 4), W=(4, 4)),
    "forward algorithm": lambda: cell(forward_algorithm, ("alpha",), A=(4, 4), U=(3, 4)),
}  # fmt: skip


def engines_gradients(cell, xs, state, output_grads):
    """By each parameter's name."""
    state, loss = tuple(mg.tensor(each[None]) for each in state), 0
    for x, grad in zip(xs, output_grads):
        state = cell(x[None], state if len(state) > 1 else state[0])
        state = state if isinstance(state, tuple) else (state,)
        loss = loss + (state[0][0] * grad).sum()
    names, parameters = zip(*cell.named_parameters())
    grads = mg.grad(loss, parameters)
    return {name: grad.numpy() for name, grad in zip(names, grads)}


def a_problem(cell, steps=4):
    """Inputs, a state to start from, and the outputs' gradients."""
    start = cell.initial_state(1)
    shapes = [each.shape[1:] for each in (start if isinstance(start, tuple) else [start])]
    xs, grads = (
        mg.randn(steps, *each, dtype="float64").numpy() for each in [[cell.input_size], shapes[0]]
    )
    return xs, tuple(mg.randn(*each, dtype="float64").numpy() / 2 for each in shapes), grads


def bptt_of(cell):
    names = {}
    exec(mg.equations(cell).code, names)
    return names["bptt"]
