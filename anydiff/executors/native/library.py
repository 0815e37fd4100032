"""Compiling kernels, and keeping them: in this process, and in the user's cache folder.

Kernels that are missing are compiled together, since starting the compiler costs more than most of
them do. A library's name holds a hash of its bytes, and each kernel has a small file naming its library.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from anydiff.executors.compiler import cache
from anydiff.executors.compiler.expressions import float_functions, functions
from anydiff.executors.native.kernels import NAME, Source
from anydiff.executors.native.toolchain import Toolchain
from anydiff.ir.dtypes import DType, float32, float64
from anydiff.support.errors import DeviceError
from anydiff.support.forking import Protects, fork_safe_lock
from anydiff.support.machine import thread_count

_MIN_TEXT_IN_A_UNIT = 6000
# Python does not look along PATH for the DLLs that a library needs, so MinGW's own are linked in.
_LINKING = ("-static-libgcc",) if sys.platform == "win32" else ("-lm", "-pthread")

_toolchain_lock = fork_safe_lock(sys.modules[__name__], "_toolchain_lock", Protects.BOOKKEEPING)
_libraries: dict[Path, ctypes.CDLL] = {}
_addresses: dict[tuple[str, Source], int] = {}


class BuildError(DeviceError):
    """Kernels could not be compiled or loaded."""


@functools.cache
def _prelude(precisions: tuple[DType, ...]) -> str:
    common, vectors = (Path(__file__).with_name(name).read_text() for name in ("prelude.h", "vector.h"))
    if not precisions:
        return common
    return f"{common}{functions(precisions)}#ifdef AD_VECTOR_BYTES\n{float_functions(vectors, precisions)}#endif\n"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.lru_cache(4096)
def _symbol(source: Source) -> str:
    return "ad_" + _digest(f"{_prelude((float32, float64))}{source}".encode())


def addresses(toolchain: Toolchain, sources: Iterable[Source]) -> dict[Source, int]:
    """Where each kernel is in memory."""
    wanted = list(dict.fromkeys(sources))
    with _toolchain_lock:
        folder = cache.cache_folder(toolchain.identity)
        missing = [s for s in wanted if (toolchain.identity, s) not in _addresses and not _recall(toolchain, folder, s)]
        if missing:
            try:
                _build(toolchain, folder, missing)
            except (OSError, AttributeError, BuildError):  # its disk may be full, or not allow code to run
                try:
                    _build(toolchain, cache.temporary_folder(toolchain.identity), missing)
                except (OSError, AttributeError) as error:
                    raise BuildError(f"kernels cannot be built and loaded, in {folder} or elsewhere: {error}") from None
        return {source: _addresses[toolchain.identity, source] for source in wanted}


def _build(toolchain: Toolchain, folder: Path, sources: Sequence[Source]) -> None:
    for source, digest in _compile(toolchain, folder, sources).items():
        _addresses[toolchain.identity, source] = _load(folder, digest, source)


def _recall(toolchain: Toolchain, folder: Path, source: Source) -> bool:
    """False if the kernel is not in the cache, or is damaged there."""
    try:
        digest = (folder / _symbol(source)).read_text(encoding="ascii")
        _addresses[toolchain.identity, source] = _load(folder, digest, source)
    except (OSError, AttributeError, ValueError):
        return False
    cache.mark_used(folder / _symbol(source))
    return True


def _load(folder: Path, digest: str, source: Source) -> int:
    path = folder / f"{digest}.so"
    if path not in _libraries:
        if _digest(path.read_bytes()) != digest:
            raise OSError(f"{path.name} is damaged")
        _libraries[path] = ctypes.CDLL(str(path))
        cache.mark_used(path)
    return ctypes.cast(_libraries[path][_symbol(source)], ctypes.c_void_p).value or 0


def _units(sources: Sequence[Source], count: int) -> list[list[Source]]:
    units = []
    for contracts in (False, True):
        alike = sorted((s for s in sources if s.contracts == contracts), key=lambda source: len(source.text))
        parts = min(count, len(alike), 1 + sum(len(source.text) for source in alike) // _MIN_TEXT_IN_A_UNIT)
        units += [alike[part::parts] for part in range(parts)]
    return units


def _compile(toolchain: Toolchain, folder: Path, sources: Sequence[Source]) -> dict[Source, str]:
    """The digest of each kernel's library."""
    digests = {}
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the user may have emptied the cache
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as directory:
        units, work = _units(sources, thread_count()), Path(directory)
        processes = [_start(toolchain, work / str(number), unit) for number, unit in enumerate(units)]
        complaints = [process.communicate()[0] for process in processes]
        for number, (unit, process) in enumerate(zip(units, processes, strict=True)):
            if process.returncode:
                raise BuildError(f"the C compiler failed on generated code:\n{complaints[number][:3000].strip()}")
            library = (work / f"{number}.so").read_bytes()
            cache.note_added(folder, len(library), 1 + len(unit))
            digest = _digest(library)
            _publish(work / f"{number}.so", folder / f"{digest}.so")
            for source in unit:
                (work / "entry").write_text(digest)
                _publish(work / "entry", folder / _symbol(source))
                digests[source] = digest
    return digests


def _publish(file: Path, target: Path) -> None:
    """Renaming is atomic, so another process sees either nothing or the whole file."""
    with suppress(PermissionError):  # Windows keeps a file that is in use, which then serves as well as ours
        file.replace(target)


def _start(toolchain: Toolchain, stem: Path, unit: Sequence[Source]) -> subprocess.Popen[str]:
    shared = dict.fromkeys(text for source in unit for text in source.needs)
    text = "".join([*shared, *(source.text.replace(NAME, _symbol(source)) for source in unit)])
    # Reading one precision's functions takes as long as compiling a few kernels, and only fused loops call them.
    precisions = () if unit[0].contracts else (float32, float64) if "_float64" in text else (float32,)
    stem.with_suffix(".c").write_text(_prelude(precisions) + text)
    # Fused loops run as fast at -O1, and compile in two thirds of the time.
    flags = ["-O2", "-ffp-contract=fast"] if unit[0].contracts else ["-O1", "-ffp-contract=off", *toolchain.scheduling]
    files = [str(stem.with_suffix(".c")), "-o", str(stem.with_suffix(".so"))]
    return subprocess.Popen(
        [*toolchain.command, *flags, "-shared", "-pipe", *files, *_LINKING],
        env=os.environ | toolchain.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
