"""Choosing a contraction's orientation: which operand's free dims are vectorised."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from anydiff.executors.compiler.extents import divides, typical, typical_product
from anydiff.executors.compiler.plan import ContractionLaunch, StridedView
from anydiff.executors.compiler.strides import coalesce, memory_order
from anydiff.executors.compiler.tensors import Tensor

MAX_ROWS_UNPACKED = 32  # up to here, a row-major matrix is read where it lies
_MAX_ROWS_IN_PLACE = 64  # and up to here, a convolution's windows


class Oriented(NamedTuple):
    """Vectors run along the `columns`, which only `b` moves along, and `a`'s elements are broadcast."""

    a: StridedView
    b: StridedView
    batch: list[int]
    rows: list[int]
    columns: list[int]
    inner: list[int]

    @property
    def result_order(self) -> list[int]:
        """The one that is quickest to write."""
        return sorted(self.batch + self.rows) + self.columns

    def launch(self, result: StridedView, owner: Tensor) -> ContractionLaunch:
        groups = self.batch, self.rows, self.columns, self.inner
        order, ends = [dim for group in groups for dim in group], itertools.accumulate(map(len, groups), initial=0)
        result = result._replace(shape=self.a.shape, strides=result.strides + (0,) * len(self.inner))
        origins, reads = [] if owner.origin is None else [owner.origin], [self.a.select(order), self.b.select(order)]
        return ContractionLaunch(
            origins, reads, [result.select(order)], *itertools.starmap(range, itertools.pairwise(ends))
        )


def oriented(
    operands: Sequence[StridedView],
    packed_once: Sequence[bool],
    rank: int,
    target: StridedView | None,
    vector_bytes: int,
) -> Oriented:
    """`rank` is the result's, and `target` its strided view if that has been settled."""
    lanes = vector_bytes // operands[0].dtype.itemsize
    second = min((1, 0), key=lambda n: _cost(operands[1 - n], operands[n], rank, target, lanes, packed_once[n]))
    a, b = operands[1 - second], operands[second]
    batch = [dim for dim in range(rank) if a.strides[dim] and b.strides[dim]]
    rows = [dim for dim in range(rank) if not b.strides[dim]]
    columns = [dim for dim in range(rank) if not a.strides[dim] and b.strides[dim]]
    # Packing in another order than memory's is slow, but with many rows the result's readers matter more.
    if target or typical_product(a.shape[dim] for dim in rows) < typical_product(a.shape[rank:]):
        columns = memory_order(target or b, columns)
    return Oriented(a, b, batch, rows, columns, memory_order(a, range(rank, len(a.shape))))


def width_in_place(
    b: StridedView, columns: Sequence[int], inner: Sequence[int], rows: int, widths: Sequence[int]
) -> int:
    """The first of `widths` whose panels can be read from a convolution's windows, if packing would not pay. Or 0."""
    if typical(rows) > _MAX_ROWS_IN_PLACE or len(columns) < 2 or len(inner) < 2:
        return 0
    (across,), (down,) = (coalesce([b.select(dims)])[0] for dims in (columns, inner))
    is_windows = len(across.shape) > 1 and len(down.shape) > 1 and across.strides[-1] == 1
    return next((width for width in widths if is_windows and divides(width, across.shape[-1])), 0)


def _cost(
    a: StridedView, b: StridedView, rank: int, target: StridedView | None, lanes: int, is_packed_once: bool
) -> float:
    """Cycles for each batch item, roughly, if vectors run along `b`'s own dims and `a`'s elements are broadcast."""
    columns = [dim for dim in range(rank) if not a.strides[dim] and b.strides[dim]]
    rows = typical_product(a.shape[dim] for dim in range(rank) if not b.strides[dim])
    width, depth = typical_product(a.shape[dim] for dim in columns), typical_product(a.shape[rank:])
    vectors = -(-width // lanes)
    arithmetic = rows * vectors * depth * (0.5 if vectors > 1 else 0.6)
    along, across = (any(b.strides[dim] == 1 for dim in dims) for dims in (columns, range(rank, len(b.shape))))
    packing = width * depth * (4 / lanes if along else 8 / lanes if across else 1.5)
    if along and rows <= MAX_ROWS_UNPACKED and len(columns) == len(b.shape) - rank == 1:
        packing /= 4
    if width_in_place(
        b,
        memory_order(b, columns),
        range(rank, len(b.shape)),
        rows,
        (4 * lanes, 3 * lanes, *[2 * lanes] * (lanes * a.dtype.itemsize == 32)),
    ):
        packing = 0
    # A result in an unexpected order must be transposed, by the contraction or by what reads it next. A long sum must
    # gain a tenth by it too, so that a weight's gradient does not turn round as the batch grows.
    in_order = any(target.strides[dim] == 1 for dim in columns) if target else rank - 1 in columns
    cycles = arithmetic + packing * (not is_packed_once)
    return cycles + (0 if in_order else max(2 * rows * width, cycles / 10))
