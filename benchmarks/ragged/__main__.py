"""Time workloads whose sizes never repeat, in anydiff and its rivals.

Each measurement is a fresh process, and the frameworks take turns. After some steps to warm up, each batch is run
twice: "new" is the mean time of the first runs and "repeated" that of the second, in the best round. So they include
any planning for a range of sizes that the warm-up missed. "speed-up" is the fastest rival's "new" over this one's.
No time is shown unless the first results agree with every rival's.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measuring import BLAS_OVERRIDES, environment
from benchmarks.ragged.workloads import WARM_UP, WORKLOADS

FRAMEWORKS = {
    "anydiff": "with_anydiff.step_of",
    "torch": "with_torch.eager_step",
    "compile": "with_torch.compiled_step",
    "onnxruntime": "with_torch.onnxruntime_step",
}
OURS, *RIVALS = FRAMEWORKS
ROW = "{:<16} {:<12} {:>8} {:>12} {:>9} {:>10}"
_COMPARED = 3  # results. After the first, a loss depends on every gradient


class Measurement(NamedTuple):
    new: float
    repeated: float
    warm_up: float
    results: list[Any]


def _found(path: str) -> Any:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"benchmarks.ragged.{module}"), name)


def _export(onnx_file: Path) -> None:
    _found("with_torch.export_decoder")(WORKLOADS["generation"](), onnx_file)


def measure(framework: str, name: str, onnx_file: Path) -> Measurement:
    workload, build = WORKLOADS[name](), _found(FRAMEWORKS[framework])
    began = time.perf_counter()
    step = build(name, workload, onnx_file)
    results = [step(batch) for batch in workload.batches[:WARM_UP]]
    ends = [time.perf_counter()]
    for batch in workload.batches[WARM_UP:]:
        for _ in range(2):
            step(batch)
            ends.append(time.perf_counter())
    new, repeated = np.diff(ends).reshape(-1, 2).mean(0)
    return Measurement(new, repeated, ends[0] - began, results[:_COMPARED])


def _in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compare(name: str, rivals: list[str], rounds: int, folder: Path) -> float:
    """Prints a row for each framework, and returns our speed-up."""
    onnx_file = folder / "decoder.onnx"
    if name == "generation":
        _in_new_process(_found("__main__._export"), onnx_file)
    found: dict[str, list[Measurement]] = {x: [] for x in (OURS, *rivals) if x != "onnxruntime" or name == "generation"}
    for framework in list(found) * rounds:
        found[framework].append(_in_new_process(_found("__main__.measure"), framework, name, onnx_file))
        ours, theirs = (np.array(found[each][-1].results) for each in (OURS, framework))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-4 * np.abs(theirs).max(), err_msg=framework)
    best = {framework: min(each) for framework, each in found.items()}
    fastest_rival = min(each.new for framework, each in best.items() if framework != OURS)
    for framework, (new, repeated, *_) in best.items():
        cells = (new * 1e3, repeated * 1e3, fastest_rival / new, found[framework][0].warm_up)
        print(ROW.format(name, framework, *(f"{cell:.2f}" for cell in cells)), flush=True)
    return fastest_rival / best[OURS].new


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ragged", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    options = parser.parse_args()
    for unknown in set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown!r}; choose from {', '.join(WORKLOADS)}")
    print(ROW.format("workload", "framework", "new ms", "repeated ms", "speed-up", "warm-up s"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(environment("cpu", Path(folder)))
        for name in BLAS_OVERRIDES:
            os.environ.pop(name, None)
        speed_ups = {name: compare(name, options.rivals, options.rounds, Path(folder)) for name in options.workloads}
    if training := [speed_up for name, speed_up in speed_ups.items() if name != "generation"]:
        print(f"Geometric mean of the speed-ups in training: {statistics.geometric_mean(training):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
