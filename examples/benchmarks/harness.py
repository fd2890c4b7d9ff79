"""What the benchmarks share: the thread limit, JAX's setting, interleaved timing, and tables."""

from __future__ import annotations

import argparse
import gc
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

# name: (steps, batch, input size, hidden size)
SIZES = {
    "tiny": (10, 32, 1, 16),
    "stream": (200, 1, 8, 32),
    "small": (100, 32, 16, 64),
    "medium": (100, 32, 64, 256),
    "large": (50, 64, 256, 512),
}


def arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and hold every library to the same number of cores."""
    parser.add_argument("--threads", type=int, default=1, help="cores for every contender")
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each contender")
    args = parser.parse_args()
    limits = dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"],
        str(args.threads),
    )
    if any(os.environ.get(name) != value for name, value in limits.items()):
        if hasattr(os, "sched_setaffinity"):  # JAX has no setting; it counts the cores it may use
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.threads :])
        # Libraries read these as they load, so start again with them set.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | limits)
    return args


def configure_jax() -> None:
    """Run JAX's calls on the caller's thread, which makes small ones faster.

    JAX reads this once, so call it before making any JAX array.
    """
    import jax
    import numpy as np

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # On that thread, glibc would hand JAX's buffers back to the system after each call, and page
    # faults would double the time of middling ones. It stops once it has seen a large block freed.
    np.empty(30 << 20, np.uint8)


def race(contenders: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each contender's median time in milliseconds, after a warm-up.

    They take turns, in seven rounds, so that a slow spell of the machine hits all of them.
    """
    for run in contenders.values():
        run()
    gc.collect()
    gc.freeze()  # or each collection would walk PyTorch's and JAX's objects, on anyone's time
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(7):
        for name, run in contenders.items():
            run()  # untimed: the last contender's threads may still be spinning
            end = time.perf_counter() + seconds / 7
            times[name].append(timed(run))
            while time.perf_counter() < end:
                times[name].append(timed(run))
    return {name: statistics.median(samples) for name, samples in times.items()}


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def print_row(cells: Iterable[object], header: bool = False) -> None:
    """One row of a Markdown table."""
    texts = [
        f"{float(f'{each:.3g}'):g}" if isinstance(each, float) else str(each) for each in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)
    if header:
        print("|" + "---|" * len(texts))


def print_machine(threads: int) -> None:
    from threadpoolctl import threadpool_info

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    blas = {each.get("architecture") for each in threadpool_info() if each["user_api"] == "blas"}
    loaded = [name for name in ("numpy", "torch", "jax") if name in sys.modules]
    print(
        f"{names[0] if names else platform.processor()}, {threads} thread(s), BLAS kernel "
        f"{'/'.join(map(str, blas))}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {sys.modules[name].__version__}" for name in loaded)
        + "\n"
    )
