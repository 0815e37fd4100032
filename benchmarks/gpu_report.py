"""Check the CuPy executor on this machine's GPU, time it beside PyTorch and JAX, and write one report.

It needs no network, and writes as it goes. Whatever fails, or is not done in time, is recorded, and the rest goes on.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree
from anydiff.support.machine import memory_limit, thread_count
from benchmarks.agreement import disagreements
from benchmarks.measuring import started, step_seconds
from benchmarks.models import CORE
from benchmarks.models.model import Model
from benchmarks.problems import OTHER_SIZES, SMALL_SIZES, Problem, first_gradients
from benchmarks.turns import OURS, environment
from benchmarks.with_anydiff import AnydiffTrainer
from benchmarks.workers import Failure, Worker
from tests.sampling import load_tables, outputs_to_compare

RIVALS = Model.rivals
_SIZES: dict[str, dict[str, dict[str, int]]] = {"default": {}, "other": OTHER_SIZES, "small": SMALL_SIZES}
_OPS_IN_A_FAMILY = 2
_ROUNDS, _ROUND_SECONDS = 3, 0.2
_BYTES_FOR_A_PROCESS = 2**31  # on the GPU, and twice that on the host
_CHECKS_END = 0.25, 0.4  # of the ops and of the gradients, as shares of the time
_LIBRARIES = ("anydiff", "numpy", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax")


class Report:
    def __init__(self, file: TextIO, options: argparse.Namespace) -> None:
        self._file, self._options, self._began = file, options, time.monotonic()
        self.failures = 0

    def write(self, text: str = "") -> None:
        for file in (self._file, sys.stdout):
            print(text, file=file, flush=True)

    def _failed(self, what: str, failure: Failure) -> None:
        self.failures += 1
        self.write(f"- **{what} FAILED**\n" + "".join(f"\n      {line}" for line in str(failure).splitlines()) + "\n")

    def _deadline(self, share: float) -> float:
        return self._began + share * 60 * float(self._options.minutes)

    def _sizes(self, model: str) -> dict[str, int]:
        return _SIZES[self._options.sizes].get(model, {})

    def _check(self, job: Callable[..., Iterator[str]], cases: dict[str, Sequence[Any]], deadline: float) -> None:
        def outcome(arguments: Sequence[Any]) -> str | Failure:
            worker = Worker(job, *arguments)
            try:
                return str(worker.result(deadline))
            except Failure as failure:
                return failure
            finally:
                worker.stop()

        with ThreadPoolExecutor(min(self._options.processes, thread_count())) as pool:
            for name, found in zip(cases, pool.map(outcome, cases.values()), strict=True):
                self._failed(name, found) if isinstance(found, Failure) else self.write(f"- {name}: {found}")

    def ops(self) -> None:
        self.write("\n## Ops against NumPy, to second order\n")
        cases = {family: [names] for family, names in _sampled_ops().items() if family in self._options.families}
        self._check(_check_ops, dict(cases), self._deadline(_CHECKS_END[0]))

    def gradients(self) -> None:
        self.write("\n## Gradients against NumPy\n")
        cases = {model: (model, self._sizes(model)) for model in self._options.models}
        self._check(_check_gradients, dict(cases), self._deadline(_CHECKS_END[1]))

    def times(self) -> None:
        """Compiling takes most of the time, so several processes do it at once. Then they are timed in turn."""
        self.write("\n## Training steps\n")
        frameworks = [OURS, *self._options.rivals]
        jobs = [(model, framework) for framework in frameworks for model in self._options.models]
        gradients: dict[str, Any] = {}
        times: dict[tuple[str, str], float] = {}
        for start in range(0, len(jobs), self._options.processes):
            batch = jobs[start : start + self._options.processes]
            workers = {job: Worker(_time, *job, self._sizes(job[0])) for job in batch}
            try:
                times |= self._measure(workers, gradients)
            finally:
                for worker in workers.values():
                    worker.stop()
        self._table(frameworks, times)

    def _measure(self, workers: dict[tuple[str, str], Worker], ours: dict[str, Any]) -> dict[tuple[str, str], float]:
        compiled_by = self._deadline(0.97) - 2 * len(workers) * _ROUNDS * _ROUND_SECONDS
        firsts, rounds = {}, defaultdict(list)
        for (model, framework), worker in workers.items():
            try:
                seconds, gradients = worker.result(compiled_by)
                expected = ours.setdefault(model, gradients) if framework == OURS else ours.get(model, gradients)
                if lines := disagreements(model, expected, gradients):
                    raise Failure("\n".join([f"its gradients disagree with {OURS}'s", *lines]))
                firsts[model, framework] = seconds
            except Failure as failure:
                worker.stop()
                self._failed(f"{model} in {framework}", failure)
        for job in sorted(firsts) * _ROUNDS:
            try:
                if job in firsts:
                    workers[job].resume()
                    rounds[job].append(workers[job].result(self._deadline(0.98)))
            except Failure as failure:
                workers[job].stop()
                self._failed(" in ".join(job), failure)
                del firsts[job]
        for job, first in firsts.items():
            self.write(f"- {' in '.join(job)}: {min(rounds[job]) * 1e3:.3f} ms; the first result took {first:.1f} s")
        return {job: min(rounds[job]) for job in firsts}

    def _table(self, frameworks: Sequence[str], times: dict[tuple[str, str], float]) -> None:
        self.write(f"\nIn milliseconds:\n\n| Model | {' | '.join(frameworks)} | Against the fastest rival |")
        self.write("| --- " * (len(frameworks) + 2) + "|")
        ratios = []
        for model in self._options.models:
            ours, *theirs = row = [times.get((model, framework)) for framework in frameworks]
            cells = ["-" if seconds is None else f"{seconds * 1e3:.3f}" for seconds in row]
            if ours and any(theirs):
                ratios.append(min(filter(None, theirs)) / ours)
            self.write(f"| {model} | {' | '.join(cells)} | {f'{ratios[-1]:.2f}' if ours and any(theirs) else '-'} |")
        if ratios:
            self.write(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}.")


def _sampled_ops() -> dict[str, list[str]]:
    families = defaultdict(list)
    for name, table in load_tables().items():
        families[table.family].append(name)
    return {family: names[:: -(-len(names) // _OPS_IN_A_FAMILY)] for family, names in families.items()}


def _check_ops(names: Sequence[str]) -> Iterator[str]:
    warnings.filterwarnings("ignore", "CuPy has no function for")
    for name in names:
        sd = ad.Graph(seed=0, executor="numpy")
        check_executors_agree(sd, *outputs_to_compare(sd, load_tables()[name]), other="cupy")
    yield f"ok ({', '.join(names)})"


def _check_gradients(model: str, sizes: dict[str, int]) -> Iterator[str]:
    gradients = []
    for executor in ("cupy", "numpy"):
        trainer = AnydiffTrainer(Problem(model, **sizes), executor)
        trainer.step()
        gradients.append(first_gradients(trainer))
    if lines := disagreements(model, *gradients):
        raise Failure("\n".join(lines))
    yield f"ok ({len(gradients[0])} weights)"


def _time(model: str, framework: str, sizes: dict[str, int]) -> Iterator[Any]:
    job, seconds = started(framework, Problem(model, device="gpu", **sizes))
    yield seconds, job.first_results()
    for _ in itertools.count():
        yield step_seconds(job.step, _ROUND_SECONDS, "gpu")


def _machine() -> str:
    runtime = importlib.import_module("cupy").cuda.runtime
    name, driver = runtime.getDeviceProperties(runtime.getDevice())["name"].decode(), runtime.driverGetVersion()
    versions = (f"{n} {found.version}" for n in _LIBRARIES for found in importlib.metadata.distributions(name=n))
    machine = f"{name}, a driver for CUDA {driver // 1000}.{driver % 1000 // 10}, {thread_count()} CPU cores"
    return f"{machine}; {', '.join(dict.fromkeys(versions))}"


def _processes() -> int:
    free = importlib.import_module("cupy").cuda.runtime.memGetInfo()[0]
    return int(max(min(2 * thread_count(), min(free, memory_limit() // 2) // _BYTES_FOR_A_PROCESS), 1))


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/gpu_report.md"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="the most that it takes (default: %(default)s)")
    parser.add_argument("--sizes", choices=list(_SIZES), default="default", help="of the models")
    for name, known in [("families", list(_sampled_ops())), ("models", list(CORE)), ("rivals", RIVALS)]:
        parser.add_argument(f"--{name}", nargs="*", choices=known, default=known, metavar="NAME", help=" ".join(known))
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    try:
        ad.Graph(executor="cupy")
    except ad.DeviceError as error:
        print(f"this report needs a GPU, but {error}", file=sys.stderr)
        return 1
    options.processes = _processes()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as caches:
        report = Report(file, options)
        report.write(f"# anydiff on a GPU\n\n{_machine()}")
        for number, section in enumerate([report.ops, report.gradients, report.times]):
            os.environ.update(environment("gpu", Path(caches, str(number))))  # so first results are cold
            section()
        report.write(f"\nFailures: {report.failures}.")
    return int(report.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
