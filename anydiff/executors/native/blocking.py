"""Blocking a contraction: microtiles for the registers, blocks for the caches, and shares for the threads."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from anydiff.executors.compiler.extents import divides, typical
from anydiff.executors.compiler.orienting import MAX_ROWS_UNPACKED, width_in_place
from anydiff.executors.compiler.plan import ContractionLaunch, StridedView
from anydiff.executors.compiler.strides import coalesce
from anydiff.executors.compiler.target import ALIASING_BYTES, Target
from anydiff.executors.native.kernels import MIN_SHARE, task_count, threads_for

_MAX_ROWS = 9  # each row needs an address register
MAX_VECTORS = 4
_MAX_INNER_PARTS = 8
_MAX_DEPTH, MAX_DEPTH_PACKED, _MAX_DEPTH_ACROSS = 512, 256, 128
BLOCK_ROWS = 48  # of A or C that are copied at once: whole vectors, and mostly whole microtiles
MAX_BLOCK_BYTES = 1 << 19  # of B, packed
_PAGE_BYTES = 4096  # lines that are multiples of this apart fall in only one of the cache's sets
_MAX_STREAMS = 32
_FETCH = 4  # multiply-adds that take as long as fetching a vector from afar


def microtile_widths(registers: int) -> range:
    return range(MAX_VECTORS if registers > 16 else 3, 0, -1)


def microtile_rows(vectors: int, registers: int) -> int:
    return min((registers - vectors - 1) // vectors, _MAX_ROWS if vectors < 3 else 8 if vectors < 4 else 6)


@functools.cache
def _vectors(needed: int, registers: int) -> int:
    """The width of panel that keeps the multiply-add units busiest. The last panel may be narrower."""

    def cycles_a_row(vectors: int) -> float:
        rows = microtile_rows(vectors, registers) if vectors else 1
        loads = rows + vectors + 1
        return (max(rows * vectors, loads) + 0.15 * loads) / rows * bool(vectors)

    widths = microtile_widths(registers)
    return min(widths, key=lambda v: needed // v * cycles_a_row(v) + 1.1 * cycles_a_row(needed % v) + 99 * (v > needed))


def best_width(columns: int, itemsize: int, target: Target) -> int:
    lanes = target.lanes(itemsize)
    return lanes * _vectors(-(-columns // lanes), target.registers)


def width_by_table(launch: ContractionLaunch, target: Target) -> int:
    """That of B's panels if they are read where they lie, through the table of its rows. Or else 0."""
    b = launch.reads[1]
    lanes = target.lanes(b.dtype.itemsize)
    widths = [
        vectors * lanes for vectors in microtile_widths(target.registers) if vectors > 2 - (target.registers <= 16)
    ]
    return width_in_place(b, launch.columns, launch.inner, launch.typical_extent(launch.rows), widths)


def panel_width(launch: ContractionLaunch, target: Target) -> int:
    columns, itemsize = launch.typical_extent(launch.columns), launch.reads[0].dtype.itemsize
    return width_by_table(launch, target) or best_width(columns, itemsize, target)


def _has_whole_vectors(launch: ContractionLaunch, target: Target) -> bool:
    return divides(target.lanes(launch.reads[1].dtype.itemsize), launch.extent(launch.columns))


def step_in_place(launch: ContractionLaunch, target: Target) -> int:
    """The distance between B's rows if packing it for this one use would gain nothing, or else 0."""
    b, width = launch.reads[1], panel_width(launch, target)
    (columns,), (inner,) = (coalesce([b.select(dims)])[0] for dims in (launch.columns, launch.inner))
    if columns.strides != (1,) or len(inner.shape) != 1:
        return 0
    has_few_rows = launch.typical_extent(launch.rows) <= MAX_ROWS_UNPACKED
    if _has_whole_vectors(launch, target):
        return inner.strides[0] * (has_few_rows or abs(typical(inner.strides[0])) <= width)
    return inner.strides[0] * (has_few_rows and typical(columns.shape[0]) > width)  # all but the last panel


def is_contiguous(view: StridedView, dims: range) -> bool:
    return coalesce([view.select(dims)])[0][0].strides == (1,)


def is_interleaved(launch: ContractionLaunch) -> bool:
    """Whether each cache line of B holds values of k that are far apart, as the taps of a convolution's weights are."""
    b = launch.reads[1]
    (inner,) = coalesce([b.select(launch.inner)])[0]
    return any(stride in (1, -1) for stride in inner.strides[:-1]) and 1 not in b.select(launch.columns).strides


def gains_from_packing_ahead(launch: ContractionLaunch, target: Target, is_read_often: bool) -> bool:
    step, width = abs(typical(step_in_place(launch, target))), panel_width(launch, target)
    if not step or not _has_whole_vectors(launch, target):
        return not width_by_table(launch, target)
    return step > width and (is_read_often or launch.typical_extent(launch.rows) > _MAX_ROWS + 3)


def inner_parts_of(batches: int, m: int, n: int, k: int, work: float) -> int:
    """How k is split changes the rounding, so it depends on the shapes alone and not on the threads."""
    if batches > 1 or work <= 2 * MIN_SHARE:
        return 1
    return 1 << max(min(k // max(2 * m, 2 * n, 256), _MAX_INNER_PARTS).bit_length() - 1, 0)


class Microtile(NamedTuple):
    rows: int
    vectors: int
    lanes: int


class CacheBlocks(NamedTuple):
    """The rows, columns and depth of a contraction that are done together, so that they stay in the caches."""

    height: int
    width: int
    depth: int
    packs_a: bool


def blocks_of(launch: ContractionLaunch, target: Target, depth: int, step: int, looks_ahead: bool) -> CacheBlocks:
    """`depth` is that of one part of k, and `step` the distance between B's rows if it is read in place."""
    a, width = launch.reads[0], panel_width(launch, target)
    itemsize, panels = a.dtype.itemsize, -(-launch.typical_extent(launch.columns) // width)
    lanes = target.lanes(itemsize)
    rows = microtile_rows(width // lanes, target.registers)
    is_far = abs(typical(step)) > width and panels * width * depth * itemsize > target.second_cache // 2
    if is_far and not launch.is_in_one_part:  # a tile's rounding must not depend on its height
        # B is read along its rows, and no more of them at once than the CPU will prefetch.
        streams = _MAX_STREAMS * (1 + (launch.typical_extent(launch.rows) > _MAX_ROWS))
        return CacheBlocks(launch.extent(launch.rows), panels * width, streams, False)
    # A that is read across its rows gets shallow blocks, so that the next microtile finds its lines in the cache.
    is_across = a.strides[-1] not in (1, -1)
    is_aliased = divides(ALIASING_BYTES, a.strides[-1] * itemsize)
    min_panels = 1 if divides(_PAGE_BYTES, a.strides[-1] * itemsize) else 2 if is_aliased else 4
    packs_a = is_across and panels >= min_panels and is_contiguous(a, launch.rows)
    packed_rows = min(math.lcm(rows, lanes, 32 // itemsize * (1 + (rows <= 4))), BLOCK_ROWS)
    max_depth = MAX_DEPTH_PACKED if packs_a else _MAX_DEPTH_ACROSS if is_across else _MAX_DEPTH
    block_bytes = min(MAX_BLOCK_BYTES, target.second_cache // 2)
    if packs_a and (fitting := block_bytes // (panels * width * itemsize * lanes) * lanes) > max_depth // 2:
        max_depth = min(max_depth, fitting)  # so that A is copied once
    depth = -(-depth // (-(-depth // max_depth) * lanes)) * lanes
    block_width = width if looks_ahead else max(block_bytes // (depth * width * itemsize), 1) * width
    if packs_a:
        return CacheBlocks(packed_rows, block_width, depth, True)
    if block_width == width or panels == 1:
        return CacheBlocks(launch.extent(launch.rows), block_width, depth, False)
    # A block of A stays in the first cache while the panels go by.
    return CacheBlocks(max(target.first_cache // 2 // (depth * itemsize * rows), 1) * rows, block_width, depth, False)


def shares_of(
    contractions: int,
    m: int,
    n: int,
    k: int,
    microtile: Microtile,
    block_width: int,
    needs_no_packing: bool,
    work: float,
    threads: int,
) -> tuple[int, int]:
    """Into how many parts the rows and the columns are split, for the threads."""
    threads = threads_for(work, threads)
    if contractions % threads == 0 or contractions > 4 * threads:
        return 1, 1
    tasks = max(task_count(work, threads) // (contractions * threads), 1) * threads
    microtiles, vectors = -(-m // microtile.rows), -(-n // microtile.lanes)
    panels = -(-vectors // microtile.vectors)
    # For the busiest thread and one k, in multiply-adds of a vector. With rows split, each thread fetches all of B.
    # With columns split, it fetches all of A, and what reads the result by rows must fetch most of that.
    fetch = _FETCH * (1 if needs_no_packing else 2)
    by_rows = (min(-(-microtiles // threads) * microtile.rows, m) + fetch) * vectors
    own = max(panels // threads * microtile.vectors, vectors - (panels - -(-panels // threads)) * microtile.vectors)
    by_columns = (m + fetch + _FETCH * m / k) * own + _FETCH * m / microtile.lanes
    if not m or by_columns < by_rows:
        # A is fetched again for each block of columns, so a task is narrower than one only if threads would be idle.
        return 1, min(tasks, panels, max(n // (block_width * threads), 1) * threads if m else tasks)
    return min(tasks if needs_no_packing else threads, microtiles), 1
