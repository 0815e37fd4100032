"""The stand-in's devices, streams, modules and cuBLAS."""

import contextlib
import ctypes
import types
import weakref
from collections import Counter

import ml_dtypes
import numpy as np

from anydiff.executors.cupy import backend_of
from anydiff.executors.cupy.kernels import prelude

DEVICES, PROCESSORS = 2, 4  # with so few processors, small arrays take the paths of large ones
_MARGIN, _RUBBISH, _FENCE = 2048, 0xFB, 0xA5
_BLAS_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}


class Block:
    """`device` is None for pinned memory, which any device can use."""

    def __init__(self, size, device):
        self.fenced, self.device = np.full(size + 2 * _MARGIN, _FENCE, np.uint8), device
        self.bytes = self.fenced[_MARGIN : _MARGIN + size]
        self.bytes[...] = _RUBBISH
        self.start = self.fenced.ctypes.data + _MARGIN

    def require_intact(self):
        ends = self.fenced[:_MARGIN].tobytes() + self.fenced[-_MARGIN:].tobytes()
        assert ends.count(_FENCE) == len(ends), "a kernel wrote beyond an allocation"


class _Pinned(np.ndarray):
    @property
    def ptr(self):
        return self.block.start


class Stream:
    """Work is done at once, but counts as unfinished until it is waited for."""

    def __init__(self, driver):
        self._driver, self.ptr = driver, id(self)
        driver.streams[self.ptr] = self

    def __enter__(self):
        self._before, self._driver.stream = self._driver.stream, self
        return self

    def __exit__(self, *details):
        self._driver.stream = self._before

    def queue(self, action):
        assert self._driver.unfinished in (None, self), "two streams race"
        self._driver.unfinished = self
        action()

    def synchronize(self):
        if self._driver.unfinished is self:
            self._driver.unfinished = None
            self._driver.counts["waits"] += 1


class Driver:
    def __init__(self, kernels):
        self.counts, self.current, self.processors = Counter(), 0, PROCESSORS
        self.backward = None  # the order of threads and blocks; by default it changes with each launch
        self.edit_source = lambda code: code
        self.sources = []
        self.streams, self.unfinished = weakref.WeakValueDictionary(), None
        self.stream = Stream(self)
        self.cublas = _Cublas(self)
        self._kernels, self._blocks, self.runs = kernels, weakref.WeakSet(), True

    @contextlib.contextmanager
    def only_counting(self):
        """Plans are for an H100. Kernels are neither built nor run, so full-size models are quick."""
        self.runs, self.processors = False, 132
        backend_of.cache_clear()
        try:
            yield
        finally:
            self.runs, self.processors = True, PROCESSORS
            backend_of.cache_clear()

    def allocate(self, size):
        self._blocks.add(block := Block(size, self.current))
        return block

    def pinned(self, size):
        block = self.allocate(size)
        block.device, block.bytes[...] = None, 0
        memory = block.bytes.view(_Pinned)
        memory.block = block
        return memory

    def find(self, address, size=0):
        return next((b for b in self._blocks if 0 <= address - b.start <= b.bytes.size - size), None)

    def block_at(self, address, size=0):
        block = self.find(address, size)
        assert block is not None, "an address is not the device's"
        assert block.device in (None, self.current), "an address is another device's"
        return block

    def set_device(self, number):
        assert 0 <= number < DEVICES
        self.current = number

    def properties(self, number):
        return {"name": b"A stand-in", "major": 9, "minor": 0, "multiProcessorCount": self.processors}

    def compiler(self):
        """What NVRTC makes here is the source again."""
        return {
            "getVersion": lambda: (0, 0),
            "getSupportedArchs": lambda: (90,),
            "createProgram": lambda src, name, headers, include_names: src.removeprefix(prelude()),
            "compileProgram": lambda prog, options: self.counts.update(["compilations"]),
            "getCUBIN": str.encode,
            "destroyProgram": lambda prog: None,
        }

    def module(self):
        images, device = [], self.current

        def get_function(name):
            self.sources.append(source := images[0].decode())
            assert f"AD_KERNEL {name}(" in source
            edited, runs = self.edit_source(source), []
            if self.runs:
                runs.append(self._kernels.add(edited))

            def launch(grid, block, args, shared_mem, stream):
                (blocks,), (words,) = grid, args  # CuPy checks none of this
                assert type(blocks) is int and 0 < blocks < 2**31 and block == (256,) and device == self.current
                assert type(words) is np.ndarray and words.size == 1
                if self.runs and not runs:
                    runs.append(self._kernels.add(edited))
                stream.queue(lambda: self._run(runs, blocks, words))

            return launch

        return types.SimpleNamespace(load=images.append, get_function=get_function)

    def _run(self, runs, blocks, words):
        self.counts.update(launches=1, threads=256 * blocks)
        if self.runs:
            addresses = runs[0](blocks, words, self.counts["launches"] % 2 if self.backward is None else self.backward)
            for block in set(map(self.block_at, addresses)):
                block.require_intact()


class _Cublas:
    """By the argument lists and the rules for leading dimensions in cuBLAS's manual."""

    def __init__(self, driver):
        self._driver, self._stream = driver, None

    def cublasCreate_v2(self, handle):
        handle[0] = 1 + self._driver.current

    def cublasSetStream_v2(self, handle, stream):
        self._stream = self._driver.streams[stream.value]

    def cublasSetWorkspace_v2(self, handle, workspace, size):
        self._driver.block_at(workspace.value, size.value)

    def cublasGemmEx(self, handle, ta, tb, m, n, k, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, compute, algo):
        no = ctypes.c_longlong(0)
        matrices = a, at, lda, no, b, bt, ldb, no, beta, c, ct, ldc, no
        self.cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, *matrices, 1, compute, algo)

    def cublasGemmStridedBatchedEx(self, handle, ta, tb, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert handle.value == 1 + self._driver.current and (alpha[0], beta[0]) == (1, 0) and a[1] == b[1]
        assert (c[1], compute, type(alpha.contents)) in [
            (1, 70, ctypes.c_double),
            *((0, kind, ctypes.c_float) for kind in (68, 77)),
        ]

        def matrix(address, type_, leading, between, rows, columns, is_transposed=False):
            if is_transposed:
                return matrix(address, type_, leading, between, columns, rows).mT
            assert leading >= rows and type(between) is ctypes.c_longlong
            block, dtype = self._driver.block_at(address.value), np.dtype(_BLAS_DTYPES[type_])
            strides = [dtype.itemsize * step for step in (between.value, 1, leading)]
            return np.ndarray((batch, rows, columns), dtype, block.bytes, address.value - block.start, strides)

        left, right, result = matrix(*a, m, k, ta), matrix(*b, k, n, tb), matrix(*c, m, n)

        def multiply():
            self._driver.counts["products"] += 1
            if self._driver.runs:
                operands = [x.astype(result.dtype) for x in (left, right)]
                if compute == 77:  # TF32
                    operands = [(x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in operands]
                with np.errstate(all="ignore"):
                    result[...] = np.matmul(*operands)

        self._stream.queue(multiply)
