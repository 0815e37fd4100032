"""MPI ranks on GPUs: a device for each, and sums that do not pass through the host."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from typing import Any

from anydiff.executors.cupy.device import cupy

_communicators: dict[Any, Any] = {}  # by their members, since making one takes seconds


def _current_device(mpi: Any) -> tuple[str, str]:
    """Its number would not do, since each rank may be shown other devices."""
    runtime = cupy().cuda.runtime
    return mpi.Get_processor_name(), runtime.deviceGetPCIBusId(runtime.getDevice())


def share_out_devices(mpi: Any, comm: Any) -> None:
    """Make another device current on each of a machine's ranks, unless they have their own already."""
    runtime, (machine, _) = cupy().cuda.runtime, _current_device(mpi)
    every = comm.allgather(_current_device(mpi))
    near = [rank for rank, (name, _) in enumerate(every) if name == machine]
    if len({every[rank] for rank in near}) < len(near):
        runtime.setDevice(near.index(comm.rank) % runtime.getDeviceCount())


def nccl_sum(mpi: Any, comm: Any) -> Callable[[Any], Any] | None:
    """None if any rank lacks NCCL, or shares its device, which NCCL refuses."""
    with warnings.catch_warnings(action="ignore"):  # CuPy warns if there is none
        nccl = importlib.import_module("cupy.cuda.nccl")
    members = tuple(comm.allgather((mpi.COMM_WORLD.rank, _current_device(mpi), nccl.available)))
    if len({device for _, device, has_nccl in members if has_nccl}) < comm.size:
        return None
    if members not in _communicators:
        name = comm.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
        _communicators[members] = nccl.NcclCommunicator(comm.size, name, comm.rank)

    def summed(array: Any) -> Any:
        result, stream = array.copy(), cupy().cuda.get_current_stream()
        type_ = getattr(nccl, f"NCCL_{array.dtype.name.upper()}")
        _communicators[members].allReduce(
            result.data.ptr, result.data.ptr, result.size, type_, nccl.NCCL_SUM, stream.ptr
        )
        return result

    return summed
