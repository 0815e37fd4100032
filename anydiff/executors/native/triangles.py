"""Calling `triangles.h`, `lu.h` and `substitution.h`, for matrices that are too large for `routines.h`."""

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
from anydiff.ir.dtypes import DType

LU_OPS = ("solve", "inv", "det", "slogdet")  # as lu.h numbers them
_DEPTH = 256
_FEW_SIDES = 4  # that are solved one at a time, rather than as a panel


def triangle_call(views: Sequence[StridedView], attributes: Mapping[str, Any], target: Target) -> KernelCall:
    """`views` are a matrix and its factor, or a triangle, the right-hand sides and the solution."""
    factors = len(views) == 2
    a, b, y = (views[0], *views) if factors else views
    b, y = as_matrices(b, y)
    batch, size, sides = y.shape[:-2], a.shape[-1], 0 if factors else y.shape[-1]
    is_transposed = not attributes["upper"] if factors else not attributes["trans"]
    is_backward = not factors and attributes["lower"] == attributes["trans"]

    def layout(x: StridedView, is_square: bool) -> list[Number]:
        """The first element and the strides. Back substitution is forward substitution with all in reverse."""
        down, across = x.strides[-2:][:: -1 if is_square and is_transposed else 1]
        if not is_backward:
            return [0, down, across]
        return [(size - 1) * (down + across * is_square), -down, -across if is_square else across]

    # In float32, many a matrix would no longer be positive definite.
    dtype = dtypes.float64 if factors else a.dtype
    pointers = _pointers(batch, a, b, y)
    sizes = [math.prod(batch), size, sides, factors, attributes.get("unit_diagonal", False)]
    sizes += [*layout(a, True), *layout(b, False), *layout(y, factors)]
    if not factors and most(sides) <= _FEW_SIDES and {1, -1} & {*a.strides[-2:]}:
        lanes = target.lanes(dtype.itemsize)
        work = typical_product((*batch, sides, size, size)) / lanes
        return KernelCall(_substitution(stored_type(dtype), lanes), pointers, sizes, math.prod(batch) * sides, work)
    return _in_panels("triangles.h", pointers, sizes, dtype, target)


def lu_call(name: str, views: Sequence[StridedView], target: Target) -> KernelCall:
    """`views` are the op's operands and results. As in NumPy, the work is done in float64."""
    a, b, y = views if len(views) == 3 else (*views, views[1])
    if name.endswith("det"):
        b, y = (x._replace(shape=(*x.shape, 1, 0), strides=(*x.strides, 0, 0)) for x in (b, y))
    b, y = as_matrices(b, y)
    sizes = [math.prod(y.shape[:-2]), a.shape[-1], y.shape[-1], LU_OPS.index(name)]
    sizes += [stride for x in (a, b, y) for stride in x.strides[-2:]]
    return _in_panels("lu.h", _pointers(y.shape[:-2], a, b, y), sizes, dtypes.float64, target)


def as_matrices(b: StridedView, y: StridedView) -> tuple[StridedView, ...]:
    """Right-hand sides and their solutions, which may be vectors."""
    return tuple(x._replace(shape=(*x.shape, 1), strides=(*x.strides, 0)) if len(b.shape) == 1 else x for x in (b, y))


def _pointers(batch: tuple[int, ...], *views: StridedView) -> list[Any]:
    steps = ([step * (size != 1) for size, step in zip(x.shape[:-2], x.strides, strict=False)] for x in views)
    return [*views, Workspace(0), *(Table(batch, (*[0] * (len(batch) - len(own)), *own)) for own in steps)]


def _in_panels(file: str, pointers: list[Any], sizes: Sequence[Number], dtype: DType, target: Target) -> KernelCall:
    lanes, vectors, type_ = target.lanes(dtype.itemsize), microtile_widths(target.registers)[0], stored_type(dtype)
    items, *counts = sizes[:3]
    size, sides = ((count + lanes * vectors - 1) // (lanes * vectors) * lanes * vectors for count in counts)
    return KernelCall(
        _source(file, stored_type(pointers[0].dtype), type_, lanes, vectors),
        pointers,
        sizes,
        target.threads,
        typical_product((items, size, size, size // 3 + sides)) / (4 * lanes),
        minimum(items, 2) * (size + 2) * (size + sides) * dtype.itemsize,
        [microkernel(type_, lanes, target.registers, vectors)],
    )


@functools.cache
def _source(file: str, stored: str, type_: str, lanes: int, vectors: int) -> Source:
    macros = {"STORED": stored, "VECTORS": vectors, "DEPTH": _DEPTH}
    return vector_kernel(f"panels.h {file}", type_, lanes, contracts=True, **macros)._replace(needs=(threads_header(),))


@functools.cache
def _substitution(type_: str, lanes: int) -> Source:
    return vector_kernel("substitution.h", type_, lanes, contracts=True)
