"""Time a whole float32 training step of each model in anydiff and its rivals.

Each measurement is a fresh process, and the frameworks take turns. A step's time is the lowest of
the rounds' medians. "speed-up" is the fastest rival's time over this one's. "of peak" is the rate
of PyTorch's count of FLOPs, over the machine's. "cold" and "warm" are the times from building the model
to its first result, with empty caches and with full ones. No time is shown unless every weight's
gradient agrees with every rival's.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import anydiff as ad
from benchmarks.agreement import disagreements
from benchmarks.chart import draw
from benchmarks.floor import peak_flops, step_flops
from benchmarks.measuring import FRAMEWORKS, Measurement, measure
from benchmarks.problems import MODELS, OTHER_SIZES, default_sizes
from benchmarks.workers import Failure

OURS, *RIVALS = FRAMEWORKS
ROW = "{:<12} {:<10} {:>10} {:>9} {:>8} {:>8} {:>8} {:>8}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def named_size(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, positive(value)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    sizes = (f"  {m}: {' '.join(f'{n}={size}' for n, size in default_sizes(m).items())}" for m in MODELS)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["models and their sizes:", *sizes]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("models", nargs="*", default=list(MODELS), help="default: all")
    parser.add_argument("--rivals", default=",".join(RIVALS), help="default: %(default)s")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="default: %(default)s")
    parser.add_argument("--chart", type=Path, default=Path("out/benchmarks.svg"), help="default: %(default)s")
    parser.add_argument("--other-sizes", action="store_true", help="a second set of sizes, most of them odd")
    parser.add_argument("--rounds", type=positive, default=3, help="measurements of each (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=2.0, help="time for a measurement (default: %(default)s)")
    parser.add_argument(
        "--size", type=named_size, action="append", default=[], metavar="NAME=N", help="for each model that has it"
    )
    options = parser.parse_args(arguments)
    options.rivals, options.size = list(dict.fromkeys(options.rivals.split(","))), dict(options.size)
    known_sizes = dict.fromkeys(name for model in MODELS if model in options.models for name in default_sizes(model))
    for what, given, known in [
        ("model", options.models, MODELS),
        ("rival", options.rivals, RIVALS),
        ("size", options.size, known_sizes),
    ]:
        for unknown in set(given) - set(known):
            parser.error(f"there is no {what} {unknown!r}; choose from {', '.join(known)}")
    return options


def compare(model: str, sizes: dict[str, int], options: argparse.Namespace) -> dict[str, list[Measurement]]:
    rounds: dict[str, list[Measurement]] = {framework: [] for framework in (OURS, *options.rivals)}
    with tempfile.TemporaryDirectory() as folder:
        for framework in list(rounds) * options.rounds:
            try:
                found = measure(framework, model, sizes, options.seconds, Path(folder), options.device)
            except subprocess.CalledProcessError as error:
                raise Failure(f"{framework} stopped with status {error.returncode}") from None
            rounds[framework].append(found)
            if framework != OURS and (lines := disagreements(model, rounds[OURS][-1].gradients, found.gradients)):
                raise Failure("\n  ".join([f"the gradients of {OURS} and {framework} disagree", *lines]))
    return rounds


def report(model: str, rounds: dict[str, list[Measurement]], floor_seconds: float | None) -> dict[str, float]:
    """Prints a row for each framework, and returns their speed-ups."""
    times = {framework: min(m.step_seconds for m in found) for framework, found in rounds.items()}
    fastest_rival = min(seconds for framework, seconds in times.items() if framework != OURS)
    for framework, (cold, *warm) in rounds.items():
        cells = [f"{times[framework] * 1e3:.2f}", f"{fastest_rival / times[framework]:.2f}"]
        cells += [
            f"{floor_seconds / times[framework]:.0%}" if floor_seconds else "-",
            f"{cold.first_result_seconds:.2f}",
        ]
        cells += [f"{min(m.first_result_seconds for m in warm):.2f}" if warm else "-"]
        print(ROW.format(model, framework, *cells, f"{max(m.peak_bytes for m in (cold, *warm)) / 1e6:.0f}"), flush=True)
    return {framework: fastest_rival / seconds for framework, seconds in times.items()}


def main(arguments: list[str] | None = None) -> int:
    options, speed_ups = parse_arguments(arguments), {}
    if options.device == "gpu":
        try:
            ad.Graph(executor="cupy")
        except ad.DeviceError as error:
            print(f"these benchmarks need a GPU, but {error}", file=sys.stderr)
            return 1
    peak = peak_flops() if options.device == "cpu" else None
    print(f"Peak: {peak / 1e9:.0f} GFLOP/s\n" if peak else "", end="")
    print(ROW.format("model", "framework", "step ms", "speed-up", "of peak", "cold s", "warm s", "peak MB"), flush=True)
    for model in options.models:
        sizes = OTHER_SIZES[model] if options.other_sizes else {}
        sizes = sizes | {name: size for name, size in options.size.items() if name in default_sizes(model)}
        try:
            rounds = compare(model, sizes, options)
            speed_ups[model] = report(model, rounds, peak and step_flops(model, sizes) / peak)
        except Failure as failure:
            print(f"{model}: {failure}", file=sys.stderr)
    if len(speed_ups) < len(set(options.models)):
        return 1
    print(f"Geometric mean of the speed-ups: {statistics.geometric_mean(s[OURS] for s in speed_ups.values()):.2f}")
    draw(speed_ups, options.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
