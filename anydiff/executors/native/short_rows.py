"""Running a fused loop's short rows as one long one, so that no vector is partly idle.

A layer of 20 units fills 20 of 32 lanes, but four of its rows fill five vectors. What is the same for each row, such as
the bias, is *repeated* along a block of rows, and a sum over the rows is kept for each place in the block.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container
from typing import NamedTuple

from anydiff.executors.compiler.extents import most
from anydiff.executors.compiler.plan import FusedLoop, StridedView
from anydiff.executors.compiler.target import Target

MAX_JOINED = 512  # elements in a block
_MIN_JOINED, _MIN_ROWS = 256, 16
_MAX_FILLED = 0.85  # of the lanes, if the rows stay apart
_MAX_REPEATED = 12  # each takes a block of the stack


class JoinedRows(NamedTuple):
    """`fused` has the rows as one dim, along which the `repeated` reads and writes have stride 0."""

    fused: FusedLoop
    repeated: Container[int]
    period: int  # the length of the rows, or 0 if they have not been joined
    block: int


def joined_rows(fused: FusedLoop, declared: Container[int], target: Target) -> JoinedRows | None:
    rank = len(fused.shape)
    if rank < 2 or fused.scatters or fused.combines_tiles or fused.gathered:
        return None
    # It changes how sums round, which must not depend on a tile that the threads have shaped.
    if any(fused.reduced) and fused.is_in_one_part and not fused.reduces_tile:
        return None
    lanes = target.lanes(max(min(view.dtype.itemsize for view in fused.writes), 4))
    found = (_joined(fused, *dims, declared, lanes) for dims in ((rank - 2, rank - 1), (rank - 1, rank - 2)))
    return next(filter(None, found), None)


def _joined(fused: FusedLoop, down: int, across: int, declared: Container[int], lanes: int) -> JoinedRows | None:
    rows, period = fused.shape[down], fused.shape[across]
    if period not in declared or period > _MAX_FILLED * -(-period // lanes) * lanes or most(rows) < _MIN_ROWS:
        return None
    shortest = math.lcm(period, lanes)
    if shortest > MAX_JOINED or fused.reduced[across] or fused.reduced[down] != any(fused.reduced):
        return None
    shape, repeated, views = (*fused.shape[:-2], rows * period), list[int](), list[StridedView]()
    for number, view in enumerate(fused.reads + fused.writes):
        steps, outer = (view.strides[down], view.strides[across]), view.strides[:-2]
        is_fixed = not any(outer) and view.buffer.storage.kind != "iota"
        if steps == (0, 1) and (is_fixed or number >= len(fused.reads)):
            repeated.append(number)
        elif steps not in ((period, 1), (0, 0)):
            return None
        views.append(view._replace(shape=shape, strides=(*outer, int(bool(steps[0])))))
    if len(repeated) > _MAX_REPEATED:
        return None
    count, reduced = len(fused.reads), (*fused.reduced[:-2], False)
    long = dataclasses.replace(fused, reads=views[:count], writes=views[count:], shape=shape, reduced=reduced)
    return JoinedRows(long, repeated, period, -(-_MIN_JOINED // shortest) * shortest)
