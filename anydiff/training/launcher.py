"""Ending all of an MPI job when one of its processes fails. The others would wait for it for ever."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any, NoReturn

_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def abort_job() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # the launcher drops output that it has not read yet
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)  # which may return before the launcher has acted
    else:
        signal.raise_signal(signal.SIGTERM)  # a launcher ends the job for a signal, but not always for a status
    os._exit(1)


def abort_on_uncaught_errors() -> None:
    shown = sys.excepthook
    if getattr(shown, "aborts", False):
        return

    def hook(*error: Any) -> None:
        shown(*error)
        abort_job()

    hook.aborts = True  # type: ignore[attr-defined]
    sys.excepthook = hook


def is_one_of_several() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES)
