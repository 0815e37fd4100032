"""Generators that run in processes of their own, so that a crash, a hang or a broken CUDA context ends only one."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any


class Failure(Exception):
    """A job for which there is no result."""


class Worker:
    """It starts on its first item at once, and on each later one when it is told to."""

    def __init__(self, job: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, job, arguments))
        self._process.start()
        theirs.close()

    def resume(self) -> None:
        self._pipe.send(None)

    def result(self, deadline: float) -> Any:
        """The item that it is working on. `deadline` is a time of `time.monotonic`."""
        try:
            if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                raise Failure("it ran out of time")
            item = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise Failure(f"its process stopped with status {self._process.exitcode}") from None
        if isinstance(item, Failure):
            raise item
        return item

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, job: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    try:
        for item in job(*arguments):
            pipe.send(item)
            pipe.recv()
    except Exception:
        pipe.send(Failure(traceback.format_exc(limit=-4)))
