"""Calling `winograd.h`."""

from __future__ import annotations

import functools
from typing import Any

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.extents import Number, least, typical
from anydiff.executors.compiler.plan import StridedView
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.blocking import MAX_VECTORS, microtile_rows
from anydiff.executors.native.contraction_code import microkernels_for
from anydiff.executors.native.kernels import (
    SCRATCH_BYTES,
    KernelCall,
    Source,
    Workspace,
    table_of,
    task_count,
    threads_for,
    vector_kernel,
)
from anydiff.executors.native.winograd import Convolution, FilterTransform, Winograd

_MAX_TILES, _MAX_CHANNELS = 64, 128  # in a block
_GRADIENT_BYTES, _GRADIENT_TILES = 256, 48  # of a side of a block of the gradient, and summed into it at once
_MIN_TASKS, _MIN_PART = 8, 192  # for the gradient, and the tiles in a part of its sum


def filter_transform_call(launch: FilterTransform, target: Target) -> KernelCall:
    found = launch.convolution
    weight, width = found.weight, found.panel_width(found.filters, target)
    channels, filters = found.extent(found.channels), found.extent(found.filters)
    work = 12 * typical(channels) * typical(filters)
    shares = -(-task_count(work, target.threads) // -(-typical(filters) // width))
    strides = weight.select([*found.taps, *found.filters]).strides
    return KernelCall(
        _source("FILTERS", found, target),
        [weight, launch.writes[0], table_of(weight, found.channels)],
        [channels, filters, width, shares, *strides],
        (filters + width - 1) // width * shares,
        work,
    )


def winograd_call(launch: Winograd, target: Target) -> KernelCall:
    found = launch.convolution
    x, y, lanes = found.x, found.y, target.lanes(found.x.dtype.itemsize)
    channels, filters = found.extent(found.channels), found.extent(found.filters)
    pointers: list[Any] = [x, y, table_of(x, found.items), table_of(y, found.items), table_of(x, found.channels)]
    across_x, across_y = x.select(found.positions), y.select(found.positions)
    sizes = [found.extent(found.items), *across_x.shape, *across_x.strides, *across_y.strides, channels, filters]
    work = 8 * typical(found.tiles) * typical(channels) * typical(filters) / lanes
    own = _outputs(found, launch.reads[2], work, target) if launch.reads[2:] else _gradient(found, target)
    return own._replace(pointers=pointers + own.pointers, sizes=[*sizes, *own.sizes], work=work)


def _outputs(found: Convolution, transformed: StridedView, work: float, target: Target) -> KernelCall:
    itemsize, filters = found.x.dtype.itemsize, found.extent(found.filters)
    lanes, width = target.lanes(itemsize), found.panel_width(found.filters, target)
    rows = microtile_rows(width // lanes, target.registers)
    depth = _even_block(found.extent(found.channels), _MAX_CHANNELS, lanes)
    room = min(target.second_cache, SCRATCH_BYTES) // 2 // (16 * (depth + width) * itemsize)
    tiles = max(min(room, _MAX_TILES) // rows, 2) * rows
    threads, blocks = threads_for(work, target.threads), -(-typical(found.tiles) // tiles)
    # Each block of tiles reads all of the filters, so with few tiles it is better to share those out.
    column_parts = min(threads, -(-typical(filters) // width)) if blocks < threads else 1
    tile_parts = min(task_count(work, threads), max(blocks // threads, 1) * threads) // column_parts
    looks_ahead = typical(transformed.buffer.nbytes) > target.second_cache // 2
    return KernelCall(
        _source("OUTPUTS", found, target),
        [transformed],
        [tile_parts, column_parts, tiles, depth, rows, width, looks_ahead],
        tile_parts * column_parts,
        callees=microkernels_for(filters, width, found.x.dtype, target),
    )


def _gradient(found: Convolution, target: Target) -> KernelCall:
    weight, itemsize = found.weight, found.x.dtype.itemsize
    are_columns = weight.strides[-1] == 1
    rows, columns = (found.filters, found.channels) if are_columns else (found.channels, found.filters)
    m, n, width = found.extent(rows), found.extent(columns), found.panel_width(columns, target)
    side = _GRADIENT_BYTES // itemsize
    high, wide = _even_block(m, side, target.lanes(itemsize)), _even_block(n, -(-side // width) * width, width)
    blocks = (m + high - 1) // high * ((n + wide - 1) // wide)
    # How the sum is split changes the rounding, so it depends on the shapes alone and not on the threads.
    most_parts = min(-(-_MIN_TASKS // typical(blocks)), typical(found.tiles) // _MIN_PART, least(found.tiles))
    parts = 1 << max(most_parts.bit_length() - 1, 0)
    return KernelCall(
        _source("GRADIENT", found, target),
        [weight, table_of(weight, rows), table_of(weight, columns), Workspace(0)],
        [parts, high, wide, _GRADIENT_TILES, width, are_columns, *weight.select(found.taps).strides],
        parts * blocks,
        workspace_bytes=parts * 9 * m * n * itemsize if parts > 1 else 0,
        callees=microkernels_for(n, width, found.x.dtype, target),
    )


def _even_block(length: Number, most: int, multiple: int) -> int:
    return -(-typical(length) // (-(-typical(length) // most) * multiple)) * multiple


def _source(part: str, found: Convolution, target: Target) -> Source:
    return _part(part, stored_type(found.x.dtype), target.lanes(found.x.dtype.itemsize))


@functools.cache
def _part(part: str, type_: str, lanes: int) -> Source:
    limits: dict[str, object] = {
        "MAX_VECTORS": MAX_VECTORS,
        "MAX_TILES": _MAX_TILES,
        "MAX_CHANNELS": _MAX_CHANNELS,
        part: 1,
    }
    limits["EPSILON"] = "__FLT_EPSILON__" if type_ == "float" else "__DBL_EPSILON__"
    return vector_kernel("winograd.h", type_, lanes, contracts=False, **limits)
