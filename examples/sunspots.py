"""Forecast the monthly sunspot number 12 months ahead, from the last 11 years, with LSTMs.

The last 20% of the record is the test period, and training sees none of it. One LSTM's error
depends much on its seed, so the forecast is the mean of a few. The last value and linear
regression are the yardstick. data/README.md credits the record.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import BLUE, ORANGE, Parser, save
from matplotlib.figure import Figure
from tqdm import trange

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

DATA = Path(__file__).resolve().parent / "data" / "sunspots.csv"
FIRST_YEAR, WINDOW, AHEAD = 1749, 132, 12
UNITS, BATCH, SCALE = 32, 64, 100


class Cases(NamedTuple):
    x: np.ndarray  # (cases, WINDOW): the months that a forecast may use
    y: np.ndarray  # the value AHEAD months after the last of them
    months: np.ndarray  # where y is in the record


def make_data(record: np.ndarray) -> tuple[Cases, Cases]:
    """Split by time. Every training answer is known by the day of the first test forecast."""
    cut, back = int(0.8 * len(record)), np.arange(WINDOW)[::-1] + AHEAD
    early, late = np.arange(back[0], cut - AHEAD + 1), np.arange(cut, len(record))
    seen, unseen = (Cases(record[at[:, None] - back], record[at], at) for at in (early, late))
    return seen, unseen


class Forecaster(nn.Module):
    """The LSTM gives the change from the mean of the latest 12 months."""

    def __init__(self) -> None:
        self.lstm = nn.LSTM(1, UNITS, batch_first=True)
        self.head = nn.Linear(UNITS, 1)

    def forward(self, windows: np.ndarray) -> mg.Tensor:
        _, (h, _) = self.lstm(windows[:, :, None] / SCALE)
        return windows[:, -12:].mean(1) + self.head(h[-1])[:, 0] * SCALE


def train(cases: Cases, epochs: int, rng: np.random.Generator) -> Forecaster:
    model = Forecaster()
    optimiser = optim.Adam(model.parameters())

    @mg.compile
    def update(x: np.ndarray, y: np.ndarray) -> float:
        loss = F.mse_loss(model(x), y)
        optimiser.zero_grad()
        (loss / SCALE**2).backward()
        optimiser.step()
        return loss.item()

    for epoch in (bar := trange(epochs, desc="Epochs")):
        optimiser.lr = 5e-3 * (1 - epoch / epochs)
        losses = []
        for rows in np.array_split(rng.permutation(len(cases.y)), len(cases.y) // BATCH):
            # The record has few cycles, so show each one a little stronger or weaker every time.
            gain = rng.lognormal(0, 0.2, len(rows))
            losses.append(update(cases.x[rows] * gain[:, None], cases.y[rows] * gain))
        bar.set_postfix(rmse=f"{np.mean(losses) ** 0.5:.1f}", refresh=False)
    return model


def plot(cases: Cases, forecasts: dict[str, np.ndarray], errors: dict[str, float]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    ax, years = figure.add_subplot(), FIRST_YEAR + cases.months / 12
    ax.fill_between(years, cases.y, color="0.82", linewidth=0, label="observed")
    for name, colour, width in [
        ("linear regression", ORANGE, 0.9),
        ("mean of the LSTMs", BLUE, 1.8),
    ]:
        label = f"{name}, RMSE {errors[name]:.1f}"
        ax.plot(years, forecasts[name], color=colour, linewidth=width, label=label)
    ax.set(xlabel="year", ylabel="monthly sunspot number", xlim=years[[0, -1]])
    ax.set_title(f"Forecasts made {AHEAD} months earlier, for years not seen in training")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = Parser(__doc__)
    parser.add_count("--epochs", 40, "passes over the training period")
    parser.add_count("--networks", 3, "LSTMs to average")
    parser.add_argument(
        "--validate", action="store_true", help="for tuning: drop the test period, and split again"
    )
    args = parser.read(argv)

    record = np.loadtxt(DATA, delimiter=",", skiprows=1, usecols=1)
    seen, unseen = make_data(record[: int(0.8 * len(record))] if args.validate else record)
    mg.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    singles = [train(seen, args.epochs, rng)(unseen.x).numpy() for _ in range(args.networks)]
    line = np.linalg.lstsq(np.column_stack([seen.x, np.ones(len(seen.x))]), seen.y)[0]
    forecasts = {
        "the last value": unseen.x[:, -1],
        "linear regression": unseen.x @ line[:-1] + line[-1],
        **{f"LSTM {number}": each for number, each in enumerate(singles, 1)},
        "mean of the LSTMs": np.mean(singles, axis=0),
    }
    errors = {name: np.mean((each - unseen.y) ** 2) ** 0.5 for name, each in forecasts.items()}
    first, last = FIRST_YEAR + unseen.months[[0, -1]] // 12
    print(f"\nRMSE from {first} to {last}, the {'validation' if args.validate else 'test'} period")
    print(*(f"{name:<20}{error:.1f}" for name, error in errors.items()), sep="\n", end="\n\n")
    save(plot(unseen, forecasts, errors), args.out / "sunspots.png")
    return errors


if __name__ == "__main__":
    main()
