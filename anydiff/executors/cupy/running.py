"""Running a request on the current device: one plan for each set of sizes, all in one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.memory import ALIGNMENT
from anydiff.executors.compiler.plan_cache import PlanCache
from anydiff.executors.compiler.report import kernel_time, report
from anydiff.executors.compiler.stages import Backend
from anydiff.executors.cupy.launching import Launcher
from anydiff.executors.cupy.planning import counter_indices, plan_for
from anydiff.executors.cupy.subkernels import GpuTarget, ceil_div
from anydiff.executors.interpreter import NDArray
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest
from anydiff.support import interrupts
from anydiff.support.machine import require_within

_VECTOR_BYTES = 16


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Of each array, and then of the end."""
    return np.cumsum([0, *(ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes)]).tolist()  # type: ignore[no-any-return]


class _LoadedPlan:
    """A plan with its kernels."""

    def __init__(self, request: CompileRequest, sizes: Bindings, backend: Backend, target: GpuTarget) -> None:
        self._request, self._backend, self._cp = request, backend, backend.xp
        plan, _, host_copies = planned = plan_for(request, sizes, target)
        require_within(plan.arena_bytes, request.memory_limit)
        self._launcher, fed = (
            Launcher(planned, sizes, backend, target),
            len(request.program.inputs) - len(request.stored),
        )
        self._fed = [index for index in range(fed) if ("input", index) in self._launcher.slots]
        self._keys = [
            "arena",
            *(("input", n) for n in self._fed),
            *(("output", n) for n in range(request.result_count)),
        ]
        self._results: list[Any] = [
            value.type.substitute(sizes) for value in request.program.outputs[: request.result_count]
        ]
        self.memory_bytes = plan.arena_bytes
        self._may_have_failed = False

        *starts, end = _offsets([buffer.nbytes for buffer in host_copies.values()])
        self._pinned = self._cp.cuda.alloc_pinned_memory(max(end, 1))
        pairs = list(zip(host_copies.values(), starts, strict=True))
        arrays = (np.frombuffer(self._pinned, np.uint8, b.nbytes, start).view(b.dtype) for b, start in pairs)
        self._host_copies = dict(zip(host_copies, arrays, strict=True))
        self.counters = [self._host_copies["input", fed + position] for position in counter_indices(request)]
        on_device: Sequence[Any] = request.stored
        stored = {("input", fed + position): array.data.ptr for position, array in enumerate(on_device)}
        self._launcher.bind({**stored, **{buffer: self._pinned.ptr + start for buffer, start in pairs}})

    def _readable(self, array: Any) -> Any:
        array = self._backend.plain(array)
        return array.copy() if array.data.ptr % _VECTOR_BYTES else array

    def run(self, feeds: Sequence[Any], memory: Any, to_host: bool, spent: dict[p.Launch, float] | None) -> list[Any]:
        arrays, launcher = [self._readable(feeds[index]) for index in self._fed], self._launcher
        results = [self._cp.empty(shape, dtype) for dtype, shape in self._results]
        launcher.bind(dict(zip(self._keys, (array.data.ptr for array in [memory, *arrays, *results]), strict=True)))
        if self._may_have_failed:
            launcher.clear_status()
        self._may_have_failed = True
        with interrupts.held() if self._request.updated else nullcontext():  # or half of the updates would be stored
            launcher.run(spent)
        self._cp.cuda.get_current_stream().synchronize()
        if ("status", 0) in self._host_copies:
            launcher.raise_if_failed(self._host_copies["status", 0].tolist())
        self._may_have_failed = False
        return list(map(self._on_host, range(len(results)), results)) if to_host else results

    def _on_host(self, index: int, array: Any) -> Any:
        copy = self._host_copies.get(("output", index))
        return array.get() if copy is None else copy.reshape(array.shape).copy()


class CudaExecutable:
    """A request with no graph break, whose stored arrays are on the device."""

    def __init__(self, request: CompileRequest, backend: Backend, target: GpuTarget) -> None:
        self._request, self._backend, self._target = request, backend, target
        self._plans = PlanCache(lambda sizes: _LoadedPlan(request, sizes, backend, target))
        self._memory: Any = None

    def _prepared(self, sizes: Bindings) -> _LoadedPlan:
        """The plan for these sizes, with an arena that is large enough for it."""
        plan = self._plans.get(sizes)
        if self._memory is None or self._memory.size < plan.memory_bytes:
            self._memory = None  # so that the old arena and the new are not both held
            self._memory = self._backend.xp.empty((plan.memory_bytes,), np.uint8)
        return plan

    def run(self, feeds: Sequence[Any], sizes: Bindings) -> list[Any]:
        return self._prepared(sizes).run(feeds, self._memory, False, None)

    def run_to_host(self, feeds: Sequence[Any], sizes: Bindings) -> tuple[list[NDArray], list[NDArray]]:
        """The results, and the new values of the request's counters."""
        plan = self._prepared(sizes)
        return plan.run(feeds, self._memory, True, None), plan.counters

    def profile(self, feeds: Sequence[Any], sizes: Bindings) -> list[KernelTime]:
        spent: dict[p.Launch, float] = defaultdict(float)
        self._prepared(sizes).run(feeds, self._memory, False, spent)
        return [kernel_time(launch, seconds) for launch, seconds in spent.items()]

    def explain(self, sizes: Bindings) -> str:
        plan = plan_for(self._request, sizes, self._target).plan
        require_within(plan.arena_bytes, self._request.memory_limit)
        return report(plan)
