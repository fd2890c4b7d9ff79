"""The adding problem: which models can remember two numbers across a long sequence?

Each step holds a random number and a marker. Two steps are marked, one in each half, and the
answer is the sum of their numbers. Always guessing 1 has a mean squared error of 1/6.
"""

import copy
from typing import NamedTuple

import numpy as np
from common import COLOURS, GREY, Parser, save
from matplotlib.figure import Figure
from tqdm import tqdm

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

UNITS, BATCH = 64, 32
SOLVED = 0.005  # training stops at this error on the validation set
CHECK_EVERY = 50
LABELS = {"LSTM": "chrono LSTM"}

Data = tuple[np.ndarray, np.ndarray]


def make_data(length: int, count: int, rng: np.random.Generator) -> Data:
    """Sequences of shape (length, count, 2), and their answers."""
    numbers, markers = rng.random((length, count)), np.zeros((length, count))
    markers[rng.integers(0, length // 2, count), np.arange(count)] = 1
    markers[rng.integers(length // 2, length, count), np.arange(count)] = 1
    return np.stack([numbers, markers], axis=-1), (numbers * markers).sum(0)


class RecurrentAdder(nn.Module):
    """Whatever the answer needs must be carried in the state to the last step."""

    def __init__(self, layer: nn.Recurrent) -> None:
        self.layer, self.head = layer, nn.Linear(UNITS, 1)

    def forward(self, x: np.ndarray | mg.Tensor) -> mg.Tensor:
        outputs, _ = self.layer(x)
        return self.head(outputs[-1])[:, 0]


class AttentionAdder(nn.Module):
    """One head of self-attention, which reaches every step directly.

    Only the last step's output is read, so only its query is computed. A sum does not depend on
    order, so there is no position encoding.
    """

    def __init__(self, size: int = 16) -> None:
        self.embed, self.head = nn.Linear(2, size), nn.Linear(size, 1)
        self.query, self.key, self.value = (nn.Linear(size, size) for _ in range(3))

    def forward(self, x: np.ndarray | mg.Tensor) -> mg.Tensor:
        tokens = mg.tanh(self.embed(x))  # (time, batch, size)
        scores = (self.query(tokens[-1]) * self.key(tokens)).sum(-1, keepdims=True)
        weights = mg.softmax(scores / tokens.shape[-1] ** 0.5, axis=0)
        return self.head((weights * self.value(tokens)).sum(0))[:, 0]


def make_model(name: str, length: int) -> nn.Module:
    if name == "attention":
        return AttentionAdder()
    layer = {"RNN": nn.RNN, "GRU": nn.GRU, "LSTM": nn.LSTM}[name](2, UNITS)
    if name == "LSTM":
        nn.init.chrono_(layer, length)  # gates that start with memories of up to `length` steps
    return RecurrentAdder(layer).compile()  # for the calls outside `update`


@mg.no_grad()
def error(model: nn.Module, data: Data) -> float:
    return F.mse_loss(model(data[0]), data[1]).item()


def gradient_flow(model: nn.Module, data: Data) -> np.ndarray:
    """The median norm of the loss's gradient by each step's input, in float64 for its range."""
    x = mg.tensor(data[0][:, :BATCH], requires_grad=True)
    loss = F.mse_loss(copy.deepcopy(model).double()(x), data[1][:BATCH], reduction="sum")
    (gradient,) = mg.grad(loss, [x])
    return np.median(np.linalg.norm(gradient.numpy(), axis=2), axis=1)


class Result(NamedTuple):
    curve: dict[int, float]  # the validation error after so many updates
    flows: tuple[np.ndarray, np.ndarray]  # before and after training
    test_error: float


@mg.compile
def update(model: nn.Module, optimiser: optim.Adam, x: np.ndarray, y: np.ndarray) -> None:
    optimiser.zero_grad()
    F.mse_loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()


def train(name: str, validation: Data, test: Data, updates: int, seed: int) -> Result:
    mg.manual_seed(seed)
    rng, length = np.random.default_rng([seed, 1]), len(test[0])  # the same batches for each model
    model = make_model(name, length)
    optimiser = optim.Adam(model.parameters(), lr=5e-3)
    curve, flow_before = {0: error(model, validation)}, gradient_flow(model, validation)
    with tqdm(range(1, updates + 1), desc=f"{name:<9}") as bar:
        for done in bar:
            update(model, optimiser, *make_data(length, BATCH, rng))
            if done % CHECK_EVERY == 0 or done == updates:
                curve[done] = error(model, validation)
                bar.set_postfix(error=f"{curve[done]:.4f}", refresh=False)
                if curve[done] < SOLVED:
                    break
    return Result(curve, (flow_before, gradient_flow(model, validation)), error(model, test))


def plot_learning(results: dict[str, Result], validation: Data) -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    ax = figure.add_subplot()
    for (name, result), marker in zip(results.items(), "os^D"):
        style = {"color": COLOURS[name], "marker": marker, "markevery": [-1]}
        ax.semilogy(
            list(result.curve), list(result.curve.values()), label=LABELS.get(name, name), **style
        )
    ax.axhline(np.mean((validation[1] - 1) ** 2), color=GREY, linestyle=":", label="always 1")
    ax.set(xlabel="updates", ylabel="validation MSE")
    ax.set_title(f"The adding problem, {len(validation[0])} steps")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_flow(results: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle("How much of the gradient reaches each step")
    axes = figure.subplots(1, 2, sharey=True, squeeze=False)[0]
    for (name, result), dashes in zip(results.items(), ["-", "--", "-.", ":"]):
        for ax, flow in zip(axes, result.flows):
            ax.semilogy(flow, dashes, color=COLOURS[name], label=LABELS.get(name, name))
    axes[0].set(title="before training", xlabel="step $t$", ylim=(1e-10, 10))
    axes[0].set_ylabel(r"median $\|\partial L / \partial x_t\|$")
    axes[1].set(title="after training", xlabel="step $t$")
    figure.legend(handles=axes[0].lines[:], loc="outside right center", frameon=False)
    return figure


def main(argv: list[str] | None = None) -> dict[str, Result]:
    parser = Parser(__doc__)
    parser.add_count("--length", 100, "steps in a sequence", least=2)
    parser.add_count("--updates", 3000, "the most updates that a model gets")
    parser.add_argument(
        "--models", nargs="+", choices=COLOURS, default=list(COLOURS), help="(default: all)"
    )
    args = parser.read(argv)

    rng = np.random.default_rng([args.seed, 0])
    validation, test = make_data(args.length, 128, rng), make_data(args.length, 1000, rng)
    results = {name: train(name, validation, test, args.updates, args.seed) for name in args.models}

    print(f"\n{'Model':<12}Test MSE  Updates")
    print(f"{'always 1':<12}{np.mean((test[1] - 1) ** 2):8.4f}")
    for name, result in results.items():
        print(f"{LABELS.get(name, name):<12}{result.test_error:8.4f}{max(result.curve):9}")
    print(f"A model stops early once its validation MSE is under {SOLVED}.\n")
    save(plot_learning(results, validation), args.out / f"adding_{args.length}_learning.png")
    save(plot_flow(results), args.out / f"adding_{args.length}_gradients.png")
    return results


if __name__ == "__main__":
    main()
