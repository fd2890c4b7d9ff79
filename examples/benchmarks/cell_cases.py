"""The eight cells of modern_cells.py at the benchmark's sizes, and minigrad's way to run them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import nn

sys.path.append(str(Path(__file__).resolve().parents[1]))
import modern_cells as cells

# A contender gives the loss, then its gradient by each weight and by each input.
Contender = Callable[[], list[Any]]

# T steps, a batch of B, I inputs, H units in all, N states for each unit, and a source of length S.
SIZES = {
    "usual": {
        "selective": {"T": 200, "B": 16, "H": 128, "N": 16},
        "mLSTM": {"T": 100, "B": 16, "I": 64, "H": 128, "heads": 4},
        "delta": {"T": 100, "B": 16, "I": 64, "H": 64},
        "attention": {"T": 30, "B": 32, "I": 64, "H": 128, "S": 30},
        "CRF": {"T": 100, "B": 32, "H": 24},
        "spiking": {"T": 200, "B": 32, "I": 40, "H": 128},
        "block-diagonal": {"T": 100, "B": 16, "I": 64, "H": 128, "heads": 4},
        "TTT": {"T": 100, "B": 16, "I": 64, "H": 128, "heads": 4},
    },
    "other": {
        "selective": {"T": 333, "B": 5, "H": 200, "N": 12},
        "mLSTM": {"T": 70, "B": 9, "I": 50, "H": 150, "heads": 3},
        "delta": {"T": 150, "B": 24, "I": 30, "H": 44},
        "attention": {"T": 21, "B": 12, "I": 75, "H": 180, "S": 47},
        "CRF": {"T": 45, "B": 50, "H": 37},
        "spiking": {"T": 120, "B": 10, "I": 70, "H": 250},
        "block-diagonal": {"T": 160, "B": 7, "I": 36, "H": 120, "heads": 6},
        "TTT": {"T": 70, "B": 9, "I": 50, "H": 150, "heads": 3},
    },
}
CELLS = tuple(SIZES["usual"])
LAYERS = {
    "mLSTM": cells.MLSTMCell,
    "delta": cells.DeltaRuleCell,
    "CRF": cells.CRFCell,
    "spiking": cells.SpikingCell,
    "block-diagonal": cells.BlockDiagonalCell,
    "TTT": cells.TestTimeTrainingCell,
}
MARGIN = 2e-5  # many times what rounding in float32 does to a potential near 1


class CellCase:
    """A model and its inputs, in float32. The loss is the sum of the squared outputs."""

    def __init__(self, kind: str, size: dict[str, int]) -> None:
        mg.manual_seed(0)
        self.kind, (self.model, self.inputs) = kind, build(kind, size)
        owner = self.model.cells[0] if isinstance(self.model, nn.Recurrent) else self.model
        self.parameters, self.weights = list(owner.parameters()), owner.state_dict()
        if kind == "spiking":
            keep_off_the_threshold(self.inputs[0], self.weights)

    def tensors(self) -> list[mg.Tensor]:
        return [mg.tensor(each, requires_grad=True) for each in self.inputs]

    def minigrad(self, backend: cells.Backend) -> Contender:
        inputs = self.tensors()
        leaves = [*self.parameters, *inputs]

        def run() -> list[Any]:
            for leaf in leaves:
                leaf.grad = None
            loss = (cells.outputs_of(self.model, inputs, backend) ** 2).sum()
            loss.backward()
            return [loss.item(), *(leaf.grad for leaf in leaves)]

        return run

    def backend_of_auto(self) -> str:
        (program,) = mg.compiler.programs(cells.outputs_of(self.model, self.tensors(), "auto"))
        return program.backend


def randn(*shape: int) -> np.ndarray:
    return mg.randn(*shape).numpy()


def build(kind: str, size: dict[str, int]) -> tuple[nn.Module, list[np.ndarray]]:
    steps, batch, hidden = size["T"], size["B"], size["H"]
    x = randn(steps, batch, size.get("I", hidden))
    if kind == "selective":
        delta = 0.001 * 100 ** mg.rand(x.shape).numpy()  # from 0.001 to 0.1, as Mamba starts
        b, c = randn(steps, batch, size["N"]), randn(steps, batch, size["N"])
        return cells.SelectiveStateSpace(hidden, size["N"]), [x, delta, b, c]
    if kind == "attention":
        keys, values = randn(batch, size["S"], hidden), randn(batch, size["S"], hidden)
        return cells.AttentionDecoder(size["I"], hidden), [x, keys, values]
    options: dict[str, Any] = {"heads": size["heads"]} if "heads" in size else {}
    return nn.Recurrent(LAYERS[kind], x.shape[-1], hidden, **options), [x]


def keep_off_the_threshold(xs: np.ndarray, weights: dict[str, np.ndarray]) -> None:
    """Draw again any input that would bring a potential within MARGIN of 1.

    There, rounding could make one library spike and another not, and all that follows would
    differ. Without such inputs all must spike alike, so the check is as strict as for any cell.
    """
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    s = v = np.zeros((xs.shape[1], len(w["from_input.bias"])))
    for x in xs:
        rest = cells.SpikingCell.leak * v * (1 - s) + s @ w["from_spikes.weight"].T
        while True:
            v = rest + x @ w["from_input.weight"].T + w["from_input.bias"]
            is_close = (abs(v - 1) < MARGIN).any(-1)
            if not is_close.any():
                break
            x[is_close] = randn(*x[is_close].shape)
        s = (v > 1).astype(np.float64)
