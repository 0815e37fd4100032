"""Products in the form that cuBLAS takes: dense matrices.

An operand that is not one is first copied into one. For a convolution's windows, that copy is im2col.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from anydiff.executors.planner import plan as p
from anydiff.executors.planner.plan import Buffer, Strided, dense
from anydiff.executors.planner.strides import coalesce, memory_order
from anydiff.executors.planner.sweeps import SweepBuilder

_BATCH, _ROWS, _COLUMNS, _INNER = (range(dim, dim + 1) for dim in range(4))


def with_dense_products(launches: Sequence[p.Launch]) -> list[p.Launch]:
    """Each contraction that is left has one dim in each of its four groups."""
    result: list[p.Launch] = []
    for launch in launches:
        for block in launch.blocks:
            block[:] = with_dense_products(block)
        result += _dense(launch) if isinstance(launch, p.Contraction) else [launch]
    return result


def _is_dense(place: Strided, *groups: range) -> bool:
    (merged,) = coalesce([place.select([dim for group in groups for dim in group])])[0]
    return merged.strides in ((), (1,))


def _copy(launch: p.Launch, source: Strided, target: Strided) -> p.Sweep:
    builder = SweepBuilder(lambda view: source, ())
    builder.store(target, p.Store(builder.load(source)))
    sweep = builder.finish(memory_order(target))
    sweep.origins = launch.origins
    return sweep


def _dense(launch: p.Contraction) -> list[p.Launch]:
    (a, b), (c,) = launch.reads, launch.writes
    batch, rows, columns, inner = launch.batch, launch.rows, launch.columns, launch.inner
    # Only a lone matrix may be transposed. CuPy would copy a stack of those itself.
    is_lone = launch.extent(batch) == 1
    if is_lone and not _is_dense(c, rows, columns) and _is_dense(c, columns, rows):
        a, b, rows, columns = b, a, columns, rows
    groups = batch, rows, columns, inner
    shape = tuple(map(launch.extent, groups))
    before: list[p.Launch] = []
    after: list[p.Launch] = []

    def matrix(place: Strided, order: tuple[int, int, int], copies: list[p.Launch]) -> Strided:
        """`order` numbers the groups that it runs over, from the outermost."""
        is_result, swapped = copies is after, (order[0], order[2], order[1])
        # cuBLAS would write a stored value even after a check had failed.
        may_stay = not is_result or place.buffer.storage.kind != "input"
        if is_lone and not is_result and not _is_dense(place, *(groups[n] for n in order)):
            order = swapped if _is_dense(place, *(groups[n] for n in swapped)) else order
        if not (may_stay and _is_dense(place, *(groups[n] for n in order))):
            strided = place.select([dim for n in order for dim in groups[n]])
            place = dense(Buffer("arena", place.dtype, math.prod(strided.shape)), strided.shape)
            copies.append(_copy(launch, place, strided) if is_result else _copy(launch, strided, place))
        strides = dict(zip(order, dense(place.buffer, [shape[n] for n in order]).strides, strict=True))
        return Strided(place.buffer, place.offset, shape, tuple(strides.get(n, 0) for n in range(4)))

    reads = [matrix(a, (0, 1, 3), before), matrix(b, (0, 3, 2), before)]
    product = p.Contraction(launch.origins, reads, [matrix(c, (0, 1, 2), after)], _BATCH, _ROWS, _COLUMNS, _INNER)
    return [*before, product, *after]
