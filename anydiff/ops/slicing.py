"""Slices, their adjoint, and padding."""

from __future__ import annotations

from typing import Any, TypeAlias

from anydiff.ir import (
    ALL_DTYPES,
    ArgumentError,
    Array,
    Axes,
    Builder,
    Dim,
    Shape,
    ShapeError,
    ShapeLike,
    Size,
    Variable,
    core,
    dims,
    forms,
    kernel_op,
    shapes,
)
from anydiff.ir.forms import IndexMap
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.reshaping import ONE_ARRAY

# A Python slice as (start, stop, step). Attributes are tuples, so that dims in them are found.
Span: TypeAlias = "tuple[Size | None, Size | None, Size]"
WHOLE: Span = (None, None, 1)


def _sliced_shape(x: Shape, spans: tuple[Span, ...]) -> Shape:
    if len(spans) != len(x):
        raise ShapeError(f"{len(spans)} slices do not fit rank {len(x)}")
    if any(step == 0 for _, _, step in spans):
        raise ArgumentError("a slice's step must not be 0")
    return tuple(dims.slice_length(size, *span) for size, span in zip(x, spans, strict=True))


def _slice_map(x: tuple[int, ...], spans: tuple[Any, ...]) -> IndexMap:
    resolved = [dims.slice_indices(size, *span) for size, span in zip(x, spans, strict=True)]
    return IndexMap(tuple((axis, r[2]) for axis, r in enumerate(resolved)), tuple(r[0] for r in resolved))


@kernel_op(
    **ONE_ARRAY,
    shapes=lambda x, spans: [_sliced_shape(x, spans)],
    namespace="internal",
    form=forms.View(_slice_map),
)
def strided_slice(xp: Any, x: Array, spans: Any) -> Array:
    """`x[start:stop:step, ...]`, with one span for each axis."""
    return x[tuple(slice(*span) for span in spans)]


def _unsliced_shape(x: Shape, shape: Shape, spans: tuple[Span, ...]) -> list[Shape]:
    part = _sliced_shape(shape, spans)
    if shapes.shapes_differ(x, part):
        raise ShapeError(f"shape {shapes.show(x)} does not fill a slice of shape {shapes.show(part)}")
    return [shape]


@kernel_op(
    **ONE_ARRAY,
    shapes=_unsliced_shape,
    namespace="internal",
    form=forms.Place(lambda operands, shape, spans: [_slice_map(shape, spans)]),
)
def unslice(xp: Any, x: Array, shape: ShapeLike, spans: Any) -> Array:
    """Zeros of `shape`, with `x` written into the slice."""
    y = xp.zeros(shape, x.dtype)
    y[tuple(slice(*span) for span in spans)] = x
    return y


def slice_along(x: Variable, axis: int, start: Size | None, stop: Size | None, step: Size = 1) -> Variable:
    return core(x.graph).ops.strided_slice(x, [(start, stop, step) if a == axis else WHOLE for a in range(x.ndim)])


def fill_slice(sd: Builder, background: Variable, part: Variable, shape: Shape, spans: Any) -> Variable:
    """`background` broadcast to `shape`, with `part` in the slice."""
    # The mask is broadcast along the axes that the slice fills.
    is_filled = [own == size for own, size in zip(part.shape, shape, strict=True)]

    def unless_filled(values: Any, instead: Any) -> Any:
        return tuple(instead if filled else value for value, filled in zip(values, is_filled, strict=True))

    ones = sd.ones(unless_filled(part.shape, 1), "bool")
    inside = core(sd).ops.unslice(ones, unless_filled(shape, 1), unless_filled(spans, WHOLE))
    return sd.where(inside, core(sd).ops.unslice(part, shape, spans), background)


@composite("sd", ALL_DTYPES)
def flip(sd: Builder, x: Variable, axis: Axes = None) -> Variable:
    """`x` reversed along `axis`, or along all axes."""
    axes = shapes.as_axes(axis, x.ndim)
    return core(sd).ops.strided_slice(x, [(None, None, -1) if a in axes else WHOLE for a in range(x.ndim)])


def _pairs(value: Any, rank: int, what: str) -> list[tuple[Any, Any]]:
    """NumPy's forms: one value, one pair, or a pair for each axis."""
    value = shapes.plain(value)
    rows = list(value) if isinstance(value, tuple | list) else [value]
    if not all(isinstance(row, tuple | list) for row in rows):
        rows = [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ArgumentError(f"{what} must be one value, a (before, after) pair or {rank} pairs, not {value!r}")
    return [(row[0], row[-1]) for row in (rows * rank if len(rows) == 1 else rows)]


def _padded_spans(shape: Shape, widths: list[tuple[Size, Size]]) -> tuple[Shape, list[Span]]:
    pairs = list(zip(shape, widths, strict=True))
    return tuple(lo + size + hi for size, (lo, hi) in pairs), [(lo, lo + size, 1) for size, (lo, _) in pairs]


def pad_with(sd: Builder, x: Variable, widths: Any, value: Any = None) -> Variable:
    """`x` with (before, after) elements added on each axis: zeros, or `value`."""
    shape, spans = _padded_spans(x.shape, list(widths))
    if shape == x.shape:
        return x
    if value is None:
        return core(sd).ops.unslice(x, shape, spans)
    return fill_slice(sd, sd.as_variable(value, x.dtype), x, shape, spans)


def _source_positions(sd: Builder, size: Size, before: Size, after: Size, mode: str) -> Variable:
    place = sd.arange(-before, size + after)
    if mode == "edge":
        return sd.math.clip(place, 0, size - 1)
    if mode == "wrap":
        return place % size
    period = 2 * size - 2 * (mode == "reflect")
    place = place % dims.maximum(period, 1)
    return sd.where(place < size, place, period - place - (mode == "symmetric"))


def _prepare_pad(x: Variable, constant_values: Variable, pad_width: Any, mode: str) -> dict[str, Any]:
    shapes.require_choice(mode, "mode", "constant", "edge", "reflect", "symmetric", "wrap")
    pairs = _pairs(pad_width, x.ndim, "pad_width")
    if any(isinstance(width, str) for pair in pairs for width in pair):
        raise ArgumentError(f"pad_width must hold integers or dims, not {pad_width!r}")
    return {"pad_width": tuple(tuple(shapes.as_size(w, "each width in pad_width") for w in p) for p in pairs)}


@composite("sd", ALL_DTYPES, prepare=_prepare_pad)
def pad(
    sd: Builder,
    x: Variable,
    pad_width: Any,
    mode: str = "constant",
    constant_values: Variable = 0,  # type: ignore[assignment]
) -> Variable:
    """`x` with elements added before and after each axis, as in NumPy.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap". `pad_width` and
    `constant_values` are each one value, one (before, after) pair, or a pair for each axis.
    """
    if mode == "constant" and not constant_values.shape:
        return pad_with(sd, x, pad_width, constant_values)
    if mode == "constant":
        values = sd.broadcast_to(constant_values, (x.ndim, 2))
    for axis, (before, after) in enumerate(pad_width):
        size = x.shape[axis]
        if mode == "constant":
            ends = [
                sd.broadcast_to(values[axis, end], shapes.with_size(x.shape, axis, width))
                for end, width in enumerate((before, after))
            ]
            x = sd.concat([ends[0], x, ends[1]], axis)
        elif (before, after) != (0, 0):
            if size == 0:
                raise ShapeError(f"axis {axis} is empty, so mode {mode!r} has nothing to repeat")
            x = sd.take(x, _source_positions(sd, size, before, after, mode), axis)
            if isinstance(size, Dim):
                x = with_shape(sd, x, shapes.with_size(x.shape, axis, before + size + after), "x")
    return x
