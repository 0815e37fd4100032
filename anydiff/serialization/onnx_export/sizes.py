"""Dims as ONNX values, computed from the shapes of the file's inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Sequence
from typing import Any

from anydiff.ir import Dim, Shape, dims
from anydiff.ir.dims import Formula, Symbol, Symbolic, terms_of
from anydiff.serialization.onnx_export.wires import Wire, Writes, draft_of
from anydiff.support.errors import FeedError

_REAL = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.truediv: "Div", operator.pow: "Pow"}


def offer(onnx: Writes, wire: Wire, symbols: Container[Symbol]) -> None:
    """Let `wire` supply those of `symbols` that it has. A body may be written twice, and then finds its own again."""
    for axis, size in enumerate(wire.shape):
        symbol = size.symbol if isinstance(size, Dim) else None
        if symbol is not None and symbol in symbols and (symbol.from_data or symbol not in draft_of(onnx).size_sources):
            draft_of(onnx).size_sources[symbol] = wire, axis


def not_supplied_by(onnx: Writes, wire: Wire) -> list[int]:
    """The axes whose sizes are taken from another wire, or from another of its axes."""
    dims_ = ((axis, size) for axis, size in enumerate(wire.shape or ()) if isinstance(size, Dim))
    return [
        axis for axis, size in dims_ if size.symbol is None or draft_of(onnx).size_sources[size.symbol] != (wire, axis)
    ]


def ensured(onnx: Writes, x: Wire, shape: Shape, axes: Sequence[int]) -> Any:
    """`x`, or a failure of the run unless it has those sizes on `axes`. ONNX has no assertion, but `Gather` fails."""
    if not axes:
        return x
    actual = onnx.op("Shape", x)
    fits = (onnx.op("Equal", onnx.op("Gather", actual, axis), onnx.constant(shape[axis], "int64")) for axis in axes)
    misfit = onnx.cast(onnx.op("Not", functools.reduce(functools.partial(onnx.op, "And"), fits)), "int64")
    checked = onnx.op("Reshape", x, onnx.op("Add", actual, onnx.op("Gather", onnx.constant([0], "int64"), misfit)))
    return Wire(checked.number, x.dtype, shape)


def scalar(onnx: Writes, value: Symbolic) -> Wire:
    """A dim in int64, or a formula in float64."""
    if not any(symbol.from_data for symbol in value.symbols):
        onnx = type(onnx)(draft_of(onnx).root)  # once, and not on each trip of a loop
    key = value.key, *(draft_of(onnx).size_sources.get(symbol) for symbol in value.symbols)
    if key not in draft_of(onnx).made:
        draft_of(onnx).made[key] = _real(onnx, value) if isinstance(value, Formula) else _polynomial(onnx, value)
    wire: Wire = draft_of(onnx).made[key]
    return Wire(wire.number, wire.dtype, ())


def _real(onnx: Writes, formula: Formula) -> Any:
    return onnx.op(_REAL[formula.function], *(onnx.constant(part, "float64") for part in formula.arguments))


def _polynomial(onnx: Writes, size: Any) -> Any:
    def term(factors: Any, coefficient: int) -> Any:
        parts = [_factor(onnx, factor) for factor in factors]
        parts += [onnx.constant(coefficient, "int64")] if coefficient != 1 or not parts else []
        return functools.reduce(functools.partial(onnx.op, "Mul"), parts)

    return functools.reduce(functools.partial(onnx.op, "Add"), (term(*item) for item in terms_of(size).items()))


def _factor(onnx: Writes, factor: Any) -> Any:
    if isinstance(factor, Symbol):
        if factor not in draft_of(onnx).size_sources:
            raise FeedError(f"the dim {factor} is needed, but no placeholder has it")
        wire, axis = draft_of(onnx).size_sources[factor]
        return onnx.op("Gather", onnx.op("Shape", wire), axis)
    if factor.function is dims.scaled:
        size, numerator, denominator = factor.arguments
        draft_of(onnx).root.has_float64 = True  # the floor depends on how the product is rounded
        product = onnx.op("Mul", onnx.constant(size, "float64"), numerator / denominator)
        return onnx.cast(onnx.op("Floor", product), "int64")
    parts = [None if part is None else onnx.constant(part, "int64") for part in factor.arguments]
    return _FUNCTIONS[factor.function](onnx, *parts)


def floor_divide(onnx: Writes, a: Any, b: Any) -> Any:
    """For integers. ONNX's `Div` rounds toward zero, but its `Mod` takes the divisor's sign."""
    return onnx.op("Div", onnx.op("Sub", a, onnx.op("Mod", a, b)), b)


def _broadcast(onnx: Writes, *sizes: Wire) -> Any:
    return functools.reduce(lambda a, b: onnx.op("Where", onnx.op("Equal", a, 1), b, a), sizes)


def slice_bounds(onnx: Writes, size: Wire, start: Wire | None, stop: Wire | None, step: Wire) -> tuple[Wire, Wire]:
    """What Python's `slice.indices` gives: going backward, -1 is before the first item."""
    backward = onnx.op("Less", step, 0)
    low = onnx.op("Neg", onnx.cast(backward, "int64"))
    high = onnx.op("Add", size, low)

    def bound(given: Wire | None, if_backward: Wire, if_forward: Wire) -> Any:
        if given is None:
            return onnx.op("Where", backward, if_backward, if_forward)
        place = onnx.op("Where", onnx.op("Less", given, 0), onnx.op("Add", given, size), given)
        return onnx.op("Min", onnx.op("Max", place, low), high)

    return bound(start, high, low), bound(stop, low, high)


def _slice_length(onnx: Writes, size: Wire, start: Wire | None, stop: Wire | None, step: Wire) -> Any:
    first, last = slice_bounds(onnx, size, start, stop, step)
    return onnx.op("Max", onnx.op("Neg", floor_divide(onnx, onnx.op("Sub", first, last), step)), 0)


_FUNCTIONS: dict[Any, Any] = {
    dims.floordiv: floor_divide,
    dims.maximum: lambda onnx, a, b: onnx.op("Max", a, b),
    dims.minimum: lambda onnx, a, b: onnx.op("Min", a, b),
    dims.broadcast: _broadcast,
    dims.slice_length: _slice_length,
}
