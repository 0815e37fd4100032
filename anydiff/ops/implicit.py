"""Iterative solvers whose derivatives come from the equation that they solve, and not from their trips."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anydiff.ir import FLOATS, Builder, Variable, core, dims, function, op, shapes, trees
from anydiff.ir.callbacks import require_callable
from anydiff.ir.cloning import call
from anydiff.ir.node import Function
from anydiff.ops.common.solvers import State, as_tolerance, matching, peak, total, trace, with_complex_arrays
from anydiff.ops.convergence import goes_on
from anydiff.ops.conversion import with_shape

_NOT_FINITE = "it met a NaN or an infinity"
_PATIENCE = 10  # trips without progress, after which a move as small as rounding is taken to be that


class _Iteration(NamedTuple):
    state: State
    count: Any
    least_move: Variable
    idle: Any  # the trips since that move
    is_finite: Any
    is_done: Any


@op(inputs={"constants": "any*", "init": "T*"}, outputs={"solution": "T*"}, dtypes={"T": FLOATS}, no_gradient="init")
def fixed_point(
    sd: Builder, constants: list[Variable], init: State, *, body: Function, tolerance: float, max_trips: int
) -> State:
    """`body` maps (constants, a state) to the next state."""
    epsilon = float(np.finfo(init[0].dtype).eps)
    # No relative test can pass on the way to 0, so there the scale comes from where the iteration began.
    negligible = tolerance * epsilon * sd.math.minimum(peak(sd, init), 1)

    def trip(now: _Iteration) -> tuple[_Iteration]:
        new = call(sd, body, [*constants, *now.state])
        sizes, moves = [peak(sd, [x]) for x in new], [peak(sd, [x - y]) for x, y in zip(new, now.state, strict=True)]
        too_large = [sd.where(move <= tolerance * size, 0, move) for move, size in zip(moves, sizes, strict=True)]
        move, size = (functools.reduce(sd.math.maximum, each) for each in (too_large, sizes))
        idle = sd.where(move < now.least_move, 0, now.idle + 1)
        is_noise = (idle >= _PATIENCE) & (move <= 16 * epsilon * size)
        is_finite = sd.math.isfinite(size)
        is_done = is_finite & ((move <= negligible) | is_noise)
        return (_Iteration(new, now.count + 1, sd.where(idle == 0, move, now.least_move), idle, is_finite, is_done),)

    def condition(now: _Iteration) -> Variable:
        too_many = f"it still moves after max_trips={max_trips} trips"
        return goes_on(sd, "fixed_point", ~now.is_done, {_NOT_FINITE: now.is_finite, too_many: now.count < max_trips})

    start = _Iteration(init, 0, sd.as_variable(math.inf, init[0].dtype), 0, True, False)
    solution: State = sd.while_loop(condition, trip, (start,))[0].state
    return solution


def _dot(a: State, b: State) -> Variable:
    return total((x * y).sum() for x, y in zip(a, b, strict=True))


def _moved(state: State, scale: Any, direction: State) -> State:
    return [x + scale * step for x, step in zip(state, direction, strict=True)]


@op(
    inputs={"constants": "any*", "b": "T*", "x0": "T*", "hints": "any*"},
    outputs={"x": "T*"},
    dtypes={"T": FLOATS},
    no_gradient=("x0", "hints"),
)
def cg(
    sd: Builder,
    constants: list[Variable],
    b: State,
    x0: State,
    hints: list[Variable],
    *,
    body: Function,
    preconditioner: Function | None,
    tolerance: float,
    max_trips: int | None,
) -> State:
    """`body` maps (constants, a vector) to its product with the matrix, and `preconditioner` takes (hints, a vector).

    `x0` is empty to start from zeros.
    """
    limit = dims.maximum(10 * sum(x.size for x in b), 100) if max_trips is None else max_trips
    # With `b` scaled to 1, no square overflows or underflows, however small a gradient it is.
    scale = peak(sd, b)
    target, guess = ([sd.where(scale == 0, 0, x / scale) for x in group] for group in (b, x0))
    size = sd.math.sqrt(_dot(target, target))

    def residual_at(x: State) -> State:
        return _moved(target, -1, call(sd, body, [*constants, *x]))

    def trip(x: State, residual: State, last: State, last_fit: Any, gain: Any, count: Variable) -> tuple[Any, ...]:
        steepest = residual if preconditioner is None else call(sd, preconditioner, [*hints, *residual])
        fit = _dot(residual, steepest)
        direction = _moved(steepest, fit / last_fit, last)
        image = call(sd, body, [*constants, *direction])
        step = fit / _dot(direction, image)
        gain = sd.math.maximum(gain, peak(sd, image) / peak(sd, direction))  # an estimate of the matrix's norm
        return _moved(x, step, direction), _moved(residual, -step, image), direction, fit, gain, count + 1

    def condition(x: State, residual: State, last: State, fit: Any, gain: Any, count: Variable) -> Variable:
        error = sd.math.sqrt(_dot(residual, residual))
        too_many = f"max_trips={max_trips} trips" if max_trips else "the default max_trips"
        needs = {_NOT_FINITE: sd.math.isfinite(error), f"the residual is too large after {too_many}": count < limit}
        return goes_on(sd, "cg", ~(error <= tolerance * size), needs)

    zeros = list(map(sd.zeros_like, b))
    start = (guess or zeros, residual_at(guess) if guess else target, zeros, sd.ones_like(size), 0 * size, 0)
    x, _, _, _, gain, count = sd.while_loop(condition, trip, start)
    # The loop's residual is a recurrence. Only rounding may part it from the true one.
    residual, epsilon = residual_at(x), float(np.finfo(size.dtype).eps)
    rounding = sd.math.minimum(16 * epsilon * gain * (count + 1) * sd.math.sqrt(_dot(x, x)), 0.1 * size)
    fits = sd.math.sqrt(_dot(residual, residual)) <= (2 * tolerance + 16 * epsilon) * size + rounding
    reason = "matvec of the result is not b, so matvec is not linear, or the matrix is too nearly singular"
    factor = sd.where(core(sd).ops.convergence_check(fits, "cg", reason), scale, math.nan)
    return [array * factor for array in x]


FIXED_POINT, CG = fixed_point, cg


def build_fixed_point(
    sd: Builder, fn: Callable[..., Any], init: Any, *, tolerance: float | None = None, max_trips: int = 1000
) -> Any:
    """The `z` for which `fn(z)` is `z`, found by applying `fn` again and again from `init`.

    `init` is an array, or tuples, lists and dicts of them, and `fn` may use outer variables. It ends when a trip moves
    each array by at most `tolerance` times its largest element: by default 1e-6 in float32 and 1e-12 in float64.
    If that takes more than `max_trips`, running it is a `ConvergenceError`.

    The derivative is that of the exact solution. It is a fixed point too, so it stores no trips.
    """
    require_callable(fn, "fn", "z")
    init = with_complex_arrays(sd, init)
    traced = trace(sd, fn, "fn", init)
    solution = sd.apply(
        FIXED_POINT,
        traced.constants,
        traced.start,
        body=traced.body,
        tolerance=as_tolerance(tolerance, "tolerance", traced.start[0].dtype, 1e-6, 1e-12),
        max_trips=shapes.as_ints(max_trips, 1, "max_trips")[0],
    )
    return traced.rebuilt(sd, init, solution)


def build_cg(
    sd: Builder,
    matvec: Callable[..., Any],
    b: Any,
    x0: Any = None,
    *,
    tolerance: float | None = None,
    max_trips: int | None = None,
    preconditioner: Callable[..., Any] | None = None,
) -> Any:
    """The `x` for which `matvec(x)` is `b`, by conjugate gradients, for a symmetric positive definite matrix.

    `b` is an array of any shape, or tuples, lists and dicts of them, taken together as one vector. `x0` is a first
    guess, and `preconditioner(r)` approximates the inverse. Both functions may use outer variables.

    It ends when the residual's norm is at most `tolerance` times that of `b`: by default 1e-6 in float32 and 1e-12 in
    float64. If that takes more than `max_trips`, by default 10 for each unknown and at least 100, running it is a
    `ConvergenceError`. The derivative is that of the exact solution. It is one more solve, so it stores no trips.
    """
    require_callable(matvec, "matvec", "x")
    b, x0 = with_complex_arrays(sd, b), with_complex_arrays(sd, x0)
    traced = trace(sd, matvec, "matvec", b)
    dtype, inverse = traced.start[0].dtype, None
    guess = [] if x0 is None else [sd.as_variable(x, dtype) for x in matching(x0, b, "x0")]
    if preconditioner is not None:
        require_callable(preconditioner, "preconditioner", "r")
        inverse = trace(sd, preconditioner, "preconditioner", trees.rebuild(b, traced.start), may_widen=False)
    solution = sd.apply(
        CG,
        traced.constants,
        traced.start,
        [with_shape(sd, x, like.shape, "x0") for x, like in zip(guess, traced.start, strict=False)],
        inverse.constants if inverse else [],
        body=traced.body,
        preconditioner=inverse.body if inverse else None,
        tolerance=as_tolerance(tolerance, "tolerance", dtype, 1e-6, 1e-12),
        max_trips=None if max_trips is None else shapes.as_ints(max_trips, 1, "max_trips")[0],
    )
    return traced.rebuilt(sd, b, solution)


for _namespace, _build in (("sd", build_fixed_point), ("linalg", build_cg)):
    _build.__name__ = _build.__name__.removeprefix("build_")
    function(_namespace)(_build)
