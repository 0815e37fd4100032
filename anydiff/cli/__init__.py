"""The command line. It exits with 0 on success, 1 on an error or a failed check, and 2 on bad usage."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from anydiff.cli import commands
from anydiff.cli import selftest as _selftest
from anydiff.executors.choice import EXECUTORS
from anydiff.support.errors import Error, details
from anydiff.support.version import VERSION

_INPUTS_HELP = "an .npz file of arrays under the inputs' names, NAME=FILE.npy, or .npy files in the inputs' order"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("anydiff", description="Inspect, convert, differentiate and run models.")
    parser.add_argument("--version", action="version", version=f"anydiff {VERSION}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[..., int]) -> argparse.ArgumentParser:
        own = choices.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        own.set_defaults(action=action)
        own.add_argument("model", help="an ONNX file, or one written by sd.save")
        return own

    def names(own: argparse.ArgumentParser, flag: str, text: str) -> None:
        own.add_argument(flag, action="extend", nargs="+", metavar="NAME", help=text)

    inspect, convert, grad = command(commands.inspect), command(commands.convert), command(commands.grad)
    run, check = command(commands.run), command(commands.check)
    selftest = choices.add_parser("selftest", help=_selftest.selftest.__doc__, description=_selftest.selftest.__doc__)
    selftest.set_defaults(action=_selftest.selftest)
    selftest.add_argument("--executor", choices=("native", "cupy"), default="native")
    inspect.add_argument("--variables", action="store_true", help="list every variable")
    inspect.add_argument("--svg", metavar="FILE", help="draw the graph; - is standard output")
    inspect.add_argument("--dot", metavar="FILE", help="write the graph for Graphviz; - is standard output")
    for own in (convert, grad):
        own.add_argument("target", help="the file to write: NAME.onnx, or NAME.anydiff for anydiff's own format")
        own.add_argument("--opset", type=int, help="of an ONNX target (default: 18)")
    for own in (run, check):
        own.add_argument("inputs", nargs="*", help=_INPUTS_HELP)
    run.add_argument("--executor", choices=EXECUTORS, default="auto")
    for own in (inspect, convert, run):
        names(own, "--outputs", "the variables to draw, export or compute (default: the model's outputs)")
    for own in (grad, check):
        names(own, "--loss", "what to differentiate the sum of (default: the losses, or else the float outputs)")
        names(own, "--wrt", "what to differentiate by (default: the weights, or else the float inputs)")
    for own in (convert, grad, run, check):
        own.add_argument("--training", action="store_true", help="run batch norm and dropout as in training")
    run.add_argument("-o", "--output", metavar="FILE", help="write the results to an .npz file, or one to an .npy")
    check.add_argument("--order", type=int, default=1, help="the highest derivative to check (default: 1)")
    return parser


def _show_warning(message: Any, *others: Any, **more: Any) -> None:
    print(f"anydiff: warning: {message}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = _show_warning
            status: int = options.pop("action")(**options)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError, MemoryError) as error:
        if isinstance(error, Error):
            details(error).source = None  # that would be a line of this program
        print(f"anydiff: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
