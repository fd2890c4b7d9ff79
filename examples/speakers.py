"""Tell nine speakers apart by how they say two Japanese vowels, with a bidirectional GRU.

An utterance has 7 to 29 frames of 12 cepstrum coefficients, so batches are ragged: they are
padded, and the layer is told each row's length. data/README.md credits the recordings.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Parser, save
from matplotlib.figure import Figure
from tqdm import trange

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

DATA = Path(__file__).resolve().parent / "data" / "japanese_vowels.npz"
FEATURES, SPEAKERS, UNITS, BATCH = 12, 9, 48, 27
NOISE = 1.0  # added to the frames in training: so few utterances are soon learnt by heart


class Utterances(NamedTuple):
    frames: list[np.ndarray]  # each is (length, FEATURES)
    speakers: np.ndarray

    def pick(self, rows: np.ndarray) -> "Utterances":
        return Utterances([self.frames[row] for row in rows], self.speakers[rows])


def read(part: str) -> Utterances:
    with np.load(DATA) as file:
        frames = np.split(file[f"{part}_frames"], file[f"{part}_lengths"].cumsum()[:-1])
        return Utterances(frames, file[f"{part}_speakers"])


def make_data(validate: bool, seed: int) -> tuple[Utterances, Utterances]:
    """Utterances to train on and to score on, both standardised by the first's statistics."""
    seen = read("train")
    if validate:
        rows = np.random.default_rng(seed).permutation(len(seen.speakers))
        seen, unseen = seen.pick(rows[len(rows) // 3 :]), seen.pick(rows[: len(rows) // 3])
    else:
        unseen = read("test")
    joined = np.concatenate(seen.frames)
    mean, deviation = joined.mean(0), joined.std(0)
    for frames in (seen.frames, unseen.frames):
        frames[:] = [(each - mean) / deviation for each in frames]
    return seen, unseen


class Classifier(nn.Module):
    def __init__(self) -> None:
        self.gru = nn.GRU(FEATURES, UNITS, bidirectional=True)
        self.head = nn.Linear(2 * UNITS, SPEAKERS)

    def forward(self, batch: mg.Tensor, lengths: np.ndarray) -> mg.Tensor:
        _, h = self.gru(batch, lengths=lengths)  # each direction's state after its last real frame
        return self.head(mg.concatenate([h[0], h[1]], axis=-1))


def train(data: Utterances, epochs: int, seed: int) -> Classifier:
    mg.manual_seed(seed)
    rng, model = np.random.default_rng(seed), Classifier()
    optimiser = optim.Adam(model.parameters())

    @mg.compile
    def update(batch: mg.Tensor, lengths: np.ndarray, speakers: np.ndarray) -> float:
        loss = F.cross_entropy(model(batch, lengths), speakers)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    for epoch in (bar := trange(epochs, desc="Epochs")):
        optimiser.lr = 5e-3 * (1 - epoch / epochs)
        order = rng.permutation(len(data.speakers))
        for start in range(0, len(order), BATCH):
            frames, speakers = data.pick(order[start : start + BATCH])
            noisy = [each + rng.normal(0, NOISE, each.shape) for each in frames]
            loss = update(*nn.utils.pad_sequence(noisy), speakers)
        bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return model


def nearest_mean(seen: Utterances, unseen: Utterances) -> np.ndarray:
    """Ignore time: pick the speaker whose average frame is nearest to the utterance's."""
    known, asked = (np.array([each.mean(0) for each in part.frames]) for part in (seen, unseen))
    centres = np.array([known[seen.speakers == each].mean(0) for each in range(SPEAKERS)])
    return np.linalg.norm(asked[:, None] - centres, axis=-1).argmin(1)


def plot(truth: np.ndarray, guesses: np.ndarray, part: str) -> Figure:
    counts = np.zeros((SPEAKERS, SPEAKERS), int)
    np.add.at(counts, (truth, guesses), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    figure = Figure(figsize=(5.2, 5), layout="constrained")
    ax = figure.add_subplot()
    ax.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)  # the root makes single errors show
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.4 else "black"
        ax.text(column, row, counts[row, column], color=colour, ha="center", va="center")
    ax.set(xticks=range(SPEAKERS), yticks=range(SPEAKERS), xlabel="GRU's answer", ylabel="speaker")
    ax.set_title(f"{counts.trace()} of {counts.sum()} {part} utterances are right")
    return figure


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = Parser(__doc__)
    parser.add_count("--epochs", 60, "passes over the training set")
    parser.add_argument(
        "--validate", action="store_true", help="for tuning: hold out a third of the training set"
    )
    args = parser.read(argv)

    seen, unseen = make_data(args.validate, args.seed)
    model = train(seen, args.epochs, args.seed)
    guesses = {
        "nearest mean frame": nearest_mean(seen, unseen),
        "bidirectional GRU": model(*nn.utils.pad_sequence(unseen.frames)).numpy().argmax(-1),
    }
    scores = {name: np.mean(each == unseen.speakers) for name, each in guesses.items()}
    part = "validation" if args.validate else "test"
    print(f"\nAccuracy on {len(unseen.speakers)} {part} utterances")
    print(*(f"{name:<22}{score:.1%}" for name, score in scores.items()), sep="\n", end="\n\n")
    save(plot(unseen.speakers, guesses["bidirectional GRU"], part), args.out / "speakers.png")
    return scores


if __name__ == "__main__":
    main()
