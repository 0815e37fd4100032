"""Calling a fused loop's kernel: how its work is shared out, and the numbers that its code leaves open."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from anydiff.executors.compiler.extents import divides, least, minimum, typical, typical_product
from anydiff.executors.compiler.plan import Compute, FusedLoop, Load, Store, StridedView
from anydiff.executors.compiler.target import LINE_BYTES, Target
from anydiff.executors.native.fused_loop_code import BLOCK, Access, CLoopWriter, LoopSignature, block_length
from anydiff.executors.native.kernels import (
    MAX_POINTERS,
    MIN_SHARE,
    NAME,
    KernelCall,
    Source,
    Workspace,
    from_file,
    task_count,
)
from anydiff.executors.native.short_rows import JoinedRows, joined_rows
from anydiff.executors.native.vector_code import VectorLoopWriter, vector_dtype
from anydiff.ir.dtypes import DType

_MAX_PARTS = 16
_MAX_ADDRESSES, _MIN_TAPS = 8, 4
_MIN_IN_STRIPS = 32_768
_MAX_DIMS = 72  # no array has more than 63 that are longer than 1


def _access(view: StridedView, is_one_block: bool) -> Access:
    *outer, step = view.strides or (0,)
    moves = any(outer) or (bool(step) and not is_one_block)
    return Access(view.dtype, step if step in (0, 1) else None, moves, view.buffer.storage.kind == "iota")


def _with_leaders(fused: FusedLoop, accesses: list[Access]) -> tuple[Access, ...]:
    """The taps of a window share an address, since there are too few registers for one each."""
    taps = defaultdict(list)
    for value in fused.values if len(accesses) > _MAX_ADDRESSES else ():
        if isinstance(value, Load) and not (
            value.offsets or accesses[value.read].is_iota or accesses[value.read].is_repeated
        ):
            view = fused.reads[value.read]
            taps[view.buffer, view.strides].append(value.read)
    for leader, *others in (reads for reads in taps.values() if len(reads) >= _MIN_TAPS):
        for number in others:
            if type(shift := fused.reads[number].offset - fused.reads[leader].offset) is int:
                accesses[number] = accesses[number]._replace(leader=leader, shift=shift)
    return tuple(accesses)


def _signature(rows: JoinedRows, declared: Container[int]) -> tuple[LoopSignature, list[int]]:
    """Also the strides that it leaves open."""
    fused, repeated, period, block = rows
    *outer, extent = fused.shape or (1,)
    is_declared = bool(outer) and extent in declared and 1 < extent <= block and not (fused.combines_tiles or period)
    views = fused.reads + fused.writes
    own = [
        Access(view.dtype, 1, False, False, is_repeated=True) if number in repeated else _access(view, is_declared)
        for number, view in enumerate(views)
    ]
    accesses = _with_leaders(fused, own)
    strides = [view.strides[-1] for view, access in zip(views, accesses, strict=True) if access.step is None]

    def opened(item: Any) -> Any:
        if isinstance(item, Compute) or not item.offsets:
            return item
        offsets = tuple((value, number) for number, (value, _) in enumerate(item.offsets, len(strides)))
        strides.extend(stride for _, stride in item.offsets)
        return item._replace(offsets=offsets)

    values: tuple[Load | Compute, ...] = tuple(map(opened, fused.values))
    stores: tuple[Store, ...] = tuple(map(opened, fused.stores))
    along = bool(fused.shape) and fused.reduced[-1]
    return LoopSignature(
        values, stores, accesses, extent * (is_declared or not fused.shape), along, fused.scatters, len(strides), period
    ), strides


@functools.lru_cache(4096)
def _kernel(signature: LoopSignature, vector_bytes: int) -> tuple[Source, float]:
    """Its source, and roughly its cycles for one element. `vector_bytes` is 0 if there is no `vector.h`."""
    real = vector_dtype(signature) if vector_bytes else None
    writer = CLoopWriter(signature) if real is None else VectorLoopWriter(signature, real, vector_bytes)
    cost = sum(value.expression.cost for value in signature.values if isinstance(value, Compute))
    return writer.source(), (cost + 3 * len(signature.accesses)) / 24


@functools.cache
def _driver() -> Source:
    return from_file(
        "fused_loop.h", {"KERNEL": NAME, "BLOCK": BLOCK, "MAX_DIMS": _MAX_DIMS, "MAX_POINTERS": MAX_POINTERS}
    )


def _table(fused: FusedLoop, dims: Sequence[int], blocks: int, block: int) -> list[int]:
    """For `fused_loop.h`. If there are several `blocks` of the innermost dim, they are its first dim."""
    views = fused.reads + fused.writes
    steps = [(blocks, -1, block)] * (blocks != 1) + [(fused.shape[dim], dim, 1) for dim in reversed(dims)]
    reach = nothing = [0] * len(views)
    table = [] if steps else [1, *nothing, *nothing]
    for count, dim, length in steps:
        strides = [view.strides[dim] * length * view.buffer.dtype.itemsize for view in views]
        table += [count, *strides, *map(operator.sub, strides, reach)]
        reach = [far + (count - 1) * stride for far, stride in zip(reach, strides, strict=True)]
    return [*table, 0, *nothing, *nothing]


def _in_strips(scatter: FusedLoop, target: Target) -> FusedLoop:
    """If it begins with its indices' dims, each thread takes a strip of the columns through all of them."""
    *outer, extent = scatter.shape or (1,)
    strides, line = scatter.writes[0].strides, LINE_BYTES // scatter.writes[0].dtype.itemsize
    if not outer or strides[0] or strides[-1] != 1 or typical_product(scatter.shape) < _MIN_IN_STRIPS:
        return scatter
    count = max(n for n in range(1, target.threads + 1) if n == 1 or divides(n * line, extent))
    shape, width = (count, *outer, extent // count), extent // count
    reads, writes = (
        [view._replace(shape=shape, strides=(view.strides[-1] * width, *view.strides)) for view in views]
        for views in (scatter.reads, scatter.writes)
    )
    return dataclasses.replace(scatter, reads=reads, writes=writes, shape=shape, reduced=(False, *scatter.reduced))


def fused_loop_call(fused: FusedLoop, declared: Container[int], target: Target) -> KernelCall:
    """The outer dims that are not reduced count the *groups*, each with its accumulators. The rest count its *runs*."""
    if fused.scatters:
        fused = _in_strips(fused, target)
    rows = joined_rows(fused, declared, target) or JoinedRows(fused, (), 0, block_length(target))
    (fused, _, period, block), (signature, open_strides) = rows, _signature(rows, declared)
    are_blocks_reduced = signature.along or bool(period and signature.reductions)
    kernel, cycles = _kernel(signature, target.vector_bytes * target.has_vector_functions)
    *outer, extent = fused.shape or (1,)
    blocks, work = (extent + block - 1) // block, typical_product(fused.shape) * cycles
    counts, tables = [], []
    for is_reduced in (False, True):
        dims = [dim for dim in range(len(outer)) if fused.reduced[dim] == is_reduced]
        own_blocks = blocks if are_blocks_reduced == is_reduced else 1
        counts.append(math.prod(outer[dim] for dim in dims) * own_blocks)
        tables.append(_table(fused, dims, own_blocks, block))
    groups, runs = counts
    # How the runs are split changes the rounding, so it depends on the shapes alone and not on the threads.
    is_split = typical(groups) < _MAX_PARTS and not fused.is_in_one_part
    parts = (
        1 << min(max(int(work // MIN_SHARE), 1), max(least(runs), 1), _MAX_PARTS).bit_length() - 1 if is_split else 1
    )
    # A scatter's updates may collide, so it is shared out only along the dims that come before its indices'.
    apart = math.prod(outer[: [*fused.writes[0].strides, 0].index(0)]) if fused.scatters else groups
    shares = 1 if parts > 1 else min(task_count(work, target.threads), typical(apart))
    views, reductions, length = fused.reads + fused.writes, len(signature.reductions), minimum(extent, block)
    inner_strides = [(1 if period else view.strides[-1] if fused.shape else 0) * view.dtype.itemsize for view in views]
    sizes = [len(views), reductions, signature.along, parts, shares, groups, runs, length, (extent - 1) % block + 1]
    sizes += [apart, period]
    starts = itertools.accumulate(map(len, (inner_strides, *tables)), initial=len(sizes) + 4)
    sizes += [*list(starts)[1:], *inner_strides, *tables[0], *tables[1], *open_strides]
    workspace = 8 * reductions * parts * groups * (1 if signature.along else period or length) * (parts > 1)
    return KernelCall(_driver(), [*views, Workspace(0)], sizes, parts * shares, work, workspace, [kernel])


def spare_fused_loops(dtype: DType, target: Target) -> list[Source]:
    """The kernels that combine tiles' partial reductions, which only some sizes need."""
    outlines = (
        LoopSignature(
            (Load(0, (), dtype),), (Store(0, "add"),), (Access(dtype, 1, True, False), result), 0, along, False, 0
        )
        for along, result in ((False, Access(dtype, 1, True, False)), (True, Access(dtype, 0, False, False)))
    )
    return [_kernel(signature, target.vector_bytes * target.has_vector_functions)[0] for signature in outlines]
