"""Eight recurrences that are not shaped like an LSTM, each written as its equations.

The script runs each one as an explicit graph and compiled, and compares the gradients. In the
shapes, T is the number of steps and B the size of the batch.
"""

from typing import Literal

import numpy as np

import minigrad as mg
from minigrad import nn

Backend = Literal["auto", "numpy", "native"] | None
State = tuple[mg.Tensor, ...]


def outer(a: mg.Tensor, b: mg.Tensor) -> mg.Tensor:
    """a ⊗ b, for each pair of vectors in a batch."""
    return a[..., :, None] * b[..., None, :]


def read(matrix: mg.Tensor, vector: mg.Tensor) -> mg.Tensor:
    """Each matrix of a batch, times its own vector."""
    return (matrix @ vector[..., None])[..., 0]


class SelectiveStateSpace(nn.Module):
    """The core of Mamba: a linear memory, whose step size Δ and vectors b and c are inputs."""

    def __init__(self, channels: int, state_size: int) -> None:
        rates = np.tile(np.arange(1, state_size + 1), (channels, 1))
        self.A = nn.Parameter(np.log(rates), dtype="float32")

    def step(self, inputs: State, h: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        u, delta, b, c = inputs
        decay = mg.exp(-delta[:, :, None] * mg.exp(self.A)).named("decay")
        h = decay * h + outer(delta * u, b)
        return (h * c[:, None, :]).sum(-1), h

    def forward(
        self, u: mg.Tensor, delta: mg.Tensor, b: mg.Tensor, c: mg.Tensor, backend: Backend = None
    ) -> mg.Tensor:
        """u and Δ > 0 are (T, B, channels); b and c are (T, B, state_size)."""
        h = mg.zeros(u.shape[1], *self.A.shape, dtype=u.dtype)
        return mg.scan(self.step, (u, delta, b, c), h, state_names=("h",), backend=backend)[0]


class MLSTMCell(nn.Cell):
    """The xLSTM's matrix memory. Each head stores values under keys, and is read with a query.

    The input gate is an exponential, which could overflow. So C and n are kept divided by exp(m),
    for a running maximum m. The output is still C q / max(|n · q|, 1) of the undivided ones.
    """

    state_names = ("C", "n", "m")

    def __init__(self, input_size: int, hidden_size: int, heads: int) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.size = heads, hidden_size // heads
        self.query, self.key, self.value = (nn.Linear(input_size, hidden_size) for _ in range(3))
        self.input_gate, self.forget_gate = (nn.Linear(input_size, heads) for _ in range(2))
        nn.init.constant_(self.forget_gate.bias, 3.0)  # it starts by remembering

    def initial_state(self, batch_size: int) -> State:
        shape = batch_size, self.heads
        return mg.zeros(*shape, self.size, self.size), mg.zeros(*shape, self.size), mg.zeros(*shape)

    def forward(self, x: mg.Tensor, state: State) -> State:
        C, n, m = state
        k = self.key(x).reshape(n.shape) / self.size**0.5
        v = self.value(x).reshape(n.shape)
        log_i, log_f = self.input_gate(x), mg.logsigmoid(self.forget_gate(x))
        new_m = mg.maximum(log_f + m, log_i)
        i, f = mg.exp(log_i - new_m).named("i"), mg.exp(log_f + m - new_m).named("f")
        C = f[..., None, None] * C + i[..., None, None] * outer(v, k)
        n = f[..., None] * n + i[..., None] * k
        return C, n, new_m

    def step_output(self, x: mg.Tensor, state: State) -> mg.Tensor:
        C, n, m = state
        q = self.query(x).reshape(n.shape)
        scale = mg.maximum(mg.abs((n * q).sum(-1)), mg.exp(-m))
        return (read(C, q) / scale[..., None]).reshape(-1, self.hidden_size)


class DeltaRuleCell(nn.Cell):
    """DeltaNet: a matrix S that learns as it reads. Each step moves S k towards the value v."""

    state_names = ("S",)

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.query, self.key, self.value = (nn.Linear(input_size, hidden_size) for _ in range(3))
        self.rate = nn.Linear(input_size, 1)

    def initial_state(self, batch_size: int) -> mg.Tensor:
        return mg.zeros(batch_size, self.hidden_size, self.hidden_size)

    def forward(self, x: mg.Tensor, S: mg.Tensor) -> mg.Tensor:
        k, v = self.key(x), self.value(x).named("v")
        k = (k / mg.norm(k, axis=-1, keepdims=True)).named("k")
        beta = mg.sigmoid(self.rate(x)).named("beta")
        return S + outer(beta * (v - read(S, k)), k)

    def step_output(self, x: mg.Tensor, S: mg.Tensor) -> mg.Tensor:
        return read(S, self.query(x).named("q"))


class AttentionDecoder(nn.Module):
    """A GRU that looks over a source sequence before each step, by additive attention."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        self.query = nn.Linear(hidden_size, hidden_size, bias=False)
        self.score = nn.Parameter(mg.randn(hidden_size) / hidden_size**0.5)
        self.gru = nn.GRUCell(input_size + hidden_size, hidden_size)

    def forward(
        self, xs: mg.Tensor, keys: mg.Tensor, values: mg.Tensor, backend: Backend = None
    ) -> mg.Tensor:
        """xs is (T, B, input_size); keys and values are (B, source length, hidden_size)."""

        def step(x: mg.Tensor, h: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
            scores = mg.tanh(keys + self.query(h)[:, None, :]) @ self.score
            attention = mg.softmax(scores, axis=-1).named("attention")
            context = (attention[:, :, None] * values).sum(1).named("context")
            h = self.gru(mg.concatenate([x, context], axis=-1), h)
            return h, h

        h = self.gru.initial_state(len(keys))
        return mg.scan(step, xs, h, state_names=("h",), backend=backend)[0]


class CRFCell(nn.Cell):
    """The forward algorithm of a linear-chain CRF. Its input e is a score for each tag.

    α[j] is the logarithm of the sum of exp(score) over all the paths that end at tag j.
    """

    state_names = ("alpha",)

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)  # both are the number of tags
        self.A = nn.Parameter(mg.randn(hidden_size, hidden_size))  # A[i, j] scores i, then j

    def forward(self, e: mg.Tensor, alpha: mg.Tensor) -> mg.Tensor:
        return mg.logsumexp(alpha[:, :, None] + self.A, axis=1) + e


class SpikingCell(nn.Cell):
    """Leaky integrate and fire. A unit whose potential v passes 1 spikes, and starts again from 0.

    A spike's slope is 0, so the backward pass takes a sigmoid's in its place.
    """

    state_names = ("s", "v")
    leak = 0.9

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.from_input = nn.Linear(input_size, hidden_size)
        self.from_spikes = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: mg.Tensor, state: State) -> State:
        s, v = state
        v = self.leak * v * (1 - s.detach()) + self.from_input(x) + self.from_spikes(s)
        soft = mg.sigmoid(4 * (v - 1)).named("soft")
        zero = soft - soft.detach()  # 0, but with the sigmoid's slope
        return mg.where(v > 1, 1 + zero, zero), v


class BlockDiagonalCell(nn.Cell):
    """An LSTM in heads. A head's gates see all of the input, but only that head's part of h."""

    state_names = ("h", "c")

    def __init__(self, input_size: int, hidden_size: int, heads: int) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.size = heads, hidden_size // heads
        self.from_input = nn.Linear(input_size, 4 * hidden_size)
        self.R = nn.Parameter(mg.randn(heads, self.size, 4 * self.size) / self.size**0.5)

    def initial_state(self, batch_size: int) -> State:
        shape = batch_size, self.heads, self.size
        return mg.zeros(shape), mg.zeros(shape)

    def forward(self, x: mg.Tensor, state: State) -> State:
        h, c = state
        from_h = (h.swapaxes(0, 1) @ self.R).swapaxes(0, 1)
        i, f, g, o = mg.split(self.from_input(x).reshape(from_h.shape) + from_h, 4, axis=-1)
        i, f, o = mg.sigmoid(i).named("i"), mg.sigmoid(f).named("f"), mg.sigmoid(o).named("o")
        c = f * c + i * mg.tanh(g).named("g")
        return o * mg.tanh(c), c

    def step_output(self, x: mg.Tensor, state: State) -> mg.Tensor:
        return state[0].reshape(-1, self.hidden_size)


class TestTimeTrainingCell(nn.Cell):
    """TTT-Linear: each head's state is the weight W of a model that is trained as it reads.

    A step is one step of descent on that model's error in turning the key into the value. The
    engine derives it, and then differentiates it in turn to train the layer.
    """

    state_names = ("W",)

    def __init__(self, input_size: int, hidden_size: int, heads: int) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.size = heads, hidden_size // heads
        self.query, self.key, self.value = (nn.Linear(input_size, hidden_size) for _ in range(3))
        self.rate = nn.Linear(input_size, heads)
        self.start = nn.Parameter(mg.randn(heads, self.size, self.size))

    def initial_state(self, batch_size: int) -> mg.Tensor:
        return self.start.broadcast_to((batch_size, *self.start.shape))

    def model(self, W: mg.Tensor, x: mg.Tensor) -> mg.Tensor:
        """x + LayerNorm(W x), for each head."""
        z = read(W, x)
        z = z - z.mean(-1, keepdims=True)
        return x + z / mg.sqrt((z * z).mean(-1, keepdims=True) + 1e-5)

    def forward(self, x: mg.Tensor, W: mg.Tensor) -> mg.Tensor:
        k, v = self.key(x).reshape(W.shape[:-1]), self.value(x).reshape(W.shape[:-1])
        with mg.enable_grad():  # It learns under no_grad too.
            error = self.model(W, k) - v
            loss = (mg.sigmoid(self.rate(x)) * (error * error).sum(-1)).sum()
            (slope,) = mg.grad(loss, W, create_graph=True)
        return W - slope

    def step_output(self, x: mg.Tensor, W: mg.Tensor) -> mg.Tensor:
        return self.model(W, self.query(x).reshape(W.shape[:-1])).reshape(-1, self.hidden_size)


def outputs_of(model: nn.Module, inputs: list[mg.Tensor], backend: Backend) -> mg.Tensor:
    """A layer is compiled by `compile`, and a scan of one's own by its `backend` argument."""
    if isinstance(model, nn.Recurrent):
        return model.compile(backend)(*inputs)[0]
    return model(*inputs, backend=backend)


def small_models(steps: int, batch: int) -> dict[str, tuple[nn.Module, list[mg.Tensor]]]:
    """Each model in float64, with random inputs for it."""

    def random(*shape: int) -> mg.Tensor:
        return mg.randn(*shape, dtype="float64", requires_grad=True)

    x, b, c = random(steps, batch, 6), random(steps, batch, 4), random(steps, batch, 4)
    delta = mg.rand(steps, batch, 6, dtype="float64", requires_grad=True)
    keys, values = random(batch, 5, 8), random(batch, 5, 8)
    models = {
        "selective": (SelectiveStateSpace(6, 4), [x, delta, b, c]),
        "mLSTM": (nn.Recurrent(MLSTMCell, 6, 8, heads=2), [x]),
        "delta": (nn.Recurrent(DeltaRuleCell, 6, 8), [x]),
        "attention": (AttentionDecoder(6, 8), [x, keys, values]),
        "CRF": (nn.Recurrent(CRFCell, 6, 6), [x]),
        "spiking": (nn.Recurrent(SpikingCell, 6, 8), [x]),
        "block-diagonal": (nn.Recurrent(BlockDiagonalCell, 6, 8, heads=2), [x]),
        "TTT": (nn.Recurrent(TestTimeTrainingCell, 6, 16, heads=2), [x]),
    }
    return {name: (model.double(), inputs) for name, (model, inputs) in models.items()}


def compare(model: nn.Module, inputs: list[mg.Tensor]) -> tuple[str, float]:
    """The backend that "auto" takes, and how far its gradient is from the explicit graph's."""

    def gradient(outputs: mg.Tensor) -> np.ndarray:
        parts = mg.grad((outputs**2).sum(), [*model.parameters(), *inputs])
        return np.concatenate([part.numpy().ravel() for part in parts])

    explicit, compiled = outputs_of(model, inputs, None), outputs_of(model, inputs, "auto")
    (program,) = mg.compiler.programs(compiled)
    expected = gradient(explicit)
    gap = np.linalg.norm(gradient(compiled) - expected) / np.linalg.norm(expected)
    return program.backend, float(gap)


def main(argv: list[str] | None = None) -> dict[str, float]:
    from common import Parser, save  # here, so that importing the cells needs no Matplotlib

    parser = Parser(__doc__)
    parser.add_count("--steps", 20, "length of a sequence", least=2)
    args = parser.read(argv)
    mg.manual_seed(args.seed)

    print(f"{'Cell':<16}{'Backend':<9}Gradient's relative difference from the explicit graph's")
    gaps = {}
    for name, (model, inputs) in small_models(args.steps, batch=3).items():
        backend, gaps[name] = compare(model, inputs)
        print(f"{name:<16}{backend:<9}{gaps[name]:.0e}", flush=True)
    print()
    save(mg.draw(DeltaRuleCell(6, 8)), args.out / "delta_rule_cell.png")
    return gaps


if __name__ == "__main__":
    main()
