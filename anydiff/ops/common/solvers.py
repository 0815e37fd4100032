"""What the solvers share: tracing the user's function of a state, and arithmetic on the state's arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from anydiff.ir import ArgumentError, Builder, DType, Variable, core, dtypes, operands, shapes, trees, weak
from anydiff.ir.complex import as_complex, is_complex, parts_of
from anydiff.ir.node import Function
from anydiff.ir.tracing import Region
from anydiff.ir.types import TensorType
from anydiff.ir.variable import twins_of
from anydiff.ops.control import closed
from anydiff.ops.conversion import with_shape

State: TypeAlias = list[Variable]


class Traced(NamedTuple):
    """`body` maps (constants, the time if it takes one, a state) to a state. `start` is in the dtype that it takes."""

    constants: list[Variable]
    body: Function
    start: State
    result_dtype: DType | None  # None if the result is weak

    def rebuilt(self, sd: Builder, like: Any, state: State) -> Any:
        dtype = self.result_dtype
        return trees.rebuild(like, [weak.rounded(x) if dtype is None else sd.as_variable(x, dtype) for x in state])


class _NeedsFloat64(Exception):
    """A function of float32 arrays must be traced again. The argument is the `result_dtype`."""


def with_complex_arrays(sd: Builder, tree: Any) -> Any:
    """`tree`, with a `Complex` for each complex number or array."""
    return trees.rebuild(tree, [as_complex(sd, x) if is_complex(x) else x for x in trees.leaves(tree)])


def matching(tree: Any, like: Any, what: str) -> list[Any]:
    """The leaves of `tree`, which has the structure of `like`. As in SciPy, a list may stand for one array."""
    if trees.outline(like) == "v" and isinstance(tree, list | tuple):
        return [list(tree)]
    if trees.outline(like) == "complex" and is_complex(tree):
        return list(parts_of(tree))
    if trees.outline(tree) != trees.outline(like):
        raise ArgumentError(f"{what} must have the structure {trees.outline(like)}, not {trees.outline(tree)}")
    return trees.leaves(tree)


def trace(
    sd: Builder, fn: Callable[..., Any], what: str, state: Any, times: Any = None, *, may_widen: bool = True
) -> Traced:
    """Trace `fn(state)`, or `fn(time, state)` if there are `times`. Its random ops draw alike in every call.

    All arrays get one dtype, at least float32: the widest among the operands and, if it `may_widen`, the results.
    """
    given = trees.leaves(state)
    if not given:
        raise ArgumentError(f"{what} has no array to work on")
    with core(sd).unlisted():
        unified = operands.unify(sd, [0.0, *given, *([] if times is None else [times])])

    def traced_in(dtype: DType, result_dtype: DType | None) -> Traced:
        start, region = [sd.as_variable(value, dtype) for value in given], Region(sd)
        time = [] if times is None else [region.parameter("t", TensorType(dtype, ()))]
        arrays = [region.parameter(f"state {place}", TensorType(dtype, x.shape)) for place, x in enumerate(start)]
        with region.open():
            returned = matching(fn(*time, trees.rebuild(state, arrays)), state, f"{what}'s result")
            results = [operands.unify(sd, pair)[1] for pair in zip(arrays, returned, strict=True)]
            if may_widen and any(result.dtype != dtype for result in results):
                raise _NeedsFloat64(dtypes.float64)
            results = [sd.as_variable(result, dtype) for result in results]
            results = [with_shape(sd, y, x.shape, f"{what}'s result") for x, y in zip(arrays, results, strict=True)]
        captured = region.returns(results)
        if dtype == dtypes.float32 and all(twins_of(x) for x in unified + captured if dtypes.is_float(x.dtype)):
            raise _NeedsFloat64(None)  # it is made only of Python numbers, so it keeps their precision
        key = [] if region.key is None else [region.key]
        body = closed(region, captured + key + time + arrays)
        return Traced(captured + [core(sd).fresh_key() for _ in key], body, start, result_dtype)

    try:
        with core(sd).transaction():
            return traced_in(dtypes.widened(unified[0].dtype), unified[0].dtype)
    except _NeedsFloat64 as reason:
        return traced_in(dtypes.float64, *reason.args)


def as_tolerance(value: float | None, what: str, dtype: DType, in_float32: float, in_float64: float) -> float:
    if value is None:
        return in_float64 if dtype == dtypes.float64 else in_float32
    shapes.require_range(value, what, 0)
    return float(value)


def total(terms: Iterable[Variable]) -> Variable:
    result: Variable = functools.reduce(operator.add, terms)
    return result


def peak(sd: Builder, state: Sequence[Variable]) -> Variable:
    """The largest magnitude in any of the arrays: NaN if they hold one, and 0 if they are empty."""
    flat = (abs(x).flatten() for x in state)
    padded = (x if isinstance(x.size, int) and x.size else sd.pad(x, (0, 1)) for x in flat)
    return functools.reduce(sd.math.maximum, (x.max() for x in padded))


def pulled_back(sd: Builder, results: State, gradients: State, wrt: State) -> State:
    """The gradients at `wrt`, with zeros where nothing arrives."""
    return or_zeros(sd, core(sd).backpropagate(list(zip(results, gradients, strict=True)), wrt), wrt)


def or_zeros(sd: Builder, gradients: Sequence[Variable | None], like: State) -> State:
    return [sd.zeros_like(x) if gradient is None else gradient for gradient, x in zip(gradients, like, strict=True)]
