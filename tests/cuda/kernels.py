"""Generated CUDA, checked by real NVRTC and compiled by g++ to be run here.

Subkernels take their sizes as arguments, so most recur. Each is compiled once, for all the processes of a test run.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import types
from pathlib import Path

from anydiff.executors.cupy.kernels import compiled, prelude

HERE = Path(__file__).parent
_SUBKERNEL = re.compile(
    r"^AD_SUBKERNEL (\w+)(\(.*?\)) \{\n.*?\n\}\n(?=AD_SUBKERNEL |AD_KERNEL )", re.MULTILINE | re.DOTALL
)
_KERNEL = re.compile(r"^AD_KERNEL (\w+)\(AD_ARGUMENT (ad_words<(\d+)>).*", re.MULTILINE | re.DOTALL)
_FLAGS = ["-w", "-fwrapv", "-ffp-contract=off", "-fcf-protection=none", "-fPIC", "-pipe", f"-I{HERE}"]
_FLAGS += ["-fno-exceptions", "-fno-asynchronous-unwind-tables"]
_MAX_PARAMETER_BYTES = 4096


def _compile(source, folder, *more):
    descriptor, path = tempfile.mkstemp(".so", dir=folder)
    os.close(descriptor)
    command = ["g++", *_FLAGS, "-shared", "-xc++", "-", "-o", path, *more]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:3000]
    return path


def _digest(text):
    return "ad_" + hashlib.sha256(text.encode()).hexdigest()[:24]


def _hasty(nvrtc):
    """An NVRTC that stops at unoptimised PTX, which takes a fifth of the time."""

    def compile_program(program, options):
        nvrtc.compileProgram(program, [*(x.replace("=sm_", "=compute_") for x in options), "--Ofast-compile=max"])

    return types.SimpleNamespace(**vars(nvrtc) | {"compileProgram": compile_program, "getCUBIN": nvrtc.getPTX})


class Kernels:
    """With `optimises`, NVRTC takes each subkernel all the way to machine code, as it does for a user."""

    def __init__(self, nvrtc, folder, optimises):
        self._nvrtc, self._folder = nvrtc if optimises else _hasty(nvrtc), Path(folder)
        self._library = functools.cache(lambda path: ctypes.CDLL(path, os.RTLD_GLOBAL | os.RTLD_LAZY))
        self._scheduler = self._library(_compile((HERE / "on_cpu.cpp").read_text(), folder, "-O2"))
        self._scheduler.run_grid.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 2
        self._waiting, self._threads = {}, {}

    def add(self, source):
        """A function of (blocks, words, backward). Kernels are built together, when the first of them is run."""
        for subkernel in list(_SUBKERNEL.finditer(source)):  # a test may have edited it
            source = source.replace(subkernel[1], _digest(subkernel[0]))
        name, count = _digest(source), int(_KERNEL.search(source)[3])
        if name not in self._threads:
            self._waiting[name] = source

        def run(blocks, words, backward):
            """Returns the addresses that it used."""
            assert 8 * count == words.nbytes <= _MAX_PARAMETER_BYTES
            self._build()
            self._scheduler.run_grid(self._threads[name], words.ctypes.data, blocks, backward)
            used, is_misaligned = (
                ctypes.c_int.in_dll(self._scheduler, n).value for n in ("address_count", "is_misaligned")
            )
            assert not is_misaligned, "a kernel moved a vector that is not aligned"
            return list((ctypes.c_longlong * used).in_dll(self._scheduler, "addresses"))

        return run

    def _find(self, name):
        entry = self._folder / name
        return self._library(entry.read_text())[name] if entry.exists() else None

    def _build(self):
        waiting, self._waiting = self._waiting, {}
        subkernels = {
            subkernel[1]: subkernel for source in waiting.values() for subkernel in _SUBKERNEL.finditer(source)
        }
        new_subkernels = {name: subkernel[0] for name, subkernel in subkernels.items() if not self._find(name)}
        new = {name: _KERNEL.search(source) for name, source in waiting.items() if not self._find(name)}
        if new_subkernels:
            call = (
                "(AD_ARGUMENT ad_words<500> w) {{ __shared__ __align__(16) char s[32768]; {}(w.at, blockIdx.x, s); }}"
            )
            callers = (f"{text}AD_KERNEL run_{name}{call.format(name)}\n" for name, text in new_subkernels.items())
            compiled(self._nvrtc, prelude() + "".join(callers), 80)
        if new or new_subkernels:
            lines = ['#include "on_cpu.h"', "namespace device {", prelude(), "#undef AD_SUBKERNEL", "#undef AD_KERNEL"]
            lines += ['#define AD_SUBKERNEL extern "C" void', "#define AD_KERNEL static void"]
            lines += [
                new_subkernels.get(name, f"AD_SUBKERNEL {name}{subkernel[2]};")
                for name, subkernel in subkernels.items()
            ]
            for name, kernel in new.items():
                lines.append(kernel[0].replace(kernel[1], f"run_{name}"))
                lines.append(f"AD_SUBKERNEL {name}({kernel[2]} *words) {{ run_{name}(*words); }}")
            source = "\n".join([*lines, "}"]).replace("words) {\n__shared__", "&words) {\n__shared__")
            path = _compile(source, self._folder, "-O0", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
            for name in [*new_subkernels, *new]:
                partial = self._folder / f"{name}.{os.getpid()}"
                partial.write_text(path)
                partial.replace(self._folder / name)
        self._threads |= {name: ctypes.cast(self._find(name), ctypes.c_void_p) for name in waiting}
