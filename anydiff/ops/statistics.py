"""Spreads, counts and entropies over axes."""

from __future__ import annotations

import math

from anydiff.ir import ALL_DTYPES, FLOATS, ArgumentError, Axes, Builder, Variable, op, shapes
from anydiff.ops.common.families import composite, to_float
from anydiff.ops.distances import polar
from anydiff.ops.reductions import count_over


def _centered(sd: Builder, x: Variable, axes: tuple[int, ...]) -> Variable:
    """`x` less its mean. The second pass takes out the first mean's rounding, so equal values give exactly 0."""
    rough = x - sd.stop_gradient(x.mean(axes, keepdims=True))
    return rough - rough.mean(axes, keepdims=True)


def _degrees_of_freedom(sd: Builder, x: Variable, axes: tuple[int, ...], ddof: float) -> Variable:
    shapes.require_range(ddof, "ddof", -math.inf)
    return sd.math.maximum(sd.as_variable(count_over(x, axes), x.dtype) - ddof, 0)


@composite("math", promote=to_float)
def var(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Variable:
    """The variance over `axis`. The squared deviations are divided by their number less `ddof`, as in NumPy."""
    axes = shapes.as_axes(axis, x.ndim)
    return sd.math.square(_centered(sd, x, axes)).sum(axes, keepdims) / _degrees_of_freedom(sd, x, axes, ddof)


@composite("sd", promote=to_float)
def std(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Variable:
    """The standard deviation over `axis`: the root of `sd.math.var`. Where it is 0, so is the gradient."""
    axes = shapes.as_axes(axis, x.ndim)
    spread = polar(sd, _centered(sd, x, axes), axes, _degrees_of_freedom(sd, x, axes, ddof)).length
    return spread.reshape(shapes.reduced_shape(x.shape, axes, keepdims))


@op(inputs={"x": "T"}, outputs={"mean": "T", "variance": "T"}, dtypes={"T": FLOATS}, namespace="math", promote=to_float)
def moments(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False) -> tuple[Variable, Variable]:
    """The mean and the biased variance over `axis`."""
    return x.mean(axis, keepdims), sd.math.var(x, axis, keepdims)


@composite("math", promote=to_float)
def standardize(sd: Builder, x: Variable, axis: Axes = -1, epsilon: float = 0.0) -> Variable:
    """`(x - mean) / sqrt(variance + epsilon)` over `axis`. Where that is 0 / 0, it is 0 and has no gradient."""
    shapes.require_range(epsilon, "epsilon", 0)
    axes = shapes.as_axes(axis, x.ndim)
    centered = _centered(sd, x, axes)
    spread, standard = polar(sd, centered, axes, _degrees_of_freedom(sd, x, axes, 0))
    if not epsilon:
        return standard
    # The plain formula is smooth at a spread of 0, but its squares overflow far from there.
    is_wide = spread > math.sqrt(epsilon)
    near = sd.where(is_wide, 0, centered)
    plain = near * sd.math.rsqrt(sd.math.square(near).mean(axes, keepdims=True) + epsilon)
    ratio = math.sqrt(epsilon) / sd.where(is_wide, spread, 1)
    return sd.where(is_wide, standard * sd.math.rsqrt(1 + ratio * ratio), plain)


@composite("math", ALL_DTYPES, result="int64")
def count_nonzero(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """How many elements over `axis` are not zero. NaN is not zero."""
    return x.astype("bool").sum(axis, keepdims)


@composite("math")
def entropy(
    sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False, *, base: float | None = None
) -> Variable:
    """`-sum(x * log(x))` of probabilities over `axis`, in nats unless the logarithm has another `base`.

    `x` is not normalised first. A probability of 0 adds nothing, and its gradient is 0.
    """
    if base is not None and (not isinstance(base, int | float) or not 0 < base < math.inf or base == 1):
        raise ArgumentError(f"base must be a positive number other than 1, not {base!r}")
    probabilities = sd.where(x == 0, 1, x)
    nats = 0 - (probabilities * sd.math.log(probabilities)).sum(axis, keepdims)
    return nats if base is None else nats / math.log(base)
