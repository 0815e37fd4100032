"""Calling `sorting.h` in place of `stable_order`'s array kernel."""

from __future__ import annotations

import functools
import math

import numpy as np

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.extents import most, typical, typical_product
from anydiff.executors.compiler.memory import ALIGNMENT
from anydiff.executors.compiler.plan import StridedView
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.kernels import KernelCall, Source, Workspace, table_of, threads_for, vector_kernel
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType

_MAX_LENGTH = 2**31 - 1  # an index shares a key's type


def sorting_call(x: StridedView, y: StridedView, axis: int, wanted: int, target: Target) -> KernelCall | None:
    length, batch = x.shape[axis], [dim for dim in range(len(x.shape)) if dim != axis]
    if most(length) > _MAX_LENGTH:
        return None
    key_bytes, rows = max(x.dtype.itemsize, 4), y.select(batch).shape
    lanes = target.lanes(key_bytes)
    work = typical_product(rows) * (2 * typical(length) + 30 * (3 * abs(wanted) or typical(length)))
    tasks = min(threads_for(work, target.threads), typical_product(rows))
    task_bytes = ((length + lanes) * 5 * key_bytes // ALIGNMENT + 2) * ALIGNMENT
    return KernelCall(
        _source(x.dtype, key_bytes, lanes),
        [x, y, table_of(x, batch), table_of(y, batch), Workspace(0)],
        [math.prod(rows), length, wanted, x.strides[axis], y.strides[axis], tasks, task_bytes],
        tasks,
        work,
        tasks * task_bytes,
    )


@functools.cache
def _source(dtype: DType, key_bytes: int, lanes: int) -> Source:
    key_type, largest = f"int{8 * key_bytes}_t", f"INT{8 * key_bytes}_MAX"
    stored, key = stored_type(dtype), "(T)(x)"
    if dtypes.is_float(dtype):  # read as bits. NaN is last, and the two zeros are equal
        size, infinity = f"((x) & {largest})", np.array(np.inf, dtype).view(f"i{key_bytes}")
        stored, key = key_type, f"({size} > {infinity} ? {largest} : (x) < 0 ? -{size} : {size})"
    elif dtype.kind == "u":
        key = f"((T)(x) ^ ~{largest})"
    return vector_kernel("sorting.h", key_type, lanes, contracts=True, STORED=stored, **{"KEY_OF(x)": key})
