"""Queueing a plan's launches on the current stream.

The host waits only to read a loop's or a branch's flag, and before an array kernel.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.stages import Backend
from anydiff.executors.cupy import cublas, device, kernels
from anydiff.executors.cupy.horizontal_fusion import ComboKernel
from anydiff.executors.cupy.planning import DevicePlan
from anydiff.executors.cupy.subkernels import STATUS, THREADS, GpuTarget
from anydiff.executors.interpreter import NDArray
from anydiff.executors.program import Bindings


class _BoundKernel(NamedTuple):
    """A kernel's words are `offsets` from the addresses in `slots`."""

    function: Any
    grid: tuple[int]
    slots: NDArray
    offsets: NDArray
    struct: np.dtype[Any]


def key_of(buffer: p.Buffer) -> Hashable:
    """What a run gives an address to."""
    home = buffer.home
    return "arena" if home.kind == "arena" else (home.kind, home.index) if home.kind in ("input", "output") else home


class Launcher:
    def __init__(self, planned: DevicePlan, sizes: Bindings, backend: Backend, target: GpuTarget) -> None:
        self._plan, self._checks, _ = planned
        self._sizes, self._backend, self._tf32, self._cp = sizes, backend, target.tf32, backend.xp
        launches = list(p.all_launches(self._plan.launches))
        buffers = dict.fromkeys(view.buffer for launch in launches for view in launch.reads + launch.writes)
        windows = [w.buffer for launch in launches if isinstance(launch, p.Loop) for w in launch.windows]
        used = [*buffers, *windows, *(w.parent for w in windows if w.parent), STATUS.buffer, kernels.TICKET.buffer]
        self.slots = {key: slot for slot, key in enumerate(dict.fromkeys([None, *map(key_of, used)]))}
        self._addresses = np.zeros(len(self.slots), np.int64)
        self._own = {buffer: self._cp.asarray(buffer.array) for buffer in buffers if buffer.kind == "constant"}
        self._own |= {x.buffer: self._cp.zeros((x.buffer.size,), x.dtype) for x in (STATUS, kernels.TICKET)}
        self.bind({buffer: array.data.ptr for buffer, array in self._own.items()})
        combos = {launch: kernels.kernel_of(launch) for launch in launches if isinstance(launch, ComboKernel)}
        functions = kernels.load(list(combos.values()), target.architecture)
        self._calls = dict(zip(combos, map(self._call, combos.values(), functions), strict=True))
        self._spent: dict[p.Launch, float] | None = None

    def _locate(self, view: p.StridedView) -> tuple[int, int]:
        """A slot, and a number of bytes from the address there."""
        home = view.buffer.home
        return self.slots[key_of(home)], home.offset + view.offset * view.dtype.itemsize

    def _address(self, view: p.StridedView) -> int:
        slot, offset = self._locate(view)
        return int(self._addresses[slot]) + offset

    def _call(self, kernel: kernels.CudaKernel, function: Any) -> _BoundKernel:
        pairs = (self._locate(word) if isinstance(word, p.StridedView) else (0, word) for word in kernel.words)
        slots, offsets = (np.array(column, np.int64) for column in zip(*pairs, strict=True))
        return _BoundKernel(function, (kernel.grid,), slots, offsets, np.dtype((np.void, offsets.nbytes)))

    def bind(self, addresses: Mapping[Any, int]) -> None:
        """By the keys of `key_of`."""
        for key in addresses.keys() & self.slots.keys():
            self._addresses[self.slots[key]] = addresses[key]

    def clear_status(self) -> None:
        self._own[STATUS.buffer].fill(0)

    def raise_if_failed(self, status: Sequence[int] | None = None) -> None:
        if self._checks:
            number, least, greatest = self._download(STATUS).tolist() if status is None else status
            if number:
                raise self._checks[number - 1].error(least, greatest, self._sizes)

    def run(self, spent: dict[p.Launch, float] | None = None) -> None:
        """With `spent`, each launch is waited for, and its time is added there."""
        self._spent = spent
        self._block(self._plan.launches, self._cp.cuda.get_current_stream())

    def _block(self, launches: list[p.Launch], stream: Any) -> None:
        for item in launches:
            if isinstance(item, p.Loop):
                for _ in self._trips(item, stream):
                    self._block(item.body, stream)
            elif isinstance(item, p.Branch):
                self._block(item.choices[0 if self._holds(item.reads[0]) else 1], stream)
            elif self._spent is None:
                self._launch(item, stream)
            else:
                stream.synchronize()
                began = time.perf_counter()
                self._launch(item, stream)
                stream.synchronize()
                self._spent[item] += time.perf_counter() - began

    def _trips(self, loop: p.Loop, stream: Any) -> Iterator[None]:
        for trip in range(loop.trips) if loop.flag is None else itertools.count():
            if loop.flag is not None:
                self._block(loop.test, stream)
                if not self._holds(loop.flag):
                    return
            for buffer, offset, stride in loop.windows:
                assert buffer.parent is not None
                moved = p.StridedView(buffer.parent, offset + trip * stride, (), ())
                self._addresses[self.slots[buffer]] = self._address(moved)
            yield

    def _holds(self, flag: p.StridedView) -> bool:
        self.raise_if_failed()
        return bool(self._download(flag.select([])))

    def _download(self, view: p.StridedView) -> NDArray:
        array: NDArray = self._array(view).get()
        return array

    def _launch(self, launch: p.Launch, stream: Any) -> None:
        if isinstance(launch, ComboKernel):
            function, grid, slots, offsets, struct = self._calls[launch]
            function(grid, (THREADS,), ((self._addresses[slots] + offsets).view(struct),), 0, stream)
        elif isinstance(launch, cublas.Gemm):
            cublas.multiply(launch, list(map(self._address, launch.reads + launch.writes)), stream.ptr)
        else:
            assert isinstance(launch, p.Interpret)
            self.raise_if_failed()
            inputs = [self._copy_of(view) for view in launch.reads]  # a kernel may keep its input
            with device.array_settings(self._tf32):
                results = self._backend.interpreter(self._sizes).run_instruction(launch.instruction, inputs)
            for view, result in zip(launch.writes, results, strict=True):
                if result.size:
                    self._array(view)[...] = result.reshape(view.shape)

    def _copy_of(self, view: p.StridedView) -> Any:
        return self._cp.empty(view.shape, view.dtype) if 0 in view.shape else self._array(view).copy()

    def _array(self, view: p.StridedView) -> Any:
        """CuPy checks that a new array lies within its memory, counting strides as positive. So it is flipped after."""
        cuda, itemsize = self._cp.cuda, view.dtype.itemsize
        reaches = [stride * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True)]
        lowest = view._replace(offset=view.offset + sum(reach for reach in reaches if reach < 0))
        size = (sum(map(abs, reaches)) + 1) * itemsize
        memory = cuda.MemoryPointer(cuda.UnownedMemory(self._address(lowest), size, None, cuda.runtime.getDevice()), 0)
        array = self._cp.ndarray(view.shape, view.dtype, memory, tuple(abs(s) * itemsize for s in view.strides))
        return array if lowest == view else array[tuple(slice(None, None, -1 if s < 0 else 1) for s in view.strides)]
