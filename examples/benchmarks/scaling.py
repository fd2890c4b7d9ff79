"""How time and memory grow with length and with updates, and what new shapes and history cost.

Memory is what Python and NumPy allocate, by `tracemalloc`, in MB. Times are milliseconds.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tracemalloc
from collections.abc import Callable

import harness
import numpy as np
from cell_cases import SIZES, CellCase
from contenders import Case

import minigrad as mg
from minigrad import nn, optim

BACKENDS = {"explicit": None, "numpy": "numpy", "native": "native"}
LENGTHS, OTHER_SIZES = (1_000, 10_000), (8, 16, 32)  # batch, input size, hidden size
NEW_SHAPES = {"length": "T", "batch size": "B", "source length": "S"}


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


def print_growth(args: argparse.Namespace) -> None:
    lengths = [steps // args.shorten for steps in LENGTHS]
    cases = [Case("LSTM", (steps, *OTHER_SIZES)) for steps in lengths]
    medium = Case("LSTM", harness.SIZES["medium"])
    columns = []
    for backend in BACKENDS.values():
        runs = {str(len(case.x)): case.minigrad(backend) for case in cases}
        times = harness.race(runs, args.seconds).values()
        peaks = map(peak, [*runs.values(), medium.minigrad(backend)])
        columns.append([*times, *peaks, *held_after(backend, (100, 1_000))])

    titles = [f"{what}, T = {steps:,}" for what in ("Time", "Peak memory") for steps in lengths]
    titles += ["Peak memory, medium size", "Memory after 100 updates", "Memory after 1,000 updates"]
    harness.print_row(["LSTM", *BACKENDS], header=True)
    for row in zip(titles, *columns):
        harness.print_row(row)


def print_large_state(args: argparse.Namespace) -> None:
    """The peak of one long pass, beside what it would take to keep the state of every step."""
    size = {"T": 20_000 // args.shorten, "B": 1, "H": 64, "N": 64}
    short = CellCase("selective", size | {"T": 10})
    short.minigrad("auto")()  # compiles, so that the long pass need not run twice
    run = CellCase("selective", size).minigrad("auto")
    tracemalloc.start()  # with no warm-up, buffers that a later pass would reuse count too
    run()
    most = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    states = size["T"] * size["H"] * size["N"] * 4 / 1e6
    titles = ["selective, 64 x 64 state", "backend", "peak memory", "all the states"]
    harness.print_row(titles, header=True)
    harness.print_row([f"T = {size['T']:,}", short.backend_of_auto(), most, states])


def print_new_shapes(args: argparse.Namespace) -> None:
    """The first call at a shape and a repeated one: the medians over five new shapes."""
    usual = SIZES["usual"]["attention"]
    CellCase("attention", usual).minigrad("auto")()
    titles = ["attention, with a new", "backend", "first call", "repeated call", "ratio"]
    harness.print_row(titles, header=True)
    for title, letter in NEW_SHAPES.items():
        rows = []
        for more in range(1, 6):
            case = CellCase("attention", usual | {letter: usual[letter] + more})
            run = case.minigrad("auto")
            first = harness.timed(run)
            again = statistics.median(harness.timed(run) for _ in range(5))
            rows.append((first, again, first / again))
        harness.print_row([title, case.backend_of_auto(), *map(statistics.median, zip(*rows))])


def print_history(args: argparse.Namespace) -> None:
    """The time to read every value and gradient of a compiled LSTM: the median of three."""
    steps = LENGTHS[-1] // args.shorten
    case = Case("LSTM", (steps, *OTHER_SIZES))
    one_pass = harness.race({"pass": case.minigrad("auto")}, args.seconds)["pass"]

    def time_to_read() -> float:
        loss = case.layer.compile()(case.x)[0].sum()
        return harness.timed(lambda: read_history(loss))

    reading = statistics.median(time_to_read() for _ in range(3))
    titles = ["compiled LSTM", "forward and backward", "history", "history, in passes"]
    harness.print_row(titles, header=True)
    harness.print_row([f"T = {steps:,}", one_pass, reading, reading / one_pass])


def read_history(loss: mg.Tensor) -> list[np.ndarray]:
    (run,) = mg.history(loss)
    return [np.asarray(each) for table in (run.values, run.grads) for each in table.values()]


TABLES = {
    "growth": print_growth,
    "large-state": print_large_state,
    "new-shapes": print_new_shapes,
    "history": print_history,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument(
        "--shorten", type=int, choices=(1, 10, 100), default=1, help="divides the long lengths"
    )
    args = harness.arguments(parser)
    for name in args.tables:
        TABLES[name](args)
        print()
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
