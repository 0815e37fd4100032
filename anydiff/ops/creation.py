"""Arrays made from sizes and numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anydiff.ir import (
    ALL_DTYPES,
    ArgumentError,
    Array,
    Builder,
    Dim,
    DTypeLike,
    Operand,
    ShapeLike,
    Size,
    Variable,
    core,
    dims,
    dtypes,
    forms,
    function,
    kernel_op,
    op,
    shapes,
    weak,
)
from anydiff.ir.variable import twins_of
from anydiff.ops.common.families import Declare, composite
from anydiff.ops.conversion import canonical_dtype


@kernel_op(
    inputs={},
    outputs={"y": "D"},
    dtypes={"D": ALL_DTYPES},
    shapes=lambda: [()],
    elementwise=True,
    namespace="internal",
    prepare=canonical_dtype,
    form=forms.Fill(),
)
def size_value(xp: Any, size: Any, dtype: DTypeLike) -> Array:
    """A dim, or a formula of dims, as a scalar."""
    return xp.asarray(size).astype(dtype)


@kernel_op(
    inputs={},
    outputs={"y": "int64"},
    shapes=lambda shape: [shape],
    namespace="internal",
    form=forms.Iota(),
)
def iota(xp: Any, shape: ShapeLike) -> Array:
    """0, 1, 2, ... in row-major order."""
    return xp.arange(math.prod(shape), dtype="int64").reshape(shape)  # type: ignore[arg-type]


def _scalar_count(count: tuple[Size, ...]) -> list[tuple[None]]:
    shapes.require_rank(count, "the count", 0)
    return [(None,)]


@kernel_op(inputs={"count": "int64"}, outputs={"y": "int64"}, shapes=_scalar_count, namespace="internal")
def count_up(xp: Any, count: Array) -> Array:
    """0 to `count - 1`: the way from a computed number to a size."""
    return xp.arange(int(count), dtype="int64")


def positions_along(sd: Builder, size: Size, axis: int, rank: int) -> Variable:
    """0 to `size - 1` along `axis`, shaped to broadcast against `rank` dims."""
    return core(sd).ops.iota(shapes.with_size((1,) * rank, axis, size))


def _creation(**inputs: str) -> Declare:
    return op(inputs=inputs, outputs={"y": "D"}, dtypes={"T": ALL_DTYPES, "D": ALL_DTYPES}, namespace="sd")


@_creation()
def zeros(sd: Builder, shape: ShapeLike, dtype: DTypeLike = "float32") -> Variable:
    """An array of zeros."""
    return sd.broadcast_to(sd.as_variable(0, dtype), shape)


@_creation()
def ones(sd: Builder, shape: ShapeLike, dtype: DTypeLike = "float32") -> Variable:
    """An array of ones."""
    return sd.broadcast_to(sd.as_variable(1, dtype), shape)


def dtype_of_first(first: Variable, *rest: object, dtype: DTypeLike | None, **others: object) -> dict[str, Any]:
    """For `prepare=`: a `dtype` of None means that of the first input."""
    return {"dtype": first.dtype if dtype is None else dtypes.as_dtype(dtype)}


_FROM_INPUT: dict[str, Any] = {
    "outputs": {"y": "D"},
    "dtypes": {"T": ALL_DTYPES, "D": ALL_DTYPES},
    "namespace": "sd",
    "prepare": dtype_of_first,
}


@op(inputs={"fill_value": "T"}, **_FROM_INPUT)
def full(sd: Builder, shape: ShapeLike, fill_value: Variable, dtype: DTypeLike | None = None) -> Variable:
    """An array filled with `fill_value`, whose dtype it takes unless one is given."""
    return sd.broadcast_to(sd.as_variable(fill_value, dtype), shape)


@op(inputs={"x": "T"}, no_gradient="x", elementwise=True, **_FROM_INPUT)
def zeros_like(sd: Builder, x: Variable, dtype: DTypeLike | None = None) -> Variable:
    """Zeros in the shape of `x`, and in its dtype unless one is given."""
    return sd.zeros(x.shape, dtype or x.dtype)


@op(inputs={"x": "T"}, no_gradient="x", elementwise=True, **_FROM_INPUT)
def ones_like(sd: Builder, x: Variable, dtype: DTypeLike | None = None) -> Variable:
    """Ones in the shape of `x`, and in its dtype unless one is given."""
    return sd.ones(x.shape, dtype or x.dtype)


def _number_or_variable(sd: Builder, value: Operand) -> Any:
    if isinstance(value, str):
        return core(sd).resolve(value)
    return value.item() if isinstance(value, np.ndarray | np.generic) else value


@function("sd")
def arange(
    sd: Builder,
    start: Operand,
    stop: Operand | None = None,
    step: Operand = 1,
    dtype: DTypeLike | None = None,
) -> Variable:
    """`start`, `start + step`, ... up to but without `stop`, as in NumPy.

    Each may be a number, a dim or a scalar variable. With a variable, the length depends on the data.
    """
    parts = [_number_or_variable(sd, part) for part in ((0, start, step) if stop is None else (start, stop, step))]
    first, last, stride = parts
    if not isinstance(stride, Variable | Dim) and stride == 0:
        raise ArgumentError("step must not be 0")
    variable_dtypes = [part.dtype for part in parts if isinstance(part, Variable)]
    whole = all(isinstance(part, int | Dim) for part in parts if not isinstance(part, Variable))
    result = dtypes.common_dtype(variable_dtypes or [dtypes.int64])
    result = result if whole or dtypes.is_float(result) else dtypes.float32
    exact = dtypes.float64 if dtypes.is_float(result) else dtypes.int64
    if not variable_dtypes and whole:
        index = core(sd).ops.iota((dims.maximum(-((first - last) // stride), 0),))
    elif all(isinstance(part, int | float) for part in parts):
        if not all(map(math.isfinite, parts)):
            raise ArgumentError(f"start, stop and step must be finite, not {first}, {last} and {stride}")
        index = core(sd).ops.iota((max(math.ceil((last - first) / stride), 0),))
    else:
        low, high, gap = (sd.as_variable(part, exact) for part in parts)
        count = sd.math.ceil((high - low) / gap) if dtypes.is_float(exact) else -((low - high) // gap)
        index = core(sd).ops.count_up(count.astype("int64"))
    values = sd.as_variable(index, exact) * sd.as_variable(stride, exact) + sd.as_variable(first, exact)
    is_weak = (
        dtype is None
        and dtypes.is_float(result)
        and all(twins_of(p) or not dtypes.is_float(p.dtype) for p in parts if isinstance(p, Variable))
    )
    return weak.rounded(values) if is_weak else sd.as_variable(values, dtype or result)


@composite("sd", ALL_DTYPES, result="int64")
def shape(sd: Builder, x: Variable) -> Variable:
    """The shape of `x` as an int64 vector."""
    return sd.as_variable(list(x.shape), "int64")


@composite("sd", ALL_DTYPES, result="int64")
def size(sd: Builder, x: Variable, axis: int | None = None) -> Variable:
    """The number of elements in `x`, or along one of its axes, as an int64 scalar."""
    return sd.as_variable(x.size if axis is None else x.shape[shapes.as_axis(axis, x.ndim)], "int64")
