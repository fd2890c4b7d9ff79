"""Forward and backward time of minigrad's layers, beside PyTorch's and JAX's.

Needs `pip install ".[benchmark]"`. Times are milliseconds; tracing is included.
"""

from __future__ import annotations

import argparse
from statistics import geometric_mean

import harness
from contenders import CUSTOM, KINDS, Case, check_agreement

Times = dict[str, float]


def measure(kind: str, size: str, seconds: float, only: list[str] | None) -> Times:
    case = Case(kind, harness.SIZES[size])
    makers = {
        "explicit": lambda: case.minigrad(None),
        "numpy": lambda: case.minigrad("numpy"),
        "native": lambda: case.minigrad("native"),
        "torch loop": case.torch_loop,
        "torch.nn": case.torch_layer,
        "JAX": case.jax,
        "products": case.products,
    }
    if kind == CUSTOM:
        del makers["torch.nn"]
    contenders = {name: make() for name, make in makers.items() if name in (only or makers)}
    check_agreement(contenders)
    return harness.race(contenders, seconds)


def print_summary(title: str, rows: list[Times]) -> None:
    """How many times as fast each minigrad path is: the geometric mean, and the range."""
    for times in rows:
        if peers := [times[name] for name in ("torch.nn", "JAX") if name in times][1:]:
            times["the faster of torch.nn and JAX"] = min(times["torch.nn"], *peers)
    paths = [name for name in ("explicit", "numpy", "native") if name in rows[0]]
    print()
    harness.print_row([f"{title}: speed-up over", *paths], header=True)
    for peer in (name for name in rows[0] if name not in paths):
        ratios = ([times[peer] / times[path] for times in rows] for path in paths)
        cells = (f"{geometric_mean(r):.2f} ({min(r):.2f} to {max(r):.2f})" for r in ratios)
        harness.print_row([peer, *cells])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=harness.SIZES, default=list(harness.SIZES))
    parser.add_argument("--cells", nargs="+", choices=[*KINDS, CUSTOM], default=[*KINDS, CUSTOM])
    parser.add_argument("--only", nargs="+", help="contenders to run, named as in the table")
    args = harness.arguments(parser)

    for title, kinds in [("built-in cells", KINDS), (CUSTOM, (CUSTOM,))]:
        rows: list[Times] = []
        for kind in (kind for kind in kinds if kind in args.cells):
            for size in args.sizes:
                rows.append(measure(kind, size, args.seconds, args.only))
                if len(rows) == 1:
                    harness.print_row(["cell", "size", *rows[0]], header=True)
                harness.print_row([kind, size, *rows[-1].values()])
        if rows:
            print_summary(title, rows)
    harness.print_machine(args.threads)


if __name__ == "__main__":
    main()
