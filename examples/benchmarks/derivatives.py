"""The time of one-step Jacobians along a trajectory, and of `grad` in a loop, beside PyTorch's.

Needs `pip install ".[benchmark]"`. Times are milliseconds, on the explicit graph.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import harness
import numpy as np
import torch

import minigrad as mg
from minigrad import nn

Contenders = dict[str, Callable[[], Any]]


def jacobians(units: int, batch: int, steps: int = 100) -> Contenders:
    """The derivative of each state of a GRU by the one before, given the states."""
    layer, x = nn.GRU(3, units), mg.randn(steps + 1, batch, 3)
    (run,) = mg.history(layer(x)[0])
    w = {name: torch.tensor(value) for name, value in layer.cells[0].state_dict().items()}
    xs, hs = torch.tensor(x.numpy()[1:]), torch.tensor(run.values["h"][:-1])

    def cell(x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        u_r, u_z, u_n = (w["weight_ih"] @ x + w["bias_ih"]).chunk(3)
        v_r, v_z, v_n = (w["weight_hh"] @ h + w["bias_hh"]).chunk(3)
        n = torch.tanh(u_n + torch.sigmoid(u_r + v_r) * v_n)
        return n + torch.sigmoid(u_z + v_z) * (h - n)

    for_rows = torch.func.vmap(torch.func.jacrev(cell, argnums=1))
    return {
        "minigrad": lambda: [run.jacobian(t + 1, t) for t in range(steps)],
        "PyTorch": lambda: [for_rows(x, h).numpy() for x, h in zip(xs, hs)],
        "PyTorch, all steps in one vmap": lambda: torch.func.vmap(for_rows)(xs, hs).numpy(),
    }


def descent(steps: int) -> Contenders:
    """Steps of gradient descent that stay on the graph."""
    weight = mg.randn(8, 8).numpy() / 3

    def run(library: Any, grad: Callable[..., Any]) -> np.ndarray:
        w, x = (library.tensor(each, requires_grad=True) for each in (weight, weight[:4]))
        for _ in range(steps):
            x = x - 0.001 * grad(library.tanh(x @ w).sum(), x, create_graph=True)[0]
        return x.detach().numpy()

    return {
        "minigrad": lambda: run(mg, mg.grad),
        "PyTorch": lambda: run(torch, torch.autograd.grad),
    }


def main() -> None:
    args = harness.arguments(argparse.ArgumentParser(description=__doc__))
    mg.manual_seed(0)
    sizes = [(32, 1), (128, 1), (64, 8)]
    tables = [
        {
            f"100 Jacobians, {units} units, batch {rows}": jacobians(units, rows)
            for units, rows in sizes
        },
        {f"grad at each of {steps} steps": descent(steps) for steps in (200, 800, 3200)},
    ]
    for table in tables:
        harness.print_row(["case", *next(iter(table.values())), "speed-up over PyTorch"], True)
        for case, contenders in table.items():
            ours, *others = (run() for run in contenders.values())
            if not all(np.allclose(ours, other, atol=1e-4) for other in others):
                raise SystemExit(f"{case}: the contenders disagree.")
            times = harness.race(contenders, args.seconds)
            harness.print_row([case, *times.values(), times["PyTorch"] / times["minigrad"]])
        print()
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
