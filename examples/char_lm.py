"""Train an LSTM to predict the next character of a text, and let it write some of its own.

It learns by truncated BPTT and is scored on the last 10% of the text. Stop it whenever you like:
the same command continues from the latest checkpoint, and a larger --epochs trains on. Each text,
size and seed has a checkpoint file of its own; delete that file to start afresh. At the end,
it pictures the trained model as it reads some of the held-out text.
"""

import argparse
import hashlib
import math
import sys
import unicodedata
from collections import Counter
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from common import BLUE, GREY, ORANGE, Parser, save
from matplotlib.figure import Figure
from tqdm import tqdm

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

EMBEDDING, BATCH, WINDOW, RATE, MAX_NORM = 64, 32, 64, 4e-3, 1.0
SAVE_EVERY = 50  # updates
SHORTEST = 1000  # characters
PASSAGE, DRAWN = 600, 6  # held-out characters in the plots, and in the drawing

State = tuple[mg.Tensor, mg.Tensor] | None


def python_reference() -> str:
    """The text behind help(). Its topics overlap, and a repeat would leak into the held-out end."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path, encoding: str) -> str:
    """The text of a file, or a ValueError that says what to do."""
    wrong_encoding = (
        f"{path} is not {encoding} text: name its encoding, such as --encoding cp932 (Japanese "
        "Windows), cp1252 (Western Windows) or utf-16"
    )
    try:
        text = path.read_text(encoding=encoding).removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        raise ValueError(
            f"cannot read {path} ({error.strerror}): give --text a text file"
        ) from None
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}: try utf-8, cp932 or cp1252") from None
    except UnicodeError:
        raise ValueError(wrong_encoding) from None
    if "\0" in text:
        raise ValueError(wrong_encoding)
    text = unicodedata.normalize("NFC", text)  # a letter and its accent are one character
    if len(text) < SHORTEST:
        raise ValueError(f"{path} has {len(text)} characters: give a text of {SHORTEST} or more")
    return text


class LanguageModel(nn.Module):
    def __init__(self, characters: int, units: int) -> None:
        self.embed = nn.Embedding(characters, EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, units, forget_bias=0.0)  # text mostly needs recent memory
        self.head = nn.Linear(units, characters)

    def forward(self, ids: np.ndarray | mg.Tensor, state: State = None) -> tuple[mg.Tensor, State]:
        outputs, state = self.lstm(self.embed(ids), state)  # ids are (time, batch)
        return self.head(outputs), state


@mg.compile
def update(
    model: LanguageModel, optimiser: optim.Adam, x: np.ndarray, y: np.ndarray, state: State
) -> tuple[float, State]:
    """Learn from one window. The state goes on to the next, but the gradient stops here."""
    logits, state = model(x, state)
    loss = F.cross_entropy(logits, y)
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimiser.step()
    return loss.item(), mg.detach(state)


class Training:
    """A model, and all else that it takes to continue its training exactly."""

    def __init__(self, model: LanguageModel, ids: np.ndarray, path: Path) -> None:
        self.model, self.path = model, path
        steps = (len(ids) - 1) // BATCH  # BATCH stretches of the text are read side by side
        self.x, self.y = (part[: steps * BATCH].reshape(BATCH, steps).T for part in (ids, ids[1:]))
        self.per_epoch = math.ceil(steps / WINDOW)
        self.optimiser = optim.Adam(model.parameters(), lr=RATE)
        self.state: State = None  # carried from one window to the next
        self.losses: list[float] = []  # on the training text, one for each update
        self.scores: list[float] = []  # on the held-out text, one for each epoch

    def save(self) -> None:
        """`mg.save` is atomic, so an interruption leaves the previous checkpoint whole."""
        parts = {"model": self.model.state_dict(), "optimiser": self.optimiser.state_dict()}
        progress = {"state": self.state, "losses": self.losses, "scores": self.scores}
        mg.save(parts | progress, self.path)

    def load(self) -> None:
        saved = mg.load(self.path)
        self.model.load_state_dict(saved["model"])
        self.optimiser.load_state_dict(saved["optimiser"])
        self.state, self.losses, self.scores = saved["state"], saved["losses"], saved["scores"]

    def finish_epoch(self, held_out: np.ndarray) -> None:
        """Read on to the end of the text, with an update after every WINDOW steps."""
        done = len(self.losses) % self.per_epoch  # 0, unless this epoch was interrupted
        starts = range(done * WINDOW, len(self.x), WINDOW)
        with tqdm(starts, f"Epoch {len(self.scores) + 1}", self.per_epoch, initial=done) as bar:
            for start in bar:
                x, y = self.x[start : start + WINDOW], self.y[start : start + WINDOW]
                loss, self.state = update(self.model, self.optimiser, x, y, self.state)
                self.losses.append(loss)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if len(self.losses) % SAVE_EVERY == 0 and start != starts[-1]:
                    self.save()
        self.state = None
        self.scores.append(score(self.model, held_out))
        self.save()


def checkpoint_name(text: str, units: int, seed: int) -> str:
    """Named by all that decides the training, so a run on anything else cannot overwrite it."""
    recipe = ascii((text, units, seed, EMBEDDING, BATCH, WINDOW, RATE, MAX_NORM))
    return f"char_lm_{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.safetensors"


@mg.no_grad()
def score(model: LanguageModel, ids: np.ndarray) -> float:
    """Nats for each character but the first, reading the text as one stream."""
    x, y = ids[:-1, None], ids[1:, None]
    windows = mg.truncated(model, x, every=2000)
    sums = [F.cross_entropy(logits, y[span], reduction="sum").item() for logits, span in windows]
    return sum(sums) / len(y)


def counting_scores(seen: str, held_out: str, characters: int) -> dict[str, float]:
    """Nats a character from counts of single characters, and of pairs smoothed by those."""
    singles, pairs = Counter(seen), Counter(pairwise(seen))
    unigram, bigram = [], []
    for before, after in pairwise(held_out):
        unigram.append((singles[after] + 1) / (len(seen) + characters))
        bigram.append((pairs[before, after] + unigram[-1]) / (singles[before] + 1))
    return {"character counts": -np.log(unigram).mean(), "pair counts": -np.log(bigram).mean()}


@mg.compile
@mg.no_grad()
def next_character(
    model: LanguageModel, ids: np.ndarray | mg.Tensor, state: State, temperature: float
) -> tuple[mg.Tensor, State]:
    """The largest logit after Gumbel noise is a draw from softmax(logits / temperature)."""
    logits, state = model(ids, state)
    noise = -mg.log(-mg.log(mg.rand(logits.shape[-1], dtype="float64")))
    return (logits[-1:] + temperature * noise).argmax(-1), state


def sample(model: LanguageModel, prompt: np.ndarray, count: int, temperature: float) -> list[int]:
    """Continue the prompt, feeding each drawn character back in."""
    ids, state, drawn = prompt[:, None], None, []
    for _ in range(count):
        ids, state = next_character(model, ids, state, temperature)
        drawn.append(ids.item())
    return drawn


def plot(training: Training, pair_score: float) -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    ax = figure.add_subplot()
    losses, scores = training.losses, training.scores
    epochs = np.arange(1, len(losses) + 1) / training.per_epoch
    ax.plot(epochs, losses, color=BLUE, linewidth=0.7, label="LSTM, training text")
    ax.plot(range(1, len(scores) + 1), scores, "o-", color=ORANGE, label="LSTM, held-out text")
    ax.axhline(pair_score, color=GREY, linestyle=":", label="pair counts, held-out text")
    ax.set(xlabel="epochs", ylabel="nats a character", title="Predicting the next character")
    ax.locator_params(axis="x", integer=True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def look_inside(model: LanguageModel, text: str, ids: np.ndarray, out: Path) -> None:
    """Picture the model as it reads a passage, and as it predicts the last character of that."""
    logits, _ = model(ids[:-1, None])
    (run,) = mg.history(F.cross_entropy(logits[-1], ids[-1:]))
    read = text[:-1]
    save(
        run.plot_text(read, "h", telling_unit(run.values["h"][:, 0], read)),
        out / "char_lm_unit.png",
    )
    save(run.plot_text(read, "c"), out / "char_lm_gradient.png")
    save(run.plot_contributions(model.lstm.weight_ih_l0), out / "char_lm_shares.png")

    _, state = model(ids[: -DRAWN - 1, None])
    logits, _ = model(ids[-DRAWN - 1 : -1, None], mg.detach(state))
    loss = F.cross_entropy(logits[-1], ids[-1:])
    title = f"Predicting {text[-1]!r} after {read[-DRAWN:]!r}"
    save(mg.draw(loss, labels=list(read[-DRAWN:]), title=title), out / "char_lm_graph.png")


def telling_unit(h: np.ndarray, text: str) -> int:
    """The unit that best tells what is inside quotes, or else the one that changes most slowly."""
    h = (h - h.mean(0)) / (h.std(0) + 1e-6)
    is_quoted = np.cumsum([each in '"“”「」' for each in text]) % 2
    fit = np.abs(is_quoted @ h) if is_quoted.any() else (h[1:] * h[:-1]).sum(0)
    return int(fit.argmax())


def read_arguments(parser: Parser, argv: list[str] | None) -> tuple[argparse.Namespace, str]:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="(default: Python's own reference text)")
    add("--encoding", default="utf-8", help="of that file (default: utf-8)")
    parser.add_count("--epochs", 4, "passes over the text, counting those of earlier runs")
    parser.add_count("--units", 256, "size of the LSTM")
    parser.add_count("--sample", 400, "characters to write", least=0)
    add("--prompt", help="what the sample starts with (default: as the text does)")
    add("--temperature", type=float, default=0.7, help="0 is the likeliest text (default: 0.7)")
    args = parser.read(argv)
    if not 0 <= args.temperature < math.inf:
        parser.error("--temperature must be a number from 0 up, such as 0.7")
    try:
        text = read_text(args.text, args.encoding) if args.text else python_reference()
    except ValueError as error:
        parser.error(str(error))
    args.prompt = unicodedata.normalize("NFC", args.prompt or text[:20])
    if unknown := set(args.prompt) - set(text):
        parser.error(f"the text never has {min(unknown)!r}: leave it out of --prompt")
    return args, text


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = Parser(__doc__)
    args, text = read_arguments(parser, argv)
    alphabet = sorted(set(text))
    number = {character: i for i, character in enumerate(alphabet)}
    ids, cut = np.array([number[each] for each in text]), len(text) * 9 // 10
    print(f"The text has {len(text):,} characters, {len(alphabet)} of them different.")

    mg.manual_seed(args.seed)
    model = LanguageModel(len(alphabet), args.units).compile()
    path = args.out.resolve() / checkpoint_name(text, args.units, args.seed)
    training = Training(model, ids[:cut], path)
    if path.exists():
        try:
            training.load()
        except (OSError, KeyError, ValueError):
            parser.error(f"cannot resume from {path}: move it away to start afresh")
        print(f"Resuming after update {len(training.losses)}.")
    print(f"The checkpoint is {path}", flush=True)
    while len(training.scores) < args.epochs:
        training.finish_epoch(ids[cut - 1 :])

    scores = counting_scores(text[:cut], text[cut - 1 :], len(alphabet))
    scores["LSTM"] = training.scores[-1]
    print(f"\nNats a character on the last 10%, after epoch {len(training.scores)}")
    for name, value in scores.items():
        print(f"{name:<20}{value:.3f}")
    prompt = np.array([number[each] for each in args.prompt])
    written = "".join(alphabet[i] for i in sample(model, prompt, args.sample, args.temperature))
    print(f"\nA sample at temperature {args.temperature}:\n{args.prompt}{written}\n")
    save(plot(training, scores["pair counts"]), args.out / "char_lm_learning.png")
    passage = slice(cut, cut + PASSAGE)
    look_inside(model, text[passage], ids[passage], args.out)
    return scores


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\nStopped. The same command continues from the latest checkpoint.", file=sys.stderr)
        sys.exit(130)
