"""Calling `matrix_vector.h` in place of the fused loops that it suits."""

from __future__ import annotations

import functools

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.plan import Compute, FusedLoop, Load, Store
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.fused_loop_code import ROWS_IN_A_BLOCK, block_length
from anydiff.executors.native.kernels import KernelCall, Source, Workspace, task_count, threads_for, vector_kernel
from anydiff.ir import dtypes, scalars

_MIN_HEIGHT, _MIN_LENGTH = 32, 128
_MIN_PART, _MAX_PARTS = 256, 8  # rows in a part of a sum over them
_WIDTH = 4096  # columns whose sums are kept at once


def _is_sum_of_products(fused: FusedLoop) -> bool:
    dtype = fused.writes[0].dtype
    if dtype not in (dtypes.float32, dtypes.float64) or fused.scatters or fused.stores != [Store(2, "add")]:
        return False
    product = Compute(scalars.operand(0, dtype) * scalars.operand(1, dtype), (0, 1))
    return fused.values == [Load(0, (), dtype), Load(1, (), dtype), product]


def matrix_vector_call(fused: FusedLoop, target: Target) -> KernelCall | None:
    if fused.reduced not in ((False, True), (True, False)) or not _is_sum_of_products(fused):
        return None
    (height, length), (y,), along = fused.shape, fused.writes, fused.reduced[1]
    x, a = sorted(fused.reads, key=lambda view: all(view.strides))
    is_plain = a.strides[1] == 1 and (x.strides == (0, 1) if along else x.strides[1] == 0)
    if not (is_plain and target.has_vector_functions) or typical(height) < _MIN_HEIGHT or typical(length) < _MIN_LENGTH:
        return None
    lanes = target.lanes(a.dtype.itemsize)
    work = typical(height) * typical(length) * a.dtype.itemsize / 16
    # How a sum is split changes the rounding, so it depends on the shapes alone and not on the threads.
    parts = 1 if along or fused.is_in_one_part else max(min(typical(height) // _MIN_PART, _MAX_PARTS) & ~1, 1)
    shares = task_count(work, target.threads) if along else -(-threads_for(work, target.threads) // parts)
    sizes = [along, height, length, a.strides[0], x.strides[0], y.strides[not along], parts, shares]
    workspace = 8 * parts * length if parts > 1 else 0
    source = _source(stored_type(a.dtype), lanes, block_length(target))
    return KernelCall(source, [a, x, y, Workspace(0)], sizes, parts * shares, work, workspace)


@functools.cache
def _source(type_: str, lanes: int, block: int) -> Source:
    return vector_kernel(
        "matrix_vector.h", type_, lanes, contracts=False, BLOCK=block, ROWS_IN_A_BLOCK=ROWS_IN_A_BLOCK, WIDTH=_WIDTH
    )
