"""Associative recall: read some pairs such as C7 and A2, then give the digit of each letter.

Every sequence pairs them afresh, so the answers must be kept in the state, not in the weights.
The delta rule's state is a matrix, which files each digit under its letter. An LSTM with as many
weights, and the same training, has two short vectors for all of the pairs.
"""

from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
from common import BLUE, GREY, ORANGE, Parser, save
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from modern_cells import DeltaRuleCell
from tqdm import trange

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

LETTERS, DIGITS, BATCH = 26, 10, 32
CHECK_EVERY = 20
COLOURS = {"delta rule": ORANGE, "LSTM": BLUE}

Data = tuple[np.ndarray, np.ndarray]


def make_data(pairs: int, count: int, rng: np.random.Generator) -> Data:
    """Sequences of shape (2 pairs, count, LETTERS + DIGITS), and the answers to their second half.

    A step of the first half holds a letter and a digit, each one-hot. The second half has the same
    letters in another order, with no digits.
    """
    letters = rng.random((LETTERS, count)).argsort(0)[:pairs]  # no letter comes twice
    digits = rng.integers(DIGITS, size=(pairs, count))
    asked = rng.random((pairs, count)).argsort(0), np.arange(count)
    one_hot = np.eye(LETTERS + DIGITS, dtype="float32")
    shown, queries = one_hot[letters] + one_hot[LETTERS + digits], one_hot[letters[asked]]
    return np.concatenate([shown, queries]), digits[asked]


class Recall(nn.Module):
    def __init__(self, name: str) -> None:
        if name == "LSTM":
            self.layer: nn.Recurrent = nn.LSTM(LETTERS + DIGITS, 17)  # to match in weights
        else:
            self.layer = nn.Recurrent(DeltaRuleCell, LETTERS + DIGITS, 32)
        self.head = nn.Linear(self.layer.hidden_size, DIGITS)

    def forward(self, x: np.ndarray) -> mg.Tensor:
        """Logits for the digit, at each step of the second half."""
        outputs, _ = self.layer(x)
        return self.head(outputs[len(x) // 2 :])


@mg.no_grad()
def accuracy(model: Recall, data: Data) -> float:
    return float(np.mean(model(data[0]).numpy().argmax(-1) == data[1]))


def commonest_digit(data: Data) -> float:
    """The accuracy of ignoring the letters, and always giving a sequence's commonest digit."""
    return float(np.eye(DIGITS)[data[1]].mean(0).max(-1).mean())


class Result(NamedTuple):
    model: Recall
    curve: dict[int, float]  # the validation accuracy after so many updates
    test_accuracy: float


@mg.compile
def update(model: Recall, optimiser: optim.Adam, x: np.ndarray, y: np.ndarray) -> None:
    optimiser.zero_grad()
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()


def train(name: str, validation: Data, test: Data, updates: int, seed: int) -> Result:
    mg.manual_seed(seed)
    rng, pairs = np.random.default_rng([seed, 1]), len(test[1])  # the same batches for each model
    model = Recall(name).compile()  # for the calls outside `update`
    optimiser = optim.Adam(model.parameters(), lr=1e-2)
    curve = {0: accuracy(model, validation)}
    for done in (bar := trange(1, updates + 1, desc=f"{name:<10}")):
        update(model, optimiser, *make_data(pairs, BATCH, rng))
        if done % CHECK_EVERY == 0 or done == updates:
            curve[done] = accuracy(model, validation)
            bar.set_postfix(accuracy=f"{curve[done]:.1%}", refresh=False)
    return Result(model, curve, accuracy(model, test))


def reliance(model: Recall, x: np.ndarray) -> np.ndarray:
    """For one sequence, [i, j] is pair j's share of the squared gradient of answer i's logits.

    The gradient is by the digits shown. Each logit of each answer gets a copy of the sequence to
    itself, so that one backward pass gives them all.
    """
    pairs = len(x) // 2
    copies = np.arange(pairs * DIGITS)
    logits = model(np.stack([x] * len(copies), axis=1))
    (run,) = mg.history(logits[copies // DIGITS, copies, copies % DIGITS].sum())
    grads = run.input_grads[:pairs, :, LETTERS:].reshape(pairs, pairs, -1)  # pair, answer, the rest
    squares = (grads**2).sum(-1).T
    return squares / squares.sum(1, keepdims=True)


def plot_learning(ax: Axes, results: dict[str, Result], validation: Data) -> None:
    for name, (_, curve, _) in results.items():
        ax.plot(list(curve), list(curve.values()), color=COLOURS[name], linewidth=2.5, label=name)
    ax.axhline(commonest_digit(validation), color=GREY, linestyle=":", label="commonest digit")
    ax.set(title="Digits recalled", xlabel="updates", ylabel="validation accuracy", ylim=(0, 1.03))
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="center right", bbox_to_anchor=(1, 0.65), frameon=False)


def plot(results: dict[str, Result], validation: Data) -> Figure:
    """The learning curves, and what each answer to one sequence depends on."""
    x, pairs = validation[0][:, 0], len(validation[1])
    letters = [ascii_uppercase[i] for i in x[:, :LETTERS].argmax(-1)]
    shown = [f"{letters[t]}\n{x[t, LETTERS:].argmax()}" for t in range(pairs)]
    asked = [f"{letter}?" for letter in letters[pairs:]]
    right = [letters.index(letter) for letter in letters[pairs:]]

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(
        f"Recalling {pairs} pairs: a matrix memory against an LSTM of as many weights", size=15
    )
    learning, *maps = figure.subplots(1, 3, width_ratios=[1.15, 1, 1])
    plot_learning(learning, results, validation)
    for ax, (name, result) in zip(maps, results.items()):
        image = ax.imshow(reliance(result.model, x), cmap="Purples", vmin=0, vmax=1, aspect="auto")
        ax.plot(right, range(pairs), "o", color="white", markeredgecolor="black", markersize=5)
        ax.set_title(f"What the {name} looks up", color=COLOURS[name])
        ax.set_xticks(range(pairs), shown)
        ax.set_yticks(range(pairs), asked)
        ax.set(xlabel="pair shown (○ is the right one)", ylabel="letter asked")
    figure.colorbar(image, ax=maps, label="share of the squared gradient", format="{x:.0%}")
    return figure


def main(argv: list[str] | None = None) -> dict[str, Result]:
    parser = Parser(__doc__)
    parser.add_count("--pairs", 12, "pairs in a sequence", least=2)
    parser.add_count("--updates", 500, "steps of training for each model")
    args = parser.read(argv)
    if args.pairs > LETTERS:
        parser.error(f"--pairs must be {LETTERS} or less, since each has its own letter")

    rng = np.random.default_rng([args.seed, 0])
    validation, test = make_data(args.pairs, 128, rng), make_data(args.pairs, 1000, rng)
    results = {name: train(name, validation, test, args.updates, args.seed) for name in COLOURS}

    print(f"\n{'Model':<18}Test accuracy  Weights  Numbers in the state")
    print(f"{'commonest digit':<18}{commonest_digit(test):13.1%}")
    for name, (model, _, score) in results.items():
        weights = sum(parameter.size for parameter in model.parameters())
        state = np.size(model.layer.cells[0].initial_state(1))
        print(f"{name:<18}{score:13.1%}{weights:9,}{state:22,}")
    print()
    save(plot(results, validation), args.out / "associative_recall.png")
    return results


if __name__ == "__main__":
    main()
