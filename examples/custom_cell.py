"""Write a cell of your own, a layer-norm LSTM: then check it, draw it, compile it and train it.

The cell is its forward equations and nothing else. Its task is to echo a stream of random symbols
five steps late.
"""

import timeit

import numpy as np
from common import Parser, save
from tqdm import trange

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

SYMBOLS, DELAY, UNITS, BATCH = 8, 5, 64, 32


class LayerNormLSTMCell(nn.Cell):
    """An LSTM that normalises both of its products, and its memory on the way out."""

    state_names = ("h", "c")

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.U = nn.Parameter(mg.randn(input_size, 4 * hidden_size) / input_size**0.5)
        self.W = nn.Parameter(mg.randn(hidden_size, 4 * hidden_size) / hidden_size**0.5)
        self.norm_x, self.norm_h = nn.LayerNorm(4 * hidden_size), nn.LayerNorm(4 * hidden_size)
        self.norm_c = nn.LayerNorm(hidden_size)
        self.norm_h.weight.data *= 0.3  # at full gain the untrained cell's gradient explodes

    def forward(self, x: mg.Tensor, state: tuple[mg.Tensor, ...]) -> tuple[mg.Tensor, ...]:
        h, c = state
        i, f, g, o = mg.split(self.norm_x(x @ self.U) + self.norm_h(h @ self.W), 4, axis=-1)
        i, f, o = mg.sigmoid(i).named("i"), mg.sigmoid(f).named("f"), mg.sigmoid(o).named("o")
        c = f * c + i * mg.tanh(g).named("g")
        return o * mg.tanh(self.norm_c(c)), c


class Echo(nn.Module):
    def __init__(self) -> None:
        self.layer = nn.Recurrent(LayerNormLSTMCell, SYMBOLS, UNITS)
        self.head = nn.Linear(UNITS, SYMBOLS)

    def forward(self, symbols: np.ndarray) -> mg.Tensor:
        """At each step from DELAY on, logits for the symbol that came DELAY steps before."""
        outputs, _ = self.layer(F.one_hot(symbols, SYMBOLS))
        return self.head(outputs[DELAY:])

    def loss(self, symbols: np.ndarray) -> mg.Tensor:
        return F.cross_entropy(self(symbols), symbols[:-DELAY])


def check() -> None:
    """Every derivative of a tiny layer against finite differences. A mismatch raises."""
    layer, x = nn.Recurrent(LayerNormLSTMCell, 2, 3, dtype="float64"), mg.randn(3, 2, 2)
    mg.gradcheck(lambda *_: layer(x)[0], layer.parameters())
    count = sum(parameter.size for parameter in layer.parameters())
    print(f"Checked: the gradients of all {count} weights agree with finite differences.")


def race(model: Echo, symbols: np.ndarray) -> dict[str, float]:
    """Time a forward and backward pass on each backend, and compare the gradients."""

    def gradients() -> tuple[mg.Tensor, ...]:
        return mg.grad(model.loss(symbols), list(model.parameters()))

    print(f"\nForward and backward: {len(symbols)} steps, batch {BATCH}, {UNITS} units, best of 10")
    print(f"{'':<18}{'ms':>8}{'speed-up':>10}   gradient's relative difference")
    seconds, flat = {}, {}
    differences: dict[str, float] = {}
    for backend in (None, "numpy", "auto"):  # "auto" is C where there is a C compiler
        model.compile(backend)
        flat[backend] = np.concatenate([each.numpy().ravel() for each in gradients()])
        seconds[backend] = min(timeit.repeat(gradients, number=1, repeat=10))
        row = f"{1000 * seconds[backend]:8.1f}{seconds[None] / seconds[backend]:9.1f}x"
        if backend is None:
            print(f"{'explicit graph':<18}{row}")
        else:
            gap = np.linalg.norm(flat[backend] - flat[None]) / np.linalg.norm(flat[None])
            print(f"{f'compile({backend!r})':<18}{row}   {gap:.0e}")
            differences[backend] = float(gap)
    return differences


def train(model: Echo, steps: int, updates: int, rng: np.random.Generator) -> None:
    optimiser = optim.Adam(model.parameters(), lr=1e-2)

    @mg.compile
    def update(symbols: np.ndarray) -> float:
        optimiser.zero_grad()
        loss = model.loss(symbols)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss.item()

    for _ in (bar := trange(updates, desc="Training")):
        loss = update(rng.integers(SYMBOLS, size=(steps, BATCH)))
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)


def main(argv: list[str] | None = None) -> tuple[dict[str, float], float]:
    parser = Parser(__doc__)
    parser.add_count("--steps", 100, "length of a sequence", least=DELAY + 1)
    parser.add_count("--updates", 200, "steps of training")
    args = parser.read(argv)
    mg.manual_seed(args.seed)
    rng, model = np.random.default_rng(args.seed), Echo()
    test = rng.integers(SYMBOLS, size=(args.steps, BATCH))

    check()
    drawing = mg.draw(model.loss(test[: DELAY + 2]))
    differences = race(model, test)
    print(flush=True)
    train(model, args.steps, args.updates, rng)
    accuracy = np.mean(model(test).numpy().argmax(-1) == test[:-DELAY])
    print(f"\nSymbols echoed correctly\n{'guessing':<18}{1 / SYMBOLS:.1%}")
    print(f"{'layer-norm LSTM':<18}{accuracy:.1%}\n")
    save(drawing, args.out / "custom_cell_graph.png")
    (run,) = mg.history(model(test[:40]))  # a compiled layer shows its named tensors too
    gates = run.plot_gates()
    gates.suptitle("The gates of the trained layer-norm LSTM")
    save(gates, args.out / "custom_cell_gates.png")
    return differences, accuracy


if __name__ == "__main__":
    main()
