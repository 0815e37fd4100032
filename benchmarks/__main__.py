"""Time a step of each model in anydiff and its rivals. Most are whole training steps.

Each measurement is a fresh process, and the frameworks take turns. A step's time is the lowest of
the rounds' medians. "speed-up" is the fastest rival's time over this one's. "of peak" is the rate
of PyTorch's count of FLOPs, over the machine's. "cold" and "warm" are the times from building the model
to its first result, with empty caches and with full ones. No time is shown unless every weight's
gradient, or every result, agrees with every rival's. A rival that cannot run a model has the reason in its row.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import TypeAlias

import anydiff as ad
from benchmarks.agreement import disagreements
from benchmarks.chart import draw
from benchmarks.floor import peak_flops, step_flops
from benchmarks.measuring import FRAMEWORKS, Measurement, measure
from benchmarks.models import CATALOG, SUITES
from benchmarks.problems import OTHER_SIZES, default_sizes
from benchmarks.workers import Failure

OURS, *RIVALS = FRAMEWORKS
NAMES = "{:<18} {:<10}"
ROW = NAMES + " {:>10} {:>9} {:>8} {:>8} {:>8} {:>8}"
# In any other, a better algorithm can do with much less arithmetic than PyTorch's.
COUNTED_SUITES = ("training", "attention")

Outcomes: TypeAlias = dict[str, list[Measurement] | Failure]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def named_size(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, positive(value)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    listing = ["suites, their models and their sizes:"]
    for name, suite in SUITES.items():
        listing += [f"  {name}"]
        listing += [f"    {m}: {' '.join(f'{n}={size}' for n, size in default_sizes(m).items())}" for m in suite]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("models", nargs="*", default=list(SUITES), help="models or suites (default: all)")
    parser.add_argument("--rivals", default=",".join(RIVALS), help="of each model's own (default: %(default)s)")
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
    named, options.models = options.models, list(dict.fromkeys(m for n in options.models for m in SUITES.get(n, [n])))
    known_sizes = dict.fromkeys(name for model in CATALOG if model in options.models for name in default_sizes(model))
    for what, given, known in [
        ("model or suite", named, SUITES | CATALOG),
        ("rival", options.rivals, RIVALS),
        ("size", options.size, known_sizes),
    ]:
        for unknown in set(given) - set(known):
            parser.error(f"there is no {what} {unknown!r}; choose from {', '.join(known)}")
    return options


def compare(model: str, sizes: dict[str, int], options: argparse.Namespace) -> Outcomes:
    rivals = [rival for rival in CATALOG[model].rivals if rival in options.rivals]
    rounds: dict[str, list[Measurement]] = {framework: [] for framework in (OURS, *rivals)}
    failures: dict[str, Failure] = {}
    with tempfile.TemporaryDirectory() as folder:
        for framework in list(rounds) * options.rounds:
            if framework in failures:
                continue
            try:
                found = measure(framework, model, sizes, options.seconds, Path(folder), options.device)
            except Failure as failure:
                # One that ran before can run the model, so leaving it out would flatter us.
                if framework == OURS or rounds[framework]:
                    raise Failure(f"{framework} failed: {failure}") from None
                failures[framework] = failure
                continue
            rounds[framework].append(found)
            if framework != OURS and (lines := disagreements(model, rounds[OURS][-1].results, found.results)):
                raise Failure("\n  ".join([f"the results of {OURS} and {framework} disagree", *lines]))
    if len(failures) == len(rivals):
        raise Failure("\n  ".join(["no rival ran it", *(f"{rival}: {why}" for rival, why in failures.items())]))
    return rounds | failures


def report(model: str, outcomes: Outcomes, floor_seconds: float | None) -> dict[str, float]:
    """Prints a row for each framework, and returns the speed-ups of those that ran."""
    times = {name: min(m.step_seconds for m in found) for name, found in outcomes.items() if isinstance(found, list)}
    fastest_rival = min(seconds for framework, seconds in times.items() if framework != OURS)
    for framework, found in outcomes.items():
        if isinstance(found, Failure):
            print(NAMES.format(model, framework), f"cannot run it: {found}", flush=True)
            continue
        cold, *warm = found
        cells = [f"{times[framework] * 1e3:.2f}", f"{fastest_rival / times[framework]:.2f}"]
        cells += [
            f"{floor_seconds / times[framework]:.0%}" if floor_seconds else "-",
            f"{cold.first_result_seconds:.2f}",
        ]
        cells += [f"{min(m.first_result_seconds for m in warm):.2f}" if warm else "-"]
        print(ROW.format(model, framework, *cells, f"{max(m.peak_bytes for m in found) / 1e6:.0f}"), flush=True)
    return {framework: fastest_rival / seconds for framework, seconds in times.items()}


def floor_seconds(model: str, sizes: dict[str, int], peak: float | None) -> float | None:
    if peak is None or not any(model in SUITES[suite] for suite in COUNTED_SUITES):
        return None
    return step_flops(model, sizes) / peak * (2 if CATALOG[model].dtype == "float64" else 1)


def summarize(speed_ups: dict[str, float], asked: list[str]) -> None:
    for name, suite in SUITES.items():
        models = [model for model in asked if model in suite]
        if models and all(model in speed_ups for model in models):  # a mean without the failures would flatter us
            mean, worst = statistics.geometric_mean(speed_ups[m] for m in models), min(models, key=speed_ups.get)
            print(
                f"{name}, {len(models)} of {len(suite)} models: the geometric mean of the speed-ups is {mean:.2f},"
                f" and the lowest is {worst}'s, {speed_ups[worst]:.2f}"
            )


def main(arguments: list[str] | None = None) -> int:
    options, speed_ups = parse_arguments(arguments), {}
    if options.device == "gpu":
        try:
            ad.Graph(executor="cupy")
        except ad.DeviceError as error:
            print(f"these benchmarks need a GPU, but {error}", file=sys.stderr)
            return 1
    peak = peak_flops() if options.device == "cpu" else None
    print(f"Peak: {peak / 1e9:.0f} GFLOP/s in float32\n" if peak else "", end="")
    print(ROW.format("model", "framework", "step ms", "speed-up", "of peak", "cold s", "warm s", "peak MB"), flush=True)
    for model in options.models:
        sizes = OTHER_SIZES[model] if options.other_sizes else {}
        sizes = sizes | {name: size for name, size in options.size.items() if name in default_sizes(model)}
        try:
            speed_ups[model] = report(model, compare(model, sizes, options), floor_seconds(model, sizes, peak))
        except Failure as failure:
            print(f"{model}: {failure}", file=sys.stderr)
    summarize({model: found[OURS] for model, found in speed_ups.items()}, options.models)
    if len(speed_ups) < len(options.models):
        return 1
    draw(speed_ups, options.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
