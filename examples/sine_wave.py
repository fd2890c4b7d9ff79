"""Train a small RNN to predict a noisy sine wave, and draw its unrolled graph.

The task is to predict the next value from the last 10. Three simple predictors are the yardstick.
"""

from typing import NamedTuple

import numpy as np
from common import GREY, ORANGE, Parser, save
from matplotlib.figure import Figure
from tqdm import tqdm

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

WINDOW = 10


class Predictor(nn.Module):
    def __init__(self) -> None:
        self.rnn = nn.RNN(1, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, windows: np.ndarray) -> mg.Tensor:
        outputs, _ = self.rnn(windows[:, :, None])  # (batch, time, 1 feature)
        return self.head(outputs[:, -1])[:, 0]


class Trained(NamedTuple):
    model: Predictor
    loss: mg.Tensor  # on the training set, with its graph


def make_data(seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """Windows and the value that follows each: the first 80% to train on, and the rest to test."""
    wave = np.sin(0.2 * np.arange(1000)) + np.random.default_rng(seed).normal(0, 0.05, 1000)
    rows = np.lib.stride_tricks.sliding_window_view(wave, WINDOW + 1)
    return [(part[:, :-1], part[:, -1]) for part in np.split(rows, [int(0.8 * len(rows))])]


def train(updates: int, seed: int = 0, progress: bool = True) -> Trained:
    """Full-batch gradient descent."""
    mg.manual_seed(seed)
    (x, y), _ = make_data(seed)
    model = Predictor()
    optimiser = optim.SGD(model.parameters(), lr=0.1)
    for _ in (bar := tqdm(range(updates), desc="Training", disable=not progress)):
        loss = F.mse_loss(model(x), y)
        optimiser.zero_grad()
        loss.backward()  # backpropagation through time: ordinary backprop on the unrolled graph
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
    return Trained(model, F.mse_loss(model(x), y))


def linear_regression(train_x: np.ndarray, train_y: np.ndarray, test_x: np.ndarray) -> np.ndarray:
    def with_ones(x: np.ndarray) -> np.ndarray:
        return np.column_stack([x, np.ones(len(x))])

    return with_ones(test_x) @ np.linalg.lstsq(with_ones(train_x), train_y)[0]


def plot(truth: np.ndarray, prediction: np.ndarray) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    ax = figure.add_subplot()
    ax.plot(truth, ".", color=GREY, label="test data")
    ax.plot(prediction, color=ORANGE, label="RNN, one step ahead")
    ax.set(xlabel="time", ylabel="value", ylim=(-1.25, 1.55))
    ax.legend(ncols=2, frameon=False, loc="upper center")
    return figure


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = Parser(__doc__)
    parser.add_count("--updates", 300, "steps of gradient descent", least=0)
    args = parser.read(argv)

    model, loss = train(args.updates, args.seed)
    (train_x, train_y), (test_x, test_y) = make_data(args.seed)
    predictions = {
        "always 0": np.zeros_like(test_y),
        "the last value": test_x[:, -1],
        "RNN": model(test_x).numpy(),
        "linear regression": linear_regression(train_x, train_y, test_x),
    }
    errors = {name: np.mean((each - test_y) ** 2) for name, each in predictions.items()}
    print(f"\n{'Predictor':<20}Test MSE")
    for name, error in errors.items():
        print(f"{name:<20}{error:.4f}")
    if errors["linear regression"] < errors["RNN"]:
        print("\nLinear regression wins: a sine wave's next value is linear in its last two.")

    print()
    save(plot(test_y, predictions["RNN"]), args.out / "sine_prediction.png")
    save(mg.draw(loss), args.out / "sine_graph.png")
    return errors


if __name__ == "__main__":
    main()
