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

from benchmarks.problems import Arrays, Problem, Trainer, first_gradients

FRAMEWORKS = {
    "anydiff": ("benchmarks.with_anydiff", "AnydiffTrainer"),
    "torch": ("benchmarks.with_torch", "EagerTrainer"),
    "compile": ("benchmarks.with_torch", "CompiledTrainer"),
    "jax": ("benchmarks.with_jax", "JaxTrainer"),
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
    gradients: Arrays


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
    subprocess.run(command, env=variables, cwd=Path(__file__).parent.parent, check=True)
    with np.load(path) as saved:
        gradients = dict(saved)
    step, first, peak = gradients.pop("figures")
    return Measurement(float(step), float(first), int(peak), gradients)


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the process that started this one
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _step_times(trainer: Trainer, seconds: float, most: int) -> list[float]:
    times: list[float] = []
    while len(times) < _FEWEST_STEPS or (sum(times) < seconds and len(times) < most):
        start = time.perf_counter()
        trainer.step()
        times.append(time.perf_counter() - start)
    return times


def started(framework: str, problem: Problem) -> tuple[Trainer, float]:
    """A trainer that has taken one step, and the seconds from building it to that result."""
    module, name = FRAMEWORKS[framework]
    build = getattr(importlib.import_module(module), name)
    start = time.perf_counter()
    trainer = build(problem)
    trainer.step()
    return trainer, time.perf_counter() - start


def step_seconds(trainer: Trainer, seconds: float, device: str) -> float:
    _step_times(trainer, seconds / 4, _MAX_STEPS[device] // 4)  # warm-up
    return statistics.median(_step_times(trainer, seconds, _MAX_STEPS[device]))


def _measure_here(framework: str, model: str, sizes: dict[str, int], seconds: float, path: str, device: str) -> None:
    trainer, first_result = started(framework, Problem(model, "float32", device, **sizes))
    gradients = first_gradients(trainer)
    step = step_seconds(trainer, seconds, device)
    np.savez(path, allow_pickle=False, figures=[step, first_result, peak_bytes()], **gradients)


if __name__ == "__main__":
    _measure_here(*json.loads(sys.argv[1]))
