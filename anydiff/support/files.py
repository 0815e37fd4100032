"""Opening files to read, and writing them so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from anydiff.support.errors import ArgumentError, FormatError, located

PathLike: TypeAlias = str | os.PathLike[str]

MAGIC = b"\x0a\x07anydiff"  # how a file in our own format begins


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"expected a file's path, not {path!r:.60}")
    return Path(path)


def raw_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    """An array's bytes in row-major order, without a copy if they are so already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class MissingFileError(FormatError, FileNotFoundError):
    """There is no file to read."""


def open_to_read(path: PathLike) -> BinaryIO:
    file = as_path(path)
    if not file.exists():
        raise MissingFileError("there is no such file")
    if not file.is_file():
        raise FormatError("it is a folder or a device, not a file")
    try:
        return file.open("rb")
    except OSError as error:
        raise FormatError(f"it cannot be opened: {error.strerror}") from error


@contextmanager
def naming(source: Any) -> Iterator[None]:
    """Show a `FormatError` under the file's name."""
    try:
        yield
    except FormatError as error:
        raise located(error, os.fspath(source) if isinstance(source, str | os.PathLike) else "the model") from None


def writable_path(path: PathLike) -> Path:
    target = Path(os.path.realpath(as_path(path)))  # a link stays a link
    if target.exists() and not target.is_file():
        raise ArgumentError(f"cannot write {path}: it is a folder or a device")
    if not target.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {target.parent}")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is complete and on the disk."""
    target = writable_path(path)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
