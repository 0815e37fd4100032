"""The graph of what a step stores: from gradients, through clipping and the updater, to new values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from anydiff._substitution import substitute
from anydiff.autodiff.transforms import loss_gradients, warn_of_unreached
from anydiff.ir import Builder, Variable, dtypes
from anydiff.ir.node import upstream
from anydiff.schedules import Schedule
from anydiff.training import finiteness
from anydiff.training.state_updates import add_updates

if TYPE_CHECKING:
    from anydiff.training.step import TrainStep

Values = dict[Variable, Variable]

_CLIP_EPSILON = 1e-6  # as in PyTorch


class Update(NamedTuple):
    stored: Values  # each stored value's next one
    watched: dict[Variable, str]  # what must be finite, and what to call it
    loss: Variable  # the sum of the losses, in float64


class Pass(NamedTuple):
    """What the forward and backward passes give."""

    losses: list[Variable]
    gradients: Values
    states: Values


def build_update(
    step: TrainStep,
    *,
    checked: bool = True,
    losses: list[Variable] | None = None,
    combine: Callable[[Pass], Pass] | None = None,
) -> Update:
    """`losses` replace the step's own, and `combine` merges this process's pass with those of the others."""
    sd, losses = step._sd, losses or step._losses
    with sd._unlisted():
        weights = [weight for weight in step._moments if weight.kind == "variable"]  # some may be frozen by now
        found, unreached = loss_gradients(sd, losses, weights)
        warn_of_unreached(unreached)
        own = Pass(
            losses, {w: sd.as_variable(g, dtypes.widened(w.dtype)) for w, g in zip(weights, found, strict=True)}, {}
        )
        add_updates(sd, upstream(step._losses + step._outputs), own.states)
        watched = {loss: f'the loss "{mine.name}"' for loss, mine in zip(losses, step._losses, strict=True)}
        watched |= {gradient: f'the gradient of "{weight.name}"' for weight, gradient in own.gradients.items()}
        moving = [state for state in own.states if dtypes.is_float(state.dtype)]
        watched |= {own.states[state]: f'the next value of "{state.name}"' for state in moving}
        whole = combine(own) if combine else own
        new = whole.states | {step._count: step._count + 1} | _new_weights(step, whole.gradients)
        # Only narrow weights are checked: float16 ends at 65504, and a pass over wider ones would slow every step.
        narrow = [weight for weight in weights if dtypes.is_narrow(weight.dtype)]
        watched |= {new[weight]: f'the next value of "{weight.name}"' for weight in narrow}
        if checked:
            results = [*whole.losses, *whole.gradients.values(), *(new[stored] for stored in moving + narrow)]
            new[step._count] += finiteness.zero_if_finite(sd, results)
        targets = [target for target in step._updates if target.kind != "constant"]
        new |= zip(targets, substitute(sd, [step._updates[target] for target in targets], new), strict=True)
        loss = functools.reduce(operator.add, (part.astype("float64").sum() for part in whole.losses))
    return Update(new, watched, loss)


def _new_weights(step: TrainStep, gradients: Values) -> Values:
    sd, calls = step._sd, step.updater.accumulate
    if calls == 1:
        return _updated(step, gradients, step._count)
    is_due = (step._count + 1) % calls == 0
    sums = {weight: step._moments[weight]["accumulated"] + gradient for weight, gradient in gradients.items()}
    updated = _updated(step, {weight: total / calls for weight, total in sums.items()}, step._count // calls)
    new = {stored: sd.where(is_due, value, stored) for stored, value in updated.items()}
    return new | {step._moments[weight]["accumulated"]: sd.where(is_due, 0, total) for weight, total in sums.items()}


def _updated(step: TrainStep, gradients: Values, updates_done: Variable) -> Values:
    sd, done = step._sd, updates_done.astype("float64")
    updaters = {weight: step.updater._of_groups(step._groups[weight]) for weight in gradients}
    for weight, limit in ((weight, updater.clip_value) for weight, updater in updaters.items()):
        gradients = gradients if limit is None else gradients | {weight: sd.math.clip(gradients[weight], -limit, limit)}
    if step.updater.clip_norm is not None and gradients:
        gradients = _within_norm(sd, gradients, step.updater.clip_norm)
    new: Values = {}
    for weight, updater in updaters.items():
        own = [step._group_rates[group] for group in step._groups[weight] if group in step._group_rates]
        base, schedule, old = (own or [step._rate])[-1], updater.learning_rate, step._moments[weight]
        rate = schedule._rate(sd, base, done) if isinstance(schedule, Schedule) else base
        wide = sd.as_variable(weight, gradients[weight].dtype)
        with sd._setting("_serving", weight):
            value, moments = updater._update(sd, wide, gradients[weight], old, rate, done + 1)
            new[weight] = sd.as_variable(value, weight.dtype)
        new.update((old[name], moment) for name, moment in moments.items())
    return new


def _within_norm(sd: Builder, gradients: Values, limit: float) -> Values:
    # In float64, since the squares of the very gradients that need clipping can overflow float32.
    squares = (sd.math.square(gradient.astype("float64")).sum() for gradient in gradients.values())
    factor = sd.math.minimum(limit / (sd.math.sqrt(functools.reduce(operator.add, squares)) + _CLIP_EPSILON), 1)
    return {weight: gradient * factor.astype(gradient.dtype) for weight, gradient in gradients.items()}
