"""Reductions, orderings and products."""

from __future__ import annotations

import math
from typing import Any

from anydiff.ir import Builder, Variable, dtypes
from anydiff.serialization.torch_import.sizes import as_size
from anydiff.serialization.torch_import.table import Call, rule


def _axes(x: Variable, axes: Any) -> Any:
    """An empty list means all of them, and a scalar has an axis 0."""
    return None if axes == [] or not x.ndim else axes


@rule("sum.dim_IntList mean mean.dim prod prod.dim_int amax amin max min any any.dim any.dims all all.dim")
def reduce(sd: Builder, call: Call, x: Variable, axes: Any = None, keepdims: bool = False) -> Any:
    function = getattr(sd, {"amax": "max", "amin": "min"}.get(call.name, call.name))
    return function(sd.as_variable(x, call.dtype), _axes(x, axes), keepdims)


@rule("argmax argmin")
def place_of_extreme(sd: Builder, call: Call, x: Variable, axis: int | None, keepdims: bool) -> Any:
    return getattr(sd, call.name)(x, _axes(x, axis), keepdims)


@rule("max.dim min.dim")
def extreme(sd: Builder, call: Call, x: Variable, axis: int, keepdims: bool) -> tuple[Variable, ...]:
    """Unlike in `amax`, the first of tied values gets the whole gradient."""
    places = getattr(sd, f"arg{call.name}")(x, axis, True)
    return tuple(y if keepdims else y.squeeze(axis) for y in (sd.take_along_axis(x, places, axis), places))


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def spread(sd: Builder, call: Call, x: Variable, axes: Any) -> Any:
    correction, function = call.keywords["correction"], sd.math.var if call.name.startswith("var") else sd.std
    y = function(x, _axes(x, axes), call.keywords["keepdim"], ddof=1 if correction is None else correction)
    return (y, x.mean(_axes(x, axes), call.keywords["keepdim"])) if call.name.endswith("mean") else y


@rule("logsumexp")
def logsumexp(sd: Builder, call: Call, x: Variable, axes: Any, keepdims: bool) -> Variable:
    return sd.math.logsumexp(sd.as_variable(x, call.dtype), _axes(x, axes), keepdims)


@rule("linalg_vector_norm")
def norm(sd: Builder, call: Call, x: Variable, order: float, axes: Any, keepdims: bool) -> Variable:
    axes = tuple(range(x.ndim)) if _axes(x, axes) is None else tuple(axes)
    rows = sd.moveaxis(sd.as_variable(x, call.dtype), axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
    y = sd.linalg.norm(rows, order, -1)
    return y.expand_dims(axes) if keepdims else y


@rule("_cdist_forward")
def distances(sd: Builder, call: Call, a: Variable, b: Variable, order: float, *ignored: object) -> Variable:
    return sd.linalg.norm(a.expand_dims(-2) - b.expand_dims(-3), order, -1)


@rule("cumsum cumprod")
def cumulative(sd: Builder, call: Call, x: Variable, axis: int) -> Any:
    return getattr(sd, call.name)(sd.as_variable(x, call.dtype), axis)


@rule("logcumsumexp")
def log_cumulative_sum(sd: Builder, call: Call, x: Variable, axis: int) -> Variable:
    """A term at a time, since no one shift keeps every partial sum's `exp` in range."""
    terms = sd.moveaxis(sd.as_variable(x if x.ndim else x[None], "float64"), axis, 0)
    _, totals = sd.scan(
        lambda total, term: (sd.math.logaddexp(total, term),) * 2, sd.full(terms.shape[1:], -math.inf, "float64"), terms
    )
    return sd.moveaxis(totals, 0, axis).reshape(x.shape)


@rule("_softmax _log_softmax")
def softmax(sd: Builder, call: Call, x: Variable, axis: int, *ignored: object) -> Any:
    return getattr(sd.nn, call.name[1:])(sd.as_variable(x, call.dtype), axis)


@rule("topk")
def top_k(sd: Builder, call: Call, x: Variable, count: Any, axis: int, largest: bool, *ignored: object) -> Any:
    return sd.top_k(x, as_size(sd, count), axis, largest)


@rule("sort sort.stable")
def sort(sd: Builder, call: Call, x: Variable, axis: int = -1, descending: bool = False) -> tuple[Variable, Variable]:
    axis = call.keywords.get("dim", axis)
    places = sd.argsort(x, axis, descending=call.keywords.get("descending", descending))
    return sd.take_along_axis(x, places, axis), places


@rule("kthvalue")
def kth_value(sd: Builder, call: Call, x: Variable, k: Any, axis: int, keepdims: bool) -> tuple[Variable, ...]:
    places = sd.take(sd.argsort(x, axis), sd.as_variable(k - 1).reshape(1), axis)
    return tuple(y if keepdims else y.squeeze(axis) for y in (sd.take_along_axis(x, places, axis), places))


@rule("median median.dim")
def median(sd: Builder, call: Call, x: Variable, axis: int | None = None, keepdims: bool = False) -> Any:
    """The lower of two middle values, or NaN if there is one."""
    rows, along = (x.flatten(), 0) if axis is None else (x, axis)
    y, places = kth_value(sd, call, rows, (rows.shape[along] + 1) // 2, along, keepdims)
    y = sd.where((rows != rows).any(along, keepdims), math.nan, y) if dtypes.is_float(x.dtype) else y
    return y if axis is None else (y, places)


@rule("mm bmm matmul")
def matmul(sd: Builder, call: Call, a: Variable, b: Variable) -> Variable:
    return a @ b


@rule("addmm")
def add_product(sd: Builder, call: Call, x: Variable, a: Variable, b: Variable) -> Variable:
    alpha, beta = call.keywords["alpha"], call.keywords["beta"]
    y = a @ b if alpha == 1 else (a @ b) * alpha
    return y + (x if beta == 1 else x * beta) if beta else y


@rule("einsum")
def einsum(sd: Builder, call: Call, equation: str, operands: list[Variable]) -> Any:
    return sd.einsum(
        equation.replace(" ", ""), *(x if dtypes.is_float(x.dtype) else x.astype("int64") for x in operands)
    )


@rule("linalg_inv linalg_det linalg_slogdet")
def factorised(sd: Builder, call: Call, a: Variable) -> Any:
    return getattr(sd.linalg, call.name.removeprefix("linalg_"))(a)


@rule("linalg_cholesky")
def cholesky(sd: Builder, call: Call, a: Variable) -> Variable:
    return sd.linalg.cholesky(a, upper=call.keywords["upper"])


@rule("linalg_solve_triangular")
def solve_triangular(sd: Builder, call: Call, a: Variable, b: Variable) -> Variable:
    is_left, flags = call.keywords["left"], {"unit_diagonal": call.keywords["unitriangular"]}
    y = sd.linalg.triangular_solve(
        a, b if is_left else b.mT, lower=not call.keywords["upper"], trans=not is_left, **flags
    )
    return y if is_left else y.mT


@rule("cholesky_solve")
def cholesky_solve(sd: Builder, call: Call, b: Variable, factor: Variable, upper: bool) -> Variable:
    return sd.linalg.cho_solve((factor, not upper), b)


@rule("linalg_solve")
def solve(sd: Builder, call: Call, a: Variable, b: Variable) -> Variable:
    if not call.keywords["left"]:
        return sd.linalg.solve(a.mT, b.mT).mT
    are_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    return sd.linalg.solve(a, b.expand_dims(-1)).squeeze(-1) if are_vectors else sd.linalg.solve(a, b)
