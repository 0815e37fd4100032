"""Ops that change an array's shape, or the order of its axes."""

from __future__ import annotations

from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    Array,
    Axes,
    Builder,
    Ints,
    Shape,
    ShapeError,
    ShapeLike,
    Variable,
    dims,
    forms,
    kernel_op,
    shapes,
)
from anydiff.ir.forms import IndexMap
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import canonical_shape, same_liveness

ONE_ARRAY: dict[str, Any] = {"inputs": {"x": "T"}, "outputs": {"y": "T"}, "dtypes": {"T": ALL_DTYPES}}


def _fill_in_size(x: Variable, shape: ShapeLike) -> dict[str, Any]:
    sizes = shapes.as_shape(shape, least=-1)
    if sizes.count(-1) > 1:
        raise ShapeError(f"only one size in shape may be -1, but it is {shapes.show(sizes)}")
    if -1 in sizes:
        rest = dims.product(size for size in sizes if size != -1)
        if rest == 0 or (isinstance(x.size, int) and isinstance(rest, int) and x.size % rest):
            raise ShapeError(f"{x.size} elements do not fit the shape {shapes.show(sizes)}")
        sizes = shapes.with_size(sizes, sizes.index(-1), x.size // rest)
    return {"shape": sizes}


def _reshaped(x: Shape, shape: Shape) -> list[Shape]:
    if shapes.differ(dims.product(x), dims.product(shape)):
        raise ShapeError(f"{dims.product(x)} elements do not fit the shape {shapes.show(shape)}")
    return [shape]


def _live_before_reshape(sd: Builder, live: Variable | None, port: str, x: Variable, shape: Shape) -> Variable | None:
    return live if live is None or not live.shape else sd.broadcast_to(live, shape).reshape(x.shape)


@kernel_op(
    **ONE_ARRAY,
    shapes=_reshaped,
    namespace="sd",
    prepare=_fill_in_size,
    form=forms.Reshape(),
    guard=_live_before_reshape,
)
def reshape(xp: Any, x: Array, shape: ShapeLike) -> Array:
    """The same elements in another shape. One size may be -1, which stands for what is left."""
    return x.reshape(shape)


def _permutation(x: Variable, axes: Axes) -> dict[str, Any]:
    order = tuple(reversed(range(x.ndim))) if axes is None else shapes.as_axes(axes, x.ndim, "axes")
    if len(order) != x.ndim:
        raise ShapeError(f"axes must list all {x.ndim} axes, but is {axes}")
    return {"axes": order}


@kernel_op(
    **ONE_ARRAY,
    shapes=lambda x, axes: [tuple(x[axis] for axis in axes)],
    namespace="sd",
    prepare=_permutation,
    form=forms.View(lambda x, axes: IndexMap(tuple((axis, 1) for axis in axes), (0,) * len(x))),
)
def transpose(xp: Any, x: Array, axes: Axes = None) -> Array:
    """`x` with its axes in the order given, or reversed."""
    return x.transpose(axes)


def _broadcast_shape(x: Shape, shape: Shape) -> list[Shape]:
    shapes.require_broadcast(x, shape)
    return [shape]


def broadcast_map(x: tuple[int, ...], shape: tuple[int, ...]) -> IndexMap:
    added = len(shape) - len(x)
    axis_strides = tuple(None if size == 1 else (axis, 1) for axis, size in enumerate(x))
    return IndexMap((None,) * added + axis_strides, (0,) * len(x))


@kernel_op(
    **ONE_ARRAY,
    shapes=_broadcast_shape,
    namespace="sd",
    prepare=canonical_shape,
    form=forms.View(broadcast_map),
    guard=same_liveness,
)
def broadcast_to(xp: Any, x: Array, shape: ShapeLike) -> Array:
    """`x` repeated along its missing axes, and those of size 1, to fill `shape`."""
    return xp.broadcast_to(x, shape)


@composite("sd", ALL_DTYPES)
def expand_dims(sd: Builder, x: Variable, axis: Ints) -> Variable:
    """`x` with a new axis of size 1 at each place in `axis`."""
    rank = x.ndim + (len(axis) if isinstance(axis, tuple) else 1)
    added, sizes = shapes.as_axes(axis if isinstance(axis, tuple) else (axis,), rank), iter(x.shape)
    return x.reshape([1 if place in added else next(sizes) for place in range(rank)])


@composite("sd", ALL_DTYPES)
def squeeze(sd: Builder, x: Variable, axis: Axes = None) -> Variable:
    """`x` without the given axes of size 1. By default, without all that are declared as 1."""
    axes = [a for a, size in enumerate(x.shape) if size == 1] if axis is None else shapes.as_axes(axis, x.ndim)
    for place in axes:
        if shapes.differ(x.shape[place], 1):
            raise ShapeError(f"axis {place} has size {x.shape[place]}, not 1")
    return x.reshape(shapes.reduced_shape(x.shape, axes, keepdims=False))


@composite("sd", ALL_DTYPES)
def flatten(sd: Builder, x: Variable, start_axis: int = 0, end_axis: int = -1) -> Variable:
    """`x` with the axes from `start_axis` to `end_axis` merged into one. By default, a vector."""
    sizes = x.shape or (1,)
    first = shapes.as_axis(start_axis, len(sizes), "start_axis")
    last = shapes.as_axis(end_axis, len(sizes), "end_axis")
    if first > last:
        raise ShapeError(f"start_axis {start_axis} comes after end_axis {end_axis}")
    return x.reshape((*sizes[:first], dims.product(sizes[first : last + 1]), *sizes[last + 1 :]))


@composite("sd", ALL_DTYPES)
def swapaxes(sd: Builder, x: Variable, axis1: int, axis2: int) -> Variable:
    """`x` with two axes exchanged."""
    first, second = shapes.as_axis(axis1, x.ndim, "axis1"), shapes.as_axis(axis2, x.ndim, "axis2")
    return x.transpose([{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@composite("sd", ALL_DTYPES)
def moveaxis(sd: Builder, x: Variable, source: Ints, destination: Ints) -> Variable:
    """`x` with some axes moved to new places, and the others in their order."""
    moved = shapes.as_axes(source, x.ndim, "source")
    places = shapes.as_axes(destination, x.ndim, "destination")
    if len(moved) != len(places):
        raise ShapeError(f"source has {len(moved)} axes, but destination has {len(places)}")
    others, chosen = (a for a in range(x.ndim) if a not in moved), dict(zip(places, moved, strict=True))
    return x.transpose([chosen[place] if place in chosen else next(others) for place in range(x.ndim)])
