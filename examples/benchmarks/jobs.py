"""Seven whole jobs, written as a user would write them, in minigrad and in PyTorch.

Six train an embedding, an LSTM and a linear head, with cross-entropy, clipping and Adam. One draws
text from such a model. Needs `pip install ".[benchmark]"`. Times are milliseconds for each update,
or for each token drawn. To profile a job, call what `runner(JOBS["words"], "minigrad")` returns.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import harness
import numpy as np

import minigrad as mg


@dataclass(frozen=True)
class Job:
    steps: int  # for the tagger, the median length of a sentence
    batch: int  # for the tagger, the largest batch
    vocabulary: int
    embedding: int
    units: int
    layers: int = 1
    dropout: float = 0.0
    kind: str = "predict"  # the next token; or "tag", or "sample"
    per_call: int = 1  # how many updates, or tokens, one timed call covers


JOBS = {
    "toy": Job(10, 16, 8, 8, 16),
    "characters-64": Job(64, 32, 65, 32, 64),
    "characters-256": Job(64, 32, 65, 32, 256),
    "japanese": Job(48, 24, 3_000, 48, 96),
    "words": Job(35, 20, 10_000, 200, 200, layers=2, dropout=0.2),
    "tagger": Job(18, 32, 5_000, 64, 100, kind="tag", per_call=8),
    "sampling": Job(1, 1, 65, 32, 128, kind="sample", per_call=100),
}
BACKENDS = {"explicit": None, "numpy": "numpy", "minigrad": "auto"}
LEARNING_RATE = 1e-3
MAX_NORM = 1.0
TAGS = 17
IGNORED = -100  # the target that both libraries' cross_entropy leaves out
STATUS = Path("/proc/self/status")

Weights = dict[str, np.ndarray]
Batch = tuple[np.ndarray, ...]  # ids and targets, both (T, B); for the tagger, also lengths


def zipf(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Ids below `count`, of which the nth is 1/n as common as the first, as words are in text."""
    shares = 1 / np.arange(1, count + 1)
    return rng.choice(count, size=shape, p=shares / shares.sum())


def batches(job: Job) -> list[Batch]:
    """The tagger's vary in shape, so each timed call goes through all of them."""
    rng = np.random.default_rng(0)
    if job.kind == "tag":
        sizes = np.linspace(job.batch // 2 + 1, job.batch, job.per_call, dtype=int)
        return [sentences(job, rng, size) for size in rng.permutation(sizes)]
    texts = zipf(rng, job.vocabulary, (64, job.steps + 1, job.batch))
    return [(text[:-1], text[1:]) for text in texts]


def sentences(job: Job, rng: np.random.Generator, size: int) -> Batch:
    lengths = np.ceil(rng.lognormal(np.log(job.steps), 0.5, size)).astype(np.int64)
    is_real = np.arange(lengths.max())[:, None] < lengths
    ids = np.where(is_real, zipf(rng, job.vocabulary, is_real.shape), 0)
    tags = np.where(is_real, zipf(rng, TAGS, is_real.shape), IGNORED)
    return ids, tags, lengths


class Model:
    """A job's model in "PyTorch", or in minigrad with one of the BACKENDS."""

    def __init__(self, job: Job, contender: str, weights: Weights | None = None) -> None:
        self.library: Any = mg
        if contender == "PyTorch":
            import torch

            self.library = torch
        self.library.manual_seed(0)
        self.layers = self.library.nn.ModuleList(self.make_layers(job))
        if weights is not None:
            self.load(weights)
        if backend := BACKENDS.get(contender):
            self.layers.compile(backend)

    def make_layers(self, job: Job) -> list[Any]:
        nn, tags = self.library.nn, job.kind == "tag"
        self.embed = nn.Embedding(job.vocabulary, job.embedding)
        self.lstm = nn.LSTM(
            job.embedding, job.units, num_layers=job.layers, dropout=job.dropout, bidirectional=tags
        )
        self.head = nn.Linear(2 * job.units, TAGS) if tags else nn.Linear(job.units, job.vocabulary)
        return [self.embed, self.lstm, self.head]

    def load(self, weights: Weights) -> None:
        self.layers.load_state_dict({k: self.library.tensor(v) for k, v in weights.items()})

    def loss(self, ids: Any, targets: Any, lengths: Any = None) -> Any:
        logits = self.logits(ids, lengths)
        return self.library.nn.functional.cross_entropy(
            logits.reshape(-1, logits.shape[-1]), targets.reshape(-1)
        )

    def logits(self, ids: Any, lengths: Any = None) -> Any:
        x = self.embed(ids)
        if lengths is None:
            outputs, _ = self.lstm(x)
        elif self.library is mg:
            outputs, _ = self.lstm(x, lengths=lengths)
        else:
            rnn = self.library.nn.utils.rnn
            packed, _ = self.lstm(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
            outputs, _ = rnn.pad_packed_sequence(packed)
        return self.head(outputs)

    def next_probabilities(self, token: Any, state: Any) -> tuple[Any, Any]:
        """For one token of shape (1, 1): the next one's probabilities, and the new state."""
        outputs, state = self.lstm(self.embed(token), state)
        return self.head(outputs[0]).softmax(-1), state


def updater(model: Model) -> Callable[..., Any]:
    """A function that trains the model on one batch, and returns the loss."""
    library, nn = model.library, model.library.nn
    options = {} if library is mg else {"fused": True}
    optimizer = library.optim.Adam(model.layers.parameters(), lr=LEARNING_RATE, **options)

    def update(*batch: Any) -> Any:
        loss = model.loss(*batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.layers.parameters(), MAX_NORM)
        optimizer.step()
        return loss

    return update


def stream(data: list[Batch], convert: Callable[[np.ndarray], Any]) -> Iterator[list[Any]]:
    """The batches, over and over. They are converted to a library's tensors beforehand."""
    return itertools.cycle([[convert(each) for each in batch] for batch in data])


def trainer(job: Job, model: Model) -> Callable[[], list[float]]:
    update, data = updater(model), stream(batches(job), model.library.tensor)
    return lambda: [update(*next(data)).item() for _ in range(job.per_call)]


def sampler(job: Job, model: Model) -> Callable[[], list[float]]:
    library = model.library
    model.layers.eval()

    def sample() -> list[float]:
        token, state, drawn = library.tensor([[0]]), None, []
        with library.no_grad():
            for _ in range(job.per_call):
                probabilities, state = model.next_probabilities(token, state)
                token = library.multinomial(probabilities, 1)
                drawn.append(token.item())
        return drawn

    return sample


def runner(job: Job, contender: str, weights: Weights | None = None) -> Callable[[], list[float]]:
    """The call that is timed. It returns `job.per_call` losses, or that many tokens."""
    model = Model(job, contender, weights)
    return sampler(job, model) if job.kind == "sample" else trainer(job, model)


def first_results(job: Job, contender: str, weights: Weights) -> np.ndarray:
    """What all must agree on: the first losses, or the log-probabilities along a given text."""
    model = Model(replace(job, dropout=0.0), contender, weights)
    results: list[Any] = []
    if job.kind == "sample":
        state = None
        with model.library.no_grad():
            for token in zipf(np.random.default_rng(0), job.vocabulary, (20, 1, 1)):
                probabilities, state = model.next_probabilities(model.library.tensor(token), state)
                results.append(np.log(probabilities.numpy()))
    else:
        train = trainer(job, model)
        while len(results) < 5:
            results += train()
    return np.array(results)


def check_agreement(name: str, results: dict[str, np.ndarray]) -> None:
    for each, result in results.items():
        error = np.abs(result - results["PyTorch"]).max()
        if not error < 1e-4:
            raise SystemExit(f"{name}: {each} differs from PyTorch by {error:.1e}.")


def print_times(names: list[str], contenders: list[str], seconds: float) -> None:
    harness.print_row(["job", *contenders, "speed-up over PyTorch"], header=True)
    speed_ups = []
    for name in names:
        job = JOBS[name]
        weights = Model(job, "minigrad").layers.state_dict()
        check_agreement(name, {each: first_results(job, each, weights) for each in contenders})
        times = harness.race({each: runner(job, each, weights) for each in contenders}, seconds)
        speed_ups.append(times["PyTorch"] / times["minigrad"])
        cells = [time / job.per_call for time in times.values()]
        harness.print_row([name, *cells, f"{speed_ups[-1]:.2f}"])
    blanks = [""] * len(contenders)
    harness.print_row(["geometric mean", *blanks, f"{geometric_mean(speed_ups):.2f}"])
    print()


def peak_memory() -> float:
    """This process's peak resident memory in MiB. (getrusage would count its parent's too.)"""
    (line,) = (line for line in STATUS.read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def memory_rise(job: Job, contender: str) -> float:
    """How far making the model and training it raise the peak. Call it in a fresh process."""
    tiny = replace(job, steps=4, batch=2, vocabulary=8, embedding=8, units=8)
    runner(tiny, contender)()  # whatever the library loads on first use is not counted
    before = peak_memory()
    train = runner(job, contender)
    for _ in range(5):
        train()
    return peak_memory() - before


def print_memory(name: str, contenders: list[str]) -> None:
    if not STATUS.exists():
        print("Peak memory is measured on Linux only.\n")
        return
    harness.print_row(["rise in peak memory, MiB", *contenders], header=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rises = [pool.apply(memory_rise, (JOBS[name], each)) for each in contenders]
    harness.print_row([name, *rises])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--backends", action="store_true", help="add minigrad's explicit graph and NumPy backend"
    )
    args = harness.arguments(parser)

    contenders = [*(BACKENDS if args.backends else ["minigrad"]), "PyTorch"]
    print_times(args.jobs, contenders, args.seconds)
    if "words" in args.jobs:
        print_memory("words", contenders)
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
