"""How much longer a compiled layer's first forward and backward pass takes than a later one.

Each measurement is a new process. Times are milliseconds, the median of five. The cells of
modern_cells.py have their usual sizes, whatever --size is.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import statistics
import tempfile
from typing import Any

import harness
from cell_cases import CELLS, SIZES, CellCase
from contenders import CUSTOM, KINDS, Case

import minigrad as mg

ALL = (*KINDS, CUSTOM, *CELLS)


def extra_time(kind: str, size: str, backend: Any, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    case = (
        CellCase(kind, SIZES["usual"][kind]) if kind in CELLS else Case(kind, harness.SIZES[size])
    )
    run = case.minigrad(backend)
    try:
        first = harness.timed(run)
    except mg.compiler.CompileError:
        return math.nan  # this backend cannot run the cell
    return first - statistics.median(harness.timed(run) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=harness.SIZES, default="small")
    parser.add_argument("--cells", nargs="+", choices=ALL, default=ALL)
    args = harness.arguments(parser)

    harness.print_row(["cell", "numpy", "native, empty cache", "native, cached"], header=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in args.cells:
            rounds = []
            for _ in range(5):
                with tempfile.TemporaryDirectory() as cache:
                    jobs = [(kind, args.size, x, cache) for x in ("numpy", "native", "native")]
                    rounds.append([pool.apply(extra_time, job) for job in jobs])
            harness.print_row([kind, *map(statistics.median, zip(*rounds))])
    print()
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
