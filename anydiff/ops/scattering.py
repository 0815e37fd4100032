"""Writing at indices along an axis, and reading and writing at whole coordinates."""

from __future__ import annotations

from anydiff.ir import ALL_DTYPES, INTEGERS, ArgumentError, Builder, ShapeError, Variable, core, op, shapes
from anydiff.ops.common.families import Declare
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along


def _indexed(**more: str) -> Declare:
    inputs = {"x": "T", "indices": "I", **more}
    return op(inputs=inputs, outputs={"y": "T"}, dtypes={"T": ALL_DTYPES, "I": INTEGERS}, namespace="sd")


def _coordinates(sd: Builder, x: Variable, indices: Variable, batch_dims: int) -> list[Variable]:
    """One index array for each leading axis of `x`."""
    shapes.require_rank(indices.shape, "indices", 1, or_more=True)
    if not shapes.is_int(batch_dims) or not 0 <= batch_dims < indices.ndim:
        raise ArgumentError(f"batch_dims must be an integer from 0 to {indices.ndim - 1}, not {batch_dims!r}")
    depth, most = indices.shape[-1], x.ndim - batch_dims
    if not isinstance(depth, int) or not 1 <= depth <= most:
        raise ShapeError(f"the last axis of indices must have a declared size from 1 to {most}, not {depth}")
    indices = with_shape(sd, indices, x.shape[:batch_dims] + indices.shape[batch_dims:], "indices")
    batches = [positions_along(sd, x.shape[axis], axis, indices.ndim - 1) for axis in range(batch_dims)]
    columns = zip(sd.unstack(indices, -1), x.shape[batch_dims:], strict=False)
    return batches + [core(sd).ops.check_index(column, size) for column, size in columns]


@_indexed()
def gather_nd(sd: Builder, x: Variable, indices: Variable, batch_dims: int = 0) -> Variable:
    """The items of `x` at the coordinates that lie along the last axis of `indices`.

    A coordinate may be shorter than the rank of `x`, and then picks a slice. Negative ones count
    from the end. The first `batch_dims` axes of the two are paired off, and not indexed.
    """
    return core(sd).ops.gather_at(x, _coordinates(sd, x, indices, batch_dims))


@_indexed(updates="T")
def scatter_nd(sd: Builder, x: Variable, indices: Variable, updates: Variable, *, mode: str = "set") -> Variable:
    """A copy of `x` with `updates` combined in where `gather_nd(x, indices)` would read. `mode` is as in `scatter`."""
    return core(sd).ops.scatter_at(x, _coordinates(sd, x, indices, 0), updates, mode)


@_indexed(updates="T")
def scatter(
    sd: Builder, x: Variable, indices: Variable, updates: Variable, axis: int = 0, *, mode: str = "set"
) -> Variable:
    """A copy of `x` with `updates` combined in where `take(x, indices, axis)` would read, and broadcast to fit.

    `mode` is "set", "add", "mul", "min" or "max". Where an index repeats, every update counts, but
    in "set" the last one wins. In "min" and "max", ties share the gradient evenly.
    """
    axis = shapes.as_axis(axis, x.ndim)
    updates = sd.broadcast_to(updates, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    rows = sd.moveaxis(updates, tuple(range(axis, axis + indices.ndim)), tuple(range(indices.ndim)))
    return sd.moveaxis(core(sd).ops.scatter_at(sd.moveaxis(x, axis, 0), [indices], rows, mode), 0, axis)
