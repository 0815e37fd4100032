"""Calling `routines.h` in place of an op's array kernel, where the arrays are small enough."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anydiff.executors.compiler.extents import Number, most, typical, typical_product
from anydiff.executors.compiler.plan import Interpret, StridedView, dense
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.fourier import fourier_call
from anydiff.executors.native.kernels import NAME, SCRATCH_BYTES, KernelCall, Source, Table, from_file
from anydiff.executors.native.sorting import sorting_call
from anydiff.executors.native.triangles import LU_OPS, as_matrices, lu_call, triangle_call
from anydiff.ir import dtypes
from anydiff.ir.record import spec
from anydiff.ops.spectra import NEAR_TIE

_FLAGS = {"LOWER": 1, "UNIT": 2, "TRANSPOSED": 4}
_MAX_SIDE = 127  # so that a matrix and one result fit the scratch memory
_MAX_SIDE_IN_LAPACK = 63  # the same, with its workspace
_MAX_WITHOUT_PANELS = 63  # beyond, `triangles.h` and `lu.h` are quicker
_MANY_ITEMS = 8  # which threads had better share out than the panels of each
_MAX_WORK = 4_000_000  # multiply-adds for one matrix: beyond, LAPACK's blocks gain more than Python costs


class _Routine(NamedTuple):
    ranks: tuple[int, ...]  # of each result's items
    lapack: tuple[str, ...] = ()


_ROUTINES = {
    **dict.fromkeys(("inv", "solve", "triangular_solve", "cholesky"), _Routine((2,))),
    "det": _Routine((0,)),
    "slogdet": _Routine((0, 0)),
    "lu": _Routine((2, 2, 2)),
    "eigh": _Routine((1, 2), ("dsyevd",)),
    "singular_values": _Routine((1,), ("dgesdd",)),
    "reduced_svd": _Routine((2, 1, 2), ("dgesdd",)),
    "reduced_qr": _Routine((2, 2), ("dgeqrf", "dorgqr")),
}


def routine_call(launch: Interpret, target: Target) -> KernelCall | None:
    node = launch.instruction.node
    views = [
        *launch.reads,
        *(dense(view.buffer, shape) for view, shape in zip(launch.writes, launch.shapes, strict=True)),
    ]
    if not spec(node.op).builtin or any(0 in view.shape or dtypes.is_narrow(view.dtype) for view in views):
        return None
    if node.op.name == "fast_dft":
        return fourier_call(views[0], views[1], node.attributes["kind"], target)
    if node.op.name == "stable_order":
        return sorting_call(views[0], views[1], node.attributes["axis"], launch.wanted, target)
    if node.op.name not in _ROUTINES:
        return None
    is_large = most(views[0].shape[-1]) > _MAX_WITHOUT_PANELS
    if is_large and node.op.name in ("cholesky", "triangular_solve"):
        return triangle_call(views, node.attributes, target)
    call = _factorising(node.op.name, views, node.attributes)
    if is_large and node.op.name in LU_OPS and (call is None or typical(call.tasks) < _MANY_ITEMS):
        return lu_call(node.op.name, views, target)
    return call


def _factorising(name: str, views: Sequence[StridedView], attributes: Any) -> KernelCall | None:
    (ranks, lapack), (rows, columns), width = _ROUTINES[name], views[0].shape[-2:], 0
    arrays = list(zip(views, (2,) * (len(views) - len(ranks)) + ranks, strict=True))
    if name.endswith("solve"):
        arrays[1:] = [(x, 2) for x in as_matrices(*views[1:])]
        width = arrays[1][0].shape[-1]
    is_transposed = attributes.get("trans", False)
    is_lower = attributes.get("lower", not attributes.get("upper") and attributes.get("UPLO") != "U")
    flags = {"LOWER": is_lower != is_transposed, "TRANSPOSED": is_transposed, "UNIT": attributes.get("unit_diagonal")}
    work = typical_product((rows, columns, columns + width))
    limit = _MAX_SIDE_IN_LAPACK if lapack else _MAX_SIDE
    if max(most(rows), most(columns)) > limit or work > _MAX_WORK:
        return None
    # LAPACK has threads of its own, so ours leave it alone.
    return _call(name, arrays, flags, (rows, columns, width), 0 if lapack else 200 + work // 4, lapack)


def _call(
    name: str,
    arrays: Sequence[tuple[StridedView, int]],
    flags: dict[str, Any],
    sizes: tuple[Number, Number, Number],
    item_work: int,
    lapack: Sequence[str],
) -> KernelCall:
    """Each array comes with the rank of its items. The other dims are the batch, which the last array has in full."""
    last, rank = arrays[-1]
    batch = last.shape[: len(last.shape) - rank]
    tables, strides = [], list[Number]()
    for view, rank in arrays:
        own = len(view.shape) - rank
        steps = (
            step * view.dtype.itemsize * (size != 1) for size, step in zip(view.shape, view.strides[:own], strict=False)
        )
        tables.append(Table(batch, (*[0] * (len(batch) - own), *steps)))
        strides += [*[0] * (2 - rank), *view.strides[own:]]
    bits = sum(_FLAGS[flag] for flag, is_set in flags.items() if is_set)
    numbers = [len(arrays), arrays[0][0].dtype.itemsize, bits, *sizes, *strides, *map(_lapack_address, lapack)]
    pointers: list[Any] = [*(view for view, _ in arrays), *tables]
    return KernelCall(_source(name), pointers, numbers, math.prod(batch), typical_product(batch) * item_work)


@functools.cache
def _source(name: str) -> Source:
    shared = from_file("routines.h", {**_FLAGS, "MAX_ARRAYS": 4, "SCRATCH_BYTES": SCRATCH_BYTES, "NEAR_TIE": NEAR_TIE})
    text = f"AD_KERNEL({NAME}) {{ ad_each_item(ad_{name}, p, n, first, last, scratch); }}\n"
    return Source(text, contracts=True, needs=(shared.text,))


@functools.cache
def _lapack_address(name: str) -> int:
    from scipy.linalg import cython_lapack  # slow to import

    capsule = ctypes.py_object(cython_lapack.__pyx_capi__[name])
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return find(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label)  # type: ignore[no-any-return]
