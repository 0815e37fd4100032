"""Binary search in sorted arrays, and interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable

from anydiff.ir import (
    ALL_DTYPES,
    FLOATS,
    INTEGERS,
    ArgumentError,
    Builder,
    Shape,
    ShapeError,
    Size,
    Variable,
    dtypes,
    op,
    shapes,
)
from anydiff.ops.common.families import composite, to_float
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import zeros_if_all


def bisect(sd: Builder, holds: Callable[[Variable], Variable], size: Size, shape: Shape) -> Variable:
    """For each element of `shape`, how many of `size` places `holds` for. Those must come first."""

    def halve(least: Variable, spare: Variable) -> tuple[Variable, Variable]:
        middle = least + (spare + 1) // 2
        return sd.where(holds(middle - 1), middle, least), spare // 2

    start = sd.zeros(shape, dtypes.int64), sd.as_variable(size, dtypes.int64)
    counts: Variable = sd.while_loop(lambda _, spare: spare > 0, halve, start)[0]
    return counts


def _precedes(a: Variable, b: Variable) -> Variable:
    """In the order of `sort`, where NaN comes last."""
    return (a < b) | ((b != b) & (a == a)) if dtypes.is_float(a.dtype) else a < b


@op(
    inputs={"a": "T", "v": "T", "sorter": "I?"},
    outputs={"y": "int64"},
    dtypes={"T": ALL_DTYPES, "I": INTEGERS},
    no_gradient=("a", "v"),
    namespace="sd",
)
def searchsorted(sd: Builder, a: Variable, v: Variable, side: str = "left", sorter: Variable | None = None) -> Variable:
    """For each of `v`, the first place at which it could go into the sorted vector `a`, or with "right" the last.

    As in NumPy, NaN counts as the largest value, and `sorter` may give the indices that sort `a`.
    """
    shapes.require_choice(side, "side", "left", "right")
    shapes.require_rank(a.shape, "a", 1)
    a = a if sorter is None else a[with_shape(sd, sorter, a.shape, "sorter")]
    if side == "left":
        return bisect(sd, lambda place: _precedes(a[place], v), a.shape[0], v.shape)
    return bisect(sd, lambda place: ~_precedes(v, a[place]), a.shape[0], v.shape)


def _on_segments(sd: Builder, x: Variable, xp: Variable, fp: Variable) -> Variable:
    """At a point of `xp`, the slope is that of the segment after it, or at the last point, before it."""
    last = sd.as_variable(xp.shape[0] - 1, dtypes.int64)
    high = sd.math.minimum(sd.math.maximum(sd.searchsorted(xp, x, "right"), 1), last)
    low = sd.math.maximum(high - 1, 0)
    width, before, after = xp[high] - xp[low], fp[low], fp[high]
    share = sd.where((width > 0) | sd.math.isnan(x), (x - xp[low]) / width, 1)
    rise = after - before
    # Each end is reached exactly, and an infinity at the other one does not spoil it.
    line = sd.where(share < 0.5, before + share * rise, after - (1 - share) * rise)
    mixed = sd.where(share == 0, before, sd.where(share == 1, after, (1 - share) * before + share * after))
    return sd.where(sd.math.isfinite(rise), line, mixed)


@composite("sd", FLOATS, promote=to_float)
def interp(
    sd: Builder,
    x: Variable,
    xp: Variable,
    fp: Variable,
    left: Variable | None = None,
    right: Variable | None = None,
    period: float | None = None,
) -> Variable:
    """The piecewise linear function through the points `(xp, fp)`, at each of `x`, as in NumPy.

    Outside `xp` it is `left` and `right`, by default the nearest of `fp`. With a `period` it repeats, and `xp` may be
    in any order. Without one, running it on an `xp` that falls anywhere is an `IndexRangeError`.
    """
    shapes.require_rank(xp.shape, "xp", 1)
    if xp.shape[0] == 0:
        raise ShapeError("xp must have at least one point")
    fp = with_shape(sd, fp, xp.shape, "fp")
    if period is not None:
        shapes.require_range(period, "period", -math.inf)
        if not 0 < (period := abs(period)) < math.inf:
            raise ArgumentError(f"period must be finite and not 0, but is {period}")
        order = sd.argsort(xp % period)
        xp, fp = (xp % period)[order], fp[order]
        xp, fp = sd.concat([xp[-1:] - period, xp, xp[:1] + period]), sd.concat([fp[-1:], fp, fp[:1]])
        return _on_segments(sd, x % period, xp, fp)
    xp = xp + zeros_if_all(sd, (xp[1:] >= xp[:-1]).all(), "xp must be in rising order, with no NaN")
    below, above = (
        fp[end] if given is None else with_shape(sd, given, (), what)
        for end, given, what in ((0, left, "left"), (-1, right, "right"))
    )
    return sd.where(x < xp[0], below, sd.where(x > xp[-1], above, _on_segments(sd, x, xp, fp)))
