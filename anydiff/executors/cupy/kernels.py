"""A combo kernel's source, compiled by NVRTC and cached in this process and in the user's cache folder.

CuPy's own way of compiling would flush float32 subnormals to zero.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from anydiff.executors.compiler import cache
from anydiff.executors.compiler.expressions import functions
from anydiff.executors.compiler.plan import Buffer, StridedView, dense
from anydiff.executors.cupy.device import cupy
from anydiff.executors.cupy.horizontal_fusion import ComboKernel
from anydiff.executors.cupy.subkernels import Subkernel
from anydiff.ir import dtypes
from anydiff.support.errors import DeviceError
from anydiff.support.machine import thread_count

TICKET = dense(Buffer("status", dtypes.int64, 1), ())  # counts the blocks that have finished
# A value that two kernels compute must have the same bits in both, or `x == max(x)` could be false everywhere.
_OPTIONS = ("--fmad=false", "--disable-warnings", "--std=c++17")

_loaded: dict[tuple[int, str], Any] = {}  # by device and name


class CudaKernel(NamedTuple):
    name: str
    source: str
    words: list[StridedView | int]
    grid: int


@functools.cache
def prelude() -> str:
    first, last = (Path(__file__).with_name(name).read_text() for name in ("prelude.cuh", "contraction.cuh"))
    return first + functions() + last


def _name(text: str) -> str:
    return "ad_" + hashlib.sha256(text.encode()).hexdigest()[:24]


def kernel_of(combo: ComboKernel) -> CudaKernel:
    """Its first words are the blocks at which its subkernels begin. Those with the same source share one copy."""
    every = combo.subkernels + combo.epilogue
    *starts, grid = itertools.accumulate((subkernel.grid for subkernel in combo.subkernels), initial=0)
    words: list[StridedView | int] = [*starts]

    def call(subkernels: Sequence[Subkernel], skipped: str, block: str) -> str:
        first = len(words)
        words.extend(word for subkernel in subkernels for word in subkernel.words)
        return f"{_name(subkernels[0].source)}(w + {first}{skipped}, {block}, shared);"

    choices, done = [], 0
    for _, group in itertools.groupby(combo.subkernels, lambda subkernel: subkernel.source):
        alike = list(group)
        passed = " + ".join(f"(block >= (uint32_t)w[{done + n}])" for n in range(1, len(alike))) or "0"
        run = call(alike, f" + n * {len(alike[0].words)}", f"block - (uint32_t)w[{done} + n]")
        done += len(alike)
        choices.append(
            f"if (block < (uint32_t)w[{done}]) " * (done < len(starts)) + f"{{ const int n = {passed}; {run} }}"
        )
    lines = ["\nelse ".join(choices)]
    if combo.epilogue and grid > 1:
        lines.append(f"if (!ad_is_last(ad_pointer<uint32_t>(w[{len(words)}]))) return;")
        words.append(TICKET)
    lines += [f"__syncthreads(); {call([subkernel], '', '0')}" for subkernel in combo.epilogue]
    sources = dict.fromkeys(subkernel.source for subkernel in every)
    subkernels = "".join(
        f"AD_SUBKERNEL {_name(s)}(const int64_t *w, uint32_t block, char *shared) {{\n{s}\n}}\n" for s in sources
    )
    head = [
        f"(AD_ARGUMENT ad_words<{len(words)}> words) {{",
        f"__shared__ __align__(16) char shared[{max(16, *(subkernel.shared_bytes for subkernel in every))}];",
        "const int64_t *const w = words.at; const uint32_t block = blockIdx.x;",
    ]
    rest = "\n".join([*head, *lines, "}\n"])
    return CudaKernel(_name(rest), f"{subkernels}AD_KERNEL {_name(rest)}{rest}", words, grid)


def load(kernels: Sequence[CudaKernel], architecture: int) -> list[Any]:
    """Each as a function on the current device. NVRTC releases the GIL, so they are compiled side by side."""
    cuda = cupy().cuda
    device = cuda.runtime.getDevice()
    missing = {kernel.name: kernel.source for kernel in kernels if (device, kernel.name) not in _loaded}
    if missing:
        with ThreadPoolExecutor(thread_count()) as pool:
            images = list(pool.map(functools.partial(_image, architecture=architecture), missing.values()))
        for name, image in zip(missing, images, strict=True):
            module = cuda.Module()
            module.load(image)
            _loaded[device, name] = module.get_function(name)
    return [_loaded[device, kernel.name] for kernel in kernels]


def _image(source: str, architecture: int) -> bytes:
    """A file in the cache begins with the hash of the rest, so one that is damaged or half written is built again."""
    nvrtc, source = cupy().cuda.nvrtc, prelude() + source
    try:
        key = _name(repr((source, architecture, _OPTIONS, nvrtc.getVersion())))
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC cannot be loaded; the extras `cuda12` and `cuda13` have it: {error}") from None
    path = cache.cache_folder("cuda") / key
    with contextlib.suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(kept[32:]).digest() == kept[:32]:
            cache.mark_used(path)
            return kept[32:]
    image = compiled(nvrtc, source, architecture)
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(image).digest() + image)
    cache.note_added(path.parent, len(image))
    return image


def compiled(nvrtc: Any, source: str, architecture: int) -> bytes:
    """Machine code, or PTX for the driver to translate if the GPU is newer than NVRTC."""
    known = nvrtc.getSupportedArchs()
    is_newer = architecture > max(known)
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(
            program, [f"-arch=compute_{max(known)}" if is_newer else f"-arch=sm_{architecture}", *_OPTIONS]
        )
        image: bytes = (nvrtc.getPTX if is_newer else nvrtc.getCUBIN)(program)
        return image
    except nvrtc.NVRTCError:
        raise DeviceError(f"NVRTC failed on generated code:\n{nvrtc.getProgramLog(program)[:3000]}") from None
    finally:
        nvrtc.destroyProgram(program)
