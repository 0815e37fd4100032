"""Running a job on device arrays: one plan and one module for each set of sizes.

Launches are queued without waiting. The host waits only to read a loop's or a branch's flag, before an array
kernel, and at the end of a plan that has checks.
"""

from __future__ import annotations

import functools
import hashlib
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anydiff._profiling import KernelTime
from anydiff.executors.cupy import kernel_code
from anydiff.executors.cupy.device import cupy
from anydiff.executors.cupy.kernel_code import NAME, STATUS, WORKSPACE, Call
from anydiff.executors.cupy.products import with_dense_products
from anydiff.executors.expressions import functions
from anydiff.executors.jobs import Job
from anydiff.executors.planner import make_plan
from anydiff.executors.planner import plan as p
from anydiff.executors.planner.report import kernel_time, report
from anydiff.executors.program import Bindings
from anydiff.executors.stages import Backend
from anydiff.ir.errors import DeviceError

_MOST_PLANS = 32
_WARP_BYTES = 128
# A value that two kernels compute must have the same bits in both, or `x == max(x)` could be false everywhere.
OPTIONS = ("--fmad=false", "--disable-warnings")


@functools.cache
def prelude() -> str:
    return Path(__file__).with_name("prelude.cuh").read_text() + functions()


def _name(source: str) -> str:
    return "ad_" + hashlib.sha256(source.encode()).hexdigest()[:24]


def _plan(job: Job, sizes: Bindings) -> p.Plan:
    def rewrite(plan: p.Plan) -> None:
        plan.launches = with_dense_products(plan.launches)

    return make_plan(job, sizes, _WARP_BYTES, rewrite)


class _Specialized:
    """A plan with its kernels. `bases` is where its buffers begin during a run."""

    def __init__(self, job: Job, sizes: Bindings, backend: Backend) -> None:
        self.plan, self._sizes, self._backend, self._cp = _plan(job, sizes), sizes, backend, cupy()
        self._results: list[Any] = [v.type.substitute(sizes) for v in job.program.outputs[: job.result_count]]
        launches = list(p.all_launches(self.plan.launches))
        self._checks = [launch for launch in launches if isinstance(launch, p.Check)]
        self._calls = {launch: self._calls_for(launch) for launch in launches}
        calls = [call for own in self._calls.values() for call in own]
        self.memory_bytes = self.plan.arena_bytes + max((call.workspace_bytes for call in calls), default=0)
        self._functions = self._compile(list(dict.fromkeys(call.source for call in calls)))
        buffers = {place.buffer.storage for launch in launches for place in launch.reads}
        self._constants = {b: self._cp.asarray(b.array) for b in buffers if b.kind == "constant"}
        self._status = self._cp.zeros((3,), np.int64)
        self._bases: dict[Any, Any] = {buffer: array.data for buffer, array in self._constants.items()}
        self._bases[STATUS] = self._status.data
        self._spent: dict[p.Launch, float] | None = None

    def _calls_for(self, launch: p.Launch) -> list[Call]:
        if isinstance(launch, p.Sweep):
            return kernel_code.sweep_calls(launch)
        if isinstance(launch, p.Accumulation):
            return [kernel_code.accumulation_call(launch)]
        return [kernel_code.check_call(launch, self._checks.index(launch) + 1)] if isinstance(launch, p.Check) else []

    def _compile(self, sources: list[str]) -> dict[str, Any]:
        code = prelude() + "".join(source.replace(NAME, _name(source)) for source in sorted(sources))
        try:
            module = self._cp.RawModule(code=code, options=OPTIONS)
            return {source: module.get_function(_name(source)) for source in sources}
        except (self._cp.cuda.compiler.CompileException, RuntimeError, OSError) as error:
            raise DeviceError(
                f"NVRTC cannot build the kernels; the extras `cuda12` and `cuda13` have it: {error}"
            ) from None

    def run(self, inputs: Sequence[Any], memory: Any, spent: dict[p.Launch, float] | None) -> list[Any]:
        results = [self._cp.empty(shape, dtype) for dtype, shape in self._results]
        self._bases |= {("input", n): array.data for n, array in enumerate(inputs)}
        self._bases |= {("output", n): array.data for n, array in enumerate(results)}
        self._bases |= {"arena": memory.data, WORKSPACE: memory.data + self.plan.arena_bytes}
        self._spent, fixed = spent, (*self._constants, STATUS)
        try:
            if self._checks:
                self._status.fill(0)
            self._block(self.plan.launches)
            self._raise_if_failed()
        finally:  # a pointer keeps its memory alive
            self._bases = {key: self._bases[key] for key in fixed}
        return results

    def _address(self, place: p.Strided | str) -> tuple[Any, int]:
        """A pointer, and a number of bytes from there."""
        if isinstance(place, str):
            return self._bases[place], 0
        buffer, offset = place.buffer.home, place.offset * place.dtype.itemsize
        if buffer.kind == "arena":
            return self._bases["arena"], buffer.offset + offset
        return self._bases[(buffer.kind, buffer.index) if buffer.kind in ("input", "output") else buffer], offset

    def _array(self, place: p.Strided) -> Any:
        """CuPy checks that a new array lies within its memory, counting strides as positive. So it is flipped after."""
        lowest = place.offset + sum(s * (n - 1) for n, s in zip(place.shape, place.strides, strict=True) if s < 0)
        base, offset = self._address(place._replace(offset=lowest))
        strides = tuple(abs(stride) * place.dtype.itemsize for stride in place.strides)
        array = self._cp.ndarray(place.shape, place.dtype, base + offset, strides)
        return (
            array
            if lowest == place.offset
            else array[tuple(slice(None, None, -1 if s < 0 else 1) for s in place.strides)]
        )

    def _raise_if_failed(self) -> None:
        number, least, greatest = map(int, self._status.get()) if self._checks else (0, 0, 0)
        if number:
            raise self._checks[number - 1].error(least, greatest, self._sizes)

    def _holds(self, flag: p.Strided) -> bool:
        self._raise_if_failed()
        return bool(self._array(flag.select([])).get())

    def _block(self, launches: Sequence[p.Launch]) -> None:
        for launch in launches:
            if isinstance(launch, p.Loop):
                self._loop(launch)
            elif isinstance(launch, p.Branch):
                self._block(launch.choices[0 if self._holds(launch.reads[0]) else 1])
            elif self._spent is None:
                self._launch(launch)
            else:
                self._timed(launch, self._spent)

    def _timed(self, launch: p.Launch, spent: dict[p.Launch, float]) -> None:
        self._cp.cuda.runtime.deviceSynchronize()
        began = time.perf_counter()
        self._launch(launch)
        self._cp.cuda.runtime.deviceSynchronize()
        spent[launch] += time.perf_counter() - began

    def _launch(self, launch: p.Launch) -> None:
        for call in self._calls[launch]:
            addresses = (np.int64(base.ptr + offset) for base, offset in map(self._address, call.pointers))
            self._functions[call.source]((call.blocks,), (call.threads,), (*addresses, *map(np.int64, call.numbers)))
        if isinstance(launch, p.Contraction):
            first = [0] * (launch.extent(launch.batch) > 1)
            (a, b), (c,) = launch.reads, launch.writes
            left, right, result = (
                self._array(x.select(first + dims)) for x, dims in ((a, [1, 3]), (b, [3, 2]), (c, [1, 2]))
            )
            self._cp.matmul(left, right, out=result)
        elif isinstance(launch, p.Interpret):
            self._raise_if_failed()
            inputs = [self._copy_of(place) for place in launch.reads]  # a kernel may keep its input
            results = self._backend.interpreter(self._sizes).run_step(launch.step, inputs)
            for place, result in zip(launch.writes, results, strict=True):
                if result.size:
                    self._array(place)[...] = result.reshape(place.shape)

    def _copy_of(self, place: p.Strided) -> Any:
        return self._cp.empty(place.shape, place.dtype) if 0 in place.shape else self._array(place).copy()

    def _loop(self, loop: p.Loop) -> None:
        trip = 0
        while trip < loop.trips if loop.flag is None else self._goes_on(loop.test, loop.flag):
            for buffer, offset, stride in loop.windows:
                assert buffer.parent is not None
                base, moved = self._address(p.Strided(buffer.parent, offset + trip * stride, (), ()))
                self._bases[buffer] = base + moved
            self._block(loop.body)
            trip += 1

    def _goes_on(self, test: Sequence[p.Launch], flag: p.Strided) -> bool:
        self._block(test)
        return self._holds(flag)


class Compiled:
    """A job none of whose shapes depend on data. Its stored arrays, feeds and results are all on the device."""

    def __init__(self, job: Job, backend: Backend) -> None:
        self._job, self._backend = job, backend
        self._plans: OrderedDict[Any, _Specialized] = OrderedDict()
        self._memory: Any = None

    def _run(self, feeds: Sequence[Any], sizes: Bindings, spent: dict[p.Launch, float] | None) -> list[Any]:
        key = frozenset(sizes.items())
        specialized = self._plans[key] = self._plans.get(key) or _Specialized(self._job, sizes, self._backend)
        self._plans.move_to_end(key)
        if len(self._plans) > _MOST_PLANS:
            self._plans.popitem(last=False)
        if self._memory is None or self._memory.size < specialized.memory_bytes:
            self._memory = None  # so that the old arena and the new are not both held
            self._memory = cupy().empty((specialized.memory_bytes,), np.uint8)
        return specialized.run([*feeds, *self._job.stored], self._memory, spent)

    def run(self, feeds: Sequence[Any], sizes: Bindings) -> list[Any]:
        return self._run(feeds, sizes, None)

    def profile(self, feeds: Sequence[Any], sizes: Bindings) -> list[KernelTime]:
        spent: dict[p.Launch, float] = defaultdict(float)
        self._run(feeds, sizes, spent)
        return [kernel_time(launch, seconds) for launch, seconds in spent.items()]

    def explain(self, sizes: Bindings) -> str:
        return report(_plan(self._job, sizes))
