"""Kernels for matrix products and convolutions: their sources and their calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.extents import Number, least, most, typical
from anydiff.executors.compiler.plan import Buffer, ContractionLaunch, Launch, StridedView, dense
from anydiff.executors.compiler.target import LINE_BYTES, Target
from anydiff.executors.native.blocking import (
    BLOCK_ROWS,
    MAX_BLOCK_BYTES,
    MAX_DEPTH_PACKED,
    MAX_VECTORS,
    Microtile,
    blocks_of,
    inner_parts_of,
    is_contiguous,
    is_interleaved,
    microtile_rows,
    microtile_widths,
    panel_width,
    shares_of,
    step_in_place,
    width_by_table,
)
from anydiff.executors.native.kernels import (
    SCRATCH_BYTES,
    KernelCall,
    Source,
    Table,
    Workspace,
    table_of,
    vector_kernel,
    zips,
)
from anydiff.executors.native.prefetching import MAX_PREFETCHES, Prefetch
from anydiff.ir.dtypes import DType

_MAX_LISTED = 16_384
_MIN_SKIPPED = 8192  # multiply-adds for a row of zeros, or looking for those would slow the rest
_MIN_BYTES_AHEAD = 1 << 18  # of a packed B, from which it is unlikely to be in the cache
FEW_ROWS = 128  # up to here, fetching B from memory takes much of a contraction's time


@dataclass(eq=False)
class Packing(Launch):
    """Writes the second operand of `contraction` as panels."""

    contraction: ContractionLaunch


@dataclass(eq=False)
class PackedContraction(ContractionLaunch):
    """Its second read is the result of a `Packing`, and has strides along the batch alone."""


@dataclass(eq=False)
class UnpackedContraction(ContractionLaunch):
    """There was no room to keep its weights packed. That depends on earlier calls, so it rounds as if there were."""


@functools.cache
def _driver(type_: str, lanes: int) -> Source:
    macros = zips(lanes) | {"BLOCK_ROWS": BLOCK_ROWS, "MAX_VECTORS": MAX_VECTORS, "MAX_PREFETCHES": MAX_PREFETCHES}
    macros |= {"PACKED_DEPTH": MAX_DEPTH_PACKED, "MAX_BLOCK_BYTES": MAX_BLOCK_BYTES}
    macros |= {"SCRATCH_BYTES": SCRATCH_BYTES, "MAX_LISTED": _MAX_LISTED}
    return vector_kernel("zero_rows.h contraction.h", type_, lanes, contracts=True, **macros)


@functools.cache
def microkernel(type_: str, lanes: int, registers: int, vectors: int, by_table: bool = False) -> Source:
    return vector_kernel(
        "microkernel.h",
        type_,
        lanes,
        contracts=True,
        ROWS=microtile_rows(vectors, registers),
        VECTORS=vectors,
        B_BY_TABLE=int(by_table),
    )


def microkernels_for(columns: Number, width: int, dtype: DType, target: Target, by_table: bool = False) -> list[Source]:
    """One for each number of vectors that a panel may have. The last panel may be narrower."""
    lanes = target.lanes(dtype.itemsize)
    last = (columns - 1) % width // lanes + 1
    possible = (v if least(last) <= v <= most(last) else width // lanes for v in range(1, MAX_VECTORS + 1))
    return [microkernel(stored_type(dtype), lanes, target.registers, v, by_table) for v in possible]


def spare_microkernels(dtype: DType, target: Target) -> list[Source]:
    """Those of every width, which any other size may need."""
    lanes = target.lanes(dtype.itemsize)
    return [
        microkernel(stored_type(dtype), lanes, target.registers, vectors)
        for vectors in microtile_widths(target.registers)
    ]


def contraction_call(given: ContractionLaunch | Packing, target: Target, prefetches: Sequence[Prefetch]) -> KernelCall:
    launch = given.contraction if isinstance(given, Packing) else given
    (a, b), (c,) = launch.reads, given.writes
    batch, rows, columns, inner = launch.batch, launch.rows, launch.columns, launch.inner
    batches, m, n, k = map(launch.extent, (batch, rows, columns, inner))
    type_, itemsize, width = stored_type(a.dtype), a.dtype.itemsize, panel_width(launch, target)
    lanes = target.lanes(itemsize)
    vectors, panels = width // lanes, (n + width - 1) // width
    height, is_packed = microtile_rows(vectors, target.registers), isinstance(launch, PackedContraction)
    step = width if is_packed else step_in_place(launch, target)
    by_table = bool(width_by_table(launch, target))
    if isinstance(given, Packing):
        a, rows, m, step = b, range(0), 0, 0
    items, high, wide, deep = map(typical, (batches, m, n, k))
    work = items * -(-wide // lanes) * deep * (high / 2 if m else lanes / 2)
    inner_parts = inner_parts_of(items, high, wide, deep, work) if m and not launch.is_in_one_part else 1
    inner_parts = min(inner_parts, max(least(k) // lanes, 1))  # none may be empty
    looks_ahead = is_packed and high <= FEW_ROWS and items * wide * deep * itemsize > _MIN_BYTES_AHEAD
    # Looking ahead takes B a panel at a time, and an A that is read across its rows is too slow to fetch for each.
    looks_ahead &= wide <= width or a.strides[-1] in (1, -1)
    own_step = step if type(launch) is ContractionLaunch else 0
    blocks = blocks_of(launch, target, -(-deep // inner_parts), own_step, looks_ahead)
    tap_gap = b.shape[-1] if isinstance(given, Packing) and is_interleaved(launch) else 0
    microtile, needs_no_packing = Microtile(height, vectors, lanes), bool(step) or by_table
    shares = shares_of(
        items * inner_parts, high, wide, deep, microtile, blocks.width, needs_no_packing, work, target.threads
    )

    def where(view: StridedView, *groups: range) -> list[Table]:
        return [table_of(view, group) for group in groups]

    pointers: list[Any] = [a, b, c, c, *where(a, batch, rows, inner), *where(b, batch, inner, columns)]
    pointers += [table_of(b, inner, lanes), table_of(b, columns, lanes)]
    workspace = 0
    if inner_parts > 1:
        partial = dense(Buffer("arena", c.dtype, 0), (batches, m, panels * width))
        groups = range(1), range(1, 2), range(2, 3)
        pointers[3], workspace = Workspace(0), inner_parts * batches * m * panels * width * itemsize
        pointers += [*where(partial, *groups), table_of(partial, groups[2], lanes)]
    pointers += [*where(c, batch, rows, columns), table_of(c, columns, lanes)]
    sizes = [batches, m, n, k, *shares, inner_parts, *blocks[:3], height, vectors]
    sizes += [k * width if is_packed else width * bool(step), step, looks_ahead, launch.adds, blocks.packs_a, by_table]
    skips_rows = is_contiguous(a, inner) and (inner_parts > 1 or (is_contiguous(c, columns) and not launch.adds))
    skips_inner = is_contiguous(a, rows) and (is_packed or not needs_no_packing) and not skips_rows
    sizes += [bool(step) and not is_packed, skips_rows and high > height and wide * deep >= _MIN_SKIPPED]
    sizes += [skips_inner and high * wide >= _MIN_SKIPPED, tap_gap, len(prefetches), len(pointers)]
    microtile_count = items * -(-high // height) * typical(panels) * -(-deep // blocks.depth)
    for start, nbytes in prefetches:  # in all, a line for each k at most
        pointers.append(start)
        sizes += [nbytes, min(-(-nbytes // microtile_count), blocks.depth * LINE_BYTES // len(prefetches))]
    microkernels = microkernels_for(n, width, a.dtype, target, by_table)
    tasks = batches * inner_parts * math.prod(shares)
    return KernelCall(_driver(type_, lanes), pointers, sizes, tasks, work, workspace, microkernels)
