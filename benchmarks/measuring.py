"""One measurement, taken in a process of its own that imports one framework only."""

from __future__ import annotations

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.problems import Arrays, Job, Problem
from benchmarks.workers import Failure

# Each one's module, whose `job(problem, framework)` gives its work.
FRAMEWORKS = {
    "anydiff": "benchmarks.with_anydiff",
    "torch": "benchmarks.with_torch",
    "compile": "benchmarks.with_torch",
    "jax": "benchmarks.with_jax",
}
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would hold a rival to slower kernels
_CACHES = ("ANYDIFF_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR", "XDG_CACHE_HOME")
_JAX = {
    "cpu": {"JAX_PLATFORMS": "cpu"},
    "gpu": {
        "JAX_PLATFORMS": "cuda",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    },
}
_FEWEST_STEPS = 5
# Much longer on one batch and gradients become subnormal, whose slowness on a CPU would be all that is measured.
_MAX_STEPS = {"cpu": 300, "gpu": 4000}


class Measurement(NamedTuple):
    step_seconds: float
    first_result_seconds: float
    peak_bytes: int
    results: Arrays


def environment(device: str, caches: Path) -> dict[str, str]:
    return dict.fromkeys(_CACHES, str(caches)) | _JAX[device]


def measure(
    framework: str, model: str, sizes: dict[str, int], seconds: float, folder: Path, device: str = "cpu"
) -> Measurement:
    """Compilers keep their caches in `folder`, so the first measurement there is a cold one."""
    variables = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
    variables |= environment(device, folder / "cache")
    path = folder / "measurement.npz"
    command = [sys.executable, "-m", __name__, json.dumps([framework, model, sizes, seconds, str(path), device])]
    done = subprocess.run(command, env=variables, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        said = done.stdout.splitlines() if done.returncode == 1 else []
        raise Failure(said[-1] if said else f"its process stopped with status {done.returncode}")
    with np.load(path) as saved:
        results = dict(saved)
    step, first, peak = results.pop("figures")
    return Measurement(float(step), float(first), int(peak), results)


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the process that started this one
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _step_times(job: Job, seconds: float, most: int) -> list[float]:
    times: list[float] = []
    while len(times) < _FEWEST_STEPS or (sum(times) < seconds and len(times) < most):
        start = time.perf_counter()
        job.step()
        times.append(time.perf_counter() - start)
    return times


def started(framework: str, problem: Problem) -> tuple[Job, float]:
    """A job that has taken one step, and the seconds from building it to that result."""
    module = importlib.import_module(FRAMEWORKS[framework])
    start = time.perf_counter()
    job = module.job(problem, framework)
    job.step()
    return job, time.perf_counter() - start


def step_seconds(job: Job, seconds: float, device: str) -> float:
    _step_times(job, seconds / 4, _MAX_STEPS[device] // 4)  # warm-up
    return statistics.median(_step_times(job, seconds, _MAX_STEPS[device]))


def _measure_here(framework: str, model: str, sizes: dict[str, int], seconds: float, path: str, device: str) -> None:
    job, first_result = started(framework, Problem(model, None, device, **sizes))
    results = job.first_results()
    step = step_seconds(job, seconds, device)
    np.savez(path, allow_pickle=False, figures=[step, first_result, peak_bytes()], **results)


if __name__ == "__main__":
    try:
        _measure_here(*json.loads(sys.argv[1]))
    except Exception as error:
        print(f"{type(error).__name__}: {error}".splitlines()[0])  # for the table; the traceback goes to stderr
        raise
