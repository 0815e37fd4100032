"""One measurement of a workload in one framework."""

from __future__ import annotations

import importlib
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.ragged.workloads import WARM_UP, WORKLOADS

FRAMEWORKS = {
    "anydiff": "with_anydiff.step_of",
    "torch": "with_torch.eager_step",
    "compile": "with_torch.compiled_step",
    "onnxruntime": "with_torch.onnxruntime_step",
}
_COMPARED = 3  # results. After the first, a loss depends on every gradient


class Measurement(NamedTuple):
    new: float
    repeated: float
    ratio: float
    warm_up: float
    results: list[Any]


def _found(path: str) -> Any:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"benchmarks.ragged.{module}"), name)


def export(onnx_file: Path) -> None:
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
    new, repeated = np.diff(ends).reshape(-1, 2).T
    return Measurement(
        new.mean(), repeated.mean(), float(np.median(new / repeated)), ends[0] - began, results[:_COMPARED]
    )
