"""A whole training update of the character model, in minigrad and in PyTorch.

That is the embedding, the LSTM, the head, the loss, backward, clipping and Adam, at the sizes of
examples/char_lm.py. Needs `pip install ".[benchmark]"`. Times are milliseconds.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import harness
import numpy as np

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

CHARACTERS, EMBEDDING, STEPS, BATCH = 65, 64, 64, 32
IDS = np.random.default_rng(0).integers(CHARACTERS, size=(STEPS + 1, BATCH))


def layers(nn: Any, units: int) -> Any:
    """The model, from either library's `nn`."""
    return nn.ModuleList(
        [
            nn.Embedding(CHARACTERS, EMBEDDING),
            nn.LSTM(EMBEDDING, units),
            nn.Linear(units, CHARACTERS),
        ]
    )


def updater(model: Any, ids: Any, optim: Any, loss_of: Any, clip: Any) -> Callable[[], float]:
    embed, lstm, head = model
    optimizer = optim.Adam(model.parameters(), lr=1e-3)

    def update() -> float:
        logits = head(lstm(embed(ids[:-1]))[0])
        loss = loss_of(logits.reshape(-1, CHARACTERS), ids[1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return update


def new_model(units: int) -> nn.Module:
    mg.manual_seed(0)
    return layers(nn, units)


def ours(units: int, backend: str | None) -> Callable[[], float]:
    model = new_model(units).compile(backend)
    return updater(model, IDS, optim, F.cross_entropy, nn.utils.clip_grad_norm_)


def theirs(units: int) -> Callable[[], float]:
    import torch

    model = layers(torch.nn, units)
    model.load_state_dict({k: torch.tensor(v) for k, v in new_model(units).state_dict().items()})
    loss_of, clip = torch.nn.functional.cross_entropy, torch.nn.utils.clip_grad_norm_
    return updater(model, torch.tensor(IDS), torch.optim, loss_of, clip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, nargs="+", default=[64, 128, 256, 512])
    args = harness.arguments(parser)

    harness.print_row(["units", "explicit", "numpy", "native", "PyTorch", "PyTorch / native"], True)
    for units in args.units:
        contenders = {each or "explicit": ours(units, each) for each in (None, "numpy", "native")}
        contenders["PyTorch"] = theirs(units)
        losses = [[update() for _ in range(3)] for update in contenders.values()]
        if not np.allclose(losses, losses[0], atol=1e-4):
            raise SystemExit(f"The first losses differ between the contenders: {losses}")
        times = harness.race(contenders, args.seconds)
        harness.print_row([units, *times.values(), times["PyTorch"] / times["native"]])
    print()
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
