"""Subkernels for fused loops: pointwise work and reductions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from anydiff.executors.compiler.expressions import (
    accumulator_type,
    c_text,
    combined,
    identity_literal,
    register_type,
    stored_type,
)
from anydiff.executors.compiler.fused_loops import FusedLoopBuilder
from anydiff.executors.compiler.plan import Compute, FusedLoop, Launch, Load, Offsets, Store, StridedView
from anydiff.executors.compiler.strides import memory_order
from anydiff.executors.cupy.subkernels import (
    THREADS,
    VECTOR_LANES,
    GpuTarget,
    Subkernel,
    SubkernelWriter,
    ceil_div,
    power_of_two,
    temporary,
)
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

_WARP = 32
_SECTOR = 8  # elements of float32 in the least that memory delivers
_MAX_UNSPLIT_RUN = 16  # a thread's loads in a reduction, which take about as long as another pass would
_MIN_SPLIT_RUN = 4
_MAX_ACCUMULATORS_AT_ONCE = 8  # in shared memory


class CudaLoopWriter(SubkernelWriter):
    """A thread takes `width` neighbours along the innermost dim at a time."""

    def __init__(self, fused: FusedLoop, target: GpuTarget, *, may_vectorize: bool = True) -> None:
        super().__init__(fused)
        self.fused, self._located, last = fused, list[int](), len(fused.shape) - 1
        self._offsets: dict[tuple[int, ...], str] = {}
        is_large = may_vectorize and math.prod(fused.shape) >= 2 * THREADS * target.processors
        self._vectorized = {
            view for view in fused.reads + fused.writes if is_large and target.is_vectorizable(view, last)
        }
        self.width = VECTOR_LANES if self._vectorized else 1

    def _size(self, dim: int) -> int:
        return self.fused.shape[dim] // (self.width if dim == len(self.fused.shape) - 1 else 1)

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(map(self._size, dims))

    def locate(self, flat: str, dims: Sequence[int]) -> None:
        self._located, self._offsets = [*self._located, *dims], {}
        self.lines.append(self.located(flat, [f"i{dim}" for dim in dims], list(map(self._size, dims))))

    def forget(self, dims: Sequence[int]) -> None:
        """The scope in which they were located has ended."""
        self._located, self._offsets = [dim for dim in self._located if dim not in dims], {}

    def offset_of(self, view: StridedView) -> str:
        """The offset of element `q` of the thread's neighbours."""
        if view.strides not in self._offsets:
            last = len(view.shape) - 1 if self.width > 1 else None
            names = [f"(i{dim} * {VECTOR_LANES} + q)" if dim == last else f"i{dim}" for dim in self._located]
            self._offsets[view.strides] = self.offset(names, [view.strides[dim] for dim in self._located])
        return self._offsets[view.strides]

    def moved(self, offsets: Offsets) -> str:
        return self.offset([f"(I)v{value}" for value, _ in offsets], [step for _, step in offsets])

    def for_neighbours(self, *lines: str, count: int | None = None) -> None:
        count = count or self.width
        head = f"AD_UNROLL for (int q = 0; q < {count}; q++) {{" if count > 1 else "{ const int q = 0;"
        self.lines += [head, *lines, "}"]

    def _loaded(self, number: int, load: Load) -> str:
        view, type_ = self.fused.reads[load.read], stored_type(load.dtype)
        if view.buffer.kind == "constant" and view.buffer.size == 1:
            bits = int.from_bytes(view.buffer.array.tobytes(), "little", signed=True)
            return f"ad_constant<{type_}>({self.word(bits)})"
        at = self.offset_of(view) + (f" + {self.moved(load.offsets)}" if load.offsets else "")
        if view.buffer.kind == "iota":
            return f"{self.word(view.offset)} + {at}"
        if view.buffer.storage.kind == "iota":  # a window of one, which begins at address 0
            return f"({self.word(view)} >> 3) + {at}"
        if view not in self._vectorized or load.offsets:
            return f"{self.reading(view)}[{at}]"
        self.lines.append(f"ad_vector<{type_}> read{number};")
        self.for_neighbours(f"read{number} = ad_vector_at({self.reading(view)} + ({at}));", count=1)
        return f"read{number}.at[q]"

    def values(self) -> list[str]:
        """Statements that compute each value `n` as `vn`. The vectors that they need are loaded now."""
        values, lines = self.fused.values, []
        for number, value in enumerate(values):
            if isinstance(value, Load):
                text = self._loaded(number, value)
            else:
                operands = [f"v{operand}" for operand in value.operands]
                text = c_text(value.expression, operands)
            lines.append(f"const {register_type(value.dtype)} v{number} = {text};")
        return lines

    def compute(self, reducing: Sequence[str] = ()) -> None:
        """Every load comes before every store, so that the loads are all under way at once."""
        pairs = enumerate(zip(self.fused.writes, self.fused.stores, strict=True))
        plain = {n: (view, store) for n, (view, store) in pairs if not store.combiner}
        self.lines += [f"ad_vector<{stored_type(view.dtype)}> result{n};" for n, (view, _) in plain.items()]
        self.for_neighbours(
            *self.values(), *reducing, *(f"result{n}.at[q] = v{s.value};" for n, (_, s) in plain.items())
        )
        for n, (view, _) in plain.items():
            array, at = self.writing(view), self.offset_of(view)
            if view in self._vectorized:
                self.for_neighbours(f"ad_vector_at({array} + ({at})) = result{n};", count=1)
            else:
                self.for_neighbours(f"{array}[{at}] = result{n}.at[q];")


def fused_loop_subkernels(fused: FusedLoop, target: GpuTarget) -> list[Subkernel]:
    writer = CudaLoopWriter(fused, target)
    if any(store.combiner for store in fused.stores):
        return _reduction(writer, target)
    dims = range(len(fused.shape))
    grid = writer.each("at", writer.count(dims))
    writer.locate("at", dims)
    writer.compute()
    return [writer.subkernel(grid)]


def copy_subkernels(
    owner: Launch | None, source: StridedView, result: StridedView, target: GpuTarget
) -> list[Subkernel]:
    builder = FusedLoopBuilder(lambda view: source, ())
    builder.store(result, Store(builder.load(source)))
    fused = builder.finish(memory_order(result))
    fused.origins = owner.origins if owner else []
    return fused_loop_subkernels(fused, target)


def combining_subkernels(
    owner: Launch, partials: Mapping[StridedView, tuple[StridedView, Combiner]], target: GpuTarget
) -> list[Subkernel]:
    """For each array of partial results, its reduction over the first dim, and where that goes."""
    shape = next(iter(partials)).shape
    writes = [result._replace(shape=shape, strides=(0, *result.strides)) for result, _ in partials.values()]
    values: list[Load | Compute] = [Load(n, (), partial.dtype) for n, partial in enumerate(partials)]
    stores = [Store(n, combiner) for n, (_, combiner) in enumerate(partials.values())]
    reduced = (True, *[False] * (len(shape) - 1))
    return fused_loop_subkernels(
        FusedLoop(owner.origins, list(partials), writes, shape, reduced, values, stores), target
    )


def accumulator_dtype(dtype: DType) -> DType:
    return dtypes.float64 if dtypes.is_float(dtype) else dtype


def _lanes(count: int, length: int, is_along: bool, width: int, target: GpuTarget) -> int:
    """How many of a block's threads share one of `count` reductions of `length` elements."""
    max_lanes = power_of_two(length, THREADS)
    if count <= THREADS and count * length <= THREADS * _MAX_UNSPLIT_RUN // (4 if is_along else 1):
        return min(THREADS // power_of_two(count, THREADS), max_lanes)  # one block, which can end another kernel
    to_fill = power_of_two(ceil_div(4 * THREADS * target.processors, count), THREADS)
    if is_along:
        return min(max(to_fill, _WARP), max_lanes)
    narrow, wide = (THREADS // power_of_two(count, run // width) for run in (_SECTOR, _WARP))
    return min(narrow if length <= narrow * _MAX_UNSPLIT_RUN and to_fill > wide else wide, to_fill, max_lanes)


def _reduction(writer: CudaLoopWriter, target: GpuTarget) -> list[Subkernel]:
    """A block takes `slots` of the positions that are not reduced, and has `lanes` threads for each.

    Neighbouring threads go along the innermost dim. If that leaves too few blocks, the reduction is split into parts,
    and a second subkernel combines those.
    """
    fused, lines = writer.fused, writer.lines
    kept, reduced = ([dim for dim, flag in enumerate(fused.reduced) if flag == wanted] for wanted in (False, True))
    count, length, is_along = writer.count(kept), writer.count(reduced), fused.reduced[-1]
    lanes = _lanes(count, length, is_along, writer.width, target)
    groups, parts = ceil_div(count, THREADS // lanes), 1
    if length > lanes * _MAX_UNSPLIT_RUN:
        parts = max(min(4 * target.processors // groups, length // (lanes * _MIN_SPLIT_RUN)), 1)
    reductions = {n: store.combiner for n, store in enumerate(fused.stores) if store.combiner}
    width, each = (1, "0") if is_along else (writer.width, "q")

    inner = writer.number((lanes if is_along else THREADS // lanes).bit_length() - 1)
    near, far = f"me & ((1 << {inner}) - 1)", f"me >> {inner}"
    lines.append(
        f"const int me = threadIdx.x, lanes = {writer.number(lanes)}, slots = {writer.number(THREADS // lanes)};"
    )
    lines.append(f"const int lane = {near if is_along else far}, slot = {far if is_along else near};")
    lines.append(writer.located("block", ["part", "group"], [parts, groups]))
    lines.append(f"const I kept = group * slots + slot; const bool is_inside = kept < {writer.number(count)};")
    for n, combiner in reductions.items():
        dtype = fused.writes[n].dtype
        lines.append(f"{accumulator_type(dtype)} acc{n}[{width}];")
        writer.for_neighbours(f"acc{n}[q] = {identity_literal(combiner, dtype)};", count=width)
    writer.locate("kept", kept)
    # Loads cannot be moved past a store, so unrolling would gain nothing with one.
    lines += ["if (is_inside) {", f"#pragma unroll {4 if len(reductions) == len(fused.stores) else 1}"]
    lines.append(
        f"for (I run = part * lanes + lane; run < {writer.number(length)}; run += {writer.number(parts * lanes)}) {{"
    )
    writer.locate("run", reduced)
    writer.compute([_accumulating(fused, n, f"acc{n}[{each}]", f"v{fused.stores[n].value}") for n in reductions])
    lines.append("} }")
    writer.forget(reduced)
    shared_bytes = _combine_lanes(writer, reductions, width, "1" if is_along else "slots")

    partials, kept_shape = {}, [fused.shape[dim] for dim in kept]
    lines.append("if (lane || !is_inside) return;")
    for n, combiner in reductions.items():
        view = fused.writes[n]
        if parts > 1:
            partial = temporary(accumulator_dtype(view.dtype), parts, *kept_shape)
            partials[partial] = view.select(kept), combiner
            result = f"{writer.writing(partial)}[(part * {writer.number(count)} + kept) * {width} + q]"
        else:
            result = f"{writer.writing(view)}[{writer.offset_of(view)}]"
        writer.for_neighbours(f"{result} = acc{n}[q];", count=width)
    return [
        writer.subkernel(groups * parts, shared_bytes),
        *(combining_subkernels(fused, partials, target) if partials else ()),
    ]


def _accumulating(fused: FusedLoop, store: int, accumulator: str, value: str) -> str:
    return f"{accumulator} = {combined(fused.stores[store].combiner, fused.writes[store].dtype, accumulator, value)};"


def _combine_lanes(writer: CudaLoopWriter, reductions: Mapping[int, Combiner], width: int, gap: str) -> int:
    """Leaves the results in lane 0, by a tree in shared memory. Returns the bytes that this takes."""
    accumulators = [(n, f"acc{n}[{q}]") for n in reductions for q in range(width)]
    for first in range(0, len(accumulators), _MAX_ACCUMULATORS_AT_ONCE):
        stores, steps = [], []
        for row, (n, acc) in enumerate(accumulators[first : first + _MAX_ACCUMULATORS_AT_ONCE]):
            tree = f"(({accumulator_type(writer.fused.writes[n].dtype)} *)(shared + {8 * THREADS * row}))"
            stores.append(f"{tree}[me] = {acc};")
            steps.append(f"{tree}[me] = {_accumulating(writer.fused, n, acc, f'{tree}[me + half * {gap}]')}")
        writer.lines += ["__syncthreads(); /* the rows are used again */"] * bool(first) + stores
        writer.lines += ["for (int half = lanes / 2; half > 0; half /= 2) {", "__syncthreads();"]
        writer.lines += ["if (lane < half) {", *steps, "} }"]
    return 8 * THREADS * min(len(accumulators), _MAX_ACCUMULATORS_AT_ONCE)
