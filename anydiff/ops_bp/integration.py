"""Derivatives of `ops.integration`.

They are those of the steps themselves, since integrating backward in time is unstable wherever the solution decays.
But steps that suit a solution may be far too long for its derivatives: at rest, any step is exact. So the steps are
chosen again, for the solution together with a probe, which is its derivative along one arbitrary direction.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from anydiff.ir import Builder, Variable, core, derivative, dtypes
from anydiff.ir.node import Function, Position
from anydiff.ops import integration as ops
from anydiff.ops.common.runge_kutta import DOPRI5, Controller, Field, Progress, Tolerance, step
from anydiff.ops.common.solvers import State, or_zeros
from anydiff.ops_bp.common.solvers import Gradients, asked_for, gradients_of

# The probe's tolerance is looser, since a kink in the equation, such as a relu's, is a jump in its derivative's.
_PROBE_SLACK, _MAX_PROBE_RTOL = 100, 1e-3
_CHUNK = 256  # steps are recorded this many at a time, since each write copies its array


def _direction(sd: Builder, like: Variable, number: int) -> Variable:
    """Values as large as those of `like`, and at least 1, in no pattern that a model could share."""
    place = core(sd).ops.iota(like.shape).astype(dtypes.float64) + 1
    wave = sd.math.cos(place * (place + number) * 0.6180339887).astype(like.dtype)
    return (wave + sd.math.sign(wave)) * sd.where(sd.math.isfinite(like), sd.math.maximum(abs(like), 1), 0)


def _with_probe(sd: Builder, field: Field, moves: dict[Variable, Variable]) -> Field:
    """The field of a state followed by its derivative, as each constant in `moves` goes in its direction."""

    def extended(time: Variable, both: State) -> State:
        half = len(both) // 2
        state = list(map(sd.stop_gradient, both[:half]))  # the earlier stages read the constants too
        slopes = field(time, state)
        # The gradient is linear in its seeds, and its derivative with respect to them is the Jacobian.
        seeds = list(map(sd.zeros_like, slopes))
        gradients = core(sd).backpropagate(list(zip(slopes, seeds, strict=True)), [*state, *moves])
        pairs = [(g, move) for g, move in zip(gradients, [*both[half:], *moves.values()], strict=True) if g is not None]
        return slopes + or_zeros(sd, core(sd).backpropagate(pairs, seeds), seeds)

    return extended


def _accepted_steps(sd: Builder, controller: Controller, start: State, t: Variable, max_steps: int) -> Variable:
    """For each step in turn, the fraction of its interval at which it ends."""
    intervals = t.shape[0] - 1

    def record(now: Progress, chunk: Variable, count: Variable) -> tuple[Any, ...]:
        after, is_accepted, aim = controller.attempt(now)
        return after, sd.where(core(sd).ops.iota((_CHUNK,)) == count, aim, chunk), count + is_accepted

    def fill(before: Progress, chunks: Variable, row: Variable) -> tuple[Any, ...]:
        after, chunk, _ = sd.while_loop(
            lambda now, _, count: controller.goes_on(now, now.interval < intervals) & (count < _CHUNK),
            record,
            (before, sd.zeros(_CHUNK, dtypes.float64), 0),
        )
        return after, chunks.at[row].set(chunk), row + 1

    empty = sd.zeros(((max_steps + intervals) // _CHUNK + 1, _CHUNK), dtypes.float64)
    first = (controller.start(start), empty, 0)
    _, chunks, _ = sd.while_loop(lambda now, *_: controller.goes_on(now, now.interval < intervals), fill, first)
    return sd.stop_gradient(chunks.flatten())


def _replayed(sd: Builder, field: Field, y0: State, t: Variable, steps: Variable) -> State:
    """In one loop, since the derivative of a while loop inside another would return to Python on every trip."""

    def take(count: Variable, interval: Variable, fraction: Variable, state: State, slope: State, ys: State) -> Any:
        aim, begin = steps[count], t[interval]
        span, arrives = t[interval + 1] - begin, aim == 1
        state, slopes = step(sd, field, DOPRI5, begin + fraction * span, (aim - fraction) * span, state, slope)
        ys = [y.at[interval + 1].set(new) for y, new in zip(ys, state, strict=True)]
        return count + 1, interval + arrives, sd.where(arrives, 0, aim), state, slopes[-1], ys

    ys = [sd.broadcast_to(y, t.shape + y.shape) for y in y0]
    first = 0, 0, sd.as_variable(0, dtypes.float64), y0, field(t[0], y0), ys
    return sd.while_loop(lambda _, interval, *rest: interval + 1 < t.shape[0], take, first)[-1]  # type: ignore[no-any-return]


@derivative(
    ops.ODEINT,
    inputs={"constants": "any*", "y0": "T*", "t": "float64", "dys": "T*"},
    outputs={"dconstants": "any*", "dy0": "T*", "dt": "float64"},
)
def odeint_bp(
    sd: Builder,
    constants: list[Variable],
    y0: State,
    t: Variable,
    dys: Gradients,
    *,
    body: Function,
    rtol: float,
    atol: float,
    max_steps: int,
    wanted: Collection[Position] | None = None,
) -> tuple[Gradients, Gradients, Variable | None]:
    """The derivative of a solve whose steps are short enough for that derivative."""
    field, asked = ops.field_of(sd, body, constants), asked_for(wanted, constants=constants, y0=y0)
    moves = {x: _direction(sd, x, number) for number, x in enumerate(asked.values())}
    probe = [moves.pop(y) if y in moves else sd.zeros_like(y) for y in y0]
    slack = min(_PROBE_SLACK, max(_MAX_PROBE_RTOL / rtol, 1)) if rtol else _PROBE_SLACK
    tolerances = [Tolerance(rtol, atol)] * len(y0) + [Tolerance(slack * rtol, slack * atol, True)] * len(y0)
    controller = Controller(sd, _with_probe(sd, field, moves), t, tolerances, max_steps)
    ys = _replayed(sd, field, y0, t, _accepted_steps(sd, controller, y0 + probe, t, max_steps))
    dconstants, dy0, (dt,) = gradients_of(sd, ys, dys, wanted, constants=constants, y0=y0, t=[t])
    return dconstants, dy0, dt
