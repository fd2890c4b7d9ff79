"""Whole updates and sampling under `mg.compile`, beside the faster of PyTorch and JAX.

An update is the model, its loss, the backward pass, clipping and Adam on a fresh batch, and ends
with the loss as a Python float. Sampling ends with 50 tokens as Python integers, drawn in one call
for each or in one scan. Needs `pip install ".[benchmark]"`. Times are microseconds for an update,
or for all 50 tokens. To profile a case, call what `runner(SIZES["usual"]["toy"])` returns.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import harness
import jobs
import numpy as np
from contenders import CUSTOM, LayerNormLSTMCell, torch_layer_norm_cell
from update_cases import SIZES, Case, batches

import minigrad as mg

PEERS = ("PyTorch", "JAX")
CONTENDERS = ("minigrad", *PEERS)


class Model(jobs.Model):
    """A case's model in "PyTorch" or "minigrad". Only `mg.compile` compiles the latter."""

    def __init__(self, case: Case, contender: str, weights: jobs.Weights | None = None) -> None:
        self.case = case
        super().__init__(case, "explicit" if contender == "minigrad" else contender, weights)

    def make_layers(self, job: jobs.Job) -> list[Any]:
        nn, cell, sizes = self.library.nn, self.case.cell, (job.embedding, job.units)
        if self.case.is_sampling:  # for one step, PyTorch's cell is faster than its layer
            self.rnn = getattr(nn, f"{cell}Cell")(*sizes)
        elif cell != CUSTOM:
            self.rnn = getattr(nn, cell)(*sizes)
        elif self.library is mg:
            self.rnn = nn.Recurrent(LayerNormLSTMCell, *sizes)
        else:
            self.rnn = torch_layer_norm_cell(*sizes)
        self.head = nn.Linear(job.units, job.vocabulary)
        if job.kind == "sine":
            return [self.rnn, self.head]
        self.embed = nn.Embedding(job.vocabulary, job.embedding)
        return [self.rnn, self.head, self.embed]

    def load(self, weights: jobs.Weights) -> None:
        if self.case.cell == CUSTOM and self.library is not mg:  # a cell, not a layer
            weights = {name.replace("_l0", ""): value for name, value in weights.items()}
        super().load(weights)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return mg.compile(function) if self.library is mg else function

    def no_grad(self) -> Any:
        return mg.no_grad() if self.library is mg else self.library.inference_mode()

    def loss(self, ids: Any, targets: Any, lengths: Any = None) -> Any:
        if self.case.kind == "sine":
            return self.library.nn.functional.mse_loss(self.head(self.rnn(ids)[0]), targets)
        return super().loss(ids, targets)

    def logits(self, ids: Any, lengths: Any = None) -> Any:
        if self.library is mg or self.case.cell != CUSTOM:
            return self.head(self.rnn(self.embed(ids))[0])
        state, outputs = None, []
        for u in self.embed(ids) @ self.rnn.weight_ih.T:
            state = self.rnn.step(u, state)
            outputs.append(state[0])
        return self.head(self.library.stack(outputs))

    def next_probabilities(self, token: Any, state: Any) -> tuple[Any, Any]:
        """For one token of shape (1,): the next one's probabilities, and the new state."""
        h, c = self.rnn(self.embed(token), state)
        return self.head(h).softmax(-1), (h, c)

    def first_state(self) -> tuple[Any, Any]:
        return self.library.zeros(1, self.case.units), self.library.zeros(1, self.case.units)


def trainer(case: Case, model: Model) -> Callable[[], float]:
    update = model.compiled(jobs.updater(model))
    data = jobs.stream(batches(case), model.library.tensor)
    return lambda: update(*next(data)).item()


def sampler(case: Case, model: Model) -> Callable[[], list[int]]:
    """PyTorch has no scan, so it makes one call for each token in both cases."""
    library = model.library
    start = library.tensor([0]), model.first_state()

    def draw(token: Any, state: Any) -> tuple[Any, Any]:
        probabilities, state = model.next_probabilities(token, state)
        return library.multinomial(probabilities, 1)[0], state

    def step(_: mg.Tensor, carry: Any) -> tuple[mg.Tensor, Any]:
        token, state = draw(*carry)
        return token, (token, state)

    def draw_all(carry: Any) -> mg.Tensor:
        return mg.scan(step, mg.zeros(case.steps), carry)[0]

    is_scan = case.kind == "scan" and library is mg
    call = model.compiled(draw_all if is_scan else draw)

    def sample() -> list[int]:
        with model.no_grad():
            if is_scan:
                return call(start).numpy().ravel().tolist()
            (token, state), drawn = start, []
            for _ in range(case.steps):
                token, state = call(token, state)
                drawn.append(token.item())
            return drawn

    return sample


def log_probabilities(case: Case, model: Model, text: np.ndarray) -> np.ndarray:
    """Those of every next token along `text`, in as many calls as the sampler makes."""
    tokens, state = model.library.tensor(text), model.first_state()
    with model.no_grad():
        if case.kind == "scan" and model.library is mg:
            scan = mg.compile(lambda xs, state: mg.scan(model.next_probabilities, xs, state)[0])
            return np.log(scan(tokens, state).numpy()[:, 0])
        predict, rows = model.compiled(model.next_probabilities), []
        for token in tokens:
            probabilities, state = predict(token, state)
            rows.append(probabilities.numpy()[0])
        return np.log(rows)


def first_weights(case: Case) -> jobs.Weights:
    """The same at every call."""
    return Model(case, "minigrad").layers.state_dict()


def runner(case: Case, contender: str = "minigrad") -> Callable[[], Any]:
    """The call that is timed. It returns a loss, or a list of tokens."""
    weights = first_weights(case)
    if contender == "JAX":
        import updates_jax

        return (updates_jax.sampler if case.is_sampling else updates_jax.trainer)(case, weights)
    return (sampler if case.is_sampling else trainer)(case, Model(case, contender, weights))


def first_results(case: Case, contender: str) -> np.ndarray:
    """What all must agree on: the first losses, or the log-probabilities along a given text."""
    if not case.is_sampling:
        train = runner(case, contender)
        return np.array([train() for _ in range(5)])
    text = jobs.zipf(np.random.default_rng(0), case.vocabulary, (case.steps, 1))
    if contender == "JAX":
        import updates_jax

        return updates_jax.log_probabilities(case, first_weights(case), text)
    return log_probabilities(case, Model(case, contender, first_weights(case)), text)


def print_table(size: str, cases: dict[str, Case], seconds: float) -> None:
    header = [f"case, {size} sizes", *CONTENDERS, "speed-up over the fastest peer"]
    harness.print_row(header, header=True)
    speed_ups = {}
    for name, case in cases.items():
        jobs.check_agreement(name, {each: first_results(case, each) for each in CONTENDERS})
        times = harness.race({each: runner(case, each) for each in CONTENDERS}, seconds)
        speed_ups[name] = min(times[peer] for peer in PEERS) / times["minigrad"]
        cells = [1000 * time for time in times.values()]
        harness.print_row([name, *cells, f"{speed_ups[name]:.2f}"])
    blanks, worst = [""] * len(CONTENDERS), min(speed_ups, key=speed_ups.__getitem__)
    harness.print_row(["geometric mean", *blanks, f"{geometric_mean(speed_ups.values()):.2f}"])
    harness.print_row([f"worst case: {worst}", *blanks, f"{speed_ups[worst]:.2f}"])
    print()


def main() -> None:
    names = list(SIZES["usual"] | SIZES["other"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["usual"])
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    args = harness.arguments(parser)

    for size in args.sizes:
        if cases := {name: case for name, case in SIZES[size].items() if name in args.cases}:
            print_table(size, cases, args.seconds)
        else:
            print(f"The {size} sizes have no case {' or '.join(args.cases)}.\n")
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
