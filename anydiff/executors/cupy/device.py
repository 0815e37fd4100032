"""Finding CuPy and a GPU, or saying which is missing."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from anydiff.support.errors import DeviceError

_NO_DRIVER = (34, 35)  # cudaErrorStubLibrary and cudaErrorInsufficientDriver
_NO_DEVICE = 100
_EXTRAS = "install anydiff with the extra `cuda12` or `cuda13`, whichever version of CUDA `nvidia-smi` shows"


def cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        fault = "is not installed" if error.name == "cupy" else f"cannot be imported ({str(error).strip():.300})"
        raise DeviceError(f'the executor "cupy" needs CuPy, which {fault}; {_EXTRAS}') from None


def require_device() -> None:
    """Importing CuPy proves nothing: that works without a driver."""
    runtime = cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status in _NO_DRIVER:
            reason = f"there is no NVIDIA driver, or it is too old for this CuPy ({error})"
            raise DeviceError(f"{reason}. If there is none, install NVIDIA's driver. Otherwise {_EXTRAS}") from None
        if error.status != _NO_DEVICE:
            raise DeviceError(f"CUDA cannot start: {error}") from None
        count = 0
    if not count:
        raise DeviceError("the NVIDIA driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")


@contextmanager
def array_settings(tf32: bool) -> Iterator[None]:
    """For CuPy's own functions, which would ignore a failed factorisation, and take TF32 from the environment."""
    settings = cupy()._core._routines_linalg
    with importlib.import_module("cupyx").errstate(linalg="raise"):
        before = settings.get_compute_type(np.float32)
        settings.set_compute_type(np.float32, settings.COMPUTE_TYPE_TF32 if tf32 else settings.COMPUTE_TYPE_DEFAULT)
        try:
            yield
        finally:
            settings.set_compute_type(np.float32, before)
