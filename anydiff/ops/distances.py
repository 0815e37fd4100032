"""Lengths of vectors, and distances between them. Two operands broadcast against each other."""

from __future__ import annotations

from typing import NamedTuple

from anydiff.ir import ALL_DTYPES, Axes, Builder, Variable, shapes
from anydiff.ops.common.families import composite, to_float
from anydiff.ops.exponentials import finite_peak


class Polar(NamedTuple):
    """Vectors as lengths and directions, both shaped to broadcast. At 0 both are 0, with no gradient."""

    length: Variable
    direction: Variable


def polar(sd: Builder, x: Variable, axes: tuple[int, ...], divisor: Variable | None = None) -> Polar:
    """With a `divisor` for the sum of squares, the length is a root mean square."""
    peak = finite_peak(sd, abs(x), axes)  # scaled by this, the squares neither overflow nor vanish
    scale = sd.where(peak == 0, 1, peak)
    scaled = x / scale
    total = sd.math.square(scaled).sum(axes, keepdims=True)
    total = total if divisor is None else total / divisor
    root = sd.math.sqrt(sd.where(total == 0, 1, total))
    return Polar(sd.where(total == 0, 0, root * scale), sd.where(total == 0, 0, scaled / root))


@composite("math")
def clip_by_norm(sd: Builder, x: Variable, clip_norm: float, axis: Axes = None) -> Variable:
    """`x`, scaled down where its Euclidean norm over `axis` is above `clip_norm`. Exactly at it, the slope is 1."""
    shapes.require_range(clip_norm, "clip_norm", 0)
    length, direction = polar(sd, x, shapes.as_axes(axis, x.ndim))
    return sd.where(length <= clip_norm, x, direction * clip_norm)


@composite("math", promote=to_float)
def cosine_similarity(
    sd: Builder, a: Variable, b: Variable, axis: Axes = 1, epsilon: float = 1e-8, keepdims: bool = False
) -> Variable:
    """The cosine of the angle between `a` and `b` along `axis`, which is 1 by default, as in PyTorch.

    A norm below `epsilon` counts as `epsilon`, so a vector of zeros gives 0.
    """
    shapes.require_range(epsilon, "epsilon", 0)
    shape = shapes.broadcast_shapes(a.shape, b.shape)
    axes = shapes.as_axes(axis, len(shape))

    def unit(x: Variable) -> Variable:
        # Only the summed axes are filled out, so that a vector compared with many is measured once.
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        x = sd.broadcast_to(x, [shape[place] if place in axes else size for place, size in enumerate(padded)])
        length, direction = polar(sd, x, axes)
        return sd.where(length < epsilon, x / epsilon, direction) if epsilon else direction

    return (unit(a) * unit(b)).sum(axes, keepdims)


@composite("math.cosine_distance", promote=to_float)
def vector_cosine_distance(
    sd: Builder, a: Variable, b: Variable, axis: Axes = -1, keepdims: bool = False, *, epsilon: float = 1e-8
) -> Variable:
    """`1 - cosine_similarity(a, b, axis, epsilon)`. Like the other distances, it takes the last axis by default."""
    return 1 - sd.math.cosine_similarity(a, b, axis, epsilon, keepdims)


@composite("math", promote=to_float)
def euclidean_distance(sd: Builder, a: Variable, b: Variable, axis: Axes = -1, keepdims: bool = False) -> Variable:
    """`sqrt(sum((a - b) ** 2))` over `axis`, without overflow. Where it is 0, so are the gradients."""
    gap = a - b
    axes = shapes.as_axes(axis, gap.ndim)
    return polar(sd, gap, axes).length.reshape(shapes.reduced_shape(gap.shape, axes, keepdims))


@composite("math", promote=to_float)
def manhattan_distance(sd: Builder, a: Variable, b: Variable, axis: Axes = -1, keepdims: bool = False) -> Variable:
    """`sum(abs(a - b))` over `axis`. Equal elements get no gradient."""
    return abs(a - b).sum(axis, keepdims)


@composite("math", ALL_DTYPES, result="int64")
def hamming_distance(sd: Builder, a: Variable, b: Variable, axis: Axes = -1, keepdims: bool = False) -> Variable:
    """How many elements differ between `a` and `b` over `axis`: a count, not a share."""
    return (a != b).sum(axis, keepdims)


@composite("math", promote=to_float)
def jaccard_distance(sd: Builder, a: Variable, b: Variable, axis: Axes = -1, keepdims: bool = False) -> Variable:
    """`1 - sum(minimum(a, b)) / sum(maximum(a, b))` over `axis`, for masks or for weights that are not negative.

    Where both are all 0, it is 0 and has no gradient.
    """
    union, apart = sd.math.maximum(a, b).sum(axis, keepdims), abs(a - b).sum(axis, keepdims)
    return apart / sd.where((union == 0) & (apart == 0), 1, union)
