"""Contractions. Large dense ones go to cuBLAS. The rest are subkernels, which read any strides and can be fused."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.plan import ContractionLaunch, Launch, StridedView
from anydiff.executors.compiler.report import describe
from anydiff.executors.compiler.strides import coalesce, footprint, memory_order
from anydiff.executors.cupy.cublas import Gemm
from anydiff.executors.cupy.fused_loops import combining_subkernels, copy_subkernels
from anydiff.executors.cupy.subkernels import (
    THREADS,
    VECTOR_LANES,
    GpuTarget,
    Subkernel,
    SubkernelWriter,
    ceil_div,
    temporary,
)
from anydiff.ir import dtypes

# The least multiply-adds for which cuBLAS pays, and the least uses of each element for which a dense copy does.
_MIN_WORK_AND_REUSE = {"plain": (2**27, 512), "tensor cores": (2**24, 32)}
_MAX_BLAS_SIZE = 2**31 - 1
_TILE_SIDES = (16, 32, 64, 128)
_PANEL = 2048  # elements of the longer side in shared memory at once
_MIN_REPACKED_REUSE = 256

# The cost model, in cycles.
_LOAD_LATENCY = 700
_SECOND_PASS = 4000
_MULTIPLY_ADDS_A_CYCLE = {1: 48, 2: 64, 4: 80}  # of a multiprocessor, by the squares of 4 x 4 that a thread has
_BYTES_A_CYCLE = 16  # of a multiprocessor, from the second-level cache


def contraction_launches(launch: ContractionLaunch, target: GpuTarget) -> list[Launch]:
    launch = _arranged(launch)
    return _on_cublas(launch, target) or _generated(launch, target)


def _arranged(launch: ContractionLaunch) -> ContractionLaunch:
    """With the result's innermost dim among the columns, and each group's dims merged where they can be."""
    (a, b), (c,) = launch.reads, launch.writes
    rows, columns = launch.rows, launch.columns
    if memory_order(c, [*rows, *columns])[-1] in rows:
        a, b, rows, columns = b, a, columns, rows
    groups = [
        memory_order(max(views, key=footprint), dims)
        for dims, views in [(launch.batch, [c]), (rows, [c, a]), (columns, [c, b]), (launch.inner, [a, b])]
    ]
    labels = [number for number, group in enumerate(groups) for _ in group]
    (a, b, c), kept = coalesce([x.select(list(itertools.chain(*groups))) for x in (a, b, c)], labels)
    ends = [sum(labels[dim] < number for dim in kept) for number in range(5)]
    return ContractionLaunch(launch.origins, [a, b], [c], *itertools.starmap(range, itertools.pairwise(ends)))


def _dense_like(view: StridedView, *groups: Sequence[int]) -> tuple[StridedView, list[int]]:
    """A new array to stand for `view`, with those groups of dims in that order. Also returns the dims."""
    dims = list(itertools.chain(*groups))
    new = temporary(view.dtype, *view.select(dims).shape)
    strides = dict(zip(dims, new.strides, strict=True))
    return StridedView(new.buffer, 0, view.shape, tuple(strides.get(dim, 0) for dim in range(len(view.shape)))), dims


def _as_matrices(view: StridedView, batch: range, rows: range, columns: range) -> StridedView | None:
    """As (batch, rows, columns), if cuBLAS can address it."""
    groups = [coalesce([view.select(dims)])[0][0] for dims in (batch, rows, columns)]
    if any(len(group.shape) > 1 for group in groups):
        return None
    shape, strides = zip(*((math.prod(group.shape), sum(group.strides)) for group in groups), strict=True)
    fits = any(strides[near] == 1 and shape[near] <= strides[3 - near] <= _MAX_BLAS_SIZE for near in (1, 2))
    return StridedView(view.buffer, view.offset, shape, strides) if fits and strides[0] >= 0 else None


def _on_cublas(launch: ContractionLaunch, target: GpuTarget) -> list[Launch]:
    """Nothing, if it would not pay. For a convolution's windows, the dense copy is im2col."""
    (a, b), (c,) = launch.reads, launch.writes
    batch, rows, columns, inner = groups = launch.batch, launch.rows, launch.columns, launch.inner
    tf32 = target.tf32 and a.dtype == dtypes.float32
    uses_tensor_cores = target.architecture >= 80 and (tf32 or dtypes.is_narrow(a.dtype))
    work, reuse = _MIN_WORK_AND_REUSE["tensor cores" if uses_tensor_cores else "plain"]
    is_supported = (uses_tensor_cores or not dtypes.is_narrow(a.dtype)) and max(map(launch.extent, groups)) < 2**31
    if math.prod(a.shape) < work or not is_supported:
        return []
    before, after, matrices = list[Launch](), list[Launch](), []
    for view, own, other in [(a, (rows, inner), columns), (b, (inner, columns), rows), (c, (rows, columns), inner)]:
        found = _as_matrices(view, batch, *own)
        # cuBLAS would write a stored value even after a check had failed.
        if found is None or (view is c and (found.strides[2] != 1 or c.buffer.storage.kind == "input")):
            if launch.extent(other) < reuse:
                return []
            is_transposed = view is not c and memory_order(view, [*own[0], *own[1]])[-1] in own[0]
            copy, dims = _dense_like(view, batch, *own[:: -1 if is_transposed else 1])
            if view is c:
                after += copy_subkernels(launch, copy.select(dims), view.select(dims), target)
            else:
                before += copy_subkernels(launch, view.select(dims), copy.select(dims), target)
            found = _as_matrices(copy, batch, *own)
        assert found is not None
        matrices.append(found)
    kind, extent = describe(launch)
    return [
        *before,
        Gemm(launch.origins, matrices[:2], matrices[2:], tf32, label=(f"{kind} on cuBLAS", extent)),
        *after,
    ]


class _BlockTiling(NamedTuple):
    rows: int
    columns: int
    down: int  # a thread's squares of 4 x 4
    across: int
    parts: int  # of the inner dims (split-K)

    @property
    def depth(self) -> int:
        return _PANEL // max(self.rows, self.columns)

    def blocks(self, batch: int, rows: int, columns: int) -> int:
        return batch * ceil_div(rows, self.rows) * ceil_div(columns, self.columns) * self.parts

    def steps(self, inner: int) -> int:
        return ceil_div(ceil_div(inner, self.depth), self.parts)

    def cycles(self, batch: int, rows: int, columns: int, inner: int, processors: int) -> float:
        blocks, depth = self.blocks(batch, rows, columns), min(self.depth, inner)
        arithmetic = self.rows * self.columns * depth / _MULTIPLY_ADDS_A_CYCLE[self.down * self.across]
        step = max(arithmetic, 4 * (self.rows + self.columns) * depth / _BYTES_A_CYCLE)
        busy = ceil_div(blocks, processors) * (self.steps(inner) * step + 4 * self.rows * self.columns / _BYTES_A_CYCLE)
        waiting = ceil_div(blocks, 2 * processors) * (self.steps(inner) + 1) * _LOAD_LATENCY
        partials = 4 * batch * rows * columns * self.parts / (_BYTES_A_CYCLE * processors)
        return math.hypot(busy, waiting) + (_SECOND_PASS + partials) * (self.parts > 1)


def _tilings(inner: int, itemsize: int) -> list[_BlockTiling]:
    sides = _TILE_SIDES[: 3 if itemsize == 8 else None]  # larger tiles of float64 would not fit in registers
    tilings = (
        _BlockTiling(rows, columns, 1 + (rows > 64), 1 + (columns > 64), 2**power)
        for rows, columns, power in itertools.product(sides, sides, range(10))
    )
    return [tiling for tiling in tilings if tiling.parts <= ceil_div(inner, tiling.depth)]


@functools.lru_cache(1024)
def _best_tiling(batch: int, rows: int, columns: int, inner: int, itemsize: int, processors: int) -> _BlockTiling:
    best = min(_tilings(inner, itemsize), key=lambda tiling: tiling.cycles(batch, rows, columns, inner, processors))
    return best._replace(parts=ceil_div(inner, best.steps(inner) * best.depth))


def _generated(launch: ContractionLaunch, target: GpuTarget) -> list[Launch]:
    batch, rows, columns, inner = groups = launch.batch, launch.rows, launch.columns, launch.inner
    (c,), reads, before = launch.writes, list(launch.reads), list[Launch]()
    for side, (own, other) in enumerate([(rows, columns), (columns, rows)]):
        view = reads[side]
        is_scattered = 1 not in (abs(view.strides[own[-1]]), abs(view.strides[inner[-1]]))
        # Such as a convolution's weight, whose taps are innermost. Windows overlap, so their copy would be larger.
        if is_scattered and launch.extent(other) >= _MIN_REPACKED_REUSE and footprint(view) <= view.buffer.storage.size:
            reads[side], dims = _dense_like(view, batch, inner, own)
            before += copy_subkernels(launch, view.select(dims), reads[side].select(dims), target)
    tiling = _best_tiling(*map(launch.extent, groups), c.dtype.itemsize, target.processors)
    if tiling.parts == 1:
        return [*before, _subkernel(ContractionLaunch(launch.origins, reads, [c], *groups), tiling, target)]
    result = c.select(range(inner.start))
    partials = temporary(c.dtype, tiling.parts, *result.shape)
    first = StridedView(partials.buffer, 0, c.shape, partials.strides[1:] + (0,) * len(inner))
    subkernel = _subkernel(ContractionLaunch(launch.origins, reads, [first], *groups), tiling, target)
    return [*before, subkernel, *combining_subkernels(launch, {partials: (result, "add")}, target)]


def _subkernel(launch: ContractionLaunch, tiling: _BlockTiling, target: GpuTarget) -> Subkernel:
    writer, (c,), inner = SubkernelWriter(launch), launch.writes, launch.inner
    batch, rows, columns, depth = map(launch.extent, (launch.batch, launch.rows, launch.columns, inner))
    type_, lines = stored_type(c.dtype), writer.lines

    def offset(name: str, view: StridedView, dims: range) -> str:
        (group,), _ = coalesce([view.select(dims)])
        names = [f"i{dim}" for dim in range(len(group.shape))]
        body = f"{writer.located('at', names, group.shape)} return {writer.offset(names, group.strides)};"
        return f"const auto {name} = [&](I at) -> I {{ {body} }};"

    counts = [tiling.parts, batch, ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)]
    length, n_depth = writer.number(tiling.steps(depth) * tiling.depth), writer.number(depth)
    lines += [
        writer.located("block", ["part", "item", "down", "across"], counts),
        f"const I row = down * {tiling.rows}, rows = {writer.number(rows)};",
        f"const I column = across * {tiling.columns}, columns = {writer.number(columns)};",
        f"const I first = part * {length}, end = first + {length} < {n_depth} ? first + {length} : {n_depth};",
        f"{type_} *const a_panel = ({type_} *)shared, *const b_panel = a_panel + {tiling.rows * tiling.depth};",
    ]
    sides = zip("ab", launch.reads, (launch.rows, launch.columns), tiling[:2], ("row", "column"), strict=True)
    fetches = ""
    for name, view, own, size, first in sides:
        is_along_k = memory_order(view, [own[-1], inner[-1]])[-1] == inner[-1]
        flags = str([is_along_k, target.is_vectorizable(view, (inner if is_along_k else own)[-1])])[1:-1].lower()
        stored, widened = stored_type(view.dtype), f"ad_from_{view.dtype.name}(x)" if view.dtype != c.dtype else "x"
        lines += [
            offset(f"{name}_{key}", view, dims) for key, dims in [("item", launch.batch), ("own", own), ("k", inner)]
        ]
        lines.append(f"{stored} *const {name}_array = {writer.reading(view)} + {name}_item(item);")
        lines.append(f"ad_panel<{type_}, I, {size}, {tiling.depth}, {flags}> {name}({name}_own, {first}, {first}s);")
        fetches += f"{name}.fetch({name}_array, {name}_k, []({stored} x) {{ return {widened}; }}, k, end); "
    if target.is_vectorizable(c, launch.columns[-1]):
        store = "if (n < columns) ad_vector_at(c_row + c_column(n)) = sums;"
    else:
        each_lane = f"AD_UNROLL for (int q = 0; q < {VECTOR_LANES}; q++)"
        store = f"{each_lane} if (n + q < columns) c_row[c_column(n + q)] = sums.at[q];"
    tile_sizes = f"{tiling.rows}, {tiling.columns}, {tiling.depth}, {tiling.down}, {tiling.across}"
    lines += [
        f"ad_block_tile<{type_}, {tile_sizes}> tile;",
        f"const auto fetch = [&](I k) {{ {fetches}}};",
        "fetch(first);",
        "#pragma unroll 1",
        f"for (I k = first; k < end; k += {tiling.depth}) {{",
        "__syncthreads();",
        "a.put(a_panel), b.put(b_panel);",
        "__syncthreads();",
        f"fetch(k + {tiling.depth});",
        "tile.multiply<decltype(a), decltype(b)>(a_panel, b_panel, end - k);",
        "}",
        offset("c_item", c, launch.batch),
        offset("c_own", c, launch.rows),
        offset("c_column", c, launch.columns),
        f"{type_} *const c = {writer.writing(c)} + (c_item(item) + part * {writer.number(batch * rows * columns)});",
        f"tile.finish(a_panel, [&](I m, I n, ad_vector<{type_}> sums) {{",
        "m += row, n += column;",
        "if (m >= rows) return;",
        f"{type_} *const c_row = c + c_own(m);",
        store,
        "});",
    ]
    shared = max((tiling.rows + tiling.columns) * tiling.depth, 16 * THREADS)
    return writer.subkernel(tiling.blocks(batch, rows, columns), shared * c.dtype.itemsize, is_contraction=True)
