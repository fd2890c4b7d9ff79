"""Forward and backward time of the eight cells of modern_cells.py, beside PyTorch's and JAX's.

Needs `pip install ".[benchmark]"`. Times are milliseconds; minigrad's include tracing. The loss is
the sum of the squared outputs, and gradients go to the weights and the inputs.
"""

from __future__ import annotations

import argparse
from statistics import geometric_mean

import harness
import numpy as np
from cell_cases import CELLS, SIZES, CellCase, Contender

PEERS = ("torch loop", "JAX", "JAX checkpoint")
CONTENDERS = ("minigrad", *PEERS)
TOLERANCE = 1e-4


def make(name: str, case: CellCase) -> Contender:
    """A peer's library is loaded only if that peer runs."""
    if name == "minigrad":
        return case.minigrad("auto")
    if name == "torch loop":
        import cells_torch

        return cells_torch.contender(case)
    import cells_jax

    return cells_jax.contender(case, checkpoint=name == "JAX checkpoint")


def check_agreement(case: CellCase, contenders: dict[str, Contender]) -> None:
    """Hold the loss and each gradient, one by one, to those of minigrad's explicit graph."""
    labels = ["the loss", *(f"the gradient of {name}" for name in case.weights)]
    labels += [f"the gradient of input {number}" for number in range(len(case.inputs))]
    expected = case.minigrad(None)()
    for name, run in contenders.items():
        for label, result, right in zip(labels, run(), expected, strict=True):
            error = np.linalg.norm(np.asarray(result) - right) / np.linalg.norm(right)
            if not error < TOLERANCE:
                raise SystemExit(f"{case.kind}: {label} from {name} is off by {error:.1e}.")


def print_table(size: str, kinds: list[str], names: list[str], seconds: float) -> None:
    peers, speed_ups = [name for name in names if name in PEERS], []
    has_ours = "minigrad" in names
    header = [f"cell, {size} sizes", *["backend"] * has_ours, *names]
    if has_ours and peers:
        header.append("speed-up over the fastest peer")
    harness.print_row(header, header=True)
    for kind in kinds:
        case = CellCase(kind, SIZES[size][kind])
        contenders = {name: make(name, case) for name in names}
        check_agreement(case, contenders)
        times = harness.race(contenders, seconds)
        row = [kind, *([case.backend_of_auto()] if has_ours else []), *times.values()]
        if has_ours and peers:
            speed_ups.append(min(times[peer] for peer in peers) / times["minigrad"])
            row.append(f"{speed_ups[-1]:.2f}")
        harness.print_row(row)
    if speed_ups:
        blanks = [""] * (len(header) - 2)
        harness.print_row(["geometric mean", *blanks, f"{geometric_mean(speed_ups):.2f}"])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["usual"])
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = harness.arguments(parser)

    names = [name for name in CONTENDERS if name in args.only]
    for size in args.sizes:
        print_table(size, args.cells, names, args.seconds)
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
