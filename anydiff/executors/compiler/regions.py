"""Finding the arrays that need never exist whole, and the regions of tensors that make and use them.

Attention's scores are far larger than what they are made from, and than what is made from them. So are the distances
between all pairs of points. Such *expanded* tensors of one size form a component with their *sinks*: the sums and
contractions that bring them back to a small size. A component's dims are matched up into logical axes.

A region is the sinks that can be computed together, one tile of some axes at a time. A later region, such as that of a
derivative, waits for results of an earlier one, and computes the expanded tensors that it needs again.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import is_sum
from anydiff.executors.compiler.extents import typical, typical_product
from anydiff.executors.compiler.fusion import loop_shape
from anydiff.executors.compiler.tensors import Extents, Tensor, View

Axes: TypeAlias = tuple[int | None, ...]  # the logical axis of each dim

_MIN_EXPANSION = 4


def operand_shape(tensor: Tensor) -> Extents:
    return tensor.operands[0].shape if isinstance(tensor, t.Contraction) else loop_shape(tensor)


def kept_dims(tensor: Tensor) -> Sequence[int]:
    """Those of its operands' dims that it has too."""
    dims = range(len(operand_shape(tensor)))
    return (
        [dim for dim in dims if dim not in tensor.axes] if isinstance(tensor, t.Reduce) else dims[: len(tensor.shape)]
    )


def axes_of_base(view: View, axes: Axes) -> Axes | None:
    """Given those of the view. None unless it shows all of its base, at most transposed and broadcast."""
    dims = [dim for dim, stride in enumerate(view.axis_strides) if stride]
    order = view.select(dims).permutation
    return None if order is None else tuple(axes[dims[position]] for position in order)


def expanded_tensors(tensors: Sequence[Tensor]) -> set[Tensor]:
    found: set[Tensor] = set()
    for tensor in tensors:
        if isinstance(tensor, t.Map | t.Contraction):
            stored = (view for view in tensor.operands if not isinstance(view.base, t.Iota))
            read = (typical_product(itertools.compress(view.shape, view.axis_strides)) for view in stored)
            is_seed = _MIN_EXPANSION * max(read, default=0) <= typical(tensor.size) and len(tensor.shape) > 1
            follows = isinstance(tensor, t.Map) and any(view.base in found for view in tensor.operands)
            found.update([tensor] if is_seed or follows else ())
    return found


@dataclass
class Component:
    shape: Extents  # along each logical axis
    axes: dict[Tensor, Axes] = field(default_factory=dict)  # of its tensors' operands
    sinks: list[Tensor] = field(default_factory=list)

    def reduced_axes(self, sink: Tensor) -> set[int]:
        kept = kept_dims(sink)
        return {axis for dim, axis in enumerate(self.axes[sink]) if dim not in kept and axis is not None}

    def is_batch(self, axis: int) -> bool:
        """Whether both operands of each contraction move along it, so that they share nothing between its items."""
        views = ((view, axes) for x, axes in self.axes.items() if isinstance(x, t.Contraction) for view in x.operands)
        return all(view.axis_strides[axes.index(axis)] for view, axes in views)


def components(tensors: Sequence[Tensor], expanded: Collection[Tensor], min_bytes: int) -> Iterator[Component]:
    """Those of which nothing needs an expanded tensor whole."""
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for view in tensor.operands:
            readers[view.base].append(tensor)
    seen: set[Tensor] = set()
    for first in tensors:
        if first in expanded and first not in seen and typical(first.size) * first.dtype.itemsize >= min_bytes:
            component = Component(first.shape, {first: _with_summed_dims(first, tuple(range(len(first.shape))))})
            is_closed = _grow(component, expanded, readers)
            seen.update(component.axes)
            if is_closed:
                component.sinks = t.in_order(component.sinks)
                yield component


def _grow(component: Component, expanded: Collection[Tensor], readers: dict[Tensor, list[Tensor]]) -> bool:
    size, is_closed, pending = math.prod(component.shape), True, list(component.axes)

    def is_member(tensor: Tensor) -> bool:
        return tensor in expanded and tensor.size == size

    def note(tensor: Tensor, axes: Axes | None) -> bool:
        if tensor not in component.axes and axes is not None:
            component.axes[tensor] = axes
            pending.append(tensor)
            component.sinks += [] if is_member(tensor) else [tensor]
        return axes is not None and component.axes[tensor] == axes

    for tensor in pending:
        axes = component.axes[tensor]
        for view in (view for view in tensor.operands if is_member(view.base)):
            own = axes_of_base(view, axes)
            is_closed &= note(view.base, None if own is None or None in own else _with_summed_dims(view.base, own))
        for reader in readers[tensor] if is_member(tensor) else ():
            is_sink = isinstance(reader, t.Reduce | t.Contraction) and _MIN_EXPANSION * typical(reader.size) <= typical(
                size
            )
            view = next(view for view in reader.operands if view.base is tensor)
            is_whole = axes_of_base(view, (None,) * len(view.shape)) is not None
            if is_whole and (is_sink or (is_member(reader) and isinstance(reader, t.Map))):
                is_closed &= note(reader, tuple(stride and axes[stride[0]] for stride in view.axis_strides))
            else:
                is_closed = False
    return is_closed


def totals_of(sinks: Sequence[Tensor], tensors: Sequence[Tensor], inside: Collection[Tensor]) -> dict[Tensor, View]:
    """For each sink, the largest sum of which it is only a term, seen with the sink's own dims."""
    readers = t.readers_of(tensors)
    totals = {sink: sink.whole for sink in sinks}
    for sink in sinks:
        while len(readers[totals[sink].base]) == 1:
            ((reader, view),) = readers[totals[sink].base]
            is_added = isinstance(reader, t.Map) and is_sum(reader.expression) and reader not in inside
            if not is_added or (order := view.permutation) is None:
                break
            totals[sink] = reader.whole.select(order).reindex(*totals[sink][1:])
    return totals


def _with_summed_dims(tensor: Tensor, axes: Axes) -> Axes:
    return axes + (None,) * (len(operand_shape(tensor)) - len(axes))


class Regions:
    """A component's sinks in the order of regions, if the axes `tiled` are. The last of those is the rows."""

    def __init__(self, tensors: Sequence[Tensor], component: Component, tiled: Sequence[int]) -> None:
        self.component, self.tiled = component, tiled
        self.cut: int | None = None  # an axis of which tiles take only the beginning. Set it once they are known
        self.sinks: dict[int, list[Tensor]] = defaultdict(list)
        self.waits_for: dict[Tensor, int] = {}  # the last region that must end before the whole tensor exists
        self._local: dict[Tensor, tuple[int, Axes]] = {}  # the first region in whose tiles it can be computed
        sinks, needs = set(component.sinks), t.predecessors(tensors)
        for tensor in tensors:
            self.waits_for[tensor] = max((self.waits_for.get(x, -1) for x in needs[tensor]), default=-1)
            axes = self.axes_of(tensor) if tensor in component.axes else self._followed(tensor)
            if axes is None:
                continue
            region = max(self._first_region(view, axes) for view in tensor.operands)
            if tensor in sinks:
                self.waits_for[tensor] = region
                self.sinks[region].append(tensor)
            if tensor not in sinks or component.reduced_axes(tensor).isdisjoint(tiled):
                self._local[tensor] = region, tuple(axes[dim] for dim in kept_dims(tensor))

    def axes_of(self, member: Tensor) -> Axes:
        """The tiled or cut ones alone."""
        return tuple(axis if axis in self.tiled or axis == self.cut else None for axis in self.component.axes[member])

    def _followed(self, tensor: Tensor) -> Axes | None:
        """The axes of a small map that can be computed from a tile's sinks, as a softmax's 1 / total is."""
        for view in tensor.operands if isinstance(tensor, t.Map) else ():
            if view.base in self._local and axes_of_base(view, (None,) * len(view.shape)) is not None:
                own = self._local[view.base][1]
                return tuple(stride and own[stride[0]] for stride in view.axis_strides)
        return None

    def _first_region(self, view: View, axes: Axes) -> int:
        outside = self.waits_for.get(view.base, -1) + 1
        region, own = self._local.get(view.base, (outside, None))
        if own is None or own != axes_of_base(view, axes):
            return outside
        return region if view.base in self.component.axes else min(region, outside)
