"""Generated CUDA, compiled by real NVRTC for two GPUs and by g++ to be run here.

Kernels take their sizes as arguments, so most recur. Each is compiled once, for all the processes of a test run.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ARCHITECTURES = ("sm_80", "sm_90")
HERE = Path(__file__).parent
_HEAD = re.compile(r"^AD_KERNEL (\w+)\((.*)\) \{$", re.MULTILINE)
_MOST_PARAMETER_BYTES = 4096


def compile_with_nvrtc(nvrtc, code, options):
    for architecture in ARCHITECTURES:
        program = nvrtc.createProgram(code, "module.cu", [], [])
        try:
            nvrtc.compileProgram(program, [f"-arch={architecture}", "-ftz=true", *options])  # CuPy adds -ftz
            assert nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError:
            raise AssertionError(f"NVRTC, for {architecture}:\n{nvrtc.getProgramLog(program)}") from None
        finally:
            nvrtc.destroyProgram(program)


def _shared_object(source, folder, *more):
    descriptor, path = tempfile.mkstemp(".so", dir=folder)
    os.close(descriptor)
    flags = ["-O0", "-w", "-fwrapv", "-ffp-contract=off", "-shared", "-fPIC", "-pipe", f"-I{HERE}"]
    done = subprocess.run(
        ["g++", *flags, *more, "-xc++", "-", "-o", path], input=source, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[:3000]
    return path


class Kernels:
    def __init__(self, nvrtc, folder):
        self._nvrtc, self._folder = nvrtc, Path(folder)
        self._library = functools.cache(ctypes.CDLL)
        self._run_grid = ctypes.CDLL(
            _shared_object((HERE / "on_cpu.cpp").read_text(), folder, "-O2"), ctypes.RTLD_GLOBAL
        ).run_grid
        self._run_grid.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 4

    def build(self, code, options):
        """For each kernel's name: its parameters, and a function of (blocks, threads, words, backward)."""
        heads = list(_HEAD.finditer(code))
        ends = [head.start() for head in heads] + [len(code)]
        prelude, texts = (
            code[: ends[0]],
            {head: code[head.start() : end] for head, end in zip(heads, ends[1:], strict=True)},
        )
        entries = {
            head: self._folder / hashlib.sha256((prelude + text).encode()).hexdigest() for head, text in texts.items()
        }
        new = [head for head in heads if not entries[head].exists()]
        if new:
            source = prelude + "".join(texts[head] for head in new)
            compile_with_nvrtc(self._nvrtc, source, options)
            threads = "".join(map(_thread_function, new))
            path = _shared_object(f'#include "on_cpu.h"\nnamespace device {{\n{source}{threads}}}\n', self._folder)
            for head in new:
                partial = entries[head].with_suffix(f".{os.getpid()}")
                partial.write_text(path)
                partial.replace(entries[head])
        return {head[1]: (head[2].split(", "), self._runner(head[1], entries[head], texts[head])) for head in heads}

    def _runner(self, name, entry, text):
        thread = ctypes.cast(self._library(entry.read_text())[f"{name}_thread"], ctypes.c_void_p)

        def run(blocks, threads, words, backward):
            assert 8 * len(words) <= _MOST_PARAMETER_BYTES
            packed = np.array(words, np.int64)
            self._run_grid(thread, packed.ctypes.data, blocks, threads, "__syncthreads" in text, backward)

        return run


def _thread_function(head):
    types = (re.sub(r"\w+$", "", parameter) for parameter in head[2].split(", "))
    arguments = ", ".join(f"({type_})words[{place}]" for place, type_ in enumerate(types))
    return f'extern "C" void {head[1]}_thread(const long long *words) {{ {head[1]}({arguments}); }}\n'
