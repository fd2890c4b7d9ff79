"""How much longer a compiled layer's first forward and backward pass takes than a later one.

Each measurement is a new process. Times are milliseconds, the median of five.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile

import harness
from contenders import CUSTOM, KINDS, Case


def extra_time(kind: str, size: str, backend: str, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    run = Case(kind, harness.SIZES[size]).minigrad(backend)
    return harness.timed(run) - statistics.median(harness.timed(run) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=harness.SIZES, default="small")
    args = harness.arguments(parser)

    harness.print_row(["cell", "numpy", "native, empty cache", "native, cached"], header=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in (*KINDS, CUSTOM):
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
