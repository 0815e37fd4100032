"""Calling a sweep's kernel: how its work is shared out, and the numbers that its code leaves open."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

from anydiff.executors.native.kernels import LEAST_SHARE, Call, Source, Workspace, task_count
from anydiff.executors.native.sweep_code import BLOCK, Access, Outline, SweepWriter
from anydiff.executors.native.toolchain import Target
from anydiff.executors.native.vector_code import VectorWriter, suits_vectors
from anydiff.executors.planner.plan import Compute, Load, Store, Strided, Sweep

_MOST_PARTS = 16


def _access(place: Strided) -> Access:
    step = place.strides[-1] if place.strides else 0
    return Access(
        place.dtype, step if step in (0, 1) else None, any(place.strides), place.buffer.storage.kind == "counter"
    )


def _outline(sweep: Sweep, declared: Container[int]) -> tuple[Outline, list[int]]:
    """Also the strides that it leaves open."""
    places = sweep.reads + sweep.writes
    accesses = tuple(map(_access, places))
    strides = [place.strides[-1] for place, access in zip(places, accesses, strict=True) if access.step is None]

    def opened(item: Any) -> Any:
        if isinstance(item, Compute) or not item.offsets:
            return item
        offsets = tuple((value, number) for number, (value, _) in enumerate(item.offsets, len(strides)))
        strides.extend(stride for _, stride in item.offsets)
        return item._replace(offsets=offsets)

    values: tuple[Load | Compute, ...] = tuple(map(opened, sweep.values))
    stores: tuple[Store, ...] = tuple(map(opened, sweep.stores))
    *outer, extent = sweep.shape or (1,)
    is_fixed = not sweep.shape or (bool(outer) and 1 < extent <= BLOCK and extent in declared)
    along = bool(sweep.shape) and sweep.reduced[-1]
    has_runs = any(sweep.reduced[:-1]) or (along and not is_fixed)
    outline = Outline(values, stores, accesses, extent * is_fixed, along, has_runs, sweep.scatters, len(strides))
    return outline, strides


@functools.lru_cache(4096)
def _kernel(outline: Outline, lanes: int) -> tuple[Source, float]:
    """Its source, and roughly its cycles for one element. `lanes` is 0 without the functions of `vector.h`."""
    writer = VectorWriter(outline, lanes) if lanes and suits_vectors(outline) else SweepWriter(outline)
    expressions = (value.expression for value in outline.values if isinstance(value, Compute))
    cost = sum(1 + len(expression) // 16 + 12 * ("{f}(" in expression) for expression in expressions)
    return writer.source(), 0 if outline.scatters else (cost + 3 * len(outline.accesses)) / 24


def _walk(sweep: Sweep, dims: Sequence[int], blocks: int) -> list[int]:
    """The table that `AD_LOCATE` reads. If there are several `blocks` of the innermost dim, they come first."""
    places = sweep.reads + sweep.writes
    steps = [(blocks, -1, BLOCK)] * (blocks > 1) + [(sweep.shape[dim], dim, 1) for dim in reversed(dims)]
    table = [] if steps else [1, *[0] * len(places)]
    for count, dim, length in steps:
        table += [count, *(place.strides[dim] * length * place.dtype.itemsize for place in places)]
    return table


def sweep_call(sweep: Sweep, declared: Container[int], target: Target) -> Call:
    outline, strides = _outline(sweep, declared)
    source, cycles = _kernel(outline, target.vector_bytes // 4 * target.has_vector_functions)
    *outer, extent = sweep.shape or (1,)
    blocks, work = -(-extent // BLOCK), math.prod(sweep.shape) * cycles
    counts, walks = [], []
    for is_reduced in (False, True):
        dims = [dim for dim in range(len(outer)) if sweep.reduced[dim] == is_reduced]
        own_blocks = blocks if outline.along == is_reduced else 1
        counts.append(math.prod(outer[dim] for dim in dims) * own_blocks)
        walks.append(_walk(sweep, dims, own_blocks))
    groups, runs = counts
    # How the runs are cut changes the rounding, so it depends on the shapes alone and not on the threads.
    is_cut = groups < _MOST_PARTS and not sweep.is_in_one_part
    parts = 1 << min(max(int(work // LEAST_SHARE), 1), runs, _MOST_PARTS).bit_length() - 1 if is_cut else 1
    shares = 1 if parts > 1 else min(task_count(work, target.threads), groups)
    kept = groups * (1 if outline.along else min(extent, BLOCK))
    sizes = [parts, shares, groups, runs, kept, extent, BLOCK * (blocks > 1), len(walks[0]), *strides]
    partials = [Workspace(place * parts * kept * 8) for place in range(len(outline.folds))]
    pointers: list[Any] = [*sweep.reads, *sweep.writes, *partials]
    workspace = len(partials) * parts * kept * 8 * (parts > 1)
    return Call(source, pointers, sizes + walks[0] + walks[1], parts * shares, work, workspace)
