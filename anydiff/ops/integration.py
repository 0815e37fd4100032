"""Ordinary differential equations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anydiff.ir import (
    FLOATS,
    ArgumentError,
    Builder,
    Operand,
    ShapeError,
    Variable,
    core,
    dtypes,
    function,
    op,
    shapes,
)
from anydiff.ir.callbacks import require_callable
from anydiff.ir.cloning import call
from anydiff.ir.node import Function
from anydiff.ops.common.runge_kutta import RK4, Controller, Field, Progress, Tolerance, after_first, step
from anydiff.ops.common.solvers import State, as_tolerance, trace, with_complex_arrays

_MAX_STEPS = 10**8  # a derivative keeps a float64 for each


def field_of(sd: Builder, body: Function, constants: list[Variable]) -> Field:
    return lambda time, state: call(sd, body, [*constants, sd.as_variable(time, state[0].dtype), *state])


@op(inputs={"constants": "any*", "y0": "T*", "t": "float64"}, outputs={"ys": "T*"}, dtypes={"T": FLOATS})
def odeint(
    sd: Builder,
    constants: list[Variable],
    y0: State,
    t: Variable,
    *,
    body: Function,
    rtol: float,
    atol: float,
    max_steps: int,
) -> State:
    """With adaptive steps. `body` maps (constants, a time, a state) to its slopes."""
    controller = Controller(sd, field_of(sd, body, constants), t, [Tolerance(rtol, atol)] * len(y0), max_steps)

    def cross(before: Progress, interval: Variable) -> tuple[Progress, State]:
        (after,) = sd.while_loop(
            lambda now: controller.goes_on(now, now.interval == interval),
            lambda now: controller.attempt(now)[:1],
            (before,),
        )
        return after, after.state

    return after_first(sd, y0, sd.scan(cross, controller.start(y0), core(sd).ops.iota(t.shape)[:-1])[1], t)


ODEINT = odeint


def _in_fixed_steps(sd: Builder, field: Field, y0: State, t: Variable) -> State:
    def cross(state: State, ends: tuple[Variable, Variable]) -> tuple[State, State]:
        after, _ = step(sd, field, RK4, ends[0], ends[1] - ends[0], state, field(ends[0], state))
        return after, after

    return after_first(sd, y0, sd.scan(cross, y0, (t[:-1], t[1:]))[1], t)


def build_odeint(
    sd: Builder,
    fn: Callable[..., Any],
    y0: Any,
    t: Operand,
    *,
    method: str = "dopri5",
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 100_000,
) -> Any:
    """The solution of `dy/dt = fn(t, y)` at each of the times `t`, stacked on a new first axis. It is `y0` at `t[0]`.

    `y0` is an array, or tuples, lists and dicts of them, and `fn` may use outer variables. The times may rise or fall.

    "dopri5" keeps each step's error below `atol + rtol * abs(y)`, as SciPy's RK45 does. By default `rtol` is 1e-5 in
    float32 and 1e-8 in float64, and `atol` a hundredth of that. If it needs more than `max_steps` steps, besides one
    for each time, running it is a `ConvergenceError`. "rk4" takes one step from each time to the next, and reads no
    tolerance.
    """
    require_callable(fn, "fn", "t", "y")
    shapes.require_choice(method, "method", "dopri5", "rk4")
    times = sd.as_variable(t, dtypes.float64)
    if times.ndim != 1 or times.shape[0] == 0:
        raise ShapeError(f"t must be a vector of at least one time, not of shape {shapes.show(times.shape)}")
    y0 = with_complex_arrays(sd, y0)
    traced = trace(sd, fn, "fn", y0, t)
    rtol = as_tolerance(rtol, "rtol", traced.start[0].dtype, 1e-5, 1e-8)
    atol = as_tolerance(atol, "atol", traced.start[0].dtype, 1e-7, 1e-10)
    if rtol == atol == 0:
        raise ArgumentError("rtol and atol cannot both be 0")
    (max_steps,) = shapes.as_ints(max_steps, 1, "max_steps")
    shapes.require_range(max_steps, "max_steps", 1, _MAX_STEPS)
    if method == "rk4":
        ys = _in_fixed_steps(sd, field_of(sd, traced.body, traced.constants), traced.start, times)
    else:
        settings: dict[str, Any] = {"body": traced.body, "rtol": rtol, "atol": atol, "max_steps": max_steps}
        ys = sd.apply(ODEINT, traced.constants, traced.start, times, **settings)
    return traced.rebuilt(sd, y0, ys)


build_odeint.__name__ = "odeint"
function("sd")(build_odeint)
