"""The command line: `minigrad draw lstm --steps 4 -o lstm.png`."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from minigrad.files import checked_target
from minigrad.viz.render.picture import format_of

LAYERS = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}
GATES = {"rnn": 1, "lstm": 4, "gru": 3}

EXAMPLES = """examples:
  minigrad draw rnn --steps 50                  watch the gradient vanish
  minigrad draw lstm --steps 2 --view ops       trace the LSTM's equations
  minigrad draw lstm --view cell                see one step as a circuit
  minigrad draw rnn -o rnn.html                 step through both passes in a browser
  minigrad equations lstm                       write out its BPTT
  minigrad draw gru --layers 2 --bidirectional --loss all -o gru.svg

To draw a model of your own, call mg.draw(loss).save("graph.png") in Python."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"minigrad: error: {message} (see {self.prog} --help)\n")


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not word.isdecimal() or not least <= int(word) <= most:
            raise argparse.ArgumentTypeError(
                f"needs an integer from {least} up to {most:,}; got {word!r}"
            )
        return int(word)

    return parse


def _add_number(
    add: Callable[..., object], option: str, least: int, most: int, default: int, meaning: str
) -> None:
    described = f"{meaning} (default: {default})"
    add(option, type=_whole_number(least, most), default=default, metavar="N", help=described)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="minigrad",
        description="Pictures and equations of backpropagation through time.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", title="commands")
    equations = commands.add_parser(
        "equations",
        help="write out a cell's forward pass and its BPTT",
        description="Print a cell's equations: forward, back through time, and for its weights.",
    )
    equations.add_argument(
        "--format",
        choices=("text", "latex", "code"),
        default="text",
        help="plain text, LaTeX, or NumPy source (default: text)",
    )
    equations.set_defaults(layers=1, bidirectional=False, steps=1, batch_size=1)
    draw = commands.add_parser(
        "draw",
        help="draw a recurrent network and its gradients",
        description="Run an untrained network on random data, and draw it with its gradients.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for add in (equations.add_argument, draw.add_argument):
        add("cell", type=str.lower, choices=LAYERS, help="the kind of layer")
        add("--variant", choices=("pytorch", "textbook"), help="the GRU's form (default: pytorch)")
        _add_number(add, "--input-size", 1, 100_000, 3, "features of the input")
        _add_number(add, "--hidden-size", 1, 4096, 8, "units in each layer")

    add = draw.add_argument
    add(
        "-o", "--output", metavar="FILE", help=".png, .svg, .pdf, .html or .dot (default: CELL.png)"
    )
    add(
        "--view",
        choices=("steps", "ops", "folded", "cell"),
        default="steps",
        help="unrolled through time, every operation, each layer once, or one step as a circuit "
        "(default: steps)",
    )
    _add_number(add, "--steps", 1, 20_000, 4, "length of the sequence")
    _add_number(add, "--layers", 1, 100, 1, "stacked layers")
    _add_number(add, "--batch-size", 1, 100_000, 2, "sequences in the batch")
    _add_number(add, "--seed", 0, 2**64 - 1, 0, "for the weights and the data")
    add("--bidirectional", action="store_true", help="run each layer in both directions")
    add(
        "--loss",
        choices=("last", "all"),
        default="last",
        help="put the loss on the final state, or on every step's output (default: last)",
    )
    add(
        "--show",
        type=int,
        nargs="+",
        metavar="STEP",
        help="the steps to show, such as 0 1 -1 (default: both ends of a long sequence)",
    )
    add("--no-gradients", action="store_true", help="show the forward pass alone")
    return parser


def _check_size(args: argparse.Namespace) -> None:
    """Refuse a network that would take minutes, or many gigabytes."""
    directions = 2 if args.bidirectional else 1
    inputs = [args.input_size] + [directions * args.hidden_size] * (args.layers - 1)
    columns = directions * sum(size + args.hidden_size for size in inputs)  # x and h of each cell
    weights = GATES[args.cell] * args.hidden_size * columns
    rows = args.steps * args.batch_size
    for what, count, most, options in [
        ("cell steps", args.steps * args.layers * directions, 20_000, "--steps or --layers"),
        ("weights", weights, 40_000_000, "--hidden-size, --input-size or --layers"),
        ("inputs and states", rows * columns, 20_000_000, "--steps, --batch-size or the sizes"),
        ("multiplications", rows * weights, 50_000_000_000, "--steps, --batch-size or the sizes"),
    ]:
        if count > most:
            raise ValueError(
                f"This needs {count:,} {what}; the limit is {most:,}. Lower {options}."
            )


def _layer(args: argparse.Namespace) -> nn.Recurrent[Any]:
    if args.variant and args.cell != "gru":
        raise ValueError(f"--variant is for gru, and {args.cell} has one form. Leave it out.")
    options = {"variant": args.variant} if args.variant else {}
    return LAYERS[args.cell](
        args.input_size, args.hidden_size, args.layers, bidirectional=args.bidirectional, **options
    )


def _loss(args: argparse.Namespace) -> mg.Tensor:
    mg.manual_seed(args.seed)
    layer = _layer(args)
    features, state = layer(mg.randn(args.steps, args.batch_size, args.input_size))
    if args.loss == "last":
        h = state[0] if isinstance(state, tuple) else state
        features = mg.concatenate([h[-2], h[-1]], -1) if args.bidirectional else h[-1]
    predictions = nn.Linear(features.shape[-1], 1)(features)
    return F.mse_loss(predictions, mg.randn(predictions.shape))


def _draw(args: argparse.Namespace) -> str:
    path = f"{args.cell}.png" if args.output is None else args.output
    # Both of these raise an error for a bad path, which is better done before the slow work.
    format_of(path)
    checked_target(path)
    with warnings.catch_warnings(record=True) as caught:
        mg.draw(_loss(args), args.view, args.show, not args.no_gradients).save(path)
    for warning in caught:
        print(f"minigrad: warning: {warning.message}", file=sys.stderr)
    return f"Wrote {path}"


def _equations(args: argparse.Namespace) -> str:
    equations = mg.equations(_layer(args))
    return str(equations) if args.format == "text" else getattr(equations, args.format).rstrip()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        _check_size(args)
        print(_draw(args) if args.command == "draw" else _equations(args))
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        print(f"minigrad: error: {_in_options(str(error))}", file=sys.stderr)
        return 1
    return 0


def _in_options(message: str) -> str:
    """A message of `draw`, with its arguments spelt as on the command line."""
    for argument, option in [
        ("steps=[0, 1, -1]", "--show 0 1 -1"),
        ("steps= and labels=", "--show"),
        ("steps=", "--show"),
        ('view="folded"', "--view folded"),
        ('view="steps"', "--view steps"),
    ]:
        message = message.replace(argument, option)
    return message


if __name__ == "__main__":
    sys.exit(main())
