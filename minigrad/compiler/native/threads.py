"""Running jobs in threads. They spend their time in C or in a compiler, without the GIL."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
CGROUP = Path("/sys/fs/cgroup")  # where a container sees its own limits


def thread_limit() -> int:
    """How many threads to use at most.

    This is the smallest of the process's affinity, its container's CPU quota, and the environment
    variables in `LIMITS`. After a large NumPy product, BLAS's own threads spin for a while, which
    slows these down.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = [os.environ.get(name, "").split(",")[0].strip() for name in LIMITS]
    limits = [cores or 1, _quota(CGROUP), *(int(text) for text in settings if text.isdecimal())]
    return min(limit for limit in limits if limit > 0)


@functools.cache
def _quota(cgroup: Path) -> int:
    """A container's share of processor time in cores, rounded up, or 0 if it has no limit."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError, ValueError):  # no limit is "max" in v2, and -1 in v1
            quota, period = b" ".join((cgroup / name).read_bytes() for name in names).split()
            return math.ceil(int(quota) / int(period))
    return 0


def in_parallel(function: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """`function` of each item: the first in this thread, and each other in a new one.

    A pool would not survive a fork, and takes no work once the main thread has ended.
    """
    items = list(items)
    results: dict[Any, Result] = {}
    errors: list[Exception] = []

    def run(item: Any) -> None:
        try:
            results[item] = function(item)
        except Exception as error:
            errors.append(error)

    started, in_this_thread = [], items[:1]
    for item in items[1:]:
        thread = threading.Thread(target=run, args=(item,))
        try:
            thread.start()
            started.append(thread)
        except RuntimeError:  # The system has no more threads to give.
            in_this_thread.append(item)
    for item in in_this_thread:
        run(item)
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return [results[item] for item in items]
