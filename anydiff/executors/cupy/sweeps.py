"""Tasks for pointwise kernels and reductions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from anydiff.executors.compiler.expressions import register_type, render, stored_type, total_type, unit_literal
from anydiff.executors.compiler.plan import Compute, Launch, Load, Offsets, Store, Strided, Sweep
from anydiff.executors.compiler.strides import memory_order
from anydiff.executors.compiler.sweeps import SweepBuilder
from anydiff.executors.cupy.tasks import (
    PACK,
    THREADS,
    Target,
    Task,
    Writer,
    combined,
    power_of_two,
    rounded_up,
    temporary,
)
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

_WARP = 32
_SECTOR = 8  # elements of float32 in the least that memory delivers
_MAX_UNSPLIT_RUN = 16  # a thread's loads in a reduction, which take about as long as another pass would
_MIN_SPLIT_RUN = 4
_MAX_TOTALS_AT_ONCE = 8  # in shared memory


class SweepWriter(Writer):
    """A thread takes `width` neighbours along the innermost dim at a time."""

    def __init__(self, sweep: Sweep, target: Target, *, may_pack: bool = True) -> None:
        super().__init__(sweep)
        self.sweep, self._located, last = sweep, list[int](), len(sweep.shape) - 1
        self._offsets: dict[tuple[int, ...], str] = {}
        is_large = may_pack and math.prod(sweep.shape) >= 2 * THREADS * target.processors
        self._packed = {place for place in sweep.reads + sweep.writes if is_large and target.is_packed(place, last)}
        self.width = PACK if self._packed else 1

    def _size(self, dim: int) -> int:
        return self.sweep.shape[dim] // (self.width if dim == len(self.sweep.shape) - 1 else 1)

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(map(self._size, dims))

    def locate(self, flat: str, dims: Sequence[int]) -> None:
        self._located, self._offsets = [*self._located, *dims], {}
        self.lines.append(self.located(flat, [f"i{dim}" for dim in dims], list(map(self._size, dims))))

    def forget(self, dims: Sequence[int]) -> None:
        """The scope in which they were located has ended."""
        self._located, self._offsets = [dim for dim in self._located if dim not in dims], {}

    def place_of(self, place: Strided) -> str:
        """The offset of element `q` of the thread's neighbours."""
        if place.strides not in self._offsets:
            last = len(place.shape) - 1 if self.width > 1 else None
            names = [f"(i{dim} * {PACK} + q)" if dim == last else f"i{dim}" for dim in self._located]
            self._offsets[place.strides] = self.offset(names, [place.strides[dim] for dim in self._located])
        return self._offsets[place.strides]

    def moved(self, offsets: Offsets) -> str:
        return self.offset([f"(I)v{value}" for value, _ in offsets], [step for _, step in offsets])

    def for_neighbours(self, *lines: str, count: int | None = None) -> None:
        count = count or self.width
        head = f"AD_UNROLL for (int q = 0; q < {count}; q++) {{" if count > 1 else "{ const int q = 0;"
        self.lines += [head, *lines, "}"]

    def _loaded(self, number: int, load: Load) -> str:
        place, type_ = self.sweep.reads[load.read], stored_type(load.dtype)
        if place.buffer.kind == "constant" and place.buffer.size == 1:
            bits = int.from_bytes(place.buffer.array.tobytes(), "little", signed=True)
            return f"ad_constant<{type_}>({self.word(bits)})"
        at = self.place_of(place) + (f" + {self.moved(load.offsets)}" if load.offsets else "")
        if place.buffer.kind == "counter":
            return f"{self.word(place.offset)} + {at}"
        if place not in self._packed or load.offsets:
            return f"{self.reading(place)}[{at}]"
        self.lines.append(f"ad_pack<{type_}> read{number};")
        self.for_neighbours(f"read{number} = ad_pack_at({self.reading(place)} + ({at}));", count=1)
        return f"read{number}.at[q]"

    def values(self) -> list[str]:
        """Statements that compute each value `n` as `vn`. The packs that they need are loaded now."""
        values, lines = self.sweep.values, []
        for number, value in enumerate(values):
            if isinstance(value, Load):
                text = self._loaded(number, value)
            else:
                operands = [f"v{operand}" for operand in value.operands]
                text = render(value.expression, operands, [values[n].dtype for n in value.operands], value.dtype)
            lines.append(f"const {register_type(value.dtype)} v{number} = {text};")
        return lines

    def compute(self, folding: Sequence[str] = ()) -> None:
        """Every load comes before every store, so that the loads are all under way at once."""
        pairs = enumerate(zip(self.sweep.writes, self.sweep.stores, strict=True))
        plain = {n: (place, store) for n, (place, store) in pairs if not store.combiner}
        self.lines += [f"ad_pack<{stored_type(place.dtype)}> result{n};" for n, (place, _) in plain.items()]
        self.for_neighbours(
            *self.values(), *folding, *(f"result{n}.at[q] = v{s.value};" for n, (_, s) in plain.items())
        )
        for n, (place, _) in plain.items():
            array, at = self.writing(place), self.place_of(place)
            if place in self._packed:
                self.for_neighbours(f"ad_pack_at({array} + ({at})) = result{n};", count=1)
            else:
                self.for_neighbours(f"{array}[{at}] = result{n}.at[q];")


def sweep_tasks(sweep: Sweep, target: Target) -> list[Task]:
    writer = SweepWriter(sweep, target)
    if any(store.combiner for store in sweep.stores):
        return _reduction(writer, target)
    dims = range(len(sweep.shape))
    grid = writer.each("at", writer.count(dims))
    writer.locate("at", dims)
    writer.compute()
    return [writer.task(grid)]


def copy_tasks(owner: Launch | None, source: Strided, result: Strided, target: Target) -> list[Task]:
    builder = SweepBuilder(lambda view: source, ())
    builder.store(result, Store(builder.load(source)))
    sweep = builder.finish(memory_order(result))
    sweep.origins = owner.origins if owner else []
    return sweep_tasks(sweep, target)


def combining_tasks(owner: Launch, totals: Mapping[Strided, tuple[Strided, Combiner]], target: Target) -> list[Task]:
    """For each array of partial results, its reduction over the first dim, and where that goes."""
    shape = next(iter(totals)).shape
    writes = [result._replace(shape=shape, strides=(0, *result.strides)) for result, _ in totals.values()]
    values: list[Load | Compute] = [Load(n, (), partials.dtype) for n, partials in enumerate(totals)]
    stores = [Store(n, combiner) for n, (_, combiner) in enumerate(totals.values())]
    reduced = (True, *[False] * (len(shape) - 1))
    return sweep_tasks(Sweep(owner.origins, list(totals), writes, shape, reduced, values, stores), target)


def total_dtype(dtype: DType) -> DType:
    return dtypes.float64 if dtypes.is_float(dtype) else dtype


def _lanes(count: int, length: int, is_along: bool, width: int, target: Target) -> int:
    """How many of a block's threads share one of `count` reductions of `length` steps."""
    most = power_of_two(length, THREADS)
    if count <= THREADS and count * length <= THREADS * _MAX_UNSPLIT_RUN // (4 if is_along else 1):
        return min(THREADS // power_of_two(count, THREADS), most)  # one block, which can end another kernel
    to_fill = power_of_two(rounded_up(4 * THREADS * target.processors, count), THREADS)
    if is_along:
        return min(max(to_fill, _WARP), most)
    narrow, wide = (THREADS // power_of_two(count, run // width) for run in (_SECTOR, _WARP))
    return min(narrow if length <= narrow * _MAX_UNSPLIT_RUN and to_fill > wide else wide, to_fill, most)


def _reduction(writer: SweepWriter, target: Target) -> list[Task]:
    """A block takes `slots` of the kept positions, and has `lanes` threads for each.

    Neighbouring threads go along the innermost dim. If that leaves too few blocks, the reduced positions are cut
    into parts, and a second task combines those.
    """
    sweep, lines = writer.sweep, writer.lines
    kept, reduced = ([dim for dim, flag in enumerate(sweep.reduced) if flag == wanted] for wanted in (False, True))
    count, length, is_along = writer.count(kept), writer.count(reduced), sweep.reduced[-1]
    lanes = _lanes(count, length, is_along, writer.width, target)
    groups, parts = rounded_up(count, THREADS // lanes), 1
    if length > lanes * _MAX_UNSPLIT_RUN:
        parts = max(min(4 * target.processors // groups, length // (lanes * _MIN_SPLIT_RUN)), 1)
    folds = {n: store.combiner for n, store in enumerate(sweep.stores) if store.combiner}
    width, each = (1, "0") if is_along else (writer.width, "q")

    inner = writer.number((lanes if is_along else THREADS // lanes).bit_length() - 1)
    near, far = f"me & ((1 << {inner}) - 1)", f"me >> {inner}"
    lines.append(
        f"const int me = threadIdx.x, lanes = {writer.number(lanes)}, slots = {writer.number(THREADS // lanes)};"
    )
    lines.append(f"const int lane = {near if is_along else far}, slot = {far if is_along else near};")
    lines.append(writer.located("block", ["part", "group"], [parts, groups]))
    lines.append(f"const I kept = group * slots + slot; const bool is_inside = kept < {writer.number(count)};")
    for n, combiner in folds.items():
        dtype = sweep.writes[n].dtype
        lines.append(f"{total_type(dtype)} total{n}[{width}];")
        writer.for_neighbours(f"total{n}[q] = {unit_literal(combiner, dtype)};", count=width)
    writer.locate("kept", kept)
    # Loads cannot be moved past a store, so unrolling would gain nothing with one.
    lines += ["if (is_inside) {", f"#pragma unroll {4 if len(folds) == len(sweep.stores) else 1}"]
    lines.append(
        f"for (I run = part * lanes + lane; run < {writer.number(length)}; run += {writer.number(parts * lanes)}) {{"
    )
    writer.locate("run", reduced)
    totals = {n: f"total{n}[{each}]" for n in folds}
    writer.compute([f"{totals[n]} = {combined(folds[n], totals[n], f'v{sweep.stores[n].value}')};" for n in folds])
    lines.append("} }")
    writer.forget(reduced)
    shared_bytes = _combine_lanes(writer, folds, width, "1" if is_along else "slots")

    partials, kept_shape = {}, [sweep.shape[dim] for dim in kept]
    lines.append("if (lane || !is_inside) return;")
    for n, combiner in folds.items():
        place = sweep.writes[n]
        if parts > 1:
            partial = temporary(total_dtype(place.dtype), parts, *kept_shape)
            partials[partial] = place.select(kept), combiner
            result = f"{writer.writing(partial)}[(part * {writer.number(count)} + kept) * {width} + q]"
        else:
            result = f"{writer.writing(place)}[{writer.place_of(place)}]"
        writer.for_neighbours(f"{result} = total{n}[q];", count=width)
    return [writer.task(groups * parts, shared_bytes), *(combining_tasks(sweep, partials, target) if partials else ())]


def _combine_lanes(writer: SweepWriter, folds: Mapping[int, Combiner], width: int, gap: str) -> int:
    """Leaves the totals in lane 0, by a tree in shared memory. Returns the bytes that this takes."""
    totals = [(n, f"total{n}[{q}]") for n in folds for q in range(width)]
    for first in range(0, len(totals), _MAX_TOTALS_AT_ONCE):
        stores, steps = [], []
        for row, (n, total) in enumerate(totals[first : first + _MAX_TOTALS_AT_ONCE]):
            tree = f"(({total_type(writer.sweep.writes[n].dtype)} *)(shared + {8 * THREADS * row}))"
            stores.append(f"{tree}[me] = {total};")
            steps.append(f"{tree}[me] = {total} = {combined(folds[n], total, f'{tree}[me + half * {gap}]')};")
        writer.lines += ["__syncthreads(); /* the rows are used again */"] * bool(first) + stores
        writer.lines += ["for (int half = lanes / 2; half > 0; half /= 2) {", "__syncthreads();"]
        writer.lines += ["if (lane < half) {", *steps, "} }"]
    return 8 * THREADS * min(len(totals), _MAX_TOTALS_AT_ONCE)
