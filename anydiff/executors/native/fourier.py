"""Calling `fourier.h` in place of `fast_dft`'s array kernel."""

from __future__ import annotations

import functools
import math

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.extents import most, typical, typical_product
from anydiff.executors.compiler.memory import ALIGNMENT
from anydiff.executors.compiler.plan import StridedView
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.kernels import KernelCall, Source, Table, Workspace, vector_kernel, zips

_MAX_RADIX = 127
_MAX_LENGTH = 2**14  # beyond, a vector of rows leaves the caches
_MAX_LONE_LENGTH = 2**11  # up to here, idle lanes cost less than returning to Python


def fourier_call(x: StridedView, y: StridedView, kind: str, target: Target) -> KernelCall | None:
    batch, length, itemsize = x.shape[:-2], (y if kind == "irfft" else x).shape[-2], x.dtype.itemsize
    lanes = target.lanes(itemsize)
    if most(length) > (_MAX_LENGTH if 2 * typical_product(batch) >= lanes else _MAX_LONE_LENGTH):
        return None
    task_bytes = ((length + 1) * (4 * lanes + 2) * itemsize // ALIGNMENT + 1) * ALIGNMENT
    tasks = min(target.threads, -(-typical_product(batch) // lanes))
    return KernelCall(
        _source(stored_type(x.dtype), lanes),
        [x, y, Workspace(0), Table(batch, x.strides[:-2])],
        [math.prod(batch), length, kind.startswith("i"), "r" in kind, *x.strides[-2:], task_bytes],
        tasks,
        4 * typical_product(batch) * typical(length),
        tasks * task_bytes,
    )


@functools.cache
def _source(type_: str, lanes: int) -> Source:
    return vector_kernel("fourier.h", type_, lanes, contracts=True, MAX_RADIX=_MAX_RADIX, **zips(lanes))
