"""Time models from Hugging Face, in float32 on the CPU, as `ad.from_torch` imports them.

"train" is a step of AdamW, with the model's own dropout, against PyTorch's eager mode. "infer" is our inference against
onnxruntime's on PyTorch's export. "export" is our inference export against PyTorch's, both on onnxruntime.

Each contender has a process of its own, and they take turns. A time is the lowest of the rounds' medians. "speed-up"
is the rival's time over ours. "MB" is a process's peak, less what its imports took. No time is shown unless the three
inferences agree; `make test-long` compares the training.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contenders
from benchmarks.measuring import peak_bytes
from benchmarks.turns import positive
from benchmarks.workers import Failure, Worker

MODELS = ["distilbert/distilgpt2", "microsoft/resnet-50", "openai/whisper-tiny"]
# For each task, ours and then the rival.
TASKS = {
    "train": (contenders.anydiff_training, contenders.torch_training),
    "infer": (contenders.anydiff_inference, contenders.torch_export),
    "export": (contenders.anydiff_export, contenders.torch_export),
}
ROW = "{:<28} {:<7} {:>10} {:>10} {:>9} {:>8} {:>9}"
_PATIENCE = 1800  # seconds
_TOLERANCE = 1e-3  # of the largest output


def _rounds(contender: Any, job: contenders.Job, seconds: float) -> Iterator[Any]:
    """Its first result, and then a time and a peak for each round."""
    run, imports = contender(job)
    yield run()
    run()
    yield None
    while True:
        times: list[float] = []
        while len(times) < 2 or sum(times) < seconds:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        yield statistics.median(times), peak_bytes() - imports


def _started(stack: ExitStack, *jobs: tuple[Any, ...]) -> tuple[list[Worker], list[Any]]:
    """Workers that set themselves up side by side, and their first results."""
    workers = [Worker(*job) for job in jobs]
    for worker in workers:
        stack.callback(worker.stop)
    return workers, [worker.result(time.monotonic() + _PATIENCE) for worker in workers]


def _next(worker: Worker) -> Any:
    worker.resume()
    return worker.result(time.monotonic() + _PATIENCE)


def _race(task: str, job: contenders.Job, options: argparse.Namespace, *others: Any) -> dict[Any, tuple[float, int]]:
    entrants = [*TASKS[task], *others]
    with ExitStack() as stack:
        workers, results = _started(stack, *((_rounds, entrant, job, options.seconds) for entrant in entrants))
        for entrant, result in zip(entrants, results, strict=True):
            tolerance = math.inf if task == "train" else _TOLERANCE * np.abs(results[1]).max()  # dropout differs
            if not np.abs(result - results[1]).max() < tolerance:
                raise Failure(f"the results of {entrant.__name__} and {entrants[1].__name__} disagree")
        for worker in workers:  # a warm-up
            _next(worker)
        rounds = np.array([list(map(_next, workers)) for _ in range(options.rounds)])
    return {entrant: (rounds[:, at, 0].min(), rounds[-1, at, 1]) for at, entrant in enumerate(entrants)}


def compare(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Prints a row for each task, and returns their speed-ups."""
    with tempfile.TemporaryDirectory() as folder:
        job = contenders.Job(name, options.batch, options.length, Path(folder))
        with ExitStack() as stack:
            _started(stack, (contenders.write_our_files, job), (contenders.write_torch_export, job))
        figures = _race("infer", job, options, contenders.anydiff_export) | _race("train", job, options)
    speed_ups = {}
    for task, pair in TASKS.items():
        (ours, our_peak), (theirs, their_peak) = (figures[entrant] for entrant in pair)
        speed_ups[task] = theirs / ours
        cells = f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{theirs / ours:.2f}"
        print(ROW.format(name, task, *cells, f"{our_peak / 1e6:.0f}", f"{their_peak / 1e6:.0f}"), flush=True)
    return speed_ups


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.published", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders (default: %(default)s)")
    parser.add_argument("--batch", type=positive, help="default: 2 texts, 4 images or 1 sound")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a text (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="measurements of each (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.5, help="time for a measurement (default: %(default)s)")
    options, found = parser.parse_args(arguments), []
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would hold a rival to slower kernels
        os.environ.pop(variable, None)
    print(ROW.format("model", "task", "ours ms", "rival ms", "speed-up", "ours MB", "rival MB"), flush=True)
    for name in options.models:
        try:
            found.append(compare(name, options))
        except Failure as failure:
            print(f"{name}: {failure}", file=sys.stderr)
    if len(found) < len(options.models):
        return 1
    means = (f"{task} {statistics.geometric_mean(own[task] for own in found):.2f}" for task in TASKS)
    print(f"Geometric means of the speed-ups: {', '.join(means)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
