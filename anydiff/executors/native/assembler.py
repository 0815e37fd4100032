"""A plan as bytecode for `runtime.c`: a header, and then commands, each an opcode, a length and arguments."""

from __future__ import annotations

import ctypes
import enum
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import Extent, Number, maximum, minimum, typical
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.bytecode import Assembly
from anydiff.executors.native.contraction_code import Packing, contraction_call, spare_microkernels
from anydiff.executors.native.cumulative import cumulative_call
from anydiff.executors.native.fused_loop_calls import fused_loop_call, spare_fused_loops
from anydiff.executors.native.kernels import (
    MAX_POINTERS,
    SCRATCH_BYTES,
    KernelCall,
    Source,
    Table,
    Workspace,
    from_file,
    threads_for,
    threads_header,
)
from anydiff.executors.native.matrix_vector import matrix_vector_call
from anydiff.executors.native.prefetching import Prefetch, plan_prefetches
from anydiff.executors.native.routines import routine_call
from anydiff.executors.native.tables import Tables
from anydiff.executors.native.winograd import FilterTransform, Winograd
from anydiff.executors.native.winograd_code import filter_transform_call, winograd_call
from anydiff.support.machine import MAX_THREADS

# An address is a slot and an offset. Slots for the feeds, the results and the loops follow these.
# That after PRIVATE_SLOT holds the distance from one thread's private memory to the next's.
ZERO_SLOT, SCRATCH_SLOT, ARENA_SLOT, WORKSPACE_SLOT, FIXED_TABLES_SLOT, TABLES_SLOT, PRIVATE_SLOT = range(7)
FIRST_FREE_SLOT = PRIVATE_SLOT + 2
# For the `Header` of runtime.c. They are passed by address, so building it needs no Python headers or library.
_PYTHON_FUNCTIONS = ("PyObject_GetBuffer", "PyBuffer_Release", "PyEval_SaveThread", "PyEval_RestoreThread")


class Opcode(enum.IntEnum):
    END = 0
    CALL = 1
    CHECK = 2
    SET = 3
    JUMP_IF_ZERO = 4
    JUMP_IF_FALSE = 5
    WHILE = 6
    HOST = 7
    TILES = 8
    TRY = 9


@functools.cache
def runtime_source() -> Source:
    macros = {opcode.name: opcode.value for opcode in Opcode}
    macros |= {"SCRATCH_SLOT": SCRATCH_SLOT, "PRIVATE_SLOT": PRIVATE_SLOT, "SCRATCH_BYTES": SCRATCH_BYTES}
    macros |= {"MAX_POINTERS": MAX_POINTERS, "MAX_THREADS": MAX_THREADS}
    return from_file("runtime.c", macros)._replace(needs=(threads_header(),))


class Assembler:
    def __init__(
        self, target: Target, declared: Container[int], stored: Mapping[int, Any], feeds: int, results: int
    ) -> None:
        self._target, self._declared, self._stored, self._feeds = target, declared, stored, feeds
        self._slot_count = FIRST_FREE_SLOT + feeds + results
        self._words: list[Number] = []
        self._kernels: dict[int, Source] = {}  # by the position of the word for its address
        self._launches: dict[int, p.Launch] = {}
        self._windows: dict[p.Buffer, int] = {}
        self._tables = {FIXED_TABLES_SLOT: Tables(), TABLES_SLOT: Tables()}
        self._prefetches: dict[p.Launch, list[Prefetch]] = {}
        self._workspace_bytes = 0

    def assemble(self, plan: p.Plan) -> Assembly:
        functions = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _PYTHON_FUNCTIONS)
        self._words += [FIRST_FREE_SLOT, self._slot_count, *functions]
        self._block(plan.launches)
        preparation = self._command(Opcode.END)
        launches = dict(self._launches)
        self._block(plan.preparation)
        self._command(Opcode.END)
        return Assembly(
            self._words,
            self._kernels,
            preparation,
            self._slot_count,
            self._workspace_bytes,
            launches,
            self._address,
            *self._tables.values(),
        )

    def spares(self) -> list[Source]:
        """Kernels that other ranges of size may need. They are compiled with the rest, since
        starting the compiler again costs more than they do."""
        contractions = (launch for launch in self._launches.values() if isinstance(launch, p.ContractionLaunch))
        dtypes = dict.fromkeys(contraction.writes[0].dtype for contraction in contractions)
        return [
            x
            for dtype in dtypes
            for spare in (spare_microkernels, spare_fused_loops)
            for x in spare(dtype, self._target)
        ]

    def _address(self, view: p.StridedView | Workspace | Table) -> tuple[int, Number]:
        if isinstance(view, Workspace):
            return WORKSPACE_SLOT, view.offset
        if isinstance(view, Table):
            slot = TABLES_SLOT if Extent in map(type, view.shape + view.strides) else FIXED_TABLES_SLOT
            return slot, 8 * self._tables[slot].start(view)
        buffer, offset = view.buffer.home, view.offset * view.dtype.itemsize
        if buffer.kind == "arena":
            return ARENA_SLOT, buffer.offset + offset
        if buffer.kind == "private":
            return PRIVATE_SLOT, buffer.offset + offset
        if buffer.kind == "iota":
            return ZERO_SLOT, offset
        if buffer.kind == "window":
            return self._windows[buffer], offset
        if buffer.kind == "constant" or (buffer.kind == "input" and buffer.index in self._stored):
            return ZERO_SLOT, (
                buffer.array if buffer.kind == "constant" else self._stored[buffer.index]
            ).ctypes.data + offset
        return FIRST_FREE_SLOT + buffer.index + self._feeds * (buffer.kind == "output"), offset

    def _command(self, opcode: Opcode, *arguments: int) -> int:
        """Returns the position of its first argument."""
        self._words += [opcode, len(arguments) + 2, *arguments]
        return len(self._words) - len(arguments)

    def _new_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1

    def _block(self, launches: Sequence[p.Launch]) -> None:
        for launch in launches:
            if not launch.blocks:
                self._launches[len(self._words)] = launch
            if isinstance(launch, p.FusedLoop):
                self._call(
                    matrix_vector_call(launch, self._target) or fused_loop_call(launch, self._declared, self._target)
                )
            elif isinstance(launch, p.ContractionLaunch | Packing):
                self._call(contraction_call(launch, self._target, self._prefetches.get(launch, ())))
            elif isinstance(launch, FilterTransform):
                self._call(filter_transform_call(launch, self._target))
            elif isinstance(launch, Winograd):
                self._call(winograd_call(launch, self._target), Opcode.TRY)
                self._launches[len(self._words)] = launch
                self._call(contraction_call(launch.contraction, self._target, ()))
            elif isinstance(launch, p.CumulativeLaunch):
                self._call(cumulative_call(launch))
            elif isinstance(launch, p.Loop):
                self._loop(launch)
            elif isinstance(launch, p.TileLoop):
                self._tile_loop(launch)
            elif isinstance(launch, p.Branch):
                self._branch(launch)
            elif isinstance(launch, p.Check):
                least, greatest = map(self._address, launch.reads)
                self._command(Opcode.CHECK, *least, *greatest, -launch.limit * launch.wrap, launch.limit)
            else:
                assert isinstance(launch, p.Interpret)
                if call := routine_call(launch, self._target):
                    self._call(call, Opcode.TRY)
                    self._launches[len(self._words)] = launch
                self._command(Opcode.HOST)

    def _call(self, call: KernelCall, opcode: Opcode = Opcode.CALL) -> None:
        assert len(call.pointers) <= MAX_POINTERS
        self._workspace_bytes = maximum(self._workspace_bytes, call.workspace_bytes)
        threads = minimum(threads_for(call.work, self._target.threads), call.tasks)
        addresses = [word for pointer in call.pointers for word in self._address(pointer)]
        header = [0, call.tasks, threads, call.workspace_bytes != 0, len(call.pointers), *addresses]
        start = self._command(opcode, *header, *[0] * len(call.callees), *call.sizes)
        self._kernels[start] = call.source
        self._kernels.update(enumerate(call.callees, start + len(header)))

    def _land(self, jump: int) -> None:
        self._words[jump] = len(self._words)

    def _loop(self, loop: p.Loop) -> None:
        remaining = self._new_slot()
        self._command(Opcode.SET, remaining, ZERO_SLOT, loop.trips)
        for buffer, offset, _ in loop.windows:
            assert buffer.parent is not None
            self._windows[buffer] = self._new_slot()
            self._command(
                Opcode.SET, self._windows[buffer], *self._address(p.StridedView(buffer.parent, offset, (), ()))
            )
        start = len(self._words)
        if loop.flag is None:
            leave = self._command(Opcode.JUMP_IF_ZERO, 0, remaining)
        else:
            self._launches[start] = loop
            self._command(Opcode.WHILE)
            self._block(loop.test)
            leave = self._command(Opcode.JUMP_IF_FALSE, 0, *self._address(loop.flag))
        self._block(loop.body)
        for buffer, _, stride in loop.windows:
            self._command(Opcode.SET, self._windows[buffer], self._windows[buffer], stride * buffer.dtype.itemsize)
        self._command(Opcode.SET, remaining, remaining, -1)
        self._command(Opcode.JUMP_IF_ZERO, start, ZERO_SLOT)
        self._land(leave)

    def _tile_loop(self, tile_loop: p.TileLoop) -> None:
        outer, first_slot, windows = self._target, self._slot_count, list[int]()
        periods = [math.prod(axis.tiles for axis in tile_loop.axes[n + 1 :]) for n in range(len(tile_loop.axes))]
        runs = p.TileAxis(tile_loop.runs, tile_loop.run_windows)
        for (tiles, own), inner_tiles in zip([*tile_loop.axes, runs], [*periods, tile_loop.run], strict=True):
            for buffer, offset, stride in own:
                assert buffer.parent is not None
                self._windows[buffer] = self._new_slot()
                start = self._address(p.StridedView(buffer.parent, offset, (), ()))
                windows += [*start, stride * buffer.dtype.itemsize, inner_tiles, tiles]
        # With too few tiles for the threads, they share out each launch instead, but not a loop's short ones.
        has_loop = any(launch.blocks for launch in tile_loop.body)
        is_shared = 2 * typical(runs.tiles) > outer.threads or has_loop
        threads = minimum(outer.threads, runs.tiles) if is_shared else 1
        at = self._command(Opcode.TILES, 0, 0, 0, tile_loop.count, threads, first_slot, tile_loop.run, *windows)
        self._target = outer._replace(threads=1) if is_shared else outer
        self._prefetches = plan_prefetches(tile_loop)
        self._block(tile_loop.body)
        self._words[at + 1] = self._command(Opcode.END) if tile_loop.last else at + 7 + len(windows)
        self._block(tile_loop.last)
        self._command(Opcode.END)
        self._land(at)
        self._target, self._words[at + 2] = outer, self._slot_count

    def _branch(self, branch: p.Branch) -> None:
        to_else = self._command(Opcode.JUMP_IF_FALSE, 0, *self._address(branch.reads[0]))
        self._block(branch.choices[0])
        to_end = self._command(Opcode.JUMP_IF_ZERO, 0, ZERO_SLOT)
        self._land(to_else)
        self._block(branch.choices[1])
        self._land(to_end)
