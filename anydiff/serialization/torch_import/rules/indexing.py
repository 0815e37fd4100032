"""Reading and writing at slices and indices."""

from __future__ import annotations

import itertools
from typing import Any

from anydiff.ir import Builder, Variable, core, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import in_range, indices_along
from anydiff.serialization.torch_import.rules.elementwise import cast
from anydiff.serialization.torch_import.sizes import as_size
from anydiff.serialization.torch_import.table import Call, rule


def _along(x: Variable, axis: int, index: Any) -> Variable:
    return x[(*[slice(None)] * shapes.as_axis(axis, x.ndim), index)]


@rule("slice.Tensor")
def slice_(sd: Builder, call: Call, x: Variable, axis: int, start: Any, stop: Any, step: Any) -> Variable:
    def bound(at: Any) -> Any:
        if isinstance(at, Variable):
            return as_size(sd, sd.math.maximum(sd.where(at < 0, at + sd.size(x, axis), at), 0))
        return None if isinstance(at, int) and at >= 2**62 else at

    return _along(x, axis, slice(bound(start), bound(stop), step))


@rule("select.int")
def select(sd: Builder, call: Call, x: Variable, axis: int, index: Any) -> Variable:
    return _along(x, axis, index)


@rule("split_with_sizes")
def split(sd: Builder, call: Call, x: Variable, lengths: list[Any], axis: int) -> tuple[Variable, ...]:
    sizes = [as_size(sd, length) for length in lengths]
    axis, bounds = shapes.as_axis(axis, x.ndim), itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(
        with_shape(sd, _along(x, axis, slice(*pair)), shapes.with_size(x.shape, axis, size), "a piece")
        for pair, size in zip(bounds, sizes, strict=True)
    )


@rule("slice_scatter")
def write_slice(sd: Builder, call: Call, x: Variable, values: Variable, axis: int, *bounds: Any) -> Variable:
    return sd.scatter(x, slice_(sd, call, sd.arange(x.shape[axis]), 0, *bounds), sd.as_variable(values, x.dtype), axis)


@rule("select_scatter")
def write_selected(sd: Builder, call: Call, x: Variable, values: Variable, axis: int, index: Any) -> Variable:
    return sd.scatter(x, sd.as_variable(index, "int64"), sd.as_variable(values, x.dtype), axis)


@rule("index.Tensor _unsafe_index.Tensor")
def index(sd: Builder, call: Call, x: Variable, indices: list[Variable | None]) -> Variable:
    return x[tuple(slice(None) if at is None else at for at in indices)]


@rule("index_put")
def write_at(
    sd: Builder, call: Call, x: Variable, indices: list[Variable | None], values: Variable, accumulate: bool
) -> Variable:
    values, mask = sd.as_variable(values, x.dtype), indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == dtypes.bool_ and values.size == 1:
        value = x + values.reshape(()) if accumulate else values.reshape(())  # with no size that depends on data
        return sd.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), value, x)
    each = [p for at in indices for p in (sd.nonzero(at) if at is not None and at.dtype == dtypes.bool_ else [at])]
    axes = tuple(axis for axis, at in enumerate(each) if at is not None)
    places, front = [sd.as_variable(at, "int64") for at in each if at is not None], tuple(range(len(axes)))
    moved, rank = sd.moveaxis(x, axes, front), max(at.ndim for at in places)
    extra = rank + x.ndim - len(axes) - values.ndim
    values = values.reshape((1,) * extra + values.shape[max(-extra, 0) :])
    if axes[-1] - axes[0] + 1 == len(axes):  # then the indices' own axes stand in their place, and not first
        values = sd.moveaxis(values, tuple(range(axes[0], axes[0] + rank)), tuple(range(rank)))
    return sd.moveaxis(core(sd).ops.scatter_at(moved, places, values, "add" if accumulate else "set"), front, axes)


@rule("index_select")
def index_select(sd: Builder, call: Call, x: Variable, axis: int, indices: Variable) -> Variable:
    return sd.take(x, in_range(sd, indices.reshape(-1), x.shape[axis], "the indices"), axis)


def _places(sd: Builder, x: Variable, axis: int, indices: Variable) -> list[Variable]:
    axis = shapes.as_axis(axis, x.ndim)
    checked = in_range(sd, indices, x.shape[axis], "the indices")
    return indices_along(sd, shapes.with_size(indices.shape, axis, x.shape[axis]), checked, axis)


@rule("gather")
def gather(sd: Builder, call: Call, x: Variable, axis: int, indices: Variable) -> Variable:
    return core(sd).ops.gather_at(x, _places(sd, x, axis, indices))


_MODES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min", "set": "set"}


@rule("scatter.src scatter.value scatter_add scatter_reduce.two")
def scatter(sd: Builder, call: Call, x: Variable, axis: int, indices: Variable, values: Any, how: str = "set") -> Any:
    (values,), places, combine = cast(sd, x.dtype, values), _places(sd, x, axis, indices), core(sd).ops.scatter_at
    if values.ndim and values.shape != indices.shape:
        values = values[tuple(map(slice, indices.shape))]
    how, counts_self = "sum" if call.name == "scatter_add" else how, call.keywords.get("include_self", True)
    if not counts_self:  # a place that is written starts from what changes nothing
        start = {"sum": 0, "mean": 0, "prod": 1}.get(how)
        bound = sd.stop_gradient(
            values.min() - 1 - abs(values.min()) if how == "amax" else values.max() + 1 + abs(values.max())
        )
        x = combine(x, places, bound if start is None else sd.as_variable(start, x.dtype), "set")
    y = combine(x, places, values, _MODES[how])
    if how != "mean":
        return y
    counts = sd.math.maximum(
        combine(sd.full(x.shape, int(counts_self), x.dtype), places, sd.ones((), x.dtype), "add"), 1
    )
    return y / counts if dtypes.is_float(x.dtype) else y // counts


@rule("masked_scatter")
def masked_scatter(sd: Builder, call: Call, x: Variable, mask: Variable, source: Variable) -> Variable:
    mask = sd.broadcast_to(mask, x.shape)
    return sd.where(mask, sd.take(source, sd.where(mask, sd.cumsum(mask).reshape(x.shape) - 1, 0)), x)


@rule("masked_select")
def masked_select(sd: Builder, call: Call, x: Variable, mask: Variable) -> Variable:
    shape = shapes.broadcast_shapes(x.shape, mask.shape)
    return sd.broadcast_to(x, shape)[sd.broadcast_to(mask, shape)]


@rule("nonzero")
def nonzero(sd: Builder, call: Call, x: Variable) -> Variable:
    return core(sd).ops.true_positions(sd.as_variable(x, "bool")).T


@rule("embedding")
def embedding(
    sd: Builder, call: Call, weight: Variable, indices: Variable, padding: int, by_frequency: bool, sparse: bool
) -> Variable:
    if by_frequency:
        call.refuse("scale_grad_by_freq")
    return sd.nn.embedding(indices, weight, None if padding < 0 else padding)


@rule("embedding_bag embedding_bag.padding_idx")
def embedding_bag(sd: Builder, call: Call, weight: Variable, indices: Variable, offsets: Variable, *rest: Any) -> Any:
    (by_frequency, mode, _, factors, has_end), padding = rest[:5], rest[5] if rest[5:] else None
    rows, count = embedding(sd, call, weight, indices, -1, by_frequency, False), offsets.shape[0] - int(has_end)
    bags = sd.searchsorted(offsets, sd.arange(indices.shape[0]).astype(offsets.dtype), "right") - 1
    bags = bags if padding is None else sd.where(indices == padding, count, bags)  # one more bag, which is dropped
    combine = (sd.segment_sum, sd.segment_mean, sd.segment_max)[mode]
    y = combine(rows if factors is None else rows * factors[:, None], bags, count + 1)
    is_filled = sd.segment_sum(sd.ones_like(bags), bags, count + 1) > 0
    return sd.where(is_filled[:, None], y, 0)[:count], None, None, None


@rule("bucketize.Tensor searchsorted.Tensor")
def search(sd: Builder, call: Call, *operands: Variable) -> Variable:
    x, edges = operands if call.name == "bucketize" else operands[::-1]
    if call.keywords.get("sorter") is not None:
        call.refuse("sorter")
    is_right = call.keywords["right"] or call.keywords.get("side") == "right"
    if edges.ndim == 1:
        return sd.searchsorted(edges, x, "right" if is_right else "left")
    x, edges = x.expand_dims(-1), edges.expand_dims(-2)
    return (~(edges > x if is_right else edges >= x)).astype("int64").sum(-1)
