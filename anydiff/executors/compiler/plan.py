"""A plan: launches over strided buffers. A back end turns it into code."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from anydiff.executors.compiler.extents import typical_product
from anydiff.executors.program import Bindings, Instruction
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner
from anydiff.ir.scalars import Scalar
from anydiff.support.errors import Error, index_out_of_range


@dataclass(eq=False)
class Buffer:
    """`index` numbers inputs and outputs. A "window" moves over `parent` with each trip or tile.

    An "iota" has no memory: an element's offset is its value. Each thread has a "private" buffer to itself. On a GPU,
    a "status" is what a plan keeps of its own progress, and a "host" buffer is in the host's memory.
    """

    kind: Literal["arena", "input", "output", "constant", "window", "iota", "private", "status", "host"]
    dtype: DType
    size: int
    index: int = 0
    array: Any = None  # of a constant
    parent: Buffer | None = None  # of a window, or of an arena buffer that is written over another in place
    offset: int = 0  # in the arena or a thread's own memory, in bytes

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def home(self) -> Buffer:
        """The buffer that this one is written over in place, or itself."""
        return self.parent.home if self.kind == "arena" and self.parent is not None else self

    @property
    def storage(self) -> Buffer:
        """The buffer whose memory this one uses."""
        return self if self.parent is None else self.parent.storage


class StridedView(NamedTuple):
    """An array in a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def select(self, dims: Sequence[int]) -> StridedView:
        buffer, offset, shape, strides = self
        return StridedView(buffer, offset, tuple([shape[d] for d in dims]), tuple([strides[d] for d in dims]))


def dense(buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> StridedView:
    """`shape` laid out without gaps, with the dims in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return StridedView(buffer, 0, tuple(shape), tuple(strides))


@dataclass(eq=False)
class Launch:
    origins: list[Instruction]
    reads: list[StridedView]
    writes: list[StridedView]
    # If set, no reduction is split between threads, so the launch rounds the same whether or not it is tiled.
    is_in_one_part: bool = field(default=False, kw_only=True)
    # If set, it comes after a barrier, so tiling it with earlier launches would hold what the barrier lets go.
    follows_barrier: bool = field(default=False, kw_only=True)
    label: tuple[str, str] | None = field(default=None, kw_only=True)  # the kind and extent of a back end's own launch

    @property
    def blocks(self) -> Sequence[list[Launch]]:
        return ()

    @property
    def can_fail(self) -> bool:
        return any(launch.can_fail for block in self.blocks for launch in block)


Offsets = tuple[tuple[int, int], ...]  # (value, stride): a further offset that is computed from data


class Load(NamedTuple):
    read: int
    offsets: Offsets
    dtype: DType

    @property
    def operands(self) -> tuple[int, ...]:
        return tuple(value for value, _ in self.offsets)


class Compute(NamedTuple):
    expression: Scalar
    operands: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.expression.dtype


class Store(NamedTuple):
    value: int
    combiner: Combiner | None = None
    offsets: Offsets = ()


@dataclass(eq=False)
class FusedLoop(Launch):
    """A pointwise or reduction kernel: one loop nest over `shape`, outermost dim first.

    Each of `stores` goes to the write of the same number. A store with a combiner is a reduction over the `reduced`
    dims, unless the loop `scatters`: then it is combined with what is there, and elements must be visited in order.
    """

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]
    values: list[Load | Compute]
    stores: list[Store]
    scatters: bool = False
    reduces_tile: bool = False  # into a partial reduction
    combines_tiles: bool = False

    @property
    def gathered(self) -> set[int]:
        """The reads that are at offsets computed from data."""
        return {value.read for value in self.values if isinstance(value, Load) and value.offsets}


@dataclass(eq=False)
class ContractionLaunch(Launch):
    """`writes[0] = sum(reads[0] * reads[1])`, with all three over (*batch, *rows, *columns, *inner).

    The first read does not move along the columns, nor the second along the rows.
    """

    batch: range
    rows: range
    columns: range
    inner: range
    adds: bool = field(default=False, kw_only=True)  # to what is there. Only the CPU's plans have such contractions

    def extent(self, dims: range) -> int:
        return math.prod(self.reads[0].shape[dims.start : dims.stop])

    def typical_extent(self, dims: range) -> int:
        return typical_product(self.reads[0].shape[dims.start : dims.stop])


@dataclass(eq=False)
class CumulativeLaunch(Launch):
    """A cumulative sum or product along the middle one of three dims."""

    combiner: Combiner


@dataclass(eq=False)
class Check(Launch):
    """Fails unless `low <= reads[0]` and `reads[1] < limit`, where `low` is 0, or `-limit` with `wrap`."""

    limit: int
    wrap: bool
    unsigned: bool
    message: str

    def error(self, least: int, greatest: int, sizes: Bindings) -> Error:
        least, greatest = (end % 2**64 if self.unsigned else end for end in (least, greatest))
        index = least if -self.limit * self.wrap <= greatest < self.limit else greatest
        return self.origins[0].blame(index_out_of_range(index, self.limit, self.message), sizes)

    @property
    def can_fail(self) -> bool:
        return True


@dataclass(eq=False)
class Interpret(Launch):
    """An instruction with no generated form, which the array library runs."""

    instruction: Instruction
    shapes: Sequence[tuple[int, ...]]  # of the results
    wanted: int = 0  # see `HostCall`

    @property
    def can_fail(self) -> bool:
        return True


class Window(NamedTuple):
    """On trip n, `buffer` begins at element `offset + n * stride` of its parent."""

    buffer: Buffer
    offset: int
    stride: int


class TileAxis(NamedTuple):
    tiles: int
    windows: list[Window]


@dataclass(eq=False)
class Loop(Launch):
    """`body` is run `trips` times or, if there is a `flag`, for as long as `test` leaves it true."""

    windows: list[Window]
    body: list[Launch]
    trips: int
    test: list[Launch]
    flag: StridedView | None
    is_parallel: bool = field(default=False, kw_only=True)  # whether its trips may run in any order, or at once

    @property
    def blocks(self) -> Sequence[list[Launch]]:
        return self.test, self.body

    @property
    def can_fail(self) -> bool:
        return self.flag is not None or super().can_fail  # it may never end, so it can be interrupted


@dataclass(eq=False)
class TileLoop(Launch):
    """`body` for each tile, in any order or at once. `last`, unless empty, is for a shorter last tile."""

    axes: list[TileAxis]  # outermost first
    body: list[Launch]
    last: list[Launch]
    run: int = 1  # consecutive tiles that one thread does in order
    run_windows: list[Window] = field(default_factory=list)  # which move once for each run

    @property
    def count(self) -> int:
        return math.prod(axis.tiles for axis in self.axes)

    @property
    def runs(self) -> int:
        return (self.count + self.run - 1) // self.run

    @property
    def windows(self) -> list[Window]:
        return [window for axis in self.axes for window in axis.windows] + self.run_windows

    @property
    def blocks(self) -> Sequence[list[Launch]]:
        return self.body, self.last


@dataclass(eq=False)
class Branch(Launch):
    """The first block if `reads[0]` is true, else the second."""

    choices: list[list[Launch]]

    @property
    def blocks(self) -> Sequence[list[Launch]]:
        return self.choices


@dataclass(eq=False)
class Plan:
    launches: list[Launch]
    buffers: list[Buffer] = field(default_factory=list)  # those in the arena
    arena_bytes: int = 0
    private_bytes: int = 0  # for each thread
    preparation: list[Launch] = field(default_factory=list)  # to be run first if a stored value has changed


def all_launches(launches: Sequence[Launch]) -> Iterator[Launch]:
    for launch in launches:
        yield launch
        for block in launch.blocks:
            yield from all_launches(block)


def count_uses(launches: Sequence[Launch]) -> Counter[Buffer]:
    """How many reads and writes each storage has, in blocks too."""
    return Counter(view.buffer.storage for launch in all_launches(launches) for view in launch.reads + launch.writes)
