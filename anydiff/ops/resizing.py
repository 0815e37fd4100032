"""Resizing, one axis at a time. Positions and weights are computed in float64, whatever the image's dtype."""

from __future__ import annotations

import math
from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    ArgumentError,
    Builder,
    DTypeError,
    Op,
    Shape,
    ShapeError,
    Size,
    Variable,
    core,
    dims,
    dtypes,
    shapes,
)
from anydiff.ops.common.families import composite
from anydiff.ops.convolution import batched, batched_like
from anydiff.ops.patches import as_sizes
from anydiff.ops.pooling import adaptive_means, spatial_size

# PyTorch's names that also fix the number of spatial axes.
_RANKED_MODES = {"bilinear": ("linear", 2), "trilinear": ("linear", 3), "bicubic": ("cubic", 2)}
RADIUS = {"linear": 1, "cubic": 2}


def plain_mode(mode: str, *choices: str) -> str:
    """One of `choices`, from that or from another of PyTorch's names for it."""
    aliases = {alias: plain for alias, (plain, _) in _RANKED_MODES.items() if plain in choices}
    shapes.require_choice(mode, "mode", *choices, *aliases)
    return aliases.get(mode, mode)


def cubic_weight(sd: Builder, distance: Variable, is_near: Variable, a: float) -> Variable:
    """Keys's cubic kernel, whose slope is `a` at the distance 1. `is_near` picks its piece for distances below 1."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return sd.where(is_near, near, a * (distance - 1) * (distance - 2) * (distance - 2))


def neighbours(sd: Builder, position: Variable, mode: str) -> tuple[Variable, Variable]:
    """The whole places around each position, and their "linear" or "cubic" weights, along a new last axis."""
    radius, position = RADIUS[mode], position.expand_dims(-1)
    offset = sd.arange(1 - radius, radius + 1)
    below = sd.math.floor(position)
    # The side is told by the offset, since `abs` would lose the slope at a whole position.
    distance = sd.where(offset > 0, offset - (position - below), (position - below) - offset)
    weights = 1 - distance if mode == "linear" else cubic_weight(sd, distance, (offset == 0) | (offset == 1), -0.75)
    return below + offset, weights


def _wide_neighbours(
    sd: Builder, position: Variable, step: Variable, size: Size, reach: Size, mode: str
) -> tuple[Variable, Variable]:
    """`neighbours` for a kernel stretched by `step`, which is at most `reach`, and cut off at the image's edges."""
    radius, position = RADIUS[mode], position.expand_dims(-1)
    places = sd.math.floor(position) + (core(sd).ops.iota((2 * radius * reach,)) + (1 - radius * reach))
    distance = abs(places - position) / sd.math.maximum(step, 1)
    weights = 1 - distance if mode == "linear" else cubic_weight(sd, distance, distance < 1, -0.5)
    weights = sd.where((distance < radius) & (places >= 0) & (places < size), weights, 0)
    return places, weights / weights.sum(-1, keepdims=True)


def pixels_at(sd: Builder, x: Variable, places: Variable, axis: int) -> Variable:
    return sd.take(x, sd.math.clip(places, 0, x.shape[axis] - 1).astype("int64"), axis)


def _nearest(sd: Builder, x: Variable, axis: int, count: Size, factor: float | None, centred: bool) -> Variable:
    size = x.shape[axis]
    times = count // size
    if isinstance(times, int) and times * size == count and factor in (None, times):
        repeated = sd.broadcast_to(x.expand_dims(axis + 1), (*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
        return repeated.reshape(shapes.with_size(x.shape, axis, count))
    halves = 2 * core(sd).ops.iota((count,)) + int(centred)
    if factor is None:
        return pixels_at(sd, x, halves * size // (2 * count), axis)
    # The nudge keeps a whole quotient, such as 33 / 1.1, from being rounded down.
    return pixels_at(sd, x, halves.astype("float64") * ((0.5 + 1e-13) / factor), axis)


def _blended(
    sd: Builder, x: Variable, axis: int, count: Size, factor: float | None, mode: str, corners: bool, antialias: bool
) -> Variable:
    size, index = x.shape[axis], core(sd).ops.iota((count,)).astype("float64")
    if size == count and (factor in (None, 1) or corners):
        return x
    reach: Size
    if corners or factor is None:
        span, steps = (size - 1, dims.maximum(count - 1, 1)) if corners else (size, count)
        step, reach = sd.as_variable(span, "float64") / steps, span // steps + 1
    else:
        step, reach = sd.as_variable(1 / factor, "float64"), math.ceil(1 / factor)
        if mode == "linear" or antialias:  # as in PyTorch, an axis whose size stays the same is copied
            step = sd.where(sd.as_variable(size) == count, 1, step)
    position = index * step if corners else (index + 0.5) * step - 0.5
    if antialias:
        places, weights = _wide_neighbours(sd, position, step, size, reach, mode)
    else:
        places, weights = neighbours(sd, position, mode)
    weights = weights.astype(x.dtype).reshape(weights.shape + (1,) * (x.ndim - axis - 1))
    return (sd.where(weights == 0, 0, pixels_at(sd, x, places, axis)) * weights).sum(axis + 1)


def target_sizes(before: Shape, size: Any, scale_factor: Any) -> tuple[Shape, tuple[float | None, ...]]:
    """The new sizes, and the factors if those were given."""
    rank = len(before)
    if (size is None) == (scale_factor is None):
        raise ArgumentError("give exactly one of size and scale_factor")
    if size is not None:
        return as_sizes(size, rank, "size"), (None,) * rank
    factors = scale_factor if isinstance(scale_factor, tuple) else (scale_factor,) * rank
    if len(factors) != rank or not all(isinstance(f, int | float) and 0 < f < math.inf for f in factors):
        raise ArgumentError(f"scale_factor must be one positive number or {rank}, not {scale_factor!r}")
    after = tuple(dims.scaled(n, *float(f).as_integer_ratio()) for n, f in zip(before, factors, strict=True))
    if 0 in after:
        raise ShapeError(f"scale_factor {scale_factor} leaves nothing of the size {shapes.show(before)}")
    return after, factors


@composite("image", ALL_DTYPES)
def resize(
    sd: Builder,
    x: Variable,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Variable:
    """PyTorch's `interpolate`: (batch, channels, ...) resampled to `size`, or to `floor(old size * scale_factor)`.

    `mode` is "nearest" or "nearest-exact", which take any dtype, or "linear", "cubic" or "area",
    each for any number of spatial axes. "bilinear", "trilinear" and "bicubic" also fix that number.
    "linear" and "cubic" take one of `align_corners`, which keeps the centres of the corner pixels in
    place, and `antialias`, which widens the kernel when shrinking. A pixel whose weight is 0 adds
    nothing, even if it is infinite or NaN.
    """
    shapes.require_rank(x.shape, "x", 3, or_more=True)
    kind = plain_mode(mode, "nearest", "nearest-exact", "linear", "cubic", "area")
    if mode in _RANKED_MODES:
        shapes.require_rank(x.shape, f"with mode {mode!r}, x", _RANKED_MODES[mode][1] + 2)
    shapes.require_choice(recompute_scale_factor, "recompute_scale_factor", None, False, True)
    for what, flag in {"align_corners": align_corners, "antialias": antialias}.items():
        shapes.require_choice(flag, what, None, False, True)
        if flag and kind not in RADIUS:
            raise ArgumentError(f"{what} is for the linear and cubic modes, not {mode!r}")
    if align_corners and antialias:
        raise ArgumentError("align_corners and antialias cannot both be true")
    if not kind.startswith("nearest") and not dtypes.is_float(x.dtype):
        raise DTypeError(f"x is {x.dtype}, but mode {mode!r} needs floats")
    counts, factors = target_sizes(spatial_size(x, x.ndim - 2), size, scale_factor)
    for axis, count in enumerate(counts, 2):
        factor = None if recompute_scale_factor else factors[axis - 2]
        if kind == "area":
            x = adaptive_means(sd, x, axis, count)
        elif kind in RADIUS:
            x = _blended(sd, x, axis, count, factor, kind, bool(align_corners), antialias)
        else:
            x = _nearest(sd, x, axis, count, factor, centred=kind == "nearest-exact")
    return x


def _upsample(rank: int) -> Op:
    def upsample(
        sd: Builder,
        x: Variable,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> Variable:
        return batched_like(sd.image.resize(batched(x, rank), size, scale_factor, mode, align_corners), x, rank)

    upsample.__name__ = f"upsample{rank}d"
    upsample.__doc__ = f"""PyTorch's `upsample` in {rank}-D: `sd.image.resize` of an `x` that may lack the batch axis.

    To repeat each pixel twice along each axis, write `scale_factor=2`.
    """
    return composite("cnn", ALL_DTYPES)(upsample)


upsample1d, upsample2d, upsample3d = map(_upsample, (1, 2, 3))
