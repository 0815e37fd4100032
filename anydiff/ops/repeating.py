"""Ops that repeat an array's items, or move them along an axis."""

from __future__ import annotations

from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    INTEGERS,
    ArgumentError,
    Axes,
    Builder,
    Dim,
    DTypeError,
    Operand,
    ShapeLike,
    Size,
    Variable,
    core,
    dims,
    function,
    op,
    shapes,
)
from anydiff.ir.variable import is_literal, stored_array
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range
from anydiff.ops.slicing import slice_along

_MAX_REPEATS = 2**40  # more than memory holds, and few enough that their sum does not overflow


def _as_tuple(value: Any) -> tuple[Any, ...]:
    value = shapes.plain(value)
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _copied(sd: Builder, x: Variable, axis: int, copies: Size, *, each: bool) -> Variable:
    """`copies` of each item along `axis`, or else of the whole axis."""
    if copies == 1:
        return x
    spaced = x.expand_dims(axis + each)
    filled = sd.broadcast_to(spaced, shapes.with_size(spaced.shape, axis + each, copies))
    return filled.reshape(shapes.with_size(x.shape, axis, x.shape[axis] * copies))


@composite("sd", ALL_DTYPES)
def tile(sd: Builder, x: Variable, reps: ShapeLike) -> Variable:
    """`x` laid end to end `reps` times along each axis. As in NumPy, `reps` lines up with the last axes."""
    counts = [shapes.as_size(count, "each of reps") for count in _as_tuple(reps)]
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _copied(sd, x, axis, count, each=False)
    return x


def _repeated_positions(sd: Builder, repeats: Variable, size: Size) -> Variable:
    counts = in_range(sd, sd.broadcast_to(repeats, (size,)), _MAX_REPEATS, "repeats")
    if is_literal(repeats) and (array := stored_array(repeats)) is not None:
        least, total = int(array.min(initial=0)), int(array.sum())
        shapes.as_size(least, "each of repeats")
        length = total * size if repeats.size == 1 else total
    else:
        length = core(sd).ops.count_up(counts.sum()).size
    # The position moves on by one wherever an item's run ends.
    ends = core(sd).ops.scatter_at(sd.zeros((length + 1,), "int64"), [counts.cumsum()], 1, "add")
    return with_shape(sd, ends.cumsum()[:-1], (length,), "the result")


@function("sd")
def repeat(sd: Builder, x: Operand, repeats: Operand, axis: int | None = None) -> Variable:
    """Each item along `axis`, or of the flattened array, `repeats` times over, as in NumPy.

    `repeats` is one count, or one for each item. If it is a variable, the length depends on the data.
    """
    source = sd.as_variable(x)
    source, axis = (source.flatten(), 0) if axis is None else (source, shapes.as_axis(axis, source.ndim))
    if isinstance(repeats, Dim) or shapes.is_int(repeats):
        return _copied(sd, source, axis, shapes.as_size(repeats, "repeats"), each=True)
    counts = sd.as_variable(repeats, "int64" if isinstance(repeats, list | tuple) and not repeats else None)
    if counts.dtype not in INTEGERS:
        raise DTypeError(f"repeats must hold integers, not {counts.dtype}")
    return sd.take(source, _repeated_positions(sd, counts, source.shape[axis]), axis)


@composite("sd", ALL_DTYPES)
def roll(sd: Builder, x: Variable, shift: ShapeLike, axis: Axes = None) -> Variable:
    """`x` moved `shift` places along `axis`, or in its flattened order. What leaves at one end enters at the other."""
    if axis is None:
        return sd.roll(x.flatten(), shift, 0).reshape(x.shape)
    moves, axes = _as_tuple(shift), [shapes.as_axis(place, x.ndim) for place in _as_tuple(axis)]
    if not all(shapes.is_int(move) or isinstance(move, Dim) for move in moves):
        raise ArgumentError(f"shift must hold integers or dims, not {shift!r}")
    moves, axes = moves * len(axes) if len(moves) == 1 else moves, axes * len(moves) if len(axes) == 1 else axes
    if len(moves) != len(axes):
        raise ArgumentError(f"shift has {len(moves)} items, but axis has {len(axes)}")
    for move, place in zip(moves, axes, strict=True):
        cut = -move % dims.maximum(x.shape[place], 1)
        joined = sd.concat([slice_along(x, place, cut, None), slice_along(x, place, None, cut)], place)
        x = with_shape(sd, joined, x.shape, "x")
    return x


@op(inputs={"x": "T", "lengths": "I"}, outputs={"y": "T"}, dtypes={"T": ALL_DTYPES, "I": INTEGERS}, namespace="sd")
def reverse_sequence(sd: Builder, x: Variable, lengths: Variable, seq_axis: int = 1, batch_axis: int = 0) -> Variable:
    """`x` with the first `lengths[i]` steps of sequence `i` reversed, and the padding after them left in place."""
    axes = shapes.as_axis(seq_axis, x.ndim, "seq_axis"), shapes.as_axis(batch_axis, x.ndim, "batch_axis")
    if axes[0] == axes[1]:
        raise ArgumentError(f"seq_axis and batch_axis must differ, but both are {axes[0]}")
    steps, batch = (x.shape[axis] for axis in axes)
    ends = in_range(sd, with_shape(sd, lengths, (batch,), "lengths"), steps + 1, "lengths")
    step = positions_along(sd, steps, 0, 2)
    sources = [sd.where(step < ends, ends - 1 - step, step), positions_along(sd, batch, 1, 2)]
    return sd.moveaxis(core(sd).ops.gather_at(sd.moveaxis(x, axes, (0, 1)), sources), (0, 1), axes)
