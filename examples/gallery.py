"""Regenerate the pictures of docs/gallery.md and the README.

python examples/gallery.py [--out docs/images] [name ...]
"""

import argparse
from pathlib import Path

import numpy as np
from common import forgive_the_console
from matplotlib.figure import Figure

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn


def last_step_loss(layer: nn.Recurrent, steps: int, batch: int = 8) -> mg.Tensor:
    """A loss on the last output alone, so that all the gradient must travel back through time."""
    outputs, _ = layer(mg.randn(steps, batch, layer.input_size))
    head = nn.Linear(outputs.shape[-1], 1)
    return F.mse_loss(head(outputs[-1]), mg.randn(batch, 1))


def every_step_loss(layer: nn.Recurrent, steps: int, batch: int = 8, classes: int = 5) -> mg.Tensor:
    """A classifier over each step, applied to all of them at once."""
    outputs, _ = layer(mg.randn(steps, batch, layer.input_size))
    head = nn.Linear(outputs.shape[-1], classes)
    return F.cross_entropy(head(outputs), mg.randn(steps, batch, classes).argmax(-1))


def vanishing() -> mg.Picture:
    return mg.draw(last_step_loss(nn.RNN(1, 16), 50))


def exploding() -> mg.Picture:
    layer = nn.RNN(1, 4, nonlinearity="identity")
    layer.weight_hh_l0.data = 3 * np.eye(4)
    with np.errstate(all="ignore"):
        return mg.draw(last_step_loss(layer, 48))


def lstm() -> mg.Picture:
    return mg.draw(every_step_loss(nn.LSTM(3, 8), 5))


def lstm_ops() -> mg.Picture:
    return mg.draw(last_step_loss(nn.LSTM(3, 4), 2), view="ops")


def bidirectional() -> mg.Picture:
    return mg.draw(every_step_loss(nn.GRU(3, 8, 2, bidirectional=True), 5))


def folded() -> mg.Picture:
    return mg.draw(every_step_loss(nn.LSTM(3, 8, 2, bidirectional=True), 100), view="folded")


def truncated() -> mg.Picture:
    layer, head, x = nn.LSTM(1, 8), nn.Linear(8, 1), mg.randn(12, 4, 1)
    for outputs, span in mg.truncated(layer, x, every=2, depth=4):
        loss = F.mse_loss(head(outputs), x[span])
    return mg.draw(loss)


class MinimalGated(nn.Cell):
    """The minimal gated unit: one gate does the work of the GRU's two."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.Uf, self.Un = (nn.Parameter(0.4 * mg.randn(input_size, hidden_size)) for _ in "fn")
        self.Wf, self.Wn = (nn.Parameter(0.4 * mg.randn(hidden_size, hidden_size)) for _ in "fn")

    def forward(self, x: mg.Tensor, h: mg.Tensor) -> mg.Tensor:
        f = mg.sigmoid(x @ self.Uf + h @ self.Wf).named("f")
        n = mg.tanh(x @ self.Un + (f * h) @ self.Wn).named("n")
        return (1 - f) * h + f * n


def custom_cell() -> mg.Picture:
    return mg.draw(last_step_loss(nn.Recurrent(MinimalGated, 3, 8), 20), steps=[0, 1, -2, -1])


def hand_written() -> mg.Picture:
    """The classic character model: bare tensors, as columns."""
    U, W, V = (
        mg.tensor(0.3 * mg.randn(*shape), requires_grad=True, name=name)
        for name, shape in [("U", (8, 4)), ("W", (8, 8)), ("V", (4, 8))]
    )
    ids = ["helo".index(character) for character in "hello"]
    h, loss = mg.zeros(8, 1), mg.zeros()
    for t in range(4):
        with mg.timestep(t):
            h = mg.tanh(U @ np.eye(4)[:, [ids[t]]] + W @ h).named("h")
            p = mg.softmax(V @ h, 0).named("p")
            loss = loss - mg.log(p[ids[t + 1], 0])
    return mg.draw(loss, labels="hell")


def fed_back() -> mg.Picture:
    """A plain loop over a cell, which goes on from its own forecasts."""
    cell, head, h = nn.GRUCell(1, 8), nn.Linear(8, 1), mg.zeros(4, 8)
    for x in mg.randn(2, 4, 1):
        h = cell(x, h)
    forecasts = [head(h).named("y")]
    for _ in range(3):
        h = cell(forecasts[-1], h)
        forecasts.append(head(h).named("y"))
    return mg.draw(((mg.stack(forecasts) - mg.randn(4, 4, 1)) ** 2).mean())


def attention() -> mg.Picture:
    model = nn.Module()
    model.encoder, model.decoder = encoder, decoder = nn.GRU(3, 8), nn.GRUCell(8, 8)
    memory, state = encoder(mg.randn(3, 4, 3))
    h = state[0]
    for _ in range(3):
        a = mg.softmax((memory * h).sum(-1, keepdims=True), 0).named("a")
        h = decoder((a * memory).sum(0).named("context"), h)
    return mg.draw(F.mse_loss(h, mg.randn(4, 8)))


def weights(**shapes: tuple[int, ...]) -> list[mg.Tensor]:
    return [
        mg.tensor(0.4 * mg.randn(*shape), requires_grad=True, name=name)
        for name, shape in shapes.items()
    ]


def output_recurrence() -> mg.Picture:
    """Figure 10.4 of Goodfellow, Bengio and Courville: only the output reaches the next step."""
    U, W, V = weights(U=(6, 5), W=(6, 5), V=(5, 6))
    x, y = mg.randn(4, 5, name="x"), mg.randn(4, 5, name="y")
    o, loss = mg.zeros(5), mg.zeros()
    for t in range(4):
        with mg.timestep(t):
            h = mg.tanh(W @ o + U @ x[t]).named("h")
            o = (V @ h).named("o")
            loss = loss + ((o - y[t]) ** 2).sum().named("L")
    return mg.draw(loss, show="y", numbers=False, title="Recurrence through the output")


def skip_connections() -> mg.Picture:
    U, W, S = weights(U=(6, 5), W=(6, 6), S=(6, 6))
    states = [mg.zeros(6)] * 2
    for t, x in enumerate(mg.randn(5, 5)):
        with mg.timestep(t):
            states.append(mg.tanh(U @ x + W @ states[-1] + S @ states[-2]).named("h"))
    return mg.draw((states[-1] ** 2).sum(), title="Each step also reads the state two steps back")


def lstm_gates() -> mg.Picture:
    """A cell of one unit shows its gates without being asked."""
    outputs, _ = nn.LSTM(1, 1, bias=False)(np.array([[1.0], [0.5], [-1.0]]))
    return mg.draw(F.mse_loss(outputs[-1], mg.ones(1)))


def storeys() -> Figure:
    """The folders of the package, for docs/development.md. Each imports only lower ones."""
    from matplotlib import pyplot

    folders = [  # the storey, the left edge, the width, and the words
        (0, 0, 6, "autograd", "tensors, primitives and the reverse sweep"),
        (1, 0, 6, "recurrence", "the loop through time: scan, states and masks"),
        (2, 0, 3, "nn, optim", "modules, cells, layers and optimisers"),
        (2, 3, 3, "tracing", "a step, written down as a program"),
        (3, 0, 3, "compiler", "from a program to NumPy or C"),
        (3, 3, 3, "runs", "a graph, read as runs through time"),
        (4, 3, 3, "viz", "pictures, equations and plots"),
    ]
    figure, ax = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for storey, left, width, name, job in folders:
        colour = "#d9e9f8" if storey else "#fee391"
        ax.bar(left + width / 2, 0.9, width - 0.06, storey, color=colour, edgecolor="#4a5160")
        ax.text(left + width / 2, storey + 0.52, name, ha="center", size=13, weight="bold")
        ax.text(left + width / 2, storey + 0.17, job, ha="center", size=11)
    ax.margins(0.01)
    ax.use_sticky_edges = False
    ax.axis("off")
    return figure


class Translator(nn.Module):
    def __init__(self, words: int = 20) -> None:
        self.embed = nn.Embedding(words, 6)
        self.encoder, self.decoder = nn.GRU(6, 8), nn.GRU(6, 8)
        self.head = nn.Linear(8, words)

    def forward(self, source: mg.Tensor, target: mg.Tensor) -> mg.Tensor:
        _, state = self.encoder(self.embed(source))
        outputs, _ = self.decoder(self.embed(target), state)
        return self.head(outputs)


def encoder_decoder() -> mg.Picture:
    source, target, expected = (mg.randn(3, 4, 20).argmax(-1) for _ in range(3))
    logits = Translator()(source.named("source"), target.named("target"))
    return mg.draw(F.cross_entropy(logits, expected))


def numbers() -> mg.Picture:
    U, W, V = (
        mg.tensor(value, requires_grad=True, name=name)
        for name, value in [("U", 0.5), ("W", 0.8), ("V", 1.5)]
    )
    h, loss = mg.zeros(), mg.zeros()
    for t, (x, target) in enumerate([(1, 0.5), (2, 1), (-1, 0)]):
        with mg.timestep(t):
            h = mg.tanh((U * x + W * h).named("u"))
            loss = loss + 0.5 * ((V * h).named("y") - target) ** 2
    return mg.draw(loss, title="One unit over three steps: every number of BPTT")


def lstm_cell() -> mg.Picture:
    return mg.draw(nn.LSTMCell(3, 8))


def gru_cell() -> mg.Picture:
    return mg.draw(nn.GRUCell(3, 8, variant="textbook"))


def neuron() -> mg.Picture:
    x, w, b = (
        mg.tensor(value, requires_grad=True, name=name)
        for name, value in [("x", 2.0), ("w", -0.5), ("b", 1.5)]
    )
    y = mg.tanh(w * x + b).named("y")
    return mg.draw(((y - 1) ** 2).named("loss"))


def sine_graph() -> mg.Picture:
    from sine_wave import train

    return mg.draw(train(updates=300, progress=False).loss)


def gradient_plot() -> Figure:
    ax = None
    for layer in (nn.RNN(1, 16), nn.GRU(1, 16), nn.LSTM(1, 16, forget_bias=3.0)):
        (run,) = mg.history(last_step_loss(layer, 60))
        figure = run.plot_gradients(ax=ax)
        (ax,) = figure.axes
    return figure


def gate_plot() -> Figure:
    layer = nn.LSTM(1, 8)
    layer.weight_ih_l0.data *= 6
    outputs, _ = layer(np.sin(0.25 * np.arange(60))[:, None])
    (run,) = mg.history(outputs)
    return run.plot_gates()


def triangle() -> Figure:
    """One RNN's double sum, in full and with the state detached every 8 steps."""
    from matplotlib import pyplot

    cell, head = nn.RNNCell(3, 16), nn.Linear(16, 5)
    x, targets = mg.randn(24, 8, 3), mg.randn(24, 8, 5).argmax(-1)
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
    titles = {24: "Full BPTT: each error fades on its way back", 8: "Truncated every 8 steps"}
    for ax, (window, title) in zip(axes, titles.items()):
        h, loss = mg.zeros(8, 16), mg.zeros()
        for t in range(24):
            with mg.timestep(t):
                h = cell(x[t], h if t % window else h.detach())
                loss = loss + F.cross_entropy(head(h), targets[t])
        (run,) = mg.history(loss)
        run.plot_contributions(cell.weight_ih, ax, by_loss=True)
        ax.set_title(title)
    full, cut = (ax.images[0] for ax in axes)
    cut.set_clim(full.get_clim())  # One colour bar serves both.
    full.colorbar.remove()
    return figure


PICTURES = {
    make.__name__: make
    for make in (
        vanishing, exploding, lstm, lstm_ops, bidirectional, folded, truncated, custom_cell,
        hand_written, fed_back, encoder_decoder, attention, neuron, sine_graph, gradient_plot,
        gate_plot, numbers, lstm_cell, gru_cell, output_recurrence, skip_connections, lstm_gates,
        triangle, storeys,
    )
}  # fmt: skip


def shrink(path: Path) -> None:
    """Give a PNG a palette, which makes the file a third of the size."""
    from PIL import Image  # comes with Matplotlib

    with Image.open(path) as image:
        small = image.convert("RGB").quantize(256, Image.Quantize.MEDIANCUT)
    small.save(path, optimize=True)


def main(argv: list[str] | None = None) -> None:
    from matplotlib import pyplot

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PICTURES)} (default: all)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "docs" / "images",
        help="folder for the pictures (default: the project's docs/images)",
    )
    forgive_the_console()
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in PICTURES]:
        parser.error(f"no picture is called {unknown[0]}; choose from {', '.join(PICTURES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or PICTURES:
        mg.manual_seed(0)
        picture, path = PICTURES[name](), args.out / f"{name}.png"
        if isinstance(picture, mg.Picture):
            picture.save(path)
        else:
            picture.savefig(path, dpi=110)
            pyplot.close(picture)
        shrink(path)
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
