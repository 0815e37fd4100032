"""How every benchmark measures: the frameworks take turns, each in a fresh process, and their results must agree."""

from __future__ import annotations

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.workers import Failure

T = TypeVar("T")

OURS = "anydiff"
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would hold a rival to slower kernels
_CACHES = ("ANYDIFF_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "CUPY_CACHE_DIR")
_JAX = {
    "cpu": {"JAX_PLATFORMS": "cpu"},
    "gpu": {
        "JAX_PLATFORMS": "cuda",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    },
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_options(parser: argparse.ArgumentParser, frameworks: Sequence[str], rounds: int = 3) -> None:
    """The options that `take_turns` reads."""

    def names(text: str) -> list[str]:
        for unknown in set(text.split(",")) - set(frameworks):
            raise argparse.ArgumentTypeError(f"there is no framework {unknown!r}; choose from {', '.join(frameworks)}")
        return text.split(",")

    def rivals(text: str) -> list[str]:
        if OURS in names(text):
            raise argparse.ArgumentTypeError(f"{OURS} is not its own rival")
        return [OURS, *names(text)]

    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--frameworks", type=names, default=frameworks, help=f"default: {','.join(frameworks)}")
    chosen.add_argument("--rivals", type=rivals, dest="frameworks", metavar="RIVALS", help=f"these and {OURS}")
    parser.add_argument("--rounds", type=positive, default=rounds, help="measurements of each (default: %(default)s)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the rivals' compiled code here between runs")


def environment(device: str, caches: Path) -> dict[str, str]:
    folders = dict.fromkeys((*_CACHES, "XDG_CACHE_HOME"), str(caches.resolve()))
    return folders | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} | _JAX[device]


def in_new_process(function: Callable[..., T], *arguments: Any, caches: Path, device: str = "cpu") -> T:
    """The process imports only what `function` needs, so no other framework's memory or threads are in it."""
    variables = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDES}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        done = subprocess.run(
            [sys.executable, "-m", __name__, answer],
            input=pickle.dumps((function, arguments)),
            env=variables | environment(device, caches),
            cwd=Path(__file__).parent.parent,
        )
        if done.returncode:
            raise Failure(f"its process stopped with status {done.returncode}")
        found: T | Failure = pickle.loads(answer.read_bytes())
    if isinstance(found, Failure):
        raise found
    return found


def _answer(path: Path) -> None:
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        found = function(*arguments)
    except Exception as error:
        traceback.print_exc(limit=-4)
        found = Failure(f"{type(error).__name__}: {error}".splitlines()[0])
    path.write_bytes(pickle.dumps(found))


def take_turns(
    entrants: Iterable[str],
    measure: Callable[..., T],
    arguments: Sequence[Any],
    disagreements: Callable[[T, T], list[str]],
    options: argparse.Namespace,
    device: str = "cpu",
) -> tuple[dict[str, list[T]], dict[str, Failure]]:
    """Each round's `measure(entrant, *arguments)` for each entrant, and why any rival could not run.

    An entrant is a framework, or `framework:form` if it has several forms that might be the fastest.
    The first round starts with empty caches, except for the rivals under `--keep`.
    """
    rounds: dict[str, list[T]] = {entrant: [] for entrant in entrants if entrant.split(":")[0] in options.frameworks}
    failures: dict[str, Failure] = {}
    with tempfile.TemporaryDirectory() as folder:
        for entrant in list(rounds) * options.rounds:
            if entrant in failures:
                continue
            caches = options.keep if options.keep and entrant != OURS else Path(folder, entrant.replace(":", "-"))
            try:
                found = in_new_process(measure, entrant, *arguments, caches=caches, device=device)
            except Failure as failure:
                # One that ran before can run this, so leaving it out would flatter us.
                if entrant == OURS or rounds[entrant]:
                    raise Failure(f"{entrant} failed: {failure}") from None
                failures[entrant] = failure
                del rounds[entrant]
                continue
            rounds[entrant].append(found)
            first = next(iter(rounds))
            if entrant != first and (lines := disagreements(rounds[first][-1], found)):
                raise Failure("\n  ".join([f"the results of {first} and {entrant} disagree", *lines]))
    if failures and rounds.keys() <= {OURS}:
        raise Failure("\n  ".join(["no rival ran it", *(f"{rival}: {why}" for rival, why in failures.items())]))
    return rounds, failures


def speed_ups(seconds: dict[str, float]) -> dict[str, float]:
    """The fastest rival's time over each one's. There are none unless a rival ran."""
    rivals = [time for entrant, time in seconds.items() if entrant != OURS]
    return {entrant: min(rivals) / time for entrant, time in seconds.items() if rivals}


def cell(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
