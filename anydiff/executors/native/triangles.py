"""Calling `triangles.h` and `substitution.h`, for matrices that are too large for `routines.h`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.extents import Number, minimum, most, typical_product
from anydiff.executors.compiler.plan import StridedView
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.blocking import microtile_widths
from anydiff.executors.native.contraction_code import microkernel
from anydiff.executors.native.kernels import KernelCall, Source, Table, Workspace, threads_header, vector_kernel
from anydiff.ir import dtypes

_DEPTH = 256
_FEW_SIDES = 4  # that are solved one at a time, rather than as a panel


def triangle_call(views: Sequence[StridedView], attributes: Mapping[str, Any], target: Target) -> KernelCall:
    """`views` are a matrix and its factor, or a triangle, the right-hand sides and the solution."""
    factors = len(views) == 2
    a, b, y = (views[0], *views) if factors else views
    if len(b.shape) == 1:
        b, y = (x._replace(shape=(*x.shape, 1), strides=(*x.strides, 0)) for x in (b, y))
    batch, size, sides = y.shape[:-2], a.shape[-1], 0 if factors else y.shape[-1]
    is_transposed = not attributes["upper"] if factors else not attributes["trans"]
    is_backward = not factors and attributes["lower"] == attributes["trans"]

    def layout(x: StridedView, is_square: bool) -> list[Number]:
        """The first element and the strides. Back substitution is forward substitution with all in reverse."""
        down, across = x.strides[-2:][:: -1 if is_square and is_transposed else 1]
        if not is_backward:
            return [0, down, across]
        return [(size - 1) * (down + across * is_square), -down, -across if is_square else across]

    def items(x: StridedView) -> Table:
        steps = [step * (length != 1) for length, step in zip(x.shape[:-2], x.strides, strict=False)]
        return Table(batch, (*[0] * (len(batch) - len(steps)), *steps))

    # In float32, many a matrix would no longer be positive definite.
    dtype = dtypes.float64 if factors else a.dtype
    lanes, vectors, type_ = target.lanes(dtype.itemsize), microtile_widths(target.registers)[0], stored_type(dtype)
    padded = [(count + lanes * vectors - 1) // (lanes * vectors) * lanes * vectors for count in (size, sides)]
    pointers: list[Any] = [a, b, y, Workspace(0), items(a), items(b), items(y)]
    sizes = [math.prod(batch), size, sides, factors, attributes.get("unit_diagonal", False)]
    sizes += [*layout(a, True), *layout(b, False), *layout(y, factors)]
    if not factors and most(sides) <= _FEW_SIDES and {1, -1} & {*a.strides[-2:]}:
        work = typical_product((*batch, sides, size, size)) / lanes
        return KernelCall(_substitution(type_, lanes), pointers, sizes, math.prod(batch) * sides, work)
    return KernelCall(
        _source(stored_type(a.dtype), type_, lanes, vectors),
        pointers,
        sizes,
        target.threads,
        typical_product((*batch, size, size, size // 3 if factors else padded[1])) / (4 * lanes),
        minimum(math.prod(batch), 2) * padded[0] * sum(padded) * dtype.itemsize,
        [microkernel(type_, lanes, target.registers, vectors)],
    )


@functools.cache
def _source(stored: str, type_: str, lanes: int, vectors: int) -> Source:
    source = vector_kernel("triangles.h", type_, lanes, contracts=True, STORED=stored, VECTORS=vectors, DEPTH=_DEPTH)
    return source._replace(needs=(threads_header(),))


@functools.cache
def _substitution(type_: str, lanes: int) -> Source:
    return vector_kernel("substitution.h", type_, lanes, contracts=True)
