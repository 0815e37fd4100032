"""Running a request as compiled code: one plan for each set of sizes, and one call for each run."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import time
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.collector import collector_paused
from anydiff.executors.compiler.memory import ALIGNMENT
from anydiff.executors.compiler.plan_cache import PlanCache
from anydiff.executors.compiler.planning import make_plan
from anydiff.executors.compiler.reassociation import accumulated
from anydiff.executors.compiler.report import kernel_time, report
from anydiff.executors.compiler.stages import Backend
from anydiff.executors.compiler.tiling import tile_launches
from anydiff.executors.interpreter import NDArray
from anydiff.executors.native import assembler
from anydiff.executors.native.kernels import PACKING_BYTES
from anydiff.executors.native.library import BuildError
from anydiff.executors.native.packing import PackedWeightCache, pack_ahead
from anydiff.executors.native.probe import find_toolchain
from anydiff.executors.native.toolchain import CpuTarget, Toolchain
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings, Program
from anydiff.executors.requests import CompileRequest, Interpreted
from anydiff.support.alignment import aligned_empty
from anydiff.support.machine import require_memory
from anydiff.support.source import warn

_pointer, _position = ctypes.c_void_p.from_param, ctypes.c_int64.from_param
_BEGINNING = _position(0)


class _Memory:
    """What one run needs to itself. Plans share these, so memory follows the largest and not their sum."""

    def __init__(self, size: int) -> None:
        self.size = size
        array = aligned_empty((size,), np.dtype(np.uint8))
        self.address, self.view = array.ctypes.data, array.data
        self.pointer = _pointer(self.address)


def _plan(request: CompileRequest, sizes: Bindings, target: CpuTarget, weight_cache: PackedWeightCache) -> p.Plan:
    def rewrite(plan: p.Plan) -> None:
        plan.launches = accumulated(tile_launches(plan.launches, target.threads))
        pack_ahead(plan, target, request.steady_inputs, weight_cache)

    return make_plan(request, sizes, target.vector_bytes, rewrite)


class _AssembledPlan:
    def __init__(
        self,
        request: CompileRequest,
        sizes: Bindings,
        toolchain: Toolchain,
        declared: frozenset[int],
        weight_cache: PackedWeightCache,
        backend: Backend,
    ) -> None:
        self._backend, target = backend, CpuTarget.of(toolchain)
        self.plan = _plan(request, sizes, target, weight_cache)
        self._sizes, self._revision = sizes, request.revision if self.plan.preparation else None
        self._prepared_at: int | None = None
        types = (output.type.substitute(sizes) for output in request.program.outputs[: request.result_count])
        self._results: list[Any] = [(shape, dtype) for dtype, shape in types]
        result_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._results)
        require_memory(self.plan.arena_bytes + result_bytes)  # already, since the code's tables grow with the sizes
        feeds = len(request.program.inputs) - len(request.stored)
        writer = assembler.Assembler(
            target, declared, dict(enumerate(request.stored, feeds)), feeds, request.result_count
        )
        self._code = writer.assemble(self.plan, toolchain, may_be_resized=bool(sizes))
        self._start = _pointer(self._code.words.ctypes.data)
        self._fill_slots = struct.Struct(f"{assembler.FIRST_FREE_SLOT + feeds + request.result_count}q").pack_into
        self._slot_bytes = -(-8 * self._code.slot_count // ALIGNMENT) * ALIGNMENT
        private = (launch.private_bytes for launch in self.plan.launches if isinstance(launch, p.TileLoop))
        self._scratch_bytes = PACKING_BYTES + max(private, default=0)
        self.memory_bytes = self._slot_bytes + self._scratch_bytes + self.plan.arena_bytes + self._code.workspace_bytes
        require_memory(self.memory_bytes + result_bytes)

    def run(self, feeds: Sequence[NDArray], memory: _Memory, spent: NDArray | None = None) -> list[NDArray]:
        """Each kernel's time is added to `spent`, if there is one."""
        code, slots = self._code, memory.pointer
        results = [*starmap(np.empty, self._results)]
        scratch = memory.address + self._slot_bytes
        arena = scratch + self._scratch_bytes
        # The runtime replaces each array object's address with that of its data.
        self._fill_slots(
            memory.view, 0, 0, scratch, arena, arena + self.plan.arena_bytes, *map(id, feeds), *map(id, results)
        )
        if self._revision is not None and self._prepared_at != (revision := self._revision()):
            code.run(self._start, slots, _position(code.preparation), None)  # other threads write the same bytes
            self._prepared_at = revision
        clock = None if spent is None else _pointer(spent.ctypes.data)
        position = code.run(self._start, slots, _BEGINNING, clock)
        while position >= 0:
            began = time.perf_counter()
            self._attend(code.launches[position], memory.view[: self._slot_bytes].cast("q"))
            if spent is not None:
                spent[position] += time.perf_counter() - began
            position = code.run(self._start, slots, _position(position + int(code.words[position + 1])), clock)
        return results

    def profile(self, feeds: Sequence[NDArray], memory: _Memory) -> list[KernelTime]:
        spent = np.zeros(len(self._code.words))
        self.run(feeds, memory, spent)
        kernels = ((at, launch) for at, launch in self._code.launches.items() if not launch.blocks)
        return [kernel_time(launch, float(spent[position])) for position, launch in kernels]

    def _array(self, view: p.StridedView, slots: Any) -> NDArray:
        slot, offset = self._code.address(view)
        first = (ctypes.c_char * view.dtype.itemsize).from_address(slots[slot] + offset)
        raw = np.frombuffer(memoryview(first), f"u{view.dtype.itemsize}")
        strides = [stride * view.dtype.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(raw, view.shape, strides).view(view.dtype)

    def _attend(self, launch: p.Launch, slots: Any) -> None:
        """A while loop stops here too, only so that Python can raise KeyboardInterrupt."""
        if isinstance(launch, p.Check):
            least, greatest = (int(self._array(view, slots)) for view in launch.reads)
            raise launch.error(least, greatest, self._sizes)
        if isinstance(launch, p.Interpret):
            inputs = [np.array(self._array(view, slots)) for view in launch.reads]  # a kernel may keep its input
            results = self._backend.interpreter(self._sizes).run_instruction(launch.instruction, inputs)
            for view, result in zip(launch.writes, results, strict=True):
                if result.size:
                    self._array(view, slots)[...] = result.reshape(view.shape)


class _Unbuilt:
    """Stands in for a plan whose kernels could not be built, as on a full disk."""

    memory_bytes = 0

    def __init__(self, request: CompileRequest, sizes: Bindings) -> None:
        self._interpreted, self._sizes = Interpreted(request), sizes

    def run(self, feeds: Sequence[NDArray], memory: _Memory) -> list[NDArray]:
        return self._interpreted.run(feeds, self._sizes)

    def profile(self, feeds: Sequence[NDArray], memory: _Memory) -> list[KernelTime]:
        return self._interpreted.profile(feeds, self._sizes)


@functools.cache
def warn_of_numpy(reason: str) -> None:
    warn(f"running on NumPy, which is much slower: {reason}")


def _declared_sizes(program: Program) -> Iterator[int]:
    for instruction in program.instructions:
        yield from (
            size
            for value in instruction.inputs + instruction.outputs
            for size in value.type.shape
            if isinstance(size, int)
        )
        for body in instruction.bodies:
            yield from _declared_sizes(body)


def _build(
    request: CompileRequest,
    toolchain: Toolchain,
    declared: frozenset[int],
    weight_cache: PackedWeightCache,
    backend: Backend,
    sizes: Bindings,
) -> _AssembledPlan | _Unbuilt:
    try:
        with collector_paused():
            return _AssembledPlan(request, sizes, toolchain, declared, weight_cache, backend)
    except BuildError as error:
        if not backend.may_interpret:
            raise
        warn_of_numpy(str(error))
        return _Unbuilt(request, sizes)


class NativeExecutable:
    """A request with no graph break."""

    def __init__(self, request: CompileRequest, backend: Backend) -> None:
        self._request, self._toolchain = request, find_toolchain()
        declared = frozenset(_declared_sizes(request.program))
        self._plans = PlanCache(
            functools.partial(_build, request, self._toolchain, declared, PackedWeightCache(), backend)
        )
        self._idle: list[_Memory] = []

    def run(self, feeds: Sequence[NDArray], sizes: Bindings, profiling: bool = False) -> Any:
        plan = self._plans.get(sizes)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = _Memory(0)
        if memory.size < plan.memory_bytes:
            del memory  # so that the old and the new are not both held
            memory = _Memory(plan.memory_bytes)
        try:
            return plan.profile(feeds, memory) if profiling else plan.run(feeds, memory)
        finally:
            self._idle.append(memory)

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        return list(self.run(feeds, sizes, profiling=True))

    def explain(self, sizes: Bindings) -> str:
        return report(_plan(self._request, sizes, CpuTarget.of(self._toolchain), PackedWeightCache()))
