"""Checks of shapes, axes and other arguments, shared by the ops."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from anydiff.ir import dims
from anydiff.ir.dims import Dim, Shape, Size
from anydiff.support.errors import ArgumentError, ShapeError


def show(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """An array of any library as the number or list that it holds."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_size(size: Any, what: str = "a size", *, least: int = 0) -> Size:
    if isinstance(size, Dim) or (isinstance(size, dims.Traced) and size >= least):  # type: ignore[operator]
        return size  # type: ignore[return-value]
    if isinstance(size, str) and size:
        return Dim(size)
    if not is_int(size) or size < least:
        raise ShapeError(f"{what} must be an integer of at least {least} or a dim, not {size!r}")
    return int(size)


def as_shape(shape: Any, *, least: int = 0) -> Shape:
    shape = plain(shape)
    sizes = shape if isinstance(shape, tuple | list | range) else (shape,)
    return tuple(as_size(size, "each size in shape", least=least) for size in sizes)


def as_axis(axis: Any, rank: int, what: str = "axis") -> int:
    axis = plain(axis)
    if not is_int(axis):
        raise ArgumentError(f"{what} must be an integer, not {axis!r}")
    if not -rank <= axis < rank:
        raise ShapeError(f"{what} {axis} is out of range for rank {rank}")
    return int(axis % rank)


def as_axes(axis: Any, rank: int, what: str = "axis") -> tuple[int, ...]:
    """Distinct non-negative axes, in the order given. `None` is all of them."""
    axis = plain(axis)
    if axis is None:
        return tuple(range(rank))
    axes = tuple(as_axis(a, rank, what) for a in (axis if isinstance(axis, tuple | list | range) else (axis,)))
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{what} {axis} names an axis twice")
    return axes


def as_ints(value: Any, count: int, what: str, *, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `count` axes, from either that many or a single one."""
    value = plain(value)
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    values = values * count if len(values) == 1 else values
    if len(values) != count or not all(is_int(v) and v >= least for v in values):
        expected = "an integer of" if count == 1 else f"one integer or {count}, each"
        raise ArgumentError(f"{what} must be {expected} at least {least}, not {value!r}")
    return tuple(map(int, values))


def require_choice(value: object, what: str, *choices: object) -> None:
    if value not in choices:
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_flag(value: Any, what: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"{what} must be True or False, not {value!r:.60}")
    return bool(value)


def require_mapping(value: object, what: str) -> None:
    if not hasattr(value, "items"):
        raise ArgumentError(f"{what} must be a dict whose keys are variables or their names, not {value!r:.60}")


def require_range(value: Any, what: str, low: float, high: float = float("inf")) -> None:
    if not isinstance(value, int | float | np.number) or not low <= value <= high:
        limits = f"of at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise ArgumentError(f"{what} must be a number {limits}, not {value!r}")


def require_rank(shape: Shape, what: str, rank: int, *, or_more: bool = False) -> None:
    if len(shape) < rank or (len(shape) > rank and not or_more):
        raise ShapeError(f"{what} must have rank {rank}{' or more' * or_more}, not {len(shape)}")


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are provably different."""
    difference = a - b
    return dims.is_number(difference) and difference != 0


def shapes_differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def same_size(a: Size, b: Size, what: str) -> Size:
    """The better known of two sizes that must be equal.

    What cannot be told yet is checked when a primitive's shape rule runs again on the fed sizes.
    A composite has no such second run: it uses `sd.ensure_shape`.
    """
    if differ(a, b):
        raise ShapeError(f"{what} differ, {a} and {b}")
    return b if isinstance(b, int) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = list(dict.fromkeys(shape for shape in shapes if shape))
    if len(distinct) < 2:
        return distinct[0] if distinct else ()
    rank = max(map(len, distinct))
    padded = [(1,) * (rank - len(shape)) + shape for shape in distinct]
    try:
        return tuple(dims.broadcast(*sizes) for sizes in zip(*padded, strict=True))
    except ShapeError:
        raise ShapeError(f"shapes {' and '.join(map(show, distinct))} do not broadcast") from None


def require_broadcast(shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(dims.is_number(a) and a is not b and a != 1 and differ(a, b) for a, b in pairs):
        raise ShapeError(f"shape {show(shape)} does not broadcast to {show(target)}")


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    return tuple(1 if a in axes else size for a, size in enumerate(shape) if keepdims or a not in axes)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
