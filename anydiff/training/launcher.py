"""Ending all of an MPI job when one of its processes fails. The others would wait for it for ever."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType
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
    _abort_on_failing_exit()


def _abort_on_failing_exit() -> None:
    """No hook sees `SystemExit` or the status at exit, so `sys.exit` notes where the program stood."""
    leave, owner, calls = sys.exit, os.getpid(), list[tuple[FrameType, int]]()

    def exit_(status: Any = None, /) -> NoReturn:
        if status and threading.current_thread() is threading.main_thread():
            *_, (outermost, _line) = traceback.walk_stack(sys._getframe())
            calls[:] = [(outermost, outermost.f_lasti)]
        leave(status)

    def check() -> None:
        if os.getpid() == owner and any(frame.f_lasti == position for frame, position in calls):  # it was not caught
            abort_job()

    sys.exit = exit_
    atexit.register(check)


def is_one_of_several() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES)
