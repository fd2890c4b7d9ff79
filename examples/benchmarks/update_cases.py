"""The sizes and the data of updates.py."""

from __future__ import annotations

from dataclasses import dataclass

import jobs
import numpy as np
from contenders import CUSTOM


@dataclass(frozen=True)
class Case(jobs.Job):
    """Its kind is "predict", "sine", "calls" or "scan". The last two draw `steps` tokens."""

    cell: str = "LSTM"

    @property
    def is_sampling(self) -> bool:
        return self.kind in ("calls", "scan")


# Steps, batch, vocabulary, embedding, units. A sine wave has one number in and one out.
SIZES = {
    "usual": {
        "toy": Case(10, 16, 8, 8, 16),
        "sine": Case(10, 32, 1, 1, 16, kind="sine", cell="RNN"),
        "GRU": Case(20, 16, 32, 16, 32, cell="GRU"),
        "characters-small": Case(64, 32, 65, 32, 64),
        "characters-large": Case(64, 32, 65, 32, 256),
        "sampling-calls": Case(50, 1, 65, 32, 128, kind="calls"),
        "sampling-scan": Case(50, 1, 65, 32, 128, kind="scan"),
    },
    "other": {
        "toy": Case(11, 13, 7, 6, 19),
        "sine": Case(25, 10, 1, 1, 21, kind="sine", cell="RNN"),
        "GRU": Case(23, 12, 27, 14, 37, cell="GRU"),
        "layer-norm": Case(30, 20, 43, 22, 50, cell=CUSTOM),
        "characters-small": Case(50, 27, 83, 30, 75),
        "characters-large": Case(70, 25, 83, 30, 250),
        "sampling-calls": Case(50, 1, 83, 30, 100, kind="calls"),
        "sampling-scan": Case(50, 1, 83, 30, 100, kind="scan"),
    },
}


def batches(case: Case) -> list[jobs.Batch]:
    """Inputs, and as targets the same one step later."""
    if case.kind != "sine":
        return jobs.batches(case)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (64, 1, case.batch, 1))
    waves = np.sin(phases + 0.3 * np.arange(case.steps + 1)[:, None, None]).astype(np.float32)
    return [(wave[:-1], wave[1:]) for wave in waves]
