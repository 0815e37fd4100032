"""Time workloads whose sizes never repeat, in anydiff and its rivals.

Each measurement is a fresh process, and the frameworks take turns. After some steps to warm up, each batch is run
twice: "new" is the mean time of the first runs and "repeated" that of the second, in the best round. So they include
any planning for a range of sizes that the warm-up missed. "ratio" is the median of a first run's time over its
second's. "speed-up" is the fastest rival's "new" over this one's. No time is shown unless the first results agree
with every rival's.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.ragged.measuring import FRAMEWORKS, Measurement, export, measure
from benchmarks.ragged.workloads import WORKLOADS
from benchmarks.turns import OURS, add_options, cell, in_new_process, speed_ups, take_turns
from benchmarks.workers import Failure

ROW = "{:<16} {:<12} {:>8} {:>12} {:>6} {:>9} {:>10}"


def _disagreements(ours: Measurement, theirs: Measurement) -> list[str]:
    error, largest = np.abs(np.subtract(ours.results, theirs.results)).max(), np.abs(theirs.results).max()
    return [] if error <= 5e-4 * largest else [f"they differ by {error:.2e}, in results of up to {largest:.2e}"]


def compare(name: str, options: argparse.Namespace) -> float | None:
    """Prints a row for each framework, and returns our speed-up."""
    with tempfile.TemporaryDirectory() as folder:
        onnx_file = Path(folder, "decoder.onnx")
        if name == "generation":
            in_new_process(export, onnx_file, caches=Path(folder))
        entrants = [each for each in FRAMEWORKS if each != "onnxruntime" or name == "generation"]
        rounds, failures = take_turns(entrants, measure, (name, onnx_file), _disagreements, options)
    best = {framework: min(found) for framework, found in rounds.items()}
    ratios = speed_ups({framework: found.new for framework, found in best.items()})
    for framework, (new, repeated, ratio, *_) in best.items():
        cells = (new * 1e3, repeated * 1e3, ratio, ratios.get(framework), rounds[framework][0].warm_up)
        print(ROW.format(name, framework, *map(cell, cells)), flush=True)
    for framework, failure in failures.items():
        print(f"{name:<16} {framework:<12} cannot run it: {failure}", flush=True)
    return ratios.get(OURS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ragged", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    add_options(parser, list(FRAMEWORKS))
    options = parser.parse_args()
    for unknown in set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown!r}; choose from {', '.join(WORKLOADS)}")
    print(ROW.format("workload", "framework", "new ms", "repeated ms", "ratio", "speed-up", "warm-up s"), flush=True)
    ours = {}
    for name in options.workloads:
        try:
            ours[name] = compare(name, options)
        except Failure as failure:
            print(f"{name}: {failure}", file=sys.stderr)
            return 1
    if training := [speed_up for name, speed_up in ours.items() if speed_up and name != "generation"]:
        print(f"Geometric mean of the speed-ups in training: {statistics.geometric_mean(training):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
