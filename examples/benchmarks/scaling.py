"""How time and memory grow with the length of a sequence and with the number of updates.

Memory is what Python and NumPy allocate, by `tracemalloc`, in MB. Times are milliseconds.
"""

from __future__ import annotations

import argparse
import gc
import tracemalloc
from collections.abc import Callable

import harness
from contenders import Case

import minigrad as mg
from minigrad import nn, optim

BACKENDS = {"explicit": None, "numpy": "numpy", "native": "native"}
LENGTHS, OTHER_SIZES = (1_000, 10_000), (8, 16, 32)  # batch, input size, hidden size


def peak(run: Callable[[], object]) -> float:
    run()
    tracemalloc.start()
    run()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most / 1e6


def held_after(backend: str | None, updates: tuple[int, ...]) -> list[float]:
    """The memory in use after so many training updates, each with its loss still alive."""
    layer, held = nn.LSTM(16, 32).compile(backend), []
    optimizer = optim.Adam(layer.parameters())
    tracemalloc.start()
    for update in range(1, updates[-1] + 1):
        loss = (layer(mg.randn(20, 8, 16))[0] ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update in updates:
            gc.collect()  # which empties the lists of spare objects that Python keeps
            held.append(tracemalloc.get_traced_memory()[0] / 1e6)
    tracemalloc.stop()
    return held


def main() -> None:
    args = harness.arguments(argparse.ArgumentParser(description=__doc__))
    cases = [Case("LSTM", (steps, *OTHER_SIZES)) for steps in LENGTHS]
    medium = Case("LSTM", harness.SIZES["medium"])
    columns = []
    for backend in BACKENDS.values():
        runs = {str(len(case.x)): case.minigrad(backend) for case in cases}
        times = harness.race(runs, args.seconds).values()
        peaks = map(peak, [*runs.values(), medium.minigrad(backend)])
        columns.append([*times, *peaks, *held_after(backend, (100, 1_000))])

    titles = [f"{what}, T = {steps:,}" for what in ("Time", "Peak memory") for steps in LENGTHS]
    titles += ["Peak memory, medium size", "Memory after 100 updates", "Memory after 1,000 updates"]
    harness.print_row(["LSTM", *BACKENDS], header=True)
    for row in zip(titles, *columns):
        harness.print_row(row)
    print()
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
