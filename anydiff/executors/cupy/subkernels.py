"""Subkernels: CUDA device functions, each run by a range of one combo kernel's blocks.

Addresses, sizes and strides are arguments, so that plans share code. Each is one 64-bit word. No value is summed with
atomics, so a subkernel gives the same bits each time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.plan import Buffer, Launch, StridedView, dense
from anydiff.executors.compiler.report import describe
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType

THREADS = 256  # in a block, as in the prelude
VECTOR_LANES = 4  # elements in a vectorised load or store, as in the prelude
# The number of the first check that failed, or 0, then the least and greatest index that it saw.
STATUS = dense(Buffer("status", dtypes.int64, 3), (3,))

_MAX_SIZE_IN_32_BITS = 2**30


class GpuTarget(NamedTuple):
    """The GPU that code is written for. `unaligned` has the windows that are not always aligned to a vector."""

    architecture: int  # 90 is compute capability 9.0
    processors: int
    tf32: bool
    unaligned: frozenset[Buffer] = frozenset()

    def is_vectorizable(self, view: StridedView, dim: int) -> bool:
        """Whether the view consists of whole, aligned vectors along `dim`."""
        buffer: Buffer | None = view.buffer
        while buffer is not None and buffer not in self.unaligned:
            buffer = buffer.parent
        others = (stride for other, stride in enumerate(view.strides) if other != dim)
        is_aligned = buffer is None and not math.gcd(view.offset, view.shape[dim], *others) % VECTOR_LANES
        return is_aligned and view.strides[dim] == 1 and view.buffer.storage.kind != "iota"


@dataclass(eq=False)
class Subkernel(Launch):
    """`source` is the body of a function of the `words` as `w`, of `block` from 0 to `grid`, and of `shared` memory."""

    source: str
    words: list[StridedView | int]
    grid: int
    shared_bytes: int
    is_contraction: bool


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)


def temporary(dtype: DType, *shape: int) -> StridedView:
    return dense(Buffer("arena", dtype, math.prod(shape)), shape)


class SubkernelWriter:
    """Collects the lines and words of a subkernel that does some of `launch`. Its offsets have the C type `I`."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._words = launch, list[StridedView | int]()
        self._reads: list[StridedView] = []
        self._writes: list[StridedView] = []
        views = launch.reads + launch.writes
        sizes = [*(view.buffer.storage.size for view in views), *(math.prod(view.shape) for view in views)]
        self._head = [f"typedef {'int32_t' if max(sizes) < _MAX_SIZE_IN_32_BITS else 'int64_t'} I;"]
        self.lines: list[str] = []

    def word(self, value: StridedView | int) -> str:
        self._words.append(value)
        return f"w[{len(self._words) - 1}]"

    def number(self, value: int) -> str:
        return f"(I){self.word(value)}"

    def _pointer(self, view: StridedView) -> str:
        name, type_ = f"p{len(self._words)}", stored_type(view.dtype)
        self._head.append(f"{type_} *const {name} = ad_pointer<{type_}>({self.word(view)});")
        return name

    def reading(self, view: StridedView) -> str:
        self._reads.append(view)
        return self._pointer(view)

    def writing(self, view: StridedView) -> str:
        if view.buffer.storage.kind == "input" and STATUS not in self._reads:  # a run that has failed stores nothing
            self._head.append(f"if (*{self.reading(STATUS)}) return;")
        self._writes.append(view)
        return self._pointer(view)

    def located(self, flat: str, names: Sequence[str], sizes: Sequence[int]) -> str:
        """Statements that declare the position along each dim, from the row-major position `flat`."""
        lines = []
        for name, size in zip(names[:0:-1], sizes[:0:-1], strict=True):
            divisor, shift = self.word(size), min((size - 1).bit_length(), 31)
            magic = self.word(shift << 32 | (2**32 * (2**shift - size) // size + 1) % 2**32)
            lines.append(f"const I {name}_outer = ad_quotient((I)({flat}), {divisor}, {magic});")
            lines.append(f"const I {name} = (I)({flat}) - {name}_outer * (I){divisor};")
            flat = f"{name}_outer"
        return " ".join(lines + [f"const I {name} = {flat};" for name in names[:1]])

    def offset(self, names: Sequence[str], strides: Sequence[int]) -> str:
        steps = zip(names, strides, strict=True)
        return " + ".join(n if step == 1 else f"{n} * {self.number(step)}" for n, step in steps if step) or "0"

    def each(self, name: str, count: int) -> int:
        """Gives each thread one position below `count`. Returns the blocks that this takes."""
        self.lines.append(f"const I {name} = (I)block * AD_THREADS + threadIdx.x;")
        self.lines.append(f"if ({name} >= {self.number(count)}) return;")
        return ceil_div(count, THREADS)

    def subkernel(self, grid: int, shared_bytes: int = 0, *, is_contraction: bool = False) -> Subkernel:
        source, launch = "\n".join(self._head + self.lines), self._launch
        fields = source, self._words, grid, shared_bytes, is_contraction
        return Subkernel(launch.origins, self._reads, self._writes, *fields, label=describe(launch))
