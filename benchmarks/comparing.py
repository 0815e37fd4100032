"""The command that times suites of models, and its table."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import anydiff as ad
from benchmarks.agreement import disagreements
from benchmarks.chart import draw
from benchmarks.floor import peak_flops, step_flops
from benchmarks.measuring import FRAMEWORKS, Measurement, measure
from benchmarks.models import CATALOG, COMMANDS, SUITES
from benchmarks.problems import OTHER_SIZES, SMALL_SIZES, default_sizes
from benchmarks.turns import OURS, add_options, cell, positive, speed_ups, take_turns
from benchmarks.workers import Failure

METHOD = """
Each measurement is a fresh process, and the frameworks take turns. A step's time is the lowest of
the rounds' medians. "speed-up" is the fastest rival's time over this one's. "of peak" is the rate
of PyTorch's count of FLOPs, over the machine's. "cold" and "warm" are the times from building the model
to its first result, with empty caches and with full ones. No time is shown unless every weight's
gradient, or every result, agrees with every rival's. A rival that cannot run a model has the reason in its row.
"""
NAMES = "{:<18} {:<19}"
ROW = NAMES + " {:>10} {:>9} {:>8} {:>8} {:>8} {:>8}"
# In any other, a better algorithm can do with much less arithmetic than PyTorch's.
COUNTED = SUITES["training"] | SUITES["attention"] | SUITES["unseen"]


def named_size(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, positive(value)


def parse_arguments(command: str, purpose: str, arguments: list[str] | None) -> argparse.Namespace:
    suites, listing = COMMANDS[command], ["suites, their models and their sizes:"]
    for name, suite in suites.items():
        listing += [f"  {name}"]
        listing += [f"    {m}: {' '.join(f'{n}={size}' for n, size in default_sizes(m).items())}" for m in suite]
    parser = argparse.ArgumentParser(
        prog=f"python -m {command}",
        description=f"{purpose}\n{METHOD}",
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("models", nargs="*", default=list(suites), help="models or suites (default: all)")
    add_options(parser, list(FRAMEWORKS))
    devices = ["cpu", "gpu"] if command == "benchmarks" else ["cpu"]
    parser.add_argument("--device", choices=devices, default="cpu", help="default: %(default)s")
    parser.add_argument("--chart", type=Path, default=Path(f"out/{command}.svg"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=2.0, help="time for a measurement (default: %(default)s)")
    for flag, sizes, meaning in [
        ("--other-sizes", OTHER_SIZES, "a second set of sizes, most of them odd"),
        ("--small-sizes", SMALL_SIZES, "only enough to see that the results agree"),
    ]:
        parser.add_argument(flag, action="store_const", dest="sizes", const=sizes, default={}, help=meaning)
    parser.add_argument(
        "--size", type=named_size, action="append", default=[], metavar="NAME=N", help="for each model that has it"
    )
    options = parser.parse_args(arguments)
    named, options.size = options.models, dict(options.size)
    options.models = list(dict.fromkeys(model for name in named for model in suites.get(name, [name])))
    models = [model for suite in suites.values() for model in suite]
    sizes = dict.fromkeys(name for model in models if model in options.models for name in default_sizes(model))
    for what, given, known in [("model or suite", named, [*suites, *models]), ("size", options.size, sizes)]:
        for unknown in set(given) - set(known):
            parser.error(f"there is no {what} {unknown!r}; choose from {', '.join(known)}")
    return options


def compare(model: str, peak: float, options: argparse.Namespace) -> dict[str, float]:
    """Prints a row for each entrant, and returns the times of those that ran."""

    def differences(ours: Measurement, theirs: Measurement) -> list[str]:
        return disagreements(model, ours.results, theirs.results)

    sizes = options.sizes.get(model, {}) | {n: size for n, size in options.size.items() if n in default_sizes(model)}
    entrants, arguments = (OURS, *CATALOG[model].rivals), (model, sizes, options.seconds, options.device)
    rounds, failures = take_turns(entrants, measure, arguments, differences, options, options.device)
    times = {entrant: min(m.step_seconds for m in found) for entrant, found in rounds.items()}
    floor = None
    if peak and model in COUNTED:
        floor = step_flops(model, sizes) / peak * (2 if CATALOG[model].dtype == "float64" else 1)
    for entrant, found in rounds.items():
        firsts = [m.first_result_seconds for m in found]
        cold = None if options.keep and entrant != OURS else firsts[0]
        cells = [cell(times[entrant] * 1e3, ".3f"), cell(speed_ups(times).get(entrant))]
        cells += [cell(floor and floor / times[entrant], ".0%"), cell(cold), cell(min(firsts[1:], default=None))]
        print(ROW.format(model, entrant, *cells, cell(max(m.peak_bytes for m in found) / 1e6, ".0f")), flush=True)
    for entrant, failure in failures.items():
        print(NAMES.format(model, entrant), f"cannot run it: {failure}", flush=True)
    return times


def summarize(times: dict[str, dict[str, float]], asked: list[str]) -> None:
    ours = {model: speed_ups(found).get(OURS) for model, found in times.items()}
    for name, suite in SUITES.items():
        found = {model: ours.get(model) for model in asked if model in suite}
        if found and all(found.values()):  # a mean without the failures would flatter us
            mean, worst = statistics.geometric_mean(found.values()), min(found, key=found.get)
            print(
                f"{name}, {len(found)} of {len(suite)} models: the geometric mean of the speed-ups is {mean:.2f},"
                f" and the lowest is {worst}'s, {found[worst]:.2f}"
            )
    for model, found in times.items():
        if (forward := getattr(CATALOG[model], "forward_pass", None)) in times:
            ratios = (f"{found[each] / times[forward][each]:.2f} in {each}" for each in found if each in times[forward])
            print(f"{model} over {forward}, in time: {', '.join(ratios)}")


def main(command: str, purpose: str, arguments: list[str] | None = None) -> int:
    options, times = parse_arguments(command, purpose, arguments), {}
    if options.device == "gpu":
        try:
            ad.Graph(executor="cupy")
        except ad.DeviceError as error:
            print(f"these benchmarks need a GPU, but {error}", file=sys.stderr)
            return 1
    peak = 0.0
    print(ROW.format("model", "framework", "step ms", "speed-up", "of peak", "cold s", "warm s", "peak MB"), flush=True)
    for model in options.models:
        # On a shared machine, any one measurement of it may be far too low.
        if options.device == "cpu" and model in COUNTED and (found := peak_flops()) > 1.02 * peak:
            peak = found
            print(f"Peak so far: {peak / 1e9:.0f} GFLOP/s in float32")
        try:
            times[model] = compare(model, peak, options)
        except Failure as failure:
            print(f"{model}: {failure}", file=sys.stderr)
    summarize(times, options.models)
    if len(times) < len(options.models):
        return 1
    if all(map(speed_ups, times.values())):
        draw({model: speed_ups(found) for model, found in times.items()}, options.chart)
    return 0
