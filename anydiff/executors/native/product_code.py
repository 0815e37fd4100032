"""Kernels for matrix products and convolutions: the tile's size, the blocking, and the tables of offsets."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.expressions import stored_type
from anydiff.executors.native.kernels import (
    LEAST_SHARE,
    NAME,
    PACKING_BYTES,
    Call,
    Source,
    Workspace,
    from_file,
    task_count,
    threads_for,
)
from anydiff.executors.native.toolchain import Target
from anydiff.executors.planner.plan import Buffer, Contraction, Launch, Strided, dense
from anydiff.executors.planner.strides import coalesce
from anydiff.ir.dtypes import DType

_Table = np.ndarray[Any, Any]
_MOST_ROWS = 9  # each row needs an address register
_MOST_VECTORS = 4
_MOST_INNER_PARTS = 8
_BLOCK_OF_A = 16384  # bytes, which stay in the first cache while the panels of a block go by
_DEEPEST, _DEEPEST_ACROSS = 512, 128
_BLOCK_ROWS = 48  # of A or C that are copied at once: whole vectors, and mostly whole tiles
_ALIASING_BYTES = 1024  # lines that are multiples of this apart fall in few of the cache's sets
_FETCH = 4  # multiply-adds that take as long as fetching a vector from afar
FEW_ROWS = 128  # up to here, fetching B from memory takes much of a product's time


@dataclass(eq=False)
class Packing(Launch):
    """Writes the second operand of `product` as panels."""

    product: Contraction


@dataclass(eq=False)
class PackedProduct(Contraction):
    """Its second read is the result of a `Packing`, and has strides along the batch alone."""


def _source(file: str, type_: str, lanes: int, **macros: object) -> Source:
    common = {"KERNEL": NAME, "NAME(x)": f"{NAME}_##x", "T": type_, "LANES": lanes}
    return from_file(file, common | macros, contracts=True)


@functools.cache
def _driver(type_: str, lanes: int) -> Source:
    even, odd = (", ".join(str(half * lanes // 2 + i // 2 + i % 2 * lanes) for i in range(lanes)) for half in (0, 1))
    size = _BLOCK_ROWS * _DEEPEST_ACROSS
    rows, steps = (", ".join(map(str, table)) for table in (range(_BLOCK_ROWS), range(0, size, _BLOCK_ROWS)))
    macros = {"EVEN_ZIP": even, "ODD_ZIP": odd, "BLOCK_ROWS": _BLOCK_ROWS, "MOST_VECTORS": _MOST_VECTORS}
    return _source(
        "product.h", type_, lanes, **macros, PACKED_DEPTH=_DEEPEST_ACROSS, PACKED_ROWS=rows, PACKED_STEPS=steps
    )


@functools.cache
def _tiles(type_: str, lanes: int, registers: int, vectors: int) -> Source:
    return _source("tile.h", type_, lanes, ROWS=_rows(vectors, registers), VECTORS=vectors)


def spare_tiles(dtype: DType, target: Target) -> list[Source]:
    """Those of every width, which any other size may need."""
    lanes = target.vector_bytes // dtype.itemsize
    return [_tiles(stored_type(dtype), lanes, target.registers, vectors) for vectors in _widths(target.registers)]


def _widths(registers: int) -> range:
    return range(_MOST_VECTORS if registers > 16 else 3, 0, -1)


def _rows(vectors: int, registers: int) -> int:
    return min((registers - vectors - 1) // vectors, _MOST_ROWS if vectors < 3 else 8 if vectors < 4 else 6)


@functools.cache
def _vectors(needed: int, registers: int) -> int:
    """The width of panel that keeps the multiply-add units busiest. The last panel may be narrower."""

    def cycles_a_row(vectors: int) -> float:
        rows = _rows(vectors, registers) if vectors else 1
        loads = rows + vectors + 1
        return (max(rows * vectors, loads) + 0.15 * loads) / rows * bool(vectors)

    widths = _widths(registers)
    return min(widths, key=lambda v: needed // v * cycles_a_row(v) + 1.1 * cycles_a_row(needed % v) + 99 * (v > needed))


def panel_width(launch: Contraction, target: Target) -> int:
    lanes = target.vector_bytes // launch.reads[0].dtype.itemsize
    return lanes * _vectors(-(-launch.extent(launch.columns) // lanes), target.registers)


def step_in_place(launch: Contraction, target: Target) -> int:
    """The distance between B's rows if packing it would gain nothing, or else 0."""
    b, width = launch.reads[1], panel_width(launch, target)
    (columns,), (inner,) = (coalesce([b.select(dims)])[0] for dims in (launch.columns, launch.inner))
    if columns.strides != (1,) or columns.shape[0] * b.dtype.itemsize % target.vector_bytes or len(inner.shape) != 1:
        return 0
    return inner.strides[0] * (abs(inner.strides[0]) <= width or launch.extent(launch.rows) <= _MOST_ROWS + 3)


class Tables:
    """Tables of offsets, shared between the products of a plan."""

    def __init__(self) -> None:
        self._made: dict[Any, _Table] = {}

    def offsets(self, place: Strided, dims: range) -> _Table:
        key = place.select(dims)[2:]
        if key not in self._made:
            table = np.zeros(1, np.int64)
            for size, stride in zip(*key, strict=True):
                table = (table[:, None] + np.arange(size) * stride).ravel()
            self._made[key] = table
        return self._made[key]

    def side_by_side(self, place: Strided, dims: range, lanes: int) -> _Table:
        """For each vector's worth of offsets, whether they are consecutive. A short last one counts back."""
        key = place.select(dims)[2:], lanes
        if key not in self._made:
            offsets = self.offsets(place, dims)
            breaks = np.append(0, np.cumsum(np.diff(offsets) != 1))
            ends = np.minimum(np.arange(lanes, len(offsets) + lanes, lanes), len(offsets))
            self._made[key] = (breaks[ends - 1] == breaks[np.maximum(ends - lanes, 0)]).astype(np.uint8)
        return self._made[key]


def _inner_parts(batches: int, m: int, n: int, k: int, work: float) -> int:
    """How k is cut changes the rounding, so it depends on the shapes alone and not on the threads."""
    if batches > 1 or work <= 2 * LEAST_SHARE:
        return 1
    return 1 << max(min(k // max(2 * m, 2 * n, 256), _MOST_INNER_PARTS).bit_length() - 1, 0)


class _Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int


class _Blocks(NamedTuple):
    """How much of a product is done before it moves on."""

    height: int
    width: int
    depth: int
    packs_a: bool


def _blocks(launch: Contraction, target: Target, depth: int, looks_ahead: bool) -> _Blocks:
    """`depth` is that of one part of k."""
    a, m, width = launch.reads[0], launch.extent(launch.rows), panel_width(launch, target)
    itemsize, panels = a.dtype.itemsize, -(-launch.extent(launch.columns) // width)
    lanes = target.vector_bytes // itemsize
    rows = _rows(width // lanes, target.registers)
    # A that is read across its rows gets shallow blocks, so that the next tile finds its lines in the cache.
    is_across = abs(a.strides[-1]) != 1
    deepest = _DEEPEST_ACROSS if is_across else _DEEPEST
    depth = -(-depth // (-(-depth // deepest) * lanes)) * lanes
    block_width = width if looks_ahead else max(PACKING_BYTES // (depth * width * itemsize), 1) * width
    is_aliased = panels > 1 and m >= 2 * _BLOCK_ROWS and not a.strides[-1] * itemsize % _ALIASING_BYTES
    if is_aliased and coalesce([a.select(launch.rows)])[0][0].strides == (1,):
        return _Blocks(_BLOCK_ROWS, block_width, depth, True)
    if block_width == width or panels == 1:
        return _Blocks(m, block_width, depth, False)
    return _Blocks(max(_BLOCK_OF_A // (depth * itemsize * rows), 1) * rows, block_width, depth, False)


def product_call(given: Contraction | Packing, target: Target, tables: Tables) -> Call:
    launch = given.product if isinstance(given, Packing) else given
    (a, b), (c,) = launch.reads, given.writes
    batch, rows, columns, inner = launch.batch, launch.rows, launch.columns, launch.inner
    batches, m, n, k = map(launch.extent, (batch, rows, columns, inner))
    type_, itemsize, width = stored_type(a.dtype), a.dtype.itemsize, panel_width(launch, target)
    lanes = target.vector_bytes // itemsize
    vectors, panels = width // lanes, -(-n // width)
    height, is_packed = _rows(vectors, target.registers), isinstance(launch, PackedProduct)
    step = width if is_packed else step_in_place(launch, target)
    if isinstance(given, Packing):
        a, rows, m, step = b, range(0), 0, 0
    work = batches * -(-n // lanes) * k * (m / 2 if m else lanes / 2)
    inner_parts = _inner_parts(batches, m, n, k, work) if m and not launch.is_in_one_part else 1
    shares = _shares(batches * inner_parts, m, n, k, _Tile(height, vectors, lanes), bool(step), work, target.threads)
    looks_ahead = is_packed and m <= FEW_ROWS and batches * n * k * itemsize > PACKING_BYTES
    blocks = _blocks(launch, target, -(-k // inner_parts), looks_ahead)

    def where(place: Strided, *groups: range) -> list[_Table]:
        return [tables.offsets(place, group) for group in groups]

    pointers: list[Any] = [a, b, c, c, *where(a, batch, rows, inner), *where(b, batch, inner, columns)]
    pointers += [tables.side_by_side(b, inner, lanes), tables.side_by_side(b, columns, lanes)]
    workspace = 0
    if inner_parts > 1:
        partial = dense(Buffer("arena", c.dtype, 0), (batches, m, panels * width))
        groups = range(1), range(1, 2), range(2, 3)
        pointers[3], workspace = Workspace(0), inner_parts * batches * m * panels * width * itemsize
        pointers += [*where(partial, *groups), tables.side_by_side(partial, groups[2], lanes)]
    pointers += [*where(c, batch, rows, columns), tables.side_by_side(c, columns, lanes)]
    sizes = [batches, m, n, k, *shares, inner_parts, *blocks[:3], height, vectors]
    sizes += [k * width if is_packed else width * bool(step), step, looks_ahead, launch.adds, blocks.packs_a]
    tiles = [_tiles(type_, lanes, target.registers, v) for v in (vectors, (n - 1) % width // lanes + 1)]
    tasks = batches * inner_parts * math.prod(shares)
    return Call(_driver(type_, lanes), pointers, sizes, tasks, work, workspace, tiles)


def _shares(
    products: int, m: int, n: int, k: int, tile: _Tile, is_in_panels: bool, work: float, threads: int
) -> tuple[int, int]:
    """Into how many parts the rows and the columns are cut, for the threads."""
    threads = threads_for(work, threads)
    if products % threads == 0 or products > 4 * threads:
        return 1, 1
    tasks = max(task_count(work, threads) // (products * threads), 1) * threads
    tiles, vectors = -(-m // tile.rows), -(-n // tile.lanes)
    panels = -(-vectors // tile.vectors)
    # For the busiest thread and one k, in multiply-adds of a vector. With rows cut, each thread fetches all of B.
    # With columns cut, it fetches all of A, and what reads the result by rows must fetch most of that.
    fetch = _FETCH * (1 if is_in_panels else 2)
    by_rows = (min(-(-tiles // threads) * tile.rows, m) + fetch) * vectors
    own = max(panels // threads * tile.vectors, vectors - (panels - -(-panels // threads)) * tile.vectors)
    by_columns = (m + fetch + _FETCH * m / k) * own + _FETCH * m / tile.lanes
    if not m or by_columns < by_rows:
        return 1, min(tasks, panels)
    return min(tasks if is_in_panels else threads, tiles), 1
