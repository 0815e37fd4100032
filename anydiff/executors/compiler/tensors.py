"""The compiler's graph: a few kinds of tensor, read through views. Their sizes are ints or extents.

A tensor has no dims that are known to be of size 1. Views put those back, as they do every transpose, slice, broadcast
and window, so that none of these stands in the way of fusing or merging.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from anydiff.executors.compiler.extents import Extent
from anydiff.executors.program import Instruction
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner, IndexMap
from anydiff.ir.scalars import Scalar, operand

Extents: TypeAlias = tuple[int, ...]
# One dim of a view, as (axis of the base, stride along that axis), or None if it is broadcast.
AxisStride: TypeAlias = tuple[int, int] | None

_serials = itertools.count()


@dataclass(eq=False)
class Scope:
    """The whole program, or one body of a loop or branch."""

    depth: int


@dataclass(eq=False, repr=False)
class Tensor:
    shape: Extents
    dtype: DType
    operands: tuple[View, ...]
    scope: Scope = field(init=False)  # the outermost one in which its operands exist
    origin: Instruction | None = field(init=False, default=None)
    serial: int = field(init=False, default_factory=_serials.__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> View:
        return View(self, self.shape, _straight(len(self.shape)), (0,) * len(self.shape))


@functools.cache
def _straight(rank: int) -> tuple[AxisStride, ...]:
    return tuple((axis, 1) for axis in range(rank))


class View(NamedTuple):
    base: Tensor
    shape: Extents
    axis_strides: tuple[AxisStride, ...]
    starts: Extents

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.base.shape and self.axis_strides == _straight(len(self.shape))

    @property
    def permutation(self) -> list[int] | None:
        """The view's dim for each of the base's, if it shows each of the base's elements exactly once."""
        if self.is_whole:
            return list(range(len(self.shape)))
        dims = {stride[0]: dim for dim, stride in enumerate(self.axis_strides) if stride is not None and stride[1] == 1}
        order = [dims[axis] for axis in range(len(self.base.shape)) if axis in dims]
        fits = tuple(self.shape[dim] for dim in order) == self.base.shape and self.size == self.base.size
        return order if fits else None

    @property
    def scalar(self) -> Any:
        """Its one value, if it is the same constant everywhere. Otherwise None."""
        if isinstance(self.base, Constant) and not any(self.axis_strides) and Extent not in map(type, self.starts):
            return self.base.array[self.starts]
        return None

    def steps_along(self, axis: int) -> list[tuple[int, int]]:
        """The size and the stride of each dim that moves along this axis of the base."""
        pairs = zip(self.shape, self.axis_strides, strict=True)
        return [(size, stride[1]) for size, stride in pairs if stride and stride[0] == axis]

    def reach(self, axis: int) -> tuple[int, int]:
        """The first and the last position that it shows along an axis of the base."""
        steps = self.steps_along(axis)
        back, ahead = (sum((n - 1) * step for n, step in steps if (step > 0) == side) for side in (False, True))
        return self.starts[axis] + back, self.starts[axis] + ahead

    def reindex(self, shape: Sequence[int], axis_strides: Sequence[AxisStride], starts: Sequence[int] = ()) -> View:
        """A view of this view."""
        origin = list(self.starts)
        for stride, start in zip(self.axis_strides, starts, strict=False):
            if stride is not None:
                origin[stride[0]] += start * stride[1]

        def composed(size: int, stride: AxisStride) -> AxisStride:
            inner = None if stride is None or size in (0, 1) else self.axis_strides[stride[0]]
            return None if inner is None or stride is None else (inner[0], inner[1] * stride[1])

        return View(self.base, tuple(shape), tuple(map(composed, shape, axis_strides)), tuple(origin))

    def select(self, dims: Sequence[int | None], shape: Sequence[int] | None = None) -> View:
        """The given dims in that order, with a broadcast one for each None. Those left out stay at index 0."""
        base, own_shape, own_strides, starts = self
        sizes = [1 if dim is None else own_shape[dim] for dim in dims] if shape is None else shape
        axis_strides = [
            None if dim is None or size in (0, 1) else own_strides[dim] for dim, size in zip(dims, sizes, strict=True)
        ]
        return View(base, tuple(sizes), tuple(axis_strides), starts)

    def broadcast(self, shape: Sequence[int]) -> View:
        if shape == self.shape:
            return self
        return self.select([None] * (len(shape) - len(self.shape)) + list(range(len(self.shape))), shape)

    def squeezed(self) -> View:
        return self.select(long_dims(self.shape)) if 1 in self.shape else self

    def spread(self, dims: Sequence[int], shape: Sequence[int]) -> View:
        """A view of `shape` in which this one's dims are `dims`, and the others broadcast."""
        return self.select([dims.index(dim) if dim in dims else None for dim in range(len(shape))], shape)


def long_dims(shape: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size != 1]


def squeeze(shape: Sequence[int]) -> Extents:
    return tuple(size for size in shape if size != 1)


def shaped(tensor: Tensor, shape: Sequence[int]) -> View:
    """`tensor` with the dims of size 1 that `shape` has."""
    return tensor.whole.spread(long_dims(shape), shape)


@dataclass(eq=False, repr=False)
class Input(Tensor):
    """Given from outside its scope."""


@dataclass(eq=False, repr=False)
class Constant(Tensor):
    array: Any


@dataclass(eq=False, repr=False)
class Iota(Tensor):
    """0, 1, 2, ... in row-major order. It takes no memory: an element's address is its value."""


@dataclass(eq=False, repr=False)
class Map(Tensor):
    """An expression of operands of its own shape."""

    expression: Scalar


@dataclass(eq=False, repr=False)
class Gather(Tensor):
    """The first operand, read at a further offset: each other operand is an index along one of `axis_strides`."""

    axis_strides: tuple[AxisStride, ...]


@dataclass(eq=False, repr=False)
class Reduce(Tensor):
    """A reduction of its operand."""

    combiner: Combiner
    axes: Extents


@dataclass(eq=False, repr=False)
class Contraction(Tensor):
    """Two operands of one shape, multiplied, and summed over the dims that follow the result's.

    Matrix products and convolutions differ only in the views that they put here.
    """


@dataclass(eq=False, repr=False)
class Reshaped(Tensor):
    is_dense: bool = False  # if set, it is row-major, even if that takes a copy


@dataclass(eq=False, repr=False)
class Barrier(Tensor):
    """Its first operand where that lies, once the others have been computed."""


@dataclass(eq=False, repr=False)
class Cumulative(Tensor):
    combiner: Combiner
    axis: int


@dataclass(eq=False, repr=False)
class Concat(Tensor):
    """A concatenation or a pad: each of the first operands is a piece, put where its map says. The rest is 0."""

    maps: tuple[IndexMap, ...]
    # If set, it is changed after it is filled, so a piece that others read must not live in it.
    overwritten: bool = field(init=False, default=False)


@dataclass(eq=False, repr=False)
class Scatter(Concat):
    """A copy of the first operand, with the second combined in at the indices that the others hold."""

    mode: str
    where: IndexMap  # of the updates, at indices of 0
    index_axes: Extents

    def __post_init__(self) -> None:
        self.overwritten = True


@dataclass(eq=False, repr=False)
class RangeCheck(Tensor):
    """Stops the run unless its operands, the least and the greatest index, are within the limits."""

    limit: int
    wrap: bool
    unsigned: bool
    message: str


@dataclass(eq=False)
class Block:
    """What a scope computes. Each output is a `Concat` of one piece, whose memory the scope's owner chooses."""

    scope: Scope
    outputs: list[Concat]
    checks: list[Tensor]


@dataclass(eq=False, repr=False)
class Compound(Tensor):
    """Something with several results."""

    results: list[Result] = field(init=False, default_factory=list)


@dataclass(eq=False, repr=False)
class Result(Tensor):
    """One of a compound's."""


@dataclass(eq=False, repr=False)
class HostCall(Compound):
    instruction: Instruction
    shapes: tuple[Extents, ...]  # of the results, with their dims of size 1
    wanted: int = 0  # unless 0, only so many of a sort's first results are read, or of its last if it is negative


@dataclass(eq=False, repr=False)
class ScanOrWhile(Compound):
    """A loop. Its operands are the first carries, the sequences, and the outer tensors that its blocks read."""

    carries: list[list[Input]]  # as each of its blocks sees them
    items: list[Input]
    body: Block  # gives the next carries, and then the items of the stacked results
    test: Block | None  # of a while loop
    trips: int
    reverse: bool
    # The carries whose result is a *history*: all `trips + 1` of their values. Each trip writes beside the last.
    with_history: Sequence[int] = field(init=False, default=())


@dataclass(eq=False, repr=False)
class Tiles(Compound):
    """`body` for each index below `counts`, in any order or at once.

    Its operands are a view for each of `items`, and then the outer tensors that the body reads. Those views begin
    with a dim for each count, as do the `places` of the body's outputs in the results.
    """

    counts: Extents
    items: list[Input]
    body: Block
    places: list[View] = field(init=False, default_factory=list)


@dataclass(eq=False, repr=False)
class Conditional(Compound):
    """A branch. Its operands are the predicate, what `inputs` stand for, and other outer tensors that it reads."""

    blocks: tuple[Block, ...]
    inputs: list[list[Input]]  # each block's stand-ins for outer values, so that no work moves out of a branch


def copy_of(view: View, reader: Tensor) -> Map:
    copy = Map(view.shape, view.dtype, (view,), operand(0, view.dtype))
    copy.scope, copy.origin = reader.scope, view.base.origin or reader.origin
    return copy


def blocks_of(tensor: Tensor) -> Sequence[Block]:
    if isinstance(tensor, ScanOrWhile) and tensor.test is not None:
        return tensor.test, tensor.body
    if isinstance(tensor, ScanOrWhile | Tiles):
        return [tensor.body]
    return tensor.blocks if isinstance(tensor, Conditional) else ()


def reachable(block: Block) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that a block computes, in topological order, and the outer ones that it reads."""
    seen: set[Tensor] = set()
    pending: list[Tensor] = [*block.outputs, *block.checks]
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen.add(tensor)
            pending += [view.base for view in tensor.operands] if tensor.scope is block.scope else ()
    ordered = in_order(seen)
    return [t for t in ordered if t.scope is block.scope], [t for t in ordered if t.scope is not block.scope]


def readers_of(tensors: Sequence[Tensor]) -> dict[Tensor, list[tuple[Tensor, View]]]:
    """Those of `tensors` that read each tensor, with their views of it."""
    readers = defaultdict(list)
    for tensor in tensors:
        for view in tensor.operands:
            readers[view.base].append((tensor, view))
    return readers


def calls_python(tensor: Tensor) -> bool:
    inside = (inner for block in blocks_of(tensor) for inner in reachable(block)[0])
    return isinstance(tensor, HostCall) or any(map(calls_python, inside))


def predecessors(tensors: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """Python is called in the program's order at every size, or ranks that exchange arrays would not meet."""
    found = {tensor: [view.base for view in tensor.operands] for tensor in tensors}
    for earlier, later in itertools.pairwise(filter(calls_python, tensors)):
        found[later].append(earlier)
    return found


def redirect(block: Block, replacements: Mapping[Tensor, Tensor]) -> None:
    """Has the block, and those inside it, read other tensors. It then restores the order of the serials."""

    def moved(view: View) -> View:
        return view._replace(base=replacements[view.base]) if view.base in replacements else view

    pending = reachable(block)[0]
    for tensor in pending:
        pending += [inner for each in blocks_of(tensor) for inner in reachable(each)[0]]
        tensor.operands = tuple(map(moved, tensor.operands))
    waiting = reachable(block)[0][::-1]
    unplaced, needed = set(waiting), predecessors(waiting[::-1])
    while waiting:
        needs = [tensor for tensor in needed[waiting[-1]] if tensor in unplaced]
        waiting += needs
        if not needs and (tensor := waiting.pop()) in unplaced:
            unplaced.remove(tensor)
            tensor.serial = next(_serials)


def in_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: tensor.serial)
