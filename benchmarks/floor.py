"""What bounds a step's time from below: its arithmetic, and the rate at which this CPU can do that."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def peak_flops() -> float:
    """In float32. A vector holds half as many float64s."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.c"), Path(folder, "peak")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-ffp-contract=fast", "-pthread", source, "-o", program], check=True
        )
        return float(subprocess.check_output([program, str(cores)]))


def step_flops(model: str, sizes: dict[str, int]) -> int:
    """Counted in another process, so that PyTorch's threads are gone before anything is timed."""
    command = [sys.executable, "-m", "benchmarks.flops", model, json.dumps(sizes)]
    return int(subprocess.check_output(command, cwd=Path(__file__).parent.parent))
