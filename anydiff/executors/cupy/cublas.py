"""cuBLAS, called directly, since `cupy.matmul` copies strided operands and ignores TF32 for a batch."""

from __future__ import annotations

import ctypes
import functools
import importlib
from dataclasses import dataclass
from typing import Any

from anydiff.executors.compiler.plan import Launch, StridedView
from anydiff.executors.cupy.device import cupy
from anydiff.ir import dtypes
from anydiff.support.errors import DeviceError

_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_WORKSPACE_BYTES = 2**25  # what NVIDIA recommends for its largest GPUs


@dataclass(eq=False)
class Gemm(Launch):
    """A matrix product of arrays of (batch, rows, columns), in which the result's columns are contiguous."""

    tf32: bool


@functools.cache
def library() -> Any:
    try:
        return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLAS cannot be loaded; the extras `cuda12` and `cuda13` have it: {error}") from None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise DeviceError(f"{name} failed with the cuBLAS status {status}")


@functools.cache
def _handle(device: int) -> tuple[ctypes.c_void_p, Any]:
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.pointer(handle))
    return handle, cupy().empty((_WORKSPACE_BYTES,), "uint8")


def multiply(gemm: Gemm, addresses: list[int], stream: int) -> None:
    """`addresses` are those of the two operands and the result."""
    (a, b), (c,), (handle, workspace) = gemm.reads, gemm.writes, _handle(cupy().cuda.runtime.getDevice())
    (batch, rows, columns), is_double = c.shape, c.dtype == dtypes.float64
    one, zero = (ctypes.pointer((ctypes.c_double if is_double else ctypes.c_float)(value)) for value in (1, 0))
    compute = _COMPUTE_64F if is_double else _COMPUTE_32F_FAST_TF32 if gemm.tf32 else _COMPUTE_32F

    def matrix(view: StridedView, address: int) -> list[Any]:
        between = [ctypes.c_longlong(view.strides[0])] * (batch > 1)
        return [ctypes.c_void_p(address), _DATA_TYPES[view.dtype], max(view.strides[1:]), *between]

    _call("cublasSetStream_v2", handle, ctypes.c_void_p(stream))
    _call("cublasSetWorkspace_v2", handle, ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(_WORKSPACE_BYTES))
    # cuBLAS is column-major, so it computes the transpose, from the operands in the other order.
    _call(
        "cublasGemmStridedBatchedEx" if batch > 1 else "cublasGemmEx",
        *(handle, int(b.strides[2] != 1), int(a.strides[2] != 1), columns, rows, a.shape[2]),
        *(one, *matrix(b, addresses[1]), *matrix(a, addresses[0]), zero, *matrix(c, addresses[2])),
        *([batch] * (batch > 1)),
        *(compute, _DEFAULT_ALGORITHM),
    )
