"""Products. Large dense ones go to cuBLAS. The rest are tasks, which read any strides and can share a kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.plan import Contraction, Launch, Strided
from anydiff.executors.compiler.report import describe
from anydiff.executors.compiler.strides import coalesce, footprint, memory_order
from anydiff.executors.cupy.cublas import Gemm
from anydiff.executors.cupy.sweeps import combining_tasks, copy_tasks
from anydiff.executors.cupy.tasks import PACK, THREADS, Target, Task, Writer, rounded_up, temporary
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


def product_launches(launch: Contraction, target: Target) -> list[Launch]:
    launch = _arranged(launch)
    return _on_cublas(launch, target) or _generated(launch, target)


def _arranged(launch: Contraction) -> Contraction:
    """With the result's innermost dim among the columns, and each group's dims merged where they can be."""
    (a, b), (c,) = launch.reads, launch.writes
    rows, columns = launch.rows, launch.columns
    if memory_order(c, [*rows, *columns])[-1] in rows:
        a, b, rows, columns = b, a, columns, rows
    groups = [
        memory_order(max(places, key=footprint), dims)
        for dims, places in [(launch.batch, [c]), (rows, [c, a]), (columns, [c, b]), (launch.inner, [a, b])]
    ]
    labels = [number for number, group in enumerate(groups) for _ in group]
    (a, b, c), kept = coalesce([x.select(list(itertools.chain(*groups))) for x in (a, b, c)], labels)
    ends = [sum(labels[dim] < number for dim in kept) for number in range(5)]
    return Contraction(launch.origins, [a, b], [c], *itertools.starmap(range, itertools.pairwise(ends)))


def _dense_like(place: Strided, *groups: Sequence[int]) -> tuple[Strided, list[int]]:
    """A new array to stand for `place`, with those groups of dims in that order. Also returns the dims."""
    dims = list(itertools.chain(*groups))
    new = temporary(place.dtype, *place.select(dims).shape)
    strides = dict(zip(dims, new.strides, strict=True))
    return Strided(new.buffer, 0, place.shape, tuple(strides.get(dim, 0) for dim in range(len(place.shape)))), dims


def _as_matrices(place: Strided, batch: range, rows: range, columns: range) -> Strided | None:
    """As (batch, rows, columns), if cuBLAS can address it."""
    groups = [coalesce([place.select(dims)])[0][0] for dims in (batch, rows, columns)]
    if any(len(group.shape) > 1 for group in groups):
        return None
    shape, strides = zip(*((math.prod(group.shape), sum(group.strides)) for group in groups), strict=True)
    fits = any(strides[near] == 1 and shape[near] <= strides[3 - near] <= _MAX_BLAS_SIZE for near in (1, 2))
    return Strided(place.buffer, place.offset, shape, strides) if fits and strides[0] >= 0 else None


def _on_cublas(launch: Contraction, target: Target) -> list[Launch]:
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
    for place, own, other in [(a, (rows, inner), columns), (b, (inner, columns), rows), (c, (rows, columns), inner)]:
        found = _as_matrices(place, batch, *own)
        # cuBLAS would write a stored value even after a check had failed.
        if found is None or (place is c and (found.strides[2] != 1 or c.buffer.storage.kind == "input")):
            if launch.extent(other) < reuse:
                return []
            is_transposed = place is not c and memory_order(place, [*own[0], *own[1]])[-1] in own[0]
            copy, dims = _dense_like(place, batch, *own[:: -1 if is_transposed else 1])
            if place is c:
                after += copy_tasks(launch, copy.select(dims), place.select(dims), target)
            else:
                before += copy_tasks(launch, place.select(dims), copy.select(dims), target)
            found = _as_matrices(copy, batch, *own)
        assert found is not None
        matrices.append(found)
    kind, extent = describe(launch)
    return [
        *before,
        Gemm(launch.origins, matrices[:2], matrices[2:], tf32, label=(f"{kind} on cuBLAS", extent)),
        *after,
    ]


class _Tiling(NamedTuple):
    rows: int
    columns: int
    down: int  # a thread's squares of 4 x 4
    across: int
    parts: int  # that the inner dims are cut into

    @property
    def depth(self) -> int:
        return _PANEL // max(self.rows, self.columns)

    def blocks(self, batch: int, rows: int, columns: int) -> int:
        return batch * rounded_up(rows, self.rows) * rounded_up(columns, self.columns) * self.parts

    def steps(self, inner: int) -> int:
        return rounded_up(rounded_up(inner, self.depth), self.parts)

    def cycles(self, batch: int, rows: int, columns: int, inner: int, processors: int) -> float:
        blocks, depth = self.blocks(batch, rows, columns), min(self.depth, inner)
        arithmetic = self.rows * self.columns * depth / _MULTIPLY_ADDS_A_CYCLE[self.down * self.across]
        step = max(arithmetic, 4 * (self.rows + self.columns) * depth / _BYTES_A_CYCLE)
        busy = rounded_up(blocks, processors) * (
            self.steps(inner) * step + 4 * self.rows * self.columns / _BYTES_A_CYCLE
        )
        waiting = rounded_up(blocks, 2 * processors) * (self.steps(inner) + 1) * _LOAD_LATENCY
        partials = 4 * batch * rows * columns * self.parts / (_BYTES_A_CYCLE * processors)
        return math.hypot(busy, waiting) + (_SECOND_PASS + partials) * (self.parts > 1)


def _tilings(inner: int, itemsize: int) -> list[_Tiling]:
    sides = _TILE_SIDES[: 3 if itemsize == 8 else None]  # larger tiles of float64 would not fit in registers
    tilings = (
        _Tiling(rows, columns, 1 + (rows > 64), 1 + (columns > 64), 2**power)
        for rows, columns, power in itertools.product(sides, sides, range(10))
    )
    return [tiling for tiling in tilings if tiling.parts <= rounded_up(inner, tiling.depth)]


@functools.lru_cache(1024)
def _best_tiling(batch: int, rows: int, columns: int, inner: int, itemsize: int, processors: int) -> _Tiling:
    best = min(_tilings(inner, itemsize), key=lambda tiling: tiling.cycles(batch, rows, columns, inner, processors))
    return best._replace(parts=rounded_up(inner, best.steps(inner) * best.depth))


def _generated(launch: Contraction, target: Target) -> list[Launch]:
    batch, rows, columns, inner = groups = launch.batch, launch.rows, launch.columns, launch.inner
    (c,), reads, before = launch.writes, list(launch.reads), list[Launch]()
    for side, (own, other) in enumerate([(rows, columns), (columns, rows)]):
        place = reads[side]
        is_scattered = 1 not in (abs(place.strides[own[-1]]), abs(place.strides[inner[-1]]))
        # Such as a convolution's weight, whose taps are innermost. Windows overlap, so their copy would be larger.
        if (
            is_scattered
            and launch.extent(other) >= _MIN_REPACKED_REUSE
            and footprint(place) <= place.buffer.storage.size
        ):
            reads[side], dims = _dense_like(place, batch, inner, own)
            before += copy_tasks(launch, place.select(dims), reads[side].select(dims), target)
    tiling = _best_tiling(*map(launch.extent, groups), c.dtype.itemsize, target.processors)
    if tiling.parts == 1:
        return [*before, _task(Contraction(launch.origins, reads, [c], *groups), tiling, target)]
    result = c.select(range(inner.start))
    partials = temporary(c.dtype, tiling.parts, *result.shape)
    first = Strided(partials.buffer, 0, c.shape, partials.strides[1:] + (0,) * len(inner))
    task = _task(Contraction(launch.origins, reads, [first], *groups), tiling, target)
    return [*before, task, *combining_tasks(launch, {partials: (result, "add")}, target)]


def _task(launch: Contraction, tiling: _Tiling, target: Target) -> Task:
    writer, (c,), inner = Writer(launch), launch.writes, launch.inner
    batch, rows, columns, depth = map(launch.extent, (launch.batch, launch.rows, launch.columns, inner))
    type_, lines = stored_type(c.dtype), writer.lines

    def offset(name: str, place: Strided, dims: range) -> str:
        (group,), _ = coalesce([place.select(dims)])
        names = [f"i{dim}" for dim in range(len(group.shape))]
        body = f"{writer.located('at', names, group.shape)} return {writer.offset(names, group.strides)};"
        return f"const auto {name} = [&](I at) -> I {{ {body} }};"

    counts = [tiling.parts, batch, rounded_up(rows, tiling.rows), rounded_up(columns, tiling.columns)]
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
    for name, place, own, size, first in sides:
        is_along_k = memory_order(place, [own[-1], inner[-1]])[-1] == inner[-1]
        flags = str([is_along_k, target.is_packed(place, (inner if is_along_k else own)[-1])])[1:-1].lower()
        stored, widened = stored_type(place.dtype), f"ad_from_{place.dtype.name}(x)" if place.dtype != c.dtype else "x"
        lines += [
            offset(f"{name}_{key}", place, dims) for key, dims in [("item", launch.batch), ("own", own), ("k", inner)]
        ]
        lines.append(f"{stored} *const {name}_array = {writer.reading(place)} + {name}_item(item);")
        lines.append(f"ad_panel<{type_}, I, {size}, {tiling.depth}, {flags}> {name}({name}_own, {first}, {first}s);")
        fetches += f"{name}.fetch({name}_array, {name}_k, []({stored} x) {{ return {widened}; }}, k, end); "
    if target.is_packed(c, launch.columns[-1]):
        store = "if (n < columns) ad_pack_at(c_row + c_column(n)) = sums;"
    else:
        store = f"AD_UNROLL for (int q = 0; q < {PACK}; q++) if (n + q < columns) c_row[c_column(n + q)] = sums.at[q];"
    lines += [
        f"ad_tile<{type_}, {tiling.rows}, {tiling.columns}, {tiling.depth}, {tiling.down}, {tiling.across}> tile;",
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
        f"tile.finish(a_panel, [&](I m, I n, ad_pack<{type_}> sums) {{",
        "m += row, n += column;",
        "if (m >= rows) return;",
        f"{type_} *const c_row = c + c_own(m);",
        store,
        "});",
    ]
    shared = max((tiling.rows + tiling.columns) * tiling.depth, 16 * THREADS)
    return writer.task(tiling.blocks(batch, rows, columns), shared * c.dtype.itemsize, is_product=True)
