"""Finding a C compiler whose libraries this process can load."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from anydiff.executors.compiler.cache import cache_folder, temporary_folder
from anydiff.executors.native.kernels import NAME, Source, threads_header
from anydiff.executors.native.library import addresses
from anydiff.executors.native.toolchain import Toolchain
from anydiff.support.errors import DeviceError

# No -ffast-math: NaN, infinities and the order of sums all matter.
_FLAGS = ("-std=gnu11", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w")
_COMPILERS = [["cc"], ["gcc"], ["clang"], ["ziglang"]]
# Unlike clang, zig adds debug information and checks, and reserves a register that the microkernel needs.
_ZIG_FLAGS = ("-g0", "-fno-sanitize=undefined", "-fno-stack-protector", "-fomit-frame-pointer")
_APPLES_FOLDER = Path("/usr/bin")
_TRIAL = f"int {NAME}(ad_thread_body body) {{ return exp(ad_seconds()) > ad_start_thread(body, 0); }}\n"


class _Compiler(NamedTuple):
    name: str
    command: tuple[str, ...]
    environment: dict[str, str]


def find_toolchain() -> Toolchain:
    found = _probe(*(os.environ.get(name, "").strip() for name in ("ANYDIFF_CC", "ANYDIFF_CFLAGS")))
    if isinstance(found, str):
        raise DeviceError(
            f"the native executor needs a C compiler, but {found.rstrip('.')}. Install gcc or clang, or anydiff's "
            'extra `compiler` (pip install ziglang), or use "numpy"'
        )
    return found


@functools.cache
def _probe(chosen: str, extra_flags: str) -> Toolchain | str:
    """The toolchain, or why there is none."""
    try:
        candidates, extra = [_split(chosen)] if chosen else _COMPILERS, _split(extra_flags)
    except ValueError as error:
        return f"ANYDIFF_CC or ANYDIFF_CFLAGS cannot be read: {str(error).lower()}"
    problem = f"ANYDIFF_CC={chosen} was not found" if chosen else "none of cc, gcc and clang is on PATH"
    for name, *options in candidates:
        compiler = _zig() if name == "ziglang" else _on_path(name)
        if compiler is None:
            continue
        if _is_apples_stub(compiler):
            problem = f"{name} only stands in for Xcode's tools, which `xcode-select --install` brings"
            continue
        if name == "ziglang":
            extra = [_as_zig_spells(flag) for flag in extra]
        for tuning in [()] if "-march" in extra_flags else [_for_this_cpu(), ()]:
            try:
                return _proven(_described(compiler, (*options, *_FLAGS, *tuning, *extra)))
            except (OSError, DeviceError) as error:
                problem = f"{name} failed: {error}"
    return problem


def _split(text: str) -> list[str]:
    """As a shell would. On Windows a backslash is part of a path."""
    return shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)


def _for_this_cpu() -> tuple[str, ...]:
    """On Arm, Apple's clang refuses `-march=native`, or takes it to mean fewer features than the CPU has."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return "-march=native", "-mprefer-vector-width=512"
    return ("-mcpu=native",) if machine.startswith(("aarch64", "arm", "ppc")) else ("-march=native",)


def _described(compiler: _Compiler, flags: tuple[str, ...]) -> Toolchain:
    # The predefined macros tell the compiler's version and every CPU feature that it will use.
    probe = subprocess.run(
        [*compiler.command, *flags, "-dM", "-E", "-x", "c", "-"],
        input="#include <stdint.h>\n",
        env=os.environ | compiler.environment,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    macros = probe.stdout
    if probe.returncode or "__GNUC__" not in macros:
        raise DeviceError(probe.stderr.strip()[-300:] or "it is not like gcc or clang")
    if "__MINGW64__" in macros and "__AVX__" in macros and "__clang__" not in macros:
        flags += ("-Wa,-muse-unaligned-vector-move",)  # this gcc spills wide vectors to a stack that it cannot align
    identity = hashlib.sha256(repr((compiler.name, flags, sorted(macros.splitlines()))).encode()).hexdigest()[:24]
    vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
    registers = 32 if vector_bytes == 64 or "__aarch64__" in macros else 16
    has_functions = ("__AVX2__" in macros and "__FMA__" in macros) or (
        "__aarch64__" in macros and "__ARM_NEON" in macros
    )
    scheduling = () if "__clang__" in macros else ("-fschedule-insns", "-fsched-pressure")
    return Toolchain(
        (*compiler.command, *flags), compiler.environment, identity, vector_bytes, registers, has_functions, scheduling
    )


def _proven(toolchain: Toolchain) -> Toolchain:
    """Builds and loads a kernel. It is cached like any other, for as long as the same programs would build it."""
    programs = toolchain.command[0], shutil.which("as"), shutil.which("ld")
    mark = hashlib.sha256(repr(programs).encode()).hexdigest()
    addresses(toolchain, [Source(f"/* {mark} */\n{_TRIAL}", needs=(threads_header(),))])
    return toolchain


def _on_path(name: str) -> _Compiler | None:
    path = shutil.which(name)
    return _Compiler(name, (os.path.abspath(path),), {}) if path else None


def _is_apples_stub(compiler: _Compiler) -> bool:
    """Without Xcode's tools, starting one opens a dialog that offers them."""
    return sys.platform == "darwin" and Path(compiler.command[0]).parent == _APPLES_FOLDER and not _has_xcode_tools()


@functools.cache
def _has_xcode_tools() -> bool:
    return not subprocess.run([_APPLES_FOLDER / "xcode-select", "-p"], capture_output=True, check=False).returncode


def _zig() -> _Compiler | None:
    """The clang inside the package `ziglang`, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    # Left to itself, zig writes to the home folder, and fails if it cannot.
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(cache_folder("zig")), "ZIG_LOCAL_CACHE_DIR": str(temporary_folder("zig"))}
    program = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    return _Compiler("ziglang", (str(program), "cc", *_ZIG_FLAGS), caches)


def _as_zig_spells(flag: str) -> str:
    return "-march=" + flag.removeprefix("-march=").replace("-", "_") if flag.startswith("-march=") else flag
