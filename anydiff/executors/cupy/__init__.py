"""The CuPy executor: plans written as CUDA, with their stored values on the device."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anydiff.executors.compiler.stages import Backend, in_stages
from anydiff.executors.cupy import device
from anydiff.executors.cupy.mirror import Mirror
from anydiff.executors.cupy.planning import counter_indices
from anydiff.executors.cupy.running import CudaExecutable
from anydiff.executors.cupy.subkernels import GpuTarget
from anydiff.executors.interpreter import NDArray
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest, Executable
from anydiff.support.errors import TooLargeError
from anydiff.support.forking import Protects, fork_safe_lock

Result = TypeVar("Result")

# Runs take turns: each request has one arena, each device one workspace for cuBLAS, and CuPy one setting for TF32.
_device_lock = fork_safe_lock(sys.modules[__name__], "_device_lock", Protects.DEVICE)


class Gpu:
    """What one graph has on the device."""

    def __init__(self) -> None:
        device.require_device()
        self.mirror = Mirror()

    def compile_request(self, request: CompileRequest, tf32: bool) -> Executable:
        return OnDevice(request, self.mirror, tf32)


@functools.cache
def backend_of(number: int, tf32: bool) -> Backend:
    """One for each device, since programs keep their compiled bodies by it."""
    properties = device.cupy().cuda.runtime.getDeviceProperties(number)
    target = GpuTarget(10 * properties["major"] + properties["minor"], properties["multiProcessorCount"], tf32)
    return Backend(functools.partial(CudaExecutable, target=target), device.cupy())


class OnDevice:
    """A request whose stored arrays are the host's. Its feeds may be on either side.

    It runs on the current device and stream, and waits for its end, so that runs on other streams cannot race it.
    """

    def __init__(self, request: CompileRequest, mirror: Mirror, tf32: bool) -> None:
        self._request, self._mirror, self._tf32, self._cp = request, mirror, tf32, device.cupy()
        self._stored, self._updated = (
            set(map(id, request.stored)),
            {id(request.stored[index]) for index in request.updated},
        )
        self._counters = [request.stored[index] for index in counter_indices(request)]
        self._built: tuple[int, Executable] | None = None

    def _inner(self) -> Executable:
        number = self._cp.cuda.runtime.getDevice()
        moves = self._mirror.move_to(number)
        if self._built is None or self._built[0] != moves:
            stored = list(map(self._mirror.on_device, self._request.stored))
            request = dataclasses.replace(self._request, stored=stored, revision=None)
            self._built = moves, in_stages(request, backend_of(number, self._tf32))
        return self._built[1]

    def _on_device(self, action: Callable[..., Result], *arguments: Any) -> Result:
        with _device_lock:
            try:
                inner = self._inner()
                self._mirror.hand_over(self._stored, self._updated)
                return action(inner, *arguments)
            except self._cp.cuda.memory.OutOfMemoryError as error:
                raise TooLargeError(f"the GPU's memory is too small for this run: {error}") from None
            finally:
                self._cp.cuda.get_current_stream().synchronize()
                self._mirror.update_host(self._counters)

    def _run(self, inner: Executable, feeds: Sequence[Any], sizes: Bindings, to_host: bool) -> list[Any]:
        if to_host and isinstance(inner, CudaExecutable):
            results, counts = inner.run_to_host(feeds, sizes)
            self._mirror.receive(self._counters, counts)
            return results
        with device.array_settings(self._tf32):
            results = inner.run(feeds, sizes)
        return [result.get() for result in results] if to_host else results  # type: ignore[attr-defined]

    def run(self, feeds: Sequence[Any], sizes: Bindings) -> list[Any]:
        return self._on_device(self._run, feeds, sizes, False)

    def run_to_host(self, feeds: Sequence[Any], sizes: Bindings) -> list[NDArray]:
        return self._on_device(self._run, feeds, sizes, True)

    def profile(self, feeds: Sequence[Any], sizes: Bindings) -> list[KernelTime]:
        def profile(inner: Executable) -> list[KernelTime]:
            with device.array_settings(self._tf32):
                return inner.profile(feeds, sizes)

        return self._on_device(profile)

    def explain(self, sizes: Bindings) -> str:
        with _device_lock:
            return self._inner().explain(sizes)
