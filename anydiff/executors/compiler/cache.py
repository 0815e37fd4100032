"""The folder that keeps compiled kernels from one process to the next."""

from __future__ import annotations

import atexit
import functools
import os
import re
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 2**29
_BLOCK_BYTES = 4096  # what even the smallest file takes on a disk
_TRIM_SECONDS = 600
_TRIM_EVERY_BYTES = MAX_BYTES // 32
# The user may have chosen a folder that holds other things too.
_OURS = re.compile(r"(cuda|[0-9a-f]{24})/(ad_[0-9a-f]{24,32}|[0-9a-f]{32}\.so)")

_added_bytes = 0


def cache_folder(name: str) -> Path:
    """A folder in the cache, or a temporary one if that cannot be written, or others could put code in it."""
    return _private_folder(os.environ.get("ANYDIFF_CACHE_DIR", ""), name) or temporary_folder(name)


@functools.cache
def _private_folder(chosen: str, name: str) -> Path | None:
    # With no home folder, new versions of platformdirs raise RuntimeError, and old ones leave the "~".
    with suppress(OSError, RuntimeError):
        folder = Path(chosen or platformdirs.user_cache_dir("anydiff"), name).expanduser().absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            trial = folder / secrets.token_hex(8)  # on Windows, `tempfile` answers a refusal by trying more names
            trial.touch()
            trial.unlink()
            return folder
    return None


def _is_private(folder: Path) -> bool:
    if not hasattr(os, "getuid"):  # Windows has access lists instead, and its `stat` says nothing of them
        return True
    return folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o022


def temporary_folder(name: str) -> Path:
    folder = _temporary_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _temporary_root() -> Path:
    root, owner = Path(tempfile.mkdtemp(prefix="anydiff-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(root, ignore_errors=True) if os.getpid() == owner else None)
    return root


def mark_used(file: Path) -> None:
    with suppress(OSError):
        os.utime(file)


def note_added(folder: Path, size: int, files: int = 1) -> None:
    """Keeps the cache within its size. Listing it is slow, so that is done only now and then."""
    global _added_bytes
    _added_bytes += size + files * _BLOCK_BYTES
    stamp = folder / "trimmed"
    with suppress(OSError):
        if _added_bytes < _TRIM_EVERY_BYTES and time.time() - stamp.stat().st_mtime < _TRIM_SECONDS:
            return
    _added_bytes = 0
    with suppress(OSError):
        stamp.touch()
        _trim(folder.parent)


def _trim(root: Path) -> None:
    """Deletes the least recently used, and leaves room for what is added before the next trim."""
    files = []
    for file in root.glob("*/*"):
        if _OURS.fullmatch(file.relative_to(root).as_posix()):
            with suppress(OSError):
                status = file.stat()
                files.append((status.st_mtime, status.st_size + _BLOCK_BYTES, file))
    used = 0
    for _, size, file in sorted(files, reverse=True):
        used += size
        if used > MAX_BYTES * 3 // 4:
            with suppress(OSError):  # Windows keeps a library that is in use
                file.unlink()
