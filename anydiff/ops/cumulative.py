"""Running sums and products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anydiff.ir import Array, Builder, Variable, core, dtypes, forms, kernel_op, shapes
from anydiff.ops.common.families import Declare, composite, to_wide_integer
from anydiff.ops.reductions import SUMMABLE
from anydiff.ops.slicing import slice_along


def _running(combiner: forms.Combiner) -> Declare:
    return kernel_op(
        inputs={"x": "T"},
        outputs={"y": "T"},
        dtypes={"T": SUMMABLE},
        shapes=lambda x: [x],
        namespace="internal",
        prepare=lambda x, axis: {"axis": shapes.as_axis(axis, x.ndim)},
        form=forms.Cumulative(combiner),
    )


@_running("add")
def running_sum(xp: Any, x: Array, axis: int) -> Array:
    """Each element added to all before it."""
    return xp.cumsum(x, axis, dtype="float64" if dtypes.is_float(x.dtype) else None).astype(x.dtype)


@_running("mul")
def running_product(xp: Any, x: Array, axis: int) -> Array:
    """Each element multiplied by all before it."""
    return xp.cumprod(x, axis, dtype="float64" if dtypes.is_float(x.dtype) else None).astype(x.dtype)


def shifted(sd: Builder, x: Variable, axis: int, first: float) -> Variable:
    """`x` moved one place along `axis`: `first` comes in, and the last element drops out."""
    edge = sd.full(shapes.with_size(x.shape, axis, 1), first, x.dtype)
    return sd.ensure_shape(slice_along(sd.concat([edge, x], axis), axis, None, -1), x.shape)


def _accumulate(
    sd: Builder,
    run: Callable[..., Variable],
    unit: int,
    x: Variable,
    axis: int | None,
    exclusive: bool,
    reverse: bool,
) -> Variable:
    x, axis = (x.flatten(), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim))
    x = sd.flip(x, axis) if reverse else x
    y = run(shifted(sd, x, axis, unit) if exclusive else x, axis)
    return sd.flip(y, axis) if reverse else y


@composite("sd", SUMMABLE, promote=to_wide_integer)
def cumsum(
    sd: Builder, x: Variable, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Variable:
    """The running sum along `axis`, or of the flattened array. `exclusive` leaves each element's own value out."""
    return _accumulate(sd, core(sd).ops.running_sum, 0, x, axis, exclusive, reverse)


@composite("sd", SUMMABLE, promote=to_wide_integer)
def cumprod(
    sd: Builder, x: Variable, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Variable:
    """The running product, with `cumsum`'s arguments. Its derivatives are right where factors are 0."""
    return _accumulate(sd, core(sd).ops.running_product, 1, x, axis, exclusive, reverse)
