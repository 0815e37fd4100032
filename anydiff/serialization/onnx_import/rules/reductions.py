"""Reductions, and running sums and products."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anydiff.ir import Builder, Dim, Variable, core, dtypes, shapes
from anydiff.ops.reductions import count_over
from anydiff.serialization.onnx_import.rules.activations import as_float, widened
from anydiff.serialization.onnx_import.rules.arithmetic import truncated_quotient
from anydiff.serialization.onnx_import.rules.shapes import axes_of, length_of
from anydiff.serialization.onnx_import.table import OnnxNode, rule, same_rank

_Reduce = Callable[[Builder, OnnxNode, Variable, tuple[int, ...], bool], Variable]


def _reduced_rank(node: OnnxNode, x: Variable, axes: Variable | None) -> int | None:
    count = length_of(axes)
    if node["keepdims"] or (count == 0 and node["noop_with_empty_axes"]):
        return x.ndim
    return None if count is None else x.ndim - (count or x.ndim)


def _reduced_axes(node: OnnxNode, x: Variable, axes: Variable | None) -> tuple[int, ...]:
    given = axes_of(node, None if length_of(axes) == 0 else axes)
    if not given:
        return () if node["noop_with_empty_axes"] else tuple(range(x.ndim))
    return tuple(sorted({shapes.as_axis(axis, x.ndim) for axis in given}))


def _mean(sd: Builder, node: OnnxNode, x: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    if dtypes.is_float(x.dtype):
        return x.mean(axes, keepdims)
    total = x.sum(axes, keepdims)
    return truncated_quotient(sd, node, total, sd.as_variable(count_over(x, axes), total.dtype))


def _extreme(sd: Builder, node: OnnxNode, x: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    """Of nothing, ONNX's maximum is the dtype's lowest value, where ours is an error."""
    largest = node.op_type == "ReduceMax"
    if x.dtype == dtypes.bool_:
        return (sd.any if largest else sd.all)(x, axes, keepdims)
    may_be_empty = [axis in axes and (isinstance(size, Dim) or size == 0) for axis, size in enumerate(x.shape)]
    if any(may_be_empty):
        if dtypes.is_float(x.dtype):
            return (
                core(sd).ops.reduce_max(x, axes, keepdims) if largest else -core(sd).ops.reduce_max(-x, axes, keepdims)
            )
        limits = np.iinfo(x.dtype)
        neutral = sd.as_variable(limits.min if largest else limits.max, x.dtype)
        x = sd.pad(x, [(0, int(padded)) for padded in may_be_empty], constant_values=neutral)
    return (sd.max if largest else sd.min)(x, axes, keepdims)


def _length(sd: Builder, node: OnnxNode, x: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    length = core(sd).ops.power_norm(as_float(x), 2, axes)
    return length.reshape(shapes.reduced_shape(x.shape, axes, keepdims))


_REDUCTIONS: dict[str, _Reduce] = {
    "ReduceSum": lambda sd, node, x, *how: x.sum(*how),
    "ReduceProd": lambda sd, node, x, *how: x.prod(*how),
    "ReduceMean": _mean,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceL1": lambda sd, node, x, *how: abs(x).sum(*how),
    "ReduceL2": _length,
    "ReduceSumSquare": lambda sd, node, x, *how: sd.math.square(widened(x)).sum(*how),
    "ReduceLogSum": lambda sd, node, x, *how: sd.math.log(as_float(x).sum(*how)),
    "ReduceLogSumExp": lambda sd, node, x, *how: sd.math.logsumexp(as_float(x), *how),
}


@rule(*_REDUCTIONS, rank=_reduced_rank)
def reduce(sd: Builder, node: OnnxNode, x: Variable, axes: Variable | None) -> Variable:
    result = _REDUCTIONS[node.op_type](sd, node, x, _reduced_axes(node, x, axes), bool(node["keepdims"]))
    return sd.as_variable(result, x.dtype)


@rule("ArgMax", "ArgMin")
def place_of_extreme(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    first = sd.argmax if node.op_type == "ArgMax" else sd.argmin
    axis, keepdims = shapes.as_axis(node["axis"], x.ndim), bool(node["keepdims"])
    if node["select_last_index"]:
        return sd.size(x, axis) - 1 - first(sd.flip(x, axis), axis, keepdims)
    return first(x, axis, keepdims)


@rule("CumSum", "CumProd", rank=same_rank)
def accumulate(sd: Builder, node: OnnxNode, x: Variable, axis: Variable) -> Variable:
    running = sd.cumsum if node.op_type == "CumSum" else sd.cumprod
    result = running(x, node.array(axis).item(), exclusive=bool(node["exclusive"]), reverse=bool(node["reverse"]))
    return sd.as_variable(result, x.dtype)


@rule("LogCumSumExp")
def running_logsumexp(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    def step(before: Variable, item: Variable) -> tuple[Variable, Variable]:
        total = sd.math.logaddexp(before, item)
        return total, total

    # No one shift keeps every prefix in range, so the terms are added one by one.
    items = sd.moveaxis(sd.as_variable(x, "float64"), node["axis"], 0)
    _, totals = sd.scan(step, sd.full(items.shape[1:], -np.inf, "float64"), items)
    return sd.as_variable(sd.moveaxis(totals, 0, node["axis"]), x.dtype)
