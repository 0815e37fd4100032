"""Tasks: CUDA functions that a range of one kernel's blocks run.

Addresses, sizes and strides are arguments, so that plans share code. Each is one 64-bit word. No value is summed
with atomics, so a task gives the same bits each time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anydiff.executors.compiler.algebra import COMBINE
from anydiff.executors.compiler.expressions import stored_type
from anydiff.executors.compiler.plan import Buffer, Launch, Strided, dense
from anydiff.executors.compiler.report import describe
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType

THREADS = 256  # in a block, as in the prelude
PACK = 4  # elements that one instruction moves, as in the prelude
# The number of the first check that failed, or 0, then the least and greatest index that it saw.
STATUS = dense(Buffer("status", dtypes.int64, 3), (3,))

_MAX_SIZE_IN_32_BITS = 2**30


class Target(NamedTuple):
    """What code is written for. `unaligned` has a plan's windows that do not always begin on a pack."""

    architecture: int  # 90 is compute capability 9.0
    processors: int
    tf32: bool
    unaligned: frozenset[Buffer] = frozenset()

    def is_packed(self, place: Strided, dim: int) -> bool:
        """Whether the array is whole, aligned packs along `dim`."""
        buffer: Buffer | None = place.buffer
        while buffer is not None and buffer not in self.unaligned:
            buffer = buffer.parent
        others = (stride for other, stride in enumerate(place.strides) if other != dim)
        is_aligned = buffer is None and not math.gcd(place.offset, place.shape[dim], *others) % PACK
        return is_aligned and place.strides[dim] == 1 and place.buffer.kind != "counter"


@dataclass(eq=False)
class Task(Launch):
    """`source` is the body of a function of the `words` as `w`, of `block` from 0 to `grid`, and of `shared` memory."""

    source: str
    words: list[Strided | int]
    grid: int
    shared_bytes: int
    is_product: bool


def rounded_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)


def temporary(dtype: DType, *shape: int) -> Strided:
    return dense(Buffer("arena", dtype, math.prod(shape)), shape)


def combined(combiner: str | None, old: str, new: str) -> str:
    return COMBINE[combiner].format(old, new) if combiner else new


class Writer:
    """Collects the lines and words of a task that does some of `launch`. Its offsets have the C type `I`."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._words = launch, list[Strided | int]()
        self._reads: list[Strided] = []
        self._writes: list[Strided] = []
        places = launch.reads + launch.writes
        sizes = [*(place.buffer.storage.size for place in places), *(math.prod(place.shape) for place in places)]
        self._head = [f"typedef {'int32_t' if max(sizes) < _MAX_SIZE_IN_32_BITS else 'int64_t'} I;"]
        self.lines: list[str] = []

    def word(self, value: Strided | int) -> str:
        self._words.append(value)
        return f"w[{len(self._words) - 1}]"

    def number(self, value: int) -> str:
        return f"(I){self.word(value)}"

    def _pointer(self, place: Strided) -> str:
        name, type_ = f"p{len(self._words)}", stored_type(place.dtype)
        self._head.append(f"{type_} *const {name} = ad_pointer<{type_}>({self.word(place)});")
        return name

    def reading(self, place: Strided) -> str:
        self._reads.append(place)
        return self._pointer(place)

    def writing(self, place: Strided) -> str:
        if place.buffer.storage.kind == "input" and STATUS not in self._reads:  # a run that has failed stores nothing
            self._head.append(f"if (*{self.reading(STATUS)}) return;")
        self._writes.append(place)
        return self._pointer(place)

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
        return rounded_up(count, THREADS)

    def task(self, grid: int, shared_bytes: int = 0, *, is_product: bool = False) -> Task:
        source, launch = "\n".join(self._head + self.lines), self._launch
        fields = source, self._words, grid, shared_bytes, is_product
        return Task(launch.origins, self._reads, self._writes, *fields, label=describe(launch))
