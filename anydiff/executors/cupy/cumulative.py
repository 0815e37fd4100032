"""Subkernels for cumulative sums and products."""

from __future__ import annotations

import functools

from anydiff.executors.compiler.expressions import accumulator_type, combined, identity_literal
from anydiff.executors.compiler.plan import CumulativeLaunch, StridedView
from anydiff.executors.cupy.fused_loops import accumulator_dtype
from anydiff.executors.cupy.subkernels import (
    THREADS,
    GpuTarget,
    Subkernel,
    SubkernelWriter,
    ceil_div,
    power_of_two,
    temporary,
)
from anydiff.ir import dtypes

_RUN = 8  # elements of a thread, where threads share a line
_WARP = 32


def cumulative_subkernels(launch: CumulativeLaunch, target: GpuTarget) -> list[Subkernel]:
    """A block scans one tile of some lines. If a line has several tiles, they are reduced and scanned first."""
    (source,), (outer, length, inner) = launch.reads, launch.reads[0].shape
    # A product of floats is taken in order: after a 0, a later stretch that overflows by itself would give NaN.
    is_in_order = launch.combiner == "mul" and dtypes.is_float(source.dtype)
    if is_in_order or (inner >= _WARP and outer * inner >= THREADS * target.processors):
        return [_tiles(launch, 1, length, None, None)]
    lanes = power_of_two(ceil_div(length, _RUN), THREADS // power_of_two(inner, _WARP))
    tiles = ceil_div(length, lanes * _RUN)
    if tiles == 1:
        return [_tiles(launch, lanes, _RUN, None, None)]
    partials, carries = (temporary(accumulator_dtype(source.dtype), outer, tiles, inner) for _ in range(2))
    return [
        _tiles(launch, lanes, _RUN, partials, None),
        *cumulative_subkernels(CumulativeLaunch(launch.origins, [partials], [carries], launch.combiner), target),
        _tiles(launch, lanes, _RUN, None, carries),
    ]


def _tiles(
    launch: CumulativeLaunch, lanes: int, run: int, partials: StridedView | None, carries: StridedView | None
) -> Subkernel:
    """A tile is `lanes` threads with `run` elements each. With `partials`, only each tile's reduction is stored."""
    (source,), (result,), writer = launch.reads, launch.writes, SubkernelWriter(launch)
    (outer, length, inner), type_ = source.shape, accumulator_type(source.dtype)
    slots, tiles = THREADS // lanes, ceil_div(length, lanes * run)
    gap = 1 if inner == 1 else slots  # between a line's threads, so that neighbours read neighbours
    groups, identity = ceil_div(outer * inner, slots), identity_literal(launch.combiner, source.dtype)
    n_lanes, n_gap, n_run, n_length, n_inner, n_tiles = map(writer.number, (lanes, gap, run, length, inner, tiles))
    element = f"{writer.reading(source)}[{writer.offset('ijk', source.strides)}]"
    combine = functools.partial(combined, launch.combiner, source.dtype)
    add_element = f"{{ const auto next = {element}; acc = {combine('acc', 'next')}; }}"
    writer.lines += [
        f"const int me = threadIdx.x, lane = me / {n_gap} % {n_lanes};",
        writer.located("block", ["group", "tile"], [groups, tiles]),
        f"const I line = group * {writer.number(slots)} + me / ({n_gap} * {n_lanes}) * {n_gap} + me % {n_gap};",
        writer.located("line", ["i", "k"], [outer, inner]),
        f"const bool is_inside = line < {writer.number(outer * inner)};",
        f"const I first = (tile * {n_lanes} + lane) * {n_run};",
        f"const I end = !is_inside ? 0 : first + {n_run} < {n_length} ? first + {n_run} : {n_length};",
        f"const I tile_at = (i * {n_tiles} + tile) * {n_inner} + k;",
        f"{type_} acc = {identity}, *const sums = ({type_} *)shared;",
        f"if ({n_lanes} > 1) for (I j = first; j < end; j++) {add_element}",
        "sums[me] = acc;",
        f"for (int back = 1; back < {n_lanes}; back *= 2) {{",
        "__syncthreads();",
        f"if (lane >= back) acc = {combine(f'sums[me - back * {n_gap}]', 'acc')};",
        "__syncthreads();",
        "sums[me] = acc;",
        "}",
    ]
    if partials is not None:
        writer.lines.append(f"if (is_inside && lane == {n_lanes} - 1) {writer.writing(partials)}[tile_at] = acc;")
        return writer.subkernel(groups * tiles, 8 * THREADS)
    writer.lines += ["__syncthreads();", f"acc = lane ? sums[me - {n_gap}] : ({type_}){identity};"]
    if carries is not None:
        carry = f"{writer.reading(carries)}[tile_at - {n_inner}]"
        writer.lines.append(f"if (is_inside && tile) acc = {combine(carry, 'acc')};")
    store = f"{writer.writing(result)}[(i * {n_length} + j) * {n_inner} + k] = acc;"
    writer.lines.append(f"for (I j = first; j < end; j++) {{ {add_element} {store} }}")
    return writer.subkernel(groups * tiles, 8 * THREADS)
