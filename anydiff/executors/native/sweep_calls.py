"""Calling a sweep's kernel: how its work is shared out, and the numbers that its code leaves open."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Container, Sequence
from typing import Any

from anydiff.executors.compiler.plan import Compute, Load, Store, Strided, Sweep
from anydiff.executors.native.kernels import (
    LEAST_SHARE,
    MOST_POINTERS,
    NAME,
    Call,
    Source,
    Workspace,
    from_file,
    task_count,
)
from anydiff.executors.native.sweep_code import BLOCK, Access, Outline, SweepWriter
from anydiff.executors.native.toolchain import Target
from anydiff.executors.native.vector_code import VectorWriter, suits_vectors
from anydiff.ir.dtypes import DType

_MOST_PARTS = 16
_MOST_DIMS = 72  # no array has more than 63 that are longer than 1


def _access(place: Strided, is_one_block: bool) -> Access:
    *outer, step = place.strides or (0,)
    moves = any(outer) or (bool(step) and not is_one_block)
    return Access(place.dtype, step if step in (0, 1) else None, moves, place.buffer.storage.kind == "counter")


def _outline(sweep: Sweep, declared: Container[int]) -> tuple[Outline, list[int]]:
    """Also the strides that it leaves open."""
    *outer, extent = sweep.shape or (1,)
    is_declared = bool(outer) and 1 < extent <= BLOCK and extent in declared and not sweep.combines_strips
    places = sweep.reads + sweep.writes
    accesses = tuple([_access(place, is_declared) for place in places])
    strides = [place.strides[-1] for place, access in zip(places, accesses, strict=True) if access.step is None]

    def opened(item: Any) -> Any:
        if isinstance(item, Compute) or not item.offsets:
            return item
        offsets = tuple((value, number) for number, (value, _) in enumerate(item.offsets, len(strides)))
        strides.extend(stride for _, stride in item.offsets)
        return item._replace(offsets=offsets)

    values: tuple[Load | Compute, ...] = tuple(map(opened, sweep.values))
    stores: tuple[Store, ...] = tuple(map(opened, sweep.stores))
    along = bool(sweep.shape) and sweep.reduced[-1]
    return Outline(
        values, stores, accesses, extent * (is_declared or not sweep.shape), along, sweep.scatters, len(strides)
    ), strides


@functools.lru_cache(4096)
def _kernel(outline: Outline, lanes: int) -> tuple[Source, float]:
    """Its source, and roughly its cycles for one element."""
    writer = VectorWriter(outline, lanes) if lanes and suits_vectors(outline) else SweepWriter(outline)
    expressions = (value.expression for value in outline.values if isinstance(value, Compute))
    cost = sum(1 + len(expression) // 16 + 12 * ("{f}(" in expression) for expression in expressions)
    return writer.source(), 0 if outline.scatters else (cost + 3 * len(outline.accesses)) / 24


@functools.cache
def _driver() -> Source:
    return from_file(
        "sweep.h", {"KERNEL": NAME, "BLOCK": BLOCK, "MOST_DIMS": _MOST_DIMS, "MOST_POINTERS": MOST_POINTERS}
    )


def _table(sweep: Sweep, dims: Sequence[int], blocks: int) -> list[int]:
    """For `sweep.h`. If there are several `blocks` of the innermost dim, they are its first dim."""
    places = sweep.reads + sweep.writes
    steps = [(blocks, -1, BLOCK)] * (blocks > 1) + [(sweep.shape[dim], dim, 1) for dim in reversed(dims)]
    reach = nothing = [0] * len(places)
    table = [] if steps else [1, *nothing, *nothing]
    for count, dim, length in steps:
        strides = [place.strides[dim] * length * place.buffer.dtype.itemsize for place in places]
        table += [count, *strides, *map(operator.sub, strides, reach)]
        reach = [far + (count - 1) * stride for far, stride in zip(reach, strides, strict=True)]
    return [*table, 0, *nothing, *nothing]


def sweep_call(sweep: Sweep, declared: Container[int], target: Target) -> Call:
    """The kept outer dims are the *groups*, each with its own totals, and the reduced ones are each group's *runs*."""
    outline, open_strides = _outline(sweep, declared)
    kernel, cycles = _kernel(outline, target.vector_lanes)
    *outer, extent = sweep.shape or (1,)
    blocks, work = -(-extent // BLOCK), math.prod(sweep.shape) * cycles
    counts, tables = [], []
    for is_reduced in (False, True):
        dims = [dim for dim in range(len(outer)) if sweep.reduced[dim] == is_reduced]
        own_blocks = blocks if outline.along == is_reduced else 1
        counts.append(math.prod(outer[dim] for dim in dims) * own_blocks)
        tables.append(_table(sweep, dims, own_blocks))
    groups, runs = counts
    # How the runs are cut changes the rounding, so it depends on the shapes alone and not on the threads.
    is_cut = groups < _MOST_PARTS and not sweep.is_in_one_part
    parts = 1 << min(max(int(work // LEAST_SHARE), 1), runs, _MOST_PARTS).bit_length() - 1 if is_cut else 1
    shares = 1 if parts > 1 else min(task_count(work, target.threads), groups)
    places, folds, length = sweep.reads + sweep.writes, len(outline.folds), min(extent, BLOCK)
    inner_strides = [place.strides[-1] * place.buffer.dtype.itemsize if sweep.shape else 0 for place in places]
    sizes = [len(places), folds, outline.along, parts, shares, groups, runs, length, (extent - 1) % BLOCK + 1]
    starts = itertools.accumulate(map(len, (inner_strides, *tables)), initial=len(sizes) + 4)
    sizes += [*list(starts)[1:], *inner_strides, *tables[0], *tables[1], *open_strides]
    workspace = 8 * folds * parts * groups * (1 if outline.along else length) * (parts > 1)
    return Call(_driver(), [*places, Workspace(0)], sizes, parts * shares, work, workspace, [kernel])


def spare_sweeps(dtype: DType, target: Target) -> list[Source]:
    """The kernels that add up strips' totals, which only some sizes have."""
    outlines = (
        Outline((Load(0, (), dtype),), (Store(0, "add"),), (Access(dtype, 1, True, False), total), 0, along, False, 0)
        for along, total in ((False, Access(dtype, 1, True, False)), (True, Access(dtype, 0, False, False)))
    )
    return [_kernel(outline, target.vector_lanes)[0] for outline in outlines]
