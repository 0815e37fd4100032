"""The CuPy executor: plans written as CUDA, with their products on cuBLAS and their stored values on the device."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anydiff._profiling import KernelTime
from anydiff.executors.cupy import device
from anydiff.executors.cupy.mirror import Mirror
from anydiff.executors.cupy.running import Compiled
from anydiff.executors.jobs import Executable, Job
from anydiff.executors.program import Bindings
from anydiff.executors.stages import Backend, in_stages
from anydiff.ir import dtypes


class Gpu:
    """What one graph has on the device."""

    def __init__(self) -> None:
        device.require_device()
        self.mirror = Mirror()
        self.backend = Backend(Compiled, device.cupy())

    def compile_job(self, job: Job, tf32: bool) -> Executable:
        return OnDevice(job, self, tf32)


class OnDevice:
    """A job whose stored arrays are the host's. Its feeds may be on either side, and its results are on the device."""

    def __init__(self, job: Job, gpu: Gpu, tf32: bool) -> None:
        self._mirror, self._backend, self._tf32, self._stored = gpu.mirror, gpu.backend, tf32, job.stored
        self._updated = [job.stored[place] for place in job.updated]
        # The host reads a step's counter to make its next random key.
        self._counters = [array for array in self._updated if not array.shape and array.dtype == dtypes.int64]
        with device.in_use(tf32):
            self._inner = in_stages(Job(job.program, list(map(gpu.mirror.twin, job.stored)), job.updated), gpu.backend)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with device.in_use(self._tf32):
            self._mirror.update_device(self._stored)
            self._mirror.mark(self._updated, "device")
            try:
                yield
            finally:
                self._mirror.update_host(self._counters)

    def run(self, feeds: Sequence[Any], sizes: Bindings) -> list[Any]:
        with _whole(bool(self._updated)), self._running():
            return self._inner.run(list(map(self._backend.plain, feeds)), sizes)

    def profile(self, feeds: Sequence[Any], sizes: Bindings) -> list[KernelTime]:
        with self._running():
            return self._inner.profile(list(map(self._backend.plain, feeds)), sizes)

    def explain(self, sizes: Bindings) -> str:
        return self._inner.explain(sizes)


@contextmanager
def _whole(stores: bool) -> Iterator[None]:
    """Hold a first Ctrl-C until the step's launches are all queued. A second ends a loop that never would."""
    is_main = threading.current_thread() is threading.main_thread()
    if not stores or not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def hold(*details: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, signal.default_int_handler) is not hold:
            raise KeyboardInterrupt
