"""Reading and writing at indices that come from data. Every index is checked before it is used."""

from __future__ import annotations

from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    INTEGERS,
    Array,
    Builder,
    Shape,
    ShapeError,
    Size,
    Variable,
    core,
    forms,
    kernel_op,
    op,
    shapes,
)
from anydiff.ops.creation import positions_along
from anydiff.support.errors import index_out_of_range

SCATTER_MODES = ("set", "add", "mul", "min", "max")
_INDEXED: dict[str, Any] = {"outputs": {"y": "T"}, "dtypes": {"T": ALL_DTYPES, "I": INTEGERS}}


def checked(xp: Any, indices: Array, size: Any, wrap: bool = True, message: str = "") -> Array:
    for index in (int(indices.max()), int(indices.min())) if indices.size else ():
        if not (-size if wrap else 0) <= index < size:
            raise index_out_of_range(index, size, message)
    indices = indices.astype("int64")
    return xp.where(indices < 0, indices + size, indices)


@kernel_op(
    inputs={"indices": "I"},
    outputs={"y": "int64"},
    dtypes={"I": INTEGERS},
    shapes=lambda indices: [indices],
    namespace="internal",
    form=forms.CheckIndex(),
)
def check_index(xp: Any, indices: Array, size: Size, wrap: bool = True, message: str = "") -> Array:
    """`indices`, each from 0 to `size - 1`. A negative one counts from the end if `wrap`, and is else an error.

    The error speaks of an index and an axis, unless there is a `message` for `index_out_of_range`.
    """
    return checked(xp, indices, size, wrap, message)


def in_range(sd: Builder, values: Variable, count: Size, what: str) -> Variable:
    """Labels, lengths or counts as int64. One that is not from 0 to `count - 1` is an error that names `what`."""
    message = f"{{value}} is out of range for {what}, which must be from 0 to {{last}}"
    return core(sd).ops.check_index(values, count, wrap=False, message=message)


def zeros_if_all(sd: Builder, holds: Variable, message: str) -> Variable:
    """Zeros in the shape of `holds`, or an error if any of it is false. Use them, or the check is not run."""
    return core(sd).ops.check_index(sd.where(holds, 0, 1), 1, message=message)


def _gathered_shape(x: Shape, indices: list[Shape]) -> Shape:
    if not 0 < len(indices) <= len(x):
        raise ShapeError(f"{len(indices)} indices do not fit rank {len(x)}")
    return shapes.broadcast_shapes(*indices) + x[len(indices) :]


def _checked_all(xp: Any, x: Array, indices: list[Array]) -> tuple[Array, ...]:
    return tuple(checked(xp, index, size) for index, size in zip(indices, x.shape, strict=False))


@kernel_op(
    inputs={"x": "T", "indices": "I*"},
    **_INDEXED,
    shapes=lambda x, indices: [_gathered_shape(x, indices)],
    namespace="internal",
    form=forms.Gather(),
)
def gather_at(xp: Any, x: Array, indices: list[Array]) -> Array:
    """`x[i, j, ...]`, with one index array for each leading axis, broadcast together."""
    return x[_checked_all(xp, x, indices)]


def _scattered_shape(x: Shape, indices: list[Shape], updates: Shape, mode: str) -> list[Shape]:
    shapes.require_choice(mode, "mode", *SCATTER_MODES)
    shapes.require_broadcast(updates, _gathered_shape(x, indices))
    return [x]


@kernel_op(
    inputs={"x": "T", "indices": "I*", "updates": "T"},
    **_INDEXED,
    shapes=_scattered_shape,
    namespace="internal",
    form=forms.Scatter(),
)
def scatter_at(xp: Any, x: Array, indices: list[Array], updates: Array, mode: str) -> Array:
    """A copy of `x` with `updates` combined in where `gather_at` would read. In "set", the last one wins."""
    places = xp.broadcast_arrays(*_checked_all(xp, x, indices))
    trailing = x.shape[len(indices) :]
    # Flat and contiguous, so that repeated indices are visited in order.
    rows = xp.broadcast_to(updates, places[0].shape + trailing).reshape((places[0].size, *trailing)).copy()
    places, y = tuple(place.flatten() for place in places), x.copy()
    if mode == "set":
        y[places] = rows
    else:
        {"add": xp.add, "mul": xp.multiply, "min": xp.minimum, "max": xp.maximum}[mode].at(y, places, rows)
    return y


@op(inputs={"x": "T", "indices": "I"}, **_INDEXED, namespace="sd")
def take(sd: Builder, x: Variable, indices: Variable, axis: int | None = None) -> Variable:
    """The items of `x` at `indices` along `axis`, or in the flattened array. Negative indices count from the end."""
    x, axis = (x.flatten(), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim))
    taken = core(sd).ops.gather_at(sd.moveaxis(x, axis, 0), [indices])
    return sd.moveaxis(taken, tuple(range(indices.ndim)), tuple(range(axis, axis + indices.ndim)))


def indices_along(sd: Builder, shape: Shape, indices: Variable, axis: int) -> list[Variable]:
    """Index arrays for all axes: `indices` for `axis`, and each position for the others."""
    return [
        core(sd).ops.check_index(indices, size) if place == axis else positions_along(sd, size, place, len(shape))
        for place, size in enumerate(shape)
    ]


@op(inputs={"x": "T", "indices": "I"}, **_INDEXED, namespace="sd")
def take_along_axis(sd: Builder, x: Variable, indices: Variable, axis: int | None = -1) -> Variable:
    """For each position on the other axes, the items of `x` at `indices` along `axis`, as in NumPy."""
    x, axis = (x.flatten(), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim))
    shapes.require_rank(indices.shape, "indices", x.ndim)
    return core(sd).ops.gather_at(x, indices_along(sd, x.shape, indices, axis))


@kernel_op(
    inputs={"mask": "bool"},
    outputs={"y": "int64"},
    shapes=lambda mask: [(len(mask), None)],
    namespace="internal",
)
def true_positions(xp: Any, mask: Array) -> Array:
    """The indices of the true elements, with one row for each axis."""
    return xp.argwhere(mask).T.astype("int64")


@op(inputs={"x": "T"}, outputs={"y": "int64*"}, dtypes={"T": ALL_DTYPES}, no_gradient="x", namespace="sd")
def nonzero(sd: Builder, x: Variable) -> list[Variable]:
    """The indices of the elements that are not zero, one vector for each axis. Their length depends on the data."""
    shapes.require_rank(x.shape, "x", 1, or_more=True)
    return sd.unstack(core(sd).ops.true_positions(x.astype("bool")))
