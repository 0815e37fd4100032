"""One measurement of a model in one framework."""

from __future__ import annotations

import importlib
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.problems import Arrays, Job, Problem

# Each one's module, whose `job(problem, framework, form)` gives its work.
FRAMEWORKS = {
    "anydiff": "benchmarks.with_anydiff",
    "torch": "benchmarks.with_torch",
    "compile": "benchmarks.with_torch",
    "jax": "benchmarks.with_jax",
    "folx": "benchmarks.with_folx",
    "diffrax": "benchmarks.with_diffrax",
}
_FEWEST_STEPS = 5
# Much longer on one batch and gradients become subnormal, whose slowness on a CPU would be all that is measured.
_MAX_STEPS = {"cpu": 300, "gpu": 4000}


class Measurement(NamedTuple):
    step_seconds: float
    first_result_seconds: float
    peak_bytes: int
    results: Arrays


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the process that started this one
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _step_times(step: Callable[[], object], seconds: float, fewest: int, most: int) -> list[float]:
    times: list[float] = []
    while len(times) < fewest or (sum(times) < seconds and len(times) < most):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def step_seconds(step: Callable[[], object], seconds: float, device: str = "cpu") -> float:
    """The median, after a warm-up."""
    _step_times(step, seconds / 4, 2, _MAX_STEPS[device] // 4)
    return statistics.median(_step_times(step, seconds, _FEWEST_STEPS, _MAX_STEPS[device]))


def started(entrant: str, problem: Problem) -> tuple[Job, float]:
    """A job that has taken one step, and the seconds from building it to that result."""
    framework, _, form = entrant.partition(":")
    module = importlib.import_module(FRAMEWORKS[framework])
    start = time.perf_counter()
    job = module.job(problem, framework, form)
    job.step()
    return job, time.perf_counter() - start


def measure(entrant: str, model: str, sizes: dict[str, int], seconds: float, device: str = "cpu") -> Measurement:
    job, first_result = started(entrant, Problem(model, None, device, **sizes))
    results = job.first_results()
    return Measurement(step_seconds(job.step, seconds, device), first_result, peak_bytes(), results)
