"""What the example scripts share: their command line, their colours, and saving a picture."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from matplotlib.figure import Figure

import minigrad as mg

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666"
COLOURS = {"RNN": ORANGE, "GRU": GREEN, "LSTM": BLUE, "attention": PINK}


class Parser(argparse.ArgumentParser):
    """A command line that has --out and --seed, and reports a mistake in one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawTextHelpFormatter)
        self.add_argument(
            "--out", type=Path, default=Path("output"), help="folder to write to (default: output)"
        )
        self.add_count("--seed", 0, "seed of the random numbers", least=0)

    def add_count(self, option: str, default: int, meaning: str, least: int = 1) -> None:
        """Add an option that takes a whole number."""
        meaning += f" (default: {default})"
        self.add_argument(option, type=at_least(least), default=default, metavar="N", help=meaning)

    def read(self, argv: list[str] | None) -> argparse.Namespace:
        """Parse the arguments, and try the output folder before any time goes on training."""
        forgive_the_console()
        args = self.parse_args(argv)
        trial = args.out / f".trial-{os.getpid()}"  # on Windows, tempfile may retry for hours
        try:
            args.out.mkdir(parents=True, exist_ok=True)
            trial.touch()
            trial.unlink()
        except OSError as error:
            self.error(f"--out must be a folder that can be written to: {error}")
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def forgive_the_console() -> None:
    """Print ? for a character of a path or a text that the console's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"give an integer, {least} or more, not {text!r}")
        return int(text)

    return parse


def save(picture: Figure | mg.Picture, path: Path) -> None:
    """Write a plot or a drawing of a graph, and say where it is."""
    if isinstance(picture, Figure):
        picture.savefig(path, dpi=130)
    else:
        picture.save(path)
    print(f"Wrote {path.resolve()}")
