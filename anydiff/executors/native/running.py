"""Running a request as compiled code: one plan for each range of sizes, and one call for each run."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import struct
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import actual
from anydiff.executors.compiler.memory import ALIGNMENT
from anydiff.executors.compiler.passes import Pass
from anydiff.executors.compiler.plan_cache import PlanCache
from anydiff.executors.compiler.planning import make_plan
from anydiff.executors.compiler.ranges import (
    PlansByRange,
    Ranges,
    SymbolicSizes,
    planned_for_range,
    ranges_for,
    require_fresh,
)
from anydiff.executors.compiler.reassociation import accumulate_contractions, accumulate_in_carries
from anydiff.executors.compiler.report import kernel_time, report
from anydiff.executors.compiler.stages import Backend
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tiling import tile_launches
from anydiff.executors.interpreter import NDArray
from anydiff.executors.native import assembler, library
from anydiff.executors.native.bytecode import Bytecode, Instance, helper_sources
from anydiff.executors.native.kernels import SCRATCH_BYTES
from anydiff.executors.native.library import BuildError
from anydiff.executors.native.packing import PackedWeightCache, pack_ahead
from anydiff.executors.native.probe import find_toolchain
from anydiff.executors.native.routines import routine_call
from anydiff.executors.native.toolchain import Toolchain
from anydiff.executors.native.winograd import use_winograd
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest, Interpreted
from anydiff.support.alignment import aligned_empty
from anydiff.support.collector import collector_paused
from anydiff.support.machine import require_memory, require_within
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


def _plan(request: CompileRequest, sizes: Bindings, target: Target, weight_cache: PackedWeightCache) -> p.Plan:
    passes = [
        Pass("accumulation", accumulate_in_carries),
        Pass("winograd", lambda plan: use_winograd(plan, target, request.steady_inputs, weight_cache)),
        Pass("tiling", lambda plan: tile_launches(plan, target)),
        Pass("accumulation", accumulate_contractions),
        Pass("packing", lambda plan: pack_ahead(plan, target, request.steady_inputs, weight_cache)),
    ]
    plan = make_plan(request, sizes, target, passes)
    for launch in p.all_launches(plan.launches):
        if isinstance(launch, p.Interpret) and routine_call(launch, target):
            launch.label = launch.instruction.node.op.name, ""
    return plan


class _AssembledPlan:
    """It serves a range of sizes."""

    def __init__(
        self,
        request: CompileRequest,
        sizes: SymbolicSizes,
        toolchain: Toolchain,
        declared: frozenset[int],
        weight_cache: PackedWeightCache,
        backend: Backend,
    ) -> None:
        self.backend, self.memory_limit, target = backend, request.memory_limit, toolchain.target
        plan = _plan(request, sizes, target, weight_cache)
        self.revision = request.revision if plan.preparation else None
        self.prepared_at: int | None = None
        with sizes.space.checking():
            self.results: list[Any] = [
                x.type.substitute(sizes) for x in request.program.outputs[: request.result_count]
            ]
        self.result_bytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in self.results)
        require_memory(actual(plan.arena_bytes + self.result_bytes))  # already, since tables grow with the sizes
        feeds = len(request.program.inputs) - len(request.stored)
        writer = assembler.Assembler(
            target, declared, dict(enumerate(request.stored, feeds)), feeds, request.result_count
        )
        assembly = writer.assemble(plan)
        require_fresh(sizes)
        sources = [assembler.runtime_source(), *helper_sources(), *assembly.kernels.values()]
        addresses = library.addresses(toolchain, sources + (writer.spares() if sizes else []))
        self.code = Bytecode(assembly, addresses, sizes.space, len(sizes))
        enter: Any = ctypes.PYFUNCTYPE(ctypes.c_int64)(addresses[sources[0]])  # it releases the GIL itself
        enter.argtypes = None  # it is given ctypes' parameters, since converting them slows a small call
        self.enter = enter
        self.fill_slots = struct.Struct(f"{assembler.FIRST_FREE_SLOT + feeds + request.result_count}q").pack_into
        self.slot_bytes = -(-8 * assembly.slot_count // ALIGNMENT) * ALIGNMENT
        self.private_bytes, self.threads = plan.private_bytes, target.threads
        self.arena_bytes, self.fixed_tables = plan.arena_bytes, self.code.fixed_tables.ctypes.data
        self._plan = plan  # its constants' addresses are in the code

    def sized(self, sizes: Bindings) -> _SizedPlan | None:
        instance = self.code.instance([*sizes.values()])
        return None if instance is None else _SizedPlan(self, instance, sizes)


class _SizedPlan:
    def __init__(self, plan: _AssembledPlan, instance: Instance, sizes: Bindings) -> None:
        self._plan, self._instance, self._sizes = plan, instance, sizes
        assembly, value = plan.code.assembly, instance.value
        self._results: list[Any] = [(tuple(map(value, shape)), dtype) for dtype, shape in plan.results]
        self._private, self._private_bytes = plan.slot_bytes + SCRATCH_BYTES, value(plan.private_bytes)
        self._arena = self._private + plan.threads * self._private_bytes
        self._workspace = self._arena + value(plan.arena_bytes)
        self.memory_bytes = self._workspace + value(assembly.workspace_bytes)
        require_memory(self.memory_bytes + value(plan.result_bytes) + 8 * value(assembly.tables.length))
        require_within(self.memory_bytes - self._private, plan.memory_limit)
        self._tables = plan.code.tables(instance)
        self._start, self._tables_address = _pointer(instance.start), self._tables.ctypes.data

    def run(self, feeds: Sequence[NDArray], memory: _Memory, spent: NDArray | None = None) -> list[NDArray]:
        """Each kernel's time is added to `spent`, if there is one."""
        plan, slots, address = self._plan, memory.pointer, memory.address
        results = [*starmap(np.empty, self._results)]
        # The runtime replaces each array object's address with that of its data.
        plan.fill_slots(
            memory.view,
            0,
            0,
            address + plan.slot_bytes,
            address + self._arena,
            address + self._workspace,
            plan.fixed_tables,
            self._tables_address,
            address + self._private,
            self._private_bytes,
            *map(id, feeds),
            *map(id, results),
        )
        if plan.revision is not None and plan.prepared_at != (revision := plan.revision()):
            # Other threads write the same bytes.
            plan.enter(self._start, slots, _position(plan.code.assembly.preparation), None)
            plan.prepared_at = revision
        clock = None if spent is None else _pointer(spent.ctypes.data)
        position = plan.enter(self._start, slots, _BEGINNING, clock)
        while position >= 0:
            began = time.perf_counter()
            self._attend(plan.code.assembly.launches[position], memory.view[: plan.slot_bytes].cast("q"))
            if spent is not None:
                spent[position] += time.perf_counter() - began
            following = position + int(self._instance.words[position + 1])
            position = plan.enter(self._start, slots, _position(following), clock)
        return results

    def profile(self, feeds: Sequence[NDArray], memory: _Memory) -> list[KernelTime]:
        spent = np.zeros(len(self._instance.words))
        self.run(feeds, memory, spent)
        seconds: dict[p.Launch, float] = defaultdict(float)
        for position, launch in self._plan.code.assembly.launches.items():
            seconds[launch] += float(spent[position])
        return [kernel_time(x, each, self._instance.value) for x, each in seconds.items() if not x.blocks]

    def _array(self, view: p.StridedView, slots: Any) -> NDArray:
        value, itemsize = self._instance.value, view.dtype.itemsize
        slot, offset = self._plan.code.assembly.address(view)
        first = (ctypes.c_char * itemsize).from_address(slots[slot] + value(offset))
        raw = np.frombuffer(memoryview(first), f"u{itemsize}")
        shape, strides = [*map(value, view.shape)], [value(stride) * itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(raw, shape, strides).view(view.dtype)

    def _attend(self, launch: p.Launch, slots: Any) -> None:
        """A while loop stops here too, only so that Python can raise KeyboardInterrupt."""
        if isinstance(launch, p.Check):
            least, greatest = (int(self._array(view, slots)) for view in launch.reads)
            launch = dataclasses.replace(launch, limit=self._instance.value(launch.limit))
            raise launch.error(least, greatest, self._sizes)
        if isinstance(launch, p.Interpret):
            inputs = [np.array(self._array(view, slots)) for view in launch.reads]  # a kernel may keep its input
            results = self._plan.backend.interpreter(self._sizes).run_instruction(launch.instruction, inputs)
            for view, result in zip(launch.writes, results, strict=True):
                if result.size:
                    array = self._array(view, slots)
                    array[...] = result.reshape(array.shape)


@dataclasses.dataclass
class _Unbuilt:
    """Stands in for a plan whose kernels could not be built, as on a full disk."""

    _interpreted: Interpreted
    _sizes: Bindings
    memory_bytes = 0

    def sized(self, sizes: Bindings) -> _Unbuilt:
        return _Unbuilt(self._interpreted, sizes)

    def run(self, feeds: Sequence[NDArray], memory: _Memory) -> list[NDArray]:
        return self._interpreted.run(feeds, self._sizes)

    def profile(self, feeds: Sequence[NDArray], memory: _Memory) -> list[KernelTime]:
        return self._interpreted.profile(feeds, self._sizes)


@functools.cache
def warn_of_numpy(reason: str) -> None:
    warn(f"running on NumPy, which is much slower: {reason}")


def _build(
    request: CompileRequest,
    toolchain: Toolchain,
    declared: frozenset[int],
    weight_cache: PackedWeightCache,
    backend: Backend,
    ranges: Ranges,
) -> _AssembledPlan | _Unbuilt:
    try:
        with collector_paused():
            return planned_for_range(
                ranges, lambda extents: _AssembledPlan(request, extents, toolchain, declared, weight_cache, backend)
            )
    except BuildError as error:
        if not backend.may_interpret:
            raise
        warn_of_numpy(str(error))
        return _Unbuilt(Interpreted(request), {})


class NativeExecutable:
    """A request with no graph break."""

    def __init__(self, request: CompileRequest, backend: Backend) -> None:
        self._request, self._toolchain = request, find_toolchain()
        declared = frozenset(size for shape in request.program.shapes for size in shape if isinstance(size, int))
        build = functools.partial(_build, request, self._toolchain, declared, PackedWeightCache(), backend)
        self._plans = PlanCache[Any](PlansByRange(request.program, build).sized)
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
        if self._request.memory_limit:
            self._plans.get(sizes)
        target, ranges = self._toolchain.target, ranges_for(self._request.program, sizes)
        return report(planned_for_range(ranges, lambda x: _plan(self._request, x, target, PackedWeightCache())))
